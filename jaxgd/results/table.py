"""How every result prints, as text and in a notebook, and how it becomes a plain dict."""

import dataclasses
import enum
import html
import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd.results import modules

MAX_ROWS = 12  # a result should fit on a screen beside the code that made it
TEXT_WIDTH = 88
INTERNAL = {"internal": True}  # marks a field that serves jaxgd itself, and stays out of `to_dict`


@dataclasses.dataclass(frozen=True)
class Table:
    """A title, a few facts, a grid of text and a closing note."""

    title: str
    facts: Mapping[str, str]
    header: Sequence[str]
    rows: Iterable[Sequence[str]]
    length: int
    note: str = ""

    def _grid(self) -> list[Sequence[str]]:
        grid = [self.header, *itertools.islice(self.rows, MAX_ROWS)]
        if self.length > MAX_ROWS:
            grid.append([f"({self.length - MAX_ROWS:,} more)"] + [""] * (len(self.header) - 1))
        return grid

    def _facts(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.facts.items())

    def text(self) -> str:
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(*grid)]
        lines = [self.title, *textwrap.wrap(self._facts(), TEXT_WIDTH)]
        for first, *rest in grid:
            cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
            lines.append(("  " + "  ".join(cells)).rstrip())
        return "\n".join(lines + textwrap.wrap(self.note, TEXT_WIDTH))

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        header, *body = self._grid()
        # The two classes keep Jupyter from reading dollar signs in names as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<b>{html.escape(self.title)}</b><br>{html.escape(self._facts())}"
            f"<table><thead>{row(header, 'th')}</thead>"
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
            f"{html.escape(self.note)}</div>"
        )


class Result:
    """What all results share."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which NaN and infinities are None."""
        return plain(self)


def plain(value: Any) -> Any:
    """`value` with dataclasses as dicts and arrays as lists."""
    if modules.is_module(value):
        leaves = modules.named_leaves(modules.split(value).params)
        return {name.lstrip("."): plain(leaf) for name, leaf in leaves.items()}
    if dataclasses.is_dataclass(value):
        public = [field for field in dataclasses.fields(value) if "internal" not in field.metadata]
        return {field.name: plain(getattr(value, field.name)) for field in public}
    if isinstance(value, Mapping):
        return {_plain_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        is_clean = array.dtype.kind in "biuU" or (
            array.dtype.kind == "f" and np.isfinite(array).all()
        )
        return array.tolist() if is_clean else plain(array.tolist())
    if isinstance(value, complex):
        return {"real": plain(value.real), "imag": plain(value.imag)}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _plain_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    return key if isinstance(key, int | str) else str(key)


def number(value: Any) -> str:
    """A number to the digits that a converged run vouches for, and one more."""
    return f"{float(value):.7g}"


def with_error(value: float, error: float) -> tuple[str, str]:
    """An error to two figures, and its value to the same decimal place.

    >>> with_error(3.14159, 0.01234)
    ('3.142', '0.012')
    """
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return number(value), f"{error:.2g}"
    place = math.floor(math.log10(float(f"{error:.2g}"))) - 1
    size = math.floor(math.log10(max(abs(value), error)))
    if size - place > 12:
        return f"{value:.13g}", f"{error:.2g}"
    if size >= -4 and place <= 4:
        decimals = max(-place, 0)
        return f"{round(value, -place):z.{decimals}f}", f"{round(error, -place):.{decimals}f}"
    return f"{round(value, -place):z.{max(size - place, 0)}e}", f"{error:.1e}"
