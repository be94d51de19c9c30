"""The work that a GPU is for, beside JAX peers on the same card. Both start with data on it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks.descent import descend, scan
from benchmarks.peers import START, line, line_data, models, vmapped_optimistix
from benchmarks.timing import best, compare, mean_ratio, report


def main():
    if jax.default_backend() != "gpu":
        print("  JAX has no GPU here.")
        return
    data = jax.device_put(line_data())
    sides = descend(line, START, data), scan(line, START, data, steps=10_000)
    compare("A, 100,000 steps", "optax scan, scaled", *sides, 10, 10)

    host = line_data(10**8)
    data = jax.device_put(host)
    theirs = scan(line, START, data, steps=200)
    for source, where in ((data, ""), (host, ", from the host")):
        ours = descend(line, START, source)
        compare(f"A on 1e8 rows{where}", "optax scan, scaled", ours, theirs, 100, 500)
    del host, data, theirs, ours
    many_fits()


def many_fits(count=10**6, points=64):
    x, ratios = np.linspace(0, 5, points), []
    noise = 0.1 * jax.random.normal(jax.random.key(0), (count, points))
    for model, truth, start in models(jnp):
        ys = model(x, *truth) + noise
        host, peer = np.asarray(ys), vmapped_optimistix(model, x, start)
        fit = functools.partial(jaxgd.fit_many, model, x, start=start)
        np.testing.assert_allclose(fit(ys).params[:1000], peer(ys)[:1000], 1e-3, 1e-4)
        sides = functools.partial(fit, ys), functools.partial(fit, host)
        ours, from_host, theirs = best(*sides, functools.partial(peer, ys))
        ratios.append(report(f"a million fits: {model.__name__}", "optimistix", ours, theirs))
        report("  from the host", "optimistix", from_host, theirs)
    mean_ratio("a million fits", ratios, 3)
