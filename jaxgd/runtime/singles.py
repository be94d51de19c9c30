"""Compiles by itself an operation that NumPy has no rule for, such as a Cholesky factorisation.

That takes a tenth of the time of a whole program, and serves each derivative that holds it too.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.program.program import Op, Program, Traced
from jaxgd.runtime.cache import run_compiled


def alone(op: Op, program: Program) -> Program:
    """A program of just `op`, which is equal to any other of the same operation and shapes."""
    avals = tuple(program.avals[slot] for slot in (*op.inputs, *op.outputs))
    slots = tuple(range(len(avals)))
    inputs, outputs = slots[: len(op.inputs)], slots[len(op.inputs) :]
    return Program(avals, inputs, {}, (op._replace(inputs=inputs, outputs=outputs),), outputs)


def compiled(single: Program) -> Callable[..., Any]:
    """With NumPy's arrays for results, but for random keys."""

    def call(*inputs: Any) -> Any:
        results = run_compiled(Traced.__call__, Traced(inputs, single))
        results = [r if _is_key(r) else np.asarray(r)[()] for r in results]
        return results if single.ops[0].primitive.multiple_results else results[0]

    return call


def _is_key(array: Any) -> bool:
    return not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool
