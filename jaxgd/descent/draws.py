"""What is random in each step: its rows of the data, and its key."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputTypeError
from jaxgd.inputs.arrays import Array
from jaxgd.problem.evaluator import Evaluator
from jaxgd.problem.minibatches import Minibatches, Shuffler
from jaxgd.problem.objective import Objective


class Draw(NamedTuple):
    rows: Array | None
    step: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stochastic:
    """Stands in for an `Objective` in the loop, and gives another for each step."""

    source: Objective | Minibatches
    key_position: int | None = jax.tree.static()  # in the data, if the cost reads a key

    @property
    def objective(self) -> Objective:
        return self.source.objective if isinstance(self.source, Minibatches) else self.source

    @property
    def evaluator(self) -> Evaluator:
        return self.objective.evaluator

    def with_objective(self, objective: Objective) -> "Stochastic":
        if isinstance(self.source, Minibatches):
            return replace(self, source=replace(self.source, objective=objective))
        return replace(self, source=objective)

    def for_loop(self) -> "Stochastic":
        return self

    def on(self, draw: Draw) -> Objective:
        source = self.source
        objective = source.on(draw.rows) if isinstance(source, Minibatches) else source
        if self.key_position is None:
            return objective
        key = jax.random.fold_in(objective.function.data[self.key_position], draw.step)
        return objective.with_data({self.key_position: key})


class Draws:
    """The draws of any steps, which the seed and the steps' numbers alone decide."""

    def __init__(self, stochastic: Stochastic, seed: int) -> None:
        source, self.size, self._shuffler = stochastic.source, 1, None
        if isinstance(source, Minibatches):
            self.size, self._shuffler = source.size, Shuffler(source.rows, source.size, seed)

    def for_steps(self, first: int, count: int, length: int) -> Draw:
        """For `count` steps from step `first`, padded to `length` steps."""
        rows = None if self._shuffler is None else self._shuffler.indices(first, count, length)
        return Draw(rows, np.arange(first, first + length).astype(np.uint32))


class Keyed:
    """`cost(params, *args, key=key)` as a function of the rest. It holds a key of its own."""

    def __init__(self, cost: Callable[..., Any], key: Any) -> None:
        is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        self._is_raw = getattr(key, "dtype", None) == np.uint32 and np.ndim(key) == 1
        if not (self._is_raw or (is_typed and not key.shape)):
            raise InputTypeError(
                f"key must be one JAX key, such as jax.random.key(0), not {key!r}."
            )
        typed = jax.random.wrap_key_data(key) if self._is_raw else key
        self.__wrapped__, self._key = cost, jax.random.split(typed)[1]

    def __call__(self, *arguments: Any) -> Any:
        key = jax.random.key_data(self._key) if self._is_raw else self._key
        return self.__wrapped__(*arguments, key=key)

    def position_in(self, objective: Objective) -> int | None:
        """Where its key lies in the data, unless the cost never reads it."""
        function, own = objective.function, jax.random.key_data(self._key)
        read = {slot for op in function.program.ops for slot in op.inputs}
        slots = function.program.inputs[len(objective.layout.shapes) :]
        for i, (slot, array) in enumerate(zip(slots, function.data)):
            is_alike = slot in read and getattr(array, "dtype", None) == self._key.dtype
            if is_alike and np.array_equal(jax.random.key_data(array), own):
                return i
        return None
