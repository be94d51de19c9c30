"""The line search that every adaptive method shares."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import clamp, inner
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, while_loop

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
    objective: Objective,
    here: Point,
    direction: Array,
    noise: Array,
    curvature: float,
    is_stranded: Callable[[Array, Array], Array] | None = None,
    bend: Callable[[Array], Array] | None = None,
) -> tuple[Point, Array]:
    """A point along `direction`, within bounds, and the step's length; `here` and 0 on failure.

    The point meets the weak Wolfe conditions: the cost has fallen, and the slope has flattened to
    `curvature` times the first. These suit kinks, too. Within `noise` the cost cannot show a fall,
    so there the slope alone decides. A trial that is not finite is simply too long, as is one for
    which `is_stranded(length, gradient)`. `bend` moves each trial onto a curved path.
    """
    xp, number = namespace(here.x, direction), here.x.dtype.type
    first_slope = inner(here.gradient, direction)

    def trial(bracket: _Bracket) -> _Bracket:
        best, low, high, length, trials, _ = bracket
        unclipped = here.x + length * direction
        straight = objective.clip(unclipped)
        x = straight if bend is None else bend(straight)
        cost, gradient = objective.value_and_grad(x)
        if objective.bounds is None:
            slope, promised = inner(gradient, direction), length * first_slope
        else:
            slope = xp.where(straight == unclipped, gradient * direction, 0).sum()
            promised = inner(here.gradient, straight - here.x)
            # No step could leave a bound where the slope is infinite, as a square root's is.
            slope += 0 * without(objective, objective.held(x, gradient), gradient).sum()
        fell = cost <= here.cost + SUFFICIENT * xp.minimum(promised, 0)
        level = (cost <= here.cost + noise) & (slope <= -0.8 * first_slope)
        fell &= here.cost - cost > noise * (not objective.traits.kinked)
        good = (fell | level) & (cost <= best.cost + noise) & xp.isfinite(cost + slope)
        if is_stranded is not None:
            good &= ~is_stranded(length, gradient)
        best = either(good, Point(x, cost, gradient), best)
        low, high = either(good, (length, high), (low, length))
        found = (good & (slope >= curvature * first_slope)) | (high - low <= 1e-3 * low)
        if xp is np and found:
            return _Bracket(best, low, high, length, trials + 1, found)

        # Strides that double each time cross any scale in a few trials.
        stride = 2.0 ** (trials + 1).astype(length.dtype)
        parabola = -first_slope * length / (2 * (cost - here.cost - first_slope * length))
        shrunk = length * clamp(parabola.astype(length.dtype), 0.2 / stride, number(0.5))
        between = either(high > 4 * low, xp.sqrt(low) * xp.sqrt(high), (low + high) / 2)
        length = either(xp.isinf(high), length * stride, either(low > 0, between, shrunk))
        return _Bracket(best, low, high, length, trials + 1, found | (~good & (x == here.x).all()))

    is_hopeless = ~xp.isfinite(first_slope)
    start = _Bracket(here, number(0), number(np.inf), number(1), np.int32(0), is_hopeless)
    end = while_loop(lambda b: ~b.found & (b.trials < MAX_TRIALS), trial, start)
    return end.best, end.low


def downhill(objective: Objective, x: Array, direction: Array) -> Array:
    """`direction` without the entries that point out through a bound that `x` lies on."""
    return without(objective, objective.held(x, -direction), direction)


def without(objective: Objective, held: Array, vector: Array) -> Array:
    """`vector` with zeros for the entries that bounds have `held`."""
    return vector if objective.bounds is None else namespace(held, vector).where(held, 0, vector)
