"""Expected values come from calling the same cost on the library's own objects."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import jaxgd
from jaxgd.inputs.frames import like, take_rows
from tests.inputs.support import seen, traced, value

X = np.array([1.0, 2, 3, 4, 8])
DATA = {
    "x": X,
    "y": 3 * X + 1,
    "g": [0, 1, 0, 1, 1],
    "tag": list("abaab"),
    "shape": -X,
    "val": X**2,
}
ROWS = [4, 2, 0, 1, 3]
W = np.array([0.5, -2.0])


def test_a_column_is_picked_by_its_name_even_if_that_is_a_number():
    def cost(p, d):
        return jnp.sum((p[0] + p[1] * d[0] - d[1]) ** 2)

    frame = pd.DataFrame(np.c_[X, 3 * X + 1])
    assert jaxgd.minimize(cost, [0, 0], (frame,)).params == approx([1, 3])
    assert jaxgd.minimize(jax.jit(cost), [0, 0], (frame,)).params == approx([1, 3])


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_a_series_has_its_own_standard_deviation(series):
    assert seen(lambda s: s.std(), series([1, 2, 3, 4])) == approx(1.2909944487)


BOTH = [
    lambda p, d: (p * d["x"] - d["y"]).std(),
    lambda p, d: (d["y"] - d["x"] * p).abs().var(ddof=0),
    lambda p, d: (p * d["shape"] / d["val"].median()).sum(),
    lambda p, d: (p * d["x"])[2] + (p * d["x"]).mean() + d["y"][3],
    lambda p, d: (p * np.log(d["x"])).std() + np.sqrt(d["x"]).var(),
    lambda p, d: (p * d["x"] * (d["tag"] == "a")).max(),
    lambda p, d: p * len(d) * d.shape[1] + d["x"].to_numpy().std(),
    lambda p, d: p * isinstance(d, pd.DataFrame | pl.DataFrame),
    lambda p, d: p * sum(d["x"]) + ("x" in d),
]
PANDAS = [
    lambda p, d: (p * d.x - d.val).iloc[1:].std() + d.x.iloc[0],
    lambda p, d: (p * (d.y - d.groupby("tag").y.transform("mean"))).pow(2).sum(),
    lambda p, d: (p * d.x.rolling(2).mean().fillna(0)).sum() + d.x.diff().sum(),
    lambda p, d: (d[["x", "val"]] @ (p * W)).std(),
    lambda p, d: (p * W * d[["x", "val"]]).sum(axis=1).var(),
    lambda p, d: (p * d[["x", "val"]]).mean()["val"] + (p * d[["x", "y"]]).std().sum(),
    lambda p, d: p * W @ d[["x", "val"]].cov() @ W,
    lambda p, d: d[["x", "val"]].mean().dot(p * W) + d.x.mul(p).std(),
    lambda p, d: (p * d.y)[d.g == 1].mean() + d.loc[d.x > 2, "y"].sum(),
    lambda p, d: p * (d.x + d.y.sort_index()).iloc[0] + (d.x[1:] - d.x[:-1]).sum(),
    lambda p, d: p * pd.concat([d.x, d.y]).std() + pd.get_dummies(d.tag).a.sum(),
    lambda p, d: sum(p * part.x.std() for _, part in d.groupby("g")),
]
POLARS = [
    lambda p, d: (p * d.filter(pl.col("g") == 1)["x"]).std(),
    lambda p, d: p * d[:, 1].std() + d["x"].cum_sum()[-1] + d[0]["y"].sum(),
]


@pytest.mark.parametrize(
    ("frame", "cost"),
    [(pd.DataFrame(DATA, ROWS), cost) for cost in BOTH + PANDAS]
    + [(pl.DataFrame(DATA), cost) for cost in BOTH + POLARS],
)
def test_a_cost_gives_what_the_library_gives(frame, cost):
    assert value(cost, 1.5, frame) == approx(cost(1.5, frame), rel=1e-13)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "cost",
    [
        lambda p, m, g: jnp.sum(jax.nn.sigmoid(m @ p) * p[g]),
        lambda p, m, g: jnp.sum(m[:, 0] * p[0]) + jnp.sum(jnp.exp(-m) @ p),
        lambda p, m, g: jax.vmap(lambda row: row @ p)(m).std() + jnp.std(g),
        lambda p, m, g: jax.lax.scan(lambda c, i: (c * p[i] + g[-1], c), 1.0, g)[0],
        lambda p, m, g: jnp.sum(p[0] * g[:, None] * m) + jax.scipy.stats.norm.logpdf(g, p[1]).sum(),
    ],
)
def test_jax_takes_frames_and_series_as_arrays(frame, cost):
    d = frame(DATA)
    expected = cost(jnp.asarray(W), jnp.c_[X, X**2], jnp.array(DATA["g"]))
    assert value(cost, W, d[["x", "val"]], d["g"]) == approx(float(expected))


def test_frames_go_on_working_when_other_data_is_needed_concretely():
    def cost(p, d, power, names):
        return jnp.sum(p * d[names] ** power) if power > 1 else p

    assert value(cost, 2.0, pd.DataFrame(DATA), 2.0, ["x"]) == 2 * 94
    assert value(lambda p, s, k: p * (s * k).diff().sum(), 2.0, pd.Series(X), 0.5) == 7


def test_dates_serve_once_the_library_has_made_numbers_of_them():
    t = pd.Series(pd.date_range("2020-01-01", periods=3))
    assert traced(lambda t: jnp.sum((t - t[0]).dt.days), t) == 3
    with pytest.raises(jaxgd.InputTypeError, match="dates"):
        traced(lambda t: jnp.ones(3) @ t, t)


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_integer_columns_do_not_wrap(series):
    assert traced(lambda s: (s * 300 - s**2).sum(), series(np.uint8([200, 250]))) == 32_500
    assert traced(lambda s: jnp.sum(s * s), series([10**12])) == approx(1e24)
    assert traced(lambda s: jnp.log(s).sum() * np.pi, series(np.int32([7]))) == np.log(7) * np.pi


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda p, s: (p * s).diff().sum(), r"`.diff` is asked of a pandas"),
        (lambda p, s: ((p * s)[1:] - (p * s)[:-1]).sum(), "different row labels"),
        (lambda p, s: p * s[7], r"label 7.*iloc"),
        (lambda p, s: jnp.sum(p * jnp.exp(s) - s.sort_index()), "different orders"),
        (lambda p, s: np.exp(p * s).sum(), "NumPy"),
    ],
)
def test_what_cannot_be_done_as_the_library_would_gets_a_message(cost, message):
    with pytest.raises(jaxgd.JaxgdError, match=message):
        value(cost, 1.0, pd.Series(X, ROWS))


def test_rows_are_never_paired_against_their_labels():
    x, y = pd.Series(X, ROWS).drop(0), pd.Series(3 * X + 1, ROWS).drop(1)
    pair = collections.namedtuple("pair", "x y")
    with pytest.raises(jaxgd.InputError, match="labels"):
        jaxgd.regress(x, y)
    with pytest.raises(jaxgd.InputError, match=r"d.a.x and d.b\[0\] have different row labels"):
        jaxgd.minimize(
            lambda p, d: jnp.sum((p * jnp.sqrt(d["a"].x) - jnp.log(d["b"][0])) ** 2),
            1,
            ({"a": pair(x, None), "b": [y]},),
        )


def test_data_sets_whose_rows_never_meet_may_have_different_labels():
    first, second = pd.Series([1, 2]), pd.Series([3, 6], [1, 2])

    def cost(p, a, b):
        return jnp.sum((p - a) ** 2) + jnp.sum((p - b) ** 2)

    assert jaxgd.minimize(cost, 0, (first, second)).params == approx(3)


def test_a_missing_value_is_traced_to_its_column():
    frame = pd.DataFrame({"x": [1, np.nan], "y": [1, 2], "unused": np.nan})
    with pytest.raises(jaxgd.NotFiniteError, match=r"d\['x'\]"):
        jaxgd.minimize(lambda p, d: ((p * d.x - d.y) ** 2).sum(), 1, (frame,))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_new_data_is_made_like_the_old(frame):
    template = take_rows(frame({"a": X, "b": X}), slice(0))
    assert like(template, [[1, 2]])["b"].to_list() == [2]
    assert like(template, {"b": [3, 4], "a": 0})["a"].to_list() == [0, 0]
    assert take_rows(like(template["a"], X), X > 3).to_list() == [4, 8]


def test_polars_takes_ddof_first_and_a_row_may_mix_numbers_with_dates():
    assert value(lambda p, s: (s * p).std(0), 2.0, pl.Series([1.0, 3.0])) == approx(2)
    frame = pd.DataFrame({"x": [1.0, 2.0], "day": pd.date_range("2020", periods=2)})
    assert value(lambda p, d: sum(p * row["x"] for _, row in d.iterrows()), 2.0, frame) == 6


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpys_other_kinds_of_array_keep_their_meaning_or_are_refused():
    assert value(lambda p, r: p * r.a.sum(), 1.0, np.rec.array([(1, 2), (3, 4)], names="a,b")) == 4
    matrix = np.matrix([[1.0, 2], [3, 4]])
    assert value(lambda w, m: jnp.sum(2.0 * m @ w), [1, 1], matrix) == 20
    with pytest.raises(jaxgd.InputError, match=r"np\.matrix.*write @"):
        value(lambda w, m: jnp.sum(m * w), np.ones((2, 1)), matrix)


def test_rows_that_an_object_holds_are_not_paired_against_their_labels():
    def product(p, d):
        return p * jnp.asarray(d.x) @ jnp.asarray(d.y)

    x = pd.Series([1.0, 2.0])
    with pytest.raises(jaxgd.InputError, match=r"arg0\.x and arg0\.y .* different orders"):
        value(product, 1.0, types.SimpleNamespace(x=x, y=x[::-1]))
    assert value(product, 1.0, types.SimpleNamespace(x=x, y=x, test=x.set_axis([2, 3]))) == 5


def test_a_series_may_become_complex_on_the_way():
    def gain(p, w):
        return jnp.sum(jnp.abs(1 / (1 + 1j * w * p)))

    assert value(gain, 0.5, pd.Series([1.5, 0])) == approx(0.8 + 1)
