import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd.accelerate.door import accelerate
from jaxgd.accelerate.kernels import IS_OLD_XLA
from jaxgd.descent import loop
from jaxgd.problem.problem import build_problem

ROWS = 77
DESCENT = jaxgd.gradient_descent(0.1)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these rewrites are for the CPU")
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
    found = accelerate(build_problem(cost, p, (m,)).objective).compiled(derivatives_in_a_loop, p)
    for ours, theirs in zip(found, expected):
        assert ours == approx(np.asarray(theirs), rel=1e-9, abs=1e-12)


def derivatives_in_a_loop(objective, x):
    return objective.for_loop().derivatives(x)


@pytest.mark.parametrize("stage", range(len(STAGES)))
def test_each_kind_of_operation_keeps_its_derivatives(stage):
    agrees_with_plain_jax([STAGES[stage]])


@settings(max_examples=2)
@given(st.lists(st.sampled_from(STAGES), min_size=2, max_size=2))
def test_generated_costs_keep_their_derivatives(stages):
    agrees_with_plain_jax(stages)


def tuned_program(cost, start, *args):
    """What the fast path computes for a value and a gradient, as text."""
    fast = accelerate(build_problem(cost, start, args).objective)
    return str(jax.make_jaxpr(lambda o, x: o.for_loop().value_and_grad(x))(fast, np.ravel(start)))


def tuned_value(cost, start, *args):
    fast = accelerate(build_problem(cost, start, args).objective)
    return fast.compiled(lambda o, x: o.for_loop().value(x), np.ravel(start))


@on_cpu
@pytest.mark.parametrize("length", [64, 100, 257, 1000, 2048])
def test_a_folded_sum_counts_each_term_once(length):
    problem = lambda p, x: jnp.sum(p * x), 1.0, np.arange(1.0, length + 1)
    assert " split[" in tuned_program(*problem)
    assert tuned_value(*problem) == length * (length + 1) / 2


@on_cpu
@pytest.mark.parametrize(
    "zero", [lambda: 0, lambda: jnp.zeros(2), lambda: jnp.pad(jnp.ones(1), 1)[0]]
)
def test_a_nan_that_the_cost_multiplies_by_zero_is_still_nan(zero):
    def cost(p, m):
        return jnp.sum(m @ p) + jnp.sum(zero() * jnp.sqrt(p[0]))

    problem = cost, [-1.0, 1.0], np.ones((20, 2))
    assert "dot_general" not in tuned_program(*problem)  # so it went by columns
    assert np.isnan(tuned_value(*problem))


@pytest.mark.parametrize(
    "sharp",
    [lambda s: (s > 1) * s, jnp.floor, jnp.sqrt, jnp.arccos, lambda s: s.astype(int) * s, jnp.sign],
)
def test_a_sum_that_feeds_a_sharp_function_keeps_its_order(sharp):
    def cost(p, m):
        return sharp(jnp.sum(m @ p)) + p[0]

    for rows in (100, 5000):
        text = tuned_program(cost, [0.1, 0.2], np.ones((rows, 2)))
        assert f"f64[{rows}] = dot_general" in text
        assert " split[" not in text


@on_cpu
@pytest.mark.skipif(IS_OLD_XLA, reason="XLA takes reciprocals by itself")
def test_a_quotient_goes_by_a_reciprocal_unless_it_feeds_a_sharp_function():
    x = np.arange(1.0, 21)
    for function, divides in ((jnp.tanh, False), (jnp.floor, True), (jnp.arccos, True)):
        problem = lambda p, x, f=function: jnp.sum(f(x / p) * p), 49.0, x
        assert ("f64[20] = div" in tuned_program(*problem)) == divides
        assert tuned_value(*problem) == approx(49 * float(function(x / 49).sum()), rel=1e-14)


def test_a_power_that_feeds_a_comparison_is_exact(either_way):
    k = np.arange(1.0, 41)
    assert jaxgd.grid_search(lambda p: jnp.sum(k**p >= k * k), [2]).cost == 40
    run = jaxgd.minimize(lambda p: p**2 + jnp.sum(k**p >= k * k), 2, method=DESCENT, steps=1)
    assert run.history.cost.tolist() == [44]


def test_a_quotient_at_the_edge_of_a_domain_stays_inside(either_way):
    t = np.arange(1.0, 51)
    expected = np.sqrt(1 - t / 50).sum()
    for top in (jnp.max, lambda t: 50):
        problem = lambda p, t, top=top: jnp.sum(p**2 * jnp.sqrt(1 - t / top(t))), 1, (t,)
        run = jaxgd.minimize(*problem, method=jaxgd.gradient_descent(1e-3), steps=1)
        assert run.history.cost == approx([expected])


def test_a_quotient_that_is_rounded_down_is_that_of_calling_the_cost(either_way):
    def cost(width, x):
        return jnp.floor(x / width).sum()

    x, widths = jnp.full(64, 49.0), [7.0, 49.0]
    assert jaxgd.grid_search(cost, widths, (x,)).costs.tolist() == [cost(w, x) for w in widths]


def test_an_arctangent_is_compiled_right(either_way):
    x = np.linspace(-5, 5, 50)
    fit = jaxgd.fit(lambda x, a, k: a * jnp.arctan(k * x), x, 2 * np.arctan(1.5 * x))
    assert fit.predict(x) == approx(2 * np.arctan(1.5 * x))


@on_cpu
def test_a_small_loop_becomes_one_kernel():
    fast = accelerate(build_problem(lambda p: jnp.cosh(p), 1.0).objective)
    state, count = DESCENT.init(fast, np.ones(1)), np.int32(4)
    lowered = jax.jit(loop.chunk, static_argnums=5).lower(fast, DESCENT, state, count, None, 4)
    assert "xla_cpu_small_call" in lowered.as_text()


@pytest.mark.parametrize("solve", [jaxgd.argmin, lambda *a: jaxgd.minimize(*a).params])
def test_data_that_the_compiler_finds_it_can_drop_does_no_harm(solve, either_way):
    def cost(p, x, flags):
        return jnp.mean(jnp.cosh(p - jnp.where(flags | True, x, 0)))

    x = np.array([1.0, 2.0, 3.0])
    assert solve(cost, 0.0, (x, x > 1)) == approx(2)


@pytest.mark.parametrize("rows", [20, 100, 5001])
@pytest.mark.parametrize("seed", range(2))
def test_the_gradient_of_a_maximum_finds_its_row_whatever_the_rounding(rows, seed):
    def cost(p, m):
        u = jnp.tanh(m) * p[2] + m * p[1] + p[0]
        return jnp.mean(jnp.tanh(u * u.max() + u.min() + u.max(1, keepdims=True)))

    p, m = np.array([0.3, -0.7, 0.5]), np.random.default_rng(seed).normal(size=(rows, 3))
    objective = build_problem(cost, p, (m,)).objective
    expected = np.asarray(jax.grad(cost)(p, m))  # not jitted, so not fused
    assert objective.derivatives(p)[1] == approx(expected, rel=1e-10)
    assert accelerate(objective).compiled(derivatives_in_a_loop, p)[1] == approx(
        expected, rel=1e-10
    )
