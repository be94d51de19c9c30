"""Decides, by probes, about a point that the test of optimality did not find a clear minimum."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner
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
    DRIFT,
    LADDER,
    LOPSIDED,
    MAX_PROBED,
    OVERSHOOT,
    PARABOLIC,
    RATIO,
    SOLVER_ROOM,
    WIDE,
    extent,
    weakness,
)

FLAT, WEAK, OTHER = range(3)  # the sorts of direction that are probed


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
    weak = unit_rows(is_weak, abs(local.gradient), MAX_PROBED) * reach

    # Weak entries may have an effect only together, as in a product.
    signs = np.vstack([np.ones(x.size), np.random.default_rng(0).choice([-1, 1], (3, x.size))])
    others = [kept(signs * is_weak * reach, xp.full(len(signs), is_weak.sum() > 1))]
    if not is_quadratic(objective):  # past the step the cost must rise, as it does not for x**3
        gain = -inner(local.gradient, local.step)
        times = xp.maximum(OVERSHOOT, (CLEARLY * site.noise(x) / gain) ** 0.5) / LADDER[0]
        others.append(kept(times * local.step[None], (gain > 0)[None] & xp.isfinite(times)))
    if traits.kinked or traits.custom:  # the gradient may hide a slope in any direction
        sloped = xp.where(curvature > 0, size / curvature**0.5, 0) * generic(x)
        others.append(kept(sloped[None], sloped.any()[None]))
    groups = xp.vstack(rows), weak, xp.vstack(others)
    return xp.vstack(groups), np.repeat([FLAT, WEAK, OTHER], [len(group) for group in groups])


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
    is_level = ~(probes.falls | probes.rises) & is_present[:, None]

    curvature, is_steady = _steady_curvature(probes, slopes)
    is_steady &= is_flat & (np.arange(len(sorts)) < len(local.doubtful[:MAX_PROBED]))
    step = local.step - xp.where(is_steady, slopes / curvature, 0) @ directions
    left = distance_left(site.objective, x, site.start, replace(local, step=step))

    # A slope of exactly zero where the cost has changed can only be the tread of a stair.
    has_jumped = (probes.slope == 0) & ~is_level & (probes.change != 0)
    jumps = is_weak & (slopes == 0) & has_jumped.any(1) & traits.jumps
    is_short = probes.is_plain & probes.rises & (probes.length <= RATIO)
    is_lopsided = (is_short & (probes.length[:, ::-1] >= LOPSIDED * RATIO)).any(1) & is_flat
    runs_away = (is_lopsided | (is_weak & (is_level.sum(1) == 1))) & traits.fading
    is_idle = is_weak & is_level.all(1) & (traits.fading or traits.kinked)
    is_idle = once_if(
        is_idle.any(), lambda idle: idle & ~_are_unread(site, directions, idle), is_idle
    )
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
    is_dead = is_stationary & ~(directions[row] * local.hessian_diagonal).any()
    is_dead |= is_stationary & (sorts_of(sorts, row) == WEAK)
    is_first = np.arange(len(sorts)) == row

    is_wide = is_level.any(1) | (probes.length.min(1) > WIDE)
    outcomes = [
        (jumps & (can_be_lower | falls), Kind.PLATEAU, Cause.JUMP),
        (falls & is_first & is_dead, Kind.PLATEAU, Cause.NO_EFFECT),
        (falls & is_first & is_saddle, Kind.SADDLE, Cause.UNKNOWN),
        (falls & is_first & is_flat, Kind.SHORT, Cause.CORRELATED),
        (falls & is_first | is_blocked, Kind.SHORT, Cause.UNKNOWN),
        (is_steady & (left.max() > 1), Kind.SHORT, Cause.CORRELATED),
        (runs_away, Kind.PLATEAU, Cause.RUNAWAY),
        (is_idle & can_be_lower, Kind.PLATEAU, Cause.NO_EFFECT),
        ((is_flat & ~is_steady) | (is_weak & is_wide), Kind.MINIMUM, Cause.UNKNOWN),
    ]
    rows, kinds, causes = (xp.asarray(column) for column in zip(*outcomes))
    first = xp.where(rows.any(), rows.any(1).argmax(), len(rows) - 1)
    involved = (site.shares(directions) & rows[first][:, None]).any(0)
    return Decision(*_codes(kinds[first], causes[first]), step, involved, way, change)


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
