"""Loops and branches that are Python's own on NumPy arrays, and JAX's under a trace.

With these and `namespace`, a method is written once and runs either way.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgd.inputs.arrays import Array

with jax.core.eval_context():
    _NOT_TRACING = core.get_opaque_trace_state()


def is_tracing() -> bool:
    return core.get_opaque_trace_state() != _NOT_TRACING


def while_loop(test: Callable[[Any], Array], body: Callable[[Any], Any], value: Any) -> Any:
    if is_tracing():
        return lax.while_loop(test, body, value)
    while test(value):
        value = body(value)
    return value


def fori_loop(count: Array, body: Callable[[Array, Any], Any], value: Any) -> Any:
    if is_tracing():
        return lax.fori_loop(0, count, body, value)
    for index in range(count):
        value = body(index, value)
    return value


def either(test: Array, yes: Any, no: Any) -> Any:
    """`where` on two pytrees. A vector of tests goes with their leading axis."""
    if isinstance(test, bool | np.bool_):
        return yes if test else no

    def chosen(a: Array, b: Array) -> Array:
        xp = jnp if is_tracing() else np
        return xp.where(xp.expand_dims(test, tuple(range(np.ndim(test), np.ndim(a)))), a, b)

    return jax.tree.map(chosen, yes, no)


def once_if(test: Array, function: Callable[[Any], Any], value: Any) -> Any:
    """`function(value)` if `test`, else `value`, as a loop of at most one turn.

    `lax.cond` would copy a large value, and under vmap would always call the function.
    """
    return while_loop(lambda c: c[0], lambda c: (False, function(c[1])), (test, value))[1]


def with_entry(array: Array, index: Any, value: Array) -> Array:
    """A copy of `array` with `array[index] = value`."""
    if is_tracing():
        return jnp.asarray(array).at[index].set(value)
    changed = np.array(array)
    changed[index] = value
    return changed
