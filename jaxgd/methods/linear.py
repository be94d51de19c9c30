"""Solves with a symmetric matrix that may not be positive definite."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.runtime.control import either

SHORT_SUM = 2048  # numbers; XLA may hand a longer sum to a library
UNROLLED = 6  # up to here, scalar arithmetic beats a LAPACK call, and vmaps into vector code
LEEWAY = 3.0  # a diagonal within this factor of uniform is noise, and would only break symmetries
WHOLE_INVERSE = 32  # above this, LAPACK's general inverse wastes most of its work on zeros
NUMPY_ALONE = 128  # up to here, importing SciPy's triangular solves takes longer than they save


def cholesky(matrix: Array) -> tuple[Callable[[Array], Array], Array]:
    """A function that solves with `matrix`, and whether the matrix was positive definite."""
    if namespace(matrix) is np:
        return _numpy_cholesky(matrix)
    if len(matrix) <= UNROLLED:
        return _unrolled_cholesky(matrix)
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lambda b: jax.scipy.linalg.cho_solve((factor, True), b), jnp.isfinite(factor[-1, -1])


def _numpy_cholesky(matrix: np.ndarray) -> tuple[Callable[[Array], Array], Array]:
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return lambda b: b * np.nan, np.False_
    inverse = functools.cache(lambda: lower_inverse(factor))

    def solve(b: np.ndarray) -> np.ndarray:
        if len(matrix) <= NUMPY_ALONE or b.ndim > 1:
            return inverse().T @ (inverse() @ b)
        from scipy.linalg import get_blas_funcs

        # SciPy's other solvers wake threads of their own, which then fight with NumPy's.
        substitute = get_blas_funcs("trsv", [factor, b])
        return substitute(factor.T, substitute(factor.T, b, trans=1))

    return solve, np.isfinite(factor[-1, -1])


def lower_inverse(lower: np.ndarray) -> np.ndarray:
    """Of a lower triangular matrix with no zero on its diagonal, by halves."""
    if (size := len(lower)) <= WHOLE_INVERSE:
        return np.linalg.inv(lower.T).T  # an upper one needs no pivoting, so none can be zero
    half, inverse = size // 2, np.zeros_like(lower)
    top = inverse[:half, :half] = lower_inverse(lower[:half, :half])
    bottom = inverse[half:, half:] = lower_inverse(lower[half:, half:])
    inverse[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return inverse


def _unrolled_cholesky(matrix: Array) -> tuple[Callable[[Array], Array], Array]:
    n = len(matrix)
    lower: list[list[Array]] = []  # L and D of L D Lᵀ
    pivots: list[Array] = []
    for i in range(n):
        scaled: list[Array] = []
        for j in range(i):
            scaled.append(matrix[i, j] - sum(scaled[k] * lower[j][k] for k in range(j)))
        lower.append([scaled[j] / pivots[j] for j in range(i)])
        pivots.append(matrix[i, i] - sum(scaled[k] * lower[i][k] for k in range(i)))

    def solve(b: Array) -> Array:
        y: list[Array] = []
        for i in range(n):
            y.append(b[i] - sum(lower[i][k] * y[k] for k in range(i)))
        for i in reversed(range(n)):
            y[i] = y[i] / pivots[i] - sum(lower[k][i] * y[k] for k in range(i + 1, n))
        return jnp.stack(y)

    return solve, jnp.all(jnp.stack(pivots) > 0)


def unit_diagonal(matrix: Array, hessian_diagonal: Array, held: Array) -> tuple[Array, Array]:
    """`matrix` in units of unit `hessian_diagonal`, without the `held` entries, and those units."""
    xp, live = namespace(matrix, hessian_diagonal, held), ~held & (hessian_diagonal > 0)
    if xp is np and live.all():
        unit = hessian_diagonal**-0.5
        return matrix * unit[:, None] * unit, unit
    unit = xp.where(live, 1 / xp.sqrt(xp.where(live, hessian_diagonal, 1)), 0)
    scaled = xp.where(live[:, None] & live, matrix * unit[:, None] * unit, 0)
    return plus_diagonal(scaled, ~live), unit


def scaled_solver(
    hessian: Array, held: Array, shift: Array, scale: Array = None
) -> tuple[Callable[[Array], Array], Array]:
    """`cholesky` of a Hessian plus `shift` times `scale`, by default its diagonal, less `held`."""
    scale = abs(diagonal(hessian)) if scale is None else scale
    scaled, unit = unit_diagonal(hessian, scale, held)
    solve, definite = cholesky(plus_diagonal(scaled, shift))
    return lambda b: unit * solve(unit * b), definite


def inner(a: Array, b: Array) -> Array:
    """a·b. Under a trace it is a plain sum, which XLA can keep in a small loop's kernel."""
    if namespace(a, b) is np:
        return np.vdot(a, b)
    total = jnp.sum(a * b)
    # XLA would give a long sum to a library along with its readers, which run far slower there.
    return total if a.size <= SHORT_SUM else lax.optimization_barrier(total)


def times(matrix: Array, vector: Array) -> Array:
    """The product. Under a trace it is plain arithmetic, for the same reason."""
    is_plain = isinstance(matrix, jax.Array) or isinstance(vector, jax.Array)
    return jnp.sum(matrix * vector, 1) if is_plain else matrix @ vector


def product(a: Array, b: Array) -> Array:
    """Of two matrices, likewise if the result is small."""
    if namespace(a, b) is np or max(len(a), b.shape[1]) > UNROLLED:
        return a @ b
    return (a[:, :, None] * b).sum(1)


def diagonal(matrix: Array) -> Array:
    """The diagonal, likewise."""
    if isinstance(matrix, np.ndarray):
        return matrix.diagonal()
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(1)


def plus_diagonal(matrix: Array, addend: Array) -> Array:
    """`matrix` with a number or a vector added to its diagonal."""
    if namespace(matrix, addend) is np:
        total = matrix.copy()
        total.reshape(-1)[:: len(matrix) + 1] += addend
        return total
    return matrix + (jnp.eye(len(matrix), dtype=matrix.dtype) * addend).astype(matrix.dtype)


def clamp(value: Array, low: Array, high: Array) -> Array:
    """`clip` for one number, with NaN taken to `low`. NumPy's own takes ten times as long."""
    return either(value > high, high, either(value > low, value, low))


def evened(diagonal: Array, uniform: Array = None) -> Array:
    """An estimated diagonal, with each entry that is near the `uniform` value set to it."""
    xp = namespace(diagonal)
    if uniform is None:
        logs = xp.log(xp.where(diagonal > 0, diagonal, 1))
        uniform = xp.exp(logs.sum() / xp.maximum((diagonal > 0).sum().astype(logs.dtype), 1))
    return xp.minimum(xp.maximum(uniform, diagonal / LEEWAY), diagonal * LEEWAY)


def generic(like: Array) -> np.ndarray:
    """A fixed vector of entries up to 1 that shares no symmetry with any cost."""
    return (2 * ((np.arange(like.size) * 0.7548777 + 0.95) % 1) - 1).astype(like.dtype)


def least_shift(size: int, eps: float) -> float:
    """What rounding can take from an eigenvalue of a matrix with a unit diagonal."""
    return 4 * size * eps
