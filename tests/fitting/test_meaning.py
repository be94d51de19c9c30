"""A fit means what its model and data meant when it was made, for any model that JAX takes."""

import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from pytest import approx

import jaxgd
from tests.fitting.support import decay, numpy_decay

T, Y = np.arange(4.0), np.array([1, 0.5, 0.26, 0.12])


def test_a_result_is_of_the_moment_when_it_was_made():
    scale, fits, many = np.ones(1), [], []
    for n in (1, 2):
        fits.append(jaxgd.fit(lambda x, a: a * x**n * scale, T, 2 * T + [1, 0, 0, 0]))  # noqa: B023
        many.append(jaxgd.fit_many(lambda x, a: a * x**n * scale, T, [2 * T]))  # noqa: B023
    band = np.array(jaxgd.fit(lambda x, a: a * x, T, 2 * T + [1, 0, 0, 0]).confidence_band([3]))
    scale[0] = 5
    assert (fits[0].predict([3]), many[0].predict([3])[0]) == (approx([6]), approx([6]))
    assert np.array(fits[0].confidence_band([3])) == approx(band)
    assert fits[0].interval(profile=True).high["a"] == approx(band[1, 0] / 3)


def test_new_x_gets_the_checks_of_the_fitted_x():
    fit = jaxgd.fit(lambda i, a: a * jnp.array([1.0, 2, 4])[i], [0, 1, 2], [2, 4, 8])
    with pytest.raises(jaxgd.InputError, match=r"index|range"):
        fit.predict([3])
    fit = jaxgd.fit(lambda x, a: a * x[0] * x[1], (T, T), T**2)
    with pytest.raises(jaxgd.InputError, match=r"label|index"):
        fit.predict((pd.Series(T), pd.Series(T)[::-1]))
    with pytest.raises(jaxgd.InputError, match=r"column|shape"):
        fit.confidence_band((T, T[:, None] + [0, 1]))


def test_rows_are_never_paired_against_their_labels():
    x = pd.Series(np.random.default_rng(0).permutation(9.0 * np.arange(9)))
    y = 3 * x + 1
    calls = [
        lambda: jaxgd.regress(x.drop(0), y.drop(1)),
        lambda: jaxgd.regress({"a": x, "b": x[::-1] ** 2}, y),
        lambda: jaxgd.fit(decay, x, y, sigma=y[::-1]),
        lambda: jaxgd.fit(decay, x, y, sigma=1, sigma_x=y[::-1]),
        lambda: jaxgd.fit_many(decay, x, [y[::-1], y]),
    ]
    for call in calls:
        with pytest.raises(jaxgd.InputError, match=r"label|index"):
            call()


def test_a_gap_leaves_the_inputs_of_a_model_that_mixes_rows_whole():
    t = np.arange(10.0)
    y = np.where(t == 3, np.nan, 2 * t.cumsum())
    assert jaxgd.fit(lambda t, a: a * jnp.cumsum(t), t, y, missing="drop").params["a"] == approx(2)
    with pytest.raises(jaxgd.InputError, match="mixes rows"):
        jaxgd.fit(lambda t, a: a * jnp.cumsum(t), y, t, missing="drop")


def test_regress_refuses_to_lose_the_digits_of_timestamps_without_64_bit_mode():
    code = "import jaxgd, numpy as np; i = np.arange(50.0); jaxgd.regress(1.7e9 + i, 2 * i)"
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"x would lose its digits" in ended.stderr


def by_odeint(t, k):
    return odeint(lambda u, _, k: -k * u, 1.0, t, k)


def by_diffrax(t, k):
    term, saved = diffrax.ODETerm(lambda _, u, k: -k * u), diffrax.SaveAt(ts=t)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, t[-1], 0.05, 1.0, k, saveat=saved).ys


@jax.custom_vjp
def exp_by_callback(u):
    return jnp.exp(u)


def pulled_back(u, weight):
    return (weight * jax.pure_callback(np.exp, jax.ShapeDtypeStruct(u.shape, u.dtype), u),)


exp_by_callback.defvjp(lambda u: (jnp.exp(u), u), pulled_back)


@pytest.mark.parametrize(
    "model",
    [
        by_odeint,
        by_diffrax,
        lambda t, k: exp_by_callback(-k * t),
        lambda t, k: jax.lax.map(exp_by_callback, -k * t),
    ],
)
def test_solvers_and_custom_rules_fit_with_errors_and_bands(model):
    fit, expected = jaxgd.fit(model, T, Y), jaxgd.fit(lambda t, k: jnp.exp(-k * t), T, Y)
    assert fit.params["k"] == approx(0.68830, abs=1e-5)
    assert fit.stderr == approx(expected.stderr, rel=1e-4)
    assert np.array(fit.confidence_band(T)) == approx(np.array(expected.confidence_band(T)), 1e-5)


def test_a_small_fit_and_all_that_follows_it_compile_nothing(compiles):
    t = np.linspace(0, 4, 37)
    y = numpy_decay(t, 3, 1.3) + np.random.default_rng(0).normal(0, 0.05, 37)
    fits = [
        jaxgd.fit(decay, t, y),
        jaxgd.fit(decay, t, y, loss="huber", bounds={"rate": (0, 1.2)}),
        jaxgd.fit(decay, t, (10 * y).clip(0).round(), noise="poisson"),
        jaxgd.fit(decay, t, y, [3, 1], 0.05, sigma_x=0.01),
        jaxgd.fit(decay, t, y, [3, 1], by=np.arange(37) % 3, shared=["rate"]),
        jaxgd.regress(t, y),
    ]
    for fit in fits:
        fit.predict([1, 2]), fit.confidence_band(t), fit.interval(profile=True), repr(fit)
        fit.derive(lambda p: jnp.log(jax.tree.leaves(p)[-1] ** 2))
    fits[0].prediction_band(t), fits[2].prediction_band(t)
    assert compiles == []
