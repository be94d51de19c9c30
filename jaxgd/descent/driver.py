"""Python drives the compiled chunks, which is what allows history, progress, rules and Ctrl-C."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.course import Course
from jaxgd.descent.progress import Progress
from jaxgd.methods.plan import DENSE, FEW
from jaxgd.problem import devices
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.minibatches import Minibatches, Shuffler
from jaxgd.results import Status

CHUNK_SECONDS = 0.1  # short enough for Ctrl-C, long enough that Python's share is nothing
LONGEST, SHORTEST = 16384, 4
LONGEST_ON_GPU = 1024  # where even a step not taken costs microseconds
GPU_SPEED = 50  # times a CPU core's
ADAPTIVE = 32  # most such runs are over by then, and steps not taken are not quite free
GROUP_NUMBERS = 2**25  # the most that vmapping over runs may make of one array: 256 MB
CHUNK_NUMBERS = 2**20  # of parameters or row numbers that one chunk may hold
CHUNK_WORK = 2**23  # numbers computed in a chunk, as a first guess at a few milliseconds


def drive(courses: Sequence[Course], progress: bool | None, seed: int = 0) -> None:
    """Run until every course has ended. Many run as one, vmapped, while they share a method."""
    began = time.monotonic()
    targets = [course.target for course in courses]
    total = None if None in targets else sum(filter(None, targets))
    lead, size = courses[0], courses[0].judged.layout.size
    held = max(lead.evaluated.width, size) * (min(size, FEW) if lead.method.adaptive else 1)
    together = max(GROUP_NUMBERS // held, 1)
    groups = [courses[first : first + together] for first in range(0, len(courses), together)]
    with Progress(total, "step", progress) as bar:
        for group in groups:
            _drive_group(group, courses, began, bar, seed)
        for course in courses:
            if course.ending is None:  # it has gone on to another method
                _drive_group([course], courses, began, bar, seed)


def _drive_group(
    group: Sequence[Course], courses: Sequence[Course], began: float, bar: Progress, seed: int
) -> None:
    lead, stage = group[0], -1
    shuffler = None
    if isinstance(lead.stepped, Minibatches):
        shuffler = Shuffler(lead.stepped.rows, lead.stepped.size, seed)
    while True:
        allowed = [course.allowance() for course in group]
        if len(group) > 1:
            allowed = [n * (course.ledger.stage == 0) for n, course in zip(allowed, group)]
        if not any(allowed):
            return
        if stage < 0 or (len(group) == 1 and stage != lead.ledger.stage):
            stage, (length, pace) = lead.ledger.stage, _sizes(lead, len(group))
        counts, started = np.minimum(allowed, pace), time.monotonic()
        chunks, interrupted = _advance(group, counts, length, shuffler)
        now = time.monotonic()
        kept = [
            c.absorb(k.costs[: k.taken], k.xs[: k.taken], now - began)
            for c, k in zip(group, chunks)
        ]
        seconds, interrupted, kept = _agree(group, now - started, interrupted, kept)
        if any(n < k.taken and c.ending == Status.STOPPED for n, k, c in zip(kept, chunks, group)):
            chunks, _ = _advance(group, np.array(kept), length, shuffler)  # to land on that step
        for course, chunk, steps, count in zip(group, chunks, kept, counts):
            if count:
                course.advance(chunk.state, steps)
        if interrupted:
            raise KeyboardInterrupt
        if counts.max() == pace:
            pace = int(np.clip(pace * min(CHUNK_SECONDS / (seconds + 1e-9), 16), 1, length))
        bar.update(sum(c.steps for c in courses), min(c.last_cost for c in group))


def _agree(
    group: Sequence[Course], seconds: float, interrupted: bool, kept: list[int]
) -> tuple[float, bool, list[int]]:
    """Processes that share a run have their own clocks, keys and callbacks, but stop together."""
    stops = [-n if course.ending == Status.STOPPED else -np.inf for course, n in zip(group, kept)]
    seconds, anyone, *stops = devices.largest_across_processes(
        group[0].judged.home, [seconds, interrupted, *stops]
    )
    for course, stop in zip(group, stops):
        course.ending = Status.STOPPED if stop > -np.inf else course.ending
    return seconds, bool(anyone), [int(min(n, -stop)) for n, stop in zip(kept, stops)]


def _sizes(course: Course, runs: int) -> tuple[int, int]:
    """The compiled length of a chunk, and how many of its steps to take at first."""
    size, work = course.judged.layout.size, course.evaluated.work
    batch = course.stepped.size if isinstance(course.stepped, Minibatches) else 0
    length, numbers = max(4 * CHUNK_WORK // work, 256), CHUNK_NUMBERS
    if course.method.adaptive:  # whose large memory is copied for each chunk
        length, numbers = ADAPTIVE, 2 * CHUNK_NUMBERS
        work *= 10 + (min(size, FEW) if size <= DENSE else 0)
    if not devices.on_cpu(course.home):
        length, work = min(length, LONGEST_ON_GPU), work // GPU_SPEED + 1
    length = min(length, LONGEST, numbers // (max(size, batch) * runs))
    length = 2 ** int(np.log2(max(length, SHORTEST)))
    return length, int(np.clip(8 * CHUNK_WORK // (work * runs), 1, length))


def _advance(
    group: Sequence[Course], counts: np.ndarray, length: int, shuffler: Shuffler | None
) -> tuple[list[loop.Chunk], bool]:
    """A chunk for each course, and whether Ctrl-C came while waiting for it."""
    if len(group) > 1:
        return _advance_together(group, counts, length)
    (course,), count = group, np.int32(counts[0])
    rows = shuffler and shuffler.indices(course.steps, int(count), length)
    arguments, home = (course.stepped, course.method, course.state, count, rows), course.home
    chunk = run_compiled(loop.chunk, *arguments, home=home, length=length, over=home)
    interrupted = _wait(chunk)
    *record, _, _ = devices.to_host((*chunk[1:], chunk.state.x, chunk.state.done))  # read soon
    return [loop.Chunk(chunk.state, *record)], interrupted


def _advance_together(
    group: Sequence[Course], counts: np.ndarray, length: int
) -> tuple[list[loop.Chunk], bool]:
    home, mover = devices.batch_home(group[0].home), group[int(counts.argmax())]
    # A course that has gone on to another method waits, in the place of one that has not.
    members = [course if course.ledger.stage == 0 else mover for course in group]
    padding = -len(group) % devices.batch_parts(home)
    runs = [(course.method, course.state) for course in members + [mover] * padding]
    methods, states = jax.tree.map(lambda *leaves: np.array(leaves), *runs)
    arguments = mover.stepped, methods, states, np.pad(counts, (0, padding)).astype(np.int32)
    chunks = run_compiled(loop.chunks, *arguments, home=home, length=length, over=home)
    interrupted = _wait(chunks)
    leaves, treedef = jax.tree.flatten(devices.to_host(chunks))
    lanes = list(zip(*leaves))[: len(group)]
    return [jax.tree.unflatten(treedef, lane) for lane in lanes], interrupted


def _wait(chunk: Any) -> bool:
    """Ctrl-C cannot stop a chunk, so its steps are kept. A second Ctrl-C does not wait."""
    try:
        chunk.taken.block_until_ready()
    except KeyboardInterrupt:
        chunk.taken.block_until_ready()
        return True
    return False
