"""Newton's method for many parameters of which each meets only its neighbours.

The Hessian of a chain or a grid can be read off a few products and factored as a band. So its
steps are exact however ill-conditioned it is, where conjugate gradients would take thousands.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.methods.conjugate_gradients import Product
from jaxgd.methods.contract import Method, State
from jaxgd.methods.line_search import without
from jaxgd.methods.linear import least_shift
from jaxgd.methods.newton import Scaled, within_radius
from jaxgd.methods.trust_region import (
    Model,
    Proposal,
    Region,
    assumed_curvature,
    first_state,
    take_step,
)
from jaxgd.problem.objective import Objective
from jaxgd.problem.sparse_matrices import PERIODS, probed
from jaxgd.verdict.tolerances import per_unit

MOST_NEIGHBOURS = PERIODS[2]
MOST_PARAMETERS = 500_000  # whose products in one batch take 256 MB
MOST_WORK = 2 * 10**9  # size times the band's width squared: a factorisation of a tenth of a second
MOST_ENTRIES = 10**8  # of the band: 800 MB


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BandedNewton(Method):
    """Unless the Hessian has a narrow band it is done at once, and the next method takes over."""

    name = "banded Newton"
    compiles = False

    def init(self, objective: Objective, x: Array) -> State:
        times, is_sparse = objective.hessian_times(x), False
        if objective.curvature_is_exact and x.size <= MOST_PARAMETERS:
            busiest = abs(times(np.ones_like(x))).argmax()
            picks = ((np.arange(x.size) == i).astype(x.dtype) for i in (busiest, x.size // 2))
            is_sparse = all(np.count_nonzero(times(pick)) <= MOST_NEIGHBOURS for pick in picks)
        return first_state(x)._replace(done=np.bool_(not (is_sparse and _banded(objective, x))))

    def step(self, objective: Objective, state: State) -> tuple[State, Array]:
        x = state.x
        cost, gradient = objective.value_and_grad(x)
        if not (found := _banded(objective, x)):
            return state._replace(done=np.True_), cost
        held, (hessian, order) = objective.held(x, gradient), found
        gradient, diagonal = without(objective, held, gradient), abs(hessian.diagonal())
        scales = diagonal + assumed_curvature(x, gradient, diagonal)
        addend = scales - diagonal + least_shift(1, objective.eps) * scales

        def times(v: Array) -> Array:
            return hessian @ v + addend * v

        solve = functools.partial(_solve, hessian, order, scales, addend, objective.eps)
        model = Model(cost, gradient, held, diagonal, scales, times, solve, is_iterative=True)
        return take_step(objective, state, model)[:2]


def _products(objective: Objective, x: Array, directions: Array) -> Array:
    return objective.along(objective.hessian_times(x), directions)


def _banded(objective: Objective, x: Array) -> tuple[Any, np.ndarray] | None:
    """The sparse Hessian, and the order of the entries in which its band is narrow."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    products = functools.partial(objective.evaluate, _products, x)
    if (hessian := probed(products, None, (x.size, x.size), x.dtype)) is None:
        return None
    hessian = ((hessian + hessian.T) / 2).astype(x.dtype)
    order = reverse_cuthill_mckee(hessian, symmetric_mode=True)
    entries = hessian[order][:, order].tocoo()
    width = float(abs(entries.row - entries.col).max(initial=0) + 1)
    is_narrow = x.size * width**2 <= MOST_WORK and x.size * width <= MOST_ENTRIES
    return (hessian, order) if is_narrow else None


def _solve(
    hessian: Any,
    order: np.ndarray,
    scales: Array,
    addend: Array,
    eps: float,
    gradient: Array,
    held: Array,
    region: Region,
) -> Proposal:
    from scipy import linalg, sparse

    unit = per_unit(scales) * ~held
    matrix = hessian * unit[:, None] * unit + sparse.diags_array(addend * unit**2 + (unit == 0))
    matrix, back = matrix.tocsr(), np.argsort(order)
    lower = sparse.tril(matrix[order][:, order])
    band = np.zeros(((lower.row - lower.col).max(initial=0) + 1, len(unit)), unit.dtype, order="F")
    band[lower.row - lower.col, lower.col] = lower.data

    def factor(addend: Array) -> tuple[Product, Array]:
        shifted = band.copy("F")
        shifted[0] += addend[order]
        try:
            root = linalg.cholesky_banded(shifted, True, lower=True, check_finite=False), True
        except linalg.LinAlgError:
            return lambda b: b * np.nan, np.False_
        return lambda b: linalg.cho_solve_banded(root, b[order], check_finite=False)[back], np.True_

    return within_radius(
        Scaled(unit, matrix.dot, factor, abs(matrix).sum(1).max()), eps, gradient, region
    )
