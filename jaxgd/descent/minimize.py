"""`minimize` and `resume`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxgd.descent.descent import Descent
from jaxgd.descent.request import LOST, Request, judged, stepped
from jaxgd.descent.runs import checked, run_all
from jaxgd.descent.state import RunState, new_run_state
from jaxgd.descent.stopping import Callback, Rule, read_rules
from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import whole_number
from jaxgd.problem.problem import Problem
from jaxgd.program.tracing import require_callable
from jaxgd.results import Run, Snapshot, Status


def minimize(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    *,
    method: Any = None,
    steps: int | None = None,
    bounds: Any = None,
    constraints: Any = None,
    stop: Rule | list[Rule] | None = None,
    gradient: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    key: Any = None,
    has_aux: bool = False,
    history: bool = True,
    callback: Callable[[Snapshot], Any] | None = None,
    every: int = 1,
    progress: bool | None = None,
    device: Any = None,
) -> Run:
    """Minimise `cost(params, *args)` from `start`, and check whether the end is a minimum.

    Args:
        cost: Returns one number, computed with `jax.numpy`.
        start: Any pytree of numbers, or an earlier result. A flat list is one vector.
        args: The cost's other arguments: arrays, lists, pandas or polars objects, or anything else.
        method: `gradient_descent`, `newton`, `bfgs`, `lbfgs`, or an optax optimiser or schedule.
            By default it is chosen to suit the cost.
        steps: Take exactly this many. By default the run goes on until it converges.
        bounds: (low, high) pairs, in a dict by name or a list. None is open; equal ends fix.
        constraints: `equal`, `at_most`, `at_least` or SciPy's forms, in a dict by name or a list.
            The start need not meet them.
        stop: `cost_rises()`, `tolerance(relative)`, `time_limit(seconds)`,
            `no_improvement(score)`, or a list of them.
        gradient: `gradient(params, *args)`, to descend on in place of autodiff.
        batch_size: Take each step on this many rows of `args`, shuffled by `seed`.
        key: A JAX key. The cost is then called with `key=`, a fresh one for each step.
        has_aux: The cost returns (value, aux). The run keeps aux, and its history.
        history: False keeps none, so that the run is as small as its parameters and state.
        callback: Gets a `Snapshot` after `every` so many steps, and may return True to stop.
        progress: Force the progress bar on or off.
        device: "cpu", "gpu" or a JAX device. By default, where the data is.

    A run that goes wrong is returned with its `status` and `message`, and warns.

    >>> run = minimize(lambda p: (p["a"] - 1) ** 2 + (p["b"] - p["a"] - 2) ** 2, {"a": 0, "b": 0})
    >>> run.converged, round(run.params["b"], 6)
    (True, 3.0)
    """
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size")
    seed = whole_number(seed, "seed", least=0)
    given = bounds, gradient, batch_size, seed, device, key, bool(has_aux), constraints
    request = Request(cost, args, method, *given)
    steps, rules = read_steps(steps), _read_rules(stop, callback, every)
    problem = request.problem(start)
    state = new_run_state(problem.start, 1 if history else math.inf)
    return _run(request, problem, state, steps, steps or math.inf, rules, progress)


def resume(
    run: Run,
    *,
    steps: int | None = None,
    method: Any = None,
    stop: Rule | list[Rule] | None = None,
    callback: Callable[[Snapshot], Any] | None = None,
    every: int = 1,
    progress: bool | None = None,
) -> Run:
    """Go on with `run` for `steps` more, or until it converges, as if it had never stopped.

    The history continues too. With a new `method`, that starts afresh from `run.params`.

    >>> import jaxgd
    >>> run = minimize(lambda p: p**2, 8, method=jaxgd.gradient_descent(0.25), steps=1)
    >>> resume(run, steps=2).history.params.tolist()
    [8.0, 4.0, 2.0]
    """
    if not isinstance(run, Run):
        raise InputTypeError(f"resume takes the result of minimize, not a {type(run).__name__}.")
    steps, rules = read_steps(steps), _read_rules(stop, callback, every)
    saved, state = run.checkpoint, run.checkpoint.run_state.copy()
    was_lost = isinstance(saved.request.method, str) and saved.request.method == LOST
    if was_lost and method is None:
        raise InputError("An optax optimiser cannot be pickled. Pass the same one as method=.")
    request = saved.request if method is None else replace(saved.request, method=method)
    problem = request.problem(run.params)
    is_new = method is not None and not was_lost
    if is_new:
        state = replace(state, stage=0, jumps=0)
    if is_new or run.status == Status.STEP_LIMIT:
        state = replace(state, stage_began=run.steps)
    if is_new or run.status in (Status.DIVERGED, Status.NOT_FINITE):
        state = state.restarted(problem.start)
    evaluations = (steps or math.inf) if is_new else math.inf if saved.was_reduced else 0
    return _run(request, problem, state, steps, evaluations, rules, progress)


def _run(
    request: Request,
    problem: Problem,
    state: RunState,
    steps: int | None,
    evaluations: float,
    rules: tuple[Rule, ...],
    progress: bool | None,
) -> Run:
    reference = request.reference(problem)
    plan = request.plan(problem, reference)
    fast = stepped(reference, plan[0].method, state.start, evaluations)
    descent = Descent(
        judged(problem),
        fast,
        plan,
        state,
        steps,
        rules,
        request.seed,
        request.auxiliary(problem, reference),
    )
    return checked(run_all(problem, [request], [descent], progress, lambda runs: runs[0]))


def read_steps(steps: Any) -> int | None:
    return None if steps is None else whole_number(steps, "steps")


def _read_rules(stop: Any, callback: Any, every: Any) -> tuple[Rule, ...]:
    if callback is None:
        return read_rules(stop)
    require_callable(callback, "callback", "callback(snapshot)")
    return (*read_rules(stop), Callback(callback, whole_number(every, "every")))
