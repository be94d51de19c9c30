"""Tells a valley of minima from an asymptote, if need be by a walk along its curved floor.

The floor of a valley of minima is level both ways. That of an asymptote is level to rounding where
the run stopped and beyond, but rises on the way back.
"""

from collections.abc import Callable

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic
from jaxgd.verdict.local import Local, is_finite
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import (
    CLEARLY,
    DRIFT,
    GENTLE,
    MAX_PROBED,
    SHORTEST_TAIL,
    WIDE,
    digits,
    extent,
    per_unit,
    tiny,
)

MAX_MODELS = 60  # each way; a stride takes about four, and may double
MAX_CORRECTIONS = 6


def is_asymptote(site: Site, back: np.ndarray, model: Callable[[np.ndarray], Local]) -> bool:
    return _floor_rises(site, back, model) and not _floor_rises(site, -back, model)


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


def is_scale_free(site: Site, entries: Array) -> Array:
    """Whether the cost depends only on the ratios of those entries, as it does on a direction.

    Such a valley ends at zero, in 0 / 0, and so is as lopsided as an asymptote.
    """
    x, xp = site.x, namespace(site.x)
    entries = entries | (abs(x) < WIDE * abs(x * entries).max())  # too small to have shown
    trials = xp.stack([x, generic(x), x * 0]) * tiny(x.dtype) ** 0.1
    points = site.objective.clip(xp.where(entries, trials, x))
    shrunk, turned, at_zero = abs(for_each(site.cost, points) - site.local.cost)
    return (shrunk <= site.noise(x)) & ~(turned <= site.noise(x)) & xp.isnan(at_zero)


def lost_in_scatter(site: Site) -> Array:
    """Which entries have grown until the cost's rounding, which grows with them, hides them."""
    x, curvature = site.x, site.local.hessian_diagonal
    has_grown = (
        abs(x) > SHORTEST_TAIL * namespace(x).maximum(abs(site.start), 1)
    ) & ~site.local.held
    return has_grown & (curvature * (WIDE * x) ** 2 < site.scatter)


def vanishing_widths(site: Site) -> tuple[int, ...]:
    """The entries that can shrink but not grow unnoticed, and that make the cost jump at zero.

    So it is with the width of a sigmoid that is fitted to a perfect step.
    """
    x, local, traits = site.x, site.local, site.objective.traits
    if traits.kinked or not traits.fading:
        return ()

    def vanishes(index: int) -> bool:
        moves = (x * (np.arange(x.size) == index) * share for share in (-0.9, 0.5, -2))
        shrunk, grown, flipped = (site.cost(site.moved(move)) - local.cost for move in moves)
        return shrunk <= site.noise(x) < grown / CLEARLY < flipped / CLEARLY**2

    shrinking = np.flatnonzero(local.step * x < -digits(site.eps) * x * x)
    return tuple(filter(vanishes, shrinking[:MAX_PROBED].tolist()))


def _floor_rises(site: Site, heading: np.ndarray, model: Callable[[np.ndarray], Local]) -> bool:
    base, x, budget = float(site.local.cost), site.x.astype(float), MAX_MODELS
    involved = site.shares(heading) & (x != 0)
    move = heading / np.abs(heading / x)[involved].max() / 4
    scale = extent(x, site.local.hessian_diagonal) ** 2 + abs(base)
    while budget > 0:
        # Parameters that run away do so as powers of each other, which is straight in logarithms.
        trial = np.where(np.abs(move) < 20 * np.abs(x), x * np.exp(move / x), x + move)
        if not np.array_equal(site.objective.clip(trial), trial):
            return False
        point, rise, noise, used = _settled(site, trial, trial * move / (x + (x == 0)), model)
        budget -= used
        if not abs(rise) <= GENTLE * scale:  # off the floor, or in another valley
            move = move / 4
        elif abs(rise) > noise:
            return rise > 0
        else:
            move = np.where(point / x > 0, point * np.log(point / x), point - x)
            move, x = move * (2 if used <= MAX_CORRECTIONS // 2 else 1), point
    return False


def _settled(
    site: Site, x: np.ndarray, heading: np.ndarray, model: Callable[[np.ndarray], Local]
) -> tuple[np.ndarray, float, float, int]:
    """The floor across from `x`, its height or NaN, the noise in that, and the models it took."""
    for used in range(1, MAX_CORRECTIONS + 1):
        local = model(x.astype(site.x.dtype))
        if not is_finite(local):
            break
        unit, rise = per_unit(local.hessian_diagonal), float(local.cost - site.local.cost)
        along = heading * local.hessian_diagonal**0.5
        across = np.eye(len(x)) - np.outer(along, along) / (along @ along)
        scaled = np.nan_to_num(across @ (local.hessian * unit * unit[:, None]) @ across)
        inverse = np.linalg.pinv(scaled, site.eps**0.5, hermitian=True)
        step = -unit * (inverse @ (unit * local.gradient))
        noise = CLEARLY * max(site.noise(site.x), site._replace(local=local).noise(x))
        if abs(local.gradient @ step) <= max(noise, abs(rise)) / 10:
            return x, rise, noise, used
        x = site.objective.clip(x + step)
    return x, np.nan, 0, used
