"""Points at which the slope is infinite: a cusp, a steep ridge, or the edge of the cost's domain.

The curvature there is so large that the step is tiny and rounding seems to excuse anything.
"""

from dataclasses import replace

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import diagonal
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.control import once_if
from jaxgd.verdict.optimality import distance_left, model_holds
from jaxgd.verdict.probes import Site
from jaxgd.verdict.tolerances import BLURRED, NEARBY, SLACK, digits, extent, travelled


def own_steps(site: Site) -> Array:
    """For each entry that curves down and all but stands still, its own Newton step; else zero.

    A slope can only grow without end, on the way down, where the cost curves down.
    """
    objective, x, local, xp = site.objective, site.x, site.local, namespace(site.x)
    if local.hessian is None:
        return local.step * 0
    curvature = diagonal(local.hessian)
    steps = xp.where(curvature < 0, local.gradient / curvature, 0)
    is_near = distance_left(objective, x, site.start, replace(local, step=steps)) <= NEARBY
    near_zero = digits(objective.eps) * travelled(x, site.start, local.hessian_diagonal)
    is_near |= abs(x) + abs(steps) <= near_zero
    return steps * (is_near & (-local.gradient * steps > SLACK * objective.eps * abs(local.cost)))


def is_blurred(site: Site) -> Array:
    """Whether the last digit of a parameter moves the cost as much as the whole descent did."""
    local = site.local
    noise = (SLACK * site.objective.eps * extent(site.x, local.hessian_diagonal)) ** 2
    is_noisy = noise > BLURRED * abs(local.cost)
    if local.axes is None or site.objective.traits.degree < np.inf:
        return is_noisy & False

    def is_so(_: Array) -> Array:  # an exact fit is all rounding too, but there the model holds
        return (noise > BLURRED * abs(site.cost(site.start))) & ~model_holds(site)

    return once_if(is_noisy, is_so, is_noisy)


def is_singular(site: Site) -> Array:
    if not site.objective.traits.fading or isinstance(site.objective, LeastSquares):
        return np.False_
    return own_steps(site).any() | is_blurred(site)
