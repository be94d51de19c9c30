"""What follows when a method has had its turn: a restart, the next stage, or the end."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgd.methods.plan import MAX_FALLBACK_PARAMETERS, MAX_NEWTON_PARAMETERS
from jaxgd.results import Status
from jaxgd.verdict.verdict import Finding, Kind, examine, proved_at_kink

if TYPE_CHECKING:
    from jaxgd.descent.descent import Descent

NEARLY = 1e4  # tolerances; a smooth step this short is worth taking even among kinks
MAX_JUMPS = 12  # to lower points that the verdict found, in one stage


class Move(NamedTuple):
    """Begin `stage` afresh at `x`, unless there is an `ending`."""

    stage: int
    x: np.ndarray
    ending: Status | None = None
    finding: Finding | None = None


def examined(descent: "Descent", x: np.ndarray, thorough: bool = True) -> Finding:
    # Once a method has held a matrix of this size, the verdict may too.
    dense = MAX_FALLBACK_PARAMETERS if descent.run_state.stage > 0 else MAX_NEWTON_PARAMETERS
    if descent.method.has_proof(descent.method_state) and np.array_equal(x, descent.x):
        return proved_at_kink(descent.judged, x)
    return examine(descent.judged, x, descent.run_state.start, thorough, dense)


def next_move(descent: "Descent") -> Move:
    """Go on if anything may still help."""
    run, is_done = descent.run_state, bool(descent.method_state.done)
    has_next, kinked = run.stage + 1 < len(descent.plan), descent.judged.traits.kinked
    is_unfinished = not is_done or descent.steps == run.stage_began
    if has_next and is_unfinished and not kinked:  # no verdict is needed
        return Move(run.stage + 1, descent.x)
    finding = examined(descent, descent.x)
    can_jump = is_done and finding.better is not None and run.jumps < MAX_JUMPS
    can_jump &= finding.kind != Kind.PLATEAU or run.jumps < 2
    is_jammed = kinked and not 1 < finding.left.max() < NEARLY
    # A run on the user's own formula must show what that formula does, unaided.
    is_aided = finding.better is not None and descent.stepped.formula is descent.judged.formula
    can_jump, x = can_jump and is_aided, finding.better if is_aided else finding.x
    assert x is not None
    if finding.kind in (Kind.MINIMUM, Kind.UNBOUNDED, Kind.NOT_FINITE):
        return Move(run.stage, x, Status.STALLED, finding)
    if can_jump and not (has_next and (run.jumps >= 2 or is_jammed)):
        return Move(run.stage, x)
    if has_next:
        has_lost_ground = run.best_x is not None and run.best_cost < finding.local.cost
        return Move(run.stage + 1, np.asarray(run.best_x) if has_lost_ground else x)
    return Move(run.stage, x, Status.STALLED if is_done else Status.STEP_LIMIT, finding)
