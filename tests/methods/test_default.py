import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from pytest import approx

import jaxgd
from benchmarks import problems
from tests.worked import rosenbrock

RANDOM = np.random.default_rng(3)
FEATURES = RANDOM.normal(1, 1, (200, 4))
Y = FEATURES @ [2, 0, -1, 0.02] + RANDOM.standard_t(3, 200)
KNOWN = [problem for problem in problems.suite() if problem.least is not None]


@pytest.mark.parametrize("problem", KNOWN, ids=lambda p: f"{p.name} {p.start.size}")
def test_classic_problems_are_solved_in_any_units_of_cost(problem):
    for factor in (1.0, 1e-8, 1e8):
        run = jaxgd.minimize(lambda p, k: k * problem.cost(p), problem.start, (factor,))
        assert run.converged
        assert run.cost / factor == approx(problem.least, abs=1e-10)


def test_regressions_on_unscaled_features_match_statsmodels():
    design = sm.add_constant(FEATURES * [1e-4, 1, 1e3, 1e6])
    counts = RANDOM.poisson(np.exp(FEATURES[:, 0] / 2))
    units = design.max(0)
    expected = sm.GLM(counts, design / units, sm.families.Poisson()).fit(tol=1e-13).params / units
    run = jaxgd.minimize(problems.poisson, np.zeros(5), (design[:, 1:], counts))
    assert run.params == approx(expected, rel=1e-6)
    assert (run.method, run.steps < 20) == ("Newton", True)


def test_many_badly_scaled_parameters_reach_six_digits():
    units = np.logspace(-4, 4, 3000)
    run = jaxgd.minimize(lambda p: jnp.sum(jnp.cosh(p / units - 1)), np.zeros(3000))
    assert run.converged
    assert run.params == approx(units, rel=2e-6)


def test_a_step_that_lands_on_nan_is_shortened():
    assert jaxgd.minimize(lambda p: p - jnp.log(p), 100).params == approx(1)


@pytest.mark.parametrize("start", [[1, 0], [0, 0]])
def test_saddles_are_left(start):
    run = jaxgd.minimize(lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4, start)
    assert np.abs(run.params) == approx([0, 0.5**0.5], abs=1e-7)


@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_kinked_regression_matches_a_linear_program(quantile):
    def cost(p):
        error = Y - FEATURES @ p
        return jnp.sum(jnp.where(error > 0, quantile, quantile - 1) * error)

    prices = np.concatenate([np.zeros(4), np.full(200, quantile), np.full(200, 1 - quantile)])
    matrix = np.hstack([FEATURES, np.eye(200), -np.eye(200)])
    bounds = [(None, None)] * 4 + [(0, None)] * 400
    expected = scipy.optimize.linprog(prices, A_eq=matrix, b_eq=Y, bounds=bounds).x[:4]
    run = jaxgd.minimize(cost, np.zeros(4))
    assert run.converged
    assert "kink" in run.message
    assert run.params == approx(expected, rel=1e-5)


def test_a_lasso_on_orthogonal_features_is_soft_thresholding():
    target = np.linspace(-2, 2, 20) + 0.03
    run = jaxgd.minimize(lambda p: jnp.sum((p - target) ** 2 / 2 + jnp.abs(p)), np.zeros(20))
    assert run.converged
    assert run.params == approx(np.sign(target) * np.maximum(np.abs(target) - 1, 0), abs=1e-7)


def test_a_minimax_line_does_not_stop_at_the_first_tie():
    x, y = np.array([0, 1, 2]), np.array([0, 1, 4])
    run = jaxgd.minimize(lambda p: jnp.max(jnp.abs(p[0] + p[1] * x - y)), [0, 0])
    assert run.params == approx([-0.5, 2])


@pytest.mark.parametrize("size", [40, 300])
def test_bounded_least_squares_matches_nnls(size):
    matrix, y = RANDOM.normal(size=(2 * size, size)), RANDOM.normal(size=2 * size)
    run = jaxgd.minimize(problems.least_squares, np.ones(size), (matrix, y), bounds=(0, None))
    assert run.converged
    assert run.params == approx(scipy.optimize.nnls(matrix, y)[0], rel=1e-5, abs=1e-9)


