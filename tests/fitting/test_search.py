import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.optimize import curve_fit

import jaxgd
from tests.fitting.support import decay, numpy_decay

U = np.linspace(0, 1, 200)
SHAPES = {
    "peak": (
        lambda x, xp, a, m, w, c: a * xp.exp(-(((x - m) / w) ** 2) / 2) + c,
        [2, 0.7, 0.02, 1],
        [0, 1, 1, 0],
    ),
    "sine": (lambda x, xp, a, w, f: a * xp.sin(w * x + f), [2, 170, 1], [0, -1, None]),
    "sigmoid": (lambda x, xp, a, m, w: a / (1 + xp.exp((m - x) / w)), [2, 0.3, 0.02], [0, 1, 1]),
    "breakpoint": (
        lambda x, xp, a, b, k: a + b * xp.maximum(x - k, 0) / x.max(),
        [1, 9, 0.8],
        [0, 0, 1],
    ),
    "two decays": (
        lambda x, xp, a, r, b, s: a * xp.exp(-r * x) + b * xp.exp(-s * x),
        [3, 40, 1, 2],
        [0, -1, 0, -1],
    ),
}


def sine(x, w):
    return jnp.sin(w * x)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-7, 1e5), (3e4, 1e-3)])
def test_everyday_shapes_need_no_start_in_any_units(name, x_unit, y_unit):
    model, truth, powers = SHAPES[name]
    units = [1 if power is None else x_unit**power if power else y_unit for power in powers]
    x, truth = U * x_unit, np.multiply(truth, units)
    y = model(x, np, *truth) + np.random.default_rng(0).normal(0, 0.05 * y_unit, x.size)
    best = curve_fit(lambda x, *p: model(x, np, *p), x, y, truth, method="trf", x_scale=truth)[0]

    def in_jax(x, a, b, c, d):
        return model(x, jnp, *(a, b, c, d)[: len(truth)])

    bounds = {"d": (1, 1)} if len(truth) == 3 else None
    fit = jaxgd.fit(in_jax, x, y, bounds=bounds)
    assert fit.chi_square <= ((model(x, np, *best) - y) ** 2).sum() * (1 + 1e-6)


def test_the_lowest_frequency_is_taken_and_the_search_is_reported():
    x = np.linspace(0, 100, 300)
    fit = jaxgd.fit(sine, x, np.sin(1.759 * x))
    assert (fit.params["w"], "search" in fit.message) == (approx(1.759), True)


def test_a_given_start_or_a_default_is_honoured():
    x = np.linspace(0, 100, 300)
    for model, start in ((sine, [1]), (lambda x, w=1: sine(x, w), None)):
        fit = jaxgd.fit(model, x, np.sin(1.759 * x), start)
        assert (fit.spread.x[0], "search" in fit.message) == (approx(1, abs=0.05), False)


def test_a_fit_that_would_run_away_finds_its_minimum():
    x, y = [0, 5, 10, 20, 29], [20.8, 28.3, 34, 44.2, 50.4]
    fit = jaxgd.fit(lambda x, a, b, c: a / (1 + b * x**c), x, y)
    assert list(fit.params.values()) == approx([20.504, -0.1634, 0.3858], rel=1e-3)


def test_the_search_keeps_within_bounds():
    x = np.arange(50.0)
    fit = jaxgd.fit(sine, x, np.sin(2 * x), bounds={"w": (6.3, 9)})
    assert fit.params["w"] == approx(2 + 2 * np.pi)


def test_a_wrong_custom_rule_is_named():
    f = jax.custom_jvp(lambda u: jnp.exp(-u))
    f.defjvps(lambda du, value, u: -2 * value * du)
    y = numpy_decay(U, 3, 2) + np.random.default_rng(0).normal(0, 0.05, U.size)
    for options in ({}, {"by": np.arange(200) % 2, "shared": ["k"]}):
        with pytest.raises(jaxgd.FitError, match="custom"):
            jaxgd.fit(lambda x, a, k: a * f(k * x), U, y, **options)


def test_pure_noise_seldom_gains_a_signal():
    ys = np.random.default_rng(1).normal(size=(100, 40))
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        fits = jaxgd.fit_many(lambda x, a, w: a * sine(x, w), np.arange(40.0), ys)
    assert sum("other starts" in message for message in fits.message) > 90
    gained = sum("came from a search" in message for message in fits.message)
    assert stats.binom.sf(gained - 1, 100, 0.01) > 0.01


def test_fit_many_searches_its_failed_rows():
    x, w = np.linspace(0, 10, 80), np.random.default_rng(2).uniform(0.5, 12, 150)
    ys = 2 * np.sin(w[:, None] * x) + np.random.default_rng(3).normal(0, 0.2, (150, 80))
    fits = jaxgd.fit_many(lambda x, a, w: a * sine(x, w), x, ys)
    assert abs(fits.params["w"]) == approx(w, abs=0.02)


def test_a_fit_that_needs_no_search_makes_none():
    y = numpy_decay(U, 3, 2) + np.random.default_rng(0).normal(0, 0.05, U.size)
    assert "search" not in jaxgd.fit(decay, U, y).message


def test_a_robust_search_looks_past_outliers():
    def peak(x, height, centre, width):
        return height * jnp.exp(-(((x - centre) / width) ** 2))

    y = np.random.default_rng(4).normal(peak(U, 5, 0.2, 0.03), 0.1) + 30 * (
        np.arange(200) % 70 == 9
    )
    fit = jaxgd.fit(peak, 400 + 300 * U, y, loss="cauchy")
    assert list(fit.params.values()) == approx([5, 460, 9], rel=0.03)
