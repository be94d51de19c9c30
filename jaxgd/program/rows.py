"""The proof that a program treats its rows independently, apart from reductions over them.

An array's row axis is its only axis of the data's length. As in `degree`, there is an allow-list.
"""

import math
from dataclasses import dataclass
from typing import Any

from jaxgd.program.program import Op, Program, upstream

COMPARING = {"eq", "ne", "lt", "le", "gt", "ge"}
ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "rem", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "floor", "ceil", "round"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "one_minus_square"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma", "bessel_i0e", "bessel_i1e"),
    *(*COMPARING, "and", "or", "not", "xor", "is_finite", "select_n"),
    *("convert_element_type", "stop_gradient", "copy", "polynomial"),
    *("real", "imag", "complex", "conj"),
}
# These keep the row axis whole whenever their output has one.
REARRANGING = {"broadcast_in_dim", "transpose", "squeeze", "slice", "stack", "unstack"}
REDUCING = {"reduce_sum", "reduce_max", "reduce_min"}
SHAPE_PARAMETERS = ("shape", "new_sizes", "limit_indices")

ROW_WISE, OVER_ROWS, WHOLE = "row-wise", "over rows", "whole"


@dataclass(frozen=True)
class Pass:
    """Operations on whole arrays, then one loop over the rows that ends in reductions."""

    before: list[Op]
    row_wise: list[Op]
    reductions: list[Op]


def row_axis(aval: Any, rows: int) -> int | None:
    return aval.shape.index(rows) if rows in aval.shape else None


def plan_passes(program: Program, rows: int) -> list[Pass] | None:
    """How to run `program` a block of rows at a time, or None if that is not proved equal."""
    if any(aval.shape.count(rows) > 1 for aval in program.avals):
        return None
    depth: dict[int, int] = {}  # how many passes must come before a value can be computed
    in_blocks: set[int] = set()
    extremes: set[int] = set()  # over the rows
    sorted_ops: list[tuple[Op, str, int]] = []
    for op in program.ops:
        kind = kind_of(op, program, rows)
        if kind == WHOLE and not in_blocks.isdisjoint(op.inputs):
            return None
        is_moved = op.name in REARRANGING | {"reshape"} and not extremes.isdisjoint(op.inputs)
        if is_moved or (kind == OVER_ROWS and op.name in ("reduce_max", "reduce_min")):
            extremes.update(op.outputs)
        elif op.name in COMPARING and kind == ROW_WISE and not extremes.isdisjoint(op.inputs):
            return None  # a second pass may round the row that held the extreme differently
        if kind == ROW_WISE:
            in_blocks.update(op.outputs)
        level = max((depth.get(slot, 0) for slot in op.inputs), default=0)
        depth.update(dict.fromkeys(op.outputs, level + (kind == OVER_ROWS)))
        sorted_ops.append((op, kind, level))
    if not in_blocks or not in_blocks.isdisjoint(program.outputs):
        return None

    passes, by_row = [], [op for op, kind, _ in sorted_ops if kind == ROW_WISE]
    for number in range(max(depth.values()) + 1):
        now = [(op, kind) for op, kind, level in sorted_ops if level == number]
        reductions = [op for op, kind in now if kind == OVER_ROWS]
        row_wise = upstream(by_row, [slot for op in reductions for slot in op.inputs])
        passes.append(Pass([op for op, kind in now if kind == WHOLE], row_wise, reductions))
    return passes


def kind_of(op: Op, program: Program, rows: int) -> str:
    """ROW_WISE or OVER_ROWS where that is proved, and else WHOLE."""
    inputs = [row_axis(program.avals[slot], rows) for slot in op.inputs]
    outputs = [row_axis(program.avals[slot], rows) for slot in op.outputs]
    if all(axis is None for axis in outputs):
        return OVER_ROWS if _reduces_over_rows(op, inputs) else WHOLE
    if None in outputs or (op.name != "broadcast_in_dim" and all(a is None for a in inputs)):
        return WHOLE
    return ROW_WISE if _keeps_rows_apart(op, program, inputs, outputs[0]) else WHOLE


def _reduces_over_rows(op: Op, axes: list[Any]) -> bool:
    if op.name == "dot_general":
        return tuple(axes) in zip(*op.params["dimension_numbers"][0])
    if op.name == "scatter-add":  # the gradient of `table[labels]`
        return axes[:2] == [None, 0] and _is_scattered_by_row(op, axes)
    return op.name in REDUCING and axes[0] is not None


def _is_scattered_by_row(op: Op, axes: list[Any]) -> bool:
    return axes[2] is not None and axes[2] not in op.params["dimension_numbers"].update_window_dims


def _keeps_rows_apart(op: Op, program: Program, axes: list[Any], out: Any) -> bool:
    numbers: Any = op.params.get("dimension_numbers")
    match op.name:
        case "reshape":
            old, new = program.avals[op.inputs[0]].shape, program.avals[op.outputs[0]].shape
            same_place = math.prod(old[: axes[0]]) == math.prod(new[:out])
            return same_place and op.params["dimensions"] is None
        case "pad":
            return axes[0] == out and not any(op.params["padding_config"][out])
        case "concatenate":
            return op.params["dimension"] != out
        case "split" | "cumsum":
            return op.params["axis"] != out
        case "stack":
            return None not in axes
        case "slice":
            return axes[0] == out
        case "dot_general":
            return all(axis not in summed for axis, summed in zip(axes, numbers[0]))
        case "gather":  # `table[labels]`, or `take_along_axis` within each row
            from_own_row = axes[0] is None or axes[0] in numbers.operand_batching_dims
            return axes[1] == 0 and from_own_row and out not in numbers.offset_dims
        case "scatter-add":
            into_own_row = axes[0] in numbers.operand_batching_dims
            return into_own_row and axes[1] == 0 and _is_scattered_by_row(op, axes)
    return op.name in ELEMENTWISE | REARRANGING | REDUCING | {"argmax", "argmin"}
