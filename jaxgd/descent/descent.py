"""One run in progress: what it has done, how far it may go next, and whether it has ended."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.descent.auxiliary import Auxiliary
from jaxgd.descent.draws import Draws, Stochastic
from jaxgd.descent.history import Record
from jaxgd.descent.stages import examined, next_move
from jaxgd.descent.state import Position, RunState
from jaxgd.descent.stopping import Rule, Stretch, first_true
from jaxgd.methods.augmented_lagrangian import ConstrainedMethod
from jaxgd.methods.contract import Method, State
from jaxgd.methods.gradient_descent import GradientDescent
from jaxgd.methods.plan import Stage
from jaxgd.problem.agreement import same_cost, same_gradient
from jaxgd.problem.evaluator import Evaluator
from jaxgd.problem.objective import Objective
from jaxgd.results import Status
from jaxgd.runtime.budget import Account
from jaxgd.runtime.cache import run_compiled
from jaxgd.runtime.devices import OptionalSharding, to_host
from jaxgd.verdict.verdict import Finding, Kind

BLOWN_UP = 1e10  # times the scale of the cost so far; no oscillation comes back from that high
REVIEW_RATIO = 1.5  # from one review to the next, so a run overshoots convergence by at most half
ADAPTIVE_WEIGHT = 9  # a step with a line search and a solve, beside one of plain descent
WIDE_HESSIAN = 2**18  # numbers in an array of the reference's Hessian, too many for the cache
WAKE_BY = 10_000  # steps; longer than the usual warm-up


class _Unlimited(Account):
    def affordable(self, ahead: float) -> int:
        return sys.maxsize


class Descent:
    """The one owner of a `RunState`: nothing else changes it.

    `stepped` is what the loop runs on: the objective, a quicker form of it, or random draws of it.
    The verdict is always on `judged`, the user's own cost with its gradient by autodiff.
    """

    def __init__(
        self,
        judged: Objective,
        stepped: Any,
        plan: Sequence[Stage],
        run_state: RunState,
        steps: int | None,
        rules: Sequence[Rule] = (),
        seed: int = 0,
        auxiliary: Auxiliary | None = None,
    ) -> None:
        self.judged, self.stepped, self.plan, self._rules = judged, stepped, plan, rules
        if judged.width * judged.layout.size > WIDE_HESSIAN:
            quick = accelerate(judged) if self.evaluated.path == "quadratic" else stepped
            if isinstance(quick, Objective) and quick.width < judged.width:
                self.judged = replace(judged, for_hessian=quick.evaluator)
        self.draws = Draws(stepped, seed) if isinstance(stepped, Stochastic) else None
        self.target = None if steps is None else run_state.position.steps + steps
        self.limit = run_state.position.steps + plan[-1].limit
        self.auxiliary = auxiliary
        if auxiliary is not None and run_state.aux is None:
            run_state.aux = Record((), auxiliary.dtype, 1 if run_state.xs.is_kept else math.inf)
        self._first_state = run_state.copy()
        self._start_from(run_state)

    def _start_from(self, run_state: RunState) -> None:
        self.run_state, self.rules = run_state, [rule.afresh() for rule in self._rules]
        self.ending: Status | None = None
        self.rule: Rule | None = None
        self.finding: Finding | None = None
        self.fault: np.ndarray | None = None  # where the cost or gradient was not finite
        self.last_cost, self._last_x = math.nan, run_state.start
        self.frozen = False  # the last steps changed nothing
        self._was_rewritten = self.evaluated.path == "quadratic"
        if self.target is not None:
            run_state.costs.reserve(self.target)
            run_state.xs.reserve(self.target)

    @property
    def method(self) -> Method:
        return self.plan[self.run_state.stage].method

    @property
    def method_state(self) -> State:
        return self.run_state.position.state

    @property
    def steps(self) -> int:
        return self.run_state.position.steps

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self.method_state.x)

    @property
    def methods(self) -> str:
        return ", then ".join(self.run_state.methods)

    @property
    def evaluated(self) -> Any:
        """What one step evaluates: `stepped`, or one draw of it."""
        return self.stepped.objective if isinstance(self.stepped, Stochastic) else self.stepped

    @property
    def sharding(self) -> OptionalSharding:
        return self.evaluated.sharding

    @property
    def failed_at_start(self) -> bool:
        return self.fault is not None and np.array_equal(self.fault, self.run_state.start)

    @property
    def is_random(self) -> bool:
        """Whether the cost itself draws random numbers, so that no verdict can be given."""
        return self.draws is not None and self.stepped.key_position is not None

    @property
    def account(self) -> Account | None:
        """What steps from Python may still take. None if these steps are always compiled."""
        method = self.method
        if not method.compiles:
            return _Unlimited(math.inf, 0)
        if self.draws is not None or not (method.adaptive or isinstance(method, GradientDescent)):
            return None
        return self.stepped.account(type(method), ADAPTIVE_WEIGHT if method.adaptive else 1)

    def begin(self, x: np.ndarray, duals: Any = None) -> None:
        """Start the current method afresh at `x`, with any `duals` from the one before."""
        method, sharding = self.method, self.sharding
        if isinstance(method, ConstrainedMethod):
            with np.errstate(all="ignore"):
                state = method.init(self.stepped, x, duals)
        elif (sharding is None or not method.compiles) and self.account is not None:
            with np.errstate(all="ignore"):
                state = method.init(self.stepped, x)
        else:
            objective = self.stepped if method.adaptive else None
            state = run_compiled(loop.init, objective, method, x, sharding=sharding)
        self.run_state.position = Position(state, self.steps)
        is_passed_over = self.run_state.stage > 0 and bool(state.done)
        if method.name not in self.run_state.methods[-1:] and not is_passed_over:
            self.run_state.methods.append(method.name)

    def allowance(self) -> int:
        """Review the run if that is due. Returns how many steps it may take before the next."""
        run_state = self.run_state
        if run_state.position.state.memory is None:
            self.begin(self.x)
        while self.ending is None:
            if self.steps == self.target:
                self.ending = Status.COMPLETED
                break
            if self.method.adaptive:
                due = run_state.stage_began + self.plan[run_state.stage].limit
                if self.target is not None and run_state.stage == len(self.plan) - 1:
                    due = self.target
                if self.method_state.done or self.steps >= due:
                    self._review_stage()
                    continue
            elif self.is_random:
                due = self.target = self.target or self.limit
            else:
                due = self.target or min(run_state.next_review, self.limit)
                if self.steps >= due:
                    self._review_steps()
                    continue
            return min(due, self.target or due) - self.steps
        return 0

    def examine(self, x: np.ndarray, thorough: bool = True) -> Finding:
        return examined(self, x, thorough)

    @property
    def duals(self) -> Any:
        """What the method has learnt of the constraints, or None if there are none."""
        if self.judged.constraints is None:
            return None
        if self.method_state.memory is None:
            self.begin(self.x)
        return to_host(self.method.duals(self.method_state))

    def _review_steps(self) -> None:
        run_state, x = self.run_state, self.x
        # An optimiser with a memory, or a schedule, may stand still for a while and then go on.
        is_stuck = self.frozen and (
            not jax.tree.leaves(self.method_state.memory) or self.steps > WAKE_BY
        )
        is_last = is_stuck or self.steps >= self.limit
        finding = self.examine(x, thorough=is_last)
        run_state.next_review = math.ceil(self.steps * REVIEW_RATIO)
        if is_last or finding.kind in (Kind.MINIMUM, Kind.UNBOUNDED, Kind.NOT_FINITE):
            self._end(Status.STALLED if is_stuck else Status.STEP_LIMIT, finding)

    def _review_stage(self) -> None:
        """An adaptive method has finished or had its share."""
        run_state, move = self.run_state, next_move(self)
        if move.ending is not None:
            assert move.finding is not None
            self._end(move.ending, move.finding)
            return
        duals = self.duals
        if move.stage == run_state.stage:
            run_state.jumps += 1
        else:
            run_state.stage, run_state.stage_began, run_state.jumps = move.stage, self.steps, 0
        self.begin(move.x, duals)

    def _end(self, ending: Status, finding: Finding) -> None:
        self.ending, self.finding = ending, finding
        if self.target is not None and finding.kind == Kind.MINIMUM:
            # The steps that the user asked for and that remain would all stay here.
            self._record(np.array([finding.local.cost]), finding.x[None], self.target - self.steps)
            self.run_state.position, self.ending = (
                Position(self.method_state, self.target),
                Status.COMPLETED,
            )

    def _record(self, costs: np.ndarray, xs: np.ndarray, count: int) -> None:
        """The next `count` steps. A single row stands for all of them."""
        state = self.run_state
        parts = [(state.costs, costs), (state.xs, xs)]
        if self.auxiliary is not None and state.aux is not None and state.aux.is_kept:
            parts.append((state.aux, self.auxiliary.along(self.steps, xs)))
        for record, rows in parts:
            is_whole = len(rows) == count
            record.add(
                self.steps, rows if is_whole else np.broadcast_to(rows, (count, *rows.shape[1:]))
            )

    def absorb(self, costs: np.ndarray, xs: np.ndarray, seconds: float) -> int:
        """Record a chunk's steps. Returns how many of them stand: fewer if the run ends there."""
        run_state, kept = self.run_state, len(costs)
        if not kept:
            return 0
        if self.steps == 0:
            run_state.first_cost = float(costs[0])
        best = int(costs.argmin())  # or the first NaN
        if (bad := self._first_bad(costs, xs, float(costs[best]))) is not None:
            kept = bad
        stretch = Stretch(
            self.steps, self.last_cost, costs[:kept], xs[:kept], seconds, self.judged.layout
        )
        for rule in self.rules if kept else ():
            allowed = rule.steps_allowed(stretch)
            if allowed is not None:
                kept, self.ending, self.rule, self.fault = allowed, Status.STOPPED, rule, None
                stretch = replace(stretch, costs=costs[:kept], xs=xs[:kept])
        if kept:
            self._record(costs[:kept], xs[:kept], kept)
            best = best if kept == len(costs) else int(costs[:kept].argmin())
            if self.judged.constraints is not None:  # a lower cost is no better if it is infeasible
                run_state.best_x = xs[kept - 1].copy()
            elif costs[best] < run_state.best_cost:
                run_state.best_cost, run_state.best_x = float(costs[best]), xs[best].copy()
            self.last_cost, self._last_x = float(costs[kept - 1]), xs[kept - 1]
            self.frozen = kept > 2 and _is_frozen(*xs[kept - 3 : kept])
        return kept

    def _first_bad(self, costs: np.ndarray, xs: np.ndarray, lowest: float) -> int | None:
        """The first step that starts from a cost that is not finite or has blown up."""
        first = self.run_state.first_cost
        if not math.isfinite(first):
            self.ending, self.fault = Status.NOT_FINITE, xs[0].copy()
            return 0
        scale = max(abs(first), first - min(self.run_state.best_cost, first, lowest))
        # An optimiser with a memory may jitter far above a start that was near the minimum.
        growth = BLOWN_UP**10 if jax.tree.leaves(self.method_state.memory) else BLOWN_UP
        ceiling = min(first + growth * (scale or math.inf), float(np.finfo(costs.dtype).max))
        if math.isfinite(lowest) and costs.max() <= ceiling:
            return None
        bad = first_true(~np.isfinite(costs) | (costs > ceiling))
        assert bad is not None
        self.ending = Status.DIVERGED if costs[bad] > ceiling else Status.NOT_FINITE
        came_from: Any = xs[bad - 1] if bad else self.run_state.best_x
        self.fault = np.copy(xs[bad] if np.isfinite(xs[bad]).all() else came_from)
        return bad

    def advance(self, state: State, steps: int, was_compiled: bool) -> None:
        self.run_state.position = Position(state, self.steps + steps)
        was_compiled |= isinstance(self.stepped, Objective) and self.stepped.has_compiled
        self._was_rewritten |= was_compiled and type(self.evaluated.evaluator) is not Evaluator

    def stop(self) -> None:
        self.ending = Status.STOPPED

    def fail_at(self, x: np.ndarray) -> None:
        """The cost or its gradient is not finite at `x`. If that is the start, no step stands."""
        self.fault = x
        if self.failed_at_start:
            self.run_state.position = Position(self.method_state, 0)

    def return_to(self, x: np.ndarray, rule: Rule) -> None:
        """End with an earlier point as the result. A resumed run goes on from the last."""
        self.finding = self.examine(x, thorough=False)
        if self.ending != Status.COMPLETED:
            self.ending, self.rule = Status.STOPPED, self.rule or rule

    def agrees_with_reference(self) -> bool:
        """Whether rewritten steps saw the user's own cost and gradient, where the run has ended."""
        if not self._was_rewritten:
            return True
        reference, best = self._reference(), self.run_state.best_x
        x = self.x if self.fault is None else self.fault
        if self.ending == Status.DIVERGED and best is not None:
            x = best
        if self.draws is not None:
            draw = jax.tree.map(lambda a: a[0], self.draws.for_steps(self.steps, 1, 1))
            return same_gradient(reference.on(draw), self.stepped.on(draw), x)
        if self.finding is not None and self.finding.kind == Kind.MINIMUM:
            # The verdict has had the reference's gradient, so only the history is in question.
            if math.isclose(self.last_cost, self.finding.local.cost, rel_tol=reference.eps**0.5):
                return True
            return math.isnan(self.last_cost) or same_cost(reference, self._last_x, self.last_cost)
        return same_gradient(reference, self.stepped, x)

    def _reference(self) -> Any:
        if self.draws is not None:
            return self.stepped.with_objective(self.evaluated.reference)
        return self.stepped.reference if isinstance(self.stepped, Objective) else self.judged

    def start_over_on_reference(self) -> None:
        self.stepped, self.judged = self._reference(), self.judged.reference
        self._start_from(self._first_state)

    def checkpoint(self) -> RunState:
        run_state = self.run_state.copy()
        run_state.position = Position(to_host(self.method_state), self.steps)
        return run_state


def _is_frozen(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> bool:
    """Whether three successive points are the same, but for rounding that flips to and fro."""
    flip = 16 * np.finfo(first.dtype).eps
    return bool((first == third).all()) and np.allclose(first, second, flip, 0)
