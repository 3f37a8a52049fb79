"""One small problem of every kind that a fit can meet, with outliers. The seeds are fixed."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from scipy import special

from benchmarks import classic, common, multilevel, simulators, zoo
from benchmarks.common import glm_data, linear, linear_data, positive, predictor
from numpyro_mmd import MMD, Simulator, kernels, regress


class Case(NamedTuple):
    model: Any  #: or a formula
    arguments: tuple  #: or the frame and the family
    options: dict = {}

    def fit(self, seed=0):
        options, key = {"progress_bar": False} | self.options, jax.random.key(seed)
        with warnings.catch_warnings(action="ignore"):
            if isinstance(self.model, str):
                return regress(self.model, *self.arguments, rng_key=key, **options)
            return MMD(self.model, **options).run(key, *self.arguments)


def frame(n=400):
    """A response of each family. One row in 20 is gross, and one in 50 has a code for ``a``."""
    rng = np.random.default_rng(0)
    a, b, g = rng.normal(size=n), rng.uniform(0, 2, n), np.arange(n) % 20
    f, trials, exposure = rng.choice(list("uvw"), n), rng.integers(1, 25, n), rng.uniform(1, 3, n)
    eta, effect = 0.5 + 0.4 * a + 0.3 * b - 0.4 * (f == "v"), rng.normal(size=20)[g]
    mean, p = np.exp(eta), special.expit(eta - 0.5)
    data = pd.DataFrame({"a": a, "b": b, "f": f, "g": g, "w": rng.integers(1, 4, n)}).assign(
        exposure=np.log(exposure),
        normal=rng.normal(eta, 0.5),
        curved=rng.normal(mean, 0.5),
        poisson=rng.poisson(exposure * mean),
        large=rng.poisson(200 * mean),
        negative_binomial=rng.poisson(rng.gamma(3, mean)),
        gamma=rng.gamma(3, mean / 3),
        skewed=rng.gamma(0.6, mean),
        logistic=rng.random(n) < p,
        successes=rng.binomial(trials, p),
        few=rng.binomial(2, p),
        beta=rng.beta(20 * p, 20 - 20 * p),
        ordinal=np.digitize(eta + rng.logistic(size=n), [-0.5, 0.7, 2]),
        nested=rng.normal(eta + effect + 0.5 * rng.normal(size=20)[g] * b),
        counts=rng.poisson(np.exp(eta + 0.5 * effect)),
    )
    gross = "normal curved poisson large negative_binomial gamma skewed nested counts".split()
    data.loc[::20, gross] = 150
    data.loc[::20, "successes"], data.loc[::20, "beta"], data.loc[7::50, "a"] = 0, 0.001, -999.0
    return data.assign(failures=trials - data.successes, others=2 - data.few)


def formulas():
    data, terms = frame(), "~ a + b + f"

    def case(response, family, more="", **options):
        return Case(f"{response} {terms}{more}", (data, family), options)

    plain = ("normal", "negative_binomial", "gamma", "logistic", "beta", "ordinal")
    return {f"{family} formula": case(family, family) for family in plain} | {
        "poisson formula": case("poisson", "poisson", offset="exposure"),
        "binomial formula": case("successes + failures", "binomial"),
        "two trials": case("few + others", "binomial"),
        "large counts": case("large", "poisson"),
        "small shape": case("skewed", "gamma"),
        "probit": case("logistic", "logistic", link="probit"),
        "cloglog": case("successes + failures", "binomial", link="cloglog"),
        "ordered probit": case("ordinal", "ordinal", link="probit"),
        "log link": case("curved", "normal", link="log"),
        "root link": case("poisson", "poisson", link="sqrt"),
        "inverse link": case("gamma", "gamma", link="inverse"),
        "spline": Case("normal ~ a * f + bs(b, df=4)", (data, "normal")),
        "frequencies": case("normal", "normal", weights="w"),
        "survey": case("poisson", "poisson", weights="w", weighting="sampling"),
        "slopes formula": case("nested", "normal", " + (1 + b | g)"),
        "groups formula": case("counts", "poisson", " + (1 | g)"),
    }


def family(law):
    return lambda X, y=None: numpyro.sample("y", law(predictor(X)), obs=y)


def centred(X, y=None):
    linear(jnp.concatenate([X[:, :1], X[:, 1:] - X[:, 1:].mean(axis=0)], axis=1), y)


def censored(X, flags, y=None):
    law = dist.Weibull(jnp.exp(predictor(X)), positive("shape"))
    numpyro.sample("y", dist.RightCensoredDistribution(law, flags), obs=y)


def two_sites(X, y=None, counts=None):
    linear(X, y)
    numpyro.sample("counts", dist.Poisson(jnp.exp(predictor(X, "gamma"))), obs=counts)


def wide(p, n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X.sum(axis=1) + rng.normal(size=n) + 40 * (np.arange(n) < n // 20)


def of_the_zoo(name):
    model, arguments, truth = zoo.ZOO[name]
    return Case(model, (*arguments, zoo.spoilt(zoo.simulated(model, arguments, truth))))


SAMPLER = Simulator(
    sample=lambda key, p, X: X @ p["beta"] + p["scale"] * jax.random.normal(key, (len(X),)),
    init_params={"beta": np.zeros(4), "scale": 1.0},
    constraints={"scale": constraints.positive},
)


def models():
    (X, y), rng = glm_data(linear, 400, 0.1), np.random.default_rng(1)
    counts, times = glm_data(common.poisson, 400, 0.1)[1], glm_data(common.gamma, 400, 0.1)[1]
    limits, eta = rng.uniform(2, 400, 400) ** 0.5 + 300 * (times > 99), X @ common.GLM_BETA
    classes = np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(400, 3)), axis=1)
    pairs = np.c_[y, eta / 2 + rng.normal(size=400)]
    groups = multilevel.simulate("Normal", 0, groups=40, rows=0.05)
    laws = {
        "negative binomial": (
            lambda e: dist.NegativeBinomial2(jnp.exp(e), positive("k")),
            np.round(counts * rng.gamma(3, 1 / 3, 400)),
        ),
        "Laplace": (lambda e: dist.Laplace(e, positive("s")), y),
        "Student t": (lambda e: dist.StudentT(4, e, positive("s")), y),
        "Weibull": (lambda e: dist.Weibull(jnp.exp(e), positive("s")), times),
        "log-normal": (lambda e: dist.LogNormal(e, positive("s")), times),
        "Pareto": (
            lambda e: dist.Pareto(jnp.exp(e), positive("s")),
            np.where(y > 99, y, np.exp(eta) * (1 + rng.pareto(3, 400))),
        ),
        "categorical": (lambda e: dist.Categorical(logits=jnp.outer(e, np.r_[0, 1, -1])), classes),
        "vector": (
            lambda e: dist.Normal(jnp.stack([e, e / 2], -1), positive("s")).to_event(1),
            pairs,
        ),
        "curved": (lambda e: dist.Normal(4 * jnp.tanh(e / 4), positive("s")), y),
    }
    return {name: Case(family(law), (X, own)) for name, (law, own) in laws.items()} | {
        "linear": Case(linear, linear_data(1000, 0.1)),
        "priors": Case(common.linear_with_priors, linear_data(5000, 0.03)),
        "30% outliers": Case(linear, linear_data(300, 0.3)),
        "stars": Case(linear, classic.load("robustbase/starsCYG")),
        "stackloss": Case(linear, classic.load("datasets/stackloss")),
        "fixed bandwidth": Case(linear, (X, y), {"adaptive": False}),
        "paper's tilde": Case(linear, linear_data(1000, 0.03), common.PAPER_TILDE),
        "paper's hat": Case(linear, linear_data(300, 0.03), common.PAPER_HAT),
        "hat": Case(linear, (X, y), {"estimator": "hat"}),
        "sampled pairs": Case(linear, linear_data(1000, 0.1), {"estimator": "hat"}),
        "Cauchy kernel": Case(linear, (X, y), {"kernel": kernels.Cauchy()}),
        "poisson": Case(common.poisson, (X, counts)),
        "gamma": Case(common.gamma, (X, times)),
        "logistic": Case(common.logistic, glm_data(common.logistic, 400)),
        "heckman": Case(common.heckman, common.heckman_data(1000, 0.03)),
        "censored": Case(censored, (X, times > limits, np.minimum(times, limits))),
        "two sites": Case(two_sites, (X, y, counts)),
        "whole rows": Case(centred, (X, y)),
        "150 parameters": Case(linear, wide(150, 3000)),
        "multilevel": Case(multilevel.MODELS["Normal"], (*groups[:2], 40, groups[2])),
        "simulator": Case(SAMPLER, (X, y)),
        "NumPy simulator": Case(simulators.TWINS["Poisson"].simulator, (X, counts)),
    }


#: Their data are drawn by JAX, so a record of them holds only while its random numbers do.
OF_THE_ZOO = (
    "unequal spread",
    "ordinal",
    "zero inflated Poisson",
    "Gaussian mixture",
    "growth curve",
    "measurement error",
    "horseshoe",
    "lasso",
    "autoregression",
    "GARCH",
)


def cases():
    return formulas() | models() | {name: of_the_zoo(name) for name in OF_THE_ZOO}
