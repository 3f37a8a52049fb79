"""Heckman's selection model as plain NumPyro code, with no marginal likelihood written down.

A latent in each row drives both selection and the outcome. MMD simulates it, and treats the two
observed sites as one response. The MLE beside it needs the closed form, `Heckman`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr
from mle import mle, show
from numpyro.distributions import constraints

from numpyro_mmd import MMD, distributions


def parameters(X):
    loc = X[:, :2] @ numpyro.param("beta", jnp.zeros(2))
    selection_loc = X @ numpyro.param("gamma", jnp.zeros(3))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    return loc, selection_loc, sigma, rho


def model(X, selected=None, outcome=None):
    loc, selection_loc, sigma, rho = parameters(X)
    with numpyro.plate("rows", len(X)):
        shared = numpyro.sample("shared", dist.Normal(0, 1))
        # Each error has the loading on `shared` that gives the two a correlation of rho.
        loading = jnp.sqrt((1 + rho**2) / 2)
        probit = (selection_loc + loading * shared) / jnp.sqrt(1 - loading**2)
        selected = numpyro.sample("selected", dist.Bernoulli(ndtr(probit)), obs=selected)
        slope = rho / loading
        law = dist.Normal(loc + sigma * slope * shared, sigma * jnp.sqrt(1 - slope**2))
        numpyro.sample("outcome", law.mask(selected == 1), obs=outcome)


def closed_form(X, y):
    numpyro.sample("y", distributions.Heckman(*parameters(X)), obs=y)


rng = np.random.default_rng(0)
truth = {"beta": np.array([1.0, 2.0]), "gamma": np.array([0.3, 0.5, 1.0]), "sigma": 1.0, "rho": 0.5}
X = np.column_stack([np.ones(500), rng.normal(size=(500, 2))])
u, v = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 500).T
selected = 1 * (X @ truth["gamma"] + v > 0)
outcome = selected * (X[:, :2] @ truth["beta"] + u + 30 * (np.arange(500) < 25))

fit = MMD(model).run(jax.random.key(0), X, selected, outcome)
table = show(fit, truth=truth, MLE=mle(closed_form, X, np.column_stack([outcome, selected])))
