"""A smooth cost plus an L1 penalty: the zeros are exact, and the verdict proves the minimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, sparse

import jaxgd
from jaxgd.problem.penalty import penalised, smooth_traits
from jaxgd.problem.problem import build_problem
from jaxgd.verdict.verdict import Kind
from jaxgd.verdict.zeros import examine_penalised

linear_model = pytest.importorskip("sklearn.linear_model")


def data(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns)) + 0.5 * random.normal(size=(rows, 1))
    return X, X[:, :4] @ [2, -1, 1.5, -2] + 1 + random.normal(size=rows)


def zeros(columns, dtype=float):
    return {"w": np.zeros(columns, dtype), "b": dtype(0)}


def lasso(p, X, y, alpha):
    return jnp.mean((X @ p["w"] + p["b"] - y) ** 2) / 2 + alpha * jnp.abs(p["w"]).sum()


def same(found, expected, tolerance=1e-6):
    assert np.array_equal(found == 0, expected == 0)
    assert np.asarray(found) == approx(expected, abs=tolerance)


def by_splitting(smooth, weights):
    """An independent solution: L-BFGS-B on the positive and negative parts."""
    size = len(weights)

    @jax.jit
    @jax.value_and_grad
    def cost(z):
        return smooth(z[:size] - z[size:]) + weights @ (z[:size] + z[size:])

    box, tight = [(0, None)] * 2 * size, {"ftol": 0, "gtol": 1e-10}
    z = optimize.minimize(cost, np.zeros(2 * size), jac=True, bounds=box, options=tight).x
    return z[:size] - z[size:]


@given(
    st.sampled_from([(60, 8), (30, 300)]),
    st.floats(-2.5, 0.5),
    st.floats(0.3, 1),
    st.integers(0, 9),
)
def test_the_elastic_net_has_the_zeros_of_scikit_learn(shape, power, ratio, seed):
    (X, y), alpha, ratio = data(*shape, seed), 10.0**power, min(1.0, 1.3 * ratio)

    def cost(p):
        return lasso(p, X, y, alpha * ratio) + alpha * (1 - ratio) * jnp.sum(p["w"] ** 2) / 2

    run = jaxgd.minimize(cost, zeros(shape[1]))
    peer = linear_model.ElasticNet(alpha, l1_ratio=ratio, tol=1e-13, max_iter=10**6).fit(X, y)
    same(run.params["w"], peer.coef_)
    assert (run.converged, run.params["b"]) == (True, approx(peer.intercept_, abs=1e-6))


def test_five_thousand_features_compile_nothing(compiles):
    X, y = data(60, 5000)
    run = jaxgd.minimize(lasso, zeros(5000), (X, y, 0.2))
    expected = linear_model.Lasso(0.2, tol=1e-12, max_iter=10**5).fit(X, y).coef_
    same(run.params["w"], expected)
    assert f"{(expected == 0).sum():,} of the 5,000 penalised parameters are" in run.message
    assert not compiles


@pytest.mark.parametrize(
    ("penalty", "weights"),
    [
        (lambda w: jnp.linalg.norm(w, 1), [1, 1, 1, 1]),
        (lambda w: 2 * jnp.mean(abs(w)), [0.5] * 4),
        (lambda w: abs(w[1:]).sum(), [0, 1, 1, 1]),
        (lambda w: abs(w.at[0].set(0)).sum(), [0, 1, 1, 1]),
        (lambda w: abs(jnp.where(np.arange(4) > 1, w, 0)).sum(), [0, 0, 1, 1]),
        (lambda w: np.arange(4) @ abs(w), [0, 1, 2, 3]),
        (lambda w: abs(w * np.array([1, -2, 0, 1]) / 2).sum(), [0.5, 1, 0, 0.5]),
        (lambda w: abs(w[np.array([3, 3, 0])]).sum(), [1, 0, 0, 2]),
        (lambda w: sum(abs(entry) for entry in w) + abs(-w[2]), [1, 1, 2, 1]),
        (lambda w: (lambda a: a.sum() + 0 * jnp.sum(a**2))(abs(w)), [1, 1, 1, 1]),
    ],
)
def test_a_penalty_is_found_however_it_is_spelled(penalty, weights):
    target = np.array([0.3, -3, 0.7, 0.9])
    run = jaxgd.minimize(lambda w: (jnp.sum((w - target) ** 2) / 2 + penalty(w)) / 7, np.ones(4))
    same(run.params, np.sign(target) * np.maximum(abs(target) - weights, 0), 1e-10)


@pytest.mark.parametrize(
    "other",
    [
        lambda w: abs(w - 1).sum(),
        lambda w: abs(jnp.diff(w)).sum(),
        lambda w: abs(w).sum() ** 2,
        lambda w: abs(w).max(),
        lambda w: abs(w) @ w,
        lambda w: abs(w * w[0]).sum(),
        lambda w: jnp.where(w[0] > 0, abs(w), 0).sum(),
        lambda w: abs(w.at[0].set(1)).sum(),
        lambda w: jnp.log1p(abs(w)).sum(),
    ],
)
def test_other_absolute_values_are_not_taken_for_a_penalty(other):
    assert smooth_traits(build_problem(lambda w: w @ w + other(w), np.ones(3)).objective) is None


X, Y = data(80, 150)
LABELS, COUNTS = Y > 1, np.random.default_rng(1).poisson(np.exp(Y / 4))
LOSSES = {
    "logistic": lambda z: jnp.logaddexp(0, z) - LABELS * z,
    "Poisson": lambda z: jnp.exp(z) - COUNTS * z,
    "Huber": lambda z: jnp.where(abs(z - Y) < 1, (z - Y) ** 2 / 2, abs(z - Y) - 0.5),
    "squared hinge": lambda z: jnp.maximum(1 - (2 * LABELS - 1) * z, 0) ** 2,
    "coupled rows": lambda z: jnp.log(jnp.cumsum(jnp.exp(z))) - z + z**2 / 100,
}


@pytest.mark.parametrize("spelling", [lambda w: X @ w, lambda w: (X * w).sum(1)])
@pytest.mark.parametrize("loss", LOSSES)
def test_other_losses_with_an_unpenalised_intercept(loss, spelling):
    def smooth(p):
        return LOSSES[loss](p[0] + spelling(p[1:])).mean()

    run = jaxgd.minimize(lambda p: smooth(p) + 0.08 * abs(p[1:]).sum(), np.zeros(151))
    same(run.params, by_splitting(smooth, 0.08 * (np.arange(151) > 0)), 1e-5)
    assert run.method == "proximal Newton"


@pytest.mark.parametrize("alpha", [2e-3, 2e-4])
def test_a_sparse_matrix_gives_what_a_dense_one_does(alpha):
    random = np.random.default_rng(0)
    X = sparse.random_array((1500, 900), density=0.01, rng=random, format="csr")
    y = X @ random.normal(size=900) + random.normal(size=1500)
    run = jaxgd.minimize(lasso, zeros(900), (X, y, alpha))
    same(run.params["w"], linear_model.Lasso(alpha, tol=1e-13).fit(X.toarray(), y).coef_)


@pytest.mark.parametrize("seed", range(4))
def test_at_the_penalty_where_all_weights_are_just_zero_they_are(seed):
    X, y = data(50, 20, seed)
    start = {"w": np.full(20, seed % 2), "b": 0}
    run = jaxgd.minimize(lasso, start, (X, y, abs(X.T @ (y - y.mean())).max() / 50))
    assert (run.converged, run.params["w"].any()) == (True, False)


@pytest.mark.parametrize(("cost_unit", "unit"), [(1e12, 1), (1e-12, 1e6), (1, 1e-9)])
def test_the_zeros_do_not_depend_on_units(cost_unit, unit):
    units = unit * np.logspace(-4, 4, 150)

    def cost(p):
        return cost_unit * lasso({"w": p["w"] / units, "b": p["b"]}, X, Y, 0.1)

    expected = linear_model.Lasso(0.1, tol=1e-13).fit(X, Y).coef_
    same(jaxgd.minimize(cost, zeros(150)).params["w"] / units, expected)


@pytest.mark.parametrize(
    "predictor",
    [
        lambda w: w @ X.T,
        lambda w: (X @ w[:, None])[:, 0],
        lambda w: (2 * X[:, ::-1]) @ (w[::-1] / 2),
        lambda w: X[:, :50] @ w[:50] + X[:, 50:] @ w[50:],
    ],
)
def test_the_product_may_be_spelled_in_any_way(predictor):
    def cost(p):
        return jnp.mean((predictor(p["w"]) + p["b"] - Y) ** 2) / 2 + 0.1 * abs(p["w"]).sum()

    expected = linear_model.Lasso(0.1, tol=1e-13).fit(X, Y).coef_
    same(jaxgd.minimize(cost, zeros(150)).params["w"], expected)


def test_float32_has_the_same_zeros():
    run = jaxgd.minimize(lasso, zeros(150, np.float32), (np.float32(X), np.float32(Y), 0.1))
    same(run.params["w"], linear_model.Lasso(0.1, tol=1e-13).fit(X, Y).coef_, 1e-4)
    assert run.params["w"].dtype == np.float32


def test_bounds_combine_with_the_penalty():
    run = jaxgd.minimize(lasso, zeros(150), (X, Y, 0.1), bounds={"w": (0, None)})
    same(run.params["w"], linear_model.Lasso(0.1, tol=1e-13, positive=True).fit(X, Y).coef_)
    target, box = np.array([3, -3, 0.5, 0.5]), [(-1, 1), (-9, 9), (-1, 1), (1, 2)]
    run = jaxgd.minimize(lambda w: jnp.sum((w - target) ** 2 / 2 + abs(w)), [1] * 4, bounds=box)
    same(run.params, np.array([1, -2, 0, 1]))


def test_a_warm_start_along_a_path_takes_few_steps():
    run = zeros(150)
    for alpha in np.geomspace(2, 0.02, 15):
        run = jaxgd.minimize(lasso, run, (X, Y, alpha))
        assert run.steps <= 3
    same(run.params["w"], linear_model.Lasso(0.02, tol=1e-13, max_iter=10**5).fit(X, Y).coef_)


def test_a_repeated_column_makes_the_minimum_not_unique():
    run = jaxgd.minimize(lasso, zeros(9), (X[:, [0, *range(8)]], Y, 0.1))
    assert run.message.endswith("flat along a direction in w[0], w[1].")


@pytest.mark.parametrize("seed", range(4))
def test_a_sparse_softmax_is_flat_only_along_its_biases(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(300, 200))
    labels = np.eye(3)[(X[:, :3] + random.normal(size=(300, 3))).argmax(1)]

    def cost(p):
        error = -jnp.sum(labels * jax.nn.log_softmax(X @ p["W"] + p["b"])) / 300
        return error + 0.018 * abs(p["W"]).sum()

    run = jaxgd.minimize(cost, {"W": np.zeros((200, 3)), "b": np.zeros(3)})
    assert run.message.endswith("direction in b[0], b[1], b[2].")


def test_costs_without_a_minimum_say_so():
    def one_class(p):
        return jnp.logaddexp(0, -X[:, :5] @ p["w"] - p["b"]).mean() + 0.1 * abs(p["w"]).sum()

    with pytest.warns(jaxgd.ConvergenceWarning, match="b runs off"):
        jaxgd.minimize(one_class, zeros(5))
    with pytest.warns(jaxgd.ConvergenceWarning, match="without bound"):
        jaxgd.minimize(lambda w: w[0] ** 2 - 2 * w[1] + abs(w).sum(), [1, 1])


def test_a_cost_that_is_not_convex_reaches_a_minimum():
    run = jaxgd.minimize(lambda w: jnp.sum(w**4 - 4 * w**2 + 4 * abs(w)), [0.8, -0.3, -2])
    same(run.params, np.array([1, 0, -1]))  # w³ - 2w + 1 has roots at 0.618 and 1
    same(abs(jaxgd.minimize(lambda w: w**2 - 2 * abs(w), 0.0).params), np.array(1))


@pytest.mark.parametrize("index", [0, 1])
def test_the_verdict_refuses_a_wrong_zero_and_a_wrong_nonzero(index):
    problem = build_problem(
        lambda w: jnp.sum((w - np.array([1.001, 0.5])) ** 2 / 2 + abs(w)), [0, 0]
    )
    right, wrong = np.array([0.001, 0]), np.array([[0, 0], [0.001, 1e-4]])[index]
    kinds = [examine_penalised(problem.objective, x, x, True).kind for x in (right, wrong)]
    assert kinds == [Kind.MINIMUM, Kind.SHORT]
    assert penalised(problem.objective).weights == approx([1, 1])


@pytest.mark.parametrize("columns", [10, 150])
def test_argmin_differentiates_through_the_nonzeros(columns):
    def solve(alpha):
        return jaxgd.argmin(lasso, zeros(columns), (X[:, :columns], Y, alpha))["w"]

    w, slope = jax.jit(lambda alpha: jax.jvp(solve, (alpha,), (1.0,)))(0.2)
    same(w, linear_model.Lasso(0.2, tol=1e-13).fit(X[:, :columns], Y).coef_)
    kept, expected = np.flatnonzero(w), np.zeros(columns)
    expected[kept] = -np.linalg.solve(np.cov(X[:, kept].T, bias=True), np.sign(w[kept]))
    same(slope, expected)
