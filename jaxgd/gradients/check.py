"""`check_gradient`: autodiff, the user's formula and finite differences, side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.errors import CostError, NotFiniteError
from jaxgd.gradients.locate import locate_not_finite
from jaxgd.gradients.numeric import Differences
from jaxgd.gradients.slips import name_slip
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem, build_problem, require_gradient
from jaxgd.program.numeric import numeric
from jaxgd.program.tracing import require_callable
from jaxgd.results import GradientReport

EACH = 32  # parameters that get a difference of their own; the rest share random directions
RANDOM_DIRECTIONS = 4
NEARBY = 3  # points, since at a minimum every formula that gives zero looks right
SOLVER_ERROR = 1e-2  # of a slope; ten times the loosest usual tolerance of an ODE solver
LARGE_WORK = 10**6  # numbers in one evaluation, of which the differences take hundreds
NEARNESS = 0.02  # of each parameter's size


class _Differenced(NamedTuple):
    """The numeric gradient, and some components by index. -1 is "among those checked together"."""

    numeric: np.ndarray
    at_odds: np.ndarray
    kinked: np.ndarray


class _Evidence(NamedTuple):
    """The first four have a row for the given point, and for each point nearby."""

    points: np.ndarray
    autodiff: np.ndarray
    analytic: np.ndarray | None
    differs: np.ndarray
    here: _Differenced
    nearby: _Differenced
    tolerance: float


def check_gradient(
    cost: Callable[..., Any],
    params: Any,
    args: Any = (),
    *,
    gradient: Callable[..., Any] | None = None,
) -> GradientReport:
    """Compare autodiff with finite differences, and with `gradient(params, *args)` if given.

    They are compared at `params` and at points nearby. The formula may use plain NumPy, and with
    a formula, so may the cost.

    >>> report = check_gradient(lambda p: p**2, 3, gradient=lambda p: p)
    >>> report.ok, report.cause, report.autodiff, report.analytic
    (False, 'factor', 6.0, 3.0)
    """
    if gradient is not None:
        require_callable(gradient, "gradient", "gradient(params, *args)")
    try:
        problem = build_problem(cost, params, args)
    except CostError as error:
        if gradient is None or error.__cause__ is None:
            raise
        problem = build_problem(numeric(cost), params, args)  # NumPy code, which JAX cannot trace
    require_gradient(problem)
    with np.errstate(all="ignore"):
        if problem.objective.work > LARGE_WORK:  # but a fault is blamed only on the reference
            report = _check(problem, gradient, accelerate(problem.objective))
            if report.ok:
                return report
        return _check(problem, gradient, problem.objective)


def assert_gradient(
    cost: Callable[..., Any],
    params: Any,
    args: Any = (),
    *,
    gradient: Callable[..., Any] | None = None,
) -> None:
    """`check_gradient` for a test suite: raises `AssertionError` with the report if not ok."""
    __tracebackhide__ = True
    report = check_gradient(cost, params, args, gradient=gradient)
    if not report.ok:
        raise AssertionError(repr(report))


def _check(
    problem: Problem, formula: Callable[..., Any] | None, differenced: Objective
) -> GradientReport:
    objective, layout, x = problem.objective, problem.layout, problem.start
    if not np.isfinite(objective.value_and_grad(x)[0]):
        raise NotFiniteError(f"At these parameters, {locate_not_finite(problem, x)}")
    scale = _nearby_scale(differenced, x)
    points, autodiff = _points(objective, x, scale)
    tolerance = objective.eps**0.4
    # What rounding can leave of a component that should be zero, from how large it gets nearby.
    usual = np.nanmax(np.abs(autodiff), 0, initial=0)
    noise = 1e3 * objective.eps * (usual / NEARNESS + np.median(usual * scale) / scale)
    noise = np.minimum(noise, 1e-2 * np.maximum(usual, (usual * scale).max() / scale))

    analytic, differs = None, np.zeros(autodiff.shape, bool)
    if formula is not None:
        data = problem.trace.arguments.build(problem.trace.arguments.arrays)
        values = [formula(layout.result(point.copy()), *data) for point in points]
        analytic = np.array([layout.vector(value, "The value of gradient") for value in values])
        differs = ~(np.abs(analytic - autodiff) <= tolerance * np.abs(autodiff) + noise)
        differs[1:] &= np.isfinite(analytic[1:])

    chosen = np.argsort(~differs.any(0), kind="stable")[:EACH]
    here = _against_differences(differenced, x, autodiff[0], chosen, scale, noise)
    nearby = _against_differences(differenced, points[-1], autodiff[-1], chosen, scale, noise)
    evidence = _Evidence(points, autodiff, analytic, differs, here, nearby, tolerance)
    cause, wrong, message = _conclusion(problem, evidence)
    return GradientReport(
        ok=cause in (None, "kink"),
        params=layout.result(x),
        autodiff=layout.result(autodiff[0]),
        analytic=None if analytic is None else layout.result(analytic[0]),
        numeric=layout.result(here.numeric),
        wrong=tuple(layout.name(i) for i in wrong if i >= 0),
        cause=cause,
        message=message,
    )


def _conclusion(problem: Problem, evidence: _Evidence) -> tuple[str | None, Any, str]:
    """The cause, the components concerned and the message. Faults of the cost come first."""
    points, autodiff, analytic, differs, here, nearby, tolerance = evidence

    def names(indices: np.ndarray) -> str:
        return problem.layout.listed(indices[indices >= 0]) or "some parameters"

    if (bad := np.flatnonzero(~np.isfinite(autodiff[0]))).size:
        return "not finite", bad, f"Here {locate_not_finite(problem, points[0])}"
    if nearby.at_odds.size and (here.at_odds.size or not problem.objective.traits.kinked):
        wrong = np.union1d(here.at_odds, nearby.at_odds)
        message = (
            f"Autodiff disagrees with finite differences for {names(wrong)}, so the fault is in "
            "the cost: a wrong custom derivative rule, or a stop_gradient."
        )
        return "custom rule", wrong, message
    at_kink = here.kinked.size > 0
    if analytic is not None and (wrong := np.flatnonzero(differs[at_kink:].any(0))).size:
        lengths = {n for array in problem.objective.function.data for n in np.shape(array)}
        rows = slice(len(points) > 2, None)  # not the first, where the gradient may be all rounding
        gradients = autodiff[rows], analytic[rows], points[rows]
        cause, slip = name_slip(*gradients, wrong, problem.layout, lengths, 10 * tolerance)
        where = "" if differs[0].any() else " at points nearby, though not at this one"
        return cause, wrong, f"The formula is wrong for {names(wrong)}{where}. {slip}"
    agree = f"Autodiff{'' if analytic is None else ', the formula'} and finite differences agree"
    if at_kink:
        kink = f"The cost has a kink here in {names(here.kinked)}, so no one slope is right."
        return "kink", (), f"{kink} {agree} nearby."
    if here.at_odds.size:
        message = (
            "Autodiff disagrees with finite differences at this point, though not nearby. Look "
            "for a jnp.where or a custom rule that treats this value specially."
        )
        return "custom rule", here.at_odds, message
    return None, (), f"{agree}, here and nearby."


def _nearby_scale(objective: Objective, x: np.ndarray) -> np.ndarray:
    """A small move for each parameter: by its size, or at zero by what the cost can feel."""
    directions = np.eye(x.size) if x.size <= EACH else np.ones((1, x.size))
    felt = Differences(objective, x, directions).lengths_for(1e-3)
    felt = np.minimum(felt, NEARNESS * max(np.abs(x).max(), 1))
    return np.where(np.abs(x) > 1e-3 * felt, NEARNESS * np.abs(x), felt)


def _points(
    objective: Objective, x: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`x` and points nearby at which the cost is finite, and the gradient at each."""
    random = np.random.default_rng(0)
    points, gradients = [x], [objective.value_and_grad(x)[1]]
    for attempt in range(10 * NEARBY):
        signs = (
            random.choice([-1, 1], x.size)
            if attempt < NEARBY
            else np.where(x < 0, 1, -1) * (-1) ** attempt
        )
        move = scale * signs * random.uniform(0.5, 1.5, x.size) / 4 ** (attempt // NEARBY)
        cost, gradient = objective.value_and_grad((x + move).astype(x.dtype))
        if np.isfinite(cost) and np.isfinite(gradient).all():
            points.append((x + move).astype(x.dtype))
            gradients.append(gradient)
        if len(points) > NEARBY:
            break
    return np.array(points), np.array(gradients)


def _against_differences(
    objective: Objective,
    x: np.ndarray,
    autodiff: np.ndarray,
    chosen: np.ndarray,
    scale: np.ndarray,
    noise: np.ndarray,
) -> _Differenced:
    directions = np.zeros((len(chosen), x.size))
    directions[np.arange(len(chosen)), chosen] = 1
    if len(chosen) < x.size:
        signs = np.random.default_rng(1).choice([-1, 1], (RANDOM_DIRECTIONS, x.size))
        directions = np.vstack([directions, signs * 2.0 ** np.round(np.log2(scale))])
    differences = Differences(objective, x, directions)
    slopes, expected = differences.slopes(), directions @ autodiff
    share = SOLVER_ERROR if objective.traits.inexact else objective.eps**0.3
    allowed = share * np.abs(expected) + np.abs(directions) @ noise
    measured = np.full(x.size, np.nan, x.dtype)
    measured[chosen] = slopes.value[: len(chosen)]
    indices = np.append(chosen, np.full(len(directions) - len(chosen), -1))
    at_odds = (np.abs(slopes.value - expected) > allowed) & ~slopes.kinked
    for i in np.flatnonzero(at_odds).tolist():
        at_odds[i] = differences.refutes(i, expected[i], slopes.value[i], share)
    return _Differenced(measured, indices[at_odds], indices[slopes.kinked])
