"""The public calls give what un-jitted JAX gives, however they are run.

`JAXGD_GENERATED=2000` runs that many costs, and `JAXGD_GENERATED=2000:4000` the next ones.
"""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd.problem.minibatches import in_batches
from jaxgd.problem.problem import build_problem
from tests.generated import cases

SEEDS = range(*map(int, os.environ.get("JAXGD_GENERATED", "10").split(":")))
COMPILED_EVERY = 6  # cases; compiling takes ten times as long as stepping with NumPy
TOURS = [list(cases.ELEMENTWISE)[k::10] for k in range(10)]
WAYS = {"NumPy": (True, "1"), "compiled": (False, "1"), "door shut": (False, "0")}

pytestmark = pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")


def ways(seeds, every=COMPILED_EVERY):
    return [(seed, way) for seed in seeds for way in WAYS if way == "NumPy" or seed % every == 0]


@pytest.fixture
def way(request, monkeypatch):
    is_direct, door = WAYS[request.param]
    monkeypatch.setattr("jaxgd.runtime.budget.forced", is_direct)
    monkeypatch.setenv("JAXGD_ACCELERATE", door)


def flat(tree):
    return np.hstack(jax.tree.leaves(tree)).astype(float)


class Reference:
    """What JAX gives for a function of a case's parameters."""

    def __init__(self, function, case):
        self.function, self.case, self.data = function, case, case.wide_data
        # Called as it is, JAX compiles each operation by itself. That takes far longer.
        self.quick = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})

    def answers(self, params):
        params = jax.tree.map(lambda p: np.asarray(p, self.data[0].dtype), params)
        for function in (self.quick, self.function, jax.jit(self.function)):
            yield flat(function(jax.device_put(params), *self.data))

    def is_ever_not_finite(self, params, part=slice(None)):
        return any(not np.isfinite(answer[part]).all() for answer in self.answers(params))

    def check(self, found, params, part=slice(None), rounding=0):
        """`found` is that `part` of the answer, with `jax.jit` or without."""
        found, eps, close = flat(found), self.case.eps, np.False_

        def is_close(expected, slack=0):
            allowed = eps**0.6 * np.abs(expected[np.isfinite(expected)]).max(initial=1) + rounding
            return np.isclose(found, expected, 0, np.nan_to_num(allowed + slack), equal_nan=True)

        for answer in self.answers(params):
            if (close := close | is_close(answer[part])).all():
                return
        # A badly conditioned function magnifies rounding. Halves stay put, so no tie is excused.
        for nudge in (16 * eps, -16 * eps):
            moved = jax.tree.map(lambda p, n=nudge: p * (1 + n * (p % 0.5 != 0)), params)
            with np.errstate(invalid="ignore"):
                close |= is_close(answer[part], 4 * abs(next(self.answers(moved)) - answer)[part])
        assert close.all(), f"{found} is not {answer[part]} at {params} for {self.case}"


VALUE, GRADIENT = slice(1), slice(1, None)


def points(run):
    history = run.history.params
    return [*({name: history[name][k] for name in history} for k in range(run.steps)), run.params]


def check_costs(run, reference):
    for params, cost in zip(points(run), [*run.history.cost, run.cost]):
        if not np.abs(flat(params)).max() > reference.case.eps**-2:  # or a sum may overflow
            reference.check(cost, params, VALUE)


def check_descent(case, reference):
    """Each step is checked from where the run stood, so that rounding cannot build up."""
    first = next(reference.answers(case.start))[GRADIENT]
    rate = 0.05 / np.nan_to_num(np.abs(first), posinf=0).max(initial=1)
    method = jaxgd.gradient_descent(rate)
    try:
        run = jaxgd.minimize(case.cost, case.start, case.data, method=method, steps=3)
    except jaxgd.NotFiniteError:
        assert reference.is_ever_not_finite(case.start), case
        return False
    check_costs(run, reference)
    for here, there in itertools.pairwise(points(run)[: None if run.status == "completed" else -1]):
        if not np.isfinite(flat(there)).all():  # a NaN in a parameter that the cost can do without
            assert reference.is_ever_not_finite(here), case
            break
        rounding = 2 * case.eps * np.abs(flat(there)).max() / rate
        reference.check((flat(here) - flat(there)) / rate, here, GRADIENT, rounding)
    return True


