"""The default method beside SciPy and optimistix: what each solves, and how fast."""

import collections
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxgd
from benchmarks.problems import logistic, poisson, rosenbrock, suite, weibull, wood
from benchmarks.timing import best, compare, mean_ratio, report

DENSE = 500  # parameters; beyond it the peers' BFGS would take minutes
PATIENCE = 3  # seconds that a peer gets


def scipy_solver(problem, cost, method):
    """`solve(tolerance)`, on a jitted value and gradient."""
    both, args = jax.jit(jax.value_and_grad(cost)), jax.device_put(problem.args)

    def function(x):
        value, gradient = both(x, *args)
        return float(value), np.asarray(gradient)

    def solve(enough=None):
        """With default settings, or else stopped the moment that the cost is low `enough`."""
        deadline, options = time.monotonic() + PATIENCE, {}

        def watch(intermediate_result):
            if time.monotonic() > deadline or (enough and intermediate_result.fun <= enough):
                raise StopIteration

        if enough:
            options = {"gtol": 0, "maxiter": 10**5}
            options |= {"ftol": 0, "maxfun": 10**6} if method == "L-BFGS-B" else {}
        settings = {"bounds": problem.bounds, "callback": watch, "options": options}
        with np.errstate(all="ignore"):
            result = scipy.optimize.minimize(
                function, problem.start, jac=True, method=method, **settings
            )
        return result.x, result.success

    return solve


def optimistix_solve(cost, start, args, max_steps=2000):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(
        lambda p, args: cost(p, *args), solver, start, args, max_steps=max_steps, throw=False
    )


def solvers(problem, factor):
    def cost(*arguments):
        return factor * problem.cost(*arguments)

    def ours():
        run = jaxgd.minimize(cost, problem.start, problem.args, bounds=problem.bounds)
        return run.params, run.converged

    def with_optimistix():
        solution = optimistix_solve(cost, problem.start, problem.args)
        return solution.value, solution.result == optimistix.RESULTS.successful

    found = {"jaxgd": ours, "SciPy L-BFGS-B": scipy_solver(problem, cost, "L-BFGS-B")}
    if problem.bounds is None and problem.start.size <= DENSE:
        found |= {"SciPy BFGS": scipy_solver(problem, cost, "BFGS"), "optimistix": with_optimistix}
    return found


def main():
    solved, false, tried = (collections.Counter() for _ in range(3))
    ratios, jitted = [], []
    for problem in suite():
        cost = jax.jit(lambda p, problem=problem: problem.cost(p, *problem.args))
        ends = [
            (name, float(cost(x)), bool(success))
            for factor in (1, 1e-8, 1e8)
            for name, solve in solvers(problem, factor).items()
            for x, success in [solve()]
        ]
        least = np.nanmin([end[1] for end in ends]) if problem.least is None else problem.least
        # Solved: within 1e-9 of the lowest cost, relatively, or 1e-10 of a lowest cost of zero.
        enough = least + (1e-9 * abs(least) or 1e-10)
        for name, value, success in ends:
            tried[name] += 1
            solved[name] += value <= enough
            false[name] += success and not value <= least + 1e4 * (enough - least)
        ratios += time_to_accuracy(problem, cost, least + (1e-12 * abs(least) or 1e-12))
        if problem.bounds is None and problem.start.size <= DENSE:
            jitted += time_under_jit(problem, cost, enough)
    mean_ratio("Problems that take SciPy over 10 ms", ratios, 2)
    mean_ratio("argmin under jit, where optimistix solves it too", jitted, 2)
    for name in tried:
        print(f"  {name:<16} solved {solved[name]} of {tried[name]}, {false[name]} false successes")
    inside_jit()


def time_to_accuracy(problem, cost, enough):
    """SciPy is stopped once the cost has twelve digits, so the parameters about six."""
    sides, times = solvers(problem, 1), {}
    for name in sides.keys() & {"SciPy BFGS", "SciPy L-BFGS-B"}:
        if cost(sides[name](enough)[0]) <= enough:
            (times[name],) = best(lambda name=name: sides[name](enough), seconds=0.3)
    (ours,), work = best(sides["jaxgd"], seconds=0.3), f"{problem.name}, {problem.start.size:,}"
    if not times:
        print(f"  {work:<44}{ours * 1e3:>10.2f} ms  SciPy does not get there")
        return []
    peer = min(times, key=times.get)
    ratio = report(work, peer, ours, times[peer])
    return [ratio] if times[peer] > 0.01 else []


def time_under_jit(problem, cost, enough):
    inputs = jax.device_put((problem.start, problem.args))
    ours = jax.jit(lambda start, args: jaxgd.argmin(problem.cost, start, args))
    theirs = jax.jit(lambda start, args: optimistix_solve(problem.cost, start, args).value)
    if not cost(ours(*inputs)) <= enough:
        print("    argmin does not get there")
    elif cost(theirs(*inputs)) <= enough:
        times = best(lambda: ours(*inputs), lambda: theirs(*inputs), seconds=0.3)
        return [report("  argmin under jit", "optimistix BFGS", *times)]
    return []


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
