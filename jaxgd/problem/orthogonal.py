"""Orthogonal distance regression as least squares in the model's parameters alone.

Each point's shift in x is a problem of its own, solved inside the residual. So the time is linear
in the points, and JᵀJ is the Schur complement that gives ODRPACK's errors.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.inputs.arrays import Array
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.program.jacobian import linearise
from jaxgd.program.program import Traced
from jaxgd.runtime.control import is_tracing

SHIFTS = 2  # their position in the function's data, after y and the weights
MAX_TURNS = 60  # a smooth model takes about 5; a foot at a kink is found by halving
SETTLED = 0.4  # a power of eps: the worst point then has six digits, and its distance twelve
FIRST_REACH = 1.0  # sigma_x; a longer first move could leap to another flank of a wave
KEPT_FROM = 2**14  # shifts
MOST_STRETCH = 10.0  # times the length of Gauss-Newton's step that a secant's may have


class Feet(NamedTuple):
    """For each point: its shifts over sigma_x, and its residual and slopes after them."""

    shifts: Array
    residuals: Array
    slopes: Array

    @property
    def squares(self) -> Array:
        return self.residuals**2 + _dot(self.shifts, self.shifts)

    @property
    def stretch(self) -> Array:
        """The noise of a residual, over that from y alone."""
        return jnp.sqrt(1 + _dot(self.slopes, self.slopes))

    @property
    def to_tangent(self) -> Array:
        """The signed distance from each observed point to the model's tangent at its foot."""
        return (self.residuals - _dot(self.slopes, self.shifts)) / self.stretch

    @property
    def step(self) -> Array:
        """Gauss-Newton's: to the nearest point on that tangent."""
        ahead = self.residuals - _dot(self.slopes, self.shifts)
        return -self.slopes * (ahead / (1 + _dot(self.slopes, self.slopes)))[:, None] - self.shifts

    @property
    def distances(self) -> Array:
        return jnp.sqrt(self.squares) * jnp.where(self.to_tangent < 0, -1, 1)


class Descending(NamedTuple):
    feet: Feet
    step: Array
    length: Array  # the share of that step to take next
    turns: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Orthogonal(LeastSquares):
    """`function` gives the residuals in y after the shifts in its data, which are zeros; and those
    shifts as they were rounded in adding them to x."""

    def for_loop(self) -> Self:
        return self  # the shifts are data, but change

    def residuals(self, x: Array) -> Array:
        if not is_tracing():
            return self.fetch(Orthogonal.residuals, x)
        feet = self._feet(x)
        # The tangent carries the derivatives, so that none need pass through the loop.
        smooth = _at(self.function, self.layout.leaves(x), feet.shifts).to_tangent
        return smooth + lax.stop_gradient(feet.distances - smooth)

    def columns(self, x: Array, basis: Array = None) -> tuple[Array, list[Array] | Array]:
        feet = self._feet(x)
        moved = self.function.with_data({SHIFTS: feet.shifts})
        _, columns = linearise(moved, self.layout, x, basis, self.evaluator.unrolls)
        return feet.distances, jax.tree.map(lambda column: column / feet.stretch, columns)

    def _feet(self, x: Array) -> Feet:
        """Gauss-Newton steps for all points at once, each with a secant's length."""
        leaves, settled = self.layout.leaves(lax.stop_gradient(x)), self.eps**SETTLED

        def unsettled(now: Descending) -> Array:
            moves = _dot(now.step, now.step) * now.length**2
            return (moves > settled**2 * (now.feet.squares + self.eps)).any() & (
                now.turns < MAX_TURNS
            )

        def turn(now: Descending) -> Descending:
            old, reach = now.feet, FIRST_REACH + 2 * abs(now.feet.shifts).sum(1)
            length = jnp.minimum(now.length, reach / abs(now.step).sum(1))
            new = _at(self.function, leaves, old.shifts + now.step * length[:, None])
            step = new.step
            if step.size >= KEPT_FROM:  # or XLA would compute them again for each reader
                new, step = lax.optimization_barrier((new, step))
            move = new.shifts - old.shifts
            moved, turned = _dot(move, move), _dot(now.step - step, move)
            # Near the foot, rounding hides the fall, but the step still shrinks.
            is_nearer = _dot(step, step) < _dot(now.step, now.step)
            is_good = new.squares <= old.squares * (1 + is_nearer * self.eps**0.5)
            most = jnp.where(is_good, jnp.minimum(4 * now.length, MOST_STRETCH), length / 2)
            length = jnp.where(turned * most >= moved, jnp.fmax(moved / turned, most / 100), most)
            kept = jax.tree.map(lambda a, b: jnp.where(is_good, a.T, b.T).T, (new, step), now[:2])
            return Descending(kept[0], kept[1], length, now.turns + 1)

        feet = _at(self.function, leaves, self.function.data[SHIFTS])
        first = Descending(feet, feet.step, jnp.ones_like(feet.residuals), jnp.zeros((), int))
        return lax.while_loop(unsettled, turn, first).feet


def _at(function: Traced, leaves: list[Array], shifts: Array) -> Feet:
    """The model takes each point alone, so one pull-back gives every point's slopes."""

    def shifted(shifts: Array) -> tuple[Array, Array]:
        residuals, made = function.with_data({SHIFTS: shifts})(*leaves)
        return residuals, made

    residuals, pull_back, made = jax.vjp(shifted, shifts, has_aux=True)
    return Feet(made, residuals, pull_back(jnp.ones_like(residuals))[0].astype(residuals.dtype))


def _dot(a: Array, b: Array) -> Array:
    return (a * b)[:, 0] if a.shape[1] == 1 else (a * b).sum(1)
