"""Models with a latent variable in each row, which is simulated or summed out."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import optimize, special, stats

from benchmarks.common import positive
from numpyro_mmd import robust
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._model.source import Source
from tests.helpers import KEY, assert_recovers, assert_same, fit, line

X, _ = line()


def overdispersed(x, y):
    a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
    given = dist.Normal(a + b * x, sample("sigma", dist.HalfNormal(5)))
    with plate("rows", len(x)):
        sample("y", dist.Poisson(jnp.exp(sample("log_rate", given))), obs=y)


def test_continuous_noise_in_each_row():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 200)
    y = rng.poisson(np.exp(rng.normal(2 + x, 0.5)))
    y[:20] = 900
    result = fit(overdispersed, x, y)
    assert result.gradient == "exact" and "log_rate" not in result.params
    assert_recovers(result, a=2.0, b=1.0, sigma=0.5)


@pytest.mark.parametrize("a", [3, 6])
def test_counts_so_large_that_each_pins_its_latent_down(a):
    y = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(a + 0.5 * X)))
    result = fit(overdispersed, X, y)
    assert_recovers(result, a=a, b=0.5, sigma=1)
    assert 0.85 < result.std_errors["b"] * np.sqrt(len(X)) * X.std() < 1.35


def test_the_density_of_a_latent_equals_brute_force():
    x, y = np.array([0, 0, 3, 3, 6, 9, 0.0]), np.array([0, 9, 2, 300, 400, 8000, 500])
    u, step = np.linspace(-60, 60, 400_001, retstep=True)
    with precise():
        program, data = Source(overdispersed).bind(((x, y), {}))
        for sigma in (0.3, 1, 2.5):
            terms = stats.poisson.logpmf(y, np.exp(x + sigma * u[:, None]))
            exact = special.logsumexp(terms + stats.norm.logpdf(u)[:, None], 0) + np.log(step)
            (law,) = program.conditionals(np.array([0, 1, np.log(sigma)]), data.inputs)
            np.testing.assert_allclose(law.log_prob(data.y[0]), exact, atol=1e-3)
            # The grouping of effects is found from which rows change, to the last digit.
            alone = law.log_prob(data.y[0] * (np.arange(len(y)) < 2)[:, None])
            np.testing.assert_array_equal(alone[:2], law.log_prob(data.y[0])[:2])


def test_a_normal_latent_under_a_normal_has_a_closed_form():
    def latent(se, y):
        law = dist.Normal(numpyro.param("mu", 0.0), positive("tau"))
        with plate("studies", len(se)):
            sample("y", dist.Normal(sample("effect", law), se), obs=y)

    def marginal(se, y):
        sample("y", dist.Normal(numpyro.param("mu", 0.0), jnp.hypot(se, positive("tau"))), obs=y)

    rng = np.random.default_rng(0)
    se = rng.lognormal(-1, 1.5, 100)
    y = rng.normal(1, np.hypot(se, 0.3))
    assert_same(fit(latent, se, y), fit(marginal, se, y))


def test_a_meta_analysis_under_nuts_draws_its_latents():
    def model(se, y=None):
        mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(5))
        with plate("studies", len(se)):
            sample("y", dist.Normal(sample("effect", dist.Normal(mu, tau)), se), obs=y)

    rng = np.random.default_rng(0)
    se = rng.uniform(0.2, 1, 100)
    y = rng.normal(1, np.hypot(0.8, se)) + 20 * (np.arange(100) < 8)
    mu, tau = optimize.minimize(
        lambda t: -stats.norm.logpdf(y, t[0], np.hypot(t[1], se))[8:].sum(), [1, 1]
    ).x
    mcmc = MCMC(NUTS(robust(model)), num_warmup=300, num_samples=500, progress_bar=False)
    mcmc.run(KEY, se, y)
    draws = mcmc.get_samples()
    assert abs(draws["mu"].mean() - mu) < draws["mu"].std()
    assert abs(draws["tau"].mean() - tau) < draws["tau"].std()
    shrunk = np.where(y < 10, mu + (y - mu) * tau**2 / (tau**2 + se**2), mu)
    assert np.all(np.abs(draws["effect"].mean(axis=0) - shrunk) < 0.5 * draws["effect"].std(axis=0))


def test_errors_in_variables_survive_a_vanishing_residual_scale():
    def model(w, y):
        with plate("rows", len(y)):
            x = sample("x", dist.Normal(0, 1))
            sample("w", dist.Normal(x, 0.5), obs=w)
            mean = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
            sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    w = X + 0.5 * np.random.default_rng(1).normal(size=len(X))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The estimate of sigma lies at the boundary")
        result = fit(model, w, 1 + 2 * X + 30 * (np.arange(len(X)) < 20))
    assert_recovers(result, a=1, b=2)
    assert result.std_errors["a"] < 0.2 and result.std_errors["b"] < 0.2


def test_an_enumerated_latent_equals_the_mixture_distribution():
    def parts(x):
        slopes = sample("slopes", dist.Normal(0, 5).expand([2]))
        return dist.Categorical(sample("w", dist.Dirichlet(jnp.ones(2)))), slopes, positive("s")

    def enumerated(x, y=None):
        choice, slopes, s = parts(x)
        with plate("rows", len(x)):
            z = sample("z", choice, infer={"enumerate": "parallel"})
            sample("y", dist.Normal(slopes[z] * x, s), obs=y)

    def summed(x, y):
        choice, slopes, s = parts(x)
        sample("y", dist.MixtureSameFamily(choice, dist.Normal(slopes * x[:, None], s)), obs=y)

    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 400)
    y = np.where(rng.random(400) < 0.7, 2 * x, -x) + 0.5 * rng.normal(size=400)
    y[:40] = rng.uniform(30, 90, 40)
    first, second = fit(enumerated, x, y), fit(summed, x, y)
    order = np.argsort(np.argsort(first.params["slopes"]))
    assert first.gradient == "exact"
    assert_recovers(first, slopes=np.array([-1, 2])[order], w=np.array([0.3, 0.7])[order], s=0.5)
    np.testing.assert_allclose(*(np.sort(f.params["slopes"]) for f in (first, second)), atol=0.002)
    assert Predictive(enumerated, params=first.params, num_samples=2)(KEY, x)["y"].shape == (2, 400)
