"""Gamma regression, with 10% of the responses recorded in the wrong unit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mle import mle, show
from numpyro.distributions import constraints

from numpyro_mmd import MMD


def model(X, y=None):
    beta = numpyro.param("beta", jnp.zeros(2))
    shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Gamma(shape, shape * jnp.exp(-X @ beta)), obs=y)


rng = np.random.default_rng(0)
truth = {"beta": np.array([1.0, 0.5]), "shape": 3.0}
X = np.column_stack([np.ones(500), rng.normal(size=500)])
y = rng.gamma(3, np.exp(X @ truth["beta"]) / 3)
y[:50] *= 100

fit = MMD(model).run(jax.random.key(0), X, y)
table = show(fit, truth=truth, MLE=mle(model, X, y))
