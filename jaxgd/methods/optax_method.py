"""Any optax optimiser or schedule as a method."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.contract import Method, State
from jaxgd.program.program import Program, Traced, trace
from jaxgd.program.recall import recalled


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OptaxMethod(Method):
    """The optimiser's two functions, traced as a cost is, so an equal one compiles nothing."""

    traced_init: Traced
    traced_update: Traced
    rate: Array
    name: str = jax.tree.static()
    searches: bool = jax.tree.static()  # it evaluates the cost itself, as in a line search

    adaptive = False

    def init(self, objective: Any, x: Array) -> State:
        return State(x, memory=self.traced_init(*jax.tree.leaves((self.rate, x))))

    def step(self, objective: Any, state: State) -> tuple[State, Array]:
        cost, gradient = objective.value_and_grad(state.x)
        searched = objective if self.searches else None
        inputs = jax.tree.leaves((self.rate, searched, state.x, cost, gradient, state.memory))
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
        return make(rate).init(layout.trainable(x))

    def update(
        rate: Array, searched: Any, x: Array, cost: Array, slope: Array, memory: Any
    ) -> tuple[Array, Any]:
        def value_fn(params: Any) -> Array:
            if searched is None:
                raise _Searches
            return _differentiable(searched)(searched.clip(layout.vector(params, "params")))

        def grad_fn(params: Any, _: Any = None) -> Any:
            return jax.grad(value_fn)(params)

        params, gradient = layout.trainable(x), layout.trainable(slope)
        optimiser = make(rate)
        if isinstance(optimiser, optax.GradientTransformation):
            optimiser = optax.with_extra_args_support(optimiser)
        extras = {"value": cost, "grad": gradient, "value_fn": value_fn}
        takes = inspect.signature(optimiser.update).parameters
        extras = {"grad_fn": grad_fn} if "grad_fn" in takes else extras
        updates, new = optimiser.update(gradient, _with_keys(memory, *like), params, **extras)
        new = jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), _as_numbers(new), memory)
        return layout.vector(updates, "The optimiser's update"), new

    def traced(searched: Any) -> tuple[tuple[Program, Program, int], list[Array]]:
        like[:] = [trace(init, rate, x)[2]]
        first, init_data, memory = trace(lambda *a: _as_numbers(init(*a)), rate, x)
        given = x, jax.ShapeDtypeStruct((), objective.cost_dtype), x, memory
        program, data, _ = trace(update, rate, searched, *given)
        constants = [a if isinstance(a, jax.Array) else np.asarray(a) for a in (*init_data, *data)]
        return (first, program, len(init_data)), constants

    like: list[Any] = []  # the optimiser's state, as shapes
    values = [make(None) if rate is None else make]
    shapes = [*layout.leaf_shapes(), jax.ShapeDtypeStruct((), objective.cost_dtype)]
    try:
        found, searches = recalled(lambda: traced(None), values, [layout.treedef], shapes), False
    except _Searches:
        found, searches = traced(objective), True
    (first, program, count), data = found
    parts = Traced(tuple(data[:count]), first), Traced(tuple(data[count:]), program)
    return OptaxMethod(*parts, rate, "optax", searches)


class _Searches(Exception):
    """The optimiser asked for the cost at a point of its own."""


def _differentiable(objective: Any) -> Callable[[Array], Array]:
    """The cost, with the objective's own gradient for optax to find in any mode of autodiff."""

    @jax.custom_jvp
    def value(x: Array) -> Array:
        return objective.value(x)

    @value.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        cost, gradient = objective.value_and_grad(*primals)
        return cost, jnp.vdot(gradient, *tangents).astype(cost.dtype)

    return value


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _as_numbers(memory: Any) -> Any:
    """With any random keys as integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, memory)


def _with_keys(memory: Any, like: Any) -> Any:
    def restored(leaf: Array, old: Any) -> Array:
        return jax.random.wrap_key_data(leaf, dtype=old.dtype) if _is_key(old) else leaf

    return jax.tree.map(restored, memory, like)
