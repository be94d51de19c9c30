"""Decides, by probes, about a point that the test of optimality did not find a clear minimum."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import inner, times
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import either, once_if
from jaxgd.verdict import kinks
from jaxgd.verdict.finding import Cause, Kind
from jaxgd.verdict.local import Local, from_normal_equations, resolved
from jaxgd.verdict.optimality import distance_left, is_quadratic
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.singular import is_singular
from jaxgd.verdict.survey import FLAT, OTHER, OUTWARD, WEAK, surveyed
from jaxgd.verdict.tolerances import (
    CLEARLY,
    CURVE_REACH,
    SOLVER_ROOM,
    digits,
    travelled,
)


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


def _probed(site: Site) -> Decision:
    """Each direction may hold a way down, a valley, a plateau, or curvature that was lost."""
    x, local, traits, xp = site.x, site.local, site.objective.traits, namespace(site.x)
    if (survey := surveyed(site)) is None:
        return _without_way(site, Kind.MINIMUM)
    is_steady, step = survey.lost_curvature()
    left = distance_left(site.objective, x, site.start, replace(local, step=step))
    runs_away, is_idle = survey.fading()
    can_be_lower = (local.cost != 0) | traits.fading
    # The gradient promises a fall that the cost did not deliver. Others may, along the kink.
    is_doubted = survey.is_of(FLAT) | survey.is_of(WEAK)
    is_blocked = is_doubted & (abs(survey.slopes) > 1e3 * site.noise(x)) & traits.kinked

    falls, way, change = survey.first_fall()
    is_stationary = inner(local.gradient, way) >= 1e-3 * change
    curves_down = np.arange(len(falls)) < local.negative
    is_saddle = (is_stationary | curves_down | survey.is_of(OTHER)) & ~survey.is_of(OUTWARD)
    is_dead = is_stationary & ((survey.bends == 0) | survey.is_of(WEAK))
    is_valley = (survey.is_of(FLAT) & ~is_steady) | (survey.is_of(WEAK) & survey.are_wide())

    outcomes = [  # the first that any direction shows
        (survey.jumps() & (can_be_lower | survey.probes.falls.any(1)), Kind.PLATEAU, Cause.JUMP),
        (falls & is_dead, Kind.PLATEAU, Cause.NO_EFFECT),
        (falls & is_saddle, Kind.SADDLE, Cause.UNKNOWN),
        (falls & survey.is_of(FLAT), Kind.SHORT, Cause.CORRELATED),
        (falls | is_blocked, Kind.SHORT, Cause.UNKNOWN),
        (is_steady & (left.max() > 1), Kind.SHORT, Cause.CORRELATED),
        (runs_away, Kind.PLATEAU, Cause.RUNAWAY),
        (is_idle & can_be_lower, Kind.PLATEAU, Cause.NO_EFFECT),
        (is_doubted & survey.are_sharp(), Kind.MINIMUM, Cause.KINK),
        (is_valley, Kind.MINIMUM, Cause.UNKNOWN),
    ]
    rows, kinds, causes = (xp.asarray(column) for column in zip(*outcomes))
    first = xp.where(rows.any(), rows.any(1).argmax(), len(rows) - 1)
    involved = survey.entries(rows[first]) & (causes[first] != Cause.KINK)
    decision = Decision(*_codes(kinds[first], causes[first]), step, involved, way, change)
    if is_quadratic(site.objective) or local.root is None:
        return decision
    flat = survey.directions[np.flatnonzero(survey.sorts <= WEAK)]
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
