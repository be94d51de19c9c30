"""Expected values come from Python's own integers, or from NumPy on int64 or float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from tests.inputs.support import seen, traced, value

BYTES = np.array([0, 51, 255], np.uint8)
OTHER = np.array([200, 60, 3], np.uint8)
COUNTS = np.array([3, 100_003, 2_000_000_011], np.int32)
SECONDS = np.full(3, 1_700_000_000)


def test_integer_results_that_fit_stay_exact():
    def nanoseconds(s, n):
        return jnp.mean(s * 10**9 + n - s[0] * 10**9)

    assert seen(nanoseconds, SECONDS, np.array([0, 7, 14])) == approx(7)
    assert traced(nanoseconds, np.int32(SECONDS), np.int32([0, 7, 14])) == 7
    t = 10**12 + np.arange(3)  # the squares wrap, and their differences fit
    assert traced(lambda t: jnp.sum(t * t - t[0] * t[0]), t) == 6 * 10**12 + 5


def test_a_cost_sees_the_dtype_of_its_data():
    assert seen(lambda i: jnp.mean(i / jnp.iinfo(i.dtype).max), BYTES) == approx(0.4, rel=1e-12)
    assert seen(lambda m: np.diff(m).sum(), np.array([1, 1, 0, 0, 1, 1, 0], bool)) == approx(3)
    assert traced(lambda i: jnp.sum(~i), BYTES) == 255 + 204


def test_a_cost_is_traced_once_more_at_most_and_then_on_the_original():
    calls = []

    def cost(p, i):
        calls.append(i)
        return np.log(i + 1).sum() + np.exp(p)

    with pytest.raises(jaxgd.CostError, match="NumPy"):
        jaxgd.minimize(cost, 0, (OTHER,))
    assert [i.dtype for i in calls] == [np.uint8] * 2
    assert calls[1] is OTHER


@pytest.mark.parametrize(
    "expression",
    [
        lambda xp, i: xp.log(i) * np.pi,
        lambda xp, i: xp.log10(i) + xp.log2(i),
        lambda xp, i: xp.sin(i / 365_000 * 2 * np.pi),
        lambda xp, i: i / 86_400 - 23_148.148275,
        lambda xp, i: (i - i.mean()) / xp.std(i),
        lambda xp, i: xp.logaddexp(i / 10**9, 0),
        lambda xp, i: xp.where(i > 5, xp.sqrt(i), 1 / 3),
        lambda xp, i: xp.mean(i > 5) * i / 1_000_000_007,
        lambda xp, i: i * np.float32([1, 1, 1]) - 2_000_000_000,
    ],
)
def test_integers_become_floats_at_full_precision(expression):
    expected = expression(np, COUNTS)[-1]
    assert traced(lambda i: expression(jnp, i)[-1], COUNTS) == approx(expected, rel=1e-12)


def test_a_cast_to_float32_is_kept_and_float32_work_stays_there():
    assert traced(lambda i: (i.astype(jnp.float32) * 1)[-1], COUNTS) == 2_000_000_000
    run = jaxgd.minimize(lambda p, i: jnp.sum((p - i / 255) ** 2), np.float32(0), (BYTES,))
    assert run.params.dtype == np.float32
    assert run.params == approx(0.4, rel=1e-4)


WRAPPING = [
    lambda xp, a, b: xp.sum(a * b),
    lambda xp, a, b: xp.sum(xp.abs(a - b)),
    lambda xp, a, b: xp.sum((a - b) ** 2),
    lambda xp, a, b: xp.sum((a - b) // 7 + (a + b) % 7),
    lambda xp, a, b: xp.sum((a + b) >> 1),
    lambda xp, a, b: xp.sum(a * 300 - 1000),
    lambda xp, a, b: xp.sum(a < 300) + xp.sum(a + b > 250),
    lambda xp, a, b: xp.max(xp.maximum(a * 2, b)) + xp.argmax(a + b),
    lambda xp, a, b: a @ b + xp.diff(b)[0],
    lambda xp, a, b: xp.sort(a + b)[0] + xp.asarray(np.arange(600.0))[a + b].sum(),
    lambda xp, a, b: xp.sum(xp.where(a > b, a - b, -b) / 3),
]


@pytest.mark.parametrize("swappable", [False, True])
@pytest.mark.parametrize("expression", WRAPPING)
def test_arithmetic_that_would_wrap_is_widened(expression, swappable):
    expected = expression(np, BYTES.astype(int), OTHER.astype(int))
    found = traced(lambda a, b: expression(jnp, a, b), BYTES, OTHER, swappable=swappable)
    assert found == approx(expected, rel=1e-14)


@given(st.lists(st.integers(-(2**62), 2**62), min_size=2, max_size=2))
def test_products_beyond_64_bits_keep_their_size(pair):
    found = traced(lambda v: v[0] * v[1] + 1, np.array(pair))
    assert found == approx(pair[0] * pair[1] + 1, rel=1e-14)


def test_traced_data_and_loops_do_not_wrap_either():
    def cost(p, i):
        return jnp.sum((p - i * i) ** 2)

    assert jax.jit(lambda i: jaxgd.argmin(cost, 0.0, (i,)))(BYTES) == approx(22_542)
    total = traced(
        lambda i: jax.lax.scan(lambda c, x: (c + x * x / 7, c), np.float64(0), i)[0], BYTES
    )
    assert total == approx(67_626 / 7, rel=1e-14)


def test_a_large_factor_survives_beside_float32_parameters():
    def cost(a, i):
        return jnp.mean(a * (i * 300), where=i > 1)

    assert value(cost, np.float32(1), np.int8([1, 2, 100])) == 15_300


def test_what_leaves_a_loop_keeps_its_type():
    def total(table):
        def add(carry):
            return carry[0] + 1, carry[1] + table[carry[0]] * 2

        return jax.lax.while_loop(lambda carry: carry[0] < 3, add, (np.int32(0), np.int32(0)))[1]

    assert traced(total, np.int32([1, 20, 300])) == 642
    with pytest.raises(jaxgd.CostError, match=r"uint8 data may wrap.*test_integers.py:\d+"):
        traced(lambda rows: jax.lax.map(lambda r: r * r, rows).sum(), BYTES)


def test_what_cannot_be_widened_is_refused_with_its_line():
    with pytest.raises(jaxgd.CostError, match=r"beyond what int64.*test_integers.py:\d+"):
        traced(lambda t: jnp.sum(t**3 // 7), SECONDS)
    held = jnp.asarray(BYTES)
    with pytest.raises(jaxgd.CostError, match="beyond what uint8"):
        traced(lambda: jnp.sum(jnp.abs(held - held[::-1])))


@pytest.mark.parametrize(
    "scramble",
    [
        lambda h: (h * np.uint32(2654435761)) >> 16,
        lambda h: (h * 40503) % 1000,
        lambda h: ((h ^ (h >> 16)) * 73244474) / 2**32,
        lambda h: (h * 1664525 + 1013904223) / 2**32,
    ],
)
def test_hashes_still_wrap(scramble):
    h = COUNTS.astype(np.uint32)
    assert traced(lambda h: jnp.sum(scramble(h)), h) == approx(scramble(h).sum(), rel=1e-14)


@pytest.mark.parametrize("key", [jax.random.key(3), jax.random.PRNGKey(3)])
def test_random_keys_give_their_own_numbers(key):
    def draw(key):
        return jax.random.normal(key, (4,)).sum() + jax.random.randint(key, (3,), 0, 1000).sum()

    assert traced(draw, key) == approx(float(draw(key)), rel=1e-12)


def test_integer_work_that_is_in_range_is_not_refused():
    mask = np.arange(9) % 2 == 0
    assert seen(lambda m: jnp.sum(m, dtype=jnp.int32) // 2, mask) == approx(2)
    matrix = np.arange(2100.0) * np.ones((2100, 1))
    assert seen(lambda m: m[:, 2097:2100].mean(), matrix) == approx(2098)


def test_checks_on_concrete_data_compile_nothing(compiles):
    def cost(p, group, k):
        return jnp.sum((p[group] - k * k) ** 2)

    jaxgd.problem.problem.build_problem(cost, [0, 0], (np.int32([0, 1, 1]), BYTES))
    assert not compiles


def test_digits_that_float32_would_lose_are_refused_with_64_bit_mode_off():
    i = np.arange(50)
    with jax.enable_x64(False):
        for x in (1.7e9 + i, 1_700_000_000 + i, 1_700_000_000_000 + i):
            with pytest.raises(jaxgd.InputError, match="x would lose its digits"):
                jaxgd.minimize(lambda p, x: jnp.sum((p * x - 1) ** 2), 0, (x,))
        with pytest.raises(jaxgd.InputError, match="x would lose its digits"):
            jaxgd.regress(1.7e9 + i, 2 * i)
        assert traced(jnp.mean, 2000 + i / 7) == approx(2003.5)


def test_a_quantile_of_integers_keeps_its_digits():
    counts = np.int32([2_000_000_000, -2_000_000_000, 7, 123_456_789])
    assert traced(lambda i: jnp.percentile(i, 30), counts) == approx(-199_999_993.7, rel=1e-14)
