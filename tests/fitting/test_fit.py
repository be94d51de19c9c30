import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.optimize import curve_fit, least_squares

import jaxgd

T = np.linspace(0, 4, 40)
SIGMA = 0.05 + T / 50
Y = 3 * np.exp(-1.3 * T) + SIGMA * np.random.default_rng(0).normal(size=40)
START, TIGHT = {"height": 1, "rate": 1}, {"xtol": 1e-14, "ftol": 1e-14}


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def numpy_decay(t, height, rate):
    return height * np.exp(-rate * t)


@pytest.mark.parametrize(
    ("sigma", "absolute"), [(None, False), (SIGMA, False), (SIGMA, True), (2, True)]
)
def test_parameters_and_covariance_match_curve_fit(sigma, absolute):
    params, covariance = curve_fit(numpy_decay, T, Y, sigma=sigma, absolute_sigma=absolute, **TIGHT)
    fit = jaxgd.fit(decay, T, Y, START, sigma, absolute_sigma=absolute)
    assert list(fit.params.values()) == approx(params)
    assert fit.covariance == approx(covariance, rel=1e-5)
    assert fit.residuals == approx(Y - numpy_decay(T, *params), abs=1e-7)
    assert fit.correlation[0, 1] == approx(
        covariance[0, 1] / np.prod(np.diag(covariance)) ** 0.5, 1e-5
    )


def test_a_sequence_start_gives_a_vector_with_the_signatures_names():
    fit = jaxgd.fit(decay, T.tolist(), pd.Series(Y), [1, 1])
    assert fit.names == ("height", "rate")
    assert fit.params == approx(list(jaxgd.fit(decay, T[:, None], Y[:, None]).params.values()))


def test_a_derived_quantity_has_the_error_of_the_delta_method():
    fit = jaxgd.fit(decay, T, Y, START)
    rate, error = fit.params["rate"], fit.stderr["rate"]
    expected = np.log(2) / rate, np.log(2) / rate**2 * error
    assert fit.derive(lambda p: jnp.log(2) / p["rate"]) == approx(expected)


def test_bounds_and_fixed_parameters_get_no_made_up_error():
    fit = jaxgd.fit(decay, T, Y, START, bounds={"rate": (None, 1.1)})
    (height,), variance = curve_fit(lambda t, h: numpy_decay(t, h, 1.1), T, Y)
    assert fit.params == approx({"height": height, "rate": 1.1})
    assert fit.stderr == approx({"height": variance[0, 0] ** 0.5, "rate": np.nan}, nan_ok=True)
    assert fit.at_bounds == {"rate": "upper"}
    fixed = jaxgd.fit(decay, T, Y, START, bounds={"rate": (1.1, 1.1)})
    assert fixed.stderr == approx({"height": variance[0, 0] ** 0.5, "rate": 0})


def test_undetermined_parameters_are_named_and_their_sum_is_still_known():
    x, y = [1, 2, 3, 4, 5], [2.1, 3.9, 6.2, 7.8, 10.1]
    for combine in (lambda a, b: a + b, lambda a, b: a * b):
        fit = jaxgd.fit(lambda x, a, b, f=combine: f(a, b) * x, x, y, {"a": 1, "b": 1})
        assert fit.undetermined == ("a", "b")
        assert not np.isfinite(list(fit.stderr.values())).any()
        value, error = fit.derive(lambda p, f=combine: f(**p))
        assert value == approx(2.003636, rel=1e-6)
        assert error == approx(jaxgd.regress(x, y, intercept=False).stderr["slope"])


