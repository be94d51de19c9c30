"""The cost of all groups together, in a vector of shared parameters and then each group's own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.errors import unknown_name
from jaxgd.fitting.batches.buckets import Bucket, Prepared
from jaxgd.fitting.blocks import Blocks, blocks
from jaxgd.fitting.grouped.long_table import LongTable
from jaxgd.fitting.lockstep import Points, Stack
from jaxgd.fitting.model import Model
from jaxgd.fitting.noise import Weighed
from jaxgd.fitting.options import Options
from jaxgd.fitting.residuals import trace_model
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.results import trees


class Part(NamedTuple):
    """Some groups that one program serves. `totals` are the chi-squares of their best constants."""

    bucket: Bucket
    prepared: Prepared
    stack: Stack
    weighed: Weighed
    totals: np.ndarray


@dataclass(frozen=True)
class Joint:
    """`entries` has a row for each group, with where each of the model's parameters lies."""

    parts: list[Part]
    is_shared: np.ndarray
    entries: np.ndarray
    box: Bounds | None

    @property
    def objective(self) -> LeastSquares:
        """That of one group."""
        return self.parts[0].stack.objective

    def with_loss(self, loss: str | None, scale: Any) -> "Joint":
        return self.on(functools.partial(replace, loss=loss, scale=scale))

    def on(self, changed: Callable[[Any], LeastSquares]) -> "Joint":
        """With each part's objective `changed`."""
        stacks = (Stack(changed(part.stack.objective), part.stack.own) for part in self.parts)
        return replace(self, parts=[p._replace(stack=s) for p, s in zip(self.parts, stacks)])

    def vector(self, rows: np.ndarray) -> np.ndarray:
        """From the model's parameters for each group. The shared ones are their medians."""
        shared = np.median(rows[:, self.is_shared], 0).astype(rows.dtype)
        return np.concatenate([shared, rows[:, ~self.is_shared].ravel()])

    def each(self, function: Callable[..., Any], rows: np.ndarray, groups: np.ndarray) -> Any:
        """`function(objective, row)` on the data of the group that goes with each of `rows`."""
        found, order = [], []
        for part in self.parts:
            members = part.bucket.rows
            if (chosen := np.flatnonzero(np.isin(groups, members))).size:
                found.append(
                    part.stack.map(function, rows[chosen], members.searchsorted(groups[chosen]))
                )
                order.append(chosen)
        if len(found) == 1:
            return found[0]
        back = np.concatenate(order).argsort()
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[back], *found)

    def by_group(self, function: Callable[..., Any], xs: np.ndarray) -> Any:
        """The same for all groups at each of the vectors `xs`, with those two as leading axes."""
        count, size = self.entries.shape
        groups = np.tile(np.arange(count), len(xs))
        found = self.each(function, xs[:, self.entries].reshape(-1, size), groups)
        return jax.tree.map(lambda a: a.reshape(len(xs), count, *a.shape[1:]).astype(float), found)

    def summed(self, slopes: np.ndarray) -> np.ndarray:
        """From each group's slopes in the model's parameters, those of their sum in the vector."""
        own = slopes[..., ~self.is_shared].reshape(len(slopes), -1)
        return np.concatenate([slopes[..., self.is_shared].sum(1), own], 1)

    def points(
        self, xs: np.ndarray, _: Any = None, of: Any = LeastSquares.normal_equations
    ) -> Points:
        """The cost's model at each of `xs`."""
        cost, slopes, matrix = self.by_group(of, xs)
        return Points(xs, cost.sum(1), self.summed(slopes), self._blocks(matrix))

    def _blocks(self, matrix: np.ndarray) -> Blocks:
        shared, own = matrix[:, :, self.is_shared], matrix[:, :, ~self.is_shared]
        summed = shared[..., self.is_shared].sum(1)
        if self.is_shared.all():
            return blocks(summed)
        return blocks(summed, own[..., self.is_shared], own[..., ~self.is_shared])

    def residuals(self, x: np.ndarray) -> list[np.ndarray]:
        """For each part, a row for each group. Points that are left out have zeros."""
        kind, rows = type(self.objective), x[self.entries]
        return [
            part.stack.map(kind.residuals, rows[part.bucket.rows], np.arange(len(part.bucket.rows)))
            for part in self.parts
        ]

    def total(self, field: str) -> Any:
        """A field of `Weighed`, summed over the groups."""
        return sum(getattr(part.weighed, field).sum() for part in self.parts)


