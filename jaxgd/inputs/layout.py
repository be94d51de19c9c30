"""The user's parameters, a pytree, as the one vector that methods work on."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import Array, first_not_finite, is_number_list, to_floats
from jaxgd.results import modules, trees
from jaxgd.results.table import Result
from jaxgd.results.trees import PyTree

# The gradient of each slice is padded to the whole vector's length. That of one split is not.
MAX_SLICES, MAX_PADDED = 8, 1000  # leaves, and numbers


@dataclass(frozen=True)
class Layout:
    """Where each leaf lies in the vector. `labels`, if given, name the vector's entries."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    leaf_names: tuple[str, ...] = field(compare=False)
    labels: tuple[str, ...] | None = field(default=None, compare=False)

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(map(math.prod, self.shapes)))

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.dtypes)

    def leaf_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def leaves(self, x: Array) -> list[Array]:
        """Split a vector, or a stack of them, into leaves."""
        pairs = itertools.pairwise(self.offsets)
        parts: Iterable[Array] = (x[..., a:b] for a, b in pairs)
        most = MAX_SLICES if self.size <= MAX_PADDED else 1
        if len(self.shapes) > most and isinstance(x, jax.core.Tracer):
            parts = jax.lax.split(x, list(map(math.prod, self.shapes)), x.ndim - 1)
        elif isinstance(x, jax.core.Tracer):  # which traces far quicker than indexing
            parts = (jax.lax.slice_in_dim(x, *ends, axis=-1) for ends in pairs)
        shaped = (part.reshape(x.shape[:-1] + shape) for part, shape in zip(parts, self.shapes))
        return [
            leaf if leaf.dtype == dtype else leaf.astype(dtype)
            for leaf, dtype in zip(shaped, self.dtypes)
        ]

    def tree(self, x: Array) -> PyTree:
        return self.treedef.unflatten(self.leaves(x))

    def trainable(self, x: Array) -> PyTree:
        """The tree that an optimiser sees, without what rides along in a module."""
        return modules.only_parameters(self.tree(x))

    def result(self, x: np.ndarray) -> PyTree:
        """A pytree for the user: NumPy arrays and plain floats, or JAX's arrays for modules."""

        def plain(leaf: np.ndarray) -> Any:
            return leaf if leaf.ndim else leaf.item() if leaf.dtype == np.float64 else leaf[()]

        leaves = self.leaves(x)
        return self.treedef.unflatten(
            jax.device_put(leaves) if self.has_modules else map(plain, leaves)
        )

    @functools.cached_property
    def has_modules(self) -> bool:
        return modules.may_be_held() and modules.is_opened_in(self.treedef)

    def join(self, leaves: Sequence[Array]) -> Array:
        xp = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        return xp.concatenate([xp.ravel(xp.asarray(leaf, self.dtype)) for leaf in leaves])

    def matching_leaves(self, tree: PyTree, name: str) -> list[Any]:
        """The parts of `tree` that stand where the leaves do, whatever the order of its keys."""
        positions = self.treedef.unflatten(np.array(i, float) for i in range(len(self.shapes)))
        sorted_treedef: Any
        order, sorted_treedef = jax.tree.flatten(modules.only_parameters(positions))
        try:
            parts = sorted_treedef.flatten_up_to(modules.only_parameters(tree))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{name} must have the structure of the parameters ({self.listed()}). {error}"
            ) from None
        return [parts[i] for i in np.argsort(order)]

    def vector(self, tree: PyTree, name: str) -> Array:
        """Another pytree of this structure, such as a gradient, as a vector."""
        leaves = []
        for part, shape, leaf in zip(
            self.matching_leaves(tree, name), self.shapes, self.leaf_names
        ):
            traced = any(isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(part))
            leaves.append(jnp.asarray(part) if traced else to_floats(part, name))
            if np.squeeze(np.broadcast_to(0, shape)).shape != leaves[-1].squeeze().shape:
                raise InputError(f"{name} has shape {leaves[-1].shape} for {leaf}, not {shape}.")
        return self.join(leaves)

    def name(self, index: int) -> str:
        if self.labels is not None:
            return self.labels[index]
        leaf = bisect.bisect(self.offsets, index) - 1
        position = np.unravel_index(index - self.offsets[leaf], self.shapes[leaf])
        return trees.entry_name(self.leaf_names[leaf], tuple(map(int, position)))

    def listed(self, indices: Iterable[int] | None = None, most: int = 5) -> str:
        """Some entries' names, for a message."""
        chosen = range(self.size) if indices is None else list(indices)
        more = f" and {len(chosen) - most:,} more" if len(chosen) > most else ""
        return ", ".join(self.name(i) for i in chosen[:most]) + more


def read_start(start: Any, name: str = "start") -> tuple[Layout, Array]:
    """The layout of a start, and the start as a vector. An earlier result gives its parameters."""
    if isinstance(start, Result):
        start = getattr(start, "params", None)
    if (
        hasattr(start, "index")
        and hasattr(start, "items")
        and start.index.inferred_type == "string"
    ):
        start = dict(start.items())  # a pandas Series of named values
    if modules.is_a(start, "flax.linen", "Module") and not modules.is_module(start):
        raise InputTypeError(
            f"{name} is a linen module, which holds no parameters. Pass model.init(key, x), or "
            "the module bound to that with model.bind."
        )
    names, parts, treedef = trees.flatten(start, is_number_list)
    leaves = [to_floats(part, f"{name} ({leaf})") for leaf, part in zip(names, parts)]
    shapes, dtypes = tuple(leaf.shape for leaf in leaves), tuple(leaf.dtype for leaf in leaves)
    layout = Layout(treedef, shapes, dtypes, tuple(names))
    if layout.size == 0:
        raise InputError(f"{name} is empty. Give a number for each parameter.")
    x = layout.join(leaves)
    if isinstance(x, np.ndarray) and (bad := first_not_finite(x)) is not None:
        raise InputError(f"{name} has {x[bad]} for {layout.name(bad[0])}. Give a finite number.")
    return layout, x
