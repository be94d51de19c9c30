"""The gradients of the constraints, and the scales that they give each row.

All of these follow the units of the cost, of each parameter and of each row.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.inputs.layout import Layout
from jaxgd.methods.linear import generic, times
from jaxgd.problem.feasible_set import FeasibleSet
from jaxgd.problem.merit import Merit, has_run_off
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import digits

PROBE = 0.03  # of each parameter's size: the move that shows the cost's curvature
SIZE_MEMORY = 0.1  # of the largest that a parameter has been: the least size that it is given
ZERO = 1e-3  # of the same: the size of one that ends at zero, as far as its tolerance goes
CHAIN = 10  # equalities, from which on their number tells
MIXED = 32  # entries; a longer array is likely to hold quantities of one kind
APART = 1e-6  # and a shorter one seldom holds any that are smaller by more than this
PLAIN = 1e-3  # of the largest row at the start: a violation that is never rounding
FADING = 0.1  # what a round leaves of a size that no parameter has any more
VANISHED = 1e-9  # and as far as it is worth going on


class Extremes(NamedTuple):
    """Where all of a row's terms go to zero, only their past gives it a scale."""

    origin: Array  # where the run began
    rows: Array  # the size of each row's terms there
    sizes: Array  # the largest that each parameter has been of late

    def extended(self, layout: Layout, x: Array) -> "Extremes":
        xp, origin = namespace(x, *self), self.origin
        most = xp.maximum(abs(origin), xp.maximum(abs(x).max(), FADING * self.sizes.max()))
        sizes = xp.maximum(xp.minimum(self.sizes, most), abs(x))
        return self._replace(sizes=xp.maximum(sizes, (origin == 0) * _neighbours(layout, x)))


class Slopes(NamedTuple):
    """`jacobian` is one of SciPy's sparse arrays if the set `is_sparse`."""

    values: Array
    jacobian: Array

    def terms(self, feasible: FeasibleSet, x: Array) -> Array:
        """The size of what is added up in each row, to which its rounding is in proportion."""
        terms = times(abs(self.jacobian), abs(x)) + abs(feasible.nearest_limits(self.values))
        return namespace(terms).where(terms < np.inf, terms, 0).astype(float)

    def extremes(self, feasible: FeasibleSet, x: Array) -> Extremes:
        return Extremes(x, self.terms(feasible, x) + feasible.violations(self.values), abs(x))

    def reach(self, whole: Merit, x: Array, extremes: Extremes, zero: float = ZERO) -> Array:
        """The same, but no less than the row's past or its multiplier's rounding make it."""
        xp, terms = namespace(x, *extremes), self.terms(whole.feasible, x)
        past = times(abs(self.jacobian), extremes.sizes)
        past = xp.fmin(past, xp.maximum(extremes.rows, terms.max()))
        return terms + zero * past + abs(whole.terms.multipliers) / whole.terms.penalties

    def rounding(self, whole: Merit, x: Array, extremes: Extremes) -> Array:
        """The miss in each row that is not worth another round."""
        return self._capped(whole.eps**0.9 * self.reach(whole, x, extremes, VANISHED), x, extremes)

    def tolerances(self, whole: Merit, x: Array, extremes: Extremes) -> Array:
        """By how much each row may miss its limit. At a double root, half the digits are lost."""
        eps, is_exact = whole.eps, whole.feasible.is_linear and not whole.traits.kinked
        share = eps**0.6 if is_exact else min(2 * eps**0.5, digits(eps))
        share = digits(eps) if whole.traits.inexact else share
        return self._capped(share * self.reach(whole, x, extremes), x, extremes)

    def _capped(self, misses: Array, x: Array, extremes: Extremes) -> Array:
        """Huge parameters that cancel must not pass off a plain violation as their rounding."""
        # From a start of zeros, the rows' size is what parameters of 1 would give them.
        cap = PLAIN * either(extremes.rows.any(), extremes.rows.max(), self._unit_rows(x))
        return namespace(misses).minimum(misses, either((cap > 0) & ~has_run_off(x), cap, np.inf))

    def _unit_rows(self, x: Array) -> Array:
        return times(abs(self.jacobian), namespace(x).ones(x.size)).max()

    def lengths(self, sizes: Array) -> Array:
        """What moving each parameter by its size does to each row."""
        squares = times(self.jacobian**2, sizes**2)
        return namespace(squares).where(squares < np.inf, squares, 0) ** 0.5


def _neighbours(layout: Layout, x: Array) -> Array:
    """The least size that the rest of its array gives an entry, if its start gave it none."""
    xp, sizes = namespace(x), []
    for first, last in itertools.pairwise(layout.offsets):
        share = 1 if last - first > MIXED else APART
        sizes.append(xp.full(last - first, share * abs(x[first:last]).sum() / max(last - first, 1)))
    return xp.concatenate(sizes)


def slopes_at(feasible: FeasibleSet, x: Array) -> Slopes:
    return Slopes(*feasible.jacobian(x))


def sizes_of(objective: Objective, x: Array, largest: Array) -> Array:
    """A natural length for each parameter. One that has only been zero takes the others'."""
    xp = namespace(x, largest)
    sizes = xp.maximum(abs(x), SIZE_MEMORY * largest).astype(float)
    sizes = xp.where(sizes > 0, sizes, _typical(sizes))
    if objective.bounds is None:
        return sizes
    return xp.minimum(sizes, objective.bounds.high - objective.bounds.low)


def _typical(values: Array) -> Array:
    """The geometric mean of those that are positive and finite, or 1."""
    xp = namespace(values)
    counts = (values > 0) & (values < np.inf)
    return xp.exp(xp.log(xp.where(counts, values, 1)).sum() / xp.maximum(counts.sum(), 1))


def beside(objective: Objective, x: Array, largest: Array, way: Array = None) -> Array:
    """A point off any bound or symmetry: near `x`, unless a `way` is given in units of size."""
    way = PROBE * generic(x) if way is None else way
    move = (way * sizes_of(objective, x, largest)).astype(x.dtype)
    ahead, behind = objective.clip(x + move), objective.clip(x - move)
    return namespace(move).where(ahead == x + move, ahead, behind)


def balanced_penalties(
    objective: Objective, x: Array, slopes: Slopes, largest: Array
) -> tuple[Array, Array, Array]:
    """The cost, the penalties that are about as stiff as it is, and a scale for each row."""
    xp, sizes = namespace(x), sizes_of(objective, x, largest)
    bent = objective.value_and_grad(beside(objective, x, largest))[1]
    cost, gradient = objective.value_and_grad(x)
    bend = abs(bent - gradient) / PROBE
    # What moving each parameter by its size does to the cost.
    efforts = (abs(gradient) + xp.where(xp.isfinite(bend), bend, 0)) * sizes
    typical = _typical(efforts)
    gaps = (slopes.values - objective.feasible.nearest_limits(slopes.values)) ** 2
    give = slopes.lengths(sizes / xp.maximum(efforts, typical) ** 0.5) ** 2
    # Equalities often form a chain, which gives way as the square of its length.
    is_equality = objective.feasible.low == objective.feasible.high
    firmness = 1 + is_equality * (is_equality.sum().astype(float) / CHAIN) ** 2
    return cost, firmness / (give + gaps / typical), (slopes.lengths(sizes) ** 2 + gaps) ** 0.5
