"""The groups of a long table, from its column of labels."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.errors import InputError, unknown_name
from jaxgd.fitting.reading.predictors import lengths_of, name_of
from jaxgd.inputs.arrays import is_table


@dataclass(frozen=True, eq=False)
class Groups:
    """`codes` has, for each row, the position of its label, or -1 where that is missing."""

    labels: np.ndarray
    codes: np.ndarray
    name: str | None

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The rows, group by group, each in the table's own order."""
        narrow = self.codes.astype(np.min_scalar_type(-len(self.labels)))  # which sorts by radix
        return narrow.argsort(kind="stable")[len(self.codes) - self.sizes.sum() :]

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        """Where each group begins in `order`."""
        return self.sizes.cumsum() - self.sizes

    def rows(self, group: int) -> np.ndarray:
        return self.order[self.firsts[group] :][: self.sizes[group]]

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return {label: i for i, label in enumerate(self.labels.tolist())}

    def of_rows(self, rows: np.ndarray) -> "Groups":
        return Groups(self.labels, self.codes[rows], self.name)

    def only(self, keep: np.ndarray) -> "Groups":
        """With no label for the rows outside the mask `keep`, and none that is left unused."""
        used, codes = np.unique(np.append(np.where(keep, self.codes, -1), -1), return_inverse=True)
        return Groups(self.labels[used[1:]], codes[:-1] - 1, self.name)

    def is_label(self, value: Any) -> bool:
        """Whether `value` is one label, known or not, and not a column of them."""
        is_pair = isinstance(value, tuple) and isinstance(self.labels[0], tuple)
        return value is not None and (
            is_pair or isinstance(value, str) or not hasattr(value, "__len__")
        )

    def position(self, label: Any) -> int:
        if label not in self._positions:
            raise unknown_name("The label", label, map(str, self.labels))
        return self._positions[label]

    def rows_by_position(self, by: Any, x: Any) -> dict[int, np.ndarray]:
        """The rows of new data `x` that each of these groups has, by the labels `by`."""
        new = read_groups(by, "raise")
        if len(new.codes) not in lengths_of(x):
            raise InputError(f"by has {len(new.codes)} labels, but x has not so many rows.")
        return {self.position(label): new.rows(i) for i, label in enumerate(new.labels.tolist())}


def read_groups(by: Any, missing: str) -> Groups:
    """The labels are sorted, as `groupby` sorts them. A frame gives a tuple for each row."""
    if isinstance(by, str):
        raise InputError(f"by takes the column of labels itself, such as df[{by!r}].")
    if is_table(by):
        parts = [_coded(by[name]) for name in by.columns]
        stacked = np.column_stack([codes for _, codes in parts])
        present, codes = (stacked >= 0).all(1), np.full(len(stacked), -1)
        kinds, codes[present] = np.unique(stacked[present], axis=0, return_inverse=True)
        columns = (labels[kind].tolist() for (labels, _), kind in zip(parts, kinds.T))
        labels = np.fromiter(zip(*columns), object)
    else:
        labels, codes = _coded(by)
    if not len(labels) or (missing != "drop" and (codes < 0).any()):
        raise InputError(
            f"by has no label in row {np.argmin(codes) if len(codes) else 0}. "
            "Pass missing='drop' to leave out such rows."
        )
    return Groups(labels, codes, name_of(by))


def _coded(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and each row's position among them."""
    if hasattr(column, "factorize"):  # pandas, which knows the order of its categories
        codes, labels = column.factorize(sort=True)
        return np.asarray(labels) if labels.dtype.kind in "biuf" else np.array(
            labels, object
        ), codes
    values = np.fromiter(column, object) if isinstance(column, list | tuple) else np.asarray(column)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        raise InputError(f"by must have one label for each row, but has shape {values.shape}.")
    present, codes = values == values, np.full(len(values), -1)
    if values.dtype != object:
        labels, codes[present] = np.unique(values[present], return_inverse=True)
        return labels.astype(object) if labels.dtype.kind in "US" else labels, codes
    found = [label for label in dict.fromkeys(values[present]) if label is not None]
    found.sort(key=lambda label: (isinstance(label, str), label))
    positions = {label: i for i, label in enumerate(found)}
    return np.fromiter(found, object), np.array([positions.get(v, -1) for v in values], int)
