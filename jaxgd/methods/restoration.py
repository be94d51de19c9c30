"""The search for a feasible point, or else the least violation, with no regard for the cost."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.methods.augmented_lagrangian import ConstrainedMethod, Duals
from jaxgd.methods.contract import Method, State
from jaxgd.methods.slopes import beside, sizes_of, slopes_at
from jaxgd.problem.merit import Terms, cost_at, has_run_off, merit
from jaxgd.problem.objective import Objective

SPREADS = (0.03, 1.0, 1.0, 3.0, 10.0)  # of the further starts around the origin, in its own size
FIRM_STRENGTH = 1e4  # of the penalties, so that no cost can pull the next steps far away
REWEIGHTINGS = 12
LEVEL = 1e-3  # how near the largest violation must come to its lower bound
STEPS = 200  # for one search


class Memory(NamedTuple):
    duals: Duals
    violation: float
    searches: int  # from different starts
    weights: np.ndarray  # of the rows, for the next reweighting
    reweightings: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Nothing(Objective):
    """A cost of zero, so that the merit is the penalty alone."""

    def value(self, x: np.ndarray) -> float:
        return 0.0

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return 0.0, np.zeros_like(x)

    def derivatives(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return 0.0, np.zeros_like(x), np.zeros((x.size, x.size), x.dtype)

    def hessian_times(self, x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return np.zeros_like


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Restoration(ConstrainedMethod):
    """Each step is a whole search by the `inner` method, on a weighted sum of squared violations.

    The first few look for a feasible point, from several starts. The rest reweight the rows, as
    Lawson did, to lower the largest violation.
    """

    inner: Method
    name = "a search for a feasible point"
    compiles = False

    def init(self, objective: Objective, x: np.ndarray, duals: Duals | None = None) -> State:
        assert duals is not None
        x = duals.extremes.origin if has_run_off(x) else x
        weights, extremes = np.ones(objective.feasible.size), duals.extremes
        duals = Duals(
            Terms(weights * 0, duals.terms.penalties, np.float64(0)),
            extremes._replace(sizes=abs(extremes.origin)),
            np.float64(FIRM_STRENGTH),
            duals.fence,
            heeds_cost=np.False_,
        )
        return _at(objective, x, Memory(duals, np.inf, 0, weights, 0))

    def step(self, objective: Objective, state: State) -> tuple[State, float]:
        old, feasible, is_level = state.memory, objective.feasible, False
        if old.searches <= (0 if feasible.is_linear else len(SPREADS)):
            x = _start(objective, state.x, old)
            slopes = slopes_at(feasible, x)
            lengths = slopes.lengths(sizes_of(objective, x, old.duals.extremes.sizes))
            lengths = np.hypot(lengths, feasible.violations(slopes.values))
            weights = np.where((lengths > 0) & (lengths < np.inf), lengths, 1) ** -2
            x, terms = self._search(objective, x, weights)
            old = old._replace(searches=old.searches + 1)
        else:
            x, terms = self._search(objective, state.x, old.weights)
            violations = feasible.violations(feasible.values(x))
            level = old.weights @ violations**2 / (old.weights @ violations)
            is_level = not violations.max() > (1 + LEVEL) * level
            factors = np.where(violations > 0, np.maximum(violations / level, LEVEL), 1)
            old = old._replace(weights=old.weights * factors, reweightings=old.reweightings + 1)
        new = _at(objective, x, old._replace(duals=old.duals._replace(terms=terms)))
        is_better = new.done or new.memory.violation <= old.violation
        if not (is_better and np.isfinite(cost_at(objective, x))):
            new = State(state.x, np.False_, old)
        if not new.done and (is_level or old.reweightings == REWEIGHTINGS):
            duals = new.memory.duals._replace(has_given_up=np.True_)
            new = State(new.x, np.True_, new.memory._replace(duals=duals))
        return new, cost_at(objective, state.x)

    def _search(
        self, objective: Objective, x: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Terms]:
        parts = {field.name: getattr(objective, field.name) for field in fields(Objective)}
        nothing = replace(_Nothing(**parts), traits=objective.feasible.vector.traits)
        whole = merit(nothing, Terms(weights * 0, weights, np.float64(0)))
        state = self.inner.init(whole, x)
        for _ in range(STEPS):
            if state.done:
                break
            state, _ = self.inner.step(whole, state)
        return state.x, whole.terms


def _start(objective: Objective, x: np.ndarray, old: Memory) -> np.ndarray:
    if not old.searches:
        return x
    way = SPREADS[old.searches - 1] * np.random.default_rng(old.searches).normal(size=x.size)
    origin = old.duals.extremes.origin
    return beside(objective, origin, abs(origin), way)


def _at(objective: Objective, x: np.ndarray, memory: Memory) -> State:
    """It is done once `x` is feasible, and then hands firm penalties to the next method."""
    slopes, duals = slopes_at(objective.feasible, x), memory.duals
    violations = objective.feasible.violations(slopes.values)
    extremes = duals.extremes.extended(objective.layout, x)
    tolerances = slopes.tolerances(merit(objective, duals.terms), x, extremes)
    is_feasible = (violations <= tolerances).all()
    duals = duals._replace(extremes=extremes, is_reusable=is_feasible)
    return State(x, is_feasible, memory._replace(duals=duals, violation=violations.max()))
