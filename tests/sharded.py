"""Checks that need several devices. `test_devices` runs each in processes of its own."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pytest import approx
from scipy.optimize import curve_fit

import jaxgd
from jaxgd.accelerate.door import accelerate
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import build_problem
from tests.accelerate.test_blocks import PROVED

T = np.linspace(0, 4, 400)
Y = 3 * np.exp(-1.3 * T) + np.random.default_rng(0).normal(0, 0.1, 400)


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def cost(p, t, y):
    return jnp.mean((decay(t, *p) - y) ** 2)


def line(p, t, y):
    return jnp.mean((p[0] * t + p[1] - y) ** 2)


def check_rows(t, y):
    tight = {"xtol": 1e-14, "ftol": 1e-14}
    params, covariance = curve_fit(lambda t, h, r: h * np.exp(-r * t), T, Y, **tight)
    run = jaxgd.minimize(cost, [1, 1], (t, y))
    assert run.params == approx(params)
    assert run.device == f"{jax.device_count()} x cpu"
    scaled = jaxgd.minimize(lambda p: cost(p, t / t.max(), y), [1, 1])
    assert scaled.params == approx(params * [1, T.max()])
    descent = jaxgd.minimize(line, [1, 1], (t, y), method=jaxgd.gradient_descent(0.1))
    assert descent.params == approx(np.polyfit(T, Y, 1), rel=2e-6)
    fit = jaxgd.fit(decay, t, y, [1, 1])
    assert fit.covariance == approx(covariance, rel=1e-5)
    assert not fit.residuals.sharding.is_fully_replicated
    robust, whole = (jaxgd.fit(decay, *data, [1, 1], loss="huber") for data in ((t, y), (T, Y)))
    assert (robust.params, robust.stderr) == (approx(whole.params), approx(whole.stderr))
    assert list(jaxgd.regress(t, y).params.values()) == approx(np.polyfit(T, Y, 1)[::-1])


def rows():
    for mesh in (Mesh(jax.devices(), ("rows",)), jax.make_mesh((4,), ("rows",))):
        t, y = jax.device_put((T, Y), NamedSharding(mesh, PartitionSpec("rows")))
        check_rows(t, y)
    objective = accelerate(build_problem(cost, [1, 1], jaxgd.shard_rows(T, Y)).objective)
    code = jax.jit(Objective.derivatives).lower(objective, np.ones(2)).compile().as_text()
    assert "all-reduce" in code
    assert "all-gather" not in code
    in_blocks()
    with pytest.raises(ValueError, match="399 rows for 4 devices"):
        jaxgd.shard_rows(T[1:])


def in_blocks(rows=4 * 2503):
    random, p = np.random.default_rng(0), np.array([0.3, -0.2, 0.5])
    args = random.random(rows), random.normal(size=(rows, 3)), random.integers(0, 3, rows)
    for name, cost in PROVED.items():
        objective = accelerate(build_problem(cost, p, jaxgd.shard_rows(*args)).objective)
        assert (objective.path == "blocks") != (name in ("lagged", "flattened"))
        compiled = jax.jit(Objective.derivatives).lower(objective, p).compile()
        assert "all-gather" not in compiled.as_text(), name
        expected = jax.jit(jax.hessian(cost))(p, *args)
        assert np.asarray(compiled(objective, p)[2]) == approx(np.asarray(expected), rel=1e-9), name
    t = np.linspace(0, 4, 40 * rows)
    fit = jaxgd.fit(decay, *jaxgd.shard_rows(t, 3 * np.exp(-1.3 * t)), [1, 1])
    assert fit.params == approx([3, 1.3])


def batches():
    axis = np.linspace(0.5, 3, 7)
    surface = jaxgd.grid_search(cost, [axis, axis], (T, Y))
    expected = np.mean((axis[:, None, None] * np.exp(-axis[:, None] * T) - Y) ** 2, 2)
    assert (surface.costs, surface.device) == (approx(expected), "4 x cpu")
    runs = jaxgd.sweep(lambda p: p**2, 1, learning_rates=[0.1, 0.2, 0.3, 0.4, 0.45], steps=3)
    assert [run.params for run in runs] == approx(np.array([0.8, 0.6, 0.4, 0.2, 0.1]) ** 3)
    fits = jaxgd.fit_many(decay, T, axis[:, None] * Y, [1, 1])
    one = jaxgd.fit(decay, T, Y, [1, 1], device=jax.devices()[2])
    assert (fits.params[:, 0], fits.device) == (approx(axis * one.params[0]), "4 x cpu")
    assert one.device == "cpu:2"
    y = jax.device_put(Y, jax.devices()[1])
    results = (
        jaxgd.fit(decay, T, y),
        jaxgd.fit(decay, T, y[:, None]),
        jaxgd.regress(T, y),
        jaxgd.fit_many(decay, T, y[None]),
    )
    assert [result.device for result in results] == ["cpu:1"] * 4
    assert jaxgd.minimize(cost, [1, 1], jax.device_put((T, Y), jax.devices()[3])).device == "cpu:3"


def join(port, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )
    return jaxgd.shard_rows(*(np.split(array, 2)[int(index)] for array in (T, Y)))


def two_processes(port, index):
    data = join(port, index)
    check_rows(*data)
    half = np.linspace(0, 1, 5000) + int(index)
    run = jaxgd.minimize(lambda p, x: jnp.cosh(p - x).sum(), 0, (jaxgd.shard_rows(half),))
    assert (run.path, run.params) == ("blocks", approx(1))
    endless = {"method": jaxgd.gradient_descent(1e-3), "steps": 10**9}
    timed = jaxgd.minimize(cost, [1, 1], data, **endless, stop=jaxgd.time_limit(0.5))
    # Only one process asks to stop, and both must.
    asked = jaxgd.minimize(
        cost, [1, 1], data, **endless, callback=lambda s: s.step == 9 and index == "1"
    )
    assert asked.steps == 9
    with pytest.raises(ValueError, match="same number of rows"):
        jaxgd.shard_rows(T[: 4 + 4 * int(index)])
    print("stopped at", timed.steps)


def one_dies(port, index):
    def die(snapshot):
        if index == "1":
            os._exit(1)

    endless = {"method": jaxgd.gradient_descent(1e-3), "steps": 10**9}
    jaxgd.minimize(cost, [1, 1], join(port, index), **endless, callback=die, every=100)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
