"""What `Fits` computes on demand: whole fits, predictions, residuals, intervals and p-values."""

import functools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.errors import InputError, unknown_name
from jaxgd.fitting.batches.datasets import Datasets
from jaxgd.fitting.goodness import chance_of
from jaxgd.fitting.grouped.long_table import LongTable
from jaxgd.fitting.intervals.spread import first_order
from jaxgd.fitting.model import KeptModel, Model
from jaxgd.fitting.options import Options
from jaxgd.fitting.reading.observations import aligned, refuse_impossible
from jaxgd.fitting.reading.pointwise import values_at_each, values_of
from jaxgd.fitting.robust import robust_dof
from jaxgd.fitting.single import fit_model
from jaxgd.inputs.layout import Layout, read_start
from jaxgd.problem.bounds import read_bounds
from jaxgd.program.chaining import output_of
from jaxgd.results import Fit, Fits, Interval
from jaxgd.results.estimate import half_width
from jaxgd.runtime.devices import cores

CHECKED_NUMBERS = 2**17  # under one checksum, which then costs less than a fit


def fit_one(
    model: Model, datasets: Datasets | LongTable, index: int, start: np.ndarray, options: Options
) -> Fit:
    data = datasets.row(index)
    refuse_impossible(data)
    read_start(model.shown.result(start))  # refuses one that is not finite
    return fit_model(model, start, data, replace(options, progress=False))


@dataclass(frozen=True)
class Source:
    """The fits of `rows` of the data sets. `numbers` and `starts` have a row for all of them.

    The data may be too large to copy, so `checksums` tell if the user has since written over it.
    """

    kept: KeptModel
    layout: Layout
    datasets: Datasets | LongTable
    options: Options
    starts: np.ndarray
    numbers: dict[str, np.ndarray]
    rows: np.ndarray
    checksums: list[int]

    @property
    def labels(self) -> np.ndarray:
        groups = self.datasets.groups
        return self.rows if groups is None else groups.labels[self.rows]

    @property
    def name(self) -> str | None:
        return None if self.datasets.groups is None else self.datasets.groups.name

    def positions(self, index: Any) -> Any:
        """For an index or a label, or for several."""
        groups, everything = self.datasets.groups, np.arange(len(self.rows))
        if groups is not None and not isinstance(index, slice):
            keys = [index] if groups.is_label(index) else list(index)
            is_mask = not groups.is_label(index) and all(
                isinstance(k, bool | np.bool_) for k in keys
            )
            is_place = all(isinstance(key, int | np.integer) for key in keys)
            if not is_mask and (
                not is_place or isinstance(groups.labels[0], int | float | np.number)
            ):
                places = dict(zip(self.labels.tolist(), everything))
                if unknown := [key for key in keys if key not in places]:
                    raise unknown_name("The label", unknown[0], map(str, places))
                index = places[index] if groups.is_label(index) else [places[key] for key in keys]
        return (
            everything[index] if isinstance(index, int | np.integer) else everything[index].ravel()
        )

    def take(self, positions: np.ndarray) -> "Source":
        return replace(self, rows=self.rows[positions])

    def single(self, position: int) -> Fit:
        self._refuse_changed(row := self.rows[position])
        model = replace(self.kept.restored(), guessed=())  # the start is from any search
        return fit_one(model, self.datasets, row, self.starts[row], self.options)

    def interval(self, level: float) -> Interval:
        x, errors, released, dof = (
            self.numbers[k][self.rows] for k in ("params", "stderr", "released", "dof")
        )
        if self.options.loss is not None:
            dof = robust_dof(dof)
        elif self._is_known:
            dof = np.full(1, math.inf)
        box = read_bounds(self.options.bounds, self.layout)
        reach = half_width(level, np.maximum(dof, 1))[:, None]
        return Interval(*map(self.layout.tree, first_order(x, errors, released, box, reach)))

    @property
    def _is_known(self) -> bool:
        return bool(self.options.absolute_sigma) or self.options.noise == "poisson"

    def p_values(self, fits: Fits) -> np.ndarray | None:
        if not self._is_known or self.options.loss is not None:
            return None
        shift, terms = (self.numbers[name][self.rows] for name in ("shift", "terms"))
        return chance_of(fits.chi_square, shift, terms * fits.converged)

    def residuals(self) -> Any:
        self._refuse_changed(self.rows)
        values, datasets = self.predict(None), self.datasets
        if isinstance(datasets, LongTable):
            ys = (datasets.data.y[datasets.groups.rows(row)] for row in self.rows)
            return {
                label: y - _like(value, y.shape) for (label, value), y in zip(values.items(), ys)
            }
        shape = aligned(values.shape[1:], datasets.ys.shape[1:], "The model's value") or ()
        return np.asarray(datasets.ys[self.rows]) - values.reshape(len(values), *shape)

    def predict(self, x: Any) -> Any:
        model, datasets = self.kept.restored(), self.datasets
        vectors = self.numbers["params"][self.rows]
        if x is None and (isinstance(datasets, LongTable) or datasets.own_x):
            self._refuse_changed(self.rows)
            values: Any = self._at_own_x(model)
        else:
            function = model.at(datasets.row(0).x if x is None else self.kept.read(x))
            values = values_at_each(function, model.layout, vectors, {}, self.rows)
        if datasets.groups is None:
            return np.asarray(values)
        return dict(zip(self.labels.tolist(), values))

    def _at_own_x(self, model: Model) -> Any:
        datasets, vectors = self.datasets, self.numbers["params"]
        found: dict[int, np.ndarray] = {}
        for bucket in datasets.buckets(model):
            members = np.flatnonzero(np.isin(bucket.rows, self.rows))
            rows, function = bucket.rows[members], bucket.predictions.function
            if output_of(function).ndim:
                values = values_at_each(
                    function, model.layout, vectors[rows], bucket.own.xs, members
                )
                if np.array_equal(rows, self.rows) and datasets.groups is None:
                    return values
                found.update(zip(rows.tolist(), values))

        def one(row: int) -> np.ndarray:
            if row not in found:
                return values_of(model.at(datasets.row(row).x), model.layout, vectors[row])
            return (
                found[row] if datasets.groups is None else found[row][: datasets.groups.sizes[row]]
            )

        return list(map(one, self.rows.tolist()))

    def _refuse_changed(self, rows: np.ndarray) -> None:
        blocks = np.unique(rows // _block_rows(self.datasets)) if self.checksums else ()
        if any(_checksum(self.datasets, block) != self.checksums[block] for block in blocks):
            raise InputError(
                "The arrays given to fit_many have since been changed in place, and it keeps no "
                "copy. Pass it ys.copy() if you reuse the array, and likewise x and sigma."
            )


def _like(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return value.reshape(aligned(value.shape, shape, "The model's value") or ())


def checksums_of(datasets: Datasets | LongTable) -> list[int]:
    blocks = range(math.ceil(len(datasets) / _block_rows(datasets)) if datasets.writable else 0)
    if len(blocks) < 2:
        return [_checksum(datasets, block) for block in blocks]
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(functools.partial(_checksum, datasets), blocks))


def _block_rows(datasets: Any) -> int:
    return max(CHECKED_NUMBERS // math.prod(datasets.ys.shape[1:]), 1)


def _checksum(datasets: Datasets | LongTable, block: int) -> int:
    rows, checksum = _block_rows(datasets), 0
    for array in datasets.writable:
        part = np.ascontiguousarray(array[block * rows : (block + 1) * rows])
        checksum = zlib.crc32(part.data, checksum)
    return checksum
