"""The second-order model for many parameters, from Hessian-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.verdict.local import Local
from jaxgd.verdict.tolerances import SLACK, digits, extent

SCALING_ROUNDS = 8
# Numbers computed in looking for negative curvature off the gradient's path.
SADDLE_WORK = 2 * 10**7
RESIDUAL = 1e-5  # the share of the gradient that the step may leave unexplained


class Solution(NamedTuple):
    cost: Array
    gradient: Array
    hessian_diagonal: Array
    step: Array
    direction: Array  # one without positive curvature, if `curvature` is not positive
    curvature: Array
    solved: Array
    held: Array


def _signs(index: Array, like: Array) -> Array:
    """A fixed pseudo-random vector of +1 and -1, from a multiplicative hash: no seed, no cost."""
    bits = (jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(1)) * jnp.uint32(0x9E3779B1)
    bits += jnp.asarray(index, jnp.uint32) * jnp.uint32(0x632BE5AB)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31, 1, -1).astype(like.dtype)


def equilibrate(times: Callable[[Array], Array], like: Array) -> Array:
    """A diagonal under which the Hessian's rows are about equally long, whatever the units."""

    def refine(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        hessian_diagonal, seen = carry
        unit = lax.rsqrt(hessian_diagonal)
        row = jnp.square(unit * times(unit * _signs(index, like)))
        # The first probes find the order of magnitude. Later ones are averaged, since a single
        # probe may cancel by chance.
        averaged = jnp.sqrt(1 + (row - 1) / index).clip(0.5)
        factor = jnp.select([index == 0, index == 1], [jnp.sqrt(row), row**0.25], averaged)
        usable = (row > 0) & jnp.isfinite(row)
        return jnp.where(usable, hessian_diagonal * factor, hessian_diagonal), seen | usable

    start = jnp.ones_like(like), jnp.zeros(like.shape, bool)
    hessian_diagonal, seen = lax.fori_loop(0, SCALING_ROUNDS, refine, start)
    return jnp.where(seen, hessian_diagonal, 0)


def conjugate_gradients(
    times: Callable[[Array], Array], b: Array, limit: Array, enough: Array, eps: float
) -> tuple[Array, Array, Array, Array]:
    """Solve with a scaled Hessian, until the squared residual is small `enough`.

    Also returns the last direction, its curvature, and whether the solve finished.
    """

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, squared, _, count = carry
        image = times(direction)
        bend = jnp.vdot(direction, image)
        curvature = bend / jnp.vdot(direction, direction) - SLACK * eps
        length = jnp.where(curvature > 0, squared / bend, 0)
        residual -= length * image
        new_squared = jnp.vdot(residual, residual)
        turned = jnp.where(curvature > 0, residual + new_squared / squared * direction, direction)
        return solution + length * direction, residual, turned, new_squared, curvature, count + 1

    def unsolved(carry: tuple[Array, ...]) -> Array:
        return (carry[3] > enough) & (carry[4] > 0) & (carry[5] < limit)

    start = (b * 0, b, b, jnp.vdot(b, b), jnp.ones((), b.dtype), 0)
    solution, _, direction, squared, curvature, _ = lax.while_loop(unsolved, iterate, start)
    return solution, direction, curvature, squared <= enough


def iteration_limit(size: int) -> int:
    return min(2000 + 2 * size, 50_000)


def scaling(times: Callable[[Array], Array], free: Array, x: Array) -> tuple[Array, Array]:
    """The hessian_diagonal of the `free` entries, and the units in which it is 1."""
    hessian_diagonal = equilibrate(lambda v: jnp.where(free, times(jnp.where(free, v, 0)), 0), x)
    return hessian_diagonal, jnp.where(hessian_diagonal > 0, lax.rsqrt(hessian_diagonal), 0)


def newton_step(objective: Objective, x: Array) -> Solution:
    cost, gradient = objective.value_and_grad(x)
    free = ~jnp.asarray(objective.held(x, gradient))
    gradient, full = jnp.where(free, gradient, 0), objective.hessian_times(x)
    hessian_diagonal, unit = scaling(full, free, x)

    def solve(job: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        return conjugate_gradients(lambda v: unit * full(unit * v), *job, objective.eps)

    sides = jnp.stack([-gradient * unit, _signs(SCALING_ROUNDS, x) * (unit > 0)])
    search = min(max(SADDLE_WORK // (objective.work + 10 * x.size), 12), 1000)
    limits = jnp.array([iteration_limit(x.size), search])
    # Below the gradient's own rounding there is nothing to solve, and a flat valley would blow up.
    rounding = SLACK * objective.eps * (extent(x, hessian_diagonal) + jnp.sqrt(jnp.abs(cost)))
    enough = RESIDUAL**2 * jnp.sum(sides**2, 1) + jnp.array([rounding**2, 0], x.dtype)
    steps, directions, curvatures, solved = lax.map(solve, (sides, limits, enough))
    worst = jnp.argmin(curvatures)
    direction = unit * directions[worst] / jnp.linalg.norm(directions[worst])
    return Solution(
        cost,
        gradient,
        hessian_diagonal,
        unit * steps[0],
        direction,
        curvatures[worst],
        solved[0],
        ~free,
    )


def from_products(objective: Objective, x: np.ndarray) -> Local:
    found = objective.fetch(newton_step, x)
    doubtful = [found.direction] if found.curvature <= 0 else []
    negative = int(found.curvature < -(objective.eps**0.5))
    held, rough = found.held, not (found.solved or doubtful)
    gradient, hessian_diagonal, step = (a.astype(float) for a in found[1:4])
    return Local(
        float(found.cost), gradient, held, hessian_diagonal, step, doubtful, negative, rough=rough
    )


def along_gradient(objective: Objective, x: Array) -> tuple[Array, Array, Array]:
    cost, gradient = objective.value_and_grad(x)
    gradient = jnp.where(objective.held(x, gradient), 0, gradient)
    direction = gradient / jnp.linalg.norm(gradient)
    return cost, gradient, jnp.vdot(direction, objective.hessian_times(x)(direction))


def clearly_short(objective: Objective, x: np.ndarray, start: np.ndarray) -> Local | None:
    """One product often proves that much is left to gain. Then nothing more need be computed."""
    cost, gradient, curvature = objective.fetch(along_gradient, x)
    gradient, eps = gradient.astype(float), objective.eps
    step = -gradient / abs(curvature)
    allowed = digits(eps) * np.abs(x) + eps**0.5 * np.abs(x - start)
    negligible = np.abs(gradient) @ allowed + len(x) * eps * abs(cost)
    if not 100 * negligible < -gradient @ step < np.inf:
        return None
    hessian_diagonal = np.full_like(gradient, abs(curvature))
    return Local(float(cost), gradient, np.zeros(len(x), bool), hessian_diagonal, step, rough=True)


def largest_curvature(objective: Objective, x: Array) -> Array:
    """The Hessian's largest eigenvalue, by power iteration."""
    times = objective.hessian_times(x)

    def iterate(_: Array, vector: Array) -> Array:
        return times(vector / jnp.linalg.norm(vector))

    return jnp.linalg.norm(jax.lax.fori_loop(0, 30, iterate, _signs(0, x)))
