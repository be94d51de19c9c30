"""The compiled part of `fit_many`: the steps and the plain case of the verdict, vmapped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.descent import loop
from jaxgd.fitting.statistics import sum_of_squares, total_squares
from jaxgd.methods.levenberg_marquardt import LevenbergMarquardt, damped_step
from jaxgd.methods.linear import cholesky, unit_diagonal
from jaxgd.methods.tolerance import shortfall, unnoticed
from jaxgd.problem.arrays import Array
from jaxgd.problem.devices import Home, split_batch
from jaxgd.problem.least_squares import LeastSquares


class Outcome(NamedTuple):
    x: Array
    chi_square: Array
    inverse: Array  # of JᵀJ, over the entries that no bound holds
    total: Array
    steps: Array
    done: Array
    plain: Array  # a well-conditioned minimum, on which the full verdict could add nothing


def fit_groups(
    objective: LeastSquares,
    own: dict[int, Array],
    starts: Array,
    limits: Array,
    weighted: bool,
    over: Home,
) -> Outcome:
    """`own` holds each fit's arrays by their position in the data. Leading axes: group, fit.

    A group steps until its slowest fit is done, so groups are small and are taken one by one.
    """

    def groups(objective: LeastSquares, batch: tuple[Array, ...]) -> Outcome:
        def one(own: dict[int, Array], start: Array, limit: Array) -> Outcome:
            return _fit_one(objective.with_data(own), start, limit, weighted)

        return lax.map(lambda group: jax.vmap(one)(*group), batch)

    return split_batch(groups, over)(objective, (own, starts, limits))


def _fit_one(objective: LeastSquares, start: Array, limit: Array, weighted: bool) -> Outcome:
    method, eps = LevenbergMarquardt(), objective.eps
    state, steps = loop.until_done(objective, method, loop.init(objective, method, start), limit)
    x, (_, cost, gradient, gram, *_) = state.x, state.memory
    held, stiffness = objective.held(x, gradient), jnp.diag(gram)
    scaled, unit = unit_diagonal(gram, stiffness, held)
    solve, definite = cholesky(scaled)
    inverse = jax.vmap(solve)(jnp.eye(x.size, dtype=x.dtype))
    regular = definite & (jnp.trace(inverse) < 0.1 / eps**0.5) & jnp.all(held | (stiffness > 0))

    hessian = gram if objective.traits.degree <= 1 else objective.derivatives(x)[2]
    hessian = jnp.where(jnp.isfinite(hessian), hessian, gram)
    step, curves_up = damped_step(objective, x, gradient, hessian, stiffness, 0.0)
    close = jnp.all(shortfall(x, step, cost, stiffness, start, eps) <= 1)
    # A parameter that the cost barely notices may be on a plateau, which only probes can tell.
    faint = (unnoticed(x, cost, stiffness, eps) > jnp.abs(x)) & ~held
    plain = regular & curves_up & close & ~(jnp.any(faint) & objective.traits.fading)

    # Squares of float32 values leave its range in units that are not at all extreme.
    y, weight = (objective.function.data[i].ravel().astype(float) for i in (0, int(weighted)))
    total, unit = total_squares(y, weight if weighted else None), unit.astype(float)
    chi_square = 2 * cost if cost.dtype == y.dtype else sum_of_squares(objective.residuals(x))
    return Outcome(x, chi_square, inverse * unit[:, None] * unit, total, steps, state.done, plain)
