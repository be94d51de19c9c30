"""The second-order model for many parameters, from Hessian-vector products alone."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.conjugate_gradients import SCALING_ROUNDS, equilibrate, iteration_limit, signs
from jaxgd.methods.linear import inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, fori_loop, is_tracing, once_if, while_loop
from jaxgd.verdict.local import Local
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import (
    KRYLOV_RESIDUAL,
    NEARBY,
    RATIO,
    SLACK,
    cost_noise,
    digits,
    extent,
    per_unit,
)

# Numbers computed in looking for negative curvature off the gradient's path.
SADDLE_WORK = 2 * 10**7
MOST_SEARCHED = 1000  # products
USUAL_PRODUCTS = 200  # that one model takes, which decides whether to compile it
POWER_ROUNDS = 30  # enough for the two digits that a learning rate needs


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

    downhill, anywhere = -gradient * unit, signs(SCALING_ROUNDS, x) * (unit > 0)
    # Below the gradient's own rounding there may be nothing to solve, and a flat valley would blow
    # up. So a solve that goes further counts only if the cost bears it out.
    rounding = SLACK * eps * (extent(x, hessian_diagonal) + abs(cost) ** 0.5)
    sides = xp.stack([downhill, anywhere, downhill])
    enough = KRYLOV_RESIDUAL**2 * (sides**2).sum(1)
    search = min(max(SADDLE_WORK // (objective.work + 10 * x.size), 12), MOST_SEARCHED)
    limits = xp.asarray([iteration_limit(x.size), search, search * (rounding**2 > enough[0])])
    enough += xp.asarray([rounding**2, 0, 0], x.dtype)

    def solve(i: Array) -> tuple[Array, ...]:
        job = sides[i], limits[i], enough[i]
        return conjugate_gradients(lambda v: unit * full(unit * v), *job, eps)

    steps, directions, curvatures, solved = for_each(solve, np.arange(3))
    noise, further = cost_noise(x, cost, hessian_diagonal, eps), unit * steps[2]
    is_lower = inner(gradient, further) < -noise
    is_lower = once_if(
        is_lower, lambda _: objective.value(objective.clip(x + further)) < cost - noise, is_lower
    )
    step = either(is_lower, further, unit * steps[0]).astype(float)
    worst = curvatures[:2].argmin()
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
    negligible = np.abs(gradient) @ allowed + SLACK * eps * abs(cost)
    if not negligible < (gain := -gradient @ step) < np.inf:
        return None
    if gain < NEARBY * (negligible + len(x) * eps * abs(cost)):  # the cost must bear it out
        points = (objective.clip((x + step / RATIO**i).astype(x.dtype)) for i in range(3))
        if not any(objective.value_and_grad(point)[0] < cost - negligible for point in points):
            return None
    hessian_diagonal = np.full_like(gradient, curvature)
    return Local(float(cost), gradient, np.zeros(len(x), bool), hessian_diagonal, step, rough=True)


def largest_curvature(objective: Objective, x: Array) -> Array:
    """The Hessian's largest eigenvalue, by power iteration."""
    times, norm = objective.hessian_times(x), namespace(x).linalg.norm
    return norm(fori_loop(POWER_ROUNDS, lambda _, v: times(v / norm(v)), signs(0, x)))
