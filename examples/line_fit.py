"""Fit a line three ways: by a grid, by 100,000 steps of descent, and by the default method."""

import jax.numpy as jnp
import numpy as np

import jaxgd

random = np.random.RandomState(1)
x = random.randint(0, 100, 100)
y = 2 * x - 50 + random.uniform(-15, 15, 100)


def cost(p, x, y):
    return jnp.mean((p["b0"] + p["b1"] * x - y) ** 2) / 2


def by_hand(p, x, y):
    error = p["b0"] + p["b1"] * x - y
    return {"b0": error.mean(), "b1": (error * x).mean()}


start = {"b0": 1, "b1": 1}
print(jaxgd.grid_search(cost, {"b0": range(-100, 100), "b1": range(-100, 100)}, args=(x, y)))
print()
print(jaxgd.check_gradient(cost, start, args=(x, y), gradient=by_hand))
print()
descent = jaxgd.gradient_descent(5e-4)
print(jaxgd.minimize(cost, start, args=(x, y), method=descent, steps=100_000))
print()
print(jaxgd.minimize(cost, start, args=(x, y)))
