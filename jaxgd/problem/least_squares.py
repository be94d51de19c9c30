"""A cost that is a sum over residuals, and its normal equations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.program.jacobian import linearise
from jaxgd.runtime.control import is_tracing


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
    scale: Array = None  # the residual beyond which a robust loss gives less weight

    def residuals(self, x: Array) -> Array:
        if not is_tracing():
            return self.fetch(LeastSquares.residuals, x)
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
        return linearise(self.function, self.layout, x, basis)

    def normal_equations(self, x: Array, basis: Array = None) -> tuple[Array, Array, Array]:
        """The cost, Jᵀr and JᵀJ, with J the Jacobian along the rows of `basis`."""
        return self.evaluate(LeastSquares._normal_equations, x, basis)

    def _normal_equations(self, x: Array, basis: Array) -> tuple[Array, Array, Array]:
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
