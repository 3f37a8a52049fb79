"""The examples, and the code in the README and the manual, run and say what they claim."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.examples import errors, run
from benchmarks.pictures import BLOCK, run_page
from tests.helpers import Z, many_set_aside

ROOT = Path(__file__).parent.parent
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("name", ["linear", "mixture"])  # benchmarks/examples.py runs them all.
@many_set_aside
def test_mmd_recovers_the_truth_where_the_mle_does_not(name):
    worst = errors(name)
    assert worst.MMD < Z < worst.MLE


def test_stars():
    assert list(np.flatnonzero(run("stars")["fit"].outliers)) == [10, 19, 29, 33]


def test_heckman_on_mroz():
    row = run("heckman")["table"].loc["wage[1]"]
    assert abs(row.MMD - row.MLE) < 2 * row.std_error < 0.05


def test_the_robust_posterior_stays_near_the_clean_one():
    found = run("sleepstudy")
    clean = "NUTS, clean data"
    gaps = (
        found["table"].sub(found["table"][clean], axis=0).div(found["spread"][clean], axis=0).abs()
    )
    assert gaps["robust"].drop("sigma").max() < 1.5 and gaps["NUTS"]["mean"] > 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page):
    assert run_page(page)["fit"].converged
