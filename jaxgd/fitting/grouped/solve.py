"""Finds and judges the minimum of a `Joint`, in time linear in the groups.

A clear minimum needs only the Gauss-Newton step. A group that leaves doubt is fitted by itself,
with the shared parameters held, and so gets the probes and the message of any other fit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.descent.diagnosis import converged_message
from jaxgd.errors import NotFiniteError
from jaxgd.fitting.blocks import Factored, blocks
from jaxgd.fitting.grouped.joint import Joint
from jaxgd.fitting.lockstep import Points, descend, little_left, rounding
from jaxgd.fitting.reading.pointwise import uneven
from jaxgd.inputs.layout import Layout
from jaxgd.methods.levenberg_marquardt import MARGIN
from jaxgd.methods.linear import generic
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import Counts, LeastSquares
from jaxgd.results import Fit, Status
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.local import from_normal_equations, without_model
from jaxgd.verdict.messages import about_cause
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rules import follows_cost, misled_entries
from jaxgd.verdict.tolerances import CLEARLY, MODEL_ERROR, SOLVER_ROOM, digits, shortfall

STEPS, ROUNDS = 200, 8
IDLE_STEPS = 12  # that gain only rounding: a direction that is lost never passes the tolerance
JUMP = 10  # times what curvature explains: a change in slope beyond this is a kink

# From a group, its parameters and their bounds. None if it has too few points to be fitted.
Alone = Callable[[int, np.ndarray, Bounds], Fit | None]


class Solved(NamedTuple):
    x: np.ndarray
    cost: float
    status: Status
    message: str
    steps: int


def solve_joint(joint: Joint, start: np.ndarray, shown: Layout, alone: Alone) -> Solved:
    x, steps, pinned = start, 0, np.zeros(start.size, bool)
    shared, eps, last = int(joint.is_shared.sum()), joint.objective.eps, np.inf
    for _ in range(ROUNDS):
        here, taken = together(joint, x, _holding(joint.box, x, pinned))
        x, cost, steps = here.x[0], float(here.cost[0]), steps + taken
        if not np.isfinite(cost + here.gradient.sum()):
            _refuse_not_finite(joint, x, alone)
        pinned = _at_kinks(joint, here)
        factored, left = _judged(joint, here, start, pinned)
        is_short, failure, has_fallen, noise = left > 1, None, False, rounding(here, eps)[0]
        is_fading = _fading(joint, here, factored)
        if (is_short | is_fading | factored.is_flat).any():
            rows = apart(joint, x[joint.entries])[0]
            rows, failure = _with_doubts_settled(joint, rows, start, alone)
            x = joint.vector(rows)
            has_fallen = joint.points(x[None]).cost[0] < cost - noise
        if not (is_short.any() or has_fallen) or not cost < last - noise:
            break
        last = cost
    x, lost = here.x[0], np.flatnonzero(factored.is_flat[:shared])
    if (failure := _wrong_rule(joint, x) or failure) is not None:
        return Solved(x, cost, *failure, steps)
    if is_short.any() or has_fallen:
        moving = shown.listed(np.argsort(-left)[: max(is_short.sum(), 1)])
        message = f"The steps ended short of a minimum in {moving}. Try a start nearer the answer."
        if isinstance(joint.objective, Counts):
            message += " If a mean falls to zero in empty bins, give bounds that keep it positive."
        return Solved(x, cost, Status.STALLED, message, steps)
    if not (lost.size and _has_faded(joint, here, start, lost)):
        lost = np.flatnonzero(is_fading[:shared])
    if lost.size:
        message = (
            f"The model has lost its dependence on {shown.listed(lost)}, so this is a plateau and "
            "no minimum. Try a start nearer the answer, or give bounds."
        )
        return Solved(x, cost, Status.PLATEAU, message, steps)
    whole = replace(joint.objective, layout=shown, bounds=joint.box)
    finding = Finding(Kind.MINIMUM, x, without_model(cost, here.gradient[0], pinned), left)
    return Solved(x, cost, Status.CONVERGED, converged_message(whole, finding, steps), steps)


def held_at(box: Bounds | None, point: Points) -> np.ndarray:
    return np.zeros(point.x.shape[1], bool) if box is None else box.held(point.x, point.gradient)[0]


def _holding(box: Bounds | None, x: np.ndarray, mask: np.ndarray) -> Bounds | None:
    if not mask.any():
        return box
    low, high = (-np.inf, np.inf) if box is None else box
    return Bounds(np.where(mask, x, low), np.where(mask, x, high))


def together(joint: Joint, x: np.ndarray, box: Bounds | None) -> tuple[Points, int]:
    eps, idle = joint.objective.eps, 0
    is_idle = little_left(0, 0, eps)

    def arrived(point: Points, step: np.ndarray) -> np.ndarray:
        nonlocal idle
        idle += int(is_idle(point, step)[0])
        given = point.x[0], step[0], point.cost[0], point.curvature.diagonal()[0], x, eps
        return np.array([idle > IDLE_STEPS or shortfall(*given).max() <= MARGIN])

    found = descend(joint.points, x[None], box, STEPS, eps, arrived)
    return found.points, found.steps


def apart(joint: Joint, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's row of parameters after a descent in its own ones, and its cost there."""
    eps, shared = joint.objective.eps, joint.is_shared

    def evaluate(rows: np.ndarray, groups: np.ndarray) -> Points:
        cost, slopes, gram = joint.each(LeastSquares.normal_equations, rows, groups)
        return Points(rows, cost.astype(float), slopes.astype(float), blocks(gram))

    box = _holding(joint.objective.bounds, rows[0], shared)
    ends = descend(evaluate, rows, box, STEPS, eps, little_left(0, 0, eps)).points
    return ends.x, ends.cost


