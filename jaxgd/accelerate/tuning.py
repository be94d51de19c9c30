"""Rewrites a function for the CPU. It comes after autodiff, so it serves all derivatives."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax

from jaxgd.accelerate.blocking import CACHED_BLOCK
from jaxgd.accelerate.blocks import Rows, run_in_blocks
from jaxgd.accelerate.columns import LONGEST_AXIS, by_columns, is_narrow, split_narrow
from jaxgd.accelerate.fusion import as_one_kernel, suits_a_kernel
from jaxgd.accelerate.kernels import IS_OLD_XLA, run_ops, with_quick_powers
from jaxgd.inputs.arrays import Array
from jaxgd.problem.evaluator import Evaluator
from jaxgd.program.program import Program, trace

# XLA stops at 256 bits unless asked. Before jax 0.12, it miscompiles `atan` at 512.
WIDE_VECTORS = () if IS_OLD_XLA else (("xla_cpu_prefer_vector_width", 512),)
SAMPLED_FROM = 100_000  # rows
SAMPLE_EVERY = 37  # a prime, which few periods in the data share


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tuned(Evaluator):
    rows: Rows = jax.tree.static()
    split: dict[int, list[Array]] | None = None  # the columns of matrices, by position in the data

    @property
    def path(self) -> str:
        return "blocks" if self.streams else "plain"

    @property
    def options(self) -> tuple[tuple[str, Any], ...]:
        return WIDE_VECTORS

    @property
    def streams(self) -> bool:
        return self.rows.length > 0

    def evaluate(self, objective: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        split = {id(objective.function.data[i]): parts for i, parts in (self.split or {}).items()}
        return tuned(function, arguments, self.rows, split)

    def loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if self.rows.mesh else as_one_kernel(function, *arguments)

    def prepared(self, objective: Any) -> Self:
        return self if self.streams else replace(self, split=split_narrow(objective.function.data))

    def width(self, widest: int) -> int:
        return max(widest // self.rows.length, 1) * CACHED_BLOCK if self.streams else widest

    def sampled(self) -> Self | None:
        if self.rows.length < SAMPLED_FROM:
            return None
        return replace(self, rows=self.rows._replace(every=SAMPLE_EVERY))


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
