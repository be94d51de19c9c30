"""Evaluates a function of many rows in blocks that fit the cache.

XLA's CPU code writes every intermediate array out in full, so on large data it waits on memory.
This pass is applied after differentiation, so one mechanism serves costs, gradients, Hessians and
normal equations.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.problem.cache import MAX_COMPILED
from jaxgd.problem.devices import cores
from jaxgd.problem.kernels import run_ops
from jaxgd.problem.program import Op, Program, trace
from jaxgd.problem.rows import SHAPE_PARAMETERS, Pass, plan_passes, row_axis

MIN_ROWS = 4096  # fewer already fit the cache
SMALL_BLOCK = 1024  # rows whose intermediates stay in one core's first cache
ROWS_PER_CORE = (
    16_384  # in a block large enough for XLA to share among cores, in their second caches
)
MATRIX_BLOCK = 2**20  # numbers; matrix products need this many to run at full speed
FEW_CORES = 2  # up to here, one core on small blocks beats all on large ones
# These take so long that sharing them among cores matters more than the cache does.
SLOW = {"sin", "cos", "tan", "erf", "erfc", "lgamma"}
NARROW = 8  # numbers a row
COMBINE: dict[str, Any] = {"reduce_max": jnp.maximum, "reduce_min": jnp.minimum}


@functools.lru_cache(maxsize=MAX_COMPILED)
def proved_rows(program: Program, leaves: int) -> int:
    """The number of rows that `program` can take in blocks, or 0. Its first inputs are `leaves`."""
    shapes = program.input_shapes()
    rows = max((n for aval in shapes[leaves:] for n in aval.shape), default=0)
    if rows < MIN_ROWS or any(rows in aval.shape for aval in shapes[:leaves]):
        return 0
    summed, _, _ = trace(lambda *a: list(map(jnp.sum, program(*a))), *shapes, keep_rules=False)
    return rows if plan_passes(summed, rows) else 0


def run_in_blocks(program: Program, values: dict[int, Any], rows: int, every: int) -> None:
    """Add the program's outputs to `values`: by blocks, if that is proved to give the same."""
    for one in plan_passes(program, rows) or [Pass(list(program.ops), [], [])]:
        run_ops(one.before, values)
        if one.reductions:
            totals = _sweep(one, program, values, rows, every)
            values.update((op.outputs[0], total) for op, total in zip(one.reductions, totals))


def _run(ops: list[Op], values: dict[int, Any], rows: int, block: int, later: Any = ()) -> None:
    def resized(op: Op) -> dict[str, Any]:
        shapes = {name: op.params[name] for name in SHAPE_PARAMETERS if name in op.params}
        return {name: tuple(block if n == rows else n for n in s) for name, s in shapes.items()}

    run_ops(ops, values, resized, later)


def _block_size(one: Pass, rows: int, width: int) -> int:
    """Rows to a block, if the widest array has `width` numbers a row. A divisor needs no mask."""
    names = {op.name for op in (*one.row_wise, *one.reductions)}
    ideal = SMALL_BLOCK
    if "dot_general" in names or width > NARROW:
        ideal = max(MATRIX_BLOCK // width, SMALL_BLOCK)
    elif (cores() > FEW_CORES or names & SLOW) and rows >= 2 * ROWS_PER_CORE:
        ideal = ROWS_PER_CORE * cores() * 2
    even = -(-rows // -(-rows // ideal))
    return next((n for n in range(even // 8 * 8, even * 3 // 4, -8) if rows % n == 0), even)


def _sweep(one: Pass, program: Program, values: dict[int, Any], rows: int, every: int) -> list[Any]:
    """One loop over the blocks, which gives the result of each of the pass's reductions."""
    read = {slot for op in (*one.row_wise, *one.reductions) for slot in op.inputs}
    axes = {s: axis for s in read if (axis := row_axis(program.avals[s], rows)) is not None}
    widths = {slot: math.prod(program.avals[slot].shape) // rows for slot in axes}
    block = _block_size(one, rows, max(widths.values()))
    if block == rows or every > 1:
        whole = dict(values)
        for slot in whole.keys() & axes.keys():
            whole[slot] = lax.slice_in_dim(whole[slot], 0, rows, every, axes[slot])
        _run([*one.row_wise, *one.reductions], whole, rows, -(-rows // every))
        return [whole[op.outputs[0]] for op in one.reductions]

    def is_deferred(op: Op) -> bool:
        # XLA adds vectors far faster than it reduces them, so narrow sums are reduced once, last.
        return op.name == "reduce_sum" and widths[op.inputs[0]] <= NARROW

    def terms(index: Any) -> list[Any]:
        start = jnp.minimum(index * block, rows - block)
        local = {slot: values[slot] for slot in read & values.keys()}
        for slot in local.keys() & axes.keys():
            local[slot] = lax.dynamic_slice_in_dim(local[slot], start, block, axes[slot])
        _run(one.row_wise, local, rows, block, one.reductions)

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
        return terms(jnp.asarray(0))[
            one.reductions.index(op)
        ]  # counting a block twice changes no extreme

    empty = list(map(nothing, one.reductions, jax.eval_shape(terms, 0)))
    totals = lax.fori_loop(0, -(-rows // block), add_block, empty)
    return [op(total)[0] if is_deferred(op) else total for op, total in zip(one.reductions, totals)]
