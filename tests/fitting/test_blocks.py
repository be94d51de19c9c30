import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from jaxgd.fitting.blocks import blocks

SIZES = st.integers(1, 3)


@given(st.integers(0, 3), SIZES, SIZES, st.integers(0, 99))
def test_blocks_solve_and_invert_as_the_dense_matrix_does(p, q, groups, seed):
    random, size = np.random.default_rng(seed), p + groups * q
    units, jacobian = 10.0 ** random.uniform(-6, 6, size), np.zeros((groups, 9, size))
    owns = [slice(p + group * q, p + (group + 1) * q) for group in range(groups)]
    for rows, own in zip(jacobian, owns):
        rows[:, :p], rows[:, own] = random.normal(size=(9, p)), random.normal(size=(9, q))
    dense = np.einsum("gni,gnj->ij", jacobian, jacobian)
    matrix, held = dense * np.outer(units, units), random.random(size) < 0.2
    coupling, own = [matrix[own, :p] for own in owns], [matrix[own, own] for own in owns]
    curvature = blocks(matrix[None, :p, :p], np.array([coupling]), np.array([own]))

    inverse, right = np.zeros((size, size)), random.normal(size=size)
    inverse[np.ix_(~held, ~held)] = np.linalg.inv(dense[np.ix_(~held, ~held)])
    solved = curvature.solve((right * units)[None], np.zeros((1, size)), held[None])[0]
    assert solved * units == approx(inverse @ right)
    root = curvature.factored(held, np.finfo(float).eps).root.toarray() * units[:, None]
    assert root @ root.T == approx(inverse)
