import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

import jaxgd
from tests.plot.support import START, X, Y, cost

mpl.use("Agg")


@pytest.fixture(autouse=True)
def _no_open_figures():
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def run():
    return jaxgd.minimize(cost, START, (X, Y), method=jaxgd.gradient_descent(5e-4), steps=100_000)


@pytest.fixture(scope="session")
def sweep():
    return jaxgd.sweep(cost, START, (X, Y), learning_rates=[1e-5, 5e-4, 1e-3], steps=100_000)


@pytest.fixture(scope="session")
def surface():
    return jaxgd.grid_search(cost, {"b0": range(-100, 100), "b1": range(-100, 100)}, (X, Y))


@pytest.fixture(scope="session")
def fit():
    return jaxgd.regress(X, Y)
