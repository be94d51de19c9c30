"""The verdict on a cost with an L1 penalty, at a point whose zeros are exact.

A zero is right if its weight exceeds its slope. On the face of the orthant that the other entries
span the cost is smooth, so the usual verdict decides there, on those entries alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic
from jaxgd.methods.plan import MAX_FALLBACK_PARAMETERS, MAX_NEWTON_PARAMETERS
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.design import Curvature
from jaxgd.problem.objective import Objective
from jaxgd.problem.penalty import Penalised, chosen, embedded, orthant, penalised, smooth_part
from jaxgd.runtime.control import is_tracing
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.local import without_model
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rules import follows_cost
from jaxgd.verdict.tolerances import digits
from jaxgd.verdict.verdict import examine


def _cost_and_smooth_gradient(objective: Objective, x: Array) -> tuple[Array, Array]:
    return objective.plain_value(x), smooth_part(objective).plain_value_and_grad(x)[1]


@dataclass(frozen=True)
class Face(Objective):
    """The cost as a function of the `entries` of `point`, within the orthant that it lies in."""

    whole: Any = None
    problem: Any = None
    point: Array = None
    entries: Array = None
    pull: Array = None  # the penalty's gradient
    at_point: Any = None  # the cost, its smooth gradient, and the curvature

    def lifted(self, x: Array) -> Array:
        return embedded(x, self.entries, self.point)

    def _is_point(self, x: Array) -> bool:
        return not is_tracing() and np.array_equal(x, self.point[self.entries])

    def value(self, x: Array) -> Array:
        return self.whole.value(self.lifted(x))

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        if self._is_point(x):
            cost, gradient = self.at_point[:2]
        else:
            cost, gradient = self.whole.evaluate(_cost_and_smooth_gradient, self.lifted(x))
        return cost, gradient[self.entries] + self.pull

    def _curvature(self, x: Array) -> Curvature:
        if self._is_point(x):
            return self.at_point[2]
        return self.problem.curvature(self.lifted(x), self.entries)

    def derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        times, matrix = self._curvature(x)
        matrix = np.array(list(map(times, np.eye(x.size)))) if matrix is None else matrix
        return *self.value_and_grad(x), matrix

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        times = self._curvature(x).times
        return lambda v: times(v).astype(v.dtype)

    def iterate(
        self, function: Callable[..., Any], *arguments: Any, evaluations: float, **static: Any
    ) -> Any:
        return function(self, *arguments, **static)


def face_at(objective: Objective, x: Array) -> Face:
    problem, whole = penalised(objective), objective.reference
    cost, gradient = whole.evaluate(_cost_and_smooth_gradient, x)
    signs, box = orthant(x, gradient, problem.weights, problem.box, objective.eps)
    entries = chosen((signs != 0) | (problem.weights == 0))
    pull = (problem.weights * signs).astype(x.dtype)[entries]
    curvature = None if is_tracing() or not pull.size else problem.curvature(x, entries)
    box = Bounds(*(end[entries].astype(x.dtype) for end in box))
    shared = whole.function, box, whole.layout, problem.smooth.traits, whole.sharding
    own = {"point": x, "entries": entries, "pull": pull, "at_point": (cost, gradient, curvature)}
    return Face(*shared, whole=whole, problem=problem, **own)


def zeros_hold(face: Face, start: Array) -> Array:
    """Whether the slopes at the zeros can be believed, if the rest has kinks or custom rules."""
    problem: Penalised = face.problem
    x, traits, holds = face.point, face.traits, np.True_
    xp, (cost, gradient, _) = namespace(x), face.at_point
    if traits.custom:
        local = without_model(cost, gradient, np.zeros(x.size, bool))
        holds &= follows_cost(Site(replace(problem.smooth, bounds=problem.box), x, start, local))
    is_zero = orthant(x, gradient, problem.weights, problem.box, face.eps).signs == 0
    nudge = digits(face.eps) ** 2 * (abs(x).max() + (x == 0).all()) * generic(x) * is_zero
    for side in (1, -1) if traits.kinked else ():
        beside = problem.smooth.value_and_grad(problem.box.clip(x + side * nudge).astype(x.dtype))
        weights = problem.weights * (1 + digits(face.eps))
        signs = orthant(x, beside[1], weights, problem.box, face.eps).signs
        holds &= ~xp.any(is_zero & (signs != 0) & (weights != 0))
    return holds


def examine_penalised(
    objective: Objective, x: np.ndarray, start: np.ndarray, thorough: bool
) -> Finding:
    with np.errstate(all="ignore"):
        face = face_at(objective, x)
        entries, (cost, _, curvature) = face.entries, face.at_point
        if curvature is None:
            kind, empty = Kind.MINIMUM if np.isfinite(cost) else Kind.NOT_FINITE, np.zeros(0)
            found = Finding(kind, x[entries], without_model(float(cost), empty, empty > 0), empty)
        else:
            dense = MAX_NEWTON_PARAMETERS if curvature.matrix is None else MAX_FALLBACK_PARAMETERS
            found = examine(face, x[entries], start[entries], thorough, dense)
        # At a kink of the rest, the slope that balances the face may not be the one at the zeros.
        if found.kind == Kind.MINIMUM and (found.at_kink or not zeros_hold(face, start)):
            found = replace(found, kind=Kind.SHORT, cause=Cause.UNKNOWN, involved=())
    return _lifted(face, found)


def _lifted(face: Face, found: Finding) -> Finding:
    x, local, weights = face.point, found.local, face.problem.weights

    def spread(part: np.ndarray) -> np.ndarray:
        return embedded(part, face.entries, np.zeros(x.size))

    whole = without_model(local.cost, spread(local.gradient), ~spread(~local.held))
    parts = {"hessian_diagonal": spread(local.hessian_diagonal), "step": spread(local.step)}
    return replace(
        found,
        x=x,
        local=replace(whole, rough=local.rough, **parts),
        left=spread(found.left),
        better=None if found.better is None else face.lifted(found.better),
        involved=tuple(face.entries[list(found.involved)].tolist()),
        zeros=(int(((x == 0) & (weights != 0)).sum()), int(np.count_nonzero(weights))),
    )
