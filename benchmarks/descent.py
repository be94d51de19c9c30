"""Plain descent and grids, repeat calls."""

import jax
import jax.numpy as jnp
import numba
import numpy as np

import jaxgd
from benchmarks.peers import RATE, START, STEPS, line, line_data, optax_scan
from benchmarks.timing import compare


@numba.njit(fastmath=True)
def numba_loop(x, y, steps):
    b0, b1, history = 1.0, 1.0, np.empty((steps, 3))
    for step in range(steps):
        squares = errors = moments = 0.0
        for i in range(len(x)):
            error = b0 + b1 * x[i] - y[i]
            squares, errors, moments = squares + error**2, errors + error, moments + error * x[i]
        history[step] = squares / (2 * len(x)), b0, b1
        b0, b1 = b0 - RATE * errors / len(x), b1 - RATE * moments / len(x)
    return history


def descend(cost, start, data, rate=RATE, steps=STEPS):
    method = jaxgd.gradient_descent(rate)
    return lambda: jaxgd.minimize(cost, start, data, method=method, steps=steps)


def scan(cost, start, data, rate=RATE, steps=STEPS):
    run, data = optax_scan(cost, steps), jax.device_put(data)
    return lambda: run(rate, start, *data)


def decay(p, x, y):
    return jnp.mean((p["b0"] * jnp.exp(-p["b1"] * x / 100) - y / 100) ** 2)


def rosenbrock(p):
    return (1 - p["b0"]) ** 2 + 100 * (p["b1"] - p["b0"] ** 2) ** 2


def main():
    data, large = line_data(), line_data(1_000_000)
    ours, target = descend(line, START, data), 10 if jax.__version_info__ < (0, 11) else 2
    compare("A, 100,000 steps", "optax scan", ours, scan(line, START, data), target)
    compare("A, 100,000 steps", "numba", ours, lambda: numba_loop(*data, STEPS))
    ours, work = descend(line, START, large), "A on a million rows"
    compare(work, "optax scan, 100 x 1,000", ours, scan(line, START, large, steps=100), 1000, 1000)
    compare(work, "numba, 100 steps x 1,000", ours, lambda: numba_loop(*large, 100), 100, 1000)
    for cost, start, args in ((decay, START, data), (rosenbrock, {"b0": -1.2, "b1": 1.0}, ())):
        sides = descend(cost, start, args), scan(cost, start, args)
        compare(f"{cost.__name__}, 100,000 steps", "optax scan", *sides, 1 / 1.15)

    rates = np.geomspace(1e-5, 6e-4, 64)
    many = jax.jit(jax.vmap(optax_scan(line, STEPS), (0, None, None, None)))
    compare(
        "A, sweep of 64 rates",
        "optax scan, vmapped",
        lambda: jaxgd.sweep(line, START, data, learning_rates=rates, steps=STEPS),
        lambda: many(rates, START, *data),
        5,
        seconds=5,  # the system takes very uneven times to map its 150 MB
    )
    grids(data)


def grids(data):
    x, y = data
    axis = np.arange(-100.0, 100)
    vectorised = np.vectorize(lambda b0, b1: np.mean((b0 + b1 * x - y) ** 2) / 2)
    compare(
        "A, 200 x 200 grid",
        "np.vectorize",
        lambda: jaxgd.grid_search(line, {"b0": axis, "b1": axis}, data),
        lambda: vectorised(axis[:, None], axis),
        100,
    )

    data, axis = line_data(10_000), np.linspace(-100, 100, 2000)
    for cost, rows, target in ((line, 2000, 20), (decay, 20, None)):

        @jax.jit
        def in_blocks(b0s, x, y, cost=cost):
            def row(b0):
                return jax.lax.map(lambda b1: cost({"b0": b0, "b1": b1}, x, y), axis, batch_size=50)

            return jax.lax.map(row, b0s)

        compare(
            f"{cost.__name__}, {rows:,} x 2,000 grid on 10,000 rows",
            "vmap in blocks, scaled",
            lambda c=cost, n=rows: jaxgd.grid_search(c, {"b0": axis[:n], "b1": axis}, data),
            lambda f=in_blocks: f(axis[:10], *data),
            target,
            rows / 10,
        )
