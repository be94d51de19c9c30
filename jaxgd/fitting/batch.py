"""The compiled part of `fit_many`: the plain case of a fit, vmapped, from raw data to errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgd.fitting.plain import attempt
from jaxgd.fitting.statistics import goodness, sum_of_squares, total_squares
from jaxgd.fitting.uncertainty import on_bound
from jaxgd.inputs.arrays import Array
from jaxgd.methods.linear import diagonal
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.devices import OptionalSharding, split_batch


class Job(NamedTuple):
    """What one fit has of its own. `xs` are by their position in the traced data."""

    y: Array
    sigma: Array | None
    xs: dict[int, Array]
    start: Array
    limit: Array


class Rules(NamedTuple):
    absolute_sigma: bool
    drop: bool  # missing points get a weight of 0, where that is proved to leave them out


class Outcome(NamedTuple):
    """The numbers stand only if the fit is `settled`. A `slow` one ran out of steps."""

    numbers: dict[str, Array]
    settled: Array
    slow: Array
    at_bound: Array


def fit_groups(
    objective: LeastSquares,
    sigma: Array | None,
    jobs: Job,
    groups: int,
    rules: Rules,
    over: OptionalSharding,
) -> Outcome:
    """Every job's outcome. `sigma` is for jobs without their own.

    A group steps until its slowest fit is done. Each device takes its `groups` one by one.
    """

    def part(shared: tuple[LeastSquares, Array | None], jobs: Job) -> Outcome:
        def one(job: Job) -> Outcome:
            own = job._replace(sigma=shared[1]) if job.sigma is None else job
            return _fit_one(shared[0], own, rules)

        return lax.map(one, jobs, batch_size=len(jobs.y) // groups)

    return split_batch(part, over)((objective, sigma), jobs)


def _fit_one(objective: LeastSquares, job: Job, rules: Rules) -> Outcome:
    y, weight, points, log_sigmas = _weighed(job.y, job.sigma, rules.drop)
    data = {0: y, **job.xs} if weight is None else {0: y, 1: weight, **job.xs}
    # Whatever `fit` would refuse, or would treat otherwise, is left to `fit`.
    clean = jnp.isfinite(log_sigmas) & (job.limit > 0)
    for array in (job.start, *data.values()):
        clean &= jnp.isfinite(array).all()
    if (box := objective.bounds) is not None:
        clean &= jnp.all((box.clip(job.start) == job.start) | (box.low == box.high))

    objective = objective.with_data(data)
    arguments = objective, objective.clip(job.start), job.limit * clean
    found = objective.evaluator.loop(attempt, *arguments)
    # Squares of float32 values leave its range in units that are not at all extreme.
    is_wide = found.cost.dtype == jnp.result_type(float)
    chi_square = 2 * found.cost if is_wide else sum_of_squares(objective.residuals(found.x))
    total = total_squares(y.ravel(), None if weight is None else weight.ravel())
    unit = found.unit.astype(float)
    rank, bound = jnp.sum(unit > 0), on_bound(box, found.x)
    facts = goodness(chi_square, total, points, rank, log_sigmas, rules.absolute_sigma)
    variance = 1 if rules.absolute_sigma else facts["reduced_chi_square"]
    covariance = found.inverse * unit[:, None] * unit * variance
    covariance = jnp.where(bound[:, None] | bound, jnp.nan, covariance)
    errors = {"covariance": covariance, "stderr": jnp.sqrt(diagonal(covariance))}
    numbers = {"params": found.x, "steps": found.steps, **errors, **facts}
    settled = clean & found.plain & (points > rank)
    return Outcome(numbers, settled, clean & ~settled & ~found.done, bound.any())


def _weighed(y: Array, sigma: Array | None, drop: bool) -> tuple[Array, Array | None, Array, Array]:
    """y, its weights, the number of points and the sum of the logarithms of sigma."""
    if sigma is None:
        return y, None, y.size, 0.0
    sigma, present = jnp.broadcast_to(sigma, y.shape), jnp.ones(y.shape, bool)
    if drop:  # a sigma that is not positive stays, to be refused
        present = (jnp.isfinite(y) & jnp.isfinite(sigma)) | (sigma <= 0)
    weight = jnp.where(present, 1 / sigma, 0).astype(y.dtype)
    log_sigmas = jnp.where(present, jnp.log(sigma), 0).sum(dtype=float)
    return jnp.where(present, y, 0), weight, present.sum(), log_sigmas
