"""The compiled part of `fit_many`: the plain case of a fit, vmapped."""

from typing import NamedTuple

import jax
from jax import lax

from jaxgd.fitting.plain import attempt
from jaxgd.fitting.statistics import sum_of_squares, total_squares
from jaxgd.problem.arrays import Array
from jaxgd.problem.devices import Home, split_batch
from jaxgd.problem.least_squares import LeastSquares


class Outcome(NamedTuple):
    x: Array
    chi_square: Array
    inverse: Array  # of JᵀJ, over the entries that no bound holds
    total: Array
    steps: Array
    done: Array
    plain: Array


def fit_groups(
    objective: LeastSquares,
    own: dict[int, Array],
    starts: Array,
    limits: Array,
    weighted: bool,
    over: Home,
) -> Outcome:
    """`own` holds each fit's arrays by their position in the data. Leading axes: group, fit.

    A group steps until its slowest fit is done, so groups are small and are taken one by one.
    """

    def groups(objective: LeastSquares, batch: tuple[Array, ...]) -> Outcome:
        def one(own: dict[int, Array], start: Array, limit: Array) -> Outcome:
            return _fit_one(objective.with_data(own), start, limit, weighted)

        return lax.map(lambda group: jax.vmap(one)(*group), batch)

    return split_batch(groups, over)(objective, (own, starts, limits))


def _fit_one(objective: LeastSquares, start: Array, limit: Array, weighted: bool) -> Outcome:
    x, cost, _, unit, inverse, steps, done, plain = attempt(objective, start, limit)
    # Squares of float32 values leave its range in units that are not at all extreme.
    y, weight = (objective.function.data[i].ravel().astype(float) for i in (0, int(weighted)))
    total, unit = total_squares(y, weight if weighted else None), unit.astype(float)
    chi_square = 2 * cost if cost.dtype == y.dtype else sum_of_squares(objective.residuals(x))
    return Outcome(x, chi_square, inverse * unit[:, None] * unit, total, steps, done, plain)
