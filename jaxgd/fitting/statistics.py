"""Goodness of fit, for one fit or for arrays of them. The conventions are those of statsmodels."""

from typing import Any

import numpy as np

from jaxgd.problem.arrays import Array


def total_squares(y: Array, weight: Array | None, centred: bool = True) -> Array:
    """The chi-square of the best constant, over the last axis. `weight` is 1 / sigma."""
    if weight is None:
        deviation = y - y.mean(-1, keepdims=True) * centred
    else:
        squared = weight * weight + y * 0
        mean = (squared * y).sum(-1, keepdims=True) / squared.sum(-1, keepdims=True)
        deviation = (y - mean * centred) * weight
    return (deviation * deviation).sum(-1)


def goodness(
    chi_square: Array, total: Array, points: Array, rank: Array, log_sigmas: Array, absolute: bool
) -> dict[str, Any]:
    """`log_sigmas` is the sum of the logarithms of sigma. AIC is -2 log L + 2 rank."""
    chi_square, dof = np.asarray(chi_square, float), points - rank
    with np.errstate(all="ignore"):
        misfit = chi_square if absolute else points * (np.log(chi_square / points) + 1)
        deviance = misfit + points * np.log(2 * np.pi) + 2 * log_sigmas
        return {
            "chi_square": chi_square,
            "reduced_chi_square": np.where(dof > 0, chi_square / dof, np.inf),
            "dof": np.asarray(dof),
            "r_squared": np.where(total > 0, 1 - chi_square / total, np.nan),
            "aic": deviance + 2 * rank,
            "bic": deviance + np.log(points) * rank,
        }
