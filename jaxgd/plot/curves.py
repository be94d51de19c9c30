"""`history` and `parameters`: a descent against its steps."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd.errors import InputError
from jaxgd.plot import canvas, thinning, tracks
from jaxgd.results import Run, trees

EARLY = 0.04  # of the step axis: a change made within it looks like a wall
FEW_STEPS = 100  # up to which a linear axis shows each step
LOG_RATIO = 10  # of the highest cost to the lowest, from which a log axis has a decade to label
FEW_DECADES = 300  # a ratio of costs below which powers of ten alone are too few to read by
MAX_TICKS = 8  # as many as a log axis gets
HEADROOM = 3  # times the other runs' range of costs, shown of a run that blew up


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    style: dict[str, Any]


def history(runs: Any, ax: Axes | None = None) -> Axes:
    """Draw cost against step for a run, a list of runs, a dict of runs by label or a sweep.

    Either axis turns logarithmic if a linear one would hide the descent; `ax.set_xscale` and
    `ax.set_yscale` overrule that. A run that diverged leaves through the top rather than flatten
    the others, and the legend names it.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: p**2, 8, method=jaxgd.gradient_descent(0.25), steps=9)
    >>> history(run).get_yscale()
    'log'
    """
    labelled = tracks.read_runs(runs)
    is_own_figure, ax = ax is None, canvas.axes_for(ax)
    styled = tracks.style_runs(ax, labelled, runs)
    curves = [_curve(*tracks.cost_series(run), style) for run, style in styled]
    framed = _in_frame(curves, [run.status not in tracks.BLOWN_UP for run, _ in styled])
    for curve, part in zip(curves, framed):
        # Unlike plot, add_artist leaves the limits alone, so only the part in frame sets them.
        ax.add_artist(Line2D(curve.steps, curve.values, **curve.style))
        ax.update_datalim(np.column_stack([part.steps, part.values]))
    ax.set_yscale(**_cost_scale(framed))
    _tick_costs(ax)
    ax.set_ylabel("cost")
    return _finish(ax, framed, is_own_figure)


def parameters(run: Run, ax: Axes | None = None, *, names: Sequence[str] | None = None) -> Axes:
    """Draw parameters against step: those in `names`, or the first twelve.

    Names are as the run prints them, such as "b0" or "w[2, 0]".
    """
    canvas.require(run, Run, "plot.parameters takes one result of minimize")
    left_out = 0
    if names is None:
        first = itertools.islice(trees.entries(run.params), canvas.MAX_LISTED)
        names = [name for name, _ in first]
        left_out = trees.size(run.params) - len(names)
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("names is empty. Leave it out to draw the first parameters.")
    steps, series = tracks.param_series(run, names)
    curves = [
        _curve(steps, values, {**canvas.line_style(index), "label": canvas.plain(name)})
        for index, (name, values) in enumerate(zip(names, series))
    ]
    is_own_figure, ax = ax is None, canvas.axes_for(ax)
    for curve in curves:
        ax.plot(curve.steps, curve.values, **curve.style)
    if left_out:
        canvas.note(ax, f"({left_out:,} more)")
    sizes = [np.abs(_finite([curve])).max(initial=0) for curve in curves]
    if run.status in tracks.BLOWN_UP:
        sizes += [curve.values[0] for curve in curves]
    if len(curves) <= len(canvas.COLOURS):  # among more, a small one is no cause to bend the axis
        ax.set_yscale(**canvas.signed_scale(_finite(curves), canvas.least_size(sizes)))
    ax.set_ylabel(canvas.plain(names[0]) if len(names) == 1 else "value")
    return _finish(ax, curves, is_own_figure)


def _curve(steps: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> Curve:
    kept = thinning.outline(values)
    dot = {"marker": "o"} if len(kept) == 1 else {}
    return Curve(steps[kept], tracks.drawable(values[kept]), style | dot)


def _finite(curves: list[Curve]) -> np.ndarray:
    values = np.concatenate([curve.values for curve in curves])
    return values[np.isfinite(values)]


def _in_frame(curves: list[Curve], is_sound: list[bool]) -> list[Curve]:
    """The curves, held near the range of the sound ones if there are any."""
    sound = list(itertools.compress(curves, is_sound))
    if not sound or not (values := _finite(sound)).size:
        return curves
    starts = [curve.values[0] for curve in curves]
    low, high = np.nanmin([values.min(), *starts]), np.nanmax([values.max(), *starts])
    ceiling = low + HEADROOM * ((high - low) or abs(high) or 1)
    return [curve._replace(values=np.clip(curve.values, low, ceiling)) for curve in curves]


def _cost_scale(curves: list[Curve]) -> dict[str, Any]:
    costs = _finite(curves)
    low = costs.min(initial=np.inf)
    if low > 0:
        return {"value": "log" if costs.max(initial=0) >= LOG_RATIO * low else "linear"}
    # Costs that only pass through zero are not worth resolving; costs that settle on it are.
    landmarks = costs if low == 0 else [low, *(curve.values[0] for curve in curves)]
    return canvas.signed_scale(costs, canvas.least_size(landmarks))


def _tick_costs(ax: Axes) -> None:
    low, high = ax.dataLim.intervaly
    if ax.get_yscale() == "log" and high < FEW_DECADES * low:
        ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif ax.get_yscale() == "symlog":
        ax.locator_params("y", numticks=MAX_TICKS)


def _is_front_loaded(curve: Curve, ax: Axes, last_step: int) -> bool:
    """Whether half of the curve's height, as drawn, is covered in the first sliver of steps."""
    finite = np.isfinite(curve.values)
    heights = ax.yaxis.get_transform().transform(curve.values[finite])
    early = heights[curve.steps[finite] <= EARLY * last_step]
    return bool(early.size and np.ptp(early) > np.ptp(heights) / 2)


def _finish(ax: Axes, curves: list[Curve], is_own_figure: bool) -> Axes:
    last_step = max(curve.steps[-1] for curve in curves)
    if last_step > FEW_STEPS and any(_is_front_loaded(c, ax, last_step) for c in curves):
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)  # a log axis has no place for step 0
    elif ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    ax.autoscale_view()
    ax.set_xlabel("step")
    is_long = len(ax.get_legend_handles_labels()[0]) > len(canvas.COLOURS)
    canvas.legend(ax, beside=is_own_figure and is_long)
    return ax
