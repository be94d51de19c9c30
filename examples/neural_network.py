"""Train a small network, whose parameters are a nested pytree, on shuffled minibatches."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

random = np.random.default_rng(0)
points = random.uniform(-1, 1, (4000, 2))
inside = (points**2).sum(1) < 0.6


def layer(inputs, outputs):
    return {
        "weights": random.normal(size=(inputs, outputs)) / inputs**0.5,
        "bias": np.zeros(outputs),
    }


def score(params, points):
    for hidden in params["hidden"]:
        points = jnp.tanh(points @ hidden["weights"] + hidden["bias"])
    return (points @ params["output"]["weights"] + params["output"]["bias"])[:, 0]


def cost(params, points, labels):
    return optax.sigmoid_binary_cross_entropy(score(params, points), labels).mean()


start = {"hidden": [layer(2, 16), layer(16, 16)], "output": layer(16, 1)}
train, test = slice(3000), slice(3000, None)
run = jaxgd.minimize(
    cost,
    start,
    args=(points[train], inside[train]),
    method=optax.adam(0.01),
    batch_size=64,
    seed=0,
    steps=3000,
)
accuracy = np.mean((score(run.params, points[test]) > 0) == inside[test])
print(f"Cost {run.cost:.3f} after {run.steps:,} steps. Accuracy on unseen points: {accuracy:.1%}")
