"""Applies both rules for integers to a program.

They become floats at full precision (`precision.py`), and arithmetic on them does not wrap unseen
(`wrapping.py`). A program that neither rule touches is returned as it is.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend import core

from jaxgd.inputs.arrays import default_float, refuse_lost_digits
from jaxgd.program.integers.precision import at_full_precision
from jaxgd.program.integers.watch import is_narrow, without_barriers
from jaxgd.program.integers.wrapping import without_wrapping
from jaxgd.program.program import Op, Program, Traced, flattened

LOOPS = ("scan", "while", "cond")


def with_exact_integers(
    function: Traced,
    names: Sequence[str],
    unknown: Collection[int],
    saw_abs: bool,
    is_body: bool = False,
) -> Traced:
    """`names` are those of all inputs. The data at the positions `unknown` may be replaced."""
    program = function.program
    if not any(getattr(aval.dtype, "kind", "") in "biu" for aval in program.avals):
        return replace(function, program=without_barriers(program))
    if default_float().itemsize < 8:
        _refuse_lost_digits(function, names)
    function = replace(function, program=_in_loops(program))
    function = without_wrapping(at_full_precision(function), unknown, saw_abs, is_body)
    return replace(function, program=without_barriers(function.program))


def _refuse_lost_digits(function: Traced, names: Sequence[str]) -> None:
    """With 64-bit mode off there is no wider float, for integer data that is converted as it is."""
    program = function.program
    data = dict(zip(program.inputs[::-1], zip(function.data[::-1], names[::-1])))
    for op in program.ops:
        if op.name == "convert_element_type" and op.inputs[0] in data:
            array, name = data[op.inputs[0]]
            if is_narrow(array) and op.params["new_dtype"] == default_float():
                refuse_lost_digits(array, name)


def _in_loops(program: Program) -> Program:
    """The same rules inside each loop or branch that is handed an array of narrow integers."""
    data = program.downstream(s for s in program.inputs if is_narrow(program.avals[s]))

    def is_handed(op: Op) -> bool:
        avals = (program.avals[slot] for slot in op.inputs if slot in data)
        return op.name in LOOPS and any(is_narrow(a) and a.dtype != bool and a.ndim for a in avals)

    def rewritten(op: Op) -> Op:
        return op._replace(params={key: _body(value) for key, value in op.params.items()})

    if not data or not any(map(is_handed, program.ops)):
        return program
    return replace(program, ops=tuple(rewritten(op) if is_handed(op) else op for op in program.ops))


def _body(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_body, value))
    if not isinstance(value, core.ClosedJaxpr):
        return value
    body = flattened(value)
    given = Traced(body.constants, replace(body, constants=()))
    exact = with_exact_integers(given, [""] * len(body.inputs), (), saw_abs=False, is_body=True)
    if exact.program is given.program:
        return value
    return jax.make_jaxpr(lambda *inputs: exact(*inputs))(*value.in_avals)
