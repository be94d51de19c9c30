"""Expected values come from each library's own training step, or from least squares."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd

rng = np.random.default_rng(0)
X, KEY = rng.normal(size=(40, 2)), jax.random.key(0)
Y = X @ [2, -1] + 0.5 + rng.normal(size=40) / 10
SOLUTION = np.linalg.lstsq(np.c_[X, np.ones(40)], Y)[0]
ONE_STEP = {"method": jaxgd.gradient_descent(0.1), "steps": 1}


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX


def squares(values, y):
    return jnp.mean((values.ravel() - y) ** 2)


def by_row(model, x, y):
    return squares(jax.vmap(model)(x), y)


def at_once(model, x, y):
    return squares(model(x), y)


def assert_same(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.asarray(one) == approx(np.asarray(other), rel=1e-5, abs=1e-7)


class Net(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    depth: int = 1

    def __call__(self, x, key=None):
        return self.mlp(self.dropout(x[self.order], key=key, inference=key is None)) * self.depth


def net():
    return Net(eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, key=KEY), eqx.nn.Dropout(0.25), np.array([1, 0]))


def test_an_equinox_module_takes_the_steps_of_its_own_loop_and_resumes():
    model, optimiser = net(), optax.adamw(0.1)

    @eqx.filter_jit
    def step(model, state):
        gradient = eqx.filter_grad(by_row)(model, X, Y)
        updates, state = optimiser.update(gradient, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state

    expected, _ = step(*step(model, optimiser.init(eqx.filter(model, eqx.is_inexact_array))))
    run = jaxgd.resume(jaxgd.minimize(by_row, model, (X, Y), method=optimiser, steps=1), steps=1)
    assert type(run.params) is Net
    assert (run.params.dropout.p, run.params.depth) == (0.25, 1)
    assert_same(*(eqx.filter(each, eqx.is_array) for each in (run.params, expected)))
    assert run.history.params.mlp.layers[0].weight.shape == (2, 3, 2)
    assert "mlp.layers[0].weight[0, 1]" in repr(run)


def test_dropout_gets_a_key_and_keeps_its_rate():
    def cost(model, x, y, key):
        return squares(jax.vmap(model)(x, jax.random.split(key, len(x))), y)

    run = jaxgd.minimize(cost, net(), (X, Y), key=KEY, batch_size=8, steps=600)
    assert run.params.dropout.p == 0.25
    assert by_row(run.params, X, Y) < by_row(net(), X, Y) / 2


def test_a_module_takes_bounds_and_a_gradient_of_its_own_form_and_pickles():
    model = eqx.nn.Linear(2, 1, key=KEY)
    run = jaxgd.minimize(by_row, model, (X, Y), gradient=eqx.filter_grad(by_row))
    run = pickle.loads(pickle.dumps(run.params))
    assert np.append(run.weight, run.bias) == approx(SOLUTION)
    assert jaxgd.minimize(by_row, model, (X, Y), bounds={"bias": (0, 0)}).params.bias == 0


def test_argmin_returns_a_module():
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 1, key=KEY), eqx.nn.Lambda(jnp.negative)])
    assert np.ravel(jaxgd.argmin(by_row, model, (X, Y))[0].weight) == approx(-SOLUTION[:2])


def test_python_floats_are_parameters_in_a_module_that_has_nothing_else():
    class Line(eqx.Module):
        slope: float
        power: int

    start = {"line": Line(1.0, 3), "dropout": eqx.nn.Dropout(0.5), "whole": 1}
    run = jaxgd.minimize(
        lambda p: (p["line"].slope - p["line"].power) ** 2 + (p["whole"] - p["dropout"].p) ** 2,
        start,
    )
    assert (run.params["line"].slope, run.params["whole"]) == approx((3, 0.5))


def test_a_module_among_the_arguments_is_data():
    teacher = net()
    run = jaxgd.minimize(lambda p, teacher, x: (p - teacher(x)[0]) ** 2, 0, (teacher, X[0]))
    assert run.params == approx(float(teacher(X[0])[0]))


def test_equinox_state_is_refused_until_it_is_held_fixed():
    def make():
        norm = eqx.nn.BatchNorm(2, "rows", mode="ema")
        return eqx.nn.Sequential([norm, eqx.nn.Linear(2, 1, key=KEY)])

    def cost(model, state, x, y):
        return squares(jax.vmap(model, (0, None), (0, None), axis_name="rows")(x, state)[0], y)

    model, state = eqx.nn.make_with_state(make)()
    with pytest.raises(jaxgd.CostError, match=r"state of layers\[0\].*inference_mode"):
        jaxgd.minimize(cost, model, (state, X, Y))
    state = jax.tree.map(jnp.ones_like, state)
    start = eqx.nn.inference_mode(model), state
    run = jaxgd.minimize(lambda both, *data: cost(*both, *data), start, (X, Y), **ONE_STEP)
    assert_same(run.params[1], state)
    assert run.cost < run.history.cost[0]


def test_an_nnx_module_keeps_its_ties_and_its_statistics(nnx):
    rngs, data = nnx.Rngs(0), (np.float32(X), Y)
    twice = nnx.Linear(2, 2, rngs=rngs)
    layers = twice, nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), jnp.tanh, twice
    model = nnx.Sequential(*layers, nnx.Linear(2, 1, rngs=rngs))
    with pytest.raises(jaxgd.CostError, match=r"changes layers\[1\].mean .*model.eval"):
        jaxgd.minimize(at_once, model, data)
    graph, *states = nnx.split(model, nnx.Param, ...)
    with pytest.raises(jaxgd.CostError, match=r"changes layers\[1\].mean"):
        jaxgd.minimize(lambda p, rest: at_once(nnx.merge(graph, p, rest), *data), *states)
    model.eval()
    gradient = nnx.jit(nnx.grad(at_once))(model, *data)
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(model, nnx.Param), gradient)
    found = jaxgd.minimize(nnx.jit(at_once), model, data, method=optax.sgd(0.1), steps=1).params
    assert_same(nnx.state(found, nnx.Param), expected)
    assert_same(nnx.state(found, nnx.BatchStat), nnx.state(model, nnx.BatchStat))
    assert found.layers[0] is found.layers[4]
    assert found is not model


def test_an_nnx_random_stream_is_refused_unless_the_cost_seeds_it(nnx):
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxgd.CostError, match=r"random stream layers\[0\].rngs .*key="):
        jaxgd.minimize(at_once, model, (X, Y))

    def cost(model, x, y, key):
        return squares(model(x, rngs=nnx.Rngs(key)), y)

    options = {"method": jaxgd.gradient_descent(1e-30), "steps": 3, "key": KEY}
    assert len(set(jaxgd.minimize(cost, model, (X, Y), **options).history.cost)) == 3


def test_a_linen_model_is_its_variables_or_is_bound_to_them():
    model = nn.Dense(1, param_dtype=float)
    variables = model.init(KEY, X)
    run = jaxgd.minimize(lambda v, x, y: squares(model.apply(v, x), y), variables, (X, Y))
    assert run.params["params"]["bias"] == approx(SOLUTION[2:])
    bound = jaxgd.minimize(at_once, model.bind(variables), (X, Y)).params
    assert np.ravel(bound(X)) == approx(X @ SOLUTION[:2] + SOLUTION[2])
    with pytest.raises(jaxgd.InputTypeError, match=r"model\.init"):
        jaxgd.minimize(at_once, model, (X, Y))


def test_linen_statistics_are_never_trained_and_never_dropped():
    def cost(variables, x, y, is_fixed):
        model = nn.Sequential([nn.BatchNorm(is_fixed), nn.Dense(1)])
        return squares(model.apply(variables, x, mutable=["batch_stats"])[0], y)

    variables = nn.Sequential([nn.BatchNorm(True), nn.Dense(1)]).init(KEY, X)
    with pytest.raises(jaxgd.CostError, match=r"changes batch_stats.layers_0.mean"):
        jaxgd.minimize(cost, variables, (X, Y, False))
    with pytest.raises(jaxgd.CostError, match=r"changes batch_stats.layers_0.mean"):
        jaxgd.minimize(
            lambda p, batch_stats: cost({"params": p, "batch_stats": batch_stats}, X, Y, False),
            variables["params"],
            (variables["batch_stats"],),
        )
    run = jaxgd.minimize(cost, variables, (X, Y, True), **ONE_STEP)
    assert_same(run.params["batch_stats"], variables["batch_stats"])
    assert run.cost < run.history.cost[0]
