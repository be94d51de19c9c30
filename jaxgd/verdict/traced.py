"""The verdict under a trace, for `argmin`: the same test and probes, with no names for failures."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.plan import MAX_NEWTON_PARAMETERS
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if
from jaxgd.verdict.doubts import decide, drift, full_model
from jaxgd.verdict.finding import Cause, Kind
from jaxgd.verdict.local import is_finite
from jaxgd.verdict.optimality import assess, distance_left
from jaxgd.verdict.probes import Site


class Ruling(NamedTuple):
    kind: Array
    at_kink: Array
    cost: Array
    left: Array  # the way to the minimum, in tolerances
    better: Array  # a point that is no higher, or `x` itself; at a clear minimum, one step nearer


def rule(
    objective: Objective,
    x: Array,
    start: Array,
    guide: Objective | None = None,
    has_proof: Array = np.False_,
) -> Ruling:
    test = assess(objective, x, start, MAX_NEWTON_PARAMETERS, guide)

    def probed(ruling: Ruling) -> Ruling:
        site = Site(objective, x, start, test.local)
        site = site._replace(local=full_model(site))
        decision = decide(site)
        is_proved = has_proof & (decision.kind == Kind.SHORT) & (decision.cause == Cause.UNKNOWN)
        kind = either(is_proved, np.int32(Kind.MINIMUM), decision.kind)
        at_kink = is_proved | (decision.cause == Cause.KINK)
        if objective.traits.fading:  # only a walk along the valley could tell; doubt is failure
            runs_away = (kind == Kind.MINIMUM) & ~at_kink & drift(site).any()
            kind = either(runs_away, np.int32(Kind.PLATEAU), kind)
        better = site.moved(either(decision.way.any(), decision.way, decision.step))
        is_no_higher = site.cost(better) <= ruling.cost + site.noise(x)
        left = distance_left(objective, x, start, site.local).max()
        better = either(is_no_higher & (kind != Kind.MINIMUM), better, x)
        return Ruling(kind, at_kink, ruling.cost, left, better)

    kind = jnp.where(is_finite(test.local), Kind.MINIMUM, Kind.NOT_FINITE).astype(np.int32)
    polished = either(test.is_clear, objective.clip((x + test.local.step).astype(x.dtype)), x)
    ruling = Ruling(kind, np.False_, test.local.cost, test.left.max(), polished)
    return once_if(~test.is_clear & (kind == Kind.MINIMUM), probed, ruling)
