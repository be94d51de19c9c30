"""The cost as a pure function of one vector, with its derivatives by autodiff."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.evaluator import Evaluator
from jaxgd.program.jacobian import UNROLLED
from jaxgd.program.modes import Modes, modes_of
from jaxgd.program.program import Traced
from jaxgd.program.traits import Traits
from jaxgd.runtime import budget
from jaxgd.runtime.cache import replayed, run_compiled
from jaxgd.runtime.control import is_tracing
from jaxgd.runtime.devices import OptionalSharding, is_one_cpu, to_host
from jaxgd.runtime.run import Runner

if TYPE_CHECKING:
    from jaxgd.problem.feasible_set import FeasibleSet

BATCH_NUMBERS = 2**23  # the most that vmapping over directions may make of one array: 64 MB
EVALUATION_WEIGHT = 6  # an evaluation and a solver's work on it, beside a step of plain descent
CONSTRAINED_OPERATIONS = 150  # of a cost, which compile as slowly as a method for constraints
LIGHT_WORK = 50_000  # numbers computed in a call so brief that optimising its code cannot pay


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """A pytree: its arrays are arguments of compiled code, and the rest is the code's key."""

    function: Traced
    bounds: Bounds | None
    layout: Layout = jax.tree.static()
    traits: Traits = jax.tree.static()
    sharding: OptionalSharding = jax.tree.static()
    formula: Traced | None = None  # the user's own gradient
    evaluator: Evaluator = Evaluator()
    constraints: "FeasibleSet | None" = None
    for_hessian: Evaluator | None = None  # a quicker one, which only `derivatives` uses

    def plain_value(self, x: Array) -> Array:
        return self.function(*self.layout.leaves(x))[0]

    def plain_value_and_grad(self, x: Array) -> tuple[Array, Array]:
        if not self.modes.is_plain:  # its rules may close over the values of one trace
            return self._value_and_grad(x)
        return replayed(type(self)._value_and_grad, self.reference, x)

    def _value_and_grad(self, x: Array) -> tuple[Array, Array]:
        if self.formula is not None:
            return self.plain_value(x), self.formula(*self.layout.leaves(x))[0]
        if not self.modes.reverse:
            push = functools.partial(jax.jvp, self.plain_value, (x,))
            costs, gradient = self.along(lambda v: push((v,)), jnp.eye(x.size, dtype=x.dtype))
            return costs[0], gradient.astype(x.dtype)
        return jax.value_and_grad(self.plain_value)(x)

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)`, which is JAX code that reads the data.

        Under a trace it is traced. Otherwise it is run, and gives NumPy arrays.
        """
        if not is_tracing():
            return self.fetch(_evaluated, *arguments, of=function)
        if not self.modes.vmaps:
            return jax.custom_batching.sequential_vmap(function)(self, *arguments)
        return self.evaluator.evaluate(self, functools.partial(function, self), *arguments)

    def fetch(self, function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        """The results of the JAX code `function(self, *arguments, **static)`, as NumPy arrays."""
        key = function, *static.items(), *map(_form, arguments)
        if key not in self._runners:
            # On twins, so that no cycle of references keeps the data alive.
            twin = replace(self, for_hessian=None)
            compiled = functools.partial(twin.compiled, function, **static)
            given = function, self.reference, arguments, static
            self._runners[key] = Runner(*given, compiled, self.sharding)
        return self._runners[key](*arguments)

    def compiled(self, function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        """The same, always by a compile."""
        settings: dict[str, Any] = {"sharding": self.sharding, "options": self.evaluator.options}
        return to_host(run_compiled(function, self, *arguments, **settings, **static))

    def compiled_value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return self.compiled(_evaluated, x, of=type(self).plain_value_and_grad)

    @property
    def has_compiled(self) -> bool:
        """Whether some evaluation from Python has been compiled, and so used the evaluator."""
        return any(runner.has_compiled for runner in self._runners.values())

    @property
    def reference(self) -> Self:
        """The cost as it was traced, with no rewrite."""
        return replace(self, evaluator=Evaluator(), for_hessian=None)

    @functools.cached_property
    def _runners(self) -> dict[Any, Runner]:
        return {}

    def iterate(
        self, function: Callable[..., Any], *arguments: Any, evaluations: float, **static: Any
    ) -> Any:
        """The same for a function on the array namespace, which makes about so many `evaluations`.

        It runs from Python on NumPy arrays, unless compiling it whole would pay.
        """
        unfused = self.reference if self.evaluator.streams else self  # as `function` may run it
        account = unfused.account(function, EVALUATION_WEIGHT)
        if account is None or not account.affordable(evaluations):
            return self.compiled(function, *arguments, **static)
        account.charge(evaluations)
        with np.errstate(all="ignore"):
            return function(self, *arguments, **static)

    def account(self, loop: Hashable, weight: float) -> budget.Account | None:
        """What running `loop` on this cost from Python may still take. None if it must not."""
        if not is_one_cpu(self.sharding):
            return None
        program = self.function.program
        key, operations, work = (program, loop), program.operations, program.fusible_work
        # In blocks, evaluations are as quick by themselves, and a solver is slow to compile.
        if self.evaluator.streams and weight > 1:
            work = min(work, budget.work_between_calls(program, len(self.layout.shapes)))
        if self.constraints is not None:
            vector = self.constraints.vector.function.program
            key, work = (program, (vector, loop)), work + vector.fusible_work
            operations += vector.operations + CONSTRAINED_OPERATIONS
        return budget.loop_account(key, operations, work, weight)

    def for_loop(self) -> Self:
        """With what each evaluation would rearrange done once. For use under a trace."""
        return self.evaluator.prepared(self)

    def value(self, x: Array) -> Array:
        return self.evaluate(type(self).plain_value, x)

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return self.evaluate(type(self).plain_value_and_grad, x)

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        """The product of the Hessian at `x` with a vector."""
        if self.evaluator.streams or not is_tracing():
            return functools.partial(self.evaluate, Objective._hessian_times, x)
        return self._linearised(x)[2]

    def _hessian_times(self, x: Array, v: Array) -> Array:
        return self._linearised(x, is_reused=False)[2](v)

    def derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        """The cost, its gradient and its Hessian."""
        if self.for_hessian is not None and not is_tracing():
            cost, gradient = self.value_and_grad(x)
            *quick, hessian = replace(self.reference, evaluator=self.for_hessian).derivatives(x)
            scale = abs(gradient) + abs(hessian) @ abs(x) + abs(hessian.diagonal() * cost) ** 0.5
            misses = abs(np.hstack(quick) - np.r_[cost, gradient])
            if (misses <= self.eps**0.5 * np.r_[abs(cost), scale]).all():
                return cost, gradient, hessian
        return self.evaluate(Objective._derivatives, x)

    def _derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        is_split = x.size * self.traits.widest > BATCH_NUMBERS
        cost, gradient, times = self._linearised(x, is_reused=is_split)
        if x.size > UNROLLED or not self.curvature_is_exact:
            return cost, gradient, self.along(times, jnp.eye(x.size, dtype=x.dtype))
        # With constants for directions, and by symmetry, much need not be computed.
        hessian = self.along(times, np.eye(x.size, dtype=x.dtype))
        return cost, gradient, jnp.where(np.tri(x.size, dtype=bool), hessian, hessian.T)

    def along(self, function: Callable[[Array], Any], directions: Array) -> Any:
        """`function` of each direction, as many at once as memory allows."""
        at_once = max(BATCH_NUMBERS // self.traits.widest, 1)
        if not self.modes.vmaps:
            return lax.map(function, directions)
        if self.evaluator.streams or at_once >= len(directions):
            return jax.vmap(function)(directions)
        return lax.map(function, directions, batch_size=at_once)

    def _linearised(
        self, x: Array, is_reused: bool = True
    ) -> tuple[Array, Array, Callable[[Array], Array]]:
        """The cost, its gradient, and the Hessian's product with a vector."""
        if not self.curvature_is_exact:
            return *self.plain_value_and_grad(x), lambda v: self._difference_of_gradients(x, v)
        if not self.modes.forward_over_gradient:
            gradient, times, cost = jax.vjp(self._gradient_and_value, x, has_aux=True)
            return cost, gradient, lambda v: times(v)[0]
        if self.modes.is_plain and not is_reused:  # which is much the quicker to trace
            return *self.plain_value_and_grad(x), functools.partial(self._pushed, x)
        gradient, times, cost = jax.linearize(self._gradient_and_value, x, has_aux=True)
        return cost, gradient, times

    def _pushed(self, x: Array, v: Array) -> Array:
        return jax.jvp(lambda x: self.plain_value_and_grad(x)[1], (x,), (v,))[1]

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
        modes = self.modes
        return self.formula is None and (modes.forward_over_gradient or modes.reverse_twice)

    @functools.cached_property
    def modes(self) -> Modes:
        return modes_of(self.function.program, len(self.layout.shapes))

    @property
    def feasible(self) -> "FeasibleSet":
        """The constraints, for code that runs only where there are some."""
        assert self.constraints is not None
        return self.constraints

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
        return self.evaluator.width(self.traits.widest)

    @property
    def is_polynomial(self) -> bool:
        return self.traits.degree < np.inf

    @property
    def is_light(self) -> bool:
        return self.work * self.layout.size < LIGHT_WORK

    @property
    def path(self) -> str:
        return self.evaluator.path

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else self.bounds.clip(x)

    def held(self, x: Array, gradient: Array) -> Array:
        """Which entries a bound keeps from moving downhill."""
        return np.zeros(x.shape, bool) if self.bounds is None else self.bounds.held(x, gradient)

    def with_data(self, changes: dict[int, Array]) -> Self:
        """The same cost on other arrays, given by their positions in the data."""
        return replace(self, function=self.function.with_data(changes))


def _form(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):  # the usual case, and ten times quicker
        return argument.shape, argument.dtype
    leaves, treedef = jax.tree.flatten(argument)
    return treedef, *map(jax.typeof, leaves)


def _evaluated(objective: Objective, *arguments: Any, of: Callable[..., Any]) -> Any:
    return objective.evaluate(of, *arguments)
