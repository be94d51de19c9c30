"""Equinox and Flax modules, taken apart into their parameters and what rides along.

Each library's own convention says which is which. Neither is imported, since whoever holds a
module has done that.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

LINEN_STATE = "batch_stats"


class Parts(NamedTuple):
    """`join(*fixed, params, rest)` gives the module again."""

    params: Any
    rest: Any
    join: Callable[..., Any]
    fixed: tuple[Any, ...] = ()


def is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def may_be_held() -> bool:
    return "equinox" in sys.modules or "flax" in sys.modules


def is_module(value: Any) -> bool:
    return _splitter(value) is not None


def is_nnx(value: Any) -> bool:
    return is_a(value, "flax.nnx", "Module") or is_a(value, "flax.nnx", "State")


def _splitter(value: Any) -> Callable[[Any], Parts] | None:
    if type(value) is dict or is_a(value, "flax.core", "FrozenDict"):
        return _of_variables if "params" in value and LINEN_STATE in value else None
    if is_a(value, "equinox", "Module"):
        return _of_equinox
    if is_a(value, "equinox.nn", "State"):
        return lambda state: Parts(None, state, _rest)
    if is_nnx(value):
        return _of_nnx
    return _of_linen if is_a(value, "flax.linen", "Module") and value.scope is not None else None


def split(module: Any) -> Parts:
    splitter = _splitter(module)
    assert splitter is not None
    return splitter(module)


def _of_equinox(module: Any) -> Parts:
    """A Python float is a setting, such as a dropout rate, unless the module has nothing else."""
    equinox = sys.modules["equinox"]
    is_plain = not any(map(equinox.is_inexact_array, jax.tree.leaves(module)))
    is_plain &= not type(module).__module__.startswith("equinox.")
    chosen = (lambda leaf: type(leaf) is float) if is_plain else equinox.is_inexact_array
    params, rest = equinox.partition(module, chosen)
    return Parts(params, rest, equinox.combine)


def _rest(_: None, rest: Any) -> Any:
    return rest


def _of_nnx(module: Any) -> Parts:
    nnx = sys.modules["flax.nnx"]
    if isinstance(module, nnx.State):
        params, rest = nnx.split_state(module, nnx.Param, ...)
        return Parts(params, rest, nnx.merge_state)
    graph, params, rest = nnx.split(module, nnx.Param, ...)  # which keeps tied weights tied
    return Parts(params, rest, nnx.merge, (graph,))


def _of_variables(variables: Any) -> Parts:
    rest = {name: variables[name] for name in variables if name != "params"}
    return Parts({"params": variables["params"]}, rest, _collected, (type(variables),))


def _collected(kind: Any, params: Any, rest: Any) -> Any:
    return kind(params | rest)


def _of_linen(bound: Any) -> Parts:
    module, variables = bound.unbind()
    return _of_variables(variables)._replace(join=_bound, fixed=(module,))


def _bound(module: Any, params: Any, rest: Any) -> Any:
    return module.bind(params | rest)


def only_parameters(tree: Any) -> Any:
    """With each module as its library hands it to an optimiser: parameters and nothing else."""
    if not may_be_held():
        return tree
    return jax.tree.map(
        lambda node: split(node).params if is_module(node) else node, tree, is_leaf=is_module
    )


def named_leaves(tree: Any) -> dict[str, Any]:
    """By names such as ".layers[0].weight"."""

    def step(key: Any) -> str:
        if not isinstance(key, jax.tree_util.DictKey):
            return str(key)
        return f"[{key.key}]" if isinstance(key.key, int) else f".{key.key}"

    suffix = ".value" if is_a(tree, "flax.nnx", "State") else ""
    pairs = jax.tree.leaves_with_path(tree)
    return {"".join(map(step, path)).removesuffix(suffix): leaf for path, leaf in pairs}


@dataclass(frozen=True, eq=False)
class _Remainder:
    """All of a module but the values of its parameters."""

    join: Callable[..., Any]
    fixed: tuple[Any, ...]
    treedefs: tuple[Any, Any]
    riders: tuple[Any, ...]

    def module(self, leaves: Any) -> Any:
        params, rest = self.treedefs
        return self.join(*self.fixed, params.unflatten(leaves), rest.unflatten(self.riders))

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.join, self.treedefs, *map(_identity, (*self.fixed, *self.riders))

    def __hash__(self) -> int:
        return hash(self.treedefs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Remainder) and self._key == other._key


def _identity(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return id(value)
    if not isinstance(value, np.ndarray | jax.Array):
        return type(value), value
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    numbers = np.asarray(jax.random.key_data(value) if is_key else value)
    return value.shape, value.dtype, numbers.tobytes()


class Opened:
    """A pytree whose leaves are a module's parameters, and which comes back as the module."""

    def __init__(self, module: Any) -> None:
        parts = split(module)
        riders, rest = jax.tree.flatten(parts.rest)
        treedefs = jax.tree.structure(parts.params), rest
        self.params = named_leaves(parts.params)
        self.remainder = _Remainder(parts.join, parts.fixed, treedefs, tuple(riders))


jax.tree_util.register_pytree_with_keys(
    Opened, lambda node: (list(node.params.items()), node.remainder), _Remainder.module
)


def is_opened_in(treedef: Any) -> bool:
    node = treedef.node_data()
    return node is not None and (node[0] is Opened or any(map(is_opened_in, treedef.children())))
