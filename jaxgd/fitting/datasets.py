"""The inputs of `fit_many`: which are shared by all fits, and which have a row for each."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError
from jaxgd.fitting.fit import Options, fit_model
from jaxgd.fitting.model import Model, read_model, read_x
from jaxgd.fitting.observations import Observations, read_values, trace_residuals
from jaxgd.problem.arrays import Array, is_table, to_floats
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.layout import Layout
from jaxgd.problem.program import Traced
from jaxgd.results import Fit, Fits, trees
from jaxgd.results.trees import PyTree

PREDICTED_NUMBERS = 2**22  # in one compiled call


@dataclass(frozen=True)
class Datasets:
    model: Model
    x: Any
    ys: np.ndarray
    sigma: np.ndarray | None
    starts: np.ndarray
    options: Options

    def is_own(self, array: Any) -> bool:
        return np.shape(array) == self.ys.shape

    def row(self, index: Any) -> Observations:
        """The data of one fit, or of several for a slice or an array of indices."""
        parts = self.x, self.ys, self.sigma
        x, y, sigma = jax.tree.map(lambda a: a[index] if self.is_own(a) else a, parts)
        if sigma is not None and self.sigma is not None and self.sigma.ndim == self.ys.ndim:
            sigma = np.broadcast_to(self.sigma, self.ys.shape)[index]
        return Observations(x, y, sigma)

    def single(self, index: int) -> Fit:
        options = replace(self.options, progress=False)
        data = self.row(index)
        if data.sigma is not None and (data.sigma <= 0).any():
            raise InputError("sigma must be positive.")
        return fit_model(self.model, self.starts[index], data, options)

    def predict(self, params: PyTree, x: Any) -> np.ndarray:
        count, layout = len(self.ys), self.model.layout
        leaves = [leaf.reshape(count, -1) for leaf in trees.flatten(params)[1]]
        vectors = np.concatenate(leaves, 1).astype(layout.dtype)
        function = self.model.traced(self.row(0).x if x is None else x)
        own = {i: a for i, a in enumerate(trees.flatten(self.x)[1]) if x is None and self.is_own(a)}
        shape = function.program.avals[function.program.outputs[0]].shape
        values = np.empty((count, *shape), layout.dtype)
        at_once = max(PREDICTED_NUMBERS // int(np.prod(shape)), 1)
        for first in range(0, count, at_once):
            part = jax.tree.map(lambda a, i=first: a[i : i + at_once], (vectors, own))
            values[first : first + at_once] = run_compiled(_predict, function, *part, layout=layout)
        return values

    def residuals(self, params: PyTree) -> np.ndarray:
        return self.ys - self.predict(params, None)


def _predict(function: Traced, vectors: Array, own: dict[int, Array], layout: Layout) -> Array:
    def one(vector: Array, own: dict[int, Array]) -> Array:
        return function.with_data(own)(*layout.leaves(vector))[0]

    return jax.vmap(one)(vectors, own)


def read_datasets(
    model: Any, x: Any, ys: Any, start: Any, sigma: Any, options: Options
) -> Datasets:
    ys = np.asarray(to_floats(ys, "ys", masked_as_nan=True))
    if ys.ndim == 3 and ys.shape[2] == 1:
        ys = ys[:, :, 0]
    if ys.ndim < 2 or not ys.size:
        raise InputError(f"ys must have a row for each data set, but has shape {ys.shape}.")
    if sigma is not None:
        sigma = _read_sigma(sigma, ys)
    read, starts = _read_starts(model, start, len(ys))
    x = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, read_x(x, "x"))
    datasets = Datasets(read, x, ys, sigma, starts, options)
    try:
        return replace(datasets, model=trace_residuals(read, datasets.row(0))[0])
    except InputError as error:
        if np.shape(jax.tree.leaves(x)[:1]) == (1, len(ys)) and ys.shape[1] != len(ys):
            raise InputError(
                f"ys has shape {ys.shape}, but needs a row for each data set. Transpose it."
            ) from error
        raise


def _read_sigma(sigma: Any, ys: np.ndarray) -> np.ndarray:
    array = np.asarray(to_floats(sigma, "sigma", masked_as_nan=True))
    per_set = (len(ys),) + (1,) * (ys.ndim - 1)
    if array.shape in (ys.shape, per_set):
        return array
    array = read_values(array, "sigma")
    if array.size != 1 and array.shape != ys.shape[1:]:
        raise InputError(
            f"sigma has shape {array.shape}. Give one number, shape {ys.shape[1:]} for all data "
            f"sets alike, {per_set} for one number each, or {ys.shape}."
        )
    if not (array > 0).all():
        raise InputError("sigma must be positive.")
    return array.astype(ys.dtype).reshape(()) if array.size == 1 else array


def _read_starts(function: Any, start: Any, count: int) -> tuple[Model, np.ndarray]:
    """A parameter given as one value for each data set, or a list of starts, is not shared."""
    if isinstance(start, Fits):
        start = start.params
    if is_table(start):
        start = {name: start[name] for name in start.columns}
    if isinstance(start, list) and len(start) == count and isinstance(start[0], dict):
        start = {name: [one[name] for one in start] for name in start[0]}
    if isinstance(start, dict):
        parts = {name: read_values(value, f"start[{name!r}]") for name, value in start.items()}
        own = {name: part.shape[:1] == (count,) for name, part in parts.items()}
        firsts = {name: np.nan_to_num(p[0]) if own[name] else p for name, p in parts.items()}
        model, _ = read_model(function, firsts)
        columns = [p.reshape(count if own[name] else 1, -1) for name, p in parts.items()]
        if any(own.values()):
            columns = [np.broadcast_to(c, (count, c.shape[1])) for c in columns]
        starts = np.concatenate(columns, 1)
    elif (
        start is not None
        and not hasattr(start, "params")
        and (starts := to_floats(start, "start")).ndim == 2
    ):
        if len(starts) != count:
            raise InputError(f"start has {len(starts)} rows, but ys has {count}.")
        model, _ = read_model(function, np.nan_to_num(starts[0]))
    else:
        model, starts = read_model(function, start)
    return model, np.broadcast_to(
        np.asarray(starts, model.layout.dtype), (count, model.layout.size)
    )
