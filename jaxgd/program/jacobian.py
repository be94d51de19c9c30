"""Directional derivatives of a traced function, in whichever mode of autodiff it supports."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.guards import guarded
from jaxgd.program.modes import modes_of
from jaxgd.program.program import Traced
from jaxgd.program.solvers import with_solvers_opened

UNROLLED = 8  # parameters; up to here, derivatives may be written out direction by direction
UNROLLED_FROM = 10**5  # numbers computed; for fewer, tracing each direction takes longer than all
MOST_UNROLLED = 400  # operations; a longer program would take too long to compile many times over
ROWS_AT_ONCE = 256  # of a Jacobian that is found a row at a time


def linearise(
    function: Traced, layout: Layout, x: Array, basis: Array = None, unrolls: bool = False
) -> tuple[Array, list[Array] | Array]:
    """The value at `x`, and its derivative along each row of `basis` or else each parameter.

    A few derivatives come as a list if the work is large, or if the caller `unrolls`.
    """
    function, leaves = with_solvers_opened(function, layout.size), layout.leaves(x)
    program, modes = function.program, modes_of(function.program, len(leaves))
    directions = np.eye(x.size, dtype=x.dtype) if basis is None else basis

    def value(x: Array) -> Array:
        return function(*layout.leaves(x))[0]

    def each(derivative: Callable[[Array], Array], vectors: Array) -> Array:
        return jax.vmap(derivative)(vectors) if modes.vmaps else lax.map(derivative, vectors)

    if not modes.forward:
        result, pull_back = jax.vjp(value, x)
        if modes.reverse_twice:  # the pull-back is linear, so its own pull-back pushes forward
            _, push_forward = jax.vjp(pull_back, jnp.zeros_like(result))
            return result, each(lambda v: push_forward((v,))[0], directions)

        def row(index: Array) -> Array:
            picked = jnp.arange(result.size).reshape(result.shape) == index
            return directions @ pull_back(picked.astype(result.dtype))[0]

        at_once = min(ROWS_AT_ONCE, result.size) if modes.vmaps else None
        rows = lax.map(row, jnp.arange(result.size), batch_size=at_once)
        return result, rows.T.reshape(-1, *result.shape)

    def push(direction: Array) -> Array:
        return jax.jvp(lambda *a: guarded(function, a)[0], leaves, layout.leaves(direction))[1]

    is_worth_it = unrolls or program.work >= UNROLLED_FROM
    if not (is_worth_it and x.size <= UNROLLED and program.operations <= MOST_UNROLLED):
        return value(x), each(push, directions)
    if basis is not None or x.size != len(leaves):
        return value(x), list(map(push, directions))

    def column(i: int) -> Array:
        """Of one parameter alone, so that JAX drops the terms that do not hold it."""

        def of_one(leaf: Array) -> Array:
            return guarded(function, [*leaves[:i], leaf, *leaves[i + 1 :]])[0]

        return jax.jvp(of_one, (leaves[i],), (jnp.ones_like(leaves[i]),))[1]

    return value(x), [column(i) for i in range(x.size)]
