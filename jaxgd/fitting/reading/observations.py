"""The data of a fit, checked, with the noise model that they call for."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, unknown_name
from jaxgd.fitting.noise import Complex, Correlated, InBoth, Normal, Poisson, Weighed
from jaxgd.fitting.reading.predictors import map_in_order, name_of, read_x
from jaxgd.inputs.arrays import Array, namespace, refuse_misaligned, to_floats
from jaxgd.program.frozen import snapshot
from jaxgd.runtime.devices import is_sharded, with_automatic_axes

MAX_CORRELATED = 10_000  # points; their covariance is then 800 MB, and takes seconds to factor
SYMMETRY = 1e-6  # of a correlation: more than the rounding of a matrix kept in float32


@dataclass(frozen=True)
class Observations:
    """`sigma` has the shape of `y`, or is one number, or is what the noise model says."""

    x: Any
    y: Array
    sigma: Array | None
    noise: Normal
    names: tuple[str | None, str | None] = (None, None)  # of the columns that x and y came as
    dropped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    picked: np.ndarray | None = None  # if x was left whole, a mask of the values that y holds
    first_shape: tuple[int, ...] | None = None  # of y, if leaving points out has made it flat
    resident: Array | None = None  # y on the device where the user had it

    @property
    def shape(self) -> tuple[int, ...]:
        """That which the model's values must fill."""
        return self.y.shape if self.picked is None else self.picked.shape

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.first_shape or self.y.shape

    @property
    def sigma_x(self) -> np.ndarray | None:
        """A column for each predictor that has errors."""
        return np.asarray(self.sigma)[:, 1:] if isinstance(self.noise, InBoth) else None

    def weighed(self) -> Weighed:
        return self.noise.weighed(self.y, self.sigma)

    def copied(self, copies: dict[int, Array]) -> "Observations":
        """In memory that the user cannot write to. `copies` that exist already are by `id`."""

        def copy(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return snapshot(array)
            made = np.asarray(copies.get(id(array), array))
            return array.copy() if np.may_share_memory(made, array) else made

        x = map_in_order(copy, self.x)
        return replace(self, x=x, y=copy(self.y), sigma=copy(self.sigma), resident=None)


def read_numbers(values: Any, name: str) -> Array:
    """Floats or complex numbers, with masked values as NaN."""
    if isinstance(values, list | tuple) or not hasattr(values, "dtype"):
        with contextlib.suppress(ValueError):
            values = np.asarray(values) if np.iscomplexobj(values) else values
    if getattr(getattr(values, "dtype", None), "kind", "") != "c":
        return to_floats(values, name, masked_as_nan=True)
    array = np.ma.filled(values, np.nan) if np.ma.isMA(values) else np.asarray(values)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def read_values(values: Any, name: str) -> Array:
    """The same on the host, unless they are sharded, and with a column as a vector."""
    array = read_numbers(values, name)
    array = with_automatic_axes(array) if is_sharded(array) else np.asarray(array)
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def read_observations(
    x: Any, y: Any, sigma: Any, noise: Any = None, absolute_sigma: bool = False
) -> Observations:
    refuse_misaligned({"x": x, "y": y, "sigma": sigma})
    given, y = y, read_values(y, "y")
    if y.size == 0 or y.ndim == 0:
        raise InputError(f"y must hold a value for each point, but has shape {y.shape}.")
    sigma = None if sigma is None else read_values(sigma, "sigma")
    model = read_noise(noise, y.dtype, y.shape, sigma, absolute_sigma)
    data = Observations(
        read_x(x),
        y,
        read_sigma(sigma, y.dtype, y.shape, model),
        model,
        (name_of(x), name_of(given)),
    )
    refuse_impossible(data)
    if isinstance(given, jax.Array) and not is_sharded(y):
        return replace(data, resident=jax.device_put(y, given.sharding))
    return data


def read_noise(
    name: Any, dtype: np.dtype, shape: tuple[int, ...], sigma: Array | None, absolute_sigma: bool
) -> Normal:
    """The noise model for a y of this `dtype` and `shape`."""
    if name not in (None, "normal", "poisson"):
        raise unknown_name("noise =", name, ("normal", "poisson"))
    is_matrix = sigma is not None and len(shape) == 1 and sigma.shape == 2 * shape
    if name == "poisson":
        if sigma is not None or dtype.kind == "c":
            raise InputError(
                "With noise='poisson', y holds real counts and the model gives their variance. "
                "Leave out sigma."
            )
        return Poisson()
    if dtype.kind != "c":
        return (Correlated if is_matrix else Normal)(bool(absolute_sigma))
    if is_matrix:
        raise InputError(
            "A covariance matrix needs a real y. Stack its two parts, and the model's."
        )
    return Complex(bool(absolute_sigma))


def read_sigma(
    sigma: Array | None, dtype: np.dtype, shape: tuple[int, ...], noise: Normal
) -> Array:
    if sigma is None or not noise.is_independent:
        return sigma
    if sigma.dtype.kind == "c" and dtype.kind != "c":
        raise InputError("sigma is complex, but y is real.")
    if dtype.kind == "c" and sigma.dtype.kind != "c":
        sigma = sigma * (1 + 1j)
    if sigma.size == 1:
        return np.asarray(sigma, dtype).reshape(())
    if sigma.shape == shape:
        return sigma
    if (fitting := aligned(sigma.shape, shape, "sigma")) is None:
        raise InputError(
            f"sigma has shape {sigma.shape}, but y has {shape}. Give one standard deviation for "
            "each point, one for all, or a covariance matrix."
        )
    return namespace(sigma).broadcast_to(sigma.reshape(fitting), shape)


def aligned(shape: tuple[int, ...], target: tuple[int, ...], what: str) -> tuple[int, ...] | None:
    """`shape` with an axis of 1 wherever the y of shape `target` has replicates, if it fits.

    >>> aligned((5,), (5, 3), "sigma"), aligned((5,), (3, 5), "sigma")
    ((5, 1), (1, 5))
    """
    if shape in (target, (*target, 1)):
        return target
    if shape and math.prod(shape) == 1:
        return None
    if len(shape) == len(target):
        return shape if all(n in (1, m) for n, m in zip(shape, target)) else None
    if shape[-1:] == (1,):
        shape = shape[:-1]
    ways = [
        tuple(n if axis in axes else 1 for axis, n in enumerate(target))
        for axes in itertools.combinations(range(len(target)), len(shape))
        if tuple(target[axis] for axis in axes) == shape
    ]
    if len(set(ways)) > 1:
        raise InputError(
            f"{what} has shape {shape}, which could lie along more than one axis of y, of shape "
            f"{target}. Give it shape {ways[0]} or {ways[-1]}."
        )
    return ways[0] if ways else None


def refuse_impossible(data: Observations) -> None:
    """Values that the noise model cannot have. Missing ones are left to `missing`."""
    if isinstance(data.noise, Poisson):
        if (bad := is_no_count(data.y)).any():
            raise InputError(
                f"With noise='poisson', y must hold whole counts, none negative, but has "
                f"{_first(data.y, bad)}. Fit the raw counts, and put any scale or background in "
                "the model."
            )
    elif not data.noise.is_independent:
        _refuse_bad_covariance(np.asarray(data.sigma))
    elif data.sigma is not None:
        refuse_not_positive(data.sigma)


def is_no_count(y: Array) -> Array:
    return (y < 0) | (namespace(y).floor(y) < y)


def refuse_not_positive(sigma: Array) -> None:
    least = np.minimum(sigma.real, sigma.imag) if sigma.dtype.kind == "c" else sigma
    if (bad := least <= 0).any():
        hint = " For counts, which may be 0, use noise='poisson'." * bool((least == 0).any())
        raise InputError(f"sigma must be positive, but has {_first(least, bad)}.{hint}")


def _first(values: Array, bad: Array) -> str:
    index = np.unravel_index(int(bad.argmax()), values.shape)
    return f"{float(values[index]):g}" + (f" in row {index[0]}" if index else "")


def _refuse_bad_covariance(matrix: np.ndarray) -> None:
    if len(matrix) > MAX_CORRELATED:
        raise InputError(f"A covariance matrix may cover up to {MAX_CORRELATED:,} points.")
    known = np.isfinite(matrix.diagonal())
    matrix = matrix if known.all() else matrix[np.ix_(known, known)]
    units = np.sqrt(np.abs(matrix.diagonal()))
    problem = "real, finite and symmetric"
    if np.isrealobj(matrix) and (abs(matrix - matrix.T) <= SYMMETRY * np.outer(units, units)).all():
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(matrix)
            return
        problem = "positive definite"
    raise InputError(f"sigma is a matrix, so it is the covariance of y, but it is not {problem}.")