def joint_of(model: Model, table: LongTable, is_shared: np.ndarray, options: Options) -> Joint:
    buckets, count = table.buckets(model), len(table)
    served = np.concatenate([np.zeros(0, int), *(bucket.rows for bucket in buckets)])
    for group in np.setdiff1d(np.arange(count), served):  # to raise what kept it out of a bucket
        refuse_out_of_range(trace_model(model, table.row(int(group)))[1].function)
    prepared = [bucket.prepared(model, options) for bucket in buckets]
    parts = [Part(bucket, ready, *ready.stack()) for bucket, ready in zip(buckets, prepared)]
    shared, own = is_shared.sum(), (~is_shared).sum()
    entries = np.empty((count, len(is_shared)), int)
    entries[:, is_shared] = np.arange(shared)
    entries[:, ~is_shared] = shared + np.arange(count * own).reshape(count, own)
    joint = Joint(parts, is_shared, entries, None)
    if model.box is None:
        return joint
    return replace(joint, box=Bounds(*(joint.vector(np.tile(e, (count, 1))) for e in model.box)))


def read_shared(shared: Any, layout: Layout) -> np.ndarray:
    """A mask of the model's parameters, from the names of those that all groups share."""
    is_shared = np.zeros(len(layout.shapes), bool)
    for name in [shared] if isinstance(shared, str) else () if shared is None else shared:
        named = [leaf == name or leaf.startswith(f"{name}.") for leaf in layout.leaf_names]
        if not any(named):
            raise unknown_name("In shared, the parameter", name, layout.leaf_names)
        is_shared |= named
    return is_shared.repeat(np.diff(layout.offsets))


class _ByLabel(NamedTuple):
    """How leaves in the order of the vector become a dict of parameters, and of labels in each."""

    treedef: Any
    is_shared: tuple[bool, ...]
    labels: tuple[Any, ...]

    def __call__(self, leaves: Any) -> Any:
        count, own = sum(self.is_shared), self.is_shared.count(False)
        by_label = (dict(zip(self.labels, leaves[count + i :: own])) for i in range(own))
        shared = iter(leaves)
        return self.treedef.unflatten([next(shared if one else by_label) for one in self.is_shared])


class _Leaves:
    def __init__(self, count: int, form: _ByLabel) -> None:
        self.count, self.form = count, form


jax.tree_util.register_pytree_node(
    _Leaves, lambda node: ([0] * node.count, node.form), lambda form, leaves: form(tuple(leaves))
)


def shown_layout(model: Model, is_shared: np.ndarray, labels: list[Any]) -> Layout:
    """That of the joint vector. Its tree is a dict by name, whatever the form of the start."""
    layout, treedef = model.layout, model.layout.treedef
    if not isinstance(treedef.unflatten(layout.shapes), dict):
        treedef = trees.flatten(dict.fromkeys(layout.leaf_names, 0))[2]
    leaves = is_shared[list(layout.offsets[:-1])]
    shared, own = np.flatnonzero(leaves).tolist(), np.flatnonzero(~leaves).tolist()
    order, names = shared + own * len(labels), layout.leaf_names
    form = _ByLabel(treedef, tuple(leaves.tolist()), tuple(labels))
    return Layout(
        jax.tree.structure(_Leaves(len(order), form)),
        tuple(layout.shapes[i] for i in order),
        tuple(layout.dtypes[i] for i in order),
        (*(names[i] for i in shared), *(f"{names[i]}[{label}]" for label in labels for i in own)),
    )
