"""`multistart`: runs from many starts, vmapped, and the distinct minima that they find."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.descent.minimize import read_steps
from jaxgd.descent.request import Request, judged, stepped
from jaxgd.descent.runs import checked, run_all
from jaxgd.descent.state import new_run_states
from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import first_not_finite, is_table, whole_number
from jaxgd.methods.slopes import slopes_at
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem
from jaxgd.results import Multistart, Run, Status, Surface
from jaxgd.results.run import rank
from jaxgd.results.table import Result
from jaxgd.verdict.tolerances import digits

BETWEEN = (0.382, 0.03, 0.71)  # where to look for a ridge; uneven, so that no period hides one


def multistart(
    cost: Callable[..., Any],
    starts: Any,
    args: Any = (),
    *,
    samples: int | None = None,
    seed: int = 0,
    method: Any = None,
    steps: int | None = None,
    bounds: Any = None,
    constraints: Any = None,
    progress: bool | None = None,
    device: Any = None,
) -> Multistart:
    """Run `minimize` from each of `starts`, and return the best run, with all of them attached.

    The outer list is always the starts. `samples` adds that many more, spread over the `bounds` as
    a Latin hypercube; a parameter with an open bound keeps its value from the first start. Under
    `constraints`, the best run is a feasible one if there is any.

    >>> best = multistart(lambda p: (p**2 - 1) ** 2 + p / 4, [-2, 2, 3])
    >>> [round(run.params, 3) for run in best.minima]
    [-1.03, 0.967]
    """
    if is_table(starts):
        starts = [dict(zip(starts.columns, row)) for row in starts.to_numpy().tolist()]
    if isinstance(starts, dict | Result) or not hasattr(starts, "__len__") or not len(starts):
        raise InputTypeError("starts must be a list of starts. For a single one, write [start].")
    starts = [start.params if isinstance(start, Run | Surface) else start for start in starts]
    request = Request(cost, args, method, bounds, device=device, constraints=constraints)
    steps = read_steps(steps)
    problem = request.problem(starts[0])
    xs = [_read(problem, start, f"starts[{i}]") for i, start in enumerate(starts)]
    if samples is not None:
        xs += list(
            _sample(problem, whole_number(samples, "samples"), whole_number(seed, "seed", 0))
        )

    plan, run_states = request.plan(problem, problem.objective), new_run_states(list(xs), steps)
    fast = stepped(problem.objective, plan[0].method, problem.start, (steps or math.inf) * len(xs))
    descents = [Descent(judged(problem), fast, plan, run_state, steps) for run_state in run_states]
    result = run_all(
        problem, [request] * len(xs), descents, progress, lambda runs: _best(problem, runs)
    )
    checked(result)
    return result


def _read(problem: Problem, start: Any, name: str) -> np.ndarray:
    x, bounds = problem.layout.vector(start, name), problem.objective.bounds
    if first_not_finite(x) is not None:
        raise InputError(f"{name} is not finite.")
    return x if bounds is None else bounds.admit(x, problem.layout, name)


def _sample(problem: Problem, count: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import

    bounds, x = problem.objective.bounds, problem.start
    if bounds is None or not (closed := np.isfinite(bounds.high - bounds.low)).any():
        raise InputError("samples needs bounds with both ends, to draw the starts between them.")
    shares = qmc.LatinHypercube(int(closed.sum()), seed=seed).random(count)
    xs = np.tile(x, (count, 1))
    xs[:, closed] = bounds.low[closed] + shares * (bounds.high - bounds.low)[closed]
    return bounds.clip(xs)


def _best(problem: Problem, runs: list[Run]) -> Multistart:
    """The lowest run. A converged one wins over another that is lower only by rounding."""
    ranked = sorted(runs, key=lambda run: (0 if run.feasible else run.violation, rank(run)))
    minima = _distinct(problem, [run for run in ranked if run.converged])
    best = next((run for run in ranked if run.status != Status.NOT_FINITE), ranked[0])
    if minima and minima[0].cost - best.cost <= digits(problem.objective.eps) * abs(best.cost):
        best = minima[0]
    return Multistart(**vars(best), minima=tuple(minima), runs=tuple(runs))


def _is_feasible(objective: Objective, x: np.ndarray) -> bool:
    """To the digits of a converged run, so that two ends at one minimum count as joined."""
    if (feasible := objective.constraints) is None:
        return True
    slopes = slopes_at(feasible, x)
    allowed = digits(objective.eps) * slopes.terms(feasible, x)
    return bool((feasible.violations(slopes.values) <= allowed).all())


def _distinct(problem: Problem, runs: list[Run]) -> list[Run]:
    """Those of `runs`, lowest first, that a ridge separates from the nearest ones before them."""
    if not runs:
        return []
    objective = problem.objective
    xs = np.array([problem.layout.vector(run.params, "params") for run in runs])
    spread = np.ptp(xs, axis=0) + np.finfo(xs.dtype).tiny
    travelled = np.median(np.abs(xs - [run.checkpoint.run_state.start for run in runs]), axis=0)

    def is_joined(i: int, j: int) -> bool:
        if np.allclose(xs[i], xs[j], 1e3 * objective.eps, objective.eps**0.5 * travelled):
            return True
        ceiling = runs[i].cost + 1e3 * objective.eps * abs(runs[i].cost)
        points = [xs[i] + share * (xs[j] - xs[i]) for share in BETWEEN]
        return all(objective.value(x) <= ceiling and _is_feasible(objective, x) for x in points)

    kept: list[int] = []
    for i in range(len(runs)):
        nearest = np.argsort(np.abs((xs[kept] - xs[i]) / spread).sum(1))[:2]
        if not any(is_joined(i, kept[k]) for k in nearest):
            kept.append(i)
    return [runs[i] for i in kept]
