import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from pytest import approx

import jaxgd


def distance(p):
    return jnp.sum((p - jnp.array([3, -3, 0.5])) ** 2)


@pytest.mark.parametrize("ends", [(0, 1), ([0, 0, -np.inf], [1, 1, np.inf])])
def test_scipys_bounds_are_lows_and_highs(ends):
    run = jaxgd.minimize(distance, np.zeros(3), bounds=scipy.optimize.Bounds(*ends))
    assert run.params == approx([1, 0, 0.5])


@pytest.mark.parametrize("spell", [lambda a: (-a, a), lambda a: [(None, a), (-a, 0), None]])
def test_argmin_follows_traced_bounds(spell):
    def best(a):
        return jaxgd.argmin(distance, np.zeros(3), bounds=spell(a))

    params, slopes = jax.jvp(best, (2.0,), (1.0,))
    assert (np.asarray(params), np.asarray(slopes)) == (approx([2, -2, 0.5]), approx([1, -1, 0]))
