import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd.accelerate.blocks import Rows
from jaxgd.accelerate.door import accelerate
from jaxgd.accelerate.tuning import tuned
from jaxgd.problem.problem import build_problem

ROWS = 77
# Each takes a matrix with three columns to another.
STAGES = [
    lambda m, p: m * p + p[::-1],
    lambda m, p: jnp.tanh(m @ jnp.outer(p, p)),
    lambda m, p: jax.nn.softmax(m * p, axis=1),
    lambda m, p: m - m.mean(0) * p[-1],
    lambda m, p: jnp.concatenate([m[:, 1:], jnp.sin(m[:, :1] / p[1])], 1),
    lambda m, p: jnp.pad(m[:, ::2], ((0, 0), (1, 0)), constant_values=0.5),
    lambda m, p: jnp.stack([m[:, 0], jnp.logaddexp(0, m @ p), m.max(1)]).T,
    lambda m, p: jnp.einsum("ij,ik,k->ij", m, m, p) / 9,
    lambda m, p: (m**2 + 1) ** p[0] + jnp.log(1 + m**2),
    lambda m, p: jnp.where(m > 0.1, m * p, jnp.clip(m, -0.5, p[0])),
    lambda m, p: m + jnp.cumsum(m, 0) * p[np.array([2, 0, 0])] / ROWS,
    lambda m, p: jnp.roll(m, 1, 0) * jnp.arange(ROWS)[:, None] / ROWS + jnp.polyval(p, m),
    lambda m, p: m.T.reshape(3, 1, ROWS).squeeze(1).T * jnp.sort(p),
    lambda m, p: m @ jnp.tanh(m.T @ m / ROWS),
]


def agrees_with_plain_jax(stages):
    def cost(p, m):
        for stage in stages:
            m = stage(m, p)
        return jnp.mean(jnp.cos(m - p))

    p, m = np.array([0.3, -0.7, 0.5]), np.random.default_rng(0).normal(size=(ROWS, 3))
    expected = jax.jit(lambda *a: (*jax.value_and_grad(cost)(*a), jax.hessian(cost)(*a)))(p, m)
    found = accelerate(build_problem(cost, p, (m,)).objective).fetch(derivatives_in_a_loop, p)
    for ours, theirs in zip(found, expected):
        assert ours == approx(np.asarray(theirs), rel=1e-9, abs=1e-12)


def derivatives_in_a_loop(objective, x):
    return objective.for_loop().derivatives(x)


@pytest.mark.parametrize("stage", range(len(STAGES)))
def test_each_kind_of_operation_keeps_its_derivatives(stage):
    agrees_with_plain_jax([STAGES[stage]])


@given(st.lists(st.sampled_from(STAGES), min_size=2, max_size=2))
def test_generated_costs_keep_their_derivatives(stages):
    agrees_with_plain_jax(stages)


def run_tuned(function, *arrays):
    return np.asarray(jax.jit(lambda *a: tuned(function, a, Rows(0), {}))(*arrays))


SPECIAL = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, np.inf, np.nan]


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_logarithms_match_numpy_over_the_whole_range(name):
    random = np.random.default_rng(0)
    wide = 10 ** random.uniform(-300, 300, 1000)
    x = np.concatenate([SPECIAL, wide, -wide, random.uniform(-1, 3, 1000), 1 + wide[wide < 1]])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    # XLA's own log1p, which newer versions use, is off by up to 3e-14.
    np.testing.assert_allclose(run_tuned(getattr(jnp, name), x), expected, 5e-14)


def test_powers_match_numpy_at_every_sign_and_limit():
    base, exponent = (a.ravel() for a in np.meshgrid(SPECIAL, SPECIAL))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_tuned(jnp.power, base, exponent), base**exponent, 1e-14)


@pytest.mark.parametrize("length", [33, 63, 64, 100, 257, 1000, 4096])
def test_a_sum_of_any_length_counts_each_term_once(length):
    assert run_tuned(jnp.sum, np.arange(1.0, length + 1)) == length * (length + 1) / 2


def test_a_nan_that_the_cost_multiplies_by_zero_is_still_nan():
    surface = jaxgd.grid_search(lambda p: p + 0 * jnp.sqrt(p), [-1, 1])
    assert np.isnan(surface.costs).tolist() == [True, False]


def test_a_quotient_that_is_rounded_down_is_that_of_plain_jax():
    def cost(width, x):
        return jnp.floor(x / width).sum()

    x, widths = np.full(64, 49.0), np.array([7.0, 49.0])
    expected = jax.jit(jax.vmap(cost, (0, None)))(widths, x)
    assert jaxgd.grid_search(cost, widths, (x,)).costs.tolist() == expected.tolist()


@pytest.mark.parametrize("solve", [jaxgd.argmin, lambda *a: jaxgd.minimize(*a).params])
def test_data_that_the_compiler_finds_it_can_drop_does_no_harm(solve):
    def cost(p, x, flags):
        return jnp.mean(jnp.cosh(p - jnp.where(flags | True, x, 0)))

    x = np.array([1.0, 2.0, 3.0])
    assert solve(cost, 0.0, (x, x > 1)) == approx(2)


@pytest.mark.parametrize("rows", [20, 100, 5001])
@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_a_maximum_finds_its_row_whatever_the_rounding(rows, seed):
    def cost(p, m):
        u = jnp.tanh(m) * p[2] + m * p[1] + p[0]
        return jnp.mean(jnp.tanh(u * u.max() + u.min() + u.max(1, keepdims=True)))

    p, m = np.array([0.3, -0.7, 0.5]), np.random.default_rng(seed).normal(size=(rows, 3))
    found = accelerate(build_problem(cost, p, (m,)).objective).derivatives(p)[1]
    assert found == approx(np.asarray(jax.grad(cost)(p, m)), rel=1e-10)  # not jitted, so not fused
