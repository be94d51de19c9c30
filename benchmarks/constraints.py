"""Constrained problems beside SLSQP on jitted derivatives, and sizes that SLSQP cannot reach.

Run it as `python -m benchmarks.constraints`. For first calls, `benchmarks.cutest --peer` has more.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.cutest import Case, slsqp_solver, solve
from benchmarks.timing import best, once

MOST_FOR_SLSQP = 500  # parameters; its steps take their cube


def portfolio(size):
    """The highest yield at a given risk, under a model of ten factors."""
    random = np.random.default_rng(0)
    factors, own = random.normal(0.05, 0.1, (10, size)), random.uniform(0.01, 0.1, size)
    mean, start = random.normal(0.05, 0.03, size), np.full(size, 1 / size)

    def spare_risk(w):
        return (0.02 - jnp.sum((factors @ w) ** 2) - own @ w**2)[None]

    box, name = (np.zeros(size), np.ones(size)), f"Portfolio of {size:,} assets"
    sides = lambda w: w.sum()[None] - 1, spare_risk
    return Case(name, None, lambda w: -mean @ w, start, box, *sides)


def oscillator(steps):
    """Van der Pol's, brought to rest by a bounded force. Its states are variables too."""

    def dynamics(p):
        speed, place, force = p.reshape(3, steps)
        states = jnp.stack([jnp.append(0, speed), jnp.append(1, place)])
        speed, place = states[:, :-1]
        rates = jnp.stack([(1 - place**2) * speed - place + force, speed])
        return (jnp.diff(states) - 10 / steps * rates).ravel()

    box = np.repeat([[-np.inf, -np.inf, -0.75], [np.inf, np.inf, 1]], steps, 1)
    name, start = f"Control, {3 * steps:,} variables", np.zeros(3 * steps)
    return Case(name, None, lambda p: 10 / steps * p @ p, start, tuple(box), dynamics, None)


def main():
    jaxgd.minimize(jnp.sum, [1], constraints=jaxgd.at_least(jnp.sum, 0))  # past JAX's start-up
    scipy.optimize.minimize(jax.jit(jnp.sum), [1.0], method="SLSQP", bounds=[(0, 1)])
    print("| Problem | Steps | First call, ms | SLSQP's | Repeat call, ms | SLSQP's |")
    print("|---|---|---|---|---|---|")
    for case in (*map(portfolio, (20, 200, 10_000)), *map(oscillator, (20, 100, 1667))):
        solvers = [functools.partial(solve, case, 60)]
        if case.start.size <= MOST_FOR_SLSQP:
            solvers.append(functools.partial(slsqp_solver(case), ftol=1e-10, maxiter=1000))
        times = list(map(once, solvers)), best(*solvers)
        run, *others = (solver() for solver in solvers)
        assert run.converged
        assert all(run.cost <= other.fun + 1e-7 for other in others)
        cells = [f"{row[i] * 1e3:,.0f}" if row[i:] else "" for row in times for i in (0, 1)]
        print(f"| {case.name} | {run.steps} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
