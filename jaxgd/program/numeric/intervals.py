"""Carries the bounds on the parameters to the arguments of `numeric`, by interval arithmetic."""

import functools
from typing import Any

import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.program.numeric import primitive
from jaxgd.program.program import Op, Traced
from jaxgd.program.retrace import at_line_of, retraced

Interval = tuple[Array, Array]

# These never fall when one of their float inputs rises.
RISING = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "copy"),
    *("concatenate", "stack", "unstack", "tile", "gather", "dynamic_slice", "select_n", "pad"),
    *("add", "max", "min", "reduce_sum", "reduce_max", "reduce_min", "cumsum", "stop_gradient"),
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "tanh", "logistic", "atan", "asinh"),
    "convert_element_type",
}


def within_bounds(function: Traced, layout: Layout, low: Array, high: Array) -> Traced:
    """The same function, whose finite differences keep to what the bounds allow each argument."""
    program = function.program
    if not any(op.name == primitive.NAME for op in program.ops):
        return function
    varying = program.downstream(program.inputs[: len(layout.shapes)])

    def bounded(*inputs: Array) -> list[Array]:
        values = program.slots(inputs[:-2])
        known = dict(zip(program.inputs, zip(*map(layout.leaves, inputs[-2:]))))

        def interval(slot: int) -> Interval:
            if slot in varying and program.avals[slot].dtype.kind == "f":
                unknown = (jnp.full_like(values[slot], end) for end in (-jnp.inf, jnp.inf))
                return known.get(slot) or tuple(unknown)
            return values[slot], values[slot]

        for op in program.ops:
            operands = [values[slot] for slot in op.inputs]
            if op.name == primitive.NAME:
                count = len(op.params["call"].shapes)
                for i, slot in enumerate(op.inputs[:count]):
                    if slot in known:
                        operands[count + i], operands[2 * count + i] = known[slot]
            elif not known.keys().isdisjoint(op.inputs) and _is_on_floats(op, program, varying):
                known.update(zip(op.outputs, _of(op, list(map(interval, op.inputs)))))
            with at_line_of(op):
                values.update(zip(op.outputs, op(*operands)))
        return [values[slot] for slot in program.outputs]

    return retraced(function, bounded, low, high)


def _is_on_floats(op: Op, program: Any, varying: set[int]) -> bool:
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
