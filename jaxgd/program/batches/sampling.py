"""Estimates a cost from some of its rows, without bias.

Each sum over the rows is taken over the batch and scaled up. That is unbiased, with its gradient,
if the cost is linear in those sums. All else stays as it was written: penalties, `len(y)`, and what
is computed from all the data, such as `x.mean()`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs import sparse_product
from jaxgd.inputs.arrays import Array
from jaxgd.program.batches.axes import DRAWS, WHOLE, Form, with_size
from jaxgd.program.batches.selection import Part, Rule, Selection, rule_for
from jaxgd.program.degree import degree
from jaxgd.program.program import Op, Program, Traced, upstream
from jaxgd.program.retrace import fixed_values, retraced, shape_of_aval
from jaxgd.program.source import line_of
from jaxgd.runtime.cache import MAX_COMPILED

ROWS, PARAMETERS = "rows", "parameters"


class Sum(NamedTuple):
    """An operation that adds up so many `rows`, along the axis that `forms` finds in its inputs."""

    op: Op
    forms: list[Form]
    rows: int
    origins: set[str | int]


@functools.lru_cache(maxsize=MAX_COMPILED)
def row_sums(program: Program, leaves: int, rows: int | None = None) -> list[Sum]:
    """The sums over the rows of the data that depend on the parameters, last first.

    The rows are the longest leading axis of any data that is summed over. An axis that the
    parameters have too counts only if there is no other, since it is usually a penalty's.
    """
    varying, origins = program.downstream(program.inputs[:leaves]), _origins(program, leaves)
    sums = []
    for op in reversed(program.ops):
        for forms in () if varying.isdisjoint(op.inputs) else _summed_axes(op):
            found = set().union(*(origins.get(part, ()) for part in zip(op.inputs, forms)))
            if ROWS in found:
                length = program.avals[op.inputs[0]].shape[forms[0] or 0]
                merged = (n for n in found if isinstance(n, int) and length % n == 0)
                sums.append(Sum(op, forms, min(merged, default=length), found))
    if rows is None and sums:
        rows = max((PARAMETERS not in one.origins, one.rows) for one in sums)[1]
    sums = [one for one in sums if one.rows == rows]
    return [one for one in sums if PARAMETERS not in one.origins] or sums


def _summed_axes(op: Op) -> Iterator[list[Form]]:
    if op.name == "reduce_sum":
        yield from ([axis] for axis in op.params["axes"])
    elif op.name == "dot_general":
        yield from map(list, zip(*op.params["dimension_numbers"][0]))


def _origins(program: Program, leaves: int) -> dict[Part, set[str | int]]:
    """For each axis of each value, whether it is one of the parameters' or the data's first.

    A number is that of the rows that a reshape has merged with the next axes.
    """
    origins: dict[Part, set[str | int]] = {(slot, 0): {ROWS} for slot in program.inputs[leaves:]}
    for slot in program.inputs[:leaves]:
        origins |= {(slot, axis): {PARAMETERS} for axis in range(program.avals[slot].ndim)}
    for op in program.ops:
        for slot in op.outputs:
            for axis, length in enumerate(program.avals[slot].shape):
                forms = [axis if other == slot else WHOLE for other in op.outputs]
                rule = rule_for(op, program, forms, 1) if op.name != "custom_jvp_call" else None
                parts = (
                    [*zip(op.inputs, rule.forms)] if rule else _likely(op, program, axis, length)
                )
                origins[slot, axis] = set().union(*(origins.get(part, ()) for part in parts))
                if rule and op.name == "reshape" and ROWS in origins[slot, axis]:
                    before = program.avals[op.inputs[0]].shape[rule.forms[0] or 0]
                    origins[slot, axis] |= {before} if before < length else set()
                if op.name == sparse_product.NAME and not axis:
                    origins[slot, axis] = {ROWS}
    return origins


def _likely(op: Op, program: Program, axis: int, length: int) -> list[Part]:
    """A guess, for an operation with no rule. It only decides which axis is called the rows."""
    shapes = [(slot, program.avals[slot].shape) for slot in op.inputs]
    same: list[Part] = [(s, axis) for s, shape in shapes if shape[axis : axis + 1] == (length,)]
    moved: list[Part] = [(s, shape.index(length)) for s, shape in shapes if length in shape]
    return same or moved or [(slot, axis) for slot in op.inputs]


def linear_sums(program: Program, sums: Sequence[Sum]) -> list[Sum]:
    """Those that the cost is linear in. The others have to be taken over all rows."""
    program, outer = _without_squared_roots(program), _outermost(program, sums)
    if degree(program, [one.op.outputs[0] for one in outer]) <= 1:
        return outer
    chosen: list[Sum] = []
    for one in sums:
        trial = [*chosen, one]
        is_linear = degree(program, [each.op.outputs[0] for each in trial]) <= 1
        chosen = trial if is_linear and len(_outermost(program, trial)) == len(trial) else chosen
    if not chosen:
        raise InputError(
            f"batch_size needs a cost that adds up over its rows, but this one is not linear in "
            f"its sum{line_of(sums[0].op)}. A batch's gradient would be biased, and lead to the "
            "wrong minimum. Leave out any root, logarithm or ratio around the sum, or batch_size."
        )
    return chosen


def _outermost(program: Program, sums: Sequence[Sum]) -> list[Sum]:
    """One batch must not serve for a sum and for another inside it."""
    inside = {
        op.outputs for op in upstream(program.ops, [s for one in sums for s in one.op.inputs])
    }
    return list(
        {one.op.outputs: one for one in sums[::-1] if one.op.outputs not in inside}.values()
    )


def _without_squared_roots(program: Program) -> Program:
    """For the proof alone: the square of a norm is the sum that is inside it."""
    roots = {op.outputs[0]: op.inputs for op in program.ops if op.name == "sqrt"}

    def simpler(op: Op) -> Op:
        is_square = op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)
        if is_square and op.inputs[0] in roots:
            return op._replace(primitive=jax.lax.neg_p, inputs=roots[op.inputs[0]])
        return op

    return replace(program, ops=tuple(map(simpler, program.ops)))


def on_a_batch(
    function: Traced, sums: Sequence[Sum], rows: int, size: int, key: int | None
) -> Traced:
    """`function` with `sums` estimated from some rows. Their numbers follow its present data.

    An output with a value for each of the `rows` has only the batch's.
    `key` is the position in the data of a random key that is new at each step, if there is one.
    """
    program = function.program
    leaves = len(program.inputs) - len(function.data)
    moving = program.inputs[:leaves] + (() if key is None else (program.inputs[leaves + key],))
    summed = tuple((one.op.outputs[0], *one.forms) for one in _outermost(program, sums))
    picks = _picks_by_row(function, program.downstream(moving))
    batch, fixed = _batch_program(program, leaves, moving, summed, picks, rows, size)
    known = fixed_values(function, fixed)
    data = *function.data, np.zeros(size, np.int32), *map(known.get, fixed), *batch.data
    return Traced(data, batch.program)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _batch_program(
    program: Program,
    leaves: int,
    inputs: tuple[int, ...],
    summed: tuple[tuple[Any, ...], ...],
    picks: tuple[int, ...],
    rows: int,
    size: int,
) -> tuple[Traced, list[int]]:
    """After the rows' numbers it takes the slots that are returned. `inputs` vary by step."""
    moving, made_by = program.downstream(inputs), {s: op for op in program.ops for s in op.outputs}
    own: dict[Part, Rule] = _fresh_draws(program, program.downstream(inputs[leaves:]), rows)
    for slot, *forms in summed:
        own[slot, WHOLE] = Rule(forms, functools.partial(_scaled, made_by[slot], rows))
    own |= {(slot, 0): Rule([0, 0], functools.partial(_pick, made_by[slot])) for slot in picks}
    wanted = [(s, 0 if program.avals[s].shape[:1] == (rows,) else WHOLE) for s in program.outputs]
    # What the data alone decides, and is needed whole, is computed once and not at each step.
    steps = Selection(program, wanted, rows, own).steps
    whole = [s for op, forms, _ in steps for s, form in zip(op.outputs, forms) if form is WHOLE]
    given = frozenset(s for s in whole if s not in moving and _is_numbers(program.avals[s]))
    given -= {slot for op in program.ops if len(op.outputs) > 1 for slot in op.outputs}
    selection = Selection(program, wanted, rows, own, given)
    fixed = sorted(given.intersection(selection.needed))

    def estimate(*arrays: Array) -> list[Array]:
        count = len(program.inputs)
        pairs = *zip(program.inputs, arrays), *zip(fixed, arrays[count + 1 :])
        return selection.run(arrays[count], {(slot, WHOLE): value for slot, value in pairs})

    more = np.zeros(size, np.int32), *(shape_of_aval(program.avals[slot]) for slot in fixed)
    batch = retraced(Traced((), program), estimate, *more)
    return replace(batch, data=batch.data[len(more) :]), fixed


