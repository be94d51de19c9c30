"""Gradient descent that finds its own rate.

The rate is the inverse of the curvature met on the last step (Barzilai and Borwein's), and the
line search corrects it when the cost does not fall.
"""

from dataclasses import dataclass

import jax

from jaxgd.inputs.arrays import Array
from jaxgd.methods.contract import State
from jaxgd.methods.linear import inner
from jaxgd.methods.secant import SecantMethod
from jaxgd.runtime.control import either


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BarzilaiBorwein(SecantMethod):
    name = "gradient descent"
    patience = 1000
    margin = 1e-5

    def first_model(self, cost: Array, gradient: Array, rate: Array) -> Array:
        return rate

    def times(self, model: Array, gradient: Array) -> Array:
        return model * gradient

    def diagonal(self, model: Array) -> Array:
        return model

    def update(
        self, model: Array, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Array:
        return either(valid, inner(moved, change) / inner(change, change), model)

    def learning_rate(self, state: State) -> float:
        return float(state.memory.model)
