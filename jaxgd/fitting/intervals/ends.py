"""One end of a profile interval: where the root of the rise in chi-square meets a threshold."""

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

WIDTH = 0.03  # of the penalty, in standard errors: stiff, but no trouble to a curved quantity
CLOSE = 2e-3  # of the threshold; Newton's step from here is right to six digits
GROWTH = 4  # the most that one try may go further out than the last, so that it keeps to the valley
FAR = 1e7  # standard errors; a profile that is below its threshold here never reaches it
LEVEL = 1e-4  # of the way to the threshold: less gain than this, over a step of `GROWTH`, is none
MAX_TRIES = 60


class Aim(NamedTuple):
    """Where to look: a penalty's centre and width, a guess, and a point in the cost's domain."""

    target: Any
    width: Any
    guess: np.ndarray
    safe: np.ndarray


class Reached(NamedTuple):
    value: float
    rise: float  # in chi-square
    x: np.ndarray
    arrived: bool


def find_end(
    x: np.ndarray, centre: float, error: float, direction: np.ndarray, reach: float, limit: float
) -> Generator[Aim, Reached, tuple[float, str]]:
    """Yields each point that it wants, so that many ends can be sought together.

    `error` is about the standard error, with the end's sign, and `direction` the change in `x` for
    each unit of the quantity. Returns the end and any remark. `limit` is the quantity's own bound.
    """
    # Distances are from the centre, in units of `error`. The root is that of the rise.
    inside, inside_root, outside = 0.0, 0.0, math.inf
    wanted, slope, last, last_x = reach, 1.0, 0.0, x
    room = (limit - centre) / error
    for _ in range(MAX_TRIES):
        width = WIDTH * wanted / reach
        target = wanted + min(width**2 * reach * slope, 3 * width)
        guess = last_x + direction * (min(wanted, room) - last) * error
        found = yield Aim(centre + target * error, width * abs(error), guess, x)
        distance, root = (found.value - centre) / error, math.sqrt(max(found.rise, 0))
        if not found.arrived and not root < reach:  # it may only have lost the valley
            if wanted - inside < CLOSE * wanted:
                break
            wanted = (inside + wanted) / 2
            continue
        slope = (target - distance) / width**2 / root if root else 0.0
        step = (reach - root) / slope if slope > 0 else math.inf
        if abs(root - reach) < CLOSE * reach and abs(step) < 10 * CLOSE * distance:
            return centre + min(distance + step, room) * error, ""
        if root > reach:
            outside = distance
        else:
            if found.value == limit:
                return limit, "is on its bound"
            if target - distance > width and distance - inside <= 1e-7 * distance:
                return found.value, "is as far as the bounds or the model allow"
            is_level = distance > 2 * inside > 100 and root - inside_root < LEVEL * (reach - root)
            if outside == math.inf and (is_level or distance > FAR):
                return limit, "is open: the data set no limit" if math.isinf(
                    limit
                ) else "is on its bound"
            inside, inside_root, x = distance, root, found.x
        if distance != last:
            direction = (found.x - last_x) / ((distance - last) * error)
        last, last_x = distance, found.x
        if outside - inside < 1e-6 * inside:  # the profile jumps over the threshold
            return centre + inside * error, ""
        wanted = min(distance + step, GROWTH * max(inside, wanted))
        if target - distance > width and root < reach:  # held back: only a far target tells why
            wanted = max(wanted, distance + 3 * width)
        if not inside < wanted < outside:
            wanted = (inside + outside) / 2 if outside < math.inf else GROWTH * max(inside, reach)
    return math.nan, "could not be found: the fit does not converge out there"
