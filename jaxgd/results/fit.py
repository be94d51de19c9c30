"""The results of `fit` and `fit_many`."""

import functools
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgd.results import trees
from jaxgd.results.estimate import Derived, Estimate, Interval, correlation_of
from jaxgd.results.run import constraint_tables
from jaxgd.results.table import INTERNAL, Result, Table, plain
from jaxgd.results.trees import PyTree

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Derived", "Estimate", "Fit", "Fits", "Interval"]
STATISTICS = ("chi_square", "reduced_chi_square", "dof", "r_squared", "aic", "bic")


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Estimate):
    """A model fitted to data.

    `x`, `y` and `sigma` are the data as fitted, without the rows listed in `dropped`; but a model
    that mixes rows keeps its whole x. `residuals` is y minus the model, and `chi_square` the sum of
    (residuals / sigma) squared, or the deviance of counts. `scatter` is the factor on sigma (or on
    1, without sigma) that gives the noise of one observation. The fields for constraints are
    those of a `Run`, with `multipliers` as derivatives of `chi_square`.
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
    constraints: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    multipliers: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    binding: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    unique_multipliers: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    violation: float = field(default=0.0, kw_only=True)
    model: Any = field(kw_only=True, metadata=INTERNAL)

    @property
    def x(self) -> Any:
        return self.model.data.x

    @property
    def y(self) -> np.ndarray:
        return self.model.data.y

    @property
    def sigma(self) -> np.ndarray | None:
        data = self.model.data
        return data.sigma if data.sigma_x is None else data.noise.deviations(data.sigma)

    @property
    def labels(self) -> np.ndarray | None:
        """Those of the groups, after a fit with `by=`."""
        return None if self.model.groups is None else self.model.groups.labels

    @property
    def p_value(self) -> float | None:
        """The chance of so large a `chi_square` if the model is right, or None: see the note."""
        return self._goodness[0]

    @property
    def p_value_note(self) -> str:
        """How the p-value was found, or why there is none."""
        return self._goodness[1]

    @functools.cached_property
    def _goodness(self) -> tuple[float | None, str]:
        return self.model.p_value(self)

    def predict(self, x: Any, by: Any = None) -> Any:
        """The fitted model at `x`.

        After a fit with `by=`, this and the bands give a dict with an entry for each label, unless
        `by` gives one label, or a label for each x.
        """
        return self.model.predict(x, by)

    def confidence_band(self, x: Any, level: float = 0.95, by: Any = None) -> Interval:
        """Where the true curve lies at each `x`, as (low, high)."""
        return self.model.confidence_band(x, level, by)

    def prediction_band(
        self, x: Any, level: float = 0.95, sigma: Any = None, by: Any = None
    ) -> Interval:
        """Where a new observation at each `x` will fall, as (low, high).

        If the fitted points had unequal sigmas, give the `sigma` of the new ones.
        """
        return self.model.prediction_band(x, level, sigma, by)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"p_value": plain(self.p_value)}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each parameter; or after a fit with `by=`, for each label, as `Fits` has."""
        if (groups := self.model.groups) is None:
            return super().to_frame()
        entries, errors = self.model.entries, self.spread.stderr()
        return _frame(self.model.names, self.spread.x[entries], errors[entries], {}, groups)

    def __repr__(self) -> str:
        return "\n".join(table.text() for table in (self.table(), *constraint_tables(self)))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in (self.table(), *constraint_tables(self)))

    def _facts(self) -> dict[str, str]:
        misfit = "deviance per degree of freedom" if self.model.is_counts else "reduced chi-square"
        points = self.y.size if self.labels is None else np.isfinite(self.y).sum()
        facts = {
            "points": f"{points:,}",
            misfit: f"{self.reduced_chi_square:.4g}",
            "R-squared": f"{self.r_squared:.6g}",
            "AIC": f"{self.aic:.6g}",
        }
        return facts if self.p_value is None else facts | {"p-value": f"{self.p_value:.2g}"}


@dataclass(frozen=True, repr=False, eq=False)
class Fits(Result):
    """Many fits of one model. Each field is that of a `Fit`, with a leading axis of data sets.

    `status` and `message` are arrays of text. `fits[i]` is the whole `Fit` of data set i, and a
    slice, a mask or a list of indices gives the `Fits` of those. After `by=`, the data sets are in
    the order of `labels`, and a label stands in for i. Labels that are numbers come first.
    """

    params: PyTree
    stderr: PyTree
    names: tuple[str, ...]
    labels: np.ndarray | None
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
    source: Any = field(kw_only=True, metadata=INTERNAL)

    def __len__(self) -> int:
        return len(self.converged)

    def __iter__(self) -> Any:
        return map(self.source.single, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if np.ndim(rows := self.source.positions(index)) == 0:
            return self.source.single(rows)

        def taken(tree: PyTree) -> PyTree:
            _, leaves, treedef = trees.flatten(tree)
            return treedef.unflatten([a[rows] if isinstance(a, np.ndarray) else a for a in leaves])

        parts = {f.name: taken(getattr(self, f.name)) for f in fields(self)}
        return replace(self, **parts | {"source": self.source.take(rows)})

    def predict(self, x: Any = None) -> Any:
        """Each fitted model at a shared `x`, or at its own: a row each, or a dict by label."""
        return self.source.predict(x)

    @property
    def residuals(self) -> Any:
        """The data minus the fitted models. It is as large as the data, so is made on demand."""
        return self.source.residuals()

    @property
    def correlation(self) -> np.ndarray:
        """The covariance of each fit, scaled to a unit diagonal."""
        return correlation_of(self.covariance)

    @property
    def p_value(self) -> np.ndarray | None:
        """That of each fit, and NaN where it has none. None if the noise is not known."""
        return self.source.p_values(self)

    def interval(self, level: float = 0.95) -> Interval:
        """Confidence intervals within the bounds, as (low, high) in the structure of `params`."""
        return self.source.interval(level)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame: a row for each data set, and a column for each parameter and error."""
        values, errors = (
            np.column_stack([column for _, column in trees.entries(tree, 1)])
            for tree in (self.params, self.stderr)
        )
        others = {name: getattr(self, name) for name in (*STATISTICS, "converged", "message")}
        others["status"] = list(map(str, self.status))
        return _frame(self.names, values, errors, others, self.source)

    def table(self) -> Table:
        def median(values: np.ndarray, digits: int) -> str:
            kept = values[self.converged & np.isfinite(values)]
            return f"{np.median(kept):.{digits}g}" if kept.size else "-"

        columns = zip(self.names, trees.entries(self.params, 1), trees.entries(self.stderr, 1))
        rows = ((name, median(v, 5), median(e, 2)) for name, (_, v), (_, e) in columns)
        failed, note = np.flatnonzero(~self.converged), ""
        if failed.size:
            note = f"Data set {self.source.labels[failed[0]]}: {self.message[failed[0]]}"
        title = f"Fits: {len(self) - failed.size:,} of {len(self):,} converged"
        header = ("parameter", "median", "median error")
        return Table(title, {"device": self.device}, header, rows, len(self.names), note)


def _frame(
    names: tuple[str, ...],
    values: np.ndarray,
    errors: np.ndarray,
    others: dict[str, Any],
    rows: Any,
) -> "pd.DataFrame":
    """`rows` has the `labels`, and the `name` of their column."""
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, value, error in zip(names, values.T, errors.T):
        columns |= {name: value, f"{name}_stderr": error}
    columns |= {f"fit_{k}" if k in columns else k: column for k, column in others.items()}
    return pd.DataFrame(columns, pd.Index(rows.labels, name=rows.name, tupleize_cols=False))
