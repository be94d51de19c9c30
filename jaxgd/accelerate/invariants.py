"""Does once what a cost computes from its data alone, such as log(x) or x - mean(x)."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.problem.evaluator import Evaluator
from jaxgd.program.program import Op, Program, Traced, nested, upstream, without_repeats
from jaxgd.program.rows import ELEMENTWISE, REARRANGING, REDUCING
from jaxgd.program.traits import traits_of
from jaxgd.runtime.cache import MAX_COMPILED

# Doing these again costs no more than reading their result.
FREE = REARRANGING | {"add", "sub", "mul", "neg", "reshape", "iota", "convert_element_type"}
FREE |= {"integer_pow", "square", "abs"}
PURE = FREE | ELEMENTWISE | REDUCING | {"dot_general", "conv_general_dilated", "custom_jvp_call"}
PURE |= {"sort", "cumsum", "cumprod", "argmax", "argmin", "gather", "scatter-add", "scatter"}
PURE |= {"concatenate", "split", "pad", "rev", "tile", "dynamic_slice", "cholesky", "lu", "eigh"}
LEAST_SIZE = 64  # numbers in an operation that is worth keeping
LEAST_ROOM = 2**22  # numbers that may be kept, however small the data


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hoisting(Evaluator):
    def prepared(self, objective: Any) -> Any:
        """Its function has those values after the rest of its data."""
        data, leaves = objective.function.data, len(objective.layout.shapes)
        before, after = in_two(objective.function.program, leaves)
        function = Traced((*data, *before(*data)), after)
        return replace(objective, function=function, traits=traits_of(after, leaves))


@functools.lru_cache(maxsize=MAX_COMPILED)
def in_two(program: Program, leaves: int) -> tuple[Program, Program]:
    """A program on the data alone, and one that takes its outputs too and does the rest."""
    program = without_repeats(program)
    fixed = _fixed(program, leaves)
    slots = _worth_keeping(program, leaves, fixed)
    first = tuple(upstream(fixed, slots))
    before = replace(program, inputs=program.inputs[leaves:], ops=first, outputs=slots)
    new = {slot: len(program.avals) + i for i, slot in enumerate(slots)}
    ops = [op.reading(new) for op in program.ops]
    return before, replace(
        program,
        avals=(*program.avals, *(program.avals[slot] for slot in slots)),
        inputs=(*program.inputs, *new.values()),
        ops=tuple(upstream(ops, program.outputs)),
    )


def _fixed(program: Program, leaves: int) -> list[Op]:
    """The operations that read no parameter, are known to be pure, and spread no array out."""
    moving, fixed = set(program.inputs[:leaves]), []
    for op in program.ops:
        grows = program.largest(op.outputs) > program.largest(op.inputs)
        spreads = grows and op.name == "broadcast_in_dim"
        is_pure = op.name in PURE and all(inner.names <= PURE for inner in nested(op))
        if spreads or not is_pure or not moving.isdisjoint(op.inputs):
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
