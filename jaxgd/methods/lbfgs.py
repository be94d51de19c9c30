"""L-BFGS, on a diagonal that learns each parameter's scale.

optax's starts from a multiple of the identity and keeps every pair, which fails on badly scaled
parameters and at bounds, so the recursion is written here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array, whole_number
from jaxgd.methods.contract import Method
from jaxgd.methods.linear import inner
from jaxgd.methods.secant import SecantMethod

LEEWAY = 3.0  # a diagonal within this factor of uniform is noise, and would only break symmetries


class Pairs(NamedTuple):
    """A ring of recent steps S and changes of gradient Y, with a spare row for an unusable pair.

    `inverse` is that of R, where R[i, j] is S[i]·Y[j] if pair i is no newer than pair j, else 0.
    """

    moves: Array
    changes: Array
    curvatures: Array
    inverse: Array
    diagonal: Array
    uniform: Array  # the one number that fits the last pair best


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LBFGS(SecantMethod):
    memory: int = jax.tree.static(default=10)

    name = "L-BFGS"
    patience = 200
    margin = 1e-2

    def first_model(self, cost: Array, gradient: Array, rate: Array) -> Pairs:
        ring = jnp.zeros((self.memory + 1, gradient.size), gradient.dtype)
        square = jnp.zeros((len(ring), len(ring)), ring.dtype)
        return Pairs(ring, ring, square[0], square, jnp.full_like(gradient, rate), rate)

    def times(self, model: Pairs, gradient: Array) -> Array:
        """The two-loop recursion, with each loop as products with all pairs at once."""
        weights = model.inverse @ (model.moves @ gradient)
        scaled = self.diagonal(model) * (gradient - weights @ model.changes)
        corrections = (model.curvatures * weights - model.changes @ scaled) @ model.inverse
        return scaled + corrections @ model.moves

    def diagonal(self, model: Pairs) -> Array:
        return jnp.clip(model.uniform, model.diagonal / LEEWAY, model.diagonal * LEEWAY)

    def update(
        self, model: Pairs, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Pairs:
        # Gilbert and Lemaréchal's update: rescale the diagonal to the new pair, then keep the
        # diagonal of the BFGS update of the Hessian.
        curvature = inner(moved, change)
        hessian_diagonal = inner(change * model.diagonal, change) / curvature / model.diagonal
        pull = hessian_diagonal * moved
        kept = jnp.maximum(1 - pull * moved * (1 / inner(pull, moved)), 1e-6)
        diagonal = 1 / (hessian_diagonal * kept + change * change * (1 / curvature))

        i = jnp.where(valid, learnt % self.memory, self.memory)
        moves = model.moves.at[i].set(jnp.where(valid, moved, 0))
        others = model.inverse.at[i].set(0).at[:, i].set(0)
        column = (-others @ (moves @ change)).at[i].set(1) / curvature
        return Pairs(
            moves,
            model.changes.at[i].set(jnp.where(valid, change, 0)),
            model.curvatures.at[i].set(jnp.where(valid, curvature, 0)),
            jnp.where(valid, others.at[:, i].set(column), model.inverse),
            jnp.where(valid & (diagonal > 0) & jnp.isfinite(diagonal), diagonal, model.diagonal),
            jnp.where(valid, curvature / inner(change, change), model.uniform),
        )


def lbfgs(memory: int = 10) -> Method:
    """L-BFGS: for many parameters. It keeps two vectors for each of the last `memory` steps."""
    return LBFGS(whole_number(memory, "memory"))
