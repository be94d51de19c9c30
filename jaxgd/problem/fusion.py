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

from jaxgd.problem.program import Program, nested, trace
from jaxgd.problem.rows import ELEMENTWISE, REARRANGING, REDUCING

# XLA hands matrix products, and sums of 4,096 numbers, to libraries that such a kernel cannot call.
MAX_NUMBERS = 2048
LOOPS = {"scan", "while", "cond", "custom_jvp_call", "dynamic_slice", "dynamic_update_slice"}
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
}
COMPUTING = ELEMENTWISE | REARRANGING | REDUCING | OTHERS


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, under a trace that will be compiled for the CPU as it stands."""
    program, closed_over, shapes = trace(function, *arguments, keep_rules=False)
    inputs = [*jax.tree.leaves(arguments), *closed_over]
    if not _fits(program):
        return jax.tree.unflatten(jax.tree.structure(shapes), program(*inputs))
    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.jit(program.__call__)(*inputs))


def as_one_kernel_unless_vmapped(function: Callable[..., Any], *arguments: Any) -> Any:
    """For use inside the user's own trace, which may yet be batched or sent to a GPU."""

    @jax.custom_batching.custom_vmap
    def alone(*arguments: Any) -> Any:
        return as_one_kernel(function, *arguments)

    @alone.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        results = jax.vmap(function, axes, axis_size=size)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return alone(*arguments) if jax.default_backend() == "cpu" else function(*arguments)


def _fits(program: Program) -> bool:
    def is_small(slot: int) -> bool:
        return math.prod(program.avals[slot].shape) <= MAX_NUMBERS

    return all(
        all(map(_fits, nested(op)))
        if op.name in LOOPS
        else op.name in COMPUTING and all(map(is_small, (*op.inputs, *op.outputs)))
        for op in program.ops
    )
