import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.experimental.ode import odeint

import jaxgd
from jaxgd import plot
from tests.plot.support import X, Y, drawn, labelled, legend_of, line


def test_the_curve_band_and_residuals_match_ordinary_least_squares(fit):
    top, bottom = map(drawn, plot.fit(fit))
    reference = sm.OLS(Y, sm.add_constant(X)).fit()
    x, y = labelled(top, "model").get_data()
    expected = reference.get_prediction(sm.add_constant(x))
    assert y == pytest.approx(expected.predicted_mean)
    band = top.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == x[0], 1]) == pytest.approx(expected.conf_int()[0])
    assert bottom.lines[0].get_ydata() == pytest.approx(reference.resid)
    assert legend_of(top)[-2:] == ["intercept = -49.9 ± 1.5", "slope = 1.968 ± 0.028"]


def test_sigma_gives_error_bars_and_scales_the_residuals():
    result = jaxgd.fit(lambda x, a: a, [0, 1, 2], [1, 3, 5], sigma=2)
    top, bottom = map(drawn, plot.fit(result, level=None))
    (bars,) = top.collections
    assert bars.get_segments()[0].tolist() == [[0, -1], [0, 3]]
    assert bottom.lines[0].get_ydata() == pytest.approx([-1, 0, 1])


def test_a_grid_or_a_run_draws_the_model_at_its_parameters(surface, run):
    ax = drawn(plot.fit(surface, model=line, x=X, y=Y, residuals=False))
    x, y = labelled(ax, "model").get_data()
    assert y == pytest.approx(2 * x - 51)
    top, _ = plot.fit(run, model=line, x=list(X), y=pd.Series(Y))
    assert legend_of(top) == ["data", "model", "b0 = -49.919", "b1 = 1.9677"]


def test_a_vector_of_parameters_is_spread_over_the_models_arguments():
    surface = jaxgd.grid_search(lambda p: p[0] + p[1], [[1, 2], [3, 4]])
    _, bottom = plot.fit(surface, model=line, x=[0, 1], y=[1, 5])
    assert bottom.lines[0].get_ydata().tolist() == [0, 1]


def test_several_predictors_draw_the_data_against_the_fitted_values():
    x = pd.DataFrame({"a": X, "b": X % 7})
    top, bottom = map(drawn, plot.fit(jaxgd.regress(x, Y)))
    expected = sm.OLS(Y, sm.add_constant(x)).fit().fittedvalues
    assert labelled(top, "data").get_xdata() == pytest.approx(expected.to_numpy())
    assert bottom.get_xlabel() == "fitted y"


@pytest.mark.parametrize(
    "model", [lambda x, a: a * jnp.cumsum(x), lambda x, a: a * jnp.array([0, 1, 3, 6])[x]]
)
def test_a_model_that_holds_only_at_the_data_is_drawn_there(model):
    top, _ = plot.fit(jaxgd.fit(model, np.arange(4), [0, 2, 6, 12]))
    assert labelled(top, "model").get_ydata() == pytest.approx([0, 2, 6, 12])


def test_parameters_without_an_error_say_why():
    result = jaxgd.fit(line, X, Y, {"b0": 0, "b1": 1}, bounds={"b0": (0, 0)})
    assert "b0 = 0 (fixed)" in legend_of(drawn(plot.fit(result)[0]))


def test_a_million_points_are_thinned_but_keep_their_outlier():
    x = np.linspace(0, 1, 1_000_000)
    y = x + np.random.default_rng(0).normal(0, 0.1, x.size)
    y[123_456] = 1.2
    top, bottom = plot.fit(jaxgd.regress(x, y))
    assert 1.2 in labelled(drawn(top), "data").get_ydata()
    assert max(len(line.get_xdata()) for line in [*top.lines, *bottom.lines]) < 90_000


def test_one_ax_gives_up_its_lower_part_and_a_pair_is_used_as_it_is(fit):
    _, (ax, *pair) = plt.subplots(3)
    top, bottom = map(drawn, plot.fit(fit, ax))
    assert top is ax
    assert bottom.get_position().y1 < top.get_position().y0
    assert plot.fit(fit, pair) == tuple(pair)


def test_an_ax_placed_by_hand_is_divided_too(fit):
    top, bottom = map(drawn, plot.fit(fit, plt.figure().add_axes((0.2, 0.2, 0.6, 0.6))))
    assert 0.19 < bottom.get_position().y0 < bottom.get_position().y1 < top.get_position().y0


def test_a_model_takes_a_data_frame_as_it_would_in_a_fit():
    surface = jaxgd.grid_search(lambda p: (p["a"] - 2) ** 2, {"a": [1, 2, 3]})
    frame = pd.DataFrame({"u": [0, 1], "v": [3, 5]})
    for model, x in (lambda x, a: a * x[:, 1], frame), (lambda x, a: a * x, frame[["v"]]):
        _, bottom = plot.fit(surface, model=model, x=x, y=[7, 9])
        assert bottom.lines[0].get_ydata().tolist() == [1, -1]


