"""Linear regression by the paper's θ̂, with 10% of the first covariate recorded wrongly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mle import mle, show
from numpyro.distributions import constraints

from numpyro_mmd import MMD


def model(X, y=None):
    beta = numpyro.param("beta", jnp.zeros(3))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


rng = np.random.default_rng(0)
truth = {"beta": np.array([4.0, 2.0, 1.0]), "sigma": 1.0}
X = rng.normal(size=(500, 3))
y = rng.normal(X @ truth["beta"], truth["sigma"])
X[:50, 0] = rng.normal(5, 1, 50)

fit = MMD(model, estimator="hat").run(jax.random.key(0), X, y)
table = show(fit, truth=truth, MLE=mle(model, X, y))
