"""Levenberg-Marquardt: x <- x - (JᵀJ + damping * D)⁻¹ Jᵀr, kept only if the cost falls."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.arrival import has_arrived
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import diagonal, inner, least_shift, scaled_solver, times
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import cost_noise

FIRST_DAMPING = 1e-3  # Marquardt's usual choice: the first step is nearly Gauss-Newton's
PATIENCE = 40  # steps in a row with no fall that the cost can show
MARGIN = 1e-2  # it converges only linearly, so it aims well inside the tolerance
SETTLING = 1e-4  # while a step gains this share of the cost, the next is surely worth taking
FADED = 1e-8  # a step may not leave a parameter this share of the effect that it had


class Memory(NamedTuple):
    start: Array
    cost: Array
    gradient: Array
    gram: Array
    scale: Array  # D: the largest diagonal of JᵀJ lately, which makes the step free of units
    damping: Array
    growth: Array
    idle: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LevenbergMarquardt(Method):
    first_damping: Array = FIRST_DAMPING

    name = "Levenberg-Marquardt"

    def init(self, objective: LeastSquares, x: Array) -> State:
        cost, gradient, gram = objective.normal_equations(x)
        xp = namespace(gradient)
        damping, growth = xp.asarray(self.first_damping, x.dtype)[()], x.dtype.type(2)
        memory = Memory(x, cost, gradient, gram, diagonal(gram), damping, growth, np.int32(0))
        return State(x, ~xp.isfinite(cost), memory)

    def step(self, objective: LeastSquares, state: State) -> tuple[State, Array]:
        x, old, eps = state.x, state.memory, objective.eps
        xp, number = namespace(x), x.dtype.type
        step, _ = damped_step(objective, x, old.gradient, old.gram, old.scale, old.damping)
        trial = objective.clip(x + xp.where(xp.isfinite(step), step, 0))
        cost, gradient, gram = objective.normal_equations(trial)

        moved, before, after = trial - x, diagonal(old.gram), diagonal(gram)
        predicted = -inner(moved, old.gradient + times(old.gram, moved) / 2)
        fall, noise = old.cost - cost, cost_noise(x, old.cost, before, eps)
        gain = either(abs(fall) + abs(predicted) <= noise, number(1), fall / predicted)
        on_bound = objective.bounds is not None and objective.bounds.touched(trial).any()
        # A leap onto a plateau may lower the cost, but there is no way back from one.
        alive = (after >= FADED * before).all() | on_bound
        good = (gain > 1e-4) & (fall >= -noise) & (predicted >= -noise) & xp.isfinite(gram.sum())
        good &= alive | (cost <= FADED * old.cost)

        # Nielsen's rule, with a deeper cut after a step that went as predicted.
        eased = old.damping * xp.maximum(1 - (2 * gain - 1) ** 3, 0.1).astype(x.dtype)
        scale = xp.maximum(after, old.scale / 4)
        idle = either(good & (fall > noise), np.int32(0), old.idle + 1)
        accepted = Memory(old.start, cost, gradient, gram, scale, eased, number(2), idle)
        damping = xp.maximum(old.damping, least_shift(x.size, eps)) * old.growth
        rejected = old._replace(damping=damping, growth=old.growth * 2, idle=idle)
        x_next, new = either(good, (trial, accepted), (x, rejected))

        is_settling = ~(good & (fall > SETTLING * old.cost + noise) & (cost > eps * old.cost))
        if xp is np and not is_settling:
            return State(x_next, np.False_, new), old.cost
        scale = diagonal(new.gram)
        left, _ = damped_step(objective, x_next, new.gradient, new.gram, scale, 0.0)
        arrived = is_settling & has_arrived(x_next, left, new.cost, scale, new.start, eps, MARGIN)
        return State(x_next, arrived | (idle >= PATIENCE), new), old.cost


def damped_step(
    objective: LeastSquares, x: Array, gradient: Array, matrix: Array, scale: Array, damping: Array
) -> tuple[Array, Array]:
    """The step for the entries that no bound holds, and whether its matrix was definite."""
    held, shift = objective.held(x, gradient), damping + least_shift(x.size, objective.eps)
    solve, definite = scaled_solver(matrix, held, shift, scale)
    return solve(-namespace(gradient).where(~held & (scale > 0), gradient, 0)), definite
