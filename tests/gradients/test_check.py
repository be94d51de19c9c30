import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from tests.worked import START, data_a, line, line_gradient


def scaled(factor):
    return lambda *a: {name: factor * value for name, value in line_gradient(*a).items()}


@given(st.integers(-20, 20))
def test_a_missing_factor_is_found_at_any_scale_of_cost(power):
    def check(share):
        def formula(p, k, *data):
            return scaled(k * share)(p, *data)

        args = (10.0**power, *data_a())
        return jaxgd.check_gradient(lambda p, k, *d: k * line(p, *d), START, args, gradient=formula)

    assert check(1).ok
    assert (check(0.5).ok, check(0.5).cause) == (False, "factor")
    assert "0.5 times" in check(0.5).message


@given(st.integers(-12, 12), st.sampled_from([0.0, 0.7]))
def test_differences_are_right_at_any_scale_of_parameter(power, where):
    unit = 10.0**power
    report = jaxgd.check_gradient(lambda p, u: 2 + jnp.sin(p / u), where * unit, (unit,))
    assert report.ok
    assert report.numeric * unit == approx(np.cos(where), rel=1e-6)


def test_at_the_minimum_the_right_formula_passes_and_half_of_it_fails(a):
    best = dict(zip(["b1", "b0"], np.polyfit(*a, 1)))
    jaxgd.assert_gradient(line, best, a, gradient=line_gradient)
    with pytest.raises(AssertionError, match=r"0\.5 times"):
        jaxgd.assert_gradient(line, best, a, gradient=scaled(0.5))


def swapped(*arguments):
    return dict(zip(["b1", "b0"], line_gradient(*arguments).values()))


def without_x(p, x, y):
    return dict.fromkeys(p, np.mean(p["b0"] + p["b1"] * x - y))


@pytest.mark.parametrize(
    ("formula", "cause", "wrong", "words"),
    [
        (scaled(-1), "sign", ("b0", "b1"), "sign"),
        (scaled(100), "factor", ("b0", "b1"), "n = 100"),
        (swapped, "swapped", ("b0", "b1"), "b0 is the true b1"),
        (without_x, "formula", ("b1",), "chain rule"),
    ],
)
def test_the_slip_is_named(a, formula, cause, wrong, words):
    report = jaxgd.check_gradient(line, START, a, gradient=formula)
    assert (report.ok, report.cause, report.wrong) == (False, cause, wrong)
    assert words in report.message


def test_a_forgotten_penalty_is_a_missing_term(a):
    def ridge(p, *data):
        return line(p, *data) + 1.5 * p["b1"] ** 2

    report = jaxgd.check_gradient(ridge, START, a, gradient=line_gradient)
    assert (report.cause, report.wrong) == ("missing term", ("b1",))
    assert "3 times the parameter" in report.message


def test_a_kink_and_a_wrong_custom_rule_are_told_from_a_wrong_formula():
    report = jaxgd.check_gradient(lambda p: jnp.abs(p).sum(), [0, 1], gradient=np.sign)
    assert (report.ok, report.cause) == (True, "kink")
    sine = jax.custom_jvp(lambda p: jnp.sin(p))
    sine.defjvp(lambda p, t: (jnp.sin(p[0]), -jnp.cos(p[0]) * t[0]))
    report = jaxgd.check_gradient(sine, 1, gradient=np.cos)
    assert (report.ok, report.cause) == (False, "custom rule")


def test_one_wrong_component_among_many_is_found():
    def formula(p):
        return np.cos(p) * np.where(np.arange(p.size) == 54_321, -1, 1)

    point = np.linspace(0, 1, 100_000)
    report = jaxgd.check_gradient(lambda p: jnp.sum(jnp.sin(p)), point, gradient=formula)
    assert (report.cause, report.wrong) == ("sign", ("p[54321]",))


@pytest.mark.parametrize(
    "loss", [jnp.abs, jnp.square, lambda u: u * (0.3 - (u < 0)), lambda u: 1e4 + jnp.sin(u)]
)
def test_a_right_gradient_is_not_blamed_in_float32(loss):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(500, 3)).astype("f"), random.normal(size=500).astype("f")
    for params in random.normal(size=(5, 3)).astype("f"):
        assert jaxgd.check_gradient(lambda p: jnp.mean(loss(X @ p - y)), params).ok


def test_a_wrong_rule_among_kinks_is_found_in_float32():
    absolute = jax.custom_jvp(lambda u: jnp.abs(u))
    absolute.defjvp(lambda u, du: (jnp.abs(u[0]), 2 * jnp.sign(u[0]) * du[0]))
    y = np.random.default_rng(0).normal(size=500).astype("f")
    report = jaxgd.check_gradient(lambda p: jnp.mean(absolute(p - y)), np.float32(0.7))
    assert report.cause == "custom rule"


def test_a_numpy_cost_is_checked_against_its_formula():
    def cost(p):
        return np.sum(np.sin(p) ** 2)

    assert jaxgd.check_gradient(cost, [1, 2], gradient=lambda p: np.sin(2 * p)).ok
    assert jaxgd.check_gradient(cost, [1, 2], gradient=lambda p: -np.sin(2 * p)).cause == "sign"


def test_a_small_check_compiles_nothing(compiles):
    assert jaxgd.check_gradient(lambda p: jnp.sum(jnp.cosh(p) * p[0]), np.ones(7)).ok
    assert not compiles
