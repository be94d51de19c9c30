"""What "close enough" means. Methods and the verdict share it, in NumPy or under a trace.

The size of the Hessian's diagonal makes every measure here independent of the
units of the cost and of each parameter.
"""

import numpy as np

from jaxgd.inputs.arrays import Array, namespace

SLACK = 16  # rounding errors of a real cost, in units of one ideal rounding


def digits(eps: float) -> float:
    """The relative error that counts as converged: six digits, or four in float32."""
    return 1e-6 if eps < 1e-10 else 1e-4


def extent(x: Array, hessian_diagonal: Array) -> Array:
    """The length of `x`, in units in which moving by 1 changes the cost by about 1."""
    xp = namespace(x, hessian_diagonal)
    return xp.sqrt(xp.sum(hessian_diagonal * x * x))


def cost_noise(x: Array, cost: Array, hessian_diagonal: Array, eps: float) -> Array:
    """How far rounding may move the cost: its own last digits, and those of its residuals."""
    residual = SLACK * eps * extent(x, hessian_diagonal)
    underflow = float(np.finfo(x.dtype).tiny) / eps
    return SLACK * eps * abs(cost) + residual * (abs(2 * cost) ** 0.5 + residual) + underflow


def unnoticed(x: Array, cost: Array, hessian_diagonal: Array, eps: float) -> Array:
    """For each parameter, the change that the cost could not notice. 0 without curvature."""
    return (abs(2 * eps * cost) ** 0.5 + eps**0.8 * extent(x, hessian_diagonal)) * _per_unit(
        hessian_diagonal
    )


def _per_unit(hessian_diagonal: Array) -> Array:
    xp = namespace(hessian_diagonal)
    return xp.where(
        hessian_diagonal > 0, 1 / xp.sqrt(xp.where(hessian_diagonal > 0, hessian_diagonal, 1)), 0
    )


def travelled(x: Array, start: Array, hessian_diagonal: Array) -> Array:
    """How far each entry has come. One that started at zero takes the others' measure."""
    overall = extent(x - start, hessian_diagonal) * _per_unit(hessian_diagonal)
    return namespace(x, hessian_diagonal).where(start == 0, overall, abs(x - start))


def shortfall(
    x: Array,
    step: Array,
    cost: Array,
    hessian_diagonal: Array,
    start: Array,
    eps: float,
    zero: float = 0,
) -> Array:
    """Each entry of the step to the minimum, as a multiple of what counts as converged.

    Where the cost and all parameters go to zero together, only the way travelled gives a scale. An
    entry within the share `zero` of it has arrived. By default that share is below any real
    constant in SI units, since a parameter that starts at 1 may truly end at 1e-34.
    """
    xp = namespace(x, step, hessian_diagonal)
    size, unit = abs(x), _per_unit(hessian_diagonal)
    # The floor fades as a parameter leaves zero, or a large constant in the cost would excuse all.
    floor = unnoticed(x, cost, hessian_diagonal, eps)
    floor = floor * (floor / xp.where(floor > 0, size + floor, 1))
    rounding = 4 * eps * extent(x, hessian_diagonal) * unit
    allowed = xp.maximum(digits(eps) * size, xp.maximum(floor, rounding))
    share = max(zero, eps**3, float(xp.finfo(x.dtype).tiny) ** 0.2)
    vanished = share * travelled(x, start, hessian_diagonal)
    allowed = xp.where(size <= vanished, xp.maximum(allowed, 4 * vanished), allowed)
    return xp.where(step == 0, 0, abs(step) / xp.maximum(allowed, xp.finfo(x.dtype).tiny))


def weakness(
    x: Array, step: Array, cost: Array, hessian_diagonal: Array, eps: float
) -> tuple[Array, Array]:
    """Which entries pass only by the floor yet are not heading for zero, and a length for each.

    Such an entry may be sliding out along a plateau.
    """
    xp, floor = namespace(x, step, hessian_diagonal), unnoticed(x, cost, hessian_diagonal, eps)
    excused = (abs(step) > digits(eps) * abs(x)) | (floor > 1e3 * abs(x))
    reach = xp.maximum(abs(x), floor)
    return excused & (abs(x + step) > abs(x) / 2), xp.where(reach > 0, reach, 1)


def overshoot(gain: Array, noise: Array) -> Array:
    """How many times a step that gains so much must be taken for a rise to stand out clearly."""
    return namespace(gain, noise).maximum(16, (200 * noise / gain) ** 0.5)
