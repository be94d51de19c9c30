"""What a cost gets in place of a pandas or polars object, since JAX cannot trace those.

A stand-in is a tracer, so JAX takes it for an array. To the user's code it answers as its library
would: while it holds only data, by asking the library; once the parameters have gone into it, by
the few rules of `labelled.py`, and otherwise with a message.
"""

import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputTypeError
from jaxgd.inputs import labelled
from jaxgd.inputs.arrays import Array, in_jax_dtype, is_table, to_array
from jaxgd.inputs.frames import LIBRARIES, calculate, library_of, numbers_of, row_labels
from jaxgd.inputs.labelled import Labelled
from jaxgd.inputs.sparse import Sparse, is_sparse

# Code in these packages knows only arrays, so that is all that it is shown.
ARRAY_CODE = {"jax", "jaxgd", "optax", "equinox", "flax", "diffrax", "lineax", "optimistix"}
ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor"),
)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass
class Sources:
    """The arrays that one trace read from stand-ins, with their names and their rows' labels."""

    found: dict[int, tuple[np.ndarray, str, Any]] = field(default_factory=dict)

    def stand_in(self, value: Any, name: str) -> Any:
        """`value`, which a library gave, in the form in which the cost may go on with it."""
        if type(value) is tuple:
            return tuple(self.stand_in(part, name) for part in value)
        if is_sparse(value):
            return Sparse(value, name)
        if library_of(value) is None:
            return Relay(Origin(value, name, self)) if _leads_to_data(value) else value
        if (numbers := numbers_of(value, name)) is None:
            return Relay(Origin(value, name, self))
        array, columns = numbers
        # JAX keeps a view of it. With a buffer beneath it, this array is that view's `base`.
        array = np.asarray(memoryview(in_jax_dtype(array, name)))
        self.found[id(array)] = array, name, row_labels(value)
        held = Labelled(jnp.asarray(array), str(library_of(value)), row_labels(value), columns)
        return _stand_in(held, Origin(value, name, self))

    def describe(self, data: Any) -> tuple[str, Any] | None:
        """The name and the labels of an array that the trace closed over, if it came from here."""
        found = self.found.get(id(getattr(data, "base", None)))
        return found and found[1:]


@dataclass(frozen=True)
class Origin:
    """The library's own object, and what messages call it."""

    value: Any
    name: str
    sources: Sources

    def gives(self, result: Any) -> Any:
        return self.sources.stand_in(result, self.name)

    def attribute(self, name: str) -> Any:
        found = getattr(self.value, name)
        return found if name.startswith("_") else self._picked(found, name)

    def item(self, key: Any) -> Any:
        key = _own(key)
        try:
            return self._picked(self.value[key], key)
        except KeyError:
            if not labelled.counts_rows(key, row_labels(self.value)) or is_table(self.value):
                raise
        return self.value.iloc[key]

    def _picked(self, result: Any, key: Any) -> Any:
        is_column = library_of(self.value) and is_table(self.value) and library_of(result)
        if is_column and not is_table(result) and result.name is not None:
            return self.sources.stand_in(result, f"{self.name}[{result.name!r}]")
        return self.gives(result)


