"""Poisson regression, with 5% of the counts replaced by a code for missing."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mle import mle, show

from numpyro_mmd import MMD


def model(X, y=None):
    beta = numpyro.param("beta", jnp.zeros(2))
    numpyro.sample("y", dist.Poisson(jnp.exp(X @ beta)), obs=y)


rng = np.random.default_rng(0)
truth = {"beta": np.array([1.0, 0.5])}
X = np.column_stack([np.ones(500), rng.normal(size=500)])
y = rng.poisson(np.exp(X @ truth["beta"]))
y[:25] = 99

fit = MMD(model).run(jax.random.key(0), X, y)
table = show(fit, truth=truth, MLE=mle(model, X, y))
