import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd import gradient_descent
from jaxgd.problem.problem import build_problem
from jaxgd.verdict.verdict import Kind, examine
from tests.worked import EXACT_A, START, data_a, line, rosenbrock


def falls_short(*arguments, **options):
    with pytest.warns(jaxgd.ConvergenceWarning) as caught:
        run = jaxgd.minimize(*arguments, **options)
    assert not run.converged
    assert (str(caught[0].message), caught[0].filename) == (run.message, __file__)
    return run


def test_too_large_a_rate_diverges_early_and_names_the_limit():
    x = np.array([10, 20, 30, 40])
    problem = line, {"b0": 0, "b1": 0}, (x, 3 * x + 5)
    run = falls_short(*problem, method=gradient_descent(0.01), steps=1000)
    assert (run.status, run.params) == ("diverged", {"b0": 0, "b1": 0})
    assert "2.664e-3" in run.message
    assert run.steps < 100
    assert np.isfinite(run.history.cost).all()
    run = jaxgd.minimize(*problem, method=gradient_descent(0.002), steps=60_000)
    assert run.params == approx({"b0": 5, "b1": 3})


def test_a_rate_just_beyond_the_limit_is_called_diverged_before_it_blows_up(a):
    assert (
        "6.998e-4" in falls_short(line, START, a, method=gradient_descent(7e-4), steps=1000).message
    )


def test_a_long_valley_converges_only_at_its_end(a):
    run = jaxgd.minimize(line, START, a, method=gradient_descent(5e-4))
    assert run.params == approx(EXACT_A, rel=1e-6)


def test_a_crawl_is_told_how_many_steps_remain(a):
    run = jaxgd.minimize(line, START, a, method=gradient_descent(5e-4), steps=10_000)
    assert (run.status, run.converged) == ("completed", False)
    assert "9.5e+03" in run.message  # 2857.899 / 0.30123
    assert "Newton" in run.message
    more = int(re.search(r"about ([\d,]+) more steps", run.message)[1].replace(",", ""))
    assert jaxgd.resume(run, steps=int(1.1 * more)).converged
    assert not jaxgd.resume(run, steps=int(0.9 * more)).converged


def test_the_step_limit_is_a_status_with_a_warning(a):
    assert falls_short(line, START, a, method=gradient_descent(1e-6)).status == "step_limit"


def test_a_float32_stall_names_float32(a):
    run = falls_short(line, *jax.tree.map(np.float32, (START, a)), method=gradient_descent(5e-4))
    assert run.status == "stalled"
    assert "float32" in run.message


@given(st.integers(-12, 12), st.integers(-9, 9), st.sampled_from([60_000, 110_000]))
def test_the_verdict_does_not_depend_on_units(cost_power, unit_power, steps):
    """The same point, put to the same test, with the cost and one parameter rescaled."""
    run = jaxgd.minimize(line, START, data_a(), method=gradient_descent(5e-4), steps=steps)
    factor, unit = 10.0**cost_power, 10.0**unit_power
    problem = build_problem(
        lambda p, k, u, *data: k * line({"b0": p[0] * u, "b1": p[1]}, *data),
        [run.params["b0"] / unit, run.params["b1"]],
        (factor, unit, *data_a()),
    )
    finding = examine(problem.objective, problem.start, np.array([1 / unit, 1]))
    assert (finding.kind == Kind.MINIMUM) == run.converged == (steps > 100_000)


def test_a_large_constant_in_the_cost_excuses_nothing():
    def cost(p):
        return 1e12 + (p - 1) ** 2

    assert not jaxgd.minimize(cost, 2, method=gradient_descent(0.25), steps=8).converged
    assert jaxgd.minimize(cost, 2).params == approx(1)


def test_far_from_the_origin_is_no_flat_valley():
    i = np.arange(8)
    run = jaxgd.minimize(line, START, (1.7e9 + i, 4 + 0.3 * i))
    assert run.params == approx({"b0": -509_999_996, "b1": 0.3}, rel=1e-6)
    assert "not unique" not in run.message
    run = falls_short(line, START, (1.7e9 + i, 4 + 0.3 * i), method=gradient_descent(3e-19))
    assert "Centre x" in run.message


@pytest.mark.parametrize(
    ("cost", "start", "status"),
    [
        (lambda p: p, 0, "unbounded"),
        (lambda p: (p - 1) ** 3, 2, "unbounded"),
        (lambda p: -jnp.log(p), 1, "unbounded"),
        (lambda p: p[0] ** 2 - p[1] ** 2, [1, 0], "unbounded"),
        (lambda p: jnp.exp(-p), 0, "plateau"),
        (lambda p: 1 + jnp.exp(-p[0]) + (p[1] - 1) ** 2, [0, 0], "plateau"),
        (lambda p: -jnp.exp(-((p - 100) ** 2)), 0, "plateau"),
        (
            lambda p: jnp.logaddexp(0, -p[0] - p[1]) + jnp.logaddexp(0, p[0] - p[1]),
            [1, 0],
            "plateau",
        ),
    ],
)
def test_costs_without_a_minimum_in_reach_say_so(cost, start, status):
    assert falls_short(cost, start).status == status


