import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy.optimize import LinearConstraint

import jaxgd
from tests.fitting.support import decay, numpy_decay

RANDOM = np.random.default_rng(0)
T = np.linspace(0, 4, 40)
Y = numpy_decay(T, 3, 1.3) + RANDOM.normal(0, 0.05, 40)


def assert_same_errors(fit, expected, x):
    assert (fit.dof, fit.aic) == (expected.dof, approx(expected.aic))
    assert np.array(fit.confidence_band(x)) == approx(np.array(expected.confidence_band(x)), 1e-5)


def test_a_linear_equality_gives_the_constrained_regression():
    x = RANDOM.normal(size=(30, 3))
    y = x @ [0.2, 0.3, 0.6] + RANDOM.normal(0, 0.1, 30)
    expected = sm.GLM(y, x).fit_constrained(([[1, 1, 1]], [1]))
    twice = [LinearConstraint([1, 1, 1], 1, 1), jaxgd.equal(lambda p: 2 * p.sum(), 2)]
    fit = jaxgd.fit(lambda x, *p: x @ jnp.array(p), x, y, [0, 0, 0], constraints=twice)
    assert fit.params == approx(expected.params)
    assert fit.covariance == approx(expected.cov_params(), rel=1e-5)
    assert fit.dof == expected.df_resid
    assert fit.derive(jnp.sum).stderr == approx(0, abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"noise": "poisson"}])
def test_a_curved_constraint_that_binds_equals_a_model_without_that_parameter(options):
    y = np.random.default_rng(1).poisson(Y.clip(0)) if "noise" in options else Y
    area = {"area": jaxgd.at_most(lambda p: p["height"] / p["rate"], 1.5)}
    fit = jaxgd.fit(decay, T, y, constraints=area, **options)
    expected = jaxgd.fit(lambda t, rate: decay(t, 1.5 * rate, rate), T, y, **options)
    assert fit.params["rate"] == approx(expected.params["rate"], rel=1e-4)
    assert (fit.dof, fit.binding) == (39, {"area": True})
    assert "area" in repr(fit)
    if not options:
        assert_same_errors(fit, expected, T)
        lower, higher = (
            jaxgd.fit(lambda t, r, c=c: decay(t, c * r, r), T, y, [1]) for c in (1.499, 1.501)
        )
        assert fit.multipliers["area"] == approx(
            (higher.chi_square - lower.chi_square) / 0.002, 1e-4
        )
        ends = fit.interval(profile=True)
        assert [e["rate"] for e in ends] == approx(
            [e["rate"] for e in expected.interval(profile=True)], 1e-4
        )


def test_a_slack_constraint_changes_no_error_but_ends_a_profile():
    free = jaxgd.fit(decay, T, Y, [1, 1])
    limit = free.params[1] + free.stderr[1]
    fit = jaxgd.fit(decay, T, Y, [1, 1], constraints=jaxgd.at_most(jnp.asarray, [9, limit]))
    assert_same_errors(fit, free, T)
    low, high = pickle.loads(pickle.dumps(fit)).interval(profile=True)
    assert (low[1], high[1]) == approx((free.interval(profile=True).low[1], limit), rel=1e-5)


def test_a_constraint_may_determine_what_the_data_do_not():
    def model(t, total, a, b):
        return total * (a * jnp.exp(-t) + b * jnp.exp(-2 * t))

    shares = jaxgd.equal(lambda p: p["a"] + p["b"], 1)
    fit = jaxgd.fit(model, T, Y, constraints=shares)
    expected = jaxgd.fit(lambda t, total, a: model(t, total, a, 1 - a), T, Y)
    assert fit.stderr == approx(expected.stderr | {"b": expected.stderr["a"]}, rel=1e-5)


def test_constraints_that_nothing_meets_are_named():
    conflict = {"low": jaxgd.at_most(jnp.sum, 1), "high": jaxgd.at_least(jnp.sum, 2)}
    with pytest.raises(jaxgd.FitError, match="low and high") as caught:
        jaxgd.fit(decay, T, Y, [1, 1], constraints=conflict)
    assert caught.value.fit.status == "infeasible"


def test_shares_that_sum_to_one_get_multinomial_errors():
    counts = np.array([20, 30, 50])
    options = {"bounds": (1e-6, 1), "constraints": jaxgd.equal(jnp.sum, 1)}
    run = jaxgd.minimize(lambda p: -counts @ jnp.log(p), [0.3, 0.3, 0.3], **options)
    shares = counts / 100
    expected = (np.diag(shares) - np.outer(shares, shares)) / 100
    assert jaxgd.uncertainty(run).covariance == approx(expected, rel=1e-5)
