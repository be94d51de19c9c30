"""A grid search's costs, cut down to the one or two axes that a picture has."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError, unknown_name
from jaxgd.plot import canvas, thinning, tracks
from jaxgd.results import Surface

MAX_SIDE = 400  # cells along one side of a contour plot, which is about as many pixels wide
BANDS = 12  # about as many shades as a reader can match to a colour bar
FLAT = 1e-12  # of the cost; a smaller range is rounding, with no room for levels
MIN_GAP = 0.02  # of a level's height above the lowest; closer levels only outline a plateau


class View(NamedTuple):
    """`costs` over the rising `values` of `names`, at their lowest over the axes `hidden`.

    That is the lowest that the constraints allow, except where they have `ruled_out` all.
    """

    names: list[str]
    values: list[np.ndarray]
    costs: np.ndarray
    ruled_out: np.ndarray
    best: list[float]
    hidden: list[str]
    is_profile: bool  # of a fit, whose costs are the rise in chi-square

    @property
    def quantity(self) -> str:
        return "rise in chi-square" if self.is_profile else "cost"

    def coarser(self, side: int) -> "View":
        """The view with about `side` values to an axis at most, the best point among them."""
        kept = [
            np.union1d(np.linspace(0, len(axis) - 1, side, dtype=int), np.searchsorted(axis, best))
            for axis, best in zip(self.values, self.best)
        ]
        return self.select(kept)

    def select(self, kept: list[np.ndarray]) -> "View":
        """The view at these indices along each axis."""
        values = [axis[indices] for axis, indices in zip(self.values, kept)]
        cells = np.ix_(*kept)
        return self._replace(
            values=values, costs=self.costs[cells], ruled_out=self.ruled_out[cells]
        )


def view_of(surface: Surface, axes: Any) -> View:
    """The surface along the named `axes`, or along its first two."""
    canvas.require(surface, Surface, "surface must be a result of grid_search")
    every = list(surface.axes)
    varied = [name for name in every if np.ptp(surface.axes[name]) > 0]
    names = _read_names(axes, varied)
    others = tuple(i for i, name in enumerate(every) if name not in names)
    costs = np.fmin.reduce(surface.costs, others) if others else surface.costs
    ruled_out = np.broadcast_to(False, costs.shape)
    if (feasible := surface.feasible) is not None:
        ruled_out = ~feasible.any(others)
        allowed = np.fmin.reduce(surface.costs, others, where=feasible, initial=np.nan)
        costs = np.where(ruled_out, costs, allowed)
    if names != [name for name in every if name in names]:
        costs, ruled_out = costs.T, ruled_out.T
    values = [surface.axes[name] for name in names]
    best = [float(surface.axes[name][surface.index[every.index(name)]]) for name in names]
    hidden = [name for name in varied if name not in names]
    view = View(names, values, costs, ruled_out, best, hidden, surface.path == "profile")
    view = view.select([np.unique(axis, return_index=True)[1] for axis in values])
    if len(names) == 1:
        view = view.select([thinning.outline(view.costs, view.ruled_out)])
    else:
        view = view.coarser(MAX_SIDE)
    return view._replace(costs=tracks.drawable(view.costs))


def _read_names(axes: Any, varied: list[str]) -> list[str]:
    if not varied:
        raise InputError("The grid has one point, so no surface. Give an axis several values.")
    if axes is None:
        return varied[:2]
    canvas.require(axes, str | list | tuple, "axes must be a parameter's name or a pair of names")
    names = [axes] if isinstance(axes, str) else list(axes)
    for name in names:
        if name not in varied:
            raise unknown_name("The grid's axis", name, varied)
    if len(names) not in (1, 2) or len(set(names)) < len(names):
        raise InputError(f"axes must name one parameter or two different ones, not {axes!r}.")
    return names


def is_geometric(axis: np.ndarray) -> bool:
    """Whether rising values are spread more evenly on a log scale than on a linear one."""
    if len(axis) < 3 or axis[0] <= 0 or axis[-1] < canvas.WIDE * axis[0]:
        return False
    return bool(np.median(axis) < (np.sqrt(axis[0] * axis[-1]) + axis[-1] / 2) / 2)


def levels(costs: np.ndarray) -> np.ndarray:
    """Round contour levels that crowd towards the minimum, so that a narrow valley shows.

    They are the quantiles that would ring a round bowl evenly, whatever the range of the costs.
    """
    finite = costs[np.isfinite(costs)]
    if not finite.size:
        raise InputError(f"No cost is small enough to draw, below {tracks.LARGEST:g}. Rescale it.")
    low, high = finite.min(), finite.max()
    if high - low <= FLAT * abs(low):
        return low + np.array([-0.5, 0.5]) * (abs(low) or 1)
    kept = [low]
    for level in np.quantile(finite, np.linspace(0, 1, BANDS + 1)[1:-1] ** 2):
        if min(level - kept[-1], high - level) > MIN_GAP * (level - low):
            kept.append(level)
    while len(kept) < BANDS:  # spend the levels that a plateau gave up on the steepest part
        widest = int(np.diff([*kept, high]).argmax())
        kept.insert(widest + 1, (kept[widest] + [*kept, high][widest + 1]) / 2)
    gaps = [above - below for below, above in itertools.pairwise([*kept, high])]
    units = [10.0 ** math.floor(math.log10(gap / 2)) for gap in [gaps[0], *gaps]]
    inner = [round(level / unit) * unit for level, unit in zip(kept[1:], units[1:])]
    first = min(math.floor(low / units[0]) * units[0], low)
    last = max(math.ceil(high / units[-1]) * units[-1], high)
    return np.unique([first, *inner, last])
