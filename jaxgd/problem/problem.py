"""Checks the user's inputs and builds the objective from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core

from jaxgd.errors import CostError, InputTypeError
from jaxgd.problem import devices
from jaxgd.problem.arrays import Array
from jaxgd.problem.bounds import read_bounds
from jaxgd.problem.cpu.blocks import proved_rows
from jaxgd.problem.data import argument_names, as_tuple
from jaxgd.problem.indices import refuse_out_of_range
from jaxgd.problem.invariants import with_invariants_done
from jaxgd.problem.layout import Layout, read_start
from jaxgd.problem.objective import Objective
from jaxgd.problem.simplify import simplified
from jaxgd.problem.tracing import Trace, require_callable, scalar_cost, trace_user
from jaxgd.problem.traits import traits_of

SIGNATURE = "cost(params, *args)"


@dataclass(frozen=True)
class Problem:
    """`objective` is what compiled code sees. `trace` keeps the names and lines for messages."""

    objective: Objective
    start: Array
    trace: Trace

    @property
    def layout(self) -> Layout:
        return self.objective.layout


def build_problem(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    bounds: Any = None,
    gradient: Callable[..., Any] | None = None,
    device: Any = None,
    traceable: bool = False,
) -> Problem:
    """Unless `traceable`, it refuses to be part of a traced function."""
    require_callable(cost, "cost", SIGNATURE)
    layout, x = read_start(start)
    args = as_tuple(args)
    names = argument_names(cost, len(args))
    trace = trace_user(scalar_cost(cost), layout, args, names, "cost")
    problem = problem_from(trace, layout, x, bounds, device, "cost", traceable=traceable)
    if gradient is None:
        return problem
    require_callable(gradient, "gradient", "gradient(params, *args)")

    def flat_gradient(*arguments: Any) -> Array:
        return layout.vector(gradient(*arguments), "The value of gradient")

    formula = trace_user(flat_gradient, layout, args, names, "gradient").function
    placed = devices.place(formula, problem.objective.home)
    return replace(problem, objective=replace(problem.objective, formula=placed))


def problem_from(
    trace: Trace,
    layout: Layout,
    x: Array,
    bounds: Any,
    device: Any,
    role: str,
    kind: type[Objective] = Objective,
    traceable: bool = False,
    is_template: bool = False,
) -> Problem:
    """If it `is_template`, other data will be put in the place of this."""
    function = replace(trace.function, program=simplified(trace.function.program))
    leaves = len(layout.shapes)
    if not any(traits_of(function.program, leaves).used):
        raise CostError(
            f"The {role} does not depend on its parameters ({layout.listed()}), so there is "
            "nothing to find. Does it read a global of the same name in their place?"
        )
    if not traceable:
        refuse_tracers("This function", [x, function.data])
    box = read_bounds(bounds, layout)
    home = devices.home_of(function.data, device)
    function = devices.place(function, home)
    refuse_out_of_range(replace(trace.function, data=function.data), home)
    if not is_template:
        function = with_invariants_done(function, None if traceable else home)
    rows = proved_rows(function.program, leaves) if devices.on_cpu(home) else 0
    rows *= devices.splits_only_rows(home, function.data, rows)
    is_tuned, traits = devices.is_one_cpu(home) or rows > 0, traits_of(function.program, leaves)
    objective = kind(function, box, layout, traits, home, is_tuned, rows)
    return Problem(objective, x if box is None or x is None else box.admit(x, layout), trace)


def require_gradient(problem: Problem) -> None:
    if problem.objective.formula is None and not problem.objective.traits.differentiable:
        raise CostError(
            "The cost passes its parameters to a callback, which JAX cannot differentiate. "
            "Give it a jax.custom_vjp, or pass gradient=."
        )


def refuse_tracers(name: str, values: Sequence[Any]) -> None:
    """Python drives the steps of all but `argmin`, so they cannot be part of a traced function."""
    leaves = jax.tree.leaves([value for value in values if not isinstance(value, list)])
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or _is_tracing():
        raise InputTypeError(
            f"{name} cannot run under jax.jit, jax.vmap or jax.grad. Use jaxgd.argmin there: it "
            "takes the cost, start and args, and returns the parameters."
        )


def _is_tracing() -> bool:
    return core.get_opaque_trace_state() != _NOT_TRACING


with jax.core.eval_context():
    _NOT_TRACING = core.get_opaque_trace_state()
