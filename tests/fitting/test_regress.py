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
    expected = sm.WLS(y, design, 1 if weights is None else weights).fit()
    fit = jaxgd.regress(x, y, intercept=intercept, weights=weights)
    assert fit.names == ("intercept",) * intercept + ("x0", "x1", "x2")
    assert list(fit.params.values()) == approx(expected.params)
    assert fit.covariance == approx(expected.cov_params())
    assert [list(end.values()) for end in fit.interval(0.9)] == approx(expected.conf_int(0.1).T)
    assert (fit.r_squared, fit.aic, fit.bic) == approx((expected.rsquared, expected.aic, expected.bic))
    assert (fit.reduced_chi_square, fit.dof) == approx((expected.scale, expected.df_resid))
    new = expected.get_prediction(design[:4], weights=np.full(4, 0.25))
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
    assert jaxgd.fit(lambda x, a, b: a + b * x, x, 2 * x[:, None] + 1, [0, 0]).params == approx([1, 2])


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
