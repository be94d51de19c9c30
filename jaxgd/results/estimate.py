"""Parameters with errors, and what can be derived from them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgd.errors import InputError
from jaxgd.results.run import Status, bound_note
from jaxgd.results.surface import Surface
from jaxgd.results.table import INTERNAL, Result, Table, number, plain, with_error
from jaxgd.results.trees import PyTree

if TYPE_CHECKING:
    import pandas as pd

MOST_LISTED = 1000  # parameters of groups, beyond which `to_dict` leaves out their covariance


class _Ends(NamedTuple):
    low: Any
    high: Any


class Interval(_Ends):
    """(low, high). `notes` says, by name, where an end of a profile is open or on a bound."""

    notes: Mapping[str, str] = {}

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *(f"{k}: {v}" for k, v in self.notes.items())])


class _WithError(NamedTuple):
    value: Any
    stderr: Any


class Derived(_WithError):
    """(value, stderr): a function of the parameters, and its standard error to first order."""

    ends: Callable[[float, bool], Interval]

    def interval(self, level: float = 0.95, profile: bool = False) -> Interval:
        """As `Estimate.interval`, in the structure of `value`."""
        if not hasattr(self, "ends"):
            raise InputError("Pickling keeps only a derived value and its error. Derive it again.")
        return self.ends(level, profile)

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, tuple(self)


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
    undetermined: tuple[str, ...]
    at_bounds: dict[str, str]
    converged: bool
    status: Status
    message: str
    spread: Any = field(kw_only=True, metadata=INTERNAL)

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        return self.spread.covariance()

    @property
    def correlation(self) -> np.ndarray:
        """The covariance scaled to a unit diagonal; NaN where there is no finite error."""
        return correlation_of(self.covariance)

    def interval(self, level: float = 0.95, profile: bool = False) -> Interval:
        """Confidence intervals within the bounds, as (low, high) in the structure of `params`.

        With `profile`, each end is where the cost, minimised over the other parameters, has risen
        enough for `level`. That holds where the standard errors do not, and need not be symmetric.
        """
        return self.spread.interval(level, profile)

    def derive(self, function: Callable[[PyTree], Any]) -> Derived:
        """The value and standard error of `function(params)`, an array or a dict, by autodiff.

        The error is NaN where the value depends on a parameter that lies on a bound.
        """
        return self.spread.derive(function)

    def profile(self, *names: str, points: int = 25) -> Surface:
        """The rise in chi-square about one or two parameters, with the others fitted again.

        Its `costs` are in units of the noise, so 2.30 and 6.18 enclose 68% and 95.4% for a pair.
        """
        return self.spread.surface(names, points)

    def to_dict(self) -> dict[str, Any]:
        is_huge = len(self.names) > MOST_LISTED and not isinstance(self.spread.root, np.ndarray)
        return super().to_dict() | {"covariance": None if is_huge else plain(self.covariance)}

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each parameter, and the columns `value` and `stderr`."""
        import pandas as pd

        columns = {"value": self.spread.x, "stderr": self.spread.stderr()}
        return pd.DataFrame(columns, pd.Index(self.names, name="parameter"))

    def _facts(self) -> dict[str, str]:
        return {}

    def table(self) -> Table:
        def row(name: str, value: Any, error: Any) -> tuple[str, ...]:
            note = "undetermined" if name in self.undetermined else ""
            if note := note or bound_note(self.at_bounds.get(name)):
                return name, number(value), "-", note
            return name, *with_error(float(value), float(error)), ""

        rows = map(row, self.names, self.spread.x, self.spread.stderr())
        title, header = f"{type(self).__name__}: {self.status}", ("parameter", "value", "error", "")
        return Table(title, self._facts(), header, rows, len(self.names), self.message)


def correlation_of(covariance: np.ndarray) -> np.ndarray:
    errors = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    with np.errstate(invalid="ignore"):
        return covariance / (errors[..., :, None] * errors[..., None, :])
