"""The cause and the fix, in plain words and numbers, for each way that a run can end."""

import numpy as np

from jaxgd.descent import rates
from jaxgd.descent.descent import Descent
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.results import Status
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.messages import CENTRE as CENTRE
from jaxgd.verdict.messages import about_cause, about_minimum
from jaxgd.verdict.tolerances import LONGEST_TAIL, NEARLY, SHORTEST_TAIL, digits

CHOSEN = (Status.COMPLETED, Status.STOPPED)
RUN_OFF = 2.5  # orders of magnitude; a start is seldom that far out
LEAVE_OUT = "leave out method= to let jaxgd choose one"


def explain(descent: Descent, status: Status, finding: Finding, fault: str = "") -> str:
    """`fault` is the account of a NaN, if there was one."""
    objective, steps = descent.judged, _count(descent.steps, "step")
    names, cause = objective.layout.listed(finding.involved), about_cause(objective, finding)
    match status:
        case Status.CONVERGED:
            return converged_message(objective, finding, descent.steps)
        case Status.DIVERGED if descent.method.adaptive:
            return (
                f"After {steps} a step crossed an edge at which the cost leaps up. Set a bound "
                "just short of that edge. The parameters are the best that were met."
            )
        case Status.DIVERGED:
            return (
                f"Diverged after {steps}: the cost grew. {_rate_advice(descent, finding)} "
                "The parameters are the best that were met."
            )
        case Status.NOT_FINITE if descent.failed_at_start:
            return f"At the start, {fault}"
        case Status.NOT_FINITE:
            advice = "" if descent.method.adaptive else f" {_rate_advice(descent, finding)}"
            return f"After {steps}, {fault}{advice} The parameters are the best that were met."
        case Status.UNBOUNDED if finding.cause == Cause.SINGULAR:
            return cause
        case Status.UNBOUNDED:
            return (
                f"The cost falls without bound along {names or 'the last steps'}, so it has no "
                "minimum that way. Check its sign, or add bounds or a penalty."
            )
        case Status.SADDLE:
            return (
                f"Stopped at a saddle, not a minimum: the gradient is zero, but the cost falls "
                f"along {names}. Start somewhere less symmetric, or {LEAVE_OUT}."
            )
        case Status.INFEASIBLE:
            return f"No feasible point was found in {steps}."
        case Status.PLATEAU:
            return f"Stopped on a plateau after {steps}. {cause}"
    reason = descent.rule.reason if descent.rule else "another process asked to"
    opening = {
        Status.COMPLETED: f"Took the {steps} asked for",
        Status.STOPPED: f"Stopped after {steps} because {reason}",
        Status.STEP_LIMIT: f"Reached the limit of {steps}",
        Status.STALLED: f"Stalled after {steps}",
    }[status]
    if finding.kind == Kind.MINIMUM:
        return f"{opening}, and converged.{about_minimum(objective, finding)}"
    if status == Status.STOPPED:  # on purpose, so there is nothing to cure
        cause = _wrong_formula(descent, finding) or cause * (finding.cause == Cause.RULE)
    else:
        cause = _wrong_formula(descent, finding) or cause or _why_short(descent, status, finding)
    return f"{opening}, short of the minimum{_distance(objective, finding)}. {cause}".rstrip()


def converged_message(objective: Objective, finding: Finding, steps: int) -> str:
    return f"Converged in {_count(steps, 'step')}.{about_minimum(objective, finding)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _distance(objective: Objective, finding: Finding) -> str:
    worst = int(np.argmax(np.nan_to_num(finding.left)))
    step, name = finding.local.step[worst], objective.layout.name(worst)
    is_guide = not objective.traits.kinked and finding.cause in (Cause.UNKNOWN, Cause.CORRELATED)
    if not (is_guide and finding.left[worst] > 1 and np.isfinite(step)):
        return ""
    qualifier = "at least" if finding.local.rough else "about"
    return f": {name} = {finding.x[worst]:.7g} has {qualifier} {abs(step):.2g} to go"


