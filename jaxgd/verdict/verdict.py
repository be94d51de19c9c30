"""Is this point a minimum? Judged from gradient and curvature on the user's own cost."""

import enum
from dataclasses import dataclass, replace

import numpy as np

from jaxgd.methods.plan import CHEAP_HESSIAN, MAX_NEWTON_PARAMETERS
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.verdict import krylov
from jaxgd.verdict.kinks import is_minimum_at_kink
from jaxgd.verdict.local import Local, from_hessian, from_normal_equations, is_finite
from jaxgd.verdict.probes import LADDER, RATIO, Course, Probe, Prober
from jaxgd.verdict.tolerances import digits, extent, overshoot, shortfall, travelled, weakness

NEARBY = 100  # tolerances; a lower point there shows that this one is no minimum
MAX_PROBED = 8  # doubtful directions; each may take 40 evaluations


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
    objective: Objective,
    x: np.ndarray,
    start: np.ndarray,
    thorough: bool = True,
    dense: int = MAX_NEWTON_PARAMETERS,
) -> Finding:
    """The verdict at `x`. Unless `thorough`, a point that is plainly short is not looked into."""
    with np.errstate(all="ignore"):
        local = _survey(objective, x, start, thorough, dense)
        left = _left(objective, x, start, local)
        finding = Finding(Kind.SHORT, x, local, left)
        if not is_finite(local):
            return replace(finding, kind=Kind.NOT_FINITE)
        limits = np.finfo(objective.traits.precision)
        if local.cost < -(float(limits.max) ** 0.9):  # only overflow has stopped the fall
            return replace(finding, kind=Kind.UNBOUNDED, involved=(int(np.abs(x).argmax()),))
        prober = Prober(objective, x, local, start)
        if not thorough and _is_plainly_short(prober, float(left.max())):
            return finding
        finding = _smooth_verdict(prober, finding)
        has_underflowed = abs(local.cost) < float(limits.tiny) ** 0.8 and objective.traits.fading
        if finding.kind == Kind.SHORT and has_underflowed:
            return Finding(Kind.PLATEAU, x, local, left, involved=_involved(local.step, local))
        may_be_kink = objective.traits.kinked and finding.kind in (Kind.SHORT, Kind.SADDLE)
        if may_be_kink and not local.rough and is_minimum_at_kink(objective, x, start, local.cost):
            return Finding(Kind.MINIMUM, x, local, left, at_kink=True)
        return finding


def _is_plainly_short(prober: Prober, left: float) -> bool:
    """At a kink the step may be long even at the minimum, so the cost must be seen to fall."""
    if not prober.objective.traits.kinked:
        return left > 1
    if not NEARBY < left < np.inf:
        return False
    x = prober.moved(prober.local.step * NEARBY / left)
    return prober.cost(x) < prober.local.cost - prober.noise(x)


def _left(objective: Objective, x: np.ndarray, start: np.ndarray, local: Local) -> np.ndarray:
    """If the step lands on zero to rounding, the minimum is there, and less nearness will do."""
    eps, hessian_diagonal = objective.eps, local.hessian_diagonal
    lands = extent(x + local.step, hessian_diagonal) <= 1e3 * eps * extent(x, hessian_diagonal)
    zero = eps**0.5 if lands and not isinstance(objective, LeastSquares) else 0
    return shortfall(x, local.step, local.cost, hessian_diagonal, start, eps, zero)


def proved_at_kink(objective: Objective, x: np.ndarray) -> Finding:
    """The finding at a point that a method has itself proved to be a minimum."""
    cost, zeros = float(objective.value(x)), np.zeros(len(x))
    local = Local(cost, zeros, zeros > 0, zeros, zeros)
    return Finding(Kind.MINIMUM, x, local, zeros, at_kink=True)


def _survey(
    objective: Objective, x: np.ndarray, start: np.ndarray, thorough: bool, dense: int
) -> Local:
    if isinstance(objective, LeastSquares):
        return from_normal_equations(objective, x)
    is_costly = len(x) > dense or (len(x) > 8 and len(x) * objective.work > CHEAP_HESSIAN)
    if is_costly and not thorough and (short := krylov.clearly_short(objective, x, start)):
        return short
    return from_hessian(objective, x) if len(x) <= dense else krylov.from_products(objective, x)


def _smooth_verdict(prober: Prober, finding: Finding) -> Finding:
    if finding.left.max() > 1 or prober.local.rough:
        return _look_ahead(prober, finding)
    finding = replace(finding, kind=Kind.MINIMUM)
    for test in (_test_doubtful_directions, _test_weak_entries, _test_beyond_the_step):
        finding = test(prober, finding)
        if finding.kind != Kind.MINIMUM:
            break
    return finding


