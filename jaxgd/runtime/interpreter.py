"""Runs a program with NumPy, one primitive at a time, so that nothing waits for a compile."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.program.program import Op, Program, flattened, nested, scan_parts, without_repeats
from jaxgd.program.smoothness import CALLBACKS
from jaxgd.runtime import singles
from jaxgd.runtime.control import either
from jaxgd.runtime.primitives import in_numpy

# Microseconds for a NumPy call, and for each number in it.
PER_CALL, PER_NUMBER = 0.8, 1.2e-3
COMPILED_CALL = 30  # microseconds that a call of compiled code takes, whatever its work
MAX_SINGLES = 10  # operations compiled by themselves; more would take as long as the whole
FREED_FROM = 2**12  # numbers; a smaller array is not worth the time that freeing it takes


class Unsupported(Exception):
    """The program has effects, or too much that NumPy has no rule for."""


class OverBudget(Exception):
    """A `while_loop` has gone on for so long that a compile would pay."""


@dataclass
class Meter:
    """What a program and those inside it have in common."""

    left: float = math.inf  # the microseconds that loops of unknown length may still take
    singles: set[Program] = field(default_factory=set)


class Step(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]
    output: int | tuple[int, ...]
    freed: tuple[int, ...] = ()


class Interpreter:
    """The first `fixed` inputs are given once, to `bind`, which does all that reads only them."""

    def __init__(self, program: Program, fixed: int = 0, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()
        self.program = program = without_repeats(program)
        if meter is None and not all(map(_is_plain, (program.avals[s] for s in program.outputs))):
            raise Unsupported
        self._known: list[Any] = [None] * len(program.avals)
        for slot, value in program.literals.items():
            self._known[slot] = value[()]
        self._read = {slot for op in program.ops for slot in op.inputs}.union(program.outputs)
        self._fixed, self._moving = program.inputs[:fixed], program.inputs[fixed:]
        moving = program.downstream(self._moving)
        self.microseconds = 0.0
        self._once: list[Step] = []
        self._each: list[Step] = []
        masks = {op.outputs[0]: op.inputs[0] for op in program.ops if _is_mask(op, program)}
        for op in program.ops:
            function, microseconds = _in_numpy(op, program, self.meter)
            if op.name == "mul" and not masks.keys().isdisjoint(op.inputs):
                op, function = _masking(op, program, masks) or (op, function)
            output = op.outputs if op.primitive.multiple_results else op.outputs[0]
            is_moving = not moving.isdisjoint(op.inputs) or not fixed
            (self._each if is_moving else self._once).append(Step(function, op.inputs, output))
            self.microseconds += microseconds * is_moving
        self._each = _with_frees(self._each, program)

    def bind(self, arguments: Sequence[Any] = ()) -> Callable[..., list[Any]]:
        """The program as a function of its other inputs."""
        known, outputs = self._known.copy(), self.program.outputs
        self._run(self._once, known, self._fixed, arguments)

        def call(*arguments: Any) -> list[Any]:
            values = known.copy()
            self._run(self._each, values, self._moving, arguments)
            return [values[slot] for slot in outputs]

        return call

    def _run(
        self, steps: list[Step], values: list[Any], slots: Sequence[int], arguments: Sequence[Any]
    ) -> None:
        avals = self.program.avals
        for slot, argument in zip(slots, arguments, strict=True):
            if slot in self._read:
                dtype = avals[slot].dtype
                is_key = not isinstance(dtype, np.dtype)
                values[slot] = argument if is_key else np.asarray(argument, dtype)[()]
        with np.errstate(all="ignore"):
            for function, inputs, output, freed in steps:
                if len(inputs) == 2:  # unpacking would double the time of a small step
                    result = function(values[inputs[0]], values[inputs[1]])
                elif len(inputs) == 1:
                    result = function(values[inputs[0]])
                else:
                    result = function(*[values[slot] for slot in inputs])
                if type(output) is int:
                    values[output] = result
                else:
                    for slot, part in zip(output, result):  # type: ignore[arg-type]
                        values[slot] = part
                for slot in freed:
                    values[slot] = None


def _is_plain(aval: Any) -> bool:
    return isinstance(getattr(aval, "dtype", None), np.dtype) and aval.dtype != jax.dtypes.float0


def _is_mask(op: Op, program: Program) -> bool:
    return op.name == "convert_element_type" and program.avals[op.inputs[0]].dtype == bool


def _masking(op: Op, program: Program, masks: dict[int, int]) -> tuple[Op, Any] | None:
    """In JAX, booleans of a product's own shape select, so that False times NaN is 0."""
    out = program.avals[op.outputs[0]]
    zero = out.dtype.type(0)
    for mask, other in (op.inputs, op.inputs[::-1]):
        if mask in masks and program.avals[mask].shape == out.shape:
            return op._replace(inputs=(masks[mask], other)), lambda m, x: np.where(m, x, zero)[()]
    return None


