"""Costs on which a plain Newton or L-BFGS crawls, leaps or strands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxgd
from tests import nist


def test_a_pendulum_is_swung_up_with_bounded_torques():
    def advance(state, torque):
        angle, speed = state
        speed += 0.05 * (torque - 9.81 * jnp.sin(angle) - 0.1 * speed)
        return (angle + 0.05 * speed, speed), None

    def cost(torques):
        (angle, speed), _ = jax.lax.scan(advance, (0.0, 0.0), torques)
        return 0.01 * jnp.sum(torques**2) + 100 * ((angle - jnp.pi) ** 2 + speed**2)

    run = jaxgd.minimize(cost, np.full(100, 0.1), bounds=(-4, 4))
    assert run.converged
    assert run.cost == approx(4.67862, abs=1e-5)  # as SciPy's L-BFGS-B finds


@pytest.mark.parametrize(
    "squares", [lambda d: jnp.sum(d**2, 1), lambda d: jnp.linalg.norm(d, axis=1) ** 2]
)
def test_no_atom_is_thrown_from_a_cluster(squares):
    first, second = np.triu_indices(13, 1)

    def energy(atoms):
        sixth = squares(atoms[first] - atoms[second]) ** -3
        return 4 * jnp.sum(sixth * sixth - sixth)

    for start in np.random.default_rng(0).uniform(-1.2, 1.2, (12, 13, 3)):
        run = jaxgd.minimize(energy, start)
        assert run.converged
        assert np.abs(run.history.params).max() < 30


@pytest.mark.skipif(not nist.FOLDER.exists(), reason="needs ../shared/nist")
@pytest.mark.parametrize("name", ["MGH10", "MGH17", "BoxBOD"])
def test_a_rate_is_not_stranded_on_a_plateau(name):
    data, model = nist.read(name), nist.NONLINEAR[name]

    def cost(p):
        return jnp.sum((model(data.x, *p) - data.y) ** 2)

    run = jaxgd.minimize(cost, data.starts[0])
    assert run.converged
    assert run.cost == approx(float(cost(data.params)))


@pytest.mark.parametrize(("pull", "method"), [(0, "banded Newton"), (1, "truncated Newton")])
def test_a_long_chain_of_springs_is_solved_by_products_with_the_hessian(pull, method):
    """Its condition number is 4e6. By hand, the minimum is a straight line with a mean of 1.5.

    A pull on that mean couples every pair, so that the Hessian is no band.
    """

    def energy(p, pull):
        return jnp.sum(jnp.diff(p, prepend=1.0, append=2.0) ** 2) + pull * (p.mean() - 1.5) ** 2

    run = jaxgd.minimize(energy, np.zeros(3000), (float(pull),))
    assert (run.converged, run.method) == (True, f"L-BFGS, then {method}")
    assert run.params == approx(np.linspace(1, 2, 3002)[1:-1], rel=1e-5)


def test_a_band_that_is_not_convex_and_in_no_order():
    """CUTEst's CURLY family, shuffled. Each sum q ends at the lower root of 4 q³ - 40 q - 0.1."""
    order = np.random.default_rng(0).permutation(size := 2100)

    def cost(x):
        sums = jnp.convolve(x[order], np.ones(3))[2:]
        return jnp.sum(sums**4 - 20 * sums**2 - 0.1 * sums)

    run, root = jaxgd.minimize(cost, np.full(size, 1e-3)), np.roots([4, 0, -40, -0.1]).max()
    assert run.converged
    assert run.cost == approx(size * (root**4 - 20 * root**2 - 0.1 * root))


def test_no_step_leaps_along_a_direction_with_no_curvature():
    run = jaxgd.minimize(lambda p: jnp.sin(p[0] + p[1]) + (p[0] - p[1]) ** 2, [0, 0])
    assert run.converged
    assert run.cost == approx(-1)
    assert abs(run.params).max() < 100

    line = jaxgd.equal(lambda p: 2 * p[0] - p[1], 0)  # on which the cost is sin(2 p[0]) / 2
    run = jaxgd.minimize(lambda p: jnp.sin(p[0]) * jnp.cos(p[1] / 2), [0, 0], constraints=line)
    assert run.converged
    assert (run.cost, run.violation) == approx((-0.5, 0), abs=1e-9)
