"""A method's own opinion that it has arrived. The verdict checks it."""

import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.verdict.tolerances import digits, shortfall


def has_arrived(
    x: Array,
    step: Array,
    cost: Array,
    hessian_diagonal: Array,
    start: Array,
    eps: float,
    margin: float,
    zero: float = 0,
) -> Array:
    """Whether each entry of `step` is within the share `margin` of its tolerance."""
    if namespace(x, step, cost) is np:
        # Most steps are plainly too long, which a few products show in a fifth of the time.
        moved = x - start
        reach = hessian_diagonal @ (x * x + eps * moved * moved) + abs(cost)
        if hessian_diagonal @ (step * step) > digits(eps) * x.size * reach:
            return np.False_
    return (shortfall(x, step, cost, hessian_diagonal, start, eps, zero) <= margin).all()
