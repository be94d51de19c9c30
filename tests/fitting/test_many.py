import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxgd

RANDOM = np.random.default_rng(0)
T, START = np.linspace(0, 4, 20), {"height": 1, "rate": 1}
RATES = RANDOM.uniform(0.5, 2, (150, 1))
YS = 3 * np.exp(-RATES * T) + 0.05 * RANDOM.normal(size=(150, 20))


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def assert_same(fits, index, fit):
    for name in ("params", "stderr"):
        found = {key: values[index] for key, values in getattr(fits, name).items()}
        assert found == approx(getattr(fit, name), rel=1e-6, nan_ok=True)
    for name in ("chi_square", "dof", "r_squared", "aic"):
        assert getattr(fits, name)[index] == approx(getattr(fit, name))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 1 + T},
        {"sigma": 0.1, "absolute_sigma": True},
        {"bounds": {"rate": (0.9, 1.4)}},
    ],
)
def test_each_row_equals_its_own_fit(options):
    fits = jaxgd.fit_many(decay, T, YS, START, **options)
    assert fits.converged.all()
    for index in (0, 1, 2, 77, 149):
        fit = jaxgd.fit(decay, T, YS[index], START, **options)
        assert_same(fits, index, fit)
        assert fits.predict([0.5])[index] == approx(fit.predict([0.5]))
        assert fits[index].params == approx(fit.params)


def test_x_starts_and_sigma_may_be_separate():
    x, sigma = T + RANDOM.random((150, 1)), RANDOM.uniform(1, 2, YS.shape)
    fits = jaxgd.fit_many(decay, x, YS, {"height": 3, "rate": RATES}, sigma)
    fit = jaxgd.fit(decay, x[99], YS[99], START, sigma[99])
    assert_same(fits, 99, fit)
    assert fits.residuals[99] == approx(fit.residuals, abs=1e-6)


def test_a_bad_data_set_spoils_only_its_own_row():
    ys = YS.copy()
    ys[3, 5], ys[4] = np.nan, np.arange(20) == 0
    with pytest.warns(jaxgd.ConvergenceWarning, match="2 of 150.*row 5"):
        fits = jaxgd.fit_many(decay, T, ys, START)
    assert np.flatnonzero(~fits.converged).tolist() == [3, 4]
    assert_same(fits, 5, jaxgd.fit(decay, T, ys[5], START))
    dropped = jaxgd.fit_many(decay, T, ys[:4], START, missing="drop")
    assert_same(dropped, 3, jaxgd.fit(decay, T, ys[3], START, missing="drop"))


def test_a_model_may_run_numpy_on_a_shared_x():
    fits = jaxgd.fit_many(lambda x, a: a * np.sqrt(x), T, [2 * T**0.5, 5 * T**0.5], [1])
    assert fits.params[:, 0] == approx([2, 5])


def test_transposed_data_is_recognised():
    with pytest.raises(ValueError, match="Transpose"):
        jaxgd.fit_many(decay, T, YS.T, START)


def test_a_model_may_run_numpy_on_each_x():
    x = T + np.arange(2)[:, None]
    fits = jaxgd.fit_many(lambda x, a: a * np.sin(x), x, 2 * np.sin(x))
    assert fits.predict() == approx(2 * np.sin(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.array([T, np.where(T == 4, np.inf, T)])}, "x has inf"),
        ({"start": {"height": [1, np.nan], "rate": 1}}, "start has nan for height"),
        ({"start": [[1, 1], [-1, 1]], "bounds": {"height": (0, 9)}}, "outside its bounds"),
    ],
)
def test_a_bad_x_or_start_spoils_only_its_own_row(changes, message):
    with pytest.warns(jaxgd.ConvergenceWarning, match=message):
        fits = jaxgd.fit_many(**{"model": decay, "x": T, "ys": YS[:2], "start": START} | changes)
    assert fits.converged.tolist() == [True, False]


