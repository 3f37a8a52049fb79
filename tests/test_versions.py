"""CI runs these, and test_arviz.py, under the lowest declared versions and the newest too."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS

from numpyro_mmd import load, regress, robust
from numpyro_mmd._fit.checks import NAMES
from tests.formulas.helpers import people
from tests.helpers import KEY, assert_recovers, assert_same, fit, line
from tests.stored.models import MODELS

X, Y = line()


def test_the_package_imports_after_arviz():
    """ArviZ 1.3 loads NumPyro lazily, which leaves `numpyro.distributions` without its modules."""
    code = "import arviz, numpyro_mmd, numpyro; numpyro.distributions.distribution.Unit"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nuts_and_fits_in_turn_on_a_model_that_closes_over_an_array():
    code, slopes = np.arange(200) % 2, dist.Normal(0, 9).expand([1])

    def model(frame, y=None):
        a = numpyro.sample("a", dist.Normal(0, 10).expand([2]))
        mean = a[code] + ((frame - frame.mean()) @ numpyro.sample("b", slopes))
        numpyro.sample("y", dist.Normal(mean + shift, 0.5), obs=y)

    shift, frame = np.full(200, X.mean() * 2), pd.DataFrame({"x": X})
    result = fit(model, frame, Y)
    assert_recovers(result, a=[1, 1], b=[2])
    assert result.predict(KEY, frame, num_samples=2)["y"].shape == (2, 200)
    assert_same(result, fit(model, frame, Y, optim=optax.lbfgs()), within=0.1)


def test_plain_and_robust_nuts_share_an_array():
    def model(y):
        numpyro.sample("y", dist.Normal(1 + numpyro.sample("b", dist.Normal(0, 9)) * X), obs=y)

    alive = [MCMC(NUTS(m), num_warmup=99, num_samples=99) for m in (model, robust(model), model)]
    for mcmc in alive:
        mcmc.run(KEY, Y + 20 * (X > 1.5))
    plain, resistant, again = (mcmc.get_samples()["b"].mean() for mcmc in alive)
    assert abs(resistant - 2) < 0.3 < abs(plain - 2) and again == plain


@pytest.mark.parametrize("groups", ["", " + (1 | school)"])
def test_a_formula_from_fit_to_file_raises_no_warning(groups, tmp_path):
    frame, formula = people(), f"np.log(nested + 5) ~ x + bs(age, df=4) + site + I(a + b){groups}"
    frame.loc[:4, "age"], frame.loc[9, "site"] = -999, None
    result = regress(formula, frame)
    assert result.outliers[:5].all() and result.versus_mle()["shift"]["x"] < 2
    assert result.marginal_effects().estimate["x"] == pytest.approx(result.params["beta"][1])
    result.save(tmp_path / "fit.nc")
    new = load(tmp_path / "fit.nc", formula).expected(frame[10:].astype(str))
    pd.testing.assert_series_equal(new, result.fitted.loc[10:])
    assert "x" in result.to_arviz(num_samples=5).posterior["beta_dim_0"]


@pytest.mark.parametrize("name", MODELS)
def test_files_of_format_1_open_with_their_numbers_and_save_again(name, tmp_path):
    stored = Path(__file__).parent / "stored"
    expected = json.loads((stored / "format_1.json").read_text())[name]
    table = pd.DataFrame(expected["summary"], expected["labels"])
    first = load(stored / f"format_1_{name}.nc", MODELS[name])
    first.save(tmp_path / "again.nc")
    second = load(tmp_path / "again.nc", MODELS[name])
    # The wide file holds no errors. They are found anew, by differences over a thousandth of one.
    slack = {"atol": 2e-4 * table.std_error.median()} if name == "wide" else {}
    for result in (first, second):
        checks = result._record.estimate.checks
        assert [check[:2] for check in checks[: len(NAMES)]] == [(n, "skipped") for n in NAMES]
        assert [c.detail for c in checks if c.status == "failed"] == expected["warnings"]
        np.testing.assert_allclose(result.summary().estimate, table.estimate, rtol=1e-5)
        pd.testing.assert_frame_equal(
            result.summary(), table, check_names=False, rtol=1e-5, **slack
        )
        np.testing.assert_allclose(result.weights, expected["weights"], rtol=1e-7)
        assert np.flatnonzero(result.outliers).tolist() == expected["outliers"]
        assert result.contamination == pytest.approx(expected["contamination"])
        assert result.converged == expected["converged"]
    assert repr(first) == repr(second)
    assert "beta" in az.from_netcdf(tmp_path / "again.nc").posterior


def test_a_stored_file_of_format_2_opens_with_its_numbers():
    """It is format_1_flat.nc, saved again."""
    stored = Path(__file__).parent / "stored"
    first, second = (load(stored / f"format_{k}_flat.nc", MODELS["flat"]) for k in (1, 2))
    pd.testing.assert_frame_equal(first.summary(), second.summary())
    np.testing.assert_array_equal(first.weights, second.weights)
