"""Runs a program on many rows in blocks that fit the cache.

XLA's CPU code writes every intermediate array out in full, so on large data it waits on memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxgd.problem.cache import MAX_COMPILED
from jaxgd.problem.devices import cores
from jaxgd.problem.kernels import run_ops
from jaxgd.problem.program import Op, Program, trace
from jaxgd.problem.rows import SHAPE_PARAMETERS, Pass, plan_passes, row_axis

MIN_ROWS = 4096  # fewer already fit the cache
SMALL_BLOCK = 1024  # rows whose intermediates stay in one core's first cache
ROWS_PER_CORE = 32_768  # in a block that XLA shares among cores, within their second caches
MATRIX_BLOCK = 2**20  # numbers; matrix products need this many to run at full speed
FEW_CORES = 2  # up to here, one core on small blocks beats all on large ones
# These take so long that sharing them among cores matters more than the cache does.
SLOW = {"sin", "cos", "tan", "erf", "erfc", "lgamma", "pow"}
NARROW = 8  # numbers a row
EXTREMES: dict[str, Any] = {"reduce_max": jnp.maximum, "reduce_min": jnp.minimum}
ACROSS_DEVICES: dict[str, Any] = {"reduce_max": lax.pmax, "reduce_min": lax.pmin}


class Rows(NamedTuple):
    """The data's length, any one-axis mesh that shares them, and which of them reductions take."""

    length: int
    mesh: Mesh | None = None
    every: int = 1


@functools.lru_cache(maxsize=MAX_COMPILED)
def proved_rows(program: Program, leaves: int) -> int:
    """The number of rows that `program` can take in blocks, or 0. Its first inputs are `leaves`."""
    shapes = program.input_shapes()
    rows = max((n for aval in shapes[leaves:] for n in aval.shape), default=0)
    if rows < MIN_ROWS or any(rows in aval.shape for aval in shapes[:leaves]):
        return 0
    summed, _, _ = trace(lambda *a: list(map(jnp.sum, program(*a))), *shapes, keep_rules=False)
    return rows if plan_passes(summed, rows) else 0


def run_in_blocks(program: Program, values: dict[int, Any], rows: Rows) -> None:
    """Add the program's outputs to `values`: by blocks, if that is proved to give the same."""
    for one in plan_passes(program, rows.length) or [Pass(list(program.ops), [], [])]:
        run_ops(one.before, values)
        if one.reductions:
            sweep = _Sweep(one, program, rows)
            read = {slot: values[slot] for slot in sweep.read & values.keys()}
            totals = sweep.totals(read) if rows.mesh is None else sweep.totals_of_shards(read)
            for op, total in zip(one.reductions, totals):
                is_onto = op.name == "scatter-add"
                values[op.outputs[0]] = values[op.inputs[0]] + total if is_onto else total


