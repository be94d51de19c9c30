"""The start of `fit_many`, as a vector for each data set."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.model import Model, read_model
from jaxgd.fitting.observations import read_values
from jaxgd.inputs.arrays import is_table, to_floats
from jaxgd.results import Fits

Starts = tuple[Model, np.ndarray]  # the array has a row for each data set, or one row for all
Check = Callable[[Model, np.ndarray], Any]  # raises if the model cannot take such parameters


def read_starts(
    function: Any, start: Any, bounds: Any, shape: tuple[int, ...], check: Check
) -> Starts:
    """`shape` is that of ys. A value that is not finite is left for its own fit to refuse."""
    count = shape[0]
    if isinstance(start, dict):
        model, starts = _from_dict(function, start, _vectors(function, start, shape, check), count)
    elif (rows := _as_rows(start)) is None:
        model, starts = read_model(function, start, bounds)
    elif len(start) != count:
        raise InputError(f"start has {len(start)} rows, but ys has {count}.")
    elif isinstance(rows, dict):
        model, starts = _from_dict(function, rows, [], count)
    else:
        model, starts = read_model(function, np.nan_to_num(rows[0]))[0], rows
    size = model.layout.size
    return model, np.broadcast_to(np.array(starts, model.layout.dtype), (count, size))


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


def _from_dict(function: Any, start: dict[str, Any], shared: list[str], count: int) -> Starts:
    parts = {name: read_values(value, f"start[{name!r}]") for name, value in start.items()}
    own = {n for n, part in parts.items() if part.shape[:1] == (count,) and n not in shared}
    firsts = {n: np.nan_to_num(part[0]) if n in own else part for n, part in parts.items()}
    model, first = read_model(function, firsts)
    if not own:
        return model, first
    columns = [part.reshape(count if n in own else 1, -1) for n, part in parts.items()]
    return model, np.hstack([np.broadcast_to(c, (count, c.shape[1])) for c in columns])


def _vectors(
    function: Any, start: dict[str, Any], shape: tuple[int, ...], check: Check
) -> list[str]:
    """The vector parameters that merely happen to have an entry for each data set."""
    count, points = shape[0], math.prod(shape[1:])
    alike = [name for name, value in start.items() if np.shape(value) == (count,)]
    if not alike or count >= points:
        return []

    def works(shared: list[str]) -> bool:
        try:
            check(*_from_dict(function, start, shared, count))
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
