"""A model beside its data, whether it comes from a fit or from the parameters of a descent."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.reading.observations import aligned
from jaxgd.fitting.reading.predictors import name_of, rows_of
from jaxgd.plot import canvas, thinning
from jaxgd.problem.least_squares import half_deviances
from jaxgd.results import Fit, Interval, trees
from jaxgd.results.run import bound_note
from jaxgd.results.table import with_error
from jaxgd.results.trees import PyTree

CURVE_POINTS = 600  # about one to each column of pixels
MAX_SERIES = 100  # groups that are drawn; more only hide each other
AGREEMENT = 1e-4  # of the largest value: well above float32's rounding


class Prediction(NamedTuple):
    """One series. Its arrays are flat, and `predict` and `band` take anything shaped like `x`."""

    x: Any
    y: np.ndarray
    sigma: np.ndarray | None
    fitted: np.ndarray
    predict: Callable[[Any], Any]
    band: Callable[[Any], Interval] | None = None
    along: tuple[str, np.ndarray] | None = None  # as `predictor` gives
    sigma_x: np.ndarray | None = None
    pulls: np.ndarray | None = None  # the residuals over their noise
    label: str | None = None

    @property
    def left(self) -> np.ndarray:
        return self.y - self.fitted if self.pulls is None else self.pulls

    @property
    def left_name(self) -> str:
        return "residual" if self.pulls is None else "residual\n/ sigma"

    def predictor(self) -> tuple[str, np.ndarray] | None:
        """The name and values of the predictor, if there is just one, with a value for each y."""
        return self.along

    def curve(self, along: np.ndarray) -> tuple[np.ndarray, np.ndarray, Interval | None]:
        """Rising values of the lone predictor, the model at each, and its band.

        A model that holds only at the data, as one that sums or convolves them, is drawn there.
        """
        some = np.linspace(0, len(along) - 1, min(len(along), CURVE_POINTS), dtype=int)
        points = np.union1d(along[some], _spanning(along))  # in order, as an ODE solver needs
        _, (leaf,), treedef = trees.flatten(self.x)
        x = treedef.unflatten([points.reshape(-1, *[1] * (np.ndim(leaf) > 1))])
        values = self._between(x, points.searchsorted(along[some]), points.size, self.fitted[some])
        if values is None:
            x, points, values = None, along, self.fitted
        order = np.argsort(points)
        order = order[thinning.outline(values[order])]
        band = self.band and Interval(*(np.ravel(edge)[order] for edge in self.band(x)))
        return points[order], values[order], band

    def _between(self, x: Any, at: np.ndarray, count: int, known: np.ndarray) -> np.ndarray | None:
        """The model at `x`, if it gives the `known` values `at` those places."""
        try:
            values = np.broadcast_to(np.ravel(self.predict(x)), count)
        except (TypeError, ValueError, IndexError):
            return None
        slack = AGREEMENT * np.abs(known[np.isfinite(known)]).max(initial=0)
        is_known = ~np.isnan(known)
        return values if np.allclose(values[at][is_known], known[is_known], 0, slack) else None


def _spanning(along: np.ndarray) -> np.ndarray:
    """Points that make a smooth curve on a linear axis, and on a logarithmic one."""
    points, positive = (
        np.linspace(np.nanmin(along), np.nanmax(along), CURVE_POINTS),
        along[along > 0],
    )
    if not positive.size or points[0] < 0:
        return points
    return np.append(points, np.geomspace(positive.min(), positive.max(), CURVE_POINTS))


def lone_predictor(
    x: Any, shape: tuple[int, ...], name: str | None
) -> tuple[str, np.ndarray] | None:
    """Its name, and its value for each of a y of this `shape`, which may have replicates."""
    names, leaves, _ = trees.flatten(x)
    if len(leaves) != 1 or np.shape(leaves[0])[1:] not in ((), (1,)) or not np.ndim(leaves[0]):
        return None
    values = np.asarray(leaves[0])
    if values.dtype.kind not in "biuf" or len(values) not in shape:
        return None
    axes = [len(values) if axis == shape.index(len(values)) else 1 for axis in range(len(shape))]
    if columns := list(getattr(x, "columns", ())):
        name = str(columns[0])
    name = name or (names[0] if isinstance(x, dict) else "x")
    return name, np.broadcast_to(values.astype(float).reshape(axes), shape).ravel()


def of_fit(fit: Fit, level: float | None) -> list[Prediction]:
    """A series for each group and each part of a complex y, with a confidence band at `level`."""
    if level is not None:
        fit.spread.reach(level)  # refuses a bad one before anything is drawn
    parts = {"real": np.real, "imaginary": np.imag} if np.iscomplexobj(fit.y) else {None: np.real}
    groups, found = fit.model.groups, []
    for i, label in enumerate([None] if groups is None else groups.labels.tolist()[:MAX_SERIES]):
        for kind, part in parts.items():
            rows = slice(None) if groups is None else groups.rows(i)
            name = ", ".join(str(word) for word in (label, kind) if word is not None)
            found.append(_series(fit, rows, label, part, level)._replace(label=name))
    return found


def _series(fit: Fit, rows: Any, by: Any, part: Any, level: float | None) -> Prediction:
    """The real or imaginary `part` of some `rows`, which are those of any group `by`."""
    data = fit.model.data

    def flat(array: Any) -> np.ndarray:
        return part(np.broadcast_to(np.asarray(array), data.y.shape)[rows]).ravel()

    def band(x: Any) -> Interval:
        """At `x`, or else at the data."""
        if x is not None:
            return Interval(*map(part, fit.confidence_band(x, level or 0, by)))
        own = fit.x if by is None else rows_of(fit.x, rows, len(data.y))
        return Interval(*(_like_y(end, fit, rows) for end in band(own)))

    y, left, sigma = flat(data.y), flat(fit.residuals), data.noise.deviations(data.sigma)
    bars = None if sigma is None else flat(sigma) * _scatter(fit)
    pulls, in_x = None if bars is None else left / bars, None
    if data.sigma_x is not None:
        pulls = flat(fit.model.distances) / _scatter(fit)
        in_x = flat(data.sigma_x[:, 0]) * _scatter(fit)
    if fit.model.is_counts:  # the roots of the deviances, which are nearly normal at low counts
        deviances = 2 * half_deviances(y - left, y)
        bars, pulls = np.sqrt(y), np.copysign(np.sqrt(deviances.clip(0)), left)
    if (along := lone_predictor(fit.x, data.shape, data.names[0])) is not None:
        along = along[0], _like_y(along[1].reshape(data.shape)[rows], fit, rows).ravel()
    curves = lambda x: part(fit.predict(x, by)), None if level is None else band
    return Prediction(fit.x, y, bars, y - left, *curves, along, in_x, pulls)


def _scatter(fit: Fit) -> float:
    """The factor that takes relative sigmas to the noise, if the residuals can tell it."""
    return fit.scatter if 0 < fit.scatter < np.inf else 1


def _like_y(values: np.ndarray, fit: Fit, rows: Any) -> np.ndarray:
    """Values at the data's x, with one for each point that was fitted."""
    data = fit.model.data
    shape = data.shape if data.picked is not None else data.y[rows].shape
    spread = np.broadcast_to(
        np.reshape(values, aligned(np.shape(values), shape, "The model") or ()), shape
    )
    return spread if data.picked is None else spread[data.picked]