def test_costs_that_support_only_one_mode_of_autodiff():
    def forward_only(p):
        return jax.lax.while_loop(
            lambda c: c[0] < 1, lambda c: (c[0] + 1, rosenbrock(p)), (0, 0.0)
        )[1]

    reverse_only = jax.custom_vjp(lambda p: rosenbrock(p))
    reverse_only.defvjp(lambda p: (reverse_only(p), p), lambda p, g: (g * jax.grad(rosenbrock)(p),))

    def outside_jax(p):
        return jax.pure_callback(scipy.optimize.rosen, jax.ShapeDtypeStruct((), float), p)

    for cost in (forward_only, reverse_only):
        assert jaxgd.minimize(cost, [-1.2, 1]).params == approx([1, 1])
    with pytest.raises(jaxgd.CostError, match="custom_vjp"):
        jaxgd.minimize(outside_jax, [-1.2, 1])


@pytest.mark.parametrize("factor", [1e-8, 1.0, 1e8])
def test_gradient_descent_finds_its_own_rate(factor):
    method = jaxgd.gradient_descent()
    run = jaxgd.minimize(lambda p, k: k * rosenbrock(p), [-1.2, 1], (factor,), method=method)
    assert run.params == approx([1, 1], rel=2e-6)


@pytest.mark.parametrize("size", [4, 60, 300])
def test_a_lasso_meets_its_optimality_conditions(size):
    random = np.random.default_rng(size)
    matrix = random.normal(size=(400, size))
    y = matrix[:, 4:9].sum(1) + random.normal(size=400)
    run = jaxgd.minimize(
        lambda p: jnp.mean((matrix @ p - y) ** 2) / 2 + 0.1 * jnp.abs(p).sum(), np.zeros(size)
    )
    pull, active = matrix.T @ (y - matrix @ run.params) / 400, np.abs(run.params) > 1e-9
    assert pull[active] == approx(0.1 * np.sign(run.params[active]))
    assert np.all(np.abs(pull[~active]) <= 0.1)


def test_a_start_on_every_kink_at_once_is_left():
    run = jaxgd.minimize(lambda p: jnp.sum((p - 1) ** 2) + 10 * jnp.abs(jnp.diff(p)).sum(), [0] * 5)
    assert run.params == approx(np.ones(5))


def test_a_cost_outside_jax_runs_on_a_gradient_given_by_hand():
    def outside(function, shape):
        return lambda p: jax.pure_callback(
            function, jax.ShapeDtypeStruct(shape, float), p, vmap_method="sequential"
        )

    cost = outside(lambda p: scipy.optimize.rosen(np.asarray(p)), ())
    gradient = outside(lambda p: scipy.optimize.rosen_der(np.asarray(p)), (2,))
    assert jaxgd.minimize(cost, [-1.2, 1], gradient=gradient).params == approx([1, 1])


@pytest.mark.parametrize(("rows", "columns"), [(6000, 50), (1500, 160)])
def test_on_much_data_one_hessian_is_enough(rows, columns):
    random = np.random.default_rng(0)
    standard = random.normal(size=(rows, columns))
    features = (standard + 1) * np.logspace(0, 3, columns)
    counts = random.poisson(np.exp(standard[:, :3].sum(1) / 4))
    run = jaxgd.minimize(
        lambda p: jnp.mean(jnp.exp(features @ p) - counts * (features @ p)), np.zeros(columns)
    )
    expected = sm.GLM(counts, features, sm.families.Poisson()).fit(tol=1e-13).params
    assert (run.converged, run.method.endswith("BFGS from the Hessian")) == (True, True)
    assert run.params == approx(expected, rel=1e-5)


def test_on_much_data_a_start_that_curves_down_goes_to_newton():
    features = np.random.default_rng(0).normal(size=(8000, 40))
    y = features.sum(1)

    def cost(p):
        return jnp.mean(jnp.log1p((features @ p - y) ** 2))

    run = jaxgd.minimize(cost, np.zeros(40))
    assert (run.converged, run.params) == (True, approx(np.ones(40)))
    assert jaxgd.argmin(cost, np.zeros(40)) == approx(np.ones(40))
