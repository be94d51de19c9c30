"""`fit`: a model's parameters from data, with errors."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxgd.errors import FitError, InputError
from jaxgd.fitting.batches.starts import starts_by_label
from jaxgd.fitting.grouped.fit import fit_groups
from jaxgd.fitting.grouped.long_table import read_long_table
from jaxgd.fitting.model import read_model
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.errors_in_x import with_errors_in_x
from jaxgd.fitting.reading.observations import read_observations
from jaxgd.fitting.single import fit_model
from jaxgd.inputs.arrays import refuse_misaligned
from jaxgd.problem.problem import refuse_tracers
from jaxgd.results import Fit


def fit(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    start: Any = None,
    sigma: Any = None,
    *,
    sigma_x: Any = None,
    by: Any = None,
    shared: Sequence[str] | None = None,
    absolute_sigma: bool = False,
    noise: str | None = None,
    bounds: Any = None,
    constraints: Any = None,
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
        start: First values. By default those in the model's signature, or else they are sought.
        sigma: The standard deviation of each point, or one for all, or the covariance matrix.
        sigma_x: The standard deviations of x, for orthogonal distance regression.
        by: A label for each row. Each group has its own parameters, apart from those in `shared`.
        absolute_sigma: Take `sigma` as it is. By default only its ratios matter, and the errors
            are scaled to the scatter about the fit, as in SciPy.
        noise: "poisson" if `y` are counts, whose means the model gives.
        bounds: (low, high) pairs, as for `minimize`. Equal ends fix a parameter.
        constraints: As for `minimize`. Errors and degrees of freedom respect those that bind.
        loss: "huber", "soft_l1" or "cauchy", which give outliers less weight.
        loss_scale: The residual, over sigma, at which that begins. By default it is estimated.
        missing: "drop" leaves out rows with NaN or masked values, which are otherwise refused.

    >>> import jax.numpy as jnp
    >>> result = fit(lambda t, rate: jnp.exp(-rate * t), [0, 1, 2], [1.0, 0.5, 0.25], {"rate": 1})
    >>> round(result.params["rate"], 6)
    0.693147
    """
    refuse_tracers("fit", [x, y, start])
    options = Options(
        bounds, noise, absolute_sigma, loss, loss_scale, missing, progress, device, constraints
    )
    if by is not None:
        if constraints:
            raise InputError(
                "constraints= does not go with by=. Use bounds=, or write the model in parameters "
                "that meet the constraint."
            )
        table = read_long_table(x, y, sigma, by, options, sigma_x)
        read, starts = starts_by_label(model, start, bounds, table.groups)
        return converged(fit_groups(read, starts, table, shared, options))
    if shared is not None:
        raise InputError("shared= names what groups have in common. Give their labels as by=.")
    read, vector = read_model(model, start, bounds)
    data = read_observations(x, y, sigma, noise, absolute_sigma)
    if sigma_x is not None:
        refuse_misaligned({"x": x, "y": y, "sigma_x": sigma_x})
        data = with_errors_in_x(data, sigma_x)
    return converged(fit_model(read, vector, data, options))


def converged(result: Fit) -> Fit:
    if not result.converged:
        raise FitError(f"{result.message} The partial result is this exception's `fit`.", result)
    return result
