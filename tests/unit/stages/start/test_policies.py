import numpy as np
import pytest
from scipy import stats

from benchmarks.common import gamma, linear, logistic, poisson
from numpyro_mmd._objective.likelihood import RowLikelihood
from numpyro_mmd._stages.start.policies import Capped, SEstimate, Trimmed, damping, policy_of
from numpyro_mmd._stages.start.sample import Sample
from tests.unit.problems import line, problem_of

CLEAN = stats.norm.ppf((np.arange(100) + 0.5) / 100)
SPOILT = np.r_[np.full(30, 20.0), stats.norm.ppf((np.arange(70) + 0.5) / 70)]
SAMPLE = Sample(np.arange(100), np.ones((100, 1)), np.full((100, 1), stats.norm.entropy()))
every_policy = pytest.mark.parametrize("kind", [Capped, Trimmed, SEstimate])


@pytest.fixture
def problem():
    return problem_of(linear, *line())


def view_of(y, *laws):
    """Of Normal candidates, each given by its mean and standard deviation."""
    log_prob = np.array([stats.norm(*law).logpdf(y) for law in laws])[..., None]
    entropy = np.array([np.full(len(y), stats.norm(*law).entropy()) for law in laws])[..., None]
    return RowLikelihood(log_prob, -log_prob - entropy, entropy)


def no_leverage(weights):
    return np.zeros(weights.shape)


@pytest.mark.parametrize(
    "model, kind", [(linear, SEstimate), (gamma, Trimmed), (poisson, Capped), (logistic, Capped)]
)
def test_each_kind_of_response_gets_its_policy(model, kind):
    assert type(policy_of(problem_of(model, line()[0], np.ones(200)))) is kind


def test_damping_bounds_each_rows_pull_but_gives_up_none():
    excess_nll = np.array([-0.5, 0, 1, 2, 2, 20, 2e9]).reshape(1, -1, 1)
    np.testing.assert_allclose(damping(excess_nll, np.ones((7, 1))).ravel(), [1] * 5 + [0.1, 1e-9])


def test_damping_keeps_half_of_the_rows_whole_under_a_poor_fit():
    assert np.sum(damping(view_of(CLEAN, (1e3, 1)).excess_nll, SAMPLE.weights) == 1) == 50


@every_policy
def test_concentration_drops_the_outliers_and_keeps_a_majority(problem, kind):
    weights = kind(problem).concentrated(view_of(SPOILT, (0, 1)), SAMPLE, no_leverage).ravel()
    assert not weights[:30].any() and np.count_nonzero(weights) > 50


def test_only_a_continuous_response_loses_plausible_rows(problem):
    by_row = view_of(np.linspace(-1, 2, 100), (0, 1))
    assert Capped(problem).concentrated(by_row, SAMPLE, no_leverage).sum() == 100
    assert Trimmed(problem).concentrated(by_row, SAMPLE, no_leverage).sum() == (100 + 2 + 1) // 2


@every_policy
def test_the_robust_fit_beats_the_likelihoods(problem, kind):
    policy, by_row = kind(problem), view_of(SPOILT, (0, 1), (SPOILT.mean(), SPOILT.std()))
    sample = SAMPLE._replace(reference=by_row.entropy[1])
    assert by_row.log_prob.sum(axis=(1, 2)).argmax() == 1
    assert policy.rank(by_row, sample).argmin() == policy.winner(by_row, sample) == 0


@pytest.mark.parametrize("kind", [Capped, Trimmed])
def test_the_plain_fit_wins_unless_trimming_clearly_pays(problem, kind):
    assert kind(problem).winner(view_of(CLEAN, (0, 1), (0.05, 1)), SAMPLE) == -1


@every_policy
def test_every_plausible_row_is_readmitted(problem, kind):
    weights = kind(problem).readmitted(view_of(SPOILT, (0, 1)), SAMPLE, no_leverage)
    np.testing.assert_array_equal(weights.ravel(), np.arange(100) >= 30)


def test_a_row_that_is_hard_to_predict_is_readmitted_in_part(problem):
    policy, by_row = Capped(problem), view_of(np.r_[4, CLEAN[1:]], (0, 1))
    assert policy.readmitted(by_row, SAMPLE, no_leverage)[0, 0, 0] == 0
    assert policy.readmitted(by_row, SAMPLE, np.ones_like)[0, 0, 0] == pytest.approx((3 / 4) ** 2)


def test_the_first_readmission_allows_for_a_scale_fitted_to_the_better_half(problem):
    policy, by_row = SEstimate(problem), view_of(CLEAN, (0, 0.4))
    assert policy.first_readmitted(by_row, SAMPLE, no_leverage).sum() == 100
    assert policy.readmitted(by_row, SAMPLE, no_leverage).sum() < 85
