"""Constraints, by the method of multipliers.

An inner method minimises the merit function within the bounds. Then each multiplier moves by its
penalty times its residual, and the penalties grow until the residuals shrink quickly.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.contract import Method, State
from jaxgd.methods.linear import clamp, generic, inner
from jaxgd.methods.slopes import Slopes, feasibility_tolerance, sizes_of, slopes_at, typical_of
from jaxgd.problem.merit import Terms, cost_at, merit, next_multipliers, residuals
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if

FIRST_STRENGTH = 10.0  # of the penalties beside the cost; more would make steep, curved valleys
FIRM_STRENGTH = 1e4  # at which no cost can pull the steps far from the constraints
QUICK = 1e-3  # the share of the residuals that one round should leave
GROWTH = 10.0  # the most that the strength grows in a round that has made headway
SLOW = 0.5  # a round that leaves this share of the residuals has made none
EARLY = 1e-2  # of the penalties' sum: with less than that left to gain, a round may end
STRAYED = 100  # times a row's scale: a violation at which the cost has overcome the penalty
PROBE = 0.03  # of each parameter's size: the move that shows the cost's curvature
AIM = 64  # roundings of a row


class Duals(NamedTuple):
    """What the verdict needs to know of the method."""

    terms: Terms
    largest: Array  # each parameter's size, over the rounds
    strength: Array
    has_given_up: Array  # on the constraints, which it has never met


class Memory(NamedTuple):
    inner: State
    duals: Duals
    anchor: Array  # where this round began
    left: Array  # the residuals there
    scales: Array  # of the rows there
    tolerances: Array
    refuge: Array  # the last feasible anchor, or else the start
    was_feasible: Array
    has_retried: Array


def most_strength(eps: float, is_kinked: bool) -> float:
    """Beyond this the cost's curvature is lost in the rounding of the penalties'."""
    return eps ** (-0.4 if is_kinked else -0.63)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AugmentedLagrangian(Method):
    inner: Method

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.inner.name} on an augmented Lagrangian"

    @property
    def compiles(self) -> bool:  # type: ignore[override]
        return self.inner.compiles

    def init(self, objective: Objective, x: Array, duals: Duals | None = None) -> State:
        feasible, xp = objective.constraints, namespace(x)
        assert feasible is not None
        slopes, zeros, no = slopes_at(feasible, x), xp.zeros(feasible.size), np.False_
        # At the tip of a norm, say, there is no gradient to follow.
        x = either(
            xp.isfinite(abs(slopes.jacobian).sum()),
            x,
            _beside(objective, x, sizes_of(objective, x, abs(x))),
        )
        terms = Terms(zeros, zeros + 1, np.float64(0))
        duals = duals or Duals(terms, abs(x), np.float64(FIRST_STRENGTH), no)
        blank = Memory(State(x), duals, x, zeros, zeros, zeros, x, no, no)
        return State(x, memory=self._new_round(objective, x, slopes, blank))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        old, feasible = state.memory, objective.constraints
        assert feasible is not None
        xp, terms = namespace(state.x), old.duals.terms
        stepped, _ = self.inner.step(merit(objective, terms), old.inner)
        stepped = stepped._replace(done=xp.asarray(stepped.done)[()])
        values = feasible.values(stepped.x)
        left, _ = residuals(feasible, terms, values)
        share = either(_rate(left, old) < SLOW, EARLY, EARLY**4)
        is_near = self.inner.gain_left(stepped) <= share * inner(terms.penalties * left, left)
        has_strayed = (feasible.violations(values) > STRAYED * old.scales).any()
        is_due = stepped.done | has_strayed | (is_near & (abs(left) > old.tolerances).any())
        moved = State(stepped.x, np.False_, old._replace(inner=stepped))
        new = once_if(is_due, lambda now: self._review(objective, now, has_strayed), moved)
        return new, cost_at(objective, state.x)

    def has_proof(self, state: State) -> Array:
        return self.inner.has_proof(state.memory.inner)

    def duals(self, state: State) -> Duals:
        return state.memory.duals

    def _review(self, objective: Objective, state: State, has_strayed: Array) -> State:
        """End a round: finish, go on from here with new multipliers, or go back and be firmer."""
        x, old, feasible = state.x, state.memory, objective.constraints
        assert feasible is not None
        (terms, largest, strength, _), xp = old.duals, namespace(x)
        whole = merit(objective, terms)
        eps, most = whole.eps, most_strength(whole.eps, whole.traits.kinked)
        firm = min(FIRM_STRENGTH, most)
        slopes = slopes_at(feasible, x)
        left, _ = residuals(feasible, terms, slopes.values)
        reach = slopes.reach(feasible, x, largest)
        tolerance = feasibility_tolerance(feasible, eps, whole.traits.kinked)
        is_settled = (abs(left) <= tolerance * reach).all()
        rate = _rate(left, old)
        is_slow = ~(rate < SLOW)

        aim = tolerance / 100 if whole.traits.kinked else AIM * eps
        has_arrived = (abs(left) <= aim * reach).all() | (is_settled & is_slow)
        is_spent = is_slow & (strength >= most) & ~is_settled & ~has_strayed
        retries = is_spent & ~old.has_retried & (not feasible.is_linear)
        is_huge = ~(abs(x).max() < farthest(old.refuge)) & ~has_strayed
        done = (old.inner.done & has_arrived) | (is_spent & ~retries) | is_huge
        has_given_up = is_spent & ~old.was_feasible
        ended = old._replace(duals=old.duals._replace(has_given_up=has_given_up))

        def go_on(_: Memory) -> Memory:
            goes_back = has_strayed & (strength < firm)
            growth = either(
                is_slow,
                GROWTH**2,
                clamp(rate / QUICK, np.float64(1), np.float64(GROWTH)),
            )
            grown = xp.minimum(strength * either(is_settled, 1.0, growth), most)
            # Straying from firm penalties shows that the scales were misjudged.
            grown = either(
                has_strayed, either(goes_back, strength * GROWTH, np.float64(FIRST_STRENGTH)), grown
            )
            multipliers = next_multipliers(feasible, terms, slopes.values)
            multipliers = either(has_strayed, terms.multipliers, multipliers) * ~retries
            duals = old.duals._replace(
                terms=terms._replace(multipliers=multipliers),
                strength=either(retries, np.float64(firm), grown),
            )
            # Off any bound or symmetry on which a constraint has no gradient.
            elsewhere = _beside(
                objective, old.refuge, sizes_of(objective, old.refuge, abs(old.refuge))
            )
            at = either(retries, elsewhere, either(goes_back, old.anchor, x))
            there = once_if(retries | goes_back, lambda _: slopes_at(feasible, at), slopes)
            memory = old._replace(duals=duals, has_retried=old.has_retried | retries)
            return self._new_round(objective, at, there, memory)

        new = once_if(~done, go_on, ended)
        return State(new.inner.x, done, new)

    def _new_round(self, objective: Objective, x: Array, slopes: Slopes, old: Memory) -> Memory:
        feasible, xp = objective.constraints, namespace(x)
        assert feasible is not None
        largest, multipliers = xp.maximum(old.duals.largest, abs(x)), old.duals.terms.multipliers
        cost, penalties, scales = _balanced(objective, x, slopes, largest, multipliers)
        is_usable = (penalties > 0) & (penalties < np.inf)
        penalties = xp.where(is_usable, old.duals.strength * penalties, old.duals.terms.penalties)
        reach = slopes.reach(feasible, x, largest)
        offset = xp.copysign(xp.nan_to_num(inner(abs(multipliers), reach)), cost)
        terms = Terms(multipliers, penalties, offset)
        whole = merit(objective, terms)
        tolerances = feasibility_tolerance(feasible, whole.eps, whole.traits.kinked) * reach
        is_feasible = (feasible.violations(slopes.values) <= tolerances).all()
        begun = self.inner.init(whole, x)
        return Memory(
            inner=begun._replace(done=xp.asarray(begun.done)[()]),
            duals=old.duals._replace(terms=terms, largest=largest),
            anchor=x,
            left=residuals(feasible, old.duals.terms, slopes.values)[0].astype(float),
            scales=xp.where(scales > 0, scales, np.inf),
            tolerances=tolerances.astype(float),
            refuge=either(is_feasible, x, old.refuge),
            was_feasible=old.was_feasible | is_feasible,
            has_retried=old.has_retried,
        )


def _rate(left: Array, old: Memory) -> Array:
    """The share of the residuals that this round has left."""
    return (abs(left) / old.scales).max() / (abs(old.left) / old.scales).max()


def farthest(start: Array) -> Array:
    """Parameters beyond this size have run off, and their squares will soon overflow."""
    return float(np.finfo(start.dtype).max) ** 0.3 * 1.0


def _beside(objective: Objective, x: Array, sizes: Array) -> Array:
    move = (PROBE * sizes * generic(x)).astype(x.dtype)
    return namespace(move).where(
        objective.clip(x + move) == x + move, x + move, objective.clip(x - move)
    )


def _balanced(
    objective: Objective, x: Array, slopes: Slopes, largest: Array, multipliers: Array
) -> tuple[Array, Array, Array]:
    """The cost, the penalties that are about as stiff as it is, and a scale for each row.

    They follow the units of the cost, of each parameter and of each row.
    """
    feasible, xp, sizes = objective.constraints, namespace(x), sizes_of(objective, x, largest)
    assert feasible is not None
    cost, gradient = objective.value_and_grad(x)
    bend = abs(objective.value_and_grad(_beside(objective, x, sizes))[1] - gradient) / PROBE
    # What moving each parameter by its size does to the cost.
    efforts = (abs(gradient) + xp.where(xp.isfinite(bend), bend, 0)) * sizes
    typical = typical_of(efforts)
    squares = slopes.jacobian**2
    gaps = (slopes.values - feasible.nearest_limits(slopes.values)) ** 2
    give = xp.nan_to_num(slopes.sums(squares, sizes**2 / xp.maximum(efforts, typical)))
    scales = (xp.nan_to_num(slopes.sums(squares, sizes**2)) + gaps) ** 0.5
    return cost, 1 / (give + gaps / typical), scales
