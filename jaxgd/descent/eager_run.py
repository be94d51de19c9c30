"""A whole run for `argmin` when its inputs have values: as `minimize` runs, with no compile."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.descent.descent import Descent
from jaxgd.descent.driver import drive
from jaxgd.descent.request import stepped
from jaxgd.descent.state import new_run_state
from jaxgd.descent.stopping import Rule, Stretch
from jaxgd.descent.traced_run import Outcome
from jaxgd.inputs.arrays import Array
from jaxgd.methods.plan import plan_for
from jaxgd.problem.bounds import is_traced
from jaxgd.problem.objective import Objective
from jaxgd.runtime.devices import SMALL_BYTES
from jaxgd.verdict.finding import Kind


@dataclass(frozen=True)
class _Budget(Rule):
    steps: int

    def steps_allowed(self, stretch: Stretch) -> int | None:
        left = self.steps - stretch.first
        return left if left <= len(stretch.costs) else None


def values_of(tree: Any) -> Any:
    """`tree` without its tracers, or None unless all have values on one CPU, as under `grad`."""
    tree = jax.tree.map(lambda a: lax.stop_gradient(a) if is_traced(a) else a, tree)
    if is_traced(tree):
        return None
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if any([device.platform for device in array.devices()] != ["cpu"] for array in arrays):
        return None
    return jax.tree.map(lambda a: np.asarray(a) if _is_small(a) else a, tree)


def _is_small(leaf: Any) -> bool:
    is_numbers = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, np.number)
    return is_numbers and leaf.nbytes <= SMALL_BYTES and not leaf.weak_type


def run_eagerly(objective: Objective, method: Any, start: Array, budget: int | None) -> Outcome:
    start, plan = np.asarray(start), plan_for(objective, method, start)
    objective = replace(objective, bounds=jax.tree.map(np.asarray, objective.bounds))
    fast, state = (
        stepped(objective, plan[0].method, start, math.inf),
        new_run_state(start, math.inf),
    )
    descent = Descent(objective, fast, plan, state, None, [_Budget(budget)] if budget else [])
    drive([descent], progress=False)
    state, duals, steps = descent.run_state, descent.duals, np.int32(descent.steps)
    x = start if state.best_x is None else state.best_x
    if descent.fault is None:
        finding = descent.finding or descent.examine(descent.x)
        local = finding.local
        if finding.kind == Kind.MINIMUM:
            x = objective.clip(finding.x + local.step * local.is_regular).astype(start.dtype)
            return Outcome(x, np.True_, np.bool_(not finding.at_kink), steps, duals)
        if duals is not None or local.cost < state.best_cost:
            x = finding.x
    return Outcome(x, np.False_, np.False_, steps, duals)
