"""A feasible point near a given one, for a constrained run that has run out of steps."""

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.linear import diagonal, product, scaled_solver, times
from jaxgd.methods.slopes import sizes_of
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import fori_loop

ROUNDS = 8  # each doubles the digits, unless it meets a new row or bound


def projected(objective: Objective, x: Array) -> Array:
    """By Gauss-Newton steps of least length. A row or bound that is once crossed stays met."""
    feasible, room = objective.feasible, sizes_of(objective, x, abs(x).max()) ** 2

    def correct(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, is_pressed, room = carry
        values, jacobian = feasible.jacobian(x)
        is_pressed |= feasible.violations(values) > 0
        jacobian = jnp.where(is_pressed[:, None], jacobian, 0)
        gram = product(jacobian * room, jacobian.T)
        solve, _ = scaled_solver(gram, diagonal(gram) == 0, objective.eps**0.75)
        gaps = jnp.where(is_pressed, feasible.nearest_limits(values) - values, 0)
        free = (x + room * times(jacobian.T, solve(gaps))).astype(x.dtype)
        return objective.clip(free), is_pressed, room * (objective.clip(free) == free)

    return fori_loop(ROUNDS, correct, (x, np.zeros(feasible.size, bool), room))[0]