@np.errstate(all="ignore")
def _judged(
    joint: Joint, point: Points, start: np.ndarray, also_held: np.ndarray
) -> tuple[Factored, np.ndarray]:
    """The curvature, and each entry of the step as a multiple of its tolerance."""
    eps, held = joint.objective.eps, held_at(joint.box, point) | also_held
    factored, diagonal = point.curvature.factored(held, eps), point.curvature.diagonal()[0]
    step = -(factored.root @ (factored.root.T @ point.gradient[0]))
    left = shortfall(point.x[0], step, point.cost[0], diagonal * ~held, start, eps)
    return factored, left / (SOLVER_ROOM if joint.objective.traits.inexact else 1)


def _wrong_rule(joint: Joint, x: np.ndarray) -> tuple[Status, str] | None:
    """All groups have the same custom derivative rules, so one group's cost can check them."""
    part = joint.parts[0]
    if not joint.objective.traits.custom:
        return None
    objective = part.stack.objective.with_data({i: own[0] for i, own in part.stack.own.items()})
    row = x[joint.entries[part.bucket.rows[0]]]
    with np.errstate(all="ignore"):
        site = Site(objective, row, row, from_normal_equations(objective, row))
        if follows_cost(site):
            return None
        finding = Finding(Kind.SHORT, row, site.local, row, None, misled_entries(site), Cause.RULE)
    return Status.STALLED, about_cause(objective, finding)


@np.errstate(all="ignore")
def _fading(joint: Joint, point: Points, factored: Factored) -> np.ndarray:
    """The entries whose effect changes within a move that the cost barely shows.

    On an asymptote the step passes the tolerance only because the cost can fall no further.
    """
    reach = (CLEARLY * rounding(point, joint.objective.eps)[0]) ** 0.5
    move = reach * (factored.root @ generic(np.zeros(factored.root.shape[1])))
    xs = (point.x + np.stack([move, -move])).astype(point.x.dtype)
    xs, before = xs if joint.box is None else joint.box.clip(xs), point.curvature.diagonal()
    holds = abs(joint.points(xs).curvature.diagonal() - before) <= MODEL_ERROR * before
    is_kinked = joint.objective.traits.kinked  # where the effect may jump on one side
    return (move != 0) & ~(holds.any(0) if is_kinked else holds.all(0))


def _at_kinks(joint: Joint, point: Points) -> np.ndarray:
    """The entries on both sides of which, within their tolerance, the cost rises from a kink."""
    x, pinned = point.x[0], np.zeros(point.x.size, bool)
    if not joint.objective.traits.kinked:
        return pinned
    reach = digits(joint.objective.eps) * abs(x)
    for entries in joint.entries.T:
        move = np.zeros_like(x)
        move[entries] = reach[entries]
        xs = np.stack([x - move, x + move])
        before, after = joint.points(xs if joint.box is None else joint.box.clip(xs)).gradient
        jumps = after - before > JUMP * 2 * reach * point.curvature.diagonal()[0]
        pinned[entries] = ((before < 0) & (after > 0) & jumps)[entries]
    return pinned


def _with_doubts_settled(
    joint: Joint, rows: np.ndarray, start: np.ndarray, alone: Alone
) -> tuple[np.ndarray, tuple[Status, str] | None]:
    """The rows, with those that are no clear minimum fitted alone; and the first failure."""
    point = joint.points(joint.vector(rows)[None])
    held = _at_kinks(joint, point)
    held[: joint.is_shared.sum()] = True
    factored, left = _judged(joint, point, start, held)
    in_doubt = (factored.is_flat | (left > 1) | _fading(joint, point, factored)) & ~held
    for group in np.flatnonzero(in_doubt[joint.entries].any(1)).tolist():
        if (fit := _fitted_alone(joint, group, rows[group], alone)) is not None:
            rows[group] = fit.spread.x
            if not fit.converged:
                return rows, (fit.status, fit.message)
    return rows, None


def _fitted_alone(joint: Joint, group: int, row: np.ndarray, alone: Alone) -> Fit | None:
    box = _holding(joint.objective.bounds, row, joint.is_shared)
    return alone(group, row, box or Bounds(row - np.inf, row + np.inf))


def _refuse_not_finite(joint: Joint, x: np.ndarray, alone: Alone) -> None:
    cost, slopes, _ = joint.by_group(LeastSquares.normal_equations, x[None])
    group = int(np.isfinite(cost[0] + slopes[0].sum(1)).argmin())
    _fitted_alone(joint, group, x[joint.entries[group]], alone)  # which can name the line
    raise NotFiniteError("At the start, the model or its slope is not finite.")


def _has_faded(joint: Joint, point: Points, start: np.ndarray, lost: np.ndarray) -> bool:
    """Whether shared parameters are undetermined only here, and not by the form of the model.

    With another parameter on a bound, such as a height of 0, they may rightly have no effect.
    """
    if (
        joint.box is not None
        and (held_at(joint.box, point) & (joint.box.low < joint.box.high)).any()
    ):
        return False
    is_used = np.repeat(joint.objective.traits.used, np.diff(joint.objective.layout.offsets))
    if (is_used[joint.is_shared][lost] & (point.curvature.diagonal()[0, lost] == 0)).any():
        return True
    near = uneven(start) if joint.box is None else joint.box.clip(uneven(start))
    held = held_at(joint.box, point)
    return (
        not joint.points(near[None])
        .curvature.factored(held, joint.objective.eps)
        .is_flat[lost]
        .all()
    )
