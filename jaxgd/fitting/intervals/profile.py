"""Profiles: the lowest cost at each value of a quantity, and the intervals that follow.

The minimum of the cost plus a penalty on the quantity's distance from a target lies exactly on the
profile, a little short of the target. So one unconstrained descent serves for parameters and for
derived values, and the penalty's pull gives the profile's slope.
"""

import itertools
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from jaxgd.descent.request import warn
from jaxgd.errors import InputError
from jaxgd.fitting.intervals.ends import Aim, Reached, find_end
from jaxgd.fitting.intervals.quantity import Quantity
from jaxgd.fitting.lockstep import Evaluate, Points, descend, little_left
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.results import Surface

if TYPE_CHECKING:
    from jaxgd.fitting.intervals.spread import Spread

SETTLED = 1e-6  # of chi-square, left to gain. It moves an end by about as many standard errors
LOWER = 1e-2  # of chi-square: a fall beyond this is another minimum, and not slack in this one
ROUGH_STEPS, STEPS = 6, 200
USUAL_TRIES = 3  # to an end of a profile that is not far from a parabola
GRID_REACH = 3.6  # standard errors: a pair's 99.7% contour reaches 3.44
GRID_WIDTH = 1e-4  # of an axis: a penalty so narrow holds a cell on its values
MAX_PROFILED = 500  # parameters; the time for all their intervals grows as its square or faster
MAX_NUMBERS = 2**21  # in the vectors that step together


class Landscape(NamedTuple):
    """The cost about its minimum `x`."""

    x: np.ndarray
    box: Bounds | None
    eps: float
    evaluate: Evaluate
    rough: Evaluate | None = None  # quicker, with a curvature that holds only near `x`


class Refit(Protocol):
    def landscape(self, x: np.ndarray) -> Landscape: ...


