"""`argmin`: the minimiser as a pure function, for use under jit, vmap and grad."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.implicit import as_minimiser
from jaxgd.descent.request import judged
from jaxgd.descent.traced_run import run_plan
from jaxgd.inputs.arrays import Array, whole_number
from jaxgd.methods import plan as plans
from jaxgd.methods.contract import Method
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem, require_gradient
from jaxgd.results.trees import PyTree
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.devices import is_mesh

NO_BUDGET = 2**31 - 1  # steps; each stage has a limit of its own


class Info(NamedTuple):
    """What `argmin` knows of the point that it returns. Each is a JAX scalar."""

    converged: Array
    cost: Array
    steps: Array


def argmin(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    *,
    method: Any = None,
    bounds: Any = None,
    max_steps: Any = None,
    full_output: bool = False,
) -> Any:
    """The parameters that minimise `cost(params, *args)`, or NaN in all of them on failure.

    It works under `jax.jit` and `jax.vmap`. Derivatives with respect to `args`, `bounds` and
    closed-over values come from the implicit function theorem, not from the steps. They are NaN at
    a kink, and short of a minimum. To learn why a solve failed, call `minimize` on the same inputs.

    With `full_output` it returns the best point that it met, never NaN, and an `Info`.

    >>> slope = jax.grad(lambda a: argmin(lambda p: (p - a**2) ** 2, 0.0))(3.0)
    >>> round(float(slope), 6)
    6.0
    >>> best, info = argmin(lambda p: jnp.cosh(p - 3), 0.0, max_steps=1, full_output=True)
    >>> bool(best > 0), bool(info.converged), int(info.steps)
    (True, False, 1)
    """
    problem = build_problem(cost, start, args, bounds, traceable=True)
    require_gradient(problem)
    objective, x = judged(problem), problem.start
    plans.check_method(method, x.size)
    plan = plans.default_plan(objective)
    if method is not None:
        plan = plans.plan(plans.bind(method, objective, x))
    fast = objective if is_mesh(objective.sharding) else accelerate(objective)
    fast = None if fast is objective else replace(fast, sharding=None)
    if not isinstance(max_steps, jax.core.Tracer):
        most = NO_BUDGET if max_steps is None else whole_number(max_steps, "max_steps")
        max_steps = np.int32(min(most, NO_BUDGET))
    methods, limits = zip(*plan)
    arguments = replace(objective, sharding=None), fast, methods, x, max_steps
    return run_compiled(_parameters, *arguments, limits=limits, full_output=full_output)


def _parameters(
    objective: Objective,
    fast: Objective | None,
    methods: tuple[Method, ...],
    start: Array,
    budget: Array,
    limits: tuple[int, ...],
    full_output: bool,
) -> PyTree:
    # The steps are not differentiated.
    reference, fast, methods, start = lax.stop_gradient((objective, fast, methods, start))
    plan = list(map(plans.Stage, methods, limits))
    found = run_plan(reference, fast, plan, start, budget.astype(np.int32))
    found = found._replace(x=as_minimiser(objective, found.x, found.is_smooth))
    if not full_output:
        return objective.layout.tree(found.x * jnp.where(found.converged, 1, jnp.nan))
    info = Info(found.converged, objective.value(found.x), found.steps)
    return objective.layout.tree(found.x), info
