"""Fits beside SciPy, lmfit and optimistix, repeat calls, on several models."""

import functools

import jax.numpy as jnp
import lmfit
import numpy as np
from scipy.optimize import curve_fit

import jaxgd
from benchmarks.peers import models, vmapped_optimistix
from benchmarks.timing import compare, mean_ratio


def main():
    random, ratios = np.random.default_rng(0), {}

    def row(work, peer, target, *sides, scale=1):
        ratio = compare(f"{work}: {model.__name__}", peer, *sides, scale=scale)
        ratios.setdefault((f"{work} beside {peer}", target), []).append(ratio)

    for (model, truth, start), (plain, _, _) in zip(models(jnp), models(np)):

        def data(*shape, plain=plain, truth=truth):
            x = np.linspace(0, 5, shape[-1])
            return x, plain(x, *truth) + 0.1 * random.normal(size=shape)

        for work, points, target in (("a million points", 10**6, 3), ("100 points", 100, None)):
            x, y = data(points)
            ours = functools.partial(jaxgd.fit, model, x, y, start)
            np.testing.assert_allclose(ours().params, curve_fit(plain, x, y, start)[0], 1e-4)
            row(work, "curve_fit", target, ours, functools.partial(curve_fit, plain, x, y, start))
        wrapped = lmfit.Model(plain)
        params = wrapped.make_params(**dict(zip(wrapped.param_names, start)))
        row("100 points", "lmfit", 1, ours, functools.partial(wrapped.fit, y, params, x=x))

        x, ys = data(10_000, 64)
        ours = functools.partial(jaxgd.fit_many, model, x, ys, start)

        def loop(x=x, ys=ys, plain=plain, start=start):
            return [curve_fit(plain, x, y, start) for y in ys[:1000]]

        row("10,000 fits", "curve_fit loop, scaled", 15, ours, loop, scale=10)
        theirs = functools.partial(vmapped_optimistix(model, x, start), jnp.array(ys))
        row("10,000 fits", "optimistix, vmapped", 3, ours, theirs)
    for (work, target), values in ratios.items():
        mean_ratio(work, values, target)
