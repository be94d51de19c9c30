"""Goodness of fit, for one fit or for arrays of them. The conventions are those of statsmodels."""

from typing import Any

import numpy as np

from jaxgd.inputs.arrays import Array, namespace


def sum_of_squares(values: Array) -> Array:
    """In float64, since squares of float32 values soon leave its range."""
    values = values.astype(float, copy=False)
    # einsum makes no temporary, and wakes no BLAS threads to compete with XLA's.
    is_numpy = isinstance(values, np.ndarray)
    return np.einsum("i,i", values, values) if is_numpy else (values * values).sum()


def total_squares(y: Array, weight: Array | None, centred: bool = True) -> Array:
    """The chi-square of the best constant, or of zero. `weight` is 1 / sigma: one, or one each."""
    y = y.astype(float, copy=False)
    if weight is None:
        return sum_of_squares(y - y.mean() if centred else y)
    weight = weight.astype(float, copy=False)
    squared = weight * weight
    mean = (squared * y).mean() / squared.mean() if centred else 0
    return sum_of_squares((y - mean) * weight)


def goodness(
    chi_square: Array, total: Array, points: Array, rank: Array, constant: Array, is_known: bool
) -> dict[str, Any]:
    """`constant` is -2 log L of a perfect fit. AIC is -2 log L + 2 rank."""
    xp = namespace(chi_square)
    chi_square, dof = xp.asarray(chi_square, float), points - rank
    with np.errstate(all="ignore"):
        misfit = chi_square if is_known else points * (xp.log(chi_square / points) + 1)
        deviance = misfit + constant
        return {
            "chi_square": chi_square,
            "reduced_chi_square": xp.where(dof > 0, chi_square / dof, np.inf),
            "dof": xp.asarray(dof),
            "r_squared": xp.where(total > 0, 1 - chi_square / total, np.nan),
            "aic": deviance + 2 * rank,
            "bic": deviance + xp.log(points) * rank,
        }
