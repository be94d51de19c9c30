"""Finds the operations whose last digit may decide more than a last digit, and so must stay.

Rewrites change values only by adding in another order, or dividing by way of a reciprocal. That is
harmless unless the result then meets a comparison, a cast, the edge of a function's domain, or a
primitive that we do not know.
"""

import jax.numpy as jnp

from jaxgd.program.libraries import has_fixed_rule, rule_source
from jaxgd.program.program import Op, Program, nested, upstream
from jaxgd.program.rows import REARRANGING, REDUCING

SUMS = {"reduce_sum", "dot_general", "scatter-add"}
MOVING = REARRANGING | {"reshape", "concatenate", "split", "pad", "rev", "tile", "stop_gradient"}
CONTINUOUS = {
    *(*MOVING, *SUMS, *REDUCING, "add", "add_any", "sub", "mul", "neg", "abs", "max", "min"),
    *("square", "exp", "exp2", "expm1", "logistic", "tanh", "sinh", "cosh", "asinh", "sin", "cos"),
    *("atan", "erf", "erfc", "cumsum", "polynomial", "copy", "is_finite"),
}
SMOOTH_RULES = {"_logaddexp_jvp", "_logsumexp_impl_jvp", "_softmax_jvp"}
# A sum of terms that are not negative is zero in one order only if it is so in all.
EDGE_AT_ZERO = {"sqrt", "rsqrt", "log", "log2", "log1p", "div", "integer_pow"}
KEEPING_SIGN = {*MOVING, *REDUCING, *EDGE_AT_ZERO, "add", "mul"} - {"log", "log2"}


def fragile_ops(program: Program) -> list[Op]:
    unsigned = {slot for slot, value in program.literals.items() if value >= 0}
    sharp: list[int] = []
    for op in program.ops:
        if _is_unsigned(op, unsigned):
            unsigned.update(op.outputs)
        sharp += _sharp_inputs(op, program, unsigned)
    feeding = upstream(program.ops, sharp)
    return [op for op in feeding if op.outputs and _is_float(program, op.outputs[0])]


def _is_float(program: Program, slot: int) -> bool:
    return jnp.issubdtype(program.avals[slot].dtype, jnp.inexact)


def _is_unsigned(op: Op, unsigned: set[int]) -> bool:
    if op.name == "select_n":
        return unsigned.issuperset(op.inputs[1:])
    is_square = op.params.get("y", 1) % 2 == 0 or (op.name == "mul" and len(set(op.inputs)) == 1)
    keeps_sign = op.name in KEEPING_SIGN | {"convert_element_type"}
    is_kept = keeps_sign and unsigned.issuperset(op.inputs)
    return is_square or is_kept or op.name in ("exp", "abs", "square", "logistic", "cosh")


def _sharp_inputs(op: Op, program: Program, unsigned: set[int]) -> tuple[int, ...]:
    is_smooth = rule_source(op).partition(" at ")[0] in SMOOTH_RULES and has_fixed_rule(op)
    is_relu = [inner.within for body in nested(op) for inner in body.ops] == ["relu"]
    if op.name in CONTINUOUS or is_smooth or is_relu or op.params.get("y", -1) >= 0:
        return ()
    if op.name == "convert_element_type" and _is_float(program, op.outputs[0]):
        return ()
    if op.name in ("select_n", "gather", "dynamic_slice"):  # tests and indices have their own ops
        return ()
    if op.name in EDGE_AT_ZERO and op.inputs[-1] in unsigned:
        return ()
    return op.inputs[-1:] if op.name == "div" else op.inputs
