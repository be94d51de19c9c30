"""From a minimum to its `Fit`: the statistics, the scale of the errors and the message."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgd.fitting.fitted import Fitted
from jaxgd.fitting.statistics import goodness
from jaxgd.inputs.arrays import Array
from jaxgd.results import Fit, Status
from jaxgd.verdict.standing import Standing


class Misfit(NamedTuple):
    """What the residuals add up to. `points` and `constant` are as in `Weighed`."""

    chi_square: Array
    total: Array  # the chi-square of the best constant
    points: Array
    constant: Array


class Robust(NamedTuple):
    """Under a robust loss: the factor on the errors of least squares, its degrees of freedom, and
    the mean curvature of the loss."""

    scatter: float
    dof: float
    curvature: float


class Ending(NamedTuple):
    status: Status
    message: str
    steps: int
    method: str
    device: str


def summarise(
    fitted: Fitted,
    misfit: Misfit,
    residuals: np.ndarray,
    ending: Ending,
    robust: Robust | None = None,
    standing: Standing | None = None,
) -> Fit:
    """`fitted.spread` is yet to be scaled: by the noise, or as `robust` says."""
    spread, is_known = fitted.spread, fitted.data.noise.is_known
    chi_square, total, points, constant = misfit
    numbers = goodness(chi_square, total, points, spread.rank, constant, is_known)
    facts: dict[str, Any] = {name: value.item() for name, value in numbers.items()}
    scatter, dof = math.sqrt(facts["reduced_chi_square"]), max(facts["dof"], 1)
    scatter, dof, curvature = robust or ((1.0, math.inf, 1.0) if is_known else (scatter, dof, 1.0))
    converged = ending.status == Status.CONVERGED
    spread = replace(spread, scatter=scatter, dof=dof, curvature=curvature)
    if not (converged and math.isfinite(scatter)):
        spread = replace(spread, refit=None)
    if standing is not None:  # the cost is half the chi-square
        facts |= standing.fields()
        facts["multipliers"] = {key: 2 * value for key, value in facts["multipliers"].items()}
    return Fit(
        **spread.fields(),
        **facts,
        **ending._replace(message=ending.message + spread.remark() * converged)._asdict(),
        converged=converged,
        residuals=residuals,
        scatter=1.0 if is_known else scatter,
        dropped=fitted.data.dropped,
        model=replace(fitted, spread=spread),
    )
