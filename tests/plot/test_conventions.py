import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

import jaxgd
from jaxgd import plot
from tests.plot.support import X, Y, descend, drawn, line

NAMES = [r"$\nonsense{$", r"_a\$b$"]


@pytest.fixture(scope="module")
def awkward():
    """Each plot, of a result whose parameters' names look like markup."""

    def cost(p):
        return sum(value**2 for value in p.values())

    start = dict.fromkeys(NAMES, 1.0)
    run = descend(cost, start, 0.1, 3)
    return {
        plot.history: dict.fromkeys(NAMES, run),
        plot.parameters: run,
        plot.surface: jaxgd.grid_search(cost, dict.fromkeys(NAMES, range(3))),
        plot.fit: jaxgd.regress(dict(zip(NAMES, [X, X % 7])), Y),
        plot.gradients: jaxgd.check_gradient(cost, start),
    }


EACH_PLOT = pytest.mark.parametrize(
    "function", [plot.history, plot.parameters, plot.surface, plot.fit, plot.gradients]
)


@EACH_PLOT
def test_a_plot_draws_on_the_given_ax_and_touches_nothing_else(function, awkward, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("show was called"))
    ax, style = plt.figure().add_subplot(), dict(mpl.rcParams)
    returned = function(awkward[function], ax=ax)
    assert (returned[0] if function is plot.fit else returned) is ax
    assert drawn(ax).lines
    assert dict(mpl.rcParams) == style
    assert len(plt.get_fignums()) == 1


@EACH_PLOT
@pytest.mark.parametrize("parse_math", [True, False])
def test_names_appear_as_written(function, parse_math, awkward, tmp_path):
    with mpl.rc_context({"svg.fonttype": "none", "text.parse_math": parse_math}):
        function(awkward[function])
        plt.savefig(tmp_path / "plot.svg")
    text = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert all(f">{name}" in text or f"> {name}" in text for name in NAMES)


@EACH_PLOT
def test_the_wrong_kind_of_result_is_refused_before_a_figure_opens(function):
    with pytest.raises(jaxgd.InputTypeError, match="not float"):
        function(1.0)
    assert not plt.get_fignums()


def test_bad_arguments_say_what_to_do(run, surface, fit):
    data = {"model": line, "x": X, "y": Y}
    other = jaxgd.grid_search(lambda p: p["c"], {"c": [1, 2]})
    for call, message in [
        (lambda: plot.history([]), "empty"),
        (lambda: plot.history([fit]), "result of minimize, not Fit"),
        (lambda: plot.history(run, ax="left"), "one matplotlib Axes"),
        (lambda: plot.parameters(run, names=["b11"]), "Did you mean 'b1'"),
        (lambda: plot.surface(surface, kind="3D"), "'3d'"),
        (lambda: plot.surface(surface, axes=("b0", "b0")), "two different"),
        (lambda: plot.surface(surface, axes=("b0", "z")), "Choose from 'b0', 'b1'"),
        (lambda: plot.surface(other, kind="3d"), "needs two axes"),
        (lambda: plot.surface(other, run), "parameter 'c' is not known"),
        (lambda: plot.fit(run), "pass model=, x= and y="),
        (lambda: plot.fit(run, model=line, x=X, y=Y[:5]), "100 values at x, but y has 5"),
        (lambda: plot.fit(fit, **data), "its own model"),
        (lambda: plot.fit(fit, level=95), "between 0 and 1"),
        (lambda: plot.fit(fit, ax=[1, 2, 3]), "pair"),
        (lambda: plot.animate(run, surface, frames=1, **data), "at least 2"),
    ]:
        with pytest.raises(jaxgd.JaxgdError, match=message):
            call()
        assert not plt.get_fignums()
    with pytest.raises(jaxgd.InputError, match="with projection='3d'"):
        plot.surface(surface, ax=plt.gca(), kind="3d")
