"""Gradient descent: x <- x - rate * gradient."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import Array, positive_number
from jaxgd.methods.barzilai_borwein import BarzilaiBorwein
from jaxgd.methods.contract import Method, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientDescent(Method):
    """With `momentum`, its memory is the velocity."""

    rate: Array
    momentum: Array | None = None

    name = "gradient descent"
    adaptive = False

    def init(self, objective: Any, x: Array) -> State:
        return State(x) if self.momentum is None else State(x, memory=x * 0)

    def step(self, objective: Any, state: State) -> tuple[State, Array]:
        cost, direction = objective.value_and_grad(state.x)
        if self.momentum is not None:
            direction = self.momentum.astype(direction.dtype) * state.memory + direction
            state = state._replace(memory=direction)
        x = state.x - self.rate.astype(direction.dtype) * direction
        return state._replace(x=objective.clip(x)), cost

    def learning_rate(self, state: State) -> float:
        return float(self.rate)


def gradient_descent(learning_rate: float | None = None, momentum: float = 0) -> Method:
    """Steps of `learning_rate` times the gradient. Without a rate, each step finds its own.

    With `momentum`, as in optax and PyTorch: v <- momentum * v + gradient, and x <- x - rate * v.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: (p - 3) ** 2, 1, method=gradient_descent(0.25), steps=2)
    >>> run.history.params.tolist(), run.params
    ([1.0, 2.0], 2.5)
    """
    has_momentum = not (isinstance(momentum, int | float) and momentum == 0)
    if has_momentum and positive_number(momentum, "momentum") >= 1:
        raise InputError(f"momentum must be below 1, or the steps never die down, not {momentum}.")
    if learning_rate is None and has_momentum:
        raise InputError(
            "momentum needs a learning rate, as in gradient_descent(0.01, momentum=0.9)."
        )
    if learning_rate is None:
        return BarzilaiBorwein()
    rate = np.float64(positive_number(learning_rate, "learning_rate"))
    return GradientDescent(rate, np.float64(momentum) if has_momentum else None)
