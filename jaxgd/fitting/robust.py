"""Fits under a loss that gives outliers less weight: its scale, and the errors that follow."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.fitting.noise import Weighed
from jaxgd.fitting.solve import Solution, least_squares_model, solve
from jaxgd.fitting.summary import Robust
from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import diagonal
from jaxgd.problem.least_squares import LOSSES, LeastSquares
from jaxgd.problem.problem import Problem
from jaxgd.results import Status
from jaxgd.runtime.devices import is_mesh

MAD_TO_SIGMA = 1.4826  # for normal noise
SCALE_SETTLED = 1e-4  # far inside its own error
USUAL_ROUNDS, SCALE_ROUNDS = 5, 30  # that the scale takes to settle, and the most that it gets
FAR = 2.5  # scales; at the estimated scale, under 1 in 500 points of normal noise lie beyond
# Degrees of freedom. Below this, the residuals that a fit pulls to zero bias their median.
FEW_POINTS = 50
DOF_KEPT = 0.8  # of those beyond two, by simulation: an estimated scale makes errors vary more
MOST = 0.6  # of the pull on a parameter; a few outliers, however placed, have up to half


def solve_robustly(
    problem: Problem, loss: str, loss_scale: float | None, progress: bool | None
) -> Solution:
    objective: Any = problem.objective

    def at_scale(scale: float, x: np.ndarray) -> tuple[Solution, np.ndarray, int]:
        robust = replace(objective, loss=loss, scale=x.dtype.type(scale))
        solution = solve(replace(problem, objective=robust, start=x), progress)
        return solution, solution.finding.x, solution.steps

    scale_at = functools.partial(_estimated_scale, objective, loss=loss)
    solution, steps = alternate(at_scale, scale_at, problem.start, loss_scale)
    return replace(solution, steps=steps)


def alternate(
    at_scale: Callable[[float, np.ndarray], tuple[Any, np.ndarray, int]],
    scale_at: Callable[[np.ndarray], float],
    x: np.ndarray,
    loss_scale: float | None,
) -> tuple[Any, int]:
    """Between a fit and the spread of its residuals, unless `loss_scale` is given.

    `at_scale` gives a result, where that ended, and its steps. Returns the last, and all the steps.
    """
    scale, steps = loss_scale or scale_at(x), 0
    for _ in range(SCALE_ROUNDS):
        result, x, taken = at_scale(scale, x)
        steps, previous, scale = steps + taken, scale, loss_scale or scale_at(x)
        if abs(scale / previous - 1) < SCALE_SETTLED:
            break
    return result, steps


def _estimated_scale(objective: LeastSquares, x: np.ndarray, loss: str) -> float:
    ranks = scale_ranks(objective, objective.points)
    if is_mesh(objective.sharding):
        sizes = objective.fetch(_sizes_by_counting, x, ranks)
    else:
        sizes = np.sort(np.abs(objective.residuals(x)))[ranks]
    return float(scale_from(sizes, loss, objective.eps))


def scale_ranks(objective: LeastSquares, points: Array) -> Array:
    box = objective.bounds
    free = objective.layout.size if box is None else (box.low < box.high).sum()
    return ranks_among(free, points, objective.points)


def ranks_among(free: Array, points: Array, count: int) -> Array:
    """Where the two middle residuals, the least free one and the largest lie in order of size.

    A fit can pass through as many points as it has `free` parameters, whatever the noise. Of the
    `count` residuals, any beyond its `points` are left out, and are 0.
    """
    xp, last = namespace(points), points - 1
    least = xp.minimum(free, last)
    middle = last + least * (points - free < FEW_POINTS)
    return xp.stack([middle // 2, (middle + 1) // 2, least, last]) + count - points


def scale_from(sizes: Array, loss: str, eps: float) -> Array:
    """The scale of the loss, from the residuals' `sizes` at `scale_ranks`."""
    xp = namespace(sizes)
    # If most points fit exactly, the rest would have infinite z. Keep a sliver of scale.
    sliver = xp.maximum(eps**0.5 * sizes[3], np.finfo(sizes.dtype).tiny ** 0.25)
    typical = xp.maximum(xp.maximum(sizes[0] / 2 + sizes[1] / 2, sizes[2]), sliver)
    return xp.where(xp.isfinite(typical), LOSSES[loss].tuning * MAD_TO_SIGMA * typical, 1)


