"""A cost that reads most of its parameters through a design matrix, as regressions do.

While few parameters are nonzero, only their columns need be read, and the Hessian among them is
Xᵀ D X for those columns X. This runs on NumPy, since their number changes from step to step.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.arrays import Array, namespace
from jaxgd.methods.linear import generic
from jaxgd.problem.objective import Objective
from jaxgd.program.penalty import Product, product_of
from jaxgd.program.program import Traced
from jaxgd.program.retrace import fixed_values
from jaxgd.program.traits import traits_of
from jaxgd.runtime.control import is_tracing
from jaxgd.runtime.devices import is_one_cpu

MAX_MATRIX = 2000, 500  # columns, dense and sparse, beyond which products cost less than factors
MAX_OTHERS = 32  # parameters outside the product, such as intercepts: each takes a product more


class Curvature(NamedTuple):
    """A block of the Hessian: its product with a vector, and its matrix if that comes cheap."""

    times: Callable[[Array], Array]
    matrix: Array = None

    @classmethod
    def of(cls, matrix: Array) -> "Curvature":
        xp = namespace(matrix)
        matrix = xp.where(xp.isfinite(matrix), matrix, 0).astype(float)
        return cls(lambda v: matrix @ v, matrix)


class _Outer(NamedTuple):
    """The Hessian of a design's outer function, where that is a diagonal but for a few rows."""

    diagonal: np.ndarray
    rows: np.ndarray  # those of the parameters outside the product


class Design:
    """The cost is `outer` of x and the predictor, which is the sum of x * scales * its column."""

    def __init__(self, outer: Objective, matrix: Any, columns: Array, scales: Array) -> None:
        self.outer, self.matrix, self.columns, self.scales = outer, matrix, columns, scales
        self._others = np.flatnonzero(scales == 0)
        self._entries, self._block = np.zeros(0, int), matrix[:, :0]

    def _block_of(self, entries: np.ndarray) -> Any:
        """The columns of those entries. A step asks for the same ones several times."""
        if entries is not self._entries:
            self._entries, self._block = entries, self.matrix[:, self.columns[entries]]
        return self._block

    def _joined(self, x: np.ndarray) -> np.ndarray:
        entries = self._entries
        if np.count_nonzero(x[entries]) < np.count_nonzero(x):
            entries = np.flatnonzero(x)
        predictor = self._block_of(entries) @ (x[entries] * self.scales[entries])
        return np.concatenate([x, predictor], dtype=self.outer.layout.dtype)

    def value_and_grad(self, x: np.ndarray) -> tuple[Array, Array]:
        cost, slopes = self.outer.value_and_grad(self._joined(x))
        through = (self.matrix.T @ slopes[x.size :].astype(self.scales.dtype))[self.columns]
        return cost, (slopes[: x.size] + through * self.scales).astype(x.dtype)

    def curvature(self, x: np.ndarray, entries: np.ndarray) -> Curvature:
        """The `entries` are in order, and include all that are not zero."""
        block, scales = self._block_of(entries), self.scales[entries]
        outer = None
        if len(entries) <= MAX_MATRIX[not isinstance(block, np.ndarray)]:
            is_constant = self.outer.traits.degree <= 2
            outer = self._constant_hessian if is_constant else self._hessian(self._joined(x))
        if outer is None:
            return Curvature(self._product(x, entries))
        matrix = _weighted_gram(block, outer.diagonal[x.size :])
        matrix *= scales * scales[:, None]
        matrix.reshape(-1)[:: len(entries) + 1] += outer.diagonal[entries]
        rows = outer.rows[:, entries] + (block.T @ outer.rows[:, x.size :].T).T * scales
        for i in np.flatnonzero(scales == 0):
            matrix[i] = matrix[:, i] = rows[np.searchsorted(self._others, entries[i])]
        return Curvature(matrix.dot, matrix)

    def _product(self, x: np.ndarray, entries: np.ndarray) -> Callable[[Array], Array]:
        block, scales = self._block_of(entries), self.scales[entries]
        transposed, outer_times = block.T, self.outer.hessian_times(self._joined(x))

        def times(v: np.ndarray) -> np.ndarray:
            joined = np.zeros(self.outer.layout.size, self.outer.layout.dtype)
            joined[entries], joined[x.size :] = v, block @ (v * scales).astype(scales.dtype)
            image = outer_times(joined)
            return image[entries] + (transposed @ image[x.size :].astype(scales.dtype)) * scales

        return times

    @functools.cached_property
    def _constant_hessian(self) -> _Outer | None:
        return self._hessian(np.zeros(self.outer.layout.size, self.outer.layout.dtype))

    def _hessian(self, joined: np.ndarray) -> _Outer | None:
        """None if the rows are coupled, as in Cox's model, or the columns are."""
        if len(self._others) > MAX_OTHERS:
            return None
        times, inside = self.outer.hessian_times(joined), np.ones_like(joined)
        inside[self._others] = 0
        diagonal, probe = times(inside), generic(inside) * inside
        error = abs(times(probe) - diagonal * probe) * inside
        if not (error <= self.outer.eps**0.6 * abs(diagonal) + np.finfo(joined.dtype).tiny).all():
            return None
        rows = [times(np.eye(1, joined.size, i, joined.dtype)[0]) for i in self._others]
        return _Outer(diagonal, np.reshape(rows, (-1, joined.size)))


