"""The three ways to take a chunk of steps: from Python, compiled, and vmapped over many runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.descent import Descent
from jaxgd.methods.plan import MAX_FALLBACK_PARAMETERS, MAX_NEWTON_PARAMETERS
from jaxgd.methods.truncated_newton import TruncatedNewton
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled

LONGEST, SHORTEST = 16384, 4  # steps to a compiled chunk
LONGEST_ON_GPU = 1024  # where even a step not taken costs microseconds
GPU_SPEED = 50  # times a CPU core's
ADAPTIVE = 32  # most such runs are over by then, and steps not taken are not quite free
USUAL_STEPS = 10  # that a run is reckoned to have ahead, if that is not known
GROUP_NUMBERS = 2**25  # the most that vmapping over runs may make of one array: 256 MB
CHUNK_NUMBERS = 2**20  # of parameters or row numbers that one chunk may hold
CHUNK_WORK = 2**23  # numbers computed in a chunk, as a first guess at a few milliseconds


class Stepper:
    """It serves the descents of `group` while they stay on their present stage."""

    is_compiled = True

    def __init__(self, group: Sequence[Descent]) -> None:
        self.group, self.stage = group, group[0].run_state.stage

    def allowances(self) -> list[int]:
        return [d.allowance() * (d.run_state.stage == self.stage) for d in self.group]

    def advance(self, counts: Sequence[int]) -> tuple[list[loop.Chunk], bool]:
        """A chunk for each descent, and whether Ctrl-C came while waiting for it."""
        raise NotImplementedError

    @functools.cached_property
    def length(self) -> int:
        """The most steps in a chunk."""
        lead = self.group[0]
        length, numbers = max(4 * CHUNK_WORK // lead.evaluated.work, 256), CHUNK_NUMBERS
        if lead.plan[self.stage].method.adaptive:  # whose large memory is copied for each chunk
            length, numbers = ADAPTIVE, 2 * CHUNK_NUMBERS
        if not devices.on_cpu(lead.sharding):
            length = min(length, LONGEST_ON_GPU)
        held = max(lead.judged.layout.size, lead.draws.size if lead.draws else 0)
        length = min(length, LONGEST, numbers // (held * len(self.group)))
        return 2 ** int(np.log2(max(length, SHORTEST)))

    @property
    def first_pace(self) -> int:
        """How many steps to take before the clock has anything to say."""
        lead = self.group[0]
        if isinstance(lead.plan[self.stage].method, TruncatedNewton):  # one step may take seconds
            return 1
        size, work = lead.judged.layout.size, lead.evaluated.work * len(self.group)
        if lead.plan[self.stage].method.adaptive:
            work *= 10 + (size <= MAX_FALLBACK_PARAMETERS) * min(size, MAX_NEWTON_PARAMETERS)
        speed = 1 if devices.on_cpu(lead.sharding) else GPU_SPEED
        is_foreseen = self.is_compiled and not devices.is_mesh(lead.sharding)  # no waits for others
        return max(min(8 * CHUNK_WORK * speed // work, self.length if is_foreseen else ADAPTIVE), 1)


class FromPython(Stepper):
    """For as long as a compile would not pay, over so many `runs` that are still to come."""

    is_compiled = False
    length = 4096

    def __init__(self, group: Sequence[Descent], runs: int) -> None:
        super().__init__(group)
        self.runs = runs

    def allowances(self) -> list[int]:
        (descent,) = self.group
        if not (allowed := descent.allowance()) or (account := descent.account) is None:
            return [0]
        is_known = descent.target is not None and not descent.method.adaptive
        ahead = self.runs * (allowed if is_known else USUAL_STEPS * (descent.steps == 0))
        return [min(allowed, account.affordable(ahead))]

    def advance(self, counts: Sequence[int]) -> tuple[list[loop.Chunk], bool]:
        (descent,), (count,) = self.group, counts
        state, account = descent.method_state, descent.account
        if not isinstance(state.x, np.ndarray):
            state = devices.to_host(state)
        chunk = loop.from_python(descent.stepped, descent.method, state, count)
        assert account is not None
        account.charge(chunk.taken)
        return [chunk], False


class Compiled(Stepper):
    def advance(self, counts: Sequence[int]) -> tuple[list[loop.Chunk], bool]:
        (descent,), (count,) = self.group, counts
        draws = descent.draws and descent.draws.for_steps(descent.steps, count, self.length)
        chunk = run_compiled(
            loop.chunk,
            *(descent.stepped, descent.method, descent.method_state, np.int32(count), draws),
            sharding=descent.sharding,
            options=descent.evaluated.evaluator.options,
            length=self.length,
        )
        interrupted = _wait(chunk)
        *record, _, _ = devices.to_host((*chunk[1:], chunk.state.x, chunk.state.done))  # read soon
        return [loop.Chunk(chunk.state, *record)], interrupted


class Vmapped(Stepper):
    def advance(self, counts: Sequence[int]) -> tuple[list[loop.Chunk], bool]:
        mover = self.group[int(np.argmax(counts))]
        sharding = devices.batch_sharding(mover.sharding)
        # A descent that has gone on to another method waits, in the place of one that has not.
        members = [d if d.run_state.stage == self.stage else mover for d in self.group]
        padding = -len(members) % devices.batch_parts(sharding)
        runs = [(descent.method, descent.method_state) for descent in members + [mover] * padding]
        methods, states = jax.tree.map(lambda *leaves: np.array(leaves), *runs)
        chunks = run_compiled(
            loop.chunks,
            *(mover.stepped, methods, states, np.array([*counts, *[0] * padding], np.int32)),
            sharding=sharding,
            options=mover.evaluated.evaluator.options,
            length=self.length,
            over=sharding,
        )
        interrupted = _wait(chunks)
        leaves, treedef = jax.tree.flatten(devices.to_host(chunks))
        lanes = list(zip(*leaves))[: len(members)]
        return [jax.tree.unflatten(treedef, lane) for lane in lanes], interrupted


def in_groups(descents: Sequence[Descent]) -> list[Sequence[Descent]]:
    """Several runs, in groups that memory allows to be vmapped."""
    if len(descents) < 2:
        return []
    lead, size = descents[0], descents[0].judged.layout.size
    directions = min(size, MAX_NEWTON_PARAMETERS) if lead.method.adaptive else 1
    together = GROUP_NUMBERS // (max(lead.evaluated.width, size) * directions)
    firsts = range(0, len(descents), together) if together > 1 else ()
    return [descents[first : first + together] for first in firsts]


def _wait(chunk: Any) -> bool:
    """Ctrl-C cannot stop a chunk, so its steps are kept. A second Ctrl-C does not wait."""
    try:
        chunk.taken.block_until_ready()
    except KeyboardInterrupt:
        chunk.taken.block_until_ready()
        return True
    return False
