"""The lasso and the elastic net on 400 x 4,000, beside scikit-learn and skglm. Repeat calls.

Run it as `python -m benchmarks.lasso`. Each row checks that all have the same zeros.
"""

import functools
import itertools
import statistics

import jax.numpy as jnp
import numpy as np
import skglm
from sklearn.linear_model import ElasticNet

import jaxgd
from benchmarks.timing import best

ROWS, COLUMNS, TRUE_NONZEROS = 400, 4000, 30


def elastic_net(p, X, y, l1, l2):
    error = jnp.mean((X @ p["w"] + p["b"] - y) ** 2) / 2
    return error + l1 * jnp.abs(p["w"]).sum() + l2 * jnp.sum(p["w"] ** 2) / 2


def data(correlation):
    """Each column has that correlation with the one before."""
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, COLUMNS))
    for j in range(1, COLUMNS):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    truth = random.choice(COLUMNS, TRUE_NONZEROS, replace=False)
    return X, X[:, truth] @ random.normal(size=TRUE_NONZEROS) + 2 + random.normal(size=ROWS)


def main():
    print("| Correlation | Penalty | Share of the largest | Nonzeros | jaxgd, ms ", end="")
    print("| scikit-learn, ms | skglm, ms |\n|---|---|---|---|---|---|---|")
    start, ratios = {"w": np.zeros(COLUMNS), "b": 0}, []
    for correlation, ratio, share in itertools.product((0, 0.8), (1.0, 0.5), (0.1, 0.03, 0.01)):
        X, y = data(correlation)
        alpha = share * np.abs(X.T @ (y - y.mean())).max() / ROWS / ratio
        args = X, y, alpha * ratio, alpha * (1 - ratio)
        ours = functools.partial(jaxgd.minimize, elastic_net, start, args)
        peers = (
            ElasticNet(alpha, l1_ratio=ratio, tol=1e-8, max_iter=100_000),
            skglm.ElasticNet(alpha, l1_ratio=ratio, tol=1e-8),
        )
        fits = [functools.partial(peer.fit, X, y) for peer in peers]
        nonzeros = np.flatnonzero(ours().params["w"])
        for fit in fits:
            np.testing.assert_array_equal(nonzeros, np.flatnonzero(fit().coef_))
        own, *theirs = best(ours, *fits, seconds=2)
        ratios.append([time / own for time in theirs])
        cells = " | ".join(f"{time * 1e3:.1f} ({time / own:.1f}x)" for time in theirs)
        name = "lasso" if ratio == 1 else "elastic net"
        print(f"| {correlation} | {name} | {share} | {len(nonzeros)} | {own * 1e3:.1f} | {cells} |")
    means = " | ".join(f"{statistics.geometric_mean(column):.1f}x" for column in zip(*ratios))
    print(f"| Geometric mean | | | | | {means} |")


if __name__ == "__main__":
    main()
