"""Rewrites a function for the CPU. It comes after autodiff, so it serves all derivatives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax

from jaxgd.accelerate.blocking import CACHED_BLOCK
from jaxgd.accelerate.blocks import Rows, proved_rows, run_in_blocks
from jaxgd.accelerate.columns import LONGEST_AXIS, by_columns, is_narrow, split_narrow
from jaxgd.accelerate.fragile import CONTINUOUS, EDGE_AT_ZERO, SUMS, fragile_ops
from jaxgd.accelerate.fusion import as_one_kernel, suits_a_kernel
from jaxgd.accelerate.invariants import Hoisting, in_two
from jaxgd.accelerate.kernels import IS_OLD_XLA, run_ops
from jaxgd.accelerate.reciprocals import divides_by_number, with_reciprocals
from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.program.program import Program, trace, without_repeats
from jaxgd.program.rows import COMPARING, OVER_ROWS, kind_of
from jaxgd.runtime import devices
from jaxgd.runtime.cache import MAX_COMPILED

WIDE_VECTORS = (("xla_cpu_prefer_vector_width", 512),)  # XLA stops at 256 bits unless asked
# Before jax 0.12, wide vectors miscompile `atan`, so there they serve only what has been checked.
RIGHT_WHEN_WIDE = {*CONTINUOUS, *EDGE_AT_ZERO, *COMPARING, "select_n", "custom_jvp_call"} - {"atan"}
RIGHT_WHEN_WIDE |= {"convert_element_type", "and", "or", "not", "iota", "gather", "dynamic_slice"}
SAMPLED_FROM = 100_000  # rows
SAMPLE_EVERY = 37  # a prime, which few periods in the data share


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tuned(Hoisting):
    rows: Rows = jax.tree.static()
    may_reorder: bool = jax.tree.static(default=True)  # the terms of sums other than over rows
    is_wide: bool = jax.tree.static(default=True)
    by_reciprocal: bool = jax.tree.static(default=False)
    split: dict[int, list[Array]] | None = None  # the columns of matrices, by position in the data

    unrolls = True

    @property
    def path(self) -> str:
        return "blocks" if self.streams else "plain"

    @property
    def options(self) -> tuple[tuple[str, Any], ...]:
        return WIDE_VECTORS if self.is_wide else ()

    @property
    def streams(self) -> bool:
        return self.rows.length > 0

    def evaluate(self, objective: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        program, closed_over, shapes = trace(function, *arguments, keep_rules=False)
        program = without_repeats(with_reciprocals(program) if self.by_reciprocal else program)
        inputs, rows = [*jax.tree.leaves(arguments), *closed_over], self.rows
        length = rows.length or _longest_axis(program)
        if self.may_reorder and is_narrow(program, length) and not _has_matrix(program, rows):
            data = objective.function.data
            split = {id(data[i]): parts for i, parts in (self.split or {}).items()}
            spelled = functools.partial(by_columns, program, length, inputs, split)
            program, inputs, _ = trace(spelled)
        values = program.slots(inputs)
        if self.streams:
            run_in_blocks(program, values, rows)
        else:
            run_ops(program.ops, values, may_reorder=self.may_reorder)
        return jax.tree.unflatten(jax.tree.structure(shapes), [values[s] for s in program.outputs])

    def loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if self.rows.mesh else as_one_kernel(function, *arguments)

    def prepared(self, objective: Any) -> Any:
        objective = super().prepared(objective)
        if self.streams:
            return objective
        split = split_narrow(objective.function.data)
        return replace(objective, evaluator=replace(self, split=split))

    def width(self, widest: int) -> int:
        return max(widest // self.rows.length, 1) * CACHED_BLOCK if self.streams else widest

    def sampled(self) -> Self | None:
        if self.rows.length < SAMPLED_FROM:
            return None
        return replace(self, rows=self.rows._replace(every=SAMPLE_EVERY))


def tuning_for(objective: Objective) -> Tuned:
    function, sharding = objective.function, objective.sharding
    proved = _proved(function.program, len(objective.layout.shapes))
    rows = proved.rows.length
    rows *= devices.splits_only_rows(sharding, function.data, rows)
    is_all = objective.formula is None and objective.constraints is None  # that the proofs saw
    return replace(
        proved,
        rows=Rows(rows, devices.mesh_of(sharding)),
        is_wide=not IS_OLD_XLA or (proved.is_wide and is_all),
        by_reciprocal=proved.by_reciprocal and is_all and objective.modes.is_plain,
    )


@functools.lru_cache(maxsize=MAX_COMPILED)
def _proved(whole: Program, leaves: int) -> Tuned:
    _, program = in_two(whole, leaves)
    rows = proved_rows(program, leaves)
    sums = [op for op in fragile_ops(program) if op.name in SUMS]
    if rows and any(kind_of(op, program, rows) == OVER_ROWS for op in sums):
        rows = 0
    is_exact = IS_OLD_XLA or any(divides_by_number(op, whole) for op in fragile_ops(whole))
    return Tuned(Rows(rows), not sums, whole.names <= RIGHT_WHEN_WIDE, by_reciprocal=not is_exact)


def _has_matrix(program: Program, rows: Rows) -> bool:
    """On many rows, a product reads a matrix faster than its columns can be picked out."""
    products = (op for op in program.ops if op.name == "dot_general")
    is_read = any(rows.length in a.shape and a.size > rows.length for a in program.input_shapes())
    return is_read and all(suits_a_kernel(op, program) for op in products)


def _longest_axis(program: Program) -> int:
    return max((n for aval in program.avals for n in aval.shape if n > LONGEST_AXIS), default=-1)
