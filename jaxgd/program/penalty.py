"""The proof that a program is some cost plus an L1 penalty: a weighted sum of |parameter|.

As in `degree`, it goes by allow-lists. The weights may be computed from data in any way.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from jaxgd.program.degree import LINEAR, LINEAR_IN
from jaxgd.program.program import Op, Program, upstream
from jaxgd.runtime.cache import MAX_COMPILED

SUMS = {"add", "add_any", "sub", "reduce_sum", "cumsum", "scatter-add"}


class Penalty(NamedTuple):
    rest: Program  # takes the absolute values after its other inputs, and is linear in them
    arguments: Program  # gives what they are taken of


class Product(NamedTuple):
    """A program's largest product of a fixed matrix with some of its parameters."""

    op: Op
    side: int  # of the parameters, among the operation's inputs
    outer: Program  # takes the product after the parameters
    operand: Program  # gives the vector that is multiplied


@functools.lru_cache(maxsize=MAX_COMPILED)
def penalty_of(program: Program, leaves: int) -> Penalty | None:
    """The penalty of a program whose first `leaves` inputs are the parameters, if it has one."""
    if "abs" not in program.names or program.has_effects:
        return None
    program, params = _without_needless_abs(program), program.inputs[:leaves]
    varying, selected = program.downstream(params), _selections(program, params)
    ops = [op for op in program.ops if op.name == "abs" and op.inputs[0] in selected]
    ops = [op for op in ops if _is_added(op.outputs[0], program, varying)]
    if not ops:
        return None
    rest = _cut(program, [op.outputs[0] for op in ops], len(program.inputs))
    return Penalty(rest, _giving(program, [op.inputs[0] for op in ops]))


@functools.lru_cache(maxsize=MAX_COMPILED)
def product_of(program: Program, leaves: int) -> Product | None:
    params = program.inputs[:leaves]
    varying, selected = program.downstream(params), _selections(program, params)

    def is_linear_predictor(op: Op, side: int) -> bool:
        vector, others = op.inputs[side], op.inputs[:side] + op.inputs[side + 1 :]
        if vector not in selected or not varying.isdisjoint(others):
            return False
        if op.name == "sparse_product":
            return program.avals[vector].size == program.avals[vector].shape[0]
        summed, batch = op.params["dimension_numbers"]
        lengths = [program.avals[vector].shape[axis] for axis in summed[side]]
        is_matrix = program.avals[others[0]].ndim == 2 and not batch[0]
        return is_matrix and lengths == [program.avals[vector].size]

    products = [op for op in program.ops if op.name in ("dot_general", "sparse_product")]
    found = [(op, side) for op in products for side in (0, 1) if is_linear_predictor(op, side)]
    if not found:
        return None
    op, side = max(found, key=lambda pair: program.avals[pair[0].inputs[pair[1]]].size)
    return Product(op, side, _cut(program, op.outputs, leaves), _giving(program, [op.inputs[side]]))


def _giving(program: Program, slots: Sequence[int]) -> Program:
    return replace(program, ops=tuple(upstream(program.ops, slots)), outputs=tuple(slots))


def _cut(program: Program, slots: Sequence[int], position: int) -> Program:
    """The program with the values in `slots` as further inputs, from that `position` on."""
    ops = tuple(op for op in program.ops if set(slots).isdisjoint(op.outputs))
    inputs = (*program.inputs[:position], *slots, *program.inputs[position:])
    return _giving(replace(program, ops=ops, inputs=inputs), program.outputs)


def _without_needless_abs(program: Program) -> Program:
    """|u|**2 is u**2, as an elastic net that is written with norms has it."""
    sources = {
        op.outputs[0]: op.inputs[0]
        for op in program.ops
        if op.name == "abs" and _is_real(program, op.inputs[0])
    }

    def direct(op: Op) -> Op:
        is_even = op.name == "square" or (op.name == "integer_pow" and op.params["y"] % 2 == 0)
        return op._replace(inputs=(sources.get(op.inputs[0], op.inputs[0]),)) if is_even else op

    return _giving(replace(program, ops=tuple(map(direct, program.ops))), program.outputs)


def _is_real(program: Program, slot: int) -> bool:
    return jnp.issubdtype(program.avals[slot].dtype, jnp.floating)


def _linear_operands(op: Op, program: Program, varying: set[int]) -> Sequence[int]:
    """The inputs in which `op` is linear with fixed coefficients. None, unless that is proved."""
    moving = [i for i, slot in enumerate(op.inputs) if slot in varying]
    if not all(_is_real(program, slot) for slot in op.outputs):
        return ()
    if op.name in LINEAR or op.name == "convert_element_type":
        return op.inputs
    if op.name in ("mul", "dot_general"):
        return [op.inputs[moving[0]]] if len(moving) == 1 else ()
    positions = LINEAR_IN.get(op.name, ())
    return [op.inputs[i] for i in positions] if set(moving) <= set(positions) else ()


def _selections(program: Program, params: Sequence[int]) -> set[int]:
    """The slots in which each number is a fixed multiple of one parameter."""
    varying = program.downstream(params)
    found = {*params, *(slot for slot, value in program.literals.items() if value == 0)}
    for op in program.ops:
        if not found.isdisjoint(op.inputs) and op.name not in SUMS and op.name != "dot_general":
            operands = _linear_operands(op, program, varying)
            if operands and found.issuperset(operands):
                found.update(op.outputs)
    return found & varying


def _is_added(slot: int, program: Program, varying: set[int]) -> bool:
    """Whether the output is a fixed linear function of `slot`, plus what does not depend on it."""
    reached = program.downstream([slot])
    return all(
        reached.intersection(op.inputs).issubset(_linear_operands(op, program, varying))
        for op in program.ops
        if not reached.isdisjoint(op.inputs)
    )
