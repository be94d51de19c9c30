import numpy as np
import pytest
from pytest import approx

import jaxgd
from tests.worked import EXACT_A, START, data_b, line, line_gradient


def test_grid_of_problem_a(a):
    surface = jaxgd.grid_search(line, {"b0": range(-100, 100), "b1": range(-100, 100)}, args=a)
    assert surface.params == {"b0": -51, "b1": 2}
    assert surface.cost == approx(34.45332801792094, rel=1e-13)
    assert not surface.on_edge


@pytest.mark.parametrize(("gradient", "path"), [(None, "quadratic"), (line_gradient, "plain")])
def test_descent_of_problem_a(a, gradient, path):
    method = jaxgd.gradient_descent(5e-4)
    run = jaxgd.minimize(line, START, a, method=method, steps=100_000, gradient=gradient)
    assert (run.path, run.steps, run.status, run.converged) == (path, 100_000, "completed", True)
    expected = [466.5589370800655, 53.15241672928562, 33.94005530352218]
    assert run.history.cost[[0, 9_999, 99_999]] == approx(expected, rel=1e-12)
    midway = [run.history.params[name][10_000] for name in START]
    assert midway == approx([-38.628342663115, 1.791150333040155], rel=1e-12)
    assert run.params == approx({"b0": -49.919382992663195, "b1": 1.967734707680882}, rel=1e-12)


def test_the_default_method_solves_problem_a_in_a_handful_of_steps(a):
    run = jaxgd.minimize(line, START, a)
    assert run.params == approx(EXACT_A, rel=1e-8)
    assert run.steps <= 3


def test_problem_b_stops_when_the_cost_no_longer_falls():
    method, start = jaxgd.gradient_descent(1e-4), {"b0": 0, "b1": 0}
    run = jaxgd.minimize(line, start, data_b(), method=method, stop=jaxgd.cost_rises())
    assert run.params == approx({"b0": 0.70093, "b1": 0.603071}, abs=5e-5)
    assert run.cost == approx(12.9206341779, rel=1e-10)
    assert (run.status, run.converged) == ("stopped", False)
    assert np.all(np.diff(run.history.cost) < 0)


def test_problem_b_converges_under_the_default_limit():
    run = jaxgd.minimize(line, {"b0": 0, "b1": 0}, data_b(), method=jaxgd.gradient_descent(1e-4))
    assert run.status == "converged"
    assert run.steps >= 560_578
    assert run.params == approx({"b0": 0.70095994, "b1": 0.60307035}, rel=1e-6)
