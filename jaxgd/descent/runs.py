"""From descents to their `Run`s: the part that `minimize`, `sweep` and `multistart` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.descent.arrival import converged_at
from jaxgd.descent.descent import Descent
from jaxgd.descent.driver import drive
from jaxgd.descent.outcome import judge
from jaxgd.descent.request import Request, interrupt, warn
from jaxgd.descent.state import RunState
from jaxgd.descent.stopping import Callback, NoImprovement, Stretch
from jaxgd.errors import NotFiniteError
from jaxgd.problem.problem import Problem
from jaxgd.results import History, Run, Status
from jaxgd.runtime import devices
from jaxgd.verdict.standing import standing
from jaxgd.verdict.verdict import Kind


@dataclass(frozen=True)
class Checkpoint:
    request: Request
    run_state: RunState
    was_reduced: bool


def run_all(
    problem: Problem,
    requests: Sequence[Request],
    descents: Sequence[Descent],
    progress: bool | None,
    gather: Callable[[list[Run]], Any],
) -> Any:
    """Drive the descents, and `gather` their runs into the result. Ctrl-C raises it, so far."""
    frozen = requests[0].frozen(problem)
    kept = [frozen if r is requests[0] else replace(frozen, method=r.method) for r in requests]
    try:
        drive(descents, progress)
        return gather([_finished(problem, *pair) for pair in zip(descents, kept)])
    except KeyboardInterrupt:
        interrupt(gather(list(map(_interrupted, descents, kept))))


def checked(run: Run) -> Run:
    """Raise if the run could not even start, and warn if it went wrong."""
    if run.status == Status.NOT_FINITE and run.steps == 0:
        raise NotFiniteError(run.message)
    if run.status.went_wrong:
        warn(run.message)
    return run


def _finished(problem: Problem, descent: Descent, request: Request) -> Run:
    note = _to_best_score(descent)
    if descent.is_random and descent.fault is None:
        x = descent.x if descent.finding is None else descent.finding.x
        run = _random(descent, request, x)
    else:
        status, finding, message = judge(problem, descent)
        x, converged = finding.x, finding.kind == Kind.MINIMUM and not status.went_wrong
        run = _run(descent, request, x, finding.local.cost, status, message)
        if converged:
            run = replace(run, converged=True, converged_at=converged_at(descent, finding))
    if run.status != Status.STOPPED and descent.steps:  # callbacks have not yet seen the last point
        for rule in descent.rules:
            if isinstance(rule, Callback):
                last = np.array([run.cost]), x[None]
                rule.steps_allowed(Stretch(descent.steps, 0, *last, 0, problem.layout))
    return replace(run, message=run.message + note) if note else run


def _to_best_score(descent: Descent) -> str:
    """If a rule keeps a score, the run returns the point with the lowest. Says so, if need be."""
    for rule in descent.rules:
        if isinstance(rule, NoImprovement):
            if descent.fault is None:
                rule.consider(descent.steps, descent.x, descent.judged.layout)
            if rule.best is not None and rule.best[1] != descent.steps and descent.fault is None:
                score, step, x = rule.best
                descent.return_to(x, rule)
                return (
                    f" The parameters are those of step {step:,}, which scored best: {score:.6g}."
                )
    return ""


def _random(descent: Descent, request: Request, x: np.ndarray) -> Run:
    status = descent.ending or Status.COMPLETED
    because = f" because {descent.rule.reason}" if descent.rule else ""
    message = (
        f"{'Stopped after' if status == Status.STOPPED else 'Took'} {descent.steps:,} steps"
        f"{because}. The cost is random, so no test can tell whether this is the minimum of its "
        "mean, and `cost` is one draw. For a verdict, fix the random numbers and leave out key=."
    )
    return _run(descent, request, x, float(descent.judged.value(x)), status, message)


def _interrupted(descent: Descent, request: Request) -> Run:
    """The run so far, without the wait for a verdict. Its cost is the last that was recorded."""
    message = f"Interrupted after {descent.steps:,} steps. Continue with jaxgd.resume(run)."
    return _run(descent, request, descent.x, descent.last_cost, Status.INTERRUPTED, message)


def _run(
    descent: Descent, request: Request, x: np.ndarray, cost: float, status: Status, message: str
) -> Run:
    state, layout, bounds = descent.run_state, descent.judged.layout, descent.judged.bounds
    costs, xs = state.costs.close(descent.steps), state.xs.close(descent.steps)
    history = History(costs, layout.tree(xs), state.costs.stride, state.xs.stride)
    if (auxiliary := descent.auxiliary) is not None and state.aux is not None:
        recorded = auxiliary.tree(state.aux.close(descent.steps))
        history = replace(history, aux=recorded, aux_stride=state.aux.stride)
    stands = None if (duals := descent.duals) is None else standing(descent.judged, x, duals)
    return Run(
        params=layout.result(x.copy()),
        cost=cost,
        steps=descent.steps,
        converged=False,
        status=status,
        message=message + (stands.note(status) if stands else ""),
        history=history,
        method=descent.methods,
        learning_rate=descent.method.learning_rate(descent.method_state) if state.methods else None,
        path=descent.evaluated.path,
        device=devices.describe(descent.judged.sharding),
        at_bounds={} if bounds is None else bounds.sides(x, layout),
        aux=None if auxiliary is None else auxiliary.at(x),
        checkpoint=Checkpoint(request, descent.checkpoint(), descent.evaluated.path == "quadratic"),
        **(stands.fields() if stands else {}),
    )
