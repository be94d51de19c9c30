"""Newton's method in a trust region: x <- x - length * (H + shift)⁻¹ gradient."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.conjugate_gradients import Product
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import without
from jaxgd.methods.linear import (
    cholesky,
    diagonal,
    generic,
    inner,
    least_shift,
    plus_diagonal,
    times,
    unit_diagonal,
)
from jaxgd.methods.trust_region import (
    Memory,
    Model,
    Proposal,
    Region,
    assumed_curvature,
    first_state,
    take_step,
)
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if, while_loop

__all__ = ["Memory", "Newton", "Scaled", "advance", "model_of", "newton", "within_radius"]

SHORT, LONG = 0.8, 1.2  # shares of the radius between which a step counts as reaching it
# A slight downward curvature promises much at the radius, and would throw its parameters there.
NUDGE = 0.01  # of the radius: the move off a ridge, which the line search may lengthen
MAX_SHIFTS = 40  # to try for one step; a handful is usual


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Method):
    name = "Newton"

    def init(self, objective: Objective, x: Array) -> State:
        return first_state(x)

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        return take_step(objective, state, dense_model(objective, state.x))[:2]

    def gain_left(self, state: State) -> Array:
        return state.memory.gain_left


def advance(objective: Objective, state: State) -> tuple[State, Array, Array]:
    """For a cost that changes between steps: the next state, the cost, and the full Newton step."""
    afresh = state._replace(memory=state.memory._replace(radius=state.x.dtype.type(np.inf)))
    return take_step(objective, afresh, dense_model(objective, state.x))


def dense_model(objective: Objective, x: Array) -> Model:
    return model_of(objective, x, *objective.derivatives(x))


def model_of(objective: Objective, x: Array, cost: Array, gradient: Array, hessian: Array) -> Model:
    xp, held = namespace(gradient), objective.held(x, gradient)
    gradient = without(objective, held, gradient)
    hessian = xp.where(xp.isfinite(hessian), hessian, 0)
    scales = hessian_diagonal = abs(diagonal(hessian))
    if xp is not np or not hessian_diagonal.all():
        assumed = assumed_curvature(x, gradient, hessian_diagonal)
        hessian, scales = plus_diagonal(hessian, assumed), hessian_diagonal + assumed
        # With no slope either, only its coupling to others gives a parameter's units.
        scales = xp.where(scales > 0, scales, abs(hessian).max(1))
    solve = functools.partial(_solve, hessian, scales, objective.eps)
    product = functools.partial(times, hessian)
    return Model(cost, gradient, held, hessian_diagonal, scales, product, solve)


class _Search(NamedTuple):
    shift: Array  # the next to try
    low: Array  # the largest that was too small
    high: Array  # the smallest that was enough, which gave `step`
    step: Array
    tries: Array


def _solve(
    hessian: Array, scales: Array, eps: float, gradient: Array, held: Array, region: Region
) -> Proposal:
    matrix, unit = unit_diagonal(hessian, scales, held)
    matrix = plus_diagonal(matrix, least_shift(len(unit), eps))

    def factor(addend: Array) -> tuple[Product, Array]:
        return cholesky(plus_diagonal(matrix, addend))

    scaled = Scaled(unit, functools.partial(times, matrix), factor, abs(matrix).sum(1).max())
    return within_radius(scaled, eps, gradient, region)


class Scaled(NamedTuple):
    """A Hessian in the `unit`s in which its diagonal is 1. A held entry's unit is zero."""

    unit: Array
    times: Product
    factor: Callable[[Array], tuple[Product, Array]]  # as `cholesky`, with more on the diagonal
    norm: Array  # its largest absolute row sum


def within_radius(matrix: Scaled, eps: float, gradient: Array, region: Region) -> Proposal:
    """Moré and Sorensen's search for the shift at which the step just reaches the radius."""
    xp, number, radius, unit = namespace(gradient), gradient.dtype.type, region.radius, matrix.unit
    b, weights = -gradient * unit, region.weights * unit * unit

    def attempt(search: _Search) -> _Search:
        shift, low, high, best, tries = search
        solve, definite = matrix.factor(shift * weights)
        step = solve(b)
        length = inner(weights * step, step) ** 0.5
        is_curved = inner(b, step) > 2 * least_shift(len(unit), eps) * inner(step, step)
        is_curved |= region.may_leap
        fits = definite & ((length <= LONG * radius) | (region.is_open & (shift == 0) & is_curved))
        low, high, best = either(fits, (low, shift, step), (shift, high, best))
        found = fits & ((length >= SHORT * radius) | (high <= 2 * low))
        if xp is np and found:
            return _Search(shift, low, high, best, np.int32(MAX_SHIFTS))
        # Newton's method on 1 / length, which is nearly linear in the shift.
        slope = inner(weights * step, solve(weights * step))
        guess = either(definite, shift + (length / radius - 1) * length**2 / slope, region.shift)
        between = xp.maximum((low * high) ** 0.5, low + 1e-3 * (high - low))
        between = either(high > 2 * low, between, high)
        shift = either((low < guess) & (guess < high), guess, between)
        return _Search(shift, low, high, best, either(found, np.int32(MAX_SHIFTS), tries + 1))

    enough = inner(b, b) ** 0.5 / radius + matrix.norm  # by Gershgorin's theorem
    start = _Search(number(0), number(0), enough, b * 0, np.int32(0))
    _, _, shift, step, _ = while_loop(lambda search: search.tries < MAX_SHIFTS, attempt, start)
    is_short = inner(weights * step, step) ** 0.5 < SHORT * radius

    def off_the_ridge(step: Array) -> Array:
        """Two inverse iterations lean a vector to the most negative curvature."""
        solve, _ = matrix.factor(shift * weights)
        way = solve(weights * solve(weights * generic(b)))
        way = way / inner(weights * way, way) ** 0.5
        curves_down = inner(way, matrix.times(way)) < -(eps**0.5) * inner(way, way)
        way = way * NUDGE * radius
        return either(curves_down, step + either(inner(b, way) < 0, -way, way), step)

    # On a ridge of symmetry the gradient leads to the saddle and never off it.
    step = once_if(is_short & (shift > 0), off_the_ridge, step)
    return Proposal(unit * step, shift, (shift > 0) & ~is_short)


def newton() -> Method:
    """Newton's method in a trust region: a handful of steps, for up to some hundred parameters."""
    return Newton()
