"""From a model's traced predictions and the data, the least-squares problem."""

import functools
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputError, JaxgdError
from jaxgd.fitting.model import Model
from jaxgd.fitting.noise import InBoth, Normal, Weighed
from jaxgd.fitting.reading.errors_in_x import refuse_mixing, with_shifts
from jaxgd.fitting.reading.observations import Observations, aligned
from jaxgd.fitting.reading.pointwise import uneven
from jaxgd.fitting.reading.predictors import is_column
from jaxgd.inputs.arrays import Array, is_table
from jaxgd.inputs.data import numeric_columns
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.constrained import feasible_set
from jaxgd.problem.constraints import by_key
from jaxgd.problem.problem import Problem, problem_from
from jaxgd.program.chaining import chained, output_of
from jaxgd.program.program import Program, trace
from jaxgd.program.tracing import Trace
from jaxgd.runtime.cache import MAX_COMPILED

SHIFT_WORK = 3  # times the work of an evaluation without them, for the shifts in x


def trace_model(model: Model, data: Observations) -> tuple[Model, Trace]:
    """The model's predictions, checked against y, and the model with how it took x."""
    try:
        traced = model.trace(data.x)
        shape_against_y(traced, data)
    except JaxgdError:
        if not model.flattens and any(map(is_column, jax.tree.leaves(data.x))):
            with suppress(JaxgdError):
                return trace_model(replace(model, flattens=True), data)
        raise
    columns = model.columns or (data.names[0] and (data.names[0],))
    if is_table(data.x) and (model.flattens or "x" in traced.data_names):
        columns = tuple(numeric_columns(data.x, "x"))
    gives_column = output_of(traced.function).shape == (*data.shape, 1)
    if columns or gives_column:
        model = replace(model, columns=columns or None, gives_column=gives_column)
    return model, traced


def shape_against_y(predictions: Trace, data: Observations) -> tuple[int, ...]:
    """The shape in which the model's values broadcast against y."""
    value = output_of(predictions.function)
    if (value.dtype.kind == "c") != (data.y.dtype.kind == "c"):
        kinds = ("complex", "real") if value.dtype.kind == "c" else ("real", "complex")
        raise CostError(
            "The model is {}, but y is {}. Make both complex, or take the real part or the "
            "magnitude of the one that is.".format(*kinds)
        )
    if (shape := aligned(value.shape, data.shape, "The model's value")) is None:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(data.x)]
        raise InputError(
            f"The model returns shape {value.shape}, but y has shape {data.shape}. "
            f"x has shape {', '.join(map(str, shapes))}."
        )
    return shape


def with_residuals(predictions: Trace, data: Observations, weighed: Weighed) -> Trace:
    """The trace of the residuals. Its data are y, any weight, and then the model's."""
    if isinstance(data.noise, InBoth):
        return with_shifts(predictions, data, weighed)
    picked = None if data.picked is None else np.flatnonzero(data.picked)
    y = weighed.y if data.resident is None else data.resident
    named = {"y": y, "sigma": weighed.weight, "the points that are present": picked}
    value, shape = output_of(predictions.function), shape_against_y(predictions, data)
    kinds = (None if a is None else (a.shape, a.dtype) for a in (value, *named.values()))
    program, constants = _residuals(data.noise, shape, data.shape, *kinds)
    named = {name: array for name, array in named.items() if array is not None}
    function = chained(predictions.function, program, (*named.values(), *constants))
    names = (*named, *["the noise model"] * len(constants), *predictions.data_names)
    return Trace(function, predictions.arguments.as_given(), dict(enumerate(names)))


@functools.lru_cache(maxsize=MAX_COMPILED)
def _residuals(
    noise: Normal, shape: tuple[int, ...], whole: tuple[int, ...], *kinds: Any
) -> tuple[Program, list[np.ndarray]]:
    def residuals(value: Array, y: Array, weight: Array, picked: Array) -> Any:
        value = value.reshape(shape) if value.ndim else value
        if picked is not None:
            value = jnp.take(jnp.broadcast_to(value, whole).ravel(), picked, mode="clip")
        with jax.numpy_dtype_promotion("standard"):
            return noise.residuals(value, y, weight)

    program, constants, _ = trace(
        residuals, *(kind and jax.ShapeDtypeStruct(*kind) for kind in kinds)
    )
    return program, list(map(np.asarray, constants))


def least_squares(
    model: Model, residuals: Trace, noise: Normal, start: Array, bounds: Any, device: Any = None
) -> Problem:
    """`bounds` are the user's, or else have been read already."""
    is_read = isinstance(bounds, Bounds)
    given = residuals, model.layout, start, None if is_read else bounds, device
    problem = problem_from(*given, "model", noise.objective)
    objective = replace(problem.objective, bounds=bounds) if is_read else problem.objective
    if isinstance(noise, InBoth):  # the distances are not linear even if the model is
        near = objective.clip(uneven(np.asarray(model.start if start is None else start)))
        refuse_mixing(residuals.function, model.layout.leaves(near))
        traits = replace(objective.traits, degree=math.inf, work=objective.work * SHIFT_WORK)
        objective = replace(objective, traits=traits)
    return problem if objective is problem.objective else replace(problem, objective=objective)


def with_constraints(problem: Problem, model: Model, constraints: Any) -> Problem:
    """Their functions get the parameters in the form that the user sees."""
    if not (named := by_key(constraints)):
        return problem
    feasible = feasible_set(replace(problem.objective, layout=model.shown), named, problem.start)
    return replace(problem, objective=replace(problem.objective, constraints=feasible))


def refuse_too_few(points: int, size: int, box: Bounds | None, feasible: Any = None) -> None:
    free = size if box is None else int((box.low < box.high).sum())
    free -= 0 if feasible is None else int((feasible.low == feasible.high).sum())
    if points < free:
        raise InputError(
            f"{points} point{'s' * int(points != 1)} cannot determine {free} parameters. Add data, "
            "or fix some parameters with equal bounds."
        )
