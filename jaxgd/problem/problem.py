"""Checks the user's inputs and builds the objective from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxgd.errors import CostError, InputTypeError
from jaxgd.inputs.arrays import Array
from jaxgd.inputs.data import read_arguments
from jaxgd.inputs.layout import Layout, read_start
from jaxgd.problem.bounds import read_bounds
from jaxgd.problem.constrained import feasible_set
from jaxgd.problem.constraints import by_key
from jaxgd.problem.objective import Objective
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.quotients import with_quotients_rounded
from jaxgd.program.solvers import with_solvers_opened
from jaxgd.program.tracing import Trace, trace_cost
from jaxgd.program.traits import traits_of
from jaxgd.runtime import devices
from jaxgd.runtime.control import is_tracing


@dataclass(frozen=True)
class Problem:
    """`objective` is what compiled code sees. `trace` keeps the names and lines for messages."""

    objective: Objective
    start: Array
    trace: Trace

    @property
    def layout(self) -> Layout:
        return self.objective.layout

    @property
    def traces(self) -> dict[str, Trace]:
        """Of the user's functions, by what messages call them."""
        if (feasible := self.objective.constraints) is None:
            return {"cost": self.trace}
        joined = Trace(feasible.vector.function, read_arguments((), ()))
        return {"cost": self.trace, "function of a constraint": joined}


def build_problem(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    bounds: Any = None,
    gradient: Callable[..., Any] | None = None,
    device: Any = None,
    traceable: bool = False,
    constraints: Any = None,
) -> Problem:
    """Unless `traceable`, it refuses to be part of a traced function."""
    layout, x = read_start(start)
    trace, formula = trace_cost(cost, gradient, layout, args, x, read_bounds(bounds, layout))
    problem = problem_from(
        trace, layout, x, bounds, device, "cost", traceable=traceable, constraints=constraints
    )
    if formula is None:
        return problem
    placed = devices.place(formula, problem.objective.sharding)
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
    constraints: Any = None,
) -> Problem:
    function = with_quotients_rounded(with_solvers_opened(trace.function, layout.size))
    trace = replace(trace, function=function)
    leaves = len(layout.shapes)
    named = by_key(constraints)
    if not (named or any(traits_of(function.program, leaves).used)):
        raise CostError(
            f"The {role} does not depend on its parameters ({layout.listed()}), so there is "
            "nothing to find. Does it read a global of the same name in their place?"
        )
    box = read_bounds(bounds, layout)
    if not traceable:
        refuse_tracers("This function", [x, function.data, box])
    sharding = devices.sharding_of(function.data, device)
    function = devices.place(function, sharding)
    refuse_out_of_range(function)
    objective = kind(function, box, layout, traits_of(function.program, leaves), sharding)
    x = x if box is None or x is None else box.admit(x, layout)
    if named:
        objective = replace(objective, constraints=feasible_set(objective, named, x))
        if not traceable:
            refuse_tracers("This function", [objective.constraints])
    return Problem(objective, x, trace)


def require_gradient(problem: Problem) -> None:
    if problem.objective.formula is None and not problem.objective.modes.differentiable:
        raise CostError(
            "JAX cannot differentiate the cost, as when it passes its parameters to a callback. "
            "Give that part a jax.custom_vjp, or pass gradient=."
        )


def refuse_tracers(name: str, values: Sequence[Any]) -> None:
    """Python drives the steps of all but `argmin`, so they cannot be part of a traced function."""
    leaves = jax.tree.leaves([value for value in values if not isinstance(value, list)])
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or is_tracing():
        raise InputTypeError(
            f"{name} cannot run under jax.jit, jax.vmap or jax.grad. Use jaxgd.argmin there: it "
            "takes the cost, start and args, and returns the parameters."
        )
