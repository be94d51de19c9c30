"""Constraints in `minimize`. Expected values are by hand, or from SciPy."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from pytest import approx

import jaxgd
from jaxgd import at_least, at_most, equal


def square(w):
    return w @ w


def on_a_disc(**options):
    """The lowest x + y with x² + y² <= r is -sqrt(2 r), whose slope at r = 2 is -1/2."""
    constraints = {"disc": at_most(square, 2), "slack": at_least(lambda w: w[0], -5)}
    return jaxgd.minimize(jnp.sum, [3.0, 0.5], constraints=constraints, **options)


def test_it_reports_each_constraint_by_name(either_way):
    run = on_a_disc()
    assert run.converged
    assert (run.params, run.cost) == (approx([-1, -1]), approx(-2))
    assert run.constraints == approx({"disc": 2, "slack": -1})
    assert run.multipliers == approx({"disc": -0.5, "slack": 0})
    assert run.binding == {"disc": True, "slack": False}
    assert run.violation < 1e-12
    assert run.history.cost == approx(run.history.params.sum(1))
    assert "disc" in repr(run)
    assert json.loads(json.dumps(run.to_dict()))["multipliers"]["slack"] == 0


def test_a_small_problem_compiles_nothing(compiles):
    cap = at_most(lambda w: jnp.exp(w).sum(), 3)
    run = jaxgd.minimize(lambda w: -w.sum(), [0, 1, 2], bounds=(-1, 9), constraints=cap)
    assert run.params == approx(np.zeros(3), abs=1e-9)
    assert not compiles


def test_a_run_resumes_as_if_it_had_never_stopped():
    whole, resumed = on_a_disc(), jaxgd.resume(on_a_disc(steps=3))
    np.testing.assert_array_equal(resumed.history.cost, whole.history.cost)


def test_a_pickled_run_keeps_its_constraints():
    run = jaxgd.minimize(square, [3, 0], constraints=equal(jnp.sum, 1), steps=1)
    assert jaxgd.resume(pickle.loads(pickle.dumps(run))).params == approx([0.5, 0.5])


@pytest.mark.parametrize("method", [jaxgd.newton(), jaxgd.bfgs(), jaxgd.lbfgs()], ids=str)
def test_the_adaptive_methods_honour_constraints(method):
    run = on_a_disc(method=method)
    assert (run.converged, run.params) == (True, approx([-1, -1]))


@pytest.mark.parametrize("method", [jaxgd.gradient_descent(0.1), optax.adam(0.1)])
def test_other_methods_refuse_them(method):
    with pytest.raises(jaxgd.InputError, match="cannot honour constraints"):
        on_a_disc(method=method)


@pytest.mark.parametrize(
    "constraint",
    [
        {"type": "ineq", "fun": lambda x, b: x[0] + 2 * x[1] - b, "args": (5,)},
        {"type": "eq", "fun": lambda x: float(np.dot([1, 2], x)) - 5},
        scipy.optimize.LinearConstraint([1, 2], 5, 7),
        scipy.optimize.LinearConstraint(scipy.sparse.csr_array([[1, 2], [1, 0]]), [5, 0]),
        scipy.optimize.NonlinearConstraint(lambda x: [x[0] + 2 * x[1], x[0]], [5, -9], np.inf),
        scipy.optimize.Bounds([1, 2], np.inf),
    ],
)
def test_scipys_forms_mean_what_they_do_there(constraint):
    run = jaxgd.minimize(square, [0, 0], constraints=constraint)
    assert (run.converged, run.params) == (True, approx([1, 2]))
