"""The test of optimality that `minimize`, `argmin`, `fit` and `fit_many` share.

A point is a clear minimum if the cost curves up in every free direction, the Newton step is within
the tolerance, and one evaluation past that step bears the model out. Any other point is either
short of a minimum or doubtful, and `doubts.py` decides which.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner, times
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import once_if
from jaxgd.verdict import krylov
from jaxgd.verdict.local import Local, from_gram, from_hessian
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rules import follows_cost
from jaxgd.verdict.tolerances import CLEARLY, MODEL_ERROR, OVERSHOOT, extent, shortfall, square_root


class Assessment(NamedTuple):
    local: Local
    left: Array  # each entry of the step, as a multiple of its tolerance
    is_clear: Array


@functools.singledispatch
def local_model(objective: Objective, x: Array, dense: int, guide: Objective | None) -> Local:
    """Each sort of objective registers its own. A matrix may have up to `dense` rows."""
    if x.size > dense:
        return krylov.from_products(objective, x)
    return from_hessian(objective, x, guide)


@local_model.register
def _(objective: LeastSquares, x: Array, dense: int, guide: Objective | None) -> Local:
    return from_gram(objective, x, guide)


def assess(
    objective: Objective, x: Array, start: Array, dense: int = 0, guide: Objective | None = None
) -> Assessment:
    """The cost and gradient are those of `objective`. Curvature may come from a quicker `guide`."""
    local = local_model(objective, x, dense, guide)
    left, site = distance_left(objective, x, start, local), Site(objective, x, start, local)
    is_clear = local.is_regular & (left.max() <= 1)
    if local.axes is None or is_quadratic(objective):
        return Assessment(local, left, is_clear)
    is_clear = once_if(is_clear, lambda _: model_holds(site._replace(guide=guide)), is_clear)
    if objective.traits.custom:
        is_clear = once_if(is_clear, lambda _: follows_cost(site), is_clear)
    return Assessment(local, left, is_clear)


def is_quadratic(objective: Objective) -> bool:
    if isinstance(objective, LeastSquares):
        return objective.traits.degree <= 1 and objective.loss is None
    return objective.traits.degree <= 2


def distance_left(objective: Objective, x: Array, start: Array, local: Local) -> Array:
    """If the step lands on zero to rounding, the minimum is there, and less nearness will do."""
    eps, hessian_diagonal, zero = objective.eps, local.hessian_diagonal, 0
    if not isinstance(objective, LeastSquares):
        lands = extent(x + local.step, hessian_diagonal) <= 1e3 * eps * extent(x, hessian_diagonal)
        zero = lands * eps**0.5
    return shortfall(x, local.step, local.cost, hessian_diagonal, start, eps, zero)


@functools.lru_cache(maxsize=64)
def _uneven(size: int) -> np.ndarray:
    return 0.75 + generic(np.zeros(size)) / 4


def model_holds(site: Site) -> Any:
    """Whether the gradient and the cost are as forecast well past the step, along every axis.

    A tiny step proves nothing by itself: there is one at an inflection, on an asymptote, and beside
    a singularity. At each of them the curvature changes by its own size within a few steps.
    """
    local, objective = site.local, site.objective
    xp, axes = namespace(local.axes), local.axes
    length = extent(site.x, local.hessian_diagonal)
    reach = square_root(CLEARLY * site.noise(site.x)) + objective.eps**0.7 * length
    slopes = times(axes.T, local.gradient)
    moves = xp.maximum(OVERSHOOT * abs(slopes), reach * _uneven(len(slopes)))
    moves = xp.copysign(moves, -slopes) * axes.any(0)

    def holds(moves: Array) -> Array:
        cost, gradient = site.sample(site.moved(times(axes, moves)))
        turned = times(axes.T, xp.where(local.held, 0, gradient)) - slopes
        surprise = cost - local.cost - inner(slopes + turned / 2, moves)
        is_smooth = abs(surprise) <= MODEL_ERROR * inner(moves, moves) / 4
        return (abs(turned - moves) <= MODEL_ERROR * abs(moves)).all() & is_smooth

    return holds(moves) & holds(-moves) if objective.traits.kinked else holds(moves)
