"""Picks the few points of many that draw the same picture."""

import itertools

import numpy as np

STRETCHES = 1000  # of a line: about one to each column of pixels
CELLS = 300  # along each side of a scatter: finer than its smallest marker
MAX_MARKERS = 20_000  # that draw in a few hundredths of a second


def outline(*series: np.ndarray) -> np.ndarray:
    """The indices of the ends, and of each series' least and greatest in every short stretch.

    Stretches are cut for a linear and a logarithmic axis alike, so that either keeps every spike.
    """
    count = len(series[0])
    if count <= 4 * STRETCHES:
        return np.arange(count)
    cuts = np.union1d(
        np.linspace(0, count, STRETCHES, dtype=int), np.geomspace(1, count, STRETCHES, dtype=int)
    )
    kept = [0, count - 1]
    for values, (start, end) in itertools.product(series, itertools.pairwise(cuts)):
        stretch = values[start:end]
        kept += [start + stretch.argmin(), start + stretch.argmax()]
    return np.unique(kept)


def distinct(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The index of one point in each occupied cell of a fine grid, so that every outlier stays."""
    if len(x) <= MAX_MARKERS:
        return np.arange(len(x))
    owners = np.full(CELLS * CELLS, -1)
    owners[_cell(x) * CELLS + _cell(y)] = np.arange(len(x))
    return owners[owners >= 0]


def _cell(values: np.ndarray) -> np.ndarray:
    finite = np.isfinite(values)
    if not finite.all():
        values = np.where(finite, values, values[finite.argmax()] if finite.any() else 0)
    low, high = values.min(), values.max()
    return ((values - low) * ((CELLS - 1) / ((high - low) or 1))).astype(int)
