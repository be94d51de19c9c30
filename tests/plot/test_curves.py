from dataclasses import replace

import numpy as np
import pytest

import jaxgd
from jaxgd import plot
from tests.plot.support import descend, drawn, height, labelled, legend_of


def with_costs(run, costs):
    history = replace(run.history, cost=np.asarray(costs[:-1], float))
    return replace(run, history=history, cost=float(costs[-1]), steps=len(costs) - 1)


def test_history_goes_from_the_first_cost_to_the_last(run):
    ax = drawn(plot.history(run))
    points = ax.lines[0].get_xydata()
    assert points[0] == pytest.approx([0, 466.5589370800655])
    assert points[-1] == pytest.approx([100_000, 33.940055303])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("step", "cost")


def test_a_hundredfold_first_drop_leaves_room_for_the_rest(run):
    ax = drawn(plot.history(with_costs(run, np.append(1000, np.linspace(10, 1, 5000)))))
    assert height(ax, 10) - height(ax, 1) > 0.25
    assert ax.get_xscale() == "symlog"


def test_a_diverging_run_is_named_and_does_not_flatten_the_others(sweep):
    ax = drawn(plot.history(sweep))
    assert legend_of(ax) == ["rate 1e-05", "rate 0.0005", "rate 0.001 (diverged)"]
    assert height(ax, 466) - height(ax, 34) > 0.5
    assert labelled(ax, "rate 0.001 (diverged)").get_ydata()[-1] > ax.get_ylim()[1]


def test_a_lone_diverging_run_is_shown_whole_without_its_best_point(sweep):
    ax = drawn(plot.history(sweep[2]))
    assert ax.lines[0].get_ydata()[-1] == sweep[2].history.cost.max() < ax.get_ylim()[1]


def test_ten_million_steps_become_a_few_thousand_points_and_keep_a_spike(run):
    costs = np.linspace(2, 1, 10_000_001)
    costs[7_654_321] = 3
    points = drawn(plot.history(with_costs(run, costs))).lines[0].get_xydata()
    assert len(points) < 5000
    assert [7_654_321, 3] in points.tolist()


def test_a_thinned_history_is_drawn_at_its_true_steps(run):
    history = replace(run.history, cost=np.array([3.0, 2, 1]), cost_stride=4)
    ax = plot.history(replace(run, history=history, steps=10))
    assert ax.lines[0].get_xdata().tolist() == [0, 4, 8, 10]


@pytest.mark.parametrize(
    "costs", [[64, 1, 1e-300, 0], [1e4, 1, -0.5, -1], [-1, -2, -3], [0, 0], [5], [1e308, 2, 1]]
)
def test_zero_negative_and_extreme_costs_are_in_view(run, costs):
    ax = drawn(plot.history(with_costs(run, costs)))
    assert all(0 < height(ax, cost) < 1 for cost in costs if cost < 1e100)


def test_runs_are_labelled_by_key_or_by_what_differs(run, sweep):
    assert legend_of(plot.history({"slow": sweep[0], 2: run})) == ["slow", "2"]
    assert legend_of(plot.history([sweep[0], run])) == ["rate 1e-05", "rate 0.0005"]
    assert legend_of(plot.history([run] * 15))[-2:] == ["run 11", "3 more"]


def test_a_second_call_adds_a_line_in_a_new_colour(run, sweep):
    ax = plot.history({"b": run}, plot.history({"a": sweep[0]}))
    assert legend_of(ax) == ["a", "b"]
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert height(drawn(ax), run.cost) > 0


def test_a_long_sweep_gets_a_colour_bar_for_a_legend(run):
    ax = drawn(plot.history(jaxgd.Sweep(tuple(np.geomspace(1e-6, 1e-3, 20)), (run,) * 20)))
    assert ax.get_legend() is None
    assert ax.figure.axes[1].get_ylabel() == "learning rate"
    assert len({line.get_color() for line in ax.lines}) == 20


def test_parameters_go_from_the_start_to_the_result(run):
    ax = drawn(plot.parameters(run))
    assert legend_of(ax) == ["b0", "b1"]
    assert labelled(ax, "b0").get_ydata()[[0, -1]] == pytest.approx([1, -49.919382992663195])


def test_many_parameters_are_counted_and_can_be_chosen():
    run = descend(lambda p: (p["w"] ** 2).sum(), {"w": np.arange(20.0).reshape(4, 5)}, 0.25, 2)
    assert legend_of(plot.parameters(run))[-1] == "(8 more)"
    assert plot.parameters(run, names=["w[3, 1]"]).lines[0].get_ydata().tolist() == [16, 8, 4]


def test_the_parameters_of_several_runs_have_a_colour_for_each_and_a_dash_for_each_name(sweep):
    ax = drawn(plot.parameters(sweep))
    assert legend_of(ax) == ["rate 1e-05", "rate 0.0005", "rate 0.001 (diverged)", "b0", "b1"]
    b0, b1 = ax.lines[2:4]
    assert b0.get_color() == b1.get_color() != ax.lines[0].get_color()
    assert (b0.get_linestyle(), b1.get_linestyle()) == ("-", "--")
    assert [b0.get_ydata()[-1], b1.get_ydata()[-1]] == pytest.approx([-49.919383, 1.9677347])
    assert 0 < height(ax, -49.9) < 0.1  # the run that diverged does not flatten the others


@pytest.mark.parametrize("kind", ["history", "parameters", "surface"])
def test_a_noisy_run_is_drawn_behind_the_rest(kind, run, surface):
    noise = np.random.default_rng(0).uniform(0.5, 1.5, run.steps)
    runs = {"smooth": run, "noisy": with_costs(run, run.history.cost * noise)}
    ax = plot.surface(surface, runs) if kind == "surface" else getattr(plot, kind)(runs)
    smooth, noisy = (labelled(ax, label) for label in runs)
    assert noisy.get_zorder() < smooth.get_zorder()
    assert noisy.get_linewidth() < smooth.get_linewidth()


def test_a_run_without_history_is_refused():
    with pytest.raises(jaxgd.InputError, match="history=False"):
        plot.history(jaxgd.minimize(lambda p: (p - 1) ** 2, 0, history=False))
