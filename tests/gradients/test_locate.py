import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from tests.worked import START, line


@pytest.mark.parametrize("method", [None, jaxgd.gradient_descent(1e-4)])
def test_missing_data_is_named_by_argument_and_row(a, method):
    a[1][17] = np.nan
    with pytest.raises(jaxgd.NotFiniteError, match="y has nan in row 17"):
        jaxgd.minimize(line, START, a, method=method)


@pytest.mark.parametrize("method", [None, jaxgd.gradient_descent(1e-4), jaxgd.lbfgs()])
def test_a_branch_not_taken_is_named_with_its_line_and_cure(method):
    def cost(a, x):
        return jnp.sum(jnp.where(x > 0, a * jnp.log(x), 0))

    line_number = cost.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"`log`.*test_locate.py:{line_number}.*jnp.where\(ok"):
        jaxgd.minimize(cost, 2, ([0, 1, 4],), method=method)


def test_the_cure_for_a_branch_gives_the_true_gradient():
    def cured(a, x):
        return jnp.sum(jnp.where(x > 0, a * jnp.log(jnp.where(x > 0, x, 1)), 0))

    assert jaxgd.check_gradient(cured, 2, ([0, 1, 4],)).autodiff == approx(1.386294)


def test_a_norm_at_zero_is_named():
    def cost(p):
        return jnp.sum((p["w"] - jnp.array([3, 4])) ** 2) + jnp.linalg.norm(p["w"]) ** 2

    with pytest.raises(ValueError, match=r"gradient for w .*`norm`.*test_locate.py:\d+"):
        jaxgd.minimize(cost, {"w": [0, 0]})


def test_a_later_nan_keeps_the_best_point_and_names_the_operation():
    with pytest.warns(jaxgd.ConvergenceWarning, match=r"`sqrt` of -.*depends on size"):
        run = jaxgd.minimize(
            lambda p: jnp.sqrt(p["size"]), {"size": 1}, method=jaxgd.gradient_descent(0.5)
        )
    assert run.status == "not_finite"
    assert run.cost == approx(run.history.cost.min())


def test_an_equal_cost_on_another_line_is_blamed_on_its_own():
    def first(p, x):
        return jnp.sum(x / p)

    def second(p, x):
        return jnp.sum(x / p)

    for cost in (first, second):
        line = cost.__code__.co_firstlineno + 1
        with pytest.raises(ValueError, match=rf"`div` of 1 and 0 gives inf.*\b{line}\b"):
            jaxgd.minimize(cost, 0, (np.ones(50),))
