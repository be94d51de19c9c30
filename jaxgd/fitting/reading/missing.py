"""Missing values: finding them, and refusing them or leaving their points out."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, JaxgdError, NotFiniteError
from jaxgd.fitting.model import Model
from jaxgd.fitting.noise import InBoth
from jaxgd.fitting.reading.errors_in_x import MIXES_ROWS
from jaxgd.fitting.reading.observations import Observations
from jaxgd.fitting.reading.pointwise import is_pointwise, uneven, values_of
from jaxgd.fitting.reading.predictors import map_in_order
from jaxgd.fitting.residuals import shape_against_y, trace_model
from jaxgd.inputs.arrays import Array, first_not_finite
from jaxgd.inputs.data import Columns
from jaxgd.inputs.frames import library_of, take_rows
from jaxgd.program.tracing import Trace
from jaxgd.runtime.devices import is_sharded

AGREEMENT = 100  # times eps: the rounding within which two values of a model are the same


def trace_present(
    model: Model, start: np.ndarray, data: Observations, missing: str
) -> tuple[Model, Observations, Trace]:
    """Like `trace_model`, with only the points that have all their values.

    Their x is left whole, unless leaving rows out of it makes no difference to the model.
    """
    model, whole = trace_model(model, data)
    gaps_in_x = missing_in_x(data.x, whole)
    if not (gaps := missing_in_y(data) | gaps_in_x):
        return model, data, whole
    keep = complete_points(data, gaps, shape_against_y(whole, data), missing)
    needs_proof = not (gaps_in_x or isinstance(data.noise, InBoth))  # which has its own test
    if (fewer := with_fewer_points(model, start, data, keep, needs_proof)) is not None:
        return model, *fewer
    if isinstance(data.noise, InBoth):
        raise InputError(MIXES_ROWS)
    if gaps_in_x and all(
        np.isnan(_values(model, x, data, whole)[keep]).any() for x in (start, uneven(start))
    ):
        raise spreading(next(iter(gaps_in_x)))
    return model, replace(_only(data, keep), picked=keep), whole


def spreading(name: str) -> NotFiniteError:
    return NotFiniteError(
        f"{name} has missing values, and the model mixes rows, so they reach its values at other "
        "points. Fill them in, or take those rows out before the fit."
    )


def with_fewer_points(
    model: Model, start: np.ndarray, data: Observations, keep: np.ndarray, needs_proof: bool = True
) -> tuple[Observations, Trace] | None:
    """The points in the mask `keep` with only their own x, if the model gives the same for them."""
    shorter = replace(_only(data, keep), x=_rows(data.x, keep))
    try:
        short = model.trace(shorter.x)
        found = _values(model, uneven(start), shorter, short)
    except JaxgdError:  # x has no entry for each point, or the model has arrays of its own
        return None
    is_same = _agree(found, _values(model, uneven(start), data, model.trace(data.x))[keep])
    is_sound = is_same and (not needs_proof or _is_proved(model, shorter, data.x))
    return (shorter, short) if is_sound else None


def _only(data: Observations, keep: np.ndarray) -> Observations:
    sigma, dropped = data.noise.of_points(data.sigma, keep), np.flatnonzero(~keep)
    return replace(
        data, y=data.y[keep], sigma=sigma, dropped=dropped, first_shape=keep.shape, resident=None
    )


def _values(model: Model, vector: np.ndarray, data: Observations, predictions: Trace) -> np.ndarray:
    shape = shape_against_y(predictions, data)
    return np.broadcast_to(
        values_of(predictions.function, model.layout, vector).reshape(shape), data.shape
    )


def _is_proved(model: Model, shorter: Observations, x: Any) -> bool:
    try:
        one, other = (model.trace(model.plain(part)) for part in (shorter.x, x))
    except JaxgdError:
        return False
    return is_pointwise(one, shorter.y.size, other)


def _agree(found: Any, expected: np.ndarray) -> bool:
    slack = AGREEMENT * np.finfo(np.result_type(expected, np.float32)).eps
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, slack, slack * size, equal_nan=True)


def missing_in_y(data: Observations) -> dict[str, Array]:
    named = {"y": data.y, "sigma": data.noise.deviations(data.sigma)}
    return _with_gaps(named | {"sigma_x": data.sigma_x})


def missing_in_x(x: Any, traced: Trace | None) -> dict[str, Array]:
    """The arrays that hold a NaN or an infinity. Of a frame, only what the model reads counts."""
    leaves = jax.tree.leaves(x)
    if isinstance(x, Columns):
        named = {f"x[{name!r}]": column for name, column in x.items()}
    else:
        named = {"x" if len(leaves) == 1 else f"x[{i}]": a for i, a in enumerate(leaves)}
    gaps = _with_gaps({name: a for name, a in named.items() if not library_of(a)})
    if traced is not None:
        gaps |= _with_gaps({name: traced.function.data[i] for i, name in traced.sources.items()})
    return gaps


def _with_gaps(named: dict[str, Any]) -> dict[str, Array]:
    arrays = {name: a for name, a in named.items() if hasattr(a, "dtype")}
    real = {name: a.real + a.imag if a.dtype.kind == "c" else a for name, a in arrays.items()}
    return {name: a for name, a in real.items() if first_not_finite(a) is not None}


def _refusal(name: str, array: Array, rows: int) -> NotFiniteError:
    index = first_not_finite(array) or ()
    where = f" in row {index[array.shape.index(rows)]}" if rows in array.shape else ""
    return NotFiniteError(
        f"{name} has {array[index]}{where}. "
        "Pass missing='drop' to leave out the rows with missing or masked values."
    )


def _by_point(array: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, int | None]:
    """The array with the axes that match y's `shape` made into one, and which that is."""
    for lead in (0, max(np.ndim(array) - len(shape), 0)):
        end = lead + len(shape)
        if np.shape(array)[lead:end] == shape:
            return array.reshape(*array.shape[:lead], -1, *array.shape[end:]), lead
    return array, None


def complete_points(
    data: Observations, gaps: dict[str, Array], values: tuple[int, ...], missing: str
) -> np.ndarray:
    """A mask like y. `values` is the shape of the model's, which replicates share."""
    if gaps and missing != "drop":
        raise _refusal(*next(iter(gaps.items())), len(data.y))
    if any(map(is_sharded, jax.tree.leaves((data.x, data.y)))):
        raise InputError("Sharded data has missing values. Drop them before sharding it.")
    keep = np.ones(data.y.shape, bool)
    for gap in gaps.values():
        for shape in (keep.shape, values):
            array, axis = _by_point(gap, tuple(n for n in shape if n > 1) or shape)
            if axis is not None:
                keep &= np.moveaxis(np.isfinite(array), axis, 0).reshape(*shape, -1).all(-1)
                break
        else:
            raise NotFiniteError("A missing value lies in an array that has no row for each point.")
    if not keep.any():
        raise InputError("Every row has a missing value, so nothing is left to fit.")
    return keep


def _rows(x: Any, keep: np.ndarray) -> Any:
    def kept(array: Any) -> Any:
        if library_of(array):
            return take_rows(array, keep) if keep.shape == (len(array),) else array
        by_point, axis = _by_point(array, keep.shape)
        return array if axis is None else by_point.compress(keep.ravel(), axis)

    return map_in_order(kept, x)
