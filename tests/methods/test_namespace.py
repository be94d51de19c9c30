"""A method takes the same steps on NumPy arrays as under a trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from jaxgd.methods.bfgs import BFGSFromHessian
from jaxgd.methods.truncated_newton import TruncatedNewton
from jaxgd.problem.problem import build_problem

METHODS = [
    jaxgd.newton(),
    jaxgd.bfgs(),
    jaxgd.lbfgs(),
    jaxgd.gradient_descent(),
    BFGSFromHessian(),
    TruncatedNewton(),
]


def cost(p):
    return jnp.sum(jnp.cosh(p - jnp.arange(3, dtype=p.dtype))) + (p[0] - p[1]) ** 2


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
@pytest.mark.parametrize(("dtype", "bounds"), [(np.float64, None), (np.float32, (0.5, 9))])
def test_steps_from_python_match_traced_ones_and_keep_their_types(method, dtype, bounds):
    problem = build_problem(cost, np.full(3, 3, dtype), bounds=bounds)
    objective, step = problem.objective, jax.jit(method.step)
    with np.errstate(all="ignore"):
        state = method.init(objective, problem.start)
        for _ in range(3):
            traced, (state, _) = step(objective, state)[0], method.step(objective, state)
            for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(traced), strict=True):
                assert isinstance(ours, np.ndarray | np.generic)
                assert ours.dtype == theirs.dtype
            assert state.x == approx(np.asarray(traced.x), rel=1e-4)
