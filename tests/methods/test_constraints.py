"""Constraints in `minimize`. Expected values are by hand, or from SciPy."""

import contextlib
import json
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd import at_least, at_most, equal
from jaxgd.problem.sparse_matrices import probed


def square(w):
    return w @ w


def on_a_disc(**options):
    """The lowest x + y with x² + y² <= r is -sqrt(2 r), whose slope at r = 2 is -1/2."""
    constraints = {"disc": at_most(square, 2), "slack": at_least(lambda w: w[0], -5)}
    return jaxgd.minimize(jnp.sum, [3.0, 0.5], constraints=constraints, **options)


def test_it_reports_each_constraint_by_name(either_way):
    run = on_a_disc()
    assert run.converged
    assert (run.params, run.cost) == (approx([-1, -1]), approx(-2))
    assert run.constraints == approx({"disc": 2, "slack": -1})
    assert run.multipliers == approx({"disc": -0.5, "slack": 0})
    assert run.binding == {"disc": True, "slack": False}
    assert run.violation < 1e-12
    assert run.history.cost == approx(run.history.params.sum(1))
    assert "disc" in repr(run)
    assert json.loads(json.dumps(run.to_dict()))["multipliers"]["slack"] == 0


def test_a_small_problem_compiles_nothing(compiles):
    cap = at_most(lambda w: jnp.exp(w).sum(), 3)
    run = jaxgd.minimize(lambda w: -w.sum(), [0, 1, 2], bounds=(-1, 9), constraints=cap)
    assert run.params == approx(np.zeros(3), abs=1e-9)
    assert not compiles


def test_a_run_resumes_as_if_it_had_never_stopped():
    whole, resumed = on_a_disc(), jaxgd.resume(on_a_disc(steps=3))
    np.testing.assert_array_equal(resumed.history.cost, whole.history.cost)


def test_a_pickled_run_keeps_its_constraints():
    run = jaxgd.minimize(square, [3, 0], constraints=equal(jnp.sum, 1), steps=1)
    assert jaxgd.resume(pickle.loads(pickle.dumps(run))).params == approx([0.5, 0.5])


@pytest.mark.parametrize("method", [jaxgd.newton(), jaxgd.bfgs(), jaxgd.lbfgs()], ids=str)
def test_the_adaptive_methods_honour_constraints(method):
    run = on_a_disc(method=method)
    assert (run.converged, run.params) == (True, approx([-1, -1]))


@pytest.mark.parametrize("method", [jaxgd.gradient_descent(0.1), optax.adam(0.1)])
def test_other_methods_refuse_them(method):
    with pytest.raises(jaxgd.InputError, match="cannot honour constraints"):
        on_a_disc(method=method)


@pytest.mark.parametrize(
    "constraint",
    [
        {"type": "ineq", "fun": lambda x, b: x[0] + 2 * x[1] - b, "args": (5,)},
        {"type": "eq", "fun": lambda x: float(np.dot([1, 2], x)) - 5},
        scipy.optimize.LinearConstraint([1, 2], 5, 7),
        scipy.optimize.LinearConstraint(scipy.sparse.csr_array([[1, 2], [1, 0]]), [5, 0]),
        scipy.optimize.NonlinearConstraint(lambda x: [x[0] + 2 * x[1], x[0]], [5, -9], np.inf),
        scipy.optimize.Bounds([1, 2], np.inf),
    ],
)
def test_scipys_forms_mean_what_they_do_there(constraint):
    run = jaxgd.minimize(square, [0, 0], constraints=constraint)
    assert (run.converged, run.params) == (True, approx([1, 2]))


@given(st.lists(st.integers(-9, 9), min_size=7, max_size=7))
def test_units_do_not_matter(powers):
    """Hock and Schittkowski's problem 71, whose published minimum is 17.0140173."""
    (cost, first, second), units = 10.0 ** np.array(powers[:3]), 10.0 ** np.array(powers[3:])

    def scaled(function):
        return lambda p, factor, units: factor * function(p / units)

    constraints = [
        at_least(scaled(lambda x: x[0] * x[1] * x[2] * x[3]), 25 * first, (first, units)),
        equal(scaled(square), 40 * second, (second, units)),
    ]
    run = jaxgd.minimize(
        scaled(lambda x: x[0] * x[3] * x[:3].sum() + x[2]),
        [1, 5, 5, 1] * units,
        (cost, units),
        bounds=list(zip(units, 5 * units)),
        constraints=constraints,
    )
    assert (run.converged, run.cost / cost) == (True, approx(17.0140173))
    assert run.multipliers[0] * first / cost == approx(0.5522937, rel=1e-5)


