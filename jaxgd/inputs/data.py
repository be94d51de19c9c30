"""The cost's extra arguments, split into arrays to trace and values to pass as they are."""

import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, InputTypeError, JaxgdError
from jaxgd.inputs.arrays import Array, default_float, is_table, refuse_misaligned, to_array
from jaxgd.results import trees
from jaxgd.runtime.devices import with_automatic_axes


class Columns(dict):
    """A data frame's columns, reached as `table["x"]` or `table.x`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


trees.register_in_order(Columns, Columns)


def numeric_columns(table: Any, name: str, masked_as_nan: bool = False) -> Columns:
    """The columns of a data frame that hold numbers."""
    columns = Columns()
    for key in table.columns:
        try:
            columns[key] = to_array(table[key], f"{name}[{key!r}]", masked_as_nan)
        except InputTypeError:
            continue
    return columns


@dataclass(frozen=True)
class Arguments:
    """`arrays` are traced. `build` puts them, or their tracers, back among the other values."""

    arrays: tuple[Array, ...]
    names: tuple[str, ...]
    build: Callable[[Sequence[Array]], tuple[Any, ...]]

    def described(self) -> str:
        """The arrays' shapes, for a message."""
        pairs = [(n, a.shape) for n, a in zip(self.names, self.arrays) if np.ndim(a)][:8]
        return ", ".join(f"{name} has shape {shape}" for name, shape in pairs)

    def as_constants(self) -> "Arguments":
        """The same values, untraced, for a cost that runs NumPy or `if` on its data."""
        return Arguments((), (), lambda _: self.build(self.arrays))


def as_tuple(args: Any) -> tuple[Any, ...]:
    """`args` as a tuple. Like SciPy, this takes a lone array as the one argument."""
    if isinstance(args, list) and not _is_array_list(args):
        return tuple(args)
    return args if type(args) is tuple else (args,)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """What the user's signature calls each argument after the parameters."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    skipped = 2 if inspect.ismethod(function) else 1
    names = list(code.co_varnames[skipped : code.co_argcount]) if code else []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def readings(args: Sequence[Any], names: Sequence[str]) -> Iterator[Arguments]:
    """The ways to hand `args` to a function, best first. Tracing takes the first that works."""
    refuse_misaligned(dict(zip(names, args)))
    found = []
    has_table = any(map(is_table, jax.tree.leaves(args, is_leaf=_is_array_list)))
    for by_column in (False, True) if has_table else (False,):
        try:
            found.append(_read(args, names, by_column))
        except JaxgdError:
            if by_column or not has_table:
                raise
    yield from found
    with_integers = [a for a in found if any(map(_is_integral, a.arrays))]
    as_floats = [replace(a, arrays=tuple(map(_as_float, a.arrays))) for a in with_integers]
    yield from as_floats
    yield from (arguments.as_constants() for arguments in (*as_floats, *found) if arguments.arrays)
    if any(type(arg) is tuple or hasattr(arg, "to_numpy") for arg in args):
        # As they are: a tuple may be a shape, and a cost may use a data frame's own methods.
        yield Arguments((), (), lambda _: tuple(args))


def _read(args: Sequence[Any], names: Sequence[str], by_column: bool) -> Arguments:
    leaves: list[Any] = []
    treedefs, traced, arrays, array_names = [], [], [], []
    for arg, root in zip(args, names):
        leaf_names, parts, treedef = trees.flatten(arg, _is_array_list, root)
        if by_column and any(map(is_table, parts)):
            parts = [numeric_columns(part, root) if is_table(part) else part for part in parts]
            leaf_names, parts, treedef = trees.flatten(
                treedef.unflatten(parts), _is_array_list, root
            )
        treedefs.append(treedef)
        for name, part in zip(leaf_names, parts):
            if isinstance(part, float | complex) or _is_array_like(part):
                traced.append(len(leaves))
                arrays.append(_clean(part, name))
                array_names.append(name)
            leaves.append(part)

    def build(values: Sequence[Array]) -> tuple[Any, ...]:
        given = dict(zip(traced, values))
        stream = (given.get(i, leaf) for i, leaf in enumerate(leaves))
        return tuple(t.unflatten([next(stream) for _ in range(t.num_leaves)]) for t in treedefs)

    return Arguments(tuple(arrays), tuple(array_names), build)


def read_arrays(tree: Any, name: str) -> Any:
    """A pytree with its lists, series and masked arrays as plain arrays, and masked values NaN."""
    names, parts, treedef = trees.flatten(tree, _is_array_list, name)
    return treedef.unflatten(
        with_automatic_axes(to_array(part, leaf, masked_as_nan=True))
        if _is_array_like(part) or isinstance(part, numbers.Number)
        else part
        for leaf, part in zip(names, parts)
    )


def _is_array_list(value: Any) -> bool:
    """Whether `value` is a list of plain values, or of such lists, and so stands for one array."""
    if type(value) not in (list, tuple):
        return False
    if not value:
        return type(value) is list
    first = value[0]
    if type(first) in (list, tuple):
        return _is_array_list(first) and all(type(row) in (list, tuple) for row in value)
    kinds = set(map(type, value))
    if all(issubclass(kind, str) for kind in kinds):
        return type(value) is list
    return not any(
        issubclass(kind, np.ndarray | jax.Array | jax.core.Tracer | dict | list) for kind in kinds
    ) and any(hasattr(kind, "__float__") or kind is complex for kind in kinds)


def _is_array_like(value: Any) -> bool:
    is_array = hasattr(value, "__array__") or isinstance(value, jax.Array | range)
    return (is_array and not isinstance(value, str | type)) or _is_array_list(value)


def _clean(value: Any, name: str) -> Array:
    if type(value) is float:  # weakly typed, so that float32 work stays float32
        return value
    array = with_automatic_axes(to_array(value, name))
    if array.size == 0:
        raise InputError(f"{name} is empty: it has shape {array.shape}.")
    if not _is_integral(array) or array.dtype == bool or _is_raw_key(array):
        return array
    widest = jax.dtypes.canonicalize_dtype(int)
    if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, widest):
        limits = np.iinfo(widest)
        if array.max() > limits.max or array.min() < limits.min:
            return array.astype(default_float())
    # Narrow integers would wrap, and JAX would take their logarithms in float32.
    return array if array.dtype == widest else array.astype(widest)


def _is_integral(array: Array) -> bool:
    dtype = getattr(array, "dtype", float)
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)


def _is_raw_key(array: Array) -> bool:
    return array.dtype == np.uint32 and array.shape == (2,)


def _as_float(array: Array) -> Array:
    keep = not _is_integral(array) or _is_raw_key(array)
    return array if keep else array.astype(default_float())
