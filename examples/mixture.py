"""A mixture of two linear regressions, with 5% of the responses scattered at random."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from mle import mle, show
from numpyro.distributions import constraints

from numpyro_mmd import MMD


def model(X, y=None):
    slopes = numpyro.param("slopes", jnp.array([-0.5, 0.5]), constraint=constraints.ordered_vector)
    scales = numpyro.param("scales", jnp.ones(2), constraint=constraints.positive)
    shares = numpyro.param("shares", jnp.ones(2) / 2, constraint=constraints.simplex)
    lines = dist.Normal(X[:, None] * slopes, scales)
    numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(shares), lines), obs=y)


rng = np.random.default_rng(0)
truth = {"slopes": np.array([-1.0, 2.0]), "scales": np.array([0.5, 1.0]), "shares": [0.4, 0.6]}
X, z = rng.uniform(0, 5, 600), rng.choice(2, 600, p=truth["shares"])
y = rng.normal(X * truth["slopes"][z], truth["scales"][z])
y[:30] = rng.uniform(-100, 100, 30)

fit = MMD(model).run(jax.random.key(0), X, y)
table = show(fit, truth=truth, MLE=mle(model, X, y))
