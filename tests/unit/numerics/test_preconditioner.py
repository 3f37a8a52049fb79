import numpy as np
import pytest

from numpyro_mmd._numerics.preconditioner import (
    Preconditioner,
    absolute_root,
    compress,
    leverages,
    whiten,
)

ROOTS = np.random.default_rng(0).normal(size=(30, 3))


def whitened(roots, resolution=1e-11):
    return Preconditioner(*(part[0] for part in whiten(roots[None], resolution)))


@pytest.mark.parametrize("units", [np.ones(3), np.array([1e-9, 1, 1e9])])
def test_lengths_are_standard_errors_in_any_units(units):
    preconditioner = whitened(ROOTS * units)
    unit = ROOTS * units @ preconditioner.basis
    np.testing.assert_allclose(unit.T @ unit, np.eye(3), atol=1e-10)
    np.testing.assert_allclose(
        preconditioner.lengths * units, np.diag(np.linalg.inv(ROOTS.T @ ROOTS)) ** 0.5
    )
    assert not preconditioner.undetermined.any()


def test_near_collinearity_is_resolved_only_down_to_the_resolution():
    roots = np.c_[ROOTS[:, :2], ROOTS[:, 1] + 1e-8 * ROOTS[:, 2]]
    unit = roots @ whitened(roots).basis
    np.testing.assert_allclose(unit.T @ unit, np.eye(3), atol=1e-6)
    coarse = whitened(roots, resolution=1e-6)
    assert coarse.undetermined.tolist() == [False, True, True]
    assert coarse.matrix().shape == coarse.compact().basis.shape == (3, 2)


def test_a_singular_member_of_a_stack_leaves_the_others_alone():
    stack = whiten(np.stack([ROOTS, ROOTS * [1, 0, 1]]), 1e-11)
    np.testing.assert_allclose(stack.basis[0], whitened(ROOTS).basis)
    assert stack.undetermined.tolist() == [[False] * 3, [False, True, False]]


def test_fewer_rows_than_parameters():
    assert whitened(ROOTS[:2]).matrix().shape == (3, 2)


@pytest.mark.parametrize("basis", [ROOTS[0], ROOTS[:3]], ids=["diagonal", "dense"])
def test_push_and_pull_are_the_basis_and_its_transpose(basis):
    preconditioner, u = Preconditioner(basis, np.zeros(3, bool)), ROOTS[5]
    matrix = np.diag(basis) if basis.ndim == 1 else basis
    np.testing.assert_allclose(
        [preconditioner.push(u), preconditioner.push_traced(u)], [matrix @ u] * 2
    )
    np.testing.assert_allclose(preconditioner.pull(u), matrix.T @ u)


@pytest.mark.parametrize("roots", [ROOTS, ROOTS[:2], ROOTS[:, [0, 1, 1]]])
def test_compression_keeps_the_information(roots):
    small = compress(roots)
    assert small.shape == (3, 3)
    np.testing.assert_allclose(small.T @ small, roots.T @ roots, atol=1e-9)


@pytest.mark.parametrize(
    "matrix, expected",
    [
        ([[4, 1], [1, 9]], [[4, 1], [1, 9]]),
        ([[-4, 0], [0, 9]], [[4, 0], [0, 9]]),
        ([[1, 2], [2, 1]], [[2, 1], [1, 2]]),
        ([[np.inf, np.nan], [np.nan, 9]], [[0, 0], [0, 9]]),
    ],
)
def test_absolute_root_turns_curvature_upwards(matrix, expected):
    root = absolute_root(np.array(matrix, float))
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-12)


def test_leverages_are_the_hat_matrixs_diagonal():
    found = leverages(ROOTS[None, :, None, None], whitened(ROOTS).basis)
    np.testing.assert_allclose(found[0, :, 0], np.diag(ROOTS @ np.linalg.pinv(ROOTS)))


def test_a_column_whose_square_is_subnormal_is_undetermined():
    roots = np.random.default_rng(0).normal(size=(200, 6, 1)) * [1, 1e-162, 2e-162]
    assert whiten(roots, 1e-11).undetermined[:, 1:].all()
