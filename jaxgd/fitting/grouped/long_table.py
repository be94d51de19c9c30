"""Data sets that are the groups of a long table, of any lengths and in any order."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError, JaxgdError
from jaxgd.fitting.batches.buckets import Bucket, Own, by_program, swapped
from jaxgd.fitting.grouped.groups import Groups, read_groups
from jaxgd.fitting.model import Model
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.errors_in_x import with_errors_in_x
from jaxgd.fitting.reading.missing import (
    complete_points,
    missing_in_x,
    missing_in_y,
    spreading,
    with_fewer_points,
)
from jaxgd.fitting.reading.observations import Observations, read_observations
from jaxgd.fitting.reading.pointwise import is_pointwise, values_at_each
from jaxgd.fitting.reading.predictors import lengths_of, map_in_order, rows_of
from jaxgd.fitting.residuals import shape_against_y, trace_model
from jaxgd.inputs.arrays import refuse_misaligned
from jaxgd.inputs.frames import library_of
from jaxgd.inputs.layout import Layout
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.tracing import Trace
from jaxgd.runtime.devices import is_sharded

MOST_PADDING = 3  # times the real points. Less would mean more buckets, and a compile for each
LENGTH_STEP = 8  # padded lengths are multiples of this, so that like tables share a compile


@dataclass(frozen=True)
class LongTable:
    data: Observations
    groups: Groups

    writable = ()  # it is a copy

    def __len__(self) -> int:
        return len(self.groups.labels)

    def row(self, index: int) -> Observations:
        return self.of(self.groups.rows(index))

    def of(self, rows: np.ndarray) -> Observations:
        x, y, sigma = self.data.x, self.data.y, self.data.sigma
        sigma = sigma[rows] if sigma is not None and sigma.ndim else sigma
        return replace(self.data, x=rows_of(x, rows, len(y)), y=y[rows], sigma=sigma)

    def has_gaps(self) -> np.ndarray:
        """For each group, whether a y or a sigma is missing, which padding would hide."""
        codes = self.groups.codes
        rows = ~self._has_y().reshape(len(codes), -1).all(1) & (codes >= 0)
        return np.bincount(codes[rows], minlength=len(self)) > 0

    def _has_y(self) -> np.ndarray:
        return complete_points(self.data, missing_in_y(self.data), self.data.y.shape, "drop")

    def complete(
        self, model: Model, start: np.ndarray, missing: str
    ) -> tuple["LongTable", np.ndarray, np.ndarray]:
        """The table without what is missing; which groups remain; and a mask of the rows fitted.

        A row that lacks only its y stays in its group, for a model that mixes rows.
        """
        data, codes, whole = self.data, self.groups.codes, None
        if any(map(library_of, jax.tree.leaves(data.x))):  # of which only what it reads counts
            with suppress(JaxgdError):
                whole = model.trace(data.x)
        in_x = missing_in_x(data.x, whole)
        keep = complete_points(data, missing_in_y(data) | in_x, (len(codes),), missing)
        present = keep.reshape(len(codes), -1).any(1) & (codes >= 0)
        if keep.all() and present.all():
            return self, np.arange(len(self)), present
        if in_x and with_fewer_points(model, start, data, keep, needs_proof=False) is None:
            raise spreading(next(iter(in_x)))
        remain = np.unique(codes[present])
        groups = self.groups.only(present if in_x else np.isin(codes, remain))
        return LongTable(replace(data, y=np.where(keep, data.y, np.nan)), groups), remain, present

    def unstacked(self, buckets: list[Bucket], stacks: list[np.ndarray]) -> np.ndarray:
        """An array like y, from one for each bucket with a padded row for each of its groups."""
        groups, whole = self.groups, np.full_like(self.data.y, np.nan, np.result_type(*stacks))
        for bucket, stack in zip(buckets, stacks):
            member, place = np.nonzero(np.arange(stack.shape[1]) < groups.sizes[bucket.rows, None])
            whole[groups.order[groups.firsts[bucket.rows[member]] + place]] = stack[member, place]
        return whole

    def residuals(self, buckets: list[Bucket], layout: Layout, vectors: np.ndarray) -> np.ndarray:
        """y minus the model, which has a row of `vectors` for each group."""
        stacks = []
        for bucket in buckets:
            given = layout, vectors[bucket.rows], bucket.own.xs, np.arange(len(bucket.rows))
            values = values_at_each(bucket.predictions.function, *given)
            shape = shape_against_y(bucket.predictions, bucket.first)
            stacks.append(bucket.own.y - values.reshape(len(values), *shape))
        return self.unstacked(buckets, stacks)

    def settled(self, model: Model) -> Model:
        """The model, checked on the largest group."""
        return trace_model(model, self.row(int(self.groups.sizes.argmax())))[0]

    def buckets(self, model: Model) -> list[Bucket]:
        """Groups of unequal length share one where the model is proved to take each point alone."""
        sizes = self.groups.sizes
        with suppress(JaxgdError):
            plain = replace(self, data=replace(self.data, x=model.plain(self.data.x)))
            whole = model.trace(plain.data.x)
            shape_against_y(whole, self.data)
            refuse_out_of_range(whole.function)
            parts = [plain._bucket(model, part, whole) for part in _alike(sizes)]
            if all(parts):
                return [part for part in parts if part]
        buckets, has_frames = [], any(map(library_of, jax.tree.leaves(self.data.x)))
        for part in (np.flatnonzero(sizes == size) for size in np.unique(sizes)):
            bucket = None
            with suppress(JaxgdError):
                bucket = None if has_frames else self._bucket(model, part, None)
            buckets += [bucket] if bucket else by_program(model, part.tolist(), self.row)
        return buckets

    def _bucket(self, model: Model, members: np.ndarray, whole: Trace | None) -> Bucket | None:
        """Given the trace on the `whole` table, it pads each group by repeating its last row."""
        groups, data, count = self.groups, self.data, len(self.data.y)
        sizes = groups.sizes[members, None]
        length = sizes.max() if whole is None else -(-sizes.max() // LENGTH_STEP) * LENGTH_STEP
        places = np.arange(length + (whole is not None and length == count))
        rows = groups.order[groups.firsts[members, None] + np.minimum(places, sizes - 1)]
        first = self.of(rows[0])
        predictions = model.trace(first.x, swappable=True)
        shape_against_y(predictions, first)
        if whole is not None and not is_pointwise(whole, count, predictions):
            return None

        def stacked(array: Any) -> np.ndarray | None:
            if count not in np.shape(array):
                return None
            axis = array.shape.index(count)
            return np.moveaxis(np.take(array, rows, axis), axis, 0)

        stacks = list(map(stacked, jax.tree.leaves(data.x)))
        if (xs := swapped(predictions, first.x, stacks, is_checked=whole is not None)) is None:
            return None
        y = data.y[rows]
        y[places >= sizes] = np.nan
        return Bucket(
            members, first, predictions, Own(y, stacked(data.sigma), xs), whole is not None
        )


def _alike(sizes: np.ndarray) -> list[np.ndarray]:
    """Positions in `sizes`, in as few parts as can each be padded to their longest."""
    order, parts = np.argsort(-sizes, kind="stable"), []
    while order.size:
        padded = sizes[order[0]] * np.arange(1, order.size + 1)
        count = (padded <= MOST_PADDING * sizes[order].cumsum()).sum()
        parts.append(np.sort(order[:count]))
        order = order[count:]
    return parts


def read_long_table(
    x: Any, y: Any, sigma: Any, by: Any, options: Options, sigma_x: Any = None
) -> LongTable:
    refuse_misaligned({"x": x, "y": y, "by": by, "sigma_x": sigma_x})
    groups = read_groups(by, options.missing)
    data = read_observations(x, y, sigma, options.noise, options.absolute_sigma)
    data = with_errors_in_x(data, sigma_x)
    count = len(groups.codes)
    if len(data.y) != count or count not in lengths_of(data.x):
        raise InputError(
            f"by has {count} labels, so x and y must have as many rows, but y has shape "
            f"{data.y.shape} and x has lengths {sorted(lengths_of(data.x))}."
        )
    if not data.noise.is_independent or any(map(is_sharded, jax.tree.leaves((data.x, data.y)))):
        raise InputError("by= takes neither a covariance matrix as sigma nor sharded data.")
    data = replace(
        data, x=map_in_order(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, data.x)
    )
    return LongTable(data.copied({}), groups)
