"""Compiles a small loop as one CPU kernel.

XLA's CPU runtime dispatches each operation of each step, which on small arrays costs several times
the arithmetic. It merges a loop into one kernel by itself only when the loop is tiny. This asks for
the same on any loop whose operations and sizes that kernel can take.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd.problem.program import Program, flattened, nested
from jaxgd.problem.rows import ELEMENTWISE, REARRANGING, REDUCING

# XLA hands matrix products, and sums of 4,096 numbers, to libraries that such a kernel cannot call.
MAX_NUMBERS = 2048
LOOPS = {"scan", "while", "cond", "custom_jvp_call", "dynamic_update_slice"}
OTHERS = {
    "reshape",
    "concatenate",
    "split",
    "pad",
    "iota",
    "rev",
    "reduce_or",
    "reduce_and",
    "argmax",
    "dynamic_slice",
    "optimization_barrier",
    "bitcast_convert_type",
    "shift_left",
    "shift_right_arithmetic",
}
COMPUTING = ELEMENTWISE | REARRANGING | REDUCING | OTHERS


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, under a trace that will be compiled for the CPU.

    Under `vmap` the kernel takes the members in turn, so that none waits for the slowest.
    """
    jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)

    def plain(constants: list[Any], *inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *inputs)

    @jax.custom_batching.sequential_vmap
    def kernel(*inputs: Any) -> list[Any]:
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return jax.jit(plain)(*inputs)

    run = kernel if _fits(flattened(jaxpr)) else plain
    results = run(jaxpr.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _fits(program: Program) -> bool:
    def is_small(slot: int) -> bool:
        return math.prod(program.avals[slot].shape) <= MAX_NUMBERS

    return all(
        all(map(_fits, nested(op)))
        if op.name in LOOPS
        else op.name in COMPUTING and all(map(is_small, (*op.inputs, *op.outputs)))
        for op in program.ops
    )
