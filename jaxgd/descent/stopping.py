"""Rules on which a user may end a run. Each reads a chunk's record, so the loop stays bare."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import positive_number, whole_number
from jaxgd.inputs.layout import Layout
from jaxgd.program.tracing import require_callable
from jaxgd.results import Snapshot


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps from step `first`. `before` is the cost one step earlier, or NaN."""

    first: int
    before: float
    costs: np.ndarray
    xs: np.ndarray
    seconds: float  # since the run began
    layout: Layout

    def changes(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.diff(self.costs, prepend=self.before)


class Rule:
    reason: str  # completes "Stopped after 12 steps because..."

    def steps_allowed(self, stretch: Stretch) -> int | None:
        """How many of these steps to keep, if the run ends among them."""
        raise NotImplementedError

    def afresh(self) -> "Rule":
        """The rule for one run, if it remembers anything."""
        return self


def first_true(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


@dataclass(frozen=True)
class CostRises(Rule):
    reason = "the cost no longer fell"

    def steps_allowed(self, stretch: Stretch) -> int | None:
        return first_true(stretch.changes() >= 0)


@dataclass(frozen=True)
class Tolerance(Rule):
    relative: float

    reason = "the cost changed by less than the tolerance"

    def steps_allowed(self, stretch: Stretch) -> int | None:
        return first_true(np.abs(stretch.changes()) <= self.relative * np.abs(stretch.costs))


@dataclass(frozen=True)
class TimeLimit(Rule):
    seconds: float

    reason = "the time limit passed"

    def steps_allowed(self, stretch: Stretch) -> int | None:
        return len(stretch.costs) if stretch.seconds >= self.seconds else None


@dataclass(frozen=True)
class Callback(Rule):
    function: Callable[[Snapshot], Any]
    every: int

    reason = "the callback asked to"

    def steps_allowed(self, stretch: Stretch) -> int | None:
        for i in range(-stretch.first % self.every, len(stretch.costs), self.every):
            if not np.isnan(stretch.before) or i > 0:  # not where this call of jaxgd began
                params = stretch.layout.result(stretch.xs[i].copy())
                answer = self.function(Snapshot(stretch.first + i, float(stretch.costs[i]), params))
                if getattr(answer, "dtype", type(answer)) == np.dtype(bool) and answer:
                    return i
        return None


@dataclass
class NoImprovement(Rule):
    score: Callable[[Any], Any]
    every: int
    patience: int
    best: tuple[float, int, np.ndarray] | None = None  # the lowest score, its step and its point
    idle: int = 0

    reason = "the score had stopped improving"

    def afresh(self) -> "NoImprovement":
        return replace(self, best=None, idle=0)

    def steps_allowed(self, stretch: Stretch) -> int | None:
        for i in range(-stretch.first % self.every, len(stretch.costs), self.every):
            self.consider(stretch.first + i, stretch.xs[i], stretch.layout)
            if self.idle >= self.patience:
                return i
        return None

    def consider(self, step: int, x: np.ndarray, layout: Layout) -> None:
        score = self.score(layout.result(x.copy()))
        if np.size(score) != 1 or np.asarray(score).dtype.kind not in "fiu":
            raise InputError(f"score must return one number, lower for better, not {score!r}.")
        value, self.idle = np.asarray(score).item(), self.idle + 1
        if value < (math.inf if self.best is None else self.best[0]):
            self.best, self.idle = (value, step, x.copy()), 0


def cost_rises() -> Rule:
    """Stop at the first step after which the cost is no lower than before."""
    return CostRises()


def tolerance(relative: float) -> Rule:
    """Stop once a step changes the cost by at most `relative` times its size."""
    return Tolerance(positive_number(relative, "The tolerance"))


def time_limit(seconds: float) -> Rule:
    """Stop about a tenth of a second after `seconds` have passed, compiling included."""
    return TimeLimit(positive_number(seconds, "The time limit"))


def no_improvement(score: Callable[[Any], Any], every: int = 100, patience: int = 10) -> Rule:
    """Stop once `score(params)`, taken after `every` so many steps, no longer falls.

    It stops after `patience` scores in a row with no new low. However the run ends, its parameters
    are those with the lowest score. Negate a score that is better when higher, such as accuracy.
    """
    require_callable(score, "score", "score(params)")
    return NoImprovement(score, whole_number(every, "every"), whole_number(patience, "patience"))


def read_rules(stop: Any) -> tuple[Rule, ...]:
    rules = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise InputTypeError(
                "stop must be jaxgd.cost_rises(), jaxgd.tolerance(relative), "
                f"jaxgd.time_limit(seconds), jaxgd.no_improvement(score) or a list, not {rule!r}. "
                "For a rule of your own, pass a callback that returns True."
            )
    return rules
