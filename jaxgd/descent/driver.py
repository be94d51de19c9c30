"""Python drives the chunks, which is what allows history, progress, rules and Ctrl-C."""

import math
import time
from collections.abc import Sequence

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.descent.progress import Progress
from jaxgd.descent.steppers import Compiled, FromPython, Stepper, Vmapped, in_groups
from jaxgd.results import Status
from jaxgd.runtime import devices

CHUNK_SECONDS = 0.1  # short enough for Ctrl-C, long enough that Python's share is nothing


def drive(descents: Sequence[Descent], progress: bool | None) -> None:
    """Run until every descent has ended. One that a rewrite has misled is run again without it."""
    targets = [descent.target for descent in descents]
    with Progress(None if None in targets else sum(filter(None, targets)), "step", progress) as bar:
        _drive_all(descents, bar)
        misled = [descent for descent in descents if not descent.agrees_with_reference()]
        for descent in misled:
            descent.start_over_on_reference()
        _drive_all(misled, bar)


def _drive_all(descents: Sequence[Descent], bar: Progress) -> None:
    """From Python while that is quicker, and then compiled: vmapped, while they share a method."""
    began = time.monotonic()
    for done, descent in enumerate(descents):
        _take_steps(FromPython([descent], len(descents) - done), began, bar)
    for group in in_groups([d for d in descents if d.ending is None and d.run_state.stage == 0]):
        _take_steps(Vmapped(group), began, bar)
    for descent in descents:
        while descent.ending is None:
            _take_steps(Compiled([descent]), began, bar)
            _take_steps(FromPython([descent], 1), began, bar)


def _take_steps(stepper: Stepper, began: float, bar: Progress) -> None:
    group, pace = stepper.group, 0
    while any(allowed := stepper.allowances()):
        pace = pace or stepper.first_pace
        counts, started = [min(count, pace) for count in allowed], time.monotonic()
        chunks, interrupted = stepper.advance(counts)
        now = time.monotonic()
        kept = [
            descent.absorb(chunk.costs[: chunk.taken], chunk.xs[: chunk.taken], now - began)
            for descent, chunk in zip(group, chunks)
        ]
        seconds, interrupted, kept = _agree(group, now - started, interrupted, kept)
        if any(n < c.taken and d.ending == Status.STOPPED for n, c, d in zip(kept, chunks, group)):
            chunks, _ = stepper.advance(kept)  # again, to land on the step where a rule fired
        for descent, chunk, steps, count in zip(group, chunks, kept, counts):
            if count:
                descent.advance(chunk.state, steps, stepper.is_compiled)
        if interrupted:
            raise KeyboardInterrupt
        if max(counts) == pace:
            growth = min(CHUNK_SECONDS / (seconds + 1e-9), 16)
            pace = min(math.ceil(pace * growth), stepper.length)
        bar.advance(sum(kept), min(descent.last_cost for descent in group))


def _agree(
    group: Sequence[Descent], seconds: float, interrupted: bool, kept: list[int]
) -> tuple[float, bool, list[int]]:
    """Processes that share a run have their own clocks, keys and callbacks, but stop together."""
    stops = [-n if d.ending == Status.STOPPED else -np.inf for d, n in zip(group, kept)]
    seconds, anyone, *stops = devices.largest_across_processes(
        group[0].judged.sharding, [seconds, interrupted, *stops]
    )
    for descent, stop in zip(group, stops):
        if stop > -np.inf:
            descent.stop()
    return seconds, bool(anyone), [int(min(n, -stop)) for n, stop in zip(kept, stops)]
