"""Names the likely mistake in a formula, from how it differs from the truth at several points."""

from collections.abc import Collection

import numpy as np

from jaxgd.inputs.layout import Layout

MOST = 200  # wrong components that are looked into


def name_slip(
    true: np.ndarray,
    claimed: np.ndarray,
    points: np.ndarray,
    wrong: np.ndarray,
    layout: Layout,
    lengths: Collection[int],
    tolerance: float,
) -> tuple[str, str]:
    """A cause and a sentence. Each row of `true` and `claimed` is the gradient at one point."""
    wrong = wrong[:MOST]
    a, b, x = true[:, wrong], claimed[:, wrong], points[:, wrong]

    def multiple(of: np.ndarray, target: np.ndarray) -> np.ndarray:
        """For each column, the number that turns `of` into `target`, or NaN if there is none."""
        top = np.abs(of).argmax(0), np.arange(of.shape[1])
        ratio = target[top] / of[top]
        fits = np.abs(target - ratio * of).max(0) <= tolerance * np.abs(target).max(0)
        return np.where(fits, ratio, np.nan)

    ratios = multiple(a, b)
    if np.all(ratios == 0):
        return "missing term", "The formula gives zero there, so a term is missing."
    if np.allclose(ratios, -1, tolerance):
        return "sign", "The sign is reversed."
    distance = np.abs(b[:, :, None] - a[:, None, :]).max(0) / np.abs(b).max(0)[:, None]
    if np.all(distance.min(1) <= tolerance):
        first, other = (layout.name(wrong[i]) for i in (0, distance[0].argmin()))
        return "swapped", f"Components are swapped: the formula's {first} is the true {other}."
    if np.isfinite(ratios).all():
        if not np.allclose(ratios, ratios[0], tolerance, 0):
            listed = ", ".join(f"{ratio:.4g}" for ratio in ratios[:5])
            return "factor", f"Each is off by a constant factor: the ratios are {listed}."
        hint = _about_factor(abs(ratios[0]), lengths, tolerance)
        return "factor", f"The formula is {ratios[0]:.6g} times the true gradient.{hint}"
    if np.isfinite(penalty := multiple(x, a - b)).all():
        return "missing term", (
            f"A term is missing: {penalty[0]:.6g} times the parameter, as a penalty would give."
        )
    if np.isfinite(constant := multiple(np.ones_like(a), a - b)).all():
        return "missing term", f"A term is missing: a constant, {constant[0]:.6g} for the first."
    return "formula", "No sign, factor or swap explains it. Look for a missing term or chain rule."


def _about_factor(factor: float, lengths: Collection[int], tolerance: float) -> str:
    hints = {0.5: "A factor 2 from a square is missing.", 2.0: "A factor 1/2 is missing."}
    for n in (n for n in lengths if n > 2):
        hints[n] = f"That is the number of rows, n = {n}: a sum where the cost has a mean."
        hints[1 / n] = f"That is 1/n for the n = {n} rows: a mean where the cost has a sum."
    return next((f" {h}" for f, h in hints.items() if abs(factor / f - 1) <= tolerance), "")
