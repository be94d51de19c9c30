"""Tells apart the points that `singular.py` suspects: cusps, ridges, poles and false alarms."""

from dataclasses import replace

import numpy as np

from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.probes import Site
from jaxgd.verdict.singular import is_blurred, own_steps
from jaxgd.verdict.tolerances import LEAST_CURVATURE, MAX_PROBED, RATIO
from jaxgd.verdict.ways import entries

STRIDE = RATIO**3  # steps; well past the singular point, and still close to it


def at_singularity(site: Site, finding: Finding) -> Finding | None:
    """None for a false alarm. A MINIMUM holds only for the `involved` entries, each at a cusp."""
    steps, local = own_steps(site), site.local
    suspects = np.flatnonzero(steps)
    sorts = {i: _sort(site, i, steps[i]) for i in suspects[: 4 * MAX_PROBED].tolist()}
    for kind in (Kind.UNBOUNDED, Kind.SHORT):
        if found := tuple(i for i, sort in sorts.items() if sort == kind):
            return replace(finding, kind=kind, cause=Cause.SINGULAR, involved=found)
    if is_blurred(site):
        weights = local.hessian_diagonal * site.x**2
        involved = (weights >= weights.max() / 100) | _collapsing(site)
        return replace(
            finding, kind=Kind.UNBOUNDED, cause=Cause.SINGULAR, involved=entries(involved)
        )
    if not sorts or None in sorts.values():
        return None
    unit = local.hessian_diagonal[suspects] ** -0.5
    block = local.hessian[np.ix_(suspects, suspects)] * unit * unit[:, None]
    # With fewer creases than entries there is a way along them, which no model here can see.
    is_pinned = np.linalg.eigvalsh(block).max() < -LEAST_CURVATURE
    kind, cause = (Kind.MINIMUM, Cause.KINK) if is_pinned else (Kind.SHORT, Cause.RIDGE)
    return replace(finding, kind=kind, cause=cause, involved=entries(steps))


def _sort(site: Site, index: int, step: float) -> Kind | None:
    """What lies ahead of one entry: a pole, the domain's edge, a cusp, or nothing singular."""
    axis = np.arange(site.x.size) == index
    step = np.copysign(max(abs(step), np.spacing(abs(site.x[index]))), step)
    (ahead, past), (_, near), (_, far) = (
        site.sample(site.moved(axis * step * times)) for times in (STRIDE, -RATIO, -STRIDE)
    )
    slope, easing = site.local.gradient[index], far[index] / near[index]
    if not (0 < easing < 0.8 and near[index] * slope > 0):
        return None
    if np.isfinite(ahead) and past[index] * slope > 0:
        return None
    if easing < 1.2 * RATIO / STRIDE:  # as 1 / distance does, whose integral has no bound
        return Kind.UNBOUNDED
    return Kind.MINIMUM if np.isfinite(ahead) else Kind.SHORT


def _collapsing(site: Site) -> np.ndarray:
    """The entries that still have a hold on the cost: a slope over their own size."""
    pull = np.abs(site.local.gradient * site.x)
    return pull > 1e-3 * abs(site.local.cost)
