"""Does once what a cost computes from its data alone, such as log(x) or x - mean(x)."""

import functools
from dataclasses import replace

import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Op, Program, Traced, nested, upstream
from jaxgd.program.rows import REARRANGING
from jaxgd.program.traits import CALLBACKS
from jaxgd.runtime.cache import MAX_COMPILED, run_compiled
from jaxgd.runtime.control import is_tracing
from jaxgd.runtime.devices import OptionalSharding, is_mesh

# Doing these again costs no more than reading their result.
FREE = REARRANGING | {"add", "sub", "mul", "neg", "reshape", "iota", "convert_element_type"}
FREE |= {"integer_pow", "square", "abs"}
LEAST_SIZE = 64  # numbers in an operation that is worth a compiled call of its own
LEAST_ROOM = 2**22  # numbers that may be kept, however small the data


def with_invariants_done(function: Traced, sharding: OptionalSharding) -> Traced:
    """An equal function, which has those values after the rest of its data."""
    parts = _in_two(function.program, len(function.program.inputs) - len(function.data))
    if parts is None:
        return function
    before, after = parts
    if is_mesh(sharding) or is_tracing():  # rows stay sharded, and a trace places its own
        sharding = None
    kept = run_compiled(_values, Traced(function.data, before), sharding=sharding)
    return Traced((*function.data, *kept), after)


def _values(function: Traced) -> list[Array]:
    return function()


@functools.lru_cache(maxsize=MAX_COMPILED)
def _in_two(program: Program, leaves: int) -> tuple[Program, Program] | None:
    fixed = _fixed(program, leaves)
    if not (slots := _worth_keeping(program, leaves, fixed)):
        return None
    first = tuple(upstream(fixed, slots))
    before = replace(program, inputs=program.inputs[leaves:], ops=first, outputs=slots)
    new = {slot: len(program.avals) + i for i, slot in enumerate(slots)}
    ops = [op._replace(inputs=tuple(new.get(s, s) for s in op.inputs)) for op in program.ops]
    return before, replace(
        program,
        avals=(*program.avals, *(program.avals[slot] for slot in slots)),
        inputs=(*program.inputs, *new.values()),
        ops=tuple(upstream(ops, program.outputs)),
    )


def _fixed(program: Program, leaves: int) -> list[Op]:
    """The operations that read no parameter, call no outside code, and spread no array out."""
    moving, fixed = set(program.inputs[:leaves]), []
    for op in program.ops:
        grows = program.largest(op.outputs) > program.largest(op.inputs)
        spreads = grows and op.name == "broadcast_in_dim"
        if spreads or _calls_out(op) or not moving.isdisjoint(op.inputs):
            moving.update(op.outputs)
        else:
            fixed.append(op)
    return fixed


def _worth_keeping(program: Program, leaves: int, fixed: list[Op]) -> tuple[int, ...]:
    """The costly fixed values that other operations read, within as much memory as the data's."""
    costly: set[int] = set()
    for op in fixed:
        is_dear = op.name not in FREE and program.largest((*op.inputs, *op.outputs)) >= LEAST_SIZE
        if is_dear or not costly.isdisjoint(op.inputs):
            costly.update(op.outputs)
    done = {op.outputs for op in fixed}
    read = {slot for op in program.ops if op.outputs not in done for slot in op.inputs}
    room = max(sum(program.avals[slot].size for slot in program.inputs[leaves:]), LEAST_ROOM)
    slots = sorted(costly & read, key=lambda slot: (program.avals[slot].size, slot))
    taken = np.cumsum([program.avals[slot].size for slot in slots])
    return tuple(slot for slot, total in zip(slots, taken) if total <= room)


def _calls_out(op: Op) -> bool:
    inner = (_calls_out(other) for program in nested(op) for other in program.ops)
    return not op.outputs or op.name in CALLBACKS or any(inner)
