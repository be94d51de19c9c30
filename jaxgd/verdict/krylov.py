"""The second-order model for many parameters, from Hessian-vector products alone."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, fori_loop, is_tracing, while_loop
from jaxgd.verdict.local import Local
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import KRYLOV_RESIDUAL, NEARBY, SLACK, digits, extent, per_unit

SCALING_ROUNDS = 8
# Numbers computed in looking for negative curvature off the gradient's path.
SADDLE_WORK = 2 * 10**7
USUAL_PRODUCTS = 200  # that one model takes, which decides whether to compile it
POWER_ROUNDS = 30  # enough for the two digits that a learning rate needs


def _signs(index: Array, like: Array) -> Array:
    """A fixed pseudo-random vector of +1 and -1, from a multiplicative hash: no seed, no cost."""
    xp, word = namespace(like), np.uint32
    bits = (xp.arange(like.size, dtype=word) + word(1)) * word(0x9E3779B1)
    bits += xp.asarray(index, word) * word(0x632BE5AB)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> word(15))) * word(multiplier)
    return (bits >> word(31)).astype(like.dtype) * 2 - 1


def equilibrate(times: Callable[[Array], Array], like: Array) -> Array:
    """A diagonal under which the Hessian's rows are about equally long, whatever the units."""
    xp = namespace(like)

    def refine(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        hessian_diagonal, seen = carry
        unit = 1 / xp.sqrt(hessian_diagonal)
        row = xp.square(unit * times(unit * _signs(index, like)))
        # The first probes find the order of magnitude. Later ones are averaged, since a single
        # probe may cancel by chance.
        averaged = xp.sqrt(1 + (row - 1) / xp.asarray(index, row.dtype)).clip(0.5)
        factor = either(index == 0, xp.sqrt(row), either(index == 1, row**0.25, averaged))
        usable = (row > 0) & xp.isfinite(row)
        return xp.where(usable, hessian_diagonal * factor, hessian_diagonal), seen | usable

    start = xp.ones_like(like), xp.zeros(like.shape, bool)
    hessian_diagonal, seen = fori_loop(SCALING_ROUNDS, refine, start)
    return xp.where(seen, hessian_diagonal, 0)


def conjugate_gradients(
    times: Callable[[Array], Array], b: Array, limit: Array, enough: Array, eps: float
) -> tuple[Array, Array, Array, Array]:
    """Solve with a scaled Hessian, until the squared residual is small `enough`.

    Also returns the last direction, its curvature, and whether the solve finished.
    """

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, squared, _, count = carry
        image = times(direction)
        bend = inner(direction, image)
        curvature = bend / inner(direction, direction) - SLACK * eps
        length = either(curvature > 0, squared / bend, squared * 0)
        residual = residual - length * image
        new_squared = inner(residual, residual)
        turned = either(curvature > 0, residual + new_squared / squared * direction, direction)
        return solution + length * direction, residual, turned, new_squared, curvature, count + 1

    def unsolved(carry: tuple[Array, ...]) -> Array:
        return (carry[3] > enough) & (carry[4] > 0) & (carry[5] < limit)

    start = (b * 0, b, b, inner(b, b), b.dtype.type(1), 0)
    solution, _, direction, squared, curvature, _ = while_loop(unsolved, iterate, start)
    return solution, direction, curvature, squared <= enough


def iteration_limit(size: int) -> int:
    return min(2000 + 2 * size, 50_000)


def scaling(times: Callable[[Array], Array], free: Array, x: Array) -> tuple[Array, Array]:
    """The size of the Hessian's diagonal in the `free` entries, and the units in which it is 1."""
    xp = namespace(x)
    hessian_diagonal = equilibrate(lambda v: xp.where(free, times(xp.where(free, v, 0)), 0), x)
    return hessian_diagonal, per_unit(hessian_diagonal)


def _model(objective: Objective, x: Array) -> Local:
    xp, eps, (cost, gradient) = namespace(x), objective.eps, objective.value_and_grad(x)
    held = xp.asarray(objective.held(x, gradient))
    gradient, full = xp.where(held, 0, gradient), objective.hessian_times(x)
    hessian_diagonal, unit = scaling(full, ~held, x)

    sides = xp.stack([-gradient * unit, _signs(SCALING_ROUNDS, x) * (unit > 0)])
    search = min(max(SADDLE_WORK // (objective.work + 10 * x.size), 12), 1000)
    limits = xp.asarray([iteration_limit(x.size), search])
    # Below the gradient's own rounding there is nothing to solve, and a flat valley would blow up.
    rounding = SLACK * eps * (extent(x, hessian_diagonal) + abs(cost) ** 0.5)
    enough = KRYLOV_RESIDUAL**2 * (sides**2).sum(1) + xp.asarray([rounding**2, 0], x.dtype)

    def solve(i: Array) -> tuple[Array, ...]:
        job = sides[i], limits[i], enough[i]
        return conjugate_gradients(lambda v: unit * full(unit * v), *job, eps)

    steps, directions, curvatures, solved = for_each(solve, np.arange(2))
    worst, step = curvatures.argmin(), (unit * steps[0]).astype(float)
    is_doubtful, gain = curvatures[worst] <= 0, -inner(gradient.astype(float), step)
    direction = unit * directions[worst] / xp.linalg.norm(directions[worst])
    return Local(
        *(cost, gradient.astype(float), held, hessian_diagonal.astype(float), step),
        doubtful=xp.where(is_doubtful, direction, 0)[None].astype(float),
        negative=(curvatures[worst] < -(eps**0.5)).astype(int),
        axes=xp.where(gain > 0, step / gain**0.5, 0)[:, None],
        rough=~(solved[0] | is_doubtful),
        is_regular=np.False_,
    )


def from_products(objective: Objective, x: Array) -> Local:
    if is_tracing():
        return _model(objective, x)
    local = objective.iterate(_model, x, evaluations=USUAL_PRODUCTS)
    return replace(local, doubtful=local.doubtful[local.doubtful.any(1)])


def clearly_short(objective: Objective, x: np.ndarray, start: np.ndarray) -> Local | None:
    """One product often proves that much is left to gain. Then nothing more need be computed."""
    cost, gradient = objective.value_and_grad(x)
    gradient, eps = np.where(objective.held(x, gradient), 0, gradient).astype(float), objective.eps
    direction = (gradient / np.linalg.norm(gradient)).astype(x.dtype)
    curvature = abs(float(direction @ objective.hessian_times(x)(direction)))
    step = -gradient / curvature
    allowed = digits(eps) * np.abs(x) + eps**0.5 * np.abs(x - start)
    negligible = np.abs(gradient) @ allowed + len(x) * eps * abs(cost)
    if not NEARBY * negligible < -gradient @ step < np.inf:
        return None
    hessian_diagonal = np.full_like(gradient, curvature)
    return Local(float(cost), gradient, np.zeros(len(x), bool), hessian_diagonal, step, rough=True)


def largest_curvature(objective: Objective, x: Array) -> Array:
    """The Hessian's largest eigenvalue, by power iteration."""
    times, norm = objective.hessian_times(x), namespace(x).linalg.norm
    return norm(fori_loop(POWER_ROUNDS, lambda _, v: times(v / norm(v)), _signs(0, x)))
