"""Checks a quicker objective against the reference, at the point that is about to be reported."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgd.problem.objective import Objective


def agrees(
    reference: Objective,
    evaluate: Callable[[Objective, np.ndarray], Any],
    x: np.ndarray,
    found: Any,
) -> bool:
    """Whether the arrays `found` are those of `evaluate(reference, x)` to half their digits.

    Near a zero no digits need agree, so they may also differ by what such a change in `x` does.
    """
    share = reference.eps**0.5

    def at(point: np.ndarray) -> np.ndarray:
        return np.hstack(evaluate(reference, reference.clip(point.astype(x.dtype))))

    with np.errstate(all="ignore"):
        ours, true = np.hstack(found), at(x)
        close = (np.abs(ours - true) <= share * np.abs(true)) & np.isfinite(true)
        if close.all():
            return True
        nudges = np.random.default_rng(0).normal(size=(2, x.size))
        nudges *= share * np.where(x == 0, np.abs(x).max() or 1, x)
        slack = np.fmax.reduce([np.abs(at(x + nudge) - true) for nudge in nudges])
        both_lost = ~np.isfinite(ours) & ~np.isfinite(true)
        return bool(np.all(close | both_lost | (np.abs(ours - true) <= slack)))


def same_cost(reference: Objective, x: np.ndarray, cost: float) -> bool:
    return agrees(reference, lambda objective, x: [objective.value(x)], x, [cost])


def same_gradient(reference: Objective, fast: Any, x: np.ndarray) -> bool:
    """And the same cost. `fast` is compiled, as it was for the steps, unless it is a reduction."""
    is_whole = isinstance(fast, Objective)
    found = fast.compiled_value_and_grad(x) if is_whole else fast.value_and_grad(x)
    return agrees(reference, Objective.value_and_grad, x, found)
