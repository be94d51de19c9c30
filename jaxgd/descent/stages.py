"""What follows when a method has had its turn: a restart, the next stage, or the end."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.plan import MAX_FALLBACK_PARAMETERS, MAX_NEWTON_PARAMETERS
from jaxgd.methods.proximal_newton import ProximalNewton
from jaxgd.results import Status
from jaxgd.verdict.constrained import examine_constrained
from jaxgd.verdict.tolerances import NEARLY
from jaxgd.verdict.verdict import Finding, Kind, examine
from jaxgd.verdict.zeros import examine_penalised

if TYPE_CHECKING:
    from jaxgd.descent.descent import Descent

MAX_JUMPS = 12  # to lower points that the verdict found, in one stage
FEW_JUMPS = 2  # where they have little promise: on a plateau, or with another stage waiting
FINAL = (Kind.MINIMUM, Kind.UNBOUNDED, Kind.NOT_FINITE, Kind.INFEASIBLE)


def schedule(
    kind: Array, left: Array, can_jump: Array, jumps: Array, has_next: Array, may_jam: Array
) -> tuple[Array, Array]:
    """Whether to restart this stage from a lower point, and whether to go on to the next instead.

    `minimize` calls it from Python and `argmin` under a trace, with NumPy's or JAX's scalars. A
    smooth method `may_jam` on a kink, where a restart would only jam again.
    """
    is_open = (kind != np.array(FINAL)).all()
    is_jammed = ~((left > 1) & (left < NEARLY)) & may_jam
    is_futile = (jumps >= FEW_JUMPS) & (has_next | (kind == Kind.PLATEAU))
    restarts = is_open & can_jump & (jumps < MAX_JUMPS) & ~(is_futile | (has_next & is_jammed))
    return restarts, is_open & ~restarts & has_next


class Move(NamedTuple):
    """Begin `stage` afresh at `x`, unless there is an `ending`."""

    stage: int
    x: np.ndarray
    ending: Status | None = None
    finding: Finding | None = None


def examined(descent: "Descent", x: np.ndarray, thorough: bool = True) -> Finding:
    run, duals = descent.run_state, descent.duals
    has_proof = descent.method.has_proof(descent.method_state) and np.array_equal(x, descent.x)
    if duals is not None:
        return examine_constrained(descent.judged, x, run.start, duals, has_proof, thorough)
    if isinstance(descent.method, ProximalNewton):  # it reads the reference of either objective
        return examine_penalised(descent.stepped, x, run.start, thorough)
    # Once a method has held a matrix of its size, the verdict may too.
    dense = MAX_FALLBACK_PARAMETERS if run.stage > 0 else MAX_NEWTON_PARAMETERS
    return examine(descent.judged, x, run.start, thorough, dense, has_proof)


def next_move(descent: "Descent") -> Move:
    """Go on if anything may still help."""
    run, is_done = descent.run_state, bool(descent.method_state.done)
    has_next, kinked = run.stage + 1 < len(descent.plan), descent.judged.traits.kinked
    is_unfinished = not is_done or descent.steps == run.stage_began
    if has_next and is_unfinished and not kinked:  # no verdict is needed
        return Move(run.stage + 1, descent.x)
    finding = examined(descent, descent.x)
    if finding.kind in FINAL:
        return Move(run.stage, finding.x, Status.STALLED, finding)
    # A run on the user's own formula must show what that formula does, unaided.
    better = finding.better if descent.stepped.formula is descent.judged.formula else None
    x, can_jump = finding.x if better is None else better, is_done and better is not None
    facts = np.int32(finding.kind), finding.left.max(), can_jump, np.int32(run.jumps), has_next
    restarts, goes_on = schedule(*facts, kinked and run.stage == 0)
    if restarts:
        return Move(run.stage, x)
    if goes_on:
        has_lost_ground = run.best_x is not None and run.best_cost < finding.local.cost
        return Move(run.stage + 1, np.asarray(run.best_x) if has_lost_ground else x)
    return Move(run.stage, x, Status.STALLED if is_done else Status.STEP_LIMIT, finding)
