"""Which modes of autodiff a program supports.

Plain primitives support all. For any other only trying tells, since it depends on what custom
rules call, and on which values have a derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.program.degree import LINEAR, LINEAR_IN, PRODUCTS
from jaxgd.program.libraries import has_fixed_rule
from jaxgd.program.program import Program, nested, trace, usual_promotion
from jaxgd.program.rows import ELEMENTWISE, REDUCING

PLAIN = {*ELEMENTWISE, *REDUCING, *LINEAR, *LINEAR_IN, *PRODUCTS, "iota", "argmax", "argmin"}
PLAIN |= {"sort", "scan", "cond", "reduce_prod", "reduce_and", "reduce_or", "debug_callback"}
MAX_KEPT = 256

Function = Callable[[Any], Any]


class Modes:
    """Of a program whose first `leaves` inputs are the parameters."""

    def __init__(self, program: Program, leaves: int) -> None:
        self._program, self._leaves, self.is_plain = program, leaves, _is_plain(program)

    @functools.cached_property
    def reverse(self) -> bool:
        return self._works(jax.grad)

    @functools.cached_property
    def forward(self) -> bool:
        return self._works(_pushed)

    @property
    def differentiable(self) -> bool:
        return self.reverse or self.forward

    @functools.cached_property
    def forward_over_gradient(self) -> bool:
        return self._works(lambda f: _pushed(self._gradient(f)))

    @functools.cached_property
    def reverse_twice(self) -> bool:
        return self._works(lambda f: jax.grad(lambda x: _total(jax.grad(f)(x))))

    @functools.cached_property
    def vmaps(self) -> bool:
        """A callback need not say what to do with a batch."""

        def batched(f: Function) -> Function:
            both = (lambda x: (f(x), self._gradient(f)(x))) if self.differentiable else f
            return lambda x: jax.vmap(both)([jnp.stack([leaf, leaf]) for leaf in x])

        return self._works(batched)

    def _gradient(self, function: Function) -> Function:
        return jax.grad(function) if self.reverse else _pushed(function)

    def _works(self, transform: Callable[[Function], Function]) -> bool:
        if self.is_plain:
            return True

        def transformed(params: list[Any], data: list[Any]) -> Any:
            return transform(lambda x: _total(self._program(*x, *data)[0]))(params)

        shapes = self._program.input_shapes()
        try:
            with usual_promotion():
                program, _, _ = trace(transformed, shapes[: self._leaves], shapes[self._leaves :])
        except Exception:  # a rule may raise anything
            return False
        return "custom_lin" not in program.names  # which would raise only when it is compiled


@functools.lru_cache(maxsize=MAX_KEPT)
def modes_of(program: Program, leaves: int) -> Modes:
    return Modes(program, leaves)


def _is_plain(program: Program) -> bool:
    return all(
        (op.name in PLAIN or (op.name == "custom_jvp_call" and has_fixed_rule(op)))
        and all(map(_is_plain, nested(op)))
        for op in program.ops
    )


def _pushed(function: Function) -> Function:
    return lambda x: jax.jvp(function, (x,), (x,))[1]


def _total(tree: Any) -> Any:
    return sum(jnp.real(leaf).sum().astype(float) for leaf in jax.tree.leaves(tree))
