import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd import plot
from tests.plot.support import drawn, labelled, legend_of


def names(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def test_a_wrong_component_among_many_comes_first_and_is_shaded():
    slip = np.where(np.arange(50) == 40, -2, 2)
    start = np.arange(1.0, 51)
    report = jaxgd.check_gradient(lambda p: jnp.sum(p**2), start, gradient=lambda p: slip * p)
    ax = drawn(plot.gradients(report))
    assert names(ax)[:2] == ["p[40] (wrong)", "p[0]"]
    assert len(ax.patches) == 1
    assert labelled(ax, "autodiff").get_xdata()[0] == 82
    assert labelled(ax, "analytic").get_xdata()[0] == -82
    assert "of 50" in ax.get_xlabel()


def test_a_sound_report_without_a_formula_flags_nothing():
    ax = drawn(plot.gradients(jaxgd.check_gradient(lambda p: p**2, 0)))
    assert legend_of(ax) == ["autodiff", "numeric"]
    assert not ax.patches


def test_a_nan_is_spelled_out():
    ax = drawn(plot.gradients(jaxgd.check_gradient(lambda p: jnp.sqrt(p**2), 0)))
    assert "autodiff nan" in ax.texts[0].get_text()
