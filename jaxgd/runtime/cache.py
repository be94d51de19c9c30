"""The compile cache. It is bounded, and its keys hold programs and shapes, never data."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxgd.program.program import usual_promotion
from jaxgd.runtime.forks import refuse_if_forked

MAX_COMPILED = 256  # about 60 different costs; an executable takes a few megabytes


def run_compiled(
    function: Callable[..., Any],
    *arguments: Any,
    sharding: jax.sharding.Sharding | None = None,
    options: tuple[tuple[str, Any], ...] = (),
    **static: Any,
) -> Any:
    """`function(*arguments, **static)` under `jax.jit`, with its results placed on `sharding`.

    `function` must be defined at the top of a module, since it is part of the key.
    """
    refuse_if_forked()
    leaves, treedef = jax.tree.flatten(arguments)
    return _jitted(function, treedef, sharding, options, tuple(static.items()))(*leaves)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _jitted(
    function: Callable[..., Any],
    treedef: Any,
    sharding: jax.sharding.Sharding | None,
    options: tuple[tuple[str, Any], ...],
    static: tuple[tuple[str, Any], ...],
) -> Callable[..., Any]:
    def on_leaves(*leaves: Any) -> Any:
        precision = None if jax.default_backend() == "cpu" else "highest"
        with jax.default_matmul_precision(precision), usual_promotion():
            return function(*treedef.unflatten(leaves), **dict(static))

    on_leaves.__name__ = function.__name__
    return jax.jit(on_leaves, out_shardings=sharding, compiler_options=dict(options) or None)
