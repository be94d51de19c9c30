"""How the constraints stand at the end of a run: which bind, at what price, and which conflict."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.slopes import Slopes, sizes_of, slopes_at
from jaxgd.problem.merit import Merit, Terms, merit, next_multipliers, residuals
from jaxgd.problem.objective import Objective
from jaxgd.problem.sparse_matrices import combination
from jaxgd.results import Status
from jaxgd.verdict.tolerances import NEARBY, SHARE, digits

MOST_NAMED, FEW_ENTRIES = 5, 3
BALANCE = 30  # tolerances by which the gradients may fail to cancel
ROUNDING = 1e-3  # of the multipliers; a larger error in them may be the gradient of a kink


class Rows(NamedTuple):
    """How each row of the constraints stands at a point."""

    slopes: Slopes
    weights: Array  # of the rows' gradients, with which they balance the cost's
    tolerances: Array
    is_violated: Array
    is_settled: Array  # all rows are met, and only those on a limit have weight


def rows_at(whole: Merit, x: Array, duals: Duals) -> Rows:
    feasible, terms = whole.feasible, duals.terms
    slopes = slopes_at(feasible, x)
    tolerances = slopes.tolerances(whole, x, duals.extremes)
    is_violated = ~(feasible.violations(slopes.values) <= tolerances)
    is_settled = (abs(residuals(feasible, terms, slopes.values)[0]) <= tolerances).all()
    weights = next_multipliers(feasible, terms, slopes.values)
    return Rows(slopes, weights, tolerances, is_violated, is_settled)


@dataclass(frozen=True)
class Standing:
    """Each array has an entry for each row of the constraints."""

    objective: Objective
    x: np.ndarray
    rows: Rows
    sizes: np.ndarray  # of the parameters
    terms: Terms

    @property
    def feasible(self) -> Any:
        return self.objective.constraints

    @property
    def violations(self) -> np.ndarray:
        violations = self.feasible.violations(self.rows.slopes.values)
        return np.where(np.isnan(violations), np.inf, violations)

    @property
    def binds(self) -> np.ndarray:
        values = self.rows.slopes.values
        gaps = np.minimum(values - self.feasible.low, self.feasible.high - values)
        return gaps <= self.rows.tolerances

    @property
    def gradients(self) -> Any:
        """Of the rows that bind. With many parameters, in a sparse array of SciPy's."""
        return self.rows.slopes.jacobian[self.binds]

    def _combination(self, chosen: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Weights under which the chosen rows' gradients add up to `target`, bounds aside."""
        bounds, weights = self.objective.bounds, np.zeros(len(chosen))
        free = self.sizes if bounds is None else self.sizes * ~bounds.touched(self.x)
        weights[chosen] = combination(self.rows.slopes.jacobian[chosen] * free, target * free)
        return weights

    def _cancelling(self, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The part of `weights` under which the chosen rows' gradients cancel."""
        weights = weights * chosen
        total = weights[chosen] @ self.rows.slopes.jacobian[chosen]
        return weights - self._combination(chosen, total)

    @property
    def multipliers(self) -> np.ndarray:
        """The derivative of the lowest cost by each limit. NaN if any constraint is missed."""
        if self.rows.is_violated.any():
            return np.full(self.feasible.size, np.nan)
        weights, lengths = self.rows.weights * self.binds, self._lengths()
        # They hold the rows' rounding times the penalties, which the gradient can take out again.
        is_priced, gradient = weights != 0, self.objective.value_and_grad(self.x)[1]
        total = gradient + weights[is_priced] @ self.rows.slopes.jacobian[is_priced]
        errors = self._combination(is_priced, total)
        is_small = abs(errors) @ lengths <= ROUNDING * (abs(weights) @ lengths)
        is_smooth = not (self.objective.traits.kinked or self.feasible.vector.traits.kinked)
        return 0.0 - (weights - errors if is_small or is_smooth else weights)

    def _lengths(self) -> np.ndarray:
        lengths = self.rows.slopes.lengths(self.sizes)
        return np.where(lengths > 0, lengths, 1)

    @property
    def is_unique(self) -> np.ndarray:
        """A multiplier is not unique if its row's gradient is a sum of others that bind."""
        lengths, mixed = self._lengths(), np.random.default_rng(0).uniform(1, 2, self.feasible.size)
        return ~(abs(self._cancelling(self.binds, mixed / lengths)) * lengths > SHARE**1.5)

    @property
    def is_balanced(self) -> bool:
        """Whether the constraints' gradients balance the cost's, with no penalty to blur it."""
        objective, (values, jacobian), x = self.objective, self.rows.slopes, self.x
        weights, gradient = self.rows.weights * self.binds, objective.value_and_grad(x)[1]
        weights = weights - self._combination(self.binds, gradient + weights @ jacobian)
        limits = np.where(weights > 0, self.feasible.high, self.feasible.low)
        weights *= abs(values - limits) <= self.rows.tolerances  # a row can only push inwards
        slopes = gradient + weights @ jacobian
        slopes = np.where(objective.held(x, slopes), 0, slopes) * self.sizes
        slope, terms = np.linalg.norm(slopes), abs(gradient) + abs(weights) @ abs(jacobian)
        if not slope > BALANCE * digits(objective.eps) * np.linalg.norm(terms * self.sizes):
            return True
        way = (slopes * self.sizes / slope).astype(x.dtype)
        lagrangian = replace(merit(objective, self.terms), guess=weights).curvature(x)
        return slope <= NEARBY * digits(objective.eps) * abs(way @ lagrangian.lagrangian_times(way))

    def conflict(self) -> np.ndarray | None:
        """Linear rows that no point within the bounds can meet together, if that can be proved."""
        suspects = (rows & self.feasible.linear_rows for rows in (self.violations > 0, self.binds))
        return next((rows for rows in map(self._proved, suspects) if rows.any()), None)

    def _proved(self, chosen: np.ndarray) -> np.ndarray:
        """By Farkas's lemma: some sum of their violations can be lowered by no move at all."""
        (values, jacobian), lengths = self.rows.slopes, self._lengths()
        misses = values - np.clip(values, self.feasible.low, self.feasible.high)
        weights = self._cancelling(chosen, self.terms.penalties * misses)
        weights *= abs(weights * lengths) > SHARE**2 * abs(weights * lengths).max()
        slopes, rounding = weights @ jacobian, SHARE**2 * (abs(weights) @ abs(jacobian))
        is_stuck = (abs(slopes) <= rounding) | self.objective.held(self.x, slopes)
        limits = np.where(weights > 0, self.feasible.high, self.feasible.low)
        total = weights @ np.where(weights == 0, 0, values - limits)
        return (weights != 0) & is_stuck.all() & (total > abs(weights) @ self.rows.tolerances)

    def fields(self) -> dict[str, Any]:
        """Those of a `Run`."""
        with np.errstate(all="ignore"):
            arrays = {
                "constraints": self.rows.slopes.values,
                "multipliers": self.multipliers,
                "binding": self.binds,
                "unique_multipliers": self.is_unique | self.rows.is_violated.any(),
            }
        by_key = {name: self.feasible.by_key(array) for name, array in arrays.items()}
        return by_key | {"violation": float(self.violations.max())}

    def note(self, status: Status) -> str:
        """What the message should add, as sentences that each begin with a space."""
        if status in (Status.UNBOUNDED, Status.NOT_FINITE) or not self.rows.is_violated.any():
            return ""
        worst = f"{self.violations.max():.4g}"
        if status != Status.INFEASIBLE:
            names = self._names(self.rows.is_violated)
            return f" This point does not meet {names}: the largest violation is {worst}."
        least = f"The least violation that was found is {worst}."
        if (proved := self.conflict()) is not None:
            return f" None exists: {self._in_conflict(proved)}. {least}"
        shares = self.violations / self._lengths()
        return (
            f" Near here, {self._in_conflict(shares >= SHARE * shares.max())}. {least} Another "
            "start may do better."
        )

    def _in_conflict(self, chosen: np.ndarray) -> str:
        bounds, within = self.objective.bounds, ""
        if bounds is not None:
            is_read = chosen.astype(float) @ abs(self.rows.slopes.jacobian) > 0
            if (at := np.flatnonzero(bounds.touched(self.x) & is_read)).size:
                within = f" within the bounds of {self.objective.layout.listed(at.tolist())}"
        together = " together" * int(chosen.sum() > 1)
        return f"no point{within} meets {self._names(chosen)}{together}"

    def _names(self, chosen: np.ndarray) -> str:
        names = []
        for part, rows in self.feasible.rows():
            at = np.flatnonzero(chosen[rows]).tolist()
            if at and len(at) == part.size:
                names.append(part.name)
            elif len(at) > FEW_ENTRIES:
                names.append(f"{len(at):,} entries of {part.name}")
            else:
                names += map(part.row_name, at)
        if len(names) > MOST_NAMED:
            names[MOST_NAMED:] = [f"{len(names) - MOST_NAMED:,} more"]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def standing(objective: Objective, x: np.ndarray, duals: Duals) -> Standing:
    with np.errstate(all="ignore"):
        rows = rows_at(merit(objective, duals.terms), x, duals)
        sizes = sizes_of(objective, x, duals.extremes.sizes)
    return Standing(objective, x, rows, sizes, duals.terms)
