"""Is this point a minimum, and if not, why? The test and its probes, with their findings named."""

from dataclasses import replace

import numpy as np

from jaxgd.methods.plan import CHEAP_HESSIAN, MAX_NEWTON_PARAMETERS, SEVERAL
from jaxgd.problem.bounds import Bounds
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.verdict import krylov
from jaxgd.verdict.doubts import decide, full_model
from jaxgd.verdict.edges import at_singularity
from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.local import Local, is_finite, without_model
from jaxgd.verdict.optimality import Assessment, assess, distance_left, is_quadratic, local_model
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rules import follows_cost, misled_entries
from jaxgd.verdict.tolerances import NEARBY
from jaxgd.verdict.valleys import drift, is_asymptote, lost_in_scatter, vanishing_widths
from jaxgd.verdict.ways import entries, follow, look_ahead

__all__ = ["Cause", "Finding", "Kind", "by_step", "concluded", "examine"]


def examine(
    objective: Objective,
    x: np.ndarray,
    start: np.ndarray,
    thorough: bool = True,
    dense: int = MAX_NEWTON_PARAMETERS,
    has_proof: bool = False,
) -> Finding:
    """The verdict at `x`. Unless `thorough`, a point that is plainly short is not looked into.

    A method that `has_proof` has shown that the kinks hold a minimum. That says nothing of a
    plateau, a jump, a singularity or a wrong rule.
    """
    if has_proof:
        traits = objective.traits
        if traits.fading or traits.jumps or traits.custom:
            finding = examine(objective, x, start, thorough, dense)
            if (finding.kind, finding.cause) != (Kind.SHORT, Cause.UNKNOWN):
                return finding
        return _proved_at_kink(objective, x)
    with np.errstate(all="ignore"):
        size, is_fit = len(x), isinstance(objective, LeastSquares)
        is_costly = size > dense or (size > SEVERAL and size * objective.work > CHEAP_HESSIAN)
        is_hasty = is_costly and not thorough and not is_fit
        if is_hasty and (short := krylov.clearly_short(objective, x, start)):
            return Finding(Kind.SHORT, x, short, distance_left(objective, x, start, short))
        return concluded(objective, x, start, assess(objective, x, start, dense), thorough)


def concluded(
    objective: Objective, x: np.ndarray, start: np.ndarray, test: Assessment, thorough: bool = True
) -> Finding:
    """The finding that follows from the test of optimality, with probes if it left doubt."""
    local = replace(test.local, cost=float(test.local.cost))
    if test.is_clear:
        return Finding(Kind.MINIMUM, x, local, test.left)
    if is_finite(local):
        local = full_model(Site(objective, x, start, local))
    if not is_finite(local):
        local = without_model(local.cost, local.gradient, local.held)
        return Finding(Kind.NOT_FINITE, x, local, local.step)
    site = Site(objective, x, start, local)
    finding = Finding(Kind.SHORT, x, local, distance_left(objective, x, start, local))
    limits = np.finfo(objective.traits.precision)
    if local.cost < -(float(limits.max) ** 0.9):  # only overflow has stopped the fall
        return replace(finding, kind=Kind.UNBOUNDED, involved=(int(np.abs(x).argmax()),))
    if not thorough and _is_plainly_short(site, float(finding.left.max())):
        return finding
    finding = _probed(site.with_scatter(), finding)
    has_underflowed = abs(local.cost) < float(limits.tiny) ** 0.8 and objective.traits.fading
    if finding.kind == Kind.SHORT and has_underflowed:
        involved = entries(site.shares(local.step))
        return Finding(Kind.PLATEAU, x, local, finding.left, None, involved, Cause.RUNAWAY)
    if objective.traits.custom and finding.cause != Cause.SINGULAR and not follows_cost(site):
        return _with_wrong_rule(site, finding)
    return finding


def _is_plainly_short(site: Site, left: float) -> bool:
    """At a kink the step may be long even at the minimum, so the cost must be seen to fall."""
    if not site.objective.traits.kinked:
        return left > (NEARBY if site.objective.traits.inexact else 1)
    if not NEARBY < left < np.inf:
        return False
    x = site.moved(site.local.step * NEARBY / left)
    return site.cost(x) < site.local.cost - site.noise(x)


