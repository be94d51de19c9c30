"""What the passes over a program share: tracing it again, and reading what its data decides."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxgd.program.program import Op, Traced, trace, upstream, usual_promotion
from jaxgd.runtime.run import run

# These only move entries about, so what holds of their inputs' entries holds of their outputs'.
MOVING = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "rev", "pad"),
    *("select_n", "gather", "dynamic_slice", "copy", "split", "stack", "unstack", "tile"),
}


def retraced(function: Traced, replacement: Callable[..., list[Any]], *more: Any) -> Traced:
    """`replacement` takes all the inputs of `function`'s program, and then `more` data.

    The data keeps its positions.
    """
    shapes = [shape_of_aval(function.program.avals[slot]) for slot in function.program.inputs]
    with usual_promotion():
        program, closed_over, _ = trace(replacement, *shapes, *more)
    return Traced((*function.data, *more, *map(as_data, closed_over)), program)


def as_data(constant: Any) -> Any:
    """What a trace closed over, without JAX's wrappers around NumPy's arrays."""
    return constant if isinstance(constant, jax.Array) else np.asarray(constant)


def shape_of_aval(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def at_line_of(op: Op) -> AbstractContextManager[None]:
    """What is traced within it points at the same line of the user's code as `op` does."""
    return source_info_util.user_context(op.source.traceback)


def fixed_values(function: Traced, slots: Iterable[int]) -> dict[int, np.ndarray]:
    """What some slots hold, which the parameters do not reach. The data must be concrete."""
    program = function.program
    inputs = program.inputs[len(program.inputs) - len(function.data) :]
    given = program.literals | dict(zip(inputs, function.data))
    found = {slot: np.asarray(given[slot]) for slot in slots if slot in given}
    if rest := tuple(dict.fromkeys(slot for slot in slots if slot not in given)):
        ops = tuple(op for op in upstream(program.ops, rest) if op.outputs)
        part = without_unread(
            Traced(function.data, replace(program, inputs=inputs, ops=ops, outputs=rest))
        )
        with jax.core.eval_context():  # the data is concrete, even under the user's jit
            found |= zip(rest, run(Traced.__call__, part))
    return found


def without_unread(function: Traced, kept: int = 0) -> Traced:
    """The function without the data that it never reads, but for the first `kept` arrays."""
    program = function.program
    read = {slot for op in program.ops for slot in op.inputs}.union(program.outputs)
    first = len(program.inputs) - len(function.data)
    wanted = [i for i, slot in enumerate(program.inputs) if i < first + kept or slot in read]
    program = replace(program, inputs=tuple(program.inputs[i] for i in wanted))
    return Traced(tuple(function.data[i - first] for i in wanted[first:]), program)