def _weighted_gram(block: Any, weights: np.ndarray) -> np.ndarray:
    if not isinstance(block, np.ndarray):
        return (block.T @ block.multiply(weights[:, None])).toarray().astype(float, "C")
    block = block.astype(float, copy=False)
    if weights.min() < 0:
        return block.T @ (block * weights[:, None])
    if weights.min() == weights.max():
        return block.T @ block * weights[0]
    block = block * weights[:, None] ** 0.5  # a product with its own transpose takes half the time
    return block.T @ block


def design_of(objective: Objective) -> Design | None:
    function, layout = objective.function, objective.layout
    if is_tracing() or not is_one_cpu(objective.sharding):
        return None
    if (product := product_of(function.program, len(layout.shapes))) is None:
        return None
    multiples, numbered = objective.evaluate(_operands)
    used = np.flatnonzero(multiples)
    entries = np.rint(numbered[used] / multiples[used]).astype(int) - 1
    is_exact = layout.size * objective.eps < 0.1 and np.isfinite(multiples).all()
    if not (is_exact and len(used) and np.bincount(entries).max() == 1):
        return None
    predictor = function.program.avals[product.op.outputs[0]]
    columns, scales = np.zeros(layout.size, int), np.zeros(layout.size, predictor.dtype)
    columns[entries], scales[entries] = used, multiples[used]
    shapes, dtypes = (*layout.shapes, predictor.shape), (*layout.dtypes, predictor.dtype)
    outer = replace(
        objective,
        function=Traced(function.data, product.outer),
        layout=replace(layout, shapes=shapes, dtypes=dtypes),
        traits=traits_of(product.outer, len(shapes)),
    )
    return Design(outer, _matrix(function, product, len(multiples)), columns, scales)


def _operands(objective: Objective) -> list[Array]:
    """JAX code for the product's vector where the parameters are all 1, and 1, 2, 3..."""
    function, layout = objective.function, objective.layout
    product = product_of(function.program, len(layout.shapes))
    assert product is not None
    points = jnp.ones(layout.size, layout.dtype), jnp.arange(layout.size, dtype=layout.dtype) + 1
    return [product.operand(*layout.leaves(x), *function.data)[0].ravel() for x in points]


def _matrix(function: Traced, product: Product, width: int) -> Any:
    op, side = product.op, product.side
    predictor = function.program.avals[op.outputs[0]]
    if op.name == "sparse_product":
        from scipy import sparse  # slow to import

        by_columns = op.inputs[1 + len(op.inputs) // 2 :][:3]
        parts = tuple(map(fixed_values(function, by_columns).get, by_columns))
        return sparse.csc_array(parts, (predictor.size, width), predictor.dtype)
    (matrix,) = fixed_values(function, [op.inputs[1 - side]]).values()
    (axis,) = op.params["dimension_numbers"][0][1 - side]
    return (matrix if axis else matrix.T).astype(predictor.dtype, copy=False)
