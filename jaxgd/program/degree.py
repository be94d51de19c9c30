"""The proof that a program is a polynomial in its parameters, and of what degree.

It goes by an allow-list. Any other primitive that touches the parameters means "not proved".
"""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from jaxgd.program.program import Op, Program, nested, scan_parts

LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "copy_p"),
    *("broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose", "rev", "tile"),
    *("slice", "split", "unstack", "concatenate", "stack", "pad"),
}
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Linear in the operands at these positions, provided that the others are free of the parameters.
LINEAR_IN = {
    "div": (0,),
    "gather": (0,),
    "sparse_product": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "scatter-add": (0, 2),
    "select_n": (1, 2),
}


def degree(program: Program, params: Iterable[int]) -> float:
    """An upper bound on the degree of the outputs in the slots `params`; inf if not proved."""
    return max(_degrees(program, dict.fromkeys(params, 1)), default=0)


def _degrees(program: Program, given: dict[int, float]) -> list[float]:
    known = dict(given)
    for op in program.ops:
        inputs = [known.get(slot, 0) for slot in op.inputs]
        if any(inputs):
            results = _of_scan(op, inputs, program) if op.name == "scan" else None
            results = results or [_of_op(op, inputs, program)] * len(op.outputs)
            known.update(zip(op.outputs, results))
    return [known.get(slot, 0) for slot in program.outputs]


def _of_op(op: Op, inputs: Sequence[float], program: Program) -> float:
    if op.name in LINEAR:
        return max(inputs)
    if op.name in PRODUCTS:
        return sum(inputs)
    if op.name in LINEAR_IN:
        others = [d for i, d in enumerate(inputs) if i not in LINEAR_IN[op.name]]
        return math.inf if any(others) else max(inputs)
    if op.name == "polynomial":  # of x, then the coefficients
        return math.inf if inputs[0] else max(inputs)
    if op.name == "convert_element_type":
        old, new = program.avals[op.inputs[0]].dtype, op.params["new_dtype"]
        loses_nothing = jnp.issubdtype(new, jnp.floating) and jnp.promote_types(old, new) == new
        return inputs[0] if loses_nothing else math.inf
    power = {"square": 2, "integer_pow": op.params.get("y")}.get(op.name)
    if op.name == "pow" and op.inputs[1] in program.literals:
        power = float(program.literals[op.inputs[1]])
    return inputs[0] * power if power in (1, 2) else math.inf


def _of_scan(op: Op, inputs: Sequence[float], program: Program) -> list[float] | None:
    """A loop, such as Horner's rule, is proved if the degrees that it carries stop growing."""
    (body,) = nested(op)
    first, count = scan_parts(op, program)
    inputs = list(inputs)
    for _ in range(2 * count + 2):
        outputs = _degrees(body, dict(zip(body.inputs, inputs)))
        carried = list(map(max, inputs[first : first + count], outputs[:count]))
        if carried == inputs[first : first + count]:
            return carried + outputs[count:]
        inputs[first : first + count] = carried
    return None
