"""Finds the minimum of a least-squares problem: directly, or on the loop that `minimize` uses."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.descent import Descent
from jaxgd.descent.diagnosis import converged_message
from jaxgd.descent.driver import drive
from jaxgd.descent.outcome import judge
from jaxgd.descent.state import new_run_state
from jaxgd.errors import NotFiniteError
from jaxgd.fitting.intervals.binding import restricted
from jaxgd.fitting.linear import solve_linear
from jaxgd.fitting.plain import solve_plain
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.inputs.arrays import Array
from jaxgd.methods.bfgs import BFGS
from jaxgd.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgd.methods.plan import Stage, default_plan
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import Counts, LeastSquares
from jaxgd.problem.orthogonal import Orthogonal
from jaxgd.problem.problem import Problem
from jaxgd.results import Status
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.devices import is_mesh
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.local import Local, from_normal_equations
from jaxgd.verdict.messages import CENTRE
from jaxgd.verdict.standing import Standing, standing

# A long curved valley can take thousands of steps, so the limit is about a second's work.
STEP_WORK, FEWEST_STEPS, MOST_STEPS = 10**9, 500, 20_000
CAUTIOUS_DAMPING = 1e2
VANISHED = 1e-4  # standard errors from zero


@dataclass(frozen=True)
class Solution:
    objective: Any
    finding: Finding
    status: Status
    message: str
    steps: int
    method: str
    standing: Standing | None = None  # of any constraints
    residuals: np.ndarray | None = None  # if they came with it

    def scaled(self) -> Array:
        """The objective's residuals. They stay sharded, if the data are."""
        objective, x = self.objective, self.finding.x
        if is_mesh(objective.sharding):
            return run_compiled(type(objective).residuals, objective, x)
        return objective.residuals(x) if self.residuals is None else self.residuals


def is_linear(objective: Any) -> bool:
    """Whether one solve gives the answer. Fixed parameters do no harm, but other bounds do."""
    box = objective.bounds
    is_open = box is None or np.all(
        (box.low == box.high) | (np.isinf(box.low) & np.isinf(box.high))
    )
    return objective.traits.degree <= 1 and objective.loss is None and bool(is_open)


def solve(problem: Problem, progress: bool | None) -> Solution:
    objective, start = problem.objective, problem.start
    assert isinstance(objective, LeastSquares)
    if objective.constraints is not None:
        return _solve_constrained(problem, progress)
    if is_linear(objective):
        finding, steps = solve_linear(objective, start)
        if finding.kind == Kind.NOT_FINITE:
            raise NotFiniteError(f"At the start, {locate_not_finite(problem, start)}")
        if finding.kind == Kind.SHORT:
            message = f"The parameters cannot be had to full accuracy. {CENTRE}"
            return Solution(objective, finding, Status.STALLED, message, steps, "direct")
        message = "Solved directly, since the model is linear in its parameters."
        return Solution(objective, finding, Status.CONVERGED, message, steps, "direct")

    if (plain := solve_if_plain(objective, start)) is not None:
        return plain
    first = _descend(problem, start, LevenbergMarquardt(), progress)
    if first.status == Status.CONVERGED or first.finding.cause == Cause.RULE:
        return first
    if isinstance(objective, Counts) and (edge := _at_no_counts(problem, first, progress)):
        return edge
    # Bold first steps can strand a parameter, and a zero can hide the effect of another.
    retries = [(start, LevenbergMarquardt(CAUTIOUS_DAMPING))]
    if not start.all():
        moved = objective.clip(np.where(start == 0, 0.1, start).astype(start.dtype))
        retries.append((moved, LevenbergMarquardt()))
    for x, method in retries:
        again = _descend(problem, x, method, progress)
        # A poorer minimum is no answer to a cost that was still falling.
        is_no_worse = not again.finding.local.cost > first.finding.local.cost * (1 + 1e-6)
        if again.status == Status.CONVERGED and is_no_worse:
            return replace(again, steps=first.steps + again.steps)
    if first.status == Status.NOT_FINITE and first.steps == 0:
        raise NotFiniteError(first.message)
    return first


