"""`fit`: a model's parameters from data, with errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.descent.local import from_normal_equations
from jaxgd.errors import FitError, InputError, unknown_name
from jaxgd.fitting.model import Model, forms, read_model
from jaxgd.fitting.observations import Observations, least_squares, read_observations
from jaxgd.fitting.solve import Solution, solve, solve_robustly
from jaxgd.fitting.statistics import goodness, total_squares
from jaxgd.fitting.uncertainty import estimate_fields, rank_of
from jaxgd.problem import devices
from jaxgd.problem.arrays import Array, positive_number
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.least_squares import LOSSES, LeastSquares, residuals
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fit, Status

MAX_PARAMETERS = 5000  # the covariance alone is then 200 MB


@dataclass(frozen=True)
class Options:
    absolute_sigma: bool = False
    bounds: Any = None
    loss: str | None = None
    loss_scale: float | None = None
    missing: str = "raise"
    progress: bool | None = None
    device: Any = None
    centred: bool = True  # whether R-squared compares with the mean, or with zero


def fit(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    start: Any = None,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    bounds: Any = None,
    loss: str | None = None,
    loss_scale: float | None = None,
    missing: str = "raise",
    progress: bool | None = None,
    device: Any = None,
) -> Fit:
    """Fit `model` to `y` by least squares. Raises `FitError` if it does not reach a minimum.

    Args:
        model: Called as `model(x, **params)` for a dict, or `model(x, *params)` for a sequence.
        x: One predictor, or several as a tuple, dict, matrix or data frame.
        start: First values. By default, those in the model's signature, or 1.
        sigma: The standard deviation of each point, or one for all.
        absolute_sigma: Take `sigma` as it is. By default only its ratios matter, and the errors
            are scaled to the scatter about the fit, as in SciPy.
        bounds: (low, high) pairs, as for `minimize`. Equal ends fix a parameter.
        loss: "huber", "soft_l1" or "cauchy", which give outliers less weight.
        loss_scale: The residual, over sigma, at which that begins. By default it is estimated.
        missing: "drop" leaves out rows with NaN or masked values, which are otherwise refused.

    >>> result = fit(lambda t, rate: jnp.exp(-rate * t), [0, 1, 2], [1.0, 0.5, 0.25], {"rate": 1})
    >>> round(result.params["rate"], 6)
    0.693147
    """
    refuse_tracers("fit", [x, y, start])
    options = Options(absolute_sigma, bounds, loss, loss_scale, missing, progress, device)
    return converged(fit_model(*read_model(model, start), read_observations(x, y, sigma), options))


def converged(result: Fit) -> Fit:
    if not result.converged:
        raise FitError(f"{result.message} The partial result is this exception's `fit`.", result)
    return result


def fit_model(model: Model, start: np.ndarray, data: Observations, options: Options) -> Fit:
    """The fit, whether or not it converged."""
    _check(options, start.size)
    model, data, problem = least_squares(
        model, start, data, options.bounds, options.missing, options.device
    )
    if options.loss is None:
        return summarise(model, data, solve(problem, options.progress), options)
    solution = solve_robustly(problem, options.loss, options.loss_scale, options.progress)
    return summarise(model, data, solution, options)


def _check(options: Options, size: int) -> None:
    if options.loss is not None and options.loss not in LOSSES:
        raise unknown_name("The loss", options.loss, LOSSES)
    if options.loss_scale is not None:
        positive_number(options.loss_scale, "loss_scale")
        if options.loss is None:
            raise InputError("loss_scale has no effect without loss=, such as loss='huber'.")
    if size > MAX_PARAMETERS:
        raise InputError(
            f"A fit takes up to {MAX_PARAMETERS:,} parameters, not {size:,}, since it holds their "
            "covariance. Use jaxgd.minimize."
        )


def summarise(model: Model, data: Observations, solution: Solution, options: Options) -> Fit:
    objective, finding, y, sigma = solution.objective, solution.finding, data.y, data.sigma
    if devices.is_mesh(objective.home):  # the residuals stay sharded
        scaled = run_compiled(residuals, objective, finding.x)
    else:
        scaled = objective.fetch(residuals, finding.x)
    chi_square, inflation = 2 * finding.local.cost, None
    if objective.loss is not None:
        chi_square = float((scaled * scaled).sum())
        plain = from_normal_equations(replace(objective, loss=None), finding.x, finding.local.held)
        finding = replace(finding, local=plain)
        inflation = _robust_scatter(objective, finding.x, rank_of(finding))

    weight = None if sigma is None else 1 / sigma.ravel()
    log_sigmas = (
        0 if sigma is None else float(sigma.__array_namespace__().log(sigma).mean()) * y.size
    )
    total = float(total_squares(y.ravel(), weight, options.centred))
    absolute = options.absolute_sigma
    facts = goodness(chi_square, total, y.size, rank_of(finding), log_sigmas, absolute)
    facts = {name: value.item() for name, value in facts.items()}
    scatter = 1.0 if absolute else math.sqrt(facts["reduced_chi_square"])
    if objective.loss is not None and not absolute:
        scatter = inflation or scatter
    return Fit(
        **estimate_fields(objective, model.shown, finding, inflation or scatter, solution.message),
        **facts,
        converged=solution.status == Status.CONVERGED,
        status=solution.status,
        error_dof=math.inf if absolute and inflation is None else max(facts["dof"], 1),
        residuals=(-scaled if weight is None else -scaled / weight).reshape(y.shape),
        scatter=scatter,
        dropped=data.dropped,
        steps=solution.steps,
        method=solution.method,
        device=devices.describe(objective.home),
        x=data.x if model.columns else dict(forms(data.x))[model.form],
        y=y,
        sigma=sigma,
        model=model,
    )


def _influence_sums(objective: LeastSquares, x: Array) -> tuple[Array, Array, Array]:
    assert objective.loss is not None
    z, weight = objective.residuals(x) / objective.scale, LOSSES[objective.loss].weight
    influence, slope = jax.jvp(lambda z: z * weight(z), (z,), (jnp.ones_like(z),))
    return jnp.sum(influence**2), jnp.mean(slope), jnp.var(slope)


def _robust_scatter(objective: LeastSquares, x: np.ndarray, rank: int) -> float:
    """Huber's estimate of the factor on the least-squares errors, with his small-sample term."""
    squares, slope, variance = map(float, objective.fetch(_influence_sums, x))
    points = objective.points
    if points <= rank or slope <= 0:
        return math.inf
    correction = 1 + rank / points * variance / slope**2
    return correction * math.sqrt(squares / (points - rank)) / slope * float(objective.scale)
