"""The data of a fit, checked, and the residuals that they make with a model."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.model import Model, forms, read_x
from jaxgd.inputs.arrays import Array, refuse_misaligned, to_floats
from jaxgd.inputs.data import Columns
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.program.tracing import Trace, trace_user
from jaxgd.results import trees
from jaxgd.results.trees import PyTree
from jaxgd.runtime.devices import is_sharded, on_cpu, with_automatic_axes


@dataclass(frozen=True)
class Observations:
    x: Any
    y: Array
    sigma: Array | None
    dropped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    resident: Array | None = None  # y on the device where the user had it


def read_values(values: Any, name: str) -> Array:
    """Floats, with masked values as NaN, and a column as a vector."""
    array = to_floats(values, name, masked_as_nan=True)
    array = with_automatic_axes(array) if is_sharded(array) else np.asarray(array)
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def refuse_misaligned_rows(x: Any, **others: Any) -> None:
    """Also among several predictors in a dict or a tuple."""
    if isinstance(x, tuple | list) and x and hasattr(x[0], "shape") and np.ndim(x[0]):
        x = dict(enumerate(x))
    parts = {f"x[{key!r}]": x[key] for key in x} if isinstance(x, dict) else {"x": x}
    refuse_misaligned(parts | others)


def read_observations(x: Any, y: Any, sigma: Any) -> Observations:
    refuse_misaligned_rows(x, y=y, sigma=sigma)
    given, y = y, read_values(y, "y")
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
    is_resident = isinstance(given, jax.Array) and not is_sharded(y)
    resident = given.reshape(y.shape).astype(y.dtype) if is_resident else None
    return Observations(read_x(x, "x"), y, sigma, resident=resident)


def refuse_not_positive(sigma: Array) -> None:
    if (sigma <= 0).any():
        index = np.unravel_index(int((sigma <= 0).argmax()), sigma.shape)
        where = f" in row {index[0]}" if index else ""
        raise InputError(f"sigma must be positive, but has {float(sigma[index]):g}{where}.")


def refuse_too_few(points: int, objective: Objective) -> None:
    box = objective.bounds
    free = objective.layout.size if box is None else int((box.low < box.high).sum())
    if points < free:
        raise InputError(
            f"{points} points cannot determine {free} parameters. Add data, or fix some "
            "parameters with equal bounds."
        )


def trace_residuals(
    model: Model, data: Observations, picked: np.ndarray | None = None
) -> tuple[Model, Trace]:
    """Trace (model - y) / sigma. The trace's first arrays are y, 1 / sigma if any, and then x.

    With the mask `picked`, y holds only those of the model's values.
    """

    def residuals(params: PyTree, y: Array, weight: Array, x: Any) -> Array:
        value = model(params, x)
        if picked is not None:
            value = value.ravel()[np.flatnonzero(picked)]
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
            return replace(model, columns=columns or model.columns, form=form), trace
        except JaxgdError as error:
            errors.append(error)
    raise errors[-1] if columns else errors[0]


def as_fitted(data: Observations, model: Model, problem: Problem) -> Observations:
    """The data in the form that the model took, in memory that the user cannot write to."""
    objective, arguments = problem.objective, problem.trace.arguments
    # Placing a large array has usually copied it already.
    placed = dict(zip(map(id, arguments.arrays), objective.function.data))

    def detached(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        copy = placed.get(id(array), array)
        if copy is array or not on_cpu(objective.sharding) or is_sharded(copy):
            return array.copy()
        return array.copy() if np.may_share_memory(copy := np.asarray(copy), array) else copy

    if isinstance(data.x, np.ndarray) and data.x.ndim == 1:
        x = detached(data.x)
    else:
        _, leaves, treedef = trees.flatten(arguments.build(arguments.arrays)[-1])
        x = treedef.unflatten(map(detached, leaves))
    if isinstance(data.x, Columns) and model.form != "columns":
        x = Columns(zip(data.x, x.reshape(len(x), -1).T))
    return Observations(x, detached(data.y), detached(data.sigma), data.dropped)
