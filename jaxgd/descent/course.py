"""One run in progress: what it has done, how far it may go next, and whether it has ended."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.descent import loop
from jaxgd.descent.ledger import Ledger, Position
from jaxgd.descent.stopping import Rule, Stretch, first_true
from jaxgd.descent.verdict import Finding, Kind, examine, proved_at_kink
from jaxgd.methods.contract import Method, State
from jaxgd.methods.plan import DENSE, FEW, Stage
from jaxgd.problem.cache import QUICK, run_compiled
from jaxgd.problem.devices import Home, on_cpu, to_host
from jaxgd.problem.minibatches import Minibatches
from jaxgd.problem.objective import Objective
from jaxgd.results import Status

BLOWN_UP = 1e10  # times the scale of the cost so far; no oscillation comes back from that high
REVIEW_RATIO = 1.5  # from one review to the next, so a run overshoots convergence by at most half
NEARLY = 1e4  # tolerances; a smooth step this short is worth taking even among kinks
WAKE_BY = 10_000  # steps; longer than the usual warm-up
MAX_JUMPS = 12  # to lower points that the verdict found, in one stage


class Course:
    """`stepped` is what the loop runs on: the objective, its reduction or its minibatches.

    The verdict is always on `judged`, the user's own cost with its gradient by autodiff.
    """

    def __init__(
        self,
        judged: Objective,
        stepped: Any,
        plan: Sequence[Stage],
        ledger: Ledger,
        steps: int | None,
        rules: Sequence[Rule] = (),
    ) -> None:
        self.judged, self.stepped, self.plan, self.ledger = judged, stepped, plan, ledger
        self.rules = rules
        self.target = None if steps is None else ledger.position.steps + steps
        self.limit = ledger.position.steps + plan[-1].limit
        self.ending: Status | None = None
        self.rule: Rule | None = None
        self.finding: Finding | None = None
        self.fault: np.ndarray | None = None  # where the cost or gradient was not finite
        self.last_cost = math.nan
        self.frozen = False  # the last steps changed nothing
        if self.target is not None:
            ledger.costs.reserve(self.target)
            ledger.xs.reserve(self.target)

    @property
    def method(self) -> Method:
        return self.plan[self.ledger.stage].method

    @property
    def state(self) -> State:
        return self.ledger.position.state

    @property
    def steps(self) -> int:
        return self.ledger.position.steps

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self.state.x)

    @property
    def methods(self) -> str:
        return ", then ".join(self.ledger.methods)

    @property
    def evaluated(self) -> Any:
        """What one step evaluates: `stepped`, or one batch of it."""
        return self.stepped.objective if isinstance(self.stepped, Minibatches) else self.stepped

    @property
    def home(self) -> Home:
        return self.evaluated.home

    @property
    def failed_at_start(self) -> bool:
        return self.fault is not None and np.array_equal(self.fault, self.ledger.start)

    def begin(self, x: np.ndarray) -> None:
        """Start the current method afresh at `x`."""
        method, home = self.method, self.home
        if method.needs_compiled_init or home is not None or not on_cpu(home):
            objective = self.stepped if method.adaptive else None
            light = {"options": QUICK} if objective is None or objective.is_light else {}
            state = run_compiled(loop.init, objective, method, x, home=home, **light)
        else:
            state = method.init(self.stepped, x)
        self.ledger.position = Position(state, self.steps)
        if method.name not in self.ledger.methods[-1:]:
            self.ledger.methods.append(method.name)

    def allowance(self) -> int:
        """Review the run if that is due. Returns how many steps it may take before the next."""
        ledger = self.ledger
        while self.ending is None:
            if self.steps == self.target:
                self.ending = Status.COMPLETED
                break
            if self.method.adaptive:
                due = ledger.stage_began + self.plan[ledger.stage].limit
                if self.target is not None and ledger.stage == len(self.plan) - 1:
                    due = self.target
                if self.state.done or self.steps >= due:
                    self._review_stage()
                    continue
            else:
                due = self.target or min(ledger.next_review, self.limit)
                if self.steps >= due:
                    self._review_steps()
                    continue
            return min(due, self.target or due) - self.steps
        return 0

    def examine(self, x: np.ndarray, thorough: bool = True) -> Finding:
        # Once a method has held a matrix of this size, the verdict may too.
        dense = DENSE if self.ledger.stage > 0 else FEW
        if self.method.has_proof(self.state) and np.array_equal(x, self.x):
            return proved_at_kink(self.judged, x)
        return examine(self.judged, x, self.ledger.start, thorough, dense)

    def _review_steps(self) -> None:
        ledger, x = self.ledger, self.x
        # An optimiser with a memory, or a schedule, may stand still for a while and then go on.
        is_stuck = self.frozen and (not jax.tree.leaves(self.state.memory) or self.steps > WAKE_BY)
        is_last = is_stuck or self.steps >= self.limit
        finding = self.examine(x, thorough=is_last)
        ledger.next_review = math.ceil(self.steps * REVIEW_RATIO)
        if is_last or finding.kind in (Kind.MINIMUM, Kind.UNBOUNDED, Kind.NOT_FINITE):
            self._end(Status.STALLED if is_stuck else Status.STEP_LIMIT, finding)

    def _review_stage(self) -> None:
        """An adaptive method has finished or had its share. Go on if anything may still help."""
        ledger = self.ledger
        has_next = ledger.stage + 1 < len(self.plan)
        is_unfinished = not self.state.done or self.steps == ledger.stage_began
        if has_next and is_unfinished and not self.judged.traits.kinked:  # no verdict is needed
            self._begin_next_stage(self.x)
            return
        finding = self.examine(self.x)
        can_jump = self.state.done and finding.better is not None and ledger.jumps < MAX_JUMPS
        can_jump &= finding.kind != Kind.PLATEAU or ledger.jumps < 2
        is_jammed = self.judged.traits.kinked and not 1 < finding.left.max() < NEARLY
        # A run on the user's own formula must show what that formula does, unaided.
        is_aided = finding.better is not None and self.stepped.formula is self.judged.formula
        can_jump, x = can_jump and is_aided, finding.better if is_aided else finding.x
        assert x is not None
        if finding.kind in (Kind.MINIMUM, Kind.UNBOUNDED, Kind.NOT_FINITE):
            self._end(Status.STALLED, finding)
        elif can_jump and not (has_next and (ledger.jumps >= 2 or is_jammed)):
            ledger.jumps += 1
            self.begin(x)
        elif has_next:
            has_lost_ground = ledger.best_x is not None and ledger.best_cost < finding.local.cost
            self._begin_next_stage(np.asarray(ledger.best_x) if has_lost_ground else x)
        else:
            self._end(Status.STALLED if self.state.done else Status.STEP_LIMIT, finding)

    def _begin_next_stage(self, x: np.ndarray) -> None:
        ledger = self.ledger
        ledger.stage, ledger.stage_began, ledger.jumps = ledger.stage + 1, self.steps, 0
        self.begin(x)

    def _end(self, ending: Status, finding: Finding) -> None:
        self.ending, self.finding = ending, finding
        if self.target is not None and finding.kind == Kind.MINIMUM:
            # The steps that the user asked for and that remain would all stay here.
            count = self.target - self.steps
            self.ledger.costs.add(self.steps, np.broadcast_to(finding.local.cost, count))
            self.ledger.xs.add(self.steps, np.broadcast_to(finding.x, (count, finding.x.size)))
            self.ledger.position, self.ending = Position(self.state, self.target), Status.COMPLETED

    def absorb(self, costs: np.ndarray, xs: np.ndarray, seconds: float) -> int:
        """Record a chunk's steps. Returns how many of them stand: fewer if the run ends there."""
        ledger, kept = self.ledger, len(costs)
        if not kept:
            return 0
        if self.steps == 0:
            ledger.first_cost = float(costs[0])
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
            ledger.costs.add(self.steps, costs[:kept])
            ledger.xs.add(self.steps, xs[:kept])
            best = best if kept == len(costs) else int(costs[:kept].argmin())
            if costs[best] < ledger.best_cost:
                ledger.best_cost, ledger.best_x = float(costs[best]), xs[best].copy()
            self.last_cost = float(costs[kept - 1])
            self.frozen = kept > 2 and _is_frozen(*xs[kept - 3 : kept])
        return kept

    def _first_bad(self, costs: np.ndarray, xs: np.ndarray, lowest: float) -> int | None:
        """The first step that starts from a cost that is not finite or has blown up."""
        first = self.ledger.first_cost
        if not math.isfinite(first):
            self.ending, self.fault = Status.NOT_FINITE, xs[0].copy()
            return 0
        scale = max(abs(first), first - min(self.ledger.best_cost, first, lowest))
        # An optimiser with a memory may jitter far above a start that was near the minimum.
        growth = BLOWN_UP**10 if jax.tree.leaves(self.state.memory) else BLOWN_UP
        ceiling = min(first + growth * (scale or math.inf), float(np.finfo(costs.dtype).max))
        if math.isfinite(lowest) and costs.max() <= ceiling:
            return None
        bad = first_true(~np.isfinite(costs) | (costs > ceiling))
        assert bad is not None
        self.ending = Status.DIVERGED if costs[bad] > ceiling else Status.NOT_FINITE
        came_from: Any = xs[bad - 1] if bad else self.ledger.best_x
        self.fault = np.copy(xs[bad] if np.isfinite(xs[bad]).all() else came_from)
        return bad

    def advance(self, state: State, steps: int) -> None:
        self.ledger.position = Position(state, self.steps + steps)

    def checkpoint(self) -> Ledger:
        ledger = self.ledger.copy()
        ledger.position = Position(to_host(self.state), self.steps)
        return ledger


def _is_frozen(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> bool:
    """Whether three successive points are the same, but for rounding that flips to and fro."""
    flip = 16 * np.finfo(first.dtype).eps
    return bool((first == third).all()) and np.allclose(first, second, flip, 0)