class Relay:
    """An object of the library that is no array: a column of text, a grouping, a bound method."""

    _origin: Any
    __pandas_priority__ = 10_000  # so that pandas leaves `series + stand_in` to the stand-in
    __array_priority__ = 10_000

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance(table, pd.DataFrame)` holds, in the cost and in the library."""
        return type(self._origin.value)

    def __getattr__(self, name: str) -> Any:
        return self._origin.attribute(name)

    def __getitem__(self, key: Any) -> Any:
        return self._origin.item(key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._origin.value
        try:
            own_args, own_kwargs = _own((args, kwargs))
        except jax.errors.TracerArrayConversionError:
            return _attribute_with_parameters(self._owner, method.__name__)(*args, **kwargs)
        return self._origin.gives(method(*own_args, **own_kwargs))

    @property
    def _owner(self) -> Any:
        return self._origin.gives(getattr(self._origin.value, "__self__", None))

    def __iter__(self) -> Any:
        return map(self._origin.gives, self._origin.value)

    def __len__(self) -> int:
        return len(self._origin.value)

    def __bool__(self) -> bool:
        return bool(self._origin.value)

    def __contains__(self, item: Any) -> bool:
        return item in self._origin.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._origin.value, dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return to_array(self._origin.value, self._origin.name)


class StandIn:
    """Mixed into the class of a tracer. `_origin` is None once it holds more than data."""

    __slots__ = ()
    _held: Labelled
    _origin: Any
    __pandas_priority__ = Relay.__pandas_priority__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if self._origin is None else type(self._origin.value)

    def __getattribute__(self, name: str) -> Any:
        if name[0] == "_" or name == "dtype" or _is_array_code():
            return object.__getattribute__(self, name)
        if self._origin is None:
            return _attribute_with_parameters(self, name)
        try:
            return self._origin.attribute(name)
        except AttributeError:
            if name in self._held.columns:  # polars has no attributes for its columns
                return self._origin.item(name)
            return getattr(self._held.array, name)

    def __getattr__(self, name: str) -> Any:
        is_private = name[0] == "_" and name[1] != "_" and self._origin is not None
        return getattr(self._origin.value if is_private else self._held.array, name)

    def __getitem__(self, key: Any) -> Any:
        held = self._held
        if _is_array_code() or (labelled.is_array_key(key) and held.library == "pandas"):
            return held.array[key]
        if self._origin is not None and not _has_parameters(key):
            try:
                return self._origin.item(key)
            except (TypeError, ValueError):  # polars takes only some of an array's keys
                if not labelled.is_array_key(key):
                    raise
        return _wrapped(held.item(key if _has_parameters(key) else _own(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InputTypeError(
            "The function writes into a pandas or polars object. Keep the new values in a variable."
        )

    def __iter__(self) -> Any:
        if _is_array_code():
            return iter(self._held.array)
        if self._origin is None:
            return self._held.iterate()
        return map(self._origin.gives, self._origin.value)

    def __contains__(self, item: Any) -> bool:
        return item in _own(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_own(self), dtype, copy=copy)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, _: bool = False) -> Any:
        """NumPy's elementwise functions give a series for a series."""
        if context is None or any(map(_has_parameters, context[1])):
            return array
        ufunc, operands, output = context
        result = ufunc(*_own(operands[: ufunc.nin]))
        return self._origin.gives(result[output] if ufunc.nout > 1 else result)


@dataclass(frozen=True)
class _ByPosition:
    held: Labelled

    def __getitem__(self, key: Any) -> Any:
        return _wrapped(self.held.take(key))


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn | Relay)


def without_stand_in(value: Any) -> Any:
    """The library's own object, for code that JAX will not trace, or else the plain array."""
    if type(value) is Sparse:
        return value.matrix
    if not is_stand_in(value):
        return value
    return value._held.array if value._origin is None else value._origin.value


def with_labels_of(example: Any, value: Any, arguments: list[Any]) -> Any:
    """`value` with the row labels of the `example` that NumPy code gave for those `arguments`."""
    origins = [given._origin for given in arguments if is_stand_in(given) and given._origin]
    if row_labels(example) is None or not origins:
        return value
    return origins[0].gives((example != example).astype(value.dtype) * 0) + value


def _stand_in(held: Labelled, origin: Origin | None) -> Any:
    """A second tracer for the same array, of a class with our methods."""
    plain: Any = type(held.array)
    tracer: Any = object.__new__(_class_for(plain))
    state: Any = object.__getstate__(held.array)
    attributes, slots = state
    for name, value in {**(attributes or {}), **slots, "_held": held, "_origin": origin}.items():
        object.__setattr__(tracer, name, value)
    return tracer


@functools.cache
def _class_for(tracer: type) -> type:
    # In `parameter * series`, Python asks a subclass of the left side's class first.
    members = {"__slots__": ("_held", "_origin"), "__hash__": None} | _OPERATORS
    return type(tracer)("StandIn", (StandIn, tracer), members)


def _wrapped(result: Any) -> Any:
    return _stand_in(result, None) if type(result) is Labelled else result


def _is_array_code() -> bool:
    """Whether the caller's caller is a part of JAX, or of a library on top of it."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in ARRAY_CODE


def _leads_to_data(value: Any) -> bool:
    """Methods, groupings, windows, indexers and iterators do. Labels, types and dates do not."""
    if callable(value) and hasattr(value, "__self__"):
        return True
    if hasattr(value, "__next__"):
        return True
    is_theirs = type(value).__module__.partition(".")[0] in LIBRARIES
    is_plain = any(hasattr(type(value), name) for name in ("__array__", "__add__", "is_numeric"))
    return is_theirs and not is_plain and not hasattr(type(value), "kind")


def _has_parameters(value: Any) -> bool:
    """Whether `value` is traced, and so is out of the library's reach."""
    if type(value) in (tuple, list):
        return any(map(_has_parameters, value))
    return value._origin is None if is_stand_in(value) else isinstance(value, jax.core.Tracer)


def _own(value: Any) -> Any:
    """`value` with the library's own objects in place of stand-ins."""
    if type(value) in (tuple, list):
        return type(value)(map(_own, value))
    if type(value) is dict:
        return {key: _own(part) for key, part in value.items()}
    if _has_parameters(value):
        raise jax.errors.TracerArrayConversionError(_held(value, array=True))
    if is_stand_in(value):
        return value._origin.value
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _held(value: Any, array: bool = False) -> Any:
    """An operand as a `Labelled`, or as an array if it has no labels."""
    if library_of(value):
        value = Sources().stand_in(value, "A series or frame")
    if not is_stand_in(value):
        return value
    if issubclass(type(value), Relay):
        return value.__jax_array__()
    return value._held.array if array else value._held


def _attribute_with_parameters(owner: Any, name: str) -> Any:
    if not issubclass(type(owner), StandIn):
        raise labelled.unknown(name)
    if name == "iloc":
        return _ByPosition(owner._held)
    found = owner._held.attribute(name)
    if not callable(found):
        return _wrapped(found)
    return lambda *args, **kwargs: _wrapped(found(*map(_held, args), **kwargs))


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Any, *other: Any) -> Any:
        operands = (*other, self) if reflected else (self, *other)
        if _is_array_code():
            return function(*(_held(operand, array=True) for operand in operands))
        if _has_parameters(operands):
            return _wrapped(labelled.combine(function, *map(_held, operands)))
        own = _own(operands)
        if function is operator.matmul and any(isinstance(part, np.ndarray) for part in own):
            return _wrapped(labelled.combine(function, *map(_held, operands)))
        try:
            result = calculate(function, own)
        except TypeError:  # a polars frame lacks most operators, and is then taken as a matrix
            if issubclass(type(self), Relay) or self._held.library != "polars":
                raise
            return _wrapped(labelled.combine(function, *map(_held, operands)))
        return self._origin.gives(result)

    return method


_OPERATORS = {
    **{f"__{name}__": _operator(name) for name in (*ARITHMETIC, *COMPARISONS)},
    **{f"__{name}__": _operator(name) for name in ("neg", "pos", "abs", "invert")},
    **{f"__r{name}__": _operator(name, reflected=True) for name in ARITHMETIC},
}
for _name, _method in _OPERATORS.items():
    setattr(Relay, _name, _method)
