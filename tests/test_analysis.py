"""Effects, tests, names, fitted values, residuals and model comparison."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.reparam import TransformReparam
from scipy import special, stats

from benchmarks.analysis import negative_binomial, regression
from benchmarks.common import gamma, glm_data, linear, poisson, positive, predictor
from numpyro_mmd import MMDWarning, compare, plot_compare
from numpyro_mmd._api import new_data
from tests.helpers import KEY, Z, fit, misfit

NAMES = ["const", "age", "dose"]


@pytest.fixture(scope="module")
def framed():
    X, y = regression(0, "Normal", 0.1)
    index = [f"r{i}" for i in range(len(y))]
    X, y = pd.DataFrame(X, index, NAMES), pd.Series(y, index)
    return fit(linear, X, y), X, y


def test_the_delta_method_matches_its_closed_form(framed):
    result, X, _ = framed
    (a, b), covariance = result.params["beta"][1:], result.covariance()
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), result.summary().std_error)
    slopes = np.array([0, 1 / b, -a / b**2, 0])
    row = result.estimate(lambda p: jnp.divide(p["beta"][1], p["beta"][2]), 0.9).iloc[0]
    error = np.sqrt(slopes @ covariance @ slopes)
    np.testing.assert_allclose(row, [a / b, error, *stats.norm.interval(0.9, a / b, error)], 1e-6)
    assert list(result.estimate(lambda p: X[:2] @ p["beta"]).index) == ["r0", "r1"]
    named = result.estimate(lambda p: {"z": p["sigma"] ** 2, "a": p["beta"][:2]})
    assert list(named.index) == ["z", "a[0]", "a[1]"]
    with pytest.raises(ValueError, match="'tau' is not among the sites: beta, sigma"):
        result.estimate(lambda p: p["tau"])


def test_wald_matches_its_closed_form_and_counts_each_restriction_once(framed):
    result = framed[0]
    gap = result.params["beta"][1:] - [0.5, -0.5]
    statistic = gap @ np.linalg.solve(result.covariance().iloc[1:3, 1:3], gap)
    found = result.test(lambda p: np.tile(p["beta"][1:] - [0.5, -0.5], 2))
    np.testing.assert_allclose(found, [statistic, 2, stats.chi2.sf(statistic, 2)], 1e-6)
    with pytest.raises(ValueError, match="contradict"):
        result.test(lambda p: p["beta"][1] - np.array([0, 1]))


def test_names_come_from_labels_and_from_frames(framed):
    result, X, y = framed
    wanted = ["beta[const]", "beta[age]", "beta[dose]", "sigma"]
    assert list(result.summary(labels={"beta": X.columns}).index) == wanted
    assert list(result.summary().index) == ["beta[0]", "beta[1]", "beta[2]", "sigma"]
    with pytest.raises(ValueError, match=r"shape \(3,\), but its labels have 2"):
        result.summary(labels={"beta": NAMES[1:]})
    lines = repr(result).splitlines()
    assert [line.split()[0] for line in lines[-4:]] == wanted
    assert lines[-5].split()[-2:] == ["z", "p"] and len(lines[-1].split()) == 5
    assert X.index[result.outliers][0] in lines[1]
    exported = result.to_arviz(KEY, 10)
    assert list(exported.posterior["beta_dim_0"].values) == NAMES
    assert exported.row_diagnostics["y_outlier"].sel(y_dim_0=y.idxmax()) == 1


def test_names_follow_the_columns_that_the_model_really_uses(framed):
    def reordered(X, y=None):
        columns = X[["dose", "const", "age"]]
        scale = jnp.exp(numpyro.param("by_third", jnp.zeros(3))[np.arange(len(X)) % 3])
        numpyro.sample("y", dist.Normal(predictor(2 * columns), scale), obs=y)

    text = repr(fit(reordered, *framed[1:]))
    found = [line.split()[0] for line in text.splitlines()[-6:]]
    assert found[:4] == ["beta[dose]", "beta[const]", "beta[age]", "by_third[0]"]


def test_cutpoints_and_an_ordinal_mean():
    def ordinal(x, y=None):
        base = dist.Normal(jnp.zeros(2), 3).to_event(1)
        law = dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
        with numpyro.handlers.reparam(config={"cuts": TransformReparam()}):
            cuts = numpyro.sample("cuts", law)
        numpyro.sample("y", dist.OrderedLogistic(numpyro.param("b", 0.0) * x, cuts), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    result = fit(ordinal, x, np.digitize(x + rng.logistic(size=500), [-1, 1]))
    table = result.summary(labels={"cuts": ["low", "high"]}).loc[["cuts[low]", "cuts[high]"]]
    assert np.all(np.abs(table.estimate - [-1, 1]) < Z * table.std_error)
    np.testing.assert_allclose(table, result.estimate(lambda p: p["cuts"]))
    above = special.expit(result.params["b"] * x[:, None] - table.estimate.to_numpy())
    np.testing.assert_allclose(result.fitted, above.sum(axis=1), 1e-6)
    assert stats.kstest(result.residuals, "norm").pvalue > 1e-3


def test_normal_means_and_residuals_are_exact_in_any_blocks(framed, monkeypatch):
    result, X, y = framed
    mean = X @ result.params["beta"]
    np.testing.assert_allclose(result.fitted, mean)
    np.testing.assert_allclose(result.residuals, (y - mean) / result.params["sigma"], 1e-6)
    monkeypatch.setattr(new_data, "_BLOCK", 200)
    np.testing.assert_allclose(result.expected(X[NAMES[::-1]]), mean)


def test_residuals_of_other_families_match_scipy():
    X, y = glm_data(gamma, 500)
    result = fit(gamma, X, y)
    shape = result.params["shape"]
    levels = stats.gamma.cdf(y, shape, scale=np.exp(X @ result.params["beta"]) / shape)
    np.testing.assert_allclose(result.residuals, special.ndtri(levels), atol=1e-6)
    X, y = regression(0, "Poisson", 0.1)
    result = fit(poisson, X, y)
    levels, law = special.ndtr(result.residuals), stats.poisson(result.fitted)
    assert np.all((law.cdf(y - 1) - 1e-9 <= levels) & (levels <= law.cdf(y) + 1e-9))
    assert stats.kstest(result.residuals[y < 30], "norm").pvalue > 1e-3


def test_a_latent_is_integrated_out_of_the_mean():
    def overdispersed(x, y=None):
        z = numpyro.sample("z", dist.Normal(numpyro.param("b", 0.0) * x, 0.5))
        numpyro.sample("y", dist.Poisson(jnp.exp(1 + z)), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    result = fit(overdispersed, x, rng.poisson(np.exp(1 + rng.normal(0.3 * x, 0.5))))
    wanted = np.exp(1 + result.params["b"] * x[:5] + 0.5**2 / 2)
    np.testing.assert_allclose(result.expected(x[:5]), wanted, 1e-4)


def test_a_law_without_a_mean_says_so():
    def cauchy(X, y=None):
        numpyro.sample("y", dist.Cauchy(predictor(X), positive("scale")), obs=y)

    with pytest.warns(MMDWarning, match="no finite mean"):
        assert np.isnan(fit(cauchy, *regression(0, "Normal")).fitted).all()


def test_goodness_of_fit_is_uniform_under_the_model_with_outliers():
    found = [
        fit(linear, *regression(seed, "Normal", 0.1)).goodness_of_fit(jax.random.key(seed)).pvalue
        for seed in range(40)
    ]
    assert stats.kstest(found, "uniform").pvalue > 1e-3


@pytest.mark.filterwarnings("ignore:The fit calls", "ignore:The data allow")
@pytest.mark.parametrize(
    ("model", "design"),
    [
        (linear, {"law": "Normal", "square": 0.5}),
        (linear, {"law": "Normal", "doubling": 1.5}),
        (poisson, {"law": "negative binomial"}),
    ],
)
@misfit
def test_goodness_of_fit_sees_a_wrong_mean_spread_or_family(model, design):
    assert fit(model, *regression(0, share=0.1, **design)).goodness_of_fit(KEY).pvalue < 0.01


def test_compare_agrees_with_refitting_each_fold_from_scratch(framed):
    result, X, y = framed
    groups, fits = np.arange(len(y)) % 3, {"small": fit(linear, X[NAMES[:2]], y), "true": result}
    table = compare(KEY, fits, groups=groups)
    assert list(table.index) == ["true", "small"] and table.difference["true"] == 0
    scores = [
        fit(linear, X[groups != k], y[groups != k]).score(KEY, X[groups == k], y[groups == k])
        for k in range(3)
    ]
    inside = result.score(KEY, X, y).mean()
    assert table.score["true"] < inside
    assert table.score["true"] == pytest.approx(np.concatenate(scores).mean(), abs=0.005)
    assert len(plot_compare(table).axes[0].get_yticks()) == 2
    with pytest.raises(ValueError, match="different responses"):
        compare(KEY, {"a": result, "b": fit(linear, X, y + 1)})


def test_a_fold_does_not_remember_a_coefficient_that_it_alone_determines():
    X, y = regression(0, "Normal", n=200)
    groups = np.arange(200) % 4
    dummies = np.column_stack([X[:, 1:], np.eye(4)[groups]])
    y = y + 20 * groups
    result = {"dummies": fit(linear, dummies, y)}
    assert compare(KEY, result, groups=groups).score.item() < 0 < compare(KEY, result).score.item()


@pytest.mark.filterwarnings("ignore:The fit calls", "ignore:The data allow")
@misfit
def test_compare_tells_families_apart():
    X, y = regression(0, "negative binomial", 0.1)
    table = compare(
        KEY, {model.__name__: fit(model, X, y) for model in (poisson, negative_binomial)}
    )
    assert table.difference["poisson"] > 2 * table.difference_error["poisson"]


@misfit
def test_compare_is_wary_of_censoring():
    def tobit(X, y):
        law = dist.LeftCensoredDistribution(dist.Normal(predictor(X), positive("sigma")), y == 0)
        numpyro.sample("y", law, obs=y)

    X, y = regression(0, "Normal", n=200)
    censored, naive = (fit(m, X, np.maximum(y, 0), adaptive=False) for m in (tobit, linear))
    with pytest.raises(ValueError, match="Only 'tobit' is censored"):
        compare(KEY, {"tobit": censored, "naive": naive})
    with pytest.warns(MMDWarning, match="by its own tail"):
        compare(KEY, {"tobit": censored}, 2)


@pytest.mark.filterwarnings("ignore:About .* coefficients are fitted freely")
def test_goodness_of_fit_accepts_a_correct_model_of_many_parameters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1400, 140))
    assert fit(linear, X, rng.normal(X[:, 0])).goodness_of_fit(KEY).pvalue > 0.01
