"""Whatever `jax.grad` takes, every entry point takes."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint
from pytest import approx

import jaxgd
from jaxgd.problem.problem import build_problem

X = np.linspace(0.5, 2, 6)
Y = np.sin(0.7 * X)


def outside(function, u):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(u.shape, u.dtype), u)


plain_rule = jax.custom_vjp(lambda u: jnp.sin(u))
plain_rule.defvjp(lambda u: (jnp.sin(u), u), lambda u, g: (g * jnp.cos(u),))
calling_rule = jax.custom_vjp(lambda u: jnp.sin(u))
calling_rule.defvjp(lambda u: (jnp.sin(u), u), lambda u, g: (outside(np.copy, g * jnp.cos(u)),))


def through_a_ref(u):
    ref = jax.new_ref(u - 1)
    ref[...] += 1
    return jnp.sin(jax.freeze(ref))


SINES = {
    "while loop": lambda u: lax.while_loop(
        lambda c: c[0], lambda c: (False, jnp.sin(u)), (True, u)
    )[1],
    "callback in a rule": calling_rule,
    "rule in a map": lambda u: lax.map(plain_rule, u),
    "solve over a rule": lambda u: jax.scipy.sparse.linalg.cg(lambda v: v, plain_rule(u))[0],
    "callback without a gradient": lambda u: (
        jnp.sin(u) + outside(np.zeros_like, lax.stop_gradient(u))
    ),
    "root": lambda u: lax.custom_root(
        lambda z: z - jnp.sin(u), u, lambda f, z: z - f(z), lambda g, y: y
    ),
    "ref": through_a_ref,
}


@pytest.mark.parametrize("name", SINES)
def test_each_entry_point_takes_it(name):
    def model(x, k):
        return SINES[name](k * x)

    def cost(k):
        return jnp.sum((model(X, k) - Y) ** 2)

    assert jaxgd.minimize(cost, 0.5).params == approx(0.7)
    assert jaxgd.argmin(cost, 0.5) == approx(0.7)
    assert jaxgd.grid_search(cost, [0.5, 0.7, 0.9]).params == 0.7
    assert jaxgd.check_gradient(cost, 0.5).ok
    assert jaxgd.fit_many(model, X, [Y, Y], {"k": 0.5}).params["k"] == approx([0.7, 0.7])
    fit = jaxgd.fit(model, X, Y, {"k": 0.5}, sigma=0.1, absolute_sigma=True)
    slopes = X * np.cos(0.7 * X)
    error = 0.1 / np.linalg.norm(slopes)
    assert fit.stderr["k"] == approx(error, rel=1e-5)
    assert fit.confidence_band(X).high == approx(Y + 1.959964 * error * abs(slopes), rel=1e-5)


def test_a_write_to_a_ref_is_kept():
    def cost(p):
        ref = jax.new_ref(p)
        ref[...] += 1
        return (jax.freeze(ref) - 3) ** 2 + p**2

    assert jaxgd.minimize(cost, 0).params == approx(1)


@pytest.mark.parametrize(
    "optimiser",
    [
        optax.noisy_sgd(0.05, eta=1e-8, key=0),
        optax.contrib.sam(optax.sgd(0.05), optax.sgd(1e-3)),
        optax.contrib.sam(optax.sgd(0.05), optax.sgd(1e-3), opaque_mode=True),
        optax.lbfgs(),
    ],
)
def test_any_optax_optimiser_runs_on_a_while_loop(optimiser):
    def cost(k):
        return jnp.sum((SINES["while loop"](k * X) - Y) ** 2)

    assert jaxgd.minimize(cost, 0.5, method=optimiser, steps=300).params == approx(0.7, abs=1e-3)


T, DECAYED = np.arange(4.0), np.array([1, 0.5, 0.26, 0.12])


def solved(slope, t):
    steps = diffrax.PIDController(1e-8, 1e-8)
    term, saved = diffrax.ODETerm(lambda t, u, _: slope(u)), diffrax.SaveAt(ts=t)
    options = {"saveat": saved, "stepsize_controller": steps}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.1, 1.0, **options).ys


@pytest.mark.parametrize(
    "model",
    [lambda t, k: odeint(lambda u, t: -k * u, 1.0, t), lambda t, k: solved(lambda u: -k * u, t)],
    ids=["odeint", "diffrax"],
)
def test_an_ode_is_minimised_and_each_trace_of_it_shares_its_code(model):
    problem = lambda k, t: jnp.sum((model(t, k) - DECAYED) ** 2), 1, (T,)
    run = jaxgd.minimize(*problem)
    assert run.converged
    assert run.params == approx(0.68830, abs=1e-5)
    first, second = (build_problem(*problem).objective.function.program for _ in range(2))
    assert first == second


def test_a_solver_that_fails_at_a_trial_point_is_a_rejected_step():
    def cost(k):
        return jnp.sum((solved(lambda u: k * u * u, T) - 1 / (1 - 0.3 * T)) ** 2)

    costs = jaxgd.grid_search(cost, [0.3, 1]).costs  # beyond 1/3, u blows up before t = 3
    assert np.isnan(costs).tolist() == [False, True]
    assert jaxgd.minimize(cost, 0).params == approx(0.3, rel=1e-5)
