"""Sparse matrices that are known only by their products, found and factored with SciPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.errors import InputError

PERIODS = (7, 31, 127, 509)  # primes, so that no stride in a matrix shares a factor with them all
BATCH = 64  # vectors in one call, whose shape then never changes
MOST_PROBED = 3 * 10**7  # entries of the products for one period, of which several copies are held
MOST_ENTRIES = 2 * 10**8  # 1.6 GB
READING = 10  # entries, zeros included, that may be read for each that may be kept
DEPENDENT = 1e-6  # rows of unit length with a smaller singular value count as dependent
REFINEMENTS = 4  # of a solve that is damped by that much

Products = Callable[[np.ndarray], np.ndarray]  # of a matrix with each of BATCH rows


def in_batches(products: Products, row: Callable[[int], np.ndarray], count: int) -> Any:
    """The products with `row(i)` for each i, as the rows of arrays that are yielded in turn."""
    for first in range(0, count, BATCH):
        rows = np.stack([row(min(i, count - 1)) for i in range(first, first + BATCH)])
        yield products(rows)[: count - first]


def probed(
    times: Products | None,
    transposed_times: Products | None,
    shape: tuple[int, int],
    dtype: np.dtype,
) -> Any:
    """The matrix in compressed rows, from far fewer products than it has rows or columns.

    One product sums every p-th column. If a row has a single entry among those, a second product
    that is weighted by position tells where it lies. Rows with no such luck for any p are read
    one by one, or give None if there are no `transposed_times`.
    """
    (count, size), random = shape, np.random.default_rng(0)
    weights, positions = random.uniform(1, 2, size).astype(dtype), np.arange(size)
    unread = np.ones(count, bool)
    found: list[tuple[np.ndarray, ...]] = []
    for period in PERIODS if times else ():
        if unread.sum() <= (max(2 * period, BATCH) if transposed_times else 0):
            break
        if 2 * period * count > MOST_PROBED:
            break
        turns = (positions // period + 1).astype(dtype)

        def probe(i: int, period: int = period, turns: np.ndarray = turns) -> np.ndarray:
            return weights * (positions % period == i // 2) * (turns if i % 2 else 1)

        assert times is not None
        images = np.concatenate(list(in_batches(times, probe, 2 * period)))
        plain, ratios = images[::2], images[1::2] / np.where(images[::2] == 0, 1, images[::2])
        whole = np.rint(ratios)
        columns = (whole - 1) * period + np.arange(period)[:, None]
        is_single = abs(ratios - whole) <= np.finfo(dtype).eps ** 0.5 * abs(whole)
        is_read = unread & ((is_single & (columns >= 0) & (columns < size)) | (plain == 0)).all(0)
        classes, rows = np.nonzero((plain != 0) & is_read)
        at = columns[classes, rows].astype(int)
        found.append((plain[classes, rows] / weights[at], rows, at))
        unread &= ~is_read
    rest, done, entries = np.flatnonzero(unread), 0, 0
    if transposed_times is None:
        return None if len(rest) else _assembled(found, shape)
    refuse_huge(len(rest) * size / READING)
    for block in in_batches(transposed_times, lambda i: np.arange(count) == rest[i], len(rest)):
        rows, at = np.nonzero(block)
        found.append((block[rows, at], rest[done + rows], at))
        done, entries = done + len(block), entries + len(rows)
        refuse_huge(entries * len(rest) / done)
    return _assembled(found, shape)


def refuse_huge(entries: float) -> None:
    if entries > MOST_ENTRIES:
        raise InputError(
            f"The gradients of the constraints take over {MOST_ENTRIES:,} numbers, which is the "
            "limit. Use fewer constraints, or ones that each read few parameters."
        )


def _assembled(found: list[tuple[np.ndarray, ...]], shape: tuple[int, int]) -> Any:
    from scipy import sparse

    values, rows, at = map(np.concatenate, zip(*found))
    return sparse.csr_array((values.astype(float), (rows, at)), shape)


def normal_solver(diagonal: np.ndarray, rows: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A function that solves with diag(`diagonal`) + rowsᵀ rows.

    It gives NaN if rounding has made that singular.
    """
    try:
        return _normal_solver(diagonal, rows)
    except (RuntimeError, np.linalg.LinAlgError):
        return lambda b: b * np.nan


def _normal_solver(diagonal: np.ndarray, rows: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A wide row would fill the matrix, so those are added by Woodbury's formula."""
    from scipy import linalg, sparse
    from scipy.sparse.linalg import splu

    size = len(diagonal)
    is_wide = np.diff(rows.indptr) > 2 * size**0.5
    narrow, wide = rows[~is_wide], rows[is_wide].toarray()
    matrix = narrow.T @ narrow + sparse.diags_array(diagonal)
    if len(wide) > size:
        factor = linalg.cho_factor(matrix.toarray() + wide.T @ wide, check_finite=False)
        return lambda b: linalg.cho_solve(factor, b, check_finite=False)
    if narrow.nnz:
        solve = splu(matrix.tocsc(), diag_pivot_thresh=0, options={"SymmetricMode": True}).solve
    else:
        solve = lambda b: (b.T / diagonal).T  # noqa: E731
    if not len(wide):
        return solve
    images = solve(wide.T)
    small = wide @ images
    small[np.diag_indices_from(small)] += 1 + len(wide) * np.finfo(float).eps * small.diagonal()
    factor = linalg.cho_factor(small, check_finite=False)
    return lambda b: solve(b - wide.T @ linalg.cho_solve(factor, b @ images, check_finite=False))


def combination(rows: Any, target: np.ndarray) -> np.ndarray:
    """The least weights under which `rows`, dense or sparse, add up most nearly to `target`."""
    lengths = np.nan_to_num((rows**2).sum(1)) ** 0.5
    units = np.where(lengths > 0, 1 / np.where(lengths > 0, lengths, 1), 0)
    rows, target = rows * units[:, None], np.nan_to_num(target)
    if isinstance(rows, np.ndarray):
        return units * np.linalg.lstsq(np.nan_to_num(rows.T), target, DEPENDENT)[0]
    solve = normal_solver(np.full(len(units), DEPENDENT**2), rows.T.tocsr())
    weights = np.zeros(len(units))
    for _ in range(REFINEMENTS):
        weights += solve(rows @ (target - weights @ rows))
    return units * weights
