"""`surface`: the cost over a grid, with its best point and the paths of runs."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import patheffects, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.patches import Rectangle

from jaxgd.errors import InputError, unknown_name
from jaxgd.plot import canvas, grid, thinning, tracks
from jaxgd.results import Run, Surface

KINDS = ("contour", "3d")
MAX_FACETS = 80  # along a side; matplotlib sorts and paints each facet by itself
MAX_DOTS = 60  # steps of a path that can be told apart
HALO = [patheffects.withStroke(linewidth=3.4, foreground="white")]  # shows on any shade
RULED_OUT, VEIL = "ruled out", (0.85, 0.85, 0.85, 0.75)
CONFIDENCE = ("68%", "95%", "99.7%")  # at these rises in chi-square, for one parameter and for two
RISES = {1: (1, 4, 9), 2: (2.296, 6.180, 11.829)}
STAR: dict[str, Any] = {"marker": "*", "ms": 16, "mfc": "white", "mec": "black", "ls": "none"}


def surface(
    surface: Surface,
    runs: Any = None,
    ax: Axes | None = None,
    *,
    kind: str = "contour",
    axes: Any = None,
) -> Axes:
    """Draw the result of `grid_search`, with a star on its best point.

    Args:
        runs: Paths to draw over it, given as for `history`. Each goes from a ring to a square.
        kind: "contour" or "3d". An `ax` for "3d" must have `projection="3d"`.
        axes: The pair of parameters to show, by default the first two. One gives a curve. Each
            point shows the lowest cost over the parameters that are left out.

    Colours change fastest near the minimum, so read them from the bar. Hatching marks costs that
    are not finite, and a pale veil what the grid's constraints rule out.

    >>> import jaxgd
    >>> costs = jaxgd.grid_search(lambda p: p["a"] ** 2 + p["b"], {"a": range(5), "b": [1, 2]})
    >>> surface(costs, axes=("b", "a")).get_xlabel()
    'b'
    """
    if kind not in KINDS:
        raise unknown_name("kind =", kind, KINDS)
    view = grid.view_of(surface, axes)
    in_3d, is_curve = kind == "3d", len(view.names) == 1
    if in_3d and is_curve:
        raise InputError("kind='3d' needs two axes. Leave kind out to draw one as a curve.")
    labelled = [] if runs is None else tracks.read_runs(runs)
    labelled = [(label or "descent", run) for label, run in labelled]
    paths = [_path(run, view.names) for _, run in labelled]
    ax = canvas.axes_for(ax, in_3d)

    best = np.array([*view.best, surface.cost])[:, None]
    if in_3d:
        best, *paths = _relief(ax, view, [best, *paths])
    else:
        (_curve if is_curve else _contours)(ax, view)
    dimensions = 3 if in_3d else 2
    for path, (run, style) in zip(paths, tracks.style_runs(ax, labelled, runs)):
        _draw_path(ax, path[:dimensions], run, style)
    label = "best fit" if view.is_profile else "best of the grid"
    (star,) = ax.plot(*best[:dimensions], **STAR, zorder=4, label=label)
    star.set(clip_on=False, in_layout=False)  # whole even on the edge of the grid
    if view.hidden:
        ax.set_title(canvas.plain(f"Lowest cost over {', '.join(view.hidden)}"))
    canvas.legend(ax)
    return ax


def _path(run: Run, names: list[str]) -> np.ndarray:
    """A row for each parameter and one for the cost."""
    steps, series = tracks.param_series(run, names)
    kept = thinning.outline(*series)
    costs = np.interp(steps[kept], *tracks.cost_series(run))
    return tracks.drawable(np.array([*(values[kept] for values in series), costs]))


def path_style(style: dict[str, Any]) -> dict[str, Any]:
    """A run's `style`, made to show on the shades of a surface."""
    if "alpha" in style:
        return style | {"alpha": 0.9, "zorder": 2.5}
    return {"linewidth": 2, "path_effects": HALO, "zorder": 3} | style


def _draw_path(ax: Axes, path: np.ndarray, run: Run, style: dict[str, Any]) -> None:
    ax.plot(*path, marker="." if path.shape[1] <= MAX_DOTS else "", **path_style(style))
    ax.plot(*path[:, :1], "o", mfc="white", mec=style["color"], mew=1.5, zorder=5)
    if run.status not in tracks.BLOWN_UP:
        ax.plot(*path[:, -1:], "s", ms=5, color=style["color"], mec="white", zorder=5)


