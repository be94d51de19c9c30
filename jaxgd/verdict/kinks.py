"""The test for a minimum at a kink, where the gradient jumps and never comes near zero.

A point is a minimum, to within the tolerance, if some average of the gradients within the tolerance
of it is zero. The test looks for one by cutting planes: the shortest average so far points to where
the next gradient is taken. Lawson and Hanson's method for nonnegative least squares keeps it.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import inner
from jaxgd.runtime.control import either, once_if, while_loop, with_entry
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import KINK_COST, KINK_ZERO, SLACK, SOLVER_ROOM, balanced, digits

MAX_SIZE = 200  # each round solves a least-squares problem of about this order


class _Hull(NamedTuple):
    """Scaled gradients with a last entry of 1, which makes their weights sum to 1.

    A bound can push back with any force, so its vector has a last entry of 0.
    """

    vectors: Array
    weights: Array
    rounds: Array
    is_downhill: Array  # even at the edge of the tolerance


class Result(NamedTuple):
    is_minimum: Array
    is_idle: Array  # for each entry: it has next to no slope anywhere near
    way: Array  # against the shortest average, to the edge of the tolerance


def test(site: Site) -> Result:
    x, size, xp = site.x, site.x.size, namespace(site.x)
    allowed = _tolerances(site)
    corners = np.random.default_rng(0).choice([-1.0, 1.0], (size, size))
    gradients = _gradients(site, np.vstack([corners, -corners]) * allowed)
    steepest = abs(gradients).max(0)
    scale, target = steepest + (steepest == 0), np.eye(size + 1)[-1]
    pool = [xp.hstack([gradients / scale, np.ones((2 * size, 1))])]
    if site.objective.bounds is not None:
        for side in (1, -1):
            is_walled = site.objective.clip(x + side * allowed) != x + side * allowed
            pool.append(side * np.eye(size, size + 1) * is_walled[:, None])
    pooled = xp.vstack(pool)

    def is_balanced(hull: _Hull) -> Array:
        return (abs(target - hull.weights @ hull.vectors) <= balanced(site.eps)).all()

    def way(hull: _Hull) -> Array:
        direction = (target - hull.weights @ hull.vectors)[:-1] / scale
        return direction / xp.where(allowed > 0, abs(direction / allowed), 0).max()

    def cut(hull: _Hull) -> _Hull:
        residual = target - hull.weights @ hull.vectors
        best = pooled[(pooled @ residual).argmax()]

        def sampled(_: Array) -> Array:
            return xp.append(_gradients(site, way(hull)[None])[0] / scale, 1)

        def helps(vector: Array) -> Array:
            return inner(vector, residual) > inner(residual, residual) / 2

        vector = once_if(~helps(best), sampled, best)
        slot = hull.weights.argmin()
        vectors = with_entry(hull.vectors, slot, vector)
        is_used = (hull.weights > 0) | (np.arange(size + 2) == slot)
        weights = _reweighed(vectors, hull.weights, is_used, target)
        return _Hull(vectors, weights, hull.rounds + 1, ~helps(vector))

    def is_open(hull: _Hull) -> Array:
        return ~(hull.is_downhill | is_balanced(hull)) & (hull.rounds < 40 + 10 * size)

    is_broken = ~xp.isfinite(gradients).all()
    empty = _Hull(np.zeros((size + 2, size + 1)), np.zeros(size + 2), np.int32(0), is_broken)
    hull = while_loop(is_open, cut, empty)
    is_minimum = is_balanced(hull)
    is_minimum = once_if(is_minimum, lambda _: _is_lowest(site, allowed, steepest), is_minimum)
    effect = steepest * allowed / digits(site.eps)
    is_idle = (effect <= SLACK * site.eps * abs(site.local.cost) * KINK_ZERO) & ~site.local.held
    return Result(is_minimum, is_idle, xp.nan_to_num(way(hull)))


def _gradients(site: Site, steps: Array) -> Array:
    return for_each(lambda step: site.sample(site.moved(step))[1].astype(float), steps)


def _reweighed(vectors: Array, weights: Array, is_used: Array, target: Array) -> Array:
    """The best positive weights for the vectors in use, of which some may have to be dropped."""
    xp = namespace(vectors, weights)

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, is_used, _ = carry
        columns = xp.hstack([vectors.T * is_used, target[:, None]])
        matrix = xp.vstack([columns, xp.diag(xp.append(~is_used, False) * 1.0)])
        factor = xp.linalg.qr(matrix, mode="r")
        square = factor[:-1, :-1] + xp.diag(xp.diag(factor)[:-1] == 0)
        best = xp.linalg.solve(square, factor[:-1, -1]) * is_used
        room = xp.where(best < 0, weights / (weights - best), np.inf)
        is_blocked = room.min() < 1
        stays = is_used & (room > room.min())
        halfway = xp.maximum(weights + room.min() * (best - weights), 0) * stays
        return either(is_blocked, halfway, best), stays, is_blocked

    return while_loop(lambda carry: carry[2], improve, (weights, is_used, np.True_))[0]


def _is_lowest(site: Site, allowed: Array, steepest: Array) -> Array:
    """The gradients also balance on a crest, such as -|x| has. There the cost falls some way."""
    steps = np.vstack([np.eye(site.x.size), -np.eye(site.x.size)]) * SOLVER_ROOM * allowed
    costs = for_each(lambda step: site.cost(site.moved(step)), steps)
    return ~(costs < site.local.cost - inner(allowed, steepest) - site.noise(site.x)).any()


def _tolerances(site: Site) -> Array:
    """At zero, a parameter's is a change far below those that move the cost or the others."""
    x, start, xp = site.x, site.start, namespace(site.x)
    share, largest = digits(site.eps), xp.maximum(abs(x), abs(start)).max()
    reach = share * KINK_ZERO * (largest + (largest == 0))
    nudge = xp.maximum(share * abs(x), reach)
    slopes = abs(_gradients(site, xp.stack([nudge, -nudge]))).max(0)
    # If all of them are zero as far as the cost can tell, only the cost gives a scale.
    natural = abs(site.local.cost) / slopes.max()
    reach = xp.where((largest < share * natural) & (natural < np.inf), share**2 * natural, reach)
    floor = share * KINK_ZERO * (abs(site.local.cost) + inner(slopes, abs(x - start))) / slopes
    own = xp.fmin(share * abs(x), KINK_COST * abs(site.local.cost) / slopes + share**1.5 * abs(x))
    return xp.maximum(own, xp.where(floor > 0, xp.minimum(floor, reach), reach))
