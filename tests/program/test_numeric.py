"""Expected values come from JAX's exact derivatives of the same formula, or from SciPy."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, special

import jaxgd
from jaxgd import numeric

X = np.linspace(-3, 3, 40)
NOISE = np.random.default_rng(0).normal(size=40) / 100
FORMULAS = [
    (lambda xp, v: xp.sin(v[0] * v[1]) + v[2] ** 3, [0.3, 2.0, -1.0]),
    (lambda xp, v: xp.exp(-(((v[0] - 1000) / 0.01) ** 2)), [1000.004]),  # narrow, and far out
    (lambda xp, v: xp.exp(v[0]) + xp.cos(v[1]), [1e-13, 0.0]),  # at no scale of its own
    (lambda xp, v: xp.log(v[0]) * v[1], [1e-9, 1e9]),
    (lambda xp, v: xp.sqrt(v[0] - 1) * v[1], [1 + 1e-6, 2.0]),  # at the edge of its domain
    (lambda xp, v: xp.tanh(v) * v, np.geomspace(1e-6, 30, 9)),  # entry by entry
    (lambda xp, v: xp.cumsum(v**2) - v[-1], np.arange(1.0, 7)),
]


@pytest.mark.parametrize(("formula", "point"), FORMULAS)
def test_derivatives_match_autodiff_at_any_scale(formula, point):
    def orders(function):
        def total(v):
            return jnp.sum(function(v) ** 3)

        both = jax.jit(lambda v: (jax.grad(total)(v), jax.hessian(total)(v)))
        return map(np.asarray, both(np.array(point)))

    found, expected = orders(numeric(lambda v: formula(np, v))), orders(lambda v: formula(jnp, v))
    for got, right, accuracy in zip(found, expected, (1e-8, 1e-4)):
        assert got == approx(right, rel=accuracy, abs=accuracy * abs(right).min() + 1e-9)


def test_it_maps_and_reverses_twice_over_several_outputs():
    airy = numeric(special.airy)
    x = np.array([[-1.0, 0.5], [2.0, 0.1]])
    curvature = jax.vmap(jax.jacrev(jax.grad(lambda v: airy(v)[0].sum())))(x)
    assert np.einsum("kii->ki", curvature) == approx(x * special.airy(x)[0], rel=1e-5)


def test_a_long_elementwise_argument_takes_few_calls():
    calls = []
    function = numeric(lambda v: calls.append(0) or special.j0(v))
    x = np.linspace(1, 50, 5000)
    assert np.asarray(jax.grad(lambda v: function(v).sum())(x)) == approx(-special.j1(x), abs=1e-9)
    assert len(calls) < 80


def peak(x, area=1, centre=0.1, sigma=1, gamma=1):
    return area * special.voigt_profile(x - centre, sigma, gamma)


def peak_in_part(x, area=1, centre=0.1, sigma=1, gamma=1):
    return area * numeric(special.voigt_profile)(x - centre, sigma, gamma)


@pytest.mark.parametrize("model", [numeric(peak), peak_in_part])
def test_a_fit_has_scipys_estimate_errors_and_a_band(model):
    y = peak(X, 3, 0.4, 0.6, 0.5) + NOISE
    best, covariance = optimize.curve_fit(peak, X, y, [3, 0.4, 0.6, 0.5], xtol=1e-14, ftol=1e-14)
    fit = jaxgd.fit(model, X, y)
    assert list(fit.params.values()) == approx(best, rel=1e-5)
    assert list(fit.stderr.values()) == approx(np.diag(covariance) ** 0.5, rel=1e-4)
    low, high = fit.confidence_band([0, 1])
    assert (low + high) / 2 == approx(peak(np.arange(2), *best), rel=1e-5)


def test_many_fits_and_argmin_take_it():
    decay = numeric(lambda t, rate: np.exp(-rate * t))
    ys = np.exp(-np.array([[0.2], [0.5]]) * X)
    assert jaxgd.fit_many(decay, X, ys, {"rate": 0.3}).params["rate"] == approx([0.2, 0.5])
    cost = numeric(lambda p, a: math.exp(p) - a * p)  # least at log(a)
    slopes = jax.vmap(jax.grad(lambda a: jaxgd.argmin(cost, 0.0, (a,))))(np.array([2.0, 4.0]))
    assert np.asarray(slopes) == approx([0.5, 0.25], rel=1e-5)


@pytest.mark.parametrize("derived", [False, True])
def test_the_function_is_never_called_outside_the_bounds(derived, either_way):
    points = []

    @numeric
    def part(a, b, c):
        points.append((a, b, c))
        return (a - 1) ** 2 + (b - 9) ** 2 + np.cosh(c - 3.5) + a * b / 100

    def cost(p):
        return part(p[0] / 2, 10 - p[1], p[2]) if derived else part(*p)

    bounds = [(4, 10), (5, 8), (3, 4)] if derived else [(2, 5), (2, 5), (3, 4)]
    run = jaxgd.minimize(cost, [4.5, 5, 3], bounds=bounds)
    assert run.converged
    assert run.params == approx([4, 5, 3.5] if derived else [2, 5, 3.5])
    assert (np.min(points, 0) >= [2, 2, 3]).all()
    assert (np.max(points, 0) <= [5, 5, 4]).all()


def test_bounds_follow_a_parameter_into_a_loop():
    rates = []
    decay = numeric(lambda u, rate: rates.append(rate) or u * np.exp(-rate))

    def model(t, rate):
        return jax.lax.scan(lambda u, _: (decay(u, rate / 2), u), 1.0, t)[1]

    t = np.arange(5.0)
    fit = jaxgd.fit(model, t, np.exp(-t), {"rate": 0.8}, bounds={"rate": (0.5, 1)})
    assert fit.params["rate"] == 1
    assert 0.25 <= min(rates) <= max(rates) <= 0.5


def test_grids_errors_and_checks_take_it():
    @numeric
    def minus_log_likelihood(p, waits):
        return np.sum(np.log(p["mean"]) + waits / p["mean"])

    waits = np.arange(1.0, 10)
    best = jaxgd.grid_search(minus_log_likelihood, {"mean": range(1, 9)}, (waits,))
    run = jaxgd.minimize(minus_log_likelihood, best, (waits,))
    assert "finite differences" in run.message
    assert jaxgd.uncertainty(run).stderr["mean"] == approx(5 / 3, rel=1e-5)  # mean / √n
    assert jaxgd.check_gradient(optimize.rosen, [0.3, 0.4], gradient=optimize.rosen_der).ok


def test_a_whole_cost_gets_its_data_as_it_was_given_and_sees_changed_globals():
    scale = [1]

    @numeric
    def cost(p, d, how):
        return (p["m"] - scale[0] * d["y"].agg(how)) ** 2 if p["m"] > -5 else math.inf

    frame = pd.DataFrame({"y": [1, 2, 6]})
    for scale[0] in (1, 2):
        assert jaxgd.minimize(cost, {"m": 0}, (frame, "median")).params["m"] == approx(2 * scale[0])


def test_a_point_where_the_function_raises_is_a_rejected_step():
    run = jaxgd.minimize(numeric(lambda p: p - 0.01 * math.log(p)), 5)
    assert (run.converged, run.params) == (True, approx(0.01))


@pytest.mark.parametrize("size", [2, 40])
def test_a_numpy_cost_with_its_gradient_works_as_it_is(size):
    run = jaxgd.minimize(optimize.rosen, np.full(size, 0.9), gradient=optimize.rosen_der)
    assert run.converged
    assert run.params == approx(np.ones(size))


def test_a_run_pickles_and_resumes():
    run = jaxgd.minimize(numeric(optimize.rosen), [0, 0], steps=2)
    assert jaxgd.resume(pickle.loads(pickle.dumps(run))).params == approx([1, 1])


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda p: special.j0(p), "jaxgd.numeric"),
        (lambda p: numeric(lambda q: np.sin(p) * q)(p), "not one of its arguments"),
        (numeric(lambda p: {}[p]), r"raised KeyError, at test_numeric.py"),
        (numeric(lambda p: p * 1j), "real numbers"),
    ],
)
def test_mistakes_are_named(cost, message):
    with pytest.raises(jaxgd.CostError, match=message):
        jaxgd.minimize(cost, 1)


def test_a_series_that_the_function_returns_keeps_its_labels():
    def cost(p, a, b):
        return jnp.sum((numeric(lambda p, a: p * a)(p, a) - b) ** 2)

    a = pd.Series([1.0, 2, 3])
    assert jaxgd.minimize(cost, 0, (a, 10 * a)).params == approx(10)
    with pytest.raises(jaxgd.InputError, match="labels"):
        jaxgd.minimize(cost, 0, (a, 10 * a.iloc[::-1]))