@given(st.integers(0, 10**6))
def test_a_linear_programme_has_the_cost_and_the_prices_of_linprog(seed):
    random = np.random.default_rng(seed)
    prices, uses, stock = random.normal(size=5), random.normal(size=(8, 5)), random.normal(1, 1, 8)
    expected = scipy.optimize.linprog(prices, uses, stock, bounds=(0, 9))
    limits = at_most(lambda x, uses: uses @ x, stock, (uses,))
    with contextlib.nullcontext() if expected.success else pytest.warns(match="None exists"):
        run = jaxgd.minimize(
            lambda x, c: c @ x, np.zeros(5), (prices,), bounds=(0, 9), constraints=limits
        )
    assert run.status == ("converged" if expected.success else "infeasible")
    if expected.success:
        assert run.cost == approx(expected.fun, abs=1e-9)
        assert run.multipliers[0] == approx(expected.ineqlin.marginals, abs=1e-7)


@given(st.integers(0, 10**6), st.sampled_from([0, 15, 45]))
def test_a_planted_minimum_of_a_convex_problem_is_found(seed, rank):
    """The linear term is chosen so that `x` meets the KKT conditions, some of them degenerately."""
    random = np.random.default_rng(seed)
    root, rows, x = (
        random.normal(size=(45, 45)),
        random.normal(size=(30, 45)),
        random.normal(size=45),
    )
    root[rank:] = 0
    x, binds = x.clip(0), random.random(30) < 0.5
    prices, pushes = (
        binds * random.normal(size=30).clip(0),
        (x == 0) * random.normal(size=45).clip(0),
    )
    slopes = pushes - root.T @ root @ x - prices @ rows

    def cost(x, root, slopes):
        return square(root @ x) / 2 + slopes @ x

    limits = at_most(lambda x, rows: rows @ x, rows @ x + ~binds, (rows,))
    run = jaxgd.minimize(cost, np.ones(45), (root, slopes), bounds=(0, 9), constraints=limits)
    assert (run.converged, run.cost) == (True, approx(cost(x, root, slopes), abs=1e-7))


def test_the_dual_of_a_support_vector_machine_has_no_gap():
    random = np.random.default_rng(0)
    points = random.normal(size=(300, 4))
    labels = np.sign(points[:, 0] + random.normal(size=300))
    signed = points * labels[:, None]
    run = jaxgd.minimize(
        lambda a: square(a @ signed) / 2 - a.sum(),
        np.zeros(300),
        bounds=(0, 1),
        constraints=equal(lambda a: a @ labels, 0),
    )
    weights, bias = run.params @ signed, -run.multipliers[0]
    primal = square(weights) / 2 + (1 - labels * (points @ weights + bias)).clip(0).sum()
    assert (run.converged, -run.cost) == (True, approx(primal))


def test_scipys_forms_read_a_dict_as_one_vector_in_its_order():
    line = scipy.optimize.LinearConstraint([1, 2], 5, 5)
    run = jaxgd.minimize(lambda p: p["a"] ** 2 + p["b"] ** 2, {"b": 0, "a": 0}, constraints=line)
    assert run.params == approx({"b": 1, "a": 2})


def cusp(x):
    return (1 - x[0]) ** 3 - x[1]


def two_discs(x):
    return (x[0] - np.array([0, 2])) ** 2 + (x[1] - 1) ** 2


