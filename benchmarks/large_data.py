"""Descent on costs that are not quadratic, beside optax in a jitted scan, repeat calls.

Both sides start with their data on the device.
"""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.descent import descend, scan
from benchmarks.timing import compare, mean_ratio

STEPS = {100: 100_000, 10_000: 2000, 1_000_000: 100}


def exponential(p, x, y):
    return jnp.mean((p[0] * jnp.exp(-p[1] * x) - y) ** 2)


def peak(p, x, y):
    return jnp.mean((p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3] - y) ** 2)


def huber(p, x, y):
    error = jnp.abs(p[0] + p[1] * x - y)
    return jnp.mean(jnp.where(error < 0.3, error**2 / 2, 0.3 * (error - 0.15)))


def poisson(p, x, y):
    return jnp.mean(jnp.exp(p[0] + p[1] * x) - y * (p[0] + p[1] * x))


def logistic(p, features, y):
    return jnp.mean(jnp.logaddexp(0, features @ p) - y * (features @ p)) + 1e-3 * p @ p


def cases(rows):
    random = np.random.default_rng(0)
    x, y = random.random((2, rows))
    for cost, size in ((exponential, 2), (peak, 4), (huber, 2), (poisson, 2)):
        yield cost, np.full(size, 0.5), (x, y)
    yield logistic, np.zeros(8), (random.normal(size=(rows, 8)), y.round())


def main():
    for rows, steps in STEPS.items():
        ratios = []
        for cost, start, data in cases(rows):
            sides = (
                side(cost, start, jax.device_put(data), 0.01, steps) for side in (descend, scan)
            )
            work, least = f"{cost.__name__}, {rows:,} rows, {steps:,} steps", 1 / 1.15
            ratios.append(compare(work, "optax scan", *sides, least if rows < 10**6 else None))
        mean_ratio(f"{rows:,} rows", ratios, 2 if rows == 10**6 else None)
