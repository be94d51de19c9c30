"""Errors of parameters, and of anything computed from them, from the curvature at the minimum."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.errors import InputError, unknown_name
from jaxgd.fitting.intervals.binding import restricted
from jaxgd.fitting.intervals.profile import Profiler, Refit
from jaxgd.fitting.intervals.quantity import Quantity, trace_quantity
from jaxgd.fitting.options import MAX_PARAMETERS
from jaxgd.inputs.arrays import Array, namespace, whole_number
from jaxgd.inputs.layout import Layout
from jaxgd.methods.linear import diagonal, unit_diagonal
from jaxgd.problem.bounds import Bounds
from jaxgd.results import Derived, Interval, Surface
from jaxgd.results.estimate import half_width
from jaxgd.results.trees import PyTree
from jaxgd.verdict.local import Local, inverse_root
from jaxgd.verdict.standing import Standing

UNMOVED = 1e-6  # a share of a flat direction below this is the rounding of that direction


@dataclass(frozen=True)
class Spread:
    """The covariance about `x` is `scatter**2 * root @ root.T`, and infinite along `flat`.

    Keeping the root loses no digits when the parameters are strongly correlated. It is a sparse
    matrix where most parameters belong to one group each.
    """

    layout: Layout
    x: np.ndarray
    root: Any
    flat: np.ndarray  # a column for each direction that the data do not determine
    units: np.ndarray  # a move in each parameter that has about the same effect on the cost
    box: Bounds | None
    released: Any = math.nan  # for parameters on a bound: their errors without it, over `scatter`
    scatter: float = 1.0
    dof: float = math.inf  # of Student's t
    curvature: float = 1.0  # of the cost along a column of `root`
    refit: Refit | None = None
    source: "tuple[Spread, np.ndarray] | None" = None  # the spread that a matrix mapped to this

    @property
    def rank(self) -> int:
        return self.root.shape[1]

    def fields(self) -> dict[str, Any]:
        """The fields of an `Estimate` that follow from the spread."""
        layout, undetermined = self.layout, np.flatnonzero(self.undetermined).tolist()
        return {
            "params": layout.result(self.x.copy()),
            "stderr": layout.result(self.stderr()),
            "names": layout.labels or tuple(map(layout.name, range(layout.size))),
            "undetermined": tuple(map(layout.name, undetermined)),
            "at_bounds": {} if self.box is None else self.box.sides(self.x, layout),
            "spread": self,
        }

    def remark(self) -> str:
        if not self.undetermined.any():
            return ""
        return (
            f" The data do not determine {self.layout.listed(np.flatnonzero(self.undetermined))}: "
            "other values fit as well. Fix one with equal bounds, or remove it from the model."
        )

    @functools.cached_property
    def undetermined(self) -> np.ndarray:
        if not self.flat.size:
            return np.zeros(len(self.x), bool)
        return np.abs(self.flat).max(1) > UNMOVED * self.units

    @np.errstate(over="ignore")
    def stderr(self) -> np.ndarray:
        errors = _scaled(np.sqrt((self.root * self.root).sum(1)), self.scatter)
        if self.box is not None:
            errors[on_bound(self.box, self.x)] = np.nan
        errors[self.undetermined] = np.inf
        return errors

    @np.errstate(over="ignore", invalid="ignore")
    def covariance(self) -> np.ndarray:
        if len(self.x) > MAX_PARAMETERS:
            raise InputError(
                f"A covariance is limited to {MAX_PARAMETERS:,} parameters. `stderr` and `derive` "
                "work at any size."
            )
        product = self.root @ self.root.T
        product = product if isinstance(product, np.ndarray) else product.toarray()
        covariance, undetermined = _scaled(product, self.scatter * self.scatter), self.undetermined
        if (unknown := undetermined | on_bound(self.box, self.x)).any():
            covariance[unknown] = covariance[:, unknown] = np.nan
            covariance[undetermined, undetermined] = np.inf
        return covariance

    def errors(self, jacobian: np.ndarray, entries: Any = slice(None)) -> np.ndarray:
        """Of values with this Jacobian in `entries`. A parameter on a bound counts as fixed."""
        if np.iscomplexobj(jacobian):
            return self.errors(jacobian.real, entries) + 1j * self.errors(jacobian.imag, entries)
        root = self.root[entries]
        if not isinstance(root, np.ndarray):
            root = root[:, np.unique(root.indices)].toarray()
        with np.errstate(invalid="ignore"):
            errors = _scaled(np.linalg.norm(jacobian @ root, axis=-1), self.scatter)
            change = np.abs(jacobian @ self.flat[entries]).max(-1, initial=0)
            return np.where(
                change > UNMOVED * (abs(jacobian) @ self.units[entries]), np.inf, errors
            )

    def reach(self, level: float) -> float:
        return half_width(level, self.dof)

    def mapped(self, matrix: np.ndarray) -> "Spread":
        """The spread of `matrix @ x`, which has no bounds."""
        x, units = (matrix @ self.x).astype(self.x.dtype), np.abs(matrix) @ self.units
        root, flat = matrix @ self.root, matrix @ self.flat
        return replace(self, x=x, root=root, flat=flat, units=units, source=(self, matrix))

    def interval(self, level: float, profile: bool) -> Interval:
        if profile:
            return self._profiled(None, self.layout, level)
        ends = first_order(
            self.x, self.stderr(), self.released * self.scatter, self.box, self.reach(level)
        )
        return Interval(*map(self.layout.result, ends))

    def derive(self, function: Callable[[PyTree], Any]) -> Derived:
        quantity, shown = trace_quantity(function, self.layout, self.x, self.box)
        value, jacobian = quantity.linearised(self.x)
        has_none = jacobian[:, on_bound(self.box, self.x)[quantity.entries]].any(1) | np.isnan(
            value
        )
        errors = np.where(has_none, np.nan, self.errors(jacobian, quantity.entries))

        def ends(level: float, profile: bool) -> Interval:
            if profile:
                return self._profiled(quantity, shown, level)
            width = self.reach(level) * errors
            return Interval(shown.result(value - width), shown.result(value + width))

        derived = Derived(shown.result(value.copy()), shown.result(errors.copy()))
        derived.ends = ends
        return derived

    def _profiled(self, quantity: Quantity | None, shown: Layout, level: float) -> Interval:
        low, high, notes = self._profiler(quantity).interval(self.reach(level), shown)
        interval = Interval(shown.result(low), shown.result(high))
        interval.notes = notes
        return interval

    def surface(self, names: Sequence[str], points: int) -> Surface:
        known = list(map(self.layout.name, range(self.layout.size)))
        if len(names) not in (1, 2) or len(set(names)) < len(names):
            raise InputError(f"profile takes the names of one or two parameters, not {names}.")
        if unknown := [name for name in names if name not in known]:
            raise unknown_name("The parameter", unknown[0], known)
        entries = {name: known.index(name) for name in names}
        return self._profiler(None).surface(
            entries, whole_number(points, "points", 3), self.layout.result(self.x.copy())
        )

    def _profiler(self, quantity: Quantity | None) -> Profiler:
        spread, matrix = self.source or (self, None)
        if spread.refit is None:
            raise InputError("A profile needs a fit that converged and has errors.")
        return Profiler(spread, spread.refit, quantity, matrix)


def spread_of(layout: Layout, x: np.ndarray, local: Local, box: Bounds | None) -> Spread:
    """From the cost's model at its minimum."""
    size, curvature = len(x), local.hessian_diagonal
    units = np.where(curvature > 0, curvature, 1) ** -0.5
    flat = np.empty((size, 0))
    if len(local.doubtful) or not curvature.all():
        without_effect = np.eye(size)[~local.held & (curvature == 0)]
        flat = np.reshape([*local.doubtful, *without_effect], (-1, size)).T
    root = np.full((size, 1), np.nan) if local.root is None else local.root
    return Spread(layout, x, root, flat, units, box)


