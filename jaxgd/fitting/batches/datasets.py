"""The inputs of `fit_many` as arrays: which all fits share, and which have a row for each."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.batches.buckets import Bucket, Own, by_program, swapped
from jaxgd.fitting.batches.starts import is_named, read_starts
from jaxgd.fitting.model import Model
from jaxgd.fitting.noise import InBoth, Normal
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.errors_in_x import with_errors_in_x
from jaxgd.fitting.reading.observations import (
    Observations,
    read_noise,
    read_numbers,
    read_sigma,
    read_values,
    refuse_impossible,
)
from jaxgd.fitting.reading.predictors import map_in_order, name_of, read_x
from jaxgd.fitting.residuals import trace_model
from jaxgd.inputs.arrays import Array, is_table, namespace, refuse_misaligned, to_array, to_floats
from jaxgd.program.chaining import output_of
from jaxgd.program.frozen import snapshot
from jaxgd.runtime import devices


@dataclass(frozen=True)
class Datasets:
    """If `own_x`, the arrays in `x` that have the shape of `ys` have a row for each data set.

    Arrays with such rows are JAX's if they came on the device that fits them, and else NumPy's.
    """

    x: Any
    own_x: bool
    ys: Array
    sigma: Array | None
    noise: Normal
    x_name: str | None

    groups = None

    def __len__(self) -> int:
        return len(self.ys)

    def is_own(self, array: Any) -> bool:
        return self.own_x and _has_rows(array, self.ys.shape)

    @property
    def own_sigma(self) -> bool:
        columns = (2,) if isinstance(self.noise, InBoth) else ()
        return self.sigma is not None and self.sigma.shape == (*self.ys.shape, *columns)

    @property
    def writable(self) -> list[np.ndarray]:
        """The user's own arrays, which are not copied and so may change."""
        own = [self.ys, *filter(self.is_own, jax.tree.leaves(self.x))]
        own += [self.sigma] * self.own_sigma
        return [array for array in own if isinstance(array, np.ndarray)]

    def row(self, index: int) -> Observations:
        """The data of one fit."""
        x, sigma = self.x, self.sigma
        if self.own_x:
            x = map_in_order(lambda a: np.array(a[index]) if self.is_own(a) else a, x)
        sigma = np.asarray(sigma[index]) if sigma is not None and self.own_sigma else sigma
        return Observations(x, np.asarray(self.ys[index]), sigma, self.noise, (self.x_name, None))

    def buckets(self, model: Model) -> list[Bucket]:
        first = self.row(0)
        predictions = model.trace(first.x, swappable=self.own_x)
        stacks = [a if self.is_own(a) else None for a in jax.tree.leaves(self.x)]
        if (xs := swapped(predictions, first.x, stacks)) is None:
            return by_program(model, range(len(self)), self.row)
        own = Own(self.ys, self.sigma if self.own_sigma else None, xs)
        return [Bucket(np.arange(len(self)), first, predictions, own)]


def read_datasets(
    function: Any, x: Any, ys: Any, start: Any, sigma: Any, sigma_x: Any, options: Options
) -> tuple[Model, np.ndarray, Datasets]:
    """The model, a start for each data set, and the data sets."""
    _refuse_misaligned({"x": x, "sigma": sigma, "sigma_x": sigma_x}, ys, start)
    sharding = devices.batch_sharding(devices.sharding_of((), options.device))
    ys = _read_ys(ys, sharding)
    sigma, noise = _read_sigma(sigma, ys, options, sharding)

    def assemble(model: Model, starts: np.ndarray) -> tuple[Model, np.ndarray, Datasets]:
        datasets = Datasets(*_read_x(model, x, ys.shape, sharding), ys, sigma, noise, name_of(x))
        datasets = datasets if sigma_x is None else _with_errors_in_x(datasets, sigma_x)
        try:
            return trace_model(model, datasets.row(0))[0], starts, datasets
        except InputError as error:
            lengths = {np.shape(a)[:1] for a in jax.tree.leaves(datasets.x)}
            if not datasets.own_x and lengths == {ys.shape[:1]} and ys.shape[1] != len(ys):
                raise InputError(
                    f"ys has shape {ys.shape}, but needs a row for each data set. Transpose it."
                ) from error
            raise

    return assemble(*read_starts(function, start, options.bounds, ys.shape, assemble))


def _refuse_misaligned(named: dict[str, Any], ys: Any, start: Any) -> None:
    """The rows of a frame are data sets, and those of a series are points, unless it is a start."""
    frames = {
        name: part
        for name, part in named.items()
        if is_table(part) and part.shape == getattr(ys, "shape", None)
    }
    refuse_misaligned(
        {"ys": ys if is_table(ys) else None, "start": None if is_named(start) else start, **frames}
    )
    points = {name: part for name, part in named.items() if name not in frames}
    refuse_misaligned(points | {"ys": ys if isinstance(ys, list | tuple) else None})


