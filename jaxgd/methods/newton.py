"""Newton's method, safeguarded: x <- x - length * (H + shift)⁻¹ gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.arrival import has_arrived
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import Point, downhill, line_search, without
from jaxgd.methods.linear import (
    cholesky,
    diagonal,
    generic,
    inner,
    least_shift,
    plus_diagonal,
    unit_diagonal,
)
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if, while_loop
from jaxgd.verdict.tolerances import cost_noise, extent

WOLFE_CURVATURE = 0.25  # below 1/e and 8/27, so that steps lengthen on an exponential or a quartic
PATIENCE = 8  # steps in a row with no fall that the cost can show
FIRST_SHIFT = 1e-2


class Memory(NamedTuple):
    start: Array
    shift: Array  # the last that was needed, from which the next search starts
    idle: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Method):
    name = "Newton"
    needs_compiled_init = False

    def init(self, objective: Objective, x: Array) -> State:
        return State(x, memory=Memory(x, x.dtype.type(FIRST_SHIFT), np.int32(0)))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        return advance(objective, state)[:2]


def advance(objective: Objective, state: State) -> tuple[State, Array, Array]:
    """The next state, the cost before the step, and the full Newton step."""
    x, (start, last_shift, idle), eps = state.x, state.memory, objective.eps
    cost, gradient, hessian = objective.derivatives(x)
    xp, held = namespace(gradient), objective.held(x, gradient)
    gradient = without(objective, held, gradient)
    hessian = xp.where(xp.isfinite(hessian), hessian, 0)
    hessian_diagonal = abs(diagonal(hessian))
    noise = cost_noise(x, cost, hessian_diagonal, eps)

    # Where there is no curvature, assume enough to move a parameter by its own size.
    assumed = xp.where(hessian_diagonal > 0, 0, abs(gradient) / xp.where(x == 0, 1, abs(x)))
    hessian = plus_diagonal(hessian, assumed)
    # With no slope either, only its coupling to others gives a parameter's units.
    scales = xp.where(
        hessian_diagonal + assumed > 0, hessian_diagonal + assumed, abs(hessian).max(1)
    )
    scaled, unit = unit_diagonal(hessian, scales, held)
    step, shift = _shifted_solve(scaled, -gradient * unit, last_shift, eps)
    gain, travelled = -inner(gradient * unit, step), extent(x - start, hessian_diagonal)

    def off_the_ridge(step: Array) -> Array:
        escape = _most_negative(scaled, shift)
        reach = xp.maximum(abs(cost) ** 0.5, travelled)
        sign = xp.where(inner(gradient * unit, escape) > 0, -1, 1)
        return step + (escape * sign * (reach + (reach == 0))).astype(step.dtype)

    # On a ridge of symmetry the gradient leads to the saddle and never off it.
    at_saddle = (shift > eps**0.5) & (gain <= noise + 1e-6 * travelled**2)
    direction = downhill(objective, x, unit * once_if(at_saddle, off_the_ridge, step))

    new, length = line_search(
        objective, Point(x, cost, gradient), direction, noise, WOLFE_CURVATURE
    )
    arrived = has_arrived(x, direction, cost, hessian_diagonal, start, eps, 0.1)
    idle = either(new.cost < cost - noise, np.int32(0), idle + 1)
    done = arrived | (length == 0) | (idle >= PATIENCE)
    shift = either(shift > least_shift(x.size, eps), shift, last_shift)
    return State(new.x, done, Memory(start, shift, idle)), cost, direction


def _shifted_solve(matrix: Array, b: Array, last: Array, eps: float) -> tuple[Array, Array]:
    """Solve with about the least shift that makes `matrix` positive definite. Also gives that."""
    xp, number = namespace(b), b.dtype.type

    def attempt(previous: tuple[Array, ...]) -> tuple[Array, ...]:
        shift = previous[0]
        shift = either(
            shift < 0, number(least_shift(len(b), eps)), xp.maximum(4 * shift, last / 16)
        )
        solve, definite = cholesky(plus_diagonal(matrix, shift))
        return shift, definite | ~xp.isfinite(shift), solve(b)

    start = (number(-1), np.False_, b)
    shift, _, step = while_loop(lambda tried: ~tried[1], attempt, start)
    return step, shift


def _most_negative(matrix: Array, shift: Array) -> Array:
    """A unit vector that leans to the most negative curvature, by two inverse iterations."""
    solve, _ = cholesky(plus_diagonal(matrix, shift))
    vector = solve(solve(generic(matrix[0])))
    return vector / inner(vector, vector) ** 0.5


def newton() -> Method:
    """Newton's method with a line search: a handful of steps, for up to some hundred parameters."""
    return Newton()
