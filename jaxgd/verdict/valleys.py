"""Walks along the floor of a curved valley, to tell a valley of minima from an asymptote.

The floor of a valley of minima is level both ways. That of an asymptote is level to rounding where
the run stopped and beyond, but rises on the way back.
"""

from collections.abc import Callable

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.verdict.local import Local, is_finite
from jaxgd.verdict.probes import Site
from jaxgd.verdict.tolerances import (
    CLEARLY,
    GENTLE,
    MAX_PROBED,
    SHORTEST_TAIL,
    WIDE,
    digits,
    extent,
    per_unit,
)

MAX_MODELS = 60  # each way; a stride takes about four, and may double
MAX_CORRECTIONS = 6


def is_asymptote(site: Site, back: np.ndarray, model: Callable[[np.ndarray], Local]) -> bool:
    return _floor_rises(site, back, model) and not _floor_rises(site, -back, model)


def lost_in_scatter(site: Site) -> Array:
    """Which entries have grown until the cost's rounding, which grows with them, hides them."""
    x, curvature = site.x, site.local.hessian_diagonal
    has_grown = (abs(x) > SHORTEST_TAIL * namespace(x).maximum(abs(site.start), 1)) & ~site.local.held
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
