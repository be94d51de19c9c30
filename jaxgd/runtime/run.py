"""Runs JAX code: with NumPy while the work is small, and compiled once that pays."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.program.program import Program, trace, usual_promotion
from jaxgd.runtime import budget
from jaxgd.runtime.cache import MAX_COMPILED, run_compiled
from jaxgd.runtime.devices import OptionalSharding, is_one_cpu, to_host
from jaxgd.runtime.interpreter import COMPILED_CALL, Interpreter, OverBudget, Unsupported

EXPECTED_CALLS = 4  # what is called once is usually called a few times more
LOOP_CALLS = 32  # a `while_loop` that could not be afforded this often is compiled at once
LARGEST = 2**22  # numbers in one array; XLA fuses larger ones away, where NumPy would hold them all


def run(function: Callable[..., Any], first: Any, *arguments: Any, **static: Any) -> Any:
    """`function(first, *arguments, **static)` as NumPy arrays.

    `function` must be defined at the top of a module, since it is part of the cache's key.
    """
    compiled = functools.partial(run_compiled, function, first, **static)
    return Runner(function, first, arguments, static, compiled)(*arguments)


class Runner:
    """`function` with its first argument fixed, for calls on `arguments` of these shapes.

    Once a compile pays, calls go to `compiled`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        first: Any,
        arguments: tuple[Any, ...],
        static: dict[str, Any],
        compiled: Callable[..., Any],
        sharding: OptionalSharding = None,
    ) -> None:
        self._compiled, self._plan, self.has_compiled = compiled, None, False
        self._call: Callable[..., list[Any]] | None = None
        if budget.forced is not False and is_one_cpu(sharding):
            self._fixed = jax.tree.leaves(first)
            leaves, treedef = jax.tree.flatten((first, *arguments))
            if all(map(_is_on_host, leaves)):
                avals = tuple(map(jax.typeof, leaves))
                self._plan = _plan(function, treedef, avals, len(self._fixed), *static.items())

    def __call__(self, *arguments: Any) -> Any:
        plan = self._plan
        if plan is None or not plan.account.affordable(EXPECTED_CALLS):
            return self._by_compile(arguments)
        meter = plan.interpreter.meter
        meter.left = allowed = plan.account.microseconds_left / LOOP_CALLS
        try:
            if self._call is None:
                self._call = plan.interpreter.bind([*plan.constants, *self._fixed])
            results = self._call(*jax.tree.leaves(arguments))
        except OverBudget:
            plan.account.balance = 0
            return self._by_compile(arguments)
        plan.account.charge(1, allowed - meter.left)
        # Copies, since a result may be one of the inputs or a constant.
        return plan.results.unflatten(map(np.array, results))

    def _by_compile(self, arguments: tuple[Any, ...]) -> Any:
        self.has_compiled = True
        return to_host(self._compiled(*arguments))


def _is_on_host(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array):
        return True
    is_concrete = not isinstance(leaf, jax.core.Tracer)
    return is_concrete and [device.platform for device in leaf.devices()] == ["cpu"]


class _Plan:
    def __init__(self, function: Callable[..., Any], avals: tuple[Any, ...], fixed: int) -> None:
        program, constants, shapes = trace(function, *avals, keep_rules=False)
        self.constants = copy.deepcopy(constants)
        if program.largest(slot for op in program.ops for slot in op.outputs) > LARGEST:
            raise Unsupported
        self.results: Any = jax.tree.structure(shapes)
        count = len(self.constants)
        self.interpreter = Interpreter(program.with_last_inputs_first(count), count + fixed)
        loss = max(self.interpreter.microseconds - COMPILED_CALL, 0) * bool(program.fusible_work)
        self.account = budget.function_account(self.interpreter.program.operations, loss)
        if _seeks_its_extreme(program):
            self.account.balance = math.inf


def _seeks_its_extreme(program: Program) -> bool:
    """As the gradient of a maximum does. XLA may round two copies differently, and match none."""
    reduced = {op.inputs[0] for op in program.ops if op.name in ("reduce_max", "reduce_min")}
    return any(op.name == "eq" and not reduced.isdisjoint(op.inputs) for op in program.ops)


@functools.lru_cache(maxsize=MAX_COMPILED)
def _plan(
    function: Callable[..., Any],
    treedef: Any,
    avals: tuple[Any, ...],
    fixed: int,
    *static: tuple[str, Any],
) -> _Plan | None:
    try:
        with usual_promotion():
            return _Plan(lambda *a: function(*treedef.unflatten(a), **dict(static)), avals, fixed)
    except Unsupported:
        return None
