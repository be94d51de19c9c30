"""`argmin`: the minimiser as a pure function, for use under jit, vmap and grad."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.eager_run import run_eagerly, values_of
from jaxgd.descent.implicit import differentiable
from jaxgd.descent.request import judged
from jaxgd.descent.traced_run import Outcome, run_plan
from jaxgd.errors import InputError
from jaxgd.inputs.arrays import Array, namespace, whole_number
from jaxgd.methods import plan as plans
from jaxgd.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd.methods.contract import Method
from jaxgd.methods.proximal_newton import ProximalNewton
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem, require_gradient
from jaxgd.runtime import budget
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.control import is_tracing
from jaxgd.runtime.devices import is_mesh, to_host

NO_BUDGET = 2**31 - 1  # steps; each stage has a limit of its own
MAX_CONSTRAINED = 5000  # a 200 MB matrix
OWN_OBJECTIVES = AugmentedLagrangian, ProximalNewton  # they step on parts of the reference


class Info(NamedTuple):
    """What `argmin` knows of the point that it returns. Each is a JAX scalar."""

    converged: Array
    cost: Array
    steps: Array
    violation: Array  # by how much it misses any constraint


def argmin(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    *,
    method: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    max_steps: Any = None,
    full_output: bool = False,
) -> Any:
    """The parameters that minimise `cost(params, *args)`, or NaN in all of them on failure.

    It works under `jax.jit` and `jax.vmap`. Derivatives with respect to `args`, `bounds`, the
    limits of `constraints` and closed-over values come from the implicit function theorem, not from
    the steps. They pass through the constraints that bind, and the nonzeros of an L1 penalty. They
    are NaN at any other kink, and short of a minimum. To learn why a solve failed, call `minimize`
    on the same inputs.

    With `full_output` it returns the best point that it met, never NaN, and an `Info`. That is the
    lowest feasible one, or if none was, the one with the least violation.

    >>> slope = jax.grad(lambda a: argmin(lambda p: (p - a**2) ** 2, 0.0))(3.0)
    >>> round(float(slope), 6)
    6.0
    >>> best, info = argmin(lambda p: (p - 3) ** 4 + p**2, 0.0, max_steps=1, full_output=True)
    >>> bool(best > 0), bool(info.converged), int(info.steps)
    (True, False, 1)
    """
    problem = build_problem(cost, start, args, bounds, traceable=True, constraints=constraints)
    require_gradient(problem)
    objective, x = judged(problem), problem.start
    plans.check_method(method, x.size)
    if objective.constraints is not None:
        _check_constrained(objective, method)
    if not (max_steps is None or isinstance(max_steps, jax.core.Tracer)):
        max_steps = min(whole_number(max_steps, "max_steps"), NO_BUDGET)
    job = objective, method, x, max_steps
    found = _eagerly(*job) or _compiled(*job, full_output)
    objective = replace(objective, sharding=None)
    if is_tracing() or is_mesh(problem.objective.sharding):
        leaves, info = run_compiled(_result, objective, found, full_output=full_output)
    else:
        leaves, info = jax.device_put(_result(problem.objective, to_host(found), full_output))
    params = objective.layout.treedef.unflatten(leaves)
    return (params, info) if full_output else params


def _eagerly(objective: Objective, method: Any, x: Array, steps: Any) -> Outcome | None:
    """None if the run must be traced, or is better compiled whole."""
    is_cut_short = steps is not None and objective.constraints is not None
    if is_cut_short or isinstance(steps, jax.core.Tracer) or objective.function.program.has_effects:
        return None
    # An optax optimiser may close over traced settings.
    if not isinstance(method, Method | None) or budget.forced is False:
        return None
    if (values := values_of((objective, method, x))) is None:
        return None
    with jax.core.eval_context():
        return run_eagerly(values[0], values[1], values[2], steps)


def _compiled(objective: Objective, method: Any, x: Array, steps: Any, wants_best: bool) -> Outcome:
    plan, fast = plans.plan_for(objective, method, x, traceable=True), objective
    if not (is_mesh(objective.sharding) or isinstance(plan[0].method, OWN_OBJECTIVES)):
        fast = accelerate(objective)
    quicker = None if fast is objective else replace(fast, sharding=None)
    methods, limits = zip(*plan)
    steps = NO_BUDGET if steps is None else steps
    arguments = replace(objective, sharding=None), quicker, methods, x, steps
    return run_compiled(_run, *arguments, limits=limits, wants_best=wants_best)


def _check_constrained(objective: Objective, method: Any) -> None:
    plans.check_honours_constraints(method)
    if (size := objective.layout.size + objective.feasible.size) > MAX_CONSTRAINED:
        raise InputError(
            f"Under constraints argmin keeps dense matrices, for up to {MAX_CONSTRAINED:,} "
            f"parameters and constraint rows together, and here there are {size:,}. Use minimize."
        )


def _run(
    objective: Objective,
    fast: Objective | None,
    methods: tuple[Method, ...],
    start: Array,
    steps: Array,
    limits: tuple[int, ...],
    wants_best: bool,
) -> Outcome:
    def run(objective: Objective, fast: Any, methods: Any, start: Array, steps: Array) -> Outcome:
        plan = list(map(plans.Stage, methods, limits))
        return run_plan(objective, fast, plan, start, steps.astype(np.int32), wants_best)

    if isinstance(methods[0], OWN_OBJECTIVES) and jax.default_backend() == "cpu":
        # In step with each other, all would wait for the slowest in each of several nested loops.
        run = jax.custom_batching.sequential_vmap(run)
    # The steps are not differentiated.
    return run(*lax.stop_gradient((objective, fast, methods, start)), steps)


def _result(
    objective: Objective, found: Outcome, full_output: bool
) -> tuple[list[Array], Info | None]:
    """The parameters' leaves. Under a trace they have their derivative."""
    x = found.x
    if is_tracing():
        x = differentiable(objective, x, found.is_smooth, found.duals)
    if not full_output:
        known = namespace(x).where(found.converged, 1, np.nan).astype(x.dtype)
        return objective.layout.leaves(x * known), None
    cost, feasible = objective.value(x), objective.constraints
    violation = cost.dtype.type(0)
    if feasible is not None:
        violation = feasible.violations(feasible.values(x)).max()
    return objective.layout.leaves(x), Info(found.converged, cost, found.steps, violation)