def check_grid(case, reference):
    """Its cells include ties, and points where the cost is NaN or infinite."""
    axes = {"a": np.array([-2, 0.5, case.start["a"]]), "b": np.array([-1.5, case.start["b"]])}
    axes = {name: axis.astype(case.start[name].dtype) for name, axis in axes.items()}
    cells = [case.start | dict(zip(axes, cell)) for cell in itertools.product(*axes.values())]
    try:
        surface = jaxgd.grid_search(lambda p, *d: case.of_two(*p.values(), *d), axes, case.data)
    except jaxgd.NotFiniteError:
        assert all(reference.is_ever_not_finite(cell, VALUE) for cell in cells), case
        return
    for cell, cost in zip(cells, surface.costs.flat):
        reference.check(cost, cell, VALUE)


@pytest.mark.parametrize(("seed", "way"), ways(SEEDS), indirect=["way"])
def test_values_gradients_and_runs_are_those_of_calling_the_cost(seed, way):
    case = cases.cost(seed)
    reference = Reference(jax.value_and_grad(case.cost), case)
    check_grid(case, reference)
    if check_descent(case, reference) and seed % 5 == 2:
        check_costs(jaxgd.minimize(case.cost, case.start, case.data, steps=3), reference)


@pytest.mark.parametrize(
    ("k", "way"), ways(range(len(TOURS)), 1 if len(SEEDS) > 100 else 10), indirect=["way"]
)
def test_each_elementwise_function_has_its_value_and_slope(k, way):
    case = cases.tour(TOURS[k])
    assert check_descent(case, Reference(jax.value_and_grad(case.cost), case))


@pytest.mark.parametrize(("seed", "way"), ways(SEEDS[::5]), indirect=["way"])
def test_a_fit_predicts_what_calling_the_model_gives(seed, way):
    case = cases.model(seed)
    reference, x = Reference(case.cost, case), dict(zip(cases.ARGUMENTS.split(", "), case.data))
    y = np.nan_to_num(next(reference.answers(case.start)), posinf=0, neginf=0)
    y += np.random.default_rng(seed).normal(size=y.shape) / 100

    def model(x, a, b):
        return case.of_two(a, b, *x.values())

    try:
        fit = jaxgd.fit(model, x, y, {name: case.start[name] for name in "ab"})
    except jaxgd.FitError as error:  # as for a model with jumps
        fit = error.fit
    except jaxgd.NotFiniteError:
        slopes = Reference(jax.grad(lambda *given: jnp.sum(case.cost(*given) ** 2)), case)
        assert slopes.is_ever_not_finite(case.start), case
        return
    reference.check(fit.predict(x), case.start | fit.params)
    reference.check(y - fit.residuals, case.start | fit.params)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_the_batches_of_an_epoch_average_to_the_whole_cost(seed):
    case = cases.cost(seed, rows=10)
    problem = build_problem(case.cost, case.start, case.data)
    try:
        batches = in_batches(problem, 2)
    except (jaxgd.InputError, jaxgd.NotFiniteError):
        return  # it is no sum over the rows, or its data makes it NaN
    epoch = np.random.default_rng(seed).permutation(batches.rows).astype(np.int32)
    with np.errstate(invalid="ignore"):
        each = [batches.on(rows).value_and_grad(problem.start) for rows in epoch.reshape(-1, 2)]
        mean = np.mean(list(map(flat, each)), 0)
    whole = flat(problem.objective.value_and_grad(problem.start))
    if np.isfinite(whole).all():
        assert mean == pytest.approx(whole, abs=case.eps**0.6 * np.abs(whole).max()), case