def _at_no_counts(problem: Problem, first: Solution, progress: bool | None) -> Solution | None:
    """Empty bins may pull their means down to zero, which is a bound that the user did not write.

    A parameter that has vanished there, as a background does, is given that bound.
    """
    objective, x, local = first.objective, first.finding.x, first.finding.local
    means = objective.fetch(Counts.means, x)
    if not np.isfinite(local.cost) or means.min() > VANISHED**2:
        return None
    low, high = objective.bounds or (np.full_like(x, -np.inf), np.full_like(x, np.inf))
    has_vanished = (
        (abs(x) * local.hessian_diagonal**0.5 < VANISHED) & (local.gradient > 0) & (low < 0)
    )
    if has_vanished.any():
        box = Bounds(np.where(has_vanished, 0, low), high)
        start = box.clip(np.where(has_vanished, 0, x))
        found = solve(
            replace(problem, objective=replace(objective, bounds=box), start=start), progress
        )
        if found.status == Status.CONVERGED and not found.finding.x[has_vanished].any():
            message = (
                f"{found.message} The mean of a count cannot be negative, which sets that bound."
            )
            return replace(found, message=message, steps=first.steps + found.steps)
    if (means >= 0).all() and first.finding.cause in (Cause.UNKNOWN, Cause.SINGULAR):
        message = (
            "The likelihood is highest where the model's mean falls to zero in an empty bin, so "
            "there is no minimum that has errors. Give bounds that keep the mean positive, such "
            "as (0, None) for a background."
        )
        return replace(first, message=message)
    return None


def _solve_constrained(problem: Problem, progress: bool | None) -> Solution:
    """From the free minimum, and unless that is feasible, from the start too.

    The free minimum is usually the nearer, but may be a mirror image of the one that is wanted.
    """
    objective, starts = problem.objective, [problem.start]
    assert objective.constraints is not None
    free = solve(replace(problem, objective=replace(objective, constraints=None)), progress)
    if free.status == Status.CONVERGED:
        is_met = not objective.constraints.violations(
            objective.constraints.values(free.finding.x)
        ).any()
        starts = [free.finding.x, *starts[is_met:]]
    found = [_run(problem, x, default_plan(objective), progress) for x in starts]
    lowest = min((s.finding.local.cost for s in found if s.status == Status.CONVERGED), default=0)
    best = min(
        found,
        key=lambda s: (s.status != Status.CONVERGED, s.finding.local.cost > lowest * (1 + 1e-6)),
    )
    finding = replace(best.finding, local=least_squares_model(best, objective))
    return replace(best, finding=finding, steps=best.steps + free.steps)


def least_squares_model(solution: Solution, objective: Any) -> Local:
    """That of `objective` at the solution, by JᵀJ, with what is held or binds there."""
    x, held = solution.finding.x, solution.finding.local.held
    if solution.standing is None:
        return from_normal_equations(objective, x, held)
    cost, _, gram = objective.normal_equations(x)
    return restricted(float(cost), gram, solution.standing.gradients, held, objective.eps)


def solve_if_plain(objective: LeastSquares, start: np.ndarray) -> Solution | None:
    """The solution, if a few steps lead to a clear minimum."""
    # With errors in x even a line has a second minimum, which the fit in y alone keeps clear of.
    if isinstance(objective, Orthogonal) and (near := solve_plain(objective.ordinary(), start)):
        start = near.finding.x
    if (plain := solve_plain(objective, start)) is None:
        return None
    finding, steps, residuals = plain
    ending = Status.CONVERGED, converged_message(objective, finding, steps), steps
    return Solution(objective, finding, *ending, LevenbergMarquardt.name, None, residuals)


def _descend(
    problem: Problem, x: np.ndarray, method: LevenbergMarquardt, progress: bool | None
) -> Solution:
    objective = problem.objective
    limit = int(np.clip(STEP_WORK // (objective.work * x.size), FEWEST_STEPS, MOST_STEPS))
    plan = [Stage(method, limit)] + [Stage(BFGS(), limit)] * objective.traits.kinked
    return _run(problem, x, plan, progress)


def _run(problem: Problem, x: np.ndarray, plan: list[Stage], progress: bool | None) -> Solution:
    objective = problem.objective
    descent = Descent(objective, accelerate(objective), plan, new_run_state(x), None)
    drive([descent], progress)
    status, finding, message = judge(problem, descent)
    stands = None if descent.duals is None else standing(objective, finding.x, descent.duals)
    message += stands.note(status) if stands else ""
    return Solution(objective, finding, status, message, descent.steps, descent.methods, stands)
