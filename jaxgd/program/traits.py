"""What a program does to its parameters, as far as the choice of method and verdict care."""

import functools
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.program.degree import degree
from jaxgd.program.program import Op, Program, nested
from jaxgd.program.smoothness import CALLBACKS, Flaw, flawed_ops
from jaxgd.runtime.cache import MAX_COMPILED


@dataclass(frozen=True)
class Traits:
    """Each flaw is one that the program may have. Only probes can tell whether it has."""

    degree: float  # as a polynomial in the parameters; inf when not proved to be one
    used: tuple[bool, ...]  # for each leaf, whether the output depends on it
    kinked: bool  # the gradient may jump
    corners: tuple[int, ...]  # the positions of those operations whose kinks can be rounded
    is_l1: bool  # it is linear but for absolute values, so its minimum lies on their kinks
    jumps: bool  # the cost itself may, with flat steps between
    fading: bool  # a slope can shrink to nothing without there being a minimum
    custom: bool  # the gradient rests on a custom rule or a stop_gradient
    inexact: bool  # and that is around a solver or outside code, so it may miss many digits
    calls_out: bool  # to code that JAX cannot see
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
    flawed = flawed_ops(program, params)
    flaws = functools.reduce(Flaw.__or__, flawed.values(), Flaw.NONE)
    kinks = [at for at, flaw in flawed.items() if Flaw.KINK in flaw]
    dtypes = [program.avals[slot].dtype for slot in varying]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    read = {slot for op in ops for slot in op.inputs} | set(program.outputs)
    return Traits(
        degree=degree(program, params),
        used=tuple(slot in read for slot in params),
        corners=tuple(at for at in kinks if _is_corner(program.ops[at], program)),
        is_l1=bool(kinks) and degree(_without_abs(program), params) <= 1,
        jumps=Flaw.JUMP in flaws,
        kinked=Flaw.KINK in flaws,
        fading=Flaw.FADE in flaws,
        custom=Flaw.RULE in flaws,
        inexact=Flaw.RULE in flaws and Flaw.SOLVER in flaws,
        calls_out=bool(program.names & CALLBACKS),
        precision=max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps)),
        work=program.work,
        hessian_work=program.work - program.product_work * 7 // 8,
        widest=program.largest(varying),
    )


def _without_abs(program: Program) -> Program:
    ops = (op._replace(primitive=lax.neg_p) if op.name == "abs" else op for op in program.ops)
    return replace(program, ops=tuple(ops))


def _is_corner(op: Op, program: Program) -> bool:
    is_relu = op.name == "custom_jvp_call" and [o.within for p in nested(op) for o in p.ops] == [
        "relu"
    ]
    is_real = all(jnp.issubdtype(program.avals[slot].dtype, jnp.floating) for slot in op.inputs)
    return is_real and (is_relu or op.name in ("abs", "max", "min", "reduce_max", "reduce_min"))
