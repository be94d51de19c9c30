import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
import pytest

import jaxgd
from jaxgd import plot
from tests.plot.support import drawn, labelled, legend_of

AXIS = np.linspace(-2, 2, 21)


def colour_at(ax, point):
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    column, row = ax.transData.transform(point).astype(int)
    return tuple(pixels[len(pixels) - 1 - row, column])


def test_the_narrow_valley_has_shades_of_its_own(surface):
    ax = drawn(plot.surface(surface))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b0", "b1")
    assert labelled(ax, "best of the grid").get_xydata().tolist() == [[-51, 2]]
    across = [colour_at(ax, (0, b1)) for b1 in (1.2, 3, 5.5, 10)]
    assert len(set(across)) == 4
    assert across[0] == mpl.colormaps["viridis"](0, bytes=True)


def test_the_colour_bar_spans_the_costs_with_distinct_labels(surface):
    bar = drawn(plot.surface(surface)).figure.axes[1]
    values = [float(text.get_text().replace(",", "")) for text in bar.get_yticklabels()]
    assert values == sorted(set(values))
    assert values[0] <= surface.costs.min() < surface.costs.max() <= values[-1]


def test_paths_follow_the_chosen_axes_and_do_not_move_the_frame(surface, sweep):
    ax = drawn(plot.surface(surface, sweep, axes=("b1", "b0")))
    path = labelled(ax, "rate 0.0005").get_xydata()
    assert path[[0, -1]] == pytest.approx(np.array([[1, 1], [1.9677347, -49.919383]]))
    assert ax.get_xlim() == ax.get_ylim() == (-100, 99)
    assert colour_at(ax, (1, 80)) != colour_at(ax, (80, 1))


def test_a_3d_path_lies_at_its_cost_and_within_the_grid(surface, sweep):
    ax = drawn(plot.surface(surface, sweep, kind="3d"))
    assert labelled(ax, "rate 0.0005").get_data_3d()[2][0] == pytest.approx(466.558937)
    assert np.nanmax(np.abs(labelled(ax, "rate 0.001 (diverged)").get_data_3d()[1])) <= 100
    assert ax.figure.axes[1].get_ylabel() == "cost"


def test_one_axis_gives_a_sorted_curve():
    surface = jaxgd.grid_search(lambda p: p["a"] ** 2 + p["b"], {"a": [2, -1, 0, 2], "b": [1]})
    assert drawn(plot.surface(surface)).lines[0].get_xydata().tolist() == [[-1, 2], [0, 1], [2, 5]]


def test_axes_left_out_are_at_their_best_for_each_point():
    grid = dict.fromkeys("abc", AXIS)
    surface = jaxgd.grid_search(lambda p: (p["a"] - p["b"]) ** 2 + p["b"] + p["c"] ** 2, grid)
    ax = plot.surface(surface, axes="b")
    assert ax.lines[0].get_ydata() == pytest.approx(AXIS, abs=1e-12)
    assert drawn(plot.surface(surface, axes=("c", "a"))).get_title() == "Lowest cost over b"


def test_cells_without_a_cost_are_hatched():
    surface = jaxgd.grid_search(lambda p: jnp.sqrt(p[0]) + 1 / p[1] ** 2, [AXIS, AXIS])
    assert "not finite" in legend_of(drawn(plot.surface(surface)))
    assert np.isfinite(drawn(plot.surface(surface, kind="3d")).get_zlim()).all()


@pytest.mark.parametrize("slope", [0, 1e-16, 1e-9])
def test_a_flat_surface_is_filled(slope):
    ax = drawn(plot.surface(jaxgd.grid_search(lambda p: 1 + slope * p[0], [AXIS, AXIS])))
    assert colour_at(ax, (0, 0))[:3] != (255, 255, 255)


def test_a_geometric_axis_gets_a_log_scale():
    grid = [np.geomspace(1e-3, 1e3, 7), np.linspace(1, 1000, 7)]
    surface = jaxgd.grid_search(lambda p: jnp.log(p[0]) ** 2 + p[1], grid)
    ax = drawn(plot.surface(surface))
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")
    assert plot.surface(surface, kind="3d").get_xlabel() == "log10 p[0]"


def test_what_the_constraints_rule_out_is_veiled():
    axes = dict.fromkeys("ab", np.linspace(-2, 2, 41))
    limit = jaxgd.at_least(lambda p: p["a"] + 2 * p["b"], 2.95)
    surface = jaxgd.grid_search(lambda p: p["a"] ** 2 + p["b"] ** 2, axes, constraints=[limit])
    ax = drawn(plot.surface(surface))
    (veil,) = ax.collections[1].get_paths()
    assert veil.contains_points([(0, 0), (1.9, 0.3), (0.3, 1.9)]).tolist() == [True, True, False]
    assert "ruled out" in legend_of(ax)
    assert "ruled out" in legend_of(drawn(plot.surface(surface, kind="3d")))

    ax = drawn(plot.surface(surface, axes="a"))  # b is at most 2, so a is at least -1
    assert dict(ax.lines[0].get_xydata().round(9))[0] == pytest.approx(1.5**2)
    assert ax.collections[0].get_paths()[0].contains_point((-1.2, 0.5))
    assert not ax.collections[0].get_paths()[0].contains_point((-0.9, 0.5))


def test_a_profile_of_a_fit_shows_its_confidence_regions(fit):
    ax = drawn(plot.surface(fit.profile(*fit.names)))
    assert {"68%", "95%"} <= {text.get_text() for text in ax.texts}
    assert (legend_of(ax), ax.figure.axes[1].get_ylabel()) == (["best fit"], "rise in chi-square")
    ax = drawn(plot.surface(fit.profile(fit.names[0])))
    assert labelled(ax, "95%").get_ydata()[0] == 4
