import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import jaxgd
from tests.worked import EXACT_A, START, line


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        tuple,
        pd.Series,
        pl.Series,
        jnp.asarray,
        np.ma.array,
        lambda v: v.astype(object),
    ],
)
def test_data_as_users_hold_it_gives_the_same_result(a, hold):
    assert jaxgd.minimize(line, START, tuple(map(hold, a))).params == approx(EXACT_A)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_data_frame_serves_by_column_or_as_a_matrix(a, frame):
    table = frame({"x": a[0], "y": a[1], "note": ["text"] * 100})
    run = jaxgd.minimize(lambda p, t: line(p, t["x"], t.y), START, (table,))
    assert run.params == approx(EXACT_A)
    features = frame({"one": np.ones(100), "x": a[0]})
    run = jaxgd.minimize(lambda p, m, y: jnp.sum((m @ p - y) ** 2), [0, 0], (features, a[1]))
    assert run.params == approx(list(EXACT_A.values()))


def test_parameters_come_back_in_the_users_structure_and_order():
    pair = collections.namedtuple("pair", "left right")

    def cost(p):
        z, inner = p.values()
        return (z - 1) ** 2 + jnp.sum((inner.left - 2) ** 2) + jnp.sum((inner.right["m"] - 3) ** 2)

    run = jaxgd.minimize(cost, {"z": 0, "a": pair([0, 0], {"m": np.zeros((2, 2), int)})})
    assert list(run.params) == ["z", "a"]
    assert run.params["z"] == approx(1)
    assert run.params["a"].left == approx([2, 2])
    assert run.params["a"].right["m"] == approx(np.full((2, 2), 3))


def test_an_integer_start_becomes_float64_and_float32_stays(a):
    assert jaxgd.minimize(lambda p: (p - 2.5) ** 2, 1).params == approx(2.5)
    single = jax.tree.map(np.float32, (START, a))
    run = jaxgd.minimize(line, *single)
    assert run.converged
    assert run.params["b0"].dtype == np.float32


@pytest.mark.parametrize(
    "x",
    [1_700_000_000_000 + 1000 * np.arange(8), np.array([200, 250], np.uint8), np.int32([10**5])],
)
def test_integer_arithmetic_does_not_wrap(x):
    expected, held = np.mean(x.astype(float) ** 2 + x - 2.0 * x), jnp.asarray(x)
    as_argument = jaxgd.minimize(lambda p, x: jnp.mean((p - (x**2 + x - 2 * x)) ** 2), 1, (x,))
    assert as_argument.params == approx(expected)
    closed_over = jaxgd.minimize(lambda p: jnp.mean((p - held * held) ** 2), 1)
    assert closed_over.params == approx(np.mean(x.astype(float) ** 2))


def test_differences_of_nanosecond_timestamps_stay_exact():
    t = 1_700_000_000_000_000_000 + np.arange(4)
    assert jaxgd.minimize(
        lambda p, t: jnp.sum((p - (t - t[0]) ** 2) ** 2), 0, (t,)
    ).params == approx(3.5)


def test_integer_labels_index_and_booleans_mask():
    def cost(p, group, y, use):
        return jnp.sum(jnp.where(use, p[group] - y, 0) ** 2) + jnp.sum(~use)

    args = [0, 1, 1, 0], [1, 2, 4, 100], [True, True, True, False]
    assert jaxgd.minimize(cost, [0, 0], args).params == approx([1, 3])


def test_numpy_and_branches_on_data_alone_are_fine():
    def cost(p, x, power, mode):
        return jnp.sum((p - np.log(x[x > 0])) ** 2) if power > 0 and mode == "log" else p

    assert jaxgd.minimize(cost, 1, ([0, 1, math.e**2], 0.5, "log")).params == approx(1)


def test_a_column_against_a_vector_is_refused_with_both_shapes():
    x = np.arange(4)
    y = 2 * x[:, None] + 1
    for call in (lambda: (line, START, (x, y)), lambda: (lambda p: line(p, x, y), START)):
        with pytest.raises(ValueError, match=r"\(4, 1\).*\(4,\)"):
            jaxgd.minimize(*call())
    assert jaxgd.minimize(line, START, (x[:, None], y)).params == approx({"b0": 1, "b1": 2})


def test_a_deliberate_pairwise_cost_runs():
    x = np.arange(4.0)
    run = jaxgd.minimize(
        lambda p, x, y: jnp.sum(((p + x)[None, :] - y) ** 2), 0, (x, x[:, None] + 2)
    )
    assert run.params == approx(2)
    run = jaxgd.minimize(lambda p, x: jnp.sum((p - jnp.abs(x[:, None] - x)) ** 2), 0, (x,))
    assert run.params == approx(1.25)


def square(p, *_):
    return jnp.sum(p**2)


