"""Data sets that one traced program serves, with their own arrays stacked."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.errors import JaxgdError
from jaxgd.fitting.lockstep import Stack
from jaxgd.fitting.model import Model
from jaxgd.fitting.noise import Normal, Weighed
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.observations import Observations
from jaxgd.fitting.residuals import least_squares, shape_against_y, with_residuals
from jaxgd.inputs.arrays import Array, namespace
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.tracing import Trace
from jaxgd.runtime.run import run


class Own(NamedTuple):
    """What one data set has of its own, or a stack of them. `xs` are by position in the data."""

    y: Array
    sigma: Array | None
    xs: dict[int, Array]


class Weighing(NamedTuple):
    noise: Normal
    drops: bool  # a point whose y or sigma is missing gets no weight

    def __call__(self, own: Own, sigma: Array | None, shared: Weighed) -> Weighed:
        """`sigma`, and the `shared` weights that it gives, stand for a data set without its own."""
        if not self.noise.is_independent:
            return shared._replace(y=own.y)
        sigma, xp = sigma if own.sigma is None else own.sigma, namespace(own.y)
        present = xp.isfinite(own.y) if self.drops else None
        if self.drops and sigma is not None:  # a sigma that is not positive stays, to be refused
            in_y: Array = self.noise.deviations(sigma)
            present = (present & xp.isfinite(in_y)) | (in_y.real <= 0)
        return self.noise.weighed(own.y, sigma, present)


@dataclass(frozen=True)
class Bucket:
    """`predictions` were traced on `first`, the data of the first of the data sets `rows`."""

    rows: np.ndarray
    first: Observations
    predictions: Trace
    own: Own
    is_padded: bool = False  # with NaN in y

    def prepared(self, model: Model, options: Options) -> "Prepared":
        first, noise = self.first, self.first.noise
        drops = (self.is_padded or options.missing == "drop") and noise.is_independent
        weighing, sigma = Weighing(noise, drops), first.sigma if self.own.sigma is None else None
        with np.errstate(all="ignore"):
            present = np.ones(first.y.shape, bool) if drops else None
            weighed = noise.weighed(first.y, first.sigma, present)
        residuals = with_residuals(self.predictions, first, weighed)
        problem = least_squares(model, residuals, noise, None, model.box, options.device)
        offset = len(residuals.function.data) - len(self.predictions.function.data)
        own = self.own._replace(xs={offset + i: array for i, array in self.own.xs.items()})
        return Prepared(self.rows, problem.objective, weighing, own, sigma, weighed)


class Prepared(NamedTuple):
    """A bucket with its objective, whose data are those of any one of its data sets."""

    rows: np.ndarray
    objective: Any
    weighing: Weighing
    own: Own
    sigma: Array | None
    shared: Weighed

    def taken(self, members: Any) -> Own:
        return jax.tree.map(lambda array: array[members], self.own)

    def in_order(self, residuals: np.ndarray, members: Any = slice(None)) -> np.ndarray:
        """The residuals of some data sets, each along its own x if that is a lone predictor."""
        along = [np.asarray(array[members]) for array in self.own.xs.values()]
        if len(along) != 1 or along[0].shape != residuals.shape:
            return residuals
        return np.take_along_axis(residuals, along[0].argsort(1, kind="stable"), 1)

    def stack(self, members: Any = slice(None)) -> tuple[Stack, Weighed, np.ndarray]:
        """The objective on some of the data sets, their data, and each one's total chi-square."""
        own = jax.tree.map(np.asarray, self.taken(members))
        given = own._replace(xs={}), self.sigma, self.shared
        weighed, totals = run(_weigh_each, *given, weighing=self.weighing)
        return Stack(self.objective, in_place(weighed, own, self.weighing)), weighed, totals


def in_place(weighed: Weighed, own: Own, weighing: Weighing) -> dict[int, Array]:
    """A data set's arrays, by their positions in the data of the residuals."""
    has_own_weight = weighed.weight is not None and weighing.noise.is_independent
    return {0: weighed.y, **({1: weighed.weight} if has_own_weight else {}), **own.xs}


def _weigh_each(owns: Own, sigma: Array, shared: Weighed, weighing: Weighing) -> Any:
    def one(own: Own) -> tuple[Weighed, Array]:
        weighed = weighing(own, sigma, shared)
        kept = weighed if weighing.noise.is_independent else weighed._replace(weight=None)
        return kept, weighing.noise.total(weighed)

    return jax.vmap(one)(owns)


def swapped(
    predictions: Trace, x: Any, stacks: list[Array | None], is_checked: bool = False
) -> dict[int, Array] | None:
    """`stacks`, one or None for each leaf of `x`, by where its trace reads that leaf.

    None if the trace holds more of x than those arrays, or could hide an index out of range
    that no trace of all the data `is_checked` for.
    """
    function, xs = predictions.function, {}
    places = {id(array): i for i, array in enumerate(function.data)}
    program = function.program
    read = {slot for op in program.ops for slot in op.inputs}.union(program.outputs)
    slots = program.inputs[len(program.inputs) - len(function.data) :]
    indexes = not is_checked and function.program.names & {"gather", "dynamic_slice"}
    for leaf, stack in zip(jax.tree.leaves(x), stacks, strict=True):
        if stack is not None:
            if id(leaf) not in places or (indexes and leaf.dtype.kind != "f"):
                return None
            xs[places[id(leaf)]] = stack
    is_swappable = predictions.arguments.is_traced or not xs
    return {i: stack for i, stack in xs.items() if slots[i] in read} if is_swappable else None


def by_program(
    model: Model, rows: Iterable[int], read: Callable[[int], Observations]
) -> list[Bucket]:
    """Traces the model on each data set. One on which that fails is in no bucket."""
    found: dict[Any, list[tuple[int, Observations, Trace]]] = {}
    for row in rows:
        with suppress(JaxgdError):
            data = read(row)
            predictions = model.trace(data.x)
            shape_against_y(predictions, data)
            refuse_out_of_range(predictions.function)
            found.setdefault((predictions.function.program, data.y.shape), []).append(
                (row, data, predictions)
            )

    def bucket(members: list[tuple[int, Observations, Trace]]) -> Bucket:
        indices, sets, traces = zip(*members)
        first, columns = sets[0], zip(*(trace.function.data for trace in traces))
        xs = {
            i: np.stack(arrays)
            for i, arrays in enumerate(columns)
            if any(a is not arrays[0] for a in arrays)
        }
        has_own = first.sigma is not None and first.noise.is_independent
        sigma = np.stack([data.sigma for data in sets]) if has_own else None
        own = Own(np.stack([data.y for data in sets]), sigma, xs)
        return Bucket(np.array(indices), first, traces[0], own)

    return list(map(bucket, found.values()))
