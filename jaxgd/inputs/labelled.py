"""A series or frame that the parameters have gone into, so that its library cannot compute with it.

Only what is written here is allowed, each as pandas and polars define it. Missing values are not
skipped: they make the cost NaN, which is then traced to the data that holds them.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError
from jaxgd.inputs.arrays import Array, misaligned

REDUCTIONS = ("sum", "mean", "min", "max", "prod", "median", "std", "var", "any", "all")
AXES = {"index": 0, "rows": 0, "columns": 1}
AS_FOR_ARRAYS = ("shape", "ndim", "size", "ravel", "reshape", "item", "argmax", "argmin")
ELEMENTWISE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "abs")},
    **{name: getattr(jnp, name) for name in ("exp", "sqrt", "sin", "cos", "tanh", "log1p")},
    "div": operator.truediv,
    "dot": operator.matmul,
    "astype": jnp.astype,
    "copy": jnp.copy,
    "clip": lambda a, lower=None, upper=None: jnp.clip(a, lower, upper),
}


class NotTraceable(CostError):
    """The library would have to compute with a traced value, which may yet be only data."""


def unknown(what: str) -> NotTraceable:
    return NotTraceable(
        f"`{what}` is asked of a pandas or polars object together with the parameters, which only "
        "JAX can compute with. Take the object's .to_numpy() first, and use jax.numpy on that."
    )


@dataclass(frozen=True, eq=False)
class Labelled:
    """`rows` is a pandas index, or None for polars. A series has no `columns`."""

    array: Array
    library: str
    rows: Any
    columns: list[Any]

    @property
    def is_frame(self) -> bool:
        return self.array.ndim == 2

    def labels(self, axis: int) -> Any:
        if self.rows is None:
            return None
        return sys.modules["pandas"].Index(self.columns) if axis else self.rows

    def attribute(self, name: str) -> Any:
        if name in ("values", "to_numpy"):
            return (
                self.array if name == "values" else lambda *a, **k: jnp.asarray(self.array, *a, **k)
            )
        if name in REDUCTIONS:
            if self.library == "polars" and name in ("std", "var"):
                return lambda ddof=1, axis=0, **options: self._reduced(name, 0, ddof, **options)
            return lambda axis=0, **options: self._reduced(name, AXES.get(axis, axis), **options)
        if name in ELEMENTWISE:
            return lambda *a, **k: combine(ELEMENTWISE[name], self, *a, **k)
        if name == "cumsum":
            return lambda axis=0: replace(self, array=jnp.cumsum(self.array, AXES.get(axis, axis)))
        if name == "T" and self.rows is not None:
            flipped = Labelled(self.array.T, self.library, self.labels(1), list(self.rows))
            return flipped if self.is_frame else self
        module = sys.modules[self.library]
        is_theirs = hasattr(module.DataFrame if self.is_frame else module.Series, name)
        if is_theirs and name not in AS_FOR_ARRAYS:
            raise unknown(f".{name}")
        return self.item(name) if name in self.columns else getattr(self.array, name)

    def _reduced(self, name: str, axis: int | None, ddof: int = 1, **options: Any) -> Any:
        if self.is_frame and self.library == "polars":
            raise unknown(f".{name}")
        if name in ("std", "var"):  # both libraries divide by n - 1, where NumPy divides by n
            options["ddof"] = ddof
        result = getattr(jnp, name)(self.array, axis, **options)
        if result.ndim != 1 or axis is None:
            return result
        return Labelled(result, self.library, self.labels(1 - axis % 2), [])

    def item(self, key: Any) -> Any:
        if is_array_key(key):
            return self.array[key]
        if self.is_frame and np.isscalar(key) and key in self.columns:
            return replace(self, array=self.array[:, self.columns.index(key)], columns=[])
        if isinstance(key, jax.core.Tracer):
            is_counted = self.rows is None or _counts_from_zero(self.rows)
            if self.is_frame or not is_counted:
                raise unknown("[...]")
            return (
                Labelled(self.array[key], self.library, None, []) if key.ndim else self.array[key]
            )
        if self.is_frame and not (isinstance(key, slice) or np.asarray(key).dtype == bool):
            raise unknown(f"[{key!r}]")
        if self.rows is None or counts_rows(key, self.rows):
            return self.take(key)
        positions = sys.modules["pandas"].Series(np.arange(len(self.rows)), self.rows)[key]
        return self.take(np.asarray(positions))

    def take(self, positions: Any) -> Any:
        if isinstance(positions, tuple | jax.core.Tracer):
            raise unknown(".iloc[...]")
        positions = positions if isinstance(positions, slice | int) else np.asarray(positions)
        array = self.array[positions]
        if array.ndim == self.array.ndim:
            return replace(
                self, array=array, rows=None if self.rows is None else self.rows[positions]
            )
        return Labelled(array, self.library, self.labels(1), []) if array.ndim else array

    def iterate(self) -> Iterator[Any]:
        if self.is_frame and self.library == "polars":
            raise unknown("for ... in")
        return iter(self.columns if self.is_frame else self.array)


def combine(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """An operator on arrays, of which some are labelled. Labels that meet must be equal."""
    marked = [operand for operand in operands if type(operand) is Labelled]
    arrays = [operand.array if type(operand) is Labelled else operand for operand in operands]
    if function is operator.matmul:
        return _product(operands, jnp.matmul(*arrays))
    widest = max(marked, key=lambda operand: operand.array.ndim, default=None)
    for other in marked:
        if widest is None or other is widest:
            continue
        if other.is_frame != widest.is_frame and widest.library == "polars":
            raise unknown("arithmetic of a frame with a series")
        _require_equal(widest.labels(int(other.is_frame != widest.is_frame)), other.rows)
        if other.is_frame:
            _require_equal(widest.labels(1), other.labels(1))
    result = function(*arrays, **options)
    keeps_labels = widest is not None and np.shape(result) == widest.array.shape
    return replace(widest, array=result) if keeps_labels and widest else result


def _product(operands: tuple[Any, ...], result: Array) -> Any:
    left, right = (operand if type(operand) is Labelled else None for operand in operands)
    if left and right:
        _require_equal(left.labels(int(left.is_frame)), right.rows)
    if left and left.is_frame and left.rows is not None and result.ndim in (1, 2):
        columns = list(range(result.shape[1])) if result.ndim == 2 else []
        return Labelled(result, left.library, left.rows, right.columns if right else columns)
    if right and right.is_frame and right.rows is not None and result.ndim == 1:
        return Labelled(result, right.library, right.labels(1), [])
    return result


def _require_equal(first: Any, second: Any) -> None:
    if first is not None and second is not None and not first.equals(second):
        names = f"The pandas object labelled {_shown(first)}", f"that labelled {_shown(second)}"
        raise misaligned(names[0], first, names[1], second)


def _shown(labels: Any) -> str:
    return f"{labels[:3].tolist()}"[:-1] + (", ...]" if len(labels) > 3 else "]")


def _counts_from_zero(labels: Any) -> bool:
    return labels.equals(sys.modules["pandas"].RangeIndex(len(labels)))


def is_array_key(key: Any) -> bool:
    """Whether `key` is written as for an array, like `[:, 0]`, which pandas gives no meaning."""
    parts = key if type(key) is tuple else (key,)
    if any(part is None or part is Ellipsis for part in parts):
        return True
    return type(key) is tuple and any(isinstance(part, slice) for part in parts)


def counts_rows(key: Any, labels: Any) -> bool:
    """Whether `key` is an integer that cannot be one of `labels`, and so must be a position."""
    if labels is None or not isinstance(key, int | np.integer):
        return False
    if labels.dtype.kind not in "iuf":
        return key not in labels
    return bool(key < 0) and not (labels < 0).any()
