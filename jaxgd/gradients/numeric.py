"""Finite differences that find their own step, so they are right at any scale."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective

RUNGS = 20  # steps, each four times the last: twelve orders of magnitude
NODES = np.arange(-7, 8, 2) / 8  # of the midpoint rule on [-1, 1], which leaves out the centre


class Slopes(NamedTuple):
    value: np.ndarray
    kinked: np.ndarray  # the slopes on the two sides differ


def _values(objective: Objective, points: Array) -> Array:
    return lax.map(objective.value, points)


class Differences:
    """The cost around `x`, along each row of `directions`."""

    def __init__(self, objective: Objective, x: np.ndarray, directions: np.ndarray) -> None:
        self.objective, self.x, self.directions = objective, x, directions.astype(x.dtype)
        self.cost = float(self.sides(np.zeros(len(directions)))[0, 0])
        # How far along each direction x itself extends.
        self.size = np.abs(directions * x).max(1) / np.abs(directions).max(1) ** 2
        # A size that the cost cannot feel, such as 1e-17 for zero, is no guide to a step.
        change = np.abs(self.sides(self.size / 8) - self.cost).max(0)
        self.unit = np.where(
            change <= objective.eps**0.5 * abs(self.cost), np.maximum(self.size, 1), self.size
        )

    def sides(self, lengths: np.ndarray) -> np.ndarray:
        moves = lengths.astype(self.x.dtype)[:, None] * self.directions
        points = np.vstack([self.x + moves, self.x - moves])
        return self.objective.fetch(_values, points).reshape(2, -1).astype(float)

    def lengths_for(self, share: float) -> np.ndarray:
        """About how far to go along each direction for the cost to change by `share` of itself."""
        lengths = share**0.5 * self.unit
        if self.cost == 0:
            return lengths
        for _ in range(8):
            change = np.abs(self.sides(lengths) - self.cost).max(0)
            ratio = np.nan_to_num(share * abs(self.cost) / change, nan=0)
            if np.all((ratio > 0.01) & (ratio < 100)):
                break
            lengths = lengths * np.sqrt(ratio).clip(1e-4, 1e4)
        return lengths

    def slopes(self) -> Slopes:
        """Central differences on a ladder of steps, extrapolated, at the step of least error."""
        eps = self.objective.eps
        first = np.clip(self.lengths_for(1e3 * eps), 16 * eps * self.size, eps**0.5 * self.unit)
        # Powers of two, so that x + step is exact.
        steps = 2.0 ** np.round(np.log2(first)) * 4.0 ** np.arange(RUNGS)[:, None]
        ahead, behind = np.stack([self.sides(step) for step in steps], 1)
        central = (ahead - behind) / (2 * steps)
        extrapolated = (16 * central[:-1] - central[1:]) / 15
        gaps = np.abs(np.diff(extrapolated, axis=0))
        level = np.maximum(np.abs(ahead), np.abs(behind)) + self.size * np.abs(central)
        rounding = 4 * eps * level / steps
        errors = np.maximum(np.maximum(gaps[:-1], gaps[1:] / 256), rounding[:-3])
        values, errors = extrapolated[:-2], np.nan_to_num(errors, nan=np.inf)
        # A long step may look steady because it spans the whole feature, so it must agree.
        agrees = np.ones_like(values, bool)
        for rung in range(3, len(values)):
            slack = 100 * np.max(errors[rung - 3 : rung], 0)
            agrees[rung] = agrees[rung - 1] & ~(np.abs(values[rung] - values[rung - 1]) > slack)
            agrees[rung] &= errors[rung] < 1e3 * errors[:rung].min(0) + rounding[rung]
        best, each = np.where(agrees, errors, np.inf).argmin(0), np.arange(len(first))
        jump = (ahead + behind - 2 * self.cost) / steps  # shrinks with the step, if smooth
        steady = (np.abs(jump[:-1] / jump[1:] - 1) < 0.1) & (
            np.abs(jump[:-1]) > 100 * rounding[:-1]
        )
        kinked = (steady[:6] & steady[1:7]).any(0)
        return Slopes(values[best, each], kinked)

    def refutes(self, index: int, claimed: float, measured: float, share: float) -> bool:
        """Whether the cost shows that autodiff's `claimed` slope along one direction is wrong.

        A difference may span kinks or whole features, above all in float32. But over any stretch
        the cost changes by the integral of the true slope, so that is what autodiff is held to.
        """
        objective, direction, size = self.objective, self.directions[index], self.size[index]
        slope = max(abs(claimed), abs(measured))
        noise = 4 * objective.eps * (abs(self.cost) + size * slope)
        shortest = np.clip(4 * noise / (share * slope), 1e-300, self.unit[index] / 16)
        shortest = 2.0 ** np.ceil(np.log2(shortest))

        def at(length: float) -> tuple[float, float]:
            point = (self.x + length * direction).astype(self.x.dtype)
            cost, gradient = objective.value_and_grad(point)
            return float(cost), float(gradient @ direction)

        for step in shortest * 8.0 ** np.arange(4):  # longer ones outgrow any hidden cancellation
            slopes = np.array([at(node * step)[1] for node in NODES])
            allowed = share * np.abs(slopes).max() + noise / step
            if step == shortest and abs(claimed - slopes.mean()) > allowed + np.ptp(slopes):
                return True  # this very point is treated specially
            error = abs((at(step)[0] - at(-step)[0]) / (2 * step) - slopes.mean())
            if step <= self.unit[index] and not error > allowed + np.abs(np.diff(slopes)).max() / 4:
                return False
        return objective.traits.custom
