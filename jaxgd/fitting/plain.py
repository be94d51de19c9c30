"""The plain case of a fit, in one call: the steps, and the test of optimality.

Most fits end at a clear minimum, on which probes could add nothing. Any other goes through the
loop and the whole verdict of `minimize`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING, LevenbergMarquardt
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.orthogonal import Orthogonal
from jaxgd.runtime.control import is_tracing
from jaxgd.runtime.devices import is_mesh
from jaxgd.verdict.finding import Finding, Kind
from jaxgd.verdict.local import Local
from jaxgd.verdict.optimality import assess

MAX_STEPS = 100
USUAL_EVALUATIONS = 12
# Numbers computed in the call: under a second, so that Ctrl-C is not kept waiting.
MAX_WORK = 10**10
FINISHING_STEPS = 5  # on all rows. If it takes more, the sample misled, and its result is dropped


class Plain(NamedTuple):
    finding: Finding
    steps: int
    residuals: np.ndarray | None


class GaussNewton(NamedTuple):
    """A guide for the test of optimality, with JᵀJ for the Hessian, which is far quicker to trace.

    The test's sample must still bear it out, so a fit whose residuals curve much is left in doubt.
    """

    objective: LeastSquares
    known: tuple[Array, Array, Array]  # the normal equations at the point under test

    def derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        return self.known

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        return self.objective.normal_equations(x)[:2]


def solve_plain(objective: LeastSquares, start: np.ndarray) -> Plain | None:
    """The minimum and the steps to it, if this is the plain case."""
    size = start.size
    limit = min(MAX_WORK // (objective.work * (size + 1) ** 2), MAX_STEPS)
    if limit < FINISHING_STEPS:
        return None
    fast = accelerate(objective)
    numbers, residuals = fast.iterate(_alone, start, evaluations=USUAL_EVALUATIONS, limit=limit)
    is_done, is_clear, steps, cost = numbers[:4].tolist()
    rows, zeros = numbers[4:].reshape(-1, size), np.zeros(size)
    x, held, root = rows[0].astype(start.dtype), rows[1] > 0, rows[3:][rows[3:].any(1)].T
    if is_done and not is_clear:
        with np.errstate(all="ignore"):
            is_clear = assess(objective, x, start).is_clear
    if not (is_done and is_clear):
        return None
    local = Local(cost, zeros, held, rows[2], zeros, root=root)
    return Plain(Finding(Kind.MINIMUM, x, local, zeros), int(steps), residuals)


def _alone(objective: LeastSquares, start: Array, limit: int) -> tuple[Array, Array]:
    if not is_tracing():
        return _attempt(objective.reference, start, limit)
    sampled = objective.evaluator.sampled()
    if sampled is not None and not isinstance(objective, Orthogonal):  # which takes all its rows
        sample, method = replace(objective, evaluator=sampled), LevenbergMarquardt()
        near, steps = loop.until_done(sample, method, loop.init(sample, method, start), MAX_STEPS)
        return _attempt(objective, near.x, FINISHING_STEPS, 0.0, steps)
    return objective.evaluator.loop(lambda: _attempt(objective, start, limit))


def _attempt(
    objective: LeastSquares,
    start: Array,
    limit: int,
    damping: float = FIRST_DAMPING,
    taken: Array = 0,
) -> tuple[Array, Array]:
    """The steps are on `objective`, which may be a quicker form. The test is on its reference.

    Gives the residuals, and all else in one vector, since fetching each array takes microseconds.
    """
    stepped = objective.for_loop() if is_tracing() else objective
    method = LevenbergMarquardt(damping)
    state, steps = loop.until_done(stepped, method, method.init(stepped, start), limit)
    reference = objective.judged if is_tracing() else objective
    guide: Any = GaussNewton(stepped, (state.memory.cost, state.memory.gradient, state.memory.gram))
    local, _, is_clear = assess(reference, state.x, start, guide=guide)
    xp = namespace(local.root)
    model = local.cost, state.x, local.held, local.hessian_diagonal, local.root.T
    parts = state.done, is_clear, steps + taken, *model
    numbers = xp.concatenate([xp.ravel(xp.asarray(part, float)) for part in parts])
    return numbers, None if is_mesh(objective.sharding) else reference.residuals(state.x)
