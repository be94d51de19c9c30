"""Decides, by probes, about a point that the test of optimality did not find a clear minimum."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner, times
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import either, once_if
from jaxgd.verdict import kinks
from jaxgd.verdict.finding import Cause, Kind
from jaxgd.verdict.local import Local, from_normal_equations, resolved
from jaxgd.verdict.optimality import distance_left, is_quadratic
from jaxgd.verdict.probes import Probe, Site, climb
from jaxgd.verdict.rows import for_each, kept, unit_rows
from jaxgd.verdict.singular import is_singular
from jaxgd.verdict.tolerances import (
    CLEARLY,
    CURVE_REACH,
    DRIFT,
    LADDER,
    LOPSIDED,
    MAX_PROBED,
    OVERSHOOT,
    PARABOLIC,
    RATIO,
    SOLVER_ROOM,
    WIDE,
    digits,
    extent,
    tiny,
    travelled,
    weakness,
)

FLAT, WEAK, OUTWARD, OTHER = range(4)  # the sorts of direction that are probed


class Decision(NamedTuple):
    kind: Array
    cause: Array
    step: Array  # the model's, with any curvature that the probes measured
    involved: Array  # for each entry, whether the cause or a flat valley concerns it
    way: Array  # a move that lowers the cost, or zeros
    change: Array  # in the cost, by that move


def full_model(site: Site) -> Local:
    """The model at a point where the Hessian may be singular or indefinite."""
    objective, local = site.objective, site.local
    if local.hessian is None:
        return local
    if isinstance(objective, LeastSquares):
        return from_normal_equations(objective, site.x)
    is_close = distance_left(objective, site.x, site.start, local).max() <= 1
    noise = site.noise(site.x)
    is_settled = is_close | (-inner(local.gradient, local.step) > site.x.size * noise)
    if namespace(local.hessian) is np and local.is_regular and is_settled:
        return local
    return resolved(objective, local, noise * ~is_close)


def decide(site: Site, may_be_singular: bool = True) -> Decision:
    """The verdict at a site with a `full_model`."""
    objective, local, xp = site.objective, site.local, namespace(site.x)
    left = distance_left(objective, site.x, site.start, local).max()
    short = _without_way(site, Kind.SHORT)
    is_close = (left <= 1) & ~xp.asarray(local.rough)
    if objective.traits.inexact:  # then the step is partly error, and the cost must bear it out
        fall = local.cost - site.cost(site.moved(local.step))
        is_close |= (left <= SOLVER_ROOM) & (fall < -inner(local.gradient, local.step) / 4)
    is_regular = ~(is_singular(site) if may_be_singular else np.False_)
    is_close &= site.noise(site.x) < np.inf
    decision = once_if(is_regular & is_close, lambda _: _probed(site), short)
    if objective.traits.kinked and site.x.size <= kinks.MAX_SIZE:
        may_be = (decision.kind == Kind.SHORT) | (decision.kind == Kind.SADDLE)
        decision = once_if(is_regular & may_be, lambda old: _at_kink(site, old), decision)
    singular = short._replace(cause=np.int32(Cause.SINGULAR))
    return either(is_regular, decision, singular)


def _without_way(site: Site, kind: Kind) -> Decision:
    size = site.x.size
    nowhere = np.zeros(size, bool), np.zeros(size), np.float64(0)
    return Decision(np.int32(kind), np.int32(Cause.UNKNOWN), site.local.step, *nowhere)


def _codes(kind: Array, cause: Array) -> tuple[Array, Array]:
    xp = namespace(kind, cause)
    return xp.asarray(kind, np.int32)[()], xp.asarray(cause, np.int32)[()]


def _at_kink(site: Site, decision: Decision) -> Decision:
    is_minimum, is_idle, way = kinks.test(site)
    traits = site.objective.traits
    is_lost = is_idle.any() & (traits.fading or traits.jumps)
    kind, cause = either(
        is_lost, _codes(Kind.PLATEAU, Cause.NO_EFFECT), _codes(Kind.MINIMUM, Cause.KINK)
    )
    found = _without_way(site, Kind.MINIMUM)._replace(kind=kind, cause=cause, involved=is_idle)
    change = (site.cost(site.moved(way)) - site.local.cost).astype(float)
    leads_down = (change < -site.noise(site.x)) & ~decision.way.any()
    decision = either(leads_down, decision._replace(way=way, change=change), decision)
    return either(is_minimum, found, decision)


def _directions(site: Site) -> tuple[Array, np.ndarray]:
    """A row for each direction in doubt, of its natural length, and the sort of each."""
    objective, x, local = site.objective, site.x, site.local
    xp, traits, curvature = namespace(x), objective.traits, local.hessian_diagonal
    size = xp.maximum(extent(x, curvature), abs(local.cost) ** 0.5)
    size = size + (size == 0)

    flat = xp.asarray(local.doubtful, float).reshape(-1, x.size)
    rows = [size * flat[:MAX_PROBED]]
    if traits.fading and len(flat) > 1:  # an asymptote may hide among symmetries
        outward = (xp.stack([x, x - site.start]) * curvature) @ flat.T @ flat
        lengths = ((outward * outward) @ curvature) ** 0.5
        rows.append(kept(outward * size / lengths[:, None], lengths > size * WIDE**2))

    is_weak, reach = weakness(x, local.step, local.cost, curvature, site.start, objective.eps)
    is_weak = ~local.held & ((curvature == 0) | (is_weak & traits.fading))
    priority = abs(local.gradient)
    if local.hessian is None:  # among so many, some are weak only for lying near zero by chance
        priority = xp.where(is_weak, xp.where(curvature == 0, np.inf, reach), 0)
        is_weak &= priority >= xp.minimum(WIDE**2 * (x * x).mean() ** 0.5, priority.max())
    weak = unit_rows(is_weak, priority, MAX_PROBED) * reach

    # Weak entries may have an effect only together, as in a product.
    signs = np.vstack([np.ones(x.size), np.random.default_rng(0).choice([-1, 1], (3, x.size))])
    others = [kept(signs * is_weak * reach, xp.full(len(signs), is_weak.sum() > 1))]
    if not is_quadratic(objective):  # past the step the cost must rise, as it does not for x**3
        gain = -inner(local.gradient, local.step)
        steps = xp.maximum(OVERSHOOT, (CLEARLY * site.noise(x) / gain) ** 0.5) / LADDER[0]
        others.append(kept(steps * local.step[None], (gain > 0)[None] & xp.isfinite(steps)))
    if traits.kinked or traits.custom:  # the gradient may hide a slope in any direction
        sloped = xp.where(curvature > 0, size / curvature**0.5, 0) * generic(x)
        others.append(kept(sloped[None], sloped.any()[None]))
    # Far out on an asymptote, rounding may leave any gradient and Hessian at all.
    outward = (xp.stack([x * site.start.any(), x - site.start]) * ~local.held)[: 2 * traits.fading]
    groups = xp.vstack(rows), weak, kept(outward, outward.any(1)), xp.vstack(others)
    return xp.vstack(groups), np.repeat(range(len(groups)), [len(group) for group in groups])


def _probed(site: Site) -> Decision:
    """Each direction may hold a way down, a valley, a plateau, or curvature that was lost."""
    x, local, traits = site.x, site.local, site.objective.traits
    xp, (directions, sorts) = namespace(x), _directions(site)
    if not len(directions):
        return _without_way(site, Kind.MINIMUM)
    directions = directions * xp.where(directions @ local.gradient > 0, -1, 1)[:, None]
    slopes, is_present = directions @ local.gradient, directions.any(1)
    both = xp.stack([directions, -directions], 1).reshape(-1, x.size)
    probes = for_each(lambda direction: climb(site, direction), both)
    probes = Probe(*(field.reshape(-1, 2) for field in probes))  # downhill, then uphill
    is_flat, is_weak = is_present & (sorts == FLAT), is_present & (sorts == WEAK)
    has_overflowed = ~xp.isfinite(probes.change) & (probes.length > RATIO) & probes.rises
    is_level = (~(probes.falls | probes.rises) | has_overflowed) & is_present[:, None]

    curvature, is_steady = _steady_curvature(probes, slopes)
    is_steady &= is_flat & (np.arange(len(sorts)) < len(local.doubtful[:MAX_PROBED]))
    if local.hessian is None:  # an iteration's direction leaks, which makes a parabola of a valley
        is_steady &= slopes**2 > site.eps * abs(local.cost) * curvature
    step = local.step - xp.where(is_steady, slopes / curvature, 0) @ directions
    left = distance_left(site.objective, x, site.start, replace(local, step=step))

    # A slope of exactly zero where the cost has changed can only be the tread of a stair.
    has_jumped = (probes.slope == 0) & ~is_level & (abs(probes.change) > 0)
    jumps = is_weak & (slopes == 0) & has_jumped.any(1) & traits.jumps
    is_short = probes.is_plain & probes.rises & (probes.length <= RATIO)
    is_lopsided = (is_short & (probes.length[:, ::-1] >= LOPSIDED * RATIO)).any(1) & is_flat
    if not traits.kinked:
        is_lopsided |= (sorts == OUTWARD) & (is_short & is_level[:, ::-1]).any(1)
    is_faint = is_weak & is_level.any(1) & (traits.fading or traits.kinked)
    if traits.fading or traits.kinked:
        is_faint = once_if(
            is_faint.any(), lambda so: so & ~_are_unread(site, directions, so), is_faint
        )
    if traits.fading:
        scaled = (site.shares(directions) & (is_lopsided | is_faint)[:, None]).any(0)
        is_ratio = once_if(scaled.any(), lambda _: is_scale_free(site, scaled), np.False_)
        is_lopsided, is_faint = is_lopsided & ~is_ratio, is_faint & ~is_ratio
    is_idle = is_faint & is_level.all(1)
    runs_away = (is_lopsided | (is_faint & ~is_idle)) & traits.fading
    foreseen = (directions**2 @ local.hessian_diagonal)[:, None] * probes.length**2 / 2
    if traits.fading and not traits.kinked:  # an overflow makes a floor between walls far away
        is_floor = (probes.length.min(1) >= 1) & (probes.length.max(1) >= RATIO) & ~is_level.any(1)
        is_idle |= is_weak & is_floor & (foreseen[:, 0] == 0)
    can_be_lower = (local.cost != 0) | traits.fading
    # The gradient promises a fall that the cost did not deliver. Others may, along the kink.
    is_blocked = (is_flat | is_weak) & (abs(slopes) > 1e3 * site.noise(x)) & traits.kinked

    falls = probes.falls.any(1)
    row = falls.argmax()
    side = probes.falls[row].argmax()
    way = directions[row] * probes.length[row, side] * (1 - 2 * side) * falls.any()
    change = probes.change[row, side] * falls.any()
    is_stationary = inner(local.gradient, way) >= 1e-3 * change
    is_saddle = is_stationary | (row < local.negative) | (sorts_of(sorts, row) == OTHER)
    is_saddle &= sorts_of(sorts, row) != OUTWARD
    is_dead = is_stationary & ~(directions[row] * local.hessian_diagonal).any()
    is_dead |= is_stationary & (sorts_of(sorts, row) == WEAK)
    is_first = np.arange(len(sorts)) == row

    own = xp.maximum(abs(directions), abs(site.start)) * (directions != 0)
    is_wide = probes.length.min(1) * abs(directions).max(1) > WIDE * own.max(1)
    is_wide &= ~(abs(probes.change - foreseen) < PARABOLIC * foreseen).any(1)
    is_wide |= is_level.any(1)
    is_linear = abs(probes.change - probes.slope * probes.length) < PARABOLIC * probes.change
    is_linear &= probes.rises & (probes.change < CLEARLY * site.noise(x))
    outcomes = [
        (jumps & (can_be_lower | falls), Kind.PLATEAU, Cause.JUMP),
        (falls & is_first & is_dead, Kind.PLATEAU, Cause.NO_EFFECT),
        (falls & is_first & is_saddle, Kind.SADDLE, Cause.UNKNOWN),
        (falls & is_first & is_flat, Kind.SHORT, Cause.CORRELATED),
        (falls & is_first | is_blocked, Kind.SHORT, Cause.UNKNOWN),
        (is_steady & (left.max() > 1), Kind.SHORT, Cause.CORRELATED),
        (runs_away, Kind.PLATEAU, Cause.RUNAWAY),
        (is_idle & can_be_lower, Kind.PLATEAU, Cause.NO_EFFECT),
        ((is_flat | is_weak) & is_linear.all(1) & traits.kinked, Kind.MINIMUM, Cause.KINK),
        ((is_flat & ~is_steady) | (is_weak & is_wide), Kind.MINIMUM, Cause.UNKNOWN),
    ]
    rows, kinds, causes = (xp.asarray(column) for column in zip(*outcomes))
    first = xp.where(rows.any(), rows.any(1).argmax(), len(rows) - 1)
    involved = (site.shares(directions) & rows[first][:, None]).any(0)
    involved &= causes[first] != Cause.KINK
    decision = Decision(*_codes(kinds[first], causes[first]), step, involved, way, change)
    if is_quadratic(site.objective) or local.root is None:
        return decision
    flat = directions[np.flatnonzero(sorts <= WEAK)]
    may_curve = (decision.kind == Kind.MINIMUM) & flat.any()
    return once_if(may_curve, lambda old: _along_curves(site, flat, old), decision)


def _along_curves(site: Site, flat: Array, decision: Decision) -> Decision:
    """A way down may bend away from every straight line, as y = -x**2 does for y**2 + 2 y x**2."""
    xp, axes = namespace(site.x), site.local.axes

    def to_floor(move: Array) -> tuple[Array, Array]:
        gradient = xp.where(site.local.held, 0, site.sample(site.moved(move))[1])
        way = move - times(axes, times(axes.T, gradient))
        change = (site.cost(site.moved(way)) - site.local.cost).astype(float)
        return way, xp.where(change < -CLEARLY * site.noise(site.moved(way)), change, 0)

    ways, changes = for_each(to_floor, xp.vstack([flat, -flat]) * CURVE_REACH[site.eps > 1e-10])
    way, change = ways[changes.argmin()], changes.min()
    saddle = decision._replace(involved=site.shares(way), way=way, change=change)
    saddle = saddle._replace(kind=np.int32(Kind.SADDLE), cause=np.int32(Cause.UNKNOWN))
    near = digits(site.objective.eps) * travelled(site.x, site.start, site.local.hessian_diagonal)
    has_left = (abs(site.x) + abs(way) > near)[saddle.involved.argmax()]
    return either((change < 0) & has_left, saddle, decision)


def is_scale_free(site: Site, entries: Array) -> Array:
    """Whether the cost depends only on the ratios of those entries, as it does on a direction.

    Such a valley ends at zero, in 0 / 0, and so is as lopsided as an asymptote.
    """
    x, xp = site.x, namespace(site.x)
    entries = entries | (abs(x) < WIDE * abs(x * entries).max())  # too small to show in a direction
    trials = xp.stack([x, generic(x), x * 0]) * tiny(x.dtype) ** 0.1
    points = site.objective.clip(xp.where(entries, trials, x))
    shrunk, turned, at_zero = abs(for_each(site.cost, points) - site.local.cost)
    return (shrunk <= site.noise(x)) & ~(turned <= site.noise(x)) & xp.isnan(at_zero)


def sorts_of(sorts: np.ndarray, row: Array) -> Array:
    return namespace(row).asarray(sorts)[row]


def _steady_curvature(probes: Probe, slopes: Array) -> tuple[Array, Array]:
    """A curvature too small for the Hessian to hold, and whether both sides are its parabola."""
    first = slopes[:, None] * np.array([1, -1])
    bends = (probes.slope - first) / probes.length
    implied = 2 * (probes.change - first * probes.length) / probes.length**2
    curvature = bends.mean(1, keepdims=True)
    is_larger = probes.change >= probes.change[:, ::-1]  # the other may be mostly rounding
    misfit = abs(bends - curvature) + abs(implied - curvature) * is_larger
    return curvature[:, 0], (probes.rises & (misfit < PARABOLIC * curvature)).all(1)


def _are_unread(site: Site, directions: Array, rows: Array) -> Array:
    """Whether those entries are never read or are multiplied by zero, and not merely saturated."""
    xp, x = namespace(site.x), site.x
    if site.objective.traits.calls_out or site.objective.traits.inexact:  # must not be handed NaN
        return rows & False

    def is_unread(direction: Array) -> Array:
        def cost_with(entry: Array) -> Array:
            return site.cost(site.objective.clip(xp.where(direction != 0, entry, x)))

        costs = for_each(cost_with, xp.asarray([np.nan, np.inf, -np.inf, 0], x.dtype))
        is_same = costs == site.local.cost
        return is_same[0] | (xp.isnan(costs[1]) & xp.isnan(costs[2]) & is_same[3])

    return for_each(
        lambda d: once_if(d.any(), lambda _: is_unread(d), ~d.any()), directions * rows[:, None]
    )


def drift(site: Site) -> Array:
    """The move back along a flat valley, if the parameters have grown or shrunk far along it.

    An asymptote that curves looks like any valley to a straight probe. This is its mark.
    """
    x, curvature, xp = site.x, site.local.hessian_diagonal, namespace(site.x)
    flat = xp.asarray(site.local.doubtful, float).reshape(-1, x.size)
    origin = xp.where((site.start == 0) | (site.start == x), 1, abs(site.start))
    growth = xp.where(x == 0, 0, x * xp.log(abs(x) / origin))
    back = -(flat @ (growth * curvature)) @ flat
    size = (curvature**2 * back**2 * x**2).sum() ** 0.5 / extent(back, curvature)
    return xp.where(extent(back, curvature) > DRIFT * size, back, 0)
