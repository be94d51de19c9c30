"""Newton's method on a merit function, whose penalties make it stiff across the constraints.

That stiffness is known exactly. So it preconditions the solves for many parameters, and it bends
each step back onto curved constraints, along which a straight step could only creep.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods import trust_region
from jaxgd.methods.conjugate_gradients import Product, equilibrate
from jaxgd.methods.contract import State
from jaxgd.methods.line_search import without
from jaxgd.methods.linear import (
    cholesky,
    clamp,
    diagonal,
    evened,
    inner,
    least_shift,
    plus_diagonal,
    product,
    scaled_solver,
    times,
)
from jaxgd.methods.newton import LONG, Newton, model_of
from jaxgd.methods.truncated_newton import OPEN, steihaug
from jaxgd.methods.trust_region import (
    FACES,
    Model,
    Proposal,
    Region,
    assumed_curvature,
    first_state,
    take_step,
)
from jaxgd.problem.feasible_set import MAX_DENSE_PARAMETERS
from jaxgd.problem.merit import Curvature, Merit, next_multipliers
from jaxgd.problem.objective import Objective
from jaxgd.problem.sparse_matrices import normal_solver
from jaxgd.runtime.control import either, is_tracing, while_loop
from jaxgd.verdict.tolerances import extent

CORRECTIONS = 4  # of one trial point; each costs an evaluation of the constraints
DAMPING = 10  # times the curvature that a penalty takes away by giving
SHIFTS = 6  # to try for one step; each costs a factorisation
PROJECTIONS = 20  # likewise; each about halves the free entries that are left to settle
NEGLIGIBLE = 1e-2  # of a step's gain: a penalty that is not worth correcting


class Memory(NamedTuple):
    """A penalty times a small miss is a poor multiplier, so the Hessian takes a `guess`."""

    region: trust_region.Memory
    guess: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MeritNewton(Newton):
    is_sparse: bool = jax.tree.static(default=False)

    @property
    def compiles(self) -> bool:  # type: ignore[override]
        return not self.is_sparse

    def init(self, objective: Objective, x: Array) -> State:
        assert isinstance(objective, Merit)
        return State(x, memory=Memory(first_state(x).memory, objective.terms.multipliers))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        assert isinstance(objective, Merit)
        x, (region, guess), feasible = state.x, state.memory, objective.feasible
        whole = replace(objective, guess=guess)
        model = (_from_hessian if x.size <= MAX_DENSE_PARAMETERS else _from_products)(whole, x)
        if not feasible.is_linear:
            model = model._replace(bending=functools.partial(_bending, whole, x, model))
        new, cost, step = take_step(whole, State(x, memory=region), model)
        if not feasible.is_linear:
            guess = _next_guess(whole, x, new.x, step, model.scales)
        return new._replace(memory=Memory(_past_rows(whole, state, new), guess)), cost

    def gain_left(self, state: State) -> Array:
        return state.memory.region.gain_left


def _next_guess(whole: Merit, x: Array, new: Array, step: Array, scales: Array) -> Array:
    """It moves towards the multipliers that the model forecast, as far as the step was taken."""
    values, jacobian = whole.feasible.jacobian(x)
    forecast = next_multipliers(whole.feasible, whole.terms, values + times(jacobian, step))
    taken = inner(scales * step, new - x) / inner(scales * step, step)
    share = clamp(taken.astype(float), np.float64(0), np.float64(1))
    return whole.guess + share * (namespace(forecast).nan_to_num(forecast) - whole.guess)


def _past_rows(whole: Merit, old: State, new: State) -> trust_region.Memory:
    """A row that the step ran into is part of the next model, so the radius need not shrink."""
    was_pressed, is_pressed = whole.is_pressed(old.x), whole.is_pressed(new.x)
    before, after = old.memory.region.radius, new.memory.radius
    keeps = (after < before) & (before < np.inf) & (is_pressed & ~was_pressed).any()
    return new.memory._replace(radius=either(keeps, before, after))


def stiff_solver(soft: Array, jacobian: Array, penalties: Array, held: Array) -> Product:
    """Solves with diag(`soft`) + Jᵀ diag(`penalties`) J, over the entries not `held`."""
    xp, is_free = namespace(soft, penalties), ~held & (soft > 0)
    unit = xp.where(is_free, 1 / xp.where(is_free, soft, 1) ** 0.5, 0)
    if not is_tracing():
        jacobian, penalties = jacobian[penalties > 0], penalties[penalties > 0]
    rows = jacobian * penalties[:, None] ** 0.5 * unit
    (count, size), eps = rows.shape, np.finfo(rows.dtype).eps

    def one_plus(gram: Array) -> Product:
        return cholesky(plus_diagonal(gram, 1 + len(gram) * eps * diagonal(gram)))[0]

    if not count:
        return lambda b: (unit**2 * b).astype(b.dtype)
    if hasattr(rows, "tocsr"):
        solve = normal_solver(np.ones(size), rows.tocsr())
    elif count >= size:
        solve = one_plus(product(rows.T, rows))
    else:  # by Woodbury's formula
        small = one_plus(product(rows, rows.T))

        def solve(b: Array) -> Array:
            return b - times(rows.T, small(times(rows, b)))

    return lambda b: (unit * solve(unit * b)).astype(b.dtype)


def diagonals(whole: Merit, curvature: Curvature, x: Array) -> tuple[Array, Array]:
    """The size of the Hessian's diagonal: the Lagrangian's part, and the whole."""
    soft = evened(equilibrate(curvature.lagrangian_times, x))
    total = (soft + curvature.penalties @ curvature.jacobian**2).astype(x.dtype)
    return namespace(soft).maximum(soft, whole.eps**0.75 * total), total


def _from_hessian(whole: Merit, x: Array) -> Model:
    """Along a valley of minima whose multipliers vary, the merit curves slightly down.

    That is the penalty giving way, and no way to a lower cost. So it is damped, and not followed.
    """
    (cost, gradient, hessian), stiff = whole.derivatives(x), whole.stiff_part(x)
    xp, soft, total = namespace(hessian), hessian - stiff, abs(diagonal(hessian))
    if not whole.feasible.is_linear:
        rounding = 10 * least_shift(x.size, whole.eps)  # a flat valley needs no damping
        _, is_definite = scaled_solver(hessian, whole.held(x, gradient), rounding)
        give = xp.where(diagonal(stiff) > 0, diagonal(stiff) / total**2, 0)
        damping = DAMPING * times(soft**2, give).astype(x.dtype)
        hessian = either(is_definite, hessian, plus_diagonal(hessian, damping))
    model = model_of(whole, x, cost, gradient, hessian)
    if x.size <= FACES:  # so few bounds can be met one by one
        return model
    soft = xp.maximum(abs(diagonal(soft)), whole.eps**0.5 * model.scales)
    return model._replace(project=functools.partial(_projected, whole, x, soft))


def _from_products(whole: Merit, x: Array) -> Model:
    (cost, gradient), curvature = whole.value_and_grad(x), whole.curvature(x)
    held, (soft, hessian_diagonal) = whole.held(x, gradient), diagonals(whole, curvature, x)
    xp = namespace(x)
    gradient = without(whole, held, gradient)
    assumed = assumed_curvature(x, gradient, hessian_diagonal)
    scales = hessian_diagonal + assumed
    addend = assumed + least_shift(1, whole.eps) * scales

    def times(v: Array) -> Array:
        return curvature.times(v) + addend * v

    def solve(gradient: Array, held: Array, region: Region) -> Proposal:
        """Where the penalties leave no curvature, a shift must hold the step to the radius.

        Cutting it short would also cut the part that restores the constraints.
        """
        weights, radius = region.weights, region.radius

        def solver(shift: Array) -> Product:
            return stiff_solver(
                soft + addend + shift * weights, curvature.jacobian, curvature.penalties, held
            )

        def shifted(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            shift, _, tries = carry
            precondition = solver(shift)
            step = precondition(gradient)
            length = extent(step, weights)
            is_long = length > either(region.is_open & (shift == 0), OPEN, LONG) * radius
            slope = inner(weights * step, precondition(weights * step))
            more = (length / radius - 1) * length**2 / slope
            return either(is_long, shift + more, shift), is_long, tries + 1

        solver = functools.cache(solver) if xp is np else solver
        start = radius * 0, np.True_, 0
        shift, _, _ = while_loop(lambda carry: carry[1] & (carry[2] < SHIFTS), shifted, start)
        wider = region._replace(radius=either(shift > 0, 2 * radius, radius))
        found = steihaug(lambda v: times(v) + shift * weights * v, -gradient, solver(shift), wider)
        return Proposal(found.step, shift, found.is_limited | (shift > 0))

    model = Model(cost, gradient, held, hessian_diagonal, scales, times, solve, is_iterative=True)
    return model._replace(project=functools.partial(_projected, whole, x, soft + addend))


def _projected(whole: Merit, x: Array, soft: Array, step: Array) -> Array:
    """`step` within the bounds, where the free entries make up for what clipping does to the rows.

    On a simplex this is Michelot's projection.
    """
    assert whole.bounds is not None
    xp, (jacobian, penalties) = namespace(step), whole.pressed(x)
    low, high = ((end - x) * x.dtype.type(1 + 4 * whole.eps) for end in whole.bounds)

    def make_up(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        ends, held, count = carry
        moved = xp.where(held, ends, step)
        miss = times(jacobian.T, penalties * times(jacobian, moved - step))
        moved -= stiff_solver(soft, jacobian, penalties, held)(miss).astype(step.dtype)
        ends = xp.clip(moved, low, high)
        is_outside = ends != moved
        return ends, held | is_outside, xp.where(is_outside.any(), count + 1, PROJECTIONS)

    ends = xp.clip(step, low, high)
    start = ends, (ends <= low) | (ends >= high), 0
    return while_loop(lambda carry: carry[2] < PROJECTIONS, make_up, start)[0]


def _bending(whole: Merit, x: Array, model: Model, step: Array) -> Callable[[Array], Array]:
    """Moves a trial point until the constraints take the values that the model forecast for it."""
    feasible, xp, (jacobian, penalties) = whole.feasible, namespace(x), whole.pressed(x)
    values = feasible.jacobian(x)[0]
    held = model.held if whole.bounds is None else whole.bounds.touched(whole.clip(x + step))
    give = whole.eps**0.5 * model.scales.astype(float)
    solver = functools.cache(lambda: stiff_solver(give, jacobian, penalties, held))
    if xp is not np:  # ahead of the loops; NumPy waits to see whether it is needed
        solver()
    negligible = NEGLIGIBLE * abs(inner(model.gradient, step))

    def bend(straight: Array) -> Array:
        forecast = values + times(jacobian, straight - x)
        farthest = extent(straight - x, give)

        def correct(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            best, least, point, count = carry
            miss = xp.where(penalties > 0, feasible.values(point) - forecast, 0)
            penalty = inner(penalties * miss, miss)
            penalty = xp.where(extent(point - straight, give) <= farthest, penalty, np.inf)
            goes_on = (penalty < least / 2) & (penalty > negligible) & (count < CORRECTIONS)
            best = xp.where(penalty < least, point, best)
            if xp is not np or goes_on:
                move = solver()(times(jacobian.T, penalties * miss))
                point = whole.clip((point - move).astype(x.dtype))
            return best, penalty, point, xp.where(goes_on, count + 1, -1)

        start = straight, np.float64(np.inf), straight, 0
        return while_loop(lambda carry: carry[3] >= 0, correct, start)[0]

    return bend
