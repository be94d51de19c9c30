"""A cost that is a sum over residuals, and its normal equations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.problem.arrays import Array
from jaxgd.problem.guards import guarded
from jaxgd.problem.objective import Objective

UNROLLED_COLUMNS = 8  # up to here, a sum for each pair of columns beats a matrix product


class Loss(NamedTuple):
    """The cost of a residual z, in units of the scale; z**2 / 2 near zero.

    `weight` is its slope divided by z. `tuning` is the scale, in standard deviations, that keeps
    95% of the efficiency of least squares on normal noise.
    """

    cost: Callable[[Array], Array]
    weight: Callable[[Array], Array]
    tuning: float


LOSSES = {
    "huber": Loss(
        lambda z: jnp.where(jnp.abs(z) <= 1, z * z / 2, jnp.abs(z) - 0.5),
        lambda z: 1 / jnp.maximum(jnp.abs(z), 1),
        1.345,
    ),
    "soft_l1": Loss(
        lambda z: z * z / (jnp.sqrt(1 + z * z) + 1), lambda z: jax.lax.rsqrt(1 + z * z), 1.287
    ),
    "cauchy": Loss(lambda z: jnp.log1p(z * z) / 2, lambda z: 1 / (1 + z * z), 2.385),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LeastSquares(Objective):
    """Here `function` gives the vector of residuals, and `traits.degree` is theirs."""

    loss: str | None = jax.tree.static(default=None)
    every: int = jax.tree.static(default=1)  # the normal equations take every so many rows
    scale: Array = None  # the residual beyond which a robust loss gives less weight

    def residuals(self, x: Array) -> Array:
        return self.function(*self.layout.leaves(x))[0]

    @property
    def points(self) -> int:
        program = self.function.program
        return program.avals[program.outputs[0]].shape[0]

    def plain_value(self, x: Array) -> Array:
        return self._total(self.residuals(x))

    def _total(self, residuals: Array) -> Array:
        if self.loss is None:
            return jnp.sum(residuals * residuals) / 2
        return jnp.sum(LOSSES[self.loss].cost(residuals / self.scale)) * self.scale**2

    def columns(self, x: Array, basis: Array = None) -> tuple[Array, list[Array] | Array]:
        """The residuals, and their derivative along each row of `basis` or each parameter."""
        directions = np.eye(x.size, dtype=x.dtype) if basis is None else basis
        if self.traits.reverse_only:
            residuals, pull_back = jax.vjp(self.residuals, x)
            transposed = jax.linear_transpose(lambda r: pull_back(r)[0], residuals)
            return residuals, jax.vmap(lambda v: transposed(v)[0])(directions)
        leaves = self.layout.leaves(x)
        if basis is None and x.size == len(leaves) <= UNROLLED_COLUMNS:
            # One parameter at a time, so that JAX drops the terms that do not hold it.
            def column(i: int) -> Array:
                def of_one(leaf: Array) -> Array:
                    return guarded(self.function, [*leaves[:i], leaf, *leaves[i + 1 :]])[0]

                return jax.jvp(of_one, (leaves[i],), (jnp.ones_like(leaves[i]),))[1]

            return self.residuals(x), [column(i) for i in range(x.size)]

        def push(direction: Array) -> Array:
            tangents = self.layout.leaves(direction)
            return jax.jvp(lambda *a: guarded(self.function, a)[0], leaves, tangents)[1]

        columns = jax.vmap(push)(directions) if x.size > UNROLLED_COLUMNS else None
        return self.residuals(x), list(map(push, directions)) if columns is None else columns

    def normal_equations(self, x: Array, basis: Array = None) -> tuple[Array, Array, Array]:
        """The cost, Jᵀr and JᵀJ, with J the Jacobian along the rows of `basis`."""

        def sums(x: Array, basis: Array) -> tuple[Array, Array, Array]:
            residuals, columns = self.columns(x, basis)
            weight = 1 if self.loss is None else LOSSES[self.loss].weight(residuals / self.scale)
            if isinstance(columns, list):
                weighted = [column * weight for column in columns]
                pairs = [[jnp.sum(w * c) for c in columns[: i + 1]] for i, w in enumerate(weighted)]
                k = range(len(columns))
                gram = jnp.array([[pairs[max(i, j)][min(i, j)] for j in k] for i in k])
                gradient = jnp.array([jnp.sum(w * residuals) for w in weighted])
            else:
                gram, gradient = (columns * weight) @ columns.T, columns @ (residuals * weight)
            return self._total(residuals), gradient.astype(x.dtype), gram.astype(x.dtype)

        return self.evaluate(sums, x, basis, every=self.every)


def residuals(objective: LeastSquares, x: Array) -> Array:
    return objective.residuals(x)


def normal_equations(objective: LeastSquares, x: Array, basis: Array) -> tuple[Array, ...]:
    return objective.normal_equations(x, basis)
