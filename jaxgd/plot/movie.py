"""`animate`: a model settling on its data, beside its path over the cost."""

import base64
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from jaxgd.errors import InputError
from jaxgd.plot import canvas, fitted, grid, landscape, prediction, thinning, tracks
from jaxgd.results import Run, Surface, trees

FRAME_MILLISECONDS = 120  # slow enough to read the step
SIZE = np.array([1.5, 0.85])  # times the usual figure, for two panels side by side


class Movie(FuncAnimation):
    """A matplotlib animation that plays as a GIF when it ends a notebook cell."""

    def __init__(self, figure: Figure, draw: Callable[[int], Any], frames: list[int]) -> None:
        super().__init__(figure, draw, frames, interval=FRAME_MILLISECONDS)
        self.figure = figure

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "descent.gif")
            self.save(path, writer="pillow", dpi=self.figure.dpi)
            data = base64.b64encode(path.read_bytes()).decode()
        plt.close(self.figure)  # or the notebook would show a still of it as well
        return f'<img alt="An animated descent" src="data:image/gif;base64,{data}">'

    def __repr__(self) -> str:
        return "<animated descent>"


def animate(
    run: Run,
    surface: Surface,
    ax: Any = None,
    *,
    model: Callable[..., Any],
    x: Any,
    y: Any,
    axes: Any = None,
    frames: int = 40,
) -> Movie:
    """Animate `model(x, **params)` along `run`, beside the run's path over `surface`.

    Returns a `FuncAnimation`, with its `figure`. It plays in a notebook, and
    `save("descent.gif", writer="pillow")` writes a file. `ax` is a pair, and `axes` is as for
    `surface`. There are at most `frames` frames, closest where the parameters move fastest.
    """
    canvas.require(run, Run, "plot.animate takes one result of minimize")
    canvas.require(frames, int | np.integer, "frames must be a whole number")
    if frames < 2:
        raise InputError(f"frames must be at least 2, for the start and the end, not {frames}.")
    view = grid.view_of(surface, axes)
    steps, series = tracks.param_series(run, view.names)
    costs = np.interp(steps, *tracks.cost_series(run))
    path = [*series, costs][:2]
    last = prediction.of_model(model, run.params, x, y)
    if (predictor := last.predictor()) is None:
        raise InputError("plot.animate draws a curve, so x must have one value for each of y.")
    name, along = predictor

    left, right = _panels(ax)
    fitted.scatter(left, along, last.y)
    left.set(xlabel=canvas.plain(name), ylabel="y", xlim=left.get_xlim(), ylim=left.get_ylim())
    landscape.surface(surface, ax=right, axes=axes)
    (line,) = left.plot([], [], color=canvas.RED, linewidth=2)
    (trail,) = right.plot([], [], color=canvas.RED, linewidth=2, path_effects=landscape.HALO)
    (head,) = right.plot([], [], "o", color=canvas.RED, markeredgecolor="white", zorder=5)
    kept = thinning.outline(*series)

    def draw(index: int) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # the run may be diverging
            now = prediction.of_model(model, _params_at(run, index), last.x, last.y)
            points, values, _ = now.curve(along)
        line.set_data(points, tracks.drawable(values))
        so_far = np.append(kept[kept < index], index)
        trail.set_data(*(tracks.drawable(row[so_far]) for row in path))
        head.set_data(*(tracks.drawable(row[[index]]) for row in path))
        left.set_title(f"step {steps[index]:,}, cost {costs[index]:.5g}")

    draw(int(kept[-1]))
    figure: Any = left.figure.figure
    if ax is None:
        _hold_still(figure, right)
    return Movie(figure, draw, _moments(view, series, kept, frames))


def _panels(ax: Any) -> Any:
    if ax is not None:
        return canvas.pair_of_axes(ax, "one for the model and one for the path")
    size = SIZE * mpl.rcParams["figure.figsize"]
    return plt.figure(figsize=size, layout="constrained").subplots(1, 2)


def _hold_still(figure: Figure, ax: Any) -> None:
    """Place the panels and the legend once, or they would shift from frame to frame."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    legend = ax.get_legend()
    legend.set_loc(tuple(ax.transAxes.inverted().transform(legend.get_window_extent().p0)))


def _params_at(run: Run, index: int) -> Any:
    _, leaves, treedef = trees.flatten(run.history.params)
    if index == len(leaves[0]):
        return run.params
    return treedef.unflatten([leaf[index] for leaf in leaves])


def _moments(view: grid.View, series: list[np.ndarray], kept: np.ndarray, frames: int) -> list[int]:
    """The indices to show, evenly spread in a blend of log time and distance over the grid."""
    if len(kept) <= frames:
        return kept.tolist()
    places = [
        np.clip(np.nan_to_num(values[kept]), axis[0], axis[-1]) / np.ptp(axis)
        for values, axis in zip(series, view.values)
    ]
    distance = np.append(0, np.linalg.norm(np.diff(places), axis=0).cumsum())
    progress = distance / (distance[-1] or 1) + np.log1p(kept) / np.log1p(kept[-1])
    return kept[np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], frames)))].tolist()
