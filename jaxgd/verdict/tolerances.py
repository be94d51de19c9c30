"""What "close enough" means. Methods and the verdict share it, in NumPy or under a trace.

The size of the Hessian's diagonal makes every measure here independent of the
units of the cost and of each parameter.
"""

import functools

import numpy as np

from jaxgd.inputs.arrays import Array, namespace

# Rounding.
SLACK = 16  # rounding errors of a real cost, in units of one ideal rounding
CLEARLY = 200  # times the noise: a change in the cost that is good to two digits
SCATTER_MARGIN = 8  # times the largest of three roundings, which a later one seldom exceeds
SOLVER_EPS = 1e-7  # stands for eps in a cost that an adaptive solver computes; odeint's is 1.4e-8
WELL_CONDITIONED = 1e8  # times eps: the least eigenvalue at which JᵀJ still gives eight digits

# The second-order model.
OVERSHOOT = 16  # steps; at an inflection as flat as x**15 has, this many still pass it
MODEL_ERROR = 0.5  # the share of its forecast by which a model may miss; an inflection misses all
LEAST_CURVATURE = 1e-3  # of Gauss-Newton's: less than that gives a step too long to mean anything
KRYLOV_RESIDUAL = 1e-5  # the share of the gradient that an iterative step may leave unexplained

# Distances, in tolerances.
NEARBY = 100  # a lower point there shows that this one is no minimum
SOLVER_ROOM = 1000  # three digits, which is what the loosest usual tolerance of a solver leaves
NEARLY = 1e4  # a smooth step this short is worth taking even among kinks
KINK_COST = 1e-3  # the share of a small cost, such as a minimax fit's, that a tolerance may hide
KINK_ZERO = 1e-3  # of the other parameters' tolerance: that of one which lies at zero on a kink

# Probes.
RATIO = 8.0  # between the rungs of a ladder of distances
LADDER = RATIO ** np.arange(-7, 14)  # from a converged distance to one at which nothing is left
FAR = 1e30  # a fall that goes on over this many times its first length has no end
MAX_PROBED = 8  # directions of each doubtful sort; each may take 40 evaluations
FORETOLD = 0.01  # rounding errors do not match the gradient's forecast this well twice in a row
PARABOLIC = 0.2  # how far a rise may be from a parabola's; a quartic's is off by half
LOPSIDED = RATIO**3  # a valley of minima is about as long both ways, and an asymptote is not
OWN_SIZES = 1e3  # the longest natural length, so that a ladder still has rungs at a smaller one
WIDE = 1e-2  # of its size: a parameter that can move this far unnoticed is not determined
SHARE = 1e-4  # of a direction's largest entry: smaller ones are its rounding
CURVE_REACH = 1e-2, 1e-1  # of its size, in float64 and float32: where a fourth power shows
SHORTEST_TAIL, LONGEST_TAIL = 8, 750  # the u at which exp(-u) starts to fade, and underflows
DRIFT = 6  # about 70-fold growth along a flat direction, which chance seldom gives a true valley
GENTLE = 1e-6  # of the cost's scale: an asymptote's floor rises from nothing, another valley's not
BLURRED = 1e-6  # of the cost at the start: if rounding a parameter moves it more, it is singular

# Custom derivative rules, with room for a solver second.
RULE_REACH = 1e-3, 3e-2  # of the parameters' size: where the slope is far above its errors
RULE_SPAN = 1 / 32, 1 / 4  # of that: the stretch over which slope and cost are compared
RULE_ERROR = 5e-3, 5e-2  # the share of the change by which they may differ


def digits(eps: float) -> float:
    """The relative error that counts as converged: six digits, or four in float32."""
    return 1e-6 if eps < 1e-10 else 1e-4


@functools.cache
def tiny(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).tiny)


def square_root(value: Array) -> Array:
    """XLA would leave `value ** 0.5` as a power, which is many times slower."""
    return value**0.5 if isinstance(value, float | np.ndarray) else namespace(value).sqrt(value)


