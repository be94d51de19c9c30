"""The cost's extra arguments, split into arrays to trace and values to pass as they are."""

import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import (
    Array,
    default_float,
    in_jax_dtype,
    refuse_misaligned_attributes,
    to_array,
)
from jaxgd.inputs.frames import library_of
from jaxgd.inputs.sparse import is_sparse
from jaxgd.inputs.stand_in import Sources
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
    """The arguments' leaves. `arrays`, which stand at `positions` among them, are traced.

    `unread` are the reasons why other leaves, such as text, could not be taken as arrays.
    """

    leaves: tuple[Any, ...]
    leaf_names: tuple[str, ...]
    treedefs: tuple[Any, ...]
    positions: tuple[int, ...]
    arrays: tuple[Array, ...]
    unread: tuple[InputTypeError, ...] = ()
    is_traced: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.leaf_names[i] for i in self.positions)

    @functools.cached_property
    def frames(self) -> tuple[int, ...]:
        """The positions of pandas and polars objects and sparse matrices, which need stand-ins."""
        traced = set(self.positions)
        return tuple(
            i for i, leaf in enumerate(self.leaves) if i not in traced and _is_foreign(leaf)
        )

    def build(self, values: Sequence[Array], sources: Sources | None = None) -> tuple[Any, ...]:
        """The arguments, with `values` for the arrays. With `sources`, frames get stand-ins."""
        given = dict(zip(self.positions, values))
        if sources is not None:
            given |= {i: sources.stand_in(self.leaves[i], self.leaf_names[i]) for i in self.frames}
        stream = (given.get(i, leaf) for i, leaf in enumerate(self.leaves))
        return tuple(t.unflatten(itertools.islice(stream, t.num_leaves)) for t in self.treedefs)

    def described(self) -> str:
        """The arrays' shapes, for a message."""
        shapes = {i: np.shape(array) for i, array in zip(self.positions, self.arrays)}
        shapes |= {i: self.leaves[i].shape for i in self.frames}
        pairs = [(self.leaf_names[i], shapes[i]) for i in sorted(shapes) if shapes[i]][:8]
        return ", ".join(f"{name} has shape {shape}" for name, shape in pairs)

    def as_given(self) -> "Arguments":
        """Nothing traced, for a cost that runs NumPy or `if` on its data.

        A list of numbers is still an array. A tuple of integers is not, since it may be a shape.
        """
        leaves = list(self.leaves)
        for i, array in zip(self.positions, self.arrays):
            is_shape = type(leaves[i]) is tuple and array.dtype.kind in "iu"
            if not (is_shape or isinstance(leaves[i], np.generic)):
                leaves[i] = array
        return replace(self, leaves=tuple(leaves), positions=(), arrays=(), is_traced=False)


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


def read_arguments(args: Sequence[Any], names: Sequence[str]) -> Arguments:
    leaves: list[Any] = []
    leaf_names: list[str] = []
    arrays: dict[int, Array] = {}
    treedefs, unread = [], []
    for arg, root in zip(args, names):
        found, parts, treedef = trees.flatten(arg, _is_array_list, root)
        leaves += parts
        leaf_names += found
        treedefs.append(treedef)
    for i, (name, leaf) in enumerate(zip(leaf_names, leaves)):
        if type(leaf) is float:  # weakly typed, so that float32 work stays float32
            if default_float() == np.float64:  # or it would be rounded on entry
                arrays[i] = leaf
        elif _is_foreign(leaf):
            _refuse_empty(leaf.shape, name)
        elif isinstance(leaf, complex) or _is_array_like(leaf):
            try:
                arrays[i] = in_jax_dtype(with_automatic_axes(to_array(leaf, name)), name)
                _refuse_empty(arrays[i].shape, name)
            except InputTypeError as error:
                if np.iscomplexobj(leaf):
                    raise
                unread.append(error)  # text or dates, which the cost may know what to do with
    if len(arrays) < len(leaves):
        refuse_misaligned_attributes(dict(zip(leaf_names, leaves)))
    traced = tuple(arrays), tuple(arrays.values())
    return Arguments(tuple(leaves), tuple(leaf_names), tuple(treedefs), *traced, tuple(unread))


def _is_foreign(value: Any) -> bool:
    return library_of(value) is not None or is_sparse(value)


def _refuse_empty(shape: tuple[int, ...], name: str) -> None:
    if 0 in shape:
        raise InputError(f"{name} is empty: it has shape {shape}.")


def read_arrays(tree: Any, name: str, keep_frames: bool = False) -> Any:
    """A pytree with its lists, series and masked arrays as plain arrays, and masked values NaN."""

    def read(part: Any, leaf: str) -> Any:
        is_numeric = _is_array_like(part) or isinstance(part, numbers.Number)
        if not is_numeric or (keep_frames and library_of(part)):
            return part
        return with_automatic_axes(to_array(part, leaf, masked_as_nan=True))

    names, parts, treedef = trees.flatten(tree, _is_array_list, name)
    return treedef.unflatten(map(read, parts, names))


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
