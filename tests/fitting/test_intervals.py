import json

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
import statsmodels.api as sm
from iminuit import Minuit
from pytest import approx
from scipy import stats

import jaxgd
from tests import worked
from tests.fitting.support import decay, is_about, numpy_decay

T = np.linspace(0, 4, 12)
Y = numpy_decay(T, 3, 1.3) + np.random.default_rng(0).normal(0, 0.3, 12)
SAMPLE = np.random.default_rng(1).exponential(2, 1000)


def weibull(p, t, xp=jnp):
    return xp.sum((t / p[1]) ** p[0] - xp.log(p[0] / p[1]) - (p[0] - 1) * xp.log(t / p[1]))


def test_profile_intervals_of_a_fit_are_lmfits():
    result = lmfit.Model(numpy_decay).fit(Y, t=T, height=3, rate=1)
    expected = result.conf_interval(sigmas=[0.95])
    low, high = jaxgd.fit(decay, T, Y).interval(profile=True)
    for name, ((_, first), _, (_, last)) in expected.items():
        assert (low[name], high[name]) == approx((first, last), rel=1e-4)


@pytest.mark.parametrize("count", [15, 30_000])
def test_profile_intervals_of_a_likelihood_are_minoss(count):
    t = 2 * np.random.default_rng(2).weibull(1.5, count)
    minuit = Minuit(lambda p: weibull(p, t, np), [1.5, 2])
    minuit.errordef, minuit.tol, minuit.limits = 0.5, 1e-4, (0.01, None)
    errors = minuit.migrad().minos(cl=0.9).merrors.values()
    estimate = jaxgd.uncertainty(jaxgd.minimize(weibull, [1.5, 2], (t,)))
    found = np.array(estimate.interval(0.9, profile=True)) - estimate.params
    assert approx(np.array([(e.lower, e.upper) for e in errors]), rel=2e-3) == found.T


def test_a_derived_values_profile_is_that_of_a_model_written_in_it():
    area = jaxgd.fit(decay, T, Y).derive(lambda p: p["height"] / p["rate"])
    low, high = jaxgd.fit(lambda t, a, r: decay(t, a * r, r), T, Y).interval(profile=True)
    assert area.interval(profile=True) == approx((low["a"], high["a"]), rel=1e-5)


def test_profile_intervals_cover_what_they_claim():
    hits = []
    for y in np.random.default_rng(3).poisson(numpy_decay(T, 8, 1), (150, 12)):
        low, high = jaxgd.fit(decay, T, y, [8, 1], noise="poisson").interval(0.7, profile=True)
        hits.append(low[1] < 1 < high[1])
    assert is_about(hits, 0.7)


def test_an_end_that_is_open_or_on_a_bound_says_so():
    x, y = [1, 2, 3, 4, 5], [1.1, 1.9, 3.1, 3.7, 4.7]  # nearly a line, which never levels off
    fit = jaxgd.fit(lambda x, top, half: top * x / (half + x), x, y)
    ends = fit.interval(profile=True)
    assert (ends.high["top"], "open" in ends.notes["top"]) == (np.inf, True)
    ends = jaxgd.fit(decay, T, Y, bounds={"height": (0, 3.2)}).interval(profile=True)
    assert (ends.high["height"], "bound" in ends.notes["height"]) == (3.2, True)


def test_a_profile_that_finds_a_lower_minimum_says_so():
    run = jaxgd.minimize(lambda p: (p**2 - 1) ** 2 + 0.3 * p, 1)
    with pytest.warns(jaxgd.ConvergenceWarning, match="lower minimum"):
        jaxgd.uncertainty(run, errordef=0.5).interval(profile=True)


def test_the_contours_of_a_linear_model_are_its_ellipses():
    fit = jaxgd.regress({"t": T + 1e4, "u": T**2}, Y)
    surface = fit.profile("t", "u", points=5)
    moves = np.stack(np.meshgrid(*surface.axes.values(), indexing="ij"), -1)
    moves -= [fit.params["t"], fit.params["u"]]
    expected = np.einsum("abi,ij,abj->ab", moves, np.linalg.inv(fit.covariance[1:, 1:]), moves)
    assert surface.costs == approx(expected, rel=1e-3, abs=1e-6)


