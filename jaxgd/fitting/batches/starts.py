"""The start of `fit_many`, as a vector for each data set."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.grouped.groups import Groups
from jaxgd.fitting.model import Model, read_model
from jaxgd.fitting.reading.observations import read_values
from jaxgd.inputs.arrays import is_table, to_floats
from jaxgd.inputs.frames import row_labels
from jaxgd.results import Estimate, Fits

Starts = tuple[Model, np.ndarray]  # the array has a row for each data set, or one row for all
Reader = Callable[[Any], Starts]  # `read_model`, from a start
Check = Callable[[Model, np.ndarray], Any]  # raises if the model cannot take such parameters


def read_starts(
    function: Any, start: Any, bounds: Any, shape: tuple[int, ...], check: Check
) -> Starts:
    """`shape` is that of ys. A value that is not finite is left for its own fit to refuse."""
    count, read = shape[0], functools.partial(read_model, function, bounds=bounds)
    if isinstance(start, dict):
        model, starts = _from_dict(read, start, _vectors(read, start, shape, check), count)
    elif (rows := _as_rows(start)) is None:
        model, starts = read(start)
    elif len(start) != count:
        raise InputError(f"start has {len(start)} rows, but ys has {count}.")
    elif isinstance(rows, dict):
        model, starts = _from_dict(read, rows, [], count)
    else:
        model, starts = read(np.nan_to_num(rows[0]))[0], rows
    size = model.layout.size
    return model, np.broadcast_to(np.array(starts, model.layout.dtype), (count, size))


def starts_by_label(function: Any, start: Any, bounds: Any, groups: Groups) -> Starts:
    """A start for all groups, in which a parameter may have a dict or a series by label."""
    labels, read = groups.labels.tolist(), functools.partial(read_model, function, bounds=bounds)
    if isinstance(start, Fits) and start.labels is not None:
        start = {n: dict(zip(start.labels.tolist(), v)) for n, v in _by_name(start).items()}
    start = start.params if isinstance(start, Estimate) else start
    parts = start.items() if isinstance(start, dict) else ()
    own = {name: dict(part.items()) for name, part in parts if hasattr(part, "items")}
    for name, values in own.items():
        if absent := [label for label in labels if label not in values]:
            raise InputError(f"start[{name!r}] has no value for the label {absent[0]!r}.")
    if not own:
        model, first = read(start)
        return model, np.broadcast_to(first, (len(labels), first.size))
    start = start | {name: [values[label] for label in labels] for name, values in own.items()}
    return _from_dict(read, start, [name for name in start if name not in own], len(labels))


def _by_name(fits: Fits) -> dict[str, np.ndarray]:
    return fits.params if isinstance(fits.params, dict) else dict(zip(fits.names, fits.params.T))


def is_named(start: Any) -> bool:
    """Whether it is a pandas series of values by name."""
    return not is_table(start) and getattr(row_labels(start), "inferred_type", None) == "string"


def _as_rows(start: Any) -> Any:
    """A start that plainly has a row for each data set, as columns by name or as a matrix."""
    if isinstance(start, Fits):
        return start.params
    if is_table(start):
        return {name: start[name] for name in start.columns}
    if isinstance(start, list) and start and isinstance(start[0], dict):
        return {name: [one[name] for one in start] for name in start[0]}
    if start is None or hasattr(start, "params"):
        return None
    matrix = to_floats(start, "start")
    return matrix if matrix.ndim == 2 else None


def _from_dict(read: Reader, start: dict[str, Any], shared: list[str], count: int) -> Starts:
    parts = {name: read_values(value, f"start[{name!r}]") for name, value in start.items()}
    own = {n for n, part in parts.items() if part.shape[:1] == (count,) and n not in shared}
    firsts = {n: np.nan_to_num(part[0]) if n in own else part for n, part in parts.items()}
    model, first = read(firsts)
    if not own:
        return model, np.broadcast_to(first, (count, first.size))
    columns = [part.reshape(count if n in own else 1, -1) for n, part in parts.items()]
    return model, np.hstack([np.broadcast_to(c, (count, c.shape[1])) for c in columns])


def _vectors(
    read: Reader, start: dict[str, Any], shape: tuple[int, ...], check: Check
) -> list[str]:
    """The vector parameters that merely happen to have an entry for each data set."""
    count, points = shape[0], math.prod(shape[1:])
    alike = [name for name, value in start.items() if np.shape(value) == (count,)]
    if not alike or count >= points:
        return []

    def works(shared: list[str]) -> bool:
        try:
            check(*_from_dict(read, start, shared, count))
        except JaxgdError:
            return False
        return True

    candidates = [alike, *([name] for name in alike if len(alike) > 1)]
    vectors = next(filter(works, candidates), [])
    if vectors and works([]):
        if count == 1:  # both readings are the same fit
            return []
        raise InputError(
            f"start[{vectors[0]!r}] has {count} values, and there are {count} data sets, so it "
            "could be one vector for all or a number for each. Give a list with a dict for each "
            f"data set, such as [start] * {count}."
        )
    return vectors
