"""Integer arithmetic that feeds a cost is done in floats, where it cannot wrap around."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxgd.inputs.arrays import default_float
from jaxgd.program.program import Op, Program, Traced, trace

GROWING = {"mul", "integer_pow", "square", "dot_general", "reduce_sum", "reduce_prod", "cumsum"}
SHIFTING = {"add", "sub", "neg", "abs"}  # exact in 64 bits, which suits differences of timestamps
CARRYING = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "rev"),
    *("max", "min", "reduce_max", "reduce_min", "sign", "convert_element_type", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


def without_overflow(traced: Traced) -> Traced:
    """The same function, with integers widened wherever only their value matters.

    Integers that index, or that meet a division or a bit operation, are left as they are.
    """
    program = traced.program
    risky = [op for op in program.ops if _may_wrap(op, program)]
    if not risky:
        return traced
    exact = _needed_exactly(program)
    if all(op.outputs[0] in exact for op in risky):
        return traced

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        free = exact.isdisjoint(op.outputs) and op.name in GROWING | SHIFTING | CARRYING
        with source_info_util.user_context(op.source.traceback):
            return _apply_widened(op, inputs, program) if free else op(*inputs)

    new, closed_over, _ = trace(lambda *a: program.run(a, apply), *program.input_shapes())
    return replace(traced, program=new, data=(*traced.data, *closed_over))


def _is_integer(aval: Any) -> bool:
    return getattr(aval.dtype, "kind", "") in ("i", "u")


def _may_wrap(op: Op, program: Program) -> bool:
    if op.name not in GROWING | SHIFTING or not _is_integer(out := program.avals[op.outputs[0]]):
        return False
    return op.name in GROWING or out.dtype != jax.dtypes.canonicalize_dtype(int)


def _needed_exactly(program: Program) -> set[int]:
    exact: set[int] = set()
    for op in reversed(program.ops):
        if op.name not in GROWING | SHIFTING | CARRYING or not exact.isdisjoint(op.outputs):
            exact.update(slot for slot in op.inputs if _is_integer(program.avals[slot]))
        elif op.name == "select_n" and _is_integer(program.avals[op.inputs[0]]):
            exact.add(op.inputs[0])
    return exact


def _apply_widened(op: Op, inputs: list[Any], program: Program) -> list[Any]:
    first = 1 if op.name == "select_n" else 0
    numbers = inputs[first:]
    if op.name == "convert_element_type" or not _is_integer(program.avals[op.inputs[first]]):
        return op(*inputs)
    if op.name in GROWING or not all(map(_is_integer, numbers)):
        dtype = default_float()
    elif op.name in SHIFTING or len({value.dtype for value in numbers}) > 1:
        dtype = jax.dtypes.canonicalize_dtype(int)
    else:
        return op(*inputs)
    changes = {"preferred_element_type": dtype} if op.name == "dot_general" else {}
    return op(*inputs[:first], *(jnp.asarray(value, dtype) for value in numbers), **changes)
