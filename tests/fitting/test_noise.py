import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import stats
from scipy.optimize import curve_fit

import jaxgd
from tests.fitting.support import TIGHT, decay, is_about, numpy_decay

T = np.linspace(0, 4, 40)
COUNTS = np.random.default_rng(0).poisson(numpy_decay(T, 20, 1.3))


def log_linear(t, a, b):
    return jnp.exp(a + b * t)


def test_counts_with_empty_bins_give_the_poisson_regression(either_way):
    expected = sm.GLM(COUNTS, sm.add_constant(T), sm.families.Poisson()).fit()
    fit = jaxgd.fit(log_linear, T, COUNTS, [0, 0], noise="poisson")
    assert fit.params == approx(expected.params)
    assert fit.covariance == approx(expected.cov_params(), rel=1e-4)
    assert (fit.chi_square, fit.aic) == approx((expected.deviance, expected.aic))
    band = expected.get_prediction(sm.add_constant(T)).conf_int()
    assert np.transpose(fit.confidence_band(T)) == approx(band, rel=1e-4)


def test_many_fits_of_counts_cover_and_have_calibrated_p_values():
    t = np.linspace(0, 4, 100)  # most bins expect under one count
    ys = np.random.default_rng(1).poisson(numpy_decay(t, 8, 1.3), (2000, 100))
    fits = jaxgd.fit_many(decay, t, ys, [5, 1], noise="poisson")
    low, high = fits.interval()
    assert is_about((low[:, 1] < 1.3) & (high[:, 1] > 1.3), 0.95)
    for level in (0.05, 0.5):
        assert is_about(fits.p_value < level, level)
    one = jaxgd.fit(decay, t, ys[7], [5, 1], noise="poisson")
    assert (*fits.stderr[7], fits.p_value[7]) == approx((*one.stderr, one.p_value), rel=1e-5)
    low, high = one.prediction_band(t)
    assert 0.95 < ((low <= ys) & (ys <= high)).mean() < 0.995  # whole numbers cover more


def test_a_p_value_is_given_only_where_it_holds():
    y = numpy_decay(T, 3, 1.3) + np.random.default_rng(0).normal(0, 0.1, 40)
    known = jaxgd.fit(decay, T, y, sigma=0.1, absolute_sigma=True)
    assert known.p_value == approx(stats.chi2.sf(known.chi_square, 38))
    assert jaxgd.fit(decay, T, y).p_value is None
    few = jaxgd.fit(log_linear, [0, 1, 2, 3], [2, 0, 1, 0], noise="poisson")
    assert (few.p_value, "too few" in few.p_value_note) == (None, True)


@pytest.mark.parametrize("absolute", [False, True])
def test_correlated_errors_match_curve_fit(absolute):
    matrix = 0.01 * 0.7 ** abs(np.subtract.outer(np.arange(40), np.arange(40)))
    y = np.random.default_rng(2).multivariate_normal(numpy_decay(T, 3, 1.3), matrix)
    params, covariance = curve_fit(numpy_decay, T, y, None, matrix, absolute, **TIGHT)
    fit = jaxgd.fit(decay, T, y, [1, 1], matrix, absolute_sigma=absolute)
    assert fit.params == approx(params)
    assert fit.covariance == approx(covariance, rel=1e-5)
    assert fit.residuals == approx(y - numpy_decay(T, *params), abs=1e-6)
    fits = jaxgd.fit_many(decay, T, [y] * 200, [1, 1], matrix, absolute_sigma=absolute)
    assert fits.covariance[150] == approx(covariance, rel=1e-5)


def test_a_complex_fit_is_that_of_its_two_parts():
    def impedance(w, r, c):
        return r / (1 + 1j * w * r * c)

    def stacked(w, r, c):
        return np.append(impedance(w, r, c).real, impedance(w, r, c).imag)

    y = impedance(T, 2, 0.5) + np.random.default_rng(3).normal(0, 0.02, (40, 2)) @ [1, 1j]
    params, covariance = curve_fit(stacked, T, np.append(y.real, y.imag), **TIGHT)
    fit = jaxgd.fit(impedance, T, y, [1, 1])
    assert fit.params == approx(params)
    assert fit.covariance == approx(covariance, rel=1e-5)
    assert fit.residuals == approx(y - impedance(T, *params), abs=1e-6)
    assert jaxgd.fit_many(impedance, T, [y] * 200, [1, 1]).stderr[9] == approx(fit.stderr)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_model_and_sigma_broadcast_against_replicates(axis):
    sigma = 0.05 + T / 50
    y = np.random.default_rng(4).normal(numpy_decay(T, 3, 1.3), sigma, (3, 40))
    expected = curve_fit(numpy_decay, np.tile(T, 3), y.ravel(), sigma=np.tile(sigma, 3), **TIGHT)
    fit = jaxgd.fit(decay, T, np.moveaxis(y, 0, axis), [1, 1], sigma)
    assert fit.covariance == approx(expected[1], rel=1e-5)


def test_robust_intervals_cover_on_few_points():
    t, loss = np.linspace(0, 3, 6), "cauchy"
    ys = np.random.default_rng(5).normal(numpy_decay(t, 3, 1), 0.05, (1500, 6))
    fits = jaxgd.fit_many(decay, t, ys, [3, 1], loss=loss)
    low, high = fits.interval()
    assert is_about((low[:, 1] < 1) & (high[:, 1] > 1), 0.95)
    assert fits.stderr[3] == approx(jaxgd.fit(decay, t, ys[3], [3, 1], loss=loss).stderr, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": COUNTS / 2, "noise": "poisson"}, "whole counts"),
        ({"sigma": COUNTS**0.5}, "noise='poisson'"),
        ({"noise": "poison"}, "Did you mean 'poisson'"),
        ({"sigma": np.ones((40, 40))}, "not positive definite"),
        ({"y": COUNTS * 1j}, "model is real"),
        ({"y": np.ones((40, 40))}, "more than one axis"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit(**{"model": decay, "x": T, "y": COUNTS} | changes)


def test_a_background_that_no_count_supports_ends_at_zero():
    def peak(t, height, floor):
        return height * jnp.exp(-((t - 2) ** 2) * 20) + floor

    y = np.random.default_rng(6).poisson(peak(T, 30, 0))
    fit = jaxgd.fit(peak, T, y, [20, 1], noise="poisson")
    assert fit.params == approx([y.sum() / float(peak(T, 1, 0).sum()), 0])
    assert fit.at_bounds == {"floor": "lower"}
    with pytest.raises(jaxgd.FitError, match="keep the mean positive"):
        jaxgd.fit(lambda t, a, b: a + b * t, [0, 1, 2, 3], [9, 4, 0, 0], [5, 0], noise="poisson")