@pytest.mark.parametrize(
    ("cost", "start", "constraints", "lowest"),
    [
        (jnp.sum, [1], equal(square, 0), 0),
        (
            lambda x: (x[0] - 2) ** 2 + x[1] ** 2,
            [0, 0],
            [at_least(cusp, 0), at_least(lambda x: x, 0)],
            1,
        ),
        (lambda x: x[1], [0.3, 0.5], at_most(two_discs, 1), 1),
        (lambda x: square(x - 1), [1, 1], equal(lambda x: x[0] * x[1], 0), 1),
        (jnp.sum, [0, 0], equal(square, 2), -2),
        (lambda x: x[0], [1, 0], equal(square, 1), -1),
        (square, [0, 0, 0], at_least(lambda x: x[0] * x[1] * x[2], 1), 3),
        (lambda x: -(x**3), 0.5, at_most(lambda x: x, 1), -1),
        (lambda x: -jnp.exp(x), 0, at_most(lambda x: x, 30), -np.exp(30)),
        (lambda x: 0, [1, 1], equal(square, 4), 0),
        (jnp.sum, [0, 0], at_most(jnp.linalg.norm, 2**0.5), -2),
    ],
    ids=[
        *("double root", "cusp", "discs that touch", "complementarity", "no gradient at the start"),
        *("start at the maximum", "trap at zero", "cubic", "exponential", "no cost", "norm"),
    ],
)
def test_degenerate_and_awkward_problems_are_no_obstacle(cost, start, constraints, lowest):
    run = jaxgd.minimize(cost, start, constraints=constraints)
    assert (run.converged, run.cost) == (True, approx(lowest, abs=1e-4))
    assert run.violation < 1e-12


def test_repeated_constraints_share_a_multiplier_that_is_flagged():
    constraints = [equal(jnp.sum, 2), equal(lambda w: 2 * w.sum(), 4), equal(lambda w: w[0], 0)]
    run = jaxgd.minimize(square, [0, 0, 0], constraints=constraints)
    assert run.multipliers[0] + 2 * run.multipliers[1] == approx(2)
    assert run.unique_multipliers == {0: False, 1: False, 2: True}
    assert "not unique" in repr(run)


def test_an_orthogonal_frame_finds_the_lowest_eigenvalues():
    """Any rotation of the frame is as low, and has other multipliers."""
    random = np.random.default_rng(0)
    matrix, frame = np.cov(random.normal(size=(6, 9))), equal(lambda q: q.T @ q, np.eye(3))
    start = random.normal(size=(6, 3))
    run = jaxgd.minimize(lambda q: jnp.trace(q.T @ matrix @ q), start, constraints=frame)
    assert (run.converged, run.cost) == (True, approx(np.linalg.eigvalsh(matrix)[:3].sum()))


def test_a_square_root_does_not_stick_to_its_bound():
    def utility(x):
        return -jnp.sqrt(x) @ np.array([1, 2, 3])

    run = jaxgd.minimize(utility, [1, 1, 1], bounds=(0, None), constraints=at_most(jnp.sum, 14))
    assert run.params == approx([1, 4, 9])


@pytest.mark.parametrize(
    ("norm", "limit", "nearest", "multiplier"),
    [(jnp.sum, 2, [1.75, 0, 0, 0.25], -2.5), (jnp.max, 1, [1, -1, 0.2, 1], -5)],
)
def test_a_constraint_may_have_kinks(norm, limit, nearest, multiplier):
    ball, target = at_most(lambda x: norm(abs(x)), limit), np.array([3, -1, 0.2, 1.5])
    run = jaxgd.minimize(lambda x: square(x - target), np.zeros(4), constraints=ball)
    assert (run.converged, run.params) == (True, approx(nearest, abs=1e-5))
    assert run.multipliers[0] == approx(multiplier, rel=1e-4)
    assert run.violation < 1e-9


def test_a_linear_conflict_is_proved_and_named():
    """At a total of 1.25 both miss by 0.75, and either misses by more at any other."""
    constraints = {"enough": at_least(jnp.sum, 2), "cap": at_most(lambda w: 3 * w.sum(), 3)}
    constraints["idle"] = at_most(lambda w: w[0], 9)
    with pytest.warns(match="None exists: no point meets enough and cap together"):
        run = jaxgd.minimize(square, [0, 0], constraints=constraints)
    assert (run.status, run.converged, run.feasible) == ("infeasible", False, False)
    assert run.violation == approx(0.75, rel=1e-2)


def test_a_curved_conflict_is_named_but_not_claimed_as_proved():
    constraints = {"disc": at_most(square, 1), "line": at_least(jnp.sum, 3)}
    with pytest.warns(match="Near here, no point meets disc and line"):
        run = jaxgd.minimize(jnp.sum, [0, 0], constraints=constraints)
    assert (run.status, run.violation) == ("infeasible", approx(1, rel=1e-2))
    assert "None exists" not in run.message


