"""Directional derivatives of a traced function, in whichever mode of autodiff it supports."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.guards import guarded
from jaxgd.program.program import Traced
from jaxgd.program.traits import traits_of

UNROLLED = 8  # parameters; up to here, derivatives are written out direction by direction


def linearise(
    function: Traced, layout: Layout, x: Array, basis: Array = None
) -> tuple[Array, list[Array] | Array]:
    """The value at `x`, and its derivative along each row of `basis` or else each parameter."""

    def value(x: Array) -> Array:
        return function(*layout.leaves(x))[0]

    directions = np.eye(x.size, dtype=x.dtype) if basis is None else basis
    leaves = layout.leaves(x)
    if traits_of(function.program, len(leaves)).reverse_only:
        result, pull_back = jax.vjp(value, x)
        transposed = jax.linear_transpose(lambda r: pull_back(r)[0], result)
        return result, jax.vmap(lambda v: transposed(v)[0])(directions)
    if basis is None and x.size == len(leaves) <= UNROLLED:
        # One parameter at a time, so that JAX drops the terms that do not hold it.
        def column(i: int) -> Array:
            def of_one(leaf: Array) -> Array:
                return guarded(function, [*leaves[:i], leaf, *leaves[i + 1 :]])[0]

            return jax.jvp(of_one, (leaves[i],), (jnp.ones_like(leaves[i]),))[1]

        return value(x), [column(i) for i in range(x.size)]

    def push(direction: Array) -> Array:
        return jax.jvp(lambda *a: guarded(function, a)[0], leaves, layout.leaves(direction))[1]

    is_few = x.size <= UNROLLED
    return value(x), list(map(push, directions)) if is_few else jax.vmap(push)(directions)
