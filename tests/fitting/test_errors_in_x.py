import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from odrpack import odr_fit
from pytest import approx

import jaxgd
from tests.fitting.support import decay, is_about, numpy_decay

TIGHT = {"sstol": 1e-15, "partol": 1e-15, "maxit": 1000, "diff_scheme": "central"}
RANDOM = np.random.default_rng(0)
TRUE = np.linspace(0.5, 4, 40)
SX, SY = RANDOM.uniform(0.03, 0.1, (2, 40))
X, Y = TRUE + SX * RANDOM.normal(size=40), numpy_decay(TRUE, 3, 0.8) + SY * RANDOM.normal(size=40)


def odr(model, x, y, start, sx, sy, **options):
    weights = {"weight_x": sx**-2.0, "weight_y": sy**-2.0}
    start = np.array(start, float)
    return odr_fit(lambda x, p: model(x, np, *p), x, y, start, **weights, **TIGHT | options)


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (lambda x, xp, a, b: a + b * x, [1, 2]),
        (lambda x, xp, a, b: a * xp.exp(-b * x), [3, 0.8]),
        (lambda x, xp, a, m, w: a * xp.exp(-(((x - m) / w) ** 2)), [2, 2, 0.8]),
    ],
)
def test_values_and_errors_are_odrpacks(model, truth):
    y = model(TRUE, np, *truth) + SY * np.random.default_rng(1).normal(size=40)
    expected = odr(model, X, y, truth, SX, SY)
    fit = jaxgd.fit(lambda x, *p: model(x, jnp, *p), X, y, np.multiply(truth, 1.2), SY, sigma_x=SX)
    assert fit.params == approx(expected.beta, rel=1e-6)
    assert fit.stderr == approx(expected.sd_beta, rel=1e-4)
    assert fit.chi_square == approx(expected.sum_square)
    assert fit.residuals == approx(y - model(X, np, *fit.params))


def test_pearsons_points_with_yorks_weights_give_the_known_line(either_way):
    x = [0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    wx = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1])
    wy = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500])
    fit = jaxgd.fit(
        lambda x, a, b: a + b * x, x, y, None, wy**-0.5, sigma_x=wx**-0.5, absolute_sigma=True
    )
    assert fit.params == approx({"a": 5.47991, "b": -0.480533}, rel=1e-5)
    assert fit.stderr == approx({"a": 0.29497, "b": 0.057985}, rel=1e-4)


def test_several_predictors_in_any_container_and_some_exact():
    def model(x, xp, a, b):
        return a * xp.exp(-b * x[0]) + x[1] ** 2

    v = np.cos(3 * TRUE)
    x, y, sx = np.array([X, v]), Y + v**2, np.array([SX, np.full(40, 0.02)])
    expected = odr(model, x, y, [3, 1], sx, SY)
    frame = pd.DataFrame({"u": X, "v": v})
    for given, errors, columns in [
        (x, sx, lambda x: x),
        (x.T, sx.T, lambda x: x.T),
        ((X, v), (SX, 0.02), lambda x: x),
        (frame, {"v": 0.02, "u": SX}, lambda x: (x.u, x["v"])),
    ]:
        fit = jaxgd.fit(
            lambda x, *p, f=columns: model(f(x), jnp, *p), given, y, [3, 1], SY, sigma_x=errors
        )
        assert fit.params == approx(expected.beta, rel=1e-6)
        assert fit.predict(given) == approx(model(x, np, *fit.params))
    exact = jaxgd.fit(lambda x, *p: model(x, jnp, *p), (X, v), y, [3, 1], SY, sigma_x=(SX, None))
    assert exact.params == approx(jaxgd.fit(decay, X, Y, [3, 1], SY, sigma_x=SX).params)


