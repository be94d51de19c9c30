"""BFGS. With a weak Wolfe line search it also converges onto kinks, where Newton's method jams."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import (
    cholesky,
    diagonal,
    generic,
    inner,
    least_shift,
    plus_diagonal,
    unit_diagonal,
)
from jaxgd.methods.secant import Memory, SecantMethod
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either

NUDGE = 1e-3  # of a parameter's natural step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BFGS(SecantMethod):
    name = "BFGS"
    patience = 50
    margin = 1e-3

    def init(self, objective: Objective, x: Array) -> State:
        if objective.traits.kinked:
            # Exactly on a kink the gradient may not point downhill, so begin just beside it.
            cost, gradient = objective.value_and_grad(x)
            size = abs(x).max() + (x == 0).all()
            reach = namespace(gradient).fmin(abs(cost / gradient) / x.size, size)
            beside = objective.clip(x + (NUDGE * reach * generic(x)).astype(x.dtype))
            x = either(abs(objective.value_and_grad(beside)[0]) < np.inf, beside, x)
        return super().init(objective, x)

    def first_model(self, cost: Array, gradient: Array, rate: Array) -> Array:
        # Each parameter's slope gives its units. A guess that is too large is soon unlearnt.
        xp = namespace(gradient)
        own = (abs(cost) / gradient.size / gradient**2).astype(gradient.dtype)
        return xp.diag(xp.where(xp.isfinite(own) & (own > 0), own, rate))

    def times(self, model: Array, gradient: Array) -> Array:
        return model @ gradient

    def diagonal(self, model: Array) -> Array:
        return abs(model.diagonal())

    def update(
        self, model: Array, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Array:
        """(I - s yᵀ / s·y) H (I - y sᵀ / s·y) + s sᵀ / s·y, for the step s and the change y."""
        curvature, image = inner(moved, change), model @ change
        share = moved / curvature
        half = share * (curvature + inner(change, image)) / 2 - image
        return either(valid, model + half[:, None] * share + share[:, None] * half, model)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BFGSFromHessian(BFGS):
    """On much data, one Hessian and some gradients cost less than Newton's several Hessians."""

    name = "BFGS from the Hessian"
    margin = 1e-2

    def init(self, objective: Objective, x: Array) -> State:
        """Unless the cost curves up here, it is done at once, and Newton's method takes over."""
        cost, gradient, hessian = objective.derivatives(x)
        shift, zero = least_shift(x.size, objective.eps), np.int32(0)
        scaled, unit = unit_diagonal(hessian, abs(diagonal(hessian)), objective.held(x, gradient))
        solve, definite = cholesky(plus_diagonal(scaled, shift))
        inverse = unit[:, None] * solve(namespace(unit).diag(unit))
        usable = definite & (diagonal(hessian) > 0).all()
        return State(x, ~usable, Memory(x, cost, gradient, zero, zero, inverse))


def bfgs() -> Method:
    """BFGS: for costs with kinks, such as absolute errors, and up to a thousand parameters."""
    return BFGS()
