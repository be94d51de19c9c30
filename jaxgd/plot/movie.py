"""`animate`: a model settling on its data, beside its path over the cost."""

import base64
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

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
    run: Any,
    surface: Surface,
    ax: Any = None,
    *,
    model: Callable[..., Any],
    x: Any,
    y: Any,
    axes: Any = None,
    frames: int = 40,
) -> Movie:
    """Animate `model(x, **params)` along `run`, beside its path over `surface`.

    Several runs, given as for `history`, move step for step. One that has ended stays put.
    Returns a `FuncAnimation`, with its `figure`. It plays in a notebook, and
    `save("descent.gif", writer="pillow")` writes a file. `ax` is a pair, and `axes` is as for
    `surface`. There are at most `frames` frames, closest where the parameters move fastest.
    """
    labelled = tracks.read_runs(run)
    canvas.require(frames, int | np.integer, "frames must be a whole number")
    if frames < 2:
        raise InputError(f"frames must be at least 2, for the start and the end, not {frames}.")
    view = grid.view_of(surface, axes)
    trails = [_trail(run, view) for _, run in labelled]
    last = prediction.of_model(model, labelled[0][1].params, x, y)
    if (predictor := last.predictor()) is None:
        raise InputError("plot.animate draws a curve, so x must have one value for each of y.")
    name, along = predictor

    left, right = _panels(ax)
    fitted.scatter(left, along, last.y)
    left.set(xlabel=canvas.plain(name), ylabel="y", xlim=left.get_xlim(), ylim=left.get_ylim())
    landscape.surface(surface, ax=right, axes=axes)
    styles = [style for _, style in tracks.style_runs(right, labelled, run)]
    lines = []
    for style in map(landscape.path_style, styles):
        (line,) = left.plot([], [], color=style["color"], linewidth=2)
        (path,) = right.plot([], [], **style)
        (head,) = right.plot([], [], "o", color=style["color"], mec="white", zorder=5)
        lines.append((line, path, head))
    canvas.legend(right)

    def draw(step: int) -> None:
        for (_, run), trail, (line, path, head) in zip(labelled, trails, lines):
            index = int(np.searchsorted(trail.steps, step, "right")) - 1
            with np.errstate(over="ignore", invalid="ignore"):  # the run may be diverging
                now = prediction.of_model(model, _params_at(run, index), last.x, last.y)
                points, values, _ = now.curve(along)
            line.set_data(points, tracks.drawable(values))
            path.set_data(*trail.rows[:2, np.append(trail.kept[trail.kept < index], index)])
            head.set_data(*trail.rows[:2, [index]])
        cost = "" if trails[1:] else f", cost {trail.rows[-1, index]:.5g}"
        left.set_title(f"step {step:,}{cost}")

    moments = _moments(view, trails, frames)
    draw(moments[-1])
    figure: Any = left.figure.figure
    if ax is None:
        _hold_still(figure, right)
    return Movie(figure, draw, moments)


class _Trail(NamedTuple):
    """`rows` has one for each parameter in view, and one for the cost. `kept` outline them."""

    steps: np.ndarray
    rows: np.ndarray
    kept: np.ndarray


def _trail(run: Run, view: grid.View) -> _Trail:
    steps, series = tracks.param_series(run, view.names)
    costs = np.interp(steps, *tracks.cost_series(run))
    return _Trail(steps, tracks.drawable(np.array([*series, costs])), thinning.outline(*series))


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


def _moments(view: grid.View, trails: list[_Trail], frames: int) -> list[int]:
    """The steps to show, evenly spread in a blend of log time and distance over the grid."""
    steps = np.unique(np.concatenate([trail.steps[trail.kept] for trail in trails]))
    if len(steps) <= frames:
        return steps.tolist()
    progress = np.log1p(steps) / np.log1p(steps[-1])
    for trail in trails:
        places = [
            np.clip(np.nan_to_num(values), axis[0], axis[-1]) / np.ptp(axis)
            for values, axis in zip(trail.rows[:, trail.kept], view.values)
        ]
        distance = np.append(0, np.linalg.norm(np.diff(places), axis=0).cumsum())
        share = distance / (distance[-1] or 1) / len(trails)
        progress += np.interp(steps, trail.steps[trail.kept], share)
    chosen = np.searchsorted(progress, np.linspace(0, progress[-1], frames))
    return steps[np.unique(chosen)].tolist()
