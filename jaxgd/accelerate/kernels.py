"""Runs operations in the spellings from which XLA makes its quickest CPU code.

Each gives the plain operation's result to rounding.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Apply, Op, Program
from jaxgd.program.rows import COMPARING, ELEMENTWISE

VECTOR = 16  # numbers; fewer are not worth any of this
SHORT_SUM = 32  # up to here XLA vectorises a sum by itself
LONGEST_FOLDED = 4096  # XLA has a good library for longer sums
MOST_FOLDED = 12_000  # numbers in all of a program's sums; more would take seconds to compile
# Before jax 0.12, a logarithm is not vectorised, and fusion ignores a barrier.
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
        if SHORT_SUM < length <= longest_folded:
            results = [_folded_sum(inputs[0])]
        else:
            results = _with_quick_log(op, inputs) or op(*inputs, **resized(op))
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


def _with_quick_log(op: Op, inputs: list[Array]) -> list[Array] | None:
    if not IS_OLD_XLA or op.name not in ("log", "log1p"):
        return None
    (x,) = inputs
    if x.dtype != np.float64 or x.size < VECTOR:
        return None
    return [_log(x) if op.name == "log" else _log(1 + x, x)]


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


def _log(x: Array, less_one: Array = None) -> Array:
    """With x = 2**k * (1 + f), k log 2 + 2 atanh(f / (2 + f)). `less_one` is x - 1, unrounded."""
    bits = lax.bitcast_convert_type(x, np.int64)
    k = (bits - np.float64(0.5**0.5).view(np.int64)) >> 52
    f = lax.bitcast_convert_type(bits - (k << 52), np.float64) - 1
    f = f if less_one is None else lax.select(k == 0, less_one, f)
    s = f / (2 + f)
    z, series = s * s, jnp.zeros(())
    for n in range(21, 1, -2):  # z is below 0.03, so the next term is lost in rounding
        series = z * (series + 2 / n)
    value = k.astype(np.int32).astype(np.float64) * math.log(2) + (f - s * (f - series))
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, np.inf, np.nan))
    return jnp.where((x > 0) & (x < np.inf), value, special)


def with_quick_powers(program: Program, varying: set[int]) -> Apply | None:
    """Takes powers as exp(exponent * log(base)) where the exponent is `varying`, if there are any.

    That is ten times quicker, and errs no more than rounding such an exponent does.
    """

    def is_quick(op: Op) -> bool:
        out = program.avals[op.outputs[0]] if op.name == "pow" else None
        if out is None or op.inputs[1] not in varying or out.size < VECTOR:
            return False
        return all(program.avals[slot].dtype == np.float64 for slot in op.inputs)

    def apply(op: Op, inputs: list[Array]) -> list[Array]:
        return [_power(*inputs)] if is_quick(op) else op(*inputs)

    is_rounded = any(op.name in ("floor", "ceil", "round") for op in program.ops)
    return apply if any(map(is_quick, program.ops)) and not is_rounded else None


def _power(base: Array, exponent: Array) -> Array:
    size = jnp.abs(base)
    value = jnp.where((exponent == 0) | (size == 1), 1, jnp.exp(exponent * jnp.log(size)))
    is_whole = jnp.floor(exponent) == exponent
    sign = jnp.where(is_whole, jnp.where(jnp.floor(exponent / 2) * 2 == exponent, 1, -1), np.nan)
    return jnp.where(base < 0, sign * value, value)
