"""Newton's method on a cost whose corners are rounded, ever less: an interior-point method.

The minima of the rounded costs form a path that ends at the true minimum. Once two in a row agree
to the tolerance, that is the proof of convergence, and it needs no gradient at the kink itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.methods import newton
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import generic
from jaxgd.problem.objective import Objective
from jaxgd.problem.smoothing import corner_offsets, smoothed
from jaxgd.runtime.control import either
from jaxgd.verdict.tolerances import digits

FIRST_WIDTH = 0.1  # of the typical distance from a corner
SHRINK = 0.1
CENTRED = 0.02  # the most that a Newton step may move any argument, in its corner's own scale
PATIENCE = 40  # steps for one width


class Memory(NamedTuple):
    newton: newton.Memory
    widths: Array
    previous: Array  # the minimum at the last width
    largest: Array  # each entry's size along the path, which is the scale of one that ends at zero
    level: Array
    idle: Array
    proved: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smoothing(Method):
    name = "Newton on rounded kinks"

    def init(self, objective: Objective, x: Array) -> State:
        # A start may lie on every corner at once, so look a natural step away as well.
        cost, gradient = objective.value_and_grad(x)
        reach = jnp.fmin(jnp.abs(cost / gradient) / x.size, jnp.maximum(jnp.abs(x).max(), 1))
        beside = objective.clip(x + (reach * generic(x)).astype(x.dtype))
        pairs = zip(corner_offsets(objective, x), corner_offsets(objective, beside))
        typical = jnp.stack([jnp.fmax(jnp.abs(u).mean(), jnp.abs(v).mean()) for u, v in pairs])
        widths, zero = FIRST_WIDTH * jnp.where(typical > 0, typical, 1), jnp.int32(0)
        inner = newton.Newton().init(objective, x).memory
        return State(x, memory=Memory(inner, widths, x, jnp.abs(x), zero, zero, zero > 0))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        x, old = state.x, state.memory
        rounded = smoothed(objective, old.widths)
        new, _, direction = newton.advance(rounded, State(x, memory=old.newton))

        pairs = zip(
            corner_offsets(objective, x), corner_offsets(objective, objective.clip(x + direction))
        )
        moves = [jnp.max(jnp.abs(v - u) / jnp.hypot(u, w)) for (u, v), w in zip(pairs, old.widths)]
        centred = jnp.max(jnp.stack(moves)) <= CENTRED

        largest, drift = jnp.maximum(old.largest, jnp.abs(new.x)), new.x - old.previous
        share = digits(objective.eps)
        allowed = share * jnp.maximum(jnp.abs(new.x), share**0.5 * largest)
        close = jnp.all(jnp.maximum(jnp.abs(drift), jnp.abs(direction)) <= allowed)
        proved = centred & close & (old.level > 0)
        # The path is nearly straight in the width, which tells where the next minimum lies.
        ahead = objective.clip(new.x + SHRINK * drift * (old.level > 0))

        stays = old._replace(newton=new.memory, idle=old.idle + 1)
        widths = old.widths * SHRINK
        narrows = Memory(new.memory, widths, new.x, largest, old.level + 1, old.idle * 0, proved)
        x_next, memory = either(centred, (ahead, narrows), (new.x, stays))
        is_spent = SHRINK**memory.level < objective.eps
        done = proved | is_spent | (memory.idle >= PATIENCE) | ~jnp.isfinite(direction).all()
        return State(x_next, done, memory), objective.value(x)

    def has_proof(self, state: State) -> Array:
        return state.memory.proved
