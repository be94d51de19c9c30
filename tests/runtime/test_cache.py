import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pytest import approx

import jaxgd
from jaxgd.runtime import cache
from tests.worked import START, line


def test_a_new_rate_step_count_start_or_data_compiles_nothing(a, compiles):
    x, y = a
    jaxgd.minimize(line, START, a, method=jaxgd.gradient_descent(5e-4), steps=10)
    compiles.clear()
    method = jaxgd.gradient_descent(1e-4)
    jaxgd.minimize(line, {"b0": 3.5, "b1": 0}, (x + 1, 2 * y), method=method, steps=54_321)
    assert not compiles


def test_fresh_lambdas_over_other_arrays_and_numbers_share_one_compile(compiles):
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


def test_costs_that_differ_only_in_a_custom_rule_do_not_share_code():
    def after_one_step(slope):
        function = jax.custom_jvp(lambda p: p**2)
        function.defjvp(lambda p, t: (p[0] ** 2, slope * p[0] * t[0]))
        return jaxgd.minimize(function, 1, method=jaxgd.gradient_descent(0.1), steps=1).params

    assert [after_one_step(2.0), after_one_step(3.0)] == approx([0.8, 0.7])


def test_constants_inside_a_users_jit_or_loop_are_not_confused():
    for value in (1.0, 2.0):
        target = np.full(300, value)
        jitted = jax.jit(lambda p, t=target: jnp.sum((p - t) ** 2))

        def looped(p, jitted=jitted):
            return jax.lax.fori_loop(0, 2, lambda _, total: total + jitted(p), 0.0)

        assert [jaxgd.minimize(cost, 0).params for cost in (jitted, looped)] == approx([value] * 2)


def test_the_cache_is_bounded_and_keeps_no_data_alive():
    def solve():
        given, closed_over = np.arange(5000.0), np.ones(5000)
        jaxgd.minimize(lambda p, x: jnp.sum((p * closed_over - x) ** 2), 0, (given,))
        return weakref.ref(given), weakref.ref(closed_over)

    references = solve()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert cache._jitted.cache_info().maxsize == cache.MAX_COMPILED
