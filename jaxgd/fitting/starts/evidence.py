"""Whether residuals still hold a signal, and whether a fall in chi-square is more than chance."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd.fitting.reading.predictors import as_arrays
from jaxgd.fitting.starts.search import Found

# Standard deviations of the correlation between neighbours. Together, 1% of pure noise goes beyond.
SMOOTH, RINGING = 2.5, 3.3
STRONG = 0.45  # a correlation that is a sign of a poor fit however few the points
SIGNAL = 1e-3  # a gain over a constant that chance gives more often than this is in doubt
FEW_DOF, POOR = 12, 0.1  # on so few points, only an unexplained share this large shows a poor fit
SPIKE = 6  # times the median gap, which is four standard deviations of normal noise
FALSE_SIGNAL = 0.01  # the share of pure noise in which a search may find a signal
RIVAL = 0.25  # of the best minimum's gain: another that gains as much was a chance in its own right


class Standing(NamedTuple):
    chi_square: Any
    converged: Any


def order_of(x: Any, points: int) -> np.ndarray | None:
    """The order of the points along a lone predictor. None if their own must do."""
    leaves = jax.tree.leaves(x)
    if len(leaves) != 1 or getattr(leaves[0], "shape", ()) not in ((points,), (points, 1)):
        return None
    along = np.ravel(as_arrays(leaves[0], True))
    return None if (along[1:] >= along[:-1]).all() else along.argsort()


def has_structure(residuals: np.ndarray, points: Any, caution: float = 0) -> np.ndarray:
    """For each row of residuals in order, whether near neighbours are more related than in noise.

    `caution` adds so many standard deviations to the thresholds.
    """
    with np.errstate(all="ignore"):
        r = residuals.astype(float, copy=False)
        squares, first, second = (
            np.einsum("ij,ij->i", r[:, k:], r[:, : r.shape[1] - k]) for k in range(3)
        )
        noise = squares / points**0.5
        is_smooth = first > np.minimum(SMOOTH * noise, STRONG * squares) + caution * noise
        return is_smooth | (np.maximum(abs(first), abs(second)) > (RINGING + caution) * noise)


def is_spike(y: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Which points lie far from the median of their neighbours, beside how far most points do."""
    order = np.arange(len(y)) if order is None else order
    ordered, far = y[order] if np.isrealobj(y) else abs(y[order]), np.zeros(len(y), bool)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(ordered, 2, "reflect"), 5)
    gaps = abs(ordered - np.median(windows[:, [0, 1, 3, 4]], 1))
    far[order] = gaps > SPIKE * np.median(gaps)
    return far


def is_suspect(
    residuals: np.ndarray, chi_square: Any, total: Any, points: Any, size: int, eps: float
) -> np.ndarray:
    """Whether a minimum of `size` parameters may be a poor one, for each row of `residuals`."""
    dof = points - size
    is_weak = np.asarray(chi_square > POOR * total)
    if is_weak.any():
        is_weak = is_weak & (
            (dof < FEW_DOF) | (chance_of_fall(total, chi_square, size, dof) > SIGNAL)
        )
    return (chi_square > eps**1.25 * total) & (is_weak | has_structure(residuals, points))


def is_better(
    new: Standing, old: Standing, total: Any, points: Any, size: int, found: Found
) -> np.ndarray:
    """Whether what a search `found` is better than noise could explain, given how much it tried.

    A fit that failed sets no standard, so a constant does; unless it had most of the gain already.
    """
    dof, was = points - size, np.nan_to_num(old.chi_square, nan=np.inf, posinf=np.inf)
    is_first = ~np.asarray(old.converged) & (new.chi_square < np.minimum(was, total))
    before, added = np.where(is_first, total, was), size - is_first
    with np.errstate(all="ignore"):
        costs = np.sort(found.minima, 1)
        gains = np.reshape(before / new.chi_square, (-1, 1)) * costs[:, :1] - costs
        is_distinct = np.diff(costs, axis=1) > 1e-3 * gains[:, :1]
        rivals = 1 + (is_distinct & (gains[:, 1:] > RIVAL * gains[:, :1])).sum(1)
        # The descents reach only some of the minima, of which more points have more.
        chances = np.clip(np.maximum(rivals, dof / 4) ** 2, 1, found.tried)
        is_clear = chance_of_fall(before, new.chi_square, added, dof) * chances < FALSE_SIGNAL
        adds_little = abs(was - new.chi_square) < total - np.maximum(was, new.chi_square)
    is_rescue = (
        new.converged
        & ~np.asarray(old.converged)
        & adds_little
        & (chance_of_fall(total, new.chi_square, size - 1, dof) < FALSE_SIGNAL / 2)
        & (new.chi_square <= was * (1 + 1e-6))
    )
    return (is_clear & (dof > 0)) | is_rescue


def chance_of_fall(before: Any, after: Any, added: Any, dof: Any) -> np.ndarray:
    """The F test: the chance that `added` parameters lower the chi-square so far by noise alone."""
    from scipy import special

    added, dof = np.maximum(added, 1), np.maximum(dof, 1)
    with np.errstate(all="ignore"):
        ratio = np.where(after < before, np.divide(before - after, after) * dof / added, 0)
    return special.fdtrc(added, dof, ratio)
