"""How a model is called with its parameters, and its evaluation on new data."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, unknown_name
from jaxgd.fitting.uncertainty import Spread
from jaxgd.inputs.arrays import Array, is_table, to_array
from jaxgd.inputs.data import Columns, numeric_columns, read_arrays
from jaxgd.inputs.layout import Layout, read_start
from jaxgd.problem.bounds import Bounds, read_bounds
from jaxgd.program.program import Traced
from jaxgd.program.tracing import Trace, require_callable, trace_user
from jaxgd.results import Derived, trees
from jaxgd.results.trees import PyTree
from jaxgd.runtime.cache import run_compiled


@dataclass(frozen=True)
class Model:
    """`layout` is that of the function's own arguments, and `shown` that of the user's results.

    `columns` are the names in the data frame or series that it was fitted to, if any. `form` is
    the one of `forms(x)` that the function turned out to take.
    """

    function: Callable[..., Any]
    layout: Layout
    shown: Layout
    columns: tuple[Any, ...] | None = None
    form: str = "flat"

    def __call__(self, params: PyTree, x: Any) -> Array:
        value = trees.call_model(self.function, x, params)
        if value is None:
            raise CostError("The model returns None. Is its `return` missing?")
        if jnp.iscomplexobj(value := jnp.asarray(value)):
            raise CostError("The model is complex. Stack its real and imaginary parts, and y's.")
        return value

    def named_after(self, x: Any) -> "Model":
        """If `x` is a series with a name, new data is matched by that name."""
        name = getattr(x, "name", None)
        is_named = name and isinstance(name, str) and not is_table(x) and np.ndim(x) == 1
        return replace(self, columns=(name,)) if is_named else self

    def trace(self, x: Any) -> Trace:
        """The model on new data, as a function of the parameters' leaves."""
        x = read_x(x, "x") if self.columns is None else self._by_name(x, self.columns)
        options = dict(forms(x))
        chosen = options.get(self.form, next(iter(options.values())))

        def prediction(params: PyTree, x: Any) -> Array:
            value = self(params, x)
            is_constant = not value.ndim and self.form == "flat" and np.ndim(x) == 1
            return jnp.broadcast_to(value, np.shape(x)) if is_constant else value

        return trace_user(prediction, self.layout, (chosen,), ["x"], "model")

    def values(self, vector: np.ndarray, x: Any) -> np.ndarray:
        leaves = self.layout.leaves(vector)
        return np.array(run_compiled(_call, self.trace(x).function, leaves))[()]

    def _by_name(self, x: Any, columns: tuple[Any, ...]) -> Any:
        if _is_row(x, columns):
            x = dict(x.items())
        if not (is_table(x) or isinstance(x, dict)):
            return read_x(x, "x")
        names = x.columns if is_table(x) else x
        if self.form == "columns":  # the model picks its own, and may not need them all
            if is_table(x):
                return read_x(x, "x")
            columns = tuple(name for name in columns if name in names)
        elif absent := [name for name in columns if name not in names]:
            raise InputError(f"x lacks the column {absent[0]!r}, which the fit used.")
        arrays = [np.ravel(to_array(x[name], f"x[{name!r}]", True)) for name in columns]
        if len(lengths := {len(array) for array in arrays} - {1}) > 1:
            raise InputError(f"The columns of x have unequal lengths: {sorted(lengths)}.")
        return Columns(zip(columns, np.broadcast_arrays(*arrays)))


@dataclass(frozen=True)
class Fitted:
    """A model with the estimate of its own parameters, which need not be those that are shown."""

    model: Model
    spread: Spread

    def values(self, x: Any) -> np.ndarray:
        return self.model.values(self.spread.x, x)

    def with_errors(self, x: Any) -> Derived:
        return self.spread.through(self.model.trace(x).function, self.model.layout)


def _is_row(x: Any, columns: tuple[Any, ...]) -> bool:
    """Whether `x` is a pandas series that is labelled by `columns`, as a row of their frame is."""
    if is_table(x) or not (hasattr(x, "index") and hasattr(x, "items")):
        return False
    if len(columns) == 1:
        return isinstance(columns[0], str) and columns[0] in x.index
    return x.index.inferred_type == "string" or any(name in x.index for name in columns)


def _call(function: Traced, leaves: list[Array]) -> Array:
    return function(*leaves)[0]


def read_model(
    function: Callable[..., Any], start: Any, bounds: Any = None
) -> tuple[Model, np.ndarray]:
    """Without a start, each parameter starts at its default, or at 1, if `bounds` allow that."""
    require_callable(function, "model", "model(x, a, b)")
    signature = _parameters(function)
    if start is not None:
        shown, x = read_start(start)
    elif signature:
        defaults = {p.name: 1.0 if p.default is p.empty else p.default for p in signature}
        shown, x = read_start(defaults)
        x = _inside(x, read_bounds(bounds, shown))
    else:
        raise InputError("The model's signature names no parameters, so give a start.")
    params = shown.result(x)
    if isinstance(params, dict):
        _check_names(params, signature)
        return Model(function, shown, shown), x
    # Each entry of a vector is an argument of its own, named by the signature.
    is_vector = isinstance(params, np.ndarray) and params.ndim == 1
    parts = params if is_vector or isinstance(params, list | tuple) else [params]
    layout, _ = read_start([np.asarray(part) for part in parts])
    if len(signature) >= len(parts) == layout.size:
        names = tuple(parameter.name for parameter in signature[: len(parts)])
        layout, shown = replace(layout, leaf_names=names), replace(shown, labels=names)
    return Model(function, layout, shown), x


def _inside(x: np.ndarray, box: Bounds | None) -> np.ndarray:
    """Entries outside the box go to its middle, or well clear of its only end."""
    if box is None:
        return x
    end = box.clip(x)
    width = box.high - box.low
    inward = np.where(np.isfinite(width), width / 2, np.maximum(np.abs(end), 1))
    return end + np.sign(end - x) * inward


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return (
        [] if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters) else parameters
    )


def _check_names(start: dict[Any, Any], signature: list[inspect.Parameter]) -> None:
    known = [parameter.name for parameter in signature]
    if known and (extra := [name for name in start if name not in known]):
        raise unknown_name(
            "The model is called as model(x, **start), but its parameter", extra[0], known
        )
    if missing := [p.name for p in signature if p.default is p.empty and p.name not in start]:
        raise InputError(f"start gives no value for the model's parameter {missing[0]!r}.")


def read_x(x: Any, name: str) -> Any:
    """The predictors as a pytree of arrays, with masked values as NaN."""
    if is_table(x):
        return numeric_columns(x, name, masked_as_nan=True)
    return read_arrays(x, name)


def forms(x: Any) -> Iterator[tuple[str, Any]]:
    """The ways that a model might expect `x`, likeliest first."""
    if isinstance(x, Columns):
        if x:
            matrix = np.column_stack(list(x.values()))
            yield from forms(matrix)
        yield "columns", x
        return
    is_column = [np.ndim(leaf) == 2 and leaf.shape[1] == 1 for leaf in jax.tree.leaves(x)]
    flat = jax.tree.map(lambda a: a[:, 0] if np.ndim(a) == 2 and a.shape[1] == 1 else a, x)
    yield "flat", flat if any(is_column) else x
    if any(is_column):
        yield "as given", x
