"""`regress`: linear regression, as a fit of a model that is proved linear."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.fit import Options, converged, fit_model
from jaxgd.fitting.model import Model
from jaxgd.fitting.observations import read_observations, read_values
from jaxgd.problem.arrays import Array, is_table, to_array
from jaxgd.problem.data import Columns
from jaxgd.problem.layout import read_start
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fit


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
    x, names = _read_predictors(x)
    y = read_values(y, "y")
    rows = {len(leaf) for leaf in jax.tree.leaves(x)}
    if y.ndim != 1 or rows != {len(y)}:
        raise InputError(
            f"x has {' and '.join(map(str, sorted(rows)))} rows, but y has shape {y.shape}. "
            "Give x a row, and y one value, for each observation."
        )
    labels = ["intercept"] * bool(intercept) + names
    if len(set(labels)) < len(labels):
        raise InputError(
            f"The coefficients' names repeat: {labels}. Rename the columns; for a constant column "
            "called 'intercept', pass intercept=False."
        )
    sigma, kept = None, None
    if weights is not None:
        weights = read_values(weights, "weights")
        if weights.shape != y.shape or (weights < 0).any() or not weights.any():
            raise InputError(f"weights must be {len(y)} numbers, none negative and not all 0.")
        if not weights.all():
            kept = weights != 0
            x, y, weights = jax.tree.map(lambda array: array[kept], (x, y, weights))
        sigma = weights**-0.5

    is_single = all(leaf.dtype == np.float32 for leaf in jax.tree.leaves((x, y)))
    zero = np.float32(0) if is_single else 0.0
    shown, start = read_start(dict.fromkeys(labels, zero))
    slopes = np.full(len(names) if len(names) > 1 else (), zero)
    layout, _ = read_start(
        {"intercept": zero, "slopes": slopes} if intercept else {"slopes": slopes}
    )
    model = Model(_line, replace(layout, labels=tuple(labels)), shown)
    options = Options(loss=loss, missing=missing, device=device, centred=bool(intercept))
    result = fit_model(model, start, read_observations(x, y, sigma), options)
    if kept is not None:
        dropped = np.union1d(np.flatnonzero(~kept), np.flatnonzero(kept)[result.dropped])
        result = replace(result, dropped=dropped)
    return converged(result)


def _line(x: Array, slopes: Array, intercept: Array = 0) -> Array:
    if slopes.ndim and np.shape(x)[-1:] != slopes.shape:
        raise InputError(f"x has shape {np.shape(x)}, but the fit has {len(slopes)} columns.")
    return intercept + (x @ slopes if slopes.ndim else x * slopes)


def _read_predictors(x: Any) -> tuple[Any, list[str]]:
    if is_table(x) or isinstance(x, dict):
        keys = list(x.columns if is_table(x) else x)
        if len(set(keys)) < len(keys) or not keys:
            raise InputError(f"x must have columns, each with its own name, not {keys}.")
        columns = Columns({key: to_array(x[key], f"x[{key!r}]", True).ravel() for key in keys})
        names = [key if isinstance(key, str) else f"x{key}" for key in keys]
        return columns, names
    name, array = getattr(x, "name", None), to_array(x, "x", masked_as_nan=True)
    if array.ndim not in (1, 2) or not array.size:
        raise InputTypeError(
            f"x must be a vector or a matrix with rows, not of shape {array.shape}."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        return array, [f"x{i}" for i in range(array.shape[1])]
    return array, [name if name and isinstance(name, str) else "slope"]