def test_a_convolved_model_is_drawn_as_it_was_fitted():
    def blurred(x, height):
        return jnp.convolve(height * jnp.exp(-((x - 20) ** 2)), jnp.ones(7) / 7, "same")

    x = np.arange(41.0)
    y = np.array(blurred(x, 3))
    y[18] = np.nan
    top, _ = plot.fit(jaxgd.fit(blurred, x, y, missing="drop"))
    assert labelled(top, "model").get_ydata() == pytest.approx(np.delete(y, 18))


def test_relative_error_bars_are_scaled_to_the_scatter():
    y = (1 + X) * np.random.default_rng(0).normal(1, 0.01, X.size)
    top, bottom = plot.fit(jaxgd.fit(line, X, y, sigma=y), level=None)
    bars = np.array(top.collections[0].get_segments())[..., 1]
    assert np.ptp(bars, axis=1) / 2 == pytest.approx(0.01 * y, rel=0.15)
    assert bottom.lines[0].get_ydata().std() == pytest.approx(1, rel=0.05)


def test_columns_name_the_axes_and_the_curve_is_smooth_on_a_log_axis():
    df = pd.DataFrame({"dose $": np.geomspace(1e-4, 1e2, 7)})
    df["effect"] = 1 / (1 + 0.01 / df["dose $"])
    top, bottom = plot.fit(jaxgd.fit(lambda x, k: 1 / (1 + k / x), df["dose $"], df.effect, [0.1]))
    assert (bottom.get_xlabel(), top.get_ylabel()) == (r"dose \$", "effect")
    assert np.diff(np.log10(labelled(top, "model").get_xdata())).max() < 0.02


@pytest.mark.parametrize("together", [True, False])
def test_each_group_gets_its_own_curve(together):
    x, by = np.tile([0.0, 1, 2], 2), np.repeat(["low", "high"], 3)
    y = 2 * x + 5 * (by == "high") + np.tile([0.1, -0.2, 0.1], 2)
    options = {"by": by, "shared": ["b1"]} if together else {"by": by}
    top, _ = map(
        drawn, plot.fit((jaxgd.fit if together else jaxgd.fit_many)(line, x, y, **options))
    )
    for label, offset in (("low", 0), ("high", 5)):
        points, values = labelled(top, label).get_data()
        assert values == pytest.approx(2 * points + offset, abs=1e-8)


def test_counts_get_deviance_residuals():
    counts = np.array([0, 3, 1, 4, 9, 7])
    x = np.arange(6.0)
    _, bottom = plot.fit(jaxgd.fit(lambda x, a, b: jnp.exp(a + b * x), x, counts, noise="poisson"))
    expected = sm.GLM(counts, sm.add_constant(x), sm.families.Poisson()).fit().resid_deviance
    assert bottom.lines[0].get_ydata() == pytest.approx(expected, rel=1e-5)


def test_replicates_complex_values_and_errors_in_x_are_drawn_along_x():
    x = np.arange(5.0)
    top, _ = plot.fit(jaxgd.fit(line, x, 2 * x[:, None] + [-1, 0, 1, 0]))
    assert labelled(top, "data").get_xdata().tolist() == x.repeat(4).tolist()
    top, _ = plot.fit(jaxgd.fit(lambda x, a: (a + 1j) * x, x, (2 + 1j) * x + [1, 0, 0, 0, 0]))
    points, values = labelled(top, "imaginary").get_data()
    assert values == pytest.approx(points)
    top, _ = plot.fit(jaxgd.fit(line, x, x % 3, [0, 0], 1, sigma_x=0.5, absolute_sigma=True))
    assert top.collections[1].get_segments()[1].tolist() == [[0.5, 1], [1.5, 1]]


def test_an_image_is_shown_as_data_model_and_residual():
    grid = tuple(np.mgrid[:6, :8])
    pixels = 2.0 * grid[0] + grid[1] + (-1) ** (grid[0] + grid[1])
    pixels[2, 3] = np.nan
    result = jaxgd.fit(lambda x, a, b: a * x[0] + b * x[1], grid, pixels, missing="drop")
    data, model, left = (drawn(ax).images[0].get_array().filled(np.nan) for ax in plot.fit(result))
    assert data == pytest.approx(pixels, nan_ok=True)
    assert model[1] == pytest.approx(result.predict(grid)[1])
    assert left == pytest.approx(data - model, nan_ok=True)


def test_the_solution_of_an_ode_is_drawn_between_the_data():
    t = np.arange(4.0)
    result = jaxgd.fit(lambda t, k: odeint(lambda u, _: -k * u, 1.0, t), t, 0.5**t, [0.5])
    points, values = labelled(plot.fit(result, level=None)[0], "model").get_data()
    assert len(points) > 100
    assert values == pytest.approx(0.5**points, rel=1e-5)
