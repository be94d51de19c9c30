"""Python drives the compiled chunks, which is what allows history, progress, rules and Ctrl-C."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.descent import Descent
from jaxgd.descent.progress import Progress
from jaxgd.methods.plan import MAX_FALLBACK_PARAMETERS, MAX_NEWTON_PARAMETERS
from jaxgd.problem.minibatches import Minibatches, Shuffler
from jaxgd.results import Status
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled

CHUNK_SECONDS = 0.1  # short enough for Ctrl-C, long enough that Python's share is nothing
LONGEST, SHORTEST = 16384, 4
LONGEST_ON_GPU = 1024  # where even a step not taken costs microseconds
GPU_SPEED = 50  # times a CPU core's
ADAPTIVE = 32  # most such runs are over by then, and steps not taken are not quite free
GROUP_NUMBERS = 2**25  # the most that vmapping over runs may make of one array: 256 MB
CHUNK_NUMBERS = 2**20  # of parameters or row numbers that one chunk may hold
CHUNK_WORK = 2**23  # numbers computed in a chunk, as a first guess at a few milliseconds


def drive(descents: Sequence[Descent], progress: bool | None, seed: int = 0) -> None:
    """Run until every descent has ended. Many run as one, vmapped, while they share a method."""
    began = time.monotonic()
    targets = [descent.target for descent in descents]
    total = None if None in targets else sum(filter(None, targets))
    lead, size = descents[0], descents[0].judged.layout.size
    held = max(lead.evaluated.width, size) * (
        min(size, MAX_NEWTON_PARAMETERS) if lead.method.adaptive else 1
    )
    together = max(GROUP_NUMBERS // held, 1)
    groups = [descents[first : first + together] for first in range(0, len(descents), together)]
    with Progress(total, "step", progress) as bar:
        for group in groups:
            _drive_group(group, descents, began, bar, seed)
        for descent in descents:
            if descent.ending is None:  # it has gone on to another method
                _drive_group([descent], descents, began, bar, seed)


def _drive_group(
    group: Sequence[Descent], descents: Sequence[Descent], began: float, bar: Progress, seed: int
) -> None:
    lead, stage = group[0], -1
    shuffler = None
    if isinstance(lead.stepped, Minibatches):
        shuffler = Shuffler(lead.stepped.rows, lead.stepped.size, seed)
    while True:
        allowed = [descent.allowance() for descent in group]
        if len(group) > 1:
            allowed = [n * (descent.run_state.stage == 0) for n, descent in zip(allowed, group)]
        if not any(allowed):
            return
        if stage < 0 or (len(group) == 1 and stage != lead.run_state.stage):
            stage, (length, pace) = lead.run_state.stage, _sizes(lead, len(group))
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
        for descent, chunk, steps, count in zip(group, chunks, kept, counts):
            if count:
                descent.advance(chunk.state, steps)
        if interrupted:
            raise KeyboardInterrupt
        if counts.max() == pace:
            pace = int(np.clip(pace * min(CHUNK_SECONDS / (seconds + 1e-9), 16), 1, length))
        bar.update(sum(c.steps for c in descents), min(c.last_cost for c in group))


def _agree(
    group: Sequence[Descent], seconds: float, interrupted: bool, kept: list[int]
) -> tuple[float, bool, list[int]]:
    """Processes that share a run have their own clocks, keys and callbacks, but stop together."""
    stops = [-n if descent.ending == Status.STOPPED else -np.inf for descent, n in zip(group, kept)]
    seconds, anyone, *stops = devices.largest_across_processes(
        group[0].judged.sharding, [seconds, interrupted, *stops]
    )
    for descent, stop in zip(group, stops):
        descent.ending = Status.STOPPED if stop > -np.inf else descent.ending
    return seconds, bool(anyone), [int(min(n, -stop)) for n, stop in zip(kept, stops)]


def _sizes(descent: Descent, runs: int) -> tuple[int, int]:
    """The compiled length of a chunk, and how many of its steps to take at first."""
    size, work = descent.judged.layout.size, descent.evaluated.work
    batch = descent.stepped.size if isinstance(descent.stepped, Minibatches) else 0
    length, numbers = max(4 * CHUNK_WORK // work, 256), CHUNK_NUMBERS
    if descent.method.adaptive:  # whose large memory is copied for each chunk
        length, numbers = ADAPTIVE, 2 * CHUNK_NUMBERS
        work *= 10 + (min(size, MAX_NEWTON_PARAMETERS) if size <= MAX_FALLBACK_PARAMETERS else 0)
    if not devices.on_cpu(descent.sharding):
        length, work = min(length, LONGEST_ON_GPU), work // GPU_SPEED + 1
    length = min(length, LONGEST, numbers // (max(size, batch) * runs))
    length = 2 ** int(np.log2(max(length, SHORTEST)))
    return length, int(np.clip(8 * CHUNK_WORK // (work * runs), 1, length))


def _advance(
    group: Sequence[Descent], counts: np.ndarray, length: int, shuffler: Shuffler | None
) -> tuple[list[loop.Chunk], bool]:
    """A chunk for each descent, and whether Ctrl-C came while waiting for it."""
    if len(group) > 1:
        return _advance_together(group, counts, length)
    (descent,), count = group, np.int32(counts[0])
    rows = shuffler and shuffler.indices(descent.steps, int(count), length)
    arguments, sharding = (
        (descent.stepped, descent.method, descent.method_state, count, rows),
        descent.sharding,
    )
    chunk = run_compiled(
        loop.chunk,
        *arguments,
        sharding=sharding,
        length=length,
        options=descent.stepped.evaluator.options,
    )
    interrupted = _wait(chunk)
    *record, _, _ = devices.to_host((*chunk[1:], chunk.state.x, chunk.state.done))  # read soon
    return [loop.Chunk(chunk.state, *record)], interrupted


def _advance_together(
    group: Sequence[Descent], counts: np.ndarray, length: int
) -> tuple[list[loop.Chunk], bool]:
    sharding, mover = devices.batch_sharding(group[0].sharding), group[int(counts.argmax())]
    # A descent that has gone on to another method waits, in the place of one that has not.
    members = [descent if descent.run_state.stage == 0 else mover for descent in group]
    padding = -len(group) % devices.batch_parts(sharding)
    runs = [(descent.method, descent.method_state) for descent in members + [mover] * padding]
    methods, states = jax.tree.map(lambda *leaves: np.array(leaves), *runs)
    arguments = mover.stepped, methods, states, np.pad(counts, (0, padding)).astype(np.int32)
    chunks = run_compiled(
        loop.chunks,
        *arguments,
        sharding=sharding,
        length=length,
        over=sharding,
        options=mover.stepped.evaluator.options,
    )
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
