import matplotlib.pyplot as plt
import pytest
from PIL import Image

import jaxgd
from jaxgd import plot
from tests.plot.support import START, X, Y, cost, legend_of, line


def test_a_gif_goes_from_the_start_to_the_fitted_line(run, surface, tmp_path):
    movie = plot.animate(run, surface, model=line, x=X, y=Y, frames=4)
    left, right, _ = movie.figure.axes
    titles = []
    movie.save(
        tmp_path / "a.gif",
        writer="pillow",
        dpi=40,
        progress_callback=lambda *_: titles.append(left.get_title()),
    )
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 4
    assert (titles[0], titles[-1]) == ("step 0, cost 466.56", "step 100,000, cost 33.94")
    x, y = left.lines[-1].get_data()
    assert y == pytest.approx(-49.919382992663195 + 1.967734707680882 * x)
    assert right.lines[-1].get_xydata()[0] == pytest.approx([-49.919383, 1.9677347])


def test_a_notebook_gets_a_gif_and_no_still_even_of_a_diverging_run(sweep, surface):
    _, pair = plt.subplots(1, 2, dpi=40)
    movie = plot.animate(sweep[2], surface, pair, model=line, x=X, y=Y, frames=3)
    assert "data:image/gif;base64,R0lGOD" in movie._repr_html_()
    assert not plt.get_fignums()
    assert pair[1].get_ylim() == (-100, 99)


def test_several_runs_move_step_for_step_and_one_that_has_ended_stays(run, surface, tmp_path):
    runs = {"descent": run, "Newton": jaxgd.minimize(cost, START, (X, Y))}
    movie = plot.animate(runs, surface, model=line, x=X, y=Y, frames=3)
    left, right, _ = movie.figure.axes
    seen = []

    def note(*_):
        heads = [right.lines[i].get_xydata()[0] for i in (-3, -1)]
        seen.append((int(left.get_title().removeprefix("step ").replace(",", "")), *heads))

    movie.save(tmp_path / "a.gif", writer="pillow", dpi=30, progress_callback=note)
    step, slow, quick = seen[1]
    assert slow == pytest.approx([run.history.params[name][step] for name in START])
    assert quick == pytest.approx([-49.91939762, 1.96773494])
    assert legend_of(right) == ["best of the grid", *runs]
