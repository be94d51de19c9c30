"""Checks a gradient that rests on a custom rule or a `stop_gradient` against the cost itself."""

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic, inner
from jaxgd.verdict.probes import Site
from jaxgd.verdict.rows import for_each
from jaxgd.verdict.tolerances import RULE_ERROR, RULE_REACH, RULE_SPAN, extent, per_unit

MAX_NAMED = 32  # entries that are tried one by one, to say which of them a wrong rule concerns


def follows_cost(site: Site) -> Array:
    """Whether the gradient accounts for the change in the cost, some way off to either side."""
    xp, moves = namespace(site.x), _moves(site) * np.sign(generic(site.x))
    return for_each(lambda move: _agrees(site, move), xp.stack([moves, -moves])).any()


def misled_entries(site: Site) -> tuple[int, ...]:
    moves = _moves(site)

    def is_misled(index: int) -> bool:
        move = moves * (np.arange(len(moves)) == index)
        return not (_agrees(site, move) or _agrees(site, -move))

    return tuple(filter(is_misled, range(min(len(moves), MAX_NAMED))))


def _moves(site: Site) -> Array:
    """For each entry a small move, of about equal effect on the cost."""
    x, local, xp = site.x, site.local, namespace(site.x)
    size = extent(x, local.hessian_diagonal) + abs(local.cost) ** 0.5
    natural = size * per_unit(local.hessian_diagonal)
    # Without curvature, or with next to none, only an entry's own size says how far is near.
    own = xp.maximum(abs(x), abs(site.start))
    own = xp.where(own > 0, own, 1)
    reach = RULE_REACH[site.objective.traits.inexact]
    return xp.where(natural > 0, xp.minimum(reach * natural, own / 8), reach * own) * ~local.held


def _agrees(site: Site, move: Array) -> Array:
    """Over a short stretch the cost must change as the slopes at its ends say, kinks or not."""
    xp, inexact = namespace(site.x), site.objective.traits.inexact
    ends = xp.stack([site.moved(move), site.moved(move * (1 + RULE_SPAN[inexact]))])
    costs, gradients = for_each(site.sample, ends)
    stretch = ends[1] - ends[0]
    first, second = (inner(xp.where(stretch == 0, 0, g), stretch) for g in gradients)
    allowed = RULE_ERROR[inexact] * abs(first + second) / 2 + site.noise(ends[1])
    allowed += abs(first - second) / (2 if site.objective.traits.kinked else 8)
    return ~(abs(costs[1] - costs[0] - (first + second) / 2) > allowed)