@pytest.mark.parametrize("size", [2, 1000])
def test_descent_into_a_saddle_says_so(size):
    def cost(p):
        return jnp.sum((p[1:] - 1) ** 2) - p[0] ** 2 + p[0] ** 4

    run = falls_short(cost, np.zeros(size), method=gradient_descent(0.25), steps=200)
    assert run.status == "saddle"


@pytest.mark.parametrize(
    ("cost", "start", "unique"),
    [
        (lambda p: p**4, 1, True),
        (lambda p: p**4, 0, True),
        (lambda p: jnp.sum(p**2), [1, 2], True),
        (lambda p: (p[0] + p[1] - 1) ** 2, [3, 0], False),
        (lambda p: (p[0] * p[1] - 1) ** 2, [0, 0], False),
        (lambda p: (p[0] - 1) ** 2, [0, 0], False),
        (lambda p: jnp.maximum(1 - p, 0), 0, False),
    ],
)
def test_degenerate_minima_and_flat_valleys_are_minima(cost, start, unique):
    run = jaxgd.minimize(cost, start)
    assert run.cost == approx(0, abs=1e-20)
    assert ("not unique" not in run.message) == unique


def test_a_million_parameters_get_a_verdict():
    curvature = np.linspace(1, 2, 10**6)
    problem = lambda p, c: jnp.sum(c * (p - 1) ** 2) / 2, np.zeros(10**6), (curvature,)
    short = jaxgd.minimize(*problem, method=gradient_descent(0.6), steps=5)
    assert not short.converged
    assert jaxgd.resume(short, steps=15).converged


def test_a_wrong_formula_is_not_believed():
    run = falls_short(rosenbrock, [0, 0], gradient=lambda p: p - 3, method=gradient_descent(0.5))
    assert "check_gradient" in run.message


def test_a_wrong_formula_gets_no_help_from_autodiff():
    run = falls_short(lambda p: jnp.sum((p - 1) ** 2), [0, 0], gradient=lambda p: 2 - 2 * p)
    assert "check_gradient" in run.message


@pytest.mark.parametrize(
    ("cost", "least"),
    [(lambda p: (p.prod() - 1) ** 2, 0), (lambda p: p.prod() + jnp.sum(p**4), -1 / 256)],
)
def test_parameters_that_matter_only_together_are_moved_together(cost, least):
    assert jaxgd.minimize(cost, [0, 0, 0]).cost == approx(least)


def test_a_shallow_saddle_among_many_parameters_is_left():
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))
    matrix = rotation * np.append(-0.01, np.logspace(-2, 1, 199)) @ rotation.T
    run = jaxgd.minimize(lambda p: p @ matrix @ p + (p @ p) ** 2, np.zeros(200))
    assert run.cost == approx(-(0.01**2) / 4)


def test_a_tiny_constant_is_not_taken_for_zero():
    planck, x = 6.626e-34, np.arange(1.0, 5)
    assert jaxgd.minimize(lambda h: (h - planck) ** 2, 1).params == approx(planck, rel=1e-6, abs=0)
    assert jaxgd.fit(lambda x, h: h * x, x, planck * x).params["h"] == approx(
        planck, rel=1e-6, abs=0
    )


def test_a_staircase_is_a_plateau():
    assert falls_short(lambda p: (jnp.round(p) - 300.5) ** 2, 0).status == "plateau"


def test_a_rate_exactly_at_the_limit_is_named():
    run = jaxgd.minimize(lambda p: p**2, 1, method=gradient_descent(1), steps=10)
    assert "largest stable rate here is 1" in run.message


def test_a_schedule_may_start_with_a_rate_of_zero():
    run = jaxgd.minimize(lambda p: (p - 1) ** 2, 0, method=lambda step: 0.1 * (step > 100))
    assert run.params == approx(1)


def test_adam_from_next_to_the_minimum_is_not_called_diverged():
    run = jaxgd.minimize(lambda p: (p - 1) ** 2, 1 + 1e-14, method=optax.adam(0.1), steps=50)
    assert (run.status, run.steps) == ("completed", 50)


def test_momentum_widens_the_stable_rate():
    run = falls_short(lambda p: 5 * p**2, 1, method=gradient_descent(0.4, momentum=0.5))
    assert "largest stable rate here is 0.3." in run.message  # 2 (1 + 0.5) / 10


def test_a_crawl_with_momentum_is_told_how_many_steps_remain(a):
    run = jaxgd.minimize(line, START, a, method=gradient_descent(5e-4, momentum=0.9), steps=1000)
    more = int(re.search(r"about ([\d,]+) more steps", run.message)[1].replace(",", ""))
    assert jaxgd.resume(run, steps=int(1.1 * more)).converged
    assert not jaxgd.resume(run, steps=int(0.9 * more)).converged


def test_a_run_stopped_on_purpose_is_not_told_how_to_finish(a):
    run = jaxgd.minimize(line, START, a, method=gradient_descent(5e-4), stop=jaxgd.tolerance(1e-3))
    assert run.status == "stopped"
    assert run.message.endswith("to go.")
