"""A fit to an image, as three pictures: the data, the model and the residual."""

from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxgd.errors import InputTypeError
from jaxgd.plot import canvas, prediction
from jaxgd.results import Fit

NARROWEST = 4  # pixels; fewer rows or columns are more likely a few outputs of one model


def is_image(fit: Fit) -> bool:
    shape = fit.model.data.whole_shape
    return len(shape) == 2 and min(shape) >= NARROWEST and not np.iscomplexobj(fit.y)


def draw(fit: Fit, shown: prediction.Prediction, ax: Any, residuals: bool) -> tuple[Axes, ...]:
    """Data and model share a scale of colours. Pixels that were left out stay blank."""
    axes = _panels(ax, 2 + residuals)
    ends = np.nanmin([shown.y, shown.fitted]), np.nanmax([shown.y, shown.fitted])
    reach = np.nanmax(abs(shown.left)) or 1
    pictures = [
        ("data", shown.y, canvas.COLOUR_MAP, ends),
        ("model" + " (not converged)" * (not fit.converged), shown.fitted, canvas.COLOUR_MAP, ends),
        (shown.left_name.replace("\n", " "), shown.left, "RdBu_r", (-reach, reach)),
    ]
    shape = fit.model.data.whole_shape
    for one, (title, values, colours, (low, high)) in zip(axes, pictures):
        pixels = np.full(shape, np.nan)
        pixels.flat[np.delete(np.arange(pixels.size), fit.dropped)] = values
        aspect: Any = "equal" if max(shape) < 4 * min(shape) else "auto"
        picture = one.imshow(pixels, colours, aspect=aspect, origin="lower", vmin=low, vmax=high)
        one.figure.colorbar(picture, ax=one, location="bottom")
        one.set_title(title)
    for line in prediction.captions(fit):
        canvas.note(axes[-1], line)
    canvas.legend(axes[-1], beside=True)
    return axes


def _panels(ax: Any, count: int) -> tuple[Axes, ...]:
    if ax is None:
        width, height = mpl.rcParams["figure.figsize"]
        size = (count + 0.7) * width / 2, 0.85 * height
        return tuple(plt.figure(figsize=size, layout="constrained").subplots(1, count))
    if isinstance(ax, Axes) and (place := canvas.axes_for(ax).get_subplotspec()) is not None:
        columns = place.subgridspec(1, count)
        ax.set_subplotspec(columns[0])
        return ax, *(ax.figure.add_subplot(columns[i]) for i in range(1, count))
    if not isinstance(ax, list | tuple | np.ndarray) or np.size(ax) != count:
        raise InputTypeError(f"For an image, ax must be one subplot or {count} matplotlib Axes.")
    return tuple(map(canvas.axes_for, np.ravel(ax)))
