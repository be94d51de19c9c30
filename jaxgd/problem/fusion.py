"""Compiles a small loop as one CPU kernel.

XLA's CPU runtime dispatches each operation of each step, which on small arrays costs several times
the arithmetic. It merges a loop into one kernel by itself only when the loop is tiny. This asks for
the same on any loop whose operations and sizes that kernel can take.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd.problem.kernels import SHORT_SUM
from jaxgd.problem.program import Program, flattened, nested
from jaxgd.problem.rows import ELEMENTWISE, REARRANGING, REDUCING

# XLA hands matrix products, and sums of 4,096 numbers, to libraries that such a kernel cannot call.
MAX_NUMBERS = 2048
MAX_LONG_SUMS = 16  # that were not folded; each takes the compiler 0.05 s in such a kernel
LOOPS = {"scan", "while", "cond", "custom_jvp_call", "dynamic_update_slice"}
OTHERS = {
    *("reshape", "concatenate", "split", "pad", "iota", "rev", "dynamic_slice"),
    *("reduce_or", "reduce_and", "argmax", "optimization_barrier"),
    *("bitcast_convert_type", "shift_left", "shift_right_arithmetic"),
}
COMPUTING = ELEMENTWISE | REARRANGING | REDUCING | OTHERS


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, under a trace that will be compiled for the CPU.

    Under `vmap` the kernel takes the members in turn, so that none waits for the slowest.
    """
    jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)

    def plain(constants: list[Any], *inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *inputs)

    def reading_all(*inputs: Any) -> tuple[list[Any], Any]:
        # Before jax 0.12, XLA aborts the process on a kernel that has no use for one of its inputs.
        return lax.optimization_barrier((plain(*inputs), inputs))

    @jax.custom_batching.sequential_vmap
    def kernel(*inputs: Any) -> list[Any]:
        call = jax.jit(reading_all)(*inputs)
        call = set_xla_metadata(call, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier(call)[0]

    run = kernel if _fits(flattened(jaxpr)) else plain
    results = run(jaxpr.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _fits(program: Program) -> bool:
    ops = list(_computing(program))
    long_sums = sum(name == "reduce_sum" and size > SHORT_SUM for name, size in ops)
    is_plain = all(name in COMPUTING and size <= MAX_NUMBERS for name, size in ops)
    return is_plain and long_sums <= MAX_LONG_SUMS


def _computing(program: Program) -> Iterator[tuple[str, int]]:
    """The name of each operation, those in loops included, and the size of its largest array."""
    for op in program.ops:
        if op.name in LOOPS:
            for inner in nested(op):
                yield from _computing(inner)
        else:
            shapes = [program.avals[slot].shape for slot in (*op.inputs, *op.outputs)]
            yield op.name, max(map(math.prod, shapes), default=0)
