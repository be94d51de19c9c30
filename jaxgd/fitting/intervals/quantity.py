"""Values that are computed from the parameters, with their derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import CostError
from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.program.frozen import snapshot
from jaxgd.program.indices import refuse_out_of_range
from jaxgd.program.jacobian import linearise
from jaxgd.program.program import Traced
from jaxgd.program.tracing import require_callable, trace_user
from jaxgd.results import trees
from jaxgd.results.trees import PyTree
from jaxgd.runtime.run import run


@dataclass(frozen=True)
class Quantity:
    """`function` takes the leaves, in `layout`, of some `entries` of the parameter vector."""

    function: Traced
    layout: Layout
    entries: Any

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value, and its Jacobian with a last axis for the entries."""
        found = run(_linearised, self.function, x[self.entries], layout=self.layout)
        return np.array(found[0]), np.asarray(found[1])


def _linearised(function: Traced, x: Array, layout: Layout) -> tuple[Array, Array]:
    value, columns = linearise(function, layout, x)
    return value, jnp.moveaxis(jnp.asarray(columns), 0, -1)


def trace_quantity(
    function: Callable[[PyTree], Any], layout: Layout, x: np.ndarray, box: Bounds | None
) -> tuple[Quantity, Layout]:
    """The user's `function(params)` as a vector, and the layout of what it returns."""
    require_callable(function, "function", "function(params)")
    outputs = []

    def as_vector(params: PyTree) -> Array:
        if (value := function(params)) is None:
            raise CostError("The function returns None. Is its `return` missing?")
        names, parts, treedef = trees.flatten(value, lambda v: isinstance(v, list | tuple))
        if any(jnp.iscomplexobj(jnp.asarray(part)) for part in parts):
            raise CostError("The function is complex. Return its real and imaginary parts.")
        leaves = [jnp.asarray(part, float) for part in parts]
        shapes, dtypes = zip(*((leaf.shape, leaf.dtype) for leaf in leaves))
        names = ["value" + name[1:] if name.partition("[")[0] == "p" else name for name in names]
        outputs.append(Layout(treedef, shapes, dtypes, tuple(names)))
        return outputs[-1].join(leaves)

    traced = trace_user(as_vector, layout, (), (), "function", start=x, bounds=box).function
    refuse_out_of_range(traced)
    return _of_used_leaves(replace(traced, data=snapshot(traced.data)), layout), outputs[-1]


def _of_used_leaves(function: Traced, layout: Layout) -> Quantity:
    """Of thousands of parameters, a derived value usually reads a few."""
    program, count = function.program, len(layout.shapes)
    read = {slot for op in program.ops for slot in op.inputs} | set(program.outputs)
    used = [i for i in range(count) if program.inputs[i] in read] or [0]
    inputs = (*(program.inputs[i] for i in used), *program.inputs[count:])
    parts = (
        tuple(kind[i] for i in used) for kind in (layout.shapes, layout.dtypes, layout.leaf_names)
    )
    entries = np.concatenate([np.arange(*layout.offsets[i : i + 2]) for i in used])
    smaller = Layout(jax.tree.structure(used), *parts)  # type: ignore[arg-type]
    return Quantity(Traced(function.data, replace(program, inputs=inputs)), smaller, entries)
