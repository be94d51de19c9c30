"""Errors of parameters, and of anything computed from them, from the curvature at the minimum."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.descent.verdict import Finding
from jaxgd.problem.arrays import Array
from jaxgd.problem.cache import run_compiled
from jaxgd.problem.layout import Layout
from jaxgd.problem.objective import Objective
from jaxgd.problem.program import Traced
from jaxgd.problem.tracing import require_callable, trace_user
from jaxgd.results import Derived
from jaxgd.results.trees import PyTree

UNMOVED = 1e-6  # a share of a flat direction below this is the rounding of that direction


@dataclass(frozen=True)
class Spread:
    """The covariance about `x` is `root @ root.T`, and infinite along each column of `flat`.

    Keeping the root loses no digits when the parameters are strongly correlated.
    """

    layout: Layout
    x: np.ndarray
    root: np.ndarray
    flat: np.ndarray
    units: np.ndarray  # a move in each parameter that has about the same effect on the cost

    def __call__(self, function: Callable[[PyTree], Any]) -> Derived:
        require_callable(function, "function", "function(params)")
        traced = trace_user(
            lambda p: jnp.asarray(function(p), float), self.layout, (), (), "function"
        )
        return self.through(traced.function, self.layout)

    def through(self, function: Traced, layout: Layout) -> Derived:
        """The value and error of a traced function of the parameters' leaves."""
        value, jacobian = jax.tree.map(
            np.array, run_compiled(_linearised, function, self.x, layout=layout)
        )
        jacobian = np.nan_to_num(jacobian, nan=0, posinf=np.inf, neginf=-np.inf)
        with np.errstate(invalid="ignore"):
            error = np.linalg.norm(jacobian @ self.root, axis=-1)
        if self.flat.size:
            error = np.where(self.moved_by_flat(jacobian), np.inf, error)
        return Derived(value[()], np.asarray(error)[()])

    def moved_by_flat(self, jacobian: np.ndarray) -> np.ndarray:
        change = np.abs(jacobian @ self.flat).max(-1, initial=0)
        return change > UNMOVED * (np.abs(jacobian) @ self.units)


def _linearised(function: Traced, x: Array, layout: Layout) -> tuple[Array, Array]:
    def of_vector(x: Array) -> Array:
        return function(*layout.leaves(x))[0]

    only_reverse = any(op.name == "custom_vjp_call" for op in function.program.ops)
    return of_vector(x), (jax.jacrev if only_reverse else jax.jacfwd)(of_vector)(x)


def rank_of(finding: Finding) -> int:
    return 0 if finding.local.root is None else finding.local.root.shape[1]


def estimate_fields(
    objective: Objective, shown: Layout, finding: Finding, scatter: float, message: str
) -> dict[str, Any]:
    """The fields that every `Estimate` has. `scatter` multiplies the errors."""
    local, x, size = finding.local, finding.x, len(finding.x)
    units = np.where(local.stiffness > 0, local.stiffness, 1) ** -0.5
    without_effect = np.eye(size)[~local.held & (local.stiffness == 0)]
    flat = np.reshape([*local.doubtful, *without_effect], (-1, size)).T
    root = np.full((size, 1), np.nan) if local.root is None else local.root
    spread = Spread(shown, x, np.where(root == 0, 0, root * min(scatter, 1e150)), flat, units)
    undetermined = spread.moved_by_flat(np.eye(size))
    covariance = spread.root @ spread.root.T
    if math.isinf(scatter):
        covariance[covariance != 0] = np.inf
        spread = replace(
            spread, flat=np.hstack([flat, root / np.abs(root / units[:, None]).max(0)])
        )

    bounds = objective.bounds
    on_bound = np.zeros(size, bool)
    if bounds is not None:
        on_bound = ((x <= bounds.low) | (x >= bounds.high)) & (bounds.low < bounds.high)
    covariance[undetermined | on_bound] = covariance[:, undetermined | on_bound] = np.nan
    covariance[undetermined, undetermined] = np.inf
    if undetermined.any():
        message += (
            f" The data do not determine {shown.listed(np.flatnonzero(undetermined))}: other "
            "values fit as well. Fix one with equal bounds, or remove it from the model."
        )
    return {
        "params": shown.result(x.copy()),
        "stderr": shown.result(np.sqrt(np.diag(covariance))),
        "names": tuple(map(shown.name, range(size))),
        "covariance": covariance,
        "undetermined": tuple(map(shown.name, np.flatnonzero(undetermined))),
        "at_bounds": {} if bounds is None else bounds.sides(x, shown),
        "message": message,
        "propagate": spread,
    }
