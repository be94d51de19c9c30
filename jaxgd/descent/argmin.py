"""`argmin`: the minimiser as a pure function, for use under jit, vmap and grad."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.descent.implicit import implicit_tangent
from jaxgd.descent.request import judged
from jaxgd.inputs.arrays import Array, whole_number
from jaxgd.methods import plan as plans
from jaxgd.methods.bfgs import BFGS
from jaxgd.methods.contract import Method, State
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem, require_gradient
from jaxgd.results.trees import PyTree
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.control import once_if
from jaxgd.runtime.devices import is_mesh
from jaxgd.verdict.compiled_verdict import no_lower_nearby, smooth_minimum

ROUND = 256  # steps between checks, for a method that does not know when it is done


def argmin(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    *,
    method: Any = None,
    bounds: Any = None,
    max_steps: int | None = None,
) -> PyTree:
    """The parameters that minimise `cost(params, *args)`, or NaN in all of them on failure.

    It works under `jax.jit` and `jax.vmap`. Derivatives with respect to `args` and to closed-over
    values come from the implicit function theorem, not from the steps. They are NaN at a kink.
    To learn why a solve failed, call `minimize` on the same inputs.

    >>> slope = jax.grad(lambda a: argmin(lambda p: (p - a**2) ** 2, 0.0))(3.0)
    >>> round(float(slope), 6)
    6.0
    """
    problem = build_problem(cost, start, args, bounds, traceable=True)
    require_gradient(problem)
    objective, x = judged(problem), problem.start
    fast = objective if is_mesh(objective.sharding) else accelerate(objective)
    objective, fast = replace(objective, sharding=None), replace(fast, sharding=None)
    plans.check_method(method, x.size)
    plan = plans.default_plan(objective)
    if method is not None:
        plan = plans.plan(plans.bind(method, objective, x))
    most = None if max_steps is None else whole_number(max_steps, "max_steps")
    limits = tuple(stage.limit if most is None else min(stage.limit, most) for stage in plan)
    methods = [stage.method for stage in plan]
    return run_compiled(_parameters, objective, fast, methods, x, limits=limits)


def _parameters(
    objective: Objective,
    fast: Objective,
    methods: list[Method],
    start: Array,
    limits: tuple[int, ...],
) -> PyTree:
    @jax.custom_jvp
    def solve(
        objective: Objective, fast: Objective, methods: list[Method], start: Array
    ) -> tuple[Array, Array]:
        function = functools.partial(_solve, limits=limits)
        return fast.evaluator.loop(function, fast, methods, start)

    @solve.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        x, smooth = solve(*primals)
        return (x, smooth), (implicit_tangent(primals[0], tangents[0], x) * smooth, smooth * 0)

    return objective.layout.tree(solve(objective, fast, methods, start)[0])


class _Found(NamedTuple):
    x: Array
    smooth: Array
    solved: Array


def _solve(
    objective: Objective, methods: list[Method], start: Array, limits: tuple[int, ...]
) -> tuple[Array, Array]:
    """The minimiser or NaN, and 1 if it is a smooth minimum or else NaN."""
    objective = objective.for_loop()
    found = _attempt(objective, methods[0], limits[0], start, start)
    for method, limit in zip(methods[1:], limits[1:]):

        def again(last: _Found, method: Method = method, limit: int = limit) -> _Found:
            return _attempt(objective, method, limit, last.x, start)

        found = once_if(~found.solved, again, found)
    smooth = jnp.where(found.smooth, 1, jnp.nan).astype(start.dtype)
    return jnp.where(found.solved, found.x, jnp.nan), smooth


def _attempt(objective: Objective, method: Method, limit: int, x: Array, start: Array) -> _Found:
    state = loop.init(objective, method, x)
    if not method.adaptive:
        return _in_rounds(objective, method, limit, state, start)
    state, _ = loop.until_done(objective, method, state, limit)
    x, smooth = smooth_minimum(objective, state.x, start)
    at_kink = method.has_proof(state)
    if isinstance(method, BFGS) and objective.traits.kinked:
        at_kink = state.done & no_lower_nearby(objective, x, state.memory.model, start)
    return _Found(x, smooth, smooth | at_kink)


def _in_rounds(
    objective: Objective, method: Method, limit: int, state: State, start: Array
) -> _Found:
    def one_round(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, left, _ = carry
        state, steps = loop.until_done(objective, method, state, jnp.minimum(ROUND, left))
        return state, left - steps, smooth_minimum(objective, state.x, start)[1]

    def unfinished(carry: tuple[State, Array, Array]) -> Array:
        state, left, smooth = carry
        return ~smooth & (left > 0) & jnp.isfinite(state.x).all()

    state, _, smooth = lax.while_loop(unfinished, one_round, (state, jnp.int32(limit), False))
    return _Found(state.x, smooth, smooth)
