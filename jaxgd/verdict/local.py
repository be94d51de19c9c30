"""The cost's second-order model at one point, from its Hessian or its normal equations."""

from dataclasses import dataclass, field

import numpy as np

from jaxgd.methods.plan import HANDFUL
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective

WELL_CONDITIONED = 1e8  # times eps: the least eigenvalue at which JᵀJ still gives eight digits


@dataclass(frozen=True)
class Local:
    """`step` leads to the model's minimum, over the entries that no bound holds.

    It leaves out the `doubtful` directions, along which the curvature is negative or lost in
    rounding; only the cost itself can say what happens there. Each has unit `extent`.
    """

    cost: float
    gradient: np.ndarray
    held: np.ndarray
    hessian_diagonal: np.ndarray
    step: np.ndarray
    doubtful: list[np.ndarray] = field(default_factory=list)
    negative: int = 0  # how many of the doubtful, first in the list, curve down
    hessian: np.ndarray | None = None
    root: np.ndarray | None = None  # R with R Rᵀ the inverse curvature, on the other directions
    rough: bool = False  # the step is only a lower bound on the way left


def _unusable(cost: float, gradient: np.ndarray, held: np.ndarray) -> Local:
    return Local(cost, gradient, held, np.zeros_like(gradient), np.zeros_like(gradient))


def is_finite(local: Local) -> bool:
    return bool(np.isfinite(local.cost) and np.isfinite(local.gradient).all())


def _free_part(objective: Objective, x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, ...]:
    held = np.asarray(objective.held(x, gradient))
    return np.where(held, 0, gradient).astype(float), held


def _unit_basis(hessian_diagonal: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A column for each free entry that has curvature, scaled to unit hessian_diagonal."""
    live = np.flatnonzero(~held & (hessian_diagonal > 0))
    basis = np.zeros((len(held), len(live)))
    basis[live, np.arange(len(live))] = hessian_diagonal[live] ** -0.5
    return basis


def from_hessian(objective: Objective, x: np.ndarray) -> Local:
    cost, gradient, hessian = objective.derivatives(x)
    gradient, held = _free_part(objective, x, gradient)
    if not (np.isfinite(cost) and np.isfinite(gradient).all()):
        return _unusable(float(cost), gradient, held)
    hessian = np.where(np.isfinite(hessian), hessian, 0).astype(float)
    hessian = hessian / 2 + hessian.T / 2
    hessian_diagonal = np.where(held, 0, np.abs(np.diag(hessian)))
    # An entry that has no curvature of its own may still be coupled, as in x * y.
    scales = np.where(
        hessian_diagonal > 0, hessian_diagonal, np.abs(hessian[:, ~held]).max(1, initial=0)
    )
    live = np.flatnonzero(~held & (scales > 0))
    unit = scales[live] ** -0.5
    scaled = np.nan_to_num(hessian[np.ix_(live, live)] * unit * unit[:, None])
    rounding = objective.eps ** (1 if objective.curvature_is_exact else 0.6)
    rounding *= 16 * (len(live) ** 0.5 + 1)
    values, directions = _conjugate_directions(scaled, rounding)
    vectors = np.zeros((len(x), len(live)))
    vectors[live] = unit[:, None] * directions
    lost = rounding * np.abs(values).max(initial=0)
    root = vectors[:, values > lost] / np.sqrt(values[values > lost])
    down = vectors[:, values < -lost] / np.sqrt(-values[values < -lost])
    step = -root @ (gradient @ root) - down @ (gradient @ down)
    doubtful, negative = list(vectors.T[values <= lost]), down.shape[1]
    return Local(
        float(cost), gradient, held, hessian_diagonal, step, doubtful, negative, hessian, root
    )


def _conjugate_directions(matrix: np.ndarray, rounding: float) -> tuple[np.ndarray, np.ndarray]:
    """A diagonal D and columns V with Vᵀ matrix V = D. They are eigenvectors if D is in doubt."""
    if len(matrix) > HANDFUL:  # Cholesky's factor is ten times quicker
        from scipy.linalg import lapack

        factor, failed = lapack.dpotrf(matrix)
        inverse, _ = lapack.dtrtri(factor)
        # The traces of the matrix and of its inverse bound its condition number.
        if not failed and len(matrix) * np.square(inverse).sum() * rounding < 1:
            return np.ones(len(matrix)), inverse
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors


def from_normal_equations(
    objective: LeastSquares, x: np.ndarray, given_held: np.ndarray | None = None
) -> Local:
    """As accurate as a QR factorisation of the Jacobian, which is never held or gathered.

    JᵀJ squares the condition number. But its eigenvectors give a basis in which the Jacobian is far
    better conditioned, and a second pass over the rows in that basis recovers the lost digits.
    """
    size, eps = len(x), objective.eps
    cost, gradient, gram = objective.normal_equations(x, None)
    gradient, held = _free_part(objective, x, gradient)
    held = held if given_held is None else given_held
    if not (np.isfinite(cost) and np.isfinite(gradient).all() and np.isfinite(gram).all()):
        return _unusable(float(cost), gradient + np.diag(gram) * 0, held)
    hessian_diagonal = np.where(held, 0, np.diag(gram)).astype(float)
    basis = _unit_basis(hessian_diagonal, held)
    slopes, gram, rank = gradient @ basis, basis.T @ gram @ basis, basis.shape[1]
    basis, slopes, is_clear = _whitened(basis, slopes, gram, eps)
    if not is_clear:
        padded = np.vstack([basis.T, np.zeros((size - rank, size))]).astype(x.dtype)
        _, again, gram = objective.normal_equations(x, padded)
        if np.isfinite(gram).all():
            basis, slopes, _ = _whitened(basis, again[:rank], gram[:rank, :rank].astype(float), eps)

    # The basis now makes the Jacobian orthonormal, so its own singular values are J's inverses.
    scale = np.sqrt(hessian_diagonal)[:, None]
    directions, lengths, rotation = np.linalg.svd(basis * scale, full_matrices=False)
    known = lengths * 64 * (rank**0.5 + 1) * eps < 1
    root, slopes = (basis @ rotation.T)[:, known], (rotation @ slopes)[known]
    doubtful = list((directions / np.where(scale > 0, scale, 1)).T[~known])
    step, negative = -root @ slopes, 0
    is_curved = objective.traits.degree > 1 or objective.loss is not None
    if is_clear and rank and is_curved and given_held is None:
        # JᵀJ leaves out the curvature of the residuals, and so cannot show a saddle.
        hessian = np.where(np.outer(~held, ~held), objective.derivatives(x)[2], 0)
        if np.isfinite(whitened := root.T @ hessian @ root).all():
            values, vectors = np.linalg.eigh(whitened)
            step = -root @ vectors @ (slopes @ vectors / np.maximum(np.abs(values), 1e-3))
            down = (root @ vectors).T[values < 0]
            doubtful = [v / np.linalg.norm(v * scale[:, 0]) for v in down] + doubtful
            negative = len(down)
    return Local(float(cost), gradient, held, hessian_diagonal, step, doubtful, negative, root=root)


def _whitened(
    basis: np.ndarray, slopes: np.ndarray, gram: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The basis in which `gram` is the identity, the slopes in it, and whether it is accurate."""
    values, vectors = np.linalg.eigh(np.nan_to_num(gram))
    vectors /= np.sqrt(np.maximum(values, len(values) * eps))
    is_clear = values.min(initial=1) >= min(WELL_CONDITIONED * eps, 1e-2)
    return basis @ vectors, slopes @ vectors, bool(is_clear)
