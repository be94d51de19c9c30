"""The cause and the fix, in plain words and numbers, for each way that a run can end."""

import math

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.minibatches import Minibatches
from jaxgd.problem.objective import Objective
from jaxgd.results import Status
from jaxgd.verdict import krylov
from jaxgd.verdict.tolerances import digits
from jaxgd.verdict.verdict import Finding, Kind

CHOSEN = (Status.COMPLETED, Status.STOPPED)
LEAVE_OUT = "leave out method= to let jaxgd choose one"
CENTRE = (
    "Some parameters are too strongly correlated for the precision to tell apart. Centre x, by "
    "subtracting its mean, and scale or drop features that nearly repeat each other."
)


def stable_rate(objective: Objective, finding: Finding) -> float:
    """The largest rate at which gradient descent is stable here: 2 over the largest curvature."""
    hessian, free = finding.local.hessian, ~finding.local.held
    if hessian is None:
        largest = float(objective.fetch(krylov.largest_curvature, finding.x))
    else:
        largest = np.linalg.eigvalsh(hessian[np.ix_(free, free)]).max(initial=0)
    return 2 / largest if largest > 0 else math.inf


def explain(descent: Descent, status: Status, finding: Finding, fault: str = "") -> str:
    """`fault` is the account of a NaN, if there was one."""
    objective, steps = descent.judged, _count(descent.steps, "step")
    names = objective.layout.listed(finding.involved)
    match status:
        case Status.CONVERGED:
            return converged_message(objective, finding, descent.steps)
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
        case Status.PLATEAU:
            return (
                f"Stopped on a plateau: here the cost barely depends on {names}. Either its lowest "
                "value lies at infinity, as with separable classes, which a penalty or bounds "
                "cure; or the start was too far out, so start where the parameter has an effect."
            )
    reason = descent.rule.reason if descent.rule else "another process asked to"
    opening = {
        Status.COMPLETED: f"Took the {steps} asked for",
        Status.STOPPED: f"Stopped after {steps} because {reason}",
        Status.STEP_LIMIT: f"Reached the limit of {steps}",
        Status.STALLED: f"Stalled after {steps}",
    }[status]
    if finding.kind == Kind.MINIMUM:
        return f"{opening}, and converged.{_about_minimum(objective, finding)}"
    cause = _wrong_formula(descent, finding) or _why_short(descent, status, finding)
    return f"{opening}, short of the minimum{_distance(objective, finding)}. {cause}"


def converged_message(objective: Objective, finding: Finding, steps: int) -> str:
    return f"Converged in {_count(steps, 'step')}.{_about_minimum(objective, finding)}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _about_minimum(objective: Objective, finding: Finding) -> str:
    layout, notes = objective.layout, ""
    if objective.bounds is not None:
        sides = objective.bounds.sides(finding.x, layout)
        held = [f"{name} is at its {side} bound" for name, side in sides.items() if side != "fixed"]
        more = f", and {len(held) - 5:,} more are at a bound" if len(held) > 5 else ""
        notes += f" {', '.join(held[:5])}{more}." if held else ""
    if finding.at_kink:
        notes += " The minimum lies at a kink."
    if finding.involved and not isinstance(objective, LeastSquares):  # a fit says it its own way
        notes += (
            " The minimum is not unique: the cost is flat along a direction in "
            f"{layout.listed(finding.involved)}."
        )
    return notes


def _distance(objective: Objective, finding: Finding) -> str:
    worst = int(np.argmax(np.nan_to_num(finding.left)))
    step, name = finding.local.step[worst], objective.layout.name(worst)
    if not finding.left[worst] > 1 or not np.isfinite(step) or objective.traits.kinked:
        return ""
    qualifier = "at least" if finding.local.rough else "about"
    return f": {name} = {finding.x[worst]:.7g} has {qualifier} {abs(step):.2g} to go"


def _rate_advice(descent: Descent, finding: Finding) -> str:
    if disagreement := _wrong_formula(descent, finding):
        return disagreement
    if not isinstance(descent.method, GradientDescent):
        return f"Lower the optimiser's learning rate, or {LEAVE_OUT}."
    rate, limit = float(descent.method.rate), stable_rate(descent.judged, finding)
    if rate < limit * (1 - 1e-9):
        return (
            f"The learning rate {rate:.4g} is too large for the places that it led to. Lower it, "
            "or use gradient_descent() with no rate."
        )
    shown = f"{limit:.4g}"
    if not 0.01 <= limit < 1e4:
        shown = np.format_float_scientific(limit, 3, trim="-", exp_digits=1)
    return (
        f"The learning rate {rate:.4g} is too large: the largest stable rate here is "
        f"{shown}. Try {0.75 * limit:.2g}, or gradient_descent() with no rate."
    )


def _wrong_formula(descent: Descent, finding: Finding) -> str:
    if getattr(descent.stepped, "formula", None) is None or descent.judged.formula is not None:
        return ""
    by_hand, true = descent.stepped.value_and_grad(finding.x)[1], finding.local.gradient
    if np.allclose(np.where(finding.local.held, 0, by_hand), true, 1e-2, 1e-3 * np.abs(true).max()):
        return ""
    return "The gradient= function disagrees with autodiff here. Run jaxgd.check_gradient on it."


def _why_short(descent: Descent, status: Status, finding: Finding) -> str:
    objective, method = descent.judged, descent.method
    if finding.ill_conditioned:
        return CENTRE
    if isinstance(descent.stepped, Minibatches):
        return "Minibatches leave noise in the parameters. To finish, pass this run as a start."
    crawl = _crawl(descent, finding) if isinstance(method, GradientDescent) else ""
    if method.adaptive and objective.traits.kinked and status not in CHOSEN:
        return (
            "The cost has kinks or jumps, on which progress has died away. Smooth them, with "
            "jnp.sqrt(u**2 + tiny) for jnp.abs(u) say, or write them as bounds."
        )
    if status == Status.STALLED:
        precision = objective.traits.precision.name
        cure = "Use float64 for the start and the data" if digits(objective.eps) > 1e-6 else ""
        if not method.adaptive:
            cure = f"{cure or 'Raise the learning rate'}, or {LEAVE_OUT}"
        cure = cure or "Centre x and the other data, and take any large constant out of the cost"
        return f"The steps are lost in the rounding of {precision}. {cure}."
    if isinstance(objective, LeastSquares):
        return "The model may have more parameters than the data can pin down. Try a nearer start."
    return crawl or "Continue with jaxgd.resume(run)" + (
        "." if method.adaptive else f", or {LEAVE_OUT}."
    )


def _crawl(descent: Descent, finding: Finding) -> str:
    """How long plain descent would still need, from the Hessian's eigenvalues."""
    hessian, free = finding.local.hessian, ~finding.local.held
    if hessian is None or not free.any():
        return ""
    rate, values = (
        descent.method.learning_rate(descent.method_state),
        np.linalg.eigvalsh(hessian[np.ix_(free, free)]),
    )
    assert rate is not None
    if rate * values[-1] >= 2 - 1e-12:
        return _rate_advice(descent, finding)
    if rate * values[0] <= 1e-300 or finding.left.max() <= 1:
        return ""
    shrink = min(rate * values[0], 2 - rate * values[-1], 0.999)
    remaining = math.log(min(finding.left.max(), 1e16)) / -math.log1p(-shrink)
    return (
        f"The condition number is {values[-1] / values[0]:.2g} and the largest stable rate is "
        f"{2 / values[-1]:.3g}, so at rate {rate:.3g} about {float(f'{remaining:.2g}'):,.0f} more "
        "steps are needed. Newton's method, the default, needs a handful."
    )
