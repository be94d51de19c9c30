"""The part of the verdict that can run under a trace, for `argmin`. Doubt counts as failure."""

import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.methods import plan as plans
from jaxgd.methods.linear import diagonal, inner, least_shift, scaled_solver
from jaxgd.problem.objective import Objective
from jaxgd.verdict import krylov
from jaxgd.verdict.tolerances import cost_noise, digits, overshoot, shortfall, travelled, weakness


def smooth_minimum(objective: Objective, x: Array, start: Array) -> tuple[Array, Array]:
    """The verdict's test for a smooth minimum, with a few fixed probes in place of its ladders."""
    eps, traits = objective.eps, objective.traits
    if x.size <= plans.MAX_NEWTON_PARAMETERS:
        cost, gradient, hessian = objective.derivatives(x)
        held, hessian_diagonal = objective.held(x, gradient), jnp.abs(diagonal(hessian))
        gradient = jnp.where(held, 0, gradient)
        # Beside the floor of a curved valley, the curvature along it may be just below zero.
        exact, is_clear = scaled_solver(hessian, held, least_shift(x.size, eps))
        damped, definite = scaled_solver(hessian, held, eps**0.5)
        cautious = damped(-gradient)
        step = jnp.where(is_clear, exact(-gradient), cautious)
        # Towards a flat minimum at zero, as x**4 has, steps go on until rounding hides the curve.
        is_flat = ~is_clear | (jnp.abs(step) > 2 * jnp.abs(cautious))
        near = digits(eps) * travelled(x, start, hessian_diagonal)
        at_zero = is_flat & ~held & (jnp.abs(x) + jnp.abs(step) <= near)
        step = jnp.where(at_zero, -x, step)
    else:
        cost, gradient, hessian_diagonal, step, _, curvature, solved, held = krylov.newton_step(
            objective, x
        )
        at_zero = jnp.zeros(x.size, bool)
        definite = (curvature > -(eps**0.5)) & (solved | (curvature <= 0))
        if not traits.kinked:
            # L-BFGS may stop a little short. The step, good to five digits, finishes the job.
            nearly = definite & (
                shortfall(x, step, cost, hessian_diagonal, start, eps).max() <= 1e3
            )
            nearly |= definite & (
                -inner(gradient, step) <= cost_noise(x, cost, hessian_diagonal, eps)
            )
            x = objective.clip(x + jnp.where(nearly, step, 0))
            step *= jnp.where(nearly, krylov.RESIDUAL, 1).astype(x.dtype)
    zero = 0 if x.size <= plans.MAX_NEWTON_PARAMETERS else eps  # where each method stops
    close = jnp.all(at_zero | (shortfall(x, step, cost, hessian_diagonal, start, eps, zero) <= 1))

    # Past the step the slope must turn, which it does not at an inflection.
    gain, noise = -inner(gradient, step), cost_noise(x, cost, hessian_diagonal, eps)
    beyond = objective.clip(x + jnp.where(gain > 0, overshoot(gain, noise), 0) * step)
    # An entry whose curvature is fading must rise ahead, and those with none must not fall.
    weak, reach = weakness(x, step, cost, hessian_diagonal, eps)
    weak, dead = weak & ~held & traits.fading, (hessian_diagonal == 0) & ~held
    weakest = weak & (jnp.arange(x.size) == jnp.argmax(weak * jnp.abs(step)))
    ahead = jnp.where(dead, 1e-3 * reach, jnp.where(weakest, 100 * reach * jnp.sign(step), 0))

    def probe(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, passed = carry
        point = lax.select_n(turn, beyond, x + ahead, x - ahead)
        found, slope = objective.value_and_grad(objective.clip(point))
        rises = ~(found <= cost + noise) if traits.fading or traits.jumps else ~(found < cost)
        turns = ~(gain > 0) | ~(inner(jnp.where(held, 0, slope), step) < 0) | (found > cost)
        return turn + 1, passed & jnp.where(turn == 0, turns, rises)

    passed = (
        close & definite & jnp.isfinite(cost + gradient.sum()) & ~jnp.any(dead & (gradient != 0))
    )
    probes = jnp.where(jnp.any(ahead), 3, 1)
    return x, lax.while_loop(lambda c: c[1] & (c[0] < probes), probe, (jnp.int32(0), passed))[1]


def no_lower_nearby(objective: Objective, x: Array, inverse: Array, start: Array) -> Array:
    """At a kink: the cost rises along each parameter, and along each axis of BFGS's model.

    The model's axes line up with the kinks, so they include the directions that run along them.
    """
    reach = jnp.maximum(jnp.abs(x), 1e-2 * jnp.max(jnp.maximum(jnp.abs(x), jnp.abs(start))))
    axes = jnp.linalg.eigh(inverse / reach[:, None] / reach)[1].T
    steps = jnp.vstack([axes, jnp.eye(x.size, dtype=x.dtype)]) * reach * 2 * digits(objective.eps)
    nearby = objective.along(
        lambda s: objective.value(objective.clip(x + s)), jnp.vstack([steps, -steps])
    )
    cost = objective.value(x)
    return (nearby.min() >= cost - cost_noise(x, cost, x * 0, objective.eps)) & (
        nearby.max() > cost
    )
