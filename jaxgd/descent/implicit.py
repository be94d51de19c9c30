"""The derivative of a minimiser, by the implicit function theorem."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.methods import plan as plans
from jaxgd.methods.linear import inner, scaled_solver
from jaxgd.problem.objective import Objective
from jaxgd.program.program import usual_promotion
from jaxgd.verdict import krylov


@jax.custom_jvp
def as_minimiser(objective: Objective, x: Array, is_smooth: Array) -> Array:
    """`x`, with the derivative that it has as the minimum of `objective`; NaN unless smooth."""
    return x


@as_minimiser.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    objective, _, is_smooth = primals
    x = as_minimiser(*primals)
    with usual_promotion():
        is_known = jnp.where(is_smooth, 1, jnp.nan).astype(x.dtype)
        return x, _tangent(objective, tangents[0], x) * is_known


def _tangent(objective: Objective, change: Objective, x: Array) -> Array:
    """At the minimum the gradient stays zero, so H dx = -(its change at fixed x)."""

    def gradient_of(data: Any, x: Array) -> Array:
        return replace(objective, function=data).plain_value_and_grad(x)[1]

    held, eps = objective.held(x, gradient_of(objective.function, x)), objective.eps
    pushed = jnp.zeros_like(x)
    if objective.bounds is not None and change.bounds is not None:  # held entries move with theirs
        sides = jnp.where(x <= objective.bounds.low, change.bounds.low, change.bounds.high)
        pushed = jnp.where(held, sides, 0).astype(x.dtype)
    pull = jax.jvp(gradient_of, (objective.function, x), (change.function, pushed))[1]
    if objective.traits.kinked:  # so that NaN reaches inputs that move only the kink
        moved = [t.sum() for t in jax.tree.leaves(change.function) if t.dtype != jax.dtypes.float0]
        pull += (0 * sum(moved, jnp.zeros(()))).astype(pull.dtype)
    if x.size <= plans.MAX_NEWTON_PARAMETERS:
        return pushed - scaled_solver(objective.derivatives(x)[2], held, 0)[0](pull)
    times = objective.hessian_times(x)
    _, unit = krylov.scaling(objective.hessian_times(lax.stop_gradient(x)), ~held, x)
    unit = lax.stop_gradient(unit)

    def scaled(v: Array) -> Array:
        return unit * times(unit * v) + jnp.where(unit > 0, 0, v)

    def solve(times: Callable[[Array], Array], b: Array) -> Array:
        limit, enough = krylov.iteration_limit(x.size), eps**1.3 * inner(b, b)
        solution, _, _, solved = krylov.conjugate_gradients(times, b, limit, enough, eps)
        return jnp.where(solved, solution, jnp.nan)

    return pushed + unit * lax.custom_linear_solve(scaled, -unit * pull, solve, symmetric=True)