@pytest.mark.parametrize(
    ("model", "truth", "start"),
    [
        (lambda x, a, b: a * x**b, [2, 0.5], [1, 1]),
        (lambda x, top, half, n: top / (1 + (x / half) ** n), [2, 1.5, 0.7], [1, 1, 1]),
        (lambda x, a, b: a * (1 - jnp.exp(-b * x)), [2, 0.5], [0, 0]),
        (decay, [3, 1.3], [0, 1]),
        (decay, [3e-12, 1.3], [1, 1]),
    ],
)
def test_awkward_models_and_starts(model, truth, start):
    assert jaxgd.fit(model, T, model(T, *truth), start).params == approx(truth, rel=1e-6, abs=0)


def test_a_start_with_no_effect_is_never_returned_as_the_fit():
    def peak(x, height, centre):
        return height * jnp.exp(-((x - centre) ** 2))

    with pytest.raises(jaxgd.FitError, match="centre") as caught:
        jaxgd.fit(peak, T, peak(T, 2, 2), {"height": 1, "centre": 1e3})
    assert not caught.value.fit.converged


@pytest.mark.parametrize("x", [1_700_000_000_000 + 1000 * np.arange(8), 1.7e9 + np.arange(8)])
def test_lines_far_from_the_origin(x):
    y, slope = 4 + 0.3 * np.arange(8), 0.3 / (x[1] - x[0])
    expected = approx([-509_999_996, slope], rel=1e-7)
    assert jaxgd.fit(lambda x, a, b: a + b * x, x, y, [1, 1]).params == expected
    assert list(jaxgd.regress(x, y).params.values()) == expected


def test_several_predictors_in_any_container():
    u, v = T, np.cos(T)
    y = 2 * np.exp(0.3 * u) * v
    models = [
        ((u, v), lambda x, a, b: a * jnp.exp(b * x[0]) * x[1]),
        (np.column_stack([u, v]), lambda x, a, b: a * jnp.exp(b * x[:, 0]) * x[:, 1]),
        (
            pd.DataFrame({"v": v, "u": u, "w": np.nan}),
            lambda x, a, b: a * jnp.exp(b * x.u) * x["v"],
        ),
    ]
    for x, model in models:
        fit = jaxgd.fit(model, x, y, [1, 0])
        assert fit.params == approx([2, 0.3])
        assert fit.predict(x) == approx(y)


