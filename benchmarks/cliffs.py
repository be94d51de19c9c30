"""Costs whose programs are long, wide or kinked: each gives a cost, a start and data."""

import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np


def python_loop(turns):
    def cost(p, y):
        level, total = p[0], 0.0
        for observed in range(turns):
            level = level + p[1] * level * (1 - level / p[2]) * 40 / turns
            total += (level - y[observed]) ** 2
        return total

    y = 5 / (1 + 9 * np.exp(-0.2 * np.linspace(1, 40, turns)))
    return cost, np.array([0.7, 0.15, 4]), (y + np.random.default_rng(0).normal(0, 0.05, turns),)


def large_dict(size):
    def cost(p, targets):
        return jnp.sum(jnp.cosh(jnp.stack([p[name] for name in names]) - targets))

    names = [f"p{i}" for i in range(size)]
    return cost, dict.fromkeys(names, 0.0), (np.random.default_rng(0).normal(size=size),)


def student(rows):
    def cost(p, y):
        return -jnp.sum(jax.scipy.stats.t.logpdf(y, jnp.exp(p[0]), p[1], jnp.exp(p[2])))

    return cost, np.array([1.0, 0, 0]), (1 + 2 * np.random.default_rng(0).standard_t(4, rows),)


def least_absolute(rows):
    def cost(p, x, y):
        return jnp.sum(jnp.abs(x @ p - y))

    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 5))
    return cost, np.zeros(5), (x, x @ np.arange(5.0) + random.standard_t(2, rows))


CLIFFS = {
    "a Python loop of 40 turns": (python_loop, 40),
    "a Python loop of 400 turns": (python_loop, 400),
    "a dict of 2,000 numbers": (large_dict, 2000),
    "Student's t on 70,000 rows": (student, 70_000),
    "an L1 fit of 500 rows": (least_absolute, 500),
}
