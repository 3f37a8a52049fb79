"""What release 453f1b2 found and saved, for every kind of model."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks import kinds, recorded
from numpyro_mmd import load

STORED = Path(__file__).parent / "stored"
RECORD = json.loads(recorded.RECORD.read_text())
SAVED = json.loads((STORED / "format_2.json").read_text())


@pytest.fixture(scope="module")
def cases():
    return kinds.cases()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(STORED / "format_2.tar.xz") as archive:
        archive.extractall(path := tmp_path_factory.mktemp("format_2"), filter="data")
    return path


@pytest.mark.parametrize("name", RECORD)
def test_a_default_fit_is_the_recorded_one(cases, name):
    gaps = recorded.gaps(recorded.results(cases[name].fit()), RECORD[name])
    assert gaps["move, in standard errors"] < recorded.MOVE
    assert gaps["change in the errors"] < recorded.CHANGE
    assert gaps["same checks"] and not gaps["other flags"]


@pytest.mark.filterwarnings("ignore::numpyro_mmd.MMDWarning")
@pytest.mark.parametrize("name", SAVED)
def test_a_file_of_format_2_opens_whole(cases, folder, name):
    result, facts = load(folder / f"{name}.nc", cases[name].model), SAVED[name]
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(result.summary()[column], facts[column], rtol=1e-6)
    fitted = result.fitted
    fitted = np.asarray(next(iter(fitted.values())) if isinstance(fitted, dict) else fitted, float)
    np.testing.assert_allclose(fitted[:5].ravel(), facts["fitted"], rtol=1e-6)
    if "clustered" in facts:
        errors = result.clustered(np.arange(len(fitted)) % 20).summary().std_error
        np.testing.assert_allclose(errors, facts["clustered"], rtol=1e-3)