def test_it_combines_with_gaps_series_a_loss_groups_and_profiles():
    sx, keep = np.where(np.arange(40) == 3, np.nan, SX), np.arange(40) != 3
    whole = jaxgd.fit(decay, X[keep], Y[keep], [3, 1], SY[keep], sigma_x=SX[keep])
    fit = jaxgd.fit(decay, pd.Series(X), Y, [3, 1], SY, sigma_x=pd.Series(sx), missing="drop")
    assert (fit.params, fit.dropped.tolist()) == (approx(whole.params), [3])
    ends = np.array(pickle.loads(pickle.dumps(fit)).interval(profile=True))
    assert ends == approx(np.array(fit.interval()), rel=0.01)
    robust = jaxgd.fit(decay, X, Y + 5 * ~keep, [3, 1], SY, sigma_x=SX, loss="cauchy")
    assert robust.params == approx(whole.params, rel=0.03)
    options = {"sigma_x": sx, "missing": "drop", "shared": ["height", "rate"]}
    grouped = jaxgd.fit(decay, X, Y, [3, 1], SY, by=np.arange(40) % 3, **options)
    assert grouped.covariance == approx(whole.covariance, rel=1e-5)


def test_intervals_cover_what_they_claim():
    points = np.random.default_rng(2).normal(
        [TRUE, numpy_decay(TRUE, 3, 0.8)], [SX, SY], (500, 2, 40)
    )
    low, high = jaxgd.fit_many(decay, *points.swapaxes(0, 1), [3, 1], SY, sigma_x=SX).interval()
    assert is_about((low[:, 1] < 0.8) & (high[:, 1] > 0.8), 0.95)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma": None}, "sigma_x needs"),
        ({"sigma_x": -SX}, "not negative"),
        ({"sigma_x": SX[:5]}, r"sigma_x has shape \(5,\)"),
        ({"sigma_x": SX * np.nan}, "sigma_x has nan in row 0"),
        ({"model": lambda x, a, b: a + b * (x - x.mean())}, "that point's x alone"),
        ({"model": lambda x, a, b: a + b * np.log(x)}, "slope in x"),
        ({"x": (X, X), "model": lambda x, a, b: a * x[0] + b * x[1]}, "which have errors"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit(**{"model": decay, "x": X, "y": Y, "sigma": SY, "sigma_x": SX} | changes)


def test_errors_in_x_may_be_large_beside_a_wave_or_small_beside_a_timestamp():
    def wave(x, xp, a, w):
        return a * xp.sin(w * x)

    x, y = np.random.default_rng(3).normal([TRUE, np.sin(6 * TRUE)], [[0.1], [0.03]])
    fit = jaxgd.fit(lambda x, *p: wave(x, jnp, *p), x, y, [1, 6], 0.03, sigma_x=0.1)
    assert fit.chi_square <= odr(wave, x, y, [1, 6], 0.1, 0.03).sum_square * (1 + 1e-9)
    far = jaxgd.fit(lambda x, a, b: decay(x - 2.4e6, a, b), X + 2.4e6, Y, [3, 1], SY, sigma_x=SX)
    assert far.params == approx(jaxgd.fit(decay, X, Y, [3, 1], SY, sigma_x=SX).params)


@pytest.mark.parametrize("form", ["shared", "own", "long"])
def test_fit_many_gives_each_data_set_its_own_fit(form, monkeypatch):
    monkeypatch.setattr("jaxgd.runtime.budget.forced", True)
    monkeypatch.setattr("jaxgd.fitting.batches.batcher.Batcher.repays_batch", lambda *_: True)
    ys, xs = Y + np.arange(150)[:, None] * Y / 100, np.tile(X, (150, 1))
    if form == "long":
        options = {"sigma_x": np.tile(SX, 150), "by": np.arange(150).repeat(40)}
        fits = jaxgd.fit_many(decay, xs.ravel(), ys.ravel(), [3, 1], np.tile(SY, 150), **options)
    else:
        x, sx = (X, SX) if form == "shared" else (xs, xs * 0 + SX)
        fits = jaxgd.fit_many(decay, x, ys, [3, 1], SY, sigma_x=sx)
    expected = odr(lambda x, _, *p: numpy_decay(x, *p), X, ys[99], [3, 1], SX, SY)
    assert fits.params[99] == approx(expected.beta) == fits[99].params
    assert fits.stderr[99] == approx(expected.sd_beta, rel=1e-4)
