"""A whole run under a trace, for `argmin`: the stages, the verdict and the restarts."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.projection import projected
from jaxgd.descent.stages import schedule
from jaxgd.inputs.arrays import Array
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.contract import Method, State
from jaxgd.methods.plan import Stage
from jaxgd.methods.proximal_newton import ProximalNewton
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if, while_loop
from jaxgd.verdict.finding import Kind
from jaxgd.verdict.traced import Ruling, rule, rule_constrained, rule_penalised, violation_at

ROUND = 256  # steps between verdicts, for a method that does not know when it is done


class Outcome(NamedTuple):
    """`x` is the minimum, or else the best point that was met."""

    x: Array
    converged: Array
    is_smooth: Array  # a minimum that has a derivative
    steps: Array
    duals: Duals | None = None


class _Best(NamedTuple):
    """The lowest feasible point, or while there is none, the least violation."""

    x: Array
    cost: Array
    violation: Array

    def beside(self, x: Array, cost: Array, violation: Array) -> "_Best":
        is_lower = (violation == self.violation) & (cost < self.cost)
        is_better = is_lower | ((violation < self.violation) & (cost < np.inf))
        return either(is_better, _Best(x, cost.astype(float), violation), self)


class _Turn(NamedTuple):
    """Where a method stopped."""

    x: Array
    done: Array
    has_proof: Array
    steps: Array
    duals: Duals | None


class _Run(NamedTuple):
    x: Array
    stage: Array
    jumps: Array
    best: _Best
    outcome: Outcome


def run_plan(
    objective: Objective,
    fast: Objective | None,
    plan: Sequence[Stage],
    start: Array,
    budget: Array,
    wants_best: bool,
) -> Outcome:
    """Steps are taken on `fast`, if there is one. The verdict is on `objective`."""
    duals = None if objective.constraints is None else _no_duals(objective, plan[0].method, start)

    def with_point(best: _Best, x: Array) -> _Best:
        violation = np.float64(0) if duals is None else violation_at(objective, x, duals)
        return best.beside(x, objective.value(x), violation)

    best = with_point(_Best(start, np.float64(np.inf), np.float64(np.inf)), start)
    outcome = Outcome(start, np.False_, np.False_, np.int32(0), duals)
    if not plan[0].method.adaptive:
        best, outcome = _in_rounds(objective, *plan[0], start, budget, best, outcome)
    else:
        best, outcome = _in_stages(objective, fast, plan, start, budget, best, outcome)
    if duals is not None and wants_best:  # the steps approach a constraint from outside
        duals, last = outcome.duals, outcome.x
        best = once_if(
            ~outcome.converged, lambda b: with_point(b, projected(objective, last)), best
        )
    return outcome._replace(x=either(outcome.converged, outcome.x, best.x))


def _no_duals(objective: Objective, method: Any, x: Array) -> Duals:
    shapes = jax.eval_shape(lambda x: method.duals(method.init(objective, x)), x)
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


def _in_stages(
    objective: Objective,
    fast: Objective | None,
    plan: Sequence[Stage],
    start: Array,
    budget: Array,
    best: _Best,
    outcome: Outcome,
) -> tuple[_Best, Outcome]:
    stages, last = [(fast or objective, stage) for stage in plan], len(plan) - 1
    guide = fast if fast is not None and fast.evaluator.streams else None
    if fast is not None:  # a failure there may be the fault of the rewrites
        stages.append((objective, max(plan, key=lambda stage: stage.limit)))
    limits = jnp.asarray([stage.limit for _, stage in stages])
    # A method that serves several stages is compiled once.
    forms = [(id(stepped), *jax.tree.flatten(stage.method)[::-1]) for stepped, stage in stages]
    firsts = [i if form[2] else forms.index(form) for i, form in enumerate(forms)]

    def judged(end: _Turn, stage: Array) -> Ruling:
        def in_general(_: Any = None) -> Ruling:
            return rule(objective, end.x, start, guide, end.has_proof)

        if end.duals is not None:
            return rule_constrained(objective, end.x, start, end.duals, end.has_proof)
        if not isinstance(plan[0].method, ProximalNewton):
            return in_general()
        ruling = rule_penalised(objective, end.x, start)
        return once_if(stage > 0, in_general, ruling) if last else ruling

    def turn(run: _Run) -> _Run:
        limit = jnp.minimum(budget - run.outcome.steps, limits[run.stage].astype(np.int32))
        end = _Turn(run.x, np.False_, np.False_, np.int32(0), run.outcome.duals)
        for index in sorted(set(firsts)):
            stepped, stage = stages[index]
            is_due = jnp.asarray(firsts)[run.stage] == index
            end = once_if(is_due, partial(_steps, stepped, stage.method, limit * is_due), end)
        ruling = judged(end, run.stage)
        best = run.best.beside(end.x, ruling.cost, ruling.violation)
        can_jump, has_next = end.done & (ruling.better != end.x).any(), run.stage < last
        may_jam = (run.stage == 0) & objective.traits.kinked
        restarts, goes_on = schedule(
            ruling.kind, ruling.left, can_jump, run.jumps, has_next, may_jam
        )

        outcome = _outcome(ruling, run.outcome.steps + end.steps)._replace(duals=end.duals)
        retries = ~outcome.converged & (run.stage <= last)
        stage = either(retries, np.int32(last + 1), np.int32(len(stages)))
        stage = either(restarts, run.stage, either(goes_on, run.stage + 1, stage))
        x = either(restarts | (goes_on & (best.cost >= ruling.cost)), ruling.better, best.x)
        return _Run(x, stage, (run.jumps + 1) * restarts, best, outcome)

    def is_open(run: _Run) -> Array:
        return (run.stage < len(stages)) & (run.outcome.steps < budget)

    end = while_loop(is_open, turn, _Run(start, np.int32(0), np.int32(0), best, outcome))
    return end.best, end.outcome


def _steps(objective: Objective, method: Method, limit: Array, last: _Turn) -> _Turn:
    def run(objective: Objective, method: Any, x: Array, duals: Any, limit: Array) -> _Turn:
        objective = objective.for_loop()
        state = method.init(objective, x) if duals is None else method.init(objective, x, duals)
        state, steps = loop.until_done(objective, method, jax.tree.map(jnp.asarray, state), limit)
        duals = duals and method.duals(state)
        return _Turn(state.x, state.done, jnp.asarray(method.has_proof(state)), steps, duals)

    return objective.evaluator.loop(run, objective, method, last.x, last.duals, limit)


def _outcome(ruling: Ruling, steps: Array) -> Outcome:
    converged = ruling.kind == Kind.MINIMUM
    return Outcome(ruling.better, converged, converged & ~ruling.at_kink, steps)


def _in_rounds(
    objective: Objective,
    method: Method,
    limit: int,
    start: Array,
    budget: Array,
    best: _Best,
    outcome: Outcome,
) -> tuple[_Best, Outcome]:
    budget = jnp.minimum(budget, limit)

    def step(carry: tuple[State, _Best, Array]) -> tuple[State, _Best, Array]:
        state, best, steps = carry
        new, cost = method.step(objective, state)
        return new, best.beside(state.x, cost, np.float64(0)), steps + 1

    def one_round(carry: tuple[State, _Best, Outcome]) -> tuple[State, _Best, Outcome]:
        state, best, outcome = carry
        due = jnp.minimum(outcome.steps + ROUND, budget)
        state, best, steps = while_loop(lambda c: c[2] < due, step, (state, best, outcome.steps))
        ruling = rule(objective, state.x, start)
        return state, best.beside(state.x, ruling.cost, ruling.violation), _outcome(ruling, steps)

    def is_open(carry: tuple[State, Any, Outcome]) -> Array:
        state, _, outcome = carry
        return ~outcome.converged & (outcome.steps < budget) & jnp.isfinite(state.x).all()

    return while_loop(is_open, one_round, (loop.init(objective, method, start), best, outcome))[1:]