def _rate_advice(descent: Descent, finding: Finding) -> str:
    if disagreement := _wrong_formula(descent, finding):
        return disagreement
    if not isinstance(descent.method, GradientDescent):
        return f"Lower the optimiser's learning rate, or {LEAVE_OUT}."
    return rates.too_large(descent.judged, descent.method, finding)


def _wrong_formula(descent: Descent, finding: Finding) -> str:
    if getattr(descent.stepped, "formula", None) is None or descent.judged.formula is not None:
        return ""
    by_hand, true = descent.stepped.value_and_grad(finding.x)[1], finding.local.gradient
    if np.allclose(np.where(finding.local.held, 0, by_hand), true, 1e-2, 1e-3 * np.abs(true).max()):
        return ""
    return "The gradient= function disagrees with autodiff here. Run jaxgd.check_gradient on it."


def _why_short(descent: Descent, status: Status, finding: Finding) -> str:
    objective, method = descent.judged, descent.method
    if descent.draws is not None:
        finish = "" if status in CHOSEN else " To finish, pass this run as a start."
        return f"Minibatches leave noise in the parameters.{finish}"
    if method.adaptive and status not in CHOSEN and (drift := _drift(descent, status, finding)):
        return drift
    if method.adaptive and objective.traits.kinked and status not in CHOSEN:
        return (
            "The cost may have kinks or jumps, on which progress has died away. Smooth them, with "
            "jnp.sqrt(u**2 + tiny) for jnp.abs(u) say, or write them as bounds."
        )
    if status == Status.STALLED:
        return _why_stalled(descent, finding)
    if isinstance(objective, LeastSquares):
        return "The model may have more parameters than the data can pin down. Try a nearer start."
    crawl = ""
    if isinstance(method, GradientDescent) and not objective.traits.corners:
        crawl = rates.too_slow(objective, method, finding)
    if crawl or status in CHOSEN:
        return crawl
    return "Continue with jaxgd.resume(run)" + ("." if method.adaptive else f", or {LEAVE_OUT}.")


def _drift(descent: Descent, status: Status, finding: Finding) -> str:
    """Names the parameters that have come a long way and are still far from settled."""
    start, x, traits = descent.run_state.start, finding.x, descent.judged.traits
    with np.errstate(all="ignore"):
        orders = np.abs(np.log10(np.abs(x / np.where(start == 0, 1, start))))
    is_off = (orders > RUN_OFF) & (np.abs(x) > (start == 0))
    is_off &= finding.left > (NEARLY if status == Status.STALLED else 1)
    if traits.fading and status == Status.STALLED:
        # Along an exponential tail the step stays as long, however far the run has come.
        step = np.abs(finding.local.step)
        is_tail = (SHORTEST_TAIL * step < np.abs(x - start)) & (np.abs(x) > np.abs(start))
        is_off |= is_tail & (step > np.abs(x) / LONGEST_TAIL) & (finding.left > 1)
    if traits.degree <= 2 or traits.kinked or not is_off.any():
        return ""
    name = descent.judged.layout.name
    first = np.flatnonzero(is_off)[:5].tolist()
    moves = [f"{name(i)} from {start[i]:.3g} to {x[i]:.3g}" for i in first]
    return (
        f"Parameters are running off: {', '.join(moves)}. The lowest cost that way may be a limit "
        "that no point reaches. Add bounds or a penalty, or start elsewhere."
    )


def _why_stalled(descent: Descent, finding: Finding) -> str:
    objective = descent.judged
    lost = f"The steps are lost in the rounding of {objective.traits.precision.name}"
    cure = "Use float64 for the start and the data" if digits(objective.eps) > 1e-6 else ""
    if not descent.method.adaptive:
        return f"{lost}. {cure or 'Raise the learning rate'}, or {LEAVE_OUT}."
    if objective.traits.inexact:
        return "The steps are lost in the error of a solver in the cost. Tighten its tolerance."
    if objective.constraints is not None and not cure:
        return "No step that keeps to the constraints was found to help. Try another start."
    return f"{lost}. {cure}." if cure else f"{lost}."
