"""Scales and solves for a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import inner
from jaxgd.runtime.control import either, fori_loop, while_loop

SCALING_ROUNDS = 8

Product = Callable[[Array], Array]


def signs(index: Array, like: Array) -> Array:
    """A fixed pseudo-random vector of +1 and -1, from a multiplicative hash: no seed, no cost."""
    xp, word = namespace(like), np.uint32
    bits = (xp.arange(like.size, dtype=word) + word(1)) * word(0x9E3779B1)
    bits += xp.asarray(index, word) * word(0x632BE5AB)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> word(15))) * word(multiplier)
    return (bits >> word(31)).astype(like.dtype) * 2 - 1


def equilibrate(times: Product, like: Array) -> Array:
    """A diagonal under which the matrix's rows are about equally long, whatever the units."""
    xp = namespace(like)

    def refine(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        diagonal, seen = carry
        unit = 1 / xp.sqrt(diagonal)
        row = xp.square(unit * times(unit * signs(index, like)))
        # The first probes find the order of magnitude. Later ones are averaged, since a single
        # probe may cancel by chance.
        averaged = xp.sqrt(1 + (row - 1) / xp.asarray(index, row.dtype)).clip(0.5)
        factor = either(index == 0, xp.sqrt(row), either(index == 1, row**0.25, averaged))
        usable = (row > 0) & xp.isfinite(row)
        return xp.where(usable, diagonal * factor, diagonal), seen | usable

    start = xp.ones_like(like), xp.zeros(like.shape, bool)
    diagonal, seen = fori_loop(SCALING_ROUNDS, refine, start)
    return xp.where(seen, diagonal, 0)


def iteration_limit(size: int) -> int:
    """Rounding spoils the promise of `size` iterations, but seldom by more than this."""
    return min(2000 + 2 * size, 50_000)


class Iterate(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    squared: Array  # the residual's length, in the preconditioner's measure
    stopped: Array  # by curvature that is not positive, or by the radius, ahead of `direction`
    count: Array


def conjugate_gradients(
    times: Product,
    b: Array,
    precondition: Product,
    accuracy: Array,
    is_too_far: Callable[[Array], Array],
    limit: int | None = None,
) -> Iterate:
    """Solve until the residual is the share `accuracy` of `b`, unless stopped on the way."""
    first = precondition(b)
    squared, limit = inner(b, first), limit or iteration_limit(b.size)
    enough = accuracy**2 * squared

    def iterate(old: Iterate) -> Iterate:
        image = times(old.direction)
        bend = inner(old.direction, image)
        ahead = old.solution + old.squared / bend * old.direction
        stopped = ~(bend > 0) | is_too_far(ahead)
        residual = old.residual - old.squared / bend * image
        scaled = precondition(residual)
        squared = inner(residual, scaled)
        turned = scaled + squared / old.squared * old.direction
        solution, direction = either(stopped, (old.solution, old.direction), (ahead, turned))
        return Iterate(solution, residual, direction, squared, stopped, old.count + 1)

    def unsolved(now: Iterate) -> Array:
        return (now.squared > enough) & ~now.stopped & (now.count < limit)

    return while_loop(unsolved, iterate, Iterate(b * 0, b, first, squared, np.False_, np.int32(0)))
