"""The step that Newton's methods share: minimise a quadratic model where it can be trusted.

A line search along that step then shortens or lengthens it, and so sets the next radius.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.arrival import has_arrived
from jaxgd.methods.contract import State
from jaxgd.methods.line_search import Point, line_search
from jaxgd.methods.linear import clamp, inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, while_loop
from jaxgd.verdict.tolerances import cost_noise, extent, tiny

WOLFE_CURVATURE = 0.25  # below 1/e and 8/27, so that steps lengthen on an exponential or a quartic
PATIENCE = 8  # steps in a row with no fall that the cost can show
MARGIN = 0.1  # of the tolerance; the last step is taken too, and squares what is left
POOR, GOOD = 0.25, 0.6  # shares of the predicted fall, at which the radius halves or doubles
SCALE_MEMORY, SIZE_MEMORY = 0.25, 0.9  # what one step leaves of a larger curvature, or entry
FADED = 1e-8  # a step may not leave a parameter this share of the slope that it should have
FACES = 6  # of the bounds that one step may try; later steps go on from there
BACKTRACKS = (1, 0.5, 0.25, 0.1)  # shares of a step to try, clipped, on the model
ROUGHEST, FINEST = 0.1, 1e-6  # the error that a solver may leave in a step
SHARPENING = 0.03  # the most that this error shrinks by in one step


class Memory(NamedTuple):
    start: Array
    scales: Array  # the largest curvature of each parameter lately
    size: Array  # the largest entry lately
    radius: Array  # infinite until a full Newton step has failed
    shift: Array  # the last that the Hessian needed, from which the next search starts
    accuracy: Array  # how well the model has predicted, which is all that a solver need match
    gain_left: Array
    idle: Array


class Region(NamedTuple):
    """The steps with sum(weights * step**2) <= radius**2.

    While `is_open`, a step to the minimum of a convex model may be of any length. Along a direction
    whose curvature is only rounding it is huge, which suits only a cost that `may_leap`.
    """

    weights: Array
    radius: Array
    is_open: Array
    shift: Array
    accuracy: Array
    may_leap: bool = False


class Proposal(NamedTuple):
    step: Array
    shift: Array
    is_limited: Array  # by the radius, or by more bounds than one step may meet


class Model(NamedTuple):
    """A quadratic model. `solve(gradient, held, region)` minimises it over the other entries."""

    cost: Array
    gradient: Array
    held: Array
    hessian_diagonal: Array
    scales: Array  # the same, but positive for each parameter that has any effect
    times: Callable[[Array], Array]
    solve: Callable[[Array, Array, Region], Proposal]
    is_iterative: bool = False
    bending: Callable[[Array], Callable[[Array], Array]] | None = None  # of a step's trial points
    project: Callable[[Array], Array] | None = None  # a step into the bounds, in place of clipping


def first_state(x: Array) -> State:
    number, zeros = x.dtype.type, namespace(x).zeros_like(x)
    zero, radius, accuracy = number(0), number(np.inf), number(ROUGHEST)
    return State(x, memory=Memory(x, zeros, zero, radius, zero, accuracy, radius, np.int32(0)))


def assumed_curvature(x: Array, gradient: Array, hessian_diagonal: Array) -> Array:
    """Where there is none, enough to move a parameter by its own size."""
    xp = namespace(gradient)
    return xp.where(hessian_diagonal > 0, 0, abs(gradient) / xp.where(x == 0, 1, abs(x)))


def take_step(objective: Objective, state: State, model: Model) -> tuple[State, Array, Array]:
    """The next state, the cost before the step, and the step that the model proposed."""
    x, old, eps = state.x, state.memory, objective.eps
    cost, gradient, _, hessian_diagonal = model[:4]
    xp, noise = namespace(gradient), cost_noise(x, cost, hessian_diagonal, eps)
    scales = xp.maximum(model.scales, old.scales * SCALE_MEMORY)
    size = xp.maximum(abs(x).max(), old.size * SIZE_MEMORY)
    # A polynomial that is straight that way falls for ever, or soon rises. A wave does neither.
    region = _region(x, old, model, scales, size)._replace(may_leap=objective.is_polynomial)
    if objective.bounds is None:
        step, shift, is_limited = model.solve(gradient, model.held, region)
    else:
        step, shift, is_limited = _within_bounds(objective, x, model, region)

    image, here = model.times(step), Point(x, cost, gradient)
    can_strand = objective.traits.fading and not objective.traits.kinked
    is_stranded = _plateau_test(gradient, step, image, noise) if can_strand else None
    bend = None if model.bending is None else model.bending(step)
    new, length = line_search(objective, here, step, noise, WOLFE_CURVATURE, is_stranded, bend)

    predicted = -inner(step, gradient + image / 2)
    ratio = either(predicted > noise, (cost - new.cost) / predicted, cost * 0 + 1).astype(x.dtype)
    taken = length * extent(step, region.weights)
    grown = xp.maximum(2 * taken, either(is_limited, region.radius, old.radius))
    kept = either(ratio < POOR, taken / 2, taken)
    radius = either(length < 1, taken, either((ratio > GOOD) | (length > 1), grown, kept))
    finest = xp.maximum(old.accuracy * SHARPENING, max(FINEST, eps**0.5))
    accuracy = clamp(abs(1 - ratio), finest, x.dtype.type(ROUGHEST))

    arrived = ~is_limited & has_arrived(x, step, cost, hessian_diagonal, old.start, eps, MARGIN)
    idle = either(new.cost < cost - noise, np.int32(0), old.idle + 1)
    radius, shift = either(radius > 0, radius, old.radius), either(shift > 0, shift, old.shift)
    missed = (predicted * (abs(1 - ratio) + model.is_iterative * old.accuracy**2)).astype(x.dtype)
    gain_left = either(is_limited | (length != 1), x.dtype.type(np.inf), missed)
    gain_left = either(arrived, x.dtype.type(0), xp.maximum(gain_left, tiny(x.dtype)))
    memory = Memory(old.start, scales, size, radius, shift, accuracy, gain_left, idle)
    return State(new.x, arrived | (length == 0) | (idle >= PATIENCE), memory), cost, step


def _region(x: Array, old: Memory, model: Model, scales: Array, size: Array) -> Region:
    xp, radius = namespace(scales), old.radius
    is_open = xp.isinf(radius)
    # At first: the step that each parameter would take by itself, or a way off a stationary point.
    alone = extent(model.gradient, xp.where(scales > 0, 1 / scales, 0))
    least = 1e-3 * (abs(model.cost) ** 0.5 + extent(x - old.start, model.hessian_diagonal))
    first = xp.maximum(alone, least).astype(x.dtype)
    radius = either(is_open, first + (first == 0), radius)
    # Curvature alone would let a parameter that hardly matters here go any distance, while the
    # fall in the others hides the harm. So none may move by more than the largest one's size.
    # Where they are many, that holds for their mean move.
    leash = either(size > 0, (radius / size) ** 2 / (x.size if model.is_iterative else 1), size)
    return Region(xp.maximum(scales, leash), radius, is_open, old.shift, old.accuracy)


def _plateau_test(
    gradient: Array, step: Array, image: Array, noise: Array
) -> Callable[[Array, Array], Array]:
    """A leap onto a plateau may lower the cost, but there is no way back from one."""
    xp, slopes = namespace(gradient), abs(gradient)
    matters = slopes * abs(step) > noise

    def is_stranded(length: Array, new_gradient: Array) -> Array:
        expected = xp.minimum(abs(gradient + length * image), slopes)
        return (matters & (abs(new_gradient) < FADED * expected) & (expected > 1e-3 * slopes)).any()

    return is_stranded


class _Face(NamedTuple):
    proposal: Proposal
    slopes: Array  # the model's gradient after that step
    held: Array
    tried: Array


def _within_bounds(objective: Objective, x: Array, model: Model, region: Region) -> Proposal:
    """Entries that meet a bound stay on it, and the model is minimised again over the rest.

    Clipping alone would spoil the balance between the entries, and so make steps tiny.
    """
    assert objective.bounds is not None
    xp, number, gradient = namespace(model.gradient), x.dtype.type, model.gradient
    # A hair wide, so that rounding cannot leave an entry just short of its bound.
    low, high = ((end - x) * number(1 + 4 * objective.eps) for end in objective.bounds)

    def explore(face: _Face) -> _Face:
        so_far = face.proposal.step
        direction, shift, is_limited = model.solve(face.slopes, face.held, region)
        ends = xp.where(direction > 0, high, low) - so_far
        room = xp.where(direction == 0, np.inf, ends / direction)
        is_limited |= face.proposal.is_limited
        nearest, whole = room.min(), Proposal(so_far + direction, shift, is_limited)
        if xp is np and not nearest < 1:
            return _Face(whole, face.slopes, face.held, np.int32(FACES))

        def clipped(share: Array, project: Any = None) -> tuple[Array, ...]:
            step = xp.where(room <= share, so_far + ends, so_far + share * direction)
            if project is not None:
                step = xp.clip(project(so_far + share * direction), low, high)
            image = model.times(step)
            return inner(step, gradient + image / 2), step, image, share

        best = clipped(xp.minimum(nearest, 1))
        for share in BACKTRACKS:
            if xp is np and model.project is not None and best[3] > nearest:
                break
            other = clipped(number(share), model.project)
            best = either((share > nearest) & (other[0] < best[0]), other, best)
        _, step, image, share = best
        step = either((inner(step, gradient) < 0) | (face.tried == 0), step, so_far)
        tried = either(nearest < 1, face.tried + 1, np.int32(FACES))
        has_met = (room <= share) | ((step != so_far) & ((step <= low) | (step >= high)))
        # A step that is cut short says nothing of what is left to gain.
        whole = whole._replace(is_limited=is_limited | ((nearest < 1) & (tried == FACES)))
        return _Face(whole._replace(step=step), gradient + image, face.held | has_met, tried)

    none = Proposal(xp.zeros_like(gradient), number(0), np.False_)
    start = _Face(none, gradient, xp.asarray(model.held), np.int32(0))
    return while_loop(lambda face: face.tried < FACES, explore, start).proposal
