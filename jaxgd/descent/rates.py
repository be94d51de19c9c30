"""What the curvature says about a learning rate: whether it is stable, and how slow."""

import math

import numpy as np

from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.problem.objective import Objective
from jaxgd.verdict import krylov
from jaxgd.verdict.finding import Finding


def _momentum(method: GradientDescent) -> float:
    return 0.0 if method.momentum is None else float(method.momentum)


def _eigenvalues(finding: Finding) -> np.ndarray | None:
    hessian, free = finding.local.hessian, ~finding.local.held
    return None if hessian is None else np.linalg.eigvalsh(hessian[np.ix_(free, free)])


def stable_rate(objective: Objective, method: GradientDescent, finding: Finding) -> float:
    """The largest rate that is stable here: 2 (1 + momentum) over the largest curvature."""
    if (values := _eigenvalues(finding)) is not None:
        largest = values.max(initial=0)
    else:
        rounds = krylov.POWER_ROUNDS
        largest = float(objective.iterate(krylov.largest_curvature, finding.x, evaluations=rounds))
    return 2 * (1 + _momentum(method)) / largest if largest > 0 else math.inf


def too_large(objective: Objective, method: GradientDescent, finding: Finding) -> str:
    rate, limit = float(method.rate), stable_rate(objective, method, finding)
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


def too_slow(objective: Objective, method: GradientDescent, finding: Finding) -> str:
    """How long the descent would still need, from the Hessian's eigenvalues."""
    if (values := _eigenvalues(finding)) is None or not values.size:
        return ""
    rate, limit = float(method.rate), stable_rate(objective, method, finding)
    if rate >= limit * (1 - 1e-12):
        return too_large(objective, method, finding)
    if rate * values[0] <= 1e-300 or finding.left.max() <= 1:
        return ""
    shrink = min(_shrink(rate * value, _momentum(method)) for value in values[[0, -1]])
    remaining = math.log(min(finding.left.max(), 1e16)) / -math.log1p(-min(shrink, 0.999))
    return (
        f"The condition number is {values[-1] / values[0]:.2g} and the largest stable rate is "
        f"{limit:.3g}, so at rate {rate:.3g} about {float(f'{remaining:.2g}'):,.0f} more "
        "steps are needed. Newton's method, the default, needs a handful."
    )


def _shrink(pull: float, momentum: float) -> float:
    """The share of the error that a step removes along an axis, with `pull` = rate * curvature.

    The error goes as zᵏ, for the larger root of z² - (1 + momentum - pull) z + momentum.
    """
    pull = min(pull, 2 * (1 + momentum) - pull)
    middle = 1 - momentum + pull
    if middle * middle < 4 * pull:  # it rings
        return 1 - math.sqrt(momentum)
    return 2 * pull / (middle + math.sqrt(middle * middle - 4 * pull))
