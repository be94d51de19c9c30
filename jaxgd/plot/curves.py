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
from jaxgd.results import trees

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
    _draw(ax, curves, framed)
    ax.set_yscale(**_cost_scale(framed))
    _tick_costs(ax)
    ax.set_ylabel("cost")
    return _finish(ax, framed, is_own_figure)


def parameters(run: Any, ax: Axes | None = None, *, names: Sequence[str] | None = None) -> Axes:
    """Draw parameters against step, for one run or several, given as for `history`.

    `names` are as a run prints them, such as "b0" or "w[2, 0]". By default they are the first
    twelve. With several runs, each has a colour, and each of at most four parameters a dash.
    """
    labelled = tracks.read_runs(run)
    first, is_several = labelled[0][1], len(labelled) > 1
    most, left_out = len(canvas.DASHES) if is_several else canvas.MAX_LISTED, 0
    if names is None:
        names = [name for name, _ in itertools.islice(trees.entries(first.params), most)]
        left_out = trees.size(first.params) - len(names)
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("names is empty. Leave it out to draw the first parameters.")
    if is_several and len(names) > most:
        raise InputError(f"For several runs, give at most {most} names, to tell their lines apart.")
    series = [tracks.param_series(run, names) for _, run in labelled]
    is_own_figure, ax = ax is None, canvas.axes_for(ax)
    if is_several:
        styles = _by_run_and_name(tracks.style_runs(ax, labelled, run), names)
    else:
        styles = [[canvas.line_style(i) | {"label": canvas.plain(n)} for i, n in enumerate(names)]]
    by_run = [
        [_curve(steps, *pair) for pair in zip(values, own)]
        for (steps, values), own in zip(series, styles)
    ]
    is_sound = [run.status not in tracks.BLOWN_UP for _, run in labelled]
    shown = [c for own, ok in zip(by_run, is_sound) if ok or not any(is_sound) for c in own]
    _draw(ax, list(itertools.chain(*by_run)), shown)
    for name, dash in zip(names, canvas.DASHES) if is_several and names[1:] else ():
        ax.plot([], [], color=canvas.GREY, linestyle=dash, label=canvas.plain(name))
    if left_out:
        canvas.note(ax, f"({left_out:,} more)")
    sizes = [np.abs(_finite(shown[i :: len(names)])).max(initial=0) for i in range(len(names))]
    if not any(is_sound):
        sizes += [curve.values[0] for curve in shown]
    if len(names) <= len(canvas.COLOURS):  # among more, a small one is no cause to bend the axis
        ax.set_yscale(**canvas.signed_scale(_finite(shown), canvas.least_size(sizes)))
    ax.set_ylabel(canvas.plain(names[0]) if len(names) == 1 else "value")
    return _finish(ax, shown, is_own_figure)


def _by_run_and_name(styled: list[tracks.Track], names: list[str]) -> list[list[dict[str, Any]]]:
    """Only a run's first line is in the legend. One that blew up swings across all the others."""
    others: Any = [{"linestyle": dash, "label": None, "gid": None} for dash in canvas.DASHES[1:]]
    first = {"linestyle": canvas.DASHES[0]} if names[1:] else {}
    styles = [tracks.BEHIND | s if run.status in tracks.BLOWN_UP else s for run, s in styled]
    return [[style | own for own in [first, *others]] for style in styles]


def _draw(ax: Axes, curves: list[Curve], framed: list[Curve]) -> None:
    """Only what is `framed` sets the limits, since add_artist, unlike plot, leaves them alone."""
    for curve in curves:
        ax.add_artist(Line2D(curve.steps, curve.values, **curve.style))
    for curve in framed:
        ax.update_datalim(np.column_stack([curve.steps, curve.values]))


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