def _is_numbers(aval: Any) -> bool:
    return isinstance(aval.dtype, np.dtype)


def _scaled(op: Op, length: int, rows: Array, *inputs: Array) -> list[Array]:
    (total,) = op(*inputs)
    scaled = total * (length / len(rows))
    return [scaled if scaled.dtype == total.dtype else scaled.round().astype(total.dtype)]


def _fresh_draws(program: Program, fresh: set[int], total: int) -> dict[Part, Rule]:
    """New random numbers for the batch's rows are as good as those rows of a draw for all."""

    def draw(op: Op, axis: int, rows: Array, key: Array) -> list[Array]:
        shape = op.params["shape"]
        return op(key, shape=with_size(shape, axis, shape[axis] // total * len(rows)))

    return {
        (op.outputs[0], program.avals[op.inputs[0]].ndim + axis): Rule(
            [WHOLE], functools.partial(draw, op, axis)
        )
        for op in program.ops
        if op.name in DRAWS and op.inputs[0] in fresh
        for axis in range(len(op.params["shape"]))
    }


def _picks_by_row(function: Traced, moving: set[int]) -> tuple[int, ...]:
    """`scores[arange(n), labels]` reads only row i for its entry i, as its indices' values show."""
    program = function.program

    def is_candidate(op: Op) -> bool:
        if op.name != "gather" or op.inputs[0] not in moving or op.inputs[1] in moving:
            return False
        numbers, (values, indices) = (
            op.params["dimension_numbers"],
            (program.avals[s] for s in op.inputs),
        )
        is_by_rows = numbers.start_index_map[:1] == numbers.collapsed_slice_dims[:1] == (0,)
        is_simple = indices.ndim == 2 and 0 not in numbers.offset_dims and is_by_rows
        return is_simple and values.shape[0] == indices.shape[0]

    ops = list(filter(is_candidate, program.ops))
    known = fixed_values(function, [op.inputs[1] for op in ops])
    firsts = {op.outputs[0]: known[op.inputs[1]][:, 0] for op in ops}
    return tuple(slot for slot, first in firsts.items() if (first == np.arange(len(first))).all())


def _pick(op: Op, _: Array, values: Array, indices: Array) -> list[Array]:
    counted = jnp.arange(len(indices), dtype=indices.dtype)[:, None]
    return op(values, jnp.concatenate([counted, indices[:, 1:]], 1))
