"""Autodiff against formulas derived by hand, at generated points and along whole descents."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit

import jaxgd
from tests.worked import rosenbrock, textbook_descent

RANDOM = np.random.default_rng(0)
M, Y = RANDOM.normal(size=(40, 4)), RANDOM.random(40).round()
X = M[:, 0]
CASES = {
    "line": (
        2,
        lambda p: jnp.mean((p[0] + p[1] * X - Y) ** 2) / 2,
        lambda p: np.array([np.mean(p[0] + p[1] * X - Y), np.mean((p[0] + p[1] * X - Y) * X)]),
    ),
    "regression": (4, lambda p: jnp.mean((M @ p - Y) ** 2), lambda p: 2 * M.T @ (M @ p - Y) / 40),
    "ridge": (
        4,
        lambda p: jnp.sum((M @ p - Y) ** 2) + 3 * p @ p,
        lambda p: 2 * M.T @ (M @ p - Y) + 6 * p,
    ),
    "logistic": (
        4,
        lambda p: jnp.mean(jnp.logaddexp(0, M @ p) - Y * (M @ p)),
        lambda p: M.T @ (expit(M @ p) - Y) / 40,
    ),
    "rosenbrock": (
        2,
        rosenbrock,
        lambda p: (
            np.array([2 * (p[0] - 1), 0]) + 200 * (p[1] - p[0] ** 2) * np.array([-2 * p[0], 1])
        ),
    ),
}
pytestmark = pytest.mark.parametrize(("size", "cost", "by_hand"), CASES.values(), ids=CASES)


@given(st.lists(st.floats(-5, 5, allow_subnormal=False), min_size=4, max_size=4))
def test_at_generated_points(size, cost, by_hand, point):
    report = jaxgd.check_gradient(cost, point[:size], gradient=by_hand)
    expected = by_hand(np.array(point[:size]))
    assert report.ok, report
    assert report.autodiff == approx(expected, rel=1e-10, abs=1e-12)
    assert report.numeric == approx(expected, rel=1e-5, abs=1e-6)


def test_along_a_whole_descent(size, cost, by_hand):
    start = np.full(size, -0.5)
    run = jaxgd.minimize(cost, start, method=jaxgd.gradient_descent(1e-3), steps=2000)
    assert run.history.params == approx(
        textbook_descent(by_hand, start, 1e-3, 2000)[:-1], abs=1e-11
    )
