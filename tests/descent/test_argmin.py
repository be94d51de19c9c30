import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd
from tests.worked import EXACT_A, START, line


def test_it_works_under_jit_and_vmap(a):
    x, y = a
    solve = jax.jit(jax.vmap(lambda y: jaxgd.argmin(line, START, (x, y))))
    assert solve(np.stack([y, 2 * y]))["b0"] == approx(EXACT_A["b0"] * np.array([1, 2]))


def test_on_values_it_compiles_nothing_and_keeps_to_a_step_budget(compiles):
    best, info = jaxgd.argmin(lambda p: jnp.cosh(p - 3), 0, max_steps=1, full_output=True)
    assert not compiles
    assert (bool(info.converged), int(info.steps)) == (False, 1)
    assert info.cost == approx(np.cosh(best - 3))
    assert info.cost < np.cosh(3)


def test_doubtful_points_get_the_same_verdicts_under_a_trace():
    def cost(p, weights):
        x, y = p
        terms = [(x * y - 1) ** 2, x**3 + y**2, x**4 + y**2, (y - x**2) * (y - 3 * x**2) + x**6]
        return weights @ jnp.stack(terms)

    lowest = jax.vmap(lambda w: cost(jaxgd.argmin(cost, [0, 0], (w,)), w))(np.eye(4))
    assert np.asarray(lowest) == approx([0, np.nan, 0, -4 / 27], nan_ok=True)


def test_a_kink_is_found_under_a_trace():
    median = jax.jit(lambda y: jaxgd.argmin(lambda p: jnp.sum(jnp.abs(p - y)), 0))
    assert median(np.array([1.0, 2, 7])) == approx(2)


def test_gradients_with_respect_to_args_are_those_of_least_squares(a):
    x, y = a
    gradient = jax.grad(lambda y: jaxgd.argmin(line, START, (x, y))["b1"])(y)
    assert gradient == approx((x - x.mean()) / np.sum((x - x.mean()) ** 2))


@pytest.mark.parametrize("size", [2, 200])
def test_gradients_reach_closed_over_values(size):
    def total(k):  # each entry is log k
        return jaxgd.argmin(lambda p: jnp.sum(jnp.exp(p) - k * p), np.zeros(size)).mean()

    assert jax.value_and_grad(total)(4.0) == approx((np.log(4), 1 / 4))


def test_second_derivatives_pass_through():
    assert jax.hessian(lambda k: jaxgd.argmin(lambda p: jnp.exp(p) - k * p, 0))(4.0) == approx(
        -1 / 16
    )


def test_a_parameter_held_by_a_bound_has_no_derivative():
    def solve(target):
        return jaxgd.argmin(lambda p: jnp.sum((p - target) ** 2), [1, 1], bounds=(0, None))

    assert jax.jacrev(solve)(jnp.array([-1.0, 2.0])) == approx(np.diag([0, 1]))


def test_a_failure_is_nan_and_spoils_no_other_solve():
    solve = jax.vmap(lambda k: jaxgd.argmin(lambda p: jnp.exp(p) - k * p, 0))
    assert solve(jnp.array([1.0, -1.0, 0.0, np.nan, np.e])) == approx(
        [0, np.nan, np.nan, np.nan, 1], nan_ok=True, abs=1e-9
    )


def test_flat_valleys_are_minima():
    assert jnp.prod(jaxgd.argmin(lambda p: (p[0] * p[1] - 1) ** 2, [0, 0])) == approx(1)


@pytest.mark.parametrize("method", [jaxgd.gradient_descent(0.1), optax.sgd(0.1), jaxgd.lbfgs()])
def test_other_methods_converge_or_give_nan(method):
    def cost(p):
        return jnp.cosh(p - 3)

    assert jaxgd.argmin(cost, 1, method=method) == approx(3)
    assert np.isnan(jaxgd.argmin(cost, 1, method=method, max_steps=1))


def test_a_kink_has_a_minimiser_but_no_derivative():
    def median(y):
        return jaxgd.argmin(lambda p: jnp.sum(jnp.abs(p - y)), 0)

    value, gradient = jax.value_and_grad(median)(jnp.array([1.0, 2.0, 7.0]))
    assert value == approx(2)
    assert np.isnan(gradient).all()
    assert 2 <= median(jnp.array([1.0, 2.0, 3.0, 7.0])) <= 3


@pytest.mark.parametrize("cost", [lambda p: p**3, lambda p: -(p**4)])
def test_a_start_with_no_curvature_is_not_taken_for_a_minimum(cost):
    assert np.isnan(jaxgd.argmin(cost, 0))


def test_one_parameter_on_a_plateau_fails_the_solve():
    counts = np.array([0, 3.4, 2])
    assert np.isnan(jaxgd.argmin(lambda p: jnp.sum(jnp.exp(p) - counts * p), np.zeros(3))).all()


def test_derivatives_are_right_for_many_badly_scaled_parameters():
    units = np.logspace(-3, 3, 200)

    def mean(a):
        return jnp.mean(jaxgd.argmin(lambda p: jnp.sum((p / units - a) ** 2), units * 0) / units)

    assert jax.grad(mean)(1.0) == approx(1)


def test_it_nests_inside_another_minimisation():
    def outer(k):
        return (jaxgd.argmin(lambda p: jnp.exp(p) - k * p, 0) - 1) ** 2

    assert jaxgd.minimize(outer, 2).params == approx(np.e)


def test_nested_vmaps_and_their_gradients_match_the_closed_form():
    def log_mean(x):
        return jaxgd.argmin(lambda p, x: jnp.mean(jnp.exp(p) - x * p), 0.0, (x,))

    x = np.random.default_rng(0).uniform(1, 2, (2, 3, 50))
    nested = jax.vmap(jax.vmap(log_mean))
    total, slopes = jax.jit(jax.value_and_grad(lambda x: nested(x).sum()))(x)
    assert total == approx(np.log(x.mean(2)).sum())
    assert np.asarray(slopes) == approx(np.ones_like(x) / x.sum(2, keepdims=True))


@pytest.mark.parametrize("constant", [0, 1])
def test_a_flat_minimum_at_zero_is_found_and_an_inflection_there_is_not(constant):
    def cost(p, power):
        return (p[0] - p[1]) ** 2 + (p[0] + p[1]) ** power + (p[2] - 1) ** 2 + constant

    found = jaxgd.argmin(lambda p: cost(p, 4), [3, 1, 0])
    assert np.asarray(found) == approx([0, 0, 1], abs=1e-6)
    for power in (3, 5):
        assert np.isnan(jaxgd.argmin(lambda p, n=power: cost(p, n), [3, 1, 0])).all()
