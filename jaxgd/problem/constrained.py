"""Checks and traces the user's constraints."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.errors import CostError, InputError, JaxgdError, NotFiniteError
from jaxgd.inputs.arrays import Array, first_not_finite
from jaxgd.inputs.data import argument_names
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import as_floats, is_traced
from jaxgd.problem.constraints import Constraint
from jaxgd.problem.feasible_set import FeasibleSet, Part
from jaxgd.problem.objective import Objective
from jaxgd.problem.sparse_matrices import refuse_huge
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.modes import modes_of
from jaxgd.program.numeric import numeric
from jaxgd.program.program import Program, Traced, trace
from jaxgd.program.quotients import with_quotients_rounded
from jaxgd.program.solvers import with_solvers_opened
from jaxgd.program.tracing import trace_user, unjitted
from jaxgd.program.traits import traits_of
from jaxgd.runtime import devices
from jaxgd.runtime.cache import MAX_COMPILED
from jaxgd.runtime.control import is_tracing


def feasible_set(
    objective: Objective, constraints: dict[Any, Constraint], start: Array
) -> FeasibleSet | None:
    """The `constraints` on the parameters of `objective`. They must be finite at `start`."""
    layout, leaves = objective.layout, len(objective.layout.shapes)
    functions, parts, limits = [], [], []
    for key, constraint in constraints.items():
        name = f"constraints[{key!r}]"
        function = _traced(constraint, objective, start, name)
        function = with_quotients_rounded(with_solvers_opened(function, layout.size))
        refuse_out_of_range(function)
        shape = function.program.avals[function.program.outputs[0]].shape
        functions.append(function)
        parts.append(Part(key, shape, traits_of(function.program, leaves).degree <= 1))
        limits.append(_limits(constraint, shape, name))
    if not any(low.size for low, _ in limits):
        return None
    joined = devices.place(_joined(functions, layout), objective.sharding)
    traits = traits_of(joined.program, leaves)
    vector = Objective(joined, objective.bounds, layout, traits, objective.sharding)
    if not vector.modes.differentiable:
        raise CostError(
            "JAX cannot differentiate the constraints. Wrap a NumPy function in jaxgd.numeric."
        )
    xp = jnp if is_traced(limits) else np
    low, high = (xp.concatenate(side).astype(vector.cost_dtype) for side in zip(*limits))
    feasible = FeasibleSet(vector, low, high, tuple(parts))
    refuse_huge(0 if feasible.is_sparse else feasible.size * layout.size)
    if start is not None and not (is_tracing() or is_traced((feasible, start))):
        _refuse_not_finite(feasible, start)
    return feasible


def _traced(constraint: Constraint, objective: Objective, start: Array, name: str) -> Traced:
    layout, args = objective.layout, constraint.args
    names = argument_names(constraint.function, len(args))

    def trace_form(function: Callable[..., Any], takes_vector: bool) -> Traced:
        def checked(params: Any, *args: Any) -> Array:
            if takes_vector:
                params = jnp.asarray(layout.vector(params, "params"))
            return _as_array(unjitted(function, args)(params, *args), name)

        vars(checked)["reads"] = function, takes_vector
        given = layout, args, names, f"function of {name}", False, start, objective.bounds
        return trace_user(checked, *given).function

    try:
        return trace_form(constraint.function, constraint.takes_vector)
    except Exception as error:
        if not constraint.takes_vector or (isinstance(error, JaxgdError) and not error.__cause__):
            raise
        first_error = error
    # One of SciPy's forms may read the parameters by name, or be NumPy code.
    for form in ((constraint.function, False), (numeric(constraint.function), True)):
        with contextlib.suppress(Exception):
            return trace_form(*form)
    raise first_error


def _as_array(value: Any, name: str) -> Array:
    if value is None or isinstance(value, dict | str):
        what = "None. Is its `return` missing?" if value is None else f"a {type(value).__name__}."
        raise CostError(f"The function of {name} must return a number or an array, not {what}")
    if isinstance(value, list | tuple):
        items = [_as_array(item, name) for item in value]
        is_even = len({item.shape for item in items}) == 1
        return (
            jnp.stack(items) if is_even else jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, items)])
        )
    value = jnp.asarray(value)
    if value.dtype.kind in "bc":
        raise CostError(
            f"The function of {name} returns {value.dtype}. Return the quantity to be limited, "
            "as in at_most(lambda w: w.sum(), 1), and not a comparison."
        )
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)


def _limits(constraint: Constraint, shape: tuple[int, ...], name: str) -> tuple[Array, Array]:
    low, high = (
        as_floats(end, f"The limit of {name}") for end in (constraint.low, constraint.high)
    )
    xp = jnp if is_traced((low, high)) else np
    try:
        axes = _long_axes(shape)  # so that a column and a vector pair up by row
        ends = (end.reshape(shape) if _long_axes(end.shape) == axes else end for end in (low, high))
        low, high = (xp.broadcast_to(end, shape).ravel() for end in ends)
    except ValueError:
        raise InputError(
            f"The function of {name} gives shape {shape}, which a limit of shape "
            f"{max(low.shape, high.shape)} does not fit."
        ) from None
    if xp is np and not (valid := (low <= high) & (low < np.inf) & (high > -np.inf)).all():
        i = int(np.argmin(valid))
        raise InputError(
            f"No number lies between the limits of {name}, {low[i]:g} and {high[i]:g}."
        )
    return low, high


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _joined(functions: list[Traced], layout: Layout) -> Traced:
    programs = tuple(function.program for function in functions)
    is_plain = all(modes_of(program, len(layout.shapes)).is_plain for program in programs)
    # Other programs may close over the values of one trace, and so must not be kept.
    program, closed_over = (_join if is_plain else _join.__wrapped__)(programs, layout)
    return Traced((*(array for f in functions for array in f.data), *closed_over), program)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _join(programs: tuple[Program, ...], layout: Layout) -> tuple[Program, list[Array]]:
    def vector(leaves: list[Array], data: list[list[Array]]) -> Array:
        values = [program(*leaves, *own)[0].ravel() for program, own in zip(programs, data)]
        dtype = np.result_type(*(value.dtype for value in values))
        return lax.concatenate([value.astype(dtype) for value in values], 0)

    shapes = [program.input_shapes()[len(layout.shapes) :] for program in programs]
    return trace(vector, layout.leaf_shapes(), shapes)[:2]


def _refuse_not_finite(feasible: FeasibleSet, start: np.ndarray) -> None:
    values = feasible.values(start)
    for part, rows in feasible.rows():
        if (bad := first_not_finite(values[rows])) is not None:
            raise NotFiniteError(
                f"At the start, the function of {part.name} gives {values[rows][bad]}. The start "
                "need not meet a constraint, but must be where its function is finite."
            )
