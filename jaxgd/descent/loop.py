"""The loop: a chunk of steps, as one `lax.scan` or, for a short run, straight from Python.

A compiled chunk has a fixed length, and `count` says how many of its steps to take, so a new number
of steps compiles nothing. Each step is the method's, on the gradient from `jax.value_and_grad`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.contract import Method, State
from jaxgd.problem.evaluator import Evaluator
from jaxgd.runtime.control import either, is_tracing, once_if, while_loop
from jaxgd.runtime.devices import OptionalSharding, split_batch


class Chunk(NamedTuple):
    """The state after `taken` steps, and the cost and the parameters before each of them."""

    state: State
    taken: Any
    costs: Array
    xs: Array


def init(objective: Any, method: Method, x: Array) -> State:
    state = method.init(objective, x)
    return jax.tree.map(jnp.asarray, state) if is_tracing() else state


def from_python(objective: Any, method: Method, state: State, count: int) -> Chunk:
    """Up to `count` steps on NumPy arrays."""
    costs: list[Array] = []
    xs: list[Array] = []
    with np.errstate(all="ignore"):
        while len(xs) < count and not state.done:
            xs.append(state.x)
            state, cost = method.step(objective, state)
            costs.append(cost)
    return Chunk(state, len(xs), np.array(costs, float), np.array(xs))


def chunk(
    objective: Any,
    method: Method,
    state: State,
    count: Array,
    draws: Any,
    length: int,
) -> Chunk:
    """Up to `count` steps. `draws`, if any, holds what is random in each: its rows, or its key."""
    objective = objective.for_loop()

    def step(state: State, draw: Any) -> tuple[State, Array]:
        return method.step(objective if draw is None else objective.on(draw), state)

    return _scan(step, method.adaptive, state, count, draws, length, objective.evaluator)


def chunks(
    objective: Any,
    methods: Method,
    states: State,
    counts: Array,
    length: int,
    over: OptionalSharding,
) -> Chunk:
    """The same for many runs at once. All but `objective` have a leading axis of runs."""

    def part(objective: Any, runs: tuple[Method, State, Array]) -> Chunk:
        objective, (methods, states, counts) = objective.for_loop(), runs

        def step(states: State, _: None) -> tuple[State, Array]:
            return jax.vmap(lambda method, state: method.step(objective, state))(methods, states)

        end = _scan(step, methods.adaptive, states, counts, None, length, objective.evaluator)
        xs = end.xs.reshape(-1, len(counts)).T.reshape(len(counts), length, -1)
        return end._replace(costs=end.costs.T, xs=xs)

    return split_batch(part, over)(objective, (methods, states, counts))


def _scan(
    step: Callable[[State, Any], tuple[State, Array]],
    may_finish: bool,
    state: State,
    count: Array,
    draws: Any,
    length: int,
    evaluator: Evaluator,
) -> Chunk:
    def body(carry: tuple[State, Array], draw: Any) -> tuple[Any, tuple[Array, Array]]:
        state, taken = carry
        live = (taken < count) & ~state.done if may_finish else taken < count

        def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
            new, cost = step(carry[0], draw)
            if live.ndim:  # only some of the runs move
                new = either(live, new, carry[0])
            return new, cost.astype(float)

        idle = state, jnp.zeros(live.shape)
        if may_finish:
            new, cost = once_if(live.any(), advance, idle)
        else:  # a little quicker, for the steps that take nanoseconds
            new, cost = lax.cond(live.any(), advance, lambda same: same, idle)
        # With the runs last, and transposed beforehand, XLA stores the record far faster.
        x = lax.optimization_barrier(state.x.T) if live.ndim else state.x
        return (new, taken + live), (cost, x)

    scan = functools.partial(lax.scan, body, (state, jnp.zeros_like(count)), draws, length)
    (state, taken), (costs, xs) = evaluator.loop(scan)
    return Chunk(state, taken, costs, xs)


def until_done(objective: Any, method: Method, state: State, limit: Array) -> tuple[State, Array]:
    """The same steps with no record, for use inside other compiled code. Also gives their count."""

    def unfinished(carry: tuple[State, Array]) -> Array:
        return namespace(carry[1]).logical_not(carry[0].done) & (carry[1] < limit)

    def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
        return method.step(objective, carry[0])[0], carry[1] + 1

    return while_loop(unfinished, advance, (state, np.int32(0)))
