"""Training beside optax's own loops, and a sparse regression beside scikit-learn. Repeat calls."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import jaxgd
from benchmarks.timing import best

ROWS, WIDTHS, BATCH = 5000, (20, 64, 64, 3), 64
STEPS = 3000, 30_000  # each call also traces the cost and judges the end, whatever its length
SPARSE_SHAPE, NONZEROS = (100_000, 10_000), 20  # in each row
ACCURACY = 1e-4


def network_loss(layers, x, labels):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    scores = x @ layers[-1][0] + layers[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def network(steps):
    """All sides shuffle each epoch, and record each step's loss. The peers hold data on device."""
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, WIDTHS[0])).astype(np.float32)
    labels = np.sin(x @ random.normal(size=(WIDTHS[0], WIDTHS[-1])) / 3).argmax(1)
    start = [
        ((random.normal(size=(n, m)) / n**0.5).astype(np.float32), np.zeros(m, np.float32))
        for n, m in itertools.pairwise(WIDTHS)
    ]
    optimiser, data = optax.adam(1e-3), jax.device_put((x, labels))

    def ours(history):
        options = {"method": optimiser, "batch_size": BATCH, "steps": steps, "progress": False}
        return jaxgd.minimize(network_loss, start, (x, labels), history=history, **options).params

    def batches():
        epochs = [random.permutation(ROWS) for _ in range(steps * BATCH // ROWS + 1)]
        return np.concatenate(epochs)[: steps * BATCH].reshape(steps, BATCH)

    @jax.jit
    def step(carry, rows, x, labels):
        loss, gradient = jax.value_and_grad(network_loss)(carry[0], x[rows], labels[rows])
        updates, state = optimiser.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), loss

    def loop():
        carry, losses = (start, optimiser.init(start)), []
        for rows in batches():
            carry, loss = step(carry, rows, *data)
            losses.append(loss)
        return carry[0], losses[-1]

    @jax.jit
    def scanned(start, batches, *data):
        carry = start, optimiser.init(start)
        return jax.lax.scan(lambda carry, rows: step(carry, rows, *data), carry, batches)

    def scan():
        return scanned(start, batches(), *data)

    times = best(lambda: ours(True), lambda: ours(False), loop, scan, seconds=8)
    work = f"Network {'-'.join(map(str, WIDTHS))}, Adam, {steps:,} batches of {BATCH}"
    for note, time in zip(("", ", `history=False`"), times):
        yield work + note, time, "optax's jitted step in a Python loop", times[2]
        yield work + note, time, "the same in a scan", times[3]


def logistic_loss(p, x, signs):
    return jnp.logaddexp(0, -signs * (x @ p["w"] + p["b"])).sum() + p["w"] @ p["w"] / 2


def sparse_regression():
    """Each side is told how soon it may stop, to have all weights within `ACCURACY`.

    scikit-learn's L-BFGS gets little closer at any tolerance. jaxgd by default goes on to a proof.
    """
    random, (rows, columns) = np.random.default_rng(0), SPARSE_SHAPE
    where = np.repeat(np.arange(rows), NONZEROS), random.integers(0, columns, rows * NONZEROS)
    x = sparse.csr_array((random.normal(size=rows * NONZEROS), where), SPARSE_SHAPE)
    signs = np.sign(x @ random.normal(size=columns) / 3 + random.logistic(size=rows))

    def ours(steps=None):
        start = {"w": np.zeros(columns), "b": 0}
        return jaxgd.minimize(logistic_loss, start, (x, signs), steps=steps, progress=False)

    def theirs(tolerance, solver="lbfgs"):
        model = LogisticRegression(tol=tolerance, max_iter=10_000, solver=solver)
        return model.fit(x, signs).coef_[0]

    with warnings.catch_warnings(action="ignore"):  # that the line search can go no further
        exact = theirs(1e-13, "newton-cg")
    run, tolerances = ours(), 10 ** -np.arange(6, 12, 0.25)
    assert run.converged
    steps = np.argmax(np.abs(run.history.params["w"] - exact).max(1) <= ACCURACY)
    tolerance = next(t for t in tolerances if np.abs(theirs(t) - exact).max() <= ACCURACY)
    times = best(lambda: ours(steps), ours, lambda: theirs(tolerance), seconds=8)
    work, peer = f"Logistic regression, {rows:,} x {columns:,} sparse", "scikit-learn's L-BFGS"
    for error, time in zip((ACCURACY, np.abs(run.params["w"] - exact).max()), times):
        yield f"{work}, to {error:.0e}", time, f"{peer}, to {ACCURACY:.0e}", times[2]


def main():
    print("| Work | jaxgd | Beside | Its time | Ratio |\n|---|---|---|---|---|")
    for part in (*map(network, STEPS), sparse_regression()):
        for work, ours, peer, theirs in part:
            times = f"{ours * 1e3:,.0f} ms | {peer} | {theirs * 1e3:,.0f} ms"
            print(f"| {work} | {times} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
