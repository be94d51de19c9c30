"""The batches of one epoch must average to the cost and gradient of un-jitted JAX on all rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.experimental import sparse as jax_sparse
from pytest import approx
from scipy import sparse

import jaxgd
from jaxgd.problem.minibatches import in_batches
from jaxgd.problem.problem import build_problem

N, SIZE = 24, 4
rng = np.random.default_rng(0)
X, Y, LABELS = rng.normal(size=(N, 3)), rng.normal(size=N), rng.integers(0, 3, N)
W = rng.normal(size=3)


def check(cost, start, args, reference=None, is_cut=True):
    problem = build_problem(cost, start, args)
    batches = in_batches(problem, SIZE)
    order = np.random.default_rng(1).permutation(batches.rows).astype(np.int32).reshape(-1, SIZE)
    costs, gradients = zip(*(batches.on(rows).value_and_grad(problem.start) for rows in order))
    value, gradient = jax.value_and_grad(cost)(jnp.asarray(start), *(reference or args))
    assert np.mean(costs) == approx(float(value), rel=1e-12)
    assert np.mean(gradients, 0) == approx(np.ravel(gradient), rel=1e-10, abs=1e-12)
    assert np.std(costs) > 0
    program = batches.objective.function.program
    computed = (program.avals[slot].shape for op in program.ops for slot in op.outputs)
    assert not is_cut or all(shape[:1] != (N,) for shape in computed)
    return batches


def recurrent(w, x, y):
    state, _ = jax.lax.scan(lambda h, c: (jnp.tanh(h * w[0] + c * w[1]), h), 0 * y, x.T)
    return jnp.mean((state - y) ** 2)


@pytest.mark.parametrize(
    "cost",
    [
        lambda w, x, y: jnp.sum(jnp.logaddexp(0, -y * (x @ w))) + w @ w / 2,
        lambda w, x, y: jnp.mean((x @ w - y) ** 2) + jnp.abs(w).sum() / len(y),
        lambda w, x, y: (r := x @ w - y) @ r / w[0] ** 2 + len(y) * jnp.log(w[0] ** 2),
        lambda w, x, y: jnp.linalg.norm(x @ w - y) ** 2,
        lambda w, x, y: jnp.average((x @ w - y) ** 2, weights=y**2),
        lambda w, x, y: jnp.mean((((x - x.mean(0)) / x.std(0)) @ w - jnp.cumsum(y)) ** 2),
        lambda w, x, y: jnp.sum(jax.nn.relu(x * w) * y[:, None]) + jnp.mean(jnp.exp(w[0] * y)),
        lambda w, x, y: jax.vmap(lambda a, b: jax.nn.gelu(a @ w - b))(x, y).mean(),
        lambda w, x, y: jax.lax.map(lambda a: jnp.sin(a @ w), x).sum(),
        lambda w, x, y: jax.checkpoint(lambda w: jnp.tanh(x @ w))(w) @ y,
        lambda w, x, y: optax.softmax_cross_entropy_with_integer_labels(x * w, LABELS).mean(),
        lambda w, x, y: -jax.nn.log_softmax(x * w)[jnp.arange(N), LABELS].mean(),
        lambda w, x, y: jnp.sum((w[LABELS] - y) ** 2),
        lambda w, x, y: jnp.sum(jax.lax.conv(x[:, None], w[None, None], (1,), "SAME") ** 2),
        lambda w, x, y: jax.scipy.special.xlogy(y**2, jnp.exp(x[:, 1:] @ w[1:])).sum(),
        recurrent,
    ],
)
def test_each_batch_is_unbiased_and_reads_only_its_rows(cost):
    check(cost, W, (X, Y))


@pytest.mark.parametrize(
    "cost",
    [
        lambda w, x, y: jnp.var(x @ w - y),
        lambda w, x, y: jnp.sum((jnp.cumsum(x @ w) - y) ** 2),
        lambda w, x, y: jnp.mean((x @ w) ** 2) + jnp.sqrt(jnp.mean((x @ w - y) ** 2)),
        lambda w, x, y: jnp.sum(x @ w) * jnp.sum((x @ w - y) ** 2),
    ],
)
def test_what_mixes_rows_is_computed_on_all_of_them(cost):
    check(cost, W, (X, Y), is_cut=False)


def test_only_rows_are_batched():
    square, table = rng.normal(size=(N, N)), rng.normal(size=100)

    def cost(w, x, y, prior, table):
        return jnp.sum((x @ w - y * table[LABELS]) ** 2) + w @ prior @ w + jnp.sum((w - y) ** 2)

    batches = check(cost, np.ones(N), (square, Y, square @ square.T, table), is_cut=False)
    x = np.zeros(N)
    assert batches.on(np.int32([0, 1, 2, 3])).value(x) == approx(
        N / SIZE * np.sum((Y * table[LABELS])[:4] ** 2) + Y @ Y
    )


@pytest.mark.parametrize(
    "cost",
    [
        lambda w, x: jnp.mean(jnp.sin(x * w).ravel() ** 2),
        lambda w, x: jnp.sum(jax.nn.relu(x.reshape(-1, 1) * w).reshape(N, 3, 3).max(1) * x),
        lambda w, x: -(x.reshape(-1, 1) * w)[jnp.arange(3 * N), 1 * (x.ravel() > 0)].mean(),
    ],
)
def test_rows_that_are_flattened_with_their_entries_are_still_the_rows(cost):
    batches = check(cost, W, (X,))
    program = batches.objective.function.program
    assert batches.rows == N
    assert program.largest(slot for op in program.ops for slot in op.outputs) < 3 * N


def test_lagged_rows_and_frames_are_batched():
    check(lambda w, y: jnp.mean((y[4:] - w[0] * y[:-4]) ** 2), W, (Y,))
    frame = pd.DataFrame({"x": X[:, 0], "y": Y})

    def cost(w, d):
        return ((w[0] * d["x"] - d["y"]) ** 2).sum()

    check(cost, W, (frame,), ({"x": X[:, 0], "y": Y},))


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda w, x, y: jnp.sqrt(jnp.mean((x @ w - y) ** 2)) + w @ w, r"not linear.*jnp.sqrt"),
        (lambda w, x, y: jnp.max(jnp.abs(x @ w - y)), "no such sum"),
    ],
)
def test_a_cost_that_no_batch_can_estimate_is_refused(cost, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.minimize(cost, W, (X, Y), batch_size=SIZE)


def test_batches_of_a_sum_reach_the_minimum_of_the_whole():
    def cost(w, x, y):
        return jnp.sum(jnp.logaddexp(0, -jnp.sign(y) * (x @ w))) + w @ w / 2

    method = optax.sgd(lambda step: 0.3 / (10 + step))
    run = jaxgd.minimize(cost, np.zeros(3), (X, Y), batch_size=SIZE, method=method, steps=6000)
    assert run.params == approx(jaxgd.minimize(cost, np.zeros(3), (X, Y)).params, abs=2e-3)


def test_a_fresh_key_draws_only_for_the_batch():
    key = jax.random.key(0)

    def cost(w, x):
        return jnp.mean((x * jax.random.bernoulli(key, 0.5, x.shape)) @ w)

    program = in_batches(build_problem(cost, W, (X,)), SIZE, 1).objective.function.program
    assert [op.params["shape"] for op in program.ops if op.name == "random_bits"] == [(SIZE, 3)]


def test_another_function_is_taken_on_the_same_batches():
    batches = in_batches(build_problem(lambda w, x: jnp.sum(x @ w), W, (X,)), SIZE)
    other = build_problem(lambda w, x: jnp.mean(x @ w > 0) + 0 * w[0], W, (X,)).objective.function
    rows = np.int32([1, 5, 7, 8])
    assert batches.of(other).on(rows).value(W) == approx(np.mean(X[rows] @ W > 0))


def test_a_validation_set_is_whole_even_if_it_is_as_long_as_the_rows():
    def cost(w, x, held_out):
        return jnp.sum((x @ w) ** 2), jnp.sum((held_out @ w) ** 2)

    options = {"method": jaxgd.gradient_descent(1e-3), "steps": 1, "batch_size": SIZE}
    run = jaxgd.minimize(cost, W, (X, X + 1), has_aux=True, **options)
    assert run.history.aux == approx([np.sum(((X + 1) @ W) ** 2)])


def test_a_missing_value_is_found_before_any_batch_holds_it():
    y = np.where(np.arange(N) == 20, np.nan, Y)
    with pytest.raises(jaxgd.NotFiniteError, match="y has nan in row 20"):
        jaxgd.minimize(lambda w, x, y: jnp.sum((x @ w - y) ** 2), W, (X, y), batch_size=1, steps=1)


THIN = rng.normal(size=(N, 30)) * (rng.random((N, 30)) < np.linspace(0, 0.9, N)[:, None])
SPARSE = [
    *(sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_matrix),
    *(jax_sparse.BCSR.fromdense, lambda m: jax_sparse.BCOO.fromdense(m, nse=500)),
]


@pytest.mark.parametrize("hold", SPARSE)
def test_a_sparse_matrix_is_batched_by_its_rows(hold):
    def cost(w, x, y):
        return jnp.sum(jnp.tanh(x @ w.reshape(30, 2)).sum(1) * y) + w @ w

    check(cost, rng.normal(size=60), (hold(THIN), Y), (THIN, Y))


@pytest.mark.parametrize("hold", [SPARSE[1], SPARSE[-1]])
def test_a_sparse_matrix_gives_the_ridge_solution(hold, either_way):
    def cost(w, x, y):
        return (w @ x.T) @ (x @ w) - 2 * (x.T @ y) @ w + w @ w

    run = jaxgd.minimize(cost, np.zeros(30), (hold(THIN), Y))
    assert run.converged
    assert run.params == approx(np.linalg.solve(THIN.T @ THIN + np.eye(30), THIN.T @ Y))


def test_a_sparse_matrix_is_never_made_dense():
    huge = sparse.eye_array(200_000, format="csr")  # 320 GB if it were

    def cost(w, x):
        return jnp.sum((x @ w - 1) ** 2)

    options = {"method": jaxgd.gradient_descent(0.5), "steps": 1}
    assert jaxgd.minimize(cost, np.zeros(200_000), (huge,), **options).cost == 0


def test_scipy_does_what_involves_only_the_data_and_the_rest_is_refused():
    matrix = sparse.csr_matrix(THIN)

    def cost(w, x):
        return jnp.sum(((2 * abs(x[:, :1])).power(2) * w - 1) ** 2) / x.nnz

    column = 4 * THIN[:, 0] ** 2
    assert jaxgd.minimize(cost, [0], (matrix,)).params == approx([column.sum() / (column @ column)])
    with pytest.raises(jaxgd.CostError, match="only in a product"):
        jaxgd.minimize(lambda w, x: x.multiply(w).sum(), np.ones(30), (matrix,))
    with pytest.raises(jaxgd.CostError, match="in args="):
        jaxgd.minimize(lambda w: jnp.sum(matrix @ w), np.ones(30))
    with pytest.raises(jaxgd.NotFiniteError, match=r"x has a NaN .* row 1"):
        jaxgd.minimize(lambda w, x: (x @ w).sum(), [1], (sparse.csr_array([[0], [np.nan]]),))
