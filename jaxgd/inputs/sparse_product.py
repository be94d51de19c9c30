"""The product of a fixed sparse matrix with a dense one, as a JAX primitive.

Its transpose is the same product on the matrix by columns, so neither direction has to scatter.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxgd.inputs.arrays import Array

NAME = "sparse_product"
PIECE = 8  # nonzeros summed in one unrolled stretch; a longer one is no quicker, and pads more


class Rows(NamedTuple):
    """A matrix in compressed sparse rows, with each row cut into pieces of at most `PIECE`."""

    values: Array
    columns: Array
    starts: Array
    piece_starts: Array
    piece_rows: Array


class Packed(NamedTuple):
    by_rows: Rows
    by_columns: Rows
    longest: tuple[int, int]  # the most nonzeros in a row, and in a column

    @property
    def T(self) -> "Packed":
        return Packed(self.by_columns, self.by_rows, self.longest[::-1])


def pack(matrix: Any) -> Packed:
    """From any of SciPy's sparse matrices."""
    both = matrix.tocsr(), matrix.tocsc()
    longest = [int(np.diff(form.indptr).max(initial=0)) for form in both]
    return Packed(_in_pieces(both[0]), _in_pieces(both[1]), (longest[0], longest[1]))


def _in_pieces(matrix: Any) -> Rows:
    index = np.int32 if max(matrix.nnz + PIECE, *matrix.shape) < 2**31 else np.int64
    starts = np.asarray(matrix.indptr, index)
    counts = -(-np.diff(starts) // PIECE)
    rows: Array = np.repeat(np.arange(len(counts), dtype=index), counts)
    within = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    piece_starts = np.append(starts[rows] + PIECE * within, starts[-1]).astype(index)
    if not matrix.nnz:  # an empty array cannot be indexed, even under a mask
        return Rows(np.zeros(1, matrix.dtype), np.zeros(1, index), starts, piece_starts, rows)
    return Rows(matrix.data, np.asarray(matrix.indices, index), starts, piece_starts, rows)


def product(matrix: Packed, dense: Array) -> Array:
    """`matrix @ dense`, over the first axis of `dense`."""
    if np.shape(dense)[:1] != (columns := len(matrix.by_columns.starts) - 1,):
        shape = len(matrix.by_rows.starts) - 1, columns
        raise TypeError(f"Incompatible shapes for a product: sparse {shape}, {np.shape(dense)}.")
    dtype = jnp.promote_types(jnp.result_type(dense), jnp.float32)
    if matrix.by_rows.values.dtype.kind == "f":
        dtype = jnp.result_type(matrix.by_rows.values.dtype, dtype)
    parts = *matrix.by_rows, *matrix.by_columns
    return _primitive.bind(jnp.astype(dense, dtype), *parts, longest=matrix.longest)


def product_of_rows(rows: Array, dense: Array, *parts: Array, longest: tuple[int, int]) -> Array:
    """Those `rows` of the primitive's result, each padded to the length of the longest."""
    matrix = Rows(*parts[: len(Rows._fields)])
    first, end = _at(matrix.starts, rows), _at(matrix.starts, rows + 1)
    positions = first[:, None] + np.arange(longest[0], dtype=first.dtype)
    return _terms(matrix, dense, positions, end[:, None]).sum(1)


def _at(array: Array, indices: Array) -> Array:
    return jnp.asarray(array).at[indices].get(mode="clip", wrap_negative_indices=False)


def _terms(matrix: Rows, dense: Array, positions: Array, ends: Array) -> Array:
    spread = (..., *[None] * (dense.ndim - 1))
    values = _at(matrix.values, positions).astype(dense.dtype)[spread]
    terms = values * _at(dense, _at(matrix.columns, positions))
    return jnp.where((positions < ends)[spread], terms, 0)


def _compiled(dense: Array, *parts: Array, longest: tuple[int, int]) -> Array:
    matrix = Rows(*parts[: len(Rows._fields)])
    # Or XLA would lift the reading of the matrix out of a line search, and store it all again.
    dense, starts = jax.lax.optimization_barrier((dense, matrix.piece_starts))
    first, end = starts[:-1], starts[1:]
    total = jnp.zeros((len(matrix.starts) - 1, *dense.shape[1:]), dense.dtype)
    pieces = sum(_terms(matrix, dense, first + i, end) for i in range(min(PIECE, longest[0])))
    return total.at[matrix.piece_rows].add(
        pieces, indices_are_sorted=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _in_numpy(dense: Array, *parts: Array, longest: tuple[int, int]) -> np.ndarray:
    from scipy import sparse  # slow to import

    values, columns, starts = map(np.asarray, parts[:3])
    matrix = sparse.csr_array((values, columns, starts), (len(starts) - 1, len(dense)))
    result = matrix @ np.reshape(dense, (len(dense), -1))
    return result.reshape(-1, *dense.shape[1:]).astype(dense.dtype, copy=False)


def _tangent(tangent: Array, _: Array, *parts: Array, longest: tuple[int, int]) -> Array:
    return _primitive.bind(tangent, *parts, longest=longest)


def _transposed(cotangent: Array, _: Any, *parts: Array, longest: tuple[int, int]) -> list[Any]:
    half = len(Rows._fields)
    cotangent, swapped = ad.instantiate_zeros(cotangent), (*parts[half:], *parts[:half])
    return [_primitive.bind(cotangent, *swapped, longest=longest[::-1]), *[None] * len(parts)]


def _batched(operands: Any, axes: Any, longest: tuple[int, int]) -> tuple[Array, int]:
    dense = jnp.moveaxis(operands[0], axes[0], -1)
    return _primitive.bind(dense, *operands[1:], longest=longest), dense.ndim - 1


_primitive: Any = core.Primitive(NAME)
_primitive.in_numpy = _in_numpy
_primitive.def_impl(jax.jit(_compiled, static_argnames="longest"))
_primitive.def_abstract_eval(
    lambda dense, *parts, longest: dense.update(
        shape=(parts[2].shape[0] - 1, *dense.shape[1:]), weak_type=False
    )
)
mlir.register_lowering(_primitive, mlir.lower_fun(_compiled, multiple_results=False))
ad.defjvp(_primitive, _tangent, *[None] * 2 * len(Rows._fields))
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
