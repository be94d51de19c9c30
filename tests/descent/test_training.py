"""Momentum, random costs, auxiliary outputs, validation scores, and when a run arrived."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd
from jaxgd import gradient_descent
from tests.worked import START, line


@pytest.mark.parametrize("bend", [jnp.square, jnp.cosh])
def test_momentum_follows_the_textbook_rule(either_way, bend):
    def cost(p):
        return jnp.sum(bend(p - 1) * jnp.array([1, 3]))

    x, velocity, path = np.array([0.0, 2.0]), 0, []
    for _ in range(30):
        path.append(x)
        velocity = 0.8 * velocity + np.asarray(jax.grad(cost)(x))
        x = x - 0.05 * velocity
    run = jaxgd.minimize(cost, [0, 2], method=gradient_descent(0.05, momentum=0.8), steps=10)
    assert jaxgd.resume(run, steps=20).history.params == approx(np.array(path), rel=1e-12)
    assert run.path == ("quadratic" if bend is jnp.square else "plain")


@pytest.mark.parametrize(("rate", "momentum"), [(0.1, 1), (0.1, -0.1), (0.1, "0.9"), (None, 0.9)])
def test_senseless_momentum_is_refused(rate, momentum):
    with pytest.raises(jaxgd.JaxgdError, match="momentum"):
        gradient_descent(rate, momentum=momentum)


def test_converged_at_is_the_first_step_within_six_digits():
    # The distance to 1 halves at each step, and 2**-20 is the first below 1e-6.
    run = jaxgd.minimize(lambda p: (p - 1) ** 2, 0, method=gradient_descent(0.25), steps=100)
    assert run.converged_at == 20
    assert (
        jaxgd.minimize(
            lambda p: (p - 1) ** 2, 0, method=gradient_descent(0.25), steps=19
        ).converged_at
        is None
    )


def test_a_run_that_swings_through_the_minimum_has_not_arrived(a):
    exact = np.polyfit(*a, 1)[::-1]
    run = jaxgd.minimize(line, START, a, method=gradient_descent(5e-4, momentum=0.99))
    errors = np.abs(np.column_stack(list(run.history.params.values())) / exact - 1).max(1)
    assert run.converged_at == np.flatnonzero(errors > 1e-6)[-1] + 1 < run.steps


def noisy(p, centre, key):
    return (p - centre - jax.random.normal(key)) ** 2


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_step_gets_a_fresh_key_that_resume_keeps(make_key):
    def run(seed, steps):  # at this rate, each step lands on its own draw
        options = {"method": gradient_descent(0.5), "steps": steps, "key": make_key(seed)}
        return jaxgd.minimize(noisy, 0, (3.0,), **options)

    draws = run(0, 2000).history.params[1:] - 3
    assert (draws.mean(), draws.std()) == approx((0, 1), abs=0.1)
    assert len(set(draws)) == len(draws)
    resumed = jaxgd.resume(pickle.loads(pickle.dumps(run(0, 700))), steps=1300)
    assert resumed.history.params[1:] - 3 == approx(draws, rel=1e-12)
    assert not np.allclose(run(1, 2000).history.params[1:] - 3, draws)


def test_a_random_cost_is_never_called_converged():
    run = jaxgd.minimize(noisy, 0, (3.0,), key=jax.random.key(0))
    assert run.params == approx(3, abs=0.1)
    assert (run.converged, run.status) == (False, "completed")
    assert "random" in run.message
    with pytest.raises(jaxgd.InputError, match="line search"):
        jaxgd.minimize(noisy, 0, (3.0,), key=jax.random.key(0), method=jaxgd.newton())
    assert jaxgd.minimize(lambda p, key: (p - 1) ** 2, 0, key=jax.random.key(0)).converged


@pytest.mark.parametrize("method", [None, gradient_descent(0.1), optax.adam(0.1)])
def test_aux_is_recorded_beside_the_parameters(method):
    def cost(p):
        return jnp.cosh(p - 1), {"twice": 2 * p, "above": p > 0.5, "pair": jnp.array([p, 1])}

    run = jaxgd.resume(jaxgd.minimize(cost, 0, method=method, has_aux=True, steps=3), steps=77)
    assert list(run.aux) == ["twice", "above", "pair"]
    assert run.aux["twice"] == 2 * run.params
    assert run.history.aux["twice"].tolist() == (2 * run.history.params).tolist()
    assert run.history.aux["above"].tolist() == (run.history.params > 0.5).tolist()
    assert run.history.aux["pair"].shape == (80, 2)
    json.dumps(run.to_dict(), allow_nan=False)


def test_aux_sees_the_batch_and_the_key_of_its_own_step():
    def cost(p, x, key):
        value = jnp.mean((p - x - jax.random.normal(key)) ** 2)
        return value, value

    options = {"has_aux": True, "key": jax.random.key(1), "steps": 30}
    for size in (None, 4):
        run = jaxgd.minimize(cost, 0, (np.arange(20.0),), batch_size=size, **options)
        assert run.history.aux == approx(run.history.cost)


def test_a_cost_without_aux_is_told_so():
    with pytest.raises(jaxgd.CostError, match="pair"):
        jaxgd.minimize(lambda p: p**2, 1, has_aux=True)


def bowl(p):
    return jnp.sum(jnp.cosh(p - 1))


def test_without_history_a_run_is_as_small_as_its_parameters():
    options = {"method": gradient_descent(1e-3), "history": False}
    run = jaxgd.resume(jaxgd.minimize(bowl, np.zeros(1000), steps=2000, **options), steps=1000)
    assert len(pickle.dumps(run)) < 6 * run.params.nbytes
    assert run.history.cost.size == 0
    whole = jaxgd.minimize(bowl, np.zeros(1000), method=gradient_descent(1e-3), steps=3000)
    assert run.params == approx(whole.params)


@pytest.mark.parametrize(("steps", "taken"), [(None, 100), (90, 90)])
def test_no_improvement_returns_the_parameters_that_scored_best(either_way, steps, taken):
    # p = 1 - 0.99**step passes 0.5 at step 69.
    rule = jaxgd.no_improvement(lambda p: abs(p - 0.5), every=10, patience=3)
    options = {"method": gradient_descent(0.01), "steps": steps, "stop": rule}
    for _ in range(2):  # the rule remembers nothing of an earlier run
        run = jaxgd.minimize(lambda p: (p - 1) ** 2 / 2, 0, **options)
        assert (run.params, run.cost) == approx((1 - 0.99**70, 0.99**140 / 2))
        assert run.steps == taken
        assert "step 70" in run.message


def test_a_sweep_is_a_frame_with_a_row_for_each_rate():
    frame = jaxgd.sweep(
        lambda p: p["a"] ** 2, {"a": 8}, learning_rates=[0.25, 0.5], steps=2
    ).to_frame()
    assert frame["a"].to_dict() == {0.25: 2, 0.5: 0}
    assert frame["converged"].tolist() == [False, True]