def _with_frees(steps: list[Step], program: Program) -> list[Step]:
    """Each large array is let go after its last reader."""
    kept, result = set(program.outputs), []
    for step in reversed(steps):
        last = {s for s in step.inputs if s not in kept and program.avals[s].size >= FREED_FROM}
        kept |= last
        result.append(step._replace(freed=tuple(last)) if last else step)
    return result[::-1]


def _in_numpy(op: Op, program: Program, meter: Meter) -> tuple[Callable[..., Any], float]:
    """The operation, and about how many microseconds it takes."""
    if op.has_effects or not op.outputs or op.name in CALLBACKS:
        raise Unsupported
    if op.name == "while":
        return _while(op, program, meter)
    if op.name in CONTROL:
        return CONTROL[op.name](op, program, [_inner(body, meter) for body in nested(op)])
    if (own := getattr(op.primitive, "in_numpy", None)) is not None:
        return functools.partial(own, **op.params), 20 * PER_CALL  # no quicker once compiled
    inputs = [program.avals[slot] for slot in op.inputs]
    if (function := in_numpy(op.name, op.params, inputs, program.avals[op.outputs[0]])) is not None:
        return function, PER_CALL + PER_NUMBER * program.work_of(op)
    meter.singles.add(single := singles.alone(op, program))
    if len(meter.singles) > MAX_SINGLES:
        raise Unsupported
    return singles.compiled(single), COMPILED_CALL


class _Inner(NamedTuple):
    call: Callable[..., list[Any]]
    microseconds: float


def _inner(body: Program, meter: Meter) -> _Inner:
    interpreter = Interpreter(body, meter=meter)
    call, constants = interpreter.bind(), body.constants
    return _Inner(lambda *a: call(*a, *constants), interpreter.microseconds + 5 * PER_CALL)


def _call(op: Op, program: Program, inner: list[_Inner]) -> _Inner:
    return inner[0]


def _cond(op: Op, program: Program, branches: list[_Inner]) -> _Inner:
    def chosen(index: Any, *operands: Any) -> list[Any]:
        return branches[index if 0 <= index < len(branches) else -1].call(*operands)

    if (platforms := op.params.get("branches_platforms")) is not None:
        own = next(b for b, names in zip(branches, platforms) if names is None or "cpu" in names)
        return _Inner(lambda _, *operands: own.call(*operands), own.microseconds)
    return _Inner(chosen, max(branch.microseconds for branch in branches))


def _scan(op: Op, program: Program, inner: list[_Inner]) -> _Inner:
    (body,), (first, count), length = inner, scan_parts(op, program), op.params["length"]
    stacked = [program.avals[slot] for slot in op.outputs[count:]]
    if not all(map(_is_plain, stacked)):
        raise Unsupported

    def scan(*inputs: Any) -> list[Any]:
        constants, carry, xs = (
            inputs[:first],
            inputs[first : first + count],
            inputs[first + count :],
        )
        ys = [np.empty(aval.shape, aval.dtype) for aval in stacked]
        for i in range(length)[:: -1 if op.params["reverse"] else 1]:
            results = body.call(*constants, *carry, *[x[i] for x in xs])
            carry = tuple(results[:count])
            for y, result in zip(ys, results[count:]):
                y[i] = result
        return [*carry, *ys]

    return _Inner(scan, length * body.microseconds)


def _while(op: Op, program: Program, meter: Meter) -> _Inner:
    if not all(_is_plain(program.avals[slot]) for slot in op.outputs):
        raise Unsupported
    test, body = (_inner(flattened(op.params[f"{n}_jaxpr"]), meter) for n in ("cond", "body"))
    first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]

    def loop(*inputs: Any) -> Any:
        carry: Any = inputs[second:]
        while (going := test.call(*inputs[:first], *carry)[0]).any():
            meter.left -= test.microseconds + body.microseconds
            if meter.left < 0:
                raise OverBudget
            new = body.call(*inputs[first:second], *carry)
            carry = new if going.all() else either(going, new, list(carry))  # under vmap
        return carry

    return _Inner(loop, test.microseconds)


CONTROL = {
    "scan": _scan,
    "cond": _cond,
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "remat2", "eval_jaxpr"), _call),
}
