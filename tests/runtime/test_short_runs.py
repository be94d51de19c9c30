"""Short work compiles nothing, long work moves to the compiler, and the two agree."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from pytest import approx

import jaxgd
from jaxgd.program.program import trace
from jaxgd.runtime import budget
from jaxgd.runtime.interpreter import Interpreter

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's work is compiled")
T = np.linspace(0, 4, 123)
Y = 3 * np.exp(-1.3 * T) + np.random.default_rng(0).normal(0, 0.05, 123)


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def misfit(p, t, y):
    return jnp.sum((decay(t, *p) - y) ** 2)


def test_small_work_and_all_that_follows_it_compiles_nothing(compiles):
    run = jaxgd.minimize(misfit, [1, 1], (T, Y))
    fit = jaxgd.fit(decay, T, Y, {"height": 1, "rate": 1})
    assert run.params == approx(list(fit.params.values()))
    fit.predict([1, 2]), fit.prediction_band(T), fit.derive(lambda p: 1 / p["rate"])
    jaxgd.uncertainty(jaxgd.minimize(lambda m, y: jnp.sum((y - m) ** 2) / 2, 0, (Y,)))
    jaxgd.regress(T, Y), jaxgd.check_gradient(misfit, [1, 1], (T, Y))
    jaxgd.grid_search(misfit, [range(20), range(20)], (T, Y))
    jaxgd.multistart(misfit, [[1, 1], [2, 2]], (T, Y))
    jaxgd.sweep(misfit, [1, 1], (T, Y), learning_rates=[1e-3, 1e-4], steps=50)
    assert not compiles


def test_a_run_that_grows_long_is_compiled_midway_and_keeps_its_steps(compiles, monkeypatch):
    def descend():
        return jaxgd.minimize(misfit, [1, 1], (T[:77], Y[:77]), method=jaxgd.gradient_descent(2e-4))

    moved = descend()
    assert compiles
    monkeypatch.setattr(budget, "forced", True)
    direct = descend()
    assert (moved.status, moved.steps) == (direct.status, direct.steps)
    assert moved.history.params == approx(direct.history.params, rel=1e-12)


def test_a_run_that_keeps_being_repeated_is_compiled(compiles):
    for repeats in range(1000):  # noqa: B007
        run = jaxgd.minimize(misfit, [1, 1], (T[:55], Y[:55]))
        if compiles:
            break
    assert 20 < repeats < 200
    assert run.converged


def test_a_long_python_loop_is_not_compiled(compiles):
    def cost(rate):
        u = 1.0
        for _ in range(200):
            u -= rate * u / 200
        return (u - 0.5) ** 2

    assert jaxgd.minimize(cost, 1).params == approx(200 * (1 - 0.5 ** (1 / 200)))
    assert not compiles


def halvings(p, n):
    """p / 2**k, for the k halvings that take n to 1 or less."""
    return lax.while_loop(lambda c: c[1] > 1, lambda c: (c[0] / 2, c[1] / 2), (p, n))[0]


def test_a_short_while_loop_is_not_compiled_and_each_lane_stops_by_itself(compiles):
    def cost(p, n):
        return jnp.sum((jax.vmap(halvings, (None, 0))(p, n) - 1) ** 2)

    shares = np.array([1, 1 / 2, 1 / 8])
    best = jaxgd.minimize(cost, 0, (np.array([1.0, 2, 8]),)).params
    assert best == approx(shares.sum() / (shares @ shares))
    assert not compiles


def test_a_while_loop_that_goes_on_for_long_is_compiled(compiles):
    def cost(p):
        return (lax.while_loop(lambda total: total < 10**7, lambda total: total + 1, p) - 1e7) ** 2

    assert jaxgd.grid_search(cost, [0.25, 1, 1.5]).costs.tolist() == [1 / 16, 0, 1 / 4]
    assert compiles


def test_a_factorisation_is_compiled_by_itself_and_serves_other_costs(compiles):
    def cost(p, scale):
        return jnp.sum((jnp.linalg.cholesky(jnp.diag(p)) - scale * np.diag([1.0, 2.0])) ** 2)

    assert jaxgd.minimize(cost, [1, 1], (2.0,)).params == approx([4, 16])
    compiles.clear()
    assert jaxgd.minimize(lambda p: 2 * cost(p, 3), [1, 1]).params == approx([9, 36])
    assert not compiles


def test_a_mask_times_nan_is_zero_as_it_is_in_jax(either_way):
    def cost(p, y, present):
        return jnp.sum(present * (p - y)) ** 2

    y = jnp.array([1, np.nan, 3])
    assert cost(0.0, y, y == y) == 16
    assert jaxgd.minimize(cost, 0, (y, y == y)).params == approx(2)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "uint64"])
def test_a_cast_to_integers_saturates_as_it_does_in_jax(dtype):
    x = np.array([np.nan, np.inf, -np.inf, 2.0**63, -(2.0**63), 2.0**64, 255.5, -1.5, -0.5, 7.9])
    program, _, _ = trace(lambda x: x.astype(dtype), x)
    (found,) = Interpreter(program).bind()(x)
    assert (found.dtype, found.tolist()) == (dtype, jnp.asarray(x).astype(dtype).tolist())


INDEXING = [
    lambda m, i: m[i],
    lambda m, i: m[:, i],
    lambda m, i: m[i, 1:3, i[::-1]],
    lambda m, i: jnp.take(m, i, axis=2),
    lambda m, i: jnp.take_along_axis(m[:, :, 0], jnp.stack([i, i, i]), 1),
    lambda m, i: jax.vmap(lambda row, k: lax.dynamic_slice(row, (k, k), (2, 2)))(m, i[:3]),
    lambda m, i: m.at[i].add(m[0]),
    lambda m, i: lax.associative_scan(jnp.add, abs(jnp.exp(1j * m) / (i[0] + m * 2j) ** -2 + 1)),
    lambda m, i: lax.pad(m * i[0], 0.5, [(-1, 2, 0), (1, -2, 1), (-2, -1, 2)]),
    lambda m, i: m.at[:, i, 0].add(1.5, mode="clip"),
    lambda m, i: lax.dynamic_update_slice(m, m[:2, :2, :1] * 3, (i[0], i[1], i[2])),
    lambda m, i: jnp.sort(m * i[0], 1) + jnp.argmax(m, 1)[:, None] + i[0] // i[1] + i[2] % i[3],
    lambda m, i: jnp.einsum("abc,adc->bad", m, m[::-1]).cumsum(2) + lax.div(i, i[::-1]).sum(),
]


@pytest.mark.parametrize("function", INDEXING)
@given(st.lists(st.integers(-7, 7), min_size=4, max_size=4))
def test_numpy_gives_what_jax_gives_at_any_index(function, indices):
    def with_gradient(m, i):
        return function(m, i), jax.grad(lambda m: jnp.nansum(jnp.sin(function(m, i))))(m)

    arguments = np.random.default_rng(0).normal(size=(3, 4, 5)), np.array(indices)
    program, constants, _ = trace(with_gradient, *arguments, keep_rules=False)
    found = Interpreter(program).bind()(*arguments, *constants)
    for ours, theirs in zip(found, program(*arguments, *constants)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12)


FORKING = """
import multiprocessing, jax.numpy as jnp, numpy as np, optax, jaxgd

def solve(method):
    cost, method = lambda p, x: jnp.cosh(p - x).mean(), method and optax.sgd(0.5)
    try:
        return round(jaxgd.minimize(cost, 0, (np.full(50_000, 2.0),), method=method).params, 4)
    except jaxgd.JaxgdError as error:
        return "spawn" in str(error)

solve(None)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(solve, [None, True]).get(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_forked_worker_gets_its_answer_or_is_told_to_spawn():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.stdout.strip() == "[2.0, True]", done.stderr
