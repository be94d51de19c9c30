"""Traces the user's function into the reference program."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError, InputTypeError, JaxgdError
from jaxgd.inputs.arrays import Array
from jaxgd.inputs.data import Arguments, argument_names, as_tuple, read_arguments
from jaxgd.inputs.labelled import NotTraceable
from jaxgd.inputs.layout import Layout
from jaxgd.inputs.sparse import Sparse
from jaxgd.inputs.stand_in import Sources, is_stand_in
from jaxgd.program.broadcasting import (
    refuse_column_against_vector,
    refuse_matrix_operators,
    refuse_pairing_against_labels,
)
from jaxgd.program.failures import in_users_terms, is_about_tracing
from jaxgd.program.integers.exact import with_exact_integers
from jaxgd.program.integers.watch import Watch, is_narrow
from jaxgd.program.model_state import refuse_changing_state, refuse_unread_statistics
from jaxgd.program.numeric.function import numeric, ones_for_tracers, opaque, rehearsed_by
from jaxgd.program.numeric.intervals import Interval, within_bounds
from jaxgd.program.program import Program, Traced, trace
from jaxgd.program.recall import recalled
from jaxgd.program.retrace import as_data, without_unread
from jaxgd.program.sparse import with_sparse_products

CLOSED_OVER = "an array that the function closes over"
# Up to so many parameters, the verdict checks a NumPy cost by differences and not by its formula.
MAX_DIFFERENCED = 32


@dataclass(frozen=True)
class Trace:
    """`function` takes the parameters' leaves. Its data starts with `arguments.arrays`.

    `sources` name the rest, by position, where that was read from a series or a frame.
    """

    function: Traced
    arguments: Arguments
    sources: dict[int, str] = field(default_factory=dict)

    @property
    def data_names(self) -> list[str]:
        names = self.arguments.names
        rest = range(len(names), len(self.function.data))
        return [*names, *(self.sources.get(i, CLOSED_OVER) for i in rest)]


def trace_user(
    function: Callable[..., Any],
    layout: Layout,
    args: Sequence[Any],
    names: Sequence[str],
    role: str,
    swappable: bool = False,
    start: Array = None,
    bounds: Interval | None = None,
) -> Trace:
    """Trace `function(params, *args)`, which messages call `role`.

    The arrays in `args` are traced. If the function needs their values, it gets them as they were
    given. If `swappable`, the program must be right for other arrays of the same types too.
    Any `numeric` part is called at the vector `start`, and later only within `bounds`.
    """
    arguments = read_arguments(args, names)

    def perform() -> Any:
        (x,) = ones_for_tracers([np.ones(layout.size, layout.dtype) if start is None else start])
        if bounds is not None and not isinstance(bounds[0], jax.core.Tracer):
            x = np.clip(x, *bounds)
        return function(layout.tree(x), *arguments.build(ones_for_tracers(arguments.arrays)))

    with rehearsed_by(perform):
        found = _trace_or_fall_back(function, layout, arguments, role, swappable)
    if bounds is None:
        return found
    return replace(found, function=within_bounds(found.function, layout, *bounds))


def trace_cost(
    cost: Callable[..., Any],
    gradient: Callable[..., Any] | None,
    layout: Layout,
    args: Any,
    start: Array,
    bounds: Interval | None,
) -> tuple[Trace, Traced | None]:
    """A cost, and any formula for its gradient as a vector. With one, both may be NumPy code."""
    require_callable(cost, "cost", "cost(params, *args)")
    args = as_tuple(args)
    given = layout, args, argument_names(cost, len(args))
    if gradient is None:
        found = trace_user(scalar_cost(cost), *given, "cost", False, start, bounds)
        if "flax.linen" in sys.modules:
            named = {"": layout.tree(np.zeros(layout.size)), **dict(zip(given[-1], args))}
            refuse_unread_statistics(named, found.function)
        return found, None
    require_callable(gradient, "gradient", "gradient(params, *args)")

    def as_vector(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: layout.vector(function(*arguments), "The value of gradient")

    def either_way(function: Any, checked: Any, wrap: Any, role: str) -> Trace:
        try:
            return trace_user(checked(function), *given, role, False, start, bounds)
        except CostError as error:
            if error.__cause__ is None:
                raise
        return trace_user(checked(wrap(function)), *given, role, False, start, bounds)

    wrap = numeric if layout.size <= MAX_DIFFERENCED else opaque
    trace = either_way(cost, scalar_cost, wrap, "cost")
    return trace, either_way(gradient, as_vector, opaque, "gradient").function


def _trace_or_fall_back(
    function: Callable[..., Any], layout: Layout, arguments: Arguments, role: str, swappable: bool
) -> Trace:
    try:
        return _trace(function, layout, arguments, Sources(), swappable)
    except Exception as error:
        if isinstance(error, JaxgdError) and not isinstance(error, NotTraceable):
            raise
        cause = error
    # Stand-ins have their values already, so they go only if they may be what was in the way.
    keeps_stand_ins = is_about_tracing(cause)
    if arguments.arrays or (arguments.frames and not keeps_stand_ins):
        try:
            sources = Sources() if keeps_stand_ins else None
            return _trace(function, layout, arguments.as_given(), sources, False)
        except JaxgdError:
            raise
        except Exception as error:
            cause = error if keeps_stand_ins else cause
    if isinstance(cause, JaxgdError):
        raise cause
    raise in_users_terms(cause, arguments, role) from cause


def _trace(
    function: Callable[..., Any],
    layout: Layout,
    arguments: Arguments,
    sources: Sources | None,
    swappable: bool,
) -> Trace:
    watch = Watch(wanted=bool(arguments.frames) or any(map(is_narrow, arguments.arrays)))

    def flat(leaves: list[Any], arrays: Sequence[Any]) -> Any:
        with watch.over_trace():
            return function(layout.treedef.unflatten(leaves), *arguments.build(arrays, sources))

    def afresh() -> tuple[Program, list[Any]]:
        program, closed_over, _ = trace(flat, leaf_shapes, shapes)
        return program, list(map(as_data, closed_over))

    leaf_shapes = layout.leaf_shapes()
    shapes = [
        a if type(a) is float else jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arguments.arrays
    ]
    traced_at = set(arguments.positions)
    others = {i: leaf for i, leaf in enumerate(arguments.leaves) if i not in traced_at}
    given = (function, others), (layout.treedef, *arguments.treedefs), (*leaf_shapes, *shapes)
    program, closed_over = afresh() if watch.wanted else recalled(afresh, *given)
    traced = Traced((*arguments.arrays, *closed_over), program)
    found = {}
    if sources is not None and sources.found:
        traced = without_unread(traced, len(shapes))  # such as a frame's matrix
        found = {i: source for i, a in enumerate(traced.data) if (source := sources.describe(a))}
    result = Trace(traced, arguments, {i: name for i, (name, _) in found.items()})
    names = [*layout.leaf_names, *result.data_names]
    refuse_column_against_vector(traced.program, names)
    slots = traced.program.inputs[len(layout.shapes) :]
    given_at = zip(slots, arguments.positions, arguments.names)
    matrices = {s: name for s, i, name in given_at if type(arguments.leaves[i]) is np.matrix}
    refuse_matrix_operators(traced.program, matrices)
    refuse_pairing_against_labels(traced.program, {slots[i]: found[i] for i in found})
    traced = traced if swappable else with_sparse_products(traced)
    names += [CLOSED_OVER] * (len(traced.program.inputs) - len(names))
    known = 0 if swappable else len(shapes)
    exact = with_exact_integers(traced, names, range(known, len(shapes)), watch.saw_all)
    return replace(result, function=exact)


def unjitted(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function` without the user's own `jax.jit`, if that would turn a frame into a matrix."""
    is_jitted = isinstance(function, jax.stages.Wrapped)
    if is_jitted and any(is_stand_in(a) or type(a) is Sparse for a in jax.tree.leaves(arguments)):
        return getattr(function, "__wrapped__", function)
    return function