def _test_doubtful_directions(prober: Prober, finding: Finding) -> Finding:
    """Each may be a way down, a flat valley, or a valley whose curvature the Hessian lost."""
    local, x = prober.local, prober.x
    if not local.doubtful:
        return finding
    step, valley = local.step.copy(), set[int]()
    # Towards a flat minimum at zero, such as x**4 has, each probe finds a little more for ever.
    near_zero = digits(prober.objective.eps) * travelled(x, prober.start, local.hessian_diagonal)
    size = max(extent(x, local.hessian_diagonal), abs(local.cost) ** 0.5) or 1.0
    for i, unit in enumerate(local.doubtful[:MAX_PROBED]):
        direction, involved = size * unit, _involved(unit, local)
        sides = _both_ways(prober, direction)
        if sides[-1].falls and np.all(np.abs([x, sides[-1].x]) <= near_zero):
            continue
        if sides[-1].falls:
            kind = Kind.SADDLE if i < local.negative or not _slopes(prober, sides[-1]) else None
            found = _after_fall(finding, sides[-1], involved, kind)
            return replace(found, ill_conditioned=found.kind == Kind.SHORT)
        if _is_against_kink(prober, direction):
            return replace(finding, kind=Kind.SHORT)
        if (curvature := _steady_curvature(prober, direction, sides)) is None:
            valley.update(involved)
        else:
            step -= direction * (local.gradient @ direction) / curvature
    longer = replace(local, step=step)
    if (left := _left(prober.objective, x, prober.start, longer)).max() > 1:
        return Finding(Kind.SHORT, x, longer, left, prober.moved(step), ill_conditioned=True)
    return replace(finding, involved=tuple(sorted(valley)))


def _test_weak_entries(prober: Prober, finding: Finding) -> Finding:
    """A parameter with next to no curvature may be on a plateau, or simply be of no account."""
    traits, valley = prober.objective.traits, set(finding.involved)
    weak, reach = _weak_entries(prober)
    # Several may have an effect only together, as in a product.
    for pattern in _sign_patterns(weak.size):
        direction = np.zeros_like(reach)
        direction[weak] = pattern * reach[weak]
        if (probe := _both_ways(prober, direction)[-1]).falls and not _slopes(prober, probe):
            return _after_fall(finding, probe, tuple(sorted(weak.tolist())), Kind.PLATEAU)
    for index in weak[:MAX_PROBED].tolist():
        direction = reach * (np.arange(len(reach)) == index)
        sides = _both_ways(prober, direction)
        if sides[-1].falls:
            kind = None if _slopes(prober, sides[-1]) else Kind.PLATEAU
            return _after_fall(finding, sides[-1], (index,), kind)
        if _is_against_kink(prober, direction):
            return replace(finding, kind=Kind.SHORT)
        levels = sum(side.course == Course.LEVEL for side in sides)
        is_exact_zero = prober.local.cost == 0 and not traits.fading
        is_harmless = is_exact_zero or (levels == 2 and prober.is_unread(index))
        if (levels or traits.jumps) and not is_harmless:
            return replace(finding, kind=Kind.PLATEAU, involved=(index,))
        if levels or min(side.length for side in sides) > 1e-2:
            valley.add(index)
    return replace(finding, involved=tuple(sorted(valley)))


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


def _test_beyond_the_step(prober: Prober, finding: Finding) -> Finding:
    """A tiny step proves little at an inflection, such as x**3 has. The cost must rise past it."""
    local, traits = prober.local, prober.objective.traits
    proved = traits.degree <= (1 if isinstance(prober.objective, LeastSquares) else 2)
    gain = -local.gradient @ local.step
    if proved or not gain > 0:
        return finding
    length = overshoot(gain, prober.noise(finding.x))
    if not prober.slope(prober.moved(length * local.step), local.step) < 0:
        return finding
    probe = prober.climb(local.step, np.array([length]))
    return (
        _after_fall(finding, probe, _involved(local.step, local), Kind.SADDLE)
        if probe.falls
        else finding
    )


def _sign_patterns(size: int) -> list[np.ndarray]:
    if size < 2:
        return []
    return [np.ones(size), *np.random.default_rng(0).choice([-1, 1], (3, size))]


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


def _weak_entries(prober: Prober) -> tuple[np.ndarray, np.ndarray]:
    """The entries whose curvature may be fading away, steepest first, and all natural lengths."""
    x, local, objective = prober.x, prober.local, prober.objective
    weak, reach = weakness(x, local.step, local.cost, local.hessian_diagonal, objective.eps)
    indices = np.flatnonzero(
        ~local.held & ((local.hessian_diagonal == 0) | (weak & objective.traits.fading))
    )
    return indices[np.argsort(-np.abs(local.gradient[indices]), kind="stable")], reach


def _involved(direction: np.ndarray, local: Local) -> tuple[int, ...]:
    shares = np.abs(direction) * np.sqrt(
        np.where(local.hessian_diagonal > 0, local.hessian_diagonal, 1)
    )
    return tuple(np.flatnonzero(shares > 1e-4 * shares.max()).tolist())
