"""Evaluates a function of many rows in blocks that fit the cache.

XLA's CPU code writes every intermediate array out in full, so on large data it waits on memory.
This pass is applied after differentiation, so one mechanism serves costs, gradients, Hessians and
normal equations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.problem.cache import MAX_COMPILED
from jaxgd.problem.program import Op, Program, trace
from jaxgd.problem.rows import SHAPE_PARAMETERS, Pass, plan_passes, row_axis

MIN_ROWS = 4096  # fewer already fit the cache
COMBINE: dict[str, Any] = {"reduce_max": jnp.maximum, "reduce_min": jnp.minimum}
TUNE = {"B": 1024, "W": 4}


@functools.lru_cache(maxsize=MAX_COMPILED)
def proved_rows(program: Program, leaves: int) -> int:
    """The number of rows that `program` can take in blocks, or 0. Its first inputs are `leaves`."""
    shapes = program.input_shapes()
    rows = max((n for aval in shapes[leaves:] for n in aval.shape), default=0)
    if rows < MIN_ROWS or any(rows in aval.shape for aval in shapes[:leaves]):
        return 0
    summed, _, _ = trace(lambda *a: list(map(jnp.sum, program(*a))), *shapes, keep_rules=False)
    return rows if plan_passes(summed, rows) else 0


def in_blocks(function: Callable[..., Any], rows: int, *arguments: Any) -> Any:
    """`function(*arguments)`, in blocks if that is proved to give the same result."""
    if not rows:
        return function(*arguments)
    program, closed_over, shapes = trace(function, *arguments, keep_rules=False)
    inputs = [*jax.tree.leaves(arguments), *closed_over]
    passes = plan_passes(program, rows)
    if passes is None:
        return jax.tree.structure(shapes).unflatten(program(*inputs))
    values = program.slots(inputs)
    for one in passes:
        _run(one.before, values)
        if one.reductions:
            totals = _sweep(one, program, values, rows)
            values.update((op.outputs[0], total) for op, total in zip(one.reductions, totals))
    return jax.tree.structure(shapes).unflatten([values[slot] for slot in program.outputs])


def _run(ops: list[Op], values: dict[int, Any], rows: int = 0, block: int = 0) -> None:
    for op in ops:
        resized = {
            name: tuple(block if n == rows else n for n in op.params[name])
            for name in SHAPE_PARAMETERS
            if rows and name in op.params
        }
        values.update(zip(op.outputs, op(*(values[slot] for slot in op.inputs), **resized)))


def block_size(rows: int, width: int) -> int:
    """Rows to a block, if the widest array has `width` numbers a row. A divisor needs no mask."""
    ideal = min(rows, max(TUNE["B"] // width, 256))
    divisors = [n for n in range(ideal // 8 * 8, ideal // 2, -8) if rows % n == 0]
    return divisors[0] if divisors else ideal


def _sweep(one: Pass, program: Program, values: dict[int, Any], rows: int) -> list[Any]:
    """One loop over the blocks, which gives the result of each of the pass's reductions."""
    read = {slot for op in (*one.row_wise, *one.reductions) for slot in op.inputs}
    axes = {slot: row_axis(program.avals[slot], rows) for slot in read}
    widths = {s: math.prod(program.avals[s].shape) // rows for s in read if axes[s] is not None}
    block = block_size(rows, max(widths.values()))

    def is_deferred(op: Op) -> bool:
        # XLA adds vectors far faster than it reduces them, so narrow sums are reduced once, last.
        return op.name == "reduce_sum" and widths[op.inputs[0]] <= TUNE["W"]

    def terms(index: Any) -> list[Any]:
        start = jnp.minimum(index * block, rows - block)
        local = {slot: values[slot] for slot in read & values.keys()}
        for slot in local.keys() & widths.keys():
            local[slot] = lax.dynamic_slice_in_dim(local[slot], start, block, axes[slot])
        _run(one.row_wise, local, rows, block)

        def term(op: Op) -> Any:
            *others, last = (local[slot] for slot in op.inputs)
            if rows % block and op.name not in COMBINE:  # the last block overlaps the one before
                row = start + lax.broadcasted_iota(start.dtype, last.shape, axes[op.inputs[-1]])
                last = jnp.where(row >= index * block, last, jnp.zeros_like(last))
            if op.name == "scatter-add":
                others[0] = jnp.zeros_like(others[0])
            return last if is_deferred(op) else op(*others, last)[0]

        return list(map(term, one.reductions))

    def add_block(index: Any, totals: list[Any]) -> list[Any]:
        parts = zip(one.reductions, totals, terms(index))
        return [COMBINE.get(op.name, jnp.add)(total, term) for op, total, term in parts]

    def nothing(op: Op, like: Any) -> Any:
        if op.name == "scatter-add":
            return jnp.asarray(values[op.inputs[0]])
        if op.name not in COMBINE:
            return jnp.zeros(like.shape, like.dtype)
        is_float = jnp.issubdtype(like.dtype, jnp.floating)
        low, high = (-jnp.inf, jnp.inf) if is_float else _integer_range(like.dtype)
        return jnp.full(like.shape, low if op.name == "reduce_max" else high, like.dtype)

    empty = list(map(nothing, one.reductions, jax.eval_shape(terms, 0)))
    totals = lax.fori_loop(0, -(-rows // block), add_block, empty)
    return [op(t)[0] if is_deferred(op) else t for op, t in zip(one.reductions, totals)]


def _integer_range(dtype: Any) -> tuple[int, int]:
    return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
