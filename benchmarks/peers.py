"""The line of the worked problems, and the peers in their best form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

START, RATE, STEPS = {"b0": 1.0, "b1": 1.0}, 5e-4, 100_000


def line_data(rows=100):
    random = np.random.RandomState(1)
    x = random.randint(0, 100, rows).astype(float)
    return x, 2 * x - 50 + random.uniform(-15, 15, rows)


def line(p, x, y):
    return jnp.mean((p["b0"] + p["b1"] * x - y) ** 2) / 2


def optax_scan(cost, steps):
    """SGD in a jitted scan. Call it with (rate, start, *data).

    It records only the costs. With the parameters too, as jaxgd does, XLA may not fuse its loop.
    """

    def run(rate, params, *data):
        optimiser = optax.sgd(rate)

        def step(carry, _):
            params, state = carry
            value, gradient = jax.value_and_grad(cost)(params, *data)
            updates, state = optimiser.update(gradient, state)
            return (optax.apply_updates(params, updates), state), value

        return jax.lax.scan(step, (params, optimiser.init(params)), length=steps)

    return jax.jit(run)


def numpy_loop(x, y, steps):
    b0, b1, history = 1.0, 1.0, np.empty((steps, 3))
    for step in range(steps):
        error = b0 + b1 * x - y
        history[step] = error @ error / (2 * len(x)), b0, b1
        b0, b1 = b0 - RATE * error.mean(), b1 - RATE * (error @ x) / len(x)
    return history
