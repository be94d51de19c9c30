"""Errors of parameters, and of anything computed from them, from the curvature at the minimum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.inputs.layout import Layout
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.objective import Objective
from jaxgd.program.jacobian import linearise
from jaxgd.program.program import Traced
from jaxgd.program.tracing import require_callable, trace_user
from jaxgd.results import Derived, trees
from jaxgd.results.trees import PyTree
from jaxgd.runtime.cache import run_compiled
from jaxgd.verdict.verdict import Finding

UNMOVED = 1e-6  # a share of a flat direction below this is the rounding of that direction


@dataclass(frozen=True)
class Spread:
    """The covariance about `x` is `scatter**2 * root @ root.T`, and infinite along `flat`.

    Keeping the root loses no digits when the parameters are strongly correlated.
    """

    layout: Layout
    x: np.ndarray
    root: np.ndarray
    scatter: float
    flat: np.ndarray  # a column for each direction that the data do not determine
    units: np.ndarray  # a move in each parameter that has about the same effect on the cost
    on_bound: np.ndarray

    def __call__(self, function: Callable[[PyTree], Any]) -> Derived:
        require_callable(function, "function", "function(params)")
        outputs = []

        def as_vector(params: PyTree) -> Array:
            value = function(params)
            names, parts, treedef = trees.flatten(value, lambda v: isinstance(v, list | tuple))
            leaves = [jnp.asarray(part, float) for part in parts]
            shapes, dtypes = zip(*((leaf.shape, leaf.dtype) for leaf in leaves))
            outputs.append(Layout(treedef, shapes, dtypes, tuple(names)))
            return outputs[-1].join(leaves)

        traced = trace_user(as_vector, self.layout, (), (), "function").function
        return Derived(*map(outputs[-1].result, self.through(traced, self.layout)))

    def through(self, function: Traced, layout: Layout) -> Derived:
        """The value and error of a traced function of the parameters' leaves."""
        value, jacobian = map(np.array, run_compiled(_linearised, function, self.x, layout=layout))
        with np.errstate(invalid="ignore"):
            error = _scaled(np.linalg.norm(jacobian @ self.root, axis=-1), self.scatter)
            error = np.where(self._moved_by_flat(jacobian), np.inf, error)
        has_none = jacobian[..., self.on_bound].any(-1) | np.isnan(value)
        return Derived(value[()], np.where(has_none, np.nan, error)[()])

    def mapped(self, matrix: np.ndarray) -> "Spread":
        """The spread of `matrix @ x`."""
        x, units = (matrix @ self.x).astype(self.x.dtype), np.abs(matrix) @ self.units
        return replace(self, x=x, root=matrix @ self.root, flat=matrix @ self.flat, units=units)

    def fields(self) -> dict[str, Any]:
        """The fields of an `Estimate` that follow from the spread."""
        covariance = _scaled(self.root @ self.root.T, self.scatter * self.scatter)
        undetermined = self.undetermined()
        if (unknown := undetermined | self.on_bound).any():
            covariance[unknown] = covariance[:, unknown] = np.nan
            covariance[undetermined, undetermined] = np.inf
        return {
            "params": self.layout.result(self.x.copy()),
            "stderr": self.layout.result(np.sqrt(covariance.diagonal())),
            "covariance": covariance,
            "undetermined": tuple(map(self.layout.name, np.flatnonzero(undetermined).tolist())),
            "propagate": self,
        }

    def undetermined(self) -> np.ndarray:
        size = len(self.x)
        return self._moved_by_flat(np.eye(size)) if self.flat.size else np.zeros(size, bool)

    def _moved_by_flat(self, jacobian: np.ndarray) -> np.ndarray:
        change = np.abs(jacobian @ self.flat).max(-1, initial=0)
        return change > UNMOVED * (np.abs(jacobian) @ self.units)


def _scaled(values: Array, factor: float) -> np.ndarray:
    """What is fixed stays so under an infinite factor."""
    return values * np.where(values == 0, 0, factor)


def _linearised(function: Traced, x: Array, layout: Layout) -> tuple[Array, Array]:
    value, columns = linearise(function, layout, x)
    return value, jnp.moveaxis(jnp.asarray(columns), 0, -1)


def rank_of(finding: Finding) -> int:
    return 0 if finding.local.root is None else finding.local.root.shape[1]


def on_bound(bounds: Bounds | None, x: Array) -> Array:
    """Which entries of `x` lie on a bound without being fixed."""
    if bounds is None:
        return np.zeros(x.shape, bool)
    return bounds.touched(x) & (bounds.low < bounds.high)


def estimate_fields(
    objective: Objective, shown: Layout, finding: Finding, scatter: float, message: str
) -> dict[str, Any]:
    """The fields that every `Estimate` has. `scatter` multiplies the errors."""
    local, x, size, bounds = finding.local, finding.x, len(finding.x), objective.bounds
    units = np.where(local.hessian_diagonal > 0, local.hessian_diagonal, 1) ** -0.5
    without_effect = np.eye(size)[~local.held & (local.hessian_diagonal == 0)]
    flat = np.reshape([*local.doubtful, *without_effect], (-1, size)).T
    root = np.full((size, 1), np.nan) if local.root is None else local.root
    spread = Spread(shown, x, root, scatter, flat, units, on_bound(bounds, x))
    if (undetermined := np.flatnonzero(spread.undetermined())).size:
        message += (
            f" The data do not determine {shown.listed(undetermined)}: other values fit as well. "
            "Fix one with equal bounds, or remove it from the model."
        )
    return spread.fields() | {
        "names": tuple(map(shown.name, range(size))),
        "at_bounds": {} if bounds is None else bounds.sides(x, shown),
        "message": message,
    }
