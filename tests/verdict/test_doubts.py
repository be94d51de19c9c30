"""Points that a gradient and a Hessian misjudge."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats
from scipy.optimize import linprog

import jaxgd
from jaxgd.problem.problem import build_problem
from jaxgd.verdict.optimality import assess

T = np.linspace(0, 4, 30)
DECAY = 2 * np.exp(-0.7 * T) + 0.02 * np.random.default_rng(0).normal(size=30)


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        return jaxgd.minimize(*arguments, **options)


def refusal(model, y, start, x=T):
    with pytest.raises(jaxgd.FitError) as caught:
        jaxgd.fit(model, x, y, start)
    assert "Centre x" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "pinball",
    [
        lambda u: u * (0.3 - (u < 0)),
        lambda u: jnp.where(u < 0, -0.7 * u, 0.3 * u),
        lambda u: jnp.maximum(0.3 * u, -0.7 * u),
        lambda u: u * (jnp.sign(u) / 2 - 0.2),
        lambda u: (u * u + 1e-300 * u**4) ** 0.5 / 2 - 0.2 * u,
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_kink_is_found_however_it_is_spelled(pinball, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(60, 3))
    y = X @ [1, 2, 3] + random.standard_t(3, 60)
    limits = [(None, None)] * 3 + [(0, None)] * 120
    prices, rows = np.repeat([0, 0.3, 0.7], [3, 60, 60]), np.c_[X, np.eye(60), -np.eye(60)]
    run = jaxgd.minimize(lambda p: jnp.sum(pinball(y - X @ p)), np.zeros(3))
    assert run.cost == approx(linprog(prices, A_eq=rows, b_eq=y, bounds=limits).fun, rel=1e-7)


@pytest.mark.parametrize("degree", [3, 5])
def test_a_minimax_polynomial_converges(degree):
    x, ones = np.linspace(-1, 1, 200), np.ones(200)
    V, y = np.vander(x, degree + 1), np.exp(x)
    rows = np.r_[np.c_[V, -ones], np.c_[-V, -ones]]
    best = linprog(np.eye(degree + 2)[-1], rows, np.r_[y, -y], bounds=(None, None)).fun
    run = jaxgd.minimize(lambda p: jnp.abs(V @ p - y).max(), np.zeros(degree + 1))
    assert run.cost == approx(best, rel=1e-6)


def test_a_kink_at_zero_from_a_start_of_zeros_converges():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(50, 8)), random.normal(size=50)
    penalty = np.abs(X.T @ y).max()
    run = jaxgd.minimize(
        lambda w: jnp.sum((X @ w - y) ** 2) / 2 + penalty * jnp.where(w > 0, w, -w).sum(),
        np.zeros(8),
    )
    assert run.params == approx(np.zeros(8), abs=1e-10)


def test_a_crest_is_no_minimum():
    run = jaxgd.minimize(lambda p: (jnp.abs(p[0]) - 1) ** 2 + jnp.abs(p[1] - p[0]), [0, 0])
    assert run.cost == approx(0, abs=1e-6)


def logistic(p, x):
    return jnp.sum(jnp.logaddexp(0, p[0] + p[1] * x) - np.array([0, 0, 1, 1]) * (p[0] + p[1] * x))


@pytest.mark.parametrize("start", [[0, 0], [-78, 39]])
@pytest.mark.parametrize("x", [[1, 2, 2, 3], [1, 2, 2.5, 3]])
def test_separable_classes_run_off_and_are_named(x, start):
    run = quietly(logistic, start, (x,))
    assert run.status == "plateau"
    assert "p[0], p[1] run off" in run.message


@pytest.mark.parametrize(
    "model", [lambda x, a, k: a * x / (k + x), lambda x, a, k: a * (1 - jnp.exp(-k * x))]
)
def test_a_saturating_model_on_data_that_curve_up_runs_off(model):
    message = refusal(model, T + 1 + 0.02 * (T + 1) ** 2, [1, 1], T + 1)
    assert "a, k run off" in message or "running off: a from 1" in message


def test_a_valley_that_the_run_went_far_along_is_still_a_valley():
    run = jaxgd.minimize(lambda p: (p[0] / p[1] - 1) ** 2 + 1, [1e4, 1e4])
    assert "not unique" in run.message


@pytest.mark.parametrize(
    "cost",
    [
        lambda v: v @ np.diag([1, 2, 5, 9]) @ v / (v @ v),
        lambda v: 2 - v[0] / jnp.linalg.norm(v),
        lambda v: 1 + jnp.sum((v / v.sum() - np.array([0.1, 0.2, 0.3, 0.4])) ** 2),
    ],
)
def test_a_cost_of_ratios_has_a_valley_though_that_ends_at_zero(cost):
    run = jaxgd.minimize(cost, np.ones(4))
    assert (run.cost, "not unique" in run.message) == (approx(1), True)


@pytest.mark.parametrize("constant", [0, 1])
def test_a_way_down_that_bends_away_from_every_line_is_found(constant):
    def peano(p):  # along y = 2 x**2 it is x**6 - x**4
        return constant + (p[1] - p[0] ** 2) * (p[1] - 3 * p[0] ** 2) + p[0] ** 6

    assert jaxgd.minimize(peano, [0, 0]).cost == approx(constant - 4 / 27)


def test_an_unread_parameter_on_a_bound_does_not_run_off():
    assert jaxgd.minimize(lambda p: jnp.exp(p[0]) - p[0], [1, 0], bounds=[None, (0, 1)]).converged


def test_a_flat_minimum_at_zero_is_unique():
    run = jaxgd.minimize(lambda p: jnp.log1p(p[0] ** 4) + jnp.log1p((p[1] - 1) ** 2), [1, 3])
    assert "not unique" not in run.message


def test_a_sigmoid_on_a_perfect_step_has_no_best_width():
    def sigmoid(x, a, centre, width):
        return a * jax.nn.sigmoid((x - centre) / width)

    assert "width" in refusal(sigmoid, 1.0 * (T > 2), [1, 1.5, 0.5])


def test_a_tail_that_is_lost_in_rounding_is_named():
    z = np.random.default_rng(0).uniform(size=100)  # its tails are thinner than any t's

    def cost(p):
        n, squares = jnp.exp(p[2]), ((z - p[0]) / jnp.exp(p[1])) ** 2
        scale = gammaln(n / 2) - gammaln((n + 1) / 2) + p[2] / 2 + p[1]
        return jnp.sum(scale + (n + 1) / 2 * jnp.log1p(squares / n))

    run = quietly(cost, [0, 0, 1])
    assert not run.converged
    assert "running off: p[2]" in run.message or "p[2] runs off" in run.message


@pytest.mark.parametrize("seed", range(10))
def test_rounding_from_terms_that_cancel_makes_no_minimum_and_hides_none(seed):
    def negative_binomial(p, k):
        mean, r = p
        odds = r * jnp.log(r / (r + mean)) + k * jnp.log(mean / (r + mean))
        return -jnp.sum(gammaln(k + r) - gammaln(r) + odds)

    def gamma(p, z):
        return -jnp.sum((p[0] - 1) * jnp.log(z) - z * p[1] + p[0] * jnp.log(p[1]) - gammaln(p[0]))

    random = np.random.default_rng(seed)
    run = quietly(negative_binomial, [1, 1], (1.0 * random.binomial(6, 0.5, 100),))
    assert (run.converged, "p[1] runs off" in run.message) == (False, True)
    z = random.gamma(1e4, 1, 200)
    assert jaxgd.minimize(gamma, [1, 1], (z,)).params[0] == approx(stats.gamma.fit(z, floc=0)[0])


def test_a_variance_that_vanishes_is_named():
    run = quietly(lambda p: jnp.log(1 + jnp.exp(p["s"])) + (p["m"] - 1) ** 2 + 1, {"m": 0, "s": 0})
    assert (run.status, "s runs off" in run.message) == ("plateau", True)


def test_a_location_that_meets_a_data_point_is_unbounded():
    def cost(p):
        z = (np.array([1, 1.1, 1.3, 2, 5]) - p["location"]) / p["scale"]
        k = p["shape"]
        return -jnp.sum(jnp.log(k / p["scale"]) + (k - 1) * jnp.log(z) - z**k)

    run = quietly(cost, {"shape": 1, "scale": 1, "location": 0})
    assert run.status == "unbounded"
    assert "singularity in location" in run.message


@pytest.mark.parametrize(("width", "unit"), [(lambda s: s, 1), (jnp.exp, 0)])
def test_a_mixture_that_collapses_is_unbounded(width, unit):
    z = np.append(np.random.default_rng(1).normal(size=20), 6)

    def cost(p):
        parts = norm.logpdf(z, p[0], width(p[1])), norm.logpdf(z, p[2], width(p[3]))
        return -jnp.sum(jnp.logaddexp(*parts))

    run = quietly(cost, [0, unit, 5.9, unit - 0.5])
    assert (run.status, "p[3]" in run.message) == ("unbounded", True)


def test_a_steep_ridge_is_no_minimum_but_a_cusp_is():
    def bukin(p):
        return 100 * jnp.sqrt(jnp.abs(p[1] - 0.01 * p[0] ** 2)) + 0.01 * jnp.abs(p[0] + 10)

    run = quietly(bukin, [-9, 2])
    assert not run.converged or run.params == approx([-10, 1])
    run = jaxgd.minimize(lambda p: jnp.sqrt(jnp.abs(p[0] ** 2 - 1.3)) + (p[1] - 2) ** 2, [3, 0])
    assert run.params == approx([1.3**0.5, 2])


def test_a_cluster_converges_though_it_may_turn_freely():
    i, j = np.triu_indices(7, 1)

    def energy(p):
        attraction = jnp.sum((p[i] - p[j]) ** 2, 1) ** -3
        return 4 * jnp.sum(attraction**2 - attraction)

    for start in np.random.default_rng(0).uniform(-1, 1, (8, 7, 3)):
        assert "not unique" in jaxgd.minimize(energy, start).message


@pytest.mark.parametrize("features", [3, 50])
def test_a_softmax_is_flat_along_all_its_biases_together(features):
    random = np.random.default_rng(0)
    X, labels = random.normal(size=(200, features)), np.eye(3)[random.integers(0, 3, 200)]

    def cost(p):
        return jnp.sum(p["W"] ** 2) - jnp.sum(labels * jax.nn.log_softmax(X @ p["W"] + p["b"]))

    run = jaxgd.minimize(cost, {"W": np.zeros((features, 3)), "b": np.zeros(3)})
    assert run.message.endswith("direction in b[0], b[1], b[2].")


def test_a_model_that_jumps_is_told_so():
    message = refusal(lambda x, a, b, c: jnp.where(x < c, a, b), (T > 2.5) + DECAY / 100, [0, 1, 1])
    assert "jumps in c" in message


def test_a_peak_that_is_not_there_has_no_effect():
    def peak(x, a, centre, width, c):
        return a * jnp.exp(-(((x - centre) / width) ** 2)) + c

    assert "barely depends on centre, width" in refusal(peak, np.ones(30), [1, 2, 1, 0])


def test_a_model_that_overflows_to_zero_has_no_effect():
    def planck(wavelength, a, temperature):
        return a / wavelength**5 / jnp.expm1(0.014388 / (wavelength * temperature))

    x = np.linspace(3e-7, 2e-6, 60)
    assert "barely depends on temperature" in refusal(planck, planck(x, 1e-28, 5800), [1, 1], x)


def with_rule(factor):
    @jax.custom_jvp
    def falling(u):
        return jnp.exp(-u)

    falling.defjvp(lambda u, du: (falling(u[0]), -factor * falling(u[0]) * du[0]))
    return lambda x, a, k: a * falling(k * x)


@pytest.mark.parametrize("factor", [2, 1.1, -1])
def test_a_wrong_custom_rule_is_named(factor):
    message = refusal(with_rule(factor), DECAY, [1, 1])
    assert "gradient in k " in message
    assert "custom_jvp rule of falling" in message


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (with_rule(2), DECAY),
        (lambda x, a, k: a * jnp.exp(-k * x), (T == 0) - DECAY / 100),
        (lambda x, a, c: jnp.where(x < c, a, 0), DECAY),
    ],
)
def test_fit_many_refuses_what_fit_does(model, y):
    refusal(model, y, [1, 1])
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        assert not jaxgd.fit_many(model, T, np.stack([y, 2 * y]), [1, 1]).converged.any()


def test_a_right_custom_rule_changes_nothing():
    plain = jaxgd.fit(lambda x, a, k: a * jnp.exp(-k * x), T, DECAY, [1, 1])
    assert jaxgd.fit(with_rule(1), T, DECAY, [1, 1]).stderr == approx(plain.stderr)


def test_a_surrogate_gradient_runs_and_says_what_it_reached():
    run = quietly(lambda p: (p - 1) ** 2 + jax.lax.stop_gradient(p) ** 2, 0)
    assert (run.params, run.converged) == (approx(1), False)  # the minimum is at 1/2
    assert "stop_gradient, at test_doubts.py" in run.message
    assert "that gradient vanishes" in run.message


@pytest.mark.parametrize(
    ("cost", "x", "is_clear"),
    [
        (lambda p: jnp.cosh(p - 1), 1 + 1e-8, True),
        (lambda p: jnp.cosh(p - 1), 1 + 1e-4, False),
        (lambda p: (p - 1) ** 3, 1 + 1e-8, False),
        (lambda p: 1 + jnp.exp(-p), 50, False),
        (lambda p: jnp.where(p < 0, p, 0) + p**2, 0, False),
    ],
)
def test_the_test_of_optimality_is_the_same_traced_or_not(cost, x, is_clear):
    problem = build_problem(cost, x)

    def test(x):
        return assess(problem.objective, x, x - 1, 1).is_clear

    with np.errstate(all="ignore"):
        assert test(problem.start) == jax.jit(test)(problem.start) == is_clear
