"""Draw the README's picture, docs/images/descent.png."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxgd

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "descent.png"


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def cost(p, t, y):
    return jnp.mean((decay(t, **p) - y) ** 2)


t = np.linspace(0, 4, 25)
y = 3 * np.exp(-1.2 * t) + np.random.default_rng(1).normal(0, 0.15, t.size)
start = {"height": 0.6, "rate": 2.6}

methods = {"gradient descent": jaxgd.gradient_descent(0.3), "BFGS": jaxgd.bfgs()}
runs = {name: jaxgd.minimize(cost, start, (t, y), method=m) for name, m in methods.items()}
grid = {"height": np.linspace(0.2, 4.5, 200), "rate": np.linspace(0.1, 3, 200)}

figure, (left, middle, right) = plt.subplots(
    1, 3, figsize=(11.5, 3.4), width_ratios=[1.05, 0.75, 1.2], layout="constrained"
)
jaxgd.plot.surface(jaxgd.grid_search(cost, grid, (t, y)), runs, left)
jaxgd.plot.history(runs, middle).get_legend().remove()  # the first panel has the same one
_, residuals = jaxgd.plot.fit(jaxgd.fit(decay, t, y, start, sigma=0.15), right)
residuals.set_xlabel("t")
figure.savefig(PICTURE, dpi=110)
