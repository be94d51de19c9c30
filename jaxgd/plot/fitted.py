"""`fit`: data, the model through them, and the residuals."""

from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.axes_grid1 import make_axes_locatable

from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.reading.predictors import name_of
from jaxgd.plot import canvas, image, prediction, thinning, tracks
from jaxgd.results import Fit, Fits, Run, Surface

MAX_BARS = 1000  # beyond which error bars merge into a block
SPARSE = 300  # points that leave room for full-size markers
STRIP = 0.3  # the height of the residuals, as a share of the plot above
WITH_LEGEND = 1.25  # times the usual width of a figure, to make room for the parameters


def fit(
    result: Fit | Fits | Run | Surface,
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
        result: A fit, or fits by label. Or a run or a grid, to draw
            `model(x, **result.params)` through `y`.
        ax: A pair of axes, or one, whose lower part then goes to the residuals.
        level: That of a fit's confidence band, or None for no band.
        residuals: False leaves them out.

    Returns the pair of axes, or the one if there are no residuals. With several predictors, the
    data are drawn against the model's values. Each group gets a curve, and an image gets three
    axes: data, model and residual. Relative sigmas are scaled to the scatter about the fit. Of
    points that would hide each other in a large data set, one is drawn.

    >>> import jaxgd
    >>> top, bottom = fit(jaxgd.regress([0, 1, 2, 3], [1, 3, 4, 7]))
    >>> top.get_legend_handles_labels()[1][-1]
    'slope = 1.90 ± 0.26'
    """
    series = _read(result, model, x, y, level)
    predictor = series[0].predictor()
    if isinstance(result, Fit) and not predictor and len(series) == 1 and image.is_image(result):
        return image.draw(result, series[0], ax, residuals)
    top, bottom = _panels(ax, residuals)
    remark = " (not converged)" * (isinstance(result, Fit | Fits) and not np.all(result.converged))
    if len(series) == 1:
        label = ("model" if predictor else "perfect fit") + remark
        band = canvas.plain(f"{100 * (level or 0):g}% confidence band")
        _draw(
            top, bottom, series[0], {"label": "data"}, {"color": canvas.RED, "label": label}, band
        )
    else:
        for i, shown in enumerate(series):
            line = canvas.line_style(i)
            line["label"] = canvas.plain(shown.label) if len(series) <= canvas.MAX_LISTED else None
            _draw(top, bottom, shown, {"color": line["color"]}, line, None)
    for note in _notes(result, remark if len(series) > 1 else ""):
        canvas.note(top, note)
    y_name = name_of(y) or _y_name(result) or "y"
    top.set_ylabel(canvas.plain(y_name))
    canvas.legend(top, beside=ax is None)
    (bottom or top).set_xlabel(canvas.plain(predictor[0] if predictor else f"fitted {y_name}"))
    if bottom is None:
        return top
    bottom.axhline(0, color=canvas.RED if len(series) == 1 else canvas.GREY, linewidth=1, zorder=3)
    bottom.set_ylabel(series[0].left_name)
    return top, bottom


def _draw(
    top: Axes,
    bottom: Axes | None,
    shown: prediction.Prediction,
    dots: dict[str, Any],
    line: dict[str, Any],
    band_label: str | None,
) -> None:
    if predictor := shown.predictor():
        along = predictor[1]
        points, values, band = shown.curve(along)
    else:
        along, band = shown.fitted, None
        points = values = np.array([np.nanmin(along), np.nanmax(along)])
    scatter(top, along, shown.y, shown.sigma, shown.sigma_x if predictor else None, **dots)
    top.plot(points, tracks.drawable(values), zorder=3, **line)
    if band is not None and np.isfinite(band).all(0).any():
        shade: dict[str, Any] = {
            "color": line["color"],
            "alpha": 0.25,
            "linewidth": 0,
            "zorder": 2.5,
        }
        low, high = map(tracks.drawable, band)
        top.fill_between(points, low, high, **shade, label=band_label)
    if bottom is not None:
        scatter(bottom, along, shown.left, **dots | {"label": None})


def scatter(
    ax: Axes, x: np.ndarray, y: np.ndarray, sigma: Any = None, sigma_x: Any = None, **style: Any
) -> None:
    """Draw data points, smaller as they grow many, with error bars while those can be seen."""
    kept, is_crowded = thinning.distinct(x, y), len(x) > MAX_BARS
    style.setdefault("color", canvas.SKY if is_crowded else canvas.BLUE)
    style["rasterized"] = is_crowded
    bars: dict[str, Any] = {"color": style["color"], "alpha": 0.5, "linewidth": 1, "zorder": 1}
    if sigma is not None and not is_crowded:
        ax.vlines(x, y - sigma, y + sigma, **bars)
    if sigma_x is not None and not is_crowded:
        ax.hlines(y, x - sigma_x, x + sigma_x, **bars)
    size = np.clip(4 * (SPARSE / len(x)) ** 0.25, 2, 4)
    ax.plot(x[kept], tracks.drawable(y[kept]), "o", markersize=size, markeredgewidth=0, **style)


def _read(
    result: Any, model: Any, x: Any, y: Any, level: float | None
) -> list[prediction.Prediction]:
    if isinstance(result, Fits) and result.labels is None:
        raise InputTypeError("plot.fit draws one fit. Choose it by its index, as in fits[0].")
    canvas.require(
        result, Fit | Fits | Run | Surface, "plot.fit takes a fit, a run or a grid search"
    )
    if not isinstance(result, Fit | Fits):
        return [prediction.of_model(model, result.params, x, y)]
    if any(given is not None for given in (model, x, y)):
        raise InputError("A fit carries its own model and data. Leave out model=, x= and y=.")
    if isinstance(result, Fit):
        return prediction.of_fit(result, level)
    if not result.converged.any():
        raise InputError(f"None of the fits converged. The first says: {result.message[0]}")
    fits = result[result.converged][: prediction.MAX_SERIES]
    return [
        shown._replace(label=", ".join(filter(None, (str(label), shown.label))))
        for label, one in zip(fits.labels, fits)
        for shown in prediction.of_fit(one, level)
    ]


def _y_name(result: Any) -> str | None:
    if isinstance(result, Fits):
        return result.source.datasets.row(0).names[1]
    return result.model.data.names[1] if isinstance(result, Fit) else None


def _notes(result: Any, remark: str) -> list[str]:
    """The parameters, and what is not drawn."""
    count = 0 if getattr(result, "labels", None) is None else len(result.labels)
    if isinstance(result, Fits):
        failed = count - int(result.converged.sum())
        notes, count = [f"({failed:,} not converged)"] * bool(failed), count - failed
    else:
        notes = [remark.strip()] * bool(remark) + prediction.captions(result)
    return notes + [f"({prediction.MAX_SERIES} of {count:,} groups)"] * (
        count > prediction.MAX_SERIES
    )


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
