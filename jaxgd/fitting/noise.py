"""Noise models: each turns a model's predictions into a likelihood of the data.

They hold no data, and their methods run on NumPy for one fit or under a trace for a batch.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.fitting.statistics import sum_of_squares, total_squares
from jaxgd.inputs.arrays import Array, namespace
from jaxgd.problem.least_squares import Counts, LeastSquares, half_deviances
from jaxgd.problem.orthogonal import Orthogonal


class Weighed(NamedTuple):
    """Data as the objective reads it. A point that is left out has a `y` and a `weight` of 0."""

    y: Array
    weight: Array | None
    points: Array  # how many real numbers were observed
    constant: Array  # -2 log L of a model that passes through every point


@dataclass(frozen=True)
class Normal:
    """Independent errors of standard deviation sigma, or only in its ratios unless `is_known`."""

    is_known: bool = False

    objective: ClassVar[type[LeastSquares]] = LeastSquares
    is_independent: ClassVar[bool] = True

    def weighed(self, y: Array, sigma: Array | None, present: Array | None = None) -> Weighed:
        xp = namespace(y, sigma, present)
        if present is None:
            logs = 0.0 if sigma is None else xp.log(sigma).mean(dtype=float) * y.size
            weight, points = None if sigma is None else 1 / sigma, y.size
        else:
            sigma = xp.where(present, 1 if sigma is None else sigma, 1).astype(y.dtype)
            y, weight, points = xp.where(present, y, 0), present / sigma, present.sum()
            logs = xp.log(sigma).sum(dtype=float)
        return Weighed(y, weight, points, points * np.log(2 * np.pi) + 2 * logs)

    def residuals(self, value: Array, y: Array, weight: Array | None) -> Any:
        """What the objective's function returns, for the predictions `value`."""
        return jnp.ravel(value - y if weight is None else (value - y) * weight)

    def differences(self, residuals: Array, data: Weighed) -> Array:
        """y minus the model, from the objective's residuals."""
        residuals = residuals.reshape(data.y.shape)
        return -residuals if data.weight is None else -residuals / data.weight

    def total(self, data: Weighed, centred: bool = True) -> Array:
        """The chi-square of the best constant, or else of zero."""
        weight = None if data.weight is None else data.weight.ravel()
        return total_squares(data.y.ravel(), weight, centred)

    def of_points(self, sigma: np.ndarray | None, keep: np.ndarray) -> np.ndarray | None:
        """The sigma of the points in the mask `keep`."""
        return sigma[keep] if sigma is not None and sigma.ndim else sigma

    def deviations(self, sigma: np.ndarray | None) -> np.ndarray | None:
        """Each point's own sigma."""
        return sigma


@dataclass(frozen=True)
class Complex(Normal):
    """Independent errors in the two parts of y, whose sigmas are the two parts of sigma."""

    def weighed(self, y: Array, sigma: Array | None, present: Array | None = None) -> Weighed:
        a, b = (Normal().weighed(*part, present) for part in zip(_parts(y), _parts(sigma)))
        weight = None if a.weight is None or b.weight is None else a.weight + 1j * b.weight
        y = y if present is None else a.y + 1j * b.y
        return Weighed(y, weight, 2 * a.points, a.constant + b.constant)

    def residuals(self, value: Array, y: Array, weight: Array | None) -> Any:
        parts = map(Normal().residuals, _parts(value), _parts(y), _parts(weight))
        return jnp.concatenate(list(parts))

    def differences(self, residuals: Array, data: Weighed) -> Array:
        a, b = map(Normal().differences, residuals.reshape(2, -1), _halves(data))
        return a + 1j * b

    def total(self, data: Weighed, centred: bool = True) -> Array:
        return sum(Normal().total(half, centred) for half in _halves(data))


def _parts(array: Array | None) -> tuple[Any, Any]:
    return (None, None) if array is None else (array.real, array.imag)


