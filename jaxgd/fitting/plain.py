"""The plain case of a fit, in one call: the steps, and the test of optimality.

Most fits end at a clear minimum, on which probes could add nothing. Any other goes through the
loop and the whole verdict of `minimize`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd.accelerate.door import accelerate
from jaxgd.descent import loop
from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.levenberg_marquardt import FIRST_DAMPING, LevenbergMarquardt
from jaxgd.problem.least_squares import LeastSquares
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


def solve_plain(objective: LeastSquares, start: np.ndarray) -> Plain | None:
    """The minimum and the steps to it, if this is the plain case."""
    size = start.size
    limit = min(MAX_WORK // (objective.work * (size + 1) ** 2), MAX_STEPS)
    if limit < FINISHING_STEPS:
        return None
    fast = accelerate(objective)
    numbers, residuals = fast.iterate(_alone, start, evaluations=USUAL_EVALUATIONS, limit=limit)
    is_clear, steps, cost = numbers[:3].tolist()
    if not is_clear:
        return None
    rows, zeros = numbers[3:].reshape(-1, size), np.zeros(size)
    held, root = rows[1] > 0, rows[3:][rows[3:].any(1)].T
    local = Local(cost, zeros, held, rows[2], zeros, root=root)
    finding = Finding(Kind.MINIMUM, rows[0].astype(start.dtype), local, zeros)
    return Plain(finding, int(steps), residuals)


def _alone(objective: LeastSquares, start: Array, limit: int) -> tuple[Array, Array]:
    if not is_tracing():
        return _attempt(objective.reference, start, limit)
    if (sampled := objective.evaluator.sampled()) is not None:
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
    reference = objective.reference if is_tracing() else objective
    local, _, is_clear = assess(reference, state.x, start, guide=stepped)
    xp = namespace(local.root)
    model = local.cost, state.x, local.held, local.hessian_diagonal, local.root.T
    parts = is_clear & state.done, steps + taken, *model
    numbers = xp.concatenate([xp.ravel(xp.asarray(part, float)) for part in parts])
    return numbers, None if is_mesh(objective.sharding) else reference.residuals(state.x)
