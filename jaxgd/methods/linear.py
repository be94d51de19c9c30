"""Solves with a symmetric matrix that may not be positive definite."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.inputs.arrays import Array

SHORT_SUM = 2048  # numbers; XLA may hand a longer sum to a library
UNROLLED = 6  # up to here, scalar arithmetic beats a LAPACK call, and vmaps into vector code


def cholesky(matrix: Array) -> tuple[Callable[[Array], Array], Array]:
    """A function that solves with `matrix`, and whether the matrix was positive definite."""
    n = len(matrix)
    if n > UNROLLED:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return lambda b: jax.scipy.linalg.cho_solve((factor, True), b), jnp.isfinite(factor[-1, -1])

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
    live = ~held & (hessian_diagonal > 0)
    unit = jnp.where(live, lax.rsqrt(jnp.where(live, hessian_diagonal, 1)), 0)
    scaled = jnp.where(live[:, None] & live, matrix * unit[:, None] * unit, 0)
    return scaled + np.eye(len(live), dtype=scaled.dtype) * ~live, unit


def scaled_solver(
    hessian: Array, held: Array, shift: Array, scale: Array = None
) -> tuple[Callable[[Array], Array], Array]:
    """`cholesky` of a Hessian plus `shift` times `scale`, by default its diagonal, less `held`."""
    scale = jnp.abs(diagonal(hessian)) if scale is None else scale
    scaled, unit = unit_diagonal(hessian, scale, held)
    solve, definite = cholesky(scaled + shift * jnp.eye(len(unit), dtype=unit.dtype))
    return lambda b: unit * solve(unit * b), definite


def inner(a: Array, b: Array) -> Array:
    """a·b, as a plain sum that XLA can keep in a small loop's kernel."""
    total = jnp.sum(a * b)
    # XLA would give a long sum to a library along with its readers, which run far slower there.
    return total if a.size <= SHORT_SUM else lax.optimization_barrier(total)


def diagonal(matrix: Array) -> Array:
    """Like `jnp.diag`, but by plain arithmetic, for the same reason."""
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(1)


def generic(like: Array) -> np.ndarray:
    """A fixed vector of entries up to 1 that shares no symmetry with any cost."""
    return (2 * ((np.arange(like.size) * 0.7548777 + 0.95) % 1) - 1).astype(like.dtype)


def least_shift(size: int, eps: float) -> float:
    """What rounding can take from an eigenvalue of a matrix with a unit diagonal."""
    return 4 * size * eps
