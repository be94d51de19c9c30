"""Fits under a loss that gives outliers less weight: its scale, and the errors that follow."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.fitting.observations import Observations
from jaxgd.fitting.solve import Solution, solve
from jaxgd.fitting.uncertainty import rank_of
from jaxgd.inputs.arrays import Array
from jaxgd.problem.least_squares import LOSSES, LeastSquares
from jaxgd.problem.problem import Problem
from jaxgd.results import Status
from jaxgd.runtime.devices import is_mesh
from jaxgd.verdict.local import from_normal_equations

MAD_TO_SIGMA = 1.4826  # for normal noise
SCALE_ROUNDS, SCALE_SETTLED = 30, 1e-4  # it settles in about five, far inside its own error
FAR = 2.5  # scales; at the estimated scale, under 1 in 500 points of normal noise lie beyond
MOST = 0.6  # of the pull on a parameter; a few outliers, however placed, have up to half


def solve_robustly(
    problem: Problem, loss: str, loss_scale: float | None, progress: bool | None
) -> Solution:
    """Without a `loss_scale`, alternate between the fit and the spread of its residuals."""
    objective: Any = problem.objective

    def at_scale(scale: float, x: np.ndarray) -> Solution:
        robust = replace(objective, loss=loss, scale=x.dtype.type(scale))
        return solve(replace(problem, objective=robust, start=x), progress)

    if loss_scale is not None:
        return at_scale(loss_scale, problem.start)
    x, scale, steps = problem.start, _estimated_scale(objective, problem.start, loss), 0
    for _ in range(SCALE_ROUNDS):
        solution = at_scale(scale, x)
        x, steps, previous = solution.finding.x, steps + solution.steps, scale
        scale = _estimated_scale(objective, x, loss)
        if abs(scale / previous - 1) < SCALE_SETTLED:
            break
    return replace(solution, steps=steps)


def _estimated_scale(objective: LeastSquares, x: np.ndarray, loss: str) -> float:
    # A fit can pass through as many points as it has parameters, whatever the noise.
    last = objective.points - 1
    ranks = np.array([last // 2, (last + 1) // 2, min(x.size, last), last])
    if is_mesh(objective.sharding):
        sizes = objective.fetch(_sizes_by_counting, x, ranks)
    else:
        sizes = np.sort(np.abs(objective.residuals(x)))[ranks]
    median, least_free = sizes[0] / 2 + sizes[1] / 2, sizes[2]
    # If most points fit exactly, the rest would have infinite z. Keep a sliver of scale.
    sliver = max(objective.eps**0.5 * sizes[-1], np.finfo(x.dtype).tiny ** 0.25)
    typical = np.max([median, least_free, sliver])
    return float(LOSSES[loss].tuning * MAD_TO_SIGMA * typical) if np.isfinite(typical) else 1.0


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


def robust_errors(solution: Solution, data: Observations) -> tuple[Solution, float]:
    """The solution with the curvature of least squares, and the factor on the errors from that."""
    objective, finding = solution.objective, solution.finding
    plain = from_normal_equations(replace(objective, loss=None), finding.x, finding.local.held)
    solution = replace(solution, finding=replace(finding, local=plain))
    if solution.status == Status.CONVERGED and _scale_is_below_noise(solution, data):
        message = (
            f"The scale of the loss, {float(objective.scale):.3g}, is far below the residuals of "
            "most of the points that decide the fit, so it has no honest errors. Give a loss_scale "
            "near the noise of those points, or sigma if the noise varies."
        )
        return replace(solution, status=Status.STALLED, message=message), math.inf
    return solution, _huber_factor(objective, finding.x, rank_of(solution.finding))


def _scale_is_below_noise(solution: Solution, data: Observations) -> bool:
    objective, x, root = solution.objective, solution.finding.x, solution.finding.local.root
    if root is None or not root.size:
        return False
    size = abs(data.y if data.sigma is None else data.y / data.sigma).max()
    rounding = objective.eps**0.75 * float(size)  # what is left of an exact fit is no noise
    reach = max(FAR * float(objective.scale), rounding)
    lengths = np.linalg.norm(root, axis=1, keepdims=True)
    directions = (root / np.where(lengths > 0, lengths, 1)) @ root.T
    shares, near = objective.fetch(_pull_from_afar, x, directions.astype(x.dtype), reach)
    return bool((shares > MOST).any() or near <= root.shape[1] < objective.points)


def _pull_from_afar(
    objective: LeastSquares, x: Array, directions: Array, reach: Array
) -> tuple[Array, Array]:
    """The share that points beyond `reach` have in each parameter, and how many lie within it.

    Along a row of the covariance, the Jacobian is how much each point moves that parameter.
    """
    misfit, columns = objective.columns(x, directions)
    pull, is_far = jnp.abs(jnp.asarray(columns)), jnp.abs(misfit) > reach
    return (pull * is_far).sum(1) / pull.sum(1), (~is_far).sum()


def _influence_sums(objective: LeastSquares, x: Array) -> tuple[Array, Array, Array]:
    assert objective.loss is not None
    z, weight = objective.residuals(x) / objective.scale, LOSSES[objective.loss].weight
    influence, slope = jax.jvp(lambda z: z * weight(z), (z,), (jnp.ones_like(z),))
    return jnp.sum(influence**2), jnp.mean(slope), jnp.var(slope)


def _huber_factor(objective: LeastSquares, x: np.ndarray, rank: int) -> float:
    """Huber's estimate of the factor on the least-squares errors, with his small-sample term."""
    squares, slope, variance = map(float, objective.fetch(_influence_sums, x))
    points = objective.points
    if points <= rank or slope <= 0:
        return math.inf
    correction = 1 + rank / points * variance / slope**2
    return correction * math.sqrt(squares / (points - rank)) / slope * float(objective.scale)
