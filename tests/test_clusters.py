"""Clustered errors and survey weights."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from benchmarks.analysis import BETA, clustered_data, survey_data, weighted
from benchmarks.common import linear
from numpyro_mmd import MMDWarning, kernels
from tests.helpers import (
    KEY,
    Z,
    assert_recovers,
    fit,
    fit_and_warnings,
    many_set_aside,
    with_intercept,
)

#: Under this kernel the coefficients are those of least squares.
WIDE = {"kernel": kernels.Gaussian(200.0), "contamination": 0.0}


@pytest.fixture(scope="module")
def panel():
    X, y, ids = clustered_data(0)
    return fit(linear, X, y), ids


def test_a_wide_kernel_gives_statsmodels_clustered_errors():
    X, y, ids = clustered_data(0, share=0.0, unequal=True)
    theirs = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": ids})
    ours = fit(linear, X, y, **WIDE).clustered(ids)
    np.testing.assert_allclose(ours.std_errors["beta"], theirs.bse, rtol=0.01)
    np.testing.assert_allclose(ours.covariance().iloc[:3, :3], theirs.cov_params(), atol=2e-4)


def test_a_wide_kernel_gives_statsmodels_weighted_errors():
    X, w, y = survey_data(0, share=0.0)
    theirs = sm.WLS(y, X, w).fit(cov_type="HC2")
    ours = fit(weighted, X, w, y, weighting="sampling", **WIDE)
    np.testing.assert_allclose(ours.params["beta"], theirs.params, atol=1e-3)
    np.testing.assert_allclose(ours.std_errors["beta"], theirs.bse, rtol=0.01)


@pytest.mark.parametrize("estimator", ["tilde", "hat"])
def test_survey_weights_undo_the_selection_in_any_unit(estimator):
    X, w, y = survey_data(0)
    first, second = (
        fit(weighted, X, unit * w, y, weighting="sampling", estimator=estimator)
        for unit in (1, 1e-6)
    )
    assert_recovers(first, beta=BETA)
    pd.testing.assert_frame_equal(first.summary(), second.summary(), rtol=1e-3)
    assert fit(linear, X, y).params["beta"][0] > BETA[0] + Z * first.std_errors["beta"][0]


def test_a_cluster_s_own_effect_does_not_make_it_a_leverage_point():
    """Taken for independent rows, some clusters were set aside in a fifth of these data sets."""
    for seed in range(8):
        assert fit(linear, *clustered_data(seed, unequal=True)[:2]).leverage_weights.all()


@many_set_aside
def test_wrong_covariates_are_still_found_among_clustered_rows():
    X, y, _ = clustered_data(0)
    X[::8, 2] += 10
    assert fit(linear, X, y).leverage_weights[::8].mean() < 0.05


def test_a_heavy_survey_weight_is_not_a_cluster_of_leverage_points():
    """Taken for as many rows as its weight, it got rows set aside in a quarter of clean surveys."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(600), rng.normal(size=(600, 2))])
        w, y = rng.lognormal(0, 1.2, 600), X @ BETA + rng.normal(size=600)
        assert fit(weighted, X, w, y, weighting="sampling").weights.min() > 0


@pytest.mark.parametrize("method", ["normal", "bootstrap", "nuts"])
def test_every_kind_of_draw_allows_for_the_clusters(panel, method):
    plain, ids = panel
    clustered = plain.clustered(ids)
    assert clustered.std_errors["beta"][1] > 2 * plain.std_errors["beta"][1]
    spread = clustered.get_samples(KEY, 400, method, num_warmup=200)["beta"].std(axis=0)
    np.testing.assert_allclose(spread, clustered.std_errors["beta"], rtol=Z / np.sqrt(2 * 300))


def test_labels_of_any_type_give_the_same_errors(panel):
    plain, ids = panel
    wanted = plain.clustered(ids).summary()
    for labels in (pd.Categorical(ids), [f"s{i}" for i in ids], pd.DataFrame({"id": 0.5 - ids})):
        pd.testing.assert_frame_equal(plain.clustered(labels).summary(), wanted)


def test_tests_and_intervals_agree_and_are_wider_than_normal(panel):
    clustered = panel[0].clustered(panel[1])
    row = clustered.summary().loc["beta[1]"]
    assert 2.0 < (row.upper - row.estimate) / row.std_error < 2.4
    assert clustered.test(lambda p: p["beta"][1] - row.upper).pvalue == pytest.approx(0.05, 1e-4)
    assert "40 clusters" in repr(clustered)


def test_bad_labels_are_named(panel):
    plain, ids = panel
    with pytest.raises(ValueError, match=r"one label for each row.*\(600,\); got \(599,\)"):
        plain.clustered(ids[1:])
    with pytest.raises(ValueError, match="missing in row 7"):
        plain.clustered(np.where(np.arange(600) == 7, np.nan, ids))
    with pytest.raises(ValueError, match="too few clusters: 3"):
        plain.clustered(ids % 3)
    with pytest.warns(MMDWarning, match="only 10 clusters"):
        plain.clustered(ids % 10)
    with pytest.raises(ValueError, match="independent"):
        plain.clustered(ids).model  # noqa: B018


def test_a_coefficient_of_one_cluster_alone_is_pointed_out():
    X, y, ids = clustered_data(0)
    X[:, 1] = ids == 0
    with pytest.warns(MMDWarning, match=r"errors of beta\[1\] are too small"):
        fit(linear, X, y).clustered(ids)


def test_two_ways_combine_as_cameron_gelbach_and_miller_say():
    rng = np.random.default_rng(0)
    firm, year = rng.integers(40, size=1000), rng.integers(25, size=1000)
    X = with_intercept(rng.normal(size=40)[firm] + rng.normal(size=25)[year])
    y = X @ [1, 2] + rng.normal(size=40)[firm] + rng.normal(size=25)[year] + rng.normal(size=1000)
    result = fit(linear, X, y)
    both = result.clustered(firm, year)
    parts = [result.clustered(ids).covariance() for ids in (firm, year, 25 * firm + year)]
    np.testing.assert_allclose(both.covariance(), parts[0] + parts[1] - parts[2], atol=1e-9)
    theirs = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": np.c_[firm, year]})
    np.testing.assert_allclose(both.std_errors["beta"], theirs.bse, rtol=0.2)
    assert "40 × 25 clusters" in str(both)
    with pytest.raises(ValueError, match="two-way clusters leave none"):
        both.get_samples(KEY, 10, "bootstrap")


def test_a_joint_test_keeps_its_level_with_few_treated_clusters():
    ids, rejected = np.arange(400) // 10, 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X = np.c_[np.ones(400), ids < 3, rng.normal(size=400)]
        y = rng.normal(size=40)[ids] + rng.normal(size=400)
        result = fit_and_warnings(linear, X, y, adaptive=False)[0].clustered(ids)
        rejected += result.test(lambda p: p["beta"][1:]).pvalue < 0.05
    # A binomial's 99% range. The mean of the two degrees of freedom gives 26.
    assert 3 <= rejected <= 18
