import json
import pickle

import numpy as np
import pytest

import jaxgd
from jaxgd.results.table import with_error

NAME = "<b>$a$"


def cost(p):
    return (p[NAME] - 1) ** 2


X = np.arange(5.0)
RESULTS = {
    "run": lambda: jaxgd.minimize(cost, {NAME: 0}),
    "surface": lambda: jaxgd.grid_search(cost, {NAME: range(3)}),
    "multistart": lambda: jaxgd.multistart(cost, [{NAME: 0}, {NAME: 3}]),
    "report": lambda: jaxgd.check_gradient(cost, {NAME: 0}),
    "estimate": lambda: jaxgd.uncertainty(jaxgd.minimize(cost, {NAME: 0})),
    "fit": lambda: jaxgd.regress({NAME: X}, X**2),
    "fits": lambda: jaxgd.fit_many(proportion, X, [X**2, X**3], {NAME: 1}),
    "sweep": lambda: jaxgd.sweep(cost, {NAME: 0}, learning_rates=[0.1], steps=3),
}


def proportion(x, **params):
    return params[NAME] * x


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_prints_pickles_and_becomes_plain_data(kind):
    result = RESULTS[kind]()
    assert (NAME in repr(result)) == (kind != "sweep")
    assert NAME not in result._repr_html_()
    assert ("&lt;b&gt;$a$" in result._repr_html_()) == (kind != "sweep")
    assert json.dumps(pickle.loads(pickle.dumps(result)).to_dict()) == json.dumps(result.to_dict())


def test_a_large_result_prints_short():
    run = jaxgd.minimize(lambda p: ((p - 1) ** 2).sum(), np.zeros(100))
    assert "(88 more)" in repr(run)


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (1234.567, 0.0996, ("1234.57", "0.10")),
        (1234.567, 250, ("1230", "250")),
        (6.62607e-34, 3.1e-37, ("6.6261e-34", "3.1e-37")),
        (-1e-9, 0.5, ("0.00", "0.50")),
        (2.5, 0, ("2.5", "0")),
    ],
)
def test_errors_are_rounded_to_two_figures(value, error, shown):
    assert with_error(value, error) == shown
