import numpy as np
import pytest

from benchmarks.common import linear
from numpyro_mmd._covariance.sandwich import leverage_correction
from numpyro_mmd._objective.problem import InformationFactors
from tests.helpers import fit
from tests.unit.problems import line

ALONE = np.arange(200) == 0


def correction(X, weights, chunks=1):
    """On the parameters' scale, for a linear model of unit variance."""
    basis = np.linalg.inv(np.linalg.cholesky(X.T * weights @ X)).T
    by_row = [
        InformationFactors(rows, weights[rows, None], X[rows, None, None])
        for rows in np.array_split(np.arange(len(X)), chunks)
    ]
    return basis @ leverage_correction(by_row, basis, np.ones((len(X), 1))) @ basis.T


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_correction_makes_up_the_expected_shortfall_of_squared_residuals(chunks):
    X = np.random.default_rng(0).standard_t(2, (20, 3)) * [1e-3, 1, 1e3]
    gain = np.linalg.pinv(X)
    uncorrected = gain * np.diag(np.eye(20) - X @ gain) @ gain.T
    found = uncorrected + correction(X, np.ones(20), chunks)
    np.testing.assert_allclose(found, np.linalg.inv(X.T @ X))


def test_a_weight_counts_as_repeated_rows():
    X, counts = line(12)[0], np.arange(12) % 3
    repeated = correction(X.repeat(counts, 0), np.ones(counts.sum()))
    np.testing.assert_allclose(correction(X, 1.0 * counts), repeated)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_parameter_that_one_row_determines_has_that_rows_error(unit):
    X, y = line()
    result = fit(linear, np.c_[X[:, 0], ALONE], unit * (y - 2 * X[:, 1]))
    assert result.std_errors["beta"][1] == pytest.approx(result.params["sigma"], rel=0.02)
