"""The augmented Lagrangian: the cost, plus a price and a penalty on each constraint.

At any feasible point it is at most the cost, and where the constraints are settled it equals it.
So a settled local minimum of this merit function is a local minimum under the constraints.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import product, times
from jaxgd.problem.feasible_set import FeasibleSet
from jaxgd.problem.objective import Objective
from jaxgd.program.traits import Traits
from jaxgd.runtime.control import either, is_tracing


class Terms(NamedTuple):
    """For each row a multiplier y and a penalty p, which add y r + p r**2 / 2 for a residual r.

    The `offset` keeps the merit as large as its terms, so that its size tells its rounding.
    """

    multipliers: Array
    penalties: Array
    offset: Array


def residuals(feasible: FeasibleSet, terms: Terms, values: Array) -> tuple[Array, Array]:
    """What is left to settle in each row, and whether the row is pressed against a limit.

    That is the distance from the limit, or for a slack row the multiplier that it still has.
    """
    xp, shift = namespace(values, *terms, feasible.low), terms.multipliers / terms.penalties
    is_limited = (feasible.low > -np.inf) | (feasible.high < np.inf)
    is_above = ~(values + shift <= feasible.high) & is_limited  # true for NaN, which must show
    is_active = is_above | (values + shift < feasible.low) | (feasible.low == feasible.high)
    limits = xp.where(is_above, feasible.high, feasible.low)
    return xp.where(is_active, values - limits, -shift), is_active


def next_multipliers(feasible: FeasibleSet, terms: Terms, values: Array) -> Array:
    """The weights of the rows' gradients in that of the merit."""
    left, is_active = residuals(feasible, terms, values)
    return namespace(left).where(is_active, terms.multipliers + terms.penalties * left, 0)


def has_run_off(x: Array) -> Array:
    """Whether the entries are so large that their squares will soon overflow."""
    return ~(abs(x).max() < float(np.finfo(x.dtype).max) ** 0.4)


def cost_at(objective: Objective, x: Array) -> Array:
    """A light cost is read off the code for its gradient, which saves tracing it again."""
    if objective.is_light and not is_tracing():
        return objective.value_and_grad(x)[0]
    return objective.value(x)


def _pressed(jacobian: Array, penalties: Array) -> Array:
    """Without the slack rows, whose gradients need not even be finite."""
    if hasattr(jacobian, "tocsr"):
        return jacobian
    return namespace(jacobian, penalties).where(penalties[:, None] > 0, jacobian, 0)


class Curvature(NamedTuple):
    """The merit's Hessian: the Lagrangian's, plus Jᵀ diag(penalties) J."""

    lagrangian_times: Callable[[Array], Array]
    jacobian: Array
    penalties: Array  # zero for a slack row

    def times(self, v: Array) -> Array:
        stiff = (self.penalties * (self.jacobian @ v)) @ self.jacobian
        return (self.lagrangian_times(v) + stiff).astype(v.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Merit(Objective):
    """An objective with bounds alone, put together from the derivatives of its two parts.

    So new terms need no new trace, and each part is differentiated in the modes that suit it.
    """

    cost: Any = None
    terms: Any = None
    fence: Array = None  # for each row, a violation that a line search must not pass
    guess: Array = None  # weights for the rows' curvature, in place of those at the point itself

    @property
    def feasible(self) -> FeasibleSet:
        return self.cost.constraints

    @property
    def is_polynomial(self) -> bool:
        return self.cost.is_polynomial

    def _total(self, cost: Array, values: Array) -> tuple[Array, Array, Array]:
        """The merit, and its first and second derivatives by each row's value."""
        multipliers, penalties, offset = self.terms
        left, is_active = residuals(self.feasible, self.terms, values)
        total = cost + offset + (left * (multipliers + penalties * left / 2)).sum()
        return total, (multipliers + penalties * left) * is_active, penalties * is_active

    def _curving(self, weights: Array) -> Array:
        if self.guess is None:
            return weights
        return namespace(weights, self.guess).where(weights == 0, 0, self.guess)

    def is_pressed(self, x: Array) -> Array:
        return residuals(self.feasible, self.terms, self.feasible.values(x))[1]

    def pressed(self, x: Array) -> tuple[Array, Array]:
        """The Jacobian and the penalties, with zeros for the rows that are slack."""
        values, jacobian = self.feasible.jacobian(x)
        penalties = self._total(0.0, values)[2]
        return _pressed(jacobian, penalties), penalties

    def value(self, x: Array) -> Array:
        return self._total(cost_at(self.cost, x), self.feasible.values(x))[0]

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        cost, gradient = self.cost.value_and_grad(x)
        values, pull_back = self.feasible.linearised(x)
        total, weights, _ = self._total(cost, values)
        if self.fence is not None:
            is_outside = (self.feasible.violations(values) > self.fence).any()
            total = either(is_outside | has_run_off(x / 1000), np.float64(np.inf), total)
        return total, (gradient + pull_back(weights)).astype(x.dtype)

    plain_value, plain_value_and_grad = value, value_and_grad

    def derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        cost, gradient, hessian = self.cost.derivatives(x)
        values, jacobian = self.feasible.jacobian(x)
        total, weights, penalties = self._total(cost, values)
        jacobian, hessian = _pressed(jacobian, penalties), hessian + self.stiff_part(x)
        if not self.feasible.is_linear:
            hessian = hessian + self.feasible.hessian(x, self._curving(weights))
        gradient = gradient + times(jacobian.T, weights)
        return total, gradient.astype(x.dtype), hessian.astype(x.dtype)

    def stiff_part(self, x: Array) -> Array:
        """The penalties' part of the Hessian, Jᵀ diag(penalties) J."""
        jacobian, penalties = self.pressed(x)
        return product(jacobian.T * penalties, jacobian)

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        return self.curvature(x).times

    def curvature(self, x: Array) -> "Curvature":
        feasible = self.feasible
        values, jacobian = feasible.jacobian(x)
        _, weights, penalties = self._total(0.0, values)
        parts = [self.cost.hessian_times(x)] * (not self.is_cost_linear)
        parts += [] if feasible.is_linear else [feasible.hessian_times(x, self._curving(weights))]
        return Curvature(
            lambda v: sum((part(v) for part in parts), v * 0),
            _pressed(jacobian, penalties),
            penalties,
        )

    @property
    def is_cost_linear(self) -> bool:
        return type(self.cost) is Objective and self.cost.traits.degree <= 1

    @property
    def curvature_is_exact(self) -> bool:
        return self.cost.curvature_is_exact and self.feasible.vector.curvature_is_exact


def merit(objective: Objective, terms: Terms, fence: Array = None) -> Merit:
    traits = joint_traits(objective.traits, objective.feasible.vector.traits)
    shared = objective.function, objective.bounds, objective.layout, traits, objective.sharding
    return Merit(*shared, cost=objective, terms=terms, fence=fence)


@functools.lru_cache(maxsize=64)
def joint_traits(cost: Traits, vector: Traits) -> Traits:
    """The flaws of either."""
    flags = {
        name: flag or getattr(vector, name)
        for name, flag in vars(cost).items()
        if isinstance(flag, bool)
    }
    return replace(
        cost,
        **flags,
        degree=math.inf,
        used=tuple(map(operator.or_, cost.used, vector.used)),
        corners=(),
        precision=max(cost.precision, vector.precision, key=lambda dtype: jnp.finfo(dtype).eps),
        work=cost.work + vector.work,
        hessian_work=cost.hessian_work + vector.hessian_work,
        widest=max(cost.widest, vector.widest),
    )
