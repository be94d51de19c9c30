"""Shuffled batches of rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import Array
from jaxgd.problem.evaluator import Evaluator
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.program.tracing import scalar_cost, trace_user
from jaxgd.program.traits import traits_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minibatches:
    """The cost traced on one batch, and the whole arrays by their positions in its data."""

    objective: Objective
    arrays: dict[int, Array]
    rows: int = jax.tree.static()
    size: int = jax.tree.static()

    @property
    def evaluator(self) -> Evaluator:
        return self.objective.evaluator

    def for_loop(self) -> "Minibatches":
        return self

    def on(self, indices: Array) -> Objective:
        return self.objective.with_data(
            {i: jnp.asarray(a)[indices] for i, a in self.arrays.items()}
        )


def minibatches(problem: Problem, cost: Callable[..., Any], size: int) -> Minibatches:
    """Batches over the longest arrays in `args`. Shorter arguments are passed whole."""
    arguments, whole = problem.trace.arguments, problem.objective
    lengths = [len(array) if np.ndim(array) else 0 for array in arguments.arrays]
    rows = max(lengths, default=0)
    if not rows:
        raise InputError(
            "batch_size needs rows to draw from. Pass the data in args=, and use jax.numpy on it."
        )
    size = min(size, rows)
    arrays = {i: whole.function.data[i] for i, length in enumerate(lengths) if length == rows}
    args = arguments.build([a[:size] if i in arrays else a for i, a in enumerate(arguments.arrays)])
    try:
        trace = trace_user(
            scalar_cost(cost), whole.layout, args, ["args"] * len(args), "cost", True
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The cost does not run on a batch of {size} rows. Pass every array that has a row "
            f"for each observation in args=. {error}"
        ) from error
    traits = traits_of(trace.function.program, len(whole.layout.shapes))
    objective = replace(whole, function=trace.function, traits=traits)
    return Minibatches(objective.with_data(dict.fromkeys(arrays)), arrays, rows, size)


class Shuffler:
    """Row numbers for any steps: endless epochs, each a new shuffle that the seed decides."""

    def __init__(self, rows: int, size: int, seed: int) -> None:
        self.rows, self.size = rows, size
        self._epoch = functools.lru_cache(maxsize=1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(rows)
        )

    def indices(self, first: int, count: int, length: int) -> np.ndarray:
        """A batch for each of `count` steps from step `first`, padded to `length` steps."""
        stream = np.zeros(length * self.size, np.int32 if self.rows < 2**31 else np.int64)
        filled, wanted = 0, count * self.size
        while filled < wanted:
            epoch, offset = divmod(first * self.size + filled, self.rows)
            part = self._epoch(epoch)[offset : offset + wanted - filled]
            stream[filled : filled + len(part)] = part
            filled += len(part)
        return stream.reshape(length, self.size)
