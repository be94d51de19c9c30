"""The step at which a converged run arrived, which may be well before it was found to have."""

import numpy as np

from jaxgd.descent.descent import Descent
from jaxgd.verdict.tolerances import digits, shortfall
from jaxgd.verdict.verdict import Finding

BLOCK = 4096  # rows of the history looked through at once, from the last back


def converged_at(descent: Descent, finding: Finding) -> int:
    """The first step from which all that were recorded lie within the tolerance of the minimum."""
    state, local, eps = descent.run_state, finding.local, descent.judged.eps
    xs = state.xs.close(descent.steps)
    if not len(xs):
        return descent.steps
    least = finding.x if finding.at_kink else finding.x + local.step
    with np.errstate(all="ignore"):
        unit = np.ones(least.size)
        allowed = 1 / shortfall(
            finding.x, unit, local.cost, local.hessian_diagonal, state.start, eps
        )
    # Where the verdict passed a point on other grounds, as at zero, its distance is allowed too.
    allowed = np.maximum(allowed, np.abs(finding.x - least))
    allowed = np.maximum(allowed, digits(eps) * eps**0.5 * np.abs(least - state.start))
    for end in range(len(xs), 0, -BLOCK):
        first = max(end - BLOCK, 0)
        far = np.flatnonzero(np.abs(xs[first:end] - least) > allowed)
        if far.size:
            return min((first + int(far[-1]) // least.size + 1) * state.xs.stride, descent.steps)
    return 0
