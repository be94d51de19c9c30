"""The plain case of a fit, in one compiled call: the steps, and the verdict where it is clear.

Most fits end at a well-conditioned minimum, on which the full verdict's probes could add nothing.
Any other goes through the loop and the verdict of `minimize`.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.inputs.arrays import Array
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING, LevenbergMarquardt, damped_step
from jaxgd.methods.linear import cholesky, diagonal, unit_diagonal
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.verdict.local import Local
from jaxgd.verdict.tolerances import shortfall, unnoticed
from jaxgd.verdict.verdict import Finding, Kind

MAX_STEPS = 100
# Numbers computed in the call: under a second, so that Ctrl-C is not kept waiting.
MAX_WORK = 10**10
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
    held, hessian_diagonal = objective.held(x, gradient), diagonal(gram)
    scaled, unit = unit_diagonal(gram, hessian_diagonal, held)
    solve, definite = cholesky(scaled)
    inverse = jax.vmap(solve)(jnp.eye(x.size, dtype=x.dtype))
    regular = (
        definite
        & (diagonal(inverse).sum() < 0.1 / eps**0.5)
        & jnp.all(held | (hessian_diagonal > 0))
    )

    is_straight = objective.traits.degree <= 1 and objective.loss is None
    hessian = gram if is_straight else objective.derivatives(x)[2]
    hessian = jnp.where(jnp.isfinite(hessian), hessian, gram)
    step, curves_up = damped_step(objective, x, gradient, hessian, hessian_diagonal, 0.0)
    close = jnp.all(shortfall(x, step, cost, hessian_diagonal, start, eps) <= 1)
    # A parameter that the cost barely notices may be on a plateau, which only probes can tell.
    faint = (unnoticed(x, cost, hessian_diagonal, eps) > jnp.abs(x)) & ~held
    plain = state.done & regular & curves_up & close & ~(jnp.any(faint) & objective.traits.fading)
    return Attempt(x, cost, jnp.asarray(held), unit, inverse, steps, state.done, plain)


def _alone(objective: LeastSquares, start: Array, limit: int) -> Attempt:
    if (sampled := objective.evaluator.sampled()) is not None:
        sample, method = replace(objective, evaluator=sampled), LevenbergMarquardt()
        near, steps = loop.until_done(sample, method, loop.init(sample, method, start), MAX_STEPS)
        found = attempt(objective, near.x, FINISHING_STEPS, damping=0.0)
        return found._replace(steps=found.steps + steps)
    return objective.evaluator.loop(lambda: attempt(objective, start, limit))


def solve_plain(objective: LeastSquares, start: np.ndarray) -> tuple[Finding, int] | None:
    """The minimum and the steps to it, if this is the plain case."""
    limit = min(MAX_WORK // (objective.work * (start.size + 1) ** 2), MAX_STEPS)
    if limit < FINISHING_STEPS:
        return None
    found = accelerate(objective).fetch(_alone, start, limit=limit)
    x, cost, held, unit, inverse, steps, _, plain = found
    if not plain:
        return None
    unit, zeros = unit.astype(float), np.zeros(x.size)
    root = (unit[:, None] * np.linalg.cholesky(inverse.astype(float)))[:, ~held]
    hessian_diagonal = np.divide(1, unit * unit, out=zeros.copy(), where=~held)
    return Finding(
        Kind.MINIMUM, x, Local(float(cost), zeros, held, hessian_diagonal, zeros, root=root), zeros
    ), int(steps)