def first_order(
    x: np.ndarray, errors: np.ndarray, released: Any, box: Bounds | None, reach: Any
) -> tuple[np.ndarray, np.ndarray]:
    """x -/+ reach * errors, within the box. On a bound, the `released` errors stand in."""
    width = reach * np.where(on_bound(box, x), released, errors)
    return (x - width, x + width) if box is None else (box.clip(x - width), box.clip(x + width))


def on_bound(box: Bounds | None, x: Array) -> Array:
    """Which entries of `x` lie on a bound without being fixed."""
    if box is None:
        return np.zeros(x.shape, bool)
    return box.touched(x) & (box.low < box.high)


def root_of(curvature: Array, held: Array) -> Array:
    """R with R Rᵀ the inverse over the entries that are not `held`; NaN unless that is definite."""
    scaled, unit = unit_diagonal(curvature.astype(float), diagonal(curvature), held)
    return (unit + 0 / (unit + held))[:, None] * inverse_root(scaled)


def released_errors(curvature: Array, box: Bounds) -> Array:
    """The errors if only the fixed parameters were held; infinite where that leaves none."""
    with np.errstate(all="ignore"):
        errors = (root_of(curvature, box.low == box.high) ** 2).sum(1) ** 0.5
    return namespace(errors).where(errors >= 0, errors, np.inf)


def released_by(curvature: np.ndarray, objective: Any, standing: Standing | None) -> np.ndarray:
    """The same, with any constraints that bind."""
    box = objective.bounds
    if standing is None:
        return released_errors(curvature, box)
    local = restricted(0, curvature, standing.gradients, box.low == box.high, objective.eps)
    return spread_of(objective.layout, standing.x, local, None).stderr()


def _scaled(values: Array, factor: float) -> np.ndarray:
    """What is fixed stays so under an infinite factor."""
    return values * np.where(values == 0, 0, factor)
