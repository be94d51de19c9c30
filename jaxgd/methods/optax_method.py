"""Any optax optimiser or schedule as a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.inputs.arrays import Array
from jaxgd.methods.contract import Method, State
from jaxgd.program.program import Traced, trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OptaxMethod(Method):
    """The optimiser's two functions, traced as a cost is, so an equal one compiles nothing."""

    traced_init: Traced
    traced_update: Traced
    rate: Array
    name: str = jax.tree.static()

    adaptive = False

    def init(self, objective: Any, x: Array) -> State:
        return State(x, memory=self.traced_init(*jax.tree.leaves((self.rate, x))))

    def step(self, objective: Any, state: State) -> tuple[State, Array]:
        cost, gradient = objective.value_and_grad(state.x)
        inputs = jax.tree.leaves((self.rate, objective, state.x, cost, gradient, state.memory))
        change, *memory = self.traced_update(*inputs)
        return state._replace(x=objective.clip(state.x + change), memory=memory), cost

    def learning_rate(self, state: State) -> float | None:
        return None if self.rate is None else float(self.rate)


def is_optimiser(value: Any) -> bool:
    has_both = all(callable(getattr(value, part, None)) for part in ("init", "update"))
    return has_both and not isinstance(value, Method | type)


def from_optax(make: Callable[[Any], Any], rate: Array, objective: Any, x: Array) -> OptaxMethod:
    """The method for the optimiser `make(rate)`. It sees the parameters in their own structure."""
    import optax

    layout = objective.layout

    def init(rate: Array, x: Array) -> Any:
        return make(rate).init(layout.tree(x))

    def update(
        rate: Array, objective: Any, x: Array, cost: Array, slope: Array, memory: Any
    ) -> tuple[Array, Any]:
        def value_fn(params: Any) -> Array:
            return objective.plain_value(objective.clip(layout.vector(params, "params")))

        params, gradient = layout.tree(x), layout.tree(slope)
        optimiser = make(rate)
        if isinstance(optimiser, optax.GradientTransformation):
            optimiser = optax.with_extra_args_support(optimiser)
        updates, new = optimiser.update(
            gradient, memory, params, value=cost, grad=gradient, value_fn=value_fn
        )
        new = jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), new, memory)
        return layout.vector(updates, "The optimiser's update"), new

    init_program, init_data, memory = trace(init, rate, x)
    cost = jax.ShapeDtypeStruct((), objective.cost_dtype)
    program, data, _ = trace(update, rate, objective, x, cost, x, memory)
    traced = Traced(tuple(init_data), init_program), Traced(tuple(data), program)
    return OptaxMethod(*traced, rate, "optax")
