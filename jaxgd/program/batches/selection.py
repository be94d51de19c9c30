"""Computes only some rows of a program's values.

A row of an operation's result usually needs only that row of its inputs, so the choice of rows is
pushed back towards the data. Where no rule here proves that it can be, the whole value is computed
and the rows are taken from it. So the rules decide the speed, and never the result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs import sparse_product
from jaxgd.inputs.arrays import Array
from jaxgd.program.batches.axes import WHOLE, Form, input_forms, resized
from jaxgd.program.program import Op, Program, nested, scan_parts, trace
from jaxgd.program.retrace import at_line_of

Part = tuple[int, Form]  # a slot, whole or with only the chosen rows along an axis


class Rule(NamedTuple):
    """`call(rows, *inputs)` gives an operation's results from its inputs in these `forms`."""

    forms: Sequence[Form]
    call: Callable[..., Sequence[Array]]


class Selection:
    """A plan to compute the parts `wanted`, for some of `total` rows that are given later.

    `own` has rules for some slots in the caller's hands, and the values of `given` are at hand.
    """

    def __init__(
        self,
        program: Program,
        wanted: Sequence[Part],
        total: int,
        own: Mapping[Part, Rule] | None = None,
        given: frozenset[int] = frozenset(),
    ) -> None:
        self.program, self.wanted, self.total = program, wanted, total
        self.needed: dict[int, set[Form]] = {}
        self.steps: list[tuple[Op, Sequence[Form], Rule]] = []
        for slot, form in wanted:
            self.needed.setdefault(slot, set()).add(form)
        for op in reversed(program.ops):
            asked = [self.needed.get(slot, set()) for slot in op.outputs]
            if (any(asked) and given.isdisjoint(op.outputs)) or op.has_effects:
                forms, rule = _chosen(op, program, asked, own or {}, total)
                self.steps.append((op, forms, rule))
                for slot, form in zip(op.inputs, rule.forms):
                    self.needed.setdefault(slot, set()).add(form)
        self.steps.reverse()

    def form_of(self, *slots: int) -> Form:
        """The one form in which these inputs will do."""
        forms = set().union(*(self.needed.get(slot, ()) for slot in slots))
        return forms.pop() if len(forms) == 1 else WHOLE

    def run(self, rows: Array, values: dict[Part, Array]) -> list[Array]:
        values = values | {(slot, WHOLE): value for slot, value in self.program.literals.items()}

        def read(slot: int, form: Form) -> Array:
            if (slot, form) not in values:
                values[slot, form] = _take(values[slot, WHOLE], rows, form or 0, self.total)
            return values[slot, form]

        for op, forms, rule in self.steps:
            with at_line_of(op):
                results = rule.call(rows, *map(read, op.inputs, rule.forms))
            values.update(zip(zip(op.outputs, forms), results))
        return [read(*part) for part in self.wanted]


