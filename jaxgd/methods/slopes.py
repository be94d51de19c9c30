"""The gradients of the constraints, and the scales that they give each row."""

from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import times
from jaxgd.problem.feasible_set import FeasibleSet
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import is_tracing
from jaxgd.verdict.tolerances import digits

SIZE_MEMORY = 0.1  # of the largest that a parameter has been: the least size that it is given
ZERO = 1e-3  # of the largest that a parameter has been: the size of one that ends at zero


class Slopes(NamedTuple):
    """`jacobian` is one of SciPy's sparse arrays if there are many parameters."""

    values: Array
    jacobian: Array

    def sums(self, entries: Array, vector: Array) -> Array:
        return times(entries, vector) if is_tracing() else entries @ vector

    def reach(self, feasible: FeasibleSet, x: Array, largest: Array) -> Array:
        """The size of what is added up in each row, to which its rounding is in proportion."""
        sizes = namespace(x, largest).maximum(abs(x), ZERO * largest)
        return self.sums(abs(self.jacobian), sizes) + abs(feasible.nearest_limits(self.values))


def slopes_at(feasible: FeasibleSet, x: Array) -> Slopes:
    return Slopes(*feasible.jacobian(x))


def feasibility_tolerance(feasible: FeasibleSet, eps: float, is_kinked: bool) -> float:
    """The share of its `reach` by which a row may miss its limit.

    A linear row is met to rounding. At a double root, rounding leaves half the digits.
    """
    if is_kinked:
        return digits(eps)
    return eps**0.6 if feasible.is_linear else min(2 * eps**0.5, digits(eps))


def sizes_of(objective: Objective, x: Array, largest: Array) -> Array:
    """A natural length for each parameter. One that has only been zero takes the others'."""
    xp = namespace(x, largest)
    sizes = xp.maximum(abs(x), SIZE_MEMORY * largest).astype(float)
    sizes = xp.where(sizes > 0, sizes, typical_of(sizes))
    if objective.bounds is None:
        return sizes
    return xp.minimum(sizes, objective.bounds.high - objective.bounds.low)


def typical_of(values: Array) -> Array:
    """The geometric mean of those that are positive and finite, or 1."""
    xp = namespace(values)
    counts = (values > 0) & (values < np.inf)
    return xp.exp(xp.log(xp.where(counts, values, 1)).sum() / xp.maximum(counts.sum(), 1))
