"""Stock NUTS and SVI on `robust` models and on `fit.model`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import (
    MCMC,
    NUTS,
    SVI,
    Predictive,
    Trace_ELBO,
    TraceMeanField_ELBO,
    log_likelihood,
)
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from numpyro.infer.util import log_density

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


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100)), 1), obs=y)


WILD = np.append(np.random.default_rng(0).normal(size=80), np.full(20, 50.0))


def test_the_callers_name_does_not_matter():
    mcmc = MCMC(NUTS(robust(location)), num_warmup=200, num_samples=200, progress_bar=False)
    exec("mcmc.run(KEY, y)", {"__name__": "arviz_report", "mcmc": mcmc, "KEY": KEY, "y": WILD})
    assert abs(mcmc.get_samples()["mu"].mean()) < Z / 80**0.5


def test_the_mean_field_elbo_is_robust_too():
    guide = AutoNormal(model := robust(location))
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), TraceMeanField_ELBO())
    assert abs(guide.median(svi.run(KEY, 1000, WILD, progress_bar=False).params)["mu"]) < 0.5


def test_a_mask_from_outside_is_refused():
    with pytest.raises(ValueError, match="outside the robust model masks or changes site 'y'"):
        log_density(handlers.mask(robust(location), WILD < 9), (WILD,), {}, {"mu": 0.0})


def test_latents_stay_out_of_a_guide_and_leave_no_likelihood():
    @robust(progress_bar=False)
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 100))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(mu, 0.6)), 0.8), obs=y)

    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    params = svi.run(KEY, 5, WILD, progress_bar=False).params
    draws = guide.sample_posterior(KEY, params, sample_shape=(3,))
    assert list(draws) == ["mu"]
    assert np.isnan(log_likelihood(model, draws, WILD)["y"]).all()


@pytest.mark.filterwarnings("ignore:This log-likelihood is the ordinary one")
@pytest.mark.usefixtures("optimised")
def test_a_simulated_loss_serves_svi_but_not_nuts():
    model = fit(linear_with_priors, X, Y, gradient="pathwise").model
    with pytest.raises(ValueError, match="deterministic loss.*SVI"):
        nuts(model, X, Y)
    guide = AutoDelta(model)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda t: 0.1 / (1 + t / 100)), Trace_ELBO())
    params = svi.run(jax.random.key(1), 1000, X, Y, progress_bar=False).params
    assert np.linalg.norm(guide.median(params)["beta"] - BETA) < 0.25
    draws = guide.sample_posterior(KEY, params, sample_shape=(2,))
    ours, plain = (log_likelihood(m, draws, X, Y)["y"] for m in (model, linear_with_priors))
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
