"""Levenberg-Marquardt on many problems at once, from Python, with curvature in blocks.

Each problem drops out as it ends, so a slow one holds up no other. It takes the steps of a search,
of a profile, and of a fit whose parameters belong to groups.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.fitting.blocks import Blocks, blocks
from jaxgd.inputs.arrays import Array
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import SLACK

STUCK = 1e14  # damping at which a step no longer changes any digit
CHUNK_NUMBERS = 2**16  # in one array of a vmapped call, so that it stays in the cache
CHUNK_RATIO = 8  # between the sizes of calls, each of which is traced anew


class Points(NamedTuple):
    """A point for each of some problems, and its cost's second-order model there."""

    x: np.ndarray
    cost: np.ndarray
    gradient: np.ndarray
    curvature: Blocks


# From vectors, and which problems they are for. It may move a vector to a better one.
Evaluate = Callable[[np.ndarray, np.ndarray], Points]


class Descended(NamedTuple):
    points: Points
    arrived: np.ndarray
    steps: int


def descend(
    evaluate: Evaluate,
    x: np.ndarray,
    box: Bounds | None,
    limit: int,
    eps: float,
    arrived: Callable[[Points, np.ndarray], np.ndarray],
    damping: float = FIRST_DAMPING,
    damped: Any = True,
) -> Descended:
    """Up to `limit` steps. `arrived(points, step)` judges the undamped step that would be next.

    Only the entries in the mask `damped` are.
    """
    with np.errstate(all="ignore"):
        live = np.arange(len(x))
        now = evaluate(x, live)
        ends, done = jax.tree.map(np.array, now), np.zeros(len(x), bool)
        dampings, growth = np.full(len(x), damping), np.full(len(x), 2.0)
        scale = np.abs(now.curvature.diagonal())
        for steps in range(limit + 1):
            held = np.zeros(now.x.shape, bool) if box is None else box.held(now.x, now.gradient)
            done[live] = arrived(now, now.curvature.solve(-now.gradient, 0 * scale, held))
            done[live] &= np.isfinite(now.cost)
            goes_on = ~done[live] & (dampings < STUCK) & np.isfinite(now.cost) & (steps < limit)
            if not goes_on.all():
                for end, array in zip(jax.tree.leaves(ends), jax.tree.leaves(now)):
                    end[live] = array
                state = now, live, dampings, growth, scale, held
                now, live, dampings, growth, scale, held = jax.tree.map(
                    lambda a, g=goes_on: a[g], state
                )
            if not live.size:
                break
            step = now.curvature.solve(-now.gradient, dampings[:, None] * scale * damped, held)
            trial = (now.x + np.where(np.isfinite(step), step, 0)).astype(x.dtype)
            trial = trial if box is None else box.clip(trial)
            new = evaluate(trial, live)
            gain = _gain(now, trial - now.x, new, eps)
            good = gain > 1e-4
            # Nielsen's rule, as in the method for one problem.
            eased = dampings * np.maximum(1 - (2 * gain - 1) ** 3, 0.1)
            dampings = np.where(good, eased, np.maximum(dampings, eps**0.5) * growth)
            growth = np.where(good, 2, growth * 2)
            now = new if good.all() else either(good, new, now)
            scale = np.maximum(np.abs(now.curvature.diagonal()), scale / 4)
    return Descended(ends, done, steps)


def _gain(old: Points, step: np.ndarray, new: Points, eps: float) -> np.ndarray:
    """The fall in cost as a share of the predicted one; 0 where the step must not be taken."""
    predicted = -(old.gradient * step).sum(1) - old.curvature.along(step) / 2
    fall, noise = old.cost - new.cost, rounding(old, eps)
    gain = np.where(abs(fall) + abs(predicted) <= noise, 1, fall / predicted)
    is_usable = np.isfinite(new.gradient.sum(1) + new.curvature.diagonal().sum(1))
    return np.where(is_usable & (fall >= -noise) & step.any(1), gain, 0)


def rounding(points: Points, eps: float) -> np.ndarray:
    """How far rounding may move each cost: its own last digits, and those of its residuals."""
    residual = SLACK * eps * np.sqrt((abs(points.curvature.diagonal()) * points.x**2).sum(1))
    return SLACK * eps * abs(points.cost) + residual * (abs(2 * points.cost) ** 0.5 + residual)


def little_left(
    share: float, amount: float, eps: float
) -> Callable[[Points, np.ndarray], np.ndarray]:
    """A test of arrival: the step would gain under a `share` of the cost, plus an `amount`."""

    def arrived(points: Points, step: np.ndarray) -> np.ndarray:
        gain = -(points.gradient * step).sum(1) / 2
        return abs(gain) <= share * abs(points.cost) + amount + rounding(points, eps)

    return arrived


class Stack(NamedTuple):
    """One objective on many data sets. `own` has a row for each, by position in the data."""

    objective: Any
    own: dict[int, np.ndarray]

    def map(
        self, function: Callable[..., Any], xs: np.ndarray, rows: np.ndarray, *more: Array
    ) -> Any:
        """`function(objective, x, *more)` for each of `xs`, on the data set in `rows`."""
        most = max(CHUNK_NUMBERS // self.objective.traits.widest, 1)
        if most == 1 and not self.own:  # no gain, and the call for one may be compiled already
            parts = [self.objective.fetch(function, x, *more) for x in xs]
            return jax.tree.map(lambda *a: np.stack(a), *parts)
        size = min(
            CHUNK_RATIO ** max(int(np.ceil(np.log(len(xs) / 2) / np.log(CHUNK_RATIO))), 1), most
        )
        parts = []
        for first in range(0, len(xs), size):
            taken = np.minimum(np.arange(first, first + size), len(xs) - 1)
            own = {position: array[rows[taken]] for position, array in self.own.items()}
            parts.append(self.objective.fetch(_on_each, xs[taken], own, *more, of=function))
        return jax.tree.map(lambda *a: np.concatenate(a)[: len(xs)], *parts)

    def points(self, xs: np.ndarray, rows: np.ndarray) -> Points:
        """With JᵀJ as the curvature of least squares, and else the Hessian."""
        kind = type(self.objective)
        function = kind.normal_equations if issubclass(kind, LeastSquares) else kind.derivatives
        cost, gradient, matrix = self.map(function, xs, rows)
        return Points(xs, cost.astype(float), gradient.astype(float), blocks(matrix))


def _on_each(
    objective: Objective, xs: Array, own: dict[int, Array], *more: Array, of: Callable[..., Any]
) -> Any:
    return jax.vmap(lambda x, own: of(objective.with_data(own), x, *more))(xs, own)
