import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from tests.helpers import KEY, fit, line, with_intercept


def model(X, y=None):
    with numpyro.plate("term", 2):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("noise/sigma", dist.HalfNormal(5))
    with numpyro.plate("row", len(X)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", X @ beta), sigma), obs=y)


@pytest.fixture(scope="module")
def result():
    x, y = line()
    return fit(model, with_intercept(x), y)


def test_groups_dims_and_netcdf_round_trip(result, tmp_path):
    data = result.to_arviz(coords={"term": ["intercept", "slope"]}, dims={"X": ["row", "term"]})
    assert data["posterior"]["beta"].dims == ("chain", "draw", "term")
    assert (
        data["posterior"]["mu"].dims
        == data["posterior_predictive"]["y"].dims
        == ("chain", "draw", "row")
    )
    assert data["constant_data"]["X"].dims == ("row", "term")
    summary = az.summary(data, var_names=["beta"], kind="stats")
    assert float(summary.loc["beta[slope]", "mean"]) == pytest.approx(
        result.params["beta"][1], abs=0.01
    )

    rows = data["row_diagnostics"]
    np.testing.assert_array_equal(rows["y_outlier"], result.outliers)
    assert (
        rows["y_pit"][:20].min() > 0.99
        and stats.kstest(rows["y_pit"][20:], "uniform").pvalue > 1e-3
    )

    data.to_netcdf(tmp_path / "fit.nc")
    loaded = az.from_netcdf(tmp_path / "fit.nc")
    for group in (
        "posterior",
        "posterior_predictive",
        "observed_data",
        "constant_data",
        "sample_stats",
        "row_diagnostics",
    ):
        for name, values in data[group].data_vars.items():
            assert values.identical(loaded[group][name])
    with pytest.raises((TypeError, KeyError, ValueError)):
        az.loo(data)


def test_nuts_chains_have_sampler_diagnostics(result):
    data = result.to_arviz(KEY, 300, "nuts", num_chains=2, num_warmup=200)
    assert data["sample_stats"]["diverging"].shape == (2, 300)
    assert az.rhat(data, var_names=["beta"])["beta"].max() < 1.03


@pytest.mark.parametrize("method", ["normal", "bootstrap"])
def test_independent_draws_come_in_chains_too(result, method):
    data = result.to_arviz(KEY, 10, method, num_chains=4)
    assert data["posterior_predictive"]["y"].shape == (4, 10, 200)
    assert data["posterior"]["beta"].shape == (4, 10, 2)
    assert len(np.unique(data["posterior"]["beta"])) == 80


def test_the_diagnostic_picture_labels_outliers(result):
    figure = result.plot()
    labels = [int(text.get_text()) for text in figure.axes[1].texts]
    assert len(figure.axes) == 5 and len(labels) == 12 and result.outliers[labels].all()
    plt.close(figure)


def test_the_bandwidth_picture_shows_the_outliers_taking_over(result):
    figure = result.plot_bandwidth([1, 64], var_names=["beta"])
    intercepts = figure.axes[0].lines[0].get_ydata()
    assert intercepts[0] == pytest.approx(result.params["beta"][0]) and intercepts[1] > 2
    plt.close(figure)