def of_model(model: Any, params: PyTree, x: Any, y: Any) -> Prediction:
    """`model` at `params`, called as `fit` calls one."""
    if not callable(model) or x is None or y is None:
        raise InputTypeError(
            "A run or a grid knows only its cost. To draw its model, pass model=, x= and y=, "
            "where model(x, **params) predicts y."
        )

    predict = functools.partial(trees.call_model, model, params=params)
    name = name_of(x)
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
    along = lone_predictor(x, y.shape, name)
    return Prediction(x, y, None, np.broadcast_to(fitted, y.shape), predict, along=along)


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
    if isinstance(result, Fit):
        count, entries = canvas.MAX_LISTED, result.model.entries
        if entries is not None and len(entries) > 1:  # only those that the groups share
            count = min(count, int((entries[0] == entries[1]).sum()))
        columns = zip(result.names[:count], result.spread.x, result.spread.stderr())
        lines = [_estimate(result, *row) for row in columns]
    else:
        values = itertools.islice(trees.entries(result.params), canvas.MAX_LISTED)
        lines = [f"{name} = {float(value):.5g}" for name, value in values]
    left_out = trees.size(result.params) - len(lines)
    return lines + [f"({left_out:,} more)"] * bool(left_out)


def _estimate(fit: Fit, name: str, value: Any, error: Any) -> str:
    side = fit.at_bounds.get(name)
    if remark := "undetermined" if name in fit.undetermined else bound_note(side):
        return f"{name} = {float(value):.5g} ({remark})"
    return f"{name} = {' ± '.join(with_error(float(value), float(error)))}"
