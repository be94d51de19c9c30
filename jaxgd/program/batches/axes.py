"""Which axis of each input an axis of a primitive's result comes from, entry for entry."""

import math
from collections.abc import Sequence
from typing import Any

from jaxgd.program.program import Op, Program
from jaxgd.program.rows import ELEMENTWISE

Form = int | None  # the axis along which only some rows of a value are taken
WHOLE = None

ALIKE = ELEMENTWISE | {"shift_left", "shift_right_logical", "shift_right_arithmetic", "nextafter"}
ALIKE |= {"igamma", "igammac", "random_fold_in", "random_wrap", "name", "optimization_barrier"}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}
# The parameter that names the axis along which each of these mixes entries.
ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
}
ON_MATRICES = {"cholesky", "triangular_solve", "lu", "eigh"}
DRAWS = ("random_bits", "random_split")


def input_forms(op: Op, program: Program, axis: int, total: int) -> list[Form] | None:
    """None unless each row along `axis` depends on that row alone of the inputs' axes.

    There are `total` rows. On a longer axis, as after a reshape, each is a stretch of entries.
    """
    shapes = [program.avals[slot].shape for slot in op.inputs]
    out, name, params = program.avals[op.outputs[0]].shape, op.name, op.params
    if axis >= len(out):
        return None
    first, others = shapes[0] if shapes else (), [WHOLE] * (len(shapes) - 1)

    def from_first(source: int | None, is_kept: bool = True) -> list[Form] | None:
        return [source, *others] if is_kept else None

    def without(removed: Sequence[int]) -> list[Form] | None:
        return from_first([i for i in range(len(first)) if i not in removed][axis])

    if name in ALIKE or (name == "bitcast_convert_type" and first == out):
        return [axis if shape[axis : axis + 1] == (out[axis],) else WHOLE for shape in shapes]
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return without(params["axes"])
    if name in ALONG:
        return None if params[ALONG[name]] == axis else [axis] * len(shapes)
    if name in ON_MATRICES:
        return [axis] * len(shapes) if axis < len(first) - 2 else None
    if name.startswith("reduce_window_"):
        sizes = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        return from_first(
            axis, all(params[n][axis] == 1 for n in sizes) and first[axis] == out[axis]
        )
    match name:
        case "broadcast_in_dim":
            sources = dict(zip(params["broadcast_dimensions"], range(len(first))))
            return [sources[axis] if axis in sources and first[sources[axis]] > 1 else WHOLE]
        case "transpose":
            return [params["permutation"][axis]]
        case "squeeze":
            return without(params["dimensions"])
        case "unstack":
            return without([params["axis"]])
        case "stack":
            return (
                None if params["axis"] == axis else [axis - (params["axis"] < axis)] * len(shapes)
            )
        case "reshape" if params["dimensions"] is None:
            level = [i for i in range(len(first)) if math.prod(first[:i]) == math.prod(out[:axis])]
            alike = [
                i for i in level if first[i] % total == 0 and (first[i] > 1) == (out[axis] > 1)
            ]
            return from_first(alike[0]) if alike else None
        case "slice" | "dynamic_slice":
            return from_first(axis, first[axis] == out[axis])
        case "pad":
            return from_first(axis, not any(params["padding_config"][axis]))
        case "rev":
            return from_first(axis, axis not in params["dimensions"])
        case "random_unwrap" | "random_bits" | "random_split":
            return from_first(axis, axis < len(first))
        case "dot_general":
            return _of_product(params["dimension_numbers"], shapes, axis)
        case "conv_general_dilated":
            inner, _, outer = params["dimension_numbers"]
            return from_first(inner[0], axis == outer[0] and params["batch_group_count"] == 1)
        case "gather":
            return _of_gather(params, first, axis)
    return None


def _of_product(numbers: Any, shapes: Sequence[tuple[int, ...]], axis: int) -> list[Form]:
    contracted, batch = numbers
    free = [
        [i for i in range(len(shape)) if i not in (*contracted[side], *batch[side])]
        for side, shape in enumerate(shapes)
    ]
    sources = [*zip(*batch), *((i, WHOLE) for i in free[0]), *((WHOLE, i) for i in free[1])]
    return list(sources[axis])


def _of_gather(params: dict[str, Any], shape: tuple[int, ...], axis: int) -> list[Form] | None:
    numbers = params["dimension_numbers"]
    if axis not in numbers.offset_dims:
        position = axis - sum(i < axis for i in numbers.offset_dims)
        paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
        return [paired.get(position, WHOLE), position]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    source = [i for i in range(len(shape)) if i not in gone][numbers.offset_dims.index(axis)]
    is_whole = params["slice_sizes"][source] == shape[source]
    return [source, WHOLE] if is_whole and source not in numbers.start_index_map else None


def resized(op: Op, forms: Sequence[Form], axis: int, size: int) -> dict[str, Any]:
    """The parameters that change when `axis` of the result has only `size` entries."""
    name = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}.get(
        op.name
    )
    changes: dict[str, Any] = {}
    if op.name == "gather":
        changes = {"unique_indices": False, "indices_are_sorted": False}
        if axis in op.params["dimension_numbers"].offset_dims:
            name, axis = "slice_sizes", forms[0] or 0
    elif op.name == "dynamic_slice":
        name = "slice_sizes"
    return changes | ({name: with_size(op.params[name], axis, size)} if name else {})


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
