"""Curvature in blocks: a few parameters that are shared, and a few more for each group.

Its solves take time in step with the number of groups. With no groups it is a plain matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxgd.methods.linear import least_shift
from jaxgd.verdict.tolerances import SHARE, lost_curvature

CANCELLED = 100  # a Schur complement is a difference, and so loses about two more digits


class Factored(NamedTuple):
    """`root @ root.T` is the inverse, less the directions that are the columns of `flat`."""

    root: Any
    flat: np.ndarray
    is_flat: np.ndarray  # the entries that those move


class Blocks(NamedTuple):
    """For each of some problems, the matrix [[shared, couplingᵀ], [coupling, own]] + pullsᵀ pulls.

    A vector holds the p shared entries, and then the q entries of each of the groups in turn.
    """

    shared: np.ndarray  # (problems, p, p)
    coupling: np.ndarray  # (problems, groups, q, p)
    own: np.ndarray  # (problems, groups, q, q)
    pulls: np.ndarray  # (problems, a few, all entries): the rows of penalties

    def diagonal(self) -> np.ndarray:
        """Without the pulls."""
        return _joined(np.einsum("mii->mi", self.shared), np.einsum("mgii->mgi", self.own))

    def solve(self, right: np.ndarray, shift: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The solution with `shift` on the diagonal, over the entries that are not `held`."""
        if not self.pulls.size:
            return self._solve(right[..., None], shift, held)[..., 0]
        both = np.concatenate([right[..., None], self.pulls.mT], -1)
        solved = self._solve(both, shift, held)  # Woodbury's identity
        seen = self.pulls @ solved
        inner = np.linalg.solve(np.eye(seen.shape[1]) + seen[..., 1:], seen[..., :1])
        return (solved[..., :1] - solved[..., 1:] @ inner)[..., 0]

    def _solve(self, right: np.ndarray, shift: np.ndarray, held: np.ndarray) -> np.ndarray:
        count, groups, q, p = self.coupling.shape
        diagonal = self.diagonal()
        total = np.abs(diagonal) + shift
        live = ~held & (total > 0)
        unit = np.where(live, total, np.inf) ** -0.5
        added = np.where(live, shift * unit * unit + least_shift(p + q, np.finfo(float).eps), 1)
        right = right * unit[..., None]
        shared = _in_units(self.shared, unit[:, :p], added[:, :p])
        if not groups:
            return _solved(shared, right) * unit[..., None]
        own_unit, own_added = (a[:, p:].reshape(count, groups, q) for a in (unit, added))
        coupling = self.coupling * own_unit[..., None] * unit[:, None, None, :p]
        both = np.concatenate([coupling, right[:, p:].reshape(count, groups, q, -1)], -1)
        solved = _solved(_in_units(self.own, own_unit, own_added), both).reshape(
            count, groups * q, -1
        )
        seen = coupling.reshape(count, groups * q, p).mT @ solved
        first = _solved(shared - seen[..., :p], right[:, :p] - seen[..., p:])  # Schur's complement
        return (
            np.concatenate([first, solved[..., p:] - solved[..., :p] @ first], 1) * unit[..., None]
        )

    def along(self, step: np.ndarray) -> np.ndarray:
        """stepᵀ matrix step."""
        count, groups, q, p = self.coupling.shape
        first, rest = step[:, :p], step[:, p:].reshape(count, groups, q)
        total = np.einsum("mi,mij,mj->m", first, self.shared, first)
        if groups:
            coupled = (self.coupling.reshape(count, groups * q, p) @ first[..., None])[..., 0]
            total += 2 * (coupled * step[:, p:]).sum(1)
            total += np.einsum("mgi,mgij,mgj->m", rest, self.own, rest)
        return (
            total + ((self.pulls @ step[..., None]) ** 2).sum((1, 2)) if self.pulls.size else total
        )

    def factored(self, held: np.ndarray, eps: float) -> Factored:
        """Of the first problem's matrix, less the `held` entries. The root is sparse."""
        from scipy import sparse

        _, groups, q, p = self.coupling.shape
        diagonal, lost = self.diagonal()[0], lost_curvature(p + q, eps, True)
        unit = np.where(diagonal > 0, diagonal, 1) ** -0.5 * ~held
        own_unit, own_held = unit[p:].reshape(groups, q), held[p:].reshape(groups, q)
        own, own_flat = _eigen_roots(_in_units(self.own[0], own_unit, 0 * own_unit), own_held, lost)
        seen = own.mT @ (self.coupling[0] * own_unit[..., None] * unit[:p])
        rows = seen.reshape(groups * q, p)
        schur = _in_units(self.shared[0], unit[:p], np.zeros(p)) - rows.T @ rows
        shared, shared_flat = _eigen_roots(schur, held[:p], CANCELLED * lost)
        # A move in the shared parameters takes each group's own ones with it.
        follows = np.vstack([np.eye(p), -(own @ seen).reshape(groups * q, p)])

        def columns(shared: np.ndarray, own: np.ndarray) -> Any:
            group, i, j = np.nonzero(own)
            places = p + group * q + i, group * q + j
            each = sparse.coo_array((own[group, i, j], places), (len(unit), groups * q))
            both = sparse.hstack([sparse.coo_array(follows @ shared), each], "csc")
            return both[:, np.diff(both.indptr) > 0]

        flat = columns(shared_flat, own_flat).toarray()
        root = (columns(shared, own) * unit[:, None]).tocsr()
        return Factored(root, flat * unit[:, None], (abs(flat) > SHARE).any(1))


def _eigen_roots(matrices: np.ndarray, held: np.ndarray, lost: float) -> tuple[np.ndarray, ...]:
    """Columns of the inverse's root, and the eigenvectors that are `lost`; zeros for the others."""
    size = matrices.shape[-1]
    apart = 4.0 * size  # above any eigenvalue of the rest, so that the held mix with none
    values, vectors = np.linalg.eigh(matrices + apart * held[..., None] * np.eye(size))
    is_free, vectors = values < apart * 0.99, vectors * ~held[..., None]
    lengths = np.where(is_free & (values > lost), values, np.inf) ** -0.5
    return vectors * lengths[..., None, :], vectors * (values <= lost)[..., None, :]


def blocks(
    shared: np.ndarray, coupling: np.ndarray | None = None, own: np.ndarray | None = None
) -> Blocks:
    count, p, _ = shared.shape
    if coupling is None or own is None:
        coupling, own = np.zeros((count, 0, 0, p)), np.zeros((count, 0, 0, 0))
    size = p + own.shape[1] * own.shape[2]
    return Blocks(shared.astype(float), coupling, own, np.zeros((count, 0, size)))


def _joined(shared: np.ndarray, own: np.ndarray) -> np.ndarray:
    return np.concatenate([shared, own.reshape(len(own), -1)], 1) if own.size else shared


def _in_units(matrices: np.ndarray, unit: np.ndarray, added: np.ndarray) -> np.ndarray:
    scaled = matrices * unit[..., :, None] * unit[..., None, :]
    scaled[~np.isfinite(scaled)] = 0
    np.einsum("...ii->...i", scaled)[...] += added
    return scaled


def _solved(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    if matrices.shape[-1] == 1:
        return right / matrices
    try:
        return np.linalg.solve(matrices, right)
    except np.linalg.LinAlgError:  # one matrix that is singular must not stop the others
        return np.linalg.pinv(np.nan_to_num(matrices), hermitian=True) @ right
