"""One pass over a device's rows, a block at a time, that gives the result of each reduction."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.accelerate.blocking import CACHED_BLOCK, NARROW, Blocking
from jaxgd.accelerate.fusion import sealed
from jaxgd.accelerate.kernels import IS_OLD_XLA, run_ops
from jaxgd.accelerate.threads import is_crowded, shared_loop
from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Op, Program
from jaxgd.program.rows import ELEMENTWISE, SHAPE_PARAMETERS, Pass, row_axis

# Small blocks add to one of a few partial sums, so that rounding errors do not pile up.
MOST_LAPS, SHORTEST_LAP = 16, 256


class _Merge(NamedTuple):
    pair: Any
    along: Any
    neutral: float


SUM = _Merge(jnp.add, jnp.sum, 0)
EXTREMES = {
    "reduce_max": _Merge(jnp.maximum, jnp.max, -np.inf),
    "reduce_min": _Merge(jnp.minimum, jnp.min, np.inf),
}


class BlockLoop:
    """The data has `length` rows, of which the device has `own`."""

    def __init__(self, one: Pass, program: Program, length: int, own: int, how: Blocking) -> None:
        self.one, self.avals, self.length, self.own, self.how = one, program.avals, length, own, how
        self.block, self.count = how.rows, -(-own // how.rows)
        # Worked out again inside the loop, so that XLA sees that an exponent is 2, say.
        self.literals, self.fixed = program.literals, _from_literals(program)

    def totals(self, values: dict[int, Array]) -> list[Array]:
        if self.count == 1:
            return self.of_sample(values, 1)
        reductions, terms_of = self.one.reductions, jax.jit(self._terms)
        terms, scratch = jax.eval_shape(terms_of, values, np.int32(0))
        if self.how.is_kernel and is_crowded(len(terms) + len(scratch)):
            terms_of = jax.jit(functools.partial(self._terms, copies=True))
            terms, scratch = jax.eval_shape(terms_of, values, np.int32(0))

        def add_block(values: dict[int, Array], index: Array, laps: list[Array]) -> Any:
            terms, scratch = terms_of(values, index)
            return [_added(*own, self._lap(index)) for own in zip(reductions, laps, terms)], scratch

        laps = [jax.ShapeDtypeStruct((self._lap(0) + 1, *t.shape), t.dtype) for t in terms]
        fills = [_neutral(op, term.dtype) for op, term in zip(reductions, terms)]
        parts = shared_loop(add_block, values, self.count, laps, fills, scratch, self.how)
        return list(map(self._total, reductions, zip(*parts)))

    def of_sample(self, values: dict[int, Array], every: int) -> list[Array]:
        """The totals of every so many rows, at one go."""
        sample = {
            slot: lax.slice_in_dim(array, 0, self.own, every, self._axis(slot))
            for slot, array in self._data(values).items()
        }
        operands, _ = self._operands(values | sample, -(-self.own // every))
        return [op(*inputs)[0] for op, inputs in zip(self.one.reductions, operands)]

    def _axis(self, slot: int) -> Any:
        return row_axis(self.avals[slot], self.length)

    def _data(self, values: dict[int, Array]) -> dict[int, Array]:
        return {slot: array for slot, array in values.items() if self._axis(slot) is not None}

    def _lap(self, index: Any) -> Any:
        """In a kernel. The last block overlaps the one before, and so has lap 0 to itself."""
        bits = max(self.count // MOST_LAPS, SHORTEST_LAP).bit_length()
        return (self.count - 2 + 2**bits - index) >> bits if self.how.is_kernel else 0

    def _terms(
        self, values: dict[int, Array], index: Array, copies: bool = False
    ) -> tuple[list[Array], list[Array]]:
        """What a block adds to each reduction, and the other arrays that XLA must write for it."""

        def cut(data: dict[int, Array], index: Array) -> dict[int, Array]:
            # XLA moves the last slice back, so that it fits.
            take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
            start = index.astype(int) * self.block
            return {slot: take(a, start, self.block, self._axis(slot)) for slot, a in data.items()}

        def term(op: Op, inputs: list[Array]) -> Array:
            is_masked_later = self.how.is_kernel and self._is_deferred(op)
            if self.own % self.block and op.name not in EXTREMES and not is_masked_later:
                # A mask costs nothing on what is being computed anyway.
                i = 0 if op.name == "dot_general" and op.inputs[1] in values else -1
                overlap = jnp.where(index == self.count - 1, -self.own % self.block, 0)
                inputs[i] = _from_row(overlap, inputs[i], self._axis(op.inputs[i]))
            if self._is_deferred(op):
                return self._by_row(op, inputs)
            scratch.extend([*inputs, *op(*inputs)])
            return scratch[-1]

        data = self._data(values)
        block = sealed(cut, data, index) if copies else cut(data, index)
        operands, scratch = self._operands(values | block, self.block)
        scratch += block.values() if copies else ()
        terms = list(map(term, self.one.reductions, operands))
        return terms, list({id(array): array for array in scratch}.values())

    def _operands(self, local: dict[int, Array], rows: int) -> tuple[list[Any], list[Array]]:
        """The inputs of each reduction, and what was stored on the way, on so many `rows`."""

        def resized(op: Op) -> dict[str, Any]:
            changes = dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"})
            for name in op.params.keys() & SHAPE_PARAMETERS:
                changes[name] = tuple(rows if n == self.length else n for n in op.params[name])
            return changes

        local = local | self.literals
        run_ops(self.fixed, local)
        # An old XLA vectorises no costly function in the update of a lap, so terms are stored too.
        readers = self.one.reductions * (2 if IS_OLD_XLA and self.how.is_kernel else 1)
        stored = run_ops(self.one.row_wise, local, resized, readers)
        for op in self.one.row_wise:
            if op.name == "dot_general":
                stored += self._data({s: local[s] for s in (*op.inputs, *op.outputs)}).values()
        operands = [[local[slot] for slot in op.inputs] for op in self.one.reductions]
        for op, inputs in zip(self.one.reductions, operands):
            if op.name == "scatter-add":
                inputs[0] = jnp.zeros_like(inputs[0])
        return operands, stored

    def _is_deferred(self, op: Op) -> bool:
        """XLA adds vectors far faster than it reduces them, so narrow sums are reduced last."""
        if op.name == "dot_general":
            return self.how.is_kernel and self.avals[op.outputs[0]].size <= NARROW
        is_narrow = self.avals[op.inputs[0]].size <= NARROW * self.length
        return is_narrow and self.block <= CACHED_BLOCK and op.name != "scatter-add"

    def _by_row(self, op: Op, inputs: list[Array]) -> Array:
        """Each row's own term. A product, which here sums over nothing else, has its rows first."""
        if op.name != "dot_general":
            return inputs[0]
        rows = tuple((self._axis(slot),) for slot in op.inputs)
        return op(*inputs, dimension_numbers=(((), ()), rows), out_sharding=None)[0]

    def _total(self, op: Op, parts: tuple[Array, ...]) -> Array:
        merge, is_product = EXTREMES.get(op.name, SUM), op.name == "dot_general"
        laps = functools.reduce(merge.pair, parts)
        if not self._is_deferred(op):
            return merge.along(laps, 0).astype(laps.dtype)
        if not self.how.is_kernel:
            return op(laps[0])[0]
        last, axis = laps[0], 0 if is_product else self._axis(op.inputs[0])
        if merge is SUM:
            last = _from_row(-self.own % self.block, last, axis)
        by_row = merge.pair(last, merge.along(laps[1:], 0).astype(laps.dtype))
        return by_row.sum(0) if is_product else op(by_row)[0]


def _from_literals(program: Program) -> list[Op]:
    known, ops = set(program.literals), []
    for op in program.ops:
        if op.name in ELEMENTWISE and known.issuperset(op.inputs):
            known.update(op.outputs)
            ops.append(op)
    return ops


def _added(op: Op, laps: Array, term: Array, lap: Array) -> Array:
    so_far = lax.dynamic_index_in_dim(laps, lap, allow_negative_indices=False)
    merged = EXTREMES.get(op.name, SUM).pair(so_far, term)
    return lax.dynamic_update_index_in_dim(laps, merged, lap, 0, allow_negative_indices=False)


def _neutral(op: Op, dtype: Any) -> Array:
    neutral = EXTREMES.get(op.name, SUM).neutral
    if neutral and jnp.issubdtype(dtype, jnp.integer):
        neutral = jnp.iinfo(dtype).max if neutral > 0 else jnp.iinfo(dtype).min
    return jnp.asarray(neutral > 0 if dtype == np.bool_ else neutral, dtype)


def _from_row(first: Any, array: Array, axis: int) -> Array:
    """With zeros in the rows before `first`."""
    row = lax.broadcasted_iota(int, array.shape, axis)
    return jnp.where(row >= first, array, jnp.zeros_like(array))
