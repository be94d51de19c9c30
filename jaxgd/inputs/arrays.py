"""Numbers as users hold them (lists, pandas, polars, masked arrays), as plain arrays."""

import itertools
import math
import numbers
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, InputTypeError

Array = Any  # a NumPy array, a JAX array or a tracer
KEPT_DIGITS = 1e-4  # of a column's range: the accuracy to which a float32 answer is certified
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def default_float() -> np.dtype:
    """float64, unless the user has turned JAX's 64-bit mode off."""
    return _FLOAT64 if jax.config.jax_enable_x64 else _FLOAT32


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of `arrays` is JAX's, else NumPy, which needs no compile."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas or polars data frame."""
    return hasattr(type(value), "columns") and hasattr(value, "to_numpy")


def is_number_list(value: Any) -> bool:
    """Whether `value` is a range, or a flat list or tuple of plain numbers."""
    if type(value) not in (list, tuple):
        return isinstance(value, range)
    kinds = set(map(type, value))
    return bool(kinds) and all(issubclass(kind, numbers.Number | np.generic) for kind in kinds)


def to_array(value: Any, name: str, masked_as_nan: bool = False) -> Array:
    """`value` as an array of real numbers or booleans. JAX arrays stay on their devices."""
    if isinstance(value, np.ma.MaskedArray):
        value = _unmasked(value, name, masked_as_nan)
    if type(value) is np.ndarray and value.dtype == default_float():
        return value
    if not isinstance(value, jax.Array):
        if hasattr(value, "todense"):
            raise InputTypeError(
                f"{name} is a sparse matrix, and must be dense here. Pass its .todense(), or write "
                "the cost for jaxgd.minimize, which keeps it sparse."
            )
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise InputError(f"{name} has rows of unequal lengths.") from error
        if value.dtype == object:
            value = _from_objects(value, name)
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    kind = value.dtype.kind
    if kind == "c":
        raise InputTypeError(f"{name} is complex. Pass its real and imaginary parts separately.")
    if value.dtype.names:
        raise InputTypeError(f"{name} is a structured array. Pass its fields one by one.")
    if kind in "SUT":
        raise InputTypeError(f"{name} holds text. Convert it to numbers first.")
    if kind in "mM":
        raise InputTypeError(
            f"{name} holds dates or durations. Convert them to numbers in a unit that you choose, "
            "such as (t - t[0]) / np.timedelta64(1, 's')."
        )
    if kind == "f" and (value.dtype.itemsize > 8 or not value.dtype.isnative):
        value = value.astype(f"f{min(value.dtype.itemsize, 8)}")
    if kind == "f" and value.dtype.itemsize > default_float().itemsize:
        refuse_lost_digits(value, name)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def in_jax_dtype(array: Array, name: str) -> Array:
    """The array as JAX will hold it, which differs only if 64-bit mode is off."""
    if not isinstance(array, np.ndarray) or array.dtype.itemsize <= default_float().itemsize:
        return array
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    return narrow if array.dtype.kind in "fc" or (narrow == array).all() else to_floats(array, name)


def refuse_lost_digits(array: Array, name: str) -> None:
    """With 64-bit mode off, refuses numbers whose differences float32 would round away."""
    if not isinstance(array, np.ndarray) or not array.size:
        return
    with np.errstate(all="ignore"):
        exact = np.where(np.isfinite(array), array, np.nan).reshape(*array.shape[:1] or (1,), -1)
        error = np.fmax.reduce(abs(exact - exact.astype(np.float32)))
        spread = np.fmax.reduce(exact) - np.fmin.reduce(exact)
        is_lost = error > KEPT_DIGITS * np.where(spread > 0, spread, np.fmax.reduce(abs(exact)))
    if is_lost.any():
        column = int(is_lost.argmax())
        raise InputError(
            f"{name} would lose its digits in float32, since JAX's 64-bit mode is off: values near "
            f"{np.nanmax(exact[:, column]):.9g} that span {spread[column]:.3g} would move by up to "
            f"{error[column]:.3g}. Subtract an offset or rescale first, or unset JAX_ENABLE_X64."
        )


