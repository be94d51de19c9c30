"""Forward-mode derivatives in which 0 times infinity is 0.

A model such as (x / t)**b at x = 0, or 1 / (1 + exp(x)) far out, has a value and a derivative, but
the chain rule passes through infinity on the way. Mending each operation, and not the final
derivative, keeps the terms that were finite.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.program.program import Op, Traced

SINGULAR = {"pow", "sqrt", "rsqrt", "cbrt", "log", "log1p", "exp", "div"}


@jax.custom_jvp
def _guard(value: Array) -> Array:
    return value


@_guard.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Drops a NaN, and an infinity where the value has faded. `lax` traces far quicker here."""
    (value,), (tangent,) = primals, tangents
    size, limits = lax.abs(value), jnp.finfo(value.dtype)
    number = limits.dtype.type
    has_faded = lax.bitwise_and(lax.gt(size, number(0)), lax.lt(size, number(limits.tiny**0.5)))
    ceiling = lax.select(has_faded, lax.full_like(size, limits.max), lax.full_like(size, jnp.inf))
    return value, lax.select(lax.le(lax.abs(tangent), ceiling), tangent, lax.full_like(value, 0))


def guarded(function: Traced, leaves: Sequence[Array]) -> list[Any]:
    """`function(*leaves)`, for `jax.jvp` and `jax.jacfwd`. It has no reverse mode."""

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        results = op(*inputs)
        is_singular = op.name in SINGULAR or (op.name == "integer_pow" and op.params["y"] < 0)
        if is_singular and jnp.issubdtype(results[0].dtype, jnp.floating):
            return [_guard(results[0])]
        return results

    return function.program.run([*leaves, *function.data], apply)
