"""Asks the cost itself what happens along a direction, where its derivatives cannot say."""

from typing import NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, is_tracing, while_loop
from jaxgd.verdict.local import Local
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import (
    FORETOLD,
    LADDER,
    MODEL_ERROR,
    RATIO,
    SCATTER_MARGIN,
    SHARE,
    SLACK,
    SOLVER_EPS,
    cost_noise,
    digits,
    extent,
    travelled,
)


class Site(NamedTuple):
    """The point under test. Samples around it come from `guide`, if there is one."""

    objective: Objective
    x: Array
    start: Array
    local: Local
    guide: Objective | None = None
    scatter: Array = 0.0  # of the cost, where that was measured to be more than its size explains

    @property
    def eps(self) -> float:
        return max(self.objective.eps, SOLVER_EPS * self.objective.traits.inexact)

    def sample(self, x: Array) -> tuple[Array, Array]:
        """The cost and the gradient. A fit's come with the guards of its Jacobian."""
        objective = self.guide or self.objective
        if isinstance(objective, LeastSquares):
            return objective.normal_equations(x)[:2]
        return objective.value_and_grad(x)

    def cost(self, x: Array) -> Array:
        """By code that is at hand already, unless that does much more than is needed."""
        if self.objective.is_light and not is_tracing():
            return self.sample(x)[0]
        return self.objective.value(x)

    def moved(self, step: Array) -> Array:
        return self.objective.clip((self.x + step).astype(self.x.dtype))

    def noise(self, x: Array) -> Array:
        return cost_noise(x, self.local.cost, self.local.hessian_diagonal, self.eps) + self.scatter

    def with_scatter(self) -> "Site":
        """Terms that cancel, as in gammaln(r + k) - gammaln(r), leave their rounding behind."""
        x, local, traits = self.x, self.local, self.objective.traits
        if traits.kinked or traits.custom or not traits.fading:
            return self
        last_digits = self.eps * x * np.sign(generic(x)) * ~local.held

        def miss(times: Array) -> Array:
            point = self.moved(times * last_digits)
            return abs(self.cost(point) - local.cost - inner(local.gradient, point - x))

        largest = for_each(miss, np.array([-7.0, 4, 11])).max()
        is_scatter = (self.noise(x) < largest) & (largest < np.inf)
        return self._replace(scatter=either(is_scatter, SCATTER_MARGIN * largest, np.float64(0)))

    def shares(self, direction: Array) -> Array:
        """Which entries take a real part in a direction, or in each of several."""
        curvature = self.local.hessian_diagonal
        parts = abs(direction) * (curvature + (curvature == 0)) ** 0.5
        return parts > SHARE * parts.max(-1, keepdims=True)


class Probe(NamedTuple):
    """Where a ladder ended. If the cost neither `falls` nor `rises`, it is level all the way."""

    length: Array
    change: Array
    slope: Array  # along the direction, at that length
    falls: Array
    rises: Array
    is_plain: Array  # the change is beyond any sort of rounding, and no bound has bent the path
    foretold: Array  # by the gradient at the site


def climb(site: Site, direction: Array, last: float = LADDER[-1]) -> Probe:
    """Walk out along `direction`, in growing strides, until the cost is clearly higher or lower."""
    x, local, xp = site.x, site.local, namespace(site.x, direction)
    first_slope, known_gain = inner(local.gradient, direction), inner(local.gradient, local.step)
    # Towards a flat minimum at zero, such as x**4 has, each probe finds a little more for ever.
    near = digits(site.objective.eps) * travelled(x, site.start, local.hessian_diagonal)
    near = xp.where(site.shares(direction), near, np.inf)
    # An expanded square, xᵀAx, loses digits far faster than a sum of residuals does.
    blur = SLACK * site.eps * extent(direction, local.hessian_diagonal) ** 2
    rounding = SLACK * site.eps * abs(local.cost) + 4 * abs(known_gain)

    first = LADDER[0]
    if last > 1 and not site.objective.traits.kinked:  # the rungs far below the noise show nothing
        unseen = xp.log(site.noise(x) ** 0.5 / extent(direction, local.hessian_diagonal))
        first = xp.clip(RATIO ** xp.floor(xp.nan_to_num(unseen / np.log(RATIO))), first, RATIO**-3)

    def rung(below: Probe) -> Probe:
        length = below.length * RATIO
        free = (x + length * direction).astype(x.dtype)
        point = site.objective.clip(free)
        cost, gradient = site.sample(point)
        change, noise = (cost - local.cost).astype(float), site.noise(point)
        surprise = abs(change - first_slope * length) / abs(change)
        foretold = surprise < FORETOLD
        is_clear = abs(change) > noise + blur * length**2 + rounding
        is_sure = (foretold & below.foretold) | ((surprise < MODEL_ERROR) & (abs(change) > noise))
        is_sure &= abs(change) > rounding
        has_left = (xp.maximum(abs(x), abs(point)) > near).any()
        is_walled = (point == x).all() & (free != x).any()
        return Probe(
            length,
            change,
            inner(xp.where(direction == 0, 0, gradient), direction),
            (change < 0) & (is_clear | is_sure) & has_left,
            ~(change <= noise) | is_walled,
            is_clear & (point == free).all(),
            foretold,
        )

    def is_open(probe: Probe) -> Array:
        return ~(probe.falls | probe.rises) & (probe.length < last) & direction.any()

    zero, no = np.float64(0), np.False_
    start = Probe(zero + first / RATIO, zero, zero, no, no, no, no)
    probe = while_loop(is_open, rung, start)
    return either(direction.any(), probe, start)
