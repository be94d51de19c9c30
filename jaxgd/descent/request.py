"""What the user asked for, checked, and the problem and the plan that follow from it."""

import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import jax
import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent.auxiliary import Auxiliary, part
from jaxgd.descent.draws import Draws, Keyed, Stochastic
from jaxgd.errors import ConvergenceWarning, InputError, Interrupted
from jaxgd.methods import plan as plans
from jaxgd.methods.contract import Method
from jaxgd.methods.optax_method import OptaxMethod
from jaxgd.problem.constraints import by_key
from jaxgd.problem.minibatches import in_batches
from jaxgd.problem.objective import Objective
from jaxgd.problem.problem import Problem, build_problem, require_gradient
from jaxgd.program.frozen import Fingerprint, Frozen, snapshot
from jaxgd.program.source import PACKAGE_FOLDER
from jaxgd.runtime.devices import copies_made

STOCHASTIC_STEPS = 10_000  # random steps never settle, so the usual million would all be spent
LOST = "an optax optimiser that was not pickled"

_interrupted: list[Any] = [None]


@dataclass(frozen=True)
class Request:
    """The user's own objects. A run keeps them `frozen`, to be traced again and resumed."""

    cost: Callable[..., Any]
    args: Any
    method: Any = None
    bounds: Any = None
    gradient: Callable[..., Any] | None = None
    batch_size: int | None = None
    seed: int = 0
    device: Any = None
    key: Any = None
    has_aux: bool = False
    constraints: Any = None
    fingerprints: tuple[Fingerprint, ...] = ()  # of the cost and any constraints, once it is frozen

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The cost as a function of the parameters and `args` alone."""
        return self.cost if self.key is None else Keyed(self.cost, self.key)

    @property
    def scalar(self) -> Callable[..., Any]:
        """The same, without any auxiliary output."""
        return part(self.function, 0) if self.has_aux else self.function

    def auxiliary(self, problem: Problem, reference: Any) -> Auxiliary | None:
        given = self.function, self.args, reference, problem.objective, self.seed
        return Auxiliary(*given) if self.has_aux else None

    def traced(self, start: Any) -> Problem:
        given = self.args, self.bounds, self.gradient, self.device
        problem = build_problem(self.scalar, start, *given, constraints=self.constraints)
        for fingerprint, (role, trace) in zip(self.fingerprints, problem.traces.items()):
            fingerprint.require_same(trace, role)
        return problem

    def problem(self, start: Any) -> Problem:
        problem = self.traced(start)
        require_gradient(problem)
        plans.check_method(self.method, problem.layout.size)
        if problem.objective.constraints is not None:
            plans.check_honours_constraints(self.method)
        return problem

    def frozen(self, problem: Problem) -> "Request":
        """As it is now, whatever the user later does to its globals, closures and arrays."""
        if self.fingerprints:
            return self
        placed = copies_made(problem.trace.function.data, problem.objective.function.data)
        args, method, bounds = snapshot((self.args, self.method, self.bounds), placed)
        cost, gradient = Frozen(self.cost), self.gradient and Frozen(self.gradient)
        parts = {"args": args, "method": method, "bounds": bounds, "gradient": gradient}
        parts["constraints"] = {key: c.frozen() for key, c in by_key(self.constraints).items()}
        fingerprints = tuple(map(Fingerprint, problem.traces.values()))
        return replace(self, cost=cost, fingerprints=fingerprints, **parts)

    def reference(self, problem: Problem) -> Objective | Stochastic:
        """What the steps are defined on: the cost, or a random draw of it for each."""
        position = self.key_position(problem.objective)
        if self.batch_size is None and position is None:
            return problem.objective
        if problem.objective.constraints is not None:
            raise InputError(
                "constraints= needs the same cost at every step, so it does not go with "
                f"{'batch_size' if self.batch_size else 'key'}=. Leave one out, or use bounds=."
            )
        if getattr(self.method, "adaptive", False) or self.gradient is not None:
            raise InputError(
                f"{'batch_size' if self.batch_size else 'key'} works with gradient_descent(rate) "
                "and optax optimisers, on gradients from autodiff. A line search would be misled "
                "by the noise."
            )
        if self.batch_size is None:
            return Stochastic(problem.objective, position)
        return Stochastic(in_batches(problem, self.batch_size, position), position)

    def key_position(self, objective: Objective) -> int | None:
        return self.function.position_in(objective) if isinstance(self.function, Keyed) else None

    def plan(self, problem: Problem, reference: Objective | Stochastic) -> list[plans.Stage]:
        if isinstance(reference, Stochastic):
            method = plans.stochastic_default() if self.method is None else self.method
            draw = jax.tree.map(lambda a: a[0], Draws(reference, 0).for_steps(0, 0, 1))
            like = jax.eval_shape(Stochastic.on, reference, draw)
            return [plans.Stage(plans.bind(method, like, problem.start), STOCHASTIC_STEPS)]
        return plans.plan_for(reference, self.method, problem.start)

    def __getstate__(self) -> dict[str, Any]:
        # optax builds its optimisers from closures, and a device belongs to one process.
        method = self.method if self.method is None or isinstance(self.method, Method) else LOST
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return own | {"method": method, "device": None}


def stepped(reference: Any, method: Method, x: np.ndarray, evaluations: float) -> Any:
    """What the loop runs on, for about so many `evaluations` from `x`."""
    if isinstance(method, OptaxMethod) and method.searches:  # it was traced on the reference
        return reference
    if isinstance(reference, Stochastic):
        return reference.with_objective(accelerate(reference.objective))
    return accelerate(reference, near=None if method.adaptive else x, evaluations=evaluations)


def judged(problem: Problem) -> Objective:
    """The verdict trusts autodiff over a gradient written by hand, wherever autodiff works."""
    objective = problem.objective
    has_choice = objective.formula is not None and objective.modes.differentiable
    return replace(objective, formula=None) if has_choice else objective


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
