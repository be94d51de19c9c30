"""Refuses rows that a program would silently pair with the wrong rows."""

from collections.abc import Sequence
from typing import Any

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import misaligned
from jaxgd.program.program import Program
from jaxgd.program.source import call_site, line_of

REORDERING = {"gather", "sort", "rev", "top_k"}  # their results no longer follow the labels


def refuse_column_against_vector(program: Program, names: Sequence[str]) -> None:
    """An (n, 1) column broadcasts against an (n,) vector. `names` are the program's inputs'.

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


def refuse_matrix_operators(program: Program, matrices: dict[int, str]) -> None:
    """`matrices` name the inputs that were `np.matrix`, whose `*` is not an array's."""
    for op in program.ops if matrices else ():
        for name in [matrices[slot] for slot in op.inputs if slot in matrices]:
            is_scaling = op.name == "mul" and not all(program.avals[s].ndim for s in op.inputs)
            if op.name in ("mul", "integer_pow") and not is_scaling:
                raise InputError(
                    f"{name} is an np.matrix, for which * and ** are matrix products{line_of(op)}. "
                    f"Pass np.asarray({name}), and write @ for a matrix product."
                )


def refuse_pairing_against_labels(program: Program, sources: dict[int, tuple[str, Any]]) -> None:
    """`sources` give the name and the pandas index of some inputs, by their slots.

    Labels follow a value for as long as it has an axis of their length. So two data sets of one
    size may have different labels, if their rows never meet.
    """
    distinct: list[Any] = []
    labels: dict[int, dict[int, tuple[int, str]]] = {}  # by slot and length: which, and whose
    for slot, (name, index) in sources.items():
        if index is not None and len(index) > 1:
            which = next((i for i, other in enumerate(distinct) if other.equals(index)), None)
            if which is None:
                which = len(distinct)
                distinct.append(index)
            labels[slot] = {len(index): (which, name)}
    if len(set(map(len, distinct))) == len(distinct):
        return
    for op in program.ops:
        shapes = [program.avals[slot].shape for slot in op.outputs]
        is_moved = op.name in REORDERING
        met: dict[int, tuple[int, str]] = {}
        for slot in op.inputs[1:] if op.name == "gather" else () if is_moved else op.inputs:
            for length, (which, name) in labels.get(slot, {}).items():
                first, first_name = met.setdefault(length, (which, name))
                if first != which and _pairs_rows(op.name, shapes, length):
                    raise misaligned(
                        first_name,
                        distinct[first],
                        name,
                        distinct[which],
                        f", and meet{line_of(op)}",
                    )
        for slot, shape in zip(op.outputs, shapes):
            labels[slot] = {n: source for n, source in met.items() if shape.count(n) == 1}


def _pairs_rows(name: str, shapes: list[tuple[int, ...]], length: int) -> bool:
    """Not so for a table of all pairs, or where one set of rows is put below the other."""
    if name == "concatenate":
        return length in shapes[0]
    return all(shape.count(length) < 2 for shape in shapes)
