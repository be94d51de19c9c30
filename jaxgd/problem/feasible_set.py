"""All constraints as one traced vector between limits."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.problem.objective import Objective
from jaxgd.problem.sparse_matrices import probed
from jaxgd.results.run import constraint_name
from jaxgd.results.trees import entry_name
from jaxgd.runtime.control import is_tracing

MAX_DENSE_PARAMETERS = 500  # above this, products with the Hessian are quicker than its factors
FEW_ROWS = 64  # whose gradients are kept whole, however many the parameters


class Part(NamedTuple):
    """One of the user's constraints. `key` is its name, or its position in a list."""

    key: Any
    shape: tuple[int, ...]
    is_linear: bool

    @property
    def name(self) -> str:
        return constraint_name(self.key)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def row_name(self, index: int) -> str:
        return entry_name(self.name, tuple(map(int, np.unravel_index(index, self.shape))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FeasibleSet:
    """The points with `low <= vector.value(x) <= high`."""

    vector: Objective
    low: Array
    high: Array
    parts: tuple[Part, ...] = jax.tree.static()

    @property
    def size(self) -> int:
        return self.low.shape[-1]

    @property
    def is_linear(self) -> bool:
        return all(part.is_linear for part in self.parts)

    @property
    def linear_rows(self) -> np.ndarray:
        return np.concatenate([np.full(part.size, part.is_linear) for part in self.parts])

    def values(self, x: Array) -> Array:
        return self.jacobian(x)[0] if self._is_light(x) else self.vector.value(x)

    def _is_light(self, x: Array) -> bool:
        """Whether the Jacobian's code may serve for everything, which saves tracing any other."""
        return self.vector.is_light and x.size <= MAX_DENSE_PARAMETERS and not is_tracing()

    def linearised(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The values, and the gradient of their sum under given weights."""
        if not self._is_light(x):
            return self.values(x), functools.partial(self.vector.evaluate, _pulled_once, x)
        values, jacobian = self.jacobian(x)
        return values, lambda weights: weights[weights != 0] @ jacobian[weights != 0]

    def hessian(self, x: Array, weights: Array) -> Array:
        """That of the sum of the values under `weights`."""
        return self.vector.evaluate(_hessian, x, weights)

    def hessian_times(self, x: Array, weights: Array) -> Callable[[Array], Array]:
        return functools.partial(self.vector.evaluate, _hessian_times, x, weights)

    def violations(self, values: Array) -> Array:
        """How far each of `values` lies outside its limits."""
        xp = namespace(values, self.low, self.high)
        return xp.maximum(xp.maximum(self.low - values, values - self.high), 0)

    def nearest_limits(self, values: Array) -> Array:
        """For each of `values` the nearer of its limits, or itself if both are open."""
        xp = namespace(values, self.low, self.high)
        limits = xp.where(values - self.low <= self.high - values, self.low, self.high)
        return xp.where(xp.isfinite(limits), limits, values)

    def jacobian(self, x: Array) -> tuple[Array, Array]:
        """The values, and their gradients as rows: in a sparse array of SciPy's, if `is_sparse`."""
        if is_tracing():
            return self.vector.evaluate(_jacobian, x)
        key = x.tobytes()
        if (found := self._last.get(key)) is None:
            if self.is_sparse:
                found = self.values(x), self._constant if self.is_linear else self._probed(x)
            else:
                found = self.vector.evaluate(_jacobian, x)
            self._last.clear()
            self._last[key] = found
        return found

    @functools.cached_property
    def _last(self) -> dict[bytes, tuple[Array, Array]]:
        """A step asks for the Jacobian at one point several times over."""
        return {}

    @property
    def is_sparse(self) -> bool:
        size = self.vector.layout.size
        return size > MAX_DENSE_PARAMETERS and self.size > FEW_ROWS

    @functools.cached_property
    def _constant(self) -> Any:
        return self._probed(np.ones(self.vector.layout.size, self.vector.layout.dtype))

    def _probed(self, x: np.ndarray) -> Any:
        vector = self.vector
        forward, back = (functools.partial(vector.evaluate, f, x) for f in (_pushed, _pulled))
        return probed(forward if vector.modes.forward else None, back, (self.size, x.size), x.dtype)

    def rows(self) -> Iterator[tuple[Part, slice]]:
        first = 0
        for part in self.parts:
            yield part, slice(first, first := first + part.size)

    def by_key(self, entries: np.ndarray) -> dict[Any, Any]:
        """A vector with one entry for each row, as a number or an array for each constraint."""
        return {
            part.key: entries[rows].reshape(part.shape) if part.shape else entries[rows].item()
            for part, rows in self.rows()
        }


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Weighted(Objective):
    """The sum of a vector's values under `weights`."""

    vector: Any = None
    weights: Array = None

    def plain_value(self, x: Array) -> Array:
        values = self.vector.plain_value(x)
        return lax.dot(values, self.weights.astype(values.dtype))


def _weighted(vector: Objective, weights: Array) -> _Weighted:
    shared = vector.function, vector.bounds, vector.layout, vector.traits, None
    return _Weighted(*shared, vector=vector, weights=weights)


def _pulled_once(vector: Objective, x: Array, weights: Array) -> Array:
    return _weighted(vector, weights).value_and_grad(x)[1]


def _hessian(vector: Objective, x: Array, weights: Array) -> Array:
    return _weighted(vector, weights).derivatives(x)[2]


def _hessian_times(vector: Objective, x: Array, weights: Array, v: Array) -> Array:
    return _weighted(vector, weights).hessian_times(x)(v)


def _pushed(vector: Objective, x: Array, directions: Array) -> Array:
    """The derivative of all values along each of `directions`."""
    return vector.along(lambda v: jax.jvp(vector.plain_value, (x,), (v,))[1], directions)


def _pulled(vector: Objective, x: Array, weights: Array) -> Array:
    """The gradient of the sum of the values under each row of `weights`."""
    return vector.along(functools.partial(_pulled_once, vector, x), weights)


def _jacobian(vector: Objective, x: Array) -> tuple[Array, Array]:
    values, modes = vector.plain_value(x), vector.modes
    if modes.forward and (x.size <= max(values.size, FEW_ROWS) or not modes.reverse):
        return values, _pushed(vector, x, jnp.eye(x.size, dtype=x.dtype)).T
    return values, _pulled(vector, x, jnp.eye(values.size))
