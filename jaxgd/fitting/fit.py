"""`fit`: a model's parameters from data, with errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.errors import FitError, InputError, unknown_name
from jaxgd.fitting.missing import trace_present
from jaxgd.fitting.model import Fitted, Model, read_model
from jaxgd.fitting.observations import Observations, as_fitted, read_observations, refuse_too_few
from jaxgd.fitting.robust import robust_errors, solve_robustly
from jaxgd.fitting.solve import Solution, solve
from jaxgd.fitting.statistics import goodness, sum_of_squares, total_squares
from jaxgd.fitting.uncertainty import estimate_fields, rank_of
from jaxgd.inputs.arrays import Array, namespace, positive_number
from jaxgd.problem.least_squares import LOSSES, LeastSquares
from jaxgd.problem.problem import problem_from, refuse_tracers
from jaxgd.results import Fit, Status
from jaxgd.runtime import devices
from jaxgd.runtime.cache import run_compiled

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
        start: First values. By default, those in the model's signature, or 1, within the bounds.
        sigma: The standard deviation of each point, or one for all.
        absolute_sigma: Take `sigma` as it is. By default only its ratios matter, and the errors
            are scaled to the scatter about the fit, as in SciPy.
        bounds: (low, high) pairs, as for `minimize`. Equal ends fix a parameter.
        loss: "huber", "soft_l1" or "cauchy", which give outliers less weight.
        loss_scale: The residual, over sigma, at which that begins. By default it is estimated.
        missing: "drop" leaves out rows with NaN or masked values, which are otherwise refused.

    >>> import jax.numpy as jnp
    >>> result = fit(lambda t, rate: jnp.exp(-rate * t), [0, 1, 2], [1.0, 0.5, 0.25], {"rate": 1})
    >>> round(result.params["rate"], 6)
    0.693147
    """
    refuse_tracers("fit", [x, y, start])
    options = Options(absolute_sigma, bounds, loss, loss_scale, missing, progress, device)
    read, vector = read_model(model, start, bounds)
    return converged(
        fit_model(read.named_after(x), vector, read_observations(x, y, sigma), options)
    )


def converged(result: Fit) -> Fit:
    if not result.converged:
        raise FitError(f"{result.message} The partial result is this exception's `fit`.", result)
    return result


def fit_model(model: Model, start: np.ndarray, data: Observations, options: Options) -> Fit:
    """The fit, whether or not it converged."""
    _check(options, start.size)
    model, data, trace = trace_present(model, data, options.missing)
    if data.resident is not None and trace.arguments.arrays:
        trace = replace(trace, function=trace.function.with_data({0: data.resident}))
    problem = problem_from(
        trace, model.layout, start, options.bounds, options.device, "model", LeastSquares
    )
    refuse_too_few(data.y.size, problem.objective)
    if options.loss is None:
        solution, robust_scatter = solve(problem, options.progress), None
    else:
        solution = solve_robustly(problem, options.loss, options.loss_scale, options.progress)
        solution, robust_scatter = robust_errors(solution, data)
    return _summarise(model, as_fitted(data, model, problem), solution, robust_scatter, options)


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


def _summarise(
    model: Model,
    data: Observations,
    solution: Solution,
    robust_scatter: float | None,
    options: Options,
) -> Fit:
    objective, finding, absolute = solution.objective, solution.finding, options.absolute_sigma
    if devices.is_mesh(objective.sharding):  # the residuals stay sharded
        scaled = run_compiled(LeastSquares.residuals, objective, finding.x)
    else:
        scaled = objective.residuals(finding.x)
    facts = _facts(solution, scaled, data, options)
    factor = 1.0 if absolute else math.sqrt(facts["reduced_chi_square"])
    factor = factor if robust_scatter is None else robust_scatter
    estimate = estimate_fields(objective, model.shown, finding, factor, solution.message)
    return Fit(
        **estimate,
        **facts,
        converged=solution.status == Status.CONVERGED,
        status=solution.status,
        error_dof=math.inf if absolute and robust_scatter is None else max(facts["dof"], 1),
        residuals=_unscaled(scaled.reshape(data.y.shape), data.sigma),
        scatter=1.0 if absolute else factor,
        dropped=data.dropped,
        steps=solution.steps,
        method=solution.method,
        device=devices.describe(objective.sharding),
        x=data.x,
        y=data.y,
        sigma=data.sigma,
        model=Fitted(model, estimate["propagate"]),
    )


def _unscaled(scaled: Array, sigma: Array | None) -> Array:
    return -scaled if sigma is None else -scaled * sigma


def _facts(
    solution: Solution, scaled: Array, data: Observations, options: Options
) -> dict[str, Any]:
    finding, y, sigma = solution.finding, data.y, data.sigma
    is_known = scaled.dtype == np.float64 and finding.local.root is not None
    chi_square = 2 * finding.local.cost if is_known else float(sum_of_squares(scaled))
    weight, log_sigmas = None, 0.0
    if sigma is not None:
        weight = 1 / sigma.ravel()
        log_sigmas = float(namespace(sigma).log(sigma).mean()) * y.size
    total = float(total_squares(y.ravel(), weight, options.centred))
    rank, absolute = rank_of(finding), options.absolute_sigma
    facts = goodness(chi_square, total, y.size, rank, log_sigmas, absolute)
    return {name: value.item() for name, value in facts.items()}