def _shades(ax: Axes, view: grid.View, **placing: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """The levels and the colours between them, which this adds as a colour bar."""
    levels, colours = grid.levels(view.costs), mpl.colormaps[canvas.COLOUR_MAP]
    # The bar has a norm of its own, since drawing with a shared one would reset its labels.
    key = ScalarMappable(BoundaryNorm(levels, colours.N), colours)
    bar = ax.figure.colorbar(key, ax=ax, label=view.quantity, **placing)
    bar.set_ticks(list(levels), labels=[_level_text(level) for level in levels])
    return levels, {"cmap": colours, "norm": BoundaryNorm(levels, colours.N)}


def _level_text(level: float) -> str:
    if level == 0 or 1e-4 <= abs(level) < 1e6:
        return f"{level:z,.14g}"
    return np.format_float_scientific(level, precision=13, trim="-", exp_digits=1).replace("+", "")


def _frame(ax: Axes, view: grid.View) -> None:
    for letter, name, axis in zip("xy", view.names, view.values):
        scale = "log" if grid.is_geometric(axis) else "linear"
        ax.set(**{f"{letter}scale": scale, f"{letter}label": canvas.plain(name)})
        ax.set(**{f"{letter}lim": (axis[0], axis[-1])})


def _contours(ax: Axes, view: grid.View) -> None:
    levels, shades = _shades(ax, view)
    if np.isnan(view.costs).any():
        (left, right), (bottom, top) = (axis[[0, -1]] for axis in view.values)
        behind = Rectangle((left, bottom), right - left, top - bottom, hatch="///", zorder=0)
        behind.set(facecolor="none", edgecolor=canvas.GREY, linewidth=0, label="not finite")
        ax.add_patch(behind)
    ax.contourf(*view.values, view.costs.T, levels, **shades)
    if view.is_profile and (rises := [r for r in RISES[2] if r < np.nanmax(view.costs)]):
        lines = ax.contour(*view.values, view.costs.T, rises, colors="white", linewidths=1)
        ax.clabel(lines, fmt=dict(zip(rises, map(canvas.plain, CONFIDENCE))), fontsize="small")
    if view.ruled_out.any():
        ax.contourf(*view.values, view.ruled_out.T, [0.5, 1.5], colors=[VEIL], zorder=1.5)
        if not view.ruled_out.all():
            ax.contour(*view.values, view.ruled_out.T, [0.5], colors="black", linewidths=0.8)
        ax.fill([], [], facecolor=VEIL, edgecolor="black", label=RULED_OUT)
    _frame(ax, view)


def _curve(ax: Axes, view: grid.View) -> None:
    ax.plot(*view.values, view.costs, color=canvas.GREY)
    finite = view.costs[np.isfinite(view.costs)]
    is_positive = finite.size and finite.min() > 0 and not view.is_profile
    if is_positive and finite.max() > canvas.WIDE * np.median(finite):
        ax.set_yscale("log")
    ax.set(ylabel=view.quantity, ylim=ax.get_ylim())
    for rise, share, dash in zip(RISES[1] * view.is_profile, CONFIDENCE, canvas.DASHES[1:]):
        ax.axhline(rise, color=canvas.BLUE, linestyle=dash, linewidth=1, label=canvas.plain(share))
    if view.ruled_out.any():
        band: Any = {"transform": ax.get_xaxis_transform(), "color": VEIL, "label": RULED_OUT}
        ax.fill_between(view.values[0], 0, view.ruled_out, step="mid", linewidth=0, **band)
    _frame(ax, view)


def _relief(ax: Any, view: grid.View, paths: list[np.ndarray]) -> list[np.ndarray]:
    """Draw the 3-D surface, and return `paths` in its coordinates, cut to the grid."""
    _, shades = _shades(ax, view, shrink=0.8, pad=0.14)
    values, paths = [], [path.copy() for path in paths]
    coarse = view.coarser(MAX_FACETS)
    for row, (letter, name, axis) in enumerate(zip("xy", view.names, coarse.values)):
        # 3-D axes neither clip lines nor, in older matplotlib, take a log scale.
        is_log = grid.is_geometric(axis)
        label = f"log10 {name}" if is_log else name
        for path in paths:
            path[:, (path[row] < axis[0]) | (path[row] > axis[-1])] = np.nan
            path[row] = np.log10(path[row]) if is_log else path[row]
        values.append(np.log10(axis) if is_log else axis)
        ax.set(**{f"{letter}label": canvas.plain(label)})
    mesh = np.meshgrid(*values, indexing="ij")
    if coarse.ruled_out.any():
        colours = shades["cmap"](shades["norm"](np.nan_to_num(coarse.costs)))
        colours[coarse.ruled_out] += VEIL[-1] * ((*VEIL[:3], 1) - colours[coarse.ruled_out])
        shades = {"facecolors": colours, "shade": False}
        ax.plot([], [], "s", color=VEIL, label=RULED_OUT)
    ax.plot_surface(*mesh, coarse.costs, rstride=1, cstride=1, antialiased=False, **shades)
    ax.computed_zorder = False  # or the surface would hide the paths that lie on it
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.set_major_locator(ticker.MaxNLocator(4))
    ax.set_zlabel(view.quantity, labelpad=12, rotation=90)
    ax.zaxis.set_rotate_label(False)
    ax.view_init(elev=32, azim=-25 if _is_steeper_along_y(coarse.costs) else -65)
    ax.set_box_aspect(None, zoom=0.92)
    return paths


def _is_steeper_along_y(costs: np.ndarray) -> bool:
    """Which way a valley runs, so that the camera can look along it rather than at its wall."""
    along_x, along_y = (np.nansum(np.abs(np.diff(costs, axis=axis))) for axis in (0, 1))
    return bool(along_y > along_x)
