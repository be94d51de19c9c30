"""A model beside its data, whether it comes from a fit or from the parameters of a descent."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.plot import canvas, thinning
from jaxgd.results import Fit, Interval, trees
from jaxgd.results.run import bound_note
from jaxgd.results.table import with_error
from jaxgd.results.trees import PyTree

CURVE_POINTS = 600  # about one to each column of pixels
AGREEMENT = 1e-4  # of the largest value: well above float32's rounding


class Prediction(NamedTuple):
    """`y`, `sigma` and `fitted` are flat. `predict` and `band` take anything shaped like `x`."""

    x: Any
    y: np.ndarray
    sigma: np.ndarray | None
    fitted: np.ndarray
    predict: Callable[[Any], Any]
    band: Callable[[Any], Interval] | None = None

    def predictor(self) -> tuple[str, np.ndarray] | None:
        """The name and values of the predictor, if there is just one, with a value for each y."""
        names, leaves, _ = trees.flatten(self.x)
        if len(leaves) != 1 or np.shape(leaves[0]) not in ((self.y.size,), (self.y.size, 1)):
            return None
        name = names[0] if isinstance(self.x, dict) else "x"
        return name, np.asarray(leaves[0], float).ravel()

    def curve(self, along: np.ndarray) -> tuple[np.ndarray, np.ndarray, Interval | None]:
        """Rising values of the lone predictor, the model at each, and its band.

        A model that holds only at the data, as one that indexes or sums them, is drawn there.
        """
        some = np.linspace(0, len(along) - 1, min(len(along), CURVE_POINTS), dtype=int)
        between = np.linspace(np.nanmin(along), np.nanmax(along), CURVE_POINTS)
        points = np.concatenate([between, along[some]])
        _, (leaf,), treedef = trees.flatten(self.x)
        x = treedef.unflatten([points.reshape(-1, *np.shape(leaf)[1:])])
        values = self._between(x, points.size, some)
        if values is None:
            x, points, values = self.x, along, self.fitted
        order = np.argsort(points)
        order = order[thinning.outline(values[order])]
        band = self.band and Interval(*(np.ravel(edge)[order] for edge in self.band(x)))
        return points[order], values[order], band

    def _between(self, x: Any, count: int, some: np.ndarray) -> np.ndarray | None:
        """The model at `x`, if it gives the fitted values at the data that `x` ends with."""
        try:
            values = np.broadcast_to(np.ravel(self.predict(x)), count)
        except (TypeError, ValueError, IndexError):
            return None
        known = self.fitted[some]
        slack = AGREEMENT * np.abs(known[np.isfinite(known)]).max(initial=0)
        return values if np.allclose(values[-len(some) :], known, 0, slack, True) else None


def of_fit(fit: Fit, level: float | None) -> Prediction:
    """The fit, with a confidence band at `level`."""
    y = np.asarray(fit.y, float).ravel()
    sigma = None if fit.sigma is None else np.broadcast_to(np.ravel(fit.sigma), y.shape)
    band = None if level is None else lambda x: fit.confidence_band(x, level)
    return Prediction(fit.x, y, sigma, y - np.asarray(fit.residuals).ravel(), fit.predict, band)


def of_model(model: Any, params: PyTree, x: Any, y: Any) -> Prediction:
    """`model` at `params`, called as `fit` calls one."""
    if not callable(model) or x is None or y is None:
        raise InputTypeError(
            "A run or a grid knows only its cost. To draw its model, pass model=, x= and y=, "
            "where model(x, **params) predicts y."
        )

    predict = functools.partial(trees.call_model, model, params=params)
    is_table, x, y = hasattr(x, "columns"), _read_x(x), _numbers(y, "y").astype(float).ravel()
    try:
        fitted = predict(x)
    except (TypeError, KeyError):
        if not is_table:
            raise
        x = np.column_stack(list(x.values())) if len(x) > 1 else next(iter(x.values()))
        fitted = predict(x)
    fitted = np.asarray(fitted, float).ravel()
    if not y.size or fitted.size not in (1, y.size):
        raise InputError(f"The model gives {fitted.size:,} values at x, but y has {y.size:,}.")
    return Prediction(x, y, None, np.broadcast_to(fitted, y.shape), predict)


def _read_x(x: Any) -> Any:
    if isinstance(x, dict) or hasattr(x, "columns"):
        return {key: _numbers(x[key], f"x[{key!r}]") for key in getattr(x, "columns", x)}
    if isinstance(x, tuple) and x and np.ndim(x[0]):
        return tuple(_numbers(part, "x") for part in x)
    return _numbers(x, "x")


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputTypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def captions(result: Any) -> list[str]:
    """A line for each of the first parameters, with its error if `result` is a fit."""
    values = itertools.islice(trees.entries(result.params), canvas.MAX_LISTED)
    if isinstance(result, Fit):
        columns = zip(result.names, values, trees.entries(result.stderr))
        lines = [_estimate(result, name, value, error) for name, (_, value), (_, error) in columns]
    else:
        lines = [f"{name} = {float(value):.5g}" for name, value in values]
    left_out = trees.size(result.params) - len(lines)
    return lines + [f"({left_out:,} more)"] * bool(left_out)


def _estimate(fit: Fit, name: str, value: Any, error: Any) -> str:
    side = fit.at_bounds.get(name)
    if remark := "undetermined" if name in fit.undetermined else bound_note(side):
        return f"{name} = {float(value):.5g} ({remark})"
    return f"{name} = {' ± '.join(with_error(float(value), float(error)))}"
