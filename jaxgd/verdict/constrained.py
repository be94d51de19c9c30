"""The verdict under constraints: the point must be settled, and a minimum of the merit function."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.slopes import Slopes, feasibility_tolerance, slopes_at
from jaxgd.problem.feasible_set import MAX_DENSE_PARAMETERS
from jaxgd.problem.merit import Merit, cost_at, merit, next_multipliers, residuals
from jaxgd.problem.objective import Objective
from jaxgd.verdict.finding import Finding, Kind
from jaxgd.verdict.verdict import examine


class Rows(NamedTuple):
    """How each row of the constraints stands at a point."""

    slopes: Slopes
    weights: Array  # of the rows' gradients, with which they balance the cost's
    penalties: Array
    tolerances: Array
    is_violated: Array
    is_settled: Array  # all rows are met, and only those on a limit have weight


def rows_at(whole: Merit, x: Array, duals: Duals) -> Rows:
    feasible = whole.feasible
    slopes = slopes_at(feasible, x)
    share = feasibility_tolerance(feasible, whole.eps, whole.traits.kinked)
    tolerances = namespace(x).nan_to_num(share * slopes.reach(feasible, x, duals.largest), posinf=0)
    left, _ = residuals(feasible, duals.terms, slopes.values)
    is_violated = ~(feasible.violations(slopes.values) <= tolerances)
    weights = next_multipliers(feasible, duals.terms, slopes.values)
    return Rows(
        slopes,
        weights,
        duals.terms.penalties,
        tolerances,
        is_violated,
        (abs(left) <= tolerances).all(),
    )


def examine_constrained(
    objective: Objective,
    x: np.ndarray,
    start: np.ndarray,
    duals: Duals,
    has_proof: bool,
    thorough: bool,
) -> Finding:
    with np.errstate(all="ignore"):
        whole = merit(objective, duals.terms)
        rows = rows_at(whole, x, duals)
        is_thorough = thorough and rows.is_settled
        finding = examine(whole, x, start, is_thorough, MAX_DENSE_PARAMETERS, has_proof)
    if not rows.is_settled and finding.kind != Kind.NOT_FINITE:
        kind = Kind.INFEASIBLE if duals.has_given_up and rows.is_violated.any() else Kind.SHORT
        finding = Finding(kind, x, finding.local, finding.left)
    local = replace(finding.local, cost=float(cost_at(objective, x)))
    return replace(finding, local=local)
