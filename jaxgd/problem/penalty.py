"""A cost with an L1 penalty, as a smooth part plus `weights @ abs(x)`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.design import Curvature, Design, design_of
from jaxgd.problem.objective import Objective
from jaxgd.program.penalty import Penalty, penalty_of
from jaxgd.program.program import Traced
from jaxgd.program.traits import Traits, traits_of
from jaxgd.runtime.control import is_tracing

WHOLE_HESSIAN = 128  # parameters, up to which it costs less than the products that it saves


class Orthant(NamedTuple):
    """Where the penalty is linear. An entry with a sign of zero is held at zero by its weight."""

    signs: Array
    bounds: Bounds


def tie(eps: float) -> float:
    """The share of a weight by which rounding may lift a slope above it."""
    return eps**0.8


def orthant(x: Array, gradient: Array, weights: Array, box: Bounds, eps: float) -> Orthant:
    """The one that `x` lies in. From zero, it is on the side that leads down, if either does."""
    xp, limit = namespace(x, gradient, weights), weights + tie(eps) * abs(weights)
    rises = ~(-gradient <= limit) & (box.high > 0)  # true for NaN, which must show
    falls = (gradient > limit) & (box.low < 0)
    signs = xp.where(x == 0, xp.where(rises, 1, falls * -1), xp.sign(x))
    low = xp.where((weights != 0) & (signs >= 0), xp.maximum(box.low, 0), box.low)
    high = xp.where((weights != 0) & (signs <= 0), xp.minimum(box.high, 0), box.high)
    return Orthant(signs, Bounds(low, high))


@dataclass(frozen=True)
class Penalised:
    smooth: Objective
    weights: Array
    box: Bounds
    design: Design | None  # a quicker way to the smooth part, for steps from Python

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        """The whole cost, and the gradient of its smooth part."""
        cost, gradient = (self.design or self.smooth).value_and_grad(x)
        return cost + (self.weights * abs(x)).sum(), gradient

    def curvature(self, x: Array, entries: Array) -> Curvature:
        """Among those `entries`."""
        if self.design is not None:
            return self.design.curvature(x, entries)
        if x.size <= WHOLE_HESSIAN:
            matrix = self.smooth.derivatives(x)[2]
            return Curvature.of(matrix if is_tracing() else matrix[np.ix_(entries, entries)])
        times = self.smooth.hessian_times(x)
        return Curvature(lambda v: times(embedded(v.astype(x.dtype), entries, x * 0))[entries])


def chosen(wanted: Array) -> Array:
    """The index of the `wanted` entries. Under a trace shapes are fixed, so it is that of all."""
    return slice(None) if is_tracing() else np.flatnonzero(wanted)


def embedded(part: Array, entries: Array, whole: Array) -> Array:
    """A copy of `whole` with `part` at the `chosen` entries."""
    if is_tracing():
        return part
    whole = whole.astype(part.dtype)
    whole[entries] = part
    return whole


def _penalty(objective: Objective) -> Penalty | None:
    is_plain = type(objective) is Objective and objective.formula is None
    if not (is_plain and objective.traits.corners):
        return None
    return penalty_of(objective.function.program, len(objective.layout.shapes))


def smooth_traits(objective: Objective) -> Traits | None:
    """Those of the cost without its L1 penalty, or None if it has none."""
    penalty = _penalty(objective)
    return penalty and traits_of(penalty.rest, len(objective.layout.shapes))


def smooth_part(objective: Objective) -> Objective:
    penalty = _penalty(objective)
    assert penalty is not None
    data, rest = objective.function.data, penalty.rest
    traits = traits_of(rest, len(objective.layout.shapes))
    cut = rest.input_shapes()[len(objective.function.program.inputs) :]
    function = Traced((*data, *(np.zeros(a.shape, a.dtype) for a in cut)), rest)
    return replace(objective.reference, function=function, traits=traits, bounds=None)


def weights_of(objective: Objective) -> Array:
    """JAX code for the weights: the penalty's gradient where every parameter is 1."""
    penalty, layout, data = _penalty(objective), objective.layout, objective.function.data
    assert penalty is not None
    ones = jnp.ones(layout.size, layout.dtype)

    def cost(x: Array) -> Array:
        arguments = penalty.arguments(*layout.leaves(x), *data)
        return penalty.rest(*layout.leaves(ones), *data, *map(jnp.abs, arguments))[0]

    return jax.grad(cost)(ones)


def penalised(objective: Objective) -> Penalised:
    """`objective` must have a penalty. Outside a trace, it keeps the result for the next call."""
    kept = {} if is_tracing() else vars(objective)
    if "penalised" not in kept:
        smooth, open_end = smooth_part(objective), np.full(objective.layout.size, np.inf)
        box = objective.bounds or Bounds(-open_end, open_end)
        weights = objective.reference.evaluate(weights_of)
        kept["penalised"] = Penalised(smooth, weights, box, design_of(smooth))
    return kept["penalised"]
