"""A cost with its corners rounded: abs, maximum, minimum and relu, each over a given width."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.program.program import Op

REDUCTIONS = ("reduce_max", "reduce_min")
BARRIER_ROUNDS = 7  # each about doubles the digits


def _rounded_abs(u: Array, width: Array) -> Array:
    """What a logarithmic barrier makes of |u|. Newton's method is provably at ease on it.

    It is written as its own Taylor series, whose Hessian takes a fifth of the work.
    """
    at = lax.stop_gradient(u)
    root, move = jnp.sqrt(width * width + at * at), u - at
    value = root - width * jnp.log((width + root) / (2 * width))
    return value + move * (at / (width + root)) + move**2 * (width / (2 * root * (width + root)))


def _rounded_max(u: Array, axes: tuple[int, ...], width: Array) -> Array:
    """The same for a maximum: the least, over t, of t - width * sum(log(t - u))."""
    top = lax.stop_gradient(u.max(axes, keepdims=True))
    gaps = (top - u) / width

    def improved(t: Array, gaps: Array) -> Array:
        """Newton's step on 1 / sum(1 / (t + gaps)) = 1, which is nearly linear in t."""
        shares = 1 / (t + gaps)
        total = shares.sum(axes, keepdims=True)
        return t + total * (total - 1) / (shares * shares).sum(axes, keepdims=True)

    t = jnp.ones_like(top)
    for _ in range(BARRIER_ROUNDS):
        t = improved(t, lax.stop_gradient(gaps))
    t = improved(t, gaps)  # one step from the solution has the solution's derivative
    return (top + width * (t - jnp.log(t + gaps).sum(axes, keepdims=True))).squeeze(axes)


def _offset(op: Op, inputs: list[Any]) -> Array:
    """How far the arguments are from the corner."""
    if op.name in REDUCTIONS:
        return inputs[0] - jnp.expand_dims(op(*inputs)[0], op.params["axes"])
    return inputs[0] - inputs[1] if len(inputs) == 2 else inputs[0]


def _rounded(op: Op, inputs: list[Any], width: Array) -> Array:
    sign = -1 if op.name in ("min", "reduce_min") else 1
    if op.name in REDUCTIONS:
        return sign * _rounded_max(sign * inputs[0], op.params["axes"], width)
    absolute = _rounded_abs(_offset(op, inputs), width)
    return absolute if op.name == "abs" else (sum(inputs) + sign * absolute) / 2


def _evaluate(
    objective: Objective, x: Array, at_corner: Callable[[int, Op, list[Any]], Array]
) -> Array:
    """The cost, with `at_corner(i, op, inputs)` in the place of the i-th corner."""
    function = objective.function
    corners = {id(function.program.ops[at]): i for i, at in enumerate(objective.traits.corners)}

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        return [at_corner(corners[id(op)], op, inputs)] if id(op) in corners else op(*inputs)

    return function.program.run([*objective.layout.leaves(x), *function.data], apply)[0]


def corner_offsets(objective: Objective, x: Array) -> list[Array]:
    """For each corner, how far its argument is from it."""
    offsets = []

    def noted(_: int, op: Op, inputs: list[Any]) -> Array:
        offsets.append(_offset(op, inputs))
        return op(*inputs)[0]

    _evaluate(objective, x, noted)
    return offsets


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smoothed(Objective):
    widths: Array = None

    def plain_value(self, x: Array) -> Array:
        def rounded(i: int, op: Op, inputs: list[Any]) -> Array:
            return _rounded(op, inputs, self.widths[i].astype(inputs[0].dtype))

        return _evaluate(self, x, rounded)


def smoothed(objective: Objective, widths: Array) -> Objective:
    parts = {field.name: getattr(objective, field.name) for field in fields(Objective)}
    return Smoothed(**parts, widths=widths)
