"""Errors under constraints lie in the directions that keep those that bind at their limits."""

from typing import Any

import numpy as np

from jaxgd.fitting.blocks import blocks
from jaxgd.fitting.lockstep import Evaluate, Points
from jaxgd.problem.feasible_set import FeasibleSet
from jaxgd.verdict.local import Local

REPEATED = 1e-8  # a singular value of unit gradients: below it, a constraint only repeats others
GIVE = 1e-4  # of a standard error: how far a profile may pass outside a constraint


def restricted(
    cost: float, curvature: np.ndarray, gradients: Any, held: np.ndarray, eps: float
) -> Local:
    """The model at a minimum, in the null space of `gradients` and without the `held` entries."""
    sizes, zeros = abs(curvature.diagonal()), np.zeros(len(held))
    sizes = np.where(sizes > 0, sizes, 1).astype(float)
    unit = sizes**-0.5
    rows = (_dense(gradients) * unit)[:, ~held]
    rows = rows[rows.any(1)]
    _, values, vectors = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    basis = np.zeros((len(held), len(vectors) - (values > REPEATED).sum()))
    basis[~held] = vectors[len(vectors) - basis.shape[1] :].T
    basis *= (unit * (np.linalg.norm(basis, axis=1) > REPEATED))[:, None]  # fixed means exactly so
    root, flat, _ = blocks((basis.T @ curvature @ basis)[None]).factored(~basis.any(0), eps)
    return Local(cost, zeros, held, sizes, zeros, (basis @ flat).T, root=basis @ root.toarray())


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def kept_inside(evaluate: Evaluate, feasible: FeasibleSet | None, x: np.ndarray) -> Evaluate:
    """`evaluate` with a stiff penalty on leaving the feasible set, for a profile about `x`."""
    if feasible is None:
        return evaluate
    sizes = abs(evaluate(x[None], np.zeros(1, int)).curvature.diagonal()[0])
    units = np.where(sizes > 0, sizes, np.inf) ** -0.5
    widths = GIVE * np.linalg.norm(_dense(feasible.jacobian(x)[1]) * units, axis=1)
    widths = np.where(widths > 0, widths, GIVE)

    def penalised(xs: np.ndarray, rows: np.ndarray) -> Points:
        points, (values, jacobians) = evaluate(xs, rows), zip(*map(feasible.jacobian, xs))
        excess = (values - np.clip(values, feasible.low, feasible.high)) / widths
        is_pressed = (excess != 0) | (feasible.low == feasible.high)
        pulls = np.array(list(map(_dense, jacobians))) * (is_pressed / widths)[..., None]
        gradient = points.gradient + np.einsum("mk,mkp->mp", excess, pulls)
        curvature = points.curvature._replace(pulls=pulls)
        return Points(xs, points.cost + (excess * excess).sum(1) / 2, gradient, curvature)

    return penalised
