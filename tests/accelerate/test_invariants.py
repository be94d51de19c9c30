import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from jaxgd.accelerate.door import accelerate
from jaxgd.problem.problem import build_problem

X = np.random.default_rng(0).uniform(1, 3, 200)


def about_the_log(p, x):
    return jnp.mean(jnp.exp(p - jnp.sort(jnp.log(x))) - p)


def test_what_reads_only_the_data_leaves_the_cost():
    program = (
        accelerate(build_problem(about_the_log, 0, (X,)).objective).for_loop().function.program
    )
    assert {"sort", "log"}.isdisjoint(op.name for op in program.ops)


@pytest.mark.parametrize("x", [X, 2 * X, np.resize(X, 5000)])
def test_each_call_does_it_on_its_own_data(x, either_way):
    assert jaxgd.minimize(about_the_log, 0, (x,)).params == approx(-np.log(np.mean(1 / x)))


def test_derivatives_with_respect_to_the_data_pass_through_it():
    slope = jax.grad(lambda x: jaxgd.argmin(about_the_log, 0, (x,)))(X)
    assert np.asarray(slope) == approx(X**-2 / np.sum(1 / X))


def test_each_of_many_fits_does_it_on_its_own_x():
    xs = np.array([X, 2 * X, 3 * X])
    fits = jaxgd.fit_many(lambda x, a: jnp.exp(a * jnp.log(x)), xs, xs**0.5, {"a": 1})
    assert fits.params["a"] == approx([0.5] * 3)


def test_it_keeps_no_more_than_the_data_takes():
    def cost(p, x):
        return jnp.mean(jnp.cosh(p - jnp.exp(x[:, None] - x[:999])))

    objective = accelerate(build_problem(cost, 0, (np.linspace(0, 1, 10_000),)).objective)
    assert sum(np.size(array) for array in objective.for_loop().function.data) < 30_000


def test_a_nan_in_it_is_traced_to_its_line():
    with pytest.raises(jaxgd.NotFiniteError, match="log"):
        jaxgd.minimize(about_the_log, 0, (X - 2,))
