"""The ways in which a program may fail to be smooth in its parameters.

It goes by allow-lists. A primitive that is on none of them may do anything.
"""

import enum
import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jaxgd.program.degree import LINEAR, LINEAR_IN, PRODUCTS
from jaxgd.program.libraries import JAX_FOLDER, has_fixed_rule
from jaxgd.program.program import CUSTOM_RULES, Op, Program, nested


class Flaw(enum.Flag):
    NONE = 0
    KINK = enum.auto()  # the gradient may jump
    JUMP = enum.auto()  # the value may
    FADE = enum.auto()  # the slope may die away, or grow without end
    RULE = enum.auto()  # the gradient is what someone says that it is
    SOLVER = enum.auto()  # the value is iterated to a tolerance, or computed outside JAX


ANYTHING = Flaw.KINK | Flaw.JUMP | Flaw.FADE
CALLBACKS = {"pure_callback", "io_callback", "ffi_call"}
TAME = {
    *(LINEAR | PRODUCTS | set(LINEAR_IN)),
    *("square", "integer_pow", "polynomial", "reduce_prod", "cumprod", "reduce_window_sum"),
    *("sin", "cos", "sinh", "cosh", "fft", "real", "imag", "complex", "conj", "scatter-mul"),
    *("convert_element_type", "is_finite", "optimization_barrier", "device_put", "name"),
    *("sharding_constraint", "reshard", "scatter-sub", "bcoo_dot_general", "bcsr_dot_general"),
    *("debug_callback", "debug_print", "sparse_product"),
}
SMOOTH = {
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "logistic", "tanh", "tan", "rsqrt"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "cumlogsumexp"),
    *("lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "bessel_i1e"),
    *("regularized_incomplete_beta", "cholesky", "triangular_solve", "tridiagonal_solve", "lu"),
}
ROOTS = {"sqrt", "cbrt", "pow"}  # of a square, one makes a kink
CONTINUOUS = {
    *("abs", "max", "min", "reduce_max", "reduce_min", "clamp", "sort", "cummax", "cummin"),
    *("reduce_window_max", "reduce_window_min", "scatter-max", "scatter-min"),
}
STEPS = {
    *("lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "rem"),
    *("argmax", "argmin", "top_k"),
}
CONTAINERS = {"scan", "while", "cond", "checkpoint", "remat2", "shard_map", "jit", "closed_call"}
# JAX's own functions with custom rules, which hide a max or a comparison that makes no kink.
SMOOTH_RULES = {
    *("logaddexp", "logaddexp2", "_logaddexp", "_logaddexp2", "xlogy", "xlog1py", "_xlogx"),
    *("logit", "log_ndtr", "log1mexp", "_softmax", "_slogdet_lu", "_det", "i0", "_sinc_maclaurin"),
}


def flawed_ops(program: Program, params: Iterable[int]) -> dict[int, Flaw]:
    """The flaws of the operations that have any, by position, as functions of those slots."""
    varying, matters = program.downstream(params), _followed(program)
    positive: set[int] = set()  # as is sum(exp(u)), of which logsumexp takes the absolute value
    shifted: set[int] = set()  # as is u + constant, whose root is smooth
    flaws = {}
    for at, op in enumerate(program.ops):
        if op.name == "exp" or (op.name == "reduce_sum" and op.inputs[0] in positive):
            positive.update(op.outputs)
        if op.name == "add" and not varying.issuperset(op.inputs):
            shifted.update(op.outputs)
        # An integer or a boolean that varies came from a float, and was counted there.
        moving = [s in varying and _is_inexact(program.avals[s]) for s in op.inputs]
        if not any(moving) or matters.isdisjoint(op.outputs):
            continue
        is_safe = op.inputs[0] in positive or (op.name in ROOTS and op.inputs[0] in shifted)
        if flaw := _flaw(op, program, moving, is_safe):
            flaws[at] = flaw
    return flaws


def _is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _followed(program: Program) -> set[int]:
    """The slots that the outputs depend on, other than through the max in a softmax and its kin."""
    wanted = set(program.outputs)
    for op in reversed(program.ops):
        if not wanted.isdisjoint(op.outputs) and not _is_jax_own_stop(op):
            wanted.update(op.inputs)
    return wanted


def _is_jax_own_stop(op: Op) -> bool:
    """JAX stops a gradient only where the value does not matter."""
    if op.name != "stop_gradient":
        return False
    codes = [] if op.source.traceback is None else op.source.traceback.raw_frames()[0]
    callers = (b for a, b in itertools.pairwise(codes) if a.co_name == "stop_gradient")
    caller = next(callers, None)
    return bool(op.within) or (caller is not None and caller.co_filename.startswith(JAX_FOLDER))


def _flaw(op: Op, program: Program, moving: list[bool], is_safe: bool) -> Flaw:
    name = op.name
    if name == "convert_element_type" and not _is_inexact(program.avals[op.outputs[0]]):
        return Flaw.KINK | Flaw.JUMP
    if name in ROOTS:
        power = program.literals.get(op.inputs[-1], 0) if name == "pow" else 0
        is_smooth = is_safe or power >= 1 or any(moving[1:])
        return Flaw.FADE if is_smooth else Flaw.FADE | Flaw.KINK
    is_reciprocal = moving[1] if name == "div" else name == "integer_pow" and op.params["y"] < 0
    if is_reciprocal or name in SMOOTH or (name == "custom_linear_solve" and op.within):
        return Flaw.FADE
    if name in TAME or (name == "abs" and is_safe) or _is_nan_test(op) or _is_jax_own_stop(op):
        return Flaw.NONE
    if name in CONTINUOUS:
        return Flaw.KINK
    if name in STEPS:
        return Flaw.KINK | Flaw.JUMP
    if name == "stop_gradient":
        return Flaw.RULE
    if name in CUSTOM_RULES:
        return _of_rule(op, program)
    if name in CONTAINERS:
        return _inside(op, program, moving) | (Flaw.SOLVER if name == "while" else Flaw.NONE)
    is_opaque = name in CALLBACKS or name == "numeric" or name.startswith("custom_")
    return ANYTHING | Flaw.RULE | Flaw.SOLVER if is_opaque else ANYTHING


def _is_nan_test(op: Op) -> bool:
    return op.name == "ne" and op.inputs[0] == op.inputs[1]


def rule_name(op: Op) -> str:
    """The name of the function that has the custom rule."""
    function = op.params["call_jaxpr"]
    return (getattr(function, "jaxpr", function).debug_info.func_src_info or "").split(" at ")[0]


def _of_rule(op: Op, program: Program) -> Flaw:
    is_fixed = has_fixed_rule(op)
    if is_fixed and rule_name(op) in SMOOTH_RULES:
        return Flaw.FADE
    flaws = _inside(op, program, None)
    if Flaw.SOLVER in flaws:  # its control of its steps has jumps, but only within its tolerance
        return Flaw.RULE | Flaw.SOLVER | Flaw.FADE
    return flaws if is_fixed else flaws | Flaw.RULE


def _inside(op: Op, program: Program, moving: list[bool] | None) -> Flaw:
    """Every float inside is taken to vary, but for what a scan reads and cannot be carrying."""
    flaws = Flaw.NONE
    for body in nested(op):
        params = [slot for slot in body.inputs if _is_inexact(body.avals[slot])]
        if op.name == "scan" and moving is not None:
            carried = {body.avals[slot].shape for slot in body.outputs}
            still = {slot for slot, moves in zip(body.inputs, moving) if not moves}
            params = [s for s in params if s not in still or body.avals[s].shape in carried]
        for flaw in flawed_ops(body, params).values():
            flaws |= flaw
    return flaws
