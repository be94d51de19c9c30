import numpy as np
import pytest
from pytest import approx

from jaxgd.methods.linear import cholesky


@pytest.mark.parametrize("size", [1, 5, 33, 128, 129, 301])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_cholesky_solves_for_a_vector_or_a_matrix_at_any_size(size, columns):
    random = np.random.default_rng(size)
    root, b = random.normal(size=(size, 2 * size)), random.normal(size=(size, *columns))
    solve, is_definite = cholesky(root @ root.T)
    assert is_definite
    assert solve(b) == approx(np.linalg.solve(root @ root.T, b), rel=1e-9)
    assert not cholesky(-root @ root.T)[1]
