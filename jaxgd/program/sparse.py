"""Products with JAX's own sparse matrices become ours, which are quicker and can be batched."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.inputs.sparse_product import Packed, pack, product
from jaxgd.program.program import Op, Traced
from jaxgd.program.retrace import at_line_of, fixed_values, retraced

PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")


def with_sparse_products(function: Traced) -> Traced:
    """Only for plain matrices that are data, and so can be rearranged once."""
    program = function.program
    ops = [op for op in program.ops if op.name in PRODUCTS]
    if not ops or any(isinstance(array, jax.core.Tracer) for array in function.data):
        return function
    varying = program.downstream(program.inputs[: len(program.inputs) - len(function.data)])
    ops = [op for op in ops if varying.isdisjoint(op.inputs[:-1]) and _is_plain(op, program.avals)]
    known = fixed_values(function, [slot for op in ops for slot in op.inputs[:-1]])
    packed = {op.inputs[:-1]: op for op in ops}
    matrices = {slots: _packed(op, [known[slot] for slot in slots]) for slots, op in packed.items()}
    chosen = {op.outputs for op in ops}

    def apply(op: Op, inputs: list[Any]) -> list[Any]:
        with at_line_of(op):
            if op.outputs not in chosen:
                return op(*inputs)
            ((own,), (other,)), _ = op.params["dimension_numbers"]
            matrix = matrices[op.inputs[:-1]]
            result = product(matrix.T if own == 0 else matrix, jnp.moveaxis(inputs[-1], other, 0))
            return [result.astype(program.avals[op.outputs[0]].dtype)]

    return retraced(function, lambda *inputs: program.run(inputs, apply)) if ops else function


def _is_plain(op: Op, avals: Any) -> bool:
    (own, _), (batch, _) = op.params["dimension_numbers"]
    values, indices = (avals[slot] for slot in op.inputs[:2])
    is_flat = values.ndim == 1 and indices.shape[1:] == ((2,) if len(op.inputs) == 3 else ())
    is_real = avals[op.outputs[0]].dtype.kind == "f"
    is_matrix = len(op.params["lhs_spinfo"].shape) == 2
    return is_flat and is_real and is_matrix and len(own) == 1 and not batch


def _packed(op: Op, arrays: list[np.ndarray]) -> Packed:
    from scipy import sparse  # slow to import

    shape = op.params["lhs_spinfo"].shape
    if len(arrays) == 3:
        return pack(sparse.csr_array(tuple(arrays), shape))
    values, (rows, columns) = arrays[0], arrays[1].T
    if rows.max() >= shape[0] or columns.max() >= shape[1]:  # JAX pads with indices out of range
        real = (rows < shape[0]) & (columns < shape[1])
        values, rows, columns = values[real], rows[real], columns[real]
    return pack(sparse.coo_array((values, (rows, columns)), shape).tocsr())
