"""How a model is called with its parameters, at the time of a fit and afterwards."""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, unknown_name
from jaxgd.fitting.reading.predictors import (
    as_arrays,
    flattened,
    in_form_of,
    is_column,
    map_in_order,
)
from jaxgd.inputs.arrays import Array, refuse_misaligned
from jaxgd.inputs.data import Columns
from jaxgd.inputs.layout import Layout, read_start
from jaxgd.problem.bounds import Bounds, read_bounds
from jaxgd.program.frozen import Fingerprint, Frozen
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.program import Traced
from jaxgd.program.tracing import Trace, require_callable, trace_user, unjitted
from jaxgd.results import trees
from jaxgd.results.trees import PyTree

NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Model:
    """`layout` is that of the function's own arguments, and `shown` that of the user's results.

    A part that is `numeric` may be called at `start`, and only within `box`. The fields after
    `guessed` are found by the first trace.
    """

    function: Callable[..., Any]
    layout: Layout
    shown: Layout
    start: np.ndarray | None = None
    box: Bounds | None = None
    guessed: tuple[int, ...] = ()  # the entries for which the user gave neither start nor default
    columns: tuple[Any, ...] | None = None  # the names of those of x, if it takes them by position
    flattens: bool = False  # it needs an (n, 1) x as a vector
    gives_column: bool = False  # its values are (n, 1), for a y of n

    def __call__(self, params: PyTree, x: Any) -> Array:
        value = trees.call_model(unjitted(self.function, x), x, params)
        if value is None:
            raise CostError("The model returns None. Is its `return` missing?")
        return jnp.asarray(value)

    @property
    def reads(self) -> Callable[..., Any]:
        """All that a call depends on, so that the trace of a pure function can be kept."""
        return self.function

    def trace(self, x: Any, swappable: bool = False) -> Trace:
        """The predictions at an x that has been read, as a function of the parameters' leaves."""
        return self._traced(self, x, swappable)

    def _traced(self, function: Callable[..., Any], x: Any, swappable: bool = False) -> Trace:
        given = function, self.layout, (self._handed(x),), ["x"], "model", swappable
        return trace_user(*given, start=self.start, bounds=self.box)

    def _handed(self, x: Any) -> Any:
        if isinstance(x, Columns) and self.columns is not None:
            return flattened(np.column_stack(list(x.values())))
        return map_in_order(flattened, x) if self.flattens else x

    def plain(self, x: Any) -> Any:
        """With arrays for its series and frames, as a model that takes each point alone allows."""
        return as_arrays(x, self.columns is not None)

    def at(self, x: Any) -> Traced:
        """Like `trace`, with the checks that a fit makes, and with values in the form of y."""

        def prediction(params: PyTree, x: Any) -> Array:
            value = self(params, x)
            if not value.ndim and (is_column(x) or len(getattr(x, "shape", ())) == 1):
                return jnp.broadcast_to(value, len(x))
            return value[..., 0] if self.gives_column and value.shape[-1:] == (1,) else value

        function = self._traced(prediction, x).function
        refuse_out_of_range(function)
        return function


class KeptModel:
    """A model as it was when it gave the trace `predictions` at `x`, which nothing may write to."""

    def __init__(self, model: Model, x: Any, predictions: Trace) -> None:
        self._model, self._x = replace(model, function=Frozen(model.function)), x
        self._fingerprint = Fingerprint(predictions)

    def restored(self) -> Model:
        """Raises if something that the model reads has changed, and could not be kept."""
        self._fingerprint.require_same(self._model.trace(self._x), "model")
        return self._model

    def read(self, x: Any) -> Any:
        """New data from the user."""
        refuse_misaligned({"x": x})
        return in_form_of(self._x, x, self._model.columns)


def read_model(
    function: Callable[..., Any], start: Any, bounds: Any = None
) -> tuple[Model, np.ndarray]:
    """Without a start, each parameter starts at its default, or at 1, if `bounds` allow that."""
    require_callable(function, "model", "model(x, a, b)")
    signature = _parameters(function)
    guessed: tuple[int, ...] = ()
    if start is not None:
        shown, x = read_start(start)
    elif signature:
        defaults = {
            name: 1.0 if value is NO_DEFAULT else value for name, value in signature.items()
        }
        shown, x = read_start(defaults)
        x = _inside(x, read_bounds(bounds, shown))
        bare = {name for name, value in signature.items() if value is NO_DEFAULT}
        guessed = tuple(i for name, i in zip(shown.leaf_names, shown.offsets) if name in bare)
    else:
        raise InputError("The model's signature names no parameters, so give a start.")
    if shown.treedef.num_nodes == 1 and len(shown.shapes[0]) == 1:
        layout = _scalars(x.size, x.dtype)
        return _within(_named_in_order(function, layout, shown, signature), x, bounds), x
    params = shown.result(x)
    if isinstance(params, dict):
        _check_names(params, signature)
        return _within(Model(function, shown, shown, guessed=guessed), x, bounds), x
    parts = params if isinstance(params, list | tuple) else [params]
    layout, _ = read_start([np.asarray(part) for part in parts])
    return _within(_named_in_order(function, layout, shown, signature), x, bounds), x


@functools.lru_cache(maxsize=64)
def _scalars(size: int, dtype: np.dtype) -> Layout:
    """Each entry of a vector is an argument of its own."""
    return read_start([np.zeros((), dtype)] * size)[0]


def _named_in_order(
    function: Callable[..., Any], layout: Layout, shown: Layout, signature: dict[str, Any]
) -> Model:
    if len(signature) >= layout.treedef.num_nodes - 1 == layout.size:
        names = tuple(signature)[: layout.size]
        layout, shown = replace(layout, leaf_names=names), replace(shown, labels=names)
    return Model(function, layout, shown)


def _within(model: Model, start: np.ndarray, bounds: Any) -> Model:
    box = read_bounds(bounds, model.shown)
    return replace(model, start=start if box is None else box.clip(start), box=box)


def _inside(x: np.ndarray, box: Bounds | None) -> np.ndarray:
    """Entries outside the box go to its middle, or well clear of its only end."""
    if box is None:
        return x
    end = box.clip(x)
    width = box.high - box.low
    inward = np.where(np.isfinite(width), width / 2, np.maximum(np.abs(end), 1))
    return end + np.sign(end - x) * inward


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """The default of each after x, by name; or nothing, if it takes *args or **kwargs."""
    is_simple = type(function) is types.FunctionType and not vars(function)
    if is_simple and not (function.__defaults__ or function.__kwdefaults__):
        return _without_defaults(function.__code__)
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return {}
    is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return {} if is_open else {p.name: p.default for p in parameters}


def _without_defaults(code: types.CodeType) -> dict[str, Any]:
    """The usual case, in a tenth of the time that `inspect` takes."""
    is_open = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = () if is_open else code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return dict.fromkeys(names, NO_DEFAULT)


def _check_names(start: dict[Any, Any], signature: dict[str, Any]) -> None:
    if signature and (extra := [name for name in start if name not in signature]):
        raise unknown_name(
            "The model is called as model(x, **start), but its parameter", extra[0], signature
        )
    if missing := [n for n, value in signature.items() if value is NO_DEFAULT and n not in start]:
        raise InputError(f"start gives no value for the model's parameter {missing[0]!r}.")
