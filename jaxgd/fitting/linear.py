"""Solves a model that is proved linear in its parameters, directly."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array
from jaxgd.problem.least_squares import LeastSquares
from jaxgd.runtime.devices import is_mesh
from jaxgd.verdict.finding import Finding, Kind
from jaxgd.verdict.local import Local, from_normal_equations
from jaxgd.verdict.verdict import by_step

MAX_ROUNDS = 5
ILL_CONDITIONED = 300  # the Jacobian's condition number; its square times eps is 1e-11
MAX_REFINED = 2**21  # entries of the Jacobian, which the refinement holds and sums exactly


def solve_linear(objective: LeastSquares, start: np.ndarray) -> tuple[Finding, int]:
    """One Gauss-Newton step is the solution. Further ones remove its rounding errors."""
    x = start
    for steps in range(MAX_ROUNDS):
        local = from_normal_equations(objective, x)
        finding = by_step(objective, x, start, local)
        if finding.kind == Kind.NOT_FINITE or (steps and finding.left.max() <= 1e-3):
            break
        if steps and _needs_refinement(objective, local):
            break
        x = (x + local.step).astype(x.dtype)
    if finding.kind != Kind.NOT_FINITE and _needs_refinement(objective, local):
        finding = _refined(objective, finding, start)
    return finding, steps


def _needs_refinement(objective: LeastSquares, local: Local) -> bool:
    assert local.root is not None
    entries = objective.points * len(local.step)
    condition = np.abs(local.root * np.sqrt(local.hessian_diagonal)[:, None]).max(initial=0)
    return (
        condition > ILL_CONDITIONED and entries <= MAX_REFINED and not is_mesh(objective.sharding)
    )


def _design(objective: LeastSquares, x: Array) -> tuple[Array, Array]:
    offset, columns = objective.columns(x * 0)
    return offset, jnp.stack(list(columns)) if isinstance(columns, list) else columns


def _refined(objective: LeastSquares, finding: Finding, start: np.ndarray) -> Finding:
    """Steps on a gradient summed in twice the precision, which ill-conditioned problems need."""
    offset, columns = (array.astype(float) for array in objective.fetch(_design, finding.x))
    x, local, root = finding.x, finding.local, finding.local.root
    assert root is not None
    for _ in range(MAX_ROUNDS):
        high, low = offset, np.zeros_like(offset)
        for column, entry in zip(columns, x.astype(float)):
            product, product_error = _two_product(column, entry)
            total = high + product
            shared = total - high
            low = low + product_error + ((high - (total - shared)) + (product - shared))
            high = total
        products, errors = _two_product(columns, high)
        rests = (errors + columns * low).sum(1)
        gradient = np.array(
            [math.fsum([*row.tolist(), rest]) for row, rest in zip(products, rests)]
        )
        cost = float(np.sum((high + low) ** 2) / 2)
        finding = by_step(
            objective, x, start, replace(local, cost=cost, step=-root @ (gradient @ root))
        )
        if finding.left.max() <= 1e-7:
            break
        x = (x + finding.local.step).astype(x.dtype)
    return finding


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's product: a * b rounded, and exactly what the rounding lost."""

    def halves(value: Array) -> tuple[Array, Array]:
        spread = (2.0**27 + 1) * value
        high = spread - (spread - value)
        return high, value - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
