"""What a cost gets in place of one of SciPy's sparse matrices, which JAX cannot trace."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputTypeError, NotFiniteError
from jaxgd.inputs.arrays import Array, first_not_finite, to_array
from jaxgd.inputs.labelled import NotTraceable
from jaxgd.inputs.sparse_product import Packed, pack, product


def is_sparse(value: Any) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(value)


class Sparse:
    """Products with the parameters are traced. SciPy does all that involves only data."""

    __array_ufunc__ = None  # so that NumPy leaves `vector @ matrix` to the matrix

    def __init__(self, matrix: Any, name: str, transpose_of: "Sparse | None" = None) -> None:
        self.matrix, self._name, self._transpose_of = matrix, name, transpose_of

    @functools.cached_property
    def _packed(self) -> Packed:
        if self._transpose_of is not None:
            return self._transpose_of._packed.T
        if self.matrix.ndim != 2:
            raise InputTypeError(f"{self._name} is a sparse vector. Pass its .toarray().")
        matrix = self.matrix if self.matrix.format in ("csr", "csc") else self.matrix.tocsr()
        if first_not_finite(to_array(matrix.data, self._name)) is not None:
            entries = matrix.tocoo()
            row = entries.row[np.isfinite(entries.data).argmin()]
            raise NotFiniteError(f"{self._name} has a NaN or an infinity in row {row}.")
        return pack(matrix)

    @property
    def T(self) -> "Sparse":
        return Sparse(self.matrix.T, self._name, self)

    def dot(self, other: Any) -> Any:
        return self @ other

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, jax.Array):
            return product(self._packed, jnp.asarray(other))
        return self._by_scipy(operator.matmul, self, other)

    def __rmatmul__(self, other: Any) -> Any:
        if isinstance(other, jax.Array):
            return product(self._packed.T, jnp.asarray(other).T).T
        return self._by_scipy(operator.matmul, other, self)

    def __mul__(self, other: Any) -> Any:
        return (
            self @ other if self._multiplies(other) else self._by_scipy(operator.mul, self, other)
        )

    def __rmul__(self, other: Any) -> Any:
        return (
            other @ self if self._multiplies(other) else self._by_scipy(operator.mul, other, self)
        )

    def _multiplies(self, other: Any) -> bool:
        """In SciPy's older classes, such as `csr_matrix`, `*` is the matrix product."""
        is_older = sys.modules["scipy.sparse"].isspmatrix(self.matrix)
        return is_older and isinstance(other, jax.Array) and other.ndim > 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.matrix, name)
        return functools.partial(self._by_scipy, found) if callable(found) else found

    def _by_scipy(self, function: Callable[..., Any], *operands: Any, **options: Any) -> Array:
        if any(isinstance(operand, jax.core.Tracer) for operand in jax.tree.leaves(operands)):
            raise NotTraceable(
                f"{self._name} is sparse, and can meet the parameters only in a product, such as "
                f"{self._name} @ w or w @ {self._name}.T."
            )
        result = function(*(o.matrix if type(o) is Sparse else o for o in operands), **options)
        return Sparse(result, self._name) if is_sparse(result) else result


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *other: self._by_scipy(function, self, *other)


for _name in ("add", "sub", "truediv", "pow", "neg", "abs", "getitem", "lt", "gt", "ne"):
    setattr(Sparse, f"__{_name}__", _operator(getattr(operator, _name)))
