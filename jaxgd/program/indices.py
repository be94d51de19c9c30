"""Refuses an index that is out of range, which JAX would silently clamp."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError
from jaxgd.program.program import Op, Program, Traced
from jaxgd.program.source import line_of
from jaxgd.runtime.run import run


def refuse_out_of_range(function: Traced, sharding: Any = None) -> None:
    """Checks the indices that come from the data or the code, and not from the parameters."""
    if not any(map(_is_plain_indexing, function.program.ops)):
        return
    ops = _fixed_indexing(function.program, len(function.data))
    if not ops or any(isinstance(array, jax.core.Tracer) for array in function.data):
        return
    with jax.core.eval_context():  # the data is concrete, even under the user's jit
        ranges = run(_ranges, function)
    for op, found in zip(ops, ranges):
        for length, (low, high) in zip(_lengths(op, function.program), np.asarray(found)):
            if length and not 0 <= low <= high < length:
                raise InputError(
                    f"Index {high if high >= length else low - length} is out of range for an axis "
                    f"of length {length}{line_of(op)}. Is the start too short, or do labels count "
                    "from 1?"
                )


def _is_plain_indexing(op: Op) -> bool:
    unchecked = op.params.get("mode") == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return not op.within and (op.name == "dynamic_slice" or (op.name == "gather" and unchecked))


def _fixed_indexing(program: Program, data: int) -> list[Op]:
    varying = program.downstream(program.inputs[: len(program.inputs) - data])
    return [
        op for op in program.ops if _is_plain_indexing(op) and varying.isdisjoint(op.inputs[1:])
    ]


def _lengths(op: Op, program: Program) -> list[int]:
    """The length of the axis that each index picks one entry of; 0 where it starts a slice."""
    shape, sizes = program.avals[op.inputs[0]].shape, op.params["slice_sizes"]
    axes = (
        op.params["dimension_numbers"].start_index_map if op.name == "gather" else range(len(shape))
    )
    return [shape[axis] * (sizes[axis] == 1) for axis in axes]


def _ranges(function: Traced) -> list[Any]:
    program = function.program
    params = [program.avals[slot] for slot in program.inputs[: -len(function.data) or None]]
    values = program.values([*(jnp.zeros(a.shape, a.dtype) for a in params), *function.data])

    def extremes(op: Op) -> Any:
        parts = [values[slot] for slot in op.inputs[1:]]
        indices = parts[0] if op.name == "gather" else jnp.stack(parts)
        axes = tuple(range(indices.ndim - 1))
        return jnp.stack([jnp.min(indices, axes, initial=0), jnp.max(indices, axes, initial=0)], -1)

    return list(map(extremes, _fixed_indexing(program, len(function.data))))
