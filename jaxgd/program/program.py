"""A traced function as a flat list of operations, apart from the arrays that it reads.

Two traces of the same form give equal programs, whatever their data. So the cost can be traced
afresh on every call, which is never stale, and still be compiled only once.
"""

import contextlib
import enum
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgd.program.libraries import JAX_FOLDER, has_fixed_rule, is_failed_check, rule_source

PRODUCTS = ("dot_general", "conv_general_dilated")
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
CUSTOM_RULES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
OPAQUE = "call_hi_primitive"  # a function of JAX's that shows no jaxpr until it is lowered
ORDERS = 2  # of derivatives that methods and the verdict take


class Op(NamedTuple):
    """One primitive. Its inputs and outputs are slots: positions in `Program.avals`."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    source: Any
    within: str = ""  # the JAX function that it is part of, such as "norm"
    has_effects: bool = False

    @property
    def name(self) -> str:
        return self.primitive.name

    def reading(self, changes: dict[int, int]) -> "Op":
        """With other slots in the place of some inputs."""
        if changes.keys().isdisjoint(self.inputs):
            return self
        return self._replace(inputs=tuple(changes.get(slot, slot) for slot in self.inputs))

    def __call__(self, *values: Any, **changes: Any) -> list[Any]:
        """Apply the primitive, with any of its parameters changed."""
        params = self.params | changes
        if self.name in PRODUCTS and params["precision"] is None and jax.default_backend() != "cpu":
            # GPUs would otherwise round float32 products to three digits.
            params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        result = self.primitive.bind(*values, **self.primitive.get_bind_params(params))
        return list(result) if self.primitive.multiple_results else [result]


Apply = Callable[[Op, list[Any]], list[Any]]


def _apply(op: Op, inputs: list[Any]) -> list[Any]:
    return op(*inputs)


@dataclass(frozen=True, eq=False)
class Program:
    avals: tuple[Any, ...]
    inputs: tuple[int, ...]
    literals: dict[int, np.ndarray]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    constants: tuple[Any, ...] = ()  # only of a `nested` program: the values of its last inputs

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.run(arguments)

    def run(self, arguments: Sequence[Any], apply: Apply = _apply) -> list[Any]:
        """The outputs. `apply(op, inputs)` may stand in for each operation."""
        values = self.values(arguments, apply)
        return [values[slot] for slot in self.outputs]

    def values(self, arguments: Sequence[Any], apply: Apply = _apply) -> dict[int, Any]:
        """The value in every slot."""
        values = self.slots(arguments)
        for op in self.ops:
            values.update(zip(op.outputs, apply(op, [values[slot] for slot in op.inputs])))
        return values

    def input_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.avals[s].shape, self.avals[s].dtype) for s in self.inputs]

    def slots(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """The values that are known before any operation runs."""
        return self.literals | dict(zip(self.inputs, arguments, strict=True))

    def downstream(self, slots: Iterable[int]) -> set[int]:
        """`slots` and all that is computed from them."""
        reached = set(slots)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def largest(self, slots: Iterable[int]) -> int:
        """The size of the largest array in `slots`, or 0 if there are none."""
        return max((self.avals[slot].size for slot in slots), default=0)

    def differentiated(self) -> list[Op]:
        """The operations that a gradient may pass through, which the max in a softmax is not."""
        return upstream([op for op in self.ops if op.name != "stop_gradient"], self.outputs)

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many numbers one evaluation computes."""
        return 1 + sum(map(self.work_of, self.ops))

    @functools.cached_property
    def fusible_work(self) -> int:
        """The part of that which a compile can speed up, or 0 if that is the lesser part."""
        own = sum(self.work_of(op) for op in self.ops if hasattr(op.primitive, "in_numpy"))
        return self.work - own if self.work > 2 * own else 0

    def work_of(self, op: Op) -> int:
        sizes = [self.avals[slot].size for slot in (*op.inputs, *op.outputs)]
        if op.name == "dot_general":
            # Its arrays hold ij, jk and ik numbers. Products run some 8 times faster per number.
            return max(*sizes, math.isqrt(math.prod(sizes)) // 8)
        inside = sum(program.work for program in nested(op))
        return max(sizes, default=1) + inside * op.params.get("length", 1)

    def with_last_inputs_first(self, count: int) -> "Program":
        split = len(self.inputs) - count
        return replace(self, inputs=self.inputs[split:] + self.inputs[:split])

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Of all its primitives, those in loops and branches included."""
        inside = (program.names for op in self.ops for program in nested(op))
        return frozenset(op.name for op in self.ops).union(*inside)

    @functools.cached_property
    def operations(self) -> int:
        return sum(1 + sum(program.operations for program in nested(op)) for op in self.ops)

    @property
    def has_effects(self) -> bool:
        return any(op.has_effects for op in self.ops)

    @property
    def product_work(self) -> int:
        return sum(self.work_of(op) for op in self.ops if op.name in PRODUCTS)

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """All that decides what the program and its first two derivatives compute."""
        return _key(self, ORDERS)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._hash == other._hash and self.key == other.key


def trace(
    function: Callable[..., Any], *arguments: Any, keep_rules: bool = True
) -> tuple[Program, list[Any], Any]:
    """Trace `function` on pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Returns the program, the values that it closed over, and the pytree of its outputs' shapes. The
    program takes the leaves of `arguments` and then the closed-over values. Custom derivative rules
    are dropped unless `keep_rules`, which suits a program that is not differentiated again.
    """
    # A fresh wrapper, since make_jaxpr caches on the function and would miss a changed global.
    jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    return *_flatten(jaxpr, CALLS if keep_rules else CALLS | CUSTOM_RULES), shapes


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """For our own code, in case the user has made JAX's promotion strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def flattened(jaxpr: Any) -> Program:
    """A jaxpr as a program, which takes its arguments and then its own `constants`."""
    if jaxpr not in _FLATTENED:
        program, constants = _flatten(jaxpr, CALLS)
        _FLATTENED[jaxpr] = replace(program, constants=tuple(constants))
    return _FLATTENED[jaxpr]


_FLATTENED: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()


def _flatten(jaxpr: Any, calls: dict[str, str]) -> tuple[Program, list[Any]]:
    avals: list[Any] = []
    literals: dict[int, np.ndarray] = {}
    closed_over: dict[int, Any] = {}
    ops: list[Op] = []

    def new_slot(aval: Any) -> int:
        avals.append(aval)
        return len(avals) - 1

    def inline(callee: Any, arguments: Sequence[int], caller: tuple[Any, ...]) -> list[int]:
        body = getattr(callee, "jaxpr", callee)
        slot_of = dict(zip(body.invars, arguments))
        for var, value in zip(body.constvars, getattr(callee, "consts", ())):
            slot_of[var] = new_slot(var.aval)
            closed_over[slot_of[var]] = value

        def read(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return slot_of[atom]
            slot = new_slot(atom.aval)
            value = np.asarray(atom.val, avals[slot].dtype)
            (literals if _is_structural(value) else closed_over)[slot] = value
            return slot

        for eqn in body.eqns:
            inputs, name = tuple(map(read, eqn.invars)), eqn.primitive.name
            if name in calls:
                callee = eqn.params[calls[name]]
                outputs = inline(callee, inputs, caller or _library_call(eqn, callee))
            else:
                outputs = [new_slot(var.aval) for var in eqn.outvars]
                source, within = caller or (eqn.source_info, "")
                parts = inputs, tuple(outputs), source, within, bool(eqn.effects)
                ops.append(Op(eqn.primitive, eqn.params, *parts))
            slot_of.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in body.outvars]

    arguments = [new_slot(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
    outputs = inline(jaxpr, arguments, ())
    needed = tuple(upstream(ops, outputs))
    program = Program(tuple(avals), (*arguments, *closed_over), literals, needed, tuple(outputs))
    return program, list(closed_over.values())


def _library_call(eqn: Any, callee: Any) -> tuple[Any, ...]:
    """The source and name of a call into JAX, whose insides point at whoever called it first."""
    origin = getattr(callee, "jaxpr", callee).debug_info.func_src_info or ""
    return (eqn.source_info, origin.split()[0]) if JAX_FOLDER in origin else ()


def _is_structural(value: np.ndarray) -> bool:
    """Whole numbers and halves stay in the program, where XLA simplifies x**2.0 and x / 2.

    Other numbers tend to be settings, such as a rate, whose next value should not compile again.
    """
    if value.ndim:
        return False
    return value.dtype.kind != "f" or not math.isfinite(value) or float(value) % 0.5 == 0


def upstream(ops: Sequence[Op], slots: Iterable[int]) -> list[Op]:
    """Those of `ops` that `slots` are computed from, and any that are run for their effects."""
    wanted, kept = set(slots), []
    for op in reversed(ops):
        if op.has_effects or not wanted.isdisjoint(op.outputs):
            wanted.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def nested(op: Op) -> Iterator[Program]:
    """The programs inside an operation: a loop's body, a branch, a function with a custom rule."""
    for value in op.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield flattened(item)


def scan_parts(op: Op, program: Program) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many more are carried."""
    (body,) = nested(op)

    def unsliced(outer: Sequence[int], inner: Sequence[int]) -> int:
        return sum(program.avals[o].ndim == body.avals[i].ndim for o, i in zip(outer, inner))

    carried = unsliced(op.outputs, body.outputs)
    return unsliced(op.inputs, body.inputs) - carried, carried


def without_repeats(program: Program) -> Program:
    """An equal program, bit for bit, in which what was computed twice is computed once."""
    first: dict[Any, Any] = {}
    same = {
        slot: first.setdefault((value.dtype, value.tobytes()), slot)
        for slot, value in program.literals.items()
    }
    ops = []
    for op in program.ops:
        op = op.reading(same)
        key: Any = object()
        if not op.has_effects and all(map(_is_plain, op.params.values())):
            key = type(op), op.primitive, op.inputs, _frozen(tuple(op.params.items()), 0)
        if (earlier := first.setdefault(key, op)) is op:
            ops.append(op)
        same.update(zip(op.outputs, earlier.outputs))
    return replace(program, ops=tuple(ops), outputs=tuple(same.get(s, s) for s in program.outputs))


def _key(program: Program, orders: int) -> tuple[Any, ...]:
    """Custom rules are followed for so many `orders`, since a rule may call itself for ever."""
    return (
        tuple((aval.shape, aval.dtype) for aval in program.avals),
        tuple((slot, value.tobytes()) for slot, value in program.literals.items()),
        tuple(
            (op.name, type(op), _params_key(op, program, orders), op.inputs, op.outputs)
            for op in program.ops
        ),
        program.inputs,
        program.outputs,
        _frozen(program.constants, orders),
    )


def _params_key(op: Op, program: Program, orders: int) -> Any:
    if op.name == OPAQUE:
        lowered = (
            jax.jit(lambda *a: op(*a)).trace(*(program.avals[s] for s in op.inputs)).lojax.jaxpr
        )
        return _frozen(lowered, orders), _rule_key(op, program, orders)
    if op.name not in CUSTOM_RULES:
        return _frozen(tuple(op.params.values()), orders)
    rule = rule_source(op) if has_fixed_rule(op) else _rule_key(op, program, orders)
    return _frozen(op.params["call_jaxpr"], orders), rule


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum)


def _frozen(value: Any, orders: int) -> Any:
    """A hashable stand-in for a primitive's parameter."""
    if value is None or type(value) in (int, str, bool):
        return value
    if isinstance(value, tuple | list):
        return tuple(_frozen(item, orders) for item in value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _key(flattened(value), orders)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    if is_failed_check(value):
        return None
    return value if isinstance(value, Hashable) else object()


def _rule_key(op: Op, program: Program, orders: int) -> Any:
    """What a custom derivative rule computes now. A jaxpr holds only the Python function."""
    if not orders:
        return None
    operands = [program.avals[slot] for slot in op.inputs]
    varied = [
        i
        for i, aval in enumerate(operands)
        if i >= op.params.get("num_consts", 0) and jnp.issubdtype(aval.dtype, jnp.inexact)
    ]

    def derivative(*values: Any) -> Any:
        def call(chosen: dict[int, Any]) -> list[Any]:
            results = op(*(chosen.get(i, value) for i, value in enumerate(values)))
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        chosen = {i: values[i] for i in varied}
        if op.name == "custom_jvp_call":
            return jax.jvp(call, (chosen,), (chosen,))
        results, pull_back = jax.vjp(call, chosen)
        return pull_back(results)

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in operands]
    try:
        rule, closed_over, _ = trace(derivative, *shapes)
    except Exception:  # A rule may refuse some of its operands. Then it equals no other.
        return object()
    return _key(rule, orders - 1), _frozen(closed_over, orders - 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A program with its data: a pytree that can be called on the remaining, leading inputs."""

    data: tuple[Any, ...]
    program: Program = jax.tree.static()

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.program(*arguments, *self.data)

    def with_data(self, changes: dict[int, Any]) -> "Traced":
        """The same program on other arrays, given by their positions in the data."""
        return Traced(tuple(changes.get(i, a) for i, a in enumerate(self.data)), self.program)
