"""What a run remembers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxgd.descent.history import Record
from jaxgd.methods.contract import State

FIRST_REVIEW = 64  # steps
FULL_HISTORIES = 16  # more runs than this share that many runs' memory for history


class Position(NamedTuple):
    """It is replaced in one assignment, so Ctrl-C cannot catch the two apart."""

    state: State
    steps: int


def unbegun(x: np.ndarray, steps: int) -> Position:
    """The position of a method that has yet to start."""
    return Position(State(x, memory=None), steps)


@dataclass
class RunState:
    """All that a run must remember in order to go on as if it had never stopped."""

    start: np.ndarray
    position: Position
    costs: Record
    xs: Record
    aux: Record | None = None
    stage: int = 0
    stage_began: int = 0
    jumps: int = 0
    next_review: int = FIRST_REVIEW
    first_cost: float = math.nan
    best_cost: float = math.inf
    best_x: np.ndarray | None = None
    methods: list[str] = field(default_factory=list)

    def copy(self) -> "RunState":
        parts = {name: copy.copy(getattr(self, name)) for name in ("costs", "xs", "aux", "methods")}
        return replace(self, **parts)

    def restarted(self, x: np.ndarray) -> "RunState":
        """With the present method to start afresh at `x`."""
        return replace(self, position=unbegun(x, self.position.steps))


def new_run_state(x: np.ndarray, share: float = 1) -> RunState:
    """`share` runs divide the memory for history among them. If it is infinite, none is kept."""
    records = Record((), np.dtype(float), share), Record(x.shape, x.dtype, share)
    return RunState(x, unbegun(x, 0), *records)


def new_run_states(starts: Sequence[np.ndarray], steps: int | None) -> list[RunState]:
    """For many runs at once, of `steps` each if that is known."""
    run_states = [new_run_state(x, -(-len(starts) // FULL_HISTORIES)) for x in starts]
    if steps is not None:
        Record.reserve_together([run_state.costs for run_state in run_states], steps)
        Record.reserve_together([run_state.xs for run_state in run_states], steps)
    return run_states
