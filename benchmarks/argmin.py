"""1,000 small constrained problems under `vmap`, beside a loop of SciPy's SLSQP. Repeat calls.

Run it as `python -m benchmarks.argmin`. SLSQP gets exact derivatives in NumPy, and a tenth of the
problems; its time is scaled.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd
from benchmarks.timing import best, once

PROBLEMS, SAMPLE = 1000, 100
RANDOM = np.random.default_rng(0)


class Family(NamedTuple):
    """The cost takes a row of `data`. Each constraint is (type, function, Jacobian), as SciPy's."""

    cost: Any
    gradient: Any
    start: np.ndarray
    constraints: list
    bounds: Any
    data: np.ndarray


def portfolio(size=8):
    factors = RANDOM.normal(size=(size, 2 * size))
    S, ones = factors @ factors.T / size, np.ones(size)
    budget = ("eq", lambda w: w.sum() - 1, lambda w: ones)
    means = RANDOM.normal(size=(PROBLEMS, size))
    cost, gradient = lambda w, m: w @ S @ w - m @ w, lambda w, m: 2 * S @ w - m
    return Family(cost, gradient, ones / size, [budget], [(0, None)] * size, means)


def nearest_on_a_disc(size=3):
    ball = ("ineq", lambda p: 1 - p @ p, lambda p: -2 * p)
    plane = ("eq", lambda p: p.sum() - 1, lambda p: np.ones(size))
    cost, gradient = lambda p, t: ((p - t) ** 4).sum(), lambda p, t: 4 * (p - t) ** 3
    targets = 2 * RANDOM.normal(size=(PROBLEMS, size))
    return Family(cost, gradient, np.zeros(size), [ball, plane], None, targets)


def controller(size=10):
    """A cart is steered to a target within limits on its force and its speed."""
    speed = 0.3 * np.tri(size)
    place = speed @ speed
    limit = ("ineq", lambda u: 0.8 - speed @ u, lambda u: -speed)

    def cost(u, target):
        return ((place @ u - target) ** 2).sum() + 0.1 * u @ u

    def gradient(u, target):
        return 2 * (place @ u - target) @ place + 0.2 * u

    targets = RANDOM.uniform(0.2, 2, PROBLEMS)
    return Family(cost, gradient, np.zeros(size), [limit], [(-1, 1)] * size, targets)


def by_jaxgd(family, row):
    kinds = {"eq": jaxgd.equal, "ineq": jaxgd.at_least}
    constraints = [kinds[kind](function, 0) for kind, function, _ in family.constraints]
    problem = family.cost, family.start, (row,)
    return jaxgd.argmin(*problem, bounds=family.bounds, constraints=constraints)


def by_slsqp(family):
    constraints = [dict(zip(("type", "fun", "jac"), parts)) for parts in family.constraints]
    options = {"bounds": family.bounds, "constraints": constraints, "tol": 1e-10}
    solve = functools.partial(scipy.optimize.minimize, jac=family.gradient, **options)
    return np.array([solve(family.cost, family.start, (row,)).x for row in family.data[:SAMPLE]])


def main():
    print("| Problems | Solved | First call, s | Repeat, ms | SLSQP loop, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    for make in (portfolio, nearest_on_a_disc, controller):
        family = make()
        batch = jax.jit(jax.vmap(functools.partial(by_jaxgd, family)))
        ours, theirs = functools.partial(batch, family.data), functools.partial(by_slsqp, family)
        first = once(ours)
        np.testing.assert_allclose(ours()[:SAMPLE], theirs(), atol=1e-3)
        solved, (own, peer) = int(jnp.isfinite(ours()).all(1).sum()), best(ours, theirs)
        peer *= PROBLEMS / SAMPLE
        times = f"{first:.1f} | {own * 1e3:.0f} | {peer * 1e3:.0f} | {peer / own:.1f}x"
        print(f"| {make.__name__.replace('_', ' ')} | {solved} | {times} |", flush=True)


if __name__ == "__main__":
    main()
