"""Rewrites a function for the CPU. It comes after autodiff, so it serves all derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgd.problem.arrays import Array
from jaxgd.problem.cpu.blocks import Rows, run_in_blocks
from jaxgd.problem.cpu.columns import LONGEST_AXIS, by_columns, is_narrow
from jaxgd.problem.cpu.fusion import suits_a_kernel
from jaxgd.problem.cpu.kernels import run_ops, with_quick_powers
from jaxgd.problem.program import Program, trace


def tuned(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    rows: Rows,
    split: dict[int, list[Array]],
) -> Any:
    """`function(*arguments)` to rounding. It cannot be differentiated.

    Any `rows` are taken in blocks. `split` has the columns of matrices that it reads, by `id`.
    """
    program, closed_over, shapes = trace(function, *arguments, keep_rules=False)
    inputs = [*jax.tree.leaves(arguments), *closed_over]
    varying = program.downstream(program.inputs[: len(inputs) - len(closed_over)])
    if apply := with_quick_powers(program, varying):
        program, inputs, _ = trace(functools.partial(program.run, inputs, apply))
    length = rows.length or _longest_axis(program)
    # On many rows, a product reads a matrix faster than its columns can be picked out.
    has_matrix = any(rows.length in a.shape and a.size > length for a in program.input_shapes())
    has_matrix &= all(suits_a_kernel(op, program) for op in program.ops if op.name == "dot_general")
    if is_narrow(program, length) and not has_matrix:
        program, inputs, _ = trace(functools.partial(by_columns, program, length, inputs, split))
    values = program.slots(inputs)
    if rows.length:
        run_in_blocks(program, values, rows)
    else:
        run_ops(program.ops, values)
    return jax.tree.unflatten(jax.tree.structure(shapes), [values[s] for s in program.outputs])


def _longest_axis(program: Program) -> int:
    return max((n for aval in program.avals for n in aval.shape if n > LONGEST_AXIS), default=-1)
