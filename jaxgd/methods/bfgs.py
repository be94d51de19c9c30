"""BFGS. With a weak Wolfe line search it also converges onto kinks, where Newton's method jams."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxgd.methods.contract import Method
from jaxgd.methods.secant import SecantMethod
from jaxgd.problem.arrays import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BFGS(SecantMethod):
    name = "BFGS"
    patience = 50
    margin = 1e-3

    def first_model(self, x: Array, rate: Array) -> Array:
        return rate * jnp.eye(x.size, dtype=x.dtype)

    def times(self, model: Array, learnt: Array, gradient: Array) -> Array:
        return model @ gradient

    def diagonal(self, model: Array) -> Array:
        return jnp.abs(jnp.diag(model))

    def update(
        self, model: Array, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Array:
        """(I - s yᵀ / s·y) H (I - y sᵀ / s·y) + s sᵀ / s·y, for the step s and the change y."""
        curvature, image = jnp.vdot(moved, change), model @ change
        share = moved / curvature
        half = share * (curvature + jnp.vdot(change, image)) / 2 - image
        return jnp.where(valid, model + jnp.outer(half, share) + jnp.outer(share, half), model)


def bfgs() -> Method:
    """BFGS: for costs with kinks, such as absolute errors, and up to a thousand parameters."""
    return BFGS()
