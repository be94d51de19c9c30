"""The one way in to every rewrite and compiler option. `JAXGD_ACCELERATE=0` shuts it."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgd.accelerate.blocks import Rows, proved_rows
from jaxgd.accelerate.invariants import with_invariants_done
from jaxgd.accelerate.quadratic import reduced
from jaxgd.accelerate.simplify import simplified
from jaxgd.accelerate.tuning import Tuned
from jaxgd.problem.objective import Objective
from jaxgd.program.traits import traits_of
from jaxgd.runtime import devices


def accelerate(
    objective: Objective,
    *,
    is_template: bool = False,
    near: np.ndarray | None = None,
    evaluations: float = 0,
    is_grid: bool = False,
) -> Any:
    """An objective to take steps on, equal to `objective` to rounding and quicker to evaluate.

    What is reported must still come from `objective`, the reference.

    Args:
        is_template: Other data will be put in the place of this, so nothing is computed from it.
        near: A point from which only values and gradients are wanted, about `evaluations` times.
            A quadratic cost is then reduced to its Hessian.
        is_grid: Only values are wanted, anywhere, and many at once.
    """
    if os.environ.get("JAXGD_ACCELERATE") == "0":
        return objective
    function, sharding = objective.function, objective.sharding
    leaves = len(objective.layout.shapes)
    function = replace(function, program=simplified(function.program))
    if not is_template:
        function = with_invariants_done(function, sharding)
    fast = replace(objective, function=function, traits=traits_of(function.program, leaves))
    rows = proved_rows(function.program, leaves) if devices.on_cpu(sharding) else 0
    rows *= devices.splits_only_rows(sharding, function.data, rows)
    # Short rows are summed faster across many cells at once than in the forms tuned for one.
    if rows or (devices.is_one_cpu(sharding) and not is_grid):
        fast = replace(fast, evaluator=Tuned(Rows(rows, devices.mesh_of(sharding))))
    return (near is not None and reduced(fast, near, evaluations, is_grid)) or fast
