"""What the user asked for, checked, and the running of it: the part that all entry points share."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import outcome
from jaxgd.descent.descent import Descent
from jaxgd.descent.driver import drive
from jaxgd.descent.state import RunState
from jaxgd.errors import ConvergenceWarning, InputError, Interrupted
from jaxgd.methods import plan as plans
from jaxgd.methods.contract import Method
from jaxgd.problem.minibatches import minibatches
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem, build_problem, require_gradient
from jaxgd.program.source import PACKAGE_FOLDER
from jaxgd.results import Run

STOCHASTIC_STEPS = 10_000  # minibatches never settle, so the usual million would all be spent

_interrupted: list[Any] = [None]


@dataclass(frozen=True)
class Request:
    """The user's own objects. A run keeps them, so that it can be traced again and resumed."""

    cost: Callable[..., Any]
    args: Any
    method: Any = None
    bounds: Any = None
    gradient: Callable[..., Any] | None = None
    batch_size: int | None = None
    seed: int = 0
    device: Any = None

    def traced(self, start: Any) -> Problem:
        return build_problem(self.cost, start, self.args, self.bounds, self.gradient, self.device)

    def problem(self, start: Any) -> Problem:
        problem = self.traced(start)
        require_gradient(problem)
        plans.check_method(self.method, problem.layout.size)
        return problem

    def stepped(self, problem: Problem, x: np.ndarray, evaluations: float) -> Any:
        """What the loop runs on: minibatches, the reduced cost, or the cost as it is."""
        adaptive = self.method is None or getattr(self.method, "adaptive", False)
        if self.batch_size is None:
            near = None if adaptive else x
            return accelerate(problem.objective, near=near, evaluations=evaluations)
        if (adaptive and self.method is not None) or self.gradient is not None:
            raise InputError(
                "batch_size works with gradient_descent(rate) and optax optimisers, on gradients "
                "from autodiff. A line search would be misled by the noise of the batches."
            )
        batches = minibatches(problem, self.cost, self.batch_size)
        return replace(batches, objective=accelerate(batches.objective, is_template=True))

    def plan(self, problem: Problem, stepped: Any) -> list[plans.Stage]:
        if self.batch_size is not None:
            method = plans.stochastic_default() if self.method is None else self.method
            rows = np.zeros(stepped.size, int)
            return [
                plans.Stage(plans.bind(method, stepped.on(rows), problem.start), STOCHASTIC_STEPS)
            ]
        if self.method is None:
            return plans.default_plan(problem.objective)
        return plans.plan(plans.bind(self.method, stepped, problem.start))

    def __getstate__(self) -> dict[str, Any]:
        # optax builds its optimisers from closures, and a device belongs to one process.
        method = self.method if self.method is None or isinstance(self.method, Method) else LOST
        return vars(self) | {"method": method, "device": None}


LOST = "an optax optimiser that was not pickled"


@dataclass(frozen=True)
class Checkpoint:
    request: Request
    run_state: RunState
    was_reduced: bool


def judged(problem: Problem) -> Objective:
    """The verdict trusts autodiff over a gradient written by hand, wherever autodiff works."""
    objective = problem.objective
    has_choice = objective.formula is not None and objective.traits.differentiable
    return replace(objective, formula=None) if has_choice else objective


def run_all(
    problem: Problem,
    requests: Sequence[Request],
    descents: Sequence[Descent],
    progress: bool | None,
    gather: Callable[[list[Run]], Any],
) -> Any:
    """Drive the descents, and `gather` their runs into the result. Ctrl-C raises it, so far."""

    def runs(make: Callable[[Descent, Any], Run]) -> Any:
        def one(request: Request, descent: Descent) -> Run:
            was_reduced = descent.evaluated.path == "quadratic"
            return make(descent, lambda c: Checkpoint(request, c.checkpoint(), was_reduced))

        return gather(list(map(one, requests, descents)))

    try:
        for descent in descents:
            if not descent.run_state.methods:
                descent.begin(descent.run_state.start)
        drive(descents, progress, requests[0].seed)
        return runs(lambda descent, checkpoint: outcome.finished(problem, descent, checkpoint))
    except KeyboardInterrupt:
        interrupt(runs(outcome.interrupted))


def interrupt(result: Any) -> NoReturn:
    _interrupted[0] = result
    message = "The result so far is this exception's `run`, and jaxgd.last_interrupted()."
    raise Interrupted(message, result) from None


def last_interrupted() -> Any:
    """The result so far of the last call that Ctrl-C stopped, or None."""
    return _interrupted[0]


def warn(message: str) -> None:
    """Warn at the line of the user's call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=level)
