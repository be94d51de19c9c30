"""First calls, each in a new process that has done its imports and started JAX; then repeats."""

import gc
import multiprocessing
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxgd
from benchmarks import everyday
from benchmarks.cliffs import CLIFFS
from benchmarks.peers import RATE, START, STEPS, line, line_data, numpy_loop, optax_scan
from benchmarks.timing import mean_ratio, once, report

REPEATS = 200
PATIENCE = 40  # seconds; a side that takes longer is stopped, and counts as this


def with_jaxgd(name):
    function, start, data, is_fit = everyday.case(name, jnp)
    if is_fit:
        return lambda: jaxgd.fit(function, *data, start).params
    return lambda: jaxgd.minimize(function, start, data).params


def with_scipy(name):
    function, start, data, is_fit = everyday.case(name, np)
    if is_fit:
        return lambda: scipy.optimize.curve_fit(function, *data, start)[0]
    return lambda: scipy.optimize.minimize(function, start, data).x


def with_optimistix(name):
    import optimistix as optx

    function, start, data, is_fit = everyday.case(name, jnp)
    solve, solver = optx.minimise, optx.BFGS(1e-8, 1e-8)
    if is_fit:
        solve, solver = optx.least_squares, optx.LevenbergMarquardt(1e-8, 1e-8)

    def target(p, data):
        return function(data[0], *p) - data[1] if is_fit else function(p, *data)

    return lambda: solve(target, solver, np.array(start, float), data, throw=False).value


def cliff_with_jaxgd(name):
    make, size = CLIFFS[name]
    problem = make(size)
    return lambda: jaxgd.minimize(*problem)


def cliff_with_scipy(name):
    make, size = CLIFFS[name]
    cost, start, data = make(size)

    def solve():
        x, unravel = ravel_pytree(start)
        both = jax.jit(jax.value_and_grad(lambda x, *data: cost(unravel(x), *data)))
        return scipy.optimize.minimize(both, x, jax.device_put(data), "L-BFGS-B", jac=True).x

    return solve


def on_a_line(side):
    x, y = line_data()
    method = jaxgd.gradient_descent(RATE)
    return {
        "jaxgd": lambda: jaxgd.minimize(line, START, (x, y), method=method, steps=STEPS),
        "optax": lambda: optax_scan(line, STEPS)(RATE, START, x, y),
        "numpy": lambda: numpy_loop(x, y, STEPS),
    }[side]


def lengths(side):
    ours = side == "jaxgd"
    model, start, (x, y), _ = everyday.case("absorption", jnp if ours else np)
    fit = jaxgd.fit if ours else scipy.optimize.curve_fit
    return lambda: [fit(model, x[:n], y[:n], start) for n in range(100, 120)]


def first(prepare, name):
    call = prepare(name)
    jax.devices()
    gc.collect()  # or a sweep of what the imports left would fall on either side by chance
    return once(call)


def in_new_process(prepare, name, tries=1):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        try:
            return min(pool.apply_async(first, (prepare, name)).get(PATIENCE) for _ in range(tries))
        except multiprocessing.TimeoutError:
            return PATIENCE


def importing(module):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return time.perf_counter() - start


def main():
    firsts, repeats = [], []
    for name in everyday.NAMES:
        times = in_new_process(with_jaxgd, name), in_new_process(with_optimistix, name)
        firsts.append(report(f"{name}, first call", "optimistix", *times))
        calls = with_jaxgd(name), with_scipy(name)
        np.testing.assert_allclose(*(call() for call in calls), rtol=1e-3, atol=1e-4)
        times = np.min([[once(call) for call in calls] for _ in range(REPEATS)], axis=0)
        repeats.append(report(f"{name}, best of {REPEATS} repeats", "SciPy", *times))
    mean_ratio("first calls", firsts, 5)
    mean_ratio("repeats of fits", repeats[:6], None)
    mean_ratio("repeats of costs", repeats[6:], None)
    mean_ratio("repeats", repeats, 1)

    times = in_new_process(lengths, "jaxgd"), in_new_process(lengths, "scipy")
    report("20 fits, each of another length", "a curve_fit loop", *times, 0.01)
    ours = in_new_process(on_a_line, "jaxgd", 3)
    report("A, first call", "optax scan", ours, in_new_process(on_a_line, "optax", 3), 1)
    report("A, first call", "NumPy loop", ours, in_new_process(on_a_line, "numpy"), 2)
    for name in CLIFFS:
        times = (in_new_process(side, name, 1) for side in (cliff_with_jaxgd, cliff_with_scipy))
        report(name, "SciPy, jitted gradient", *times, 0.5)
    times = (min(importing(module) for _ in range(3)) for module in ("jaxgd", "jax"))
    report("import jaxgd", "import jax", *times)
