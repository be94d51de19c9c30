"""`fit`: data, the model through them, and the residuals."""

from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.axes_grid1 import make_axes_locatable

from jaxgd.errors import InputError, InputTypeError
from jaxgd.plot import canvas, prediction, thinning, tracks
from jaxgd.results import Fit, Fits, Run, Surface

MAX_BARS = 1000  # beyond which error bars merge into a block
SPARSE = 300  # points that leave room for full-size markers
STRIP = 0.3  # the height of the residuals, as a share of the plot above
WITH_LEGEND = 1.25  # times the usual width of a figure, to make room for the parameters


def fit(
    result: Fit | Run | Surface,
    ax: Any = None,
    *,
    model: Callable[..., Any] | None = None,
    x: Any = None,
    y: Any = None,
    level: float | None = 0.95,
    residuals: bool = True,
) -> Any:
    """Draw data with error bars, the model with its band and parameters, and residuals below.

    Args:
        result: A fit. Or a run or a grid, to draw `model(x, **result.params)` through `y`.
        ax: A pair of axes, or one, whose lower part then goes to the residuals.
        level: That of a fit's confidence band, or None for no band.
        residuals: False leaves them out.

    Returns the pair of axes, or the one if there are no residuals. With several predictors, the
    data are drawn against the model's values. Of points that would hide each other in a large
    data set, one is drawn.

    >>> import jaxgd
    >>> top, bottom = fit(jaxgd.regress([0, 1, 2, 3], [1, 3, 4, 7]))
    >>> top.get_legend_handles_labels()[1][-1]
    'slope = 1.90 ± 0.26'
    """
    shown = _read(result, model, x, y, level)
    predictor = shown.predictor()
    name, along = predictor or ("fitted y", shown.fitted)
    if predictor:
        points, values, band = shown.curve(along)
    else:
        points = values = np.array([np.nanmin(along), np.nanmax(along)])
        band = None
    top, bottom = _panels(ax, residuals)

    scatter(top, along, shown.y, shown.sigma, label="data")
    label = "model" if predictor else "perfect fit"
    if isinstance(result, Fit) and not result.converged:
        label += " (not converged)"
    top.plot(points, tracks.drawable(values), color=canvas.RED, zorder=3, label=label)
    if band is not None and np.isfinite(band).all(0).any():
        shade: dict[str, Any] = {"color": canvas.RED, "alpha": 0.25, "linewidth": 0, "zorder": 2.5}
        label = canvas.plain(f"{100 * (level or 0):g}% confidence band")
        low, high = map(tracks.drawable, band)
        top.fill_between(points, low, high, **shade, label=label)
    for line in prediction.captions(result):
        canvas.note(top, line)
    top.set_ylabel("y")
    canvas.legend(top, beside=ax is None)
    (bottom or top).set_xlabel(canvas.plain(name))
    if bottom is None:
        return top
    _residuals(bottom, along, shown)
    return top, bottom


def scatter(ax: Axes, x: np.ndarray, y: np.ndarray, sigma: Any = None, **style: Any) -> None:
    """Draw data points, smaller as they grow many, with error bars while those can be seen."""
    if sigma is not None and len(x) <= MAX_BARS:
        ax.vlines(x, y - sigma, y + sigma, color=canvas.BLUE, alpha=0.5, linewidth=1, zorder=1)
    kept, is_crowded = thinning.distinct(x, y), len(x) > MAX_BARS
    size = np.clip(4 * (SPARSE / len(x)) ** 0.25, 2, 4)
    style |= {"color": canvas.SKY if is_crowded else canvas.BLUE, "rasterized": is_crowded}
    ax.plot(x[kept], tracks.drawable(y[kept]), "o", markersize=size, markeredgewidth=0, **style)


def _read(result: Any, model: Any, x: Any, y: Any, level: float | None) -> prediction.Prediction:
    if isinstance(result, Fits):
        raise InputTypeError("plot.fit draws one fit. Choose it by its index, as in fits[0].")
    canvas.require(result, Fit | Run | Surface, "plot.fit takes a fit, a run or a grid search")
    if not isinstance(result, Fit):
        return prediction.of_model(model, result.params, x, y)
    if any(given is not None for given in (model, x, y)):
        raise InputError("A fit carries its own model and data. Leave out model=, x= and y=.")
    return prediction.of_fit(result, level)


def _panels(ax: Any, residuals: bool) -> tuple[Axes, Axes | None]:
    if ax is None:
        width, height = mpl.rcParams["figure.figsize"]
        figure = plt.figure(figsize=(WITH_LEGEND * width, height), layout="constrained")
        if not residuals:
            return figure.add_subplot(), None
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[1, STRIP])
        return top, bottom
    if not residuals:
        return canvas.axes_for(ax), None
    if not isinstance(ax, Axes):
        return canvas.pair_of_axes(ax, "one for the fit and one for its residuals")
    place = canvas.axes_for(ax).get_subplotspec()
    ax.tick_params(labelbottom=False)
    if place is None:  # placed by hand, so there is no grid to divide
        return ax, make_axes_locatable(ax).append_axes("bottom", f"{STRIP:.0%}", 0.1, sharex=ax)
    rows = place.subgridspec(2, 1, height_ratios=[1, STRIP], hspace=0.05)
    ax.set_subplotspec(rows[0])
    return ax, ax.figure.add_subplot(rows[1], sharex=ax)


def _residuals(ax: Axes, along: np.ndarray, shown: prediction.Prediction) -> None:
    left = shown.y - shown.fitted
    scatter(ax, along, left if shown.sigma is None else left / shown.sigma)
    ax.axhline(0, color=canvas.RED, linewidth=1, zorder=3)
    ax.set_ylabel("residual" if shown.sigma is None else "residual\n/ sigma")
