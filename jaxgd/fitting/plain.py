"""The plain case of a fit, in one call: the steps, and the test of optimality.

Most fits end at a clear minimum, on which probes could add nothing. Any other goes through the
loop and the whole verdict of `minimize`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.inputs.arrays import Array
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING, LevenbergMarquardt
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import is_tracing
from jaxgd.verdict.finding import Finding, Kind
from jaxgd.verdict.local import Local
from jaxgd.verdict.optimality import assess
from jaxgd.verdict.tolerances import per_unit

MAX_STEPS = 100
USUAL_EVALUATIONS = 20
# Numbers computed in the call: under a second, so that Ctrl-C is not kept waiting.
MAX_WORK = 10**10
FINISHING_STEPS = 5  # on all rows. If it takes more, the sample misled, and its result is dropped


class Attempt(NamedTuple):
    """The numbers stand only if it is `plain`: a clear minimum."""

    x: Array
    cost: Array
    held: Array
    hessian_diagonal: Array
    root: Array  # R Rᵀ is the inverse of JᵀJ, over the entries that no bound holds
    steps: Array
    done: Array
    plain: Array

    @property
    def unit(self) -> Array:
        return per_unit(self.hessian_diagonal)

    @property
    def inverse(self) -> Array:
        """Of JᵀJ, in those units."""
        scaled = self.root * self.hessian_diagonal[:, None] ** 0.5
        return (scaled[:, None] * scaled).sum(2)


def attempt(
    objective: LeastSquares, start: Array, limit: Array, damping: float = FIRST_DAMPING
) -> Attempt:
    """The steps are on `objective`, which may be a quicker form. The test is on its reference."""
    stepped = objective.for_loop() if is_tracing() else objective
    method = LevenbergMarquardt(damping)
    state, steps = loop.until_done(stepped, method, method.init(stepped, start), limit)
    reference = objective.reference if is_tracing() else objective
    local, _, is_clear = assess(reference, state.x, start, guide=stepped)
    model = local.cost, local.held, local.hessian_diagonal, local.root
    return Attempt(state.x, *model, steps, state.done, is_clear & state.done)


def _alone(objective: LeastSquares, start: Array, limit: int) -> Attempt:
    if not is_tracing():
        return attempt(objective.reference, start, limit)
    if (sampled := objective.evaluator.sampled()) is not None:
        sample, method = replace(objective, evaluator=sampled), LevenbergMarquardt()
        near, steps = loop.until_done(sample, method, loop.init(sample, method, start), MAX_STEPS)
        found = attempt(objective, near.x, FINISHING_STEPS, damping=0.0)
        return found._replace(steps=found.steps + steps)
    return objective.evaluator.loop(lambda: attempt(objective, start, limit))


def solve_plain(objective: LeastSquares, start: np.ndarray) -> tuple[Finding, int] | None:
    """The minimum and the steps to it, if this is the plain case."""
    limit = min(MAX_WORK // (objective.work * (start.size + 1) ** 2), MAX_STEPS)
    if limit < FINISHING_STEPS:
        return None
    found = accelerate(objective).iterate(_alone, start, evaluations=USUAL_EVALUATIONS, limit=limit)
    if not found.plain:
        return None
    zeros, root = np.zeros(start.size), found.root[:, found.root.any(0)]
    local = Local(float(found.cost), zeros, found.held, found.hessian_diagonal, zeros, root=root)
    return Finding(Kind.MINIMUM, found.x, local, zeros), int(found.steps)
