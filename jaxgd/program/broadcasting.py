"""Refuses an (n, 1) column that silently broadcasts against an (n,) vector."""

from collections.abc import Sequence

from jaxgd.errors import InputError
from jaxgd.program.program import Program
from jaxgd.program.source import call_site, line_of


def refuse_column_against_vector(program: Program, names: Sequence[str]) -> None:
    """`names` are those of the program's inputs.

    `v - column` and `v[None, :] - column` trace to the same operations. They differ in that the
    first makes its broadcast and its subtraction in one call of the user's code.
    """

    def shape(slot: int) -> tuple[int, ...]:
        return program.avals[slot].shape

    def is_column(slot: int) -> bool:
        return len(shape(slot)) == 2 and shape(slot)[0] > 1 and shape(slot)[1] == 1

    columns = {slot: name for slot, name in zip(program.inputs, names) if is_column(slot)}
    if not columns:
        return
    promoted = {}
    for op in program.ops:
        if not op.outputs:
            continue
        out, sources = op.outputs[0], [columns[slot] for slot in op.inputs if slot in columns]
        spreads = op.name == "broadcast_in_dim" and len(shape(out)) == 2
        if spreads and tuple(op.params["broadcast_dimensions"]) == (1,):
            promoted[out] = call_site(op)
        elif sources and (is_column(out) or spreads):
            columns[out] = sources[0]
        elif sources and len(shape(out)) == 2 and shape(out)[0] == (n := shape(out)[1]):
            sites = [promoted[slot] for slot in op.inputs if slot in promoted]
            if sites and call_site(op) in sites:
                raise InputError(
                    f"A column of shape ({n}, 1), from {sources[0]}, meets a vector of shape "
                    f"({n},){line_of(op)}. They would broadcast to ({n}, {n}) and pair every row "
                    "with every other. Flatten the column with .ravel(), or write "
                    "vector[None, :] if you do mean all pairs."
                )
