"""The results of fits: parameters with errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Protocol, overload

import numpy as np

from jaxgd.errors import InputError
from jaxgd.results import trees
from jaxgd.results.run import Status, bound_note
from jaxgd.results.table import INTERNAL, Result, Table, number, with_error
from jaxgd.results.trees import PyTree


class Interval(NamedTuple):
    low: Any
    high: Any


class Derived(NamedTuple):
    """A function of the parameters, and its standard error to first order."""

    value: Any
    stderr: Any


class Predictor(Protocol):
    """Evaluates a fitted model on new data."""

    def values(self, x: Any) -> np.ndarray: ...

    def with_errors(self, x: Any) -> Derived: ...


def half_width(level: float, dof: Any) -> Any:
    """How many standard errors a two-sided interval reaches: Student's t, normal if dof is inf."""
    from scipy import special  # slow to import

    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return special.stdtrit(dof, (1 + level) / 2)


@dataclass(frozen=True, repr=False, eq=False)
class Estimate(Result):
    """Parameters with standard errors.

    `stderr` has the structure of `params`; `covariance` follows `names`. A parameter that the data
    do not determine has an infinite error, one on a bound has NaN, and a fixed one has 0.
    """

    params: PyTree
    stderr: PyTree
    names: tuple[str, ...]
    covariance: np.ndarray
    undetermined: tuple[str, ...]
    at_bounds: dict[str, str]
    converged: bool
    status: Status
    message: str
    error_dof: float = field(default=math.inf, kw_only=True, metadata=INTERNAL)
    propagate: Callable[[Callable[[PyTree], Any]], Derived] = field(kw_only=True, metadata=INTERNAL)

    @property
    def correlation(self) -> np.ndarray:
        """The covariance scaled to a unit diagonal; NaN where there is no finite error."""
        return _correlation(self.covariance)

    def interval(self, level: float = 0.95) -> Interval:
        """Confidence intervals, as (low, high), each in the structure of `params`."""
        return _interval(self.params, self.stderr, half_width(level, self.error_dof))

    def derive(self, function: Callable[[PyTree], Any]) -> Derived:
        """The value and standard error of `function(params)`, an array or a dict, by autodiff.

        The error is NaN where the value depends on a parameter that lies on a bound.
        """
        return self.propagate(function)

    def _facts(self) -> dict[str, str]:
        return {}

    def table(self) -> Table:
        def row(name: str, value: Any, error: Any) -> tuple[str, ...]:
            note = "undetermined" if name in self.undetermined else ""
            if note := note or bound_note(self.at_bounds.get(name)):
                return name, number(value), "-", note
            return name, *with_error(float(value), float(error)), ""

        columns = zip(self.names, trees.entries(self.params), trees.entries(self.stderr))
        rows = (row(name, value, error) for name, (_, value), (_, error) in columns)
        title, header = f"{type(self).__name__}: {self.status}", ("parameter", "value", "error", "")
        return Table(title, self._facts(), header, rows, len(self.names), self.message)


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Estimate):
    """A model fitted to data.

    `x`, `y` and `sigma` are the data as fitted, without the rows listed in `dropped`. `residuals`
    is y minus the model, and `chi_square` the sum of (residuals / sigma) squared. `scatter` is the
    factor on sigma (or on 1, without sigma) that gives the noise of one observation.
    """

    residuals: np.ndarray
    chi_square: float
    reduced_chi_square: float
    dof: int
    r_squared: float
    aic: float
    bic: float
    scatter: float
    dropped: np.ndarray
    steps: int
    method: str
    device: str
    x: Any = field(kw_only=True, metadata=INTERNAL)
    y: np.ndarray = field(kw_only=True, metadata=INTERNAL)
    sigma: np.ndarray | None = field(kw_only=True, metadata=INTERNAL)
    model: Predictor = field(kw_only=True, metadata=INTERNAL)

    def predict(self, x: Any) -> np.ndarray:
        """The fitted model at `x`."""
        return self.model.values(x)

    def confidence_band(self, x: Any, level: float = 0.95) -> Interval:
        """Where the true curve lies at each `x`, as (low, high)."""
        value, error = self.model.with_errors(x)
        return _interval(value, error, half_width(level, self.error_dof))

    def prediction_band(self, x: Any, level: float = 0.95, sigma: Any = None) -> Interval:
        """Where a new observation at each `x` will fall, as (low, high).

        If the fitted points had unequal sigmas, give the `sigma` of the new ones.
        """
        if sigma is None:
            fitted = np.ones(1) if self.sigma is None else np.ravel(self.sigma)
            if np.ptp(fitted) > 0:
                raise InputError(
                    "The fitted points have unequal sigmas, so the noise of a new one is not "
                    "known. Pass sigma= to prediction_band."
                )
            sigma = fitted[0]
        value, error = self.model.with_errors(x)
        sigma = np.asarray(sigma, float)
        if sigma.size not in (1, np.size(value)) or (sigma < 0).any():
            raise InputError(
                f"sigma must be one standard deviation, or one for each of the {np.size(value)} "
                f"new points, and none negative. It has shape {sigma.shape}."
            )
        noise = self.scatter * (sigma.reshape(np.shape(value)) if sigma.size > 1 else sigma.item())
        return _interval(value, np.hypot(error, noise), half_width(level, self.error_dof))

    def _facts(self) -> dict[str, str]:
        return {
            "points": f"{self.residuals.size:,}",
            "reduced chi-square": f"{self.reduced_chi_square:.4g}",
            "R-squared": f"{self.r_squared:.6g}",
            "AIC": f"{self.aic:.6g}",
        }