def to_floats(value: Any, name: str, masked_as_nan: bool = False) -> Array:
    """Like `to_array`, with integers as the default float and half precision as float32."""
    array = to_array(value, name, masked_as_nan)
    if array.dtype == default_float():
        return array
    if not jnp.issubdtype(array.dtype, jnp.floating):
        if default_float() == np.float32:
            refuse_lost_digits(array, name)
        return array.astype(default_float())
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(array.dtype, jnp.float32))
    return array if array.dtype == dtype else array.astype(dtype)


def _unmasked(array: np.ma.MaskedArray, name: str, as_nan: bool) -> np.ndarray:
    if not np.ma.is_masked(array):
        return array.data
    if as_nan:
        return np.where(array.mask, np.nan, array.data)
    row = np.argwhere(np.atleast_1d(array.mask))[0, 0]
    raise InputError(
        f"{name} has masked values, the first in row {row}, and JAX would use them as if they were "
        "not masked. Drop those rows from every array, or pass the mask as an argument of its own."
    )


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Nullable columns, huge integers and decimals arrive as Python objects."""

    def as_number(item: Any) -> Any:
        if item is None or type(item).__name__ == "NAType":
            return math.nan
        if isinstance(item, complex | str | np.generic | bool):
            return item
        if isinstance(item, int) and abs(item) < 2**63:
            return item
        if hasattr(item, "__float__"):
            return float(item)
        raise InputTypeError(f"{name} must hold numbers, but holds a {type(item).__name__}.")

    return np.array([as_number(item) for item in array.flat]).reshape(array.shape)


def refuse_misaligned(named: dict[str, Any]) -> None:
    """For values whose rows are paired. pandas pairs them by label and JAX by position."""
    first: dict[int, tuple[str, Any]] = {}
    for name, index in _indexes(named):
        other_name, other = first.setdefault(len(index), (name, index))
        if not index.equals(other):
            raise misaligned(other_name, other, name, index)


def refuse_misaligned_attributes(named: dict[str, Any]) -> None:
    """For series that objects of the user's hold, which get no stand-ins to follow their labels.

    Sets of rows that share no label, as for training and testing, are taken never to meet.
    """
    held = {
        f"{name}.{key}": part
        for name, value in named.items()
        if not callable(value) and not isinstance(value, jax.Array | types.ModuleType)
        if not hasattr(value, "index")
        for key, part in getattr(value, "__dict__", {}).items()
        if hasattr(part, "index")
    }
    pairs = itertools.product(_indexes(held), _indexes(named | held)) if held else ()
    for (name, index), (other_name, other) in pairs:
        if len(index) == len(other) and not index.equals(other) and index.isin(other).any():
            raise misaligned(name, index, other_name, other)


def misaligned(name: str, index: Any, other_name: str, other: Any, where: str = "") -> InputError:
    is_shuffled = index.isin(other).all()
    how = "the same row labels in different orders" if is_shuffled else "different row labels"
    return InputError(
        f"{name} and {other_name} have {how}{where}. Align them with .reindex or .align, or pass "
        ".to_numpy() to pair the rows by position."
    )


def _indexes(named: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in named.items():
        if hasattr(getattr(value, "index", None), "equals"):
            yield name, value.index
        elif isinstance(value, dict):
            yield from _indexes({f"{name}[{key!r}]": part for key, part in value.items()})
        elif isinstance(value, list | tuple) and not is_number_list(value):
            yield from _indexes({f"{name}[{i}]": part for i, part in enumerate(value)})


def first_not_finite(array: Array) -> tuple[int, ...] | None:
    """The index of the first NaN or infinity. A sparse matrix is checked when it is used."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or hasattr(array, "todense"):
        return None
    xp = namespace(array)
    finite = xp.isfinite(array)
    if finite.all():
        return None
    return tuple(map(int, np.unravel_index(int(xp.argmin(finite)), array.shape)))


def positive_number(value: Any, name: str) -> float:
    if isinstance(value, bool | str) or np.ndim(value) or not hasattr(value, "__float__"):
        raise InputTypeError(f"{name} must be a number, not {value!r}.")
    if np.iscomplexobj(value) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """An integer, which may be written as a float such as 1e5."""
    if isinstance(value, bool | str | complex) or np.ndim(value) or not hasattr(value, "__int__"):
        raise InputTypeError(f"{name} must be a whole number, not {value!r}.")
    if not math.isfinite(value) or value != int(value) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