@pytest.mark.parametrize(
    ("cost", "start", "options", "message"),
    [
        (lambda p: p**2, [1, 2], {}, r"shape \(2,\).*jnp.sum"),
        (lambda p: None, 1, {}, "return"),
        (lambda p: (p, p), 1, {}, "tuple"),
        (lambda p: p * 1j, 1, {}, "complex"),
        (lambda p: np.exp(p), 1, {}, r"test_inputs.py:\d+.*jnp.exp"),
        (lambda p: math.exp(p), 1, {}, "jax.numpy"),
        (lambda p: p if p > 0 else -p, 1, {}, "jnp.where"),
        (lambda p: 3.0, 1, {}, "does not depend"),
        (lambda p: p["b"], {"a": 1}, {}, "KeyError"),
        (3, 1, {}, "must be a function"),
        (line, START, {"args": ([1, 2, 3], [1, 2])}, r"x has shape \(3,\), y has shape \(2,\)"),
        (line, START, {"args": ([], [])}, "x is empty"),
        (line, START, {"args": ([1j], [1])}, "x is complex"),
        (line, START, {"args": (["1"], [1])}, "x holds text"),
        (line, START, {"args": ([[1, 2], [3]], [1])}, "unequal lengths"),
        (line, START, {"args": ([1, 2], np.ma.array([1, 2], mask=[0, 1]))}, "y has masked.*row 1"),
        (line, START, {"args": (pd.date_range("2020", periods=2), [1, 2])}, "dates"),
        (square, "1", {}, "text"),
        (square, [], {}, "empty"),
        (square, [1, math.nan], {}, r"nan for p\[1\]"),
        (square, 1, {"steps": 0}, "steps"),
        (square, 1, {"steps": 2.5}, "steps"),
        (square, 1, {"method": "BFGS"}, "method must be"),
        (square, 1, {"method": jaxgd.gradient_descent}, "Call it"),
        (square, 1, {"stop": 1e-6}, "stop must be"),
        (square, 1, {"device": "tpu"}, "no 'tpu' device"),
        (square, np.ones(30_000), {"method": jaxgd.newton()}, "7.2 GB"),
        (square, [1, 1], {"bounds": ([0, 0], [5, 9])}, r"\[\(0, 5\), \(0, 9\)\]"),
        (square, [1, 1], {"bounds": [(0, 1)]}, "2 .low, high. pairs"),
        (square, 1, {"bounds": (2, 3)}, "outside its bounds"),
        (square, 1, {"bounds": (2, 0)}, "low <= high"),
        (line, START, {"args": ([1], [1]), "bounds": {"b11": (0, 1)}}, "Did you mean 'b1'"),
    ],
)
def test_bad_input_gets_an_error_in_the_users_terms(cost, start, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        jaxgd.minimize(cost, start, **options)
    assert isinstance(caught.value, jaxgd.JaxgdError)


@pytest.mark.parametrize("rate", [0, -1, math.inf, math.nan, "0.1", [0.1], True])
def test_a_senseless_rate_is_refused(rate):
    with pytest.raises(jaxgd.JaxgdError, match="learning_rate"):
        jaxgd.gradient_descent(rate)


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.grad, lambda f: lambda a: jax.vmap(f)(jnp.ones(2))]
)
def test_minimize_under_a_trace_points_to_argmin(transform):
    with pytest.raises(TypeError, match=r"jaxgd\.argmin"):
        transform(lambda a: jaxgd.minimize(lambda p: (p - a) ** 2, 0).params)(1.0)


def test_an_index_out_of_range_is_refused_and_not_clamped():
    with pytest.raises(ValueError, match="Index 2 is out of range for an axis of length 2"):
        jaxgd.minimize(lambda p: p[0] ** 2 + p[2] ** 2, [1, 1])
    with pytest.raises(ValueError, match=r"Index 3 .* count from 1"):
        jaxgd.minimize(lambda p, group: jnp.sum(p[group] ** 2), [1, 1, 1], ([1, 2, 3],))


def test_pandas_labels_are_respected():
    run = jaxgd.minimize(lambda p: (p["a"] - 1) ** 2 + p["b"] ** 2, pd.Series({"b": 1, "a": 0}))
    assert run.params == approx({"b": 0, "a": 1})
    x = pd.Series([1, 2, 3])
    with pytest.raises(ValueError, match="different orders"):
        jaxgd.minimize(line, START, (x, x[::-1]))
    with pytest.raises(ValueError, match="to_numpy"):
        jaxgd.minimize(lambda p: jnp.sum(p * x) ** 2, 1)


def test_a_huge_matrix_in_column_order_is_copied_whole():
    x = np.random.default_rng(0).normal(size=(2, 2_200_000)).T
    fit = jaxgd.regress(x, x @ [2, -3] + 1)
    first = x[0].copy()
    x[:] = 0
    assert list(fit.params.values()) == approx([1, 2, -3])
    assert fit.x[0].tolist() == first.tolist()
