"""One fit of a model to data that have been read: the usual case, with a dense covariance."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgd.fitting.fitted import Fitted
from jaxgd.fitting.goodness import deviance_law, deviance_moments
from jaxgd.fitting.intervals.binding import kept_inside
from jaxgd.fitting.intervals.profile import Landscape
from jaxgd.fitting.intervals.spread import Spread, on_bound, released_by, spread_of
from jaxgd.fitting.lockstep import Stack
from jaxgd.fitting.model import KeptModel, Model
from jaxgd.fitting.options import Options, refuse_too_many
from jaxgd.fitting.reading.missing import trace_present
from jaxgd.fitting.reading.observations import Observations
from jaxgd.fitting.residuals import least_squares, refuse_too_few, with_constraints, with_residuals
from jaxgd.fitting.robust import robust_errors, solve_robustly
from jaxgd.fitting.solve import Solution, solve
from jaxgd.fitting.starts.guessed import solve_guessed
from jaxgd.fitting.statistics import sum_of_squares
from jaxgd.fitting.summary import Ending, Misfit, summarise
from jaxgd.inputs.arrays import Array
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.constraints import by_key
from jaxgd.problem.least_squares import Counts, LeastSquares
from jaxgd.problem.orthogonal import Orthogonal
from jaxgd.problem.problem import Problem
from jaxgd.results import Fit
from jaxgd.runtime import devices
from jaxgd.verdict.local import from_gram


def fit_model(model: Model, start: np.ndarray, data: Observations, options: Options) -> Fit:
    """The fit, whether or not it converged."""
    refuse_too_many(start.size)
    model, data, predictions = trace_present(model, start, data, options.missing)
    weighed = data.weighed()
    residuals = with_residuals(predictions, data, weighed)
    problem = least_squares(model, residuals, data.noise, start, options.bounds, options.device)
    problem = with_constraints(problem, model, options.constraints)
    box, feasible = problem.objective.bounds, problem.objective.constraints
    refuse_too_few(weighed.points, start.size, box, feasible)

    solution, robust = _solved(problem, model, data, options), None
    if options.loss is not None:
        solution, robust = robust_errors(solution, weighed)
    objective, x = solution.objective, solution.finding.x
    spread, law = _spread(solution, model, robust is not None)

    data = data.copied(_placed_copies(problem))
    kept = KeptModel(model, data.x, predictions)
    frozen = {key: one.frozen() for key, one in by_key(options.constraints).items()}
    refit = Refit(kept, data, objective.bounds, objective.loss, objective.scale, frozen)
    fitted = Fitted(kept, data, replace(spread, refit=refit), options.loss, law)

    scaled = solution.scaled()
    chi_square, total = _chi_square(solution, scaled), data.noise.total(weighed, options.centred)
    misfit = Misfit(chi_square, float(total), weighed.points, float(weighed.constant))
    if isinstance(objective, Orthogonal):
        fitted, scaled = replace(fitted, distances=-scaled), LeastSquares.residuals(objective, x)
    device = devices.describe(objective.sharding)
    ending = Ending(solution.status, solution.message, solution.steps, solution.method, device)
    differences = data.noise.differences(scaled, weighed)
    return summarise(fitted, misfit, differences, ending, robust, solution.standing)


def _solved(problem: Problem, model: Model, data: Observations, options: Options) -> Solution:
    def from_its_start(problem: Problem) -> Solution:
        if options.loss is None:
            return solve(problem, options.progress)
        return solve_robustly(problem, options.loss, options.loss_scale, options.progress)

    if model.guessed:
        return solve_guessed(problem, model, data, from_its_start, options.loss is not None)
    return from_its_start(problem)


def _spread(solution: Solution, model: Model, is_robust: bool) -> tuple[Spread, Any]:
    """The errors for a noise of 1; and for counts, the law of their deviance."""
    objective, x = solution.objective, solution.finding.x
    spread = spread_of(model.shown, x, solution.finding.local, objective.bounds)
    if objective.bounds is not None and on_bound(objective.bounds, x).any():
        gram = (replace(objective, loss=None) if is_robust else objective).normal_equations(x)[2]
        spread = replace(spread, released=released_by(gram, objective, solution.standing))
    if not isinstance(objective, Counts):
        return spread, None
    moments = objective.fetch(deviance_moments, x)
    law = deviance_law(moments, sum_of_squares(moments.pull @ spread.root), spread.rank)
    with np.errstate(all="ignore"):  # its errors are from the Hessian, as any likelihood's are
        observed = from_gram(objective, x)
    is_usable = observed.is_regular and solution.standing is None
    return replace(spread, root=observed.axes) if is_usable else spread, law


def _chi_square(solution: Solution, scaled: Array) -> float:
    """Squares of float32 values leave its range in units that are not at all extreme."""
    local = solution.finding.local
    is_exact = scaled.dtype == np.float64 and local.root is not None
    if is_exact or isinstance(solution.objective, Counts):
        return 2 * float(local.cost)
    return float(sum_of_squares(scaled))


def _placed_copies(problem: Problem) -> dict[int, object]:
    """Placing a large array has usually copied it already."""
    objective = problem.objective
    if not devices.is_one_cpu(objective.sharding):
        return {}
    return dict(zip(map(id, problem.trace.function.data), objective.function.data))


@dataclass(frozen=True)
class Refit:
    """What a profile needs to fit the same data again. Unlike a traced program, it pickles."""

    kept: KeptModel
    data: Observations
    box: Bounds | None
    loss: str | None
    scale: float | None
    constraints: dict[Any, Any]

    def landscape(self, x: np.ndarray) -> Landscape:
        model, data = self.kept.restored(), self.data
        residuals = with_residuals(model.trace(data.x), data, data.weighed())
        problem = least_squares(model, residuals, data.noise, x, self.box)
        objective = with_constraints(problem, model, self.constraints).objective
        stack = Stack(replace(objective, loss=self.loss, scale=self.scale), {})  # type: ignore[call-arg]
        evaluate = kept_inside(stack.points, objective.constraints, x)
        return Landscape(x, self.box, objective.eps, evaluate)
