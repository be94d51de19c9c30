"""Fits beside SciPy, lmfit and optimistix, repeat calls, on several models."""

import functools

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
from scipy.optimize import curve_fit

import jaxgd
from benchmarks.timing import compare, mean_ratio


def models(xp):
    """Each model, written for NumPy or JAX, with its true parameters and a start."""

    def decay(x, height, rate, floor):
        return height * xp.exp(-rate * x) + floor

    def peak(x, height, centre, width, floor):
        return height * xp.exp(-(((x - centre) / width) ** 2) / 2) + floor

    def saturation(x, top, half):
        return top * x / (half + x)

    def ringing(x, height, rate, frequency, phase):
        return height * xp.exp(-rate * x) * xp.sin(frequency * x + phase)

    return [
        (decay, [3, 1.3, 0.5], [1.0, 1, 0]),
        (peak, [3, 2.2, 0.5, 0.5], [2.0, 2, 0.7, 0]),
        (saturation, [3, 0.7], [1.0, 1]),
        (ringing, [3, 0.4, 4, 0.5], [2.0, 0.3, 3.8, 0.3]),
    ]


def vmapped_optimistix(model, x, start):
    def one(y):
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        solution = optimistix.least_squares(
            lambda p, y: model(x, *p) - y, solver, jnp.array(start), y, throw=False
        )
        return solution.value

    return jax.jit(jax.vmap(one))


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
