"""Compiles a small loop as one CPU kernel.

XLA's CPU runtime dispatches each operation of each step, which on small arrays costs several times
the arithmetic. It merges a loop into one kernel by itself only when the loop is tiny. This asks for
the same on any loop whose operations and sizes that kernel can take.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd.accelerate.kernels import IS_OLD_XLA, SHORT_SUM
from jaxgd.program.program import Op, Program, flattened, nested
from jaxgd.program.rows import ELEMENTWISE, REARRANGING, REDUCING

# XLA hands products of matrices, and sums of 4,096 numbers, to libraries that a kernel cannot call.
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
    """`function(*arguments)`, under a trace for the CPU: as a `kernel`, if one can take it."""
    jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)

    def plain(constants: list[Any], *inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *inputs)

    inputs = jaxpr.consts, *jax.tree.leaves(arguments)
    results = kernel(plain, *inputs) if _fits(flattened(jaxpr)) else plain(*inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Under `vmap` it takes the members in turn, so that none waits for the slowest."""

    def reading_all(*inputs: Any) -> tuple[Any, Any]:
        return function(*inputs), inputs

    @jax.custom_batching.sequential_vmap
    def one(*inputs: Any) -> Any:
        if not IS_OLD_XLA:
            return sealed(function, *inputs, xla_cpu_small_call="true")
        # It aborts the process on a kernel with an input that is unused, or that it can fold away.
        return sealed(reading_all, *lax.optimization_barrier(inputs), xla_cpu_small_call="true")[0]

    return one(*arguments)


def sealed(function: Callable[..., Any], *arguments: Any, **attributes: str) -> Any:
    """`function(*arguments)` as a call that XLA does not open, and whose results it all keeps."""

    def call(*arguments: Any) -> Any:
        return lax.optimization_barrier(function(*arguments))

    call.__name__ = function.__name__
    results = set_xla_metadata(jax.jit(call)(*arguments), inlineable="false", **attributes)
    return lax.optimization_barrier(results)


def suits_a_kernel(op: Op, program: Program) -> bool:
    """Whether a kernel can take this operation on small arrays."""
    if op.name != "dot_general":
        return op.name in COMPUTING
    avals = [program.avals[slot] for slot in op.inputs]
    is_plain = all(aval.dtype in (np.float32, np.float64) and aval.ndim <= 2 for aval in avals)
    return is_plain and any(aval.ndim < 2 for aval in avals)


def _fits(program: Program) -> bool:
    ops = list(_computing(program))
    long_sums = sum(op.name == "reduce_sum" and size > SHORT_SUM for op, _, size in ops)
    is_plain = all(suits_a_kernel(op, owner) and size <= MAX_NUMBERS for op, owner, size in ops)
    return is_plain and long_sums <= MAX_LONG_SUMS


def _computing(program: Program) -> Iterator[tuple[Op, Program, int]]:
    """Each operation, those in loops included, its program, and the size of its largest array."""
    for op in program.ops:
        if op.name in LOOPS:
            for inner in nested(op):
                yield from _computing(inner)
        else:
            yield op, program, program.largest((*op.inputs, *op.outputs))
