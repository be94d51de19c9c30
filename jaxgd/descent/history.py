"""Keeps a value for each step, or for every second, fourth... once that would be too many."""

import math
from collections.abc import Sequence

import numpy as np

MAX_NUMBERS = 2**24  # 128 MiB of float64, for the costs and again for the parameters
MIN_ROWS = 4
GROWTH = 64  # room costs nothing until it is filled, but each move copies all so far
SMALL_BYTES = 2**20  # less is copied out of its spare room when a run ends


class Record:
    """Row i belongs to step `i * stride`."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, share: float = 1) -> None:
        self.stride = 1
        self._buffer = np.empty((0, *shape), dtype)
        self.is_kept = share < math.inf
        numbers = math.prod(shape) * max(dtype.itemsize // 8, 1)
        self._most = max(int(MAX_NUMBERS / share) // numbers, MIN_ROWS) * self.is_kept
        self._filled = 0

    def _rows(self, steps: int) -> int:
        return -(-steps // self.stride)

    def reserve(self, steps: int) -> None:
        """Make room for `steps` steps in all. Memory is touched only as it is filled."""
        if self._rows(steps) > len(self._buffer) and len(self._buffer) < self._most:
            self._move(self._buffer[: self._filled], self.stride, self._rows(steps))

    @staticmethod
    def reserve_together(records: Sequence["Record"], steps: int) -> None:
        """Room for new records in one array, whose large pages the system maps far faster."""
        like = records[0]._buffer
        shape = len(records), min(steps, records[0]._most), *like.shape[1:]
        for record, buffer in zip(records, np.empty(shape, like.dtype)):
            record._buffer = buffer

    def _move(self, rows: np.ndarray, stride: int, capacity: int) -> None:
        buffer = np.empty((min(capacity, self._most), *rows.shape[1:]), rows.dtype)
        buffer[: len(rows)] = rows
        self._buffer, self._filled, self.stride = buffer, len(rows), stride

    def add(self, first: int, values: np.ndarray) -> None:
        """Record the steps from `first` on. Adding the same steps again does no harm."""
        if not self.is_kept:
            return
        end = first + len(values)
        while self._rows(end) > self._most:
            self._move(self._buffer[: self._filled : 2], 2 * self.stride, self._most)
        if self._rows(end) > len(self._buffer):
            self.reserve(GROWTH * end)
        self._buffer[self._rows(first) : self._rows(end)] = values[
            -first % self.stride :: self.stride
        ]
        self._filled = self._rows(end)

    def close(self, steps: int) -> np.ndarray:
        """The rows of the first `steps` steps. Later additions go to a new buffer."""
        rows = self._buffer[: self._rows(steps)]
        is_mostly_empty = 2 * len(rows) < len(self._buffer)
        self._buffer = rows.copy() if is_mostly_empty and rows.nbytes < SMALL_BYTES else rows
        self._buffer.flags.writeable = False
        self._filled = len(rows)
        return self._buffer