@pytest.mark.parametrize("hide", [lambda y, bad: np.where(bad, np.nan, y), np.ma.masked_array])
def test_missing_values_are_refused_by_row_or_dropped(hide):
    bad = np.arange(40) == 17
    with pytest.raises(ValueError, match=r"y has nan in row 17.*missing='drop'"):
        jaxgd.fit(decay, T, hide(Y, bad), START)
    fit = jaxgd.fit(decay, T, hide(Y, bad), START, SIGMA, missing="drop")
    assert fit.params == approx(jaxgd.fit(decay, T[~bad], Y[~bad], START, SIGMA[~bad]).params)
    assert fit.dropped.tolist() == [17]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [1], "y": [1]}, "1 points? cannot determine 2"),
        ({"sigma": np.where(T > 3, 0, 1)}, "sigma must be positive.*row 30"),
        ({"sigma": [1, 2]}, "sigma has shape"),
        ({"y": Y[:5]}, r"shape \(40,\), but y has shape \(5,\)"),
        ({"start": {"height": 1, "rte": 1}}, "Did you mean 'rate'"),
        ({"start": {"height": 1}}, "'rate'"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"model": numpy_decay}, "jax.numpy"),
        ({"model": lambda t, height, rate: height * jnp.log(rate - t)}, "`log`"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit(**{"model": decay, "x": T, "y": Y, "start": START} | changes)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_robust_losses_match_scipy_and_resist_outliers(loss):
    y = Y + 30 * (np.arange(40) % 13 == 5)
    options = {"loss": loss, "f_scale": 0.1, "gtol": 1e-14, **TIGHT}
    expected = least_squares(lambda p: numpy_decay(T, *p) - y, [3, 1.3], **options).x
    assert jaxgd.fit(decay, T, y, [1, 1], loss=loss, loss_scale=0.1).params == approx(
        expected, 1e-5
    )
    assert jaxgd.fit(decay, T, y, [1, 1], loss=loss).params == approx([3, 1.3], rel=0.1)


@pytest.mark.parametrize("loss", [None, "huber", "cauchy"])
def test_95_percent_intervals_cover_95_percent(loss):
    random, trials, hits = np.random.default_rng(1), 400, 0
    for _ in range(trials):
        noise = random.standard_t(3, 40) if loss else random.normal(size=40)
        fit = jaxgd.fit(decay, T, numpy_decay(T, 3, 1.3) + 0.05 * noise, START, loss=loss)
        low, high = fit.interval()
        hits += low["rate"] < 1.3 < high["rate"]
    assert stats.binomtest(int(hits), trials, 0.95).pvalue > 0.005


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_a_robust_scale_far_below_the_noise_is_refused(loss):
    def peak(x, height, centre):
        return height * jnp.exp(-((x - centre) ** 2) / 18)

    x = np.linspace(0, 100, 200)
    counts = np.random.default_rng(2).poisson(peak(x, 30, 50))  # most are exactly 0
    with pytest.raises(jaxgd.FitError, match="loss_scale"):
        jaxgd.fit(peak, x, counts, [30, 50], loss=loss)
    with pytest.raises(jaxgd.FitError, match="loss_scale"):
        jaxgd.fit(decay, T, Y, [3, 1.3], loss=loss, loss_scale=1e-3)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
@pytest.mark.parametrize("outlier", [0, 5])
def test_a_robust_fit_may_be_exact_apart_from_outliers(loss, outlier):
    y = numpy_decay(T, 3, 1.3) + outlier * (np.arange(40) % 13 == 5)
    fit = jaxgd.fit(decay, T, y, [1, 1], loss=loss)
    assert fit.params == approx([3, 1.3])
    assert fit.stderr.max() < 1e-6


def test_a_band_keeps_its_width_where_the_chain_rule_passes_through_infinity():
    def stretched(t, height, time, power):
        return height / time * jnp.exp(-((t / time) ** power))

    fit = jaxgd.fit(stretched, T[1:], Y[1:], [2, 0.8, 0.9])
    height, time, _ = fit.params
    slopes = np.array([1 / time, -height / time**2, 0])
    reach = stats.t.ppf(0.975, 36) * (slopes @ fit.covariance @ slopes) ** 0.5
    assert fit.confidence_band([0.0]).high == approx(height / time + reach)


def test_what_depends_on_a_parameter_at_a_bound_has_no_error():
    fit = jaxgd.fit(decay, T, Y, START, bounds={"rate": (None, 1.1)})
    value, error = fit.derive(lambda p: {"twice": 2 * p["height"], "time": 1 / p["rate"]})
    assert value == approx({"twice": 2 * fit.params["height"], "time": 1 / 1.1})
    assert error == approx({"twice": 2 * fit.stderr["height"], "time": np.nan}, nan_ok=True)


def test_a_parameter_on_its_bound_leaves_the_bands_and_no_interval_crosses_it():
    def model(t, height, rate, background):
        return decay(t, height, rate) + background

    fit = jaxgd.fit(
        model, T, Y - 0.1, [1, 1, 1], bounds={"background": (0, None), "height": (0, 2.95)}
    )
    without = jaxgd.fit(decay, T, Y - 0.1, [1, 1], bounds={"height": (0, 2.95)})
    assert np.array(fit.confidence_band(T)) == approx(np.array(without.confidence_band(T)))
    assert np.array(fit.prediction_band(T)) == approx(np.array(without.prediction_band(T)))
    for low, high in (fit.interval(), fit.interval(profile=True)):
        assert (low[2], high[0]) == (0, 2.95)
        assert 0 < high[2] < 0.1
    json.dumps(fit.to_dict(), allow_nan=False)


@pytest.mark.parametrize("ends", [(2, 10), (2, None)])
def test_a_default_start_lies_within_the_bounds(ends):
    fit = jaxgd.fit(decay, T, numpy_decay(T, 3, 1.3), bounds={"height": ends})
    assert fit.params == approx({"height": 3, "rate": 1.3})


def test_values_are_dropped_where_x_has_no_entry_for_each_point():
    grid = tuple(np.ogrid[:5, :6])
    image = 2.0 * grid[0] + 3 * grid[1]
    image[2, 3] = np.nan
    fit = jaxgd.fit(lambda x, a, b: a * x[0] + b * x[1], grid, image, [1, 1], missing="drop")
    assert (fit.params, fit.dof) == (approx([2, 3]), 27)


@pytest.mark.parametrize("points", [10, 10_000])
def test_a_fit_does_not_change_with_the_users_arrays(points):
    x = np.linspace(1, 2, points)
    y, sigma = 2 * x, np.ones(points)
    fit = jaxgd.fit(lambda x, a: a * x, x, y, [1], sigma)
    x[:] = y[:] = sigma[:] = 0
    assert (fit.x[0], fit.y[0], fit.sigma[0]) == (1, 2, 1)


def test_a_prediction_band_needs_a_sigma_for_each_point():
    with pytest.raises(jaxgd.InputError, match="each of the 3"):
        jaxgd.fit(decay, T, Y, START).prediction_band([1, 2, 3], sigma=[1, 2])


def test_a_likelihood_gets_its_textbook_errors():
    def cost(p, y):
        return jnp.sum(jnp.log(p["sd"]) + ((y - p["mean"]) / p["sd"]) ** 2 / 2)

    estimate = jaxgd.uncertainty(jaxgd.minimize(cost, {"mean": 0, "sd": 1}, (Y,)))
    assert estimate.stderr == approx({"mean": Y.std() / 40**0.5, "sd": Y.std() / 80**0.5})


@pytest.mark.parametrize(
    ("model", "truth", "x"),
    [
        (lambda x, xp, a, t, b: a / t * xp.exp(-((x / t) ** b)), [10, 3, 0.7], T),
        (lambda x, xp, a, c: c * a + xp.sqrt(a * x), [2, 0.5], T),
        (lambda x, xp, a, m, w: a / (1 + xp.exp((x - m) / w)), [1, 20, 0.3], np.arange(600) / 2),
    ],
)
def test_a_chain_rule_through_infinity_still_gives_curve_fits_errors(model, truth, x):
    with np.errstate(over="ignore"):
        y = model(x, np, *truth) + np.random.default_rng(0).normal(0, 0.01, x.size)
        params, covariance = curve_fit(lambda x, *p: model(x, np, *p), x, y, truth, **TIGHT)
    fit = jaxgd.fit(lambda x, *p: model(x, jnp, *p), x, y, truth)
    assert fit.params == approx(params, rel=1e-5)
    assert fit.covariance == approx(covariance, rel=1e-3)


def test_a_broken_stick_may_break_at_a_data_point():
    def stick(x, slope, knee):
        return slope * jnp.maximum(x - knee, 0)

    # The dip at x = 2 pulls the knee right, and the rise at x = 3 pulls it left.
    fit = jaxgd.fit(stick, [0, 1, 2, 3, 4, 5], [0, 0, -1, 1.2, 2, 3], [1, 1.5])
    assert fit.params == approx([14.2 / 14, 2])


def test_a_large_fit_that_starts_on_a_sample_ends_on_all_rows():
    t = np.linspace(0, 4, 150_001)
    y = numpy_decay(t, 3, 1.3) + np.random.default_rng(0).normal(0, 1, t.size)
    params, covariance = curve_fit(numpy_decay, t, y, **TIGHT)
    fit = jaxgd.fit(decay, t, y, [1, 1])
    assert fit.params == approx(params)
    assert fit.covariance == approx(covariance, rel=1e-5)
