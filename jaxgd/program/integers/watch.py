"""Keeps in the trace three things that JAX drops when it meets narrow integers.

It folds a Python number into the array's type, so `bytes * 300` becomes `bytes * 44`, and the π in
`jnp.log(int32s) * π` keeps seven digits. And it leaves out `abs` of an unsigned array. Each is
harmless until the arithmetic is widened. So the number is put behind a barrier, where it is not
folded, and `abs(u)` is written as `max(u, u)`. Neither changes what the program computes.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgd.program.program import JAX_FOLDER, Op, Program

BARRIER = "optimization_barrier"


def is_narrow(array: Any) -> bool:
    """Whether it holds booleans, or integers of any type but int64."""
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu" and dtype != np.int64


@dataclass
class Watch:
    """`saw_all` tells that no `abs` of an unsigned array can have been missed."""

    wanted: bool
    saw_all: bool = False

    @contextlib.contextmanager
    def over_trace(self) -> Iterator[None]:
        if not self.wanted:
            yield
            return
        self.saw_all = True
        with core.take_current_trace() as trace, core.set_current_trace(_Watched(trace, self)):
            yield


class _Watched:
    """Passes all that it is asked on to the trace beneath it."""

    def __init__(self, trace: Any, watch: Watch) -> None:
        self._beneath, self._watch = trace, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)

    def process_primitive(self, primitive: Any, operands: Any, params: dict[str, Any]) -> Any:
        found = (getattr(operand, "dtype", None) for operand in operands if not _is_number(operand))
        types = {dtype for dtype in found if isinstance(dtype, np.dtype)}
        is_unsigned = any(dtype.kind == "u" for dtype in types)
        with core.set_current_trace(self._beneath):
            if primitive.name == "jit":
                origin = params["jaxpr"].jaxpr.debug_info.func_src_info or ""
                if JAX_FOLDER not in origin:
                    self._watch.saw_all &= not is_unsigned
                elif is_unsigned and params["name"] in ("abs", "absolute"):
                    return [lax.max(operands[0], operands[0])]
                else:
                    operands = [
                        lax.optimization_barrier(operand) if _is_lost(operand, types) else operand
                        for operand in operands
                    ]
            return self._beneath.process_primitive(primitive, operands, params)


def _is_number(operand: Any) -> bool:
    return isinstance(operand, int | float) and not isinstance(operand, bool | np.generic)


def _is_lost(operand: Any, types: set[np.dtype]) -> bool:
    """Whether `operand` is a Python number that one of the `types` beside it cannot hold."""
    if not _is_number(operand) or np.dtype(np.float64) in types:
        return False
    limits = [np.iinfo(dtype) for dtype in types if dtype.kind in "iu"]
    if isinstance(operand, int) and any(not i.min <= operand <= i.max for i in limits):
        return True
    may_be_single = any(dtype.itemsize <= 4 for dtype in types) and jax.config.jax_enable_x64
    with np.errstate(over="ignore"):
        return may_be_single and abs(float(np.float32(operand)) - operand) > 0


def is_marked_abs(op: Op) -> bool:
    return op.name == "max" and op.inputs[0] == op.inputs[1]


def without_barriers(program: Program) -> Program:
    """The program without the barriers that a watch put around numbers."""
    known = {*program.literals, *program.inputs}
    same = {
        op.outputs[0]: op.inputs[0]
        for op in program.ops
        if op.name == BARRIER and len(op.inputs) == 1 and op.inputs[0] in known
    }
    if not same:
        return program
    ops = tuple(
        op.reading(same) for op in program.ops if not (op.outputs and op.outputs[0] in same)
    )
    return replace(program, ops=ops, outputs=tuple(same.get(s, s) for s in program.outputs))
