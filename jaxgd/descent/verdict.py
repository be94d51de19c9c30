"""Is this point a minimum? Judged from gradient and curvature on the user's own cost."""

import enum
from dataclasses import dataclass, replace

import numpy as np

from jaxgd.descent import krylov
from jaxgd.descent.kinks import is_minimum_at_kink
from jaxgd.descent.local import Local, from_hessian, from_normal_equations, is_finite
from jaxgd.descent.probes import LADDER, RATIO, Course, Probe, Prober
from jaxgd.methods.plan import FEW
from jaxgd.methods.tolerance import digits, extent, shortfall, unnoticed
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective

MAX_PROBED = 8  # doubtful directions; each may take 40 evaluations
CHEAP_HESSIAN = 10**7  # numbers computed; beyond it, first try to settle the matter with less


class Kind(enum.Enum):
    MINIMUM = enum.auto()
    SHORT = enum.auto()
    SADDLE = enum.auto()
    PLATEAU = enum.auto()
    UNBOUNDED = enum.auto()
    NOT_FINITE = enum.auto()


@dataclass(frozen=True)
class Finding:
    """`involved` holds the entries that a saddle, plateau, fall or flat valley concerns."""

    kind: Kind
    x: np.ndarray
    local: Local
    left: np.ndarray  # each entry of the step, as a multiple of its tolerance
    better: np.ndarray | None = None  # a lower point, from which a method may go on
    involved: tuple[int, ...] = ()
    at_kink: bool = False
    ill_conditioned: bool = False  # the way down lies along a direction lost in rounding


def examine(
    objective: Objective, x: np.ndarray, start: np.ndarray, thorough: bool = True, dense: int = FEW
) -> Finding:
    """The verdict at `x`. Unless `thorough`, a point that is plainly short is not looked into."""
    with np.errstate(all="ignore"):
        local = _survey(objective, x, start, thorough, dense)
        left = shortfall(x, local.step, local.cost, local.stiffness, start, objective.eps)
        finding = Finding(Kind.SHORT, x, local, left)
        if not is_finite(local):
            return replace(finding, kind=Kind.NOT_FINITE)
        limits = np.finfo(objective.traits.precision)
        if local.cost < -(float(limits.max) ** 0.9):  # only overflow has stopped the fall
            return replace(finding, kind=Kind.UNBOUNDED, involved=(int(np.abs(x).argmax()),))
        if not thorough and left.max() > 1 and not objective.traits.kinked:
            return finding
        finding = _smooth_verdict(Prober(objective, x, local), finding, start)
        has_underflowed = abs(local.cost) < float(limits.tiny) ** 0.8 and objective.traits.fading
        if finding.kind == Kind.SHORT and has_underflowed:
            return Finding(Kind.PLATEAU, x, local, left, involved=_involved(local.step, local))
        may_be_kink = objective.traits.kinked and finding.kind in (Kind.SHORT, Kind.SADDLE)
        if may_be_kink and not local.rough and is_minimum_at_kink(objective, x, start, local.cost):
            return Finding(Kind.MINIMUM, x, local, left, at_kink=True)
        return finding


def _survey(
    objective: Objective, x: np.ndarray, start: np.ndarray, thorough: bool, dense: int
) -> Local:
    if isinstance(objective, LeastSquares):
        return from_normal_equations(objective, x)
    is_costly = len(x) > dense or (len(x) > 8 and len(x) * objective.work > CHEAP_HESSIAN)
    if is_costly and not thorough and (short := krylov.clearly_short(objective, x, start)):
        return short
    return from_hessian(objective, x) if len(x) <= dense else krylov.from_products(objective, x)


def _smooth_verdict(prober: Prober, finding: Finding, start: np.ndarray) -> Finding:
    local, objective = prober.local, prober.objective
    if finding.left.max() > 1 or local.rough:
        return _look_ahead(prober, finding)

    step, valley = local.step.copy(), list[int]()
    size = max(extent(finding.x, local.stiffness), abs(local.cost) ** 0.5) or 1.0
    for i, unit in enumerate(local.doubtful[:MAX_PROBED]):
        direction, involved = size * unit, _involved(unit, local)
        sides = _both_ways(prober, direction)
        if sides[-1].falls:
            kind = Kind.SADDLE if i < local.negative or not _slopes(prober, sides[-1]) else None
            found = _after_fall(finding, sides[-1], involved, kind)
            return replace(found, ill_conditioned=found.kind == Kind.SHORT)
        curvature = _steady_curvature(prober, direction, sides)
        if _is_against_kink(prober, direction):
            return finding
        if curvature is None:
            valley += involved
        else:
            step -= direction * (local.gradient @ direction) / curvature
    left = shortfall(finding.x, step, local.cost, local.stiffness, start, objective.eps)
    if left.max() > 1:
        found = replace(finding, local=replace(local, step=step), left=left, ill_conditioned=True)
        return replace(found, better=prober.moved(step))

    for index, reach in _weak_entries(prober):
        direction = reach * (np.arange(len(step)) == index)
        sides = _both_ways(prober, direction)
        if sides[-1].falls:
            kind = None if _slopes(prober, sides[-1]) else Kind.PLATEAU
            return _after_fall(finding, sides[-1], (index,), kind)
        if _is_against_kink(prober, direction):
            return finding
        courses = {side.course for side in sides}
        is_exact_zero = local.cost == 0 and not objective.traits.fading
        is_unread = courses == {Course.LEVEL} and prober.is_unread(index)
        if Course.LEVEL in courses and not (is_exact_zero or is_unread):
            return replace(finding, kind=Kind.PLATEAU, involved=(index,))
        if Course.LEVEL in courses or min(side.length for side in sides) > 1e-2:
            valley.append(index)
    return _confirm(prober, replace(finding, involved=tuple(sorted(set(valley)))))


