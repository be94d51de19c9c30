"""Whether a model's value at one point depends on that point's x alone."""

import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.program import Traced, trace
from jaxgd.program.rows import plan_passes
from jaxgd.program.tracing import Trace
from jaxgd.runtime.run import run


def is_pointwise(one: Trace, points: int, other: Trace) -> bool:
    """Proved from a model's trace on so many `points`, and its trace on some `other` number.

    `x - x.mean()` and `cumsum(x)` show in the first, and `x / len(x)` in how the two differ.
    """
    if not (one.arguments.is_traced and other.arguments.is_traced) or _constants(one) != _constants(
        other
    ):
        return False
    program = one.function.program
    summed, *_ = trace(lambda *inputs: program(*inputs)[0].sum(), *program.input_shapes())
    passes = plan_passes(summed, points)
    if passes is None or sum(len(one.reductions) for one in passes) != 1:
        return False
    on_whole = (op for one in passes for op in one.before)
    slots = (slot for op in on_whole for slot in (*op.inputs, *op.outputs))
    return not any(points in summed.avals[slot].shape for slot in slots)


def _constants(traced: Trace) -> list[bytes]:
    closed_over = traced.function.data[len(traced.arguments.arrays) :]
    literals = traced.function.program.literals.values()
    return [np.asarray(value).tobytes() for value in (*literals, *closed_over)]


def values_of(function: Traced, layout: Layout, vector: np.ndarray) -> np.ndarray:
    """The first output of a function of the parameters' leaves."""
    return np.array(run(_first_output, function, layout.leaves(vector)))


def _first_output(function: Traced, leaves: list[Array]) -> Array:
    return function(*leaves)[0]
