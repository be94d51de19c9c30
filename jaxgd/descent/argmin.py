"""`argmin`: the minimiser as a pure function, for use under jit, vmap and grad."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.descent import krylov, loop
from jaxgd.descent.request import judged
from jaxgd.methods import plan as plans
from jaxgd.methods.contract import Method
from jaxgd.methods.linear import cholesky, diagonal, inner, least_shift, unit_diagonal
from jaxgd.methods.tolerance import cost_noise, digits, overshoot, shortfall, weakness
from jaxgd.problem.arrays import Array, whole_number
from jaxgd.problem.cache import NESTED, run_compiled
from jaxgd.problem.fusion import as_one_kernel_unless_vmapped
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem, require_gradient
from jaxgd.results.trees import PyTree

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
    objective, x = replace(judged(problem), home=None), problem.start
    plans.check_method(method, x.size)
    plan = (
        plans.default_plan(objective)
        if method is None
        else plans.plan(plans.bind(method, objective, x))
    )
    most = None if max_steps is None else whole_number(max_steps, "max_steps")
    limits = tuple(stage.limit if most is None else min(stage.limit, most) for stage in plan)
    methods = [stage.method for stage in plan]
    return run_compiled(_parameters, objective, methods, x, options=NESTED, limits=limits)


def _parameters(
    objective: Objective, methods: list[Method], start: Array, limits: tuple[int, ...]
) -> PyTree:
    @jax.custom_jvp
    def solve(objective: Objective, methods: list[Method], start: Array) -> tuple[Array, Array]:
        function = functools.partial(_solve, limits=limits)
        return as_one_kernel_unless_vmapped(function, objective, methods, start)

    @solve.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        x, smooth = solve(*primals)
        return (x, smooth), (_implicit_tangent(primals[0], tangents[0], x) * smooth, smooth * 0)

    return objective.layout.tree(solve(objective, methods, start)[0])


def _solve(
    objective: Objective, methods: list[Method], start: Array, limits: tuple[int, ...]
) -> tuple[Array, Array]:
    """The minimiser or NaN, and 1 if it is a smooth minimum or else NaN."""

    def attempt(method: Method, limit: int, x: Array) -> tuple[Array, Array, Array]:
        state = loop.init(objective, method, x)
        if method.adaptive:
            state, _ = loop.until_done(objective, method, state, limit)
            x, smooth = _check(objective, state.x, start)
            at_kink = isinstance(method, plans.BFGS) and objective.traits.kinked
            if not at_kink:
                return x, smooth, smooth | method.has_proof(state)
            kink = state.done & _no_lower_nearby(objective, state.x, state.memory.model, start)
            return jnp.where(smooth, x, state.x), smooth, smooth | kink

        def round_(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, steps = loop.until_done(
                objective, method, carry[0], jnp.minimum(ROUND, carry[1])
            )
            return state, carry[1] - steps, _check(objective, state.x, start)[1]

        def unfinished(carry: tuple[Any, ...]) -> Array:
            return ~carry[2] & (carry[1] > 0) & jnp.isfinite(carry[0].x).all()

        state, _, smooth = lax.while_loop(unfinished, round_, (state, jnp.int32(limit), False))
        return state.x, smooth, smooth

    found = attempt(methods[0], limits[0], start)
    for method, limit in zip(methods[1:], limits[1:]):
        # A loop of at most one turn: under vmap, `lax.cond` would run every stage for every solve.
        found = lax.while_loop(
            lambda carry: ~carry[0][2] & carry[1],
            functools.partial(
                lambda m, n, carry: (attempt(m, n, carry[0][0]), False), method, limit
            ),
            (found, True),
        )[0]
    x, smooth, solved = found
    return jnp.where(solved, x, jnp.nan), jnp.where(smooth, 1, jnp.nan).astype(x.dtype)


def _check(objective: Objective, x: Array, start: Array) -> tuple[Array, Array]:
    """The verdict's test for a smooth minimum, with a few fixed probes in place of its ladders."""
    eps, traits = objective.eps, objective.traits
    if x.size <= plans.FEW:
        cost, gradient, hessian = objective.derivatives(x)
        held, stiffness = objective.held(x, gradient), jnp.abs(diagonal(hessian))
        gradient = jnp.where(held, 0, gradient)
        # Beside the floor of a curved valley, the curvature along it may be just below zero.
        exact, is_clear = _solver(hessian, held, least_shift(x.size, eps))
        damped, definite = _solver(hessian, held, eps**0.5)
        step = jnp.where(is_clear, exact(-gradient), damped(-gradient))
    else:
        cost, gradient, stiffness, step, _, curvature, solved, held = krylov.newton_step(
            objective, x
        )
        definite = (curvature > -(eps**0.5)) & (solved | (curvature <= 0))
        if not traits.kinked:
            # L-BFGS may stop a little short. The step, good to five digits, finishes the job.
            nearly = definite & (shortfall(x, step, cost, stiffness, start, eps).max() <= 1e3)
            nearly |= definite & (-inner(gradient, step) <= cost_noise(x, cost, stiffness, eps))
            x = objective.clip(x + jnp.where(nearly, step, 0))
            step *= jnp.where(nearly, krylov.RESIDUAL, 1).astype(x.dtype)
    zero = 0 if x.size <= plans.FEW else eps  # where each method stops
    close = jnp.all(shortfall(x, step, cost, stiffness, start, eps, zero) <= 1)

    # Past the step the slope must turn, which it does not at an inflection.
    gain, noise = -inner(gradient, step), cost_noise(x, cost, stiffness, eps)
    beyond = objective.clip(x + jnp.where(gain > 0, overshoot(gain, noise), 0) * step)
    # An entry whose curvature is fading must rise ahead, and those with none must not fall.
    weak, reach = weakness(x, step, cost, stiffness, eps)
    weak, dead = weak & ~held & traits.fading, (stiffness == 0) & ~held
    weakest = weak & (jnp.arange(x.size) == jnp.argmax(weak * jnp.abs(step)))
    ahead = jnp.where(dead, 1e-3 * reach, jnp.where(weakest, 100 * reach * jnp.sign(step), 0))

    def probe(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, passed = carry
        point = lax.select_n(turn, beyond, x + ahead, x - ahead)
        found, slope = objective.value_and_grad(objective.clip(point))
        rises = ~(found <= cost + noise) if traits.fading or traits.jumps else ~(found < cost)
        turns = ~(gain > 0) | ~(inner(jnp.where(held, 0, slope), step) < 0) | (found > cost)
        return turn + 1, passed & jnp.where(turn == 0, turns, rises)

    passed = (
        close & definite & jnp.isfinite(cost + gradient.sum()) & ~jnp.any(dead & (gradient != 0))
    )
    probes = jnp.where(jnp.any(ahead), 3, 1)
    return x, lax.while_loop(lambda c: c[1] & (c[0] < probes), probe, (jnp.int32(0), passed))[1]


def _solver(hessian: Array, held: Array, shift: float) -> tuple[Callable[[Array], Array], Array]:
    scaled, unit = unit_diagonal(hessian, jnp.abs(diagonal(hessian)), held)
    solve, definite = cholesky(scaled + shift * jnp.eye(len(unit), dtype=unit.dtype))
    return lambda b: unit * solve(unit * b), definite


def _no_lower_nearby(objective: Objective, x: Array, inverse: Array, start: Array) -> Array:
    """At a kink: the cost rises along each parameter, and along each axis of BFGS's model.

    The model's axes line up with the kinks, so they include the directions that run along them.
    """
    reach = jnp.maximum(jnp.abs(x), 1e-2 * jnp.max(jnp.maximum(jnp.abs(x), jnp.abs(start))))
    axes = jnp.linalg.eigh(inverse / reach[:, None] / reach)[1].T
    steps = jnp.vstack([axes, jnp.eye(x.size, dtype=x.dtype)]) * reach * 2 * digits(objective.eps)
    nearby = objective.along(
        lambda s: objective.value(objective.clip(x + s)), jnp.vstack([steps, -steps])
    )
    cost = objective.value(x)
    return (nearby.min() >= cost - cost_noise(x, cost, x * 0, objective.eps)) & (
        nearby.max() > cost
    )


def _implicit_tangent(objective: Objective, change: Objective, x: Array) -> Array:
    """At the minimum the gradient stays zero, so H dx = -(its change at fixed x)."""

    def gradient_of(data: Any) -> Array:
        return replace(objective, function=data).plain_value_and_grad(x)[1]

    gradient, pull = jax.jvp(gradient_of, (objective.function,), (change.function,))
    held, whole, eps = objective.held(x, gradient), replace(objective, rows=0), objective.eps
    if objective.traits.kinked:  # so that NaN reaches inputs that move only the kink
        moved = [t.sum() for t in jax.tree.leaves(change.function) if t.dtype != jax.dtypes.float0]
        pull += (0 * sum(moved, jnp.zeros(()))).astype(pull.dtype)
    if x.size <= plans.FEW:
        return -_solver(whole.derivatives(x)[2], held, 0)[0](pull)
    times = whole.hessian_times(x)
    _, unit = krylov.scaling(whole.hessian_times(lax.stop_gradient(x)), ~held, x)
    unit = lax.stop_gradient(unit)

    def scaled(v: Array) -> Array:
        return unit * times(unit * v) + jnp.where(unit > 0, 0, v)

    def solve(times: Callable[[Array], Array], b: Array) -> Array:
        limit, enough = krylov.iteration_limit(x.size), eps**1.3 * inner(b, b)
        solution, _, _, solved = krylov.conjugate_gradients(times, b, limit, enough, eps)
        return jnp.where(solved, solution, jnp.nan)

    return unit * lax.custom_linear_solve(scaled, -unit * pull, solve, symmetric=True)
