"""A fit with no start from the user: when to search for one, and whether to take what is found."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd.errors import NotFiniteError
from jaxgd.fitting.lockstep import Stack
from jaxgd.fitting.model import Model
from jaxgd.fitting.reading.missing import with_fewer_points
from jaxgd.fitting.reading.observations import Observations
from jaxgd.fitting.residuals import least_squares, with_residuals
from jaxgd.fitting.solve import Solution, solve_if_plain
from jaxgd.fitting.starts.evidence import Standing, is_better, is_spike, is_suspect, order_of
from jaxgd.fitting.starts.magnitudes import PERIODIC, magnitudes_of
from jaxgd.fitting.starts.search import EQUAL, Found, Search, drawn_entries, feasible
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.problem import Problem
from jaxgd.results import Status
from jaxgd.runtime.devices import is_mesh

SEARCHED_POINTS = 2000  # of more, a sample serves the search, where the model allows that
CHOSEN = " The start came from a search of {:,}, since none was given."
KEPT = (
    " A search of {:,} other starts found no fit that is better by more than noise could explain."
)


def solve_guessed(
    problem: Problem,
    model: Model,
    data: Observations,
    solve: Callable[[Problem], Solution],
    is_robust: bool,
) -> Solution:
    objective = problem.objective
    assert isinstance(objective, LeastSquares)
    if is_mesh(objective.sharding) or not drawn_entries(objective, model.guessed):
        return solve(problem)

    def solved_from(x: np.ndarray) -> Solution | None:
        try:
            return solve(replace(problem, start=x))
        except NotFiniteError:
            return None

    def has_alias(solution: Solution) -> bool:
        """Whether a wave has under two points to a period."""
        return _phase(objective, solution) > np.pi * weighed.points

    weighed = data.weighed()
    total, size = float(data.noise.total(weighed)), problem.start.size
    is_plain = not is_robust and objective.constraints is None
    first = solved_from(problem.start) if not is_plain else solve_if_plain(objective, problem.start)
    is_aliased = first is not None and has_alias(first)
    if (
        first is not None
        and first.status == Status.CONVERGED
        and not (is_aliased or _is_suspect(first, data, total, weighed.points))
    ):
        return first

    found = _search(problem, model, data, total, is_robust)
    second = solved_from(feasible(Stack(objective, {}), found.x)[0])

    def is_taken(first: Solution | None) -> bool:
        if second is None:
            return False
        old, new = _standings(first, second, is_robust)
        is_as_good = new.chi_square <= old.chi_square * (1 + EQUAL) + objective.eps * total
        is_simpler = is_aliased and is_as_good and new.converged and not has_alias(second)
        return is_simpler or bool(is_better(new, old, total, weighed.points, size, found).item())

    if first is None and not is_taken(None):
        first = solved_from(problem.start)
    if second is not None and is_taken(first):
        steps = second.steps + (first.steps if first else 0)
        return replace(second, message=second.message + CHOSEN.format(found.tried), steps=steps)
    try:
        first = first or solve(problem)
    except NotFiniteError as error:
        raise NotFiniteError(f"{error}{KEPT.format(found.tried)} Give a start.") from None
    message = first.message + KEPT.format(found.tried)
    if second is not None and first.status != second.status == Status.CONVERGED:
        values = (f"{model.shown.name(i)} = {v:.4g}" for i, v in enumerate(second.finding.x))
        message += f" If you trust its best all the same, start from {', '.join(values)}."
    return replace(first, message=message)


def _is_suspect(solution: Solution, data: Observations, total: float, points: int) -> bool:
    objective, residuals, x = solution.objective, solution.scaled(), solution.finding.x
    if objective.scale is not None:  # so that outliers hide no structure
        residuals = residuals.clip(-objective.scale, objective.scale)
    order, misfit = order_of(data.x, objective.points), 2 * solution.finding.local.cost
    residuals = residuals[None] if order is None else residuals[None, order]
    return bool(is_suspect(residuals, misfit, total, points, x.size, objective.eps).item())


def _standings(first: Solution | None, second: Solution, is_robust: bool) -> list[Standing]:
    """Robust fits are compared at one scale: the smaller."""
    solutions = [one for one in (first, second) if one is not None]
    common = min(solutions, key=lambda one: one.objective.scale if is_robust else 0).objective
    return [
        Standing(np.inf, False)
        if one is None
        else Standing(2 * float(common.value(one.finding.x)), one.status == Status.CONVERGED)
        for one in (first, second)
    ]


def _phase(objective: LeastSquares, solution: Solution) -> float:
    """The most radians that a wave of the model turns through, across the data."""
    if not objective.function.program.names & PERIODIC:
        return 0
    return (
        magnitudes_of(objective.function, objective.layout)
        .phases(solution.finding.x)
        .max(initial=0)
    )


def _search(
    problem: Problem, model: Model, data: Observations, total: float, is_robust: bool
) -> Found:
    objective = problem.objective
    if data.noise.is_independent and data.picked is None:
        # At random, since at even steps a wave would have aliases.
        keep = np.random.default_rng(0).random(data.y.shape) < SEARCHED_POINTS / data.y.size
        if is_robust and data.y.ndim == 1:  # least squares would fit the outliers
            keep &= ~is_spike(data.y, order_of(data.x, data.y.size))
        if (
            not keep.all()
            and (fewer := with_fewer_points(model, problem.start, data, keep)) is not None
        ):
            sample, predictions = fewer
            residuals = with_residuals(predictions, sample, sample.weighed())
            objective = least_squares(
                model, residuals, data.noise, problem.start, objective.bounds
            ).objective
    return Search(Stack(objective, {}), problem.start[None], model.guessed, np.array([total])).run()
