"""L-BFGS, on a diagonal that learns each parameter's scale.

optax's starts from a multiple of the identity and keeps every pair, which fails on badly scaled
parameters and at bounds, so the recursion is written here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxgd.inputs.arrays import Array, namespace, whole_number
from jaxgd.methods.contract import Method
from jaxgd.methods.linear import evened, inner
from jaxgd.methods.secant import SecantMethod
from jaxgd.runtime.control import either, with_entry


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
        xp = namespace(gradient)
        ring = xp.zeros((self.memory + 1, gradient.size), gradient.dtype)
        square = xp.zeros((len(ring), len(ring)), ring.dtype)
        return Pairs(ring, ring, square[0], square, xp.full_like(gradient, rate), rate)

    def times(self, model: Pairs, gradient: Array) -> Array:
        """The two-loop recursion, with each loop as products with all pairs at once."""
        weights = model.inverse @ (model.moves @ gradient)
        scaled = self.diagonal(model) * (gradient - weights @ model.changes)
        corrections = (model.curvatures * weights - model.changes @ scaled) @ model.inverse
        return scaled + corrections @ model.moves

    def diagonal(self, model: Pairs) -> Array:
        return evened(model.diagonal, model.uniform)

    def update(
        self, model: Pairs, learnt: Array, moved: Array, change: Array, valid: Array
    ) -> Pairs:
        # Gilbert and Lemaréchal's update: rescale the diagonal to the new pair, then keep the
        # diagonal of the BFGS update of the Hessian.
        xp, curvature = namespace(moved), inner(moved, change)
        hessian_diagonal = inner(change * model.diagonal, change) / curvature / model.diagonal
        pull = hessian_diagonal * moved
        kept = xp.maximum(1 - pull * moved * (1 / inner(pull, moved)), 1e-6)
        diagonal = 1 / (hessian_diagonal * kept + change * change * (1 / curvature))
        usable = valid & (diagonal > 0) & xp.isfinite(diagonal)

        i = either(valid, learnt % self.memory, self.memory)
        moves = with_entry(model.moves, i, either(valid, moved, 0))
        others = with_entry(with_entry(model.inverse, i, 0), (..., i), 0)
        column = with_entry(-others @ (moves @ change), i, 1) / curvature
        return Pairs(
            moves,
            with_entry(model.changes, i, either(valid, change, 0)),
            with_entry(model.curvatures, i, either(valid, curvature, 0)),
            either(valid, with_entry(others, (..., i), column), model.inverse),
            xp.where(usable, diagonal, model.diagonal),
            either(valid, curvature / inner(change, change), model.uniform),
        )


def lbfgs(memory: int = 10) -> Method:
    """L-BFGS: for many parameters. It keeps two vectors for each of the last `memory` steps."""
    return LBFGS(whole_number(memory, "memory"))
