"""What a `Fit` computes on demand: predictions, bands and its p-value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgd.errors import InputError
from jaxgd.fitting.goodness import UNKNOWN_NOISE, chance_of
from jaxgd.fitting.grouped.groups import Groups
from jaxgd.fitting.intervals.quantity import Quantity
from jaxgd.fitting.intervals.spread import Spread
from jaxgd.fitting.model import KeptModel
from jaxgd.fitting.noise import Poisson
from jaxgd.fitting.reading.observations import Observations, read_numbers
from jaxgd.fitting.reading.pointwise import values_of
from jaxgd.fitting.reading.predictors import rows_of
from jaxgd.inputs.arrays import refuse_misaligned
from jaxgd.results import Fit, Interval


@dataclass(frozen=True)
class Fitted:
    """A model with the estimate of its own parameters, which need not be those that are shown."""

    kept: KeptModel
    data: Observations
    spread: Spread
    loss: str | None = None
    law: tuple[float, float] | None = None  # as `deviance_law` gives, for counts
    groups: Groups | None = None
    entries: Any = None  # for each group, where the model's parameters lie in the vector
    names: tuple[str, ...] = ()  # of those
    distances: np.ndarray | None = None  # of the points above the curve, with errors in x too

    @property
    def is_counts(self) -> bool:
        return isinstance(self.data.noise, Poisson)

    def predict(self, x: Any, by: Any) -> Any:
        def values(one: Quantity) -> tuple[np.ndarray]:
            return (values_of(one.function, one.layout, self.spread.x[one.entries]),)

        return self._at(x, by, values, lambda values: (values,))[0]

    def confidence_band(self, x: Any, level: float, by: Any) -> Interval:
        reach = self.spread.reach(level)

        def ends(value: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if self.is_counts:
                return _by_factors(value, error, reach)
            return value - reach * error, value + reach * error

        return Interval(*self._at(x, by, self._with_errors, ends))

    def prediction_band(self, x: Any, level: float, sigma: Any, by: Any) -> Interval:
        reach = self.spread.reach(level)
        if self.is_counts:
            if sigma is not None:
                raise InputError("The noise of counts follows from their mean. Leave out sigma.")
            return Interval(
                *self._at(
                    x, by, self._with_errors, lambda mean, error: _new_counts(mean, error, level)
                )
            )
        refuse_misaligned({"x": x, "sigma": sigma})
        noise = self._common_sigma() if sigma is None else np.asarray(read_numbers(sigma, "sigma"))

        def ends(value: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if noise.size not in (1, value.size) or (noise.real < 0).any():
                raise InputError(
                    f"sigma must be one standard deviation, or one for each of the {value.size} "
                    f"new points, and none negative. It has shape {noise.shape}."
                )
            new = self.spread.scatter * noise.reshape(value.shape if noise.size > 1 else ())
            width = np.hypot(error.real, new.real)
            if np.iscomplexobj(value):
                width = width + 1j * np.hypot(error.imag, new.imag if np.iscomplexobj(new) else new)
            return value - reach * width, value + reach * width

        return Interval(*self._at(x, by, self._with_errors, ends))

    def _common_sigma(self) -> np.ndarray:
        sigma = np.ravel(1.0 if self.data.sigma is None else self.data.sigma)
        if not self.data.noise.is_independent or self.data.sigma_x is not None:
            reason = "The errors of the fitted points are correlated, or in x too"
        elif (sigma == sigma[0]).all():
            return sigma[0]
        else:
            reason = "The fitted points have unequal sigmas"
        raise InputError(
            f"{reason}, so the noise of a new one is not known. Pass sigma= to prediction_band."
        )

    def _with_errors(self, one: Quantity) -> tuple[np.ndarray, np.ndarray]:
        value, jacobian = one.linearised(self.spread.x)
        return value, np.where(np.isnan(value), np.nan, self.spread.errors(jacobian, one.entries))

    def _at(
        self, x: Any, by: Any, measure: Callable[[Quantity], Any], finish: Callable[..., Any]
    ) -> list[Any]:
        """The arrays `finish(*measure(the model at x))`, or a dict by label in place of each."""
        if self.groups is None and by is not None:
            raise InputError("This fit has no groups. Leave out by=.")
        refuse_misaligned({"x": x, "by": by})
        model, x = self.kept.restored(), self.kept.read(x)

        def measured(function: Any, group: int | None) -> Any:
            entries = slice(None) if group is None else self.entries[group]
            return measure(Quantity(function, model.layout, entries))

        if self.groups is None or self.groups.is_label(by):
            group = None if self.groups is None else self.groups.position(by)
            return [array[()] for array in finish(*measured(model.at(x), group))]
        if by is None:
            function, labels = model.at(x), self.groups.labels.tolist()
            parts = [finish(*measured(function, group)) for group in range(len(labels))]
            return [dict(zip(labels, arrays)) for arrays in zip(*parts)]
        rows = self.groups.rows_by_position(by, x)
        parts = [measured(model.at(rows_of(x, r, len(by))), group) for group, r in rows.items()]
        order = np.concatenate(list(rows.values())).argsort()
        return list(finish(*(np.concatenate(arrays)[order] for arrays in zip(*parts))))

    def p_value(self, fit: Fit) -> tuple[float | None, str]:
        if not self.data.noise.is_known:
            return None, UNKNOWN_NOISE
        if self.loss is not None:
            return None, "A robust loss expects outliers, so its chi-square follows no known law."
        if not fit.converged or fit.dof < 1:
            return None, "It needs a fit that converged, on more points than parameters."
        if self.law is None:
            note = f"From the chi-square distribution with {fit.dof} degrees of freedom."
            return float(chance_of(fit.chi_square, 0, fit.dof)), note
        if not self.law[1] > 0:
            return None, "The counts are too few for the deviance to test the model. Merge bins."
        note = "From the deviance, with its mean and variance at the fitted counts."
        return float(chance_of(fit.chi_square, *self.law)), note


@np.errstate(all="ignore")
def _by_factors(mean: np.ndarray, error: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """An interval in the logarithm, since a mean is never negative.

    Once the error exceeds the mean, the upper end grows only in step with the error.
    """
    factor = np.exp(reach * error / mean)
    high = np.where(error < mean, mean * factor, mean * np.e**reach + reach * (error - mean))
    return np.where(mean > 0, mean / factor, mean), np.where(mean > 0, high, mean + reach * error)


def _new_counts(mean: np.ndarray, error: np.ndarray, level: float) -> list[np.ndarray]:
    """Quantiles of a Poisson count whose mean is uncertain: of the negative binomial."""
    from scipy import stats

    with np.errstate(all="ignore"):
        shape = np.minimum((mean / error) ** 2, 1e8 * mean)  # beyond this it is Poisson's
        ends = (
            stats.nbinom.ppf(q, shape, shape / (shape + mean))
            for q in ((1 - level) / 2, (1 + level) / 2)
        )
        return [np.where(mean == 0, 0, end) for end in ends]
