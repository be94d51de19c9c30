"""The default method beside SciPy, and `argmin` beside optimistix. Repeat calls."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxgd
from benchmarks.problems import logistic, poisson, rosenbrock, suite, weibull, wood
from benchmarks.timing import best, compare, mean_ratio, report

DENSE = 500  # parameters; beyond it SciPy's BFGS would take minutes
PATIENCE = 3  # seconds that a peer gets


def scipy_solver(problem, method):
    """`solve(enough)`, on a jitted value and gradient. It gives the cost that it reached."""
    both, args = jax.jit(jax.value_and_grad(problem.cost)), jax.device_put(problem.args)

    def function(x):
        value, gradient = both(x, *args)
        return float(value), np.asarray(gradient)

    def solve(enough):
        deadline = time.monotonic() + PATIENCE

        def watch(intermediate_result):
            if time.monotonic() > deadline or intermediate_result.fun <= enough:
                raise StopIteration

        options = {"gtol": 0, "maxiter": 10**5}
        options |= {"ftol": 0, "maxfun": 10**6} if method == "L-BFGS-B" else {}
        settings = {"bounds": problem.bounds, "callback": watch, "options": options}
        with np.errstate(all="ignore"):
            return scipy.optimize.minimize(
                function, problem.start, jac=True, method=method, **settings
            ).fun

    return solve


def optimistix_solve(cost, start, args, max_steps=2000):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(
        lambda p, args: cost(p, *args), solver, start, args, max_steps=max_steps, throw=False
    )


def main():
    ratios = [ratio for problem in suite() for ratio in time_to_accuracy(problem)]
    mean_ratio("Problems that take SciPy over 10 ms", ratios, 2)
    inside_jit()


def time_to_accuracy(problem):
    """SciPy is stopped once the cost has twelve digits, so the parameters about six."""

    def ours():
        return jaxgd.minimize(problem.cost, problem.start, problem.args, bounds=problem.bounds)

    least = ours().cost if problem.least is None else problem.least
    enough, times = least + (1e-12 * abs(least) or 1e-12), {}
    is_dense = problem.bounds is None and problem.start.size <= DENSE
    for method in ("L-BFGS-B", "BFGS")[: 1 + is_dense]:
        solve = functools.partial(scipy_solver(problem, method), enough)
        if solve() <= enough:
            (times[f"SciPy {method}"],) = best(solve, seconds=0.3)
    (own,), work = best(ours, seconds=0.3), f"{problem.name}, {problem.start.size:,}"
    if not times:
        print(f"  {work:<44}{own * 1e3:>10.2f} ms  SciPy does not get there")
        return []
    peer = min(times, key=times.get)
    ratio = report(work, peer, own, times[peer])
    return [ratio] if times[peer] > 0.01 else []


def inside_jit():
    random = np.random.default_rng(1)
    features = random.normal(size=(1000, 100, 4))
    labels = (random.random((1000, 100)) < 1 / (1 + np.exp(-features.sum(2) / 2))).astype(float)
    counts = random.poisson(np.exp(features[..., :2].sum(2) / 2)).astype(float)
    shifts = random.uniform(-0.2, 0.2, (1000, 4))
    cases = {
        "Rosenbrock": (lambda p, s: rosenbrock(p - s[:2]), [-1.2, 1.0], (shifts,)),
        "Wood": (lambda p, s: wood(p - s), [-3.0, -1, -3, -1], (shifts,)),
        "logistic": (logistic, np.zeros(5), (features, labels)),
        "Poisson": (poisson, np.zeros(3), (features[..., :2], counts)),
        "Weibull": (
            lambda p, x: weibull(jnp.exp(p), x),
            [0.0, 0],
            (random.weibull(2, (1000, 50)),),
        ),
    }
    for wrap, title in (
        (lambda f: f, "tiny argmin under jit"),
        (jax.vmap, "argmin vmapped over 1,000"),
    ):
        ratios = []
        for name, (cost, start, args) in cases.items():
            start, args = (
                jnp.array(start),
                [jnp.array(a if wrap is jax.vmap else a[0]) for a in args],
            )
            ours = jax.jit(wrap(lambda *a, c=cost, s=start: jaxgd.argmin(c, s, a)))
            theirs = jax.jit(wrap(lambda *a, c=cost, s=start: optimistix_solve(c, s, a).value))
            assert np.isfinite(ours(*args)).all()
            sides = (lambda f=f, a=args: f(*a) for f in (ours, theirs))
            ratios.append(compare(f"{title}: {name}", "optimistix BFGS", *sides))
        mean_ratio(title, ratios, 2)
