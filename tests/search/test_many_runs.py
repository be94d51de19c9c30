import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd
from tests.worked import START, line


@pytest.mark.parametrize("method", [jaxgd.gradient_descent, optax.sgd])
def test_a_sweep_gives_each_rate_its_own_run_in_order(a, method):
    rates = [5e-4, 1e-2, 1e-5]
    runs = jaxgd.sweep(line, START, a, learning_rates=rates, method=method, steps=10_000)
    assert [run.status for run in runs] == ["completed", "diverged", "completed"]
    assert [run.learning_rate for run in runs] == rates
    assert runs.best.params == approx({"b0": -38.628342663115, "b1": 1.791150333040155})
    alone = jaxgd.minimize(line, START, a, method=method(1e-5), steps=10_010)
    assert jaxgd.resume(runs[2], steps=10).history.cost == approx(alone.history.cost, rel=1e-12)


def test_each_run_of_a_sweep_stops_on_its_own_step():
    options = {"learning_rates": [0.25, 0.1], "stop": jaxgd.tolerance(1e-3)}
    runs = jaxgd.sweep(lambda p: 1 + p**2, 1, **options)
    assert [run.steps for run in runs] == [6, 15]
    assert [run.params for run in runs] == approx([0.5**6, 0.8**15])


def test_a_sweep_warns_when_every_rate_fails(a):
    with pytest.warns(jaxgd.ConvergenceWarning, match="largest stable rate"):
        jaxgd.sweep(line, START, a, learning_rates=[1, 0.1], steps=100)


def test_multistart_finds_the_four_minima_of_himmelblaus_function():
    def cost(p):
        return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2

    best = jaxgd.multistart(cost, [[0, 0]], samples=40, bounds=[(-5, 5)] * 2)
    expected = [[-3.779310, -3.283186], [-2.805118, 3.131312], [3, 2], [3.584428, -1.848126]]
    assert np.array(sorted(run.params.tolist() for run in best.minima)) == approx(
        np.array(expected), abs=2e-6
    )
    assert len(best.runs) == 41


def test_a_start_where_the_cost_is_nan_spoils_only_its_own_run():
    best = jaxgd.multistart(lambda p: p - jnp.log(p), [-1, 5, 0.1])
    assert best.params == approx(1)
    assert [run.status for run in best.runs] == ["not_finite", "converged", "converged"]
    assert len(best.minima) == 1


def test_runs_that_need_a_second_method_get_it():
    y = np.array([[1, 2, 7], [0, 3, 4]]).T
    best = jaxgd.multistart(lambda p: jnp.sum(jnp.abs(p - y)), [[0, 0], [9, -9], [2, 3]])
    assert all(run.params == approx([2, 3]) for run in best.runs)


def test_minima_far_from_the_origin_stay_distinct():
    assert len(jaxgd.multistart(jnp.cos, 1e6 + np.array([3, 3.5, 10, 16])).minima) == 3


def test_starts_that_take_different_methods_reach_the_same_minimum():
    features = np.random.default_rng(0).normal(size=(8000, 40))
    y = features.sum(1)
    starts = [np.zeros(40), np.full(40, 1.01), np.full(40, 0.99)]
    best = jaxgd.multistart(lambda p: jnp.mean(jnp.log1p((features @ p - y) ** 2)), starts)
    assert {run.method.endswith("Newton") for run in best.runs} == {True, False}
    assert np.array([run.params for run in best.runs]) == approx(np.ones((3, 40)))


def test_multistart_tells_apart_minima_that_a_constraint_separates(either_way):
    """The chord between the two is lower than either, but it is ruled out."""
    outside = jaxgd.at_least(lambda p: p**2, 1)
    best = jaxgd.multistart(lambda p: (p - 0.2) ** 2, [-3, -2, 2, 3], constraints=outside)
    assert [run.params for run in best.minima] == approx([1, -1])
    assert best.multipliers[0] == approx(0.8)  # the slope of (sqrt(limit) - 0.2)²
