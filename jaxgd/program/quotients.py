"""Keeps a quotient that meets an edge, as in sqrt(1 - t / t.max()), to the digit that JAX gives.

XLA may divide an array by a number as a product with its reciprocal, and then fuse that with a sum,
unrounded. That can step over the edge, where calling the cost does not.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.program.program import Op, Traced, upstream
from jaxgd.program.rows import COMPARING

SHARP = {*COMPARING, "floor", "ceil", "round", "sign", "rem", "convert_element_type"}
SHARP |= {"sqrt", "rsqrt", "log", "log1p", "log2", "pow", "asin", "acos", "acosh", "atanh"}
PASSING = {"add", "sub", "neg", "abs", "mul", "integer_pow", "square", "broadcast_in_dim", "div"}
BY_RECIPROCAL = jax.__version_info__ < (0, 12)  # even with no jit, so NumPy must do likewise


class Quotient(Op):
    def __call__(self, *values: Any, **changes: Any) -> list[Any]:
        x, y = values
        quotient = lax.mul(x, lax.div(lax.full_like(y, 1), y)) if BY_RECIPROCAL else lax.div(x, y)
        return [jnp.where(quotient == quotient, quotient, jnp.nan)]  # XLA cannot fuse across this


def with_quotients_rounded(function: Traced) -> Traced:
    program, avals = function.program, function.program.avals

    def is_spread(op: Op) -> bool:
        divisor, out = avals[op.inputs[-1]], avals[op.outputs[0]]
        return divisor.size < out.size and jnp.issubdtype(out.dtype, jnp.floating)

    if not any(op.name == "div" and is_spread(op) for op in program.ops):
        return function
    sharp = [op for op in program.ops if op.name in SHARP and not _is_widening(op)]
    near = [op for op in program.ops if op.name in PASSING]
    feeding = upstream(near, [slot for op in sharp for slot in op.inputs])
    chosen = {op.outputs for op in feeding if op.name == "div" and is_spread(op)}
    ops = tuple(Quotient(*op) if op.outputs in chosen else op for op in program.ops)
    return replace(function, program=replace(program, ops=ops)) if chosen else function


def _is_widening(op: Op) -> bool:
    return op.name == "convert_element_type" and jnp.issubdtype(op.params["new_dtype"], jnp.inexact)
