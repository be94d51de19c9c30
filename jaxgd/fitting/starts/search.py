"""A search for starting values, on one data set or on many together.

Parameters that are proved linear are solved for at each start and each step (variable projection).
The others are drawn. The best draws descend, and the best ends have a few entries drawn again, so
that the parts of a sum, such as several peaks, are found one at a time.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.fitting.blocks import blocks
from jaxgd.fitting.lockstep import Points, Stack, descend, little_left
from jaxgd.fitting.starts.draws import draw
from jaxgd.fitting.starts.magnitudes import Magnitudes, magnitudes_of
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.program.degree import degree

WORK = 4e9  # numbers computed in a whole search: a few seconds
MOST_STARTS, FEWEST_STARTS = 2048, 128  # in one round, for each data set
DESCENDING = 32  # one start in so many descends
STEPS, SETTLED = 40, 1e-7  # of each descent, and the share of its cost that it may leave
ROUNDS, PATIENCE, PARENTS = 10, 2, 4
EQUAL = 1e-5  # of a cost: minima within this are the same fit, as aliases and mirror images are
RIDGE = 1e-11  # keeps the rounding of nearly equal columns from passing for a fit


class Found(NamedTuple):
    """For each data set. `minima` are the costs at which its descents ended."""

    x: np.ndarray
    minima: np.ndarray
    tried: int


def linear_entries(objective: LeastSquares) -> np.ndarray:
    """A mask of parameters in which, together, the residuals are proved linear."""
    program, layout = objective.function.program, objective.layout
    slots: list[int] = []
    is_linear = np.zeros(layout.size, bool)
    for leaf, slot in enumerate(program.inputs[: len(layout.shapes)]):
        entries = slice(*layout.offsets[leaf : leaf + 2])
        is_fixed = (box := objective.bounds) is not None and (box.low == box.high)[entries].all()
        if not is_fixed and degree(program, [*slots, slot]) <= 1:
            slots.append(slot)
            is_linear[entries] = True
    return is_linear


def drawn_entries(objective: LeastSquares, guessed: tuple[int, ...]) -> list[int]:
    box, is_linear = objective.bounds, linear_entries(objective)
    return [i for i in guessed if not is_linear[i] and (box is None or box.low[i] < box.high[i])]


def feasible(stack: Stack, xs: np.ndarray) -> np.ndarray:
    """Least squares may make a background negative, which the mean of a count cannot be."""
    is_finite = np.isfinite(stack.points(xs, np.arange(len(xs))).cost)
    positive = stack.objective.clip(np.where(linear_entries(stack.objective), abs(xs), xs))
    return np.where(is_finite[:, None], xs, positive)


def _work_of_start(objective: LeastSquares, drawn: int) -> float:
    """Over the rounds that a search usually takes, with its share of the descents."""
    each = objective.work * (objective.layout.size + 1)
    return each * (1 + STEPS / DESCENDING) * min(drawn, ROUNDS / 2)


def affordable(objective: LeastSquares, guessed: tuple[int, ...]) -> int:
    """How many data sets one search can take."""
    work = FEWEST_STARTS * _work_of_start(objective, len(drawn_entries(objective, guessed)))
    return max(int(WORK // work), 1)


class Search:
    """Under least squares, whatever the loss. `starts` have a row for each data set of `stack`,
    and `totals` the chi-square of its best constant."""

    def __init__(
        self, stack: Stack, starts: np.ndarray, guessed: tuple[int, ...], totals: np.ndarray
    ) -> None:
        self.objective = objective = stack.objective.ordinary()
        self.stack, self.starts = stack._replace(objective=objective), starts
        self.box = objective.bounds
        self.is_linear, self.drawn = linear_entries(objective), drawn_entries(objective, guessed)
        count = WORK // (len(starts) * _work_of_start(objective, len(self.drawn)))
        self.count = int(2 ** np.log2(np.clip(count, FEWEST_STARTS, MOST_STARTS)).astype(int))
        self.floors = totals * objective.eps**1.25  # costs that are rounding, beside the data
        self.random = np.random.default_rng(0)
        self.magnitudes = [self._magnitudes(row) for row in range(len(starts))]

    def _magnitudes(self, row: int) -> Magnitudes:
        own = {position: array[row] for position, array in self.stack.own.items()}
        return magnitudes_of(self.objective.function.with_data(own), self.objective.layout)

    @np.errstate(all="ignore")
    def run(self) -> Found:
        live, tried = np.arange(len(self.starts)), self.count
        draws = self._draws(live)
        draws[:, 0] = self.starts
        xs, costs = self._best_of(draws, live, keeps_first=True)
        idle = np.zeros(len(live), int)
        for _ in range(ROUNDS * (len(self.drawn) > 1)):
            if not (live := np.flatnonzero(idle < min(PATIENCE, len(self.drawn) // 2))).size:
                break
            found, found_costs = self._best_of(self._children(xs[live], costs[live], live), live)
            needed = costs[live].min(1) * (1 - 100 * EQUAL) - self.floors[live]
            idle[live] = np.where(found_costs.min(1) < needed, 0, idle[live] + 1)
            tried, ends = tried + self.count, found.shape[1]
            xs = np.hstack([xs, xs[:, :ends]])
            costs = np.hstack([costs, np.full((len(costs), ends), np.inf)])
            xs[live, -ends:], costs[live, -ends:] = found, found_costs
        return Found(self._simplest(xs, costs), costs, tried)

    def _draws(self, live: np.ndarray) -> np.ndarray:
        xs = np.repeat(self.starts[live, None], self.count, 1)
        for part, row in zip(xs, live):
            for entry in self.drawn:
                given = entry, self.count, self.objective.points, self.box, self.random
                part[:, entry] = draw(self.magnitudes[row], *given)
        return xs

    def _children(self, xs: np.ndarray, costs: np.ndarray, live: np.ndarray) -> np.ndarray:
        """The best distinct ends, each with one to three entries drawn again."""
        order = costs.argsort(1)
        ranked = np.take_along_axis(costs, order, 1)
        is_repeat = ranked <= np.roll(ranked, 1, 1) * (1 + 100 * EQUAL)
        is_repeat[:, 0] = False
        parents = np.take_along_axis(order, is_repeat.argsort(1, kind="stable")[:, :PARENTS], 1)
        picks = np.minimum(self.random.geometric(0.6, self.count) - 1, parents.shape[1] - 1)
        children = xs[np.arange(len(live))[:, None], parents[:, picks]]
        # The parameters of one part of a sum are usually written side by side.
        size, places = len(self.drawn), np.arange(len(self.drawn))
        firsts, lengths = self.random.integers([size, 3], size=(self.count, 2)).T[..., None]
        is_redrawn = np.zeros(children.shape[1:], bool)
        is_redrawn[:, self.drawn] = (places - firsts) % size <= lengths
        is_redrawn[::3, self.drawn] = self.random.permuted(is_redrawn[::3, self.drawn], axis=1)
        return np.where(is_redrawn, self._draws(live), children)

    def _best_of(
        self, starts: np.ndarray, live: np.ndarray, keeps_first: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the most promising of each data set's `starts` end, and their costs there."""
        flat = self._clipped(np.where(self.is_linear, 0, starts).reshape(-1, starts.shape[2]))
        flat, costs = self._projected(flat, live.repeat(self.count))
        order = np.nan_to_num(costs.reshape(len(live), -1), nan=np.inf).argsort(1)
        # The very best often share a basin, so half are taken from further down.
        half = self.count // DESCENDING // 2
        chosen = order[
            :, [*range(half), *np.geomspace(half, self.count // 4, half + 1, dtype=int)[1:]]
        ]
        if keeps_first:
            chosen[:, -1] = 0
        return self._descended(
            flat.reshape(starts.shape)[np.arange(len(live))[:, None], chosen], live
        )

    def _descended(self, starts: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, eps = live.repeat(starts.shape[1]), self.objective.eps

        def evaluate(xs: np.ndarray, members: np.ndarray) -> Points:
            xs = self._projected(xs, rows[members])[0] if self.is_linear.any() else xs
            return self.stack.points(xs, rows[members])

        given = self.box, STEPS, eps, little_left(SETTLED, 0, eps)
        ends = descend(
            evaluate, starts.reshape(len(rows), -1), *given, damped=~self.is_linear
        ).points
        costs = np.where(np.isfinite(ends.cost), ends.cost, np.inf)
        return ends.x.reshape(starts.shape), costs.reshape(starts.shape[:2])

    def _clipped(self, xs: np.ndarray) -> np.ndarray:
        return self.objective.clip(xs).astype(self.starts.dtype)

    def _projected(self, xs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the linear parameters at their best, and the cost there."""
        is_linear, kind = self.is_linear, type(self.objective)
        if not is_linear.any():
            return xs, self.stack.map(kind.value, xs, rows)
        basis = np.eye(len(is_linear), dtype=xs.dtype)[is_linear]
        cost, slopes, gram = self.stack.map(kind.normal_equations, xs, rows, basis)
        curvature, moved, held = blocks(gram), xs.copy(), np.zeros(slopes.shape, bool)
        ridge, step = max(RIDGE, 10 * self.objective.eps) * curvature.diagonal(), 0 * slopes
        for _ in range(1 + (self.box is not None)):  # again, without those that met a bound
            right = -slopes - (gram @ step[..., None])[..., 0]
            wanted = moved[:, is_linear] + curvature.solve(right, ridge, held)
            moved[:, is_linear] = wanted
            moved = self._clipped(moved)
            step, held = (moved - xs)[:, is_linear], moved[:, is_linear] != wanted.astype(xs.dtype)
        return moved, cost + (slopes * step).sum(1) + curvature.along(step) / 2

    def _simplest(self, xs: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Of equal minima: the lowest frequencies, then positive signs, then likely sizes."""
        rows = np.arange(len(xs))

        def chosen(xs: np.ndarray, costs: np.ndarray) -> np.ndarray:
            is_equal = costs <= (costs.min(1) * (1 + EQUAL) + self.floors)[:, None]
            scores = np.array([self._oddness(*pair) for pair in zip(self.magnitudes, xs)])
            best = np.where(is_equal, scores, np.inf).argmin(1)
            return xs[rows, best]

        for _ in self.drawn:
            best = chosen(xs, costs)
            if not (best[:, self.drawn] < 0).any():
                break
            signs = np.ones((len(self.drawn) + 2, best.shape[1]), best.dtype)
            signs[np.arange(len(self.drawn)), self.drawn] = signs[-2, self.drawn] = -1
            mirrored = self._clipped(best[:, None] * signs).reshape(-1, best.shape[1])
            mirrored = self._projected(mirrored, owners := rows.repeat(len(signs)))[0]
            costs = np.nan_to_num(self.stack.points(mirrored, owners).cost, nan=np.inf)
            xs, costs = mirrored.reshape(len(rows), len(signs), -1), costs.reshape(len(rows), -1)
        return chosen(xs, costs)

    def _oddness(self, found: Magnitudes, xs: np.ndarray) -> Any:
        off = np.nan_to_num(abs(np.log10(abs(xs)) - found.sizes), nan=99, posinf=99)
        signs = (xs < 0) @ np.where(self.is_linear, 1, 3)
        return np.nan_to_num(
            100 * np.log1p(found.phases(xs)).sum(1) + signs + off.sum(1) / 10, nan=1e9
        )
