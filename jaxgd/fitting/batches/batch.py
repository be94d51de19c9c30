"""The batched part of `fit_many`: the steps of each fit, and then its verdict and its numbers.

Only the steps are on an accelerated objective. What is reported comes from its reference.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgd.descent import loop
from jaxgd.fitting import robust
from jaxgd.fitting.batches.buckets import Own, Weighing, in_place
from jaxgd.fitting.goodness import deviance_law, deviance_moments
from jaxgd.fitting.intervals.spread import on_bound, released_errors, root_of
from jaxgd.fitting.noise import Weighed
from jaxgd.fitting.plain import GaussNewton
from jaxgd.fitting.reading.observations import is_no_count
from jaxgd.fitting.statistics import goodness, sum_of_squares
from jaxgd.inputs.arrays import Array
from jaxgd.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgd.methods.linear import diagonal
from jaxgd.problem.least_squares import Counts, LeastSquares
from jaxgd.problem.orthogonal import Orthogonal
from jaxgd.runtime.devices import OptionalSharding, split_batch
from jaxgd.verdict.local import Local
from jaxgd.verdict.optimality import assess


class Job(NamedTuple):
    """One fit, which has come from `start` to `x`, and may take `limit` more steps."""

    own: Own
    start: Array
    x: Array
    scale: Array  # of a robust loss
    limit: Array


class Shared(NamedTuple):
    objective: LeastSquares
    sigma: Array | None
    weighed: Weighed


class Rules(NamedTuple):
    weighing: Weighing
    loss: str | None
    finds_scale: bool
    is_exact: bool  # the test uses the Hessian, and not JᵀJ


class Stepped(NamedTuple):
    x: Array
    scale: Array
    steps: Array
    done: Array


class Outcome(NamedTuple):
    """The errors stand only if the fit is `settled`. One that is not `clean` is left to `fit`."""

    numbers: dict[str, Array]
    settled: Array
    clean: Array


def on_each(
    shared: Shared,
    jobs: Job,
    groups: int,
    rules: Rules,
    over: OptionalSharding,
) -> tuple[Stepped, Outcome]:
    """A group steps until its slowest fit is done. Each device takes its `groups` one by one."""

    def part(shared: Shared, jobs: Job) -> Any:
        def one(job: Job) -> Any:
            weighed = rules.weighing(job.own, shared.sigma, shared.weighed)
            data = in_place(weighed, job.own, rules.weighing)
            objective = shared.objective.with_data(data)
            if rules.loss is not None:
                objective = replace(objective, loss=rules.loss, scale=job.scale)
            clean = jnp.isfinite(weighed.constant)
            for array in (job.start, *data.values()):
                clean &= jnp.isfinite(array).all()
            stepped = _take_steps(objective, job, weighed, clean, rules)
            if rules.loss is not None:
                objective = replace(objective, scale=stepped.scale)
            return stepped, _conclude(objective, job._replace(x=stepped.x), weighed, clean, rules)

        return lax.map(one, jobs, batch_size=len(jobs.x) // groups)

    return split_batch(part, over)(shared, jobs)


def _take_steps(
    objective: LeastSquares, job: Job, data: Weighed, clean: Array, rules: Rules
) -> Stepped:
    objective, method, limit = objective.for_loop(), LevenbergMarquardt(), job.limit * clean

    def descend(objective: LeastSquares, x: Array, limit: Array) -> tuple[Array, Array, Array]:
        state, steps = loop.until_done(objective, method, loop.init(objective, method, x), limit)
        return state.x, steps, state.done

    x = objective.clip(job.x)
    if isinstance(objective, Orthogonal):  # first in y alone, as in `solve_if_plain`
        near, _, done = descend(objective.ordinary(), x, limit * (job.x == job.start).all())
        x = jnp.where(done, near, x)
    if not rules.finds_scale:
        x, steps, done = objective.evaluator.loop(descend, objective, x, limit)
        return Stepped(x, job.scale, steps, done)

    def scale_at(x: Array) -> Array:
        sizes = jnp.sort(jnp.abs(objective.residuals(x)))[
            robust.scale_ranks(objective, data.points)
        ]
        return robust.scale_from(sizes, str(rules.loss), objective.eps).astype(x.dtype)

    def one_round(now: Stepped) -> Stepped:
        scale = scale_at(now.x)
        x, steps, done = descend(replace(objective, scale=scale), now.x, limit)
        is_settled = abs(scale_at(x) / scale - 1) < robust.SCALE_SETTLED
        return Stepped(x, scale, now.steps + jnp.maximum(steps, 1), done & is_settled)

    def unfinished(now: Stepped) -> Array:
        return ~now.done & (now.steps < robust.USUAL_ROUNDS * limit)

    return lax.while_loop(
        unfinished, one_round, Stepped(x, job.scale, jnp.int32(0), jnp.bool(False))
    )


def _conclude(
    objective: LeastSquares, job: Job, data: Weighed, clean: Array, rules: Rules
) -> Outcome:
    def judge(fast: Any, reference: LeastSquares, x: Array, start: Array) -> tuple[Local, Array]:
        guide: Any = fast if rules.is_exact else GaussNewton(fast, reference.normal_equations(x))
        local, _, is_clear = assess(reference, x, start, guide=guide)
        return Local(
            local.cost, None, local.held, None, None, root=local.root, axes=local.axes
        ), is_clear

    x, box, noise = job.x, objective.bounds, rules.weighing.noise
    # Whatever `fit` would refuse, or would treat otherwise, is left to `fit`.
    if box is not None:
        clean &= jnp.all((box.clip(job.start) == job.start) | (box.low == box.high))
    local, settled = objective.evaluator.loop(
        judge, objective.for_loop(), objective.judged, x, job.start
    )
    objective = objective.judged
    cost, root, rank = local.cost, local.root, jnp.sum(~local.held)
    if rules.loss is not None:
        cost, _, gram = replace(objective, loss=None).normal_equations(x)
        root = root_of(gram, local.held)
    inverse = (root[:, None] * root).sum(2)
    # Squares of float32 values leave its range in units that are not at all extreme.
    is_exact = isinstance(objective, Counts) or cost.dtype == jnp.result_type(float)
    chi_square = 2 * cost if is_exact else sum_of_squares(objective.residuals(x))
    total = noise.total(data)
    numbers = goodness(chi_square, total, data.points, rank, data.constant, noise.is_known)
    variance = 1 if noise.is_known else numbers["reduced_chi_square"]
    numbers["shift"], numbers["terms"] = jnp.zeros(()), numbers["dof"].astype(float)
    if rules.loss is not None:
        given = x, inverse, rank, data.points, robust.size_of(data)
        factor, _, is_honest = robust.huber_factor(objective, *given)
        variance, settled = factor**2, settled & is_honest
    if isinstance(objective, Counts):
        clean &= ~is_no_count(data.y).any()
        moments = deviance_moments(objective, x)
        law = deviance_law(moments, moments.pull @ inverse @ moments.pull, rank)
        numbers["shift"], numbers["terms"] = law
        inverse = (local.axes[:, None] * local.axes).sum(2)
    bound = on_bound(box, x)
    covariance = jnp.where(bound[:, None] | bound, jnp.nan, inverse * variance)
    numbers |= {"covariance": covariance, "stderr": jnp.sqrt(diagonal(covariance))}
    if box is not None:
        numbers["released"] = (
            released_errors(gram if rules.loss else objective.normal_equations(x)[2], box)
            * variance**0.5
        )
    clean &= (data.points > rank) & jnp.isfinite(cost)
    return Outcome(numbers, clean & settled & jnp.isfinite(inverse.sum()), clean)
