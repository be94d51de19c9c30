"""Varied minimisation problems, written from their published formulas.

The classic functions are those of Moré, Garbow and Hillstrom (1981) and their usual companions.
`least` is the lowest cost where that is known; elsewhere the best that any solver finds stands in.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    name: str
    cost: Callable
    start: np.ndarray
    args: tuple = ()
    bounds: list | None = None
    least: float | None = None


def squares(*residuals):
    return sum(jnp.sum(r**2) for r in residuals)


def rosenbrock(p):
    return squares(10 * (p[1:] - p[:-1] ** 2), 1 - p[:-1])


def paired_rosenbrock(p):
    return squares(10 * (p[1::2] - p[::2] ** 2), 1 - p[::2])


def beale(p):
    return squares(jnp.array([1.5, 2.25, 2.625]) - p[0] * (1 - p[1] ** jnp.arange(1, 4)))


def powell_badly_scaled(p):
    return squares(1e4 * p[0] * p[1] - 1, jnp.exp(-p[0]) + jnp.exp(-p[1]) - 1.0001)


def brown_badly_scaled(p):
    return squares(p[0] - 1e6, p[1] - 2e-6, p[0] * p[1] - 2)


def helical_valley(p):
    turn = jnp.arctan(p[1] / p[0]) / (2 * jnp.pi) + jnp.where(p[0] < 0, 0.5, 0)
    return squares(10 * (p[2] - 10 * turn), 10 * (jnp.sqrt(p[0] ** 2 + p[1] ** 2) - 1), p[2])


def wood(p):
    a, b, c, d = p
    valleys = squares(10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c)
    return valleys + 10 * (b + d - 2) ** 2 + (b - d) ** 2 / 10


def powell_singular(p):
    a, b, c, d = p
    return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4


def box_3d(p):
    t = np.arange(1, 11) / 10
    return squares(jnp.exp(-t * p[0]) - jnp.exp(-t * p[1]) - p[2] * (np.exp(-t) - np.exp(-10 * t)))


def brown_dennis(p):
    t = np.arange(1, 21) / 5
    return squares((p[0] + t * p[1] - np.exp(t)) ** 2 + (p[2] + p[3] * np.sin(t) - np.cos(t)) ** 2)


def variably_dimensioned(p):
    total = jnp.sum(np.arange(1, p.size + 1) * (p - 1))
    return squares(p - 1, total, total**2)


def penalty_one(p):
    return 1e-5 * squares(p - 1) + (squares(p) - 0.25) ** 2


def broyden_tridiagonal(p):
    padded = jnp.pad(p, 1)
    return squares((3 - 2 * p) * p - padded[:-2] - 2 * padded[2:] + 1)


def zakharov(p):
    total = jnp.sum(np.arange(1, p.size + 1) * p) / 2
    return squares(p, total, total**2)


def logistic(p, features, labels):
    score = p[0] + features @ p[1:]
    return jnp.mean(jnp.logaddexp(0, score) - labels * score) + 1e-6 * squares(p[1:])


def poisson(p, features, counts):
    score = p[0] + features @ p[1:]
    return jnp.mean(jnp.exp(score) - counts * score)


def softmax(p, features, one_hot):
    scores = features @ p.reshape(features.shape[1], -1)
    return jnp.mean(jax.nn.logsumexp(scores, 1) - jnp.sum(scores * one_hot, 1)) + 1e-4 * squares(p)


def gamma(p, x):
    return -jnp.sum(jax.scipy.stats.gamma.logpdf(x, p[0], scale=p[1]))


def weibull(p, x):
    return jnp.sum((x / p[1]) ** p[0] - jnp.log(p[0] / p[1]) - (p[0] - 1) * jnp.log(x / p[1]))


def mixture(p, x):
    density = jax.scipy.stats.norm.pdf
    return -jnp.sum(jnp.log(p[0] * density(x, p[1], p[2]) + (1 - p[0]) * density(x, p[3], p[4])))


def least_squares(p, features, y):
    return squares(features @ p - y)


def absolute_errors(p, features, y):
    return jnp.mean(jnp.abs(p[0] + features @ p[1:] - y))


def denoising(p, noisy):
    return squares(p - noisy) + jnp.sum(jnp.sqrt(jnp.diff(p) ** 2 + 1e-2))


def suite():
    random = np.random.default_rng(0)

    def regression(rows, columns, spread):
        """Features whose units span `spread` orders of magnitude, and a linear score."""
        standard = random.normal(size=(rows, columns))
        score = standard @ random.normal(size=columns) / columns**0.5
        return (standard + 1) * np.logspace(0, spread, columns), score

    def classes(rows, columns, spread):
        features, score = regression(rows, columns, spread)
        return features, (random.random(rows) < 1 / (1 + np.exp(-2 * score))).astype(float)

    counted, rate = regression(20_000, 8, 3)
    plain, score = regression(2000, 40, 0)
    noisy, few = score + random.standard_t(3, 2000), plain[:, :5]
    one_hot = np.eye(10)[(plain[:, :10] + random.normal(size=(2000, 10))).argmax(1)]
    mixed = np.append(random.normal(-1, 0.5, 3000), random.normal(2, 1.5, 7000))
    steps = np.repeat(random.normal(size=1000), 100) + random.normal(size=100_000) / 3
    positive, anywhere = (1e-6, None), (None, None)
    problems = [
        Problem("Rosenbrock", rosenbrock, [-1.2, 1], least=0),
        Problem("Beale", beale, [1, 1], least=0),
        Problem("Powell badly scaled", powell_badly_scaled, [0, 1], least=0),
        Problem("Brown badly scaled", brown_badly_scaled, [1, 1], least=0),
        Problem("helical valley", helical_valley, [-1, 0, 0], least=0),
        Problem("Box 3-D", box_3d, [0, 10, 20], least=0),
        Problem("Wood", wood, [-3, -1, -3, -1], least=0),
        Problem("Powell singular", powell_singular, [3, -1, 0, 1], least=0),
        Problem("Brown and Dennis", brown_dennis, [25, 5, -5, -1]),
        Problem("penalty I", penalty_one, np.arange(1, 11)),
        Problem("Zakharov", zakharov, np.ones(20), least=0),
        Problem("variably dimensioned", variably_dimensioned, 1 - np.arange(1, 51) / 50, least=0),
        Problem("chained Rosenbrock", rosenbrock, np.zeros(100), least=0),
        Problem("chained Rosenbrock", rosenbrock, np.zeros(500), least=0),
        Problem("Broyden tridiagonal", broyden_tridiagonal, -np.ones(10_000)),
        Problem("paired Rosenbrock", paired_rosenbrock, np.tile([-1.2, 1], 50_000), least=0),
        Problem("denoising", denoising, np.zeros(100_000), (steps,)),
        Problem("logistic, unscaled", logistic, np.zeros(11), classes(10_000, 10, 4)),
        Problem("logistic, unscaled", logistic, np.zeros(61), classes(5000, 60, 3)),
        Problem("logistic, unscaled", logistic, np.zeros(301), classes(3000, 300, 2)),
        Problem("Poisson, unscaled", poisson, np.zeros(9), (counted, random.poisson(np.exp(rate)))),
        Problem("softmax", softmax, np.zeros(400), (plain, one_hot)),
        Problem("gamma", gamma, [1, 1], (random.gamma(3, 50, 50_000),), [positive] * 2),
        Problem("Weibull", weibull, [1, 1], (20 * random.weibull(2.5, 50_000),), [positive] * 2),
        Problem(
            "normal mixture",
            mixture,
            [0.5, -2, 1, 1, 1],
            (mixed,),
            [(0, 1), anywhere, (0.01, None), anywhere, (0.01, None)],
        ),
        Problem(
            "non-negative squares", least_squares, np.ones(40), (plain, noisy), [(0, None)] * 40
        ),
        Problem("absolute errors", absolute_errors, np.zeros(6), (few, noisy)),
    ]
    return [problem._replace(start=np.asarray(problem.start, float)) for problem in problems]
