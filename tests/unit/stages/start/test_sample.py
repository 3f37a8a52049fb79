from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.common import linear
from numpyro_mmd._stages.start.sample import draw_sample, with_rare_rows, with_reference
from tests.unit.problems import TRUTH, line, problem_of


def drawn(problem, enough):
    return draw_sample(problem, enough)


@pytest.mark.parametrize("enough", [100, 512])
def test_a_sample_stands_for_all_the_rows(enough):
    sample = drawn(problem_of(linear, *line()), enough)
    assert len(np.unique(sample.rows)) == len(sample.rows) == min(enough, 200)
    assert sample.weights.sum() == pytest.approx(200)
    assert sample.complete == (enough >= 200)
    assert np.any(np.diff(sample.rows) < 0)


def test_rows_are_drawn_in_proportion_to_their_frequency_and_never_if_masked():
    problem, rows = problem_of(linear, *line()), np.arange(200)[:, None]
    data = replace(problem.data, frequency=np.where(rows < 20, 9.0, 1), active=rows < 150)
    sample = drawn(replace(problem, data=data), 512)
    np.testing.assert_array_equal(np.bincount(sample.rows, minlength=200), data.counts[:, 0])
    np.testing.assert_allclose(sample.weights, 1)


def test_the_reference_is_the_base_fits_entropy():
    problem = problem_of(linear, *line())
    sample = with_reference(problem, drawn(problem, 100), TRUTH)
    np.testing.assert_allclose(sample.reference, np.full((100, 1), stats.norm(0, 0.5).entropy()))


def test_the_rows_of_a_rare_level_are_added():
    X, y = line(1000)
    problem, rng = problem_of(linear, X, y), np.random.default_rng(0)
    sample = drawn(problem, 512)
    assert with_rare_rows(problem, sample, TRUTH, rng) is None
    rare = np.setdiff1d(np.arange(1000), sample.rows)[:3]
    level = np.isin(np.arange(1000), rare)
    problem = problem_of(linear, np.c_[X[:, 0], level], y - 2 * X[:, 1] + 2 * level)
    larger = with_rare_rows(problem, sample, TRUTH, rng)
    assert sorted(larger.rows) == sorted([*sample.rows, *rare])
    np.testing.assert_array_equal(larger.weights[np.isin(larger.rows, rare)], 1)