def _entries(rows: Array, length: int, total: int) -> Array:
    """The positions of some of `total` rows on an axis of this `length`."""
    if (each := length // total) == 1:
        return rows
    return (rows[:, None] * each + jnp.arange(each, dtype=rows.dtype)).ravel()


def _take(array: Array, rows: Array, axis: int, total: int) -> Array:
    index = (*[slice(None)] * axis, _entries(rows, array.shape[axis], total))
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _chosen(
    op: Op, program: Program, asked: list[set[Form]], own: Mapping[Part, Rule], total: int
) -> tuple[Sequence[Form], Rule]:
    if all(len(forms) < 2 and WHOLE not in forms for forms in asked) and not op.has_effects:
        forms = [min(forms, default=WHOLE) for forms in asked]  # type: ignore[type-var]
        if rule := own.get((op.outputs[0], forms[0])) or rule_for(op, program, forms, total):
            return forms, rule
    whole = Rule([WHOLE] * len(op.inputs), lambda _, *inputs: op(*inputs))
    rule = own.get((op.outputs[0], WHOLE), whole) if op.outputs else whole
    return [WHOLE] * len(op.outputs), rule


def rule_for(op: Op, program: Program, forms: Sequence[Form], total: int) -> Rule | None:
    """How to compute the outputs of `op` in these `forms`. Those that are whole are not wanted."""
    if op.name in NESTING:
        return NESTING[op.name](op, program, forms, total)
    axes = set(forms) - {WHOLE}
    if len(axes) != 1 or (axis := axes.pop()) is None:
        return None
    if (inputs := input_forms(op, program, axis, total)) is None and op.name != sparse_product.NAME:
        return None
    length = program.avals[op.outputs[0]].shape[axis]

    def of_sparse(rows: Array, *given: Array) -> list[Array]:
        return [sparse_product.product_of_rows(_entries(rows, length, total), *given, **op.params)]

    if inputs is None:
        return None if axis else Rule([WHOLE] * len(op.inputs), of_sparse)
    each = length // total
    return Rule(inputs, lambda rows, *a: op(*a, **resized(op, inputs, axis, each * len(rows))))


def _inside(body: Program, forms: Sequence[Form], total: int) -> Selection:
    wanted = [part for part in zip(body.outputs, forms) if part[1] is not WHOLE]
    return Selection(body, wanted, total)


def _with_constants(
    body: Program, forms: Sequence[Form], inputs: Sequence[Array]
) -> dict[Part, Any]:
    forms = [*forms, *[WHOLE] * len(body.constants)]
    return dict(zip(zip(body.inputs, forms), [*inputs, *body.constants], strict=True))


def _spread(forms: Sequence[Form], results: Sequence[Array]) -> list[Array]:
    """The results, with None for each output that was not wanted."""
    stream = iter(results)
    return [None if form is WHOLE else next(stream) for form in forms]


def _of_call(op: Op, program: Program, forms: Sequence[Form], total: int) -> Rule:
    (body,) = nested(op)
    inner = _inside(body, forms, total)
    given = [inner.form_of(slot) for slot in body.inputs[: len(op.inputs)]]
    return Rule(
        given, lambda rows, *a: _spread(forms, inner.run(rows, _with_constants(body, given, a)))
    )


def _of_custom_jvp(op: Op, program: Program, forms: Sequence[Form], total: int) -> Rule | None:
    """The rule was traced for all rows too, so it is cut down along with the function."""
    avals = [program.avals[slot] for slot in op.inputs]
    floats = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.floating)]
    varied = [i for i in floats if i >= op.params["num_consts"]]
    if any(program.avals[slot].dtype.kind != "f" for slot in op.outputs):
        return None

    def derivative(inputs: list[Array], tangents: list[Array]) -> Any:
        def call(*chosen: Array) -> list[Array]:
            return op(*(dict(enumerate(inputs)) | dict(zip(varied, chosen))).values())

        return jax.jvp(call, [inputs[i] for i in varied], tangents)

    body, constants, _ = trace(derivative, avals, [avals[i] for i in varied], keep_rules=False)
    inner, count = _inside(body, [*forms, *forms], total), len(avals)
    tangent_of = dict(zip(varied, body.inputs[count:]))
    given = [inner.form_of(s, tangent_of.get(i, s)) for i, s in enumerate(body.inputs[:count])]
    all_forms = [*given, *(given[i] for i in varied), *[WHOLE] * len(constants)]

    def both(rows: Array, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        values = [*inputs, *(tangents[i] for i in varied), *constants]
        results = inner.run(rows, dict(zip(zip(body.inputs, all_forms), values)))
        return results[: len(results) // 2], results[len(results) // 2 :]

    @jax.custom_jvp
    def function(rows: Array, *inputs: Array) -> list[Array]:
        return both(rows, inputs, inputs)[0]

    function.defjvp(lambda inputs, tangents: both(inputs[0], inputs[1:], tangents[1:]))
    return Rule(given, lambda *inputs: _spread(forms, function(*inputs)))


def _of_scan(op: Op, program: Program, forms: Sequence[Form], total: int) -> Rule | None:
    (body,), (first, count) = nested(op), scan_parts(op, program)
    if not count and first < len(op.inputs) and set(forms) <= {0, WHOLE}:  # `lax.map` over the rows
        whole = [WHOLE] * first + [0] * (len(op.inputs) - first)
        return Rule(whole, lambda rows, *inputs: op(*inputs, length=len(inputs[first])))
    if 0 in forms[count:]:
        return None
    # Otherwise each turn treats all rows at once, as a recurrent network does.
    carried = list(forms[:count])
    stacked = [form and form - 1 for form in forms[count:]]
    for _ in range(count + 1):
        kept = [part for part in zip(body.outputs[count:], stacked) if part[1] is not WHOLE]
        moving = [i for i in range(count) if carried[i] is not WHOLE]
        inner = Selection(body, [(body.outputs[i], carried[i]) for i in moving] + kept, total)
        for i, slot in enumerate(body.inputs[first : first + count]):
            if carried[i] is WHOLE:
                carried[i] = inner.form_of(slot)
    inner = Selection(body, [*zip(body.outputs, carried), *kept], total)
    slots = body.inputs[: len(op.inputs)]
    if any(
        inner.needed.get(s, {f}) != {f} for s, f in zip(slots[first:], carried) if f is not WHOLE
    ):
        return None
    forms_inside = [*map(inner.form_of, slots[:first]), *carried]
    sliced = [inner.form_of(slot) for slot in slots[first + count :]]

    def call(rows: Array, *inputs: Array) -> list[Array]:
        def turn(carry: list[Array], xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            values = _with_constants(body, [*forms_inside, *sliced], [*inputs[:first], *carry, *xs])
            results = inner.run(rows, values)
            return results[:count], results[count:]

        settings = {name: op.params[name] for name in ("length", "reverse")}
        start, xs = list(inputs[first : first + count]), inputs[first + count :]
        carry, ys = lax.scan(turn, start, xs, **settings)
        return [*carry, *_spread(stacked, ys)]

    return Rule([*forms_inside, *(form if form is None else form + 1 for form in sliced)], call)


NESTING = {"custom_jvp_call": _of_custom_jvp, "remat2": _of_call, "scan": _of_scan}
