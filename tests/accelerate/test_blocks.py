import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from jaxgd.accelerate.door import accelerate
from jaxgd.accelerate.kernels import IS_OLD_XLA
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem

PROVED = {
    "mean plus penalty": lambda p, x, m, k: jnp.mean(jnp.exp(p[0] * x) - p[1] * x) + p @ p,
    "matrix": lambda p, x, m, k: jnp.mean(jnp.logaddexp(0, m @ p) - x * (m @ p)),
    "two passes": lambda p, x, m, k: jnp.var(jnp.sin(m @ p)) + jax.nn.logsumexp(p[0] * x),
    "labels": lambda p, x, m, k: jnp.sum(jnp.cosh(p[k] - x)),
    "own row": lambda p, x, m, k: jnp.take_along_axis(jnp.tanh(m * p), k[:, None], 1).sum(),
    "columns": lambda p, x, m, k: jnp.sum(jnp.tanh(p[0] * m[:, 0] + p[2] * m.T[1] - x[0])),
    "lagged": lambda p, x, m, k: jnp.mean((x[1:] - jnp.tanh(p[0] * x[:-1] + m[1:] @ p)) ** 2),
    "flattened": lambda p, x, m, k: jnp.mean(jnp.cosh(p[0] * m.ravel() + p[1])),
    "network": lambda p, x, m, k: jnp.sum(jax.nn.relu(m @ jnp.outer(p, p)) ** 2),
}
NOT_PROVED = {
    "neighbours": lambda p, x, m, k: jnp.sum(jnp.diff(jnp.sin(m @ p)) ** 2),
    "running sum": lambda p, x, m, k: jnp.mean(jnp.cumsum(jnp.sin(m @ p)) * x),
    "reversed": lambda p, x, m, k: jnp.mean(jnp.sin(m @ p)[::-1] * x),
    "rolled": lambda p, x, m, k: jnp.mean(jnp.roll(jnp.sin(m @ p), 1) * x),
    "scrambled": lambda p, x, m, k: jnp.mean(jnp.sin(m * p).reshape(3, -1) * x),
    "worst row": lambda p, x, m, k: jnp.max(jnp.sin(m @ p) * x),
    "sum under a root": lambda p, x, m, k: jnp.sqrt(jnp.mean(jnp.cos(m @ p) * x)),
    "other rows": lambda p, x, m, k: jnp.mean(jnp.sin(m @ p)[k] * x),
}


@pytest.mark.parametrize(
    ("name", "rows"), [(name, 70_001) for name in PROVED | NOT_PROVED] + [("matrix", 80_000)]
)
def test_blocks_run_only_where_proved_and_change_nothing(name, rows):
    random, cost = np.random.default_rng(0), (PROVED | NOT_PROVED)[name]
    args = random.random(rows), random.normal(size=(rows, 3)), random.integers(0, 3, rows)
    p = np.array([0.3, -0.2, 0.5])
    objective = accelerate(build_problem(cost, p, args).objective)
    if jax.default_backend() == "cpu":
        assert objective.path == ("blocks" if name in PROVED else "plain")
    expected = jax.jit(lambda *a: (*jax.value_and_grad(cost)(*a), jax.hessian(cost)(*a)))(p, *args)
    found = objective.compiled(lambda o, p: (*o.value_and_grad(p), o.derivatives(p)[2]), p)
    for ours, theirs in zip(found, expected):
        assert ours == approx(np.asarray(theirs), rel=1e-9, abs=1e-12)


def test_grids_and_sweeps_agree_with_numpy_on_many_rows(either_way):
    x = np.random.default_rng(0).random(70_001)

    def cost(p, x):
        return jnp.mean(jnp.cosh(p - x))

    axis = np.linspace(0, 1, 37)
    surface = jaxgd.grid_search(cost, axis, (x,))
    assert surface.costs == approx(np.cosh(axis[:, None] - x).mean(1), rel=1e-12)
    runs = jaxgd.sweep(cost, 0, (x,), learning_rates=[0.1, 0.5], steps=1)
    assert [run.params for run in runs] == approx(np.sinh(x).mean() * np.array([0.1, 0.5]))


@pytest.mark.parametrize("rows", [2049, 3500])
def test_constants_in_a_cost_on_many_rows_do_no_harm(rows, either_way):
    x = np.linspace(-1, 3, rows)
    run = jaxgd.minimize(lambda p: jnp.mean(jnp.log1p((p - x) ** 2.0)), 0.8)
    assert run.params == approx(1)


SPREAD = {
    "sums": lambda p, x, m: jnp.mean((p[0] * jnp.exp(-p[1] * x) + p[2] - x) ** 2),
    "extremes": lambda p, x, m: (
        jax.nn.logsumexp(p[0] * x) * jax.lax.stop_gradient(jnp.exp(x * p[1]).min())
        + (x * 9).astype(int).max()
    ),
    "counts": lambda p, x, m: jnp.sum(jnp.tanh(p[0] * x)) / jnp.sum(x > 0.5),
    "matrix": lambda p, x, m: jnp.mean(jnp.exp(m @ p) - x * (m @ p)),
}


@pytest.mark.parametrize("name", SPREAD)
@pytest.mark.parametrize(("cores", "rows"), [(1, 70_016), (4, 70_002), (64, 300_003)])
def test_the_number_of_cores_changes_nothing(monkeypatch, name, cores, rows):
    monkeypatch.setattr("jaxgd.accelerate.blocks.cores", lambda: cores)
    random, p = np.random.default_rng(0), np.array([0.3, -0.2, 0.5])
    args = random.random(rows), random.normal(size=(rows, 3))
    found = accelerate(build_problem(SPREAD[name], p, args).objective).compiled(
        Objective.value_and_grad, p
    )
    for ours, theirs in zip(found, jax.jit(jax.value_and_grad(SPREAD[name]))(p, *args)):
        assert ours == approx(np.asarray(theirs), rel=1e-11, abs=1e-14)


@pytest.mark.skipif(IS_OLD_XLA, reason="one thread takes all")
@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="threads are the CPU's")
def test_each_thread_gets_a_loop_of_its_own(monkeypatch):
    monkeypatch.setattr("jaxgd.accelerate.blocks.cores", lambda: 4)
    fast = accelerate(
        build_problem(lambda p, x: jnp.exp(p * x).sum(), 0, (np.ones(10**6),)).objective
    )
    code = jax.jit(Objective.value).lower(fast, np.zeros(1)).as_text()
    assert code.count("xla_cpu_small_call") == 4


def test_a_long_float32_sum_keeps_its_digits():
    x = np.random.default_rng(0).random(3_000_000, np.float32)
    surface = jaxgd.grid_search(lambda p: jnp.mean(jnp.exp(p * x)), np.ones(1, np.float32))
    assert surface.cost == approx(np.exp(x.astype(float)).mean(), rel=1e-6)
