"""Gradient descent: x <- x - rate * gradient."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, positive_number
from jaxgd.methods.barzilai_borwein import BarzilaiBorwein
from jaxgd.methods.contract import Method, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientDescent(Method):
    rate: Array

    name = "gradient descent"
    adaptive = needs_compiled_init = False

    def init(self, objective: Any, x: Array) -> State:
        return State(x)

    def step(self, objective: Any, state: State) -> tuple[State, Array]:
        cost, gradient = objective.value_and_grad(state.x)
        x = state.x - self.rate.astype(gradient.dtype) * gradient
        return state._replace(x=objective.clip(x)), cost

    def learning_rate(self, state: State) -> float:
        return float(self.rate)


def gradient_descent(learning_rate: float | None = None) -> Method:
    """Steps of `learning_rate` times the gradient. Without a rate, each step finds its own.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: (p - 3) ** 2, 1, method=gradient_descent(0.25), steps=2)
    >>> run.history.params.tolist(), run.params
    ([1.0, 2.0], 2.5)
    """
    if learning_rate is None:
        return BarzilaiBorwein()
    return GradientDescent(np.float64(positive_number(learning_rate, "learning_rate")))
