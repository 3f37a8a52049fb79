"""Stock NUTS and SVI on `robust` models and on `fit.model`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal

from benchmarks.common import BETA, GLM_BETA, glm_data, linear_data, linear_with_priors, poisson
from numpyro_mmd import robust
from tests.helpers import KEY, Z, fit

X, Y = linear_data(500, 0.1)
MODEL = robust(linear_with_priors, progress_bar=False)


def nuts(model, *args, warmup=300, draws=400, **options):
    mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(KEY, *args)
    return mcmc.get_samples(group_by_chain=True)


@pytest.mark.parametrize("chain_method", ["sequential", "vectorized"])
def test_nuts_becomes_robust(chain_method):
    beta = nuts(MODEL, X, Y, num_chains=2, chain_method=chain_method)["beta"]
    assert np.linalg.norm(beta.mean(axis=(0, 1)) - BETA) < 0.2
    assert split_gelman_rubin(beta).max() < 1.01
    np.testing.assert_allclose(
        beta.std(axis=(0, 1)), MODEL.fit(KEY, X, Y).std_errors["beta"], rtol=0.25
    )


def test_a_chain_finds_data_far_from_its_start():
    @robust(progress_bar=False)
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1000))
        numpyro.sample("y", dist.Normal(mu, numpyro.sample("sigma", dist.HalfNormal(50))), obs=y)

    y = np.r_[np.random.default_rng(0).normal(500, 2, 90), np.zeros(10)]
    assert nuts(model, y)["mu"].mean() == pytest.approx(500, abs=Z * 0.22)


def test_counts():
    @robust
    def model(X, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 2).expand([4]))
        with numpyro.plate("rows", len(X)):
            numpyro.sample("y", dist.Poisson(jnp.exp(X @ beta)), obs=y)

    beta = nuts(model, *glm_data(poisson, 200, 0.1), warmup=100, draws=100)["beta"][0]
    assert np.all(np.abs(beta.mean(axis=0) - GLM_BETA) < Z * beta.std(axis=0))
    assert beta.std(axis=0).max() < 0.1


def test_svi_becomes_robust_and_recalibrates_for_new_data():
    for sign in (1, -1):
        guide = AutoNormal(MODEL)
        svi = SVI(MODEL, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        params = svi.run(KEY, 2000, X, sign * Y, progress_bar=False).params
        assert np.linalg.norm(guide.median(params)["beta"] - sign * BETA) < 0.25


def test_prediction_is_unchanged():
    ours, plain = (Predictive(m, num_samples=3)(KEY, X[:5]) for m in (MODEL, linear_with_priors))
    assert ours.keys() == plain.keys()
    np.testing.assert_array_equal(ours["y"], plain["y"])


def test_traced_data_point_to_fit_model():
    with pytest.raises(ValueError, match="fit.model"):
        nuts(MODEL, X, Y, jit_model_args=True)
    result = MODEL.fit(KEY, X, Y)
    beta = nuts(result.model, X, Y, jit_model_args=True)["beta"][0]
    assert np.abs((beta.mean(axis=0) - result.params["beta"]) / beta.std(axis=0)).max() < 0.3
    with pytest.raises(ValueError, match="'y' differs"):
        nuts(result.model, X, Y + 1)


def test_conditioning_from_outside_is_refused():
    with pytest.raises(ValueError, match="'y' is conditioned from outside"):
        nuts(handlers.condition(MODEL, {"y": Y}), X)


def test_a_simulated_loss_serves_svi_but_not_nuts():
    model = fit(linear_with_priors, X, Y, gradient="pathwise").model
    with pytest.raises(ValueError, match="deterministic loss.*SVI"):
        nuts(model, X, Y)
    guide = AutoDelta(model)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda t: 0.1 / (1 + t / 100)), Trace_ELBO())
    params = svi.run(jax.random.key(1), 1000, X, Y, progress_bar=False).params
    assert np.linalg.norm(guide.median(params)["beta"] - BETA) < 0.25