def _probed(site: Site, finding: Finding) -> Finding:
    objective, local, decision = site.objective, site.local, decide(site)
    if decision.cause == Cause.SINGULAR:
        found = at_singularity(site, finding)
        if found is not None:
            return _beside_cusps(site, found) if found.kind == Kind.MINIMUM else found
        decision = decide(site, may_be_singular=False)
    if lost := entries(lost_in_scatter(site)):
        return replace(finding, kind=Kind.PLATEAU, cause=Cause.RUNAWAY, involved=lost)
    kind, cause = Kind(decision.kind), Cause(decision.cause)
    if cause == Cause.CORRELATED and not is_quadratic(objective) and decision.way.any():
        cause = Cause.UNKNOWN  # a fall along a lost direction may have any cause
    finding = replace(finding, kind=kind, cause=cause, involved=entries(decision.involved))
    if decision.way.any():
        return follow(site, finding, decision.way, float(decision.change))
    if cause == Cause.CORRELATED:
        local = replace(local, step=decision.step)
        left = distance_left(objective, site.x, site.start, local)
        return replace(finding, local=local, left=left, better=site.moved(decision.step))
    if kind == Kind.SHORT:
        return look_ahead(site, finding)
    if kind == Kind.MINIMUM and not finding.at_kink and _runs_away(site):
        return replace(finding, kind=Kind.PLATEAU, cause=Cause.RUNAWAY)
    if kind == Kind.MINIMUM and (vanishing := vanishing_widths(site)):
        return replace(finding, kind=Kind.PLATEAU, cause=Cause.RUNAWAY, involved=vanishing)
    return finding


def _runs_away(site: Site) -> bool:
    objective, size = site.objective, site.x.size
    if not (objective.traits.fading and size <= MAX_NEWTON_PARAMETERS):
        return False
    back = drift(site)
    return back.any() and is_asymptote(site, back, lambda x: local_model(objective, x, size, None))


def _beside_cusps(site: Site, finding: Finding) -> Finding:
    """Some entries are at cusps. The verdict on the others is that with those held fixed."""
    x, box = site.x, site.objective.bounds
    is_pinned = np.isin(np.arange(x.size), finding.involved)
    if not is_pinned.all():
        low, high = (-np.inf, np.inf) if box is None else box
        box = Bounds(np.where(is_pinned, x, low), np.where(is_pinned, x, high))
        rest = examine(replace(site.objective, bounds=box), x, site.start, dense=x.size)
        if rest.kind != Kind.MINIMUM:
            return rest
    return replace(finding, involved=())


def _with_wrong_rule(site: Site, finding: Finding) -> Finding:
    """The probes used the cost, so a minimum may stand. Errors from the curvature cannot."""
    objective = site.objective
    stands = not (isinstance(objective, LeastSquares) or objective.traits.jumps)
    kind = Kind.MINIMUM if finding.kind == Kind.MINIMUM and stands else Kind.SHORT
    local = replace(finding.local, root=None)
    return Finding(kind, site.x, local, finding.left, None, misled_entries(site), Cause.RULE)


def by_step(objective: Objective, x: np.ndarray, start: np.ndarray, local: Local) -> Finding:
    """The finding for a cost that is proved quadratic and convex, whose step tells all."""
    with np.errstate(all="ignore"):
        left = distance_left(objective, x, start, local)
        if not is_finite(local):
            return Finding(Kind.NOT_FINITE, x, local, left)
    if left.max() <= 1:
        return Finding(Kind.MINIMUM, x, local, left)
    return Finding(Kind.SHORT, x, local, left, cause=Cause.CORRELATED)


def _proved_at_kink(objective: Objective, x: np.ndarray) -> Finding:
    zeros = np.zeros(len(x))
    local = without_model(float(objective.value(x)), zeros, zeros > 0)
    return Finding(Kind.MINIMUM, x, local, zeros, cause=Cause.KINK)
