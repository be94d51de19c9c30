"""How a model is called with its parameters, and its evaluation on new data."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, unknown_name
from jaxgd.problem.arrays import Array, is_table
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.data import Columns, numeric_columns, read_arrays
from jaxgd.problem.layout import Layout, read_start
from jaxgd.problem.program import Traced
from jaxgd.problem.tracing import require_callable, trace_user
from jaxgd.results import Derived
from jaxgd.results.fit import Propagator
from jaxgd.results.trees import PyTree


@dataclass(frozen=True)
class Model:
    """`layout` is that of the function's own arguments, and `shown` that of the user's results.

    `columns` are the columns of the data frame that it was fitted to, if it was. `form` is the
    one of `forms(x)` that the function turned out to take.
    """

    function: Callable[..., Any]
    layout: Layout
    shown: Layout
    columns: tuple[Any, ...] | None = None
    form: str = "flat"

    def __call__(self, params: PyTree, x: Any) -> Array:
        value = (
            self.function(x, **params) if isinstance(params, dict) else self.function(x, *params)
        )
        if value is None:
            raise CostError("The model returns None. Is its `return` missing?")
        if jnp.iscomplexobj(value := jnp.asarray(value)):
            raise CostError("The model is complex. Stack its real and imaginary parts, and y's.")
        return value

    def traced(self, x: Any) -> Traced:
        """The model on new data, as a function of the parameters' leaves."""
        x = read_x(x, "x")
        if isinstance(x, Columns) and self.columns is not None:
            if self.form != "columns" and (missing := [c for c in self.columns if c not in x]):
                raise InputError(f"x lacks the column {missing[0]!r}, which the fit used.")
            x = x if self.form == "columns" else Columns({name: x[name] for name in self.columns})
        options = dict(forms(x))
        chosen = options.get(self.form, next(iter(options.values())))

        def prediction(params: PyTree, x: Any) -> Array:
            value = self(params, x)
            is_constant = not value.ndim and self.form == "flat" and np.ndim(x) == 1
            return jnp.broadcast_to(value, np.shape(x)) if is_constant else value

        return trace_user(prediction, self.layout, (chosen,), ["x"], "model").function

    def values(self, params: PyTree, x: Any) -> np.ndarray:
        leaves = self.layout.leaves(self.shown.vector(params, "params"))
        return np.array(run_compiled(_call, self.traced(x), leaves))[()]

    def with_errors(self, propagate: Propagator, x: Any) -> Derived:
        return propagate.through(self.traced(x), self.layout)


def _call(function: Traced, leaves: list[Array]) -> Array:
    return function(*leaves)[0]


def read_model(function: Callable[..., Any], start: Any) -> tuple[Model, np.ndarray]:
    """Without a start, each parameter in the signature starts at its default, or at 1."""
    require_callable(function, "model", "model(x, a, b)")
    signature = _parameters(function)
    if start is None:
        if not signature:
            raise InputError("The model's signature names no parameters, so give a start.")
        start = {p.name: 1.0 if p.default is p.empty else p.default for p in signature}
    shown, x = read_start(start)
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
