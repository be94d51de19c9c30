"""Removes needless work from the user's program, before autodiff multiplies it."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd.accelerate.kernels import VECTOR
from jaxgd.program.program import Op, Program, trace, upstream
from jaxgd.program.rows import COMPARING, ELEMENTWISE, REARRANGING, REDUCING
from jaxgd.runtime.cache import MAX_COMPILED

PURE = ELEMENTWISE | REARRANGING | REDUCING | {"dot_general", "reshape", "tile", "dynamic_slice"}
# These can turn a last digit into a whole step: floor(49 / 49) is 1, but floor(49 * (1 / 49)) is 0.
SHARP = {"floor", "ceil", "round", "sign", "rem", "argmax", "argmin", "convert_element_type"}
SHARP |= COMPARING | {"while", "scan", "cond"}


@functools.lru_cache(maxsize=MAX_COMPILED)
def simplified(program: Program) -> Program:
    """An equal program. It is cached, so its source lines may be those of an equal cost."""
    return _without_repeats(_with_reciprocals(program))


def _with_reciprocals(program: Program) -> Program:
    """An array over a number becomes the array times one over it, which is eight times quicker."""
    tested = [slot for op in program.ops if op.name in SHARP for slot in op.inputs]
    sharp = {slot for op in upstream(program.ops, tested) for slot in op.outputs}

    def is_worth_it(op: Op) -> bool:
        if op.name != "div" or program.avals[op.inputs[1]].shape or op.outputs[0] in sharp:
            return False
        out = program.avals[op.outputs[0]]
        return out.size >= VECTOR and out.dtype == np.float64

    avals, literals, ops = list(program.avals), dict(program.literals), []
    for op in program.ops:
        if is_worth_it(op):
            (array, divisor), one, inverse = op.inputs, len(avals), len(avals) + 1
            avals += [avals[divisor]] * 2
            literals[one] = np.ones(())
            ops.append(op._replace(inputs=(one, divisor), outputs=(inverse,)))
            op = op._replace(primitive=lax.mul_p, params=_mul_params(), inputs=(array, inverse))
        ops.append(op)
    return replace(program, avals=tuple(avals), literals=literals, ops=tuple(ops))


@functools.cache
def _mul_params() -> dict[str, Any]:
    return trace(lax.mul, *[jax.ShapeDtypeStruct((), np.float32)] * 2)[0].ops[0].params


def _without_repeats(program: Program) -> Program:
    first: dict[Any, Any] = {}
    same = {
        slot: first.setdefault((value.dtype, value.tobytes()), slot)
        for slot, value in program.literals.items()
    }
    ops = []
    for op in program.ops:
        op = op._replace(inputs=tuple(same.get(slot, slot) for slot in op.inputs))
        key = (op.name, op.inputs, *op.params.items()) if op.name in PURE else object()
        if (earlier := first.setdefault(key, op)) is op:
            ops.append(op)
        same.update(zip(op.outputs, earlier.outputs))
    return replace(program, ops=tuple(ops), outputs=tuple(same.get(s, s) for s in program.outputs))