@pytest.mark.parametrize(
    "feature",
    [
        np.square,
        jnp.cumsum,
        lambda x: x - x.mean(),
        lambda x: x / len(x),
        lambda x: x - np.median(x),
    ],
)
@pytest.mark.parametrize("count", [2, 150])
def test_dropping_points_leaves_the_models_inputs_whole(feature, count):
    ys = YS[:count].copy()
    ys[1, :5] = np.nan
    fits = jaxgd.fit_many(lambda x, b, a: a + b * feature(x), T, ys, [1, 1], missing="drop")
    assert fits.params[1] == approx(np.polyfit(feature(T)[5:], ys[1, 5:], 1))


def test_as_many_predictors_as_data_sets_are_still_shared():
    u, v = T, np.sin(T)
    for x in (np.array([u, v]), (u, v)):
        fits = jaxgd.fit_many(lambda x, a, b: a * x[0] + b * x[1], x, [2 * u + v, u - v], [0, 0])
        assert fits.params == approx(np.array([[2, 1], [1, -1]]))


def test_a_vector_with_as_many_entries_as_data_sets_is_never_misread():
    ys, start = [1 + 2 * T, 3 - T], {"c": [0, 0]}
    expected = approx(np.array([[1, 2], [3, -1]]))
    assert jaxgd.fit_many(lambda x, c: c[0] + c[1] * x, T, ys, start).params["c"] == expected

    def series(x, c):
        return (c * x[:, None] ** np.arange(2)).sum(1)

    with pytest.raises(ValueError, match="one vector for all or a number for each"):
        jaxgd.fit_many(series, T, ys, start)
    assert jaxgd.fit_many(series, T, ys, [start] * 2).params["c"] == expected


@pytest.mark.parametrize("holder", [list, pd.DataFrame])
def test_each_x_may_come_in_a_list_or_a_frame(holder):
    x = T + np.arange(2)[:, None]
    start = pd.Series({"rate": 1, "height": 2})
    fits = jaxgd.fit_many(decay, holder(x), holder(3 * np.exp(-x / 2)), start)
    assert (fits.params["height"], fits.params["rate"]) == (approx([3, 3]), approx([0.5, 0.5]))


def test_a_slice_or_a_mask_selects_fits():
    fits = jaxgd.fit_many(decay, T, YS, START)
    for index in (slice(5, 9), RATES[:, 0] > 1.9, [7, 3]):
        some, rates = fits[index], fits.params["rate"][index]
        assert some.params["rate"] == approx(rates)
        assert some[-1].params["rate"] == approx(rates[-1])
        curves = some.params["height"][:, None] * np.exp(-rates[:, None] * T)
        assert some.residuals == approx(YS[index] - curves)


def test_data_written_over_is_not_taken_for_the_fitted_data():
    ys = YS.copy()
    fits = jaxgd.fit_many(decay, T, ys, START)
    ys[3, 4] += 1
    for use in (lambda: fits[3], lambda: fits.residuals):
        with pytest.raises(ValueError, match="changed in place"):
            use()


def test_jax_arrays_give_the_same_fits_as_numpy_arrays():
    random = np.random.default_rng(0)
    xs, sigma = random.uniform(0, 3, (5, 20)), random.uniform(0.05, 0.1, (5, 20))
    ys = 2 * np.exp(-xs) + sigma * random.normal(size=xs.shape)
    ys[1, 3] = np.nan

    def model(x, height, rate):
        return height * jnp.exp(-rate * x)

    def fits(wrap):
        return jaxgd.fit_many(model, wrap(xs), wrap(ys), [1, 1], wrap(sigma), missing="drop")

    found, expected = fits(jnp.asarray), fits(np.asarray)
    assert found.covariance == approx(expected.covariance)
    assert found[1].params == approx(expected.params[1])
    assert type(found.residuals) is np.ndarray
    assert found.residuals == approx(expected.residuals, nan_ok=True)
