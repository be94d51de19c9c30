"""Levenberg-Marquardt: x <- x - (JᵀJ + damping * D)⁻¹ Jᵀr, kept only if the cost falls."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import diagonal, least_shift, scaled_solver
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import cost_noise, shortfall

FIRST_DAMPING = 1e-3  # Marquardt's usual choice: the first step is nearly Gauss-Newton's
PATIENCE = 40  # steps in a row with no fall that the cost can show
MARGIN = 1e-2  # it converges only linearly, so it aims well inside the tolerance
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
        damping, growth = jnp.asarray(self.first_damping, x.dtype), jnp.asarray(2, x.dtype)
        memory = Memory(x, cost, gradient, gram, diagonal(gram), damping, growth, jnp.int32(0))
        return State(x, ~jnp.isfinite(cost), memory)

    def step(self, objective: LeastSquares, state: State) -> tuple[State, Array]:
        x, old, eps = state.x, state.memory, objective.eps
        step, _ = damped_step(objective, x, old.gradient, old.gram, old.scale, old.damping)
        trial = objective.clip(x + jnp.where(jnp.isfinite(step), step, 0))
        cost, gradient, gram = objective.normal_equations(trial)

        moved, hessian_diagonal = trial - x, diagonal(old.gram)
        predicted = -jnp.sum(moved * (old.gradient + jnp.sum(old.gram * moved, 1) / 2))
        fall, noise = old.cost - cost, cost_noise(x, old.cost, hessian_diagonal, eps)
        gain = jnp.where(jnp.abs(fall) + jnp.abs(predicted) <= noise, 1, fall / predicted)
        on_bound = objective.bounds is not None and objective.bounds.touched(trial).any()
        # A leap onto a plateau may lower the cost, but there is no way back from one.
        alive = jnp.all(diagonal(gram) >= FADED * hessian_diagonal) | on_bound
        good = (gain > 1e-4) & (fall >= -noise) & (predicted >= -noise) & jnp.isfinite(gram.sum())
        good &= alive | (cost <= FADED * old.cost)

        # Nielsen's rule, with a deeper cut after a step that went as predicted.
        eased = old.damping * jnp.maximum(1 - (2 * gain - 1) ** 3, 0.1).astype(x.dtype)
        scale = jnp.maximum(diagonal(gram), old.scale / 4)
        idle = jnp.where(good & (fall > noise), 0, old.idle + 1)
        accepted = Memory(old.start, cost, gradient, gram, scale, eased, old.growth * 0 + 2, idle)
        damping = jnp.maximum(old.damping, least_shift(x.size, eps)) * old.growth
        rejected = old._replace(damping=damping, growth=old.growth * 2, idle=idle)
        x, new = either(good, (trial, accepted), (x, rejected))

        hessian_diagonal = diagonal(new.gram)
        left, _ = damped_step(objective, x, new.gradient, new.gram, hessian_diagonal, 0.0)
        arrived = jnp.all(shortfall(x, left, new.cost, hessian_diagonal, new.start, eps) <= MARGIN)
        return State(x, arrived | (idle >= PATIENCE), new), old.cost


def damped_step(
    objective: LeastSquares, x: Array, gradient: Array, matrix: Array, scale: Array, damping: Array
) -> tuple[Array, Array]:
    """The step for the entries that no bound holds, and whether its matrix was definite."""
    held, shift = objective.held(x, gradient), damping + least_shift(x.size, objective.eps)
    solve, definite = scaled_solver(matrix, held, shift, scale)
    return solve(-jnp.where(~held & (scale > 0), gradient, 0)), definite
