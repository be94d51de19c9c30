"""Spells a program with few parameters out as plain arithmetic on numbers and columns.

Autodiff makes arrays with short axes, for the parameters and for the directions of a Hessian. XLA
vectorises those badly, and multiplies by every zero of the identity. Here an array becomes a table
of cells, each one number or one column of the data's length, so that rearranging costs nothing,
the identity's zeros drop out, and what is equal is computed once. A zero of the user's own stays,
and so passes a NaN on.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Op, Program
from jaxgd.program.rows import ELEMENTWISE, WHOLE, kind_of, row_axis

LONGEST_AXIS = 8  # beyond it, matrix products win
MOST_CELLS = 36  # in one array: the Hessian of six parameters, which is 21 sums to compile
MOST_IN_ALL = 4000  # each takes some 0.1 ms to trace
REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "reduce_sum": (lax.add, jnp.sum),
    "reduce_max": (lax.max, jnp.max),
    "reduce_min": (lax.min, jnp.min),
}

Table = np.ndarray  # of cell numbers, in the shape of an array but with a row axis of length 1


def is_narrow(program: Program, rows: int) -> bool:
    """Whether all its arrays are small, but for one axis of length `rows`."""
    slots = [slot for op in program.ops for slot in (*op.inputs, *op.outputs)]
    shapes = {program.avals[slot].shape for slot in slots}
    if any(shape.count(rows) > 1 or 0 in shape for shape in shapes):
        return False
    tables = [_table_shape(shape, rows) for shape in shapes]
    cells = sum(math.prod(_table_shape(program.avals[slot].shape, rows)) for slot in set(slots))
    is_small = all(max(t, default=1) <= LONGEST_AXIS and math.prod(t) <= MOST_CELLS for t in tables)
    return is_small and cells <= MOST_IN_ALL


def split_narrow(data: Sequence[Array]) -> dict[int, list[Array]]:
    """The columns of each tall and narrow matrix, by its position."""
    matrices = {i: array for i, array in enumerate(data) if np.ndim(array) == 2}
    return {i: _entries(m.T) for i, m in matrices.items() if m.shape[1] <= LONGEST_AXIS < len(m)}


def by_columns(
    program: Program, rows: int, inputs: Sequence[Array], split: dict[int, list[Array]]
) -> list[Array]:
    """`program(*inputs)`, if it `is_narrow`. `split` has the columns of some inputs, by `id`."""
    sheet = _Sheet(program, rows, program.slots(inputs))
    for slot, array in zip(program.inputs, inputs):
        if id(array) in split and len(array) == rows:
            sheet.tables[slot] = np.array([list(map(sheet.new, split[id(array)]))])
    for op in program.ops:
        sheet.run(op)
    return list(map(sheet.array, program.outputs))


def _table_shape(shape: Sequence[int], rows: int) -> tuple[int, ...]:
    return tuple(1 if n == rows else n for n in shape)


class _Sheet:
    """Each slot is known as a whole array, as a table of cells, or as both."""

    def __init__(self, program: Program, rows: int, arrays: dict[int, Array]) -> None:
        self.program, self.rows, self.arrays = program, rows, arrays
        self.tables: dict[int, Table] = {}
        self.cells: list[Array] = []
        self.known: dict[Any, int] = {}
        self.zeros: set[int] = set()  # of directions

    def run(self, op: Op) -> None:
        avals, results = self.program.avals, None
        has_rows = any(self.rows in avals[slot].shape for slot in (*op.inputs, *op.outputs))
        is_numeric = all(isinstance(avals[slot].dtype, np.dtype) for slot in op.inputs)
        if is_numeric and (not has_rows or kind_of(op, self.program, self.rows) != WHOLE):
            results = self._spelled(op)
        if results is None:
            self.arrays.update(zip(op.outputs, op(*map(self.array, op.inputs))))
            return
        for slot, table in zip(op.outputs, results):
            self.tables[slot] = np.reshape(table, _table_shape(avals[slot].shape, self.rows))

    def table(self, slot: int) -> Table:
        if slot not in self.tables:
            array, aval = self.arrays[slot], self.program.avals[slot]
            if (axis := row_axis(aval, self.rows)) is None and not isinstance(array, jax.Array):
                is_direction = slot not in self.program.literals
                cells = [
                    self._constant(n, is_direction) for n in np.asarray(array, aval.dtype).flat
                ]
            else:
                last = array if axis is None else jnp.moveaxis(array, axis, -1)
                parts = [last]
                for _ in range(aval.ndim - (axis is not None)):
                    parts = [entry for part in parts for entry in _entries(part)]
                cells = list(map(self.new, parts))
            self.tables[slot] = np.reshape(cells, _table_shape(aval.shape, self.rows))
        return self.tables[slot]

    def array(self, slot: int) -> Array:
        if slot not in self.arrays:
            table, axis = self.tables[slot], row_axis(self.program.avals[slot], self.rows)
            parts = [self.cells[c] if axis is None else self._column(c) for c in table.flat]
            whole = jnp.stack(parts) if len(parts) > 1 else jnp.asarray(parts[0])
            if axis is None:
                self.arrays[slot] = whole.reshape(table.shape)
            else:
                whole = whole.reshape(*table.shape[:axis], *table.shape[axis + 1 :], self.rows)
                self.arrays[slot] = jnp.moveaxis(whole, -1, axis)
        return self.arrays[slot]

    def _spelled(self, op: Op) -> Sequence[Table] | None:
        avals = self.program.avals
        if op.name in ELEMENTWISE:
            each = functools.partial(self._elementwise, op)
            return [np.vectorize(each, [int])(*map(self.table, op.inputs))]
        if op.name in REDUCTIONS and jnp.issubdtype(avals[op.outputs[0]].dtype, jnp.floating):
            axes = op.params["axes"]
            over_rows = row_axis(avals[op.inputs[0]], self.rows) in axes
            return [self._reduced(op.name, self.table(op.inputs[0]), axes, over_rows)]
        if op.name == "dot_general":
            is_uniform = len({avals[slot].dtype for slot in (*op.inputs, *op.outputs)}) == 1
            is_float = jnp.issubdtype(avals[op.outputs[0]].dtype, jnp.floating)
            return [self._product(op)] if is_uniform and is_float else None
        if op.name not in _REARRANGED or min(np.ravel(op.params.get("padding_config", 0))) < 0:
            return None
        shape = _table_shape(avals[op.outputs[0]].shape, self.rows)
        result = _REARRANGED[op.name](op.params, shape, *map(self.table, op.inputs))
        return result if op.primitive.multiple_results else [result]

    def _elementwise(self, op: Op, *cells: int) -> int:
        first = self.cells[cells[0]]
        match op.name:
            case "mul" if op.params.get("out_dtype") is None:
                return self._times(*cells)
            case "add" | "add_any":
                return self._plus(*cells)
            case "sub" if self._is(0, cells[1]):
                return cells[0]
            case "neg" | "div" if cells[0] in self.zeros:
                return cells[0]
            case "select_n" if isinstance(first, np.generic) or len(set(cells[1:])) == 1:
                return cells[1 + int(first) if isinstance(first, np.generic) else 1]

        def bound(*values: Array) -> Array:
            is_strict = op.name in ("select_n", "clamp")
            return op(*(jnp.broadcast_arrays(*values) if is_strict else values))[0]

        return self._once((op.name, *op.params.items()), bound, *cells)

    def _product(self, op: Op) -> Table:
        summed, batch = op.params["dimension_numbers"]
        tables = []
        for side, table in enumerate(map(self.table, op.inputs)):
            free = [a for a in range(table.ndim) if a not in (*summed[side], *batch[side])]
            sizes = [
                math.prod(table.shape[a] for a in axes)
                for axes in (batch[side], free, summed[side])
            ]
            ordered = table.transpose(*batch[side], *free, *summed[side]).reshape(sizes)
            tables.append(np.expand_dims(ordered, 2 - side))
        over_rows = row_axis(self.program.avals[op.inputs[0]], self.rows) in summed[0]
        terms = np.vectorize(self._times, [int])(*tables)
        return self._reduced("reduce_sum", terms, (3,), over_rows)

    def _reduced(self, name: str, table: Table, axes: Sequence[int], over_rows: bool) -> Table:
        of_two, of_column = REDUCTIONS[name]
        pair = self._plus if name == "reduce_sum" else functools.partial(self._once, name, of_two)
        groups = np.moveaxis(table, axes, range(-len(axes), 0))
        groups = groups.reshape(-1, math.prod(table.shape[axis] for axis in axes))

        def total(cell: int) -> int:
            if not over_rows or (name == "reduce_sum" and self._is(0, cell)):
                return cell
            return self._once(of_column, lambda _: of_column(self._column(cell)), cell)

        return np.array([total(functools.reduce(pair, group)) for group in groups.tolist()])

    def _times(self, a: int, b: int) -> int:
        for one, other in ((a, b), (b, a)):
            if one in self.zeros or self._is(1, other):
                return one
        return self._once("mul", lax.mul, *sorted((a, b)))

    def _plus(self, a: int, b: int) -> int:
        if self._is(0, a) or self._is(0, b):
            return b if self._is(0, a) else a
        return self._once("add", lax.add, *sorted((a, b)))

    def _is(self, number: int, cell: int) -> bool:
        return isinstance(self.cells[cell], np.generic) and bool(self.cells[cell] == number)

    def _column(self, cell: int) -> Array:
        return jnp.broadcast_to(self.cells[cell], (self.rows,))

    def _constant(self, number: np.generic, is_direction: bool) -> int:
        cell = self._once((number.dtype, number.tobytes(), is_direction), lambda: number)
        if is_direction and number == 0:
            self.zeros.add(cell)
        return cell

    def _once(self, name: Any, function: Callable[..., Array], *cells: int) -> int:
        if (name, cells) not in self.known:
            self.known[name, cells] = self.new(function(*(self.cells[cell] for cell in cells)))
        return self.known[name, cells]

    def new(self, value: Array) -> int:
        self.cells.append(value)
        return len(self.cells) - 1


def _entries(array: Array) -> list[Array]:
    return [lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))]


def _broadcast(params: dict[str, Any], shape: tuple[int, ...], table: Table) -> Table:
    added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(table, tuple(added)), shape)


def _padded(params: dict[str, Any], shape: tuple[int, ...], table: Table, fill: Table) -> Table:
    padded = np.full(shape, fill)
    config = zip(params["padding_config"], shape)
    padded[tuple(slice(low, n - high, gap + 1) for (low, high, gap), n in config)] = table
    return padded


def _sliced(params: dict[str, Any], _: tuple[int, ...], table: Table) -> Table:
    strides = params["strides"] or itertools.repeat(1)
    return table[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_REARRANGED: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "pad": _padded,
    "slice": _sliced,
    "squeeze": lambda p, _, table: table,
    "reshape": lambda p, _, table: table.transpose(p["dimensions"] or range(table.ndim)),
    "transpose": lambda p, _, table: table.transpose(p["permutation"]),
    "rev": lambda p, _, table: np.flip(table, p["dimensions"]),
    "concatenate": lambda p, _, *tables: np.concatenate(tables, p["dimension"]),
    "stack": lambda p, _, *tables: np.stack(tables, p["axis"]),
    "unstack": lambda p, _, table: list(np.moveaxis(table, p["axis"], 0)),
    "split": lambda p, _, table: np.split(table, np.cumsum(p["sizes"])[:-1], p["axis"]),
}
