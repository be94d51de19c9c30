"""`argmin` under constraints. Each test compiles once, so each checks several things."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import jaxgd


def test_derivatives_pass_through_the_constraints_that_bind():
    def nearest(target, total, radius):
        constraints = {
            "sum": jaxgd.equal(jnp.sum, total),
            "twice": jaxgd.equal(lambda w, total: 2 * (w.sum() - total), 0, (total,)),
            "ball": jaxgd.at_most(lambda w: w @ w, radius**2),
        }
        return jaxgd.argmin(
            lambda w: jnp.sum((w - target) ** 2), [0, 0, 0], constraints=constraints
        )

    def by_hand(target, total, radius):
        centred = target - target.mean()
        room = jnp.sqrt(radius**2 - total**2 / 3)
        return total / 3 + centred * jnp.minimum(room / jnp.linalg.norm(centred), 1)

    def with_slopes(solve):
        return jax.jit(jax.vmap(lambda *a: (solve(*a), jax.jacrev(solve, (0, 1, 2))(*a))))

    # The ball binds, is slack, and misses the plane.
    inputs = np.tile([3.0, -1, 0.5], (3, 1)), np.array([1.0, 2, 9]), np.array([1.0, 7, 1])
    found, expected = (jax.tree.leaves(with_slopes(f)(*inputs)) for f in (nearest, by_hand))
    for ours, theirs in zip(found, expected):
        assert np.asarray(ours[:2]) == approx(np.asarray(theirs[:2]), abs=1e-7)
        assert np.isnan(ours[2]).all()


def test_second_derivatives_follow_a_curved_constraint_and_a_traced_bound():
    def highest(radius, cap):  # y = sqrt(radius**2 - cap**2)
        ball = jaxgd.at_most(lambda p: p["x"] ** 2 + p["y"] ** 2, radius**2)
        start, bounds = {"x": 0, "y": 0}, {"x": (None, cap)}
        cost = lambda p: -5 * p["x"] - p["y"]  # noqa: E731
        return jaxgd.argmin(cost, start, bounds=bounds, constraints=[ball])["y"]

    hessian = jax.jit(jax.hessian(lambda v: highest(*v)))(np.array([5.0, 3]))
    assert np.asarray(hessian) == approx(np.array([[-9, 15], [15, -25]]) / 64)


def test_a_step_budget_leaves_a_feasible_point_that_is_better_than_the_start():
    @jax.jit
    def solve(steps, floor):
        constraints = [jaxgd.at_most(lambda p: p @ p, 1), jaxgd.at_least(lambda p: p[0], floor)]
        cost = lambda p: jnp.cosh(p - 3).sum()  # noqa: E731
        return jaxgd.argmin(
            cost, [0, 0], constraints=constraints, max_steps=steps, full_output=True
        )

    best, info = solve(2, -1.0)
    assert (bool(info.converged), int(info.steps)) == (False, 2)
    assert best @ best <= 1 + 1e-8
    assert info.cost == approx(np.cosh(best - 3).sum())
    assert info.cost < 1.01 * 2 * np.cosh(3 - 0.5**0.5)
    best, info = solve(1000, -1.0)
    assert (bool(info.converged), np.asarray(best)) == (True, approx([0.5**0.5] * 2))
    best, info = solve(1000, 2.0)
    assert not info.converged
    assert info.violation == approx(max(best @ best - 1, 2 - best[0]))
    assert info.violation < 2  # that of the start


def test_what_it_cannot_do_is_refused_at_once():
    simplex = [jaxgd.equal(jnp.sum, 1)]
    with pytest.raises(jaxgd.InputError, match="constraints"):
        jaxgd.argmin(lambda w: w @ w, [0, 0], constraints=simplex, method=optax.sgd(0.1))
    with pytest.raises(jaxgd.InputError, match="up to 5,000"):
        jaxgd.argmin(lambda w: w @ w, np.zeros(6000), constraints=simplex)
