"""Makes a new program from an old one, with each operation still pointing at the user's line."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import source_info_util

from jaxgd.program.program import Op, Traced, trace


def retraced(function: Traced, replacement: Callable[..., list[Any]]) -> Traced:
    """`replacement` takes all the inputs of `function`'s program. Its data keeps its positions."""
    avals = [function.program.avals[slot] for slot in function.program.inputs]
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        program, closed_over, _ = trace(replacement, *shapes)
    return Traced((*function.data, *closed_over), program)


def at_line_of(op: Op) -> AbstractContextManager[None]:
    return source_info_util.user_context(op.source.traceback)
