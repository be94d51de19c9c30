"""The line search that every adaptive method shares."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.methods.linear import inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either

SUFFICIENT = 1e-4  # the usual share of the predicted decrease that a step must deliver
MAX_TRIALS = 60  # enough to find the scale of any float, and then bisect onto a kink


class Point(NamedTuple):
    x: Array
    cost: Array
    gradient: Array


class _Bracket(NamedTuple):
    best: Point
    low: Array  # the longest acceptable step so far, which gave `best`
    high: Array  # the shortest step known to be too long
    length: Array  # the next to try
    trials: Array
    found: Array


def line_search(
    objective: Objective, here: Point, direction: Array, noise: Array, curvature: float
) -> tuple[Point, Array]:
    """A point along `direction`, within bounds, and the step's length; `here` and 0 on failure.

    The point meets the weak Wolfe conditions: the cost has fallen, and the slope has flattened to
    `curvature` times the first. These suit kinks, too. Within `noise` the cost cannot show a fall,
    so there the slope alone decides. A trial that is not finite is simply too long.
    """
    first_slope = inner(here.gradient, direction)

    def trial(bracket: _Bracket) -> _Bracket:
        best, low, high, length, trials, _ = bracket
        unclipped = here.x + length * direction
        x = objective.clip(unclipped)
        cost, gradient = objective.value_and_grad(x)
        slope, promised = inner(gradient, direction), length * first_slope
        if objective.bounds is not None:
            slope = jnp.sum(jnp.where(x == unclipped, gradient * direction, 0))
            promised = inner(here.gradient, x - here.x)
        fell = cost <= here.cost + SUFFICIENT * jnp.minimum(promised, 0)
        level = (cost <= here.cost + noise) & (slope <= -0.8 * first_slope)
        fell &= here.cost - cost > noise * (not objective.traits.kinked)
        good = (fell | level) & (cost <= best.cost + noise) & jnp.isfinite(cost + slope)

        low, high = jnp.where(good, length, low), jnp.where(good, high, length)
        # Strides that double each time cross any scale in a few trials.
        stride = 2.0 ** (trials + 1).astype(length.dtype)
        parabola = -first_slope * length / (2 * (cost - here.cost - first_slope * length))
        shrunk = length * jnp.clip(jnp.nan_to_num(parabola), 0.2 / stride, 0.5).astype(length.dtype)
        between = jnp.where(high > 4 * low, jnp.sqrt(low) * jnp.sqrt(high), (low + high) / 2)
        return _Bracket(
            either(good, Point(x, cost, gradient), best),
            low,
            high,
            jnp.where(jnp.isinf(high), length * stride, jnp.where(low > 0, between, shrunk)),
            trials + 1,
            (good & (slope >= curvature * first_slope))
            | (high - low <= 1e-3 * low)
            | (~good & jnp.all(x == here.x)),
        )

    zero = jnp.zeros((), here.x.dtype)
    start = _Bracket(here, zero, zero + jnp.inf, zero + 1, jnp.int32(0), ~jnp.isfinite(first_slope))
    end = lax.while_loop(lambda b: ~b.found & (b.trials < MAX_TRIALS), trial, start)
    return end.best, end.low


def downhill(objective: Objective, x: Array, direction: Array) -> Array:
    """`direction` without the entries that point out through a bound that `x` lies on."""
    return jnp.where(objective.held(x, -direction), 0, direction)
