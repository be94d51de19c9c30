"""The test for a minimum at a kink, where the gradient jumps and never comes near zero.

A point is a minimum, to within the tolerance, if some average of the gradients within the tolerance
of it is zero. The test looks for one by cutting planes: the shortest average so far points to where
the next gradient is taken.
"""

from collections.abc import Callable

import numpy as np

from jaxgd.problem.objective import Objective
from jaxgd.verdict.tolerances import digits

MAX_SIZE = 200  # each round solves a least-squares problem of about this order


def is_minimum_at_kink(objective: Objective, x: np.ndarray, start: np.ndarray, cost: float) -> bool:
    from scipy.optimize import nnls  # slow to import

    if (size := len(x)) > MAX_SIZE:
        return False

    def gradient_at(step: np.ndarray) -> np.ndarray:
        point = objective.clip((x + step).astype(x.dtype))
        return objective.value_and_grad(point)[1].astype(float)

    allowed = _tolerances(x, start, cost, gradient_at, digits(objective.eps))
    corners = np.random.default_rng(0).choice([-1.0, 1.0], (size, size)) * allowed
    gradients = np.array([gradient_at(side * step) for step in corners for side in (1, -1)])
    if not np.isfinite(gradients).all():
        return False
    scale = np.abs(gradients).max(0)
    scale[scale == 0] = 1

    # A last entry of 1 makes the gradients' weights sum to 1. A bound can push back with any
    # force, so its last entry is 0.
    vectors, target = (
        [np.append(gradient / scale, 1) for gradient in gradients],
        np.eye(size + 1)[-1],
    )
    for side in (1, -1):
        is_walled = objective.clip(x + side * allowed) != x + side * allowed
        vectors += list(side * np.eye(size, size + 1)[is_walled])
    for _ in range(20 + 5 * size):
        columns = np.transpose(vectors)
        shortest = columns[:-1] @ nnls(columns, target, maxiter=30 * len(vectors))[0]
        if np.abs(shortest).max() <= 1e3 * objective.eps**0.8:
            return True
        direction = -shortest / scale
        gradient = gradient_at(direction / np.abs(direction / allowed).max())
        if not gradient @ direction >= -(shortest @ shortest) / 2:
            return False  # still downhill at the edge of the tolerance
        vectors.append(np.append(gradient / scale, 1))
    return False


def _tolerances(
    x: np.ndarray,
    start: np.ndarray,
    cost: float,
    gradient_at: Callable[..., np.ndarray],
    share: float,
) -> np.ndarray:
    """At zero, a parameter's is a change far below those that move the cost or the others."""
    reach = share * 1e-3 * np.maximum(np.abs(x), np.abs(start)).max()
    nudge = np.maximum(share * np.abs(x), reach)
    slopes = np.maximum(np.abs(gradient_at(nudge)), np.abs(gradient_at(-nudge)))
    floor = share * 1e-3 * (abs(cost) + slopes @ np.abs(x - start)) / slopes
    return np.maximum(share * np.abs(x), np.fmin(floor, reach))
