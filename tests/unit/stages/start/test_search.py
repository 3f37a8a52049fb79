import numpy as np
import pytest

from benchmarks.common import linear
from numpyro_mmd._stages import start
from tests.unit.problems import TRUTH, context_with, errors_from, least_squares, line, problem_of


@pytest.mark.parametrize("n, spoilt", [(200, 20), (200, 80), (3000, 900)])
def test_the_start_is_the_fit_of_the_clean_rows(n, spoilt):
    X, y = line(n, spoilt)
    theta = start.search(problem_of(linear, X, y), context_with())
    plausible = np.abs(y - X @ theta[:2]) < 3 * np.exp(theta[2])
    assert not plausible[:spoilt].any() and plausible[spoilt:].mean() > 0.95
    # It sees at most 512 rows, and its errors are larger to match.
    limit = 0.5 if n <= 512 else 4 * np.sqrt(n / 512)
    clean = X[plausible], y[plausible]
    assert errors_from(theta, *clean) < limit < errors_from(least_squares(X, y)[0], *clean)


def test_given_values_are_the_start_of_a_fixed_objective():
    context = context_with(adaptive=False, init_params={"beta": [1.0, 2.0], "sigma": 0.5})
    np.testing.assert_allclose(start.search(problem_of(linear, *line()), context), TRUTH)
