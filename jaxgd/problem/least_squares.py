"""A cost that is a sum over residuals, and its normal equations."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.problem.evaluator import Evaluator
from jaxgd.problem.objective import Objective
from jaxgd.program.jacobian import linearise
from jaxgd.runtime.control import is_tracing

# Counts. The weight of an empty bin stops growing below this mean, so that a mean of 0 has one.
FAINT_MEAN = 0.01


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
class _Unrolled(Evaluator):
    unrolls = True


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
    def judged(self) -> Self:
        """The reference, in a form that can share a kernel with this objective."""
        return replace(self, evaluator=_Unrolled()) if self.evaluator.unrolls else self.reference

    def ordinary(self) -> "LeastSquares":
        """The plain sum of the squares of the function's first output, with no constraints."""
        parts = {field.name: getattr(self, field.name) for field in fields(Objective)}
        return replace(LeastSquares(**parts), constraints=None)

    @property
    def points(self) -> int:
        program = self.function.program
        return program.avals[program.outputs[0]].shape[0]

    def plain_value(self, x: Array) -> Array:
        return self.terms(x, self.residuals(x))[0]

    def terms(self, x: Array, residuals: Array) -> tuple[Array, Array, Array | None]:
        """The cost, its slope in each residual, and the weights that stand for its curvature."""
        if self.loss is None:
            return lax.reduce_sum(lax.mul(residuals, residuals), (0,)) / 2, residuals, None
        loss, z = LOSSES[self.loss], residuals / self.scale
        weight = loss.weight(z)
        return jnp.sum(loss.cost(z)) * self.scale**2, residuals * weight, weight

    def columns(self, x: Array, basis: Array = None) -> tuple[Array, list[Array] | Array]:
        """The residuals, and their derivative along each row of `basis` or each parameter."""
        return linearise(self.function, self.layout, x, basis, self.evaluator.unrolls)

    def normal_equations(self, x: Array, basis: Array = None) -> tuple[Array, Array, Array]:
        """The cost, Jᵀr and JᵀJ, with J the Jacobian along the rows of `basis`."""
        return self.evaluate(LeastSquares._normal_equations, x, basis)

    def _normal_equations(self, x: Array, basis: Array) -> tuple[Array, Array, Array]:
        residuals, columns = self.columns(x, basis)
        cost, slopes, weight = self.terms(x, residuals)
        if isinstance(columns, list):
            weighted = columns if weight is None else [column * weight for column in columns]
            pairs = [[jnp.sum(w * c) for c in columns[: i + 1]] for i, w in enumerate(weighted)]
            k = range(len(columns))
            gram = jnp.array([[pairs[max(i, j)][min(i, j)] for j in k] for i in k])
            gradient = jnp.array([jnp.sum(column * slopes) for column in columns])
        else:
            gram = _over_points(columns if weight is None else columns * weight, columns)
            gradient = _over_points(columns, slopes)
        return cost, gradient.astype(x.dtype), gram.astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counts(LeastSquares):
    """Half the Poisson deviance. `function` gives the residuals, the means and the counts.

    Its normal equations hold the Fisher information, so a Gauss-Newton step is one of scoring.
    """

    loss: str | None = jax.tree.static(default="poisson")

    def means(self, x: Array) -> Array:
        return self.function(*self.layout.leaves(x))[1]

    def terms(self, x: Array, residuals: Array) -> tuple[Array, Array, Array | None]:
        _, means, counts = self.function(*self.layout.leaves(x))
        is_empty = counts == 0
        weight = 1 / jnp.where(is_empty, means + FAINT_MEAN, means)
        slopes = jnp.where(is_empty, 1, residuals * weight)
        return jnp.sum(half_deviances(means, counts)), slopes, weight


def half_deviances(means: Array, counts: Array) -> Array:
    """mean - count + count * log(count / mean), and NaN where a mean is negative."""
    xp, is_empty = namespace(means, counts), counts == 0
    safe_counts = xp.where(is_empty, 1, counts)
    ratio = xp.where(is_empty, 1, means) / safe_counts
    # Both terms hold the same rounded ratio, so its error cancels where the model is near the data.
    with np.errstate(all="ignore"):
        filled = safe_counts * (ratio - 1 - xp.log(ratio))
    return xp.where(is_empty, xp.where(means < 0, np.nan, means), filled)


def _over_points(a: Array, b: Array) -> Array:
    """The product over the last axes. For each new shape, `@` would take longer to trace."""
    if a.dtype != b.dtype:
        return a @ b.T
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 1,)), ((), ())))
