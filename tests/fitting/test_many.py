import jax.numpy as jnp
import numpy as np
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
    [{}, {"sigma": 1 + T}, {"sigma": 0.1, "absolute_sigma": True}, {"bounds": {"rate": (0.9, 1.4)}}],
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
