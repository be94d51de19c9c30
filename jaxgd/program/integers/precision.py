"""Integers become float64, as in NumPy, where JAX would make float32 of all but 64-bit ones.

The float32 that the user asks for, by a cast or by their parameters, is left as it is.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.program.integers import watch
from jaxgd.program.program import CUSTOM_RULES, JAX_FOLDER, Op, Program, Traced, nested
from jaxgd.program.retrace import at_line_of, retraced

CASTS = {"astype", "_astype", "asarray", "array", "convert_element_type"}
TIED_TO_TYPE = {"bitcast_convert_type", "nextafter", "reduce_precision", "complex", "fft"}
# JAX's own functions, such as log10 and deg2rad, round these to the type that they work in.
CONSTANTS = {
    float(np.float32(value)): value
    for base in (math.pi, 2 * math.pi, math.pi / 180, math.log(2), math.log(10), math.sqrt(2))
    for value in (base, 1 / base)
}


def at_full_precision(function: Traced) -> Traced:
    program = function.program
    converts = [op for op in program.ops if _is_to_single(op, program, "biu")]
    if not converts or not jax.config.jax_enable_x64:
        return function
    params = program.inputs[: len(program.inputs) - len(function.data)]
    if all(program.avals[slot].dtype != np.float64 for slot in params):
        # Work in float32 stays there, where that holds the integers exactly, as it does in NumPy.
        converts = [op for op in converts if program.avals[op.inputs[0]].dtype.itemsize >= 4]
    varying = program.downstream(params)
    begun = {op.outputs[0] for op in converts if not _is_asked_for(op)}
    stemming = program.downstream(begun)  # `jnp.quantile` works in float64, and then rounds
    inner = (op for op in program.ops if op.within and _is_to_single(op, program, "f"))
    begun |= {op.outputs[0] for op in inner if op.inputs[0] in stemming - varying}
    readers = (op for op in program.ops if not begun.isdisjoint(op.inputs))
    if not any(_can_widen(op, program, varying - begun) for op in readers):
        return function
    numbers = {
        slot: _unrounded(value)
        for slot, value in zip(program.inputs[::-1], function.data[::-1])
        if isinstance(value, np.ndarray) and value.dtype == np.float32 and not value.ndim
    }

    def widened(*inputs: Any) -> list[Any]:
        values = program.slots(inputs)
        _run(program, values, dict(numbers), set(), begun, varying)
        return [values[slot] for slot in program.outputs]

    return retraced(function, widened)


def _run(
    program: Program,
    values: dict[int, Any],
    precise: dict[int, Any],
    wide: set[int],
    begun: set[int],
    varying: set[int],
) -> None:
    """Fills in `values`, in their own types, and `precise`, which has some of them in float64.

    The `wide` slots stem from integers. The other precise values are used only beside those.
    """

    def as_double(slot: int) -> Any:
        if slot in precise or program.avals[slot].dtype != np.float32:
            return precise.get(slot, values[slot])
        return jax.lax.convert_element_type(values[slot], np.float64)

    for op in program.ops:
        is_wide = not wide.isdisjoint(op.inputs) or not begun.isdisjoint(op.outputs)
        is_fixed = varying.isdisjoint(op.inputs)
        with at_line_of(op):
            if op.name == "convert_element_type" and op.params["new_dtype"] == np.float32:
                is_kept = is_wide or not _is_asked_for(op)
                results = [jnp.astype(as_double(op.inputs[0]), np.float64)] if is_kept else None
            elif (is_wide or is_fixed) and _can_widen(op, program, varying, wide):
                is_product = op.params.get("preferred_element_type") == np.float32
                changes = {"preferred_element_type": np.dtype(np.float64)} if is_product else {}
                results = op(*map(as_double, op.inputs), **changes)
            elif is_wide and is_fixed and op.name in CUSTOM_RULES:
                results = _inside(op, [values[s] for s in op.inputs], [*map(as_double, op.inputs)])
            else:
                results = None
            singles = [slot for slot in op.outputs if program.avals[slot].dtype == np.float32]
            precise.update((s, r) for s, r in zip(op.outputs, results or ()) if s in singles)
            if results is None or not is_wide:
                values.update(zip(op.outputs, op(*(values[slot] for slot in op.inputs))))
                continue
            wide.update(singles)
            for slot, result in zip(op.outputs, results):
                values[slot] = jnp.astype(result, np.float32) if slot in singles else result


def _inside(op: Op, inputs: Sequence[Any], doubles: Sequence[Any]) -> list[Any]:
    """A function with a custom rule, such as softplus. Data needs no derivative."""
    (body,) = nested(op)
    values, precise = body.slots([*inputs, *body.constants]), dict(zip(body.inputs, doubles))
    _run(body, values, precise, set(precise), set(), set())
    return [precise.get(slot, values[slot]) for slot in body.outputs]


def _can_widen(op: Op, program: Program, varying: set[int], wide: Any = ()) -> bool:
    """Not if it meets a float32 that depends on the parameters, or is bound to its types."""
    singles = [slot for slot in op.inputs if program.avals[slot].dtype == np.float32]
    if not singles or any(slot in varying and slot not in wide for slot in singles):
        return False
    is_opaque = op.has_effects or "callback" in op.name or any(True for _ in nested(op))
    is_library = op.primitive.multiple_results and op.name not in ("sort", "split", watch.BARRIER)
    return not (is_opaque or is_library or op.name in TIED_TO_TYPE)


def _is_to_single(op: Op, program: Program, kinds: str) -> bool:
    is_conversion = op.name == "convert_element_type" and op.params["new_dtype"] == np.float32
    return is_conversion and program.avals[op.inputs[0]].dtype.kind in kinds


def _is_asked_for(op: Op) -> bool:
    """Whether the conversion is the user's own cast, and not a promotion that JAX chose."""
    if op.within or op.source.traceback is None:
        return False
    called = []
    for code in op.source.traceback.raw_frames()[0]:
        if not code.co_filename.startswith((JAX_FOLDER, watch.__file__)):
            break
        called.append(code.co_name)
    return not CASTS.isdisjoint(called[-2:])


def _unrounded(value: np.ndarray) -> np.float64:
    """The number that was most likely written, given its nearest float32."""
    return np.float64(CONSTANTS.get(float(value), str(value)))
