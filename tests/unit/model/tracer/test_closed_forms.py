"""The fast path's entropy and information, against SciPy and against the general quadrature."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from numpyro_mmd._core.program import Response
from numpyro_mmd._model.tracer import densities
from numpyro_mmd._model.tracer.laws import Family
from numpyro_mmd._rows import working

X = np.array([-4, -1, 0, 1.7, 1.9, 5])
CASES = {
    "Normal": (dist.Normal, lambda x, s: stats.norm(x, s)),
    "LogNormal": (dist.LogNormal, lambda x, s: stats.lognorm(s, scale=np.exp(x))),
    "Poisson": (lambda x, s: dist.Poisson(jnp.exp(x)), lambda x, s: stats.poisson(np.exp(x))),
    "Gamma": (
        lambda x, s: dist.Gamma(s, jnp.exp(x)), lambda x, s: stats.gamma(s, scale=np.exp(-x))
    ),
    "Beta": (
        lambda x, s: dist.Beta(1 + jnp.exp(x / 2), 2 * s),
        lambda x, s: stats.beta(1 + np.exp(x / 2), 2 * s),
    ),
    "Weibull": (
        lambda x, s: dist.Weibull(jnp.exp(x), s), lambda x, s: stats.weibull_min(s, 0, np.exp(x))
    ),
    "Exponential": (
        lambda x, s: dist.Exponential(jnp.exp(x)), lambda x, s: stats.expon(0, np.exp(-x))
    ),
    "Bernoulli": (
        lambda x, s: dist.Bernoulli(logits=x), lambda x, s: stats.bernoulli(special.expit(x))
    ),
    "Categorical": (
        lambda x, s: dist.Categorical(logits=jnp.stack([0 * x, x, s + 0 * x], -1)),
        lambda x, s: stats.multinomial(1, special.softmax([0, x, s])),
    ),
}  # fmt: skip
#: The entropy is that of the natural scale.
JACOBIANS = dict.fromkeys(["LogNormal", "Gamma", "Weibull"], np.log)
JACOBIANS["Beta"] = lambda y: np.log(y * (1 - y))


@pytest.mark.parametrize("name", CASES)
def test_closed_forms(name, monkeypatch):
    monkeypatch.setattr(working, "_NODES", 200)
    ours, scipys = CASES[name]
    general = Response(
        kind="continuous", density="exact", pathwise=False, score=True, nodes=True, sites=("y",)
    )

    y = jnp.full((len(X), 1), 0.5 if name == "Beta" else 1.0)

    def terms(response):
        def at(theta):
            law = Family(densities.quickened(ours(X + theta[0], theta[1])), X.shape)
            _, entropy, roots = working.terms(response, law, y)
            return roots, entropy - law.log_jacobian(y)

        roots, entropy = jax.jit(jax.jacfwd(at, has_aux=True))(np.array([0, 1.5]))
        return np.einsum("nki,nkj->nij", roots, roots), entropy

    information, entropy = terms(replace(general, informative=True))
    laws = [scipys(x, 1.5) for x in X]
    shifts = [law.expect(JACOBIANS[name]) if name in JACOBIANS else 0 for law in laws]
    np.testing.assert_allclose(
        entropy + np.array(shifts), [law.entropy() for law in laws], atol=1e-3
    )
    np.testing.assert_allclose(information, terms(general)[0], rtol=5e-3, atol=1e-3)
