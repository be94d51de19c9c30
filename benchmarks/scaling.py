"""Each public function at growing sizes: first call, repeat call and peak memory.

Each size runs in a new process. Memory is the rise in that process's peak over the two calls.
"""

import multiprocessing
import resource
import warnings

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.timing import once

ROWS = (100, 10_000, 1_000_000, 10_000_000)
START, DESCENT = {"top": 1.0, "half": 1.0}, {"method": jaxgd.gradient_descent(0.1)}


def model(x, top, half):
    return top * jnp.tanh(x / half)


def cost(p, x, y):
    return jnp.mean(jnp.sqrt(1 + (model(x, **p) - y) ** 2))


def chain(p):
    return jnp.sum(jnp.cosh(p - 1)) + jnp.sum(jnp.diff(p) ** 2)


def axes(cells):
    return dict.fromkeys(START, np.linspace(0.5, 3, round(cells**0.5)))


BY_ROWS = {
    "minimize": lambda x, y: jaxgd.minimize(cost, START, (x, y)),
    "minimize, 100 steps": lambda x, y: jaxgd.minimize(cost, START, (x, y), **DESCENT, steps=100),
    "argmin": lambda x, y: jaxgd.argmin(cost, START, (x, y)),
    "sweep, 4 x 25 steps": lambda x, y: jaxgd.sweep(
        cost, START, (x, y), learning_rates=[0.01, 0.03, 0.1, 0.3], steps=25
    ),
    "multistart, 4": lambda x, y: jaxgd.multistart(cost, [START] * 4, (x, y)),
    "grid_search, 100 cells": lambda x, y: jaxgd.grid_search(cost, axes(100), (x, y)),
    "check_gradient": lambda x, y: jaxgd.check_gradient(cost, START, (x, y)),
    "fit": lambda x, y: jaxgd.fit(model, x, y, START),
    "regress": jaxgd.regress,
    "fit_many, rows / 50": lambda x, y: jaxgd.fit_many(model, x[:50], y.reshape(-1, 50), START),
}
BY_COUNT = {
    "minimize, parameters": ((2, 100, 100_000), lambda n, *_: jaxgd.minimize(chain, np.zeros(n))),
    "argmin, parameters": ((2, 100, 100_000), lambda n, *_: jaxgd.argmin(chain, np.zeros(n))),
    "check_gradient, parameters": (
        (2, 100, 100_000),
        lambda n, *_: jaxgd.check_gradient(chain, np.zeros(n)),
    ),
    "minimize, steps": (
        (10**5, 10**6),
        lambda n, *data: jaxgd.minimize(cost, START, data, **DESCENT, steps=n),
    ),
    "grid_search, cells": ((10**6, 10**7), lambda n, *data: jaxgd.grid_search(cost, axes(n), data)),
}


def measure(name, size):
    warnings.simplefilter("ignore")
    x = np.resize(np.linspace(0, 5, 50), size if name in BY_ROWS else 100)
    y = np.random.default_rng(0).normal(0, 0.1, x.size)
    y.reshape(-1, 50)[:] += 2 * np.tanh(x[:50] / 1.5)
    jaxgd.minimize(chain, [0.0, 0.5, 0.0])  # loads the compiler

    def call():
        return BY_ROWS[name](x, y) if name in BY_ROWS else BY_COUNT[name][1](size, x, y)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first, repeat = once(call), once(call)
    return first, repeat, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main():
    sizes = dict.fromkeys(BY_ROWS, ROWS) | {name: job[0] for name, job in BY_COUNT.items()}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, counts in sizes.items():
            for size in counts:
                first, repeat, memory = pool.apply(measure, (name, size))
                times = f"first {first * 1e3:>7.0f} ms  repeat {repeat * 1e3:>9.1f} ms"
                print(f"  {name:<28}{size:>12,}  {times}  {memory:>6.0f} MB", flush=True)
