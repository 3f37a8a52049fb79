"""The paper's designs (Alquier and Gerber, section 5), shared by the benchmarks and the tests."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_mmd import distributions, kernels

#: A fixed-seed comparison allows this many standard errors: 6 in 100,000 chance failures.
Z = 4.0
BETA = np.array([4.0, 4, 3, 3, 2, 2, 1, 1])
HECKMAN = {
    "beta": np.array([4.0, 3, 2, 1]),
    "gamma": np.array([4.0, 3, 2, 1]),
    "sigma": 1.5,
    "rho": 0.5,
}
PAPER_TILDE = {"kernel": kernels.Laplace(1.0), "contamination": 0.0}
PAPER_HAT = PAPER_TILDE | {
    "estimator": "hat",
    "covariate_kernel": kernels.Warped(kernels.Laplace(0.01)),
}


def predictor(X, name="beta"):
    return X @ numpyro.param(name, jnp.zeros(X.shape[1]))


def positive(name):
    return numpyro.param(name, 1.0, constraint=constraints.positive)


def linear(X, y=None):
    numpyro.sample("y", dist.Normal(predictor(X), positive("sigma")), obs=y)


def linear_with_priors(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def gamma(X, y=None):
    shape = positive("shape")
    numpyro.sample("y", dist.Gamma(shape, shape * jnp.exp(-predictor(X))), obs=y)


def poisson(X, y=None):
    numpyro.sample("y", dist.Poisson(jnp.exp(predictor(X))), obs=y)


def logistic(X, y=None):
    numpyro.sample("y", dist.Bernoulli(logits=predictor(X)), obs=y)


def heckman(X, y=None):
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    loc, selection = predictor(X[:, :4]), predictor(X[:, 4:], "gamma")
    numpyro.sample("y", distributions.Heckman(loc, selection, positive("sigma"), rho), obs=y)


def linear_data(n, share=0.0, seed=0, kind="X", noise="normal"):
    """The first ``share`` of the rows are outliers. A covariate is replaced after y is drawn."""
    rng, k = np.random.default_rng(seed), round(share * n)
    X = rng.normal(size=(n, 8))
    y = X @ BETA + getattr(rng, noise)(size=n)
    if kind == "Y":
        y[:k] = rng.normal(10, 1, k)
    else:
        X[:k, 0] = rng.normal(5, 1, k)
    return X, y


def gamma_data(n, share=0.0, seed=0):
    rng, k = np.random.default_rng(seed), round(share * n)
    X = rng.normal(size=(n, 8))
    y = rng.gamma(1, np.exp(X.sum(axis=1)))
    X[:k, 0] = rng.normal(-0.5, 1, k)
    return X, y


def heckman_data(n, share=0.0, seed=0):
    rng, k = np.random.default_rng(seed), round(share * n)
    X = rng.normal(size=(n, 8))
    u, v = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], n).T
    selected = X[:, 4:] @ HECKMAN["gamma"] + v > 0
    y = np.column_stack([np.where(selected, X[:, :4] @ HECKMAN["beta"] + 1.5 * u, 0), selected])
    X[:k, 0] = rng.normal(5, 1, k)
    return X, y


GLM_BETA = np.array([1.0, 0.5, -0.5, 0.25])


def glm_data(model, n, share=0.0, seed=0):
    """An intercept and three covariates, with gross errors in the first responses."""
    rng, k = np.random.default_rng(seed), round(share * n)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    eta = X @ GLM_BETA
    if model is logistic:
        return X, 1.0 * (rng.logistic(size=n) < eta)
    if model is poisson:
        y = 1.0 * rng.poisson(np.exp(eta))
    elif model is gamma:
        y = rng.gamma(3, np.exp(eta) / 3)
    else:
        y = eta + rng.normal(size=n)
    y[:k] = np.round(rng.uniform(100, 300, k))
    return X, y


def markdown(table, digits=3):
    """A data frame as a Markdown table."""

    def line(cells):
        texts = (f"{c:.{digits}f}" if isinstance(c, float) else str(c) for c in cells)
        return "| " + " | ".join(texts) + " |"

    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(map(line, rows))