@dataclass
class Profiler:
    """Of the values of `quantity`, or else of the parameters, after any `matrix` maps them."""

    spread: "Spread"
    refit: Refit
    quantity: Quantity | None
    matrix: np.ndarray | None

    def __post_init__(self) -> None:
        self.land = land = self.refit.landscape(self.spread.x)
        self.variance = self.spread.scatter**2 * self.spread.curvature
        self.cost = float((land.rough or land.evaluate)(land.x[None], np.zeros(1, int)).cost[0])
        self.lowest = self.cost, land.x

    def values(self, xs: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of `xs`, the quantities in its row of `which`, and their gradients."""
        shown = xs if self.matrix is None else xs @ self.matrix.T
        slopes, rows = np.zeros((*which.shape, xs.shape[1])), np.arange(len(xs))[:, None]
        if self.quantity is None:
            values = shown[rows, which].astype(float)
            slopes[rows, np.arange(which.shape[1]), which] = 1
        else:
            values, jacobians = map(
                np.array, zip(*map(self.quantity.linearised, shown.astype(xs.dtype)))
            )
            values, slopes[..., self.quantity.entries] = values[rows, which], jacobians[rows, which]
        return values, slopes if self.matrix is None else slopes @ self.matrix

    def reached(self, which: np.ndarray, aims: list[Aim]) -> list[Reached]:
        """The point on the profile for each aim, found together."""
        if len(aims) > 1 and len(aims) * len(self.land.x) > MAX_NUMBERS:
            half = len(aims) // 2
            return self.reached(which[:half], aims[:half]) + self.reached(which[half:], aims[half:])
        land, unit = self.land, self.variance**0.5
        targets, widths, xs, safe = map(np.array, zip(*aims))
        targets, widths = targets.reshape(which.shape), widths.reshape(which.shape) / unit
        xs = (xs if land.box is None else land.box.clip(xs)).astype(land.x.dtype)
        costs, arrived = np.full(len(xs), np.nan), np.zeros(len(xs), bool)
        stages = [(land.rough, ROUGH_STEPS), (land.evaluate, STEPS), (land.evaluate, STEPS)]
        todo = np.arange(len(xs))
        for stage, (evaluate, limit) in enumerate(stages):
            if stage == len(stages) - 1:  # only for those whose guess lay outside the domain
                todo = np.flatnonzero(~np.isfinite(costs))
                xs[todo] = safe[todo]
            if evaluate is None or not todo.size:
                continue

            def penalised(
                xs: np.ndarray, live: np.ndarray, of: Any = evaluate, todo: Any = todo
            ) -> Points:
                points, rows = of(xs, live), todo[live]
                values, slopes = self.values(xs, which[rows])
                lag, pulls = (values - targets[rows]) / widths[rows], slopes / widths[rows, :, None]
                gradient = points.gradient + np.einsum("mk,mkp->mp", lag, pulls)
                cost = points.cost + (lag * lag).sum(1) / 2
                pulls = np.concatenate([points.curvature.pulls, pulls], 1)
                return Points(xs, cost, gradient, points.curvature._replace(pulls=pulls))

            test = little_left(0, SETTLED * self.variance / 2, land.eps)
            found = descend(penalised, xs[todo], land.box, limit, land.eps, test, damping=1e-6)
            xs[todo], costs[todo], arrived[todo] = found.points.x, found.points.cost, found.arrived
            todo = np.flatnonzero(~arrived)
        with np.errstate(all="ignore"):
            values = self.values(xs, which)[0]
            costs -= (((values - targets) / widths) ** 2).sum(1) / 2
        self._keep_lowest(costs, xs)
        rises = 2 * (costs - self.cost) / self.variance
        return list(map(Reached, values[:, 0], rises, xs, arrived.tolist()))

    def ends(self, indices: list[int], reach: float) -> list[tuple[float, str]]:
        """The low and the high end for each quantity in turn, each with any remark."""
        searches = [self._end(i, sign, reach) for i in indices for sign in (-1, 1)]
        which, ends = np.repeat(indices, 2)[:, None], [(math.nan, "")] * len(searches)
        answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
        far: list[np.ndarray] = []
        for tries in itertools.count():
            aims = {}
            for i, answer in answers.items():
                try:
                    aims[i] = searches[i].send(answer)
                except StopIteration as stop:
                    ends[i] = stop.value
                    far += [answer.x] if tries > USUAL_TRIES else []
            if not aims:
                break
            answers = dict(zip(aims, self.reached(which[list(aims)], list(aims.values()))))
        if far:
            self._look_below(np.array(far))
        return ends

    def _look_below(self, xs: np.ndarray) -> None:
        """The way to an end may have stepped over another minimum. A free descent finds it."""
        land = self.land
        test = little_left(0, LOWER * self.variance / 20, land.eps)
        found = descend(land.evaluate, xs, land.box, ROUGH_STEPS * 5, land.eps, test).points
        self._keep_lowest(found.cost, found.x)

    def _keep_lowest(self, costs: np.ndarray, xs: np.ndarray) -> None:
        if (costs < self.lowest[0]).any():
            self.lowest = np.nanmin(costs), xs[np.nanargmin(costs)].copy()

    def _end(
        self, index: int, sign: int, reach: float
    ) -> Generator[Aim, Reached, tuple[float, str]]:
        spread, land = self.spread, self.land
        value, slope = (a[0, 0] for a in self.values(land.x[None], np.array([[index]])))
        shares = spread.root.T @ slope
        error, limit = spread.scatter * np.linalg.norm(shares), sign * math.inf
        direction = spread.root @ shares / (shares @ shares or 1)
        if spread.box is not None:
            slope = slope * (spread.box.low < spread.box.high)
            if self.quantity is None:
                limit = float(spread.box[sign > 0][index])
        if not np.isfinite(value) or self.variance == 0 or value == limit:
            return value, "is on its bound" * bool(value == limit and slope.any())
        error = error or spread.scatter * (np.abs(slope) @ spread.units) or abs(value) or 1.0
        return (yield from find_end(land.x, value, sign * error, direction, reach, limit))

    def interval(
        self, reach: float, shown: Layout
    ) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
        if shown.size * len(self.land.x) > MAX_PROFILED**2:
            raise InputError(
                f"Profiles of {shown.size:,} values would take too long: the limit is "
                f"{MAX_PROFILED:,}. Choose some, as in "
                "fit.derive(lambda p: p['a']).interval(profile=True)."
            )
        ends, remarks = zip(*self.ends(list(range(shown.size)), reach))
        notes: dict[str, str] = {}
        for i, remark in enumerate(remarks):
            if remark:
                name, note = shown.name(i // 2), f"The {('lower', 'upper')[i % 2]} end {remark}."
                notes[name] = f"{notes[name]} {note}" if name in notes else note
        if lower := self._warn_of_lower_minimum():
            notes["lower minimum"] = lower
        return np.array(ends[::2]), np.array(ends[1::2]), notes

    def _warn_of_lower_minimum(self) -> str:
        cost, x = self.lowest
        if not (fall := 2 * (self.cost - cost)) > LOWER * self.variance > 0:
            return ""
        layout = self.spread.layout
        where = ", ".join(f"{layout.name(i)} = {x[i]:.6g}" for i in range(min(len(x), 8)))
        message = (
            f"The profile found a lower minimum, by {fall / self.variance:.3g} in chi-square, near "
            f"{where}. Start again from there: what is measured from this one does not hold."
        )
        warn(message)
        return message

    def surface(self, entries: dict[str, int], points: int, params: Any) -> Surface:
        """The grid spans each parameter's profile interval, and has the minimum as a cell."""
        land, indices = self.land, list(entries.values())
        centres, slopes = (a[0] for a in self.values(land.x[None], np.array([indices])))
        shares = slopes @ self.spread.root
        errors, axes = self.spread.scatter * np.linalg.norm(shares, axis=1), {}
        ends = np.reshape([end for end, _ in self.ends(indices, GRID_REACH)], (-1, 2))
        for name, centre, error, pair in zip(entries, centres, errors, ends):
            far = centre + np.array([-3, 3]) * GRID_REACH * (error or abs(centre))
            low, high = np.where(np.isfinite(pair), pair, far)
            if not low < high:
                raise InputError(f"{name} is fixed, or known exactly, so it has no profile.")
            axes[name] = axis = np.linspace(low, high, points)
            axis[np.abs(axis - centre).argmin()] = centre
        cells = np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1).reshape(-1, len(axes))
        guesses = land.x + (cells - centres) @ (self.spread.root @ np.linalg.pinv(shares)).T
        widths = GRID_WIDTH * np.ptp(cells, axis=0)
        aims = [Aim(cell, widths, guess, land.x) for cell, guess in zip(cells, guesses)]
        found = self.reached(np.tile(indices, (len(cells), 1)), aims)
        self._warn_of_lower_minimum()
        rises = np.reshape([point.rise for point in found], [points] * len(axes))
        index = tuple(int(np.abs(axis - c).argmin()) for axis, c in zip(axes.values(), centres))
        return Surface(params, 0.0, rises, axes, index, False, (), "profile", "cpu:0")
