"""`regress`: linear regression, as a fit of a model that is proved linear."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.fit import converged
from jaxgd.fitting.model import Model
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.observations import (
    Observations,
    read_observations,
    read_values,
)
from jaxgd.fitting.reading.predictors import flattened, name_of
from jaxgd.fitting.single import fit_model
from jaxgd.fitting.statistics import total_squares
from jaxgd.inputs.arrays import Array, is_table, refuse_misaligned, to_array
from jaxgd.inputs.data import Columns
from jaxgd.inputs.layout import read_start
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fit
from jaxgd.runtime.devices import is_sharded

FAR_FROM_ZERO = 100  # times its range: a column beyond this would cost the fit two digits or more
SAMPLED_ROWS = 256  # enough to tell a column's range to within that
CONSTANT = 1e3  # times eps: the rounding within which columns add up to a constant


def regress(
    x: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    loss: str | None = None,
    missing: str = "raise",
    device: Any = None,
) -> Fit:
    """Regress `y` on `x`: one predictor, or a column for each in a matrix, dict or data frame.

    The parameters are "intercept" and one for each column, by its name. A lone unnamed predictor
    is "slope", and unnamed columns are "x0", "x1"... `weights` are proportional to 1 / variance,
    and a weight of 0 leaves its row out. `loss` and `missing` are as for `fit`.

    >>> {name: round(value, 9) for name, value in regress([0, 1, 2], [1, 3, 5]).params.items()}
    {'intercept': 1.0, 'slope': 2.0}
    """
    refuse_tracers("regress", [x, y])
    refuse_misaligned({"x": x, "y": y, "weights": weights})
    predictors, names = _read_predictors(x)
    data, kept = _read_rows(predictors, y, weights)
    data = replace(data, names=(name_of(x), name_of(y)))
    origin = _origin(data.x) if intercept else None
    model, start = _linear_model(names, bool(intercept), origin, data)
    options = Options(loss=loss, missing=missing, device=device, centred=bool(intercept))
    result = fit_model(model, start, data, options)
    if origin is not None:
        result = _about_zero(result, origin)
    if not intercept and _has_constant(result, model, start, options):
        total = float(total_squares(result.y, None if result.sigma is None else 1 / result.sigma))
        result = replace(result, r_squared=1 - result.chi_square / total if total else np.nan)
    if kept is not None:
        dropped = np.union1d(np.flatnonzero(~kept), np.flatnonzero(kept)[result.dropped])
        result = replace(result, dropped=dropped)
    return converged(result)


def _line(x: Array, slopes: Array, intercept: Array = 0, *, origin: Array = None) -> Array:
    if slopes.ndim and np.shape(x)[-1:] != slopes.shape:
        raise InputError(f"x has shape {np.shape(x)}, but the fit has {len(slopes)} columns.")
    if origin is not None:
        x = x - origin.reshape(slopes.shape)
    return intercept + (x @ slopes if slopes.ndim else x * slopes)


def _linear_model(
    names: list[str], intercept: bool, origin: np.ndarray | None, data: Observations
) -> tuple[Model, np.ndarray]:
    labels = ["intercept"] * intercept + names
    if len(set(labels)) < len(labels):
        raise InputError(
            f"The coefficients' names repeat: {labels}. Rename the columns; for a constant column "
            "called 'intercept', pass intercept=False."
        )
    is_single = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves((data.x, data.y)))
    zero = np.float32(0) if is_single else 0.0
    shown, start = read_start(dict.fromkeys(labels, zero))
    slopes = {"slopes": np.full(len(names) if len(names) > 1 else (), zero)}
    layout, _ = read_start({"intercept": zero} | slopes if intercept else slopes)
    line = functools.partial(_line, origin=origin)
    columns = tuple(data.x) if isinstance(data.x, Columns) else None
    return Model(line, replace(layout, labels=tuple(labels)), shown, columns=columns), start


def _origin(x: Any) -> np.ndarray | None:
    """A value in each column that lies far from zero, as timestamps do, and 0 for the others.

    Subtracting it is exact, and leaves a column that can be told from the intercept's.
    """
    ends = [_ends(leaf) for leaf in jax.tree.leaves(x)]
    low, high = (np.hstack(end) for end in zip(*ends))
    with np.errstate(invalid="ignore"):
        is_far = (high > low) & (FAR_FROM_ZERO * np.subtract(high, low, dtype=float) < abs(low))
    return np.where(is_far, low, 0) if is_far.any() else None


def _ends(array: Array) -> tuple[np.ndarray, np.ndarray]:
    if is_sharded(array):
        return np.asarray(array.min(0)), np.asarray(array.max(0))
    # At even steps, the sample would miss the range of a column that repeats.
    places = np.arange(SAMPLED_ROWS) * (5**0.5 - 1) / 2 % 1
    sample = np.asarray(array[(places * len(array)).astype(int)])
    return np.fmin.reduce(sample), np.fmax.reduce(sample)


def _about_zero(fit: Fit, origin: np.ndarray) -> Fit:
    """The fit with its intercept at x = 0. It still predicts about `origin`, to keep its digits."""
    shift = np.eye(1 + origin.size)
    shift[0, 1:] -= origin
    return replace(fit, **fit.spread.mapped(shift).fields())


def _has_constant(fit: Fit, model: Model, start: np.ndarray, options: Options) -> bool:
    """Whether the columns hold a constant or add up to one, as a full set of dummies does."""
    eps, weights = float(np.finfo(start.dtype).eps), 1 if fit.sigma is None else fit.sigma**-2
    offset, size = abs((weights * fit.residuals).sum()), (weights * abs(fit.y)).sum()
    if options.loss is None and offset > eps**0.5 * size:  # a constant would have taken that up
        return False
    ones = read_observations(fit.x, fit.y * 0 + 1, None)
    misfit = fit_model(model, start, ones, replace(options, loss=None)).chi_square
    return misfit < fit.y.size * (CONSTANT * eps) ** 2


def _read_rows(x: Any, y: Any, weights: Any) -> tuple[Observations, np.ndarray | None]:
    """The observations, and which rows they are if a weight of 0 leaves some out."""
    given, y = y, read_values(y, "y")
    given = given if isinstance(given, jax.Array) else y  # only JAX's says where to run
    rows = {len(leaf) for leaf in jax.tree.leaves(x)}
    if y.dtype.kind == "c":
        raise InputTypeError("y is complex. Regress its two parts one by one, or use jaxgd.fit.")
    if y.ndim != 1 or rows != {len(y)}:
        raise InputError(
            f"x has {' and '.join(map(str, sorted(rows)))} rows, but y has shape {y.shape}. "
            "Give x a row, and y one value, for each observation."
        )
    if weights is None:
        return read_observations(x, given, None), None
    weights = read_values(weights, "weights")
    if weights.shape != y.shape or (weights < 0).any() or not weights.any():
        raise InputError(f"weights must be {len(y)} numbers, none negative and not all 0.")
    kept = None if weights.all() else weights != 0
    if kept is not None:
        x, given, weights = jax.tree.map(lambda array: array[kept], (x, y, weights))
    return read_observations(x, given, weights**-0.5), kept


def _read_predictors(x: Any) -> tuple[Any, list[str]]:
    if is_table(x) or isinstance(x, dict):
        keys = list(x.columns if is_table(x) else x)
        if len(set(keys)) < len(keys) or not keys:
            raise InputError(f"x must have columns, each with its own name, not {keys}.")
        columns = Columns({key: to_array(x[key], f"x[{key!r}]", True).ravel() for key in keys})
        names = [key if isinstance(key, str) else f"x{key}" for key in keys]
        return columns, names
    array = to_array(x, "x", masked_as_nan=True)
    if array.ndim not in (1, 2) or not array.size:
        raise InputTypeError(
            f"x must be a vector or a matrix with rows, not of shape {array.shape}."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        return array, [f"x{i}" for i in range(array.shape[1])]
    return flattened(array), [name_of(x) or "slope"]
