"""Newton's method on a cost whose corners are rounded, ever less: an interior-point method.

The minima of the rounded costs form a path that ends at the true minimum. Once two in a row agree
to the tolerance, that is the proof of convergence, and it needs no gradient at the kink itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods import newton
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import generic
from jaxgd.problem.objective import Objective
from jaxgd.problem.smoothing import corner_offsets, smoothed
from jaxgd.runtime.control import either, is_tracing
from jaxgd.verdict.tolerances import digits

FIRST_WIDTH = 0.1  # of the typical distance from a corner
SHRINK = 0.1
CENTRED = 0.02  # the most that a Newton step may move any argument, in its corner's own scale
PATIENCE = 40  # steps for one width


class Memory(NamedTuple):
    newton: newton.Memory
    widths: Array
    previous: Array  # the minimum at the last width
    cost: Array  # there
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
        xp, (cost, gradient) = namespace(x), objective.value_and_grad(x)
        reach = xp.fmin(abs(cost / gradient) / x.size, xp.maximum(abs(x).max(), 1))
        beside = objective.clip(x + (reach * generic(x)).astype(x.dtype))
        typical, zero = _on_corners(objective, _typical_offsets, x, beside), np.int32(0)
        widths = FIRST_WIDTH * xp.where(typical > 0, typical, 1)
        inner = newton.Newton().init(objective, x).memory
        return State(x, memory=Memory(inner, widths, x, cost, abs(x), zero, zero, zero > 0))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        x, old, xp = state.x, state.memory, namespace(state.x)
        rounded = smoothed(objective, old.widths)
        new, _, direction = newton.advance(rounded, State(x, memory=old.newton))
        target = objective.clip(x + direction)
        centred = _on_corners(objective, _largest_move, x, target, old.widths) <= CENTRED

        largest, drift = xp.maximum(old.largest, abs(new.x)), new.x - old.previous
        share = digits(objective.eps)
        allowed = share * xp.maximum(abs(new.x), share**0.5 * largest)
        close = (xp.maximum(abs(drift), abs(direction)) <= allowed).all()
        proved = old.proved | (centred & close & (old.level > 0))
        # A small cost, such as the error of a minimax fit, may settle later than the parameters.
        cost = objective.value(x)
        is_settled = proved & centred & (abs(cost - old.cost) <= share * SHRINK * abs(cost))
        # The path is nearly straight in the width, which tells where the next minimum lies.
        ahead = objective.clip(new.x + SHRINK * drift * (old.level > 0))

        stays = old._replace(newton=new.memory, idle=old.idle + 1)
        widths = old.widths * SHRINK
        counts = old.level + 1, old.idle * 0
        narrows = Memory(new.memory, widths, new.x, cost, largest, *counts, proved)
        x_next, memory = either(centred, (ahead, narrows), (new.x, stays))
        is_spent = SHRINK**memory.level < objective.eps
        done = is_settled | is_spent | (memory.idle >= PATIENCE) | ~xp.isfinite(direction).all()
        return State(x_next, done, memory), cost

    def has_proof(self, state: State) -> Array:
        return state.memory.proved


def _on_corners(objective: Objective, function: Callable[..., Array], *arguments: Array) -> Array:
    """These are no sums over rows, so under a trace they go past the objective's evaluator."""
    if is_tracing():
        return function(objective, *arguments)
    return objective.fetch(function, *arguments)


def _typical_offsets(objective: Objective, x: Array, beside: Array) -> Array:
    pairs = zip(corner_offsets(objective, x), corner_offsets(objective, beside))
    return jnp.stack([jnp.fmax(jnp.abs(u).mean(), jnp.abs(v).mean()) for u, v in pairs])


def _largest_move(objective: Objective, x: Array, target: Array, widths: Array) -> Array:
    pairs = zip(corner_offsets(objective, x), corner_offsets(objective, target), widths)
    return jnp.stack([jnp.max(jnp.abs(v - u) / jnp.sqrt(u * u + w * w)) for u, v, w in pairs]).max()
