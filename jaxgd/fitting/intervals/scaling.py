"""Refuses a cost whose scale is plainly not that of a summed log-likelihood.

For a true likelihood, the gradients of the rows scatter as much as the Hessian says. A cost that is
c times one has c times that scatter, in units of its own errors.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.arrays import Array
from jaxgd.problem.objective import Objective
from jaxgd.program.jacobian import linearise
from jaxgd.program.program import Op, Program, Traced

MISFIT = 8  # the factor in variance that a somewhat wrong model may explain: errors 2.8 times off
CHANCE = 1e-5  # that sampling alone takes a true likelihood beyond it
FEWEST_ROWS = 4  # beyond the parameters, for their scatter to say anything
PRODUCTS = ("mul", "dot_general", "custom_jvp_call")  # the last is how `xlogy` is traced
MAX_ENTRIES = 2**24  # of the rows' gradients that are held; fewer directions are tried beyond it


class Sum(NamedTuple):
    """An operation that adds up the terms of many rows, and is itself in no other such sum."""

    position: int
    rows: int
    is_divided: bool  # by the number of rows, or twice that
    is_mean: bool  # and by `jnp.mean`, so that it is no accident
    counts: int | None  # the slot of data that multiplies each term, and may be how often it occurs
    is_logged: bool  # as a normalising integral is, whose terms are no observations


def refuse_scaled(objective: Objective, x: np.ndarray, root: np.ndarray) -> None:
    """`root` is that of the inverse Hessian at the minimum `x`."""
    sums = _outer_sums(objective.function.program, len(objective.layout.shapes))
    if not sums or not root.size or not np.isfinite(root).all() or objective.formula is not None:
        return
    most = max(sums, key=lambda one: one.rows)
    rows, rank = most.rows, root.shape[1]
    directions = root.T[: max(MAX_ENTRIES // sum(one.rows for one in sums), 1)].astype(x.dtype)
    weights, about_zero, about_mean = objective.fetch(_scatter, x, directions, sums=sums)
    # A term outside the sum shifts every row's gradient, so each test takes the kinder of the two.
    least, greatest = float(np.median(about_mean)), float(about_zero.max())
    dof = rows - rank
    # Dividing by 2 sigma**2 can look like a mean, by chance, but then the scatter is right.
    is_plausible = not most.is_mean and rows > 3 * MISFIT and 2 * greatest > 1 > least / 2
    if most.is_divided and abs(weights[sums.index(most)]) * rows <= 2.001 and not is_plausible:
        raise InputError(
            f"The cost is a mean over {rows:,} rows, so its curvature would give errors "
            f"{rows**0.5:.3g} times too large. Use jnp.sum; or pass errordef={0.5 / rows:.6g} if "
            "it is a mean negative log-likelihood. For a squared error, use jaxgd.fit, which "
            "estimates the noise."
        )
    if dof < FEWEST_ROWS:
        return
    from scipy import special

    high, low = (special.chdtri(dof, chance) / dof for chance in (CHANCE, 1 - CHANCE))
    if (least > MISFIT * high and not most.is_logged) or greatest < low * dof / rows / MISFIT:
        ratio = least if least > 1 else greatest
        raise InputError(
            f"The gradients of the cost's {rows:,} rows scatter {ratio:.2g} times as much as those "
            "of a negative log-likelihood would, so its curvature would give wrong errors. For a "
            "squared error, use jaxgd.fit, which estimates the noise. If the scale is right, say "
            "so with errordef=0.5, or errordef=1 for a chi-square."
        )


def _outer_sums(program: Program, leaves: int) -> tuple[Sum, ...]:
    varying, wanted, sums = program.downstream(program.inputs[:leaves]), set(program.outputs), []
    makers = {slot: op for op in program.ops for slot in op.outputs}

    def is_mean(op: Op) -> bool:
        """A sum and a division that came of one call."""
        total = makers.get(op.inputs[0]) if op.name == "div" else None
        is_sum = total is not None and total.name == "reduce_sum"
        return total is not None and is_sum and total.source.traceback is op.source.traceback

    for position, op in reversed(list(enumerate(program.ops))):
        if wanted.isdisjoint(op.outputs) or varying.isdisjoint(op.inputs):
            continue
        sizes, maker = [program.avals[slot].size for slot in op.inputs], makers.get(op.inputs[0])
        is_sum = op.name == "reduce_sum" or (op.name == "dot_general" and len(set(sizes)) == 1)
        adds_means = is_sum and maker is not None and is_mean(maker)
        if max(sizes) == 1 or is_mean(op) or (adds_means and sizes[0] <= FEWEST_ROWS):
            wanted.update(op.inputs)
        elif is_sum:
            after, rows = program.downstream(op.outputs), sizes[0]
            later = [other for other in program.ops if after.intersection(other.inputs[:1])]
            divisors = [program.literals.get(o.inputs[1]) for o in later if o.name == "div"]
            is_logged = any(other.name == "log" for other in later)
            is_divided = (rows in divisors or 2 * rows in divisors) and not is_logged
            while maker is not None and maker.name == "neg":
                maker = makers.get(maker.inputs[0])
            product = op if op.name == "dot_general" else maker
            factors = product.inputs if product is not None and product.name in PRODUCTS else ()
            counts = (s for s in factors if s not in varying and program.avals[s].size == rows)
            kind = is_divided, any(map(is_mean, later)), next(counts, None)
            sums.append(Sum(position, rows, *kind, is_logged))
    return tuple(sums)


def _scatter(
    objective: Objective, x: Array, directions: Array, sums: tuple[Sum, ...]
) -> tuple[Array, Array, Array]:
    """The cost's slope in each sum, and the rows' squared slopes along each of `directions`."""
    function, layout = objective.function, objective.layout
    ops = [function.program.ops[one.position] for one in sums]

    def cost(shifts: Array) -> Array:
        def shifted(op: Op, inputs: list[Array]) -> list[Array]:
            results = op(*inputs)
            moves = [shift for shift, total in zip(shifts, ops) if total is op]
            return [results[0] + moves[0].astype(results[0].dtype)] if moves else results

        return function.program.run([*layout.leaves(x), *function.data], shifted)[0]

    def along(slot: int) -> tuple[Array, Array]:
        part = Traced(function.data, replace(function.program, outputs=(slot,)))
        if function.program.avals[slot].dtype.kind != "f":  # whole numbers have no slope
            return part(*layout.leaves(x))[0].ravel(), jnp.zeros(())
        value, columns = linearise(part, layout, x, directions)
        return value.ravel(), jnp.asarray(columns).reshape(len(directions), -1)

    weights = jax.jacfwd(cost)(jnp.zeros(len(sums)))
    by_length: dict[int, Array] = {}
    for weight, op in zip(weights, ops):
        (a, slopes), *other = map(along, op.inputs)
        for b, other_slopes in other:
            slopes = slopes * b + a * other_slopes
        by_length[a.size] = by_length.get(a.size, 0) + weight * slopes
    about_zero = sum((slopes**2).sum(1) for slopes in by_length.values())
    slopes, repeats = by_length[max(by_length)], jnp.ones(())
    if (slot := max(sums, key=lambda one: one.rows).counts) is not None:
        counts = abs(along(slot)[0])
        repeats = jnp.where((counts % 1 == 0).all(), jnp.maximum(counts, 1), 1)
    return weights, about_zero, ((slopes - slopes.mean(1)[:, None]) ** 2 / repeats).sum(1)
