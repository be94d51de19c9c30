"""Constraints, by the method of multipliers.

In each round an inner method minimises the merit function within the bounds. Then each multiplier
moves by its penalty times its residual, and the penalties grow until the residuals shrink quickly.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import clamp, inner
from jaxgd.methods.newton import Newton
from jaxgd.methods.slopes import Extremes, Slopes, balanced_penalties, beside, slopes_at
from jaxgd.problem.merit import Terms, cost_at, has_run_off, merit, next_multipliers, residuals
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if

FIRST_STRENGTH = 10.0  # of the penalties beside the cost; more would make steep, curved valleys
QUICK = 1e-3  # the share of the residuals that one round should leave
SLOW = 0.5  # a round that leaves this share of them has made no headway
GROWTH = 10.0  # the most that the strength grows in a round with headway; squared in one without
EARLY = 1e-2  # of the penalties' sum: with less than that left to gain, a round may end
LONGEST_ROUND = 40  # Newton steps; stale multipliers tilt a flat valley, and steps creep down it
FENCE = 10.0  # times a row's scale: the violation that no step of a round may exceed
OBSTACLE = 2e-3  # of that, in the first round, for a curved row that the start meets


class Duals(NamedTuple):
    """What the verdict, and the next method, need to know of the constraints."""

    terms: Terms
    extremes: Extremes
    strength: Array
    fence: Array  # for each row, well short of a violation at which an earlier method was trapped
    is_reusable: Array = np.False_  # as a start for the next method
    heeds_cost: Array = np.True_
    has_given_up: Array = np.False_  # on finding any feasible point


class ConstrainedMethod(Method):
    """A method that honours constraints. It may go on from the `duals` of another."""

    def init(self, objective: Objective, x: Array, duals: Duals | None = None) -> State:
        raise NotImplementedError

    def duals(self, state: State) -> Duals:
        return state.memory.duals


class Memory(NamedTuple):
    inner: State
    duals: Duals
    left: Array  # the residuals where this round began
    scales: Array  # of the rows there
    widest: Array  # their largest scales so far
    tolerances: Array
    refuge: Array  # the last such point that was feasible, if one `was_feasible`
    was_feasible: Array
    age: Array = np.int32(0)  # of this round, in steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AugmentedLagrangian(ConstrainedMethod):
    inner: Method

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.inner.name} on an augmented Lagrangian"

    @property
    def compiles(self) -> bool:  # type: ignore[override]
        return self.inner.compiles

    def init(self, objective: Objective, x: Array, duals: Duals | None = None) -> State:
        xp, slopes = namespace(x), slopes_at(objective.feasible, x)
        # At the tip of a norm, say, there is no gradient to follow.
        is_blind = ~xp.isfinite(abs(slopes.jacobian).sum())
        x = either(is_blind, beside(objective, x, abs(x)), x)
        slopes = once_if(is_blind, lambda _: slopes_at(objective.feasible, x), slopes)
        zeros = xp.zeros(slopes.values.shape)
        terms = Terms(zeros, zeros + 1, np.float64(0))
        extremes = slopes.extremes(objective.feasible, x)
        if duals is not None:  # under a trace the first method gets blank ones, of no strength
            extremes = either(duals.strength > 0, duals.extremes, extremes)
        first = Duals(terms, extremes, np.float64(FIRST_STRENGTH), zeros + np.inf)
        if duals is not None:
            first = either(duals.is_reusable, duals._replace(heeds_cost=np.True_), first)
        blank = Memory(State(x), first, zeros, zeros, zeros, zeros, x, np.False_)
        memory = self._new_round(objective, x, slopes, blank)
        # From afar an obstacle looks slight. So the steps must stop at it, and look again.
        feasible = objective.feasible
        is_obstacle = ~feasible.linear_rows & (memory.left == 0) & (feasible.low < feasible.high)
        widest = xp.where(is_obstacle, OBSTACLE, 1) * memory.widest
        return State(x, memory=memory._replace(widest=widest))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        old, feasible, cost = state.memory, objective.feasible, cost_at(objective, state.x)
        terms = old.duals.terms
        # Far outside the constraints a cost may outgrow any penalty.
        xp = namespace(state.x)
        fence = xp.minimum(xp.where(old.widest > 0, FENCE * old.widest, np.inf), old.duals.fence)
        stepped, _ = self.inner.step(merit(objective, terms, fence), old.inner)
        values = feasible.values(stepped.x)
        left, _ = residuals(feasible, terms, values)
        # A round without headway must be seen through, before it may count against the penalties.
        share = either(_rate(left, old) < SLOW, EARLY, EARLY**4)
        is_near = self.inner.gain_left(stepped) <= share * inner(terms.penalties * left, left)
        has_strayed = (feasible.violations(values) > xp.maximum(fence / 2, abs(old.left))).any()
        is_over = stepped.done | has_strayed | (is_near & (abs(left) > old.tolerances).any())
        is_old = (old.age >= LONGEST_ROUND) & (
            isinstance(self.inner, Newton) and not feasible.is_linear
        )
        moved = State(stepped.x, np.False_, old._replace(inner=stepped, age=old.age + 1))
        review = functools.partial(self._review, objective, is_over, has_strayed)
        return once_if(is_over | is_old, review, moved), cost

    def gain_left(self, state: State) -> Array:
        return self.inner.gain_left(state.memory.inner)

    def _review(
        self, objective: Objective, is_over: Array, has_strayed: Array, state: State
    ) -> State:
        """End a round: finish, or go on from here with new multipliers and penalties."""
        x, old, feasible, xp = state.x, state.memory, objective.feasible, namespace(state.x)
        terms, extremes, strength = old.duals[:3]
        whole, slopes = merit(objective, terms), slopes_at(feasible, x)
        left, is_active = residuals(feasible, terms, slopes.values)
        tolerances, rate = slopes.tolerances(whole, x, extremes), _rate(left, old)
        is_settled, is_slow = (abs(left) <= tolerances).all(), is_over & ~(rate < SLOW)

        multipliers = next_multipliers(feasible, terms, slopes.values)
        # Where the rows' gradients vanish or cancel, the multipliers grow without end.
        swing = inner(abs(multipliers - terms.multipliers), tolerances)
        is_steady = is_settled & (swing <= inner(abs(multipliers), tolerances) / GROWTH)
        growth = clamp(rate / QUICK, np.float64(1), np.float64(GROWTH))
        growth = either(is_slow & ~has_strayed, GROWTH**2, growth)
        duals = old.duals._replace(
            terms=terms._replace(multipliers=either(has_strayed, terms.multipliers, multipliers)),
            strength=either(is_steady | ~is_over, strength, strength * growth),
        )
        # While the residuals linger, the point is still too far off to say what the scales are.
        least = either(rate < 1 / GROWTH, 1.0, duals.strength / strength) * terms.penalties
        new = self._new_round(objective, x, slopes, old._replace(duals=duals), least * ~is_settled)

        is_exact = (abs(left) <= slopes.rounding(whole, x, extremes)).all()
        is_noise = is_slow & (rate < 1 / QUICK)
        has_arrived = old.inner.done & (is_exact | (is_settled & is_noise))
        # Penalties that were balanced far from here may drown the cost in their rounding.
        has_arrived &= ~(is_active & (new.duals.terms.penalties < QUICK * terms.penalties)).any()
        # So do any beyond this strength.
        is_strongest = strength >= whole.eps ** (-0.4 if whole.traits.kinked else -0.63)
        done = has_arrived | (is_slow & is_strongest & ~is_settled) | has_run_off(x)

        violations = feasible.violations(slopes.values)
        is_trapped = violations > QUICK * new.scales
        fence = xp.where(is_trapped, violations / 4, np.inf)
        ended = old._replace(duals=old.duals._replace(fence=fence, is_reusable=is_settled))
        is_lost = done & old.was_feasible & ~(violations <= tolerances).all()
        return State(
            either(is_lost, old.refuge, either(done, x, new.inner.x)),
            done,
            either(done, ended, new),
        )

    def _new_round(
        self, objective: Objective, x: Array, slopes: Slopes, old: Memory, least: Array = 0.0
    ) -> Memory:
        feasible, xp, (terms, extremes, strength) = objective.feasible, namespace(x), old.duals[:3]
        extremes = extremes.extended(objective.layout, x)
        cost, penalties, scales = balanced_penalties(objective, x, slopes, extremes.sizes)
        is_usable = (penalties > 0) & (penalties < np.inf)
        penalties = xp.where(is_usable, strength * penalties, terms.penalties)
        penalties *= xp.maximum((least / penalties).min(), 1)
        size = inner(abs(terms.multipliers), slopes.terms(feasible, x))
        offset = xp.copysign(xp.where(size < np.inf, size, 0), cost)
        whole = merit(objective, Terms(terms.multipliers, penalties, offset))
        tolerances = slopes.tolerances(whole, x, extremes)
        is_feasible = (feasible.violations(slopes.values) <= tolerances).all()
        return Memory(
            inner=self.inner.init(whole, x),
            duals=old.duals._replace(terms=whole.terms, extremes=extremes, is_reusable=np.False_),
            left=residuals(feasible, terms, slopes.values)[0],
            scales=xp.where(scales > 0, scales, np.inf),
            widest=xp.maximum(old.widest, scales),
            tolerances=tolerances,
            refuge=either(is_feasible, x, old.refuge),
            was_feasible=old.was_feasible | is_feasible,
        )


def _rate(left: Array, old: Memory) -> Array:
    """The share of the residuals that this round has left."""
    return (abs(left) / old.scales).max() / (abs(old.left) / old.scales).max()
