"""A part of the sweep in benchmarks/families.py: one family for each kind of rule or trap."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from benchmarks import common, families
from numpyro_mmd._model.tracer.densities import quickened
from tests.helpers import Z, assert_recovers, fit, with_intercept

PART = [
    "Cauchy",
    "Beta",
    "Gompertz",
    "Uniform",
    "Pareto",
    "Right-censored Weibull",
    "OrderedLogistic",
    "Binomial, unequal trials",
    "HurdleGamma",
    "MultivariateNormal",
    "Multinomial",
]


@pytest.mark.parametrize("name", PART)
def test_recovers_under_gross_outliers(name):
    result, worst = families.check(name, rows=500)
    assert result.converged and worst < Z
    expected = 0.1 if families.FAMILIES[name].corrupt else 0
    assert result.contamination == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "law, y",
    [
        (dist.BetaProportion(0.3, 7.0), [0.01, 0.6]),
        (dist.Bernoulli(logits=-0.7), [0, 1]),
        (dist.Binomial(9, logits=1.3), [0, 4, 9]),
        (dist.NegativeBinomial2(40.0, 2.5), [0, 700]),
        (dist.BetaBinomial(2.0, 0.7, 30), [0, 11, 30]),
        (dist.BetaNegativeBinomial(2.0, 3.0, 4.5), [0, 25]),
        (dist.ZeroInflatedNegativeBinomial2(4.0, 2.0, gate=0.3), [0, 5]),
    ],
)
def test_quick_densities_equal_numpyros(law, y):
    y = np.array(y)
    np.testing.assert_allclose(quickened(law).log_prob(y), law.log_prob(y), rtol=1e-4)


@pytest.mark.parametrize("end, outliers", [(3, 0), (1.5, 0), (6, 40)])
def test_errors_under_a_fixed_end_of_follow_up(end, outliers):
    """They stay near those of a fit whose share of outliers is known."""

    def model(X, y, censored):
        law = dist.Weibull(jnp.exp(common.predictor(X)), common.positive("shape"))
        numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=y)

    rng = np.random.default_rng(0)
    X = with_intercept(rng.normal(size=600))
    times = np.exp(X @ [1, 0.5]) * rng.weibull(1.2, 600)
    y, censored = np.minimum(times, end), times > end
    y[:outliers], censored[:outliers] = 500, False
    result, known = (fit(model, X, y, censored, contamination=c) for c in ("auto", outliers / 600))
    assert_recovers(result, beta=[1, 0.5], shape=1.2)
    np.testing.assert_allclose(result.std_errors["beta"], known.std_errors["beta"], rtol=0.15)
