"""Carries the bounds on the parameters to the arguments of `numeric`, by interval arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.numeric import primitive
from jaxgd.program.program import Op, Program, Traced, nested, scan_parts
from jaxgd.program.retrace import MOVING, at_line_of, retraced

Interval = tuple[Array, Array]

# These never fall when one of their float inputs rises.
RISING = {
    *MOVING,
    *("add", "max", "min", "reduce_sum", "reduce_max", "reduce_min", "cumsum", "stop_gradient"),
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "tanh", "logistic", "atan", "asinh"),
    "convert_element_type",
}


def within_bounds(function: Traced, layout: Layout, low: Array, high: Array) -> Traced:
    """The same function, whose finite differences keep to what the bounds allow each argument."""
    program = function.program
    if primitive.NAME not in program.names:
        return function

    def bounded(*inputs: Array) -> list[Array]:
        known = dict(zip(program.inputs, zip(*map(layout.leaves, inputs[-2:]))))
        return _run(program, inputs[:-2], program.inputs[: len(layout.shapes)], known)

    return retraced(function, bounded, low, high)


def _run(
    program: Program, inputs: Sequence[Array], moving: Sequence[int], known: dict[int, Interval]
) -> list[Array]:
    """The outputs. The inputs `moving` depend on the parameters, some within `known` intervals."""
    values, varying = program.slots(inputs), program.downstream(moving)

    def interval(slot: int) -> Interval:
        if slot in varying and program.avals[slot].dtype.kind == "f":
            everywhere = functools.partial(jnp.full_like, values[slot])
            return known.get(slot) or (everywhere(-jnp.inf), everywhere(jnp.inf))
        return values[slot], values[slot]

    for op in program.ops:
        operands, call = [values[slot] for slot in op.inputs], op.__call__
        if op.name == primitive.NAME:
            count = len(op.params["call"].shapes)
            for i, slot in enumerate(op.inputs[:count]):
                if slot in known:
                    operands[count + i], operands[2 * count + i] = known[slot]
        elif op.name == "scan" and primitive.NAME in next(nested(op)).names:
            call = functools.partial(_scan, op, program, varying, known)
        elif not known.keys().isdisjoint(op.inputs) and _is_on_floats(op, program, varying):
            known.update(zip(op.outputs, _of(op, list(map(interval, op.inputs)))))
        with at_line_of(op):
            values.update(zip(op.outputs, call(*operands)))
    return [values[slot] for slot in program.outputs]


def _scan(
    op: Op, program: Program, varying: set[int], known: dict[int, Interval], *inputs: Array
) -> list[Array]:
    """Intervals go into the body with what it reads. Nothing is known of what it carries."""
    (body,), (first, count) = nested(op), scan_parts(op, program)
    slots, last = list(zip(op.inputs, body.inputs)), first + count
    moving = [inner for outer, inner in slots if outer in varying] + list(body.inputs[first:last])
    fixed, sliced = (
        {inner: known[outer] for outer, inner in part if outer in known}
        for part in (slots[:first], slots[last:])
    )

    def turn(carry: list[Array], xs: Any) -> tuple[list[Array], list[Array]]:
        given = [*inputs[:first], *carry, *xs[0], *body.constants]
        results = _run(body, given, moving, fixed | xs[1])
        return results[:count], results[count:]

    settings = {name: op.params[name] for name in ("length", "reverse")}
    carry, ys = lax.scan(turn, list(inputs[first:last]), (inputs[last:], sliced), **settings)
    return [*carry, *ys]


def _is_on_floats(op: Op, program: Program, varying: set[int]) -> bool:
    slots = (*op.outputs, *varying.intersection(op.inputs))
    return all(getattr(program.avals[slot].dtype, "kind", "") == "f" for slot in slots)


def _of(op: Op, inputs: list[Interval]) -> list[Interval]:
    """An interval for each output, or none at all if there is no rule."""
    lows, highs = zip(*inputs)
    if op.name in RISING:
        if op.name == "sqrt":
            lows = (jnp.maximum(lows[0], 0),)
        return list(map(_whole_where_nan, op(*lows), op(*highs)))
    if op.name == "neg":
        return [(-highs[0], -lows[0])]
    if op.name == "sub":
        return [_whole_where_nan(op(lows[0], highs[1])[0], op(highs[0], lows[1])[0])]
    power = {"square": 2, "abs": 2, "integer_pow": op.params.get("y")}.get(op.name)
    if op.name not in ("mul", "div") and power is None:
        return []
    corners = [op(a, *b)[0] for a in inputs[0] for b in (zip(inputs[1]) if inputs[1:] else [()])]
    corners = [jnp.where(jnp.isnan(corner), 0, corner) for corner in corners]  # 0 times infinity
    low, high = (functools.reduce(extreme, corners) for extreme in (jnp.minimum, jnp.maximum))
    has_zero = (lows[-1] < 0) & (highs[-1] >= 0)
    if op.name == "div" or (power is not None and power < 0):
        return [(jnp.where(has_zero, -jnp.inf, low), jnp.where(has_zero, jnp.inf, high))]
    return [(jnp.where(has_zero, 0, low) if power and power % 2 == 0 else low, high)]


def _whole_where_nan(low: Array, high: Array) -> Interval:
    return jnp.where(jnp.isnan(low), -jnp.inf, low), jnp.where(jnp.isnan(high), jnp.inf, high)
