"""Pytrees in the order that the user wrote them, and a name for each number in one."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.results import modules

PyTree = Any


class _InOrder(dict):
    """A dict that flattens in insertion order, where JAX would sort, and comes back plain."""


def register_in_order(kind: Any, rebuilt_as: Any) -> None:
    """Make a subclass of dict a pytree that keeps its order."""
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda node: ([(jax.tree_util.DictKey(key), node[key]) for key in node], tuple(node)),
        lambda keys, values: rebuilt_as(zip(keys, values)),
    )


register_in_order(_InOrder, dict)


def flatten(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None, root: str = "p"
) -> tuple[list[str], list[Any], Any]:
    """The name and value of each leaf, and a treedef that rebuilds dicts in their own order.

    The leaves of an Equinox or Flax module are its parameters. The treedef holds the rest.
    """
    may_be_module = modules.may_be_held()

    def stop(node: Any) -> bool:
        is_module = may_be_module and modules.is_module(node)
        return type(node) is dict or is_module or (is_leaf is not None and is_leaf(node))

    def in_order(node: Any) -> Any:
        if may_be_module and modules.is_module(node):
            return modules.Opened(node)
        if type(node) is not dict:
            return node
        return _InOrder({key: jax.tree.map(in_order, node[key], is_leaf=stop) for key in node})

    ordered = jax.tree.map(in_order, tree, is_leaf=stop)
    pairs, treedef = jax.tree.flatten_with_path(ordered, is_leaf=is_leaf)
    return [_name(path, root) for path, _ in pairs], [leaf for _, leaf in pairs], treedef


def _name(path: tuple[Any, ...], root: str) -> str:
    name = ""
    for key in path:
        if isinstance(key, jax.tree_util.DictKey):
            name += f".{key.key}"
        else:
            name += str(key)
    if name.startswith(".") and root == "p":
        return name[1:]
    return root + name


def entry_name(leaf: str, index: tuple[int, ...]) -> str:
    """The name of one number in an array: `w[2, 0]`."""
    return f"{leaf}[{', '.join(map(str, index))}]" if index else leaf


def entries(tree: PyTree, leading: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """Each number in a pytree with its name, lazily. `leading` axes (of steps, say) stay whole.

    >>> [(name, float(value)) for name, value in entries({"b": 1.0, "a": np.zeros(2)})]
    [('b', 1.0), ('a[0]', 0.0), ('a[1]', 0.0)]
    """
    names, leaves, _ = flatten(tree)
    for name, leaf in zip(names, map(np.asarray, leaves)):
        for index in np.ndindex(leaf.shape[leading:]):
            yield entry_name(name, index), leaf[(..., *index)]


def size(tree: PyTree) -> int:
    """How many numbers a pytree holds."""
    return sum(np.size(leaf) for leaf in flatten(tree)[1])


def call_model(model: Callable[..., Any], x: Any, params: PyTree) -> Any:
    """As SciPy and lmfit do: a dict's entries go by name, and a sequence's in order."""
    if isinstance(params, dict):
        return model(x, **params)
    is_sequence = isinstance(params, list | tuple) or np.ndim(params) == 1
    return model(x, *params) if is_sequence else model(x, params)
