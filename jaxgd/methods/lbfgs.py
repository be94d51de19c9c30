"""L-BFGS, on a diagonal that learns each parameter's scale.

optax's starts from a multiple of the identity and keeps every pair, which fails on badly scaled
parameters and at bounds, so the recursion is written here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.methods.contract import Method
from jaxgd.methods.secant import SecantMethod
from jaxgd.problem.arrays import Array, whole_number


class Pairs(NamedTuple):
    """A ring of recent steps and changes of gradient, with a spare row for an unusable pair."""

    moves: Array
    changes: Array
    curvatures: Array
    diagonal: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LBFGS(SecantMethod):
    memory: int = jax.tree.static(default=10)

    name = "L-BFGS"
    patience = 200
    margin = 1e-2

    def first_model(self, cost: Array, gradient: Array, rate: Array) -> Pairs:
        ring = jnp.zeros((self.memory + 1, gradient.size), gradient.dtype)
        return Pairs(ring, ring, jnp.ones_like(ring[:, 0]), jnp.full_like(gradient, rate))

    def times(self, model: Pairs, learnt: Array, gradient: Array) -> Array:
        """The two-loop recursion."""
        count = jnp.minimum(learnt, self.memory)

        def newest_first(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (vector, weights), i = carry, (learnt - 1 - age) % self.memory
            weight = jnp.vdot(model.moves[i], vector) / model.curvatures[i]
            return vector - weight * model.changes[i], weights.at[i].set(weight)

        def oldest_first(rank: Array, vector: Array) -> Array:
            i = (learnt - count + rank) % self.memory
            seen = jnp.vdot(model.changes[i], vector) / model.curvatures[i]
            return vector + (weights[i] - seen) * model.moves[i]

        vector, weights = lax.fori_loop(0, count, newest_first, (gradient, model.curvatures))
        return lax.fori_loop(0, count, oldest_first, model.diagonal * vector)

    def diagonal(self, model: Pairs) -> Array:
        return model.diagonal

    def update(
        self, model: Pairs, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Pairs:
        # Gilbert and Lemaréchal's update: rescale the diagonal to the new pair, then keep the
        # diagonal of the BFGS update of the Hessian.
        curvature = jnp.vdot(moved, change)
        stiffness = jnp.vdot(change * model.diagonal, change) / curvature / model.diagonal
        pull = stiffness * moved
        kept = jnp.maximum(1 - pull * moved / jnp.vdot(pull, moved), 1e-6)
        diagonal = 1 / (stiffness * kept + change * change / curvature)
        i = jnp.where(valid, learnt % self.memory, self.memory)
        return Pairs(
            model.moves.at[i].set(moved),
            model.changes.at[i].set(change),
            model.curvatures.at[i].set(curvature),
            jnp.where(valid & (diagonal > 0) & jnp.isfinite(diagonal), diagonal, model.diagonal),
        )


def lbfgs(memory: int = 10) -> Method:
    """L-BFGS: for many parameters. It keeps two vectors for each of the last `memory` steps."""
    return LBFGS(whole_number(memory, "memory"))
