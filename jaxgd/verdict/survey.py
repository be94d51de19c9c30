"""The directions in doubt at a point, and what the cost was seen to do along each."""

from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner
from jaxgd.runtime.control import once_if
from jaxgd.verdict.optimality import is_quadratic
from jaxgd.verdict.probes import Probe, Site, climb
from jaxgd.verdict.rows import for_each, kept, unit_rows
from jaxgd.verdict.tolerances import (
    CLEARLY,
    LADDER,
    LOPSIDED,
    MAX_PROBED,
    OVERSHOOT,
    PARABOLIC,
    RATIO,
    WIDE,
    extent,
    weakness,
)
from jaxgd.verdict.valleys import is_scale_free

# The sorts of direction: without curvature; one entry that the cost hardly notices; away from zero
# or the start; and any other.
FLAT, WEAK, OUTWARD, OTHER = range(4)


class Survey(NamedTuple):
    """Each field of `probes` has a row for each direction: downhill, then uphill."""

    site: Site
    directions: Array
    sorts: np.ndarray
    probes: Probe

    def is_of(self, sort: int) -> Array:
        return self.directions.any(1) & (self.sorts == sort)

    def entries(self, rows: Array) -> Array:
        """Which entries take part in those of the directions."""
        return (self.site.shares(self.directions) & rows[:, None]).any(0)

    @property
    def slopes(self) -> Array:
        return self.directions @ self.site.local.gradient

    @property
    def bends(self) -> Array:
        """The curvatures that the Hessian's diagonal gives."""
        return self.directions**2 @ self.site.local.hessian_diagonal

    @property
    def is_level(self) -> Array:
        """For each side: as far as the ladder goes, or until the cost overflows."""
        probes = self.probes
        has_overflowed = ~(abs(probes.change) < np.inf) & (probes.length > RATIO) & probes.rises
        return (~(probes.falls | probes.rises) | has_overflowed) & self.directions.any(1)[:, None]

    def first_fall(self) -> tuple[Array, Array, Array]:
        """Which direction is the first to lead down, if any; the move; and the change it makes."""
        probes, falls = self.probes, self.probes.falls.any(1)
        row = falls.argmax()
        side = probes.falls[row].argmax()
        way = self.directions[row] * probes.length[row, side] * (1 - 2 * side) * falls.any()
        change = namespace(way).where(falls.any(), probes.change[row, side], 0)
        return falls & (np.arange(len(falls)) == row), way, change

    def lost_curvature(self) -> tuple[Array, Array]:
        """Which flat directions are parabolas that the Hessian lost, and the step with them."""
        site, probes, slopes, local = self.site, self.probes, self.slopes, self.site.local
        first = slopes[:, None] * np.array([1, -1])
        bends = (probes.slope - first) / probes.length
        implied = 2 * (probes.change - first * probes.length) / probes.length**2
        mean = bends.mean(1, keepdims=True)
        is_larger = probes.change >= probes.change[:, ::-1]  # the other may be mostly rounding
        misfit = abs(bends - mean) + abs(implied - mean) * is_larger
        is_steady = (probes.rises & (misfit < PARABOLIC * mean)).all(1) & self.is_of(FLAT)
        is_steady &= np.arange(len(slopes)) < len(local.doubtful[:MAX_PROBED])
        if local.hessian is None:  # an iterated direction leaks, which makes a parabola of a valley
            is_steady &= slopes**2 > site.eps * abs(local.cost) * mean[:, 0]
        lengths = namespace(slopes).where(is_steady, slopes / mean[:, 0], 0)
        return is_steady, local.step - lengths @ self.directions

    def jumps(self) -> Array:
        """A slope of exactly zero where the cost has changed can only be the tread of a stair."""
        has_jumped = (self.probes.slope == 0) & ~self.is_level & (abs(self.probes.change) > 0)
        is_still = self.is_of(WEAK) & (self.slopes == 0)
        return is_still & has_jumped.any(1) & self.site.objective.traits.jumps

    def fading(self) -> tuple[Array, Array]:
        """Which directions are level one way only, and which have no effect either way."""
        site, probes, is_level = self.site, self.probes, self.is_level
        traits, none = site.objective.traits, np.zeros(len(self.sorts), bool)
        if not (traits.fading or traits.kinked):
            return none, none
        is_faint = self.is_of(WEAK) & is_level.any(1)
        is_faint = once_if(
            is_faint.any(), lambda rows: rows & ~_are_unread(site, self.directions, rows), is_faint
        )
        if not traits.fading:
            return none, is_faint & is_level.all(1)
        is_short = probes.is_plain & probes.rises & (probes.length <= RATIO)
        is_long = probes.length >= LOPSIDED * RATIO
        is_lopsided, is_floor = self.is_of(FLAT) & (is_short & is_long[:, ::-1]).any(1), none
        if not traits.kinked:
            is_lopsided |= self.is_of(OUTWARD) & (is_short & is_level[:, ::-1]).any(1)
            # An overflow makes a floor between walls that are far away.
            is_floor = self.is_of(WEAK) & (self.bends == 0) & ~is_level.any(1)
            is_floor &= (probes.length.min(1) >= 1) & (probes.length.max(1) >= RATIO)
        scaled = self.entries(is_lopsided | is_faint)
        is_ratio = once_if(scaled.any(), lambda _: is_scale_free(site, scaled), np.False_)
        is_idle = is_faint & is_level.all(1)
        return (is_lopsided | (is_faint & ~is_idle)) & ~is_ratio, (is_idle & ~is_ratio) | is_floor

    def are_wide(self) -> Array:
        """Whether the cost is level over a fair share of the entry's size, and is no parabola."""
        probes, sizes = self.probes, abs(self.directions)
        own = namespace(sizes).maximum(sizes, abs(self.site.start)) * (sizes > 0)
        foreseen = self.bends[:, None] * probes.length**2 / 2
        is_parabola = (abs(probes.change - foreseen) < PARABOLIC * foreseen).any(1)
        is_wide = probes.length.min(1) * sizes.max(1) > WIDE * own.max(1)
        return (is_wide & ~is_parabola) | self.is_level.any(1)

    def are_sharp(self) -> Array:
        """Whether the cost rises in a straight line on both sides, as soon as it can show."""
        site, probes = self.site, self.probes
        is_straight = abs(probes.change - probes.slope * probes.length) < PARABOLIC * probes.change
        is_near = probes.rises & (probes.change < CLEARLY * site.noise(site.x))
        return (is_straight & is_near).all(1) & site.objective.traits.kinked


def surveyed(site: Site) -> Survey | None:
    """None if no direction is in doubt."""
    xp, (directions, sorts) = namespace(site.x), _directions(site)
    if not len(directions):
        return None
    directions = directions * xp.where(directions @ site.local.gradient > 0, -1, 1)[:, None]
    both = xp.stack([directions, -directions], 1).reshape(-1, site.x.size)
    probes = for_each(lambda direction: climb(site, direction), both)
    return Survey(site, directions, sorts, Probe(*(field.reshape(-1, 2) for field in probes)))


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
