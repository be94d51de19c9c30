"""The cost's second-order model at one point, from its Hessian or its normal equations."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import (
    UNROLLED,
    diagonal,
    lower_inverse,
    plus_diagonal,
    product,
    times,
    unit_diagonal,
)
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.runtime.control import is_tracing
from jaxgd.verdict.rows import kept
from jaxgd.verdict.tolerances import (
    LEAST_CURVATURE,
    SLACK,
    WELL_CONDITIONED,
    lost_curvature,
    most_variance,
    per_unit,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Local:
    """`step` leads to the model's minimum, over the entries that no bound holds.

    It leaves out the `doubtful` directions, along which the curvature is negative or lost in
    rounding; only the cost itself can say what happens there. Each is a row of unit `extent`.
    """

    cost: Array
    gradient: Array
    held: Array
    hessian_diagonal: Array
    step: Array
    doubtful: Array = ()
    negative: Array = 0  # how many of the doubtful, first among them, curve down
    hessian: Array = None
    root: Array = None  # R with R Rᵀ the inverse curvature on the other directions; JᵀJ's for a fit
    axes: Array = None  # the same for the whole Hessian: columns along which it is the identity
    rough: Array = False  # the step is only a lower bound on the way left
    is_regular: Array = False  # it curves up, well above rounding, in every free direction


def without_model(cost: Array, gradient: Array, held: Array) -> Local:
    return Local(cost, gradient, held, np.zeros(len(held)), np.zeros(len(held)))


def is_finite(local: Local) -> Array:
    return abs(local.cost + 0 * local.gradient.sum()) < np.inf


def inverse_root(matrix: Array) -> Array:
    """R with Rᵀ matrix R the identity, or NaN unless `matrix` is positive definite."""
    size = len(matrix)
    if namespace(matrix) is np:
        return _numpy_inverse_root(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)
    if size > UNROLLED:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T
    # Gaussian elimination in plain arithmetic, which vmaps into vector code.
    rest, columns = identity, []
    for i in range(size):
        row = matrix[i] * lax.rsqrt(matrix[i, i])
        columns.append(rest[:, i] * lax.rsqrt(matrix[i, i]))
        matrix, rest = matrix - row[:, None] * row, rest - columns[-1][:, None] * row
    return jnp.stack(columns, 1)


def _numpy_inverse_root(matrix: np.ndarray) -> np.ndarray:
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan
    return lower_inverse(factor).T


def _free_part(objective: Objective, x: Array, gradient: Array) -> tuple[Array, Array]:
    held = objective.held(x, gradient)
    if objective.bounds is not None:
        gradient = namespace(gradient).where(held, 0, gradient)
    return gradient.astype(float), held


def _factored(matrix: Array, held: Array) -> tuple[Array, Array, Array]:
    """The diagonal's size, the root of the inverse, and the scaled inverse's trace if all is well.

    That trace bounds the condition number. It is NaN unless the free part is positive definite.
    """
    xp = namespace(matrix)
    hessian_diagonal = xp.where(held, 0, abs(diagonal(matrix)))
    scaled, unit = unit_diagonal(matrix, hessian_diagonal, held)
    root = inverse_root(scaled)
    variance = (root * root).sum() + 0 / (unit + held).min()
    return hessian_diagonal, unit[:, None] * root, variance


def _free_columns(root: Array, held: Array) -> Array:
    return root if is_tracing() else root[:, ~held]


def from_hessian(objective: Objective, x: Array, guide: Objective | None = None) -> Local:
    """By Cholesky's factor, so its step stands only if it `is_regular`. If not, see `resolved`.

    The curvature may come from `guide`, a quicker form of the objective.
    """
    cost, gradient, hessian = (guide or objective).derivatives(x)
    if guide is not None:
        cost, gradient = objective.value_and_grad(x)
    xp, (gradient, held) = namespace(hessian), _free_part(objective, x, gradient)
    hessian = xp.where(xp.isfinite(hessian), hessian, 0).astype(float)
    hessian = hessian / 2 + hessian.T / 2
    hessian_diagonal, root, variance = _factored(hessian, held)
    lost = lost_curvature(x.size, objective.eps, objective.curvature_is_exact)
    root = _free_columns(root, held)
    return Local(
        *(cost, gradient, held, hessian_diagonal, -times(root, times(root.T, gradient))),
        hessian=hessian,
        root=root,
        axes=root,
        is_regular=x.size * variance * lost < 1,
    )


def resolved(objective: Objective, local: Local, negligible: Array) -> Local:
    """The model of any Hessian, by its eigenvectors.

    Just off the floor of a curved valley, such as a rotation makes, the curvature along it is small
    and means nothing. So a small one is in doubt too, if its step would gain under `negligible`.
    """
    xp, hessian, held = namespace(local.hessian), local.hessian, local.held
    # An entry that has no curvature of its own may still be coupled, as in x * y.
    coupling = xp.where(held, 0, abs(hessian)).max(1)
    scales = xp.where(local.hessian_diagonal > 0, local.hessian_diagonal, coupling)
    scaled, unit = unit_diagonal(hessian, scales, held)
    scaled, count = xp.nan_to_num(scaled), (unit > 0).sum()
    # The entries left out get the largest eigenvalues, so that they mix with no others.
    values, vectors = xp.linalg.eigh(plus_diagonal(scaled, abs(scaled).sum(1).max() * (unit == 0)))
    rows, is_real = vectors.T * unit, np.arange(len(unit)) < count
    lost = lost_curvature(count, objective.eps, objective.curvature_is_exact)
    whitened = rows / abs(values[:, None]) ** 0.5
    is_idle = (whitened @ local.gradient) ** 2 < negligible
    lost = (
        xp.where(is_idle, xp.maximum(lost, objective.eps**0.5), lost) * abs(values * is_real).max()
    )
    known, root = (kept(whitened, is_real & (v > lost)) for v in (abs(values), values))
    return replace(
        local,
        step=-(known @ local.gradient) @ known,
        doubtful=kept(rows, is_real & (values <= lost)),
        negative=(values < -lost).sum(),
        root=root.T,
        axes=root.T,
    )


def _is_curved(objective: LeastSquares) -> bool:
    """JᵀJ leaves out the curvature of the residuals, and so cannot show a saddle.

    Through a solver that curvature takes seconds to compile, so there it is left to the probes.
    """
    is_curved = objective.traits.degree > 1 or objective.loss is not None
    return is_curved and not objective.traits.inexact


def from_gram(objective: LeastSquares, x: Array, guide: Objective | None = None) -> Local:
    """As `from_hessian`, for a fit. Unless it `is_regular`, see `from_normal_equations`."""
    cost, gradient, gram = objective.normal_equations(x)
    xp, (gradient, held) = namespace(gram), _free_part(objective, x, gradient)
    hessian = gram.astype(float)
    hessian_diagonal, root, variance = _factored(hessian, held)
    axes = root = _free_columns(root, held)
    if _is_curved(objective):
        exact = (guide or objective).derivatives(x)[2]
        hessian = xp.where(xp.isfinite(exact), exact, hessian)
        whitened = product(root.T, product(hessian, root))
        axes = product(root, inverse_root(whitened + xp.diag(held) if is_tracing() else whitened))
    step = -times(axes, times(axes.T, gradient))
    return Local(
        *(cost, gradient, held, hessian_diagonal, step),
        hessian=hessian,
        root=root,
        axes=axes,
        is_regular=variance + 0 * step.sum() < most_variance(objective.eps),
    )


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
        return without_model(float(cost), gradient + np.diag(gram) * 0, held)
    hessian_diagonal = np.where(held, 0, np.diag(gram)).astype(float)
    basis = np.diag(per_unit(hessian_diagonal))[:, hessian_diagonal > 0]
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
    known = lengths * 4 * SLACK * (rank**0.5 + 1) * eps < 1
    root, slopes = (basis @ rotation.T)[:, known], (rotation @ slopes)[known]
    doubtful = (directions / np.where(scale > 0, scale, 1)).T[~known]
    local = Local(float(cost), gradient, held, hessian_diagonal, -root @ slopes, doubtful)
    local = replace(local, root=root, axes=root)
    if not (is_clear and rank and _is_curved(objective) and given_held is None):
        return local
    hessian = np.where(np.outer(~held, ~held), objective.derivatives(x)[2], 0)
    if not np.isfinite(whitened := root.T @ hessian @ root).all():
        return local
    values, vectors = np.linalg.eigh(whitened)
    step = -root @ vectors @ (slopes @ vectors / np.maximum(np.abs(values), LEAST_CURVATURE))
    down = (root @ vectors).T[values < 0]
    down /= np.linalg.norm(down * scale.T, axis=1, keepdims=True)
    return replace(local, step=step, doubtful=np.vstack([down, doubtful]), negative=len(down))


def _whitened(
    basis: np.ndarray, slopes: np.ndarray, gram: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The basis in which `gram` is the identity, the slopes in it, and whether it is accurate."""
    values, vectors = np.linalg.eigh(np.nan_to_num(gram))
    vectors /= np.sqrt(np.maximum(values, len(values) * eps))
    is_clear = values.min(initial=1) >= min(WELL_CONDITIONED * eps, 1e-2)
    return basis @ vectors, slopes @ vectors, bool(is_clear)
