"""The compile cache. It is bounded, and its keys hold programs and shapes, never data."""

import functools
from collections.abc import Callable
from typing import Any

import jax

MAX_COMPILED = 256  # about 60 different costs; an executable takes a few megabytes

FAST = (("xla_cpu_prefer_vector_width", 512),)  # XLA stops at 256 bits unless asked
QUICK = (("xla_backend_optimization_level", 0),)  # halves the compile of what runs only briefly
NESTED = ()  # a jit inside the user's own jit may have no options


def run_compiled(
    function: Callable[..., Any],
    *arguments: Any,
    home: jax.sharding.Sharding | None = None,
    options: tuple[tuple[str, Any], ...] = FAST,
    **static: Any,
) -> Any:
    """`function(*arguments, **static)` under `jax.jit`, with its results placed on `home`.

    `function` must be defined at the top of a module, since it is part of the key.
    """
    leaves, treedef = jax.tree.flatten(arguments)
    return _jitted(function, treedef, home, options, tuple(static.items()))(*leaves)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _jitted(
    function: Callable[..., Any],
    treedef: Any,
    home: jax.sharding.Sharding | None,
    options: tuple[tuple[str, Any], ...],
    static: tuple[tuple[str, Any], ...],
) -> Callable[..., Any]:
    def on_leaves(*leaves: Any) -> Any:
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return function(*treedef.unflatten(leaves), **dict(static))

    on_leaves.__name__ = function.__name__
    return jax.jit(on_leaves, out_shardings=home, compiler_options=dict(options) or None)
