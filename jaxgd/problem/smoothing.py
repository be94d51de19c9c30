"""A cost with its corners rounded: abs, maximum, minimum and relu, each over a given width."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.program.program import Op


def _rounded_abs(u: Array, width: Array) -> Array:
    """What a logarithmic barrier makes of |u|. Newton's method is provably at ease on it."""
    root = jnp.sqrt(width * width + u * u)
    return root - width * jnp.log((width + root) / (2 * width))


def _evaluate(objective: Objective, x: Array, absolute: Callable[[int, Array], Array]) -> Array:
    """The cost, with `absolute(i, u)` in the place of |u| at the i-th corner."""
    corners = {
        id(objective.function.program.ops[at]): i for i, at in enumerate(objective.traits.corners)
    }

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        if id(op) not in corners:
            return op(*inputs)
        if op.name == "abs":
            return [absolute(corners[id(op)], inputs[0])]
        a, b = inputs if len(inputs) == 2 else (inputs[0], 0)
        return [(a + b + (-1 if op.name == "min" else 1) * absolute(corners[id(op)], a - b)) / 2]

    function = objective.function
    return function.program.run([*objective.layout.leaves(x), *function.data], apply)[0]


def corner_offsets(objective: Objective, x: Array) -> list[Array]:
    """For each corner, how far its argument is from it."""
    offsets = []

    def noted(_: int, u: Array) -> Array:
        offsets.append(u)
        return jnp.abs(u)

    _evaluate(objective, x, noted)
    return offsets


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smoothed(Objective):
    widths: Array = None

    def plain_value(self, x: Array) -> Array:
        return _evaluate(self, x, lambda i, u: _rounded_abs(u, self.widths[i].astype(u.dtype)))


def smoothed(objective: Objective, widths: Array) -> Smoothed:
    parts = {field.name: getattr(objective, field.name) for field in fields(Objective)}
    return Smoothed(**parts, widths=widths)
