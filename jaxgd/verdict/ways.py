"""Follows a way down from a point that is no minimum, to learn what lies ahead."""

from dataclasses import replace

import numpy as np

from jaxgd.verdict.finding import Cause, Finding, Kind
from jaxgd.verdict.probes import Site, climb
from jaxgd.verdict.tolerances import FAR, LADDER, MAX_PROBED, RATIO, SLACK


def entries(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def follow(site: Site, finding: Finding, way: np.ndarray, change: float) -> Finding:
    """At the end of `way` the cost differs by `change`. Does it turn, level off or fall on?"""
    best, length, last_fall, base = site.moved(way), 1.0, -change, float(site.local.cost)
    kind, cause = Kind.UNBOUNDED, Cause.UNKNOWN
    while length < FAR and change > -np.inf:
        x = site.moved(RATIO * length * way)
        fall = change - (float(site.cost(x)) - base)
        if np.isposinf(fall):
            break
        is_falling = fall > SLACK * site.eps * (abs(base) + abs(change))
        is_walled = (x == best)[site.shares(way)].all()
        if not is_falling and (is_walled or not fall >= 1e-9 * change):
            return replace(finding, better=best)
        if is_falling:
            best, length, change = x, RATIO * length, change - fall
        if not is_falling or (fall < 0.99 * last_fall and length >= FAR):
            kind, cause = Kind.PLATEAU, Cause.RUNAWAY
            break
        last_fall = fall
    if finding.kind != Kind.SHORT:  # what it is here matters more than what lies ahead
        return replace(finding, better=best)
    return replace(finding, kind=kind, cause=cause, better=best if kind == Kind.PLATEAU else None)


def look_ahead(site: Site, finding: Finding) -> Finding:
    """Short of a minimum. Is there one ahead at all, and does the model's step lead lower?"""
    found = _along_step(site, finding)
    if found.kind == Kind.SHORT and _vanishes_outward(site):
        involved = entries(site.shares(site.x))
        return replace(finding, kind=Kind.PLATEAU, cause=Cause.RUNAWAY, involved=involved)
    return found


def _along_step(site: Site, finding: Finding) -> Finding:
    step = site.local.step
    target = site.moved(step)
    change, noise = float(site.cost(target) - site.local.cost), site.noise(target)
    if change < -noise:
        return follow(site, replace(finding, involved=entries(site.shares(step))), step, change)
    if change <= noise and not np.array_equal(target, site.x):
        return replace(finding, better=target)
    # The gain that the model promised is no longer an excuse for a fall.
    probe = climb(site._replace(local=replace(site.local, step=step * 0)), step, last=1 / RATIO)
    if probe.falls:
        return follow(site, finding, probe.length * step, probe.change)
    return _at_jump(site, finding) if site.objective.traits.jumps else finding


def _vanishes_outward(site: Site) -> bool:
    """Separable classes lose all their cost along the ray from zero, whatever the step says."""
    traits, cost = site.objective.traits, site.local.cost
    if traits.inexact or not (traits.fading and cost > 0 and site.local.gradient @ site.x < 0):
        return False
    costs = (site.cost(site.moved((RATIO**power - 1) * site.x)) for power in (1, 2))
    return all(abs(far) <= cost / RATIO**2 for far in costs)


def _at_jump(site: Site, finding: Finding) -> Finding:
    """A jump is shown by a rise along one entry while its slope still points down."""
    gradient = site.local.gradient
    for index in np.argsort(-np.abs(gradient * site.x))[:MAX_PROBED].tolist():
        direction = -np.sign(gradient) * np.abs(site.x) * (np.arange(site.x.size) == index)
        probe = climb(site, direction, last=LADDER[1])
        if probe.rises and probe.slope < 0 and probe.change > 0:
            return replace(finding, cause=Cause.JUMP, involved=(index,))
    return finding
