"""Shuffled batches of rows, each of which estimates the whole cost without bias."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.program.batches.sampling import linear_sums, on_a_batch, row_sums
from jaxgd.program.program import Traced
from jaxgd.program.traits import traits_of
from jaxgd.runtime import devices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minibatches:
    """`objective` estimates the cost from `size` of the `rows`, named at `position` in its data."""

    objective: Objective
    position: int = jax.tree.static()
    rows: int = jax.tree.static()
    size: int = jax.tree.static()

    def on(self, indices: Array) -> Objective:
        return self.objective.with_data({self.position: indices})

    def of(self, function: Traced, key_position: int | None = None) -> "Minibatches":
        """The same batches for another function of the parameters, such as an accuracy.

        Its means over the rows become the batch's, and its sums are scaled up to all rows.
        """
        sums = row_sums(function.program, len(self.objective.layout.shapes), self.rows)
        batch = on_a_batch(function, sums, self.rows, self.size, key_position)
        return replace(self, objective=_on(self.objective, batch), position=len(function.data))


def in_batches(problem: Problem, size: int, key_position: int | None = None) -> Minibatches:
    """`key_position` is that, in the data, of a random key that is new at each step."""
    whole, arguments = problem.objective, problem.trace.arguments
    if not any(getattr(leaf, "shape", ()) for leaf in (*arguments.arrays, *arguments.leaves)):
        raise InputError("batch_size needs rows to draw from. Pass the data in args=.")
    if not (sums := row_sums(whole.function.program, len(whole.layout.shapes))):
        raise InputError(
            "batch_size needs a cost that adds up over the rows of its data, with jnp.sum, "
            "jnp.mean or @, outside any loop. This one has no such sum, so no batch could stand "
            "for all the rows. Leave out batch_size."
        )
    rows = sums[0].rows
    size = min(size, rows)
    sums = linear_sums(whole.function.program, sums)
    batch = on_a_batch(whole.function, sums, rows, size, key_position)
    return Minibatches(_on(whole, batch), len(whole.function.data), rows, size)


def _on(objective: Objective, function: Traced) -> Objective:
    traits = traits_of(function.program, len(objective.layout.shapes))
    return replace(objective, function=devices.place(function, objective.sharding), traits=traits)


class Shuffler:
    """Row numbers for any steps: endless epochs, each a new shuffle that the seed decides."""

    def __init__(self, rows: int, size: int, seed: int) -> None:
        self.rows, self.size = rows, size
        self._epoch = functools.lru_cache(maxsize=1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(rows)
        )

    def indices(self, first: int, count: int, length: int) -> np.ndarray:
        """A batch for each of `count` steps from step `first`, padded to `length` steps."""
        stream = np.zeros(length * self.size, np.int32)
        filled, wanted = 0, count * self.size
        while filled < wanted:
            epoch, offset = divmod(first * self.size + filled, self.rows)
            part = self._epoch(epoch)[offset : offset + wanted - filled]
            stream[filled : filled + len(part)] = part
            filled += len(part)
        return stream.reshape(length, self.size)
