"""An array over a number as the array times one over it, which is eight times quicker.

Before jax 0.12, XLA does this by itself.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd.accelerate.kernels import VECTOR
from jaxgd.program.program import Op, Program, trace


def divides_by_number(op: Op, program: Program) -> bool:
    if op.name != "div" or program.avals[op.inputs[1]].shape:
        return False
    out = program.avals[op.outputs[0]]
    return out.size >= VECTOR and out.dtype == np.float64


def with_reciprocals(program: Program) -> Program:
    avals, literals, ops = list(program.avals), dict(program.literals), []
    for op in program.ops:
        if divides_by_number(op, program):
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
