import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxgd
from jaxgd.search import grid


@given(st.permutations("abc"), st.sampled_from([2, 3]))
def test_axes_come_in_the_order_written(order, power):
    axes = {"a": np.arange(3.0), "b": np.linspace(-1, 1, 4), "c": np.array([5.0, 1.0])}

    def cost(p):
        return (p["a"] - 1) ** 2 + (p["b"] + p["c"]) ** power

    surface = jaxgd.grid_search(cost, {name: axes[name] for name in order})
    expected = cost(dict(zip(order, np.meshgrid(*(axes[n] for n in order), indexing="ij"))))
    assert surface.costs == approx(expected, abs=1e-12)
    assert list(surface.params) == list(order)
    assert set(surface.edges) == {"b", "c"}


def test_blocks_of_cells_join_up(monkeypatch):
    monkeypatch.setattr(grid, "CALL_CELLS", 50)
    monkeypatch.setattr(grid, "CPU_BATCH", 16)
    surface = jaxgd.grid_search(lambda p: jnp.sin(p[0]) * p[1], [range(17), range(13)])
    assert surface.costs == approx(np.outer(np.sin(np.arange(17)), np.arange(13)))
    assert surface.params.tolist() == [11, 12]


def test_nan_never_wins_and_a_number_fixes_its_parameter():
    surface = jaxgd.grid_search(lambda p: p["k"] * jnp.sqrt(p["x"]), {"k": 2, "x": [-1, 4, 1, 9]})
    assert (surface.params, surface.cost, surface.costs.shape) == ({"k": 2, "x": 1}, 2, (4,))
    with pytest.raises(ValueError, match=r"No cell.*sqrt"):
        jaxgd.grid_search(jnp.sqrt, [-1, -2])


def test_a_huge_grid_is_refused_with_its_size():
    with pytest.raises(ValueError, match="1,000,000,000,000 cells"):
        jaxgd.grid_search(jnp.sum, [range(10**12)])
    with pytest.raises(ValueError, match="8,000 GB"):
        jaxgd.grid_search(jnp.sum, [np.arange(10**4)] * 3)


def test_the_best_point_serves_as_a_start():
    def cost(p):
        return jnp.cos(3 * p) + (p - 1) ** 2 / 10

    assert jaxgd.minimize(cost, jaxgd.grid_search(cost, np.linspace(-9, 9, 50))).cost < -0.99


def test_the_best_point_is_a_feasible_one(either_way):
    """In floats 0.1 + 0.2 is not 0.3, but those cells still meet the equality."""
    axis = np.linspace(0, 1, 11)
    total = jaxgd.equal(lambda p: p["a"] + p["b"], 0.3)
    grid = {"a": axis, "b": axis}
    surface = jaxgd.grid_search(lambda p: p["a"] ** 2 + 2 * p["b"] ** 2, grid, constraints=total)
    assert surface.params == approx({"a": 0.2, "b": 0.1})
    assert np.argwhere(surface.feasible).tolist() == [[0, 3], [1, 2], [2, 1], [3, 0]]
    assert surface.costs[0, 0] == 0


def test_a_grid_with_no_feasible_cell_gives_the_least_violation():
    with pytest.raises(jaxgd.InputError, match=r"least violation is 0\.5"):
        jaxgd.grid_search(lambda p: p[0], [range(3)], constraints=jaxgd.at_least(jnp.sum, 2.5))
