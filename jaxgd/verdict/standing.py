"""How the constraints stand at the end of a run: which bind, at what price, and which conflict."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.slopes import sizes_of
from jaxgd.methods.sparse import left_null_part
from jaxgd.problem.merit import merit
from jaxgd.problem.objective import Objective
from jaxgd.results import Status
from jaxgd.verdict.constrained import Rows, rows_at
from jaxgd.verdict.tolerances import SHARE

MOST_NAMED = 5


@dataclass(frozen=True)
class Standing:
    """Each array has an entry for each row of the constraints."""

    objective: Objective
    x: np.ndarray
    rows: Rows
    sizes: np.ndarray  # of the parameters

    @property
    def feasible(self) -> Any:
        return self.objective.constraints

    @property
    def violations(self) -> np.ndarray:
        return self.feasible.violations(self.rows.slopes.values)

    @property
    def binds(self) -> np.ndarray:
        values = self.rows.slopes.values
        gaps = np.minimum(values - self.feasible.low, self.feasible.high - values)
        return gaps <= self.rows.tolerances

    @property
    def gradients(self) -> Any:
        """Of the rows that bind. With many parameters, in a sparse array of SciPy's."""
        return self.rows.slopes.jacobian[self.binds]

    def _cancelling(self, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The part of `weights` under which the chosen rows' gradients cancel, bounds aside."""
        bounds, part = self.objective.bounds, np.zeros(len(chosen))
        free = self.sizes if bounds is None else self.sizes * ~bounds.touched(self.x)
        part[chosen] = left_null_part(self.rows.slopes.jacobian[chosen] * free, weights[chosen])
        return part

    def _lengths(self) -> np.ndarray:
        lengths = self.rows.slopes.lengths(self.sizes)
        return np.where(lengths > 0, lengths, 1)

    @property
    def is_unique(self) -> np.ndarray:
        """A multiplier is not unique if its row's gradient is a sum of others that bind."""
        lengths, mixed = self._lengths(), np.random.default_rng(0).uniform(1, 2, self.feasible.size)
        return ~(abs(self._cancelling(self.binds, mixed / lengths)) * lengths > SHARE**1.5)

    def conflict(self) -> np.ndarray | None:
        """Linear rows that no point within the bounds can meet together, if that can be proved.

        By Farkas's lemma: some sum of their violations can be lowered by no move at all.
        """
        values, jacobian = self.rows.slopes
        chosen, lengths = (self.violations > 0) & self.feasible.linear_rows, self._lengths()
        signed = values - self.feasible.nearest_limits(values)
        weights = self._cancelling(chosen, self.rows.penalties * signed)
        weights *= abs(weights * lengths) > SHARE**2 * abs(weights * lengths).max()
        slopes, rounding = weights @ jacobian, SHARE**2 * (abs(weights) @ abs(jacobian))
        is_stuck = (abs(slopes) <= rounding) | self.objective.held(self.x, slopes)
        has_right_sign = (weights * signed >= 0) | (self.feasible.low == self.feasible.high)
        is_proved = weights @ signed > abs(weights) @ self.rows.tolerances
        return weights != 0 if is_proved and is_stuck.all() and has_right_sign.all() else None

    def fields(self) -> dict[str, Any]:
        """Those of a `Run`. A point that misses a constraint has no multipliers."""
        weights = self.rows.weights * (np.nan if self.rows.is_violated.any() else self.binds)
        arrays = {
            "constraints": self.rows.slopes.values,
            "multipliers": 0.0 - weights,
            "binding": self.binds,
            "unique_multipliers": self.is_unique | np.isnan(weights),
        }
        by_key = {name: self.feasible.by_key(array) for name, array in arrays.items()}
        return by_key | {"violation": float(self.violations.max())}

    def note(self, status: Status) -> str:
        """What the message should add, as sentences that each begin with a space."""
        if status == Status.UNBOUNDED or not self.rows.is_violated.any():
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
            f" Near here, {self._in_conflict(shares > SHARE * shares.max())}. {least} Another "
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
        names = [
            part.row_name(i)
            for part, rows in self.feasible.rows()
            for i in ([None] if chosen[rows].all() else np.flatnonzero(chosen[rows]).tolist())
            if part.size
        ]
        if len(names) > MOST_NAMED:
            names[MOST_NAMED:] = [f"{len(names) - MOST_NAMED:,} more"]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def standing(objective: Objective, x: np.ndarray, duals: Duals) -> Standing:
    with np.errstate(all="ignore"):
        rows = rows_at(merit(objective, duals.terms), x, duals)
        return Standing(objective, x, rows, sizes_of(objective, x, duals.extremes.sizes))
