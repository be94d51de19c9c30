"""The x of a fit: arrays, series and frames in any container, and new x in the same form."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import is_table, to_array
from jaxgd.inputs.data import Columns, numeric_columns, read_arrays
from jaxgd.inputs.frames import library_of, like, take_rows
from jaxgd.results import trees


def read_x(x: Any) -> Any:
    """Lists as arrays and masked values as NaN. Series and frames stay as they are."""
    if (type(x) is np.ndarray and x.dtype == np.float64) or library_of(x):
        return x
    return read_arrays(x, "x", keep_frames=True)


def name_of(column: Any) -> str | None:
    """The name of a pandas or polars series, if it has one."""
    name = None if is_table(column) else getattr(column, "name", None)
    return name if name and isinstance(name, str) and np.ndim(column) == 1 else None


def map_in_order(function: Callable[[Any], Any], x: Any) -> Any:
    """`jax.tree.map`, but dicts keep their order."""
    if isinstance(x, np.ndarray):
        return function(x)
    _, leaves, treedef = trees.flatten(x)
    return treedef.unflatten(map(function, leaves))


def is_column(leaf: Any) -> bool:
    return getattr(leaf, "shape", ())[1:] == (1,)


def flattened(leaf: Any) -> Any:
    """An (n, 1) array as a vector, and a frame of one column as that column."""
    if not is_column(leaf):
        return leaf
    return leaf[leaf.columns[0]] if is_table(leaf) else leaf[:, 0]


def as_arrays(x: Any, is_matrix: bool) -> Any:
    """With each series as a vector, and each frame as a matrix or else as its columns."""

    def plain(leaf: Any) -> Any:
        if not library_of(leaf):
            return leaf
        if not is_table(leaf):
            return to_array(leaf, "x")
        columns = numeric_columns(leaf, "x")
        return np.column_stack(list(columns.values())) if is_matrix else columns

    return map_in_order(plain, x)


def lengths_of(x: Any) -> set[int]:
    shapes = ((len(a),) if library_of(a) else np.shape(a) for a in jax.tree.leaves(x))
    return {length for shape in shapes for length in shape}


def rows_of(x: Any, rows: np.ndarray, count: int) -> Any:
    """Some of the `count` rows of x. An array of another length, such as a setting, stays whole."""

    def taken(leaf: Any) -> Any:
        if library_of(leaf):
            return take_rows(leaf, rows) if len(leaf) == count else leaf
        shape = np.shape(leaf)
        return np.take(leaf, rows, shape.index(count)) if count in shape else leaf

    return map_in_order(taken, x)


def in_form_of(fitted: Any, x: Any, columns: tuple[Any, ...] | None) -> Any:
    """New `x` in the form of the `fitted` one, whose `columns` the model takes by position."""
    if _is_row(x, columns or tuple(getattr(fitted, "columns", ()))):
        x = dict(x.items())
    if columns is not None and (is_table(x) or isinstance(x, dict)):
        x = _by_name(x, columns)
        x = x if is_table(fitted) or isinstance(fitted, Columns) else x[columns[0]]
    x = read_x(x)
    if is_table(fitted):
        return x if is_table(x) else like(fitted, x)
    if library_of(fitted):
        x = flattened(x)
        return like(fitted, x) if isinstance(x, np.ndarray) and x.ndim == 1 else x
    if isinstance(fitted, Columns) and columns is not None:
        return x if isinstance(x, Columns) else flattened(as_arrays(x, True))
    old = jax.tree.leaves(fitted)
    if not old or len(old) != len(jax.tree.leaves(x)) or any(map(library_of, old)):
        return x
    x = as_arrays(x, True) if len(old) == 1 and fitted is old[0] else x
    if all(map(is_column, old)):
        return map_in_order(lambda a: np.reshape(a, (-1, 1)) if np.ndim(a) < 2 else a, x)
    return map_in_order(flattened, x) if all(np.ndim(a) == 1 for a in old) else x


def _by_name(x: Any, columns: tuple[Any, ...]) -> Columns:
    if absent := [name for name in columns if name not in (x.columns if is_table(x) else x)]:
        raise InputError(f"x lacks the column {absent[0]!r}, which the fit used.")
    arrays = [np.ravel(to_array(x[name], f"x[{name!r}]", True)) for name in columns]
    if len(lengths := {len(array) for array in arrays} - {1}) > 1:
        raise InputError(f"The columns of x have unequal lengths: {sorted(lengths)}.")
    return Columns(zip(columns, np.broadcast_arrays(*arrays)))


def _is_row(x: Any, columns: tuple[Any, ...]) -> bool:
    """Whether `x` is a pandas series that is labelled by `columns`, as a row of their frame is."""
    if not columns or is_table(x) or library_of(x) != "pandas":
        return False
    if len(columns) == 1:
        return isinstance(columns[0], str) and columns[0] in x.index
    return x.index.inferred_type == "string" or any(name in x.index for name in columns)
