"""The cost as a pure function of one vector, with its derivatives by autodiff."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.problem.arrays import Array
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.cache import FAST, QUICK, run_compiled
from jaxgd.problem.cpu.blocking import CACHED_BLOCK
from jaxgd.problem.cpu.blocks import Rows
from jaxgd.problem.cpu.columns import LONGEST_AXIS, split_narrow
from jaxgd.problem.cpu.tuning import tuned
from jaxgd.problem.devices import Home, mesh_of, to_host
from jaxgd.problem.layout import Layout
from jaxgd.problem.program import Traced
from jaxgd.problem.traits import Traits

BATCH_NUMBERS = 2**23  # the most that vmapping over directions may make of one array: 64 MB
LIGHT_WORK = 50_000  # numbers computed in a call so brief that optimising its code cannot pay


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """A pytree: its arrays are arguments of compiled code, and the rest is the code's key."""

    function: Traced
    bounds: Bounds | None
    layout: Layout = jax.tree.static()
    traits: Traits = jax.tree.static()
    home: Home = jax.tree.static()
    is_tuned: bool = jax.tree.static(default=False)  # for the CPU
    rows: int = jax.tree.static(default=0)  # how many are taken in blocks, if any
    formula: Traced | None = None  # the user's own gradient
    split: dict[int, list[Array]] | None = None  # the columns of matrices, by position in the data

    def plain_value(self, x: Array) -> Array:
        return self.function(*self.layout.leaves(x))[0]

    def plain_value_and_grad(self, x: Array) -> tuple[Array, Array]:
        if self.formula is not None:
            return self.plain_value(x), self.formula(*self.layout.leaves(x))[0]
        if self.traits.forward_only:
            return self.plain_value(x), jax.jacfwd(self.plain_value)(x)
        return jax.value_and_grad(self.plain_value)(x)

    def evaluate(self, function: Callable[..., Any], *arguments: Any, every: int = 1) -> Any:
        """`function(*arguments)`, which reads the data, in the quickest way proved equal."""
        if not self.is_tuned:
            return function(*arguments)
        split = {id(self.function.data[i]): parts for i, parts in (self.split or {}).items()}
        return tuned(function, arguments, Rows(self.rows, mesh_of(self.home), every), split)

    def for_loop(self) -> Self:
        """With what each evaluation would rearrange done once. For use under a trace."""
        if not self.is_tuned or self.rows:
            return self
        return replace(self, split=split_narrow(self.function.data))

    def as_written(self) -> Self:
        """Without those ways, so that its derivatives can be differentiated."""
        return replace(self, is_tuned=False, rows=0)

    def value(self, x: Array) -> Array:
        return self.evaluate(self.plain_value, x)

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return self.evaluate(self.plain_value_and_grad, x)

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        """The product of the Hessian at `x` with a vector."""
        if self.rows:
            return lambda v: self.evaluate(lambda x, v: self._linearised(x)[2](v), x, v)
        return self._linearised(x)[2]

    def derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        """The cost, its gradient and its Hessian."""

        def all_three(x: Array) -> tuple[Array, Array, Array]:
            cost, gradient, times = self._linearised(x)
            if x.size > LONGEST_AXIS or not self.curvature_is_exact:
                return cost, gradient, self.along(times, jnp.eye(x.size, dtype=x.dtype))
            # With constants for directions, and by symmetry, much need not be computed.
            hessian = self.along(times, np.eye(x.size, dtype=x.dtype))
            return cost, gradient, jnp.where(np.tri(x.size, dtype=bool), hessian, hessian.T)

        return self.evaluate(all_three, x)

    def along(self, function: Callable[[Array], Array], directions: Array) -> Array:
        """`function` of each direction, as many at once as memory allows."""
        at_once = max(BATCH_NUMBERS // self.traits.widest, 1)
        if self.rows or at_once >= len(directions):
            return jax.vmap(function)(directions)
        return lax.map(function, directions, batch_size=at_once)

    def _linearised(self, x: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        if not self.curvature_is_exact:
            return *self.plain_value_and_grad(x), lambda v: self._difference_of_gradients(x, v)
        if self.traits.reverse_only:
            gradient, times, cost = jax.vjp(self._gradient_and_value, x, has_aux=True)
            return cost, gradient, lambda v: times(v)[0]
        gradient, times, cost = jax.linearize(self._gradient_and_value, x, has_aux=True)
        return cost, gradient, times

    def _gradient_and_value(self, x: Array) -> tuple[Array, Array]:
        return self.plain_value_and_grad(x)[::-1]

    def _difference_of_gradients(self, x: Array, v: Array) -> Array:
        relative = jnp.max(jnp.abs(v) / jnp.maximum(jnp.abs(x), 1e-3))
        step = v * self.eps ** (1 / 3) / jnp.where(relative > 0, relative, 1)
        ahead, behind = self.clip(x + step), self.clip(x - step)
        change = self.plain_value_and_grad(ahead)[1] - self.plain_value_and_grad(behind)[1]
        moved = jnp.vdot(ahead - behind, v)
        return change * jnp.where(moved > 0, jnp.vdot(v, v) / moved, 0)

    @property
    def curvature_is_exact(self) -> bool:
        """False when the gradient comes from code that JAX cannot differentiate again."""
        return self.formula is None and not self.traits.once_differentiable

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.traits.precision).eps)

    @property
    def cost_dtype(self) -> np.dtype:
        program = self.function.program
        return program.avals[program.outputs[0]].dtype

    @property
    def work(self) -> int:
        return self.traits.work

    @property
    def width(self) -> int:
        """The size of the largest array that one evaluation holds."""
        widest = self.traits.widest
        return max(widest // self.rows, 1) * CACHED_BLOCK if self.rows else widest

    @property
    def is_light(self) -> bool:
        return self.work * self.layout.size < LIGHT_WORK

    @property
    def path(self) -> str:
        return "blocks" if self.rows else "plain"

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else self.bounds.clip(x)

    def held(self, x: Array, gradient: Array) -> Array:
        """Which entries a bound keeps from moving downhill."""
        return np.zeros(x.shape, bool) if self.bounds is None else self.bounds.held(x, gradient)

    def with_data(self, changes: dict[int, Array]) -> Self:
        """The same cost on other arrays, given by their positions in the data."""
        return replace(self, function=self.function.with_data(changes), split=None)

    def fetch(self, function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        """`function(self, *arguments)`, compiled, with its results as NumPy arrays."""
        options = QUICK if self.is_light else FAST
        results = run_compiled(
            function, self, *arguments, home=self.home, options=options, **static
        )
        return to_host(results)


def value(objective: Objective, x: Array) -> Array:
    return objective.value(x)


def value_and_grad(objective: Objective, x: Array) -> tuple[Array, Array]:
    return objective.value_and_grad(x)


def derivatives(objective: Objective, x: Array) -> tuple[Array, Array, Array]:
    return objective.derivatives(x)
