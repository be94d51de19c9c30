"""The status of a descent that has ended."""

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.descent.diagnosis import CHOSEN, explain
from jaxgd.descent.rates import stable_rate
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem.problem import Problem
from jaxgd.results import Status
from jaxgd.verdict.finding import Finding, Kind

PLACES = {
    Kind.SADDLE: Status.SADDLE,
    Kind.PLATEAU: Status.PLATEAU,
    Kind.UNBOUNDED: Status.UNBOUNDED,
    Kind.NOT_FINITE: Status.NOT_FINITE,
    Kind.INFEASIBLE: Status.INFEASIBLE,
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
    if status == Status.NOT_FINITE and fault is not None:
        descent.fail_at(fault)
    is_located = status == Status.NOT_FINITE and fault is not None
    account = locate_not_finite(problem, np.asarray(fault)) if is_located else ""
    return status, finding, explain(descent, status, finding, account)


def _is_slowly_diverging(descent: Descent, finding: Finding) -> bool:
    """The steps ran out before the cost blew up, but the rate is beyond the stable one."""
    run_state, method = descent.run_state, descent.method
    if not isinstance(method, GradientDescent) or descent.draws is not None:
        return False
    rise, fall = (
        finding.local.cost - run_state.best_cost,
        run_state.first_cost - run_state.best_cost,
    )
    is_quadratic = descent.judged.traits.degree <= 2
    if finding.kind == Kind.MINIMUM or not rise > (0 if is_quadratic else fall):
        return False
    return float(method.rate) > stable_rate(descent.judged, method, finding)
