"""From a descent that has ended to its `Run`."""

from typing import Any

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.descent.diagnosis import CHOSEN, explain, stable_rate
from jaxgd.descent.state import Position
from jaxgd.descent.stopping import Callback, Stretch
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem.minibatches import Minibatches
from jaxgd.problem.problem import Problem
from jaxgd.results import History, Run, Status
from jaxgd.runtime import devices
from jaxgd.verdict.verdict import Finding, Kind

PLACES = {
    Kind.SADDLE: Status.SADDLE,
    Kind.PLATEAU: Status.PLATEAU,
    Kind.UNBOUNDED: Status.UNBOUNDED,
    Kind.NOT_FINITE: Status.NOT_FINITE,
}
RUNAWAY = 1e20  # times the first cost: a fall this deep that ends in overflow has no bottom


def judge(problem: Problem, descent: Descent) -> tuple[Status, Finding, str]:
    """The status, the verdict at the point that the run returns, and the message."""
    run_state, status, fault = descent.run_state, descent.ending, descent.fault
    assert status is not None
    finding = descent.finding
    if fault is None:
        finding = finding or descent.examine(descent.x, thorough=status not in CHOSEN)
        if finding.kind == Kind.NOT_FINITE:
            fault, status = finding.x, Status.NOT_FINITE
            if not np.isfinite(fault).all() and descent.steps:
                fault = run_state.xs.close(descent.steps)[-1]
        elif _is_slowly_diverging(descent, finding):
            status = Status.DIVERGED
        elif finding.kind == Kind.MINIMUM:
            status = status if status in CHOSEN else Status.CONVERGED
        elif descent.frozen and isinstance(descent.method, GradientDescent):
            finding = descent.examine(descent.x)
            status = PLACES.get(finding.kind, Status.STALLED)
        elif status not in CHOSEN or finding.left.max() <= 1:
            status = PLACES.get(finding.kind, status)
    if status in (Status.DIVERGED, Status.NOT_FINITE):
        best = run_state.start if run_state.best_x is None else run_state.best_x
        finding = descent.examine(best, thorough=False)
        if run_state.best_cost < -RUNAWAY * (abs(run_state.first_cost) + 1e-300) < 0:
            status = Status.UNBOUNDED
    assert finding is not None
    descent.fault = fault
    if status == Status.NOT_FINITE and descent.failed_at_start:
        descent.run_state.position = Position(descent.method_state, 0)
    is_located = status == Status.NOT_FINITE and fault is not None
    account = locate_not_finite(problem, np.asarray(fault)) if is_located else ""
    return status, finding, explain(descent, status, finding, account)


def _is_slowly_diverging(descent: Descent, finding: Finding) -> bool:
    """The steps ran out before the cost blew up, but the rate is beyond the stable one."""
    run_state, method = descent.run_state, descent.method
    if not isinstance(method, GradientDescent) or isinstance(descent.stepped, Minibatches):
        return False
    rise, fall = (
        finding.local.cost - run_state.best_cost,
        run_state.first_cost - run_state.best_cost,
    )
    is_quadratic = descent.judged.traits.degree <= 2
    if finding.kind == Kind.MINIMUM or not rise > (0 if is_quadratic else fall):
        return False
    return float(method.rate) > stable_rate(descent.judged, finding)


def finished(problem: Problem, descent: Descent, checkpoint: Any) -> Run:
    status, finding, message = judge(problem, descent)
    if status != Status.STOPPED and descent.steps:  # callbacks have not yet seen the last point
        costs, xs = np.array([finding.local.cost]), finding.x[None]
        for rule in descent.rules:
            if isinstance(rule, Callback):
                rule.steps_allowed(Stretch(descent.steps, 0, costs, xs, 0, problem.layout))
    converged = finding.kind == Kind.MINIMUM and not status.went_wrong
    return _run(descent, finding.x, finding.local.cost, converged, status, message, checkpoint)


def interrupted(descent: Descent, checkpoint: Any) -> Run:
    """The run so far, without the wait for a verdict. Its cost is the last that was recorded."""
    message = f"Interrupted after {descent.steps:,} steps. Continue with jaxgd.resume(run)."
    return _run(
        descent, descent.x, descent.last_cost, False, Status.INTERRUPTED, message, checkpoint
    )


def _run(
    descent: Descent,
    x: np.ndarray,
    cost: float,
    converged: bool,
    status: Status,
    message: str,
    checkpoint: Any,
) -> Run:
    run_state, layout, bounds = descent.run_state, descent.judged.layout, descent.judged.bounds
    costs, xs = run_state.costs.close(descent.steps), run_state.xs.close(descent.steps)
    return Run(
        params=layout.result(x.copy()),
        cost=cost,
        steps=descent.steps,
        converged=converged,
        status=status,
        message=message,
        history=History(costs, layout.tree(xs), run_state.costs.stride, run_state.xs.stride),
        method=descent.methods,
        learning_rate=descent.method.learning_rate(descent.method_state)
        if run_state.methods
        else None,
        path=descent.evaluated.path,
        device=devices.describe(descent.judged.sharding),
        at_bounds={} if bounds is None else bounds.sides(x, layout),
        checkpoint=checkpoint(descent),
    )
