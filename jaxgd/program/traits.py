"""What a program does to its parameters, as far as the choice of method and verdict care."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.program.degree import degree
from jaxgd.program.program import CUSTOM_RULES, Op, Program, nested
from jaxgd.runtime.cache import MAX_COMPILED

KINKS = {
    *("abs", "max", "min", "reduce_max", "reduce_min", "clamp", "select_n", "cond", "sort"),
    *("sqrt", "sign", "top_k", "cummax", "cummin", "rem", "svd"),
}
JUMPS = {"floor", "ceil", "round", "sign", "argmax", "argmin"}
SMOOTH_RULES = {"exp", "log1p", "logistic", "tanh"}  # softplus and kin hide max and abs in a rule
FADING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc", "atan", "pow", "div", "rsqrt"}
CALLBACKS = {"pure_callback", "io_callback", "ffi_call"}


@dataclass(frozen=True)
class Traits:
    degree: float  # as a polynomial in the parameters; inf when not proved to be one
    used: tuple[bool, ...]  # for each leaf, whether the output depends on it
    kinked: bool  # the gradient may jump
    corners: tuple[int, ...]  # the positions of those operations whose kinks can be rounded
    jumps: bool  # the cost itself may, with flat steps between
    fading: bool  # a slope can shrink to nothing without there being a minimum
    forward_only: bool
    reverse_only: bool
    calls_out: bool  # to code that JAX cannot see
    differentiable: bool
    once_differentiable: bool
    precision: np.dtype  # the coarsest float that the parameters pass through
    work: int
    hessian_work: int  # for each parameter: products on many directions at once are 8 times quicker
    widest: int  # the size of the largest intermediate array


@functools.lru_cache(maxsize=MAX_COMPILED)
def traits_of(program: Program, leaves: int) -> Traits:
    """The traits of a program whose first `leaves` inputs are the parameters."""
    params = program.inputs[:leaves]
    varying = program.downstream(params)
    ops = [op for op in program.ops if not varying.isdisjoint(op.inputs)]
    outside, inside = _names(ops)
    differentiated = [op for op in program.differentiated() if not varying.isdisjoint(op.inputs)]
    differentiated = _without_false_kinks(differentiated, program, varying)
    sloped, _ = _names(differentiated)
    corners = {id(op) for op in differentiated if _is_corner(op, program)}
    dtypes = [program.avals[slot].dtype for slot in varying]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    read = {slot for op in ops for slot in op.inputs} | set(program.outputs)
    calls_out = any(names & CALLBACKS for names in (outside, *inside))
    return Traits(
        degree=degree(program, params),
        used=tuple(slot in read for slot in params),
        corners=tuple(i for i, op in enumerate(program.ops) if id(op) in corners),
        jumps=bool(outside & JUMPS),
        kinked=bool(sloped & KINKS) or any(n & KINKS and not n & SMOOTH_RULES for n in inside),
        fading=any(_fades(op, varying) for op in ops),
        forward_only="while" in outside,
        reverse_only="custom_vjp_call" in outside,
        calls_out=calls_out,
        differentiable=not outside & CALLBACKS,
        once_differentiable=(calls_out or "custom_vjp_call" in outside)
        and not _reverses_twice(program, leaves),
        precision=max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps)),
        work=program.work,
        hessian_work=program.work - program.product_work * 7 // 8,
        widest=program.largest(varying),
    )


def _without_false_kinks(ops: list[Op], program: Program, varying: set[int]) -> list[Op]:
    """Leave out abs(sum(exp(u))), which logsumexp takes, and sqrt(u + constant)."""
    positive: set[int] = set()
    shifted: set[int] = set()
    for op in program.ops:
        if op.name == "exp" or (op.name == "reduce_sum" and op.inputs[0] in positive):
            positive.update(op.outputs)
        if op.name == "add" and not varying.issuperset(op.inputs):
            shifted.update(op.outputs)
    harmless = {"abs": positive, "sqrt": shifted}
    return [op for op in ops if op.inputs[0] not in harmless.get(op.name, ())]


def _is_corner(op: Op, program: Program) -> bool:
    is_relu = op.name == "custom_jvp_call" and [o.within for p in nested(op) for o in p.ops] == [
        "relu"
    ]
    is_real = all(jnp.issubdtype(program.avals[slot].dtype, jnp.floating) for slot in op.inputs)
    return is_real and (is_relu or op.name in ("abs", "max", "min"))


def _reverses_twice(program: Program, leaves: int) -> bool:
    """Only trying tells, since it depends on what a custom rule's own code calls."""
    shapes = program.input_shapes()

    def slope(params: list[Any], data: list[Any]) -> Any:
        gradient = jax.grad(lambda params: program(*params, *data)[0].sum())(params)
        return sum(leaf.sum() for leaf in gradient)

    try:
        jax.eval_shape(jax.grad(slope), shapes[:leaves], shapes[leaves:])
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def _names(ops: list[Op]) -> tuple[set[str], list[set[str]]]:
    """The primitives outside custom derivative rules, and those under each rule."""
    outside, inside = {op.name for op in ops}, []
    for op in ops:
        for program in nested(op):
            names, deeper = _names(list(program.ops))
            if op.name in CUSTOM_RULES:
                inside.append(names.union(*deeper))
            else:
                outside |= names
                inside += deeper
    return outside, inside


def _fades(op: Op, varying: set[int]) -> bool:
    if op.name == "div":
        return op.inputs[1] in varying
    if op.name == "integer_pow":
        return op.params["y"] < 0
    outside, inside = _names([op])
    return bool(outside.union(*inside) & (FADING | CALLBACKS))
