"""How an objective's functions are run under a trace. This one runs them as they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Evaluator:
    """The reference. `accelerate` supplies quicker ones, which cannot be differentiated."""

    unrolls: ClassVar[bool] = False  # whether it prefers derivatives one direction at a time

    @property
    def path(self) -> str:
        return "plain"

    @property
    def options(self) -> tuple[tuple[str, Any], ...]:
        """For the compiler."""
        return ()

    @property
    def streams(self) -> bool:
        """Whether it takes the rows a few at a time, and so never holds a value for each."""
        return False

    def evaluate(self, objective: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which reads the data of `objective`."""
        return function(*arguments)

    def loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which is a loop of many evaluations."""
        return function(*arguments)

    def prepared(self, objective: Any) -> Any:
        """`objective` with what each evaluation would repeat done once, ahead of a loop."""
        return objective

    def width(self, widest: int) -> int:
        """How many numbers it holds at once of a program's `widest` array."""
        return widest

    def sampled(self) -> Self | None:
        """One that sums over a sample of the rows, if they are so many that it pays."""
        return None
