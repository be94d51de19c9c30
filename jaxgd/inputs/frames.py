"""pandas and polars objects: recognising them, cutting them and reading their numbers.

Neither library is imported. One that the user has not loaded cannot have made an argument.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import is_table, to_array

LIBRARIES = ("pandas", "polars")
SAMPLED = 100  # enough for a row of a frame, whose values are of mixed kinds
MAY_WRAP = (operator.add, operator.sub, operator.mul, operator.pow)


def library_of(value: Any) -> str | None:
    """The name of the library whose series or data frame this is, if it is one."""
    for name in LIBRARIES:
        module = sys.modules.get(name)
        if module is not None and issubclass(type(value), module.Series | module.DataFrame):
            return name
    return None


def row_labels(value: Any) -> Any:
    """The index of a pandas object. Nothing else has labels for its rows."""
    return value.index if library_of(value) == "pandas" else None


def take_rows(value: Any, rows: Any) -> Any:
    """Some rows of a series or a frame, by a slice, a mask or their positions."""
    if library_of(value) == "pandas":
        return value.iloc[rows]
    is_mask = getattr(rows, "dtype", None) == bool  # noqa: E721
    return value[np.flatnonzero(rows) if is_mask else rows]


def like(original: Any, new: Any) -> Any:
    """`new`, a vector, a matrix or a dict of columns, with the kind and names of `original`."""
    library = sys.modules[str(library_of(original))]
    if not is_table(original):
        values = np.ravel(new)
        if library.__name__ == "polars":
            return library.Series(original.name, values)
        return library.Series(values, name=original.name)
    if not isinstance(new, dict):
        names, matrix = [name for name, _ in _numeric(original)], np.asarray(new)
        if len(names) > 1 and matrix.shape[-1:] != (len(names),):
            raise InputError(f"x has shape {matrix.shape}, but must have the columns {names}.")
        new = dict(zip(names, matrix.reshape(-1, len(names)).T))
    return library.DataFrame(dict(zip(new, np.broadcast_arrays(*map(np.ravel, new.values())))))


def holds_numbers(series: Any) -> bool:
    """Judged by its first values, since a column of text may be long."""
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return series.dtype.kind in "biuf"
    present = series.dropna() if library_of(series) == "pandas" else series.drop_nulls()
    try:
        return to_array(take_rows(present, slice(SAMPLED)), "").ndim == 1
    except InputTypeError:
        return False


def numbers_of(value: Any, name: str) -> tuple[np.ndarray, list[Any]] | None:
    """A series as a vector, or a frame's numeric columns as a matrix, with the names of those."""
    if not is_table(value):
        if getattr(value.dtype, "kind", "") == "c":  # as from `1j * frequency`
            return value.to_numpy(), []
        return (to_array(value.to_numpy(), name), []) if holds_numbers(value) else None
    kinds = set(value.dtypes)
    if kinds and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
        return to_array(value.to_numpy(np.result_type(*kinds)), name), list(value.columns)
    if not (columns := _numeric(value)):
        return None
    arrays = [to_array(column.to_numpy(), f"{name}[{key!r}]") for key, column in columns]
    return np.array(arrays).T, [key for key, _ in columns]


def _numeric(table: Any) -> list[tuple[Any, Any]]:
    pairs = table.items() if library_of(table) == "pandas" else zip(table.columns, table)
    return [(key, column) for key, column in pairs if holds_numbers(column)]


def calculate(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """An operator, applied by the library. Integers are widened if they cannot hold the result."""

    def as_type(kind: type) -> Any:
        return function(*(_cast(part, kind) for part in operands))

    if function not in MAY_WRAP or not all(map(_is_integral, operands)):
        return function(*operands)
    rough = as_type(float)
    for attempt in (lambda: function(*operands), lambda: as_type(int)):
        try:
            result = attempt()
        except OverflowError:  # a Python integer that the series' type cannot hold
            continue
        error = np.abs(np.asarray(result, float) - np.asarray(rough, float))
        size = max(np.nanmax(np.abs(np.asarray(part, float)), initial=0) for part in operands)
        if not (error > 0.5 + 1e-9 * np.maximum(np.abs(np.asarray(rough, float)), size)).any():
            return result
    return rough


def _is_integral(value: Any) -> bool:
    if library_of(value) is None:
        return np.asarray(value).dtype.kind in "iu"
    kinds = value.dtypes if is_table(value) else [value.dtype]
    return all(k.is_integer() if hasattr(k, "is_integer") else k.kind in "iu" for k in kinds)


def _cast(value: Any, kind: type) -> Any:
    if library_of(value) == "polars":
        return value.cast(kind, strict=False)
    return value.astype(kind) if hasattr(value, "astype") else kind(value)
