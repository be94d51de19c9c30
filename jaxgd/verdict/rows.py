"""Lists of vectors whose length depends on values. Under a trace, absent rows are zeros."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.runtime.control import is_tracing


def kept(rows: Array, wanted: Array) -> Array:
    return namespace(rows, wanted).where(wanted[:, None], rows, 0) if is_tracing() else rows[wanted]


def unit_rows(wanted: Array, priority: Array, most: int) -> Array:
    """A row of the identity for up to `most` of the `wanted` entries, by falling `priority`."""
    xp = namespace(wanted, priority)
    first = xp.argsort(xp.where(wanted, -priority, np.inf), stable=True)[:most]
    first = xp.where(wanted[first], first, -1) if is_tracing() else first[wanted[first]]
    return first[:, None] == np.arange(len(wanted))


def for_each(function: Callable[[Array], Any], rows: Array) -> Any:
    """The stacked results for each of one or more rows. Under a trace it is compiled once."""
    if is_tracing():
        return lax.map(function, rows)
    return jax.tree.map(lambda *results: np.array(results), *map(function, rows))
