"""Asks the cost itself what happens along a direction, where its derivatives cannot say."""

import enum
from dataclasses import dataclass

import numpy as np

from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.verdict.local import Local
from jaxgd.verdict.tolerances import SLACK, cost_noise, extent

RATIO = 8.0  # between the rungs of a ladder of distances
LADDER = RATIO ** np.arange(-7, 14)  # from a converged distance to one at which nothing is left
FAR = 1e30  # a fall that goes on over this many times its first length has no end


class Course(enum.Enum):
    RISES = enum.auto()
    LEVEL = enum.auto()  # nothing changes
    FALLS_AND_TURNS = enum.auto()
    FALLS_AND_LEVELS = enum.auto()
    FALLS_FOR_EVER = enum.auto()


@dataclass(frozen=True)
class Probe:
    course: Course
    x: np.ndarray  # the lowest point, or where the rise showed
    length: float
    change: float

    @property
    def falls(self) -> bool:
        return self.course not in (Course.RISES, Course.LEVEL)


@dataclass(frozen=True)
class Prober:
    objective: Objective
    x: np.ndarray
    local: Local
    start: np.ndarray

    def cost(self, x: np.ndarray) -> float:
        if self.objective.is_light:
            return float(self._with_gradient(x)[0])
        return float(self.objective.value(x))

    def slope(self, x: np.ndarray, direction: np.ndarray) -> float:
        return float(self._with_gradient(x)[1] @ direction)

    def _with_gradient(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """By code that is compiled already, unless that does much more than is needed."""
        objective = self.objective
        if isinstance(objective, LeastSquares):
            return objective.normal_equations(x)
        is_at_hand = objective.is_light and self.local.hessian is not None
        return objective.derivatives(x) if is_at_hand else objective.value_and_grad(x)

    def moved(self, step: np.ndarray) -> np.ndarray:
        return np.asarray(self.objective.clip((self.x + step).astype(self.x.dtype)))

    def noise(self, x: np.ndarray) -> float:
        return float(
            cost_noise(x, self.local.cost, self.local.hessian_diagonal, self.objective.eps)
        )

    def climb(self, direction: np.ndarray, lengths: np.ndarray = LADDER) -> Probe:
        """Walk out along `direction` until the cost is clearly higher or lower."""
        local, eps = self.local, self.objective.eps
        slope, known_gain = local.gradient @ direction, abs(local.gradient @ local.step)
        for length in lengths:
            x = self.moved(length * direction)
            change, noise = self.cost(x) - local.cost, self.noise(x)
            # An expanded square, xᵀAx, loses digits far faster than a sum of residuals does. A
            # change that small counts only if the gradient foretold it.
            blur = SLACK * eps * extent(x - self.x, local.hessian_diagonal) ** 2 + 4 * known_gain
            foretold = abs(change - slope * length) < abs(change) / 2
            if change < -noise - (0 if foretold else blur):
                return self.follow(direction, length, change)
            if not change <= noise or (length == lengths[-1] and np.array_equal(x, self.x)):
                return Probe(Course.RISES, x, length, change)
        return Probe(Course.LEVEL, self.x, 0, 0)

    def follow(self, direction: np.ndarray, length: float, change: float) -> Probe:
        """Go on down from a point `length` out, where the cost differs by `change`."""
        best, first, last_fall = self.moved(length * direction), length, -change
        while length < FAR * first and change > -np.inf:
            x = self.moved(RATIO * length * direction)
            fall = change - (self.cost(x) - self.local.cost)
            if not fall > SLACK * self.objective.eps * (abs(self.local.cost) + abs(change)):
                turns = not fall >= 1e-9 * change or np.array_equal(x, best)
                course = Course.FALLS_AND_TURNS if turns else Course.FALLS_AND_LEVELS
                return Probe(course, best, length, change)
            if np.isinf(fall):
                break
            fading, last_fall = fall < 0.99 * last_fall, fall
            best, length, change = x, RATIO * length, change - fall
            if fading and length >= FAR * first:
                return Probe(Course.FALLS_AND_LEVELS, best, length, change)
        return Probe(Course.FALLS_FOR_EVER, best, length, change)

    def is_unread(self, index: int) -> bool:
        """Whether an entry is never read or is multiplied by zero, and not merely saturated."""
        if self.objective.traits.calls_out:  # which should not be handed NaN
            return False

        def cost_with(entry: float) -> float:
            x = self.x.copy()
            x[index] = entry
            return self.cost(np.asarray(self.objective.clip(x)))

        return cost_with(np.nan) == self.local.cost or bool(
            np.isnan(cost_with(np.inf) + cost_with(-np.inf))
        )
