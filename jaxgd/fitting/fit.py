"""`fit`: a model's parameters from data, with errors."""

from collections.abc import Callable
from typing import Any

from jaxgd.errors import FitError
from jaxgd.fitting.model import read_model
from jaxgd.fitting.observations import read_observations
from jaxgd.fitting.options import Options
from jaxgd.fitting.single import fit_model
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fit


def fit(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    start: Any = None,
    sigma: Any = None,
    *,
    absolute_sigma: bool = False,
    noise: str | None = None,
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
        sigma: The standard deviation of each point, or one for all, or the covariance matrix.
        absolute_sigma: Take `sigma` as it is. By default only its ratios matter, and the errors
            are scaled to the scatter about the fit, as in SciPy.
        noise: "poisson" if `y` are counts, whose means the model gives.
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
    options = Options(bounds, noise, absolute_sigma, loss, loss_scale, missing, progress, device)
    read, vector = read_model(model, start, bounds)
    data = read_observations(x, y, sigma, noise, absolute_sigma)
    return converged(fit_model(read, vector, data, options))


def converged(result: Fit) -> Fit:
    if not result.converged:
        raise FitError(f"{result.message} The partial result is this exception's `fit`.", result)
    return result
