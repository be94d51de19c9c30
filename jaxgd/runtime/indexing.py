"""JAX's indexing primitives in NumPy, with JAX's answers for an index that is out of range."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

Function = Callable[..., Any]


def _window(shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Any]) -> tuple[slice, ...]:
    firsts = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def dynamic_slice(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    return lambda x, *starts: x[_window(x.shape, out.shape, starts)]


def dynamic_update_slice(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    def updated(x: Any, part: Any, *starts: Any) -> np.ndarray:
        result = np.array(x)
        result[_window(x.shape, part.shape, starts)] = part
        return result

    return updated


def _locator(
    shape: Sequence[int],
    picked: Sequence[int],
    window_axes: dict[int, int],
    batch_axes: dict[int, int],
    indexed: Sequence[int],
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """From indices to flat places in an array of `shape`, and whether each was in range.

    The places have the shape `picked`. `window_axes` maps its axes to the array's that they run
    along, and `batch_axes` does so for the indices' axes. An index has an entry for each `indexed`.
    """
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)
    outer = [axis for axis in range(len(picked)) if axis not in window_axes]
    along = window_axes | {outer[axis]: own for axis, own in batch_axes.items()}
    counts = np.indices(picked, sparse=True)
    base = sum((counts[axis] * strides[own] for axis, own in along.items()), np.zeros((), int))
    sizes = {own: picked[axis] for axis, own in window_axes.items()}
    last = np.array([shape[axis] - sizes.get(axis, 1) for axis in indexed], int)
    spread = [n if axis in outer else 1 for axis, n in enumerate(picked)]
    steps = strides[list(indexed)]

    def locate(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clamped = np.minimum(np.maximum(indices, 0), last).astype(int, copy=False)
        return base + (clamped @ steps).reshape(spread), (clamped == indices).all(-1).reshape(
            spread
        )

    return locate


def gather(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    numbers, shape, fill = params["dimension_numbers"], inputs[0].shape, params["fill_value"]
    fills = params["mode"] == GatherScatterMode.FILL_OR_DROP
    if fills and fill is None:
        return None
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = dict(zip(numbers.offset_dims, (a for a in range(len(shape)) if a not in gone)))
    batch = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    locate = _locator(shape, out.shape, window, batch, numbers.start_index_map)

    def gathered(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        places, inside = locate(indices)
        return np.where(inside, x.take(places), out.dtype.type(fill)) if fills else x.take(places)

    return gathered


def scatter(adds: bool, params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function | None:
    if not (adds or params["unique_indices"]):  # which of two writes wins is XLA's to say
        return None
    numbers, clips = params["dimension_numbers"], params["mode"] == GatherScatterMode.CLIP
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = dict(zip(numbers.update_window_dims, (a for a in range(out.ndim) if a not in gone)))
    batch = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    locate = _locator(
        out.shape, inputs[2].shape, window, batch, numbers.scatter_dims_to_operand_dims
    )

    def scattered(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        places, inside = locate(indices)
        result = np.zeros(x.size + 1, x.dtype)  # the spare entry takes what is dropped
        result[:-1] = x.ravel()
        places = (places if clips else np.where(inside, places, x.size)).ravel()
        if adds:
            np.add.at(result, places, updates.ravel())
        else:
            result[places] = updates.ravel()
        return result[:-1].reshape(x.shape)

    return scattered


def sort(params: dict[str, Any], inputs: Sequence[Any], out: Any) -> Function:
    axis, keys = params["dimension"], params["num_keys"]

    def in_order(*arrays: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(arrays[:keys][::-1], axis)
        return [np.take_along_axis(array, order, axis) for array in arrays]

    return in_order