@pytest.mark.parametrize(
    ("constraint", "unbounded"),
    [(equal(lambda x: x[0] - x[1], 0), True), (at_least(lambda x: x[0] - jnp.exp(x[1]), 0), False)],
)
def test_no_minimum_is_claimed_where_there_is_none(constraint, unbounded):
    with pytest.warns(jaxgd.ConvergenceWarning):
        run = jaxgd.minimize(lambda x: x[0], [1, 1], constraints=constraint)
    assert (run.converged, run.status == "unbounded") == (False, unbounded)


def test_huge_parameters_do_not_pass_off_a_conflict_as_rounding():
    gap = [at_least(jnp.diff, 1), at_most(jnp.diff, 0)]
    with pytest.warns(jaxgd.ConvergenceWarning):
        run = jaxgd.minimize(lambda x: square(x - 1e20), [0, 0], constraints=gap)
    assert (run.converged, run.feasible) == (False, False)


def test_a_jacobian_that_is_too_large_is_refused():
    rows = at_most(lambda x: jnp.tile(x, 1000), 1)
    with pytest.raises(jaxgd.InputError, match="200,000,000 numbers"):
        jaxgd.minimize(square, np.zeros(500), constraints=rows)


def test_a_saddle_among_many_parameters_is_left():
    """The start is the second eigenvector, where the gradient is balanced exactly."""
    start, values = np.eye(600)[1], np.arange(1, 601)
    run = jaxgd.minimize(lambda x: values @ x**2, start, constraints=equal(square, 1))
    assert (run.converged, run.cost) == (True, approx(1))


def test_ten_thousand_weights_on_a_simplex_are_those_of_sorting():
    target = np.random.default_rng(0).normal(size=10_000) / 100
    ranked = np.sort(target)[::-1]
    levels = (ranked.cumsum() - 1) / np.arange(1, 10_001)
    expected = np.maximum(target - levels[ranked > levels][-1], 0)
    run = jaxgd.minimize(
        lambda w: square(w - target), 0 * target, bounds=(0, 1), constraints=equal(jnp.sum, 1)
    )
    assert (run.converged, run.params) == (True, approx(expected, abs=1e-12))
    assert ((run.params == 0) == (expected == 0)).all()


def test_a_control_problem_of_five_thousand_variables():
    """Moving a unit mass by 1 in a time of 1 takes an effort of 12 distance², by hand."""
    steps = 1667

    def dynamics(p):
        states = jnp.vstack([np.zeros(2), p["states"]])
        return jnp.diff(states, axis=0) - jnp.stack([states[:-1, 1], p["force"]], 1) / steps

    run = jaxgd.minimize(
        lambda p: square(p["force"]) / steps,
        {"states": np.zeros((steps, 2)), "force": np.zeros(steps)},
        constraints={"law": equal(dynamics, 0), "end": equal(lambda p: p["states"][-1], [1, 0])},
    )
    assert (run.converged, run.cost) == (True, approx(12, rel=1e-5))
    assert run.multipliers["end"][0] == approx(24, rel=1e-4)
    assert run.unique_multipliers["end"].all()


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 40]))
def test_a_sparse_jacobian_is_read_off_its_products(seed, per_row):
    matrix = scipy.sparse.random_array((150, 700), density=per_row / 700, rng=seed).toarray()
    found = probed(lambda v: v @ matrix.T, lambda w: w @ matrix, matrix.shape, matrix.dtype)
    np.testing.assert_allclose(found.toarray(), matrix, 1e-12)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (jnp.sum, "must be jaxgd.equal"),
        ({"a": at_most(lambda w: w.sum() <= 1, 1)}, "not a comparison"),
        ({"a": at_most(lambda w: None, 1)}, "`return` missing"),
        ({"a": at_most(lambda w: w, [1, 2, 3])}, r"constraints\['a'\] gives shape \(2,\)"),
        (at_most(jnp.sum, np.nan), "nan"),
        (at_least(lambda w: jnp.log(w[0] - 5), 0), "must be where its function is finite"),
        (scipy.optimize.LinearConstraint([1, 2, 3], 0, 1), "3 columns, for 2 parameters"),
        ({"type": "less", "fun": jnp.sum}, '"eq" or "ineq"'),
    ],
)
def test_a_bad_constraint_is_refused_by_name(constraints, message):
    with pytest.raises(jaxgd.JaxgdError, match=message):
        jaxgd.minimize(square, [1, 2], constraints=constraints)