def _halves(data: Weighed) -> list[Weighed]:
    return [data._replace(y=y, weight=w) for y, w in zip(_parts(data.y), _parts(data.weight))]


@dataclass(frozen=True)
class Correlated(Normal):
    """sigma is the covariance L Lᵀ of the errors, and the weight is the inverse of L."""

    is_independent = False

    def weighed(self, y: Array, sigma: Array | None, present: Array | None = None) -> Weighed:
        from scipy.linalg import lapack

        factor = np.linalg.cholesky(np.asarray(sigma, float))
        constant = y.size * np.log(2 * np.pi) + 2 * np.log(factor.diagonal()).sum()
        return Weighed(y, lapack.dtrtri(factor, lower=1)[0].astype(y.dtype), y.size, constant)

    def residuals(self, value: Array, y: Array, weight: Array | None) -> Any:
        return weight @ (value - y)

    def differences(self, residuals: Array, data: Weighed) -> Array:
        from scipy.linalg import solve_triangular

        return -solve_triangular(data.weight, residuals, lower=True, check_finite=False)

    def total(self, data: Weighed, centred: bool = True) -> Array:
        assert data.weight is not None
        y, ones = data.weight @ data.y, data.weight.sum(1)
        return sum_of_squares(y - centred * ones * (ones @ y) / (ones @ ones))

    def of_points(self, sigma: np.ndarray | None, keep: np.ndarray) -> np.ndarray | None:
        return np.asarray(sigma)[np.ix_(keep, keep)]

    def deviations(self, sigma: np.ndarray | None) -> np.ndarray | None:
        return np.sqrt(np.asarray(sigma).diagonal())


@dataclass(frozen=True)
class InBoth(Normal):
    """Errors in x as well. sigma has a column for y, and then those for the `moving` arrays of x.

    So has the weight, in which only the first is inverted.
    """

    moving: tuple[int, ...] = ()

    objective = Orthogonal

    def weighed(self, y: Array, sigma: Array | None, present: Array | None = None) -> Weighed:
        assert sigma is not None
        xp, in_y = namespace(y, sigma, present), Normal().weighed(y, sigma[:, 0], present)
        in_x = sigma[:, 1:] if present is None else xp.where(present[:, None], sigma[:, 1:], 0)
        return in_y._replace(weight=xp.column_stack([in_y.weight, in_x]))

    def differences(self, residuals: Array, data: Weighed) -> Array:
        """From the residuals in y alone."""
        return Normal().differences(residuals, _in_y(data))

    def total(self, data: Weighed, centred: bool = True) -> Array:
        return Normal().total(_in_y(data), centred)

    def deviations(self, sigma: np.ndarray | None) -> np.ndarray | None:
        return None if sigma is None else sigma[..., 0]


def _in_y(data: Weighed) -> Weighed:
    return data._replace(weight=InBoth().deviations(data.weight))


@dataclass(frozen=True)
class Poisson(Normal):
    """y are counts, whose means the model gives. The deviance stands for the chi-square."""

    is_known: bool = True

    objective = Counts

    def weighed(self, y: Array, sigma: Array | None, present: Array | None = None) -> Weighed:
        from scipy import special

        y, weight, points, _ = Normal().weighed(y, None, present)
        functions = special if isinstance(y, np.ndarray) else jax.scipy.special
        counts = y.astype(float)
        logs = functions.xlogy(counts, counts) - counts - functions.gammaln(counts + 1)
        return Weighed(y, weight, points, -2 * logs.sum())

    def residuals(self, value: Array, y: Array, weight: Array | None) -> Any:
        mean = jnp.ravel(jnp.broadcast_to(value if weight is None else value * weight, y.shape))
        return mean - y.ravel(), mean, y.ravel()

    def total(self, data: Weighed, centred: bool = True) -> Array:
        y = data.y.astype(float)
        mean = y.sum() / data.points * (1 if data.weight is None else data.weight)
        return 2 * half_deviances(mean, y).sum()
