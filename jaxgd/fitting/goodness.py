"""The p-value of a fit: the chance of so large a chi-square or deviance, if the model is right.

A deviance follows the chi-square distribution only at high counts. So it is compared with its exact
mean, and with its variance given the fitted parameters.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.problem.least_squares import Counts, half_deviances

LEAST_MEAN, MOST_MEAN, TABLE_ROWS = 1e-12, 200.0, 1000  # above these, the series in 1 / mean holds
# Counts below this are few. A deviance of such bins alone is lumpy, and no smooth law fits it.
FEW_COUNTS, FEWEST_TERMS = 5, 12
UNKNOWN_NOISE = (
    "The noise was estimated from the residuals, so they cannot test the model. Give sigma with "
    "absolute_sigma=True, or noise='poisson'."
)


class Moments(NamedTuple):
    """Of the deviance, at the fitted means."""

    mean: Array
    variance: Array
    pull: Array  # its covariance with the score
    low_bins: Array  # how many have few counts


@functools.cache
def _table() -> np.ndarray:
    """One bin's mean, variance, and covariance with its count over the mean, at each of many."""
    from scipy import special

    means = np.geomspace(LEAST_MEAN, MOST_MEAN, TABLE_ROWS)[:, None]
    counts = np.arange(2 * MOST_MEAN)
    chances = np.exp(counts * np.log(means) - means - special.gammaln(counts + 1))
    deviances = 2 * half_deviances(means, counts)
    mean = (chances * deviances).sum(1)
    off = deviances - mean[:, None]
    return np.array(
        [mean, (chances * off**2).sum(1), (chances * off * (counts / means - 1)).sum(1)]
    )


def deviance_moments(objective: Counts, x: Array) -> Moments:
    means = objective.means(x).astype(float)
    place = jnp.log(jnp.clip(means, LEAST_MEAN, MOST_MEAN) / LEAST_MEAN)
    place *= (TABLE_ROWS - 1) / np.log(MOST_MEAN / LEAST_MEAN)
    row = jnp.minimum(place.astype(int), TABLE_ROWS - 2)
    below, above = (jnp.take(_table(), row + i, 1, mode="clip") for i in (0, 1))
    inverse = 1 / jnp.maximum(means, MOST_MEAN)
    series = jnp.stack([1 + inverse / 6, 2 + inverse * 2 / 3, -(inverse**2) / 6])
    mean, variance, pull = jnp.where(
        means > MOST_MEAN, series, below + (above - below) * (place - row)
    )
    low_bins = ((means > 0) & (means < FEW_COUNTS)).sum()
    return Moments(
        mean.sum(), variance.sum(), jnp.asarray(objective.columns(x)[1]) @ pull, low_bins
    )


def deviance_law(moments: Moments, explained: Array, rank: Array) -> tuple[Array, Array]:
    """The shift and the degrees of freedom of the chi-square law that the deviance follows.

    `explained` is the part of its variance that the parameters take up. The degrees are 0 where
    the counts are too few.
    """
    terms = (moments.variance - explained) / 2 - rank
    is_enough = (terms >= FEWEST_TERMS) | (moments.low_bins == 0)
    return moments.mean - rank - terms, terms * is_enough


def chance_of(chi_square: Any, shift: Any, terms: Any) -> Any:
    from scipy import special

    return special.chdtrc(np.where(terms > 0, terms, np.nan), np.maximum(chi_square - shift, 0))
