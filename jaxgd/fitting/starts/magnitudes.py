"""The sizes that parameters are likely to have, read from what the program does with them.

Terms that are added are of like size, and the argument of `exp` or `sin` is of order one. In
logarithms these are linear equations, which hold in any units of the data and of each parameter.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgd.inputs.layout import Layout
from jaxgd.program.program import Op, Traced
from jaxgd.program.rows import COMPARING
from jaxgd.runtime.run import run

PERIODIC = {"sin", "cos", "tan"}
OF_PURE_NUMBERS = PERIODIC | {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "sinh", "cosh", "tanh", "asin", "acos"),
    *("atan", "asinh", "atanh", "erf", "erfc", "lgamma", "bessel_i0e", "bessel_i1e"),
}
ALIKE = COMPARING | {"add", "sub", "max", "min", "atan2", "rem"}
POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
WEAK = 0.1  # the weight of an equation that often fails: the base of a power may be anything


class Size(NamedTuple):
    """Its logarithm to base 10 is `powers @ log10(parameters) + offset`."""

    powers: np.ndarray
    offset: float
    by_row: bool  # it differs from point to point

    def times(self, other: "Size", power: float = 1) -> "Size":
        powers, offset = self.powers + power * other.powers, self.offset + power * other.offset
        return Size(powers, offset, self.by_row or other.by_row)


@dataclass
class Magnitudes:
    """Logarithms to base 10, by entry of the parameter vector."""

    sizes: np.ndarray
    is_known: np.ndarray
    data: list[float] = field(default_factory=list)  # the ranges of the arrays that it reads
    decades: float = 0  # the most that one of those spans
    places: dict[int, np.ndarray] = field(default_factory=dict)  # values that meet the data's
    waves: dict[int, Size] = field(default_factory=dict)  # the phase across the data

    def phases(self, xs: np.ndarray) -> np.ndarray:
        """The radians that each wave turns through across the data, with a last axis of waves."""
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(np.log10(np.abs(xs)))
            turned = [10 ** (logs @ wave.powers + wave.offset) for wave in self.waves.values()]
        return np.stack(turned, -1) if turned else np.zeros((*xs.shape[:-1], 0))


def magnitudes_of(function: Traced, layout: Layout) -> Magnitudes:
    program, leaves = function.program, len(layout.shapes)
    varying = program.downstream(program.inputs[:leaves])
    ops = [op for op in program.ops if not varying.isdisjoint(op.inputs)]
    read = dict.fromkeys(slot for op in ops for slot in op.inputs if slot not in varying)
    slots = tuple(slot for slot in read if program.avals[slot].dtype.kind in "fiuc")
    constants = Traced(function.data, replace(program, outputs=slots))
    values = run(_outputs, constants, layout.leaves(np.ones(layout.size, layout.dtype)))
    reader = _Reader(layout.size, dict(zip(slots, values)))
    for slot, offset in zip(program.inputs, layout.offsets[:-1]):
        reader.sizes[slot] = Size(np.eye(layout.size)[offset], 0, False)
    for op in ops:
        if (size := reader.size_of(op)) is not None:
            reader.sizes.update(dict.fromkeys(op.outputs, size))
    return reader.solved()


def _outputs(function: Traced, leaves: list[Any]) -> list[Any]:
    return function(*leaves)


class _Reader:
    def __init__(self, count: int, values: dict[int, np.ndarray]) -> None:
        self.one, self.found = Size(np.zeros(count), 0, False), Magnitudes(*np.zeros((2, count)))
        self.equations = [np.zeros(count + 1)]
        self.values, self.sizes = {}, {}
        for slot, value in values.items():
            value = np.abs(value) if value.dtype.kind == "c" else value.astype(float)
            if not (value := value[np.isfinite(value)]).any():
                continue
            span, sizes = np.ptp(value), np.abs(value[value != 0])
            self.values[slot] = value
            self.sizes[slot] = Size(self.one.powers, np.log10(span or sizes[0]), span > 0)
            if span:
                self.found.data.append(self.sizes[slot].offset)
                self.found.decades = max(self.found.decades, np.log10(sizes.max() / sizes.min()))

    def equate(self, a: Size | None, b: Size | None, weight: float = 1) -> None:
        if a is not None and b is not None:
            self.equations.append(weight * np.append(a.powers - b.powers, b.offset - a.offset))

    def size_of(self, op: Op) -> Size | None:
        sizes = [self.sizes.get(slot) for slot in op.inputs]
        first, known = sizes[0], [size for size in sizes if size is not None]
        pure = self.one._replace(by_row=any(size.by_row for size in known))
        if op.name in ALIKE and len(known) == 2:
            return self._of_sum(op, *known)
        if op.name in OF_PURE_NUMBERS:
            self.equate(first, self.one, WEAK if op.name == "log" else 1)
            if op.name in PERIODIC and first is not None and first.by_row and first.powers.any():
                self.found.waves.setdefault(int(np.flatnonzero(first.powers)[0]), first)
            return pure
        if op.name in ("mul", "dot_general", "div"):
            return (
                known[0].times(known[1], -1 if op.name == "div" else 1) if len(known) == 2 else None
            )
        power = POWERS.get(op.name, op.params["y"] if op.name == "integer_pow" else None)
        if op.name == "pow":
            exponent = self.values.get(op.inputs[1], np.zeros(0))
            power = exponent[0] if len(exponent) == 1 else 1
            if len(exponent) != 1:
                self.equate(sizes[1], self.one)
                self.equate(first, self.one, WEAK)
        if power is not None:
            return first and pure.times(first, power)
        if any(slot not in self.values for slot in op.inputs[1:]) and op.name not in (
            "select_n",
            "concatenate",
        ):
            return pure  # a loop, or a function whose insides do not show
        return known[-1] if op.name == "select_n" and known else first

    def _of_sum(self, op: Op, a: Size, b: Size) -> Size:
        """A lone parameter that meets the data, as in x - centre, is a place among them."""
        self.equate(a, b)
        for slot, other in zip(op.inputs, (b, a)):
            entries = np.flatnonzero(other.powers)
            is_lone = len(entries) == 1 and other.powers[entries[0]] == 1 and not other.by_row
            if is_lone and slot in self.values and self.sizes[slot].by_row:
                places = self.values[slot] / 10**other.offset
                self.found.places[int(entries[0])] = (
                    np.append(places, -places) if op.name == "add" else places
                )
        return b if b.by_row > a.by_row or (b.by_row == a.by_row and not b.powers.any()) else a

    def solved(self) -> Magnitudes:
        equations = np.array(self.equations)
        inverse = np.linalg.pinv(equations[:, :-1])
        is_known = (inverse @ equations[:, :-1]).diagonal() > 0.99
        return replace(
            self.found, sizes=(inverse @ equations[:, -1]).clip(-99, 99), is_known=is_known
        )
