"""The verdict under a trace, for `argmin`: the same test and probes, with no names for failures."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.augmented_lagrangian import Duals
from jaxgd.methods.plan import MAX_NEWTON_PARAMETERS
from jaxgd.problem.merit import merit
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import either, once_if
from jaxgd.verdict.constrained import rows_at
from jaxgd.verdict.doubts import decide, full_model
from jaxgd.verdict.finding import Cause, Kind
from jaxgd.verdict.local import is_finite
from jaxgd.verdict.optimality import assess, distance_left
from jaxgd.verdict.probes import Site
from jaxgd.verdict.valleys import drift, is_scale_free, lost_in_scatter
from jaxgd.verdict.zeros import face_at, zeros_hold


class Ruling(NamedTuple):
    kind: Array
    at_kink: Array
    cost: Array
    left: Array  # the way to the minimum, in tolerances
    better: Array  # a point that is no higher, or `x` itself; at a clear minimum, one step nearer
    violation: Array = np.float64(0)  # the largest, unless all are within their tolerance


def rule(
    objective: Objective,
    x: Array,
    start: Array,
    guide: Objective | None = None,
    has_proof: Array = np.False_,
    may_be: Array = np.True_,
) -> Ruling:
    """Unless it `may_be` a minimum on other grounds, it is short of one."""
    test = assess(objective, x, start, MAX_NEWTON_PARAMETERS, guide)

    def probed(ruling: Ruling) -> Ruling:
        site = Site(objective, x, start, test.local)
        site = site._replace(local=full_model(site)).with_scatter()
        decision = decide(site)
        is_proved = has_proof & (decision.kind == Kind.SHORT) & (decision.cause == Cause.UNKNOWN)
        kind = either(is_proved, np.int32(Kind.MINIMUM), decision.kind)
        at_kink = is_proved | (decision.cause == Cause.KINK)
        if objective.traits.fading:  # only a walk along the valley could tell; doubt is failure
            back = drift(site)
            runs_away = (kind == Kind.MINIMUM) & ~at_kink & back.any()
            runs_away &= ~is_scale_free(site, site.shares(back))
            runs_away |= lost_in_scatter(site).any()
            kind = either(runs_away, np.int32(Kind.PLATEAU), kind)
        better = site.moved(either(decision.way.any(), decision.way, decision.step))
        is_no_higher = site.cost(better) <= ruling.cost + site.noise(x)
        left = distance_left(objective, x, start, site.local).max()
        better = either(is_no_higher & (kind != Kind.MINIMUM), better, x)
        return Ruling(kind, at_kink, ruling.cost, left, better)

    kind = jnp.where(is_finite(test.local), Kind.MINIMUM, Kind.NOT_FINITE).astype(np.int32)
    polished = either(test.is_clear, objective.clip((x + test.local.step).astype(x.dtype)), x)
    ruling = Ruling(kind, np.False_, test.local.cost, test.left.max(), polished)
    short = ruling._replace(kind=np.int32(Kind.SHORT), better=x)
    ruling = either(may_be | (kind == Kind.NOT_FINITE), ruling, short)
    return once_if(~test.is_clear & (ruling.kind == Kind.MINIMUM), probed, ruling)


def rule_penalised(objective: Objective, x: Array, start: Array) -> Ruling:
    """As `zeros.examine_penalised`."""
    face = face_at(objective, x)
    ruling = rule(face, x, start, may_be=zeros_hold(face, start))
    return ruling._replace(kind=either(ruling.at_kink, np.int32(Kind.SHORT), ruling.kind))


def rule_constrained(
    objective: Objective, x: Array, start: Array, duals: Duals, has_proof: Array
) -> Ruling:
    """As `constrained.examine_constrained`."""
    whole = merit(objective, duals.terms)
    ruling = rule(whole, x, start, None, has_proof, rows_at(whole, x, duals).is_settled)
    cost = objective.value(x).astype(ruling.cost.dtype)
    return ruling._replace(cost=cost, violation=violation_at(objective, x, duals))


def violation_at(objective: Objective, x: Array, duals: Duals) -> Array:
    rows = rows_at(merit(objective, duals.terms), x, duals)
    largest = objective.feasible.violations(rows.slopes.values).max()
    return jnp.where(rows.is_violated.any(), largest, 0).astype(float)
