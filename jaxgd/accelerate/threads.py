"""Shares one compiled loop among the CPU's cores.

XLA has no parallel loop. But whenever more than eight operations are ready, its runtime hands the
later half to another thread, provided that they share no memory, temporary or not. So each thread
gets a loop of its own, with all its arrays in its state, and five operations that start it. Should
XLA arrange things otherwise, the loops run one after another, to the same result.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.accelerate.blocking import Blocking
from jaxgd.accelerate.fusion import kernel, sealed
from jaxgd.accelerate.kernels import IS_OLD_XLA
from jaxgd.inputs.arrays import Array

MOST_IN_TURN = 8  # operations that the runtime leaves to one thread


class _Share(NamedTuple):
    """One thread's state. Each of the five fields is started by one operation."""

    has_more: Array
    is_live: Array
    index: Array
    last: Array
    arrays: list[Array]


def is_crowded(arrays: int) -> bool:
    """Whether XLA would give up a kernel whose turns write so many, unless only one reads the data.

    It would take them for heavy, by the size of the data, and start threads on every turn.
    """
    return not IS_OLD_XLA and arrays + 2 > MOST_IN_TURN


def shared_loop(
    turn: Callable[[Any, Array, list[Array]], tuple[list[Array], list[Array]]],
    shared: Any,
    turns: int,
    sums: list[jax.ShapeDtypeStruct],
    fills: list[Array],
    scratch: list[jax.ShapeDtypeStruct],
    how: Blocking,
) -> list[list[Array]]:
    """Each thread's sums, after `sums, scratch = turn(shared, index, sums)` for its indices.

    The sums start full of `fills`. `scratch` is every other array that a turn writes.
    """
    run: Any = kernel if how.is_kernel else operator.call

    def filled(fills: list[Array]) -> list[Array]:
        return [jnp.full(like.shape, fill) for like, fill in zip(sums + scratch, fills)]

    def alone(shared: Any, empty: list[Array]) -> list[Array]:
        return lax.fori_loop(0, np.int32(turns), lambda i, sums: turn(shared, i, sums)[0], empty)

    def one_share(shared: Any, start: _Share) -> _Share:
        def advance(own: _Share) -> _Share:
            index = lax.optimization_barrier(own.index + 1)  # which then needs no copy
            new, written = turn(shared, index, own.arrays[: len(sums)])
            has_more = own.is_live & (index < own.last)
            return own._replace(has_more=has_more, index=index, arrays=new + written)

        return lax.while_loop(lambda own: own.has_more, advance, start)

    def fork(shared: Any, seeds: list[Any]) -> tuple[Any, ...]:
        starts = [_Share(~a, ~b, -c, -d, sealed(filled, own)) for a, b, c, d, own in seeds]
        ends = [run(one_share, shared, start) for start in starts]
        # What is returned keeps its memory. No kernel can sort, so none swallows this call.
        return ends, shared, seeds, lax.sort(jnp.stack([end.index for end in ends]))

    if how.threads == 1:
        return [run(alone, shared, filled(fills))]
    fills = fills + [jnp.zeros((), like.dtype) for like in scratch]
    edges = [np.int32(turns * k // how.threads - 1) for k in range(how.threads + 1)]
    seeds = [(False, False, -first, -last, fills) for first, last in itertools.pairwise(edges)]
    ends, *_ = sealed(fork, shared, lax.optimization_barrier(seeds))
    return [end.arrays[: len(sums)] for end in ends]
