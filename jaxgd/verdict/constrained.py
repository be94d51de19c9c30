"""The verdict under constraints: the point must be settled, and a minimum of the merit function."""

from dataclasses import replace

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.conjugate_gradients import SCALING_ROUNDS, Iterate, conjugate_gradients, signs
from jaxgd.methods.line_search import without
from jaxgd.methods.linear import inner
from jaxgd.methods.merit_newton import diagonals, stiff_solver
from jaxgd.methods.slopes import sizes_of, slopes_at
from jaxgd.problem.feasible_set import MAX_DENSE_PARAMETERS
from jaxgd.problem.merit import Merit, has_run_off, merit, next_multipliers
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import is_tracing
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.local import Local, from_hessian, is_finite, without_model
from jaxgd.verdict.optimality import local_model
from jaxgd.verdict.standing import Rows, rows_at, standing
from jaxgd.verdict.tolerances import KRYLOV_RESIDUAL, SLACK, extent
from jaxgd.verdict.verdict import examine
from jaxgd.verdict.ways import entries

__all__ = ["examine_constrained", "rows_at"]

FAR_ALONG = 1e8  # times the start: no valley of minima draws a parameter out so far
SADDLE_PRODUCTS = 100  # in looking for negative curvature; the preconditioner makes each count


def examine_constrained(
    objective: Objective,
    x: np.ndarray,
    start: np.ndarray,
    duals: Duals,
    has_proof: bool,
    thorough: bool,
) -> Finding:
    with np.errstate(all="ignore"):
        stands, (cost, gradient) = standing(objective, x, duals), objective.value_and_grad(x)
        held = objective.held(x, gradient)
        local = without_model(float(cost), without(objective, held, gradient), held)
        finding = Finding(Kind.SHORT, x, local, local.step)
        if duals.has_given_up:
            return replace(finding, kind=Kind.INFEASIBLE)
        if not is_finite(local):
            return replace(finding, kind=Kind.NOT_FINITE)
        if has_run_off(x) and has_run_off(cost.clip(max=0)) and not stands.rows.is_violated.any():
            return replace(finding, kind=Kind.UNBOUNDED, involved=(int(abs(x).argmax()),))
        if not (stands.rows.is_settled and duals.heeds_cost):
            return finding

        def examined(whole: Merit) -> Finding:
            return examine(whole, x, start, thorough, MAX_DENSE_PARAMETERS, has_proof)

        whole = merit(objective, duals.terms)
        found = _within_constraints(whole, examined(whole), duals)
        if found.kind == Kind.PLATEAU:
            # A valley that an idle row cuts off on one side looks like an asymptote.
            freed = examined(_relaxed(whole, x, stands.rows, duals))
            found = freed if freed.kind == Kind.MINIMUM else found
        # The rounding of stiff penalties can make a slope look like a flat valley.
        is_flat = found.kind == Kind.MINIMUM and found.involved and not whole.traits.kinked
        if is_flat and not stands.is_balanced:
            return finding
        # A curved constraint can make an asymptote of any cost, as x * y >= 1 does of x.
        is_far = abs(x) > FAR_ALONG * sizes_of(objective, start, abs(start)).max()
        if is_flat and not whole.feasible.is_linear and is_far[list(found.involved)].any():
            return replace(
                finding, kind=Kind.PLATEAU, involved=entries(is_far), cause=Cause.RUNAWAY
            )
    return replace(found, local=replace(found.local, cost=float(cost)))


def _within_constraints(whole: Merit, finding: Finding, duals: Duals) -> Finding:
    """Far outside the constraints a cost may outgrow any penalty, so a fall there shows nothing."""
    x, feasible = finding.x, whole.feasible
    if finding.kind == Kind.UNBOUNDED and finding.cause != Cause.SINGULAR:
        has_fallen = has_run_off(x)
        return finding if has_fallen else replace(finding, kind=Kind.SHORT, better=None)
    if finding.better is None:
        return finding
    lengths = slopes_at(feasible, x).lengths(sizes_of(whole, x, duals.extremes.sizes))
    is_near = (feasible.violations(feasible.values(finding.better)) <= lengths).all()
    return finding if is_near else replace(finding, better=None)


def _relaxed(whole: Merit, x: np.ndarray, rows: Rows, duals: Duals) -> Merit:
    """Without the rows that have no price. A minimum of that is a minimum with them."""
    feasible = whole.feasible
    prices = abs(rows.weights) * rows.slopes.reach(whole, x, duals.extremes)
    is_idle = (prices <= whole.eps**0.5 * prices.sum()) & (feasible.low < feasible.high)
    low, high = np.where(is_idle, -np.inf, feasible.low), np.where(is_idle, np.inf, feasible.high)
    relaxed = replace(feasible, low=low, high=high)
    return merit(replace(whole.cost, constraints=relaxed), whole.terms)


@local_model.register
def _(whole: Merit, x: Array, dense: int, guide: Objective | None) -> Local:
    if x.size <= max(dense, MAX_DENSE_PARAMETERS):
        return from_hessian(whole, x, guide)
    local = _from_products(whole, x)
    return local if is_tracing() else replace(local, doubtful=local.doubtful[local.doubtful.any(1)])


def _from_products(whole: Merit, x: Array) -> Local:
    """As in `krylov.py`, but the penalties are so stiff that the solves need their own factor."""
    xp, (cost, gradient), curvature = namespace(x), whole.value_and_grad(x), whole.curvature(x)
    held, (soft, total) = xp.asarray(whole.held(x, gradient)), diagonals(whole, curvature, x)
    gradient, total = xp.where(held, 0, gradient), xp.where(held, 0, total)
    precondition = stiff_solver(soft, curvature.jacobian, curvature.penalties, held)

    def solve(b: Array, accuracy: Array, limit: int | None = None) -> Iterate:
        never = np.False_
        return conjugate_gradients(
            curvature.times, b, precondition, accuracy, lambda _: never, limit
        )

    # Below the gradient's own rounding there is nothing to solve, and a flat valley would blow up.
    weights = next_multipliers(whole.feasible, whole.terms, whole.feasible.values(x))
    rounding = SLACK * whole.eps * (abs(weights) @ abs(curvature.jacobian) + soft * abs(x))
    floor = inner(rounding, xp.where(total > 0, rounding / soft, 0))
    squared = inner(gradient, precondition(gradient))
    accuracy = KRYLOV_RESIDUAL + xp.where(squared > 0, floor / squared, 0) ** 0.5
    down = solve(-gradient, accuracy)
    across = solve(signs(SCALING_ROUNDS, x) * soft**0.5, KRYLOV_RESIDUAL, SADDLE_PRODUCTS)

    direction = xp.where(down.stopped, down.direction, across.direction)
    direction /= extent(direction, total)
    is_doubtful, step = down.stopped | across.stopped, down.solution.astype(float)
    bend, gain = inner(direction, curvature.times(direction)), -inner(gradient, step)
    return Local(
        *(cost, gradient.astype(float), held, total.astype(float), step),
        doubtful=xp.where(is_doubtful, direction, 0)[None].astype(float),
        negative=(is_doubtful & (bend < -(whole.eps**0.5))).astype(int),
        axes=xp.where(gain > 0, step / gain**0.5, 0)[:, None],
        rough=~(down.stopped | (down.squared <= accuracy**2 * squared)),
        is_regular=np.False_,
    )
