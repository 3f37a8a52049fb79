"""Logistic regression, with 3% of the rows mislabelled at high leverage."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mle import mle, show

from numpyro_mmd import MMD


def model(X, y=None):
    beta = numpyro.param("beta", jnp.zeros(2))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


rng = np.random.default_rng(0)
truth = {"beta": np.array([-0.5, 2.0])}
X = np.column_stack([np.ones(1000), rng.normal(size=1000)])
y = 1 * (rng.logistic(size=1000) < X @ truth["beta"])
X[:30, 1], y[:30] = 10, 0

fit = MMD(model).run(jax.random.key(0), X, y)
table = show(fit, truth=truth, MLE=mle(model, X, y))
