"""Runs operations in the spellings from which XLA makes its quickest CPU code.

Each gives the plain operation's result to rounding.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Op
from jaxgd.program.rows import COMPARING, ELEMENTWISE

VECTOR = 16  # numbers; fewer are not worth any of this
SHORT_SUM = 32  # up to here XLA vectorises a sum by itself
LONGEST_FOLDED = 4096  # XLA has a good library for longer sums
MOST_FOLDED = 12_000  # numbers in all of a program's sums; more would take seconds to compile
# Before jax 0.12, fusion ignores a barrier.
IS_OLD_XLA = jax.__version_info__ < (0, 12)

# Costs are in multiplications. A value with several readers is stored if it costs more than KEEP.
COSTS = {"div": 13, "sqrt": 16, "rsqrt": 16, "convert_element_type": 0, "slice": 4, "exp": 24}
CHEAP = {"add", "add_any", "sub", "mul", "neg", "abs", "max", "min", "integer_pow", "square"}
CHEAP |= COMPARING | {"and", "or", "not", "select_n", "squeeze"}
REREADING = {"broadcast_in_dim", "dot_general"}  # each of these counts as several readers
CHOOSING = {"max", "min", "reduce_max", "reduce_min"}
DEAR = 100  # any other function
KEEP, KEEP_IN_MEMORY = 12, 50
CACHED = 2**14  # numbers; a larger array is stored in slower memory


def run_ops(
    ops: Sequence[Op],
    values: dict[int, Array],
    resized: Callable[[Op], dict[str, Any]] = lambda _: {},
    later: Sequence[Op] = (),
    may_reorder: bool = True,
) -> list[Array]:
    """Add the results of `ops` to `values`. `resized(op)` gives any changes to its parameters.

    XLA computes a value anew for each reader, here or `later`, so the costly ones are stored. It
    may round each copy differently, so those that are compared with their own maximum are stored
    too. Returns all that were stored.
    """
    every = (*ops, *later)
    readers = collections.Counter(slot for op in every for slot in set(op.inputs))
    readers.update(_read_by(every, REREADING))
    matched = _read_by(every, CHOOSING) & _read_by(every, COMPARING)
    longest_folded = min(MOST_FOLDED // max(sum(map(_is_total, ops)), 1), LONGEST_FOLDED)
    owed: dict[int, int] = {}
    stored = []
    for op in ops:
        inputs = [values[slot] for slot in op.inputs]
        length = len(inputs[0]) if _is_total(op) and np.ndim(inputs[0]) == 1 else 0
        if may_reorder and SHORT_SUM < length <= longest_folded:
            results = [_folded_sum(inputs[0])]
        else:
            results = op(*inputs, **resized(op))
        for slot, value in zip(op.outputs, results):
            if op.name in ELEMENTWISE | {"slice", "squeeze"} and value.size >= VECTOR:
                own = 1 if op.name in CHEAP else COSTS.get(op.name, DEAR)
                owed[slot] = own + sum(owed.get(source, 0) for source in set(op.inputs))
            is_costly = slot in owed and owed[slot] > _most_owed(value) and readers[slot] > 1
            if (is_costly or slot in matched) and value.dtype != bool:
                value, owed[slot] = _stored(op, value), 0
                stored.append(value)
            values[slot] = value
    return stored


def _read_by(ops: Sequence[Op], names: set[str]) -> set[int]:
    return {slot for op in ops if op.name in names for slot in op.inputs}


def _most_owed(value: Array) -> int:
    return KEEP if value.size <= CACHED else KEEP_IN_MEMORY


def _is_total(op: Op) -> bool:
    return op.name == "reduce_sum" and tuple(op.params["axes"]) == (0,)


def _stored(op: Op, value: Array) -> Array:
    """`value`, which XLA will not fuse into its readers. It never does so with these two."""
    if not IS_OLD_XLA or op.name in ("exp", "div"):
        return lax.optimization_barrier(value)
    with set_xla_metadata(inlineable="false"):
        return _copy(value)


@jax.jit
def _copy(value: Array) -> Array:
    return lax.optimization_barrier(value)


def _folded_sum(vector: Array) -> Array:
    """XLA sums a long vector one number at a time, but adds slices as vectors."""
    if len(vector) <= SHORT_SUM:
        return vector.sum()
    parts = min(len(vector) // SHORT_SUM, 8)
    width = len(vector) // parts // SHORT_SUM * SHORT_SUM
    *equal, rest = lax.split(vector, [width] * parts + [len(vector) - parts * width])
    total = _folded_sum(functools.reduce(lax.add, equal))
    return total + _folded_sum(rest) if rest.size else total