def extent(x: Array, hessian_diagonal: Array) -> Array:
    """The length of `x`, in units in which moving by 1 changes the cost by about 1."""
    return square_root((hessian_diagonal * x * x).sum())


def cost_noise(x: Array, cost: Array, hessian_diagonal: Array, eps: float) -> Array:
    """How far rounding may move the cost: its own last digits, and those of its residuals."""
    residual, size = SLACK * eps * extent(x, hessian_diagonal), abs(cost)
    return SLACK * eps * size + residual * (square_root(2 * size) + residual) + tiny(x.dtype) / eps


def per_unit(hessian_diagonal: Array) -> Array:
    """For each parameter, the move that changes the cost by about 1. 0 without curvature."""
    is_curved = hessian_diagonal > 0
    return is_curved / square_root(hessian_diagonal + ~is_curved)


def unnoticed(length: Array, cost: Array, eps: float) -> Array:
    """The `extent` of a move that the cost could not notice, from a point of that `length`."""
    return square_root(abs(2 * eps * cost)) + eps**0.8 * length


def travelled(x: Array, start: Array, hessian_diagonal: Array) -> Array:
    """How far each entry has come. One that started at zero takes the others' measure."""
    overall = extent(x - start, hessian_diagonal) * per_unit(hessian_diagonal)
    return namespace(x, hessian_diagonal).where(start == 0, overall, abs(x - start))


def shortfall(
    x: Array,
    step: Array,
    cost: Array,
    hessian_diagonal: Array,
    start: Array,
    eps: float,
    zero: Array = 0,
) -> Array:
    """Each entry of the step to the minimum, as a multiple of what counts as converged.

    Where the cost and all parameters go to zero together, only the way travelled gives a scale. An
    entry within the share `zero` of it has arrived. By default that share is below any real
    constant in SI units, since a parameter that starts at 1 may truly end at 1e-34.
    """
    xp, least = namespace(x, step, hessian_diagonal), tiny(x.dtype)
    size, unit, length = abs(x), per_unit(hessian_diagonal), extent(x, hessian_diagonal)
    # The floor fades as a parameter leaves zero, or a large constant in the cost would excuse all.
    floor = unnoticed(length, cost, eps) * unit
    floor = xp.maximum(floor * (floor / (size + floor + least)), 4 * eps * length * unit)
    allowed = xp.maximum(digits(eps) * size, floor)
    vanished = (zero + max(eps**3, least**0.2)) * travelled(x, start, hessian_diagonal)
    allowed = xp.maximum(allowed, 4 * vanished * (size <= vanished))
    return xp.where(step == 0, 0, abs(step) / (allowed + least))


def weakness(
    x: Array, step: Array, cost: Array, hessian_diagonal: Array, start: Array, eps: float
) -> tuple[Array, Array]:
    """Which entries pass only by the floor, and a natural length for each entry.

    Such an entry may be sliding out along a plateau, unless it is all but at zero.
    """
    xp = namespace(x, step, hessian_diagonal)
    floor = unnoticed(extent(x, hessian_diagonal), cost, eps) * per_unit(hessian_diagonal)
    excused = (abs(step) > digits(eps) * abs(x)) | (floor > WIDE * abs(x))
    own = xp.maximum(abs(x), abs(start) + (start == 0))
    reach = xp.maximum(abs(x), xp.minimum(floor, OWN_SIZES * own))
    at_zero = (abs(x + step) <= abs(x) / 2) & (floor < own)
    return excused & ~at_zero, xp.where(reach > 0, reach, own)


def lost_curvature(size: Array, eps: float, is_exact: bool) -> Array:
    """The share of the largest eigenvalue that rounding can give any of a scaled Hessian's."""
    return SLACK * (size**0.5 + 1) * eps ** (1 if is_exact else 0.6)


def most_variance(eps: float) -> float:
    """The largest trace of the inverse of a scaled JᵀJ that leaves it nine digits, or four."""
    return 0.1 / eps**0.5


def balanced(eps: float) -> float:
    """The share of the gradients around a kink that their best average may keep."""
    return min(1e3 * eps**0.8, 1e-3)
