"""The examples, and the code in the README and the manual, run and say what they claim."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.pictures import BLOCK, run_page
from tests.helpers import Z

ROOT = Path(__file__).parent.parent
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return lambda name: runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize(
    "name", ["linear", "mixture", "poisson", "logistic", "gamma", "heckman_latent"]
)
def test_mmd_recovers_the_truth_where_the_mle_does_not(run, name):
    table = run(name)["table"]
    assert np.all(np.abs(table.MMD - table.truth) < Z * table.std_error)
    assert np.any(np.abs(table.MLE - table.truth) > Z * table.std_error)


def test_stars(run):
    assert list(np.flatnonzero(run("stars")["fit"].outliers)) == [10, 19, 29, 33]


def test_heckman_on_mroz(run):
    row = run("heckman")["table"].loc["wage[1]"]
    assert abs(row.MMD - row.MLE) < 2 * row.std_error < 0.05


def test_the_robust_posterior_stays_near_the_clean_one(run):
    found = run("sleepstudy")
    clean = "NUTS, clean data"
    gaps = (
        found["table"].sub(found["table"][clean], axis=0).div(found["spread"][clean], axis=0).abs()
    )
    assert gaps["robust"].drop("sigma").max() < 1.5 and gaps["NUTS"]["mean"] > 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page):
    assert run_page(page)["fit"].converged
