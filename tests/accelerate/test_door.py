"""A rewrite that goes wrong changes no result, since the work is done again without it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd
from jaxgd.accelerate.door import accelerate
from jaxgd.accelerate.invariants import Hoisting
from jaxgd.accelerate.quadratic import Quadratic
from jaxgd.accelerate.tuning import Tuned
from jaxgd.problem.problem import build_problem
from jaxgd.runtime import cache

X = np.linspace(0, 1, 30)


def cost(p, x):
    return jnp.mean(jnp.cosh(p - x))


CALLS = {
    "default": lambda: jaxgd.minimize(cost, 2, (X,)),
    "many rows": lambda: jaxgd.minimize(cost, 2, (np.resize(X, 300_000),)),
    "descent": lambda: jaxgd.minimize(cost, 2, (X,), method=jaxgd.gradient_descent(0.1), steps=9),
    "batches": lambda: jaxgd.minimize(cost, 2, (X,), method=optax.sgd(0.1), steps=9, batch_size=5),
    "sweep": lambda: jaxgd.sweep(cost, 2, (X,), learning_rates=[0.1, 0.2], steps=9)[1],
    "grid": lambda: jaxgd.grid_search(cost, [0, 0.5, 1, 2], (np.resize(X, 3000),)),
    "quadratic": lambda: jaxgd.minimize(
        lambda p: p**2, 2, method=jaxgd.gradient_descent(0.1), steps=9
    ),
}


@pytest.fixture
def faulty(monkeypatch):
    """Rewrites that see the parameters half a unit off. Gives the calls that reached them."""
    reached, reduction = [], Quadratic.value_and_grad

    def evaluate(self, objective, function, x, *rest):
        reached.append(function)
        return function(x + 0.5, *rest)

    def reduced(self, x):
        reached.append(self)
        return reduction(self, x + 0.5)

    for kind in (Tuned, Hoisting):
        monkeypatch.setattr(kind, "evaluate", evaluate, raising=False)
    monkeypatch.setattr(Quadratic, "value_and_grad", reduced)
    monkeypatch.setattr("jaxgd.runtime.budget.forced", False)
    cache._jitted.cache_clear()
    yield reached
    cache._jitted.cache_clear()


@pytest.mark.parametrize("name", CALLS)
def test_a_faulty_rewrite_changes_no_result(name, faulty, monkeypatch):
    found = CALLS[name]()
    assert faulty
    faulty.clear()
    monkeypatch.setenv("JAXGD_ACCELERATE", "0")
    expected = CALLS[name]()
    assert not faulty
    assert (found.params, found.cost, found.path) == (expected.params, expected.cost, "plain")
    if name != "grid":
        assert found.history.cost.tolist() == expected.history.cost.tolist()


def test_a_faulty_rewrite_is_caught_when_the_steps_are_taken_from_python(faulty, monkeypatch):
    monkeypatch.setattr("jaxgd.runtime.budget.forced", None)
    monkeypatch.setattr("jaxgd.runtime.run.LARGEST", 1000)  # so that evaluations are compiled
    problem = cost, 2, (np.resize(X, 9000),)
    found = jaxgd.minimize(*problem, steps=1)
    assert faulty
    monkeypatch.setenv("JAXGD_ACCELERATE", "0")
    assert found.params == jaxgd.minimize(*problem, steps=1).params


def test_a_faulty_rewrite_changes_no_fit_and_no_argmin(faulty):
    def model(x, k):
        return jnp.exp(-k * x)

    y = np.exp(-1.5 * X)
    assert jaxgd.fit(model, X, y, {"k": 1}).params["k"] == approx(1.5)
    assert jaxgd.fit_many(model, X, [y, y], {"k": 1}).params["k"] == approx([1.5, 1.5])
    assert jaxgd.argmin(cost, 2, (X,)) == approx(0.5)
    assert faulty


def test_a_jax_newer_than_any_tested_gets_nothing_that_leans_on_xla(monkeypatch):
    monkeypatch.setattr("jaxgd.accelerate.door.NEWEST_TESTED", (0, 1))
    fast = accelerate(build_problem(cost, 0, (np.ones(5000),)).objective)
    assert (type(fast.evaluator), fast.evaluator.options) == (Hoisting, ())
