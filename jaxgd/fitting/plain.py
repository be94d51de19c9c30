"""The plain case of a fit, in one compiled call: the steps, and the verdict where it is clear.

Most fits end at a well-conditioned minimum, on which the full verdict's probes could add nothing.
Any other goes through the loop and the verdict of `minimize`.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.local import Local
from jaxgd.descent.verdict import Finding, Kind
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING, LevenbergMarquardt, damped_step
from jaxgd.methods.linear import cholesky, diagonal, unit_diagonal
from jaxgd.methods.tolerance import shortfall, unnoticed
from jaxgd.problem.arrays import Array
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.cpu.fusion import as_one_kernel
from jaxgd.problem.devices import is_one_cpu, to_host
from jaxgd.problem.least_squares import LeastSquares

MAX_STEPS = 100
# Numbers computed in the call: under a second, so that Ctrl-C is not kept waiting.
MAX_WORK = 10**10
SAMPLED_FROM = 100_000  # rows; then the first steps are taken on a sample
SAMPLE_EVERY = 37  # a prime, which few periods in the data share
FINISHING_STEPS = 5  # on all rows. If it takes more, the sample misled, and its result is dropped


class Attempt(NamedTuple):
    x: Array
    cost: Array
    held: Array
    unit: Array
    inverse: Array  # of JᵀJ in those units, over the entries that no bound holds
    steps: Array
    done: Array
    plain: Array


def attempt(
    objective: LeastSquares, start: Array, limit: Array, damping: float = FIRST_DAMPING
) -> Attempt:
    objective, method, eps = objective.for_loop(), LevenbergMarquardt(damping), objective.eps
    state, steps = loop.until_done(objective, method, loop.init(objective, method, start), limit)
    x, (_, cost, gradient, gram, *_) = state.x, state.memory
    held, stiffness = objective.held(x, gradient), diagonal(gram)
    scaled, unit = unit_diagonal(gram, stiffness, held)
    solve, definite = cholesky(scaled)
    inverse = jax.vmap(solve)(jnp.eye(x.size, dtype=x.dtype))
    regular = (
        definite & (diagonal(inverse).sum() < 0.1 / eps**0.5) & jnp.all(held | (stiffness > 0))
    )

    is_straight = objective.traits.degree <= 1 and objective.loss is None
    hessian = gram if is_straight else objective.derivatives(x)[2]
    hessian = jnp.where(jnp.isfinite(hessian), hessian, gram)
    step, curves_up = damped_step(objective, x, gradient, hessian, stiffness, 0.0)
    close = jnp.all(shortfall(x, step, cost, stiffness, start, eps) <= 1)
    # A parameter that the cost barely notices may be on a plateau, which only probes can tell.
    faint = (unnoticed(x, cost, stiffness, eps) > jnp.abs(x)) & ~held
    plain = state.done & regular & curves_up & close & ~(jnp.any(faint) & objective.traits.fading)
    return Attempt(x, cost, jnp.asarray(held), unit, inverse, steps, state.done, plain)


def _alone(objective: LeastSquares, start: Array, limit: int) -> Attempt:
    if objective.rows >= SAMPLED_FROM:
        sample, method = replace(objective, every=SAMPLE_EVERY), LevenbergMarquardt()
        near, steps = loop.until_done(sample, method, loop.init(sample, method, start), MAX_STEPS)
        found = attempt(objective, near.x, FINISHING_STEPS, damping=0.0)
        return found._replace(steps=found.steps + steps)
    if is_one_cpu(objective.home):
        return as_one_kernel(lambda: attempt(objective, start, limit))
    return attempt(objective, start, limit)


def solve_plain(objective: LeastSquares, start: np.ndarray) -> tuple[Finding, int] | None:
    """The minimum and the steps to it, if this is the plain case."""
    limit = min(MAX_WORK // (objective.work * (start.size + 1) ** 2), MAX_STEPS)
    if limit < FINISHING_STEPS:
        return None
    found = run_compiled(_alone, objective, start, home=objective.home, limit=limit)
    x, cost, held, unit, inverse, steps, _, plain = to_host(found)
    if not plain:
        return None
    unit, zeros = unit.astype(float), np.zeros(x.size)
    root = (unit[:, None] * np.linalg.cholesky(inverse.astype(float)))[:, ~held]
    stiffness = np.divide(1, unit * unit, out=zeros.copy(), where=~held)
    return Finding(
        Kind.MINIMUM, x, Local(float(cost), zeros, held, stiffness, zeros, root=root), zeros
    ), int(steps)
