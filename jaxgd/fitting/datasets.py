"""The inputs of `fit_many`: which are shared by all fits, and which have a row for each."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.fit import Options, fit_model
from jaxgd.fitting.model import Model, read_x
from jaxgd.fitting.observations import (
    Observations,
    read_values,
    refuse_not_positive,
    trace_residuals,
)
from jaxgd.fitting.starts import read_starts
from jaxgd.inputs.arrays import Array, is_table, namespace, refuse_misaligned, to_array, to_floats
from jaxgd.inputs.layout import read_start
from jaxgd.program.program import Traced
from jaxgd.results import Fit, trees
from jaxgd.runtime import devices

Rows = slice | np.ndarray


@dataclass(frozen=True)
class Datasets:
    """If `own_x`, the arrays in `x` that have the shape of `ys` have a row for each data set.

    Arrays with such rows are JAX's if they came on the device that fits them, and else NumPy's.
    """

    model: Model
    x: Any
    own_x: bool
    ys: Array
    sigma: Array | None
    starts: np.ndarray
    options: Options

    def is_own(self, array: Any) -> bool:
        return self.own_x and np.shape(array) == self.ys.shape

    @property
    def own_sigma(self) -> bool:
        return self.sigma is not None and self.sigma.shape == self.ys.shape

    @property
    def writable(self) -> list[np.ndarray]:
        """The user's own arrays, which are not copied and so may change."""
        own = [self.ys, *filter(self.is_own, jax.tree.leaves(self.x))]
        own += [self.sigma] * self.own_sigma
        return [array for array in own if isinstance(array, np.ndarray)]

    def row(self, index: int) -> Observations:
        """The data of one fit."""
        x = self.x
        if self.own_x:
            _, leaves, treedef = trees.flatten(x)
            x = treedef.unflatten([np.asarray(a[index]) if self.is_own(a) else a for a in leaves])
        sigma = self.sigma
        sigma = np.asarray(sigma[index]) if sigma is not None and self.own_sigma else sigma
        return Observations(x, np.asarray(self.ys[index]), sigma)

    def own_inputs(self, function: Traced, first: int, rows: Rows) -> dict[int, Array]:
        """The x of `rows`, by position in the data of `function`, where x begins at `first`."""
        arrays = [a for a in trees.flatten(self.x)[1] if isinstance(a, np.ndarray | jax.Array)]
        own = ((i, a) for i, a in enumerate(arrays, first) if self.is_own(a))
        return {i: a[rows].astype(function.data[i].dtype, copy=False) for i, a in own}

    def single(self, index: int) -> Fit:
        data, start = self.row(index), self.starts[index]
        if data.sigma is not None:
            refuse_not_positive(data.sigma)
        read_start(self.model.shown.result(start))  # refuses one that is not finite
        return fit_model(self.model, start, data, replace(self.options, progress=False))


def read_datasets(
    function: Any, x: Any, ys: Any, start: Any, sigma: Any, options: Options
) -> Datasets:
    refuse_misaligned({"ys": ys, "x": x, "sigma": sigma, "start": start})
    sharding = devices.batch_sharding(devices.sharding_of((), options.device))
    ys = _read_ys(ys, sharding)
    sigma = None if sigma is None else _read_sigma(sigma, ys, sharding)

    def assemble(model: Model, starts: np.ndarray) -> Datasets:
        model = model.named_after(x)
        datasets = Datasets(
            model, *_read_x(model, x, ys.shape, sharding), ys, sigma, starts, options
        )
        try:
            return replace(datasets, model=trace_residuals(model, datasets.row(0))[0])
        except InputError as error:
            lengths = {np.shape(a)[:1] for a in jax.tree.leaves(datasets.x)}
            if not datasets.own_x and lengths == {ys.shape[:1]} and ys.shape[1] != len(ys):
                raise InputError(
                    f"ys has shape {ys.shape}, but needs a row for each data set. Transpose it."
                ) from error
            raise

    return assemble(*read_starts(function, start, options.bounds, ys.shape, assemble))


def _read_ys(ys: Any, sharding: devices.OptionalSharding) -> Array:
    ys = devices.numpy_unless_on(sharding, to_floats(ys, "ys", masked_as_nan=True))
    if ys.ndim < 2 or not ys.size:
        raise InputError(f"ys must have a row for each data set, but has shape {ys.shape}.")
    return ys[:, :, 0] if ys.ndim == 3 and ys.shape[2] == 1 else ys


def _read_x(
    model: Model, x: Any, shape: tuple[int, ...], sharding: devices.OptionalSharding
) -> tuple[Any, bool]:
    """x, and whether it has a row for each data set. What is shared is copied."""
    is_sequence = isinstance(x, list | tuple) and len(x) == shape[0]
    is_rows = is_sequence and all(getattr(row, "shape", None) == shape[1:] for row in x)
    stacks = is_rows or (is_table(x) and x.shape == shape)
    whole = to_array(x, "x", masked_as_nan=True) if stacks else read_x(x, "x")
    is_own = any(np.shape(a) == shape for a in jax.tree.leaves(whole))
    if is_own:
        with suppress(JaxgdError):  # the rows may be predictors, as many as there are data sets
            is_own = output_shape(model.trace(whole).function) != shape[1:]

    def kept(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        has_rows = is_own and leaf.shape == shape
        return devices.numpy_unless_on(sharding, leaf) if has_rows else np.array(leaf)

    _, leaves, treedef = trees.flatten(read_x(x, "x") if stacks and not is_own else whole)
    return treedef.unflatten(map(kept, leaves)), is_own


def output_shape(function: Traced) -> tuple[int, ...]:
    return function.program.avals[function.program.outputs[0]].shape


def _read_sigma(sigma: Any, ys: Array, sharding: devices.OptionalSharding) -> Array:
    """Of the shape of `ys`, unless it is shared."""
    array = devices.numpy_unless_on(sharding, to_floats(sigma, "sigma", masked_as_nan=True))
    per_set = (len(ys),) + (1,) * (ys.ndim - 1)
    if array.shape in (ys.shape, per_set):
        return namespace(array).broadcast_to(array, ys.shape)
    array = read_values(np.asarray(array), "sigma")
    if array.size != 1 and array.shape != ys.shape[1:]:
        raise InputError(
            f"sigma has shape {array.shape}. Give one number, shape {ys.shape[1:]} for all data "
            f"sets alike, {per_set} for one number each, or {ys.shape}."
        )
    refuse_not_positive(array)
    return array.astype(ys.dtype).reshape(()) if array.size == 1 else array.copy()
