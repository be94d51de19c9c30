import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy.optimize import curve_fit

import jaxgd
from tests.fitting.support import TIGHT, decay, is_about, numpy_decay

START, WELLS = {"height": 1, "rate": 1}, ["A1", "B2", "C3", "D4"]


def table(seed=0, sizes=(9, 30, 14, 21), labels=WELLS, model=numpy_decay, shared=1.3):
    random = np.random.default_rng(seed)
    code = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    t = random.uniform(0, 4, code.size)
    y = model(t, 2 + code % 4, shared) + random.normal(0, 0.05, code.size)
    return pd.DataFrame({"well": np.array(labels)[code], "t": t, "y": y, "code": code})


DF = table()


def dense(df, start=(1, 1, 1, 1, 1), **options):
    """The same fit with a parameter for each well, by indexing."""

    def model(x, rate, *heights):
        return decay(x[0], jnp.array(heights)[x[1]], rate)

    return jaxgd.fit(model, (df.t.to_numpy(), df.code.to_numpy()), df.y, start, **options)


def test_a_shared_parameter_and_all_errors_match_curve_fit():
    def model(t, rate, *heights):
        return numpy_decay(t, np.array(heights)[DF.code], rate)

    params, covariance = curve_fit(model, DF.t, DF.y, np.ones(5), **TIGHT)
    fit = jaxgd.fit(decay, DF.t, DF.y, START, by=DF.well, shared=["rate"])
    assert fit.params["rate"] == approx(params[0])
    assert fit.params["height"] == approx(dict(zip(WELLS, params[1:])))
    assert fit.stderr["height"]["C3"] == approx(covariance[3, 3] ** 0.5, rel=1e-5)
    assert fit.covariance == approx(covariance, rel=1e-5)
    assert fit.residuals == approx((DF.y - model(DF.t, *params)).to_numpy(), abs=1e-6)
    assert fit.names[:2] == ("rate", "height[A1]")
    assert fit.to_frame().loc["B2", "height"] == fit.params["height"]["B2"]
    assert "height[D4]" in repr(fit)
    json.dumps(fit.to_dict(), allow_nan=False)


def test_predictions_bands_and_derived_values_are_by_label():
    fit, expected = jaxgd.fit(decay, DF.t, DF.y, [1, 1], by=DF.well, shared="rate"), dense(DF)
    fit = pickle.loads(pickle.dumps(fit))
    t, code = np.array([0.5, 1]), np.array([1, 3])
    assert fit.predict(t)["B2"] == approx(fit.predict(t, by="B2"))
    assert fit.predict(t, by=["B2", "D4"]) == approx(expected.predict((t, code)))
    for name in ("confidence_band", "prediction_band"):
        found = getattr(fit, name)(t, by=["B2", "D4"])
        assert np.array(found) == approx(np.array(getattr(expected, name)((t, code))))
    ratio = fit.derive(lambda p: p["height"]["B2"] / p["height"]["A1"])
    reference = expected.derive(lambda p: p[2] / p[1])
    assert ratio == approx(reference, rel=1e-5)
    assert ratio.interval(profile=True) == approx(reference.interval(profile=True), rel=1e-5)
    low = fit.interval(profile=True).low
    assert [low["rate"], *low["height"].values()] == approx(
        expected.interval(profile=True).low, 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 0.05 + DF.t / 50, "absolute_sigma": True},
        {"loss": "cauchy"},
        {"missing": "drop"},
        {"noise": "poisson"},
    ],
)
def test_each_noise_model_gives_what_a_dense_fit_gives(options):
    df = DF.copy()
    if "missing" in options:
        df.loc[3, "y"] = df.loc[7, "t"] = np.nan
    elif "noise" in options:
        df["y"] = np.random.default_rng(0).poisson(10 * df.y.clip(0))
    elif "loss" in options:
        df.loc[5, "y"] += 3
    fit = jaxgd.fit(decay, df.t, df.y, START, by=df.well, shared=["rate"], **options)
    expected = dense(df, **options)
    assert fit.to_frame().height.to_numpy() == approx(expected.params[1:], rel=1e-4)
    assert fit.covariance == approx(expected.covariance, rel=1e-3)
    for name in ("chi_square", "dof", "aic", "r_squared", "dropped"):
        assert getattr(fit, name) == approx(getattr(expected, name), rel=1e-4)
    assert (fit.p_value or -1) == approx(expected.p_value or -1, rel=1e-4)


def test_a_bound_holds_in_every_group():
    fit = jaxgd.fit(
        decay, DF.t, DF.y, START, by=DF.well, shared=["rate"], bounds={"height": (0, 4.5)}
    )
    expected = dense(DF, bounds=[(None, None)] + [(0, 4.5)] * 4)
    assert fit.at_bounds == {"height[D4]": "upper"}
    assert fit.covariance == approx(expected.covariance, rel=1e-5, nan_ok=True)
    assert fit.interval().low["height"]["D4"] == approx(expected.interval().low[4])


