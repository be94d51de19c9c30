"""The data of a fit, checked, and the least-squares problem that they make with a model."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, JaxgdError, NotFiniteError, unknown_name
from jaxgd.fitting.model import Model, forms, read_x
from jaxgd.problem.arrays import Array, first_not_finite, to_floats
from jaxgd.problem.data import Columns
from jaxgd.problem.devices import is_sharded, with_automatic_axes
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.problem import Problem, problem_from
from jaxgd.problem.tracing import Trace, trace_user
from jaxgd.results.trees import PyTree


@dataclass(frozen=True)
class Observations:
    x: Any
    y: Array
    sigma: Array | None
    dropped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))


def read_values(values: Any, name: str) -> Array:
    """Floats, with masked values as NaN, and a column as a vector."""
    array = to_floats(values, name, masked_as_nan=True)
    array = with_automatic_axes(array) if is_sharded(array) else np.asarray(array)
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def read_observations(x: Any, y: Any, sigma: Any) -> Observations:
    y = read_values(y, "y")
    if y.size == 0 or y.ndim == 0:
        raise InputError(f"y must hold a value for each point, but has shape {y.shape}.")
    if sigma is not None:
        sigma = read_values(sigma, "sigma")
        if sigma.size == 1:
            sigma = np.asarray(sigma, y.dtype).reshape(())
        elif sigma.shape != y.shape:
            raise InputError(
                f"sigma has shape {sigma.shape}, but y has {y.shape}. Give one standard deviation "
                "for each point, or one for all."
            )
        refuse_not_positive(sigma)
    return Observations(read_x(x, "x"), y, sigma)


def refuse_not_positive(sigma: Array) -> None:
    if (sigma <= 0).any():
        index = np.unravel_index(int((sigma <= 0).argmax()), sigma.shape)
        where = f" in row {index[0]}" if index else ""
        raise InputError(f"sigma must be positive, but has {float(sigma[index]):g}{where}.")


def should_drop(missing: Any) -> bool:
    if missing not in ("raise", "drop"):
        raise unknown_name("missing =", missing, ("raise", "drop"))
    return missing == "drop"


def trace_residuals(model: Model, data: Observations) -> tuple[Model, Trace]:
    """Trace (model - y) / sigma. The trace's first arrays are y, 1 / sigma if any, and then x."""

    def residuals(params: PyTree, y: Array, weight: Array, x: Any) -> Array:
        value = model(params, x)
        if value.shape == (*y.shape, 1):
            value = value[..., 0]
        if value.shape not in (y.shape, ()):
            shapes = [np.shape(leaf) for leaf in jax.tree.leaves(x)]
            raise InputError(
                f"The model returns shape {value.shape}, but y has shape {y.shape}. "
                f"x has shape {', '.join(map(str, shapes))}."
            )
        difference = value - y if weight is None else (value - y) * weight
        return difference if difference.ndim == 1 else jnp.ravel(difference)

    weight = None if data.sigma is None else 1 / data.sigma
    columns = tuple(data.x) if isinstance(data.x, Columns) else None
    errors = []
    for form, x in forms(data.x):
        try:
            trace = trace_user(
                residuals, model.layout, (data.y, weight, x), ["y", "sigma", "x"], "model"
            )
            return replace(model, columns=columns, form=form), trace
        except JaxgdError as error:
            errors.append(error)
    raise errors[-1] if columns else errors[0]


def least_squares(
    model: Model, start: np.ndarray, data: Observations, bounds: Any, missing: Any, device: Any
) -> tuple[Model, Observations, Problem]:
    """The problem, with the model and the data as it uses them."""
    drop = should_drop(missing)
    model, trace = trace_residuals(model, data)
    if bad := _with_missing(data, model, trace):
        if not drop:
            name, array = next(iter(bad.items()))
            index = first_not_finite(array) or ()
            row = index[array.shape.index(len(data.y))] if len(data.y) in array.shape else None
            raise NotFiniteError(
                f"{name} has {float(array[index])}{'' if row is None else f' in row {row}'}. "
                "Pass missing='drop' to leave out the rows with missing or masked values."
            )
        data = _without_missing(data, list(bad.values()))
        model, trace = trace_residuals(model, data)
    problem = problem_from(trace, model.layout, start, bounds, device, "model", LeastSquares)
    box = problem.objective.bounds
    free = start.size if box is None else int((box.low < box.high).sum())
    if data.y.size < free:
        raise InputError(
            f"{data.y.size} points cannot determine {free} parameters. Add data, or fix some "
            "parameters with equal bounds."
        )
    return model, data, problem


def _with_missing(data: Observations, model: Model, trace: Trace) -> dict[str, Array]:
    """The arrays that hold a NaN or an infinity, leaving out those that the model never reads."""
    program = trace.function.program
    read = {slot for op in program.ops for slot in op.inputs}
    slots = dict(zip(trace.data_names, program.inputs[len(model.layout.shapes) :]))
    arrays = {"y": data.y, "sigma": data.sigma}
    if isinstance(data.x, Columns):
        used = [c for c in data.x if f"x.{c}" not in slots or slots[f"x.{c}"] in read]
        arrays |= {f"x[{column!r}]": data.x[column] for column in used}
    else:
        leaves = jax.tree.leaves(data.x)
        arrays |= {"x" if len(leaves) == 1 else f"x[{i}]": a for i, a in enumerate(leaves)}
    return {
        n: a for n, a in arrays.items() if hasattr(a, "dtype") and first_not_finite(a) is not None
    }


def _without_missing(data: Observations, bad: list[Array]) -> Observations:
    if any(map(is_sharded, jax.tree.leaves((data.x, data.y)))):
        raise InputError("Sharded data has missing values. Drop them before sharding it.")
    shape, count = data.y.shape, data.y.size

    def by_point(array: np.ndarray) -> tuple[np.ndarray, int | None]:
        """The array with one axis of points, and which that is."""
        for lead in (0, max(np.ndim(array) - len(shape), 0)):
            if np.shape(array)[lead : lead + len(shape)] == shape:
                return array.reshape(
                    *array.shape[:lead], count, *array.shape[lead + len(shape) :]
                ), lead
        return array, None

    keep = np.ones(count, bool)
    for array, axis in map(by_point, bad):
        if axis is None:
            raise NotFiniteError("A missing value lies in an array that has no row for each point.")
        keep &= np.moveaxis(np.isfinite(array), axis, 0).reshape(count, -1).all(1)
    if not keep.any():
        raise InputError("Every row has a missing value, so nothing is left to fit.")

    def kept(array: np.ndarray) -> np.ndarray:
        array, axis = by_point(array)
        return array if axis is None else array.compress(keep, axis)

    return Observations(*jax.tree.map(kept, (data.x, data.y, data.sigma)), np.flatnonzero(~keep))
