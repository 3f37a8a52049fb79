"""Each fast path of the loss against the general one, through whole fits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from benchmarks.common import gamma, glm_data, linear, logistic, poisson, positive, predictor
from numpyro_mmd import MMD, kernels
from numpyro_mmd._jax import backends
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._objective import routes
from tests.helpers import KEY, assert_same, fit


def negative_binomial(X, y):
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(predictor(X)), positive("shape")), obs=y)


def categorical(X, y):
    logits = X @ numpyro.param("beta", jnp.zeros((4, 2)))
    numpyro.sample("y", dist.Categorical(logits=jnp.pad(logits, [(0, 0), (1, 0)])), obs=y)


def data_of(model):
    if model in (poisson, gamma, logistic):
        return glm_data(model, 400, 0.1)
    X, y = glm_data(gamma, 400, 0.1)
    counts = np.random.default_rng(1).poisson(y)
    return X, counts if model is negative_binomial else np.minimum(counts // 2, 2)


def shortcut_of(result):
    return result._record.settings.routes[0].shortcut


@pytest.mark.parametrize("model", [poisson, gamma, negative_binomial, logistic, categorical])
def test_a_shortcut_gives_the_general_fit(model, monkeypatch):
    quick = fit(model, *data_of(model))
    monkeypatch.setattr(routes, "_shortcut", lambda *args: None)
    general = fit(model, *data_of(model))
    assert shortcut_of(quick) and not shortcut_of(general)
    assert_same(general, quick)
    for name, errors in general.std_errors.items():
        np.testing.assert_allclose(quick.std_errors[name], errors, rtol=0.01)


@pytest.mark.parametrize("model, bandwidth", [(poisson, 0.15), (logistic, 1.0)])
def test_a_shortcut_that_would_be_wrong_is_not_taken(model, bandwidth):
    """The first kernel resolves single counts, and the second reaches from label to label."""
    mmd = MMD(model, kernel=kernels.Gaussian(bandwidth), progress_bar=False)
    assert not shortcut_of(mmd.run(KEY, *data_of(model)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("estimator", ["tilde", "hat"])
def test_gradients_at_many_points_at_once(estimator, fused):
    """As in the bootstrap, where each point has factors of its own."""
    fitted = fit(linear, *glm_data(linear, 400, 0.1), estimator=estimator)._record.fitted
    problem, theta, c = fitted.problem, fitted.estimate.theta, np.array([0.9])
    problem = replace(problem, program=replace(problem.program, families=())) if fused else problem
    loss, rng = fitted.objective.on(problem).loss, np.random.default_rng(0)
    thetas, factors = theta + 0.1 * rng.normal(size=(7, theta.size)), rng.random((7, 400, 1))
    with precise():
        found = loss.by_row.reweighted(thetas, theta, factors, 0).gradient(c)
        for at, factor, gradient in zip(thetas, factors, found, strict=True):
            terms = loss.scores(at, c, np.eye(theta.size), 0)
            expected = sum(factor[rows, 0] @ scores[:, 0, :-1] for rows, scores in terms)
            np.testing.assert_allclose(gradient[0], expected, atol=1e-10)


@pytest.mark.parametrize("xp", [np, jnp])
def test_sines(xp):
    x, function = np.linspace(-100, 100, 1001), backends.special(xp).sine_and_versine
    with precise():
        np.testing.assert_allclose(function(x), [np.sin(x), 1 - np.cos(x)], atol=1e-12)
        np.testing.assert_allclose(function(1e-30), [1e-30, 5e-61], rtol=1e-12)
        slopes = jax.jvp(backends.special(jnp).sine_and_versine, (x,), (np.ones_like(x),))[1]
        np.testing.assert_allclose(slopes, [np.cos(x), np.sin(x)], atol=1e-12)
