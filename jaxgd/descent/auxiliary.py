"""What else a cost returns, with `has_aux=True`. It is computed from each chunk's record."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.descent.draws import Draws, Keyed, Stochastic
from jaxgd.errors import CostError
from jaxgd.inputs.arrays import Array
from jaxgd.inputs.data import argument_names, as_tuple
from jaxgd.problem.minibatches import Minibatches
from jaxgd.problem.objective import BATCH_NUMBERS, Objective
from jaxgd.program.tracing import trace_user
from jaxgd.results import trees
from jaxgd.runtime import devices
from jaxgd.runtime.run import run

PIECES = (512, 64, 8, 1)  # steps to one call; few sizes, since each may be compiled


def part(cost: Callable[..., Any], index: int) -> Callable[..., Any]:
    """The value, or the auxiliary output, of a cost that returns both."""

    def one(*arguments: Any) -> Any:
        pair = cost(*arguments)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CostError("With has_aux=True, the cost must return a pair: (value, aux).")
        return pair[index]

    return functools.update_wrapper(one, cost, (), ())  # so that messages find its arguments' names


class Auxiliary:
    """Its values come as rows of `dtype`, which has a field for each leaf."""

    def __init__(
        self, cost: Callable[..., Any], args: Any, reference: Any, whole: Objective, seed: int
    ) -> None:
        def leaves(*arguments: Any) -> list[Array]:
            names, parts, self._treedef = trees.flatten(part(cost, 1)(*arguments), root="aux")
            if text := [name for name, leaf in zip(names, parts) if isinstance(leaf, str)]:
                raise CostError(f"{text[0]} is text, but aux may hold only numbers and arrays.")
            return list(map(jnp.asarray, parts))

        args = as_tuple(args)
        trace = trace_user(leaves, whole.layout, args, argument_names(cost, len(args)), "cost")
        function = devices.place(trace.function, whole.sharding)
        self._whole = replace(whole, function=function, formula=None)
        self._stepped: Any = self._whole
        self._draws, program = None, function.program
        if isinstance(reference, Stochastic):
            position = cost.position_in(self._whole) if isinstance(cost, Keyed) else None
            source: Any = reference.source
            source = (
                source.of(function, position) if isinstance(source, Minibatches) else self._whole
            )
            self._stepped = Stochastic(source, position)
            self._draws, program = (
                Draws(self._stepped, seed),
                self._stepped.objective.function.program,
            )
        self.dtype = _row_type(program)
        self._most = max(BATCH_NUMBERS // max(program.largest(range(len(program.avals))), 1), 1)

    def along(self, first: int, xs: np.ndarray) -> np.ndarray:
        """A row for each of the steps from `first`, which began at `xs`."""
        rows, done = np.empty(len(xs), self.dtype), 0
        while done < len(xs):
            count = next(n for n in PIECES if n <= min(len(xs) - done, self._most))
            draws = self._draws and self._draws.for_steps(first + done, count, count)
            values = run(_at_each, self._stepped, xs[done : done + count], draws)
            for name, value in zip(self.dtype.names or (), values):
                rows[name][done : done + count] = value
            done += count
        return rows

    def tree(self, rows: np.ndarray) -> Any:
        return self._treedef.unflatten([rows[name] for name in rows.dtype.names or ()])

    def at(self, x: np.ndarray) -> Any:
        """On all the data, with plain numbers for scalars."""
        values = run(_at, self._whole, x, None)
        return self._treedef.unflatten([value if value.ndim else value.item() for value in values])


def _row_type(program: Any) -> np.dtype:
    avals = [program.avals[slot] for slot in program.outputs]
    return np.dtype([(str(i), aval.dtype, aval.shape) for i, aval in enumerate(avals)])


def _at(stepped: Any, x: Array, draw: Any) -> list[Array]:
    objective = stepped if draw is None else stepped.on(draw)
    return objective.function(*objective.layout.leaves(x))


def _at_each(stepped: Any, xs: Array, draws: Any) -> list[Array]:
    return jax.vmap(lambda x, draw: _at(stepped, x, draw))(xs, draws)
