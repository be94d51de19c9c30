"""What `Fits` computes on demand from its data: whole fits, predictions and residuals."""

import functools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxgd.errors import InputError
from jaxgd.fitting.datasets import Datasets, output_shape
from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.program import Traced
from jaxgd.results import Fit
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.devices import cores

PREDICTED_NUMBERS = 2**22  # in one compiled call, which bounds its memory
CHECKED_NUMBERS = 2**17  # under one checksum, which then costs less than a fit


@dataclass(frozen=True)
class Source:
    """The fits of `rows` of the data sets, whose parameters are `vectors`.

    The data may be too large to copy, so `checksums` tell if the user has since written over it.
    """

    datasets: Datasets
    vectors: np.ndarray
    rows: np.ndarray
    checksums: list[int]

    def take(self, indices: np.ndarray) -> "Source":
        return replace(self, vectors=self.vectors[indices], rows=self.rows[indices])

    def single(self, index: int) -> Fit:
        self._refuse_changed(self.rows[index])
        return self.datasets.single(self.rows[index])

    def residuals(self) -> np.ndarray:
        self._refuse_changed(self.rows)
        return np.asarray(self.datasets.ys[self.rows]) - self.predict(None)

    def predict(self, x: Any) -> np.ndarray:
        datasets, model = self.datasets, self.datasets.model
        trace = model.trace(datasets.row(0).x if x is None else x)
        function, is_own = trace.function, x is None and datasets.own_x
        if is_own:
            self._refuse_changed(self.rows)
        if is_own and not trace.arguments.arrays:  # the model runs NumPy on each x
            pairs = zip(self.vectors, self.rows)
            return np.array([model.values(vector, datasets.row(i).x) for vector, i in pairs])
        values = np.empty((len(self.rows), *output_shape(function)), model.layout.dtype)
        at_once = max(PREDICTED_NUMBERS // math.prod(values.shape[1:]), 1)
        for part in (slice(i, i + at_once) for i in range(0, len(values), at_once)):
            own = datasets.own_inputs(function, 0, self.rows[part]) if is_own else {}
            vectors = self.vectors[part]
            values[part] = run_compiled(_predict, function, vectors, own, layout=model.layout)
        return values

    def _refuse_changed(self, rows: np.ndarray) -> None:
        blocks = np.unique(rows // _block_rows(self.datasets)) if self.checksums else ()
        if any(_checksum(self.datasets, block) != self.checksums[block] for block in blocks):
            raise InputError(
                "The arrays given to fit_many have since been changed in place, and it keeps no "
                "copy. Pass it ys.copy() if you reuse the array, and likewise x and sigma."
            )


def source_of(datasets: Datasets, vectors: np.ndarray) -> Source:
    blocks = range(math.ceil(len(vectors) / _block_rows(datasets)) if datasets.writable else 0)
    with ThreadPoolExecutor(cores()) as pool:
        checksums = list(pool.map(functools.partial(_checksum, datasets), blocks))
    return Source(datasets, vectors.copy(), np.arange(len(vectors)), checksums)


def _block_rows(datasets: Datasets) -> int:
    return max(CHECKED_NUMBERS // math.prod(datasets.ys.shape[1:]), 1)


def _checksum(datasets: Datasets, block: int) -> int:
    rows, checksum = _block_rows(datasets), 0
    for array in datasets.writable:
        part = np.ascontiguousarray(array[block * rows : (block + 1) * rows])
        checksum = zlib.crc32(part.data, checksum)
    return checksum


def _predict(function: Traced, vectors: Array, own: dict[int, Array], layout: Layout) -> Array:
    def one(vector: Array, own: dict[int, Array]) -> Array:
        return function.with_data(own)(*layout.leaves(vector))[0]

    return jax.vmap(one)(vectors, own)
