"""`sigma_x`: reads the errors of the predictors, and traces a model whose x may shift."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, unknown_name
from jaxgd.fitting.noise import InBoth, Normal, Weighed
from jaxgd.fitting.reading.observations import Observations, read_numbers
from jaxgd.fitting.reading.predictors import as_arrays, map_in_order
from jaxgd.inputs.arrays import Array, is_table
from jaxgd.problem.orthogonal import SHIFTS
from jaxgd.program.program import Traced, trace
from jaxgd.program.tracing import Trace
from jaxgd.results import trees
from jaxgd.runtime.run import run

MIXES_ROWS = (
    "With sigma_x, the model's value at each point must depend on that point's x alone. Compute "
    "anything like x.mean() beforehand, as a constant."
)


def with_errors_in_x(data: Observations, sigma_x: Any) -> Observations:
    """Its sigma has a column for y, and then one for each predictor that has errors."""
    if sigma_x is None:
        return data
    if type(data.noise) is not Normal or data.sigma is None or data.y.ndim != 1:
        raise InputError(
            "sigma_x needs a vector of real numbers as y, and their standard deviations as sigma, "
            "since the fit weighs the two errors against each other."
        )
    x, count = as_arrays(data.x, False), len(data.y)
    names, leaves, treedef = trees.flatten(x, root="x")
    columns, moving = [np.broadcast_to(data.sigma, count)[:, None]], []
    for i, (name, given) in enumerate(zip(names, _by_predictor(x, sigma_x, len(leaves)))):
        if given is not None and np.any(errors := read_numbers(given, "sigma_x")):
            columns.append(_as_columns(np.asarray(errors), np.shape(leaves[i]), count, name))
            leaves[i] = np.array(leaves[i], np.result_type(leaves[i], data.y))
            moving.append(i)
    if not moving:
        return data
    x = map_in_order(
        lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, treedef.unflatten(leaves)
    )
    sigma = np.hstack(columns).astype(data.y.dtype)
    noise = InBoth(data.noise.is_known, tuple(moving))
    return replace(data, x=x, y=np.asarray(data.y), sigma=sigma, noise=noise, resident=None)


def _by_predictor(x: Any, sigma_x: Any, count: int) -> list[Any]:
    """An entry of `sigma_x` for each of the `count` arrays of x."""
    if isinstance(x, dict) and len(x) == count and (is_table(sigma_x) or isinstance(sigma_x, dict)):
        given = list(sigma_x.columns if is_table(sigma_x) else sigma_x)
        if unknown := [name for name in given if name not in x]:
            raise unknown_name("In sigma_x, the predictor", unknown[0], map(str, x))
        return [sigma_x[name] if name in given else None for name in x]
    if isinstance(x, list | tuple) and isinstance(sigma_x, list | tuple) and len(sigma_x) == count:
        return list(sigma_x)
    if count > 1:
        raise InputError(
            "x holds several predictors, so sigma_x must say which have errors: in a dict by name, "
            "or in a tuple like x, with None for those that are exact."
        )
    return [sigma_x]


def _as_columns(errors: np.ndarray, shape: tuple[int, ...], count: int, name: str) -> np.ndarray:
    if count not in shape or len(shape) > 2:
        raise InputError(f"{name} has shape {shape}, but errors in it need a row for each point.")
    predictors = int(np.prod(shape)) // count
    rows = errors.T if errors.ndim == 2 and shape[0] != count else errors
    rows = rows[:, None] if predictors == 1 and rows.ndim == 1 else rows
    if rows.shape not in [(), (predictors,), *((n, predictors) for n in (1, count))]:
        raise InputError(
            f"sigma_x has shape {errors.shape}, but {name} has {shape}. Give one standard "
            "deviation for each value, or one for each predictor."
        )
    if errors.dtype.kind == "c" or (errors < 0).any():
        raise InputError("sigma_x must be real and not negative. Give 0 where x is exact.")
    return np.broadcast_to(rows, (count, predictors))


def with_shifts(predictions: Trace, data: Observations, weighed: Weighed) -> Trace:
    """The trace of the residuals. Its data are y, the weights, the shifts, and then the model's."""
    assert isinstance(data.noise, InBoth)
    assert weighed.weight is not None
    function, leaves, count = predictions.function, trees.flatten(data.x)[1], len(data.y)
    places = [_place_of(leaves[i], function) for i in data.noise.moving]
    params = len(function.program.inputs) - len(function.data)

    def residuals(
        params: list[Array], y: Array, weight: Array, shifts: Array, *own: Array
    ) -> tuple[Array, Array]:
        moves, changes, made = jnp.where(weight[:, 1:] > 0, weight[:, 1:] * shifts, 0), {}, []
        for place in places:
            shape, columns = own[place].shape, own[place].size // count
            part, moves = moves[:, :columns], moves[:, columns:]
            changes[place] = own[place] + (part.reshape(shape) if shape[0] == count else part.T)
            moved = changes[place] - own[place]
            made.append(moved.reshape(part.shape) if shape[0] == count else moved.T)
        value = Traced(own, function.program).with_data(changes)(*params)[0]
        rounded = jnp.where(weight[:, 1:] > 0, jnp.hstack(made) / weight[:, 1:], 0)
        return (value.ravel() - y) * weight[:, 0], rounded.astype(shifts.dtype)

    dtype = np.result_type(weighed.y, function.program.avals[function.program.outputs[0]].dtype)
    arrays = weighed.y, weighed.weight, np.zeros_like(weighed.weight[:, 1:], dtype), *function.data
    program, constants, _ = trace(residuals, function.program.input_shapes()[:params], *arrays)
    names = ("y", "sigma", "the shifts in x", *predictions.data_names)
    traced = Traced((*arrays, *constants), program)
    return Trace(traced, predictions.arguments.as_given(), dict(enumerate(names)))


def _place_of(leaf: np.ndarray, function: Traced) -> int:
    for place, array in enumerate(function.data):
        if isinstance(array, np.ndarray) and array.size == leaf.size and _is_view(array, leaf):
            return place
    raise CostError(
        "With sigma_x, the fit needs the model's slope in x, so the model must treat x with "
        "jax.numpy, or be wrapped in jaxgd.numeric."
    )


def _is_view(array: np.ndarray, leaf: np.ndarray) -> bool:
    return array is leaf or (array.base is not None and np.shares_memory(array, leaf))


def refuse_mixing(function: Traced, leaves: list[np.ndarray]) -> None:
    """One point's shift must not move another's residual. `function` is from `with_shifts`."""
    weights = np.random.default_rng(0).uniform(1, 2, len(function.data[0]))
    plain, weighted = run(
        _pulled_back, function, leaves, weights.astype(function.data[SHIFTS].dtype)
    )
    slack = np.finfo(plain.dtype).eps ** 0.5 * np.nanmax(abs(plain), initial=0)
    if (abs(weighted - plain * weights[:, None]) > slack).any():
        raise InputError(MIXES_ROWS)


def _pulled_back(function: Traced, leaves: list[Array], weights: Array) -> tuple[Array, Array]:
    def residuals(shifts: Array) -> Array:
        return function.with_data({SHIFTS: shifts})(*leaves)[0]

    _, pull_back = jax.vjp(residuals, function.data[SHIFTS])
    return pull_back(jnp.ones_like(weights))[0], pull_back(weights)[0]
