"""One traced function fed into another, without tracing the user's code again."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxgd.program.program import Program, Traced

_chained: dict[int, dict[Program, Program]] = {}  # by the identity of the first


def chained(first: Traced, second: Program, data: Sequence[Any]) -> Traced:
    """`second(first(*params), *data)`. Its data is `data`, and then that of `first`.

    The operations keep their sources, so that messages still name the user's own lines.
    """
    known = _chained.setdefault(id(first.program), {})
    if not known:  # a trace that is recalled has the same program, and need not be keyed again
        weakref.finalize(first.program, _chained.pop, id(first.program))
    if second not in known:
        known[second] = _chain(first.program, len(first.data), second)
    return Traced((*data, *first.data), known[second])


def _chain(program: Program, data: int, second: Program) -> Program:
    moved = {slot: slot + len(program.avals) for slot in range(len(second.avals))}
    moved[second.inputs[0]] = program.outputs[0]

    def slots(old: Sequence[int]) -> tuple[int, ...]:
        return tuple(moved[slot] for slot in old)

    params = len(program.inputs) - data
    more = (op._replace(inputs=slots(op.inputs), outputs=slots(op.outputs)) for op in second.ops)
    return replace(
        program,
        avals=program.avals + second.avals,
        inputs=(*program.inputs[:params], *slots(second.inputs[1:]), *program.inputs[params:]),
        literals=program.literals | {moved[slot]: v for slot, v in second.literals.items()},
        ops=(*program.ops, *more),
        outputs=slots(second.outputs),
    )


def output_of(function: Traced) -> Any:
    """The shape and dtype of its first output."""
    return function.program.avals[function.program.outputs[0]]
