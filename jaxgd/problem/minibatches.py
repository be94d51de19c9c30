"""Shuffled batches of rows, each of which estimates the whole cost without bias."""

import functools
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd.errors import InputError, NotFiniteError
from jaxgd.inputs.arrays import Array, first_not_finite
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.program.batches.sampling import linear_sums, on_a_batch, row_sums
from jaxgd.program.program import Traced
from jaxgd.program.traits import traits_of
from jaxgd.runtime import devices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minibatches:
    """`objective` estimates the cost from `size` of the `rows`, named at `position` in its data.

    `unread` are the positions of the arguments that the cost does not read, such as a test set.
    """

    objective: Objective
    position: int = jax.tree.static()
    rows: int = jax.tree.static()
    size: int = jax.tree.static()
    unread: tuple[int, ...] = jax.tree.static()

    def on(self, indices: Array) -> Objective:
        return self.objective.with_data({self.position: indices})

    def of(self, function: Traced, key_position: int | None = None) -> "Minibatches":
        """The same batches for another function of the parameters, such as an accuracy.

        Its means over the rows become the batch's, and its sums are scaled up to all rows.
        """
        program, leaves = function.program, len(self.objective.layout.shapes)
        unread = {program.inputs[leaves + i] for i in self.unread}
        by_rows = {s for s in program.inputs[leaves:] if program.avals[s].shape[:1] == (self.rows,)}
        held_out = program.downstream(unread) - program.downstream(by_rows - unread)
        sums = [s for s in row_sums(program, leaves, self.rows) if s.op.outputs[0] not in held_out]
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
    _refuse_not_finite(problem)
    program = whole.function.program
    read = {slot for op in program.ops for slot in op.inputs}
    slots = program.inputs[len(whole.layout.shapes) :][: len(arguments.arrays)]
    unread = tuple(i for i, slot in enumerate(slots) if slot not in read)
    return Minibatches(_on(whole, batch), len(whole.function.data), rows, size, unread)


def _refuse_not_finite(problem: Problem) -> None:
    """A missing value would spoil only the batch that holds it, perhaps many steps on."""
    for name, array in zip(problem.trace.data_names, problem.trace.function.data):
        if np.ndim(array) and (where := first_not_finite(array)):
            if all(np.isfinite(a).all() for a in problem.objective.value_and_grad(problem.start)):
                return
            raise NotFiniteError(
                f"At the start, the cost or its gradient is not finite: {name} has {array[where]} "
                f"in row {where[0]}. Drop or fill the missing values."
            )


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
