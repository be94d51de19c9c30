"""Makes a solver that is built on Equinox, as diffrax's are, fit to be tried at any parameters.

A solve that fails gives NaN where it would raise, so that a method rejects the step. And its loops
may shed their reverse-mode rule. That rule is the exact derivative of the loop, so forward mode
gives the same, and gives Jacobians and Hessians too.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxgd.program.libraries import CHECK, LOOP, made_in
from jaxgd.program.program import Op, Program, Traced, flattened, nested, trace

MOST_FORWARD = 32  # parameters; beyond, one pass backwards is quicker than a pass for each
MAX_KEPT = 64
BODIES = {"jaxpr", "body_jaxpr", "branches"}


def with_solvers_opened(function: Traced, size: int) -> Traced:
    """`size` is the number of parameters."""
    names = function.program.names  # all its loops and checks use `unvmap_any`
    if "unvmap_any" not in names or names.isdisjoint({"custom_vjp_call", "pure_callback"}):
        return function
    program, constants = _opened(function.program, size <= MOST_FORWARD)
    return replace(function, program=program, data=(*function.data, *constants))


@functools.lru_cache(maxsize=MAX_KEPT)
def _opened(program: Program, is_forward: bool) -> tuple[Program, list[Any]]:
    def call(body: Program, *inputs: Any) -> list[Any]:
        return body.run([*inputs, *body.constants], apply)

    def again(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(again, value))
        if not isinstance(value, core.ClosedJaxpr):
            return value
        return jax.make_jaxpr(functools.partial(call, flattened(value)))(*value.in_avals)

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        with source_info_util.user_context(op.source.traceback):
            if op.name == "custom_jvp_call" and made_in(op) == CHECK:
                return call(*nested(op), *inputs)
            if op.name == "custom_vjp_call" and made_in(op) == LOOP and is_forward:
                return call(*nested(op), *inputs)
            if op.name == "unvmap_any" and made_in(op) == CHECK:  # one failure spoils no other
                return [jnp.any(inputs[0])]
            if op.name == "cond" and made_in(op) == CHECK:
                return _nan_on_failure(op, inputs)
            if op.name in ("while", "scan", "cond"):
                jaxprs = {name: again(op.params[name]) for name in op.params.keys() & BODIES}
                return op(*inputs, **jaxprs)
            return op(*inputs)

    return trace(functools.partial(call, program), *program.input_shapes())[:2]


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _nan_on_failure(op: Op, inputs: list[Any]) -> list[Any]:
    passed, _ = nested(op)
    results = passed(*inputs[1:], *passed.constants)
    if not any(map(_is_float, results)):
        return op(*inputs)
    failed = inputs[0] != 0

    def spoilt(value: Any) -> Any:
        if not _is_float(value):
            return value
        return value + jnp.where(failed, jnp.nan, 0).astype(value.dtype)

    return list(map(spoilt, results))
