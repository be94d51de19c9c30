"""Worked problem A's line, and ways to read a drawn plot."""

import jax.numpy as jnp
import numpy as np

import jaxgd

_random = np.random.RandomState(1)
X = _random.randint(0, 100, 100)
Y = 2 * X - 50 + _random.uniform(-15, 15, 100)
START = {"b0": 1, "b1": 1}


def line(x, b0, b1):
    return b0 + b1 * x


def cost(p, x, y):
    return jnp.mean((line(x, **p) - y) ** 2) / 2


def descend(cost, start, rate, steps, args=()):
    """A run of gradient descent. Beside a slow run, one that diverges gives no warning."""
    return jaxgd.sweep(cost, start, args, learning_rates=[rate, 1e-9], steps=steps)[0]


def drawn(ax):
    """`ax` after a full render, which is when bad text or limits would raise."""
    ax.figure.canvas.draw()
    return ax


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def labelled(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return found


def height(ax, value):
    """How far up the axes `value` is drawn, from 0 to 1."""
    return (ax.transData + ax.transAxes.inverted()).transform((1, value))[1]
