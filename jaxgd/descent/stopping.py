"""Rules on which a user may end a run. Each reads a chunk's record, so the loop stays bare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.errors import InputTypeError
from jaxgd.inputs.arrays import positive_number
from jaxgd.inputs.layout import Layout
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


def cost_rises() -> Rule:
    """Stop at the first step after which the cost is no lower than before."""
    return CostRises()


def tolerance(relative: float) -> Rule:
    """Stop once a step changes the cost by at most `relative` times its size."""
    return Tolerance(positive_number(relative, "The tolerance"))


def time_limit(seconds: float) -> Rule:
    """Stop about a tenth of a second after `seconds` have passed, compiling included."""
    return TimeLimit(positive_number(seconds, "The time limit"))


def read_rules(stop: Any) -> tuple[Rule, ...]:
    rules = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    for rule in rules:
        if not isinstance(rule, Rule):
            raise InputTypeError(
                "stop must be jaxgd.cost_rises(), jaxgd.tolerance(relative), "
                f"jaxgd.time_limit(seconds) or a list of them, not {rule!r}. For a rule of your "
                "own, pass a callback that returns True."
            )
    return rules
