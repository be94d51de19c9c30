"""Box bounds on the parameter vector."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, InputTypeError, unknown_name
from jaxgd.inputs.arrays import Array, namespace, to_floats
from jaxgd.inputs.layout import Layout


class Bounds(NamedTuple):
    low: Array
    high: Array

    def clip(self, x: Array) -> Array:
        xp = namespace(x, *self)
        return xp.minimum(xp.maximum(x, self.low), self.high)

    def held(self, x: Array, gradient: Array) -> Array:
        """Which entries are fixed, or lie on a bound that the gradient presses them against."""
        pressed = ((x <= self.low) & (gradient > 0)) | ((x >= self.high) & (gradient < 0))
        return pressed | (self.low == self.high)

    def touched(self, x: Array) -> Array:
        """Which entries lie on a bound, fixed ones included."""
        return (x <= self.low) | (x >= self.high)

    def sides(self, x: np.ndarray, layout: Layout) -> dict[str, str]:
        """The name of each entry that lies on a bound, with "lower", "upper" or "fixed"."""
        low, high = np.asarray(self.low), np.asarray(self.high)
        return {
            layout.name(i): "fixed" if low[i] == high[i] else "lower" if x[i] <= low[i] else "upper"
            for i in np.flatnonzero(self.touched(x)).tolist()
        }

    def admit(self, x: Array, layout: Layout, name: str = "start") -> Array:
        """A start with its fixed entries set. One that is otherwise outside is refused."""
        if not is_traced(self) and isinstance(x, np.ndarray):
            outside = ((x < self.low) | (x > self.high)) & (self.low != self.high)
            if outside.any():
                *_, i = where = tuple(np.argwhere(outside)[0].tolist())
                raise InputError(
                    f"{name} has {layout.name(i)} = {x[where]:g}, outside its bounds "
                    f"({self.low[i]:g}, {self.high[i]:g}). Start inside them."
                )
        return self.clip(x)


def read_bounds(bounds: Any, layout: Layout) -> Bounds | None:
    """(low, high) pairs: in a dict by name, in a list with one for each entry, or SciPy's Bounds.

    Ends that are traced, as `argmin` allows, cannot be checked.
    """
    if bounds is None:
        return None
    if is_scipy(bounds, "Bounds"):
        ends = np.squeeze(bounds.lb), np.squeeze(bounds.ub)
        bounds = _ends(ends, (layout.size,), "bounds").T
    box = np.tile(np.array([[-np.inf], [np.inf]], layout.dtype), layout.size)
    if isinstance(bounds, Mapping):
        for name, pair in _named(bounds):
            for entries, shape in _entries(name, layout):
                box = _with_ends(box, entries, _ends(pair, shape, f"bounds[{name!r}]"))
    else:
        _refuse_lows_and_highs(bounds, layout)
        box = _with_ends(box, slice(None), _ends(bounds, (layout.size,), "bounds"))
    low, high = box
    if is_traced(box):
        return Bounds(low, high)
    if not (valid := (low <= high) & (low < np.inf) & (high > -np.inf)).all():
        i = int(np.argmin(valid))
        raise InputError(
            f"The bounds of {layout.name(i)} are ({low[i]:g}, {high[i]:g}). "
            "Write (low, high) with low <= high, and None for an open end."
        )
    return Bounds(low, high) if np.isfinite(box).any() else None


def is_scipy(value: Any, name: str) -> bool:
    """Whether `value` is of SciPy's class `name`, told without the slow import."""
    return isinstance(value, getattr(sys.modules.get("scipy.optimize"), name, ()))


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _with_ends(box: Array, entries: slice, ends: Array) -> Array:
    if is_traced((box, ends)):
        return jnp.asarray(box).at[:, entries].set(ends.astype(box.dtype))
    box[:, entries] = ends
    return box


def as_floats(ends: Any, name: str) -> Array:
    return to_floats(jnp.asarray(ends) if is_traced(ends) else ends, name)


def _named(bounds: Mapping[Any, Any], prefix: str = "") -> list[tuple[str, Any]]:
    pairs = []
    for key, value in bounds.items():
        name = f"{prefix}{key}"
        pairs += _named(value, f"{name}.") if isinstance(value, Mapping) else [(name, value)]
    return pairs


def _entries(name: str, layout: Layout) -> list[tuple[slice, tuple[int, ...]]]:
    """The parts of the vector that a name covers: a leaf, all leaves below it, or one entry."""
    found = [
        (slice(layout.offsets[i], layout.offsets[i + 1]), layout.shapes[i])
        for i, leaf in enumerate(layout.leaf_names)
        if leaf == name or leaf.startswith((f"{name}.", f"{name}["))
    ]
    if found:
        return found
    names = [layout.name(i) for i in range(layout.size)]
    if name not in names:
        raise unknown_name("In bounds, the parameter", name, layout.labels or layout.leaf_names)
    return [(slice(names.index(name), names.index(name) + 1), ())]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _refuse_lows_and_highs(bounds: Any, layout: Layout) -> None:
    if not (isinstance(bounds, tuple) and len(bounds) == 2 and any(map(_is_sequence, bounds))):
        return
    example = "[(low, high), ...]"
    if not is_traced(bounds) and all(np.size(ends) in (1, layout.size) for ends in bounds):
        lows, highs = (np.broadcast_to(ends, layout.size)[:6].tolist() for ends in bounds)
        example = str(list(zip(lows, highs))) if layout.size <= 6 else "list(zip(lows, highs))"
    raise InputError(
        "bounds is a tuple of two sequences, which could mean (lows, highs), as in curve_fit, or "
        "two (low, high) pairs. Write a list with a pair for each parameter. For (lows, highs) "
        f"that is bounds={example}." + (f" For pairs, {list(bounds)}." if layout.size == 2 else "")
    )


def _ends(pair: Any, shape: tuple[int, ...], name: str) -> Array:
    """Lows and highs for an array of `shape`, from one pair for all or a list of one for each."""
    size = int(np.prod(shape))
    if pair is None:
        pair = (None, None)
    if not _is_sequence(pair):
        raise InputTypeError(
            f"{name} must be (low, high), with None for an open end, not {pair!r}."
        )
    if not isinstance(pair, tuple) or len(pair) != 2:
        if any(map(_is_sequence, pair)):
            pairs = [(None, None) if item is None else item for item in pair]
            if len(pairs) != size or any(not _is_sequence(p) or len(p) != 2 for p in pairs):
                raise InputError(f"{name} must hold {size} (low, high) pairs, one for each entry.")
            lows = [-np.inf if low is None else low for low, _ in pairs]
            highs = [np.inf if high is None else high for _, high in pairs]
            return as_floats([lows, highs], name)
        if len(pair) != 2:
            raise InputError(f"{name} must be (low, high), not {len(pair)} values.")
    low, high = (
        as_floats(far if e is None else e, name) for e, far in zip(pair, (-np.inf, np.inf))
    )
    try:
        xp = jnp if is_traced(pair) else np
        return xp.stack([xp.broadcast_to(end, shape).ravel() for end in (low, high)])
    except ValueError:
        raise InputError(f"The ends of {name} do not fit a parameter of shape {shape}.") from None
