import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_every_statistic_matches_statsmodels(seed, intercept, weighted):
    random = np.random.default_rng(seed)
    x = random.normal(2, 1, (30, 3)) * 10.0 ** random.integers(-2, 3, 3)
    y, weights = random.normal(5, 1, 30), random.uniform(1, 3, 30) if weighted else None
    design = sm.add_constant(x) if intercept else x
    expected = sm.WLS(y, design, np.ones(30) if weights is None else weights).fit()
    fit = jaxgd.regress(x, y, intercept=intercept, weights=weights)
    assert fit.names == ("intercept",) * intercept + ("x0", "x1", "x2")
    assert list(fit.params.values()) == approx(expected.params)
    assert fit.covariance == approx(expected.cov_params())
    assert [list(end.values()) for end in fit.interval(0.9)] == approx(expected.conf_int(0.1).T)
    assert (fit.r_squared, fit.aic, fit.bic) == approx(
        (expected.rsquared, expected.aic, expected.bic)
    )
    assert (fit.reduced_chi_square, fit.dof) == approx((expected.scale, expected.df_resid))
    new = expected.get_prediction(design[:4], weights=0.25)
    assert np.array(fit.confidence_band(x[:4])) == approx(new.conf_int().T)
    assert np.array(fit.prediction_band(x[:4], sigma=2)) == approx(new.conf_int(obs=True).T)


def test_a_robust_line_matches_statsmodels(a):
    x, y = a[0], a[1] + 200 * (np.arange(100) % 17 == 0)
    expected = sm.RLM(y, sm.add_constant(x), sm.robust.norms.HuberT()).fit()
    fit = jaxgd.regress(x, y, loss="huber")
    assert list(fit.params.values()) == approx(expected.params, rel=1e-4)
    assert list(fit.stderr.values()) == approx(expected.bse, rel=1e-2)


def test_a_column_of_y_is_a_vector():
    x = np.arange(4)
    assert jaxgd.regress(x, 2 * x[:, None] + 1).params == approx({"intercept": 1, "slope": 2})
    assert jaxgd.fit(lambda x, a, b: a + b * x, x, 2 * x[:, None] + 1, [0, 0]).params == approx(
        [1, 2]
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_columns_give_names_and_are_matched_by_name(frame):
    fit = jaxgd.regress(frame({"u": [0, 1, 0, 2], "v": [0, 0, 1, 5]}), [1, 3, 4, 20])
    assert fit.params == approx({"intercept": 1, "u": 2, "v": 3})
    assert fit.predict(frame({"extra": [9], "v": [10], "u": [1]})) == approx([33])
    with pytest.raises(ValueError, match="lacks the column 'v'"):
        fit.predict(frame({"u": [1], "w": [1]}))


def test_a_weight_of_zero_leaves_its_row_out():
    fit = jaxgd.regress([0, 1, 2, 3], [1, 3, 99, 7], weights=[1, 1, 0, 2])
    assert (fit.params, fit.dropped.tolist()) == (approx({"intercept": 1, "slope": 2}), [2])


def test_a_repeated_feature_is_undetermined_but_predictions_are_not(a):
    x, y = a
    fit = jaxgd.regress({"metres": x, "feet": x / 0.3048}, y)
    assert fit.undetermined == ("metres", "feet")
    line = jaxgd.regress(x, y)
    assert fit.stderr["intercept"] == approx(line.stderr["intercept"])
    band = fit.confidence_band({"metres": [3.048], "feet": [10]})
    assert np.array(band) == approx(np.array(line.confidence_band([3.048])))


def test_a_row_or_a_named_series_is_matched_by_name():
    frame, y = pd.DataFrame({"u": [0, 1, 0, 2], "v": [0, 0, 1, 5]}), [1, 3, 4, 20]
    assert jaxgd.regress(frame, y).predict(pd.Series({"v": 10, "u": 1})) == approx([33])
    line = jaxgd.regress(frame.u, 1 + 2 * frame.u)
    assert line.predict(frame[["v", "u"]]) == approx([1, 3, 1, 5])
    with pytest.raises(ValueError, match="lacks the column 'u'"):
        line.predict(frame[["v"]])


def test_rows_labelled_in_different_orders_are_refused():
    x = pd.Series([1.0, 2, 4])
    for arguments in ({"y": x[::-1]}, {"y": x, "weights": x[::-1]}):
        with pytest.raises(ValueError, match="different orders"):
            jaxgd.regress({"u": x}, **arguments)
    with pytest.raises(ValueError, match="different orders"):
        jaxgd.fit(lambda x, a: a * x, x, x, sigma=x[::-1])


@pytest.mark.parametrize("offset", [1_700_000_000_000_000, 1.7e15, np.float32(1e6)])
def test_a_predictor_far_from_zero_loses_no_digits(offset):
    steps = np.arange(40).astype(type(offset))
    y = 4 + 0.3 * steps + np.sin(steps)
    expected = sm.OLS(y.astype(float), sm.add_constant(np.arange(40))).fit()
    fit = jaxgd.regress(offset + steps, y)
    intercept, slope = expected.params
    assert list(fit.params.values()) == approx([intercept - slope * offset, slope], rel=1e-5)
    assert fit.stderr["slope"] == approx(expected.bse[1], rel=1e-5)
    assert fit.stderr["intercept"] == approx(expected.bse[1] * offset, rel=1e-4)
    band = np.array(fit.confidence_band(offset + steps))
    assert band == approx(expected.get_prediction().conf_int().T, rel=1e-5)


@pytest.mark.parametrize("unit", [1e-22, 1e16])
def test_float32_statistics_hold_in_any_units(a, unit):
    x, y = a
    expected = sm.OLS(y * unit, sm.add_constant(x)).fit()
    fit = jaxgd.regress(np.float32(x), np.float32(y * unit))
    assert list(fit.stderr.values()) == approx(expected.bse, rel=1e-3, abs=0)
    assert fit.r_squared == approx(expected.rsquared, rel=1e-4)


def test_r_squared_is_centred_if_the_columns_hold_a_constant(a):
    x, y = a
    odd = np.arange(len(x)) % 2
    for design in (sm.add_constant(x), np.column_stack([x, odd, 1 - odd])):
        expected = sm.OLS(y, design).fit().rsquared
        assert jaxgd.regress(design, y, intercept=False).r_squared == approx(expected)