def test_a_cost_of_another_scale_is_refused_unless_errordef_is_given():
    run = jaxgd.minimize(lambda m, s: jnp.mean(jnp.log(m) + s / m), 1, (SAMPLE,))
    with pytest.raises(jaxgd.InputError, match=r"mean over 1,000 rows.*errordef"):
        jaxgd.uncertainty(run)
    assert jaxgd.uncertainty(run, 0.0005).stderr == approx(SAMPLE.mean() / 1000**0.5)
    for scale in (100, 0.01):
        run = jaxgd.minimize(lambda m, s: jnp.sum((s - m) ** 2), 1, (scale * SAMPLE,))
        with pytest.raises(jaxgd.InputError, match=r"jaxgd\.fit"):
            jaxgd.uncertainty(run)


def test_a_somewhat_wrong_likelihood_is_taken_as_it_is():
    run = jaxgd.minimize(lambda m, s: jnp.sum((s - m) ** 2) / 2, 1, (SAMPLE,))  # its sd is 2
    estimate = jaxgd.uncertainty(run)
    assert (estimate.stderr, "log-likelihood" in estimate.message) == (approx(1000**-0.5), True)


def test_compare_gives_the_f_test_of_statsmodels():
    x = np.column_stack([T, T**2, np.cos(T)])
    small, large = (sm.OLS(Y, sm.add_constant(columns)).fit() for columns in (T, x))
    found = jaxgd.compare(jaxgd.regress(x, Y), jaxgd.regress(T, Y))
    assert (found.statistic, found.p_value) == approx(large.compare_f_test(small)[:2])
    assert found.aic + found.bic == approx((large.aic, small.aic, large.bic, small.bic))
    assert "nested" in repr(found)
    json.dumps(found.to_dict(), allow_nan=False)


def test_compare_gives_the_likelihood_ratio_where_the_noise_is_known():
    y = np.random.default_rng(4).poisson(20 - T)
    expected = sm.GLM(y, sm.add_constant(T), sm.families.Poisson()).fit()
    fits = [jaxgd.fit(model, T, y, noise="poisson") for model in (lambda t, a: a, decay)]
    ratio = expected.null_deviance - expected.deviance
    assert jaxgd.compare(*fits).p_value == approx(stats.chi2.sf(ratio, 1), rel=1e-5)


def test_compare_refuses_other_data_and_withholds_a_test_that_cannot_hold():
    fit = jaxgd.fit(decay, T, Y)
    with pytest.raises(jaxgd.InputError, match="different values of y"):
        jaxgd.compare(fit, jaxgd.regress(T, Y + 1))
    with pytest.raises(jaxgd.InputError, match="same sigma"):
        jaxgd.compare(fit, jaxgd.regress(T, Y, weights=1 + T))
    assert jaxgd.compare(fit, jaxgd.regress(T, Y)).p_value is None
    worse = jaxgd.compare(fit, jaxgd.regress({"a": np.sin(9 * T), "b": np.cos(9 * T)}, Y))
    assert (worse.p_value, "not nested" in worse.message) == (None, True)


def test_the_mean_squared_error_of_the_worked_line_is_refused(a):
    with pytest.raises(jaxgd.InputError, match="mean over 100 rows"):
        jaxgd.uncertainty(jaxgd.minimize(worked.line, worked.START, a))


def test_a_binned_likelihood_counts_each_event_and_not_each_bin():
    counts, bins = np.random.default_rng(5).poisson(500 * 0.9 ** np.arange(40)), np.arange(40.0)
    run = jaxgd.minimize(lambda r: -jnp.sum(counts * jax.nn.log_softmax(-r * bins)), 0.1)
    shares = np.exp(-run.params * bins)
    information = counts.sum() * np.cov(bins, aweights=shares, ddof=0)
    assert jaxgd.uncertainty(run).stderr == approx(information**-0.5)
