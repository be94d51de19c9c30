"""Kinks under constraints: a path of smooth problems, whose corners are rounded ever less.

As in `smoothing.py`, two minima in a row that agree are the proof of convergence.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.augmented_lagrangian import AugmentedLagrangian, ConstrainedMethod, Duals
from jaxgd.methods.contract import State
from jaxgd.methods.slopes import beside, slopes_at
from jaxgd.methods.smoothing import FIRST_WIDTH, SHRINK
from jaxgd.problem.merit import cost_at, merit, next_multipliers, residuals
from jaxgd.problem.objective import Objective
from jaxgd.problem.smoothing import corner_offsets, smoothed
from jaxgd.verdict.tolerances import digits

FINE = 1e-3  # of their tolerances: how near the rounded constraints must come to the true ones


class Memory(NamedTuple):
    inner: State
    duals: Duals  # of the true constraints
    widths: tuple[Array, Array]  # for the cost's corners, and the constraints'
    previous: Array  # the minimum at the last widths
    level: int
    proved: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RoundedLagrangian(ConstrainedMethod):
    inner: AugmentedLagrangian
    name = "the same on rounded kinks"
    compiles = False

    def init(self, objective: Objective, x: Array, duals: Duals | None = None) -> State:
        # A start may lie on every corner at once, so look a natural step away as well.
        other = beside(objective, x, abs(x), np.random.default_rng(0).uniform(-1, 1, x.size))
        widths = _widths(objective, x, other), _widths(objective.feasible.vector, x, other)
        inner = self.inner.init(_rounded(objective, widths), x, duals)
        return State(inner.x, memory=Memory(inner, self.inner.duals(inner), widths, x, 0, False))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        old, cost = state.memory, cost_at(objective, state.x)
        rounded = _rounded(objective, old.widths)
        inner, _ = self.inner.step(rounded, old.inner)
        x, duals = inner.x, self.inner.duals(inner)
        if not inner.done:
            return State(x, np.False_, old._replace(inner=inner, duals=duals)), cost

        whole, drift = merit(objective, duals.terms), x - old.previous
        share, is_path = digits(whole.eps), bool(duals.is_reusable and old.level)
        allowed = share * np.maximum(abs(x), share**0.5 * duals.extremes.sizes)
        has_arrived = is_path and self.inner.gain_left(inner) == 0
        proved = old.proved or bool(has_arrived and (abs(drift) <= allowed).all())
        slopes, values = slopes_at(objective.feasible, x), rounded.feasible.values(x)
        is_fine = abs(values - slopes.values) <= FINE * slopes.tolerances(whole, x, duals.extremes)
        if (proved and is_fine.all()) or SHRINK**old.level < whole.eps:
            weights = next_multipliers(objective.feasible, duals.terms, values)
            left, _ = residuals(objective.feasible, duals.terms, slopes.values)
            multipliers = (weights - duals.terms.penalties * left) * (weights != 0)
            duals = duals._replace(terms=duals.terms._replace(multipliers=multipliers))
            return State(x, np.True_, old._replace(duals=duals, proved=proved)), cost

        # The path is nearly straight in the width, which tells where the next minimum lies.
        ahead = objective.clip(x + SHRINK * drift * is_path)
        widths = old.widths[0] * SHRINK, old.widths[1] * SHRINK
        inner = self.inner.init(_rounded(objective, widths), ahead, duals)
        return State(inner.x, memory=Memory(inner, duals, widths, x, old.level + 1, proved)), cost

    def has_proof(self, state: State) -> Array:
        return state.memory.proved and state.done


def _widths(objective: Objective, x: Array, other: Array) -> Array:
    if not objective.traits.corners:
        return np.zeros(0)
    typical = np.fmax(*(objective.fetch(_mean_offsets, point) for point in (x, other)))
    return FIRST_WIDTH * np.where(typical > 0, typical, 1)


def _mean_offsets(objective: Objective, x: Array) -> Array:
    return jnp.stack([jnp.abs(offset).mean() for offset in corner_offsets(objective, x)])


def _rounded(objective: Objective, widths: tuple[Array, Array]) -> Objective:
    def smooth(part: Objective, widths: Array) -> Objective:
        part = smoothed(part, widths) if widths.size else part
        return replace(part, traits=replace(part.traits, kinked=False))

    feasible = replace(objective.feasible, vector=smooth(objective.feasible.vector, widths[1]))
    return replace(smooth(objective, widths[0]), constraints=feasible)