def _look_ahead(prober: Prober, finding: Finding) -> Finding:
    """Short of a minimum. Is there one ahead at all, and does the model's step lead lower?"""
    step, local = prober.local.step, prober.local
    target = prober.moved(step)
    change = prober.cost(target) - local.cost
    if change < -prober.noise(target):
        probe = prober.follow(step, 1, change)
        return _after_fall(finding, probe, _involved(step, local), None)
    if change <= prober.noise(target) and not np.array_equal(target, finding.x):
        return replace(finding, better=target)
    probe = prober.climb(step, LADDER[LADDER < 1])
    return replace(finding, better=probe.x) if probe.falls else finding


def _confirm(prober: Prober, finding: Finding) -> Finding:
    """A tiny step proves little at an inflection, such as x**3 has. The cost must rise past it."""
    local, traits = prober.local, prober.objective.traits
    minimum = replace(finding, kind=Kind.MINIMUM)
    proved = traits.degree <= (1 if isinstance(prober.objective, LeastSquares) else 2)
    gain = -local.gradient @ local.step
    if proved or not gain > 0:
        return minimum
    length = max(16, (200 * prober.noise(finding.x) / gain) ** 0.5)
    probe = prober.climb(local.step, np.array([length]))
    if not probe.falls:
        return minimum
    return _after_fall(finding, probe, _involved(local.step, local), Kind.SADDLE)


def _both_ways(prober: Prober, direction: np.ndarray) -> list[Probe]:
    """Probes downhill and then uphill. It ends early on one that falls."""
    direction = -direction if prober.local.gradient @ direction > 0 else direction
    first = prober.climb(direction)
    return [first] if first.falls else [first, prober.climb(-direction)]


def _is_against_kink(prober: Prober, direction: np.ndarray) -> bool:
    """The gradient promises a fall that the cost did not deliver. Others may, along the kink."""
    slope = abs(prober.local.gradient @ direction)
    return prober.objective.traits.kinked and bool(slope > 1e3 * prober.noise(prober.x))


def _slopes(prober: Prober, probe: Probe) -> bool:
    """Whether the gradient accounts for a fall, so that the point was not stationary."""
    return bool(prober.local.gradient @ (probe.x - prober.x) < 1e-3 * probe.change)


def _after_fall(
    finding: Finding, probe: Probe, involved: tuple[int, ...], kind: Kind | None
) -> Finding:
    ahead = {Course.FALLS_FOR_EVER: Kind.UNBOUNDED, Course.FALLS_AND_LEVELS: Kind.PLATEAU}
    kind = kind or ahead.get(probe.course, Kind.SHORT)
    better = None if kind == Kind.UNBOUNDED else probe.x
    return replace(finding, kind=kind, better=better, involved=involved)


def _steady_curvature(prober: Prober, direction: np.ndarray, sides: list[Probe]) -> float | None:
    """A curvature too small for the Hessian to hold, if the cost shows it at two distances."""
    if any(side.course != Course.RISES for side in sides):
        return None
    near = RATIO * max(side.length for side in sides)
    first, second = (
        (sum(prober.cost(prober.moved(s * t * direction)) for s in (1, -1)) - 2 * prober.local.cost)
        / t**2
        for t in (near, RATIO * near)
    )
    return second if abs(first - second) < second / 20 else None


def _weak_entries(prober: Prober) -> list[tuple[int, float]]:
    """Entries with so little curvature that it may be fading away, each with a natural length."""
    x, local, objective = prober.x, prober.local, prober.objective
    floor = unnoticed(x, local.cost, local.stiffness, objective.eps)
    excused = (np.abs(local.step) > digits(objective.eps) * np.abs(x)) | (floor > 1e3 * np.abs(x))
    fading = excused & (np.abs(x + local.step) > np.abs(x) / 2) & objective.traits.fading
    weak = np.flatnonzero(~local.held & ((local.stiffness == 0) | fading))
    weak = weak[np.argsort(-np.abs(local.gradient[weak]), kind="stable")][:MAX_PROBED]
    return [
        (int(i), float(abs(x[i]) or 1 if floor[i] == 0 else max(abs(x[i]), floor[i]))) for i in weak
    ]


def _involved(direction: np.ndarray, local: Local) -> tuple[int, ...]:
    shares = np.abs(direction) * np.sqrt(np.where(local.stiffness > 0, local.stiffness, 1))
    return tuple(np.flatnonzero(shares > 1e-4 * shares.max()).tolist())
