import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from pytest import approx

import jaxgd
from jaxgd.program.program import trace
from jaxgd.runtime import cache
from tests.worked import START, line


def test_a_new_rate_step_count_start_or_data_compiles_nothing(a, compiles, either_way):
    x, y = a
    jaxgd.minimize(line, START, a, method=jaxgd.gradient_descent(5e-4), steps=10)
    compiles.clear()
    method = jaxgd.gradient_descent(1e-4)
    jaxgd.minimize(line, {"b0": 3.5, "b1": 0}, (x + 1, 2 * y), method=method, steps=54_321)
    assert not compiles


def test_fresh_lambdas_over_other_arrays_and_numbers_share_one_compile(compiles, either_way):
    for i, weight in enumerate([0.1, 0.3, 0.7]):
        target = np.array([1.0, 2.0]) + i
        run = jaxgd.minimize(
            lambda p, t=target, w=weight: jnp.sum((p - t) ** 2) + w * jnp.sum(p**2), [0, 0]
        )
        assert run.params == approx(target / (1 + weight))
        assert not (i and compiles)
        compiles.clear()


def test_a_new_optax_optimiser_of_the_same_form_compiles_nothing(a, compiles):
    jaxgd.minimize(line, START, a, method=optax.adam(0.1), steps=10)
    compiles.clear()
    run = jaxgd.minimize(line, START, a, method=optax.adam(0.2), steps=1)
    assert not compiles
    assert run.params["b0"] == approx(0.8)  # Adam's first step is the rate


def test_changed_globals_and_data_edited_in_place_are_seen():
    settings, data = {"shift": 1}, np.array([1, 2, 3])

    def cost(p):
        return jnp.sum((p - data - settings["shift"]) ** 2)

    assert jaxgd.minimize(cost, 0).params == approx(3)
    settings["shift"] = 5
    assert jaxgd.minimize(cost, 0).params == approx(7)
    data += 10
    assert jaxgd.minimize(cost, 0).params == approx(17)


def test_costs_that_differ_only_in_a_custom_rule_do_not_share_code(either_way):
    def after_one_step(slope):
        function = jax.custom_jvp(lambda p: p**2)
        function.defjvp(lambda p, t: (p[0] ** 2, slope * p[0] * t[0]))
        return jaxgd.minimize(function, 1, method=jaxgd.gradient_descent(0.1), steps=1).params

    assert [after_one_step(2.0), after_one_step(3.0)] == approx([0.8, 0.7])


def test_constants_inside_a_users_jit_or_loop_are_not_confused(either_way):
    for value in (1.0, 2.0):
        target = np.full(300, value)
        jitted = jax.jit(lambda p, t=target: jnp.sum((p - t) ** 2))

        def looped(p, jitted=jitted):
            return jax.lax.fori_loop(0, 2, lambda _, total: total + jitted(p), 0.0)

        assert [jaxgd.minimize(cost, 0).params for cost in (jitted, looped)] == approx([value] * 2)


def test_the_cache_keeps_no_data_alive(either_way):
    def solve():
        given, closed_over = np.arange(5000.0), np.ones(5000)
        jaxgd.minimize(lambda p, x: jnp.sum((p * closed_over - x) ** 2), 0, (given,))
        return weakref.ref(given), weakref.ref(closed_over)

    references = solve()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_old_executables_are_let_go(compiles):
    def run(shift):
        compiles.clear()
        cache.run_compiled(shifted, 1.0, shift=shift)
        return bool(compiles)

    assert [run(-1), run(-1)] == [True, False]
    for shift in range(cache.MAX_COMPILED):  # traced, which fills the cache without compiling
        jax.eval_shape(functools.partial(cache.run_compiled, shifted, shift=shift), 1.0)
    assert run(-1)


def shifted(x, shift):
    return x + shift


def test_costs_that_differ_only_in_which_result_they_read_do_not_share_code(either_way):
    def first(p, q):
        _, b = jnp.unstack(q)
        jnp.sin(p)
        return jnp.cosh(p - b)

    def second(p, q):
        jnp.sin(p)
        a, _ = jnp.unstack(q)
        return jnp.cosh(p - a)

    assert [jaxgd.minimize(cost, 0, ([1.0, 2.0],)).params for cost in (first, second)] == approx(
        [2, 1]
    )


def with_rule(slope, inner=None):
    function = jax.custom_jvp(lambda u: jnp.sin(u))
    function.defjvp(lambda p, t: (jnp.sin(p[0]), slope * (inner or jnp.cos)(p[0]) * t[0]))
    return function


def with_backward_rule(slope):
    function = jax.custom_vjp(lambda u: jnp.sin(u))
    function.defvjp(lambda u: (jnp.sin(u), u), lambda u, g: (slope * jnp.cos(u) * g,))
    return function


# Each takes a choice, 0 or 1, and a vector of three. The choice is easy for a key to miss.
TWINS = [
    lambda c, v: v * jnp.unstack(v)[c],
    lambda c, v: v + jnp.split(v, [1, 2])[c + 1],
    lambda c, v: v + lax.sort((v, -v), num_keys=1)[c],
    lambda c, v: v + jnp.sign(1 / (v * 0 * [0.0, -0.0][c])),
    lambda c, v: v + v.at[jnp.array([0, 1, 7])].get(mode="fill", fill_value=[1, 2][c]),
    lambda c, v: v ** [2, 3][c],
    lambda c, v: jnp.cumsum(v[:: 1 - 2 * c]),
    lambda c, v: lax.scan(lambda s, u: (s + u, s * [0.3, 0.7][c]), 0.0, v)[1],
    lambda c, v: lax.cond(v[0] < 1e9, lambda: v * np.arange(3.0)[:: 1 - 2 * c], lambda: v),
    lambda c, v: with_rule([1.3, 1.7][c])(v),
    lambda c, v: with_rule(1.0, with_rule([1.3, 1.7][c]))(v),
    lambda c, v: lax.map(with_backward_rule([1.3, 1.7][c]), v),
    lambda c, v: lax.custom_root(
        lambda z: z - [1.3, 1.7][c] * v, v, lambda f, z: v, lambda g, y: y
    ),
]


def generated(picks):
    def cost(v):
        for kind, choice in picks:
            v = jnp.tanh(TWINS[kind](choice, v))
        return jnp.sum(v * jnp.arange(1, 4))

    return cost


def form_of(cost):
    """The key, and the numbers that go with it as data."""
    program, data, _ = trace(cost, np.ones(3))
    return program, [np.asarray(array).tolist() for array in data]


@pytest.mark.parametrize("kind", range(len(TWINS)))
@settings(max_examples=3)
@given(
    st.lists(st.tuples(st.integers(0, len(TWINS) - 1), st.integers(0, 1)), max_size=2),
    st.integers(0, 2),
)
def test_equal_keys_mean_equal_functions(kind, others, where):
    one, same, other = (generated([*others[:where], (kind, c), *others[where:]]) for c in (0, 0, 1))
    assert form_of(one) == form_of(same)
    assert form_of(one) != form_of(other)


def test_a_rule_that_calls_itself_has_a_key():
    function = jax.custom_jvp(lambda u: jnp.exp(u))
    function.defjvp(lambda p, t: (function(*p), lax.map(function, p[0][None])[0] * t[0]))
    assert jaxgd.minimize(lambda p: function(p) - p, 1).params == approx(0, abs=1e-7)