def _with_errors_in_x(datasets: Datasets, sigma_x: Any) -> Datasets:
    ys, errors = datasets.ys, np.asarray(read_numbers(sigma_x, "sigma_x"))
    if not hasattr(datasets.x, "shape") or datasets.x.shape not in (ys.shape, ys.shape[1:]):
        raise InputError("With several predictors, sigma_x needs a long table and by=.")
    if errors.shape not in ((), ys.shape[1:], ys.shape, (len(ys), 1)):
        raise InputError(f"sigma_x has shape {errors.shape}, but ys has {ys.shape}.")
    # The checks are those of one fit, on all the values at once.
    shape = ys.shape if errors.ndim == 2 or datasets.own_sigma else ys.shape[1:]
    flat = replace(datasets.row(0), x=np.zeros(math.prod(shape)))
    if flat.sigma is not None and flat.noise.is_independent and flat.y.ndim == 1:
        sigma = np.broadcast_to(np.asarray(datasets.sigma), shape).ravel()
        flat = replace(flat, y=np.zeros_like(sigma, ys.dtype), sigma=sigma)
    flat = with_errors_in_x(flat, np.broadcast_to(errors, shape).ravel())
    if flat.sigma_x is None:
        return datasets
    x, sigma = np.array(to_floats(datasets.x, "x")), np.reshape(np.asarray(flat.sigma), (*shape, 2))
    return replace(datasets, x=x, sigma=sigma, noise=flat.noise)


def _read_ys(ys: Any, sharding: devices.OptionalSharding) -> Array:
    ys = devices.numpy_unless_on(sharding, read_numbers(ys, "ys"))
    if ys.ndim < 2 or not ys.size:
        raise InputError(
            f"ys must have a row for each data set, but has shape {ys.shape}. For a long table, "
            "pass its column of labels as by=."
        )
    return ys[:, :, 0] if ys.ndim == 3 and ys.shape[2] == 1 else ys


def _has_rows(leaf: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.shape == shape


def _read_x(
    model: Model, x: Any, shape: tuple[int, ...], sharding: devices.OptionalSharding
) -> tuple[Any, bool]:
    """x, and whether it has a row for each data set. What is shared is copied."""
    is_sequence = isinstance(x, list | tuple) and len(x) == shape[0]
    is_rows = is_sequence and all(getattr(row, "shape", None) == shape[1:] for row in x)
    stacks = is_rows or (is_table(x) and x.shape == shape)
    whole = to_array(x, "x", masked_as_nan=True) if stacks else read_x(x)
    is_own = any(_has_rows(a, shape) for a in jax.tree.leaves(whole))
    if is_own:
        with suppress(JaxgdError):  # the rows may be predictors, as many as there are data sets
            is_own = output_of(model.trace(whole).function).shape != shape[1:]

    def kept(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array):
            return snapshot(leaf)
        has_rows = is_own and leaf.shape == shape
        return devices.numpy_unless_on(sharding, leaf) if has_rows else np.array(leaf)

    return map_in_order(kept, read_x(x) if stacks and not is_own else whole), is_own


def _read_sigma(
    sigma: Any, ys: Array, options: Options, sharding: devices.OptionalSharding
) -> tuple[Array | None, Normal]:
    """Of the shape of `ys`, unless it is shared; and the noise model."""

    def noise_for(sigma: Array | None) -> Normal:
        return read_noise(options.noise, ys.dtype, ys.shape[1:], sigma, options.absolute_sigma)

    if sigma is None:
        return None, noise_for(None)
    array = devices.numpy_unless_on(sharding, read_numbers(sigma, "sigma"))
    per_set = (len(ys),) + (1,) * (ys.ndim - 1)
    if array.shape in (ys.shape, per_set):
        array, noise = namespace(array).broadcast_to(array, ys.shape), noise_for(np.ones(()))
        return read_sigma(array, ys.dtype, ys.shape, noise), noise
    array = read_values(np.array(array), "sigma")
    noise = noise_for(array)
    if array.shape == ys.shape[:1] != ys.shape[1:2] and array.size > 1:
        raise InputError(
            f"sigma has shape {array.shape}. Give one number, shape {ys.shape[1:]} for all data "
            f"sets alike, {per_set} for one number each, or {ys.shape}."
        )
    array = read_sigma(array, ys.dtype, ys.shape[1:], noise)
    refuse_impossible(Observations(None, np.zeros(ys.shape[1:]), array, noise))
    return array, noise
