"""`sweep`: one run for each learning rate, vmapped."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.descent.minimize import read_steps
from jaxgd.descent.request import Request, judged, stepped, warn
from jaxgd.descent.runs import checked, run_all
from jaxgd.descent.state import new_run_states
from jaxgd.descent.stopping import Rule, read_rules
from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import positive_number, to_floats
from jaxgd.methods import plan as plans
from jaxgd.methods.gradient_descent import GradientDescent, gradient_descent
from jaxgd.methods.optax_method import from_optax, is_optimiser
from jaxgd.results import Status, Sweep


def sweep(
    cost: Callable[..., Any],
    start: Any,
    args: Any = (),
    *,
    learning_rates: Any,
    method: Callable[[Any], Any] = gradient_descent,
    steps: int | None = None,
    bounds: Any = None,
    stop: Rule | list[Rule] | None = None,
    progress: bool | None = None,
    device: Any = None,
) -> Sweep:
    """The run that `minimize` would give for each of `learning_rates`, all computed at once.

    `method` makes an optimiser from a rate: `gradient_descent`, `optax.adam` and the like. Rates
    that diverge are part of the answer, so a sweep warns only if every run went wrong.

    >>> runs = sweep(lambda p: p**2, 1, learning_rates=[0.25, 0.5, 2], steps=100)
    >>> [run.status for run in runs]
    ['completed', 'completed', 'diverged']
    """
    listed = np.ravel(to_floats(learning_rates, "learning_rates")).tolist()
    rates = [positive_number(rate, "Each of learning_rates") for rate in listed]
    if not rates:
        raise InputError("learning_rates is empty.")
    methods = [method(rate) for rate in rates] if callable(method) else [None]
    if not (isinstance(methods[0], GradientDescent) or is_optimiser(methods[0])):
        raise InputTypeError(
            "method must make an optimiser from a rate: jaxgd.gradient_descent or optax.adam, say, "
            "without parentheses."
        )
    requests = [Request(cost, args, one, bounds, device=device) for one in methods]
    steps, rules = read_steps(steps), read_rules(stop)
    problem = requests[0].problem(start)
    if is_optimiser(methods[0]):
        try:
            traced = from_optax(
                method, problem.layout.dtype.type(1), problem.objective, problem.start
            )
        except jax.errors.ConcretizationTypeError as error:
            raise InputTypeError("method must not branch on the rate, which is traced.") from error
        methods = [replace(traced, rate=problem.layout.dtype.type(rate)) for rate in rates]
    fast = stepped(problem.objective, methods[0], problem.start, (steps or math.inf) * len(rates))
    run_states = new_run_states([problem.start] * len(rates), steps)
    descents = [
        Descent(judged(problem), fast, plans.plan(method), run_state, steps, rules)
        for method, run_state in zip(methods, run_states)
    ]
    result = run_all(
        problem, requests, descents, progress, lambda runs: Sweep(tuple(rates), tuple(runs))
    )
    if result[0].status == Status.NOT_FINITE and result[0].steps == 0:
        checked(result[0])
    if all(run.status.went_wrong for run in result):
        warn(f"Every run went wrong. At the smallest rate: {result[np.argmin(rates)].message}")
    return result
