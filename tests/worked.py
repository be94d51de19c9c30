"""The two worked line fits, and a textbook loop in NumPy to compare with."""

import jax.numpy as jnp
import numpy as np

START = {"b0": 1, "b1": 1}
EXACT_A = {"b0": -49.91939762, "b1": 1.96773494}


def data_a():
    random = np.random.RandomState(1)
    x = random.randint(0, 100, 100)
    return x, 2 * x - 50 + random.uniform(-15, 15, 100)


def data_b():
    x = np.arange(1, 101)
    return x, 0.6 * x + 0.2 + np.random.RandomState(2021).normal(scale=5, size=100)


def line(p, x, y):
    return jnp.mean((p["b0"] + p["b1"] * x - y) ** 2) / 2


def line_gradient(p, x, y):
    error = p["b0"] + p["b1"] * x - y
    return {"b0": error.mean(), "b1": (error * x).mean()}


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def textbook_descent(gradient, start, rate, steps):
    """The parameters before each step, and after the last."""
    path = [np.asarray(start, float)]
    for _ in range(steps):
        path.append(path[-1] - rate * gradient(path[-1]))
    return np.array(path)
