"""Spares a repeated call its trace, where that is proved to give the same program again."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd.program.purity import MAX_BYTES, Reader, Unproved

MAX_KEPT = 64
CONTAINERS = (tuple, list, dict, type(None))

# JAX traces this again just when one of its own settings, or its caches, call for a new trace.
_witness = jax.jit(lambda: None)

Result = tuple[Any, list[Any]]


def recalled(
    trace: Callable[[], Result],
    values: Sequence[Any],
    treedefs: Sequence[Any],
    shapes: Sequence[Any],
) -> Result:
    """`trace()`, a program and its constants, which depends on nothing but the other arguments.

    Those are functions and other `values`, and pytrees of arrays of which only `shapes` matter.
    """
    if (key := _key(values, treedefs, shapes)) is None:
        return trace()
    if kept := _slot(key):
        return kept[0]
    program, constants = trace()
    is_small = all(type(a) is np.ndarray for a in constants) and (
        sum(a.nbytes for a in constants) <= MAX_BYTES
    )
    if is_small and key == _key(values, treedefs, shapes):  # else it writes to what it reads
        kept.append((program, [a.copy() for a in constants]))
    return program, constants


@functools.lru_cache(maxsize=MAX_KEPT)
def _slot(key: Hashable) -> list[Result]:
    return []


def _key(values: Sequence[Any], treedefs: Sequence[Any], shapes: Sequence[Any]) -> Hashable:
    read = Reader()

    def structure(treedef: Any) -> Hashable:
        if type(treedef) is not jax.tree_util.PyTreeDef:
            raise Unproved
        if (node := treedef.node_data()) is None:
            return None
        if node[0] not in CONTAINERS and not _is_our_dict(node[0]):
            raise Unproved  # a user's class may do anything
        return node[0], read(node[1]), *map(structure, treedef.children())

    try:
        found = *map(read, values), *map(structure, treedefs)
    except Unproved:
        return None
    forms = (float if type(a) is float else (a.shape, a.dtype) for a in shapes)
    return _witness.trace().jaxpr, found, *forms


def _is_our_dict(kind: type) -> bool:
    return issubclass(kind, dict) and kind.__module__.startswith("jaxgd.")
