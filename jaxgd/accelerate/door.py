"""The one way in to every rewrite and compiler option. `JAXGD_ACCELERATE=0` shuts it."""

import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgd.accelerate.blocks import Rows
from jaxgd.accelerate.invariants import Hoisting
from jaxgd.accelerate.quadratic import reduced
from jaxgd.accelerate.tuning import Tuned, tuning_for
from jaxgd.problem.objective import Objective
from jaxgd.runtime import devices

NEWEST_TESTED = (0, 12)  # the tuning leans on how XLA compiles, so a newer JAX goes without
LONGEST = 400  # operations; rewrites of a longer program would lengthen its compile by seconds


def accelerate(
    objective: Objective,
    *,
    near: np.ndarray | None = None,
    evaluations: float = 0,
    is_grid: bool = False,
) -> Any:
    """An objective to take steps on, equal to `objective` to rounding and quicker once compiled.

    What is reported must still come from `objective`, the reference. See `problem.agreement`.

    Args:
        near: A point from which only values and gradients are wanted, about `evaluations` times.
            A quadratic cost is then reduced to its Hessian.
        is_grid: Only values are wanted, anywhere, and many at once.
    """
    program = objective.function.program
    if os.environ.get("JAXGD_ACCELERATE") == "0":
        return objective
    if program.has_effects or program.operations > LONGEST or not objective.modes.vmaps:
        return objective
    may_tune = jax.__version_info__[:2] <= NEWEST_TESTED
    tuned = tuning_for(objective) if may_tune and devices.on_cpu(objective.sharding) else None
    if near is not None:
        quick = replace(objective, evaluator=tuned) if tuned and tuned.streams else objective
        if quadratic := reduced(quick, near, evaluations, is_grid):
            return replace(quadratic, evaluator=Tuned(Rows(0))) if may_tune else quadratic
    # Short rows are summed faster across many cells at once than in the forms tuned for one.
    if tuned and (tuned.streams or not (is_grid or devices.is_mesh(objective.sharding))):
        return replace(objective, evaluator=tuned)
    return replace(objective, evaluator=Hoisting())
