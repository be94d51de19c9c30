"""Proximal Newton on working sets, for a smooth cost plus an L1 penalty. Its zeros are exact.

Each step minimises the penalty plus a quadratic model of the rest. It moves only a working set: the
entries that are not zero, and some of those whose slope most exceeds their weight.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods import l1_quadratic
from jaxgd.methods.conjugate_gradients import equilibrate
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import MAX_TRIALS, SUFFICIENT
from jaxgd.methods.linear import clamp, diagonal, inner
from jaxgd.methods.trust_region import SCALE_MEMORY, assumed_curvature
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.objective import Objective
from jaxgd.problem.penalty import Penalised, chosen, embedded, orthant, penalised, tie
from jaxgd.runtime.control import either, while_loop
from jaxgd.verdict.tolerances import cost_noise, extent

LEAST_ENTERING = 100  # entries that may leave zero in one step; or as many as have left it
ROUGHEST = 0.1  # the share of the slopes that a step may leave
FIRST_SHIFT, SHIFT_RATIO = 1e-3, 10.0  # of the Hessian's diagonal, where the model has misled
PATIENCE = 3  # steps in a row with no fall that the cost can show


class Memory(NamedTuple):
    cost: Array
    gradient: Array  # of the smooth part
    slopes: Array  # the shortest subgradient, which is zero at a minimum
    scales: Array  # the largest curvature of each parameter lately
    shift: Array
    surprise: Array  # the share of the slopes that the last model failed to foresee
    idle: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProximalNewton(Method):
    name = "proximal Newton"
    compiles = False  # from Python, its arrays are only as large as the working set

    def init(self, objective: Objective, x: Array) -> State:
        problem = penalised(objective)
        cost, gradient = problem.value_and_grad(x)
        unknown = np.zeros(x.size), np.float64(0), np.float64(ROUGHEST), np.int32(0)
        slopes = _slopes(problem, x, gradient, objective.eps)
        return State(x, memory=Memory(cost, gradient, slopes, *unknown))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        x, old, xp, eps = state.x, state.memory, namespace(state.x), objective.eps
        problem, slopes = penalised(objective), old.slopes
        is_working = _working_set(x, slopes, problem.weights)
        if xp is np and not is_working.any():
            return State(x, np.True_, old), old.cost
        entries = chosen(is_working)
        model = _model(problem, x, old, is_working, eps)
        # Factors give the model's exact minimum for little more. Products pay for each digit.
        is_whole = (is_working | (slopes == 0)).all()
        accuracy = old.surprise * (model.curvature.matrix is None)
        accuracy = either(is_whole, accuracy, np.float64(ROUGHEST))
        steepness = extent(slopes[entries], 1 / model.scales)
        least = _lost_slope(model.x, old.cost, model.scales, eps) / 10
        model, found = _solved(model, xp.maximum(accuracy * steepness, least))
        # What is left of an entry whose slope equals its weight is rounding.
        is_tied = abs(found.x) * model.scales <= tie(eps) * model.weights
        is_tied |= (found.x**2 * model.scales <= eps**1.3 * abs(old.cost)) & (model.weights > 0)
        target = model.box.clip(xp.where(is_tied, 0, found.x))
        target = embedded(target.astype(x.dtype), entries, x)

        scales = embedded(model.scales, entries, old.scales)
        noise = cost_noise(x, old.cost, scales, eps)
        length, new_x, cost, gradient = _backtrack(problem, x, old, target, noise)
        missed = xp.where(is_working, gradient, 0)[entries] - is_working[entries] * found.gradient
        surprise = extent(missed, 1 / model.scales) / steepness
        surprise = clamp(surprise, np.float64(eps**0.4), np.float64(ROUGHEST))

        left = _slopes(problem, new_x, gradient, eps)
        has_arrived = (abs(left) <= _lost_slope(new_x, cost, scales, eps) * scales**0.5).all()
        idle = either(cost < old.cost - noise, np.int32(0), old.idle + 1)
        raised = xp.maximum(model.shift * SHIFT_RATIO, FIRST_SHIFT / length)
        shift = either(length == 1, model.shift / SHIFT_RATIO, raised)
        done = has_arrived | (length == 0) | (idle >= PATIENCE)
        return State(
            new_x, done, Memory(cost, gradient, left, scales, shift, surprise, idle)
        ), old.cost


def _slopes(problem: Penalised, x: Array, gradient: Array, eps: float) -> Array:
    signs, face = orthant(x, gradient, problem.weights, problem.box, eps)
    slopes = gradient + problem.weights * signs
    return namespace(slopes).where(face.held(x, slopes), 0, slopes)


def _lost_slope(x: Array, cost: Array, scales: Array, eps: float) -> Array:
    """A slope that is not worth another step, in units of unit curvature."""
    return eps**0.75 * (extent(x, scales) + abs(cost) ** 0.5)


def _working_set(x: Array, slopes: Array, weights: Array) -> Array:
    xp, is_in = namespace(slopes), (x != 0) | (weights == 0)
    excess = xp.where(is_in, 0, abs(slopes / weights))
    count = xp.minimum(xp.maximum(is_in.sum(), LEAST_ENTERING), x.size)
    return is_in | ((excess > 0) & (excess >= xp.sort(excess)[-count]))


def _model(
    problem: Penalised, x: Array, old: Memory, is_working: Array, eps: float
) -> l1_quadratic.Model:
    xp, entries = namespace(old.slopes), chosen(is_working)
    curvature = problem.curvature(x, entries)
    box = Bounds(*(xp.where(is_working, end, x)[entries] for end in problem.box))
    x, gradient = x[entries].astype(float), old.gradient[entries].astype(float)
    if curvature.matrix is None:
        scales = equilibrate(curvature.times, x)
    else:
        scales = abs(diagonal(curvature.matrix))
    scales = xp.maximum(scales, old.scales[entries] * SCALE_MEMORY)
    shift = xp.maximum(old.shift, eps**0.75)
    scales += assumed_curvature(x, old.slopes[entries], scales)
    weights = problem.weights[entries]
    return l1_quadratic.Model(
        x, gradient, curvature, scales + (scales == 0), shift, weights, box, eps
    )


def _solved(
    model: l1_quadratic.Model, enough: Array
) -> tuple[l1_quadratic.Model, l1_quadratic.Solution]:
    """The model, with its shift raised until it is convex, and its minimum."""
    xp = namespace(model.gradient)

    def attempt(carry: tuple[Array, l1_quadratic.Solution]) -> tuple[Array, l1_quadratic.Solution]:
        raised = xp.maximum(carry[0] * SHIFT_RATIO**0.5, FIRST_SHIFT)
        shift = either(carry[0] > 0, raised, model.shift)
        return shift, l1_quadratic.minimise(model._replace(shift=shift), enough)

    zero, none = np.float64(0), np.zeros(model.x.size, bool)
    unsolved = l1_quadratic.Solution(model.x, model.gradient, none, zero, np.False_, np.int32(0))
    shift, found = while_loop(lambda c: ~c[1].is_convex & (c[0] < 1e12), attempt, (zero, unsolved))
    return model._replace(shift=shift), found


def _backtrack(
    problem: Penalised, x: Array, old: Memory, target: Array, noise: Array
) -> tuple[Array, Array, Array, Array]:
    """The share of the way to `target` that lowers the cost, and the point, cost and gradient."""
    xp = namespace(target)
    promised = inner(old.gradient, target - x) + inner(problem.weights, abs(target) - abs(x))

    def trial(carry: tuple) -> tuple:
        length, count, best = carry
        point = either(length == 1, target, (x + length * (target - x)).astype(x.dtype))
        cost, gradient = problem.value_and_grad(point)
        falls = cost <= old.cost + SUFFICIENT * length * promised + noise
        falls &= xp.isfinite(cost + gradient.sum())
        return (
            length / 2 / (count + 1),
            count + 1,
            either(falls, (length, point, cost, gradient), best),
        )

    start = np.float64(1), np.int32(0), (np.float64(0), x, old.cost, old.gradient)
    return while_loop(lambda c: (c[2][0] == 0) & (c[1] < MAX_TRIALS // 2), trial, start)[2]
