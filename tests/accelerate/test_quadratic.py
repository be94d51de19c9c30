import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd.problem.problem import build_problem
from tests.worked import textbook_descent

X = np.linspace(-1, 1, 6)
LINEAR = [
    lambda v: 2 * v - X,
    lambda v: v[::-1] / 3,
    lambda v: jnp.cumsum(v),
    lambda v: v - v.mean(),
    lambda v: np.outer(X, X) @ v,
    lambda v: jnp.where(X > 0, v, -v),
    lambda v: v[np.array([0, 0, 1, 5, 4, 3])],
    lambda v: jnp.polyval(v, X),
    lambda v: v.at[0].add(v[1]),
]
SQUARES = [lambda v: v**2, lambda v: v**2.0, jnp.square, lambda v: v * v[::-1]]
# Each is the identity near the start, or nearly, so no sampling could tell it from one.
ALMOST = [
    lambda v: v + 1e-30 * v**2,
    lambda v: jnp.where(v > 1e9, 0, v),
    lambda v: jnp.minimum(v, 1e9),
    lambda v: jnp.abs(v + 1e3) - 1e3,
    lambda v: v + 0 * jnp.sin(v),
    lambda v: v / (1 + 1e-30 * v),
    lambda v: v.astype(jnp.float32).astype(float),
    lambda v: v[(jnp.arange(6) + 1e-9 * v).round().astype(int)],
    jax.lax.stop_gradient,
    jax.custom_jvp(lambda v: v),
    lambda v: jax.lax.fori_loop(0, 3, lambda _, u: u + 1e-30 * u * u, v),
]
ALMOST[-2].defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))


def degree_of(stages):
    def cost(v):
        for stage in stages:
            v = stage(v)
        return v.sum()

    return build_problem(cost, np.zeros(6)).objective.traits.degree


@given(st.lists(st.sampled_from(LINEAR), max_size=4), st.sampled_from(SQUARES))
def test_generated_quadratic_costs_are_proved(linear, square):
    assert degree_of([*linear, square]) == 2


@pytest.mark.parametrize("almost", ALMOST)
@given(st.lists(st.sampled_from(LINEAR), max_size=3), st.sampled_from(SQUARES), st.integers(0, 3))
def test_generated_costs_that_are_only_nearly_quadratic_are_not(almost, linear, square, where):
    assert degree_of([*linear[:where], almost, *linear[where:], square]) > 2


@given(st.integers(0, 10**6), st.sampled_from(["regular", "singular", "exact", "far"]))
def test_the_reduced_steps_are_those_of_the_textbook(seed, kind):
    random = np.random.default_rng(seed)
    features, start = random.normal(size=(30, 3)), random.normal(size=3)
    if kind == "singular":
        features[:, 2] = 2 * features[:, 0]
    y = features @ [1, 2, 3] + (kind != "exact") * random.normal(size=30)
    start *= 1e8 if kind == "far" else 1
    run = jaxgd.minimize(
        lambda p, m, y: jnp.mean((m @ p - y) ** 2) / 2,
        start,
        (features, y),
        method=jaxgd.gradient_descent(0.1),
        steps=1000,
    )
    path = textbook_descent(lambda p: features.T @ (features @ p - y) / 30, start, 0.1, 1000)
    costs = np.mean((path @ features.T - y) ** 2, 1) / 2
    assert run.path == "quadratic"
    assert run.history.params == approx(path[:-1], rel=1e-9, abs=1e-13 * np.abs(start).max())
    assert run.history.cost == approx(costs[:-1], rel=1e-6, abs=1e-20)


def test_costs_far_from_the_origin_keep_their_digits():
    x, y = 1.7e9 + np.arange(8), 4 + 0.3 * np.arange(8)

    def cost(p):
        return jnp.mean((p[0] + p[1] * x - y) ** 2) / 2

    run = jaxgd.minimize(cost, [1, 1], method=jaxgd.gradient_descent(3e-19), steps=20)
    assert run.history.cost[-1] == approx(float(cost(run.history.params[-1])), rel=1e-9)
    surface = jaxgd.grid_search(cost, [[-509_999_996, 0], [0.3, 1]])
    assert surface.cost == approx(0, abs=1e-12)
