"""Runs as lines to draw: their labels, their styles, and their values step by step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm

from jaxgd.errors import InputError, unknown_name
from jaxgd.plot import canvas
from jaxgd.results import Run, Status, Sweep, trees

BLOWN_UP = (Status.DIVERGED, Status.NOT_FINITE, Status.UNBOUNDED)
LARGEST = 1e100  # matplotlib's margins and ticks overflow well before float64 does
# A cost is noisy if it rises, by more than rounding, in this share of more than so many steps.
NOISY_SHARE, NOISY_FROM, ROUNDING = 0.2, 50, 1e-5
BEHIND = {"linewidth": 0.8, "alpha": 0.55, "zorder": 1.9}  # other lines are at 2 or more


class Track(NamedTuple):
    run: Run
    style: dict[str, Any]


def read_runs(runs: Any) -> list[tuple[str, Run]]:
    """Each run with its label, from a run, a list, a dict by label or a sweep."""
    wanted = "runs must be a run, a list of runs, a dict of runs by label or a sweep"
    canvas.require(runs, Run | Sweep | Mapping | list | tuple, wanted)
    if isinstance(runs, Run):
        runs = {"": runs}
    members = list(runs.values() if isinstance(runs, Mapping) else runs)
    if not members:
        raise InputError("runs is empty, so there is nothing to draw.")
    for run in members:
        canvas.require(run, Run, "Each of runs must be a result of minimize")
        if run.steps and not len(run.history.cost):
            raise InputError("A run made with history=False has no steps to draw.")
    if isinstance(runs, Sweep):
        labels = [f"rate {rate:.4g}" for rate in runs.learning_rates]
    elif isinstance(runs, Mapping):
        labels = list(map(str, runs))
    else:
        labels = _telling_labels(members)
    return list(zip(labels, members))


def _telling_labels(runs: list[Run]) -> list[str]:
    methods = [run.method for run in runs]
    rates = [f"rate {run.learning_rate:.4g}" if run.learning_rate else run.method for run in runs]
    for labels in (methods, rates):
        if len(set(labels)) == len(runs):
            return labels
    return [f"run {index}" for index in range(len(runs))]


def style_runs(ax: Axes, labelled: list[tuple[str, Run]], source: Any) -> list[Track]:
    """A style for each run. A `source` that is too long a sweep for a legend gets a colour bar."""
    if isinstance(source, Sweep) and len(source) > canvas.MAX_LISTED:
        return _by_rate(ax, source)
    taken = sum(line.get_gid() == "run" for line in ax.lines)
    tracks = []
    for index, (label, run) in enumerate(labelled):
        if run.status.went_wrong:
            ending = run.status.replace("_", " ")
            label = f"{label} ({ending})" if label else ending
        style = {**canvas.line_style(taken + index), "label": canvas.plain(label), "gid": "run"}
        if index >= canvas.MAX_LISTED:
            rest = f"{len(labelled) - index:,} more" if index == canvas.MAX_LISTED else None
            style |= {"color": canvas.GREY, "linestyle": "-", "linewidth": 0.6, "label": rest}
        is_behind = len(labelled) + taken > 1 and _is_noisy(run)
        tracks.append(Track(run, BEHIND | style if is_behind else style))
    return tracks


def _is_noisy(run: Run) -> bool:
    costs = drawable(run.history.cost)
    if len(costs) <= NOISY_FROM or run.status in BLOWN_UP:
        return False
    least = ROUNDING * (np.abs(costs[1:]) + ROUNDING * abs(costs[0]))
    return bool(np.mean(np.diff(costs) > least) > NOISY_SHARE)


def _by_rate(ax: Axes, sweep: Sweep) -> list[Track]:
    rates = sweep.learning_rates
    shades = ScalarMappable(LogNorm(min(rates), max(rates)), mpl.colormaps[canvas.COLOUR_MAP])
    ax.figure.colorbar(shades, ax=ax, label="learning rate")
    if any(run.status in BLOWN_UP for run in sweep):
        ax.plot([], [], color=canvas.GREY, linestyle=":", label="diverged")
    return [
        Track(run, {"color": tuple(colour), "linestyle": ":" if run.status in BLOWN_UP else "-"})
        for run, colour in zip(sweep, shades.to_rgba(np.array(rates)))
    ]


def cost_series(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and the cost at each."""
    return _to_the_end(run, run.history.steps), _to_the_end(run, run.history.cost, run.cost)


def param_series(run: Run, names: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The steps, and the value at each of every parameter in `names`."""
    found = {}
    for (name, past), (_, last) in zip(
        trees.entries(run.history.params, 1), trees.entries(run.params)
    ):
        if name in names:
            found[name] = _to_the_end(run, past, last)
        if len(found) == len(set(names)):
            return _to_the_end(run, run.history.param_steps), [found[name] for name in names]
    missing = next(name for name in names if name not in found)
    raise unknown_name("The run's parameter", missing, dict(trees.entries(run.params)))


def _to_the_end(run: Run, past: np.ndarray, last: Any = None) -> np.ndarray:
    # A run that blew up returns its best point, which is not where its last step took it.
    if run.status in BLOWN_UP and len(past):
        return past
    return np.append(past, run.steps if last is None else last)


def drawable(values: np.ndarray) -> np.ndarray:
    """`values`, with a gap for each that matplotlib cannot place."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) <= LARGEST, values, np.nan)
