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


def models(xp):
    """Each model, written for NumPy or JAX, with its true parameters and a start."""

    def decay(x, height, rate, floor):
        return height * xp.exp(-rate * x) + floor

    def peak(x, height, centre, width, floor):
        return height * xp.exp(-(((x - centre) / width) ** 2) / 2) + floor

    def saturation(x, top, half):
        return top * x / (half + x)

    def ringing(x, height, rate, frequency, phase):
        return height * xp.exp(-rate * x) * xp.sin(frequency * x + phase)

    return [
        (decay, [3, 1.3, 0.5], [1.0, 1, 0]),
        (peak, [3, 2.2, 0.5, 0.5], [2.0, 2, 0.7, 0]),
        (saturation, [3, 0.7], [1.0, 1]),
        (ringing, [3, 0.4, 4, 0.5], [2.0, 0.3, 3.8, 0.3]),
    ]


def vmapped_optimistix(model, x, start):
    """Levenberg-Marquardt on the normal equations, which batch far better than its default QR."""
    import lineax  # here, so that timing a first call need not wait for them
    import optimistix

    def one(y):
        cholesky = lineax.Normal(lineax.Cholesky())
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8, linear_solver=cholesky)
        solution = optimistix.least_squares(
            lambda p, y: model(x, *p) - y, solver, jnp.array(start), y, throw=False
        )
        return solution.value

    return jax.jit(jax.vmap(one))