class _Sweep:
    """One loop over a device's blocks, which gives the result of each of a pass's reductions."""

    def __init__(self, one: Pass, program: Program, rows: Rows) -> None:
        self.one, self.rows = one, rows
        self.own = rows.length // (1 if rows.mesh is None else rows.mesh.size)
        self.read = {slot for op in (*one.row_wise, *one.reductions) for slot in op.inputs}
        axes = {slot: row_axis(program.avals[slot], rows.length) for slot in self.read}
        self.axes = {slot: axis for slot, axis in axes.items() if axis is not None}
        self.widths = {s: math.prod(program.avals[s].shape) // rows.length for s in self.axes}
        self.block = self._block_size()

    def totals_of_shards(self, values: dict[int, Any]) -> list[Any]:
        assert self.rows.mesh is not None
        (name,) = self.rows.mesh.axis_names

        def summed(values: dict[int, Any]) -> list[Any]:
            parts = zip(self.one.reductions, self.totals(values))
            return [ACROSS_DEVICES.get(op.name, lax.psum)(total, name) for op, total in parts]

        split = {slot: PartitionSpec(*[None] * axis, name) for slot, axis in self.axes.items()}
        specs = {slot: split.get(slot, PartitionSpec()) for slot in values}
        layout: dict[str, Any] = {"in_specs": (specs,), "out_specs": PartitionSpec()}
        return jax.shard_map(summed, mesh=self.rows.mesh, check_vma=False, **layout)(values)

    def totals(self, values: dict[int, Any]) -> list[Any]:
        reductions, block, every = self.one.reductions, self.block, self.rows.every
        if block == self.own or every > 1:

            def sample(array: Any, axis: int) -> Any:
                return lax.slice_in_dim(array, 0, self.own, every, axis)

            operands = self._operands(values, sample, -(-self.own // every))
            return [op(*inputs)[0] for op, inputs in zip(reductions, operands)]

        def add_block(index: Any, totals: list[Any]) -> list[Any]:
            parts = zip(reductions, totals, self._terms(values, index))
            return [EXTREMES.get(op.name, jnp.add)(total, term) for op, total, term in parts]

        # Counting the first block twice changes no extreme. XLA drops the other terms.
        first = zip(reductions, self._terms(values, jnp.asarray(0)))
        empty = [term if op.name in EXTREMES else jnp.zeros_like(term) for op, term in first]
        totals = lax.fori_loop(0, -(-self.own // block), add_block, empty)
        return [op(t)[0] if self._is_deferred(op) else t for op, t in zip(reductions, totals)]

    def _terms(self, values: dict[int, Any], index: Any) -> list[Any]:
        block = self.block
        start = jnp.minimum(index * block, self.own - block)

        def term(op: Op, inputs: list[Any]) -> Any:
            *others, last = inputs
            if self.own % block and op.name not in EXTREMES:  # the last block overlaps another
                row = lax.broadcasted_iota(start.dtype, last.shape, self.axes[op.inputs[-1]])
                last = jnp.where(start + row >= index * block, last, jnp.zeros_like(last))
            return last if self._is_deferred(op) else op(*others, last)[0]

        def part(array: Any, axis: int) -> Any:
            return lax.dynamic_slice_in_dim(array, start, block, axis)

        return list(map(term, self.one.reductions, self._operands(values, part, block)))

    def _operands(
        self, values: dict[int, Any], cut: Callable[[Any, int], Any], count: int
    ) -> list[list[Any]]:
        """The inputs of each reduction, on the `count` rows that `cut` takes along an axis."""

        def resized(op: Op) -> dict[str, Any]:
            changes = dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"})
            for name in op.params.keys() & SHAPE_PARAMETERS:
                changes[name] = tuple(
                    count if n == self.rows.length else n for n in op.params[name]
                )
            return changes

        local = {s: cut(a, self.axes[s]) if s in self.axes else a for s, a in values.items()}
        run_ops(self.one.row_wise, local, resized, self.one.reductions)
        operands = [[local[slot] for slot in op.inputs] for op in self.one.reductions]
        for op, inputs in zip(self.one.reductions, operands):
            if op.name == "scatter-add":
                inputs[0] = jnp.zeros_like(inputs[0])
        return operands

    def _is_deferred(self, op: Op) -> bool:
        """XLA adds vectors far faster than it reduces them, so narrow sums are reduced last."""
        is_cached = op.name == "reduce_sum" and self.block <= SMALL_BLOCK
        return is_cached and self.widths[op.inputs[0]] <= NARROW

    def _block_size(self) -> int:
        """Rows to a block. A divisor of the device's rows needs no mask."""
        names = {op.name for op in (*self.one.row_wise, *self.one.reductions)}
        rows, width, ideal = self.own, max(self.widths.values()), SMALL_BLOCK
        spare = cores() // jax.local_device_count("cpu") if self.rows.mesh else cores()
        if "dot_general" in names or width > NARROW:
            ideal = max(MATRIX_BLOCK // width, SMALL_BLOCK)
        elif spare > (1 if names & SLOW else FEW_CORES) and rows >= ROWS_PER_CORE:
            ideal = ROWS_PER_CORE * spare
        even = -(-rows // -(-rows // ideal))
        return next((n for n in range(even // 8 * 8, even * 3 // 4, -8) if rows % n == 0), even)
