"""`uncertainty`: standard errors for a run whose cost is a negative log-likelihood."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.request import judged
from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.blocks import blocks
from jaxgd.fitting.intervals.binding import kept_inside, restricted
from jaxgd.fitting.intervals.profile import Landscape
from jaxgd.fitting.intervals.scaling import refuse_scaled
from jaxgd.fitting.intervals.spread import on_bound, released_by, spread_of
from jaxgd.fitting.lockstep import Points, Stack
from jaxgd.fitting.options import MAX_PARAMETERS
from jaxgd.inputs.arrays import positive_number
from jaxgd.problem.agreement import same_gradient
from jaxgd.problem.merit import merit
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.results import Estimate, Run, Status
from jaxgd.verdict.finding import Cause
from jaxgd.verdict.local import Local
from jaxgd.verdict.messages import about_cause
from jaxgd.verdict.standing import Standing, standing
from jaxgd.verdict.tolerances import per_unit
from jaxgd.verdict.verdict import examine

HEAVY_WORK = 10**5  # numbers computed; with so many rows, the Hessian barely changes on a profile


def uncertainty(run: Run, errordef: float | None = None) -> Estimate:
    """Standard errors from the inverse Hessian at the minimum of `run`.

    Args:
        errordef: The rise in the cost at one standard error, as in MINUIT: 1 for a chi-square, and
            0.5 for a negative log-likelihood summed over the observations. Without it the cost is
            taken as the second, unless it is plainly a mean, or a squared error of another scale.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda mean: ((mean - 3) / 0.5) ** 2, 0)
    >>> round(uncertainty(run, errordef=1).stderr, 6)
    0.5
    """
    if not isinstance(run, Run):
        raise InputTypeError(
            f"uncertainty takes the result of minimize, not a {type(run).__name__}."
        )
    rise = 0.5 if errordef is None else positive_number(errordef, "errordef")
    if not run.converged:
        raise InputError(f"Errors have meaning only at a minimum. {run.message}")
    request = run.checkpoint.request
    problem = request.traced(run.params)
    if problem.layout.size > MAX_PARAMETERS:
        raise InputError(f"A covariance is limited to {MAX_PARAMETERS:,} parameters.")
    objective, x = _with_quick_hessian(judged(problem)), problem.start
    local, hessian, stands = _model(problem, objective, run)
    spread = spread_of(problem.layout, x, local, objective.bounds)
    spread = replace(spread, scatter=math.sqrt(2 * rise), refit=Refit(request, run.params, hessian))
    if objective.bounds is not None and on_bound(objective.bounds, x).any():
        spread = replace(spread, released=released_by(hessian, objective, stands))
    if errordef is None:
        refuse_scaled(objective, x, spread.root)
        meaning = "the cost as a summed negative log-likelihood. For a chi-square, pass errordef=1"
    else:
        meaning = f"errordef={rise:g}"
    message = f"Errors are from the Hessian, with {meaning}.{spread.remark()}"
    return Estimate(**spread.fields(), converged=True, status=Status.CONVERGED, message=message)


def _with_quick_hessian(objective: Objective) -> Objective:
    fast = accelerate(objective)
    return replace(objective, for_hessian=fast.evaluator) if fast.evaluator.streams else objective


def _model(problem: Problem, objective: Objective, run: Run) -> tuple[Local, Any, Standing | None]:
    """The cost's model at its minimum; its Hessian, or the Lagrangian's; and any constraints."""
    x, state, feasible = problem.start, run.checkpoint.run_state, objective.constraints
    duals = None
    if feasible is not None:
        method = run.checkpoint.request.plan(problem, objective)[state.stage].method
        duals = method.duals(state.position.state)
    judge = objective if duals is None else merit(objective, duals.terms)
    finding = examine(judge, x, state.start, dense=MAX_PARAMETERS)
    if finding.cause == Cause.RULE:
        raise InputError(f"The gradient gives no errors. {about_cause(objective, finding)}")
    if finding.at_kink:
        raise InputError("The minimum lies at a kink, where curvature gives no errors.")
    if feasible is None or duals is None:
        return finding.local, finding.local.hessian, None
    stands = standing(objective, x, duals)
    hessian = objective.derivatives(x)[2] + feasible.hessian(x, stands.rows.weights * stands.binds)
    local = restricted(run.cost, hessian, stands.gradients, finding.local.held, objective.eps)
    return local, hessian, stands


@dataclass(frozen=True)
class Refit:
    request: Any
    params: Any
    hessian: np.ndarray

    def landscape(self, x: np.ndarray) -> Landscape:
        objective = judged(self.request.traced(self.params))
        stack = Stack(objective, {})
        landscape = Landscape(
            x, objective.bounds, objective.eps, kept_inside(stack.points, objective.constraints, x)
        )
        if objective.work * len(x) < HEAVY_WORK or objective.constraints is not None:
            return landscape
        hessian, fast = self.hessian, accelerate(objective)
        off = objective.clip(x + 2 * per_unit(abs(hessian.diagonal()))).astype(x.dtype)
        if fast.evaluator.streams and same_gradient(objective, fast, off):
            stack = Stack(fast, {})

        def rough(xs: np.ndarray, rows: np.ndarray) -> Points:
            cost, gradient = stack.map(Objective.value_and_grad, xs, rows)
            curvature = blocks(np.broadcast_to(hessian, (len(xs), *hessian.shape)))
            return Points(xs, cost.astype(float), gradient.astype(float), curvature)

        return landscape._replace(rough=rough)
