"""Derivatives of a NumPy function at one point, by finite differences that stay within bounds.

An argument is varied one entry at a time, or all entries at once where each output is shown to
depend on its own entry alone. Each step is searched for, so no scale is assumed.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

FIRST_STEP = 1e-3  # relative; near the best for a fourth-order formula on a function of that scale
ACCURACY = 1e-9  # relative; a step whose error is reckoned below this is taken at once
TRUSTED = 1e-2  # a reckoned error below this shows that the function's scale has been found
MAX_TRIES = 10
FACTOR, LEAP = 8, 1000  # between tries; the second while all change is lost in rounding
LEAST_ENTRIES = 5  # with fewer, showing that an argument acts entry by entry saves no calls
# The first derivative from five points in a row, at the first, the middle and the last of them.
FIVE_POINTS = np.array([[-25, 48, -36, 16, -3], [1, -8, 0, 8, -1], [3, -16, 36, -48, 25]]) / 12
THREE_POINTS = np.array([[-3, 4, -1], [-1, 0, 1], [1, -4, 3]]) / 2
FORWARD, CENTRAL = 0, 1  # rows of those; the last is backward


class Direction(NamedTuple):
    """An entry of an argument, or all its entries if None, with the stencil that was found."""

    argument: int
    entry: int | None
    step: np.ndarray
    side: np.ndarray
    slope: np.ndarray


class Differences:
    """`function` takes flat arrays, and gives one row for each of its outputs if they are alike."""

    def __init__(
        self,
        function: Callable[..., np.ndarray],
        point: Sequence[np.ndarray],
        bounds: Sequence[tuple[np.ndarray, np.ndarray]],
        is_elementwise: bool,
    ) -> None:
        self.function, self.point, self.is_elementwise = function, point, is_elementwise
        self.bounds = [(np.fmin(low, x), np.fmax(high, x)) for x, (low, high) in zip(point, bounds)]
        self.value = function(*point)
        self.eps = float(np.finfo(self.value.dtype).eps)
        self.directions = functools.cache(self._directions)
        self.tensor = functools.cache(self._tensor)

    def _at(self, *moves: tuple[int, int | None, np.ndarray]) -> np.ndarray:
        """The function after moving (argument, entry) by some amounts."""
        if not any(np.any(amount) for _, _, amount in moves):
            return self.value
        point = list(self.point)
        for argument, entry, amount in moves:
            point[argument] = point[argument].copy()
            point[argument][slice(None) if entry is None else entry] += amount
        for argument, _, _ in moves:
            point[argument] = np.clip(point[argument], *self.bounds[argument])
        return self.function(*point)

    def _directions(self, argument: int) -> list[Direction]:
        size = self.point[argument].size
        is_alike = size == self.value.shape[1] and size > 1
        if is_alike and (self.is_elementwise or self._acts_by_entry(argument)):
            return [self._search(argument, None)]
        return [self._search(argument, entry) for entry in range(size)]

    def _acts_by_entry(self, argument: int) -> bool:
        """Any two entries differ in some bit of their numbers, so a few moves part all pairs."""
        x, (low, high) = self.point[argument], self.bounds[argument]
        if x.size < LEAST_ENTRIES:
            return False
        # Uneven, so that moves cannot cancel, as they would in a difference of neighbours.
        move = _first_step(x) * np.random.default_rng(0).uniform(0.5, 1, x.size)
        move = np.where(high - x >= x - low, move, -move)
        for bit, chosen in itertools.product(range((x.size - 1).bit_length()), (0, 1)):
            moved = (np.arange(x.size) >> bit) % 2 == chosen
            value = self._at((argument, None, move * moved))
            if not np.array_equal(value[:, ~moved], self.value[:, ~moved], equal_nan=True):
                return False
        return True

    def _search(self, argument: int, entry: int | None) -> Direction:
        """The step at which the errors of rounding and of the formula are least."""
        pick, over = (slice(None), 0) if entry is None else (entry, None)
        x, (low, high) = self.point[argument][pick], (end[pick] for end in self.bounds[argument])
        step, least = _first_step(x), np.full(np.shape(x), np.inf)
        best = Direction(argument, entry, step, np.full(np.shape(x), CENTRAL), self.value * np.nan)
        growth, is_open = np.zeros(np.shape(x)), np.ones(np.shape(x), bool)
        is_present = np.isfinite(self.value)
        for _ in range(MAX_TRIES):
            step = (x + np.minimum(step, (high - low) / 8)) - x  # one that x can take exactly
            side = np.where(x - 2 * step < low, FORWARD, CENTRAL + (x + 2 * step > high))
            values = np.array(
                [self._at((argument, entry, (i - 2 * side) * step)) for i in range(5)]
            )
            values = np.where(is_present, values, 0)
            change = np.einsum("...i,ij...->j...", FIVE_POINTS[side], values - values[2])
            slope = np.where(is_present, np.where(step > 0, change / step, 0), np.nan)
            signal, rounding, truncation = _errors(values, self.eps, over)
            error = np.where(signal > 0, np.minimum((rounding + truncation) / signal, 1), 1)
            is_finite = np.isfinite(values).all((0, 1) if entry is None else None)
            is_better = is_open & is_finite & (error < least)
            kept = zip((step, side, slope), best[2:])
            best = Direction(argument, entry, *(np.where(is_better, *pair) for pair in kept))
            is_open &= ~(is_finite & ~is_better & (least < TRUSTED)) & (step > 0)
            least = np.where(is_better, error, least)
            if not (is_open := is_open & (least > ACCURACY)).any():
                break
            # A NaN marks an edge of the function's domain, which is then treated as a bound.
            below, above = (np.isfinite(end).all(over) for end in (values[0], values[-1]))
            is_edge = (side == CENTRAL) & (below != above)
            low, high = np.where(is_edge & ~below, x, low), np.where(is_edge & ~above, x, high)
            wanted = np.where(is_finite & (truncation <= rounding), 1, -1) * ~is_edge
            growth = np.where((growth == 0) | (least >= TRUSTED), wanted, growth)
            factor = np.where((growth > 0) & (least >= TRUSTED), LEAP, FACTOR) ** growth
            longest = np.maximum(np.abs(x), 1) / FACTOR
            is_open &= (growth <= 0) | (step < 0.99 * np.minimum(longest, (high - low) / 8))
            step = np.where(is_open, np.minimum(step * factor, longest), step)
            if not is_open.any():
                break
        return best

    def _tensor(self, groups: tuple[tuple[int, ...], ...]) -> np.ndarray:
        """The derivative along a direction from each group of arguments: an axis for each."""
        axes = [[d for argument in group for d in self.directions(argument)] for group in groups]
        found: dict[tuple[int, ...], np.ndarray] = {}

        def derivative(directions: tuple[Direction, ...]) -> np.ndarray:
            key = tuple(sorted(map(id, directions)))  # the order of derivatives does not matter
            if key not in found:
                found[key] = self._mixed(directions) if directions[1:] else directions[0].slope
            return found[key]

        entries = list(map(derivative, itertools.product(*axes)))
        return np.reshape(entries, (*map(len, axes), *self.value.shape))

    def _mixed(self, directions: Sequence[Direction]) -> np.ndarray:
        """Second-order formulas, one inside another. They reach no further than the first did."""
        stencils = []
        for argument, entry, step, side, _ in directions:
            step = step * 2 / len(directions)
            weights = THREE_POINTS[side].T * np.where(step > 0, 1 / step, 0)
            three = (((argument, entry, (i - side) * step), weights[i]) for i in range(3))
            stencils.append([point for point in three if np.any(point[1])])
        total = np.zeros(self.value.shape)
        for points in itertools.product(*stencils):
            weight = functools.reduce(np.multiply, [weight for _, weight in points])
            total += weight * (self._at(*(move for move, _ in points)) - self.value)
        return total


def _first_step(x: np.ndarray) -> np.ndarray:
    return FIRST_STEP * np.where(np.abs(x) > np.finfo(float).tiny / FIRST_STEP, np.abs(x), 1)


def _errors(values: np.ndarray, eps: float, over: int | None) -> list[np.ndarray]:
    """How much five values in a row change, and how much of that is rounding and truncation."""
    first, second, third, fourth = (
        np.abs(np.diff(values, order, axis=0)).max(0).max(over) for order in range(1, 5)
    )
    signal, rounding = first + second, eps * np.abs(values).max(0).max(over)
    rough = np.maximum(third + fourth - 32 * rounding, 0)  # those sums have 24 rounded terms
    return [signal, rounding, rough * np.minimum(rough / signal, 1)]