def _sizes_by_counting(objective: LeastSquares, x: Array, ranks: Array) -> Array:
    """The residuals' sizes at `ranks` in order, a bit at a time, since a sort would gather them."""
    sizes = jnp.abs(objective.residuals(x))
    width = 8 * sizes.dtype.itemsize
    bits = sizes.view(f"int{width}")  # which are in the order of the sizes

    def with_bit(done: Array, found: Array) -> Array:
        trial = found | (1 << (width - 2 - done).astype(bits.dtype))
        return jnp.where((bits < trial[:, None]).sum(1) <= ranks, trial, found)

    zeros = jnp.zeros(ranks.shape, bits.dtype)
    return jax.lax.fori_loop(0, width - 1, with_bit, zeros).view(sizes.dtype)


def robust_errors(solution: Solution, data: Weighed) -> tuple[Solution, Robust]:
    """The solution with the curvature of least squares, and what the loss makes of its errors."""
    objective, finding = solution.objective, solution.finding
    plain = least_squares_model(solution, replace(objective, loss=None))
    solution = replace(solution, finding=replace(finding, local=plain))
    root = np.zeros((len(finding.x), 0)) if plain.root is None else plain.root
    given = finding.x, root @ root.T, root.shape[1], data.points, size_of(data)
    factor, slope, is_honest = objective.fetch(huber_factor, *given)
    if solution.status == Status.CONVERGED and not is_honest:
        message = too_small(objective.scale)
        solution, factor = replace(solution, status=Status.STALLED, message=message), math.inf
    dof = robust_dof(data.points - root.shape[1])
    return solution, Robust(float(factor), float(dof), float(slope))


def too_small(scale: Array) -> str:
    return (
        f"The scale of the loss, {float(scale):.3g}, is far below the residuals of most of the "
        "points that decide the fit, so it has no honest errors. Give a loss_scale near the noise "
        "of those points, or sigma if the noise varies."
    )


def robust_dof(dof: Array) -> Array:
    return np.maximum(dof - (1 - DOF_KEPT) * np.maximum(dof - 2, 0), 1)


def size_of(data: Weighed) -> Array:
    """The largest value, in units of the residuals."""
    return abs(data.y).max() * (1 if data.weight is None else abs(data.weight).max())


def huber_factor(
    objective: LeastSquares, x: Array, inverse: Array, rank: Array, points: Array, size: Array
) -> tuple[Array, Array, Array]:
    """Huber's factor on the least-squares errors, with his small-sample term.

    Also the mean curvature of the loss, and whether its scale reaches the points that decide the
    fit. `inverse` is that of JᵀJ, along a row of which the Jacobian is how much each point moves
    that parameter.
    """
    assert objective.loss is not None
    lengths = jnp.sqrt(diagonal(inverse))[:, None]
    misfit, columns = objective.columns(
        x, (inverse / jnp.where(lengths > 0, lengths, 1)).astype(x.dtype)
    )
    rounding = objective.eps**0.75 * size  # what is left of an exact fit is no noise
    is_far = jnp.abs(misfit) > jnp.maximum(FAR * objective.scale, rounding)
    pull, near = jnp.abs(jnp.asarray(columns)), points - is_far.sum()
    is_honest = ~((pull * is_far).sum(1) > MOST * pull.sum(1)).any() & (
        (near > rank) | (rank >= points)
    )
    found = huber_scatter(misfit, objective.scale, rank, points, objective.loss)
    return *found, is_honest | (rank == 0)


def huber_scatter(
    misfit: Array, scale: Array, rank: Array, points: Array, loss: str
) -> tuple[Array, Array]:
    """The factor and the mean curvature, from the residuals."""
    z, weight = misfit / scale, LOSSES[loss].weight
    influence, slopes = jax.jvp(lambda z: z * weight(z), (z,), (jnp.ones_like(z),))
    slope = 1 + (slopes - 1).sum(dtype=float) / points  # so that points left out add nothing
    variance = ((slopes - 1) ** 2).sum(dtype=float) / points - (slope - 1) ** 2
    scatter = jnp.sqrt((influence**2).sum(dtype=float) / (points - rank)) * scale
    factor = (1 + rank / points * variance / slope**2) * scatter / slope
    return jnp.where((points > rank) & (slope > 0), factor, jnp.inf), slope
