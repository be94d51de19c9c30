"""A model's values, and whether that at one point depends on that point's x alone."""

import jax
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.chaining import output_of
from jaxgd.program.program import Traced, trace
from jaxgd.program.rows import plan_passes
from jaxgd.program.tracing import Trace
from jaxgd.runtime.run import run

PREDICTED_NUMBERS = 2**22  # in one call, which bounds its memory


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


def values_at_each(
    function: Traced, layout: Layout, vectors: np.ndarray, xs: dict[int, Array], members: np.ndarray
) -> np.ndarray:
    """At each of `vectors`, with the rows `members` of the stacked `xs`."""
    output = output_of(function)
    values = np.empty((len(vectors), *output.shape), output.dtype)
    at_once = max(PREDICTED_NUMBERS // max(output.size, 1), 1)
    for part in (slice(i, i + at_once) for i in range(0, len(values), at_once)):
        own = {position: array[members[part]] for position, array in xs.items()}
        values[part] = run(_predict, function, vectors[part], own, layout=layout)
    return values


def _predict(function: Traced, vectors: Array, own: dict[int, Array], layout: Layout) -> Array:
    def one(vector: Array, own: dict[int, Array]) -> Array:
        return function.with_data(own)(*layout.leaves(vector))[0]

    return jax.vmap(one)(vectors, own)


def uneven(start: np.ndarray) -> np.ndarray:
    """A point near the start, whose zeros and ones would hide much of what a model does."""
    shares = (0.1 + np.arange(start.size) * 0.618 % 1) / 8
    return (start + shares * (abs(start) + (start == 0))).astype(start.dtype)
