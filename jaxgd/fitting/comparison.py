"""`compare`: whether a richer model fits the same data better than chance would."""

import numpy as np

from jaxgd.errors import InputError, InputTypeError
from jaxgd.fitting.goodness import chance_of
from jaxgd.fitting.starts.evidence import chance_of_fall
from jaxgd.results import Fit
from jaxgd.results.comparison import Comparison

SLACK = 1e-6  # of a chi-square: how far two fits at the same minimum may differ
FEWEST_COUNTS = 30  # in all, for a likelihood ratio to follow its limiting law
NESTED = (
    "The test assumes nested models: that the simpler is the richer with some parameters held at "
    "values inside their range, where the others still matter. If the richer adds a peak or a wave "
    "at a free place, the p-value is too small."
)


def compare(simple: Fit, rich: Fit) -> Comparison:
    """AIC, BIC and a test for two fits of the same data, in either order.

    The test is the likelihood ratio where the noise is known, and else the F test.

    >>> import jaxgd
    >>> x, y = [0, 1, 2, 3, 4], [1.1, 1.9, 3.2, 3.9, 5.1]
    >>> compare(jaxgd.fit(lambda x, a: a, x, y), jaxgd.regress(x, y)).p_value < 0.001
    True
    """
    _refuse_unlike(simple, rich)
    fits = simple, rich
    simple, rich = sorted(fits, key=_parameters)
    test, statistic, p_value, message = None, None, None, _why_no_test(simple, rich)
    if not message:
        added = _parameters(rich) - _parameters(simple)
        fall = max(simple.chi_square - rich.chi_square, 0)
        if simple.model.data.noise.is_known:
            test, statistic, p_value = "likelihood ratio", fall, float(chance_of(fall, 0, added))
        else:
            with np.errstate(all="ignore"):
                test, statistic = "F", float(np.float64(fall / added) / rich.reduced_chi_square)
            p_value = float(chance_of_fall(simple.chi_square, rich.chi_square, added, rich.dof))
        message = NESTED
    chi_square, aic, bic = zip(*((fit.chi_square, fit.aic, fit.bic) for fit in fits))
    counts = _parameters(fits[0]), _parameters(fits[1])
    return Comparison(counts, chi_square, aic, bic, test, statistic, p_value, message)


def _parameters(fit: Fit) -> int:
    return fit.spread.rank


def _refuse_unlike(a: Fit, b: Fit) -> None:
    for fit in (a, b):
        if not isinstance(fit, Fit):
            raise InputTypeError(
                f"compare takes two results of fit or regress, not a {type(fit).__name__}."
            )
        if not fit.converged:
            raise InputError(f"compare needs fits that converged. {fit.message}")
        if fit.model.loss is not None:
            raise InputError("A robust loss is no likelihood, so compare takes fits without loss=.")
    one, other = a.model.data, b.model.data
    if not np.array_equal(one.y, other.y, equal_nan=True):
        raise InputError(
            "The two fits have different values of y, so their likelihoods cannot be compared. Fit "
            "both to the same rows, with the same ones left out."
        )
    first, second = (1.0 if data.sigma is None else data.sigma for data in (one, other))
    if one.noise != other.noise or not np.allclose(first, second, 1e-12, 0, equal_nan=True):
        raise InputError("The two fits must have the same sigma, absolute_sigma and noise.")


def _why_no_test(simple: Fit, rich: Fit) -> str:
    if _parameters(simple) == _parameters(rich):
        return "Both determine as many parameters, so there is no test. Prefer the lower AIC."
    if rich.chi_square > simple.chi_square * (1 + SLACK):
        return (
            "The richer model fits worse, so there is no test: either the models are not nested, "
            "or it is at a poor minimum. Start it from the simpler one's parameters."
        )
    if rich.dof < 1 and not rich.model.data.noise.is_known:
        return "The richer model leaves no degree of freedom to estimate the noise for a test."
    if rich.model.is_counts and np.nansum(rich.y) < FEWEST_COUNTS:
        return f"With under {FEWEST_COUNTS} counts in all, the test would not be reliable."
    return ""