@dataclass(frozen=True, repr=False, eq=False)
class Fits(Result):
    """Many fits of one model. Each field is that of a `Fit`, with a leading axis of data sets.

    `status` and `message` are arrays of text. `fits[i]` is the whole `Fit` of data set i, and a
    slice, a mask or a list of indices gives the `Fits` of those.
    """

    params: PyTree
    stderr: PyTree
    names: tuple[str, ...]
    covariance: np.ndarray
    converged: np.ndarray
    status: np.ndarray
    message: np.ndarray
    chi_square: np.ndarray
    reduced_chi_square: np.ndarray
    dof: np.ndarray
    r_squared: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    steps: np.ndarray
    device: str
    error_dof: Any = field(kw_only=True, metadata=INTERNAL)
    source: Any = field(kw_only=True, metadata=INTERNAL)

    def __len__(self) -> int:
        return len(self.converged)

    @overload
    def __getitem__(self, index: int | np.integer) -> Fit: ...

    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> "Fits": ...

    def __getitem__(self, index: Any) -> "Fit | Fits":
        if isinstance(index, int | np.integer):
            return self.source.single(index)
        rows = np.arange(len(self))[index].ravel()

        def taken(tree: PyTree) -> PyTree:
            _, leaves, treedef = trees.flatten(tree)
            return treedef.unflatten([a[rows] if isinstance(a, np.ndarray) else a for a in leaves])

        parts = {f.name: taken(getattr(self, f.name)) for f in fields(self)}
        return replace(self, **parts | {"source": self.source.take(rows)})

    def predict(self, x: Any = None) -> np.ndarray:
        """Each fitted model at a shared `x`, or at its own data's: one row per fit."""
        return self.source.predict(x)

    @property
    def residuals(self) -> np.ndarray:
        """The data minus the fitted models. It is as large as the data, so is made on demand."""
        return self.source.residuals()

    @property
    def correlation(self) -> np.ndarray:
        """The covariance of each fit, scaled to a unit diagonal."""
        return _correlation(self.covariance)

    def interval(self, level: float = 0.95) -> Interval:
        """Confidence intervals, as (low, high), each in the structure of `params`."""
        return _interval(self.params, self.stderr, half_width(level, self.error_dof))

    def table(self) -> Table:
        def median(values: np.ndarray, digits: int) -> str:
            kept = values[self.converged & np.isfinite(values)]
            return f"{np.median(kept):.{digits}g}" if kept.size else "-"

        columns = zip(self.names, trees.entries(self.params, 1), trees.entries(self.stderr, 1))
        rows = ((name, median(v, 5), median(e, 2)) for name, (_, v), (_, e) in columns)
        failed = np.flatnonzero(~self.converged)
        note = f"Data set {failed[0]}: {self.message[failed[0]]}" if failed.size else ""
        title = f"Fits: {len(self) - failed.size:,} of {len(self):,} converged"
        header = ("parameter", "median", "median error")
        return Table(title, {"device": self.device}, header, rows, len(self.names), note)


def _correlation(covariance: np.ndarray) -> np.ndarray:
    errors = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    with np.errstate(invalid="ignore"):
        return covariance / (errors[..., :, None] * errors[..., None, :])


def _interval(values: PyTree, errors: PyTree, reach: Any) -> Interval:
    """values -/+ reach * errors, where `reach` is one number or one per leading row."""
    _, centres, treedef = trees.flatten(values)
    widths = [(reach * np.asarray(error).T).T for error in trees.flatten(errors)[1]]
    return Interval(
        *(treedef.unflatten([c + sign * w for c, w in zip(centres, widths)]) for sign in (-1, 1))
    )
