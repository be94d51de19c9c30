"""Choices under a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.problem.arrays import Array


def either(test: Array, yes: Any, no: Any) -> Any:
    """`jnp.where` on two pytrees. A vector of tests goes with their leading axis."""

    def chosen(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(test, range(jnp.ndim(test), jnp.ndim(a))), a, b)

    return jax.tree.map(chosen, yes, no)


def once_if(test: Array, function: Callable[[Any], Any], value: Any) -> Any:
    """`function(value)` if `test`, else `value`, as a loop of at most one turn.

    `lax.cond` would copy a large value, and under vmap would always call the function.
    """
    return lax.while_loop(lambda c: c[0], lambda c: (False, function(c[1])), (test, value))[1]