def test_a_thousand_groups_give_the_fixed_effects_regression():
    df = table(1, np.arange(1000) % 7 + 2, np.arange(1000), lambda t, a, b: a + b * t)
    fit = jaxgd.fit(lambda t, a, b: a + b * t, df.t, df.y, by=df.well, shared=["b"])
    centred = df[["t", "y"]] - df.groupby("well")[["t", "y"]].transform("mean")
    expected = sm.OLS(centred.y, centred.t).fit()
    assert fit.params["b"] == approx(expected.params.t)
    assert fit.stderr["b"] == approx(expected.bse.t * (expected.df_resid / (len(df) - 1001)) ** 0.5)


def test_a_model_that_mixes_rows_sees_each_group_alone():
    df = DF.assign(y=DF.groupby("well").t.cumsum() * 2 + DF.code)
    df.loc[4, "y"] = np.nan
    options = {"by": df.well, "shared": ["a"], "missing": "drop"}
    fit = jaxgd.fit(lambda t, a, b: a * jnp.cumsum(t) + b, df.t.to_numpy(), df.y, **options)
    assert fit.params["a"] == approx(2)
    assert fit.params["b"] == approx(dict(zip(WELLS, range(4))), abs=1e-9)


def test_what_the_data_do_not_determine_is_named():
    fit = jaxgd.fit(
        lambda t, a, b, c: decay(t, a * b, c), DF.t, DF.y, [1, 1, 1], by=DF.well, shared=["b", "c"]
    )
    assert fit.undetermined == ("b", *(f"a[{well}]" for well in WELLS))
    assert fit.stderr["c"] == approx(dense(DF).stderr[0], rel=1e-4)


def test_a_group_with_no_minimum_is_named():
    df = DF.assign(y=np.where(DF.well == "C3", 0, DF.y))
    with pytest.raises(jaxgd.FitError, match="group C3"):
        jaxgd.fit(decay, df.t, df.y, START, by=df.well, shared=["height"])


def test_a_shared_knee_may_lie_on_a_data_point():
    def stick(x, slope, knee):
        return slope * jnp.maximum(x - knee, 0)

    x, y = np.tile(np.arange(6.0), 2), np.outer([1, 2], [0, 0, -1, 1.2, 2, 3]).ravel()
    fit = jaxgd.fit(stick, x, y, [1, 1.5], by=np.repeat([1, 2], 6), shared=["knee"])
    assert fit.params["knee"] == approx(2)
    assert fit.params["slope"] == approx({1: 14.2 / 14, 2: 28.4 / 14}, rel=1e-5)


def test_a_shared_frequency_is_found_without_a_start():
    df = table(2, (30, 40, 35), WELLS[:3], lambda t, a, w: a * np.sin(w * t), 9.0)
    fit = jaxgd.fit(lambda t, a, w: a * jnp.sin(w * t), df.t, df.y, by=df.well, shared=["w"])
    assert fit.params["w"] == approx(9, abs=0.02)
    assert "search" in fit.message


def test_intervals_of_a_shared_parameter_cover_what_they_claim():
    hits, t, code = [], DF.t.to_numpy(), DF.code.to_numpy()
    for y in np.random.default_rng(3).normal(numpy_decay(t, 2 + code, 1.3), 0.1, (150, len(t))):
        low, high = jaxgd.fit(decay, t, y, [3, 1], by=code, shared=["rate"]).interval(0.8)
        hits.append(low["rate"] < 1.3 < high["rate"])
    assert is_about(hits, 0.8)


@pytest.mark.parametrize(("count", "library"), [(4, pl), (200, pd)])
def test_fit_many_fits_each_group_as_curve_fit_does(count, library):
    df = table(4, np.arange(count) % 25 + 6, [f"w{i:03}" for i in range(count)])
    given = library.DataFrame(df.to_dict("list"))
    fits = jaxgd.fit_many(decay, given["t"], given["y"], START, by=given["well"])
    frame = fits.to_frame()
    assert frame.index.name == "well"
    for label, group in list(df.groupby("well"))[:: count // 4]:
        params, covariance = curve_fit(numpy_decay, group.t, group.y, **TIGHT)
        assert frame.loc[label, ["height", "rate"]].tolist() == approx(params, rel=1e-5)
        assert frame.loc[label, "rate_stderr"] == approx(covariance[1, 1] ** 0.5, rel=1e-4)
        assert fits[label].params["rate"] == approx(params[1], rel=1e-5)
        assert fits.residuals[label] == approx(group.y - numpy_decay(group.t, *params), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shared": ["rte"]}, "Did you mean 'rate'"),
        ({"by": None}, "by="),
        ({"by": "well"}, r"df\['well'\]"),
        ({"by": DF.well.to_numpy()[:9]}, "by has 9 labels"),
        ({"by": DF.well[::-1]}, "label|index"),
        ({"y": DF.y.mask(DF.index == 6)}, "y has nan in row 6"),
        ({"model": lambda t, height, rate: height * jnp.log(rate - t)}, "In group.*`log`"),
    ],
)
def test_bad_input_is_refused(changes, message):
    given = {
        "model": decay,
        "x": DF.t,
        "y": DF.y,
        "start": START,
        "by": DF.well,
        "shared": ["rate"],
    }
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit(**given | changes)
