"""A dozen small models and costs, each written once for NumPy and for JAX."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    """`function` is model(x, *parameters) for a fit, and otherwise cost(parameters, *data)."""

    function: Callable
    start: list
    data: tuple
    is_fit: bool


def cases(xp):
    random = np.random.default_rng(0)

    def hill(x, top, half, power):
        return top * x**power / (half**power + x**power)

    def arrhenius(x, rate, energy):
        return rate * xp.exp(-energy / (x + 1))

    def two_lines(x, a, at_a, width_a, b, at_b, width_b, floor):
        first = a / (1 + ((x - at_a) / width_a) ** 2)
        return first + b / (1 + ((x - at_b) / width_b) ** 2) + floor

    def gompertz(x, top, lag, rate):
        return top * xp.exp(-lag * xp.exp(-rate * x))

    def absorption(x, dose, uptake, clearance):
        return dose * (xp.exp(-clearance * x) - xp.exp(-uptake * x))

    def seasons(x, level, trend, height, frequency, phase):
        return level + trend * x + height * xp.cos(frequency * x + phase)

    fits = [
        (hill, 100, [2, 1.5, 2.5], [1.0, 1, 1]),
        (arrhenius, 100, [5, 2], [1.0, 1]),
        (two_lines, 1000, [2, 1.5, 0.2, 1, 3.2, 0.4, 0.1], [1.5, 1.4, 0.3, 1.5, 3, 0.3, 0]),
        (gompertz, 200, [3, 5, 1.2], [2.0, 2, 1]),
        (absorption, 150, [4, 3, 0.5], [2.0, 2, 1]),
        (seasons, 500, [1, 0.2, 0.8, 6, 0.5], [0.0, 0, 1, 5.9, 0.6]),
    ]
    for model, rows, truth, start in fits:
        x = np.linspace(0.05, 5, rows)
        yield Case(model, start, (x, random.normal(0, 0.05, rows), truth), True)

    def counts(p, x, y):
        return xp.sum(xp.exp(x @ p) - y * (x @ p))

    def classes(p, x, y):
        return xp.mean(xp.logaddexp(0, -y * (x @ p))) + 1e-3 * p @ p

    def lifetimes(p, t):
        z = xp.exp(p[0]) * (xp.log(t) - p[1])
        return xp.sum(xp.exp(z) - z - p[0])

    def outliers(p, x, y):
        return xp.sum(xp.sqrt(1 + (x @ p - y) ** 2))

    def mixture(p, t):
        def part(centre, log_width):
            return -(((t - centre) / xp.exp(log_width)) ** 2) / 2 - log_width

        mixed = xp.logaddexp(p[0] + part(p[1], p[2]), part(p[3], p[4]))
        return xp.sum(xp.logaddexp(0, p[0]) - mixed)

    def beacons(p, where, ranges):
        return xp.sum((xp.sqrt(xp.sum((where - p) ** 2, axis=1)) - ranges) ** 2)

    x = random.normal(size=(1000, 20))
    w = random.normal(size=20) / 3
    noise, where = random.standard_t(2, 1000), 5 * x[:100, :3]
    ranges = np.linalg.norm(where - 1, axis=1) + 0.1 * x[:100, 3]
    events = random.poisson(np.exp(x[:500, :5] @ w[:5])).astype(float)
    costs = [
        (
            counts,
            [0.0] * 5,
            (x[:500, :5].copy(), events),
        ),
        (classes, [0.0] * 20, (x, np.sign(x @ w + noise))),
        (lifetimes, [0.0, 0.0], (2 * random.weibull(1.5, 300),)),
        (outliers, [0.0] * 10, (x[:400, :10].copy(), x[:400, :10] @ w[:10] + noise[:400])),
        (mixture, [0.0, -1, 0, 2, 0], (np.r_[x[:400, 0] - 2, 0.5 * x[:600, 1] + 1],)),
        (beacons, [0.0, 0, 0], (where, ranges)),
    ]
    for cost, start, data in costs:
        yield Case(cost, start, data, False)


def case(name, xp):
    """With a fit's data made by NumPy, so that JAX has yet to see the model."""
    pairs = zip(cases(xp), cases(np))
    found, plain = next(pair for pair in pairs if pair[0].function.__name__ == name)
    if not found.is_fit:
        return found
    x, noise, truth = found.data
    return found._replace(data=(x, plain.function(x, *truth) + noise))


NAMES = [found.function.__name__ for found in cases(np)]
