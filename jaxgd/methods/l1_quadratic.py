"""Minimises a quadratic model plus an L1 penalty, within bounds, by an active-set method.

On one face of an orthant the penalty is linear, so Newton's step leads to that face's minimum.
Entries that the step carries to zero stay there. Once none does, those that want to may leave zero.
"""

from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.conjugate_gradients import conjugate_gradients
from jaxgd.methods.linear import cholesky, inner, plus_diagonal
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.design import Curvature
from jaxgd.problem.penalty import chosen, embedded, orthant
from jaxgd.runtime.control import either, is_tracing, while_loop

MAX_FACES = 40  # for one model; the next step goes on from there
BACKTRACK, LEAST_SHARE = 0.4, 0.01  # of a step, before it is taken only to the first zero
FIRST_DAMPING, DAMPING_RATIO = 1e-3, 10.0  # for a face with more entries than the data can fix


class Model(NamedTuple):
    """gradient·d + d·(H + shift * scales)d / 2 + weights·|x + d|, with x + d in the `box`."""

    x: Array
    gradient: Array
    curvature: Curvature
    scales: Array  # about the Hessian's diagonal, and positive
    shift: Array
    weights: Array
    box: Bounds
    eps: float


class Solution(NamedTuple):
    x: Array
    gradient: Array  # of the quadratic there
    stopped: Array  # the entries that have met a zero or a bound since the last full step
    damping: Array
    is_convex: Array
    faces: Array


def minimise(model: Model, enough: Array) -> Solution:
    """Until the scaled slopes are small `enough`, or the model is seen to curve down."""
    xp, weights, scales = namespace(model.gradient), model.weights, model.scales

    def slopes_at(now: Solution) -> tuple[Array, Array, Bounds]:
        signs, face = orthant(now.x, now.gradient, weights, model.box, model.eps)
        slopes = now.gradient + weights * signs
        return slopes, face.held(now.x, slopes), face

    def steepness(slopes: Array, held: Array) -> Array:
        return xp.where(held, 0, slopes * slopes / scales).sum() ** 0.5

    def advance(carry: tuple[Solution, tuple[Array, Array, Bounds]]) -> tuple[Solution, tuple]:
        now, (slopes, held, face) = carry
        share = xp.minimum(enough / steepness(slopes, held | now.stopped), 0.5)
        step, is_convex = _newton(model, slopes, held | now.stopped, now.damping, share)
        ends = xp.where(step > 0, face.high, face.low)
        room = xp.where(step == 0, np.inf, (ends - now.x) / step)
        nearest = xp.minimum(xp.where(room > 0, room, 1).min(), 1)

        def tried(length: Array) -> tuple[Array, ...]:
            x = xp.where(room <= length, ends, now.x + length * step)
            image = model.curvature.times(x - now.x) + model.shift * scales * (x - now.x)
            return length, x, image, inner(x - now.x, slopes + image / 2)

        def shorter(last: tuple[Array, ...]) -> tuple[Array, ...]:
            length = last[0] * BACKTRACK
            return tried(either(length > xp.maximum(nearest, LEAST_SHARE), length, nearest))

        first = tried(np.float64(1))
        length, x, image, change = while_loop(
            lambda t: (t[3] > 0) & (t[0] > nearest), shorter, first
        )
        falls, met = is_convex & (change < 0), room <= length
        x, gradient = either(falls, (x, now.gradient + image), (now.x, now.gradient))
        raised = xp.maximum(now.damping * DAMPING_RATIO, FIRST_DAMPING)
        damping = either(
            length < BACKTRACK**2, raised, now.damping / DAMPING_RATIO ** (length == 1)
        )
        faces = either(is_convex & (falls | met.any()), now.faces + 1, np.int32(MAX_FACES))
        new = Solution(x, gradient, (now.stopped | met) & met.any(), damping, is_convex, faces)
        return new, slopes_at(new)

    def is_open(carry: tuple[Solution, tuple[Array, Array, Bounds]]) -> Array:
        return (carry[0].faces < MAX_FACES) & (steepness(*carry[1][:2]) > enough)

    none = np.zeros(model.x.size, bool)
    start = Solution(model.x, model.gradient, none, np.float64(0), np.True_, np.int32(0))
    return while_loop(is_open, advance, (start, slopes_at(start)))[0]


def _newton(
    model: Model, slopes: Array, held: Array, damping: Array, accuracy: Array
) -> tuple[Array, Array]:
    """The step in the entries that are not `held`, and whether the model curves up among them."""
    xp, (times, matrix) = namespace(slopes), model.curvature
    added, b = (model.shift + damping) * model.scales, xp.where(held, 0, -slopes)
    if matrix is None:
        inverse = ~held / model.scales
        found = conjugate_gradients(
            lambda v: times(v) + added * v, b, lambda v: inverse * v, accuracy, lambda _: np.False_
        )
        return found.solution, ~found.stopped
    if not is_tracing() and held.all():
        return b, np.True_
    free = chosen(~held)
    if is_tracing():
        matrix, added = xp.where(held | held[:, None], 0, matrix), added + held
    solve, is_convex = cholesky(plus_diagonal(matrix[free][:, free], added[free]))
    return embedded(solve(b[free]), free, b), is_convex
