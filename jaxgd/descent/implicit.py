"""The derivative of a minimiser, by the implicit function theorem.

At the minimum the Lagrangian's gradient stays zero, and the constraints that bind stay on their
limits. The change of these conditions is a linear system in the change of the minimiser.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.methods import plan as plans
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.linear import diagonal, inner, plus_diagonal, scaled_solver, times
from jaxgd.problem.merit import next_multipliers
from jaxgd.problem.objective import Objective
from jaxgd.problem.penalty import smooth_traits, weights_of
from jaxgd.program.program import usual_promotion
from jaxgd.verdict import krylov


class _Point(NamedTuple):
    x: Array
    multipliers: Array  # the weights of the rows' gradients in the Lagrangian's


def differentiable(objective: Objective, x: Array, is_smooth: Array, duals: Duals | None) -> Array:
    """`x`, with the derivative that it has as the minimum of `objective`; NaN unless smooth."""
    multipliers = stiffness = jnp.zeros(0)
    if duals is not None:
        feasible = lax.stop_gradient(objective.feasible)
        multipliers = next_multipliers(feasible, duals.terms, feasible.values(x))
        stiffness = duals.terms.penalties / duals.strength
    return _as_solution(objective, _Point(x, multipliers), stiffness, is_smooth).x


@jax.custom_jvp
def _as_solution(objective: Objective, point: _Point, stiffness: Array, is_smooth: Array) -> _Point:
    """A row's `stiffness` is the penalty on it that is about as stiff as the cost."""
    return point


@_as_solution.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Point, _Point]:
    objective, _, stiffness, is_smooth = primals
    point = _as_solution(*primals)
    with usual_promotion():
        moves = _tangent(objective, tangents[0], point, stiffness)
        is_known = jnp.where(is_smooth, 1, jnp.nan)
        return point, _Point(*((a * is_known).astype(b.dtype) for a, b in zip(moves, point)))


def _conditions(objective: Objective, x: Array, multipliers: Array) -> tuple[Array, Array]:
    """The Lagrangian's gradient, and each row's distance from its nearer limit."""
    gradient = objective.plain_value_and_grad(x)[1]
    if (feasible := objective.constraints) is None:
        return gradient, multipliers
    values, jacobian = feasible.jacobian(x)
    pull = times(jnp.where(multipliers[:, None] == 0, 0, jacobian).T, multipliers)
    return gradient + pull, values - feasible.nearest_limits(values)


def _tangent(objective: Objective, change: Objective, point: _Point, stiffness: Array) -> _Point:
    x, multipliers = point
    held, pushed = objective.held(x, _conditions(objective, *point)[0]), jnp.zeros_like(x)
    is_zero = jnp.zeros(x.size, bool)
    if objective.constraints is None and smooth_traits(objective) is not None:
        is_zero = (x == 0) & (weights_of(objective) != 0)
    if objective.bounds is not None and change.bounds is not None:  # held entries move with theirs
        sides = jnp.where(x <= objective.bounds.low, change.bounds.low, change.bounds.high)
        pushed = jnp.where(held & ~is_zero, sides, 0).astype(x.dtype)
    held |= is_zero
    conditions = functools.partial(_conditions, multipliers=multipliers)
    pull, gaps = jax.jvp(conditions, (objective, x), (change, pushed))[1]
    if objective.traits.kinked:  # so that NaN reaches inputs that move only the kink
        moved = [t.sum() for t in jax.tree.leaves(change.function) if t.dtype != jax.dtypes.float0]
        pull += (0 * sum(moved, jnp.zeros(()))).astype(pull.dtype)
    if objective.constraints is not None:
        step, shift = _solve_constrained(objective, point, held, stiffness, pull, gaps)
        return _Point(pushed - step, -shift)
    if x.size <= plans.MAX_NEWTON_PARAMETERS:
        return _Point(pushed - scaled_solver(objective.derivatives(x)[2], held, 0)[0](pull), gaps)
    return _Point(pushed - _solve_by_products(objective, x, held, pull), gaps)


def _solve_by_products(objective: Objective, x: Array, held: Array, pull: Array) -> Array:
    times, eps = objective.hessian_times(x), objective.eps
    _, unit = krylov.scaling(objective.hessian_times(lax.stop_gradient(x)), ~held, x)
    unit = lax.stop_gradient(unit)

    def scaled(v: Array) -> Array:
        return unit * times(unit * v) + jnp.where(unit > 0, 0, v)

    def solve(times: Callable[[Array], Array], b: Array) -> Array:
        limit, enough = krylov.iteration_limit(x.size), eps**1.3 * inner(b, b)
        solution, _, _, solved = krylov.conjugate_gradients(times, b, limit, enough, eps)
        return jnp.where(solved, solution, jnp.nan)

    return unit * lax.custom_linear_solve(scaled, unit * pull, solve, symmetric=True)


def _solve_constrained(
    objective: Objective, point: _Point, held: Array, stiffness: Array, pull: Array, gaps: Array
) -> tuple[Array, Array]:
    """The KKT system on the free entries and the rows that bind."""
    (x, multipliers), feasible = point, objective.feasible
    binds = (multipliers != 0) | (feasible.low == feasible.high)
    jacobian = jnp.where(binds[:, None], feasible.jacobian(x)[1], 0)
    hessian = objective.derivatives(x)[2]
    if not feasible.is_linear:
        hessian += feasible.hessian(x, multipliers)
    scales = abs(diagonal(hessian)) + times((jacobian**2).T, stiffness)
    is_in = jnp.concatenate([~held & (scales > 0), binds])
    unit = lax.stop_gradient(jnp.where(is_in, jnp.concatenate([1 / scales, stiffness]), 0) ** 0.5)
    matrix = jnp.block([[hessian, jacobian.T], [jacobian, jnp.zeros((feasible.size,) * 2)]])
    matrix = jnp.where(is_in & is_in[:, None], matrix, 0) * unit * unit[:, None]
    # Rows that repeat each other make it singular, so each may give a little. A second solve takes
    # that back.
    give = jnp.concatenate([jnp.zeros(x.size), jnp.full(feasible.size, -(objective.eps**0.7))])
    factors = jax.scipy.linalg.lu_factor(plus_diagonal(matrix, jnp.where(is_in, give, 1)))
    b = unit * jnp.where(is_in, jnp.concatenate([pull, gaps]), 0)
    solution = jax.scipy.linalg.lu_solve(factors, b)
    solution += jax.scipy.linalg.lu_solve(factors, b - times(matrix, solution))
    return (unit * solution)[: x.size], (unit * solution)[x.size :]
