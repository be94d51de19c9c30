"""Finds where a NaN or infinity comes from, by running the program one operation at a time.

Only a run that has already met one pays for this.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import first_not_finite
from jaxgd.problem.problem import Problem
from jaxgd.program.program import Op, Program
from jaxgd.program.source import line_of

BOUND = (
    "Start where its argument is positive, and keep it so with bounds= or by fitting a logarithm."
)
CURES = {
    "log": BOUND,
    "log1p": "Its argument must stay above -1. Use bounds= to keep it there.",
    "sqrt": "Its argument must be positive: at 0 the slope is infinite. Add a tiny constant under "
    "the root, or use bounds=.",
    "norm": "A norm has no gradient at zero. Write jnp.sum(v**2) for its square, or start away "
    "from zero.",
    "pow": "A fractional power needs a positive base. Use bounds=, or add a tiny constant to it.",
    "div": "It divides by zero. Start elsewhere, or keep the divisor from zero with bounds=.",
    "exp": "It overflows. Scale the data, start nearer, or use jnp.logaddexp or jax.nn.sigmoid.",
    "gather": "An index is out of range.",
    "while": "A solver may have failed here, or run out of steps. Start nearer.",
}
CURES["rsqrt"] = CURES["std"] = CURES["sqrt"]
WHERE = (
    "jnp.where hides that value from the cost but not from the gradient. Make the argument safe "
    "too, as in jnp.where(ok, {0}(jnp.where(ok, x, 1)), 0)."
)


def locate_not_finite(problem: Problem, x: np.ndarray) -> str:
    """An account, to follow "At the start, ", of why the cost or its gradient is not finite."""
    function, layout = problem.objective.function, problem.layout
    program = problem.trace.function.program  # as written, with its own lines
    data = function.data[: len(problem.trace.function.data)]
    values = program.values([*layout.leaves(x), *data])
    names = dict(zip(program.inputs, [*layout.leaf_names, *problem.trace.data_names]))
    makers = {slot: op for op in program.ops for slot in op.outputs}

    def account(slot: int, subject: str) -> tuple[str, Op | None]:
        origin = _origin(slot, values, makers)
        if origin in makers:
            op = makers[origin]
            return f"{subject}: {_gives(op, values, program, names, len(layout.shapes))}", op
        index = first_not_finite(jnp.asarray(values[origin])) or ()
        place = f" in row {index[0]}" if index else ""
        place += f", column {index[1]}" if len(index) == 2 else ""
        bad = np.asarray(values[origin][index])
        return f"{subject}: {names.get(origin, 'a constant')} has {bad}{place}.", None

    output = program.outputs[0]
    if _is_bad(values[output]):
        text, maker = account(output, "the cost is not finite")
        return f"{text} {_cure(maker) if maker else 'Drop or fill the missing values.'}".strip()

    found = _first_bad_cotangent(program, values, len(layout.shapes))
    if found is None:
        if problem.objective.formula is not None:
            return "the gradient= function is not finite. Run jaxgd.check_gradient on it."
        return "the cost or its derivatives overflow. Scale the data, or start nearer."
    op, slot, is_masked = found
    subject = (
        f"the gradient for {_parameters_of(slot, program, names, len(layout.shapes))} is not finite"
    )
    hidden = [
        s for s in (*op.inputs, *op.outputs) if s not in program.literals and _is_bad(values[s])
    ]
    if hidden:
        text, maker = account(hidden[0], subject)
        cure = WHERE.format(f"jnp.{_title(maker)}" if maker else "f") if is_masked else _cure(maker)
        return f"{text} {cure}".strip()
    cure = WHERE.format(f"jnp.{_title(op)}") if is_masked else _cure(op)
    return f"{subject}: `{_title(op)}` has no finite slope here{line_of(op)}. {cure}".strip()


def _is_bad(value: Any) -> bool:
    value = jnp.asarray(value)
    return bool(jnp.issubdtype(value.dtype, jnp.inexact) and not jnp.isfinite(value).all())


def _origin(slot: int, values: dict[int, Any], makers: dict[int, Op]) -> int:
    """Follow a bad value back to the first slot that holds one."""
    while slot in makers:
        bad = [s for s in makers[slot].inputs if _is_bad(values[s])]
        if makers[slot].name == "select_n":  # only a branch that was taken can be to blame
            which, *cases = makers[slot].inputs
            bad = [
                s
                for i, s in enumerate(cases)
                if _is_bad(jnp.where(values[which] == i, values[s], 0))
            ]
        bad = [s for s in bad if s in makers or np.ndim(values[s]) or len(bad) == 1]
        if not bad:
            break
        slot = bad[0]
    return slot


def _title(op: Op) -> str:
    return op.within if op.within in CURES else op.params.get("name", op.name)


def _cure(op: Op | None) -> str:
    return CURES.get(_title(op), "") if op else ""


def _gives(
    op: Op, values: dict[int, Any], program: Program, names: dict[int, str], leaves: int
) -> str:
    result = next(jnp.asarray(values[s]) for s in op.outputs if _is_bad(values[s]))
    index = first_not_finite(result) or ()
    operands = [values[s] for s in op.inputs if np.shape(values[s]) in (result.shape, ())]
    shown = " and ".join(f"{np.asarray(v[index] if np.ndim(v) else v):.4g}" for v in operands[:2])
    text = f"`{_title(op)}`{f' of {shown}' if shown else ''} gives {np.asarray(result[index])}"
    text += f" in row {index[0]}" if index else ""
    sources = _parameters_of(op.outputs[0], program, names, len(program.inputs))
    return f"{text}{line_of(op)}." + (f" It depends on {sources}." if sources else "")


def _parameters_of(slot: int, program: Program, names: dict[int, str], inputs: int) -> str:
    """The names of those of the first `inputs` inputs that `slot` is computed from."""
    sources = [s for s in program.inputs[:inputs] if slot in program.downstream([s])]
    return ", ".join(list(dict.fromkeys(names[s] for s in sources))[:6])


def _first_bad_cotangent(
    program: Program, values: dict[int, Any], leaves: int
) -> tuple[Op, int, bool] | None:
    """Run backwards. Gives the operation, the input concerned, and if `where` masked the entry."""
    varying = program.downstream(program.inputs[:leaves])
    cotangents = {program.outputs[0]: jnp.ones_like(values[program.outputs[0]])}
    found = None
    for op in reversed(program.ops):
        inputs = [
            s
            for s in op.inputs
            if s in varying and jnp.issubdtype(program.avals[s].dtype, jnp.inexact)
        ]
        outputs = [s for s in op.outputs if s in cotangents]
        if not inputs or not outputs or op.name == "while":
            continue

        def call(chosen: dict[int, Any], op: Op = op, outputs: list[int] = outputs) -> list[Any]:
            results = dict(zip(op.outputs, op(*(chosen.get(s, values[s]) for s in op.inputs))))
            return [results[s] for s in outputs]

        incoming = [cotangents[s] for s in outputs]
        (pulled,) = jax.vjp(call, {s: jnp.asarray(values[s]) for s in inputs})[1](incoming)
        for slot, cotangent in pulled.items():
            if _is_bad(cotangent) and not any(map(_is_bad, incoming)) and found is None:
                chosen_by_where = any(
                    later.name == "select_n"
                    and not program.downstream(outputs).isdisjoint(later.inputs[1:])
                    for later in program.ops
                )
                found = op, slot, chosen_by_where and bool((incoming[0] == 0).any())
            cotangents[slot] = cotangents.get(slot, 0) + cotangent
    return found
