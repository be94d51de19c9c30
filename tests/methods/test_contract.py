"""Every method is held to the same promises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd

METHODS = {
    "default": None,
    "fixed rate": jaxgd.gradient_descent(0.1),
    "found rate": jaxgd.gradient_descent(),
    "newton": jaxgd.newton(),
    "bfgs": jaxgd.bfgs(),
    "lbfgs": jaxgd.lbfgs(),
    "momentum": optax.sgd(0.1, momentum=0.5),
    "schedule": optax.linear_schedule(0.2, 0.1, 10),
    "line search": optax.lbfgs(),
}
START = {"b": 2.0, "a": np.array([0.5, 0.5])}
pytestmark = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def cost(p):
    return jnp.sum(jnp.cosh(p["a"] - jnp.array([1, -1]))) + (p["b"] - p["a"][0] - 2) ** 2


def test_it_reaches_the_minimum_and_records_the_way(method):
    run = jaxgd.minimize(cost, START, method=method)
    assert run.status == "converged"
    assert [run.params["b"], *run.params["a"]] == approx([3, 1, -1])
    assert run.history.params["a"].shape == (run.steps, 2)
    assert run.history.cost == approx(np.asarray(jax.vmap(cost)(run.history.params)))


def test_it_takes_exactly_the_steps_asked_and_resumes_seamlessly(method):
    whole = jaxgd.minimize(cost, START, method=method, steps=300)
    resumed = jaxgd.resume(jaxgd.minimize(cost, START, method=method, steps=2), steps=298)
    assert whole.steps == resumed.steps == len(whole.history.cost) == 300
    assert whole.status == "completed"
    np.testing.assert_array_equal(resumed.history.cost, whole.history.cost)
    np.testing.assert_array_equal(resumed.params["a"], whole.params["a"])


def test_it_respects_bounds_and_never_evaluates_outside_them(method):
    seen = []

    def watched(p):
        jax.debug.callback(lambda a, b: seen.append([*np.asarray(a), float(b)]), p["a"], p["b"])
        return cost(p)

    bounds = {"a[1]": (0, None), "b": (3, 3)}
    run = jaxgd.minimize(watched, START, method=method, bounds=bounds)
    assert run.converged
    assert run.params["a"] == approx([1, 0])
    assert run.at_bounds == {"b": "fixed", "a[1]": "lower"}
    assert "a[1] is at its lower bound" in run.message
    assert np.min(seen, 0)[1] >= 0
    assert set(np.array(seen)[:, 2]) == {3}
