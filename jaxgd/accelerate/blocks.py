"""Runs a program on many rows in blocks that fit the cache.

XLA's CPU code writes every intermediate array out in full, so on large data it waits on memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxgd.accelerate.block_loop import EXTREMES, BlockLoop
from jaxgd.accelerate.blocking import choose_blocking
from jaxgd.accelerate.fusion import MAX_NUMBERS
from jaxgd.accelerate.kernels import run_ops
from jaxgd.program.program import Program, trace
from jaxgd.program.rows import Pass, plan_passes, row_axis
from jaxgd.runtime.devices import cores

MIN_ROWS = MAX_NUMBERS + 1  # fewer fit one kernel as they are
MANY = 16  # members of a vmap; so many are quicker on the same block than one after another
ACROSS_DEVICES: dict[str, Any] = {"reduce_max": lax.pmax, "reduce_min": lax.pmin}


class Rows(NamedTuple):
    """The data's length, any one-axis mesh that shares them, and which of them reductions take."""

    length: int
    mesh: Mesh | None = None
    every: int = 1


def proved_rows(program: Program, leaves: int) -> int:
    """The number of rows that `program` can take in blocks, or 0. Its first inputs are `leaves`."""
    shapes, slots = program.input_shapes(), program.downstream(program.inputs[:leaves])
    # Not the data's own length, since a cost may take `y[1:]` or `image.ravel()`.
    rows = max((n for slot in slots for n in program.avals[slot].shape), default=0)
    if rows < MIN_ROWS or any(rows in aval.shape for aval in shapes[:leaves]):
        return 0
    summed, _, _ = trace(lambda *a: list(map(jnp.sum, program(*a))), *shapes, keep_rules=False)
    passes, varying = plan_passes(summed, rows), summed.downstream(summed.inputs[:leaves])
    # The gradient of a maximum over the rows compares them with it, which blocks cannot do.
    sloped = varying & {slot for op in summed.differentiated() for slot in op.outputs}
    extremes = [op for one in passes or () for op in one.reductions if op.name in EXTREMES]
    return rows if passes and not any(op.outputs[0] in sloped for op in extremes) else 0


def run_in_blocks(program: Program, values: dict[int, Any], rows: Rows) -> None:
    """Add the program's outputs to `values`: by blocks, if that is proved to give the same."""
    for one in plan_passes(program, rows.length) or [Pass(list(program.ops), [], [])]:
        run_ops(one.before, values)
        if not one.reductions:
            continue
        slots = {slot for op in (*one.row_wise, *one.reductions) for slot in op.inputs}
        read = {slot: values[slot] for slot in slots & values.keys() - program.literals.keys()}
        totals = _on_one_device if rows.mesh is None else _on_mesh
        for op, total in zip(one.reductions, totals(one, program, rows, read)):
            is_onto = op.name == "scatter-add"
            values[op.outputs[0]] = values[op.inputs[0]] + total if is_onto else total


def _on_mesh(one: Pass, program: Program, rows: Rows, read: dict[int, Any]) -> list[Any]:
    assert rows.mesh is not None
    (name,) = rows.mesh.axis_names

    def summed(read: dict[int, Any]) -> list[Any]:
        parts = zip(one.reductions, _on_one_device(one, program, rows, read))
        return [ACROSS_DEVICES.get(op.name, lax.psum)(total, name) for op, total in parts]

    def split(slot: int) -> PartitionSpec:
        axis = row_axis(program.avals[slot], rows.length)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, name)

    specs = {slot: split(slot) for slot in read}
    layout: dict[str, Any] = {"in_specs": (specs,), "out_specs": PartitionSpec()}
    return jax.shard_map(summed, mesh=rows.mesh, check_vma=False, **layout)(read)


def _on_one_device(one: Pass, program: Program, rows: Rows, read: dict[int, Any]) -> list[Any]:
    own, spare = rows.length, cores()
    if rows.mesh is not None:
        own, spare = own // rows.mesh.size, max(spare // jax.local_device_count("cpu"), 1)

    def loop(is_vmapped: bool) -> BlockLoop:
        how = choose_blocking(one, program, rows.length, own, spare, is_vmapped)
        return BlockLoop(one, program, rows.length, own, how)

    if rows.every > 1:
        return loop(is_vmapped=False).of_sample(read, rows.every)

    totals = jax.custom_batching.custom_vmap(loop(is_vmapped=False).totals)

    @totals.def_vmap
    def _(size: int, is_batched: list[Any], read: dict[int, Any]) -> tuple[list[Any], list[bool]]:
        batch = {slot: array for slot, array in read.items() if is_batched[0][slot]}
        if size < MANY:
            results = lax.map(lambda member: totals(read | member), batch)
        else:
            results = jax.vmap(lambda member: loop(is_vmapped=True).totals(read | member))(batch)
        return results, [True] * len(results)

    return totals(read)
