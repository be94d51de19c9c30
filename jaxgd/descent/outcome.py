"""From a course that has ended to its `Run`."""

from typing import Any

import numpy as np

from jaxgd.descent.course import Course
from jaxgd.descent.diagnosis import CHOSEN, explain, stable_rate
from jaxgd.descent.ledger import Position
from jaxgd.descent.stopping import Callback, Stretch
from jaxgd.descent.verdict import Finding, Kind
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem import devices
from jaxgd.problem.minibatches import Minibatches
from jaxgd.problem.problem import Problem
from jaxgd.results import History, Run, Status

PLACES = {
    Kind.SADDLE: Status.SADDLE,
    Kind.PLATEAU: Status.PLATEAU,
    Kind.UNBOUNDED: Status.UNBOUNDED,
    Kind.NOT_FINITE: Status.NOT_FINITE,
}
RUNAWAY = 1e20  # times the first cost: a fall this deep that ends in overflow has no bottom


def judge(problem: Problem, course: Course) -> tuple[Status, Finding, str]:
    """The status, the verdict at the point that the run returns, and the message."""
    ledger, status, fault = course.ledger, course.ending, course.fault
    assert status is not None
    finding = course.finding
    if fault is None:
        finding = finding or course.examine(course.x, thorough=status not in CHOSEN)
        if finding.kind == Kind.NOT_FINITE:
            fault, status = finding.x, Status.NOT_FINITE
            if not np.isfinite(fault).all() and course.steps:
                fault = ledger.xs.close(course.steps)[-1]
        elif _is_slowly_diverging(course, finding):
            status = Status.DIVERGED
        elif finding.kind == Kind.MINIMUM:
            status = status if status in CHOSEN else Status.CONVERGED
        elif course.frozen and isinstance(course.method, GradientDescent):
            finding = course.examine(course.x)
            status = PLACES.get(finding.kind, Status.STALLED)
        elif status not in CHOSEN or finding.left.max() <= 1:
            status = PLACES.get(finding.kind, status)
    if status in (Status.DIVERGED, Status.NOT_FINITE):
        best = ledger.start if ledger.best_x is None else ledger.best_x
        finding = course.examine(best, thorough=False)
        if ledger.best_cost < -RUNAWAY * (abs(ledger.first_cost) + 1e-300) < 0:
            status = Status.UNBOUNDED
    assert finding is not None
    course.fault = fault
    if status == Status.NOT_FINITE and course.failed_at_start:
        course.ledger.position = Position(course.state, 0)
    is_located = status == Status.NOT_FINITE and fault is not None
    account = locate_not_finite(problem, np.asarray(fault)) if is_located else ""
    return status, finding, explain(course, status, finding, account)


def _is_slowly_diverging(course: Course, finding: Finding) -> bool:
    """The steps ran out before the cost blew up, but the rate is beyond the stable one."""
    ledger, method = course.ledger, course.method
    if not isinstance(method, GradientDescent) or isinstance(course.stepped, Minibatches):
        return False
    rise, fall = finding.local.cost - ledger.best_cost, ledger.first_cost - ledger.best_cost
    is_quadratic = course.judged.traits.degree <= 2
    if finding.kind == Kind.MINIMUM or not rise > (0 if is_quadratic else fall):
        return False
    return float(method.rate) > stable_rate(course.judged, finding)


def finished(problem: Problem, course: Course, checkpoint: Any) -> Run:
    status, finding, message = judge(problem, course)
    if status != Status.STOPPED and course.steps:  # callbacks have not yet seen the last point
        costs, xs = np.array([finding.local.cost]), finding.x[None]
        for rule in course.rules:
            if isinstance(rule, Callback):
                rule.steps_allowed(Stretch(course.steps, 0, costs, xs, 0, problem.layout))
    converged = finding.kind == Kind.MINIMUM and not status.went_wrong
    return _run(course, finding.x, finding.local.cost, converged, status, message, checkpoint)


def interrupted(course: Course, checkpoint: Any) -> Run:
    """The run so far, without the wait for a verdict. Its cost is the last that was recorded."""
    message = f"Interrupted after {course.steps:,} steps. Continue with jaxgd.resume(run)."
    return _run(course, course.x, course.last_cost, False, Status.INTERRUPTED, message, checkpoint)


def _run(
    course: Course,
    x: np.ndarray,
    cost: float,
    converged: bool,
    status: Status,
    message: str,
    checkpoint: Any,
) -> Run:
    ledger, layout, bounds = course.ledger, course.judged.layout, course.judged.bounds
    costs, xs = ledger.costs.close(course.steps), ledger.xs.close(course.steps)
    return Run(
        params=layout.result(x.copy()),
        cost=cost,
        steps=course.steps,
        converged=converged,
        status=status,
        message=message,
        history=History(costs, layout.tree(xs), ledger.costs.stride, ledger.xs.stride),
        method=course.methods,
        learning_rate=course.method.learning_rate(course.state) if ledger.methods else None,
        path=course.evaluated.path,
        device=devices.describe(course.judged.home),
        at_bounds={} if bounds is None else bounds.sides(x, layout),
        checkpoint=checkpoint(course),
    )
