"""The compile cache. It is bounded, and its keys hold programs and shapes, never data."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxgd.program.program import Program, trace, usual_promotion, without_repeats
from jaxgd.runtime.forks import refuse_if_forked

MAX_COMPILED = 128  # about 60 different costs; an executable takes a few megabytes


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
    with jax.disable_jit(False):  # the cost is traced anyway, and a loop's idle steps would crawl
        return _jitted(function, treedef, sharding, options, tuple(static.items()))(*leaves)


def replayed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` under a trace, from a program that is traced only once.

    Reverse-mode autodiff takes ten times as long as replaying what it gave.
    """
    leaves, treedef = jax.tree.flatten(arguments)
    program, constants, results = _traced(function, treedef, tuple(map(shape_of, leaves)))
    return results.unflatten(program(*leaves, *constants))


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _traced(
    function: Callable[..., Any], treedef: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> tuple[Program, list[Any], Any]:
    with usual_promotion():
        program, constants, results = trace(lambda *a: function(*treedef.unflatten(a)), *shapes)
    return without_repeats(program), copy.deepcopy(constants), jax.tree.structure(results)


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
