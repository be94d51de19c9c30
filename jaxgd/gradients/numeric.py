"""Finite differences that find their own step, so they are right at any scale."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective

RUNGS = 20  # steps, each four times the last: twelve orders of magnitude


class Slopes(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    kinked: np.ndarray  # the slopes on the two sides differ


def _sides(objective: Objective, x: Array, directions: Array, lengths: Array) -> Array:
    def pair(job: tuple[Array, Array]) -> Array:
        return lax.map(
            lambda sign: objective.value(x + sign * job[1] * job[0]), np.array([1, -1], x.dtype)
        )

    return lax.map(pair, (directions, lengths))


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
        arguments = self.x, self.directions, lengths.astype(self.x.dtype)
        return self.objective.fetch(_sides, *arguments).T.astype(float)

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
        return Slopes(values[best, each], errors[best, each], (steady[:6] & steady[1:7]).any(0))
