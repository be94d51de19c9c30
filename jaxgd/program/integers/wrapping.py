"""Integer arithmetic that would wrap around is widened, or else refused with its line.

A widened value is computed twice: in 64-bit integers, which are exact whenever the result fits them
whatever happened on the way, and in floats, which tell whether it does and serve when it does not.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.errors import CostError
from jaxgd.inputs.arrays import Array, default_float
from jaxgd.program.integers.watch import BARRIER, is_marked_abs
from jaxgd.program.program import Op, Program, Traced, upstream
from jaxgd.program.retrace import MOVING, at_line_of, retraced
from jaxgd.program.rows import COMPARING
from jaxgd.program.source import line_of
from jaxgd.runtime.run import run

CONVERT = "convert_element_type"
SHIFTING = {"add", "sub", "neg", "abs"}
GROWING = {
    *("mul", "integer_pow", "square", "dot_general", "reduce_sum", "reduce_prod"),
    *("cumsum", "cumprod", "scatter-add"),
}
ORDERING = {"abs", "max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "clamp", "sign"}
BITWISE = {"and", "or", "xor", "shift_right_logical", "shift_right_arithmetic", "shift_left"}
IN_64_BITS = {"div", "rem", "argmax", "argmin", "sort", *BITWISE}
SCRAMBLING = {"random_seed", "random_wrap", "random_fold_in", "bitcast_convert_type", *BITWISE}


class Wide(NamedTuple):
    exact: Array
    rough: Array

    def fits(self, dtype: Any) -> Array:
        """Where the true value is one that `dtype` can hold. Wrapping would move it far."""
        wrapped = self.exact.astype(dtype).astype(self.rough.dtype)
        return abs(wrapped - self.rough) < 2.0 ** (np.iinfo(dtype).bits - 1)

    def as_float(self) -> Array:
        return jnp.where(self.fits(self.exact.dtype), self.exact.astype(float), self.rough)


class Range(NamedTuple):
    """What a check on the data found of one value."""

    fits_its_type: bool
    fits_64_bits: bool
    is_negative: bool


def without_wrapping(
    function: Traced, unknown: Collection[int], saw_abs: bool, is_body: bool
) -> Traced:
    """The data at the positions `unknown` is not relied on, and nor are parameters and tracers.

    The outputs of a loop's or a branch's body have to keep their types.
    """
    program = function.program
    if not (suspects := _suspects(program)):
        return function
    first = len(program.inputs) - len(function.data)
    unknown = {
        *unknown,
        *(i for i, a in enumerate(function.data) if isinstance(a, jax.core.Tracer)),
    }
    hidden = (*program.inputs[:first], *(program.inputs[first + i] for i in unknown))
    varying = program.downstream(hidden)
    ranges: dict[int, Range] = {}
    if checked := frozenset(suspects - varying):
        keys = (i for i, slot in enumerate(program.inputs[first:]) if _kind(program, slot) == "key")
        known = function.with_data(dict.fromkeys([*unknown, *keys]))
        with jax.core.eval_context():  # the data is concrete, even under the user's jit
            ranges = run(_ranges, known, suspects=checked, hidden=hidden)
    wrapping = {slot for slot, found in ranges.items() if not found.fits_its_type}
    if is_body:
        _refuse_short_outputs(program, _might_wrap(program, suspects, program.outputs))
    wrapping |= _might_wrap(program, suspects & varying, () if is_body else program.outputs)
    if not wrapping:
        return function

    def widened(*inputs: Any) -> list[Any]:
        values = program.slots(inputs)
        for op in program.ops:
            with at_line_of(op):
                _step(op, program, values, suspects & (wrapping | varying), ranges)
            for slot in filter(ranges.__contains__, op.outputs):
                if ranges[slot].fits_its_type:
                    values[slot] = _narrow(values[slot], program.avals[slot].dtype)
                elif ranges[slot].is_negative and _kind(program, slot) == "u" and not saw_abs:
                    raise _refusal(op, program.avals[slot].dtype)
        return [output(values[slot], program.avals[slot].dtype) for slot in program.outputs]

    def output(value: Any, dtype: np.dtype) -> Array:
        if type(value) is not Wide:
            return value
        return _narrow(value, dtype) if is_body else value.as_float()

    return retraced(function, widened)


def _refuse_short_outputs(program: Program, risky: set[int]) -> None:
    """Counters and indices have 32 bits or more. Arithmetic on fewer is all too likely to wrap."""
    short = [s for s in program.outputs if program.avals[s].dtype.itemsize < 4]
    risky = risky & _feeding(program, lambda _: False, lambda s: _kind(program, s) in "iu", short)
    if op := next((op for op in program.ops if not risky.isdisjoint(op.outputs)), None):
        raise CostError(
            f"Arithmetic on {program.avals[op.outputs[0]].dtype} data may wrap around"
            f"{line_of(op)}, and cannot be widened as it leaves a loop or a branch. Convert the "
            "data first, with .astype(int) or .astype(float)."
        )


def _ranges(
    function: Traced, suspects: frozenset[int], hidden: tuple[int, ...]
) -> dict[int, Range]:
    program = function.program
    values = program.literals | dict(zip(program.inputs[::-1], function.data[::-1]))
    reached = program.downstream(suspects) - program.downstream(hidden)
    for op in upstream(program.ops, [slot for slot in reached if _kind(program, slot) in "iu"]):
        if all(values.get(slot) is not None for slot in op.inputs):
            _step(op, program, values, suspects, {})
    return {
        slot: Range(
            value.fits(program.avals[slot].dtype).all(),
            value.fits(value.exact.dtype).all(),
            (value.rough < 0).any(),
        )
        for slot, value in values.items()
        if type(value) is Wide
    }


def _step(
    op: Op,
    program: Program,
    values: dict[int, Any],
    begun: Collection[int],
    ranges: dict[int, Range],
) -> None:
    inputs = [values[slot] for slot in op.inputs]
    is_begun = bool(op.outputs) and op.outputs[0] in begun
    if not is_begun and not any(type(value) is Wide for value in inputs):
        values.update(zip(op.outputs, op(*inputs)))
        return

    def narrow(position: int, dtype: Any) -> Array:
        found = ranges.get(op.inputs[position])
        if found and not (found.fits_64_bits if dtype == _widest() else found.fits_its_type):
            raise _refusal(op, dtype)
        return _narrow(inputs[position], dtype)

    values.update(zip(op.outputs, _apply(op, program, inputs, narrow)))


def _apply(
    op: Op, program: Program, inputs: list[Any], narrow: Callable[[int, Any], Array]
) -> list[Any]:
    """`op` on widened values. `narrow(i, dtype)` gives input i in an integer type, or refuses."""
    own = [program.avals[slot].dtype for slot in op.inputs]
    if op.name == CONVERT:
        return [_converted(op, _widen(inputs[0]), own[0], program)]
    numbers = _numbers(op, program)
    rest = [None if i in numbers else value for i, value in enumerate(inputs)]
    for i in (i for i, value in enumerate(rest) if type(value) is Wide):
        rest[i] = narrow(i, _widest() if op.name in ("gather", "scatter-add") else own[i])

    def on(part: Callable[[int], Array]) -> list[Any]:
        return _call(op, [part(i) if i in numbers else value for i, value in enumerate(rest)], own)

    if not numbers:
        return op(*rest)
    wide = {i: _widen(inputs[i]) for i in numbers}
    if op.name in IN_64_BITS:
        results = on(lambda i: narrow(i, _widest()))
        is_position = op.name in ("argmax", "argmin")
        return [r if is_position or r.dtype != _widest() else _widen(r) for r in results]
    exact, rough = on(lambda i: wide[i].exact), on(lambda i: wide[i].rough)
    if op.name in COMPARING | ORDERING:
        fits = jnp.array([value.fits(_widest()).all() for value in wide.values()]).all()
        exact = [jnp.where(fits, exact[0], rough[0].astype(exact[0].dtype))]
    return exact if op.name in COMPARING else list(map(Wide, exact, rough))


def _call(op: Op, inputs: list[Any], own: list[Any]) -> list[Any]:
    """`op` on other types than it was traced for."""
    if op.name == "scatter-add":
        numbers, mode = op.params["dimension_numbers"], op.params["mode"]
        return [lax.scatter_add(inputs[0], inputs[1], inputs[2], numbers, mode=mode)]
    if op.name == "dot_general":
        return op(*inputs, preferred_element_type=inputs[0].dtype)
    if own[0].kind == "u" and (is_marked_abs(op) or op.name in ("div", "shift_right_logical")):
        # For unsigned types JAX takes short cuts that do not hold below zero.
        signed = {"div": jnp.floor_divide, "shift_right_logical": jnp.right_shift}
        return [signed[op.name](*inputs) if op.name in signed else abs(inputs[0])]
    return op(*inputs)


def _converted(op: Op, value: Wide, old: np.dtype, program: Program) -> Any:
    new = op.params["new_dtype"]
    if new.kind not in "iu":
        return op(value.as_float())[0]
    aval = program.avals[op.inputs[0]]
    is_number = not aval.ndim and (aval.weak_type or op.inputs[0] in _watched_numbers(program))
    return value if is_number or new.itemsize >= old.itemsize else op(value.exact)[0]


def _numbers(op: Op, program: Program) -> list[int]:
    """The positions of the inputs that `op` can take widened. Others are indices or tests."""
    if op.name not in SHIFTING | GROWING | MOVING | COMPARING | ORDERING | IN_64_BITS:
        return []
    every = range(len(op.inputs))
    special = {"select_n": every[1:], "gather": [0], "dynamic_slice": [0], "scatter-add": [0, 2]}
    return [i for i in special.get(op.name, every) if _kind(program, op.inputs[i]) in "iu"]


def _watched_numbers(program: Program) -> set[int]:
    return {op.outputs[0] for op in program.ops if op.name == BARRIER}


def _suspects(program: Program) -> set[int]:
    """The results of integer arithmetic, but for hashes, which are meant to wrap."""
    numbers = _watched_numbers(program)
    found = {
        op.outputs[0]
        for op in program.ops
        if op.name in SHIFTING | GROWING or (op.name == CONVERT and op.inputs[0] in numbers)
        if _kind(program, op.outputs[0]) in "iu" and _kind(program, op.inputs[0]) in "iu"
    }
    return found and found - _hashes(program)


def _hashes(program: Program) -> set[int]:
    """The integers of 32 bits or more that come from a scrambling of bits, or go into one."""

    def is_word(slot: int) -> bool:
        return _kind(program, slot) in "iu" and program.avals[slot].dtype.itemsize >= 4

    def is_multiplier(slot: int, dtype: np.dtype) -> bool:
        value = int(program.literals.get(slot, 0))
        return dtype != np.int32 and value % 2 == 1 and abs(value) >> 4 * dtype.itemsize > 0

    made: set[int] = set()
    for op in program.ops:
        for slot in filter(is_word, op.outputs):
            dtype = program.avals[slot].dtype
            is_mixed = op.name == "mul" and any(is_multiplier(s, dtype) for s in op.inputs)
            is_random = op.name in ("xor", "random_bits", "random_unwrap")
            is_carried = op.name in SHIFTING | GROWING | MOVING | BITWISE
            if is_mixed or is_random or (is_carried and not made.isdisjoint(op.inputs)):
                made.add(slot)

    def takes(op: Op) -> bool:
        is_bucket = op.name == "rem" and program.avals[op.inputs[0]].dtype != np.int32
        return op.name in SCRAMBLING or (is_bucket and op.within != "floor_divide")

    return made | _feeding(program, takes, is_word)


def _might_wrap(program: Program, suspects: set[int], outputs: Collection[int]) -> set[int]:
    """Of arithmetic on values that we cannot see, that which takes integer data to a number."""
    if not suspects:
        return set()

    def is_integer(slot: int) -> bool:
        return _kind(program, slot) in "iu"

    data = set(filter(is_integer, program.inputs))
    risky: set[int] = set()
    for op in program.ops:
        if not data.isdisjoint(op.inputs):
            data.update(filter(is_integer, op.outputs))
            # Sums and differences of timestamps are far from the end of 64 bits.
            is_safe = op.name in SHIFTING and program.avals[op.outputs[0]].dtype == np.int64
            risky.update(() if is_safe else op.outputs)

    def takes(op: Op) -> bool:
        return op.name in COMPARING or (op.name == CONVERT and not is_integer(op.outputs[0]))

    return suspects & risky & _feeding(program, takes, is_integer, outputs)


def _feeding(
    program: Program,
    takes: Callable[[Op], bool],
    follows: Callable[[int], bool],
    outputs: Collection[int] = (),
) -> set[int]:
    """The slots that reach an operation that `takes` them, through slots that it `follows`."""
    found = set(filter(follows, outputs))
    for op in reversed(program.ops):
        if takes(op):
            found.update(filter(follows, op.inputs))
        elif not found.isdisjoint(op.outputs):
            positions = [0] if op.name == CONVERT else _numbers(op, program)
            found.update(filter(follows, (op.inputs[i] for i in positions)))
    return found


def _kind(program: Program, slot: int) -> str:
    return getattr(program.avals[slot].dtype, "kind", "key")


def _widest() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(int)


def _widen(value: Any) -> Wide:
    if type(value) is Wide:
        return value
    return Wide(*(lax.convert_element_type(value, t) for t in (_widest(), default_float())))


def _narrow(value: Any, dtype: Any) -> Array:
    return lax.convert_element_type(value.exact if type(value) is Wide else value, dtype)


def _refusal(op: Op, dtype: Any) -> CostError:
    return CostError(
        f"Integer arithmetic on this data goes beyond what {dtype} can hold{line_of(op)}, and "
        "would wrap around. Convert the data first, with .astype(int) or .astype(float)."
    )
