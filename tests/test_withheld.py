"""A figure that is known to be wrong is not shown, and what still holds is."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

from benchmarks.common import Z
from numpyro_mmd import MMDWarning, load, regress
from tests.helpers import KEY, fit


def volatility(y):
    step = numpyro.sample("step", dist.HalfNormal(0.2))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(step, len(y)))
    numpyro.sample("y", dist.Normal(0, jnp.exp(walk)), obs=y)


def test_a_variational_fit_gives_no_scale_errors_or_normal_draws(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(size=100) * np.exp(np.cumsum(rng.normal(0, 0.2, 100)))
    with pytest.warns(MMDWarning, match='method="nuts"'):
        result = fit(volatility, y)
    result.save(tmp_path / "fit.nc")
    for each in (result, load(tmp_path / "fit.nc", volatility)):
        assert np.isnan(each.params["step"]) and each.summary().iloc[:, 1:].isna().all(axis=None)
        with pytest.raises(ValueError, match='Use method="nuts"'):
            each.get_samples(KEY)
    step = result.get_samples(KEY, 99, "nuts", num_warmup=200)["step"]
    assert abs(step.mean() - 0.2) < Z * step.std()


def panel(size):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(100), size)
    x, weights = rng.normal(size=len(g)), rng.lognormal(size=len(g))
    y = x + rng.normal(size=100)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"x": x, "y": y, "g": g, "w": weights})


def test_unequal_survey_weights_leave_only_the_coefficients():
    with pytest.warns(MMDWarning, match="the scales are withheld"):
        result = regress("y ~ x + (1 | g)", panel(4), weights="w", weighting="sampling")
    table = result.summary()
    assert table.loc[["sigma", "sd(Intercept | g)"]].isna().all(axis=None)
    assert abs(table.estimate["x"] - 1) < Z * table.std_error["x"]


def test_a_free_coefficient_for_each_pair_leaves_no_sigma():
    with pytest.warns(MMDWarning) as caught:
        table = regress("y ~ x + C(g)", panel(2)).summary()
    assert any("a scale is withheld" in str(warning.message) for warning in caught)
    assert table.loc["sigma"].isna().all()
    assert abs(table.estimate["x"] - 1) < Z * table.std_error["x"]
