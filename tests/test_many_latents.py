"""Effects of any law, sparse priors, networks and censoring, against plain NUTS."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_value, log_likelihood
from numpyro.infer.autoguide import AutoNormal
from scipy import special

from benchmarks.common import positive
from numpyro_mmd import MMDWarning, robust
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._model.tracer.binding import bind
from numpyro_mmd._model.tracer.innovations import from_innovations
from tests.helpers import KEY, assert_recovers, assert_same, fit, fit_and_warnings, line


def nuts(model, *args, count=400):
    sampler = MCMC(NUTS(model), num_warmup=count, num_samples=count, progress_bar=False)
    sampler.run(KEY, *args)
    return sampler.get_samples()


def assert_near(result, draws, names, within=1.0):
    assert result.converged
    for name in names:
        spread = draws[name].std(axis=0)
        gaps = (result.params[name] - np.median(draws[name], axis=0)) / spread
        assert np.abs(gaps).max() < within, (name, gaps)
        assert 0.7 < np.mean(result.std_errors[name] / spread) < 1.4, name


LAWS = {
    "Student t": lambda tau: sample("u", dist.StudentT(4, 0, tau).expand([40])),
    "Student t, non-centred": lambda tau: tau * sample("z", dist.StudentT(4).expand([40])),
    "Laplace": lambda tau: sample("u", dist.Laplace(0, tau).expand([40])),
    "zero-sum": lambda tau: sample("u", dist.ZeroSumNormal(tau, (40,))),
    "random walk": lambda tau: sample("u", dist.GaussianRandomWalk(tau, 40)),
    "random walk, non-centred": lambda tau: tau * sample("z", dist.Normal().expand([40])).cumsum(),
}


def grouped(law):
    def model(group, y=None):
        effects = LAWS[law](sample("tau", dist.HalfNormal(2)))
        mean = sample("mean", dist.Normal(0, 5)) + effects[group]
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)

    return model


@pytest.mark.parametrize("law", ["Student t", "Laplace", "zero-sum", "random walk"])
def test_effects_of_any_law_are_integrated_out(law):
    rng, group = np.random.default_rng(0), np.arange(200) % 40
    effects = 0.6 * (rng.normal(size=40).cumsum() if "walk" in law else rng.standard_t(8, 40))
    y = rng.normal(effects[group])
    result = fit(grouped(law), group, y)
    assert result.checks.detail["effects"] == "they are integrated out"
    assert_near(result, nuts(grouped(law), group, y), ["tau", "mean"])
    assert_recovers(result, sigma=1)
    spoilt = fit(grouped(law), group, y + 30 * (np.arange(200) % 21 == 0))
    assert abs(spoilt.params["tau"] - result.params["tau"]) < result.std_errors["tau"]
    if (other := f"{law}, non-centred") in LAWS:
        same = fit(grouped(other), group, y)
        assert same.params["tau"] == pytest.approx(result.params["tau"], rel=0.01)


def test_the_innovations_of_a_markov_field_have_its_covariance():
    ring = np.roll(np.eye(6), 1, axis=0) + np.roll(np.eye(6), -1, axis=0)
    ring[0, 3] = ring[3, 0] = 1
    law = dist.CAR(1.0, 0.8, 2.0, ring)
    root = np.array([from_innovations(law, z) - 1 for z in jnp.eye(6)])
    np.testing.assert_allclose(
        root.T @ root @ (2 * (np.diag(ring.sum(0)) - 0.8 * ring)), np.eye(6), atol=1e-5
    )


def test_effects_from_a_gaussian_process():
    def model(group, y=None):
        gaps = np.subtract.outer(np.arange(20), np.arange(20)) / sample(
            "range", dist.LogNormal(1, 0.3)
        )
        field = sample("field", dist.MultivariateNormal(0, jnp.exp(-jnp.abs(gaps))))
        sample("y", dist.Normal(field[group], sample("sigma", dist.HalfNormal(2))), obs=y)

    group = np.arange(200) % 20
    y = np.random.default_rng(0).normal(np.sin(group / 2), 0.5) + 20 * (np.arange(200) < 8)
    result = fit(model, group, y)
    assert result._record.fitted.problem.program.factorises
    assert_recovers(result, sigma=0.5, field=np.sin(np.arange(20) / 2))


def item_response(person, item, y=None):
    ability = sample("ability", dist.Normal(0, 1).expand([300]))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([8]))
    a = sample("a", dist.LogNormal(0, 0.5).expand([8]))
    sample("y", dist.Bernoulli(logits=a[item] * (ability[person] - difficulty[item])), obs=y)


def test_the_layers_of_a_deep_network_are_no_effects():
    """No row feels the outer layers while the middle one is 0, as if they were its scales."""

    def model(x, y):
        shapes = {"W": (2, 16), "b": (16,), "V": (16, 8), "v": (8,)}
        W, b, V, v = (sample(n, dist.Normal().expand(shape)) for n, shape in shapes.items())
        sample("y", dist.Normal(jnp.tanh(jnp.tanh(x @ W + b) @ V) @ v, positive("s")), obs=y)

    x = np.random.default_rng(0).uniform(-2, 2, (500, 2))
    with precise():
        assert not bind(model, ((x, np.sin(2 * x[:, 0])), {}))[0].effects


def test_abilities_times_discriminations():
    rng, (person, item) = np.random.default_rng(0), np.divmod(np.arange(2400), 8)
    y = rng.random(2400) < special.expit(rng.normal(size=300)[person] - np.linspace(-1, 1, 8)[item])
    result, draws = fit(item_response, person, item, y), nuts(item_response, person, item, y)
    assert_near(result, draws, ["a", "difficulty"], within=1.5)
    assert result.leverage_weights.all()


def test_a_joint_mode_of_many_latents_warns_under_a_sampler_too():
    def model(group, y=None):
        rates = sample("rates", dist.Gamma(8.0, 8.0).expand([60]))
        sample("y", dist.Poisson(sample("mean", dist.Exponential(0.1)) * rates[group]), obs=y)

    rng, group = np.random.default_rng(0), np.arange(240) % 60
    y = rng.poisson(rng.gamma(8, 1 / 8, 60)[group])
    assert fit_and_warnings(model, group, y)[0].checks.status["joint_mode"] == "failed"
    with pytest.warns(MMDWarning, match="could not be integrated out"):
        numpyro.handlers.seed(robust(model, progress_bar=False), 0)(group, y)


def horseshoe(X, y=None):
    local = sample("local", dist.HalfCauchy(jnp.ones(X.shape[1])))
    z = sample("z", dist.Normal(0, jnp.ones(X.shape[1])))
    beta = numpyro.deterministic("beta", z * local * sample("tau", dist.HalfCauchy(0.1)))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(3))), obs=y)


def test_a_horseshoe_with_more_columns_than_rows():
    rng, beta = np.random.default_rng(0), np.pad([3, -2, 1.5], (0, 77))
    X = rng.normal(size=(60, 80))
    y = rng.normal(X @ beta) + 30 * (np.arange(60) < 5)
    with pytest.warns(MMDWarning, match="variational approximation"):
        result = fit(horseshoe, X, y)
    assert np.flatnonzero(result.outliers).tolist() == list(range(5))
    ours, best = (
        np.linalg.norm(nuts(*given, count=200)["beta"].mean(axis=0) - beta)
        for given in ((robust(horseshoe, progress_bar=False), X, y), (horseshoe, X[5:], y[5:]))
    )
    assert ours < 1.5 * best


def survival(x, censored, y=None):
    b, shape = sample("b", dist.Normal(0, 5).expand([2])), sample("shape", dist.HalfNormal(5))
    law = dist.RightCensoredDistribution(dist.Weibull(jnp.exp(b[0] + b[1] * x), shape), censored)
    sample("y", law, obs=y)


def test_a_censored_model_can_be_sampled():
    rng = np.random.default_rng(0)
    x, limit = rng.normal(size=600), rng.uniform(1, 8, 600)
    time = np.exp(1 + 0.5 * x) * rng.weibull(2, 600)
    censored, y = time > limit, np.minimum(time, limit)
    clean = nuts(survival, x[40:], censored[40:], y[40:])
    y[:40], censored[:40] = 500, False
    model, result = robust(survival, progress_bar=False), fit(survival, x, censored, y)
    assert_recovers(result, b=[1, 0.5], shape=2)
    guide = AutoNormal(model, init_loc_fn=init_to_value(values=result.params))
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(8))
    found = svi.run(KEY, 1500, x, censored, y, progress_bar=False).params
    for draws in (
        nuts(model, x, censored, y),
        guide.sample_posterior(KEY, found, sample_shape=(400,)),
    ):
        gaps = (draws["b"].mean(axis=0) - result.params["b"]) / result.std_errors["b"]
        assert np.abs(gaps).max() < 0.6
        ratios = draws["b"].std(axis=0) / clean["b"].std(axis=0)
        assert np.all((0.75 < ratios) & (ratios < 1.6))


def test_a_network_converges_and_its_draws_are_drawn_in():
    def network(X, y=None):
        rng = np.random.default_rng(0)
        first = {
            "in": rng.normal(size=(4, 8)) / 2,
            "bias": np.zeros(8),
            "out": rng.normal(size=(8, 1)),
        }
        w = numpyro.param("net", first)
        mean = (jnp.tanh(X @ w["in"] + w["bias"]) @ w["out"])[:, 0]
        sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    truth = np.sin(2 * X[:, 0]) + X[:, 1]
    result = fit_and_warnings(network, X, rng.normal(truth, 0.2) + 10 * (np.arange(600) < 30))[0]
    assert result.outliers[:30].all()
    # Least squares on 48 parameters errs by about 0.2 √(48 / 570) = 0.06.
    assert result.converged and np.std(result.fitted - truth) < 0.12
    with pytest.warns(MMDWarning, match='Normal approximation fails.*method="nuts"'):
        draws = result.predict(KEY, X)["y"]
    assert np.median(draws.std(axis=0)) < 1.5 * result.params["sigma"]


def straight(x, y=None):
    mean = sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal(0, 5)) * x
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)


def test_the_log_likelihood_warns_where_outliers_would_decide_loo():
    model, draws = robust(straight, progress_bar=False), {"a": 1.0, "b": 2.0, "sigma": 0.5}
    assert np.isfinite(log_likelihood(model, draws, *line(share=0), batch_ndims=0)["y"]).all()
    with pytest.warns(MMDWarning, match="az.loo.*numpyro_mmd.compare"):
        log_likelihood(model, draws, *line(), batch_ndims=0)


@pytest.mark.usefixtures("optimised")
def test_the_tutorials_imputation_points_to_a_way_that_works():
    x, y = line(share=0)
    missing = np.arange(200) % 10 == 0
    holes = np.where(missing, np.nan, x)

    def tutorial(x, y):
        imputed = sample("imputed", dist.Normal().expand([20]).mask(False))
        x = jnp.asarray(x).at[np.flatnonzero(missing)].set(imputed)
        straight(sample("x", dist.Normal(numpyro.param("centre", 0.0), 1), obs=x), y)

    def masked(x, missing, y):
        law = dist.Normal(numpyro.param("centre", 0.0), 1).expand([len(x)])
        straight(sample("x", law, obs=x, obs_mask=~missing), y)

    with pytest.raises(ValueError, match="obs_mask=~missing"):
        fit(tutorial, holes, y)
    assert_same(fit(straight, x, y), fit(masked, holes, missing, y), within=1.5)
