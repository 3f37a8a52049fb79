"""The parts of screening, against closed forms."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.common import linear
from numpyro_mmd._objective.order import ordered
from numpyro_mmd._stages.screening.axes import Scale, valleys
from numpyro_mmd._stages.screening.sweep import scan_of
from tests.unit.problems import line, problem_of

NORMAL = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)


def test_a_normal_columns_deviations_are_its_z_scores():
    values = 5 + 3 * NORMAL[:, None]
    np.testing.assert_allclose(Scale.of(values)(values)[:, 0], NORMAL, atol=0.02)


@pytest.mark.parametrize(
    "values",
    [
        NORMAL,
        np.exp(NORMAL),
        np.round(2 * NORMAL) / 2,
        stats.poisson.ppf(stats.norm.cdf(NORMAL), 1),
    ],
)
def test_laws_with_one_mode_have_no_valley(values):
    assert valleys(Scale.of(values[:, None])(values[:, None])[:, 0]).first == np.inf


@pytest.mark.parametrize("at, low, high", [(4, 2, 3.5), (999, 3.3, 998)])
def test_a_valley_lies_between_the_bulk_and_a_cluster(at, low, high):
    assert low < valleys(np.append(NORMAL, at + 0.4 * NORMAL[5::10])).first < high


@pytest.mark.parametrize("changeable", [True, False])
def test_a_missing_covariate_leaves_the_marginal_law(changeable):
    """y = 1 + x + noise of sd 0.8 is Normal with a variance of 1.64, whatever x is said to be."""
    X, theta = line(2000)[0], np.array([1, 1, np.log(0.8)])
    y = np.random.default_rng(1).normal(X @ theta[:2], 0.8)
    scan = scan_of(problem_of(linear, X, y), theta, np.array([True]), None)
    missing = scan.missing([])
    if not changeable:
        missing = type(missing)(
            scan.problem, scan.covariates._replace(places=None), scan.axes, missing.good
        )
    rows = np.flatnonzero(np.abs(y - 1) < 2)
    found = missing.log_probs(theta, rows, np.ones((len(rows), 1), bool))[:, 0]
    np.testing.assert_allclose(found, stats.norm.logpdf(y[rows], 1, 1.64**0.5), atol=0.12)


def test_the_rows_order_is_the_datas_own():
    X, y = line()
    shuffled = np.random.default_rng(0).permutation(200)
    first = ordered(problem_of(linear, X, y)).data.order
    second = ordered(problem_of(linear, (7 - 1e3 * X)[shuffled, ::-1], 3 * y[shuffled])).data.order
    np.testing.assert_array_equal(shuffled[second], first)
