"""Missing values: finding them, and refusing them or leaving their points out."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, JaxgdError, NotFiniteError, unknown_name
from jaxgd.fitting.model import Model
from jaxgd.fitting.observations import Observations, trace_residuals
from jaxgd.inputs.arrays import Array, first_not_finite
from jaxgd.inputs.data import Columns
from jaxgd.program.program import Program, trace
from jaxgd.program.rows import plan_passes
from jaxgd.program.tracing import Trace
from jaxgd.runtime.devices import is_sharded


def should_drop(missing: Any) -> bool:
    if missing not in ("raise", "drop"):
        raise unknown_name("missing =", missing, ("raise", "drop"))
    return missing == "drop"


def trace_present(
    model: Model, data: Observations, missing: Any
) -> tuple[Model, Observations, Trace]:
    """Like `trace_residuals`, on the points that have all their values."""
    drop = should_drop(missing)
    model, traced = trace_residuals(model, data)
    if not (bad := with_missing(data, model, traced)):
        return model, data, traced
    if not drop:
        raise _refusal(*next(iter(bad.items())), len(data.y))
    keep = _complete_points(data, list(bad.values()))
    kept = _only(data, keep)
    try:
        model, traced = trace_residuals(model, kept)
    except JaxgdError:
        if bad.keys() - {"y", "sigma"}:
            raise
        # x has no entry for each point, as with an open grid, so the model's values are picked.
        kept = replace(kept, x=data.x)
        model, traced = trace_residuals(model, kept, keep.reshape(data.y.shape))
    return model, kept, traced


def with_missing(data: Observations, model: Model, traced: Trace) -> dict[str, Array]:
    """The arrays that hold a NaN or an infinity, leaving out columns that the model never reads."""
    arrays = {"y": data.y, "sigma": data.sigma}
    if isinstance(data.x, Columns):
        program = traced.function.program
        read = {slot for op in program.ops for slot in op.inputs}
        slots = dict(zip(traced.data_names, program.inputs[len(model.layout.shapes) :]))
        used = [c for c in data.x if f"x.{c}" not in slots or slots[f"x.{c}"] in read]
        arrays |= {f"x[{column!r}]": data.x[column] for column in used}
    else:
        leaves = jax.tree.leaves(data.x)
        arrays |= {"x" if len(leaves) == 1 else f"x[{i}]": a for i, a in enumerate(leaves)}
    return {
        n: a for n, a in arrays.items() if hasattr(a, "dtype") and first_not_finite(a) is not None
    }


def _refusal(name: str, array: Array, rows: int) -> NotFiniteError:
    index = first_not_finite(array) or ()
    where = f" in row {index[array.shape.index(rows)]}" if rows in array.shape else ""
    return NotFiniteError(
        f"{name} has {float(array[index])}{where}. "
        "Pass missing='drop' to leave out the rows with missing or masked values."
    )


def _by_point(array: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, int | None]:
    """The array with the axes that match y's `shape` made into one, and which that is."""
    for lead in (0, max(np.ndim(array) - len(shape), 0)):
        end = lead + len(shape)
        if np.shape(array)[lead:end] == shape:
            return array.reshape(*array.shape[:lead], -1, *array.shape[end:]), lead
    return array, None


def _complete_points(data: Observations, bad: list[Array]) -> np.ndarray:
    if any(map(is_sharded, jax.tree.leaves((data.x, data.y)))):
        raise InputError("Sharded data has missing values. Drop them before sharding it.")
    keep = np.ones(data.y.size, bool)
    for array, axis in (_by_point(array, data.y.shape) for array in bad):
        if axis is None:
            raise NotFiniteError("A missing value lies in an array that has no row for each point.")
        keep &= np.moveaxis(np.isfinite(array), axis, 0).reshape(keep.size, -1).all(1)
    if not keep.any():
        raise InputError("Every row has a missing value, so nothing is left to fit.")
    return keep


def _only(data: Observations, keep: np.ndarray) -> Observations:
    def kept(array: np.ndarray) -> np.ndarray:
        array, axis = _by_point(array, data.y.shape)
        return array if axis is None else array.compress(keep, axis)

    x, y, sigma = jax.tree.map(kept, (data.x, data.y, data.sigma))
    return Observations(x, y, sigma, np.flatnonzero(~keep))


def zero_weight_drops(model: Model, data: Observations) -> bool:
    """Whether a weight of 0 is proved to do what leaving a point out does.

    It does not if the model looks at other points, as `x - x.mean()` and `x / len(x)` do.
    """
    points = data.y.size
    try:
        whole, shorter = (
            trace_residuals(model, _only(data, np.arange(points) < count))[1]
            for count in (points, points - 1)
        )
    except JaxgdError:
        return False
    is_alike = bool(whole.arguments.arrays) and _constants(whole) == _constants(shorter)
    return is_alike and _is_pointwise(whole.function.program, points)


def _constants(traced: Trace) -> list[bytes]:
    closed_over = traced.function.data[len(traced.arguments.arrays) :]
    literals = traced.function.program.literals.values()
    return [np.asarray(value).tobytes() for value in (*literals, *closed_over)]


def _is_pointwise(residuals: Program, points: int) -> bool:
    summed, *_ = trace(lambda *inputs: residuals(*inputs)[0].sum(), *residuals.input_shapes())
    passes = plan_passes(summed, points)
    if passes is None or sum(len(one.reductions) for one in passes) != 1:
        return False
    on_whole = (op for one in passes for op in one.before)
    slots = (slot for op in on_whole for slot in (*op.inputs, *op.outputs))
    return not any(points in summed.avals[slot].shape for slot in slots)