def require_callable(function: Any, role: str, example: str) -> None:
    if not callable(function):
        raise InputTypeError(
            f"{role} must be a function, {example}, not a {type(function).__name__}."
        )


def scalar_cost(cost: Callable[..., Any]) -> Callable[..., Any]:
    """`cost`, checked to return one real number."""

    def checked(*arguments: Any) -> Any:
        refuse_changing_state(cost, arguments)
        value = unjitted(cost, arguments)(*arguments)
        if value is None:
            raise CostError("The cost returns None. Is its `return` missing?")
        if isinstance(value, tuple | list | dict | str):
            aux = ", or pass has_aux=True" if type(value) is tuple and len(value) == 2 else ""
            raise CostError(f"The cost returns a {type(value).__name__}. Return one number{aux}.")
        if np.size(value) != 1:
            raise CostError(
                f"The cost returns an array of shape {np.shape(value)}, but must return one "
                "number. Reduce it with jnp.sum or jnp.mean, or use jaxgd.fit for residuals."
            )
        dtype = jnp.result_type(value)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise CostError("The cost is complex. Return a real number, such as jnp.abs(z) ** 2.")
        if not jnp.issubdtype(dtype, jnp.floating):
            value = jnp.asarray(value, float)
        return jnp.reshape(value, ()) if np.ndim(value) else value

    vars(checked)["reads"] = cost
    return checked
