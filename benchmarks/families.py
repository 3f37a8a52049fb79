"""Every NumPyro likelihood family, simulated with 10% gross outliers and fitted with defaults.

    python -m benchmarks.families [name ...]

Each family has a predictor ``eta = a + b x``, and most have a positive parameter ``s``.
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.nn import sigmoid, softmax
from numpyro.distributions import constraints

from benchmarks.common import Z, markdown
from numpyro_mmd import MMD, distributions

ROWS = 1000


def far(y):
    return y + 100 * (1 + np.median(np.abs(y)))


def many_times(y):
    return 50 * (y + 2 * np.median(y) + 1)


def near_one(y):
    return np.full_like(y, 1 - 1e-4)


def into_first(y):
    """All of a composition's mass in its first part."""
    total = y.sum(axis=-1, keepdims=True)
    corner = np.eye(y.shape[-1])[0]
    return total * corner if np.all(y == y.round()) else 0.997 * corner + 0.001 + 0 * y


class Family(NamedTuple):
    law: Callable  # (eta, s, trials) to a distribution
    corrupt: Callable | None
    s: float | None = 1.5
    a: float = 0.5
    censor: float | None = None  # the sign of the censored tail


def pair(eta):
    return jnp.stack([eta, -eta], axis=-1)


def triple(eta):
    return jnp.stack([eta - 2, 0 * eta, -eta], axis=-1)


def tril(s):
    return s * jnp.array([[1.0, 0.0], [0.6, 0.8]])


def two(weight):
    return dist.Categorical(jnp.array([weight, 1 - weight]))


exp = jnp.exp
FAMILIES = {
    "Normal": Family(lambda e, s, n: dist.Normal(e, s), far),
    "StudentT": Family(lambda e, s, n: dist.StudentT(4.0, e, s), far),
    "StudentT, learned df": Family(lambda e, s, n: dist.StudentT(s, e, 1.0), far, 3.0),
    "Cauchy": Family(lambda e, s, n: dist.Cauchy(e, s), far),
    "Laplace": Family(lambda e, s, n: dist.Laplace(e, s), far),
    "AsymmetricLaplace": Family(lambda e, s, n: dist.AsymmetricLaplace(e, s, 0.7), far),
    "AsymmetricLaplaceQuantile": Family(
        lambda e, s, n: dist.AsymmetricLaplaceQuantile(e, s, 0.3), far
    ),
    "SoftLaplace": Family(lambda e, s, n: dist.SoftLaplace(e, s), far),
    "Logistic": Family(lambda e, s, n: dist.Logistic(e, s), far),
    "Gumbel": Family(lambda e, s, n: dist.Gumbel(e, s), far),
    "Gamma": Family(lambda e, s, n: dist.Gamma(s, s * exp(-e)), many_times, 2.0),
    "Gamma, shape 0.4": Family(lambda e, s, n: dist.Gamma(s, s * exp(-e)), many_times, 0.4),
    "Chi2": Family(lambda e, s, n: dist.Chi2(exp(e + 1)), many_times, None),
    "Exponential": Family(lambda e, s, n: dist.Exponential(exp(-e)), many_times, None),
    "InverseGamma": Family(lambda e, s, n: dist.InverseGamma(s, exp(e)), many_times, 4.0),
    "LogNormal": Family(lambda e, s, n: dist.LogNormal(e, s), many_times, 0.7),
    "Weibull": Family(lambda e, s, n: dist.Weibull(exp(e), s), many_times),
    "Gompertz": Family(lambda e, s, n: dist.Gompertz(s, exp(-e)), many_times, 0.5),
    "Dagum": Family(lambda e, s, n: dist.Dagum(1.0, s, exp(e)), many_times, 4.0),
    "HalfNormal": Family(lambda e, s, n: dist.HalfNormal(exp(e)), many_times, None),
    "HalfCauchy": Family(lambda e, s, n: dist.HalfCauchy(exp(e)), many_times, None),
    "Folded Normal": Family(
        lambda e, s, n: dist.FoldedDistribution(dist.Normal(exp(e), s)), many_times, 0.8
    ),
    "Levy": Family(lambda e, s, n: dist.Levy(0.0, exp(e)), many_times, None),
    "Beta": Family(lambda e, s, n: dist.Beta(s * sigmoid(e), s * sigmoid(-e)), near_one, 20.0, -1),
    "BetaProportion": Family(
        lambda e, s, n: dist.BetaProportion(sigmoid(e), s), near_one, 20.0, -1
    ),
    "Kumaraswamy": Family(lambda e, s, n: dist.Kumaraswamy(s, exp(e)), near_one, 2.0, 3.0),
    "VonMises": Family(lambda e, s, n: dist.VonMises(e, s), lambda y: y - np.pi * np.sign(y), 8.0),
    "Uniform": Family(lambda e, s, n: dist.Uniform(e - s, e + s), far),
    "LogUniform": Family(lambda e, s, n: dist.LogUniform(exp(e), exp(e + s)), many_times),
    "Pareto": Family(lambda e, s, n: dist.Pareto(exp(e), s), many_times, 3.0),
    "LowerTruncatedPowerLaw": Family(
        lambda e, s, n: dist.LowerTruncatedPowerLaw(-1 - exp(e), 1.0), many_times, None, 1.2
    ),
    "DoublyTruncatedPowerLaw": Family(
        lambda e, s, n: dist.DoublyTruncatedPowerLaw(-1 - exp(e), 1.0, 1000.0),
        lambda y: y * 0 + 900,
        None,
        1.2,
    ),
    "TruncatedNormal": Family(lambda e, s, n: dist.TruncatedNormal(e, s, low=-1.0), far, 1.0),
    "TruncatedNormal, learned bound": Family(
        lambda e, s, n: dist.TruncatedNormal(e, 1.0, low=-s), far, 0.5
    ),
    "TruncatedCauchy": Family(
        lambda e, s, n: dist.TruncatedCauchy(e, s, low=-5.0, high=60.0), lambda y: y * 0 + 59, 1.0
    ),
    "TruncatedGamma": Family(
        lambda e, s, n: dist.TruncatedGamma(s, s * exp(-e), low=0.3), many_times, 3.0
    ),
    "Left-censored Normal": Family(lambda e, s, n: dist.Normal(e, s), far, censor=-1),
    "Right-censored Weibull": Family(lambda e, s, n: dist.Weibull(exp(e), s), many_times, censor=1),
    "Right-censored LogNormal": Family(
        lambda e, s, n: dist.LogNormal(e, s), many_times, 0.6, censor=1
    ),
    "Bernoulli": Family(lambda e, s, n: dist.Bernoulli(logits=e), None, None),
    "Bernoulli, probit": Family(
        lambda e, s, n: dist.Bernoulli(jax.scipy.special.ndtr(e)), None, None
    ),
    "Categorical": Family(lambda e, s, n: dist.Categorical(logits=triple(e)), None, None),
    "OrderedLogistic": Family(
        lambda e, s, n: dist.OrderedLogistic(e, jnp.stack([0 * s, s, 2 * s])), None, 1.0
    ),
    "Binomial, unequal trials": Family(
        lambda e, s, n: dist.Binomial(n, logits=e), lambda y: y * 0, None, 1.5
    ),
    "BetaBinomial": Family(
        lambda e, s, n: dist.BetaBinomial(s * sigmoid(e), s * sigmoid(-e), n),
        lambda y: y * 0,
        20.0,
        1.5,
    ),
    "Poisson": Family(lambda e, s, n: dist.Poisson(exp(e)), many_times, None),
    "Poisson, mean 20,000": Family(lambda e, s, n: dist.Poisson(exp(e)), many_times, None, 10.0),
    "Geometric": Family(lambda e, s, n: dist.Geometric(logits=-e), many_times, None),
    "NegativeBinomial2": Family(
        lambda e, s, n: dist.NegativeBinomial2(exp(e), s), many_times, 3.0, 2.0
    ),
    "NegativeBinomial2, mean 400": Family(
        lambda e, s, n: dist.NegativeBinomial2(exp(e), s), many_times, 1.0, 6.0
    ),
    "NegativeBinomialLogits": Family(
        lambda e, s, n: dist.NegativeBinomialLogits(s, e), many_times, 3.0
    ),
    "GammaPoisson": Family(lambda e, s, n: dist.GammaPoisson(s, exp(-e)), many_times, 3.0),
    "BetaNegativeBinomial": Family(
        lambda e, s, n: dist.BetaNegativeBinomial(8.0, 10.0, exp(e + 1)), many_times, None
    ),
    "ZeroInflatedPoisson": Family(
        lambda e, s, n: dist.ZeroInflatedPoisson(s / (1 + s), exp(e)), many_times, 0.5, 1.5
    ),
    "ZeroInflatedNegativeBinomial2": Family(
        lambda e, s, n: dist.ZeroInflatedNegativeBinomial2(exp(e), 4.0, gate=s / (1 + s)),
        many_times,
        1.5,
        2.0,
    ),
    "HurdlePoisson": Family(
        lambda e, s, n: dist.HurdlePoisson(s / (1 + s), exp(e)), many_times, 0.5, 1.0
    ),
    "HurdleNegativeBinomial2": Family(
        lambda e, s, n: dist.HurdleNegativeBinomial2(s / (1 + s), exp(e), 4.0),
        many_times,
        0.5,
        1.5,
    ),
    "HurdleGamma": Family(
        lambda e, s, n: dist.HurdleGamma(s / (1 + s), 3.0, 3 * exp(-e)), many_times, 0.5
    ),
    "HurdleLogNormal": Family(
        lambda e, s, n: dist.HurdleLogNormal(s / (1 + s), e, 0.5), many_times, 1.5
    ),
    "MixtureSameFamily": Family(
        lambda e, s, n: dist.MixtureSameFamily(two(s / (1 + s)), dist.Normal(pair(e + 1), 0.5)),
        far,
        2.0,
    ),
    "MixtureGeneral": Family(
        lambda e, s, n: dist.MixtureGeneral(
            two(s / (1 + s)), [dist.Normal(e, 0.5), dist.Gumbel(e + 4, 1.0)]
        ),
        far,
    ),
    "MultivariateNormal": Family(
        lambda e, s, n: dist.MultivariateNormal(pair(e), scale_tril=tril(s)), far
    ),
    "LowRankMultivariateNormal": Family(
        lambda e, s, n: dist.LowRankMultivariateNormal(pair(e), s * jnp.ones((2, 1)), jnp.ones(2)),
        far,
    ),
    "MultivariateStudentT": Family(
        lambda e, s, n: dist.MultivariateStudentT(4 + 0 * e, pair(e), tril(s)), far
    ),
    "Independent Normal": Family(lambda e, s, n: dist.Normal(pair(e), s).to_event(1), far),
    "MatrixNormal": Family(
        lambda e, s, n: dist.MatrixNormal(pair(pair(e)), tril(s), jnp.eye(2)), far
    ),
    "GaussianRandomWalk": Family(lambda e, s, n: dist.GaussianRandomWalk(exp(e), 3), far, None),
    "GaussianCopulaBeta": Family(
        lambda e, s, n: dist.GaussianCopulaBeta(
            s * sigmoid(pair(e)), s * sigmoid(-pair(e)), correlation_cholesky=tril(1.0)
        ),
        near_one,
        20.0,
    ),
    "ProjectedNormal": Family(
        lambda e, s, n: dist.ProjectedNormal(jnp.stack([e, 0 * e + s], -1)), lambda y: -y, 4.0
    ),
    "Wishart": Family(
        lambda e, s, n: dist.Wishart(8.0, exp(e)[:, None, None] * jnp.eye(2)),
        lambda y: 50 * y,
        None,
    ),
    "Dirichlet": Family(lambda e, s, n: dist.Dirichlet(s * softmax(triple(e))), into_first, 30.0),
    "Multinomial": Family(lambda e, s, n: dist.Multinomial(20, logits=triple(e)), into_first, None),
    "DirichletMultinomial": Family(
        lambda e, s, n: dist.DirichletMultinomial(s * softmax(triple(e)), 20), into_first, 20.0
    ),
    "Heckman": Family(
        lambda e, s, n: distributions.Heckman(e, e, s, 0.5), lambda y: y * 0 + [100, 1]
    ),
}


def simulate(name, rows=ROWS, seed=0):
    """A model, its arguments and its true parameters."""
    family, rng = FAMILIES[name], np.random.default_rng(seed)
    x, trials = rng.normal(size=rows), rng.integers(15, 60, rows)
    truth = {"a": family.a, "b": 0.5} | ({} if family.s is None else {"s": family.s})
    with jax.enable_x64(True):
        law = family.law(family.a + 0.5 * x, jnp.asarray(family.s or 1.0), trials)
        y = np.array(law.sample(jax.random.key(seed)))
    censored = np.zeros(rows, bool)
    if family.censor:
        limit = rng.permutation(y) * 1.5 if family.censor > 0 else np.zeros(rows)
        censored = family.censor * (y - limit) > 0
        y = np.where(censored, limit, y)
    if family.corrupt:
        y[: rows // 10], censored[: rows // 10] = family.corrupt(y)[: rows // 10], False

    def model(x, trials, censored, y=None):
        eta = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
        s = family.s and numpyro.param("s", 1.0, constraint=constraints.positive)
        law = family.law(eta, s, trials)
        if family.censor:
            right = family.censor > 0
            law = (dist.RightCensoredDistribution if right else dist.LeftCensoredDistribution)(
                law, censored
            )
        numpyro.sample("y", law, obs=y)

    return model, (x, trials, censored, y), truth


def check(name, rows=ROWS, seed=0):
    """The fit, and its worst error in standard errors."""
    model, args, truth = simulate(name, rows, seed)
    fit = MMD(model, progress_bar=False).run(jax.random.key(seed), *args)
    errors = [abs(fit.params[k] - v) / fit.std_errors[k] for k, v in truth.items()]
    return fit, float(np.max(errors))


def main(names):
    table = []
    for name in names or FAMILIES:
        row = {"family": name, "outliers": "10%" if FAMILIES[name].corrupt else "none"}
        with warnings.catch_warnings(record=True) as caught:
            try:
                fit, worst = check(name)
            except (ValueError, ImportError) as error:
                print(f"{name}: {error}", file=sys.stderr)
                row["recovered"] = "refused"
            else:
                row |= {
                    "gradient": fit.gradient,
                    "share": f"{fit.contamination:.3f}",
                    "slope": f"{fit.params['b']:.3f} ± {fit.std_errors['b']:.3f}",
                    "worst error (SE)": f"{worst:.1f}",
                    "recovered": "yes" if fit.converged and worst < Z else "NO",
                }
        print(*row.values(), *(str(w.message)[:150] for w in caught), sep=" | ", file=sys.stderr)
        table.append(row)
        jax.clear_caches()
    print(markdown(pd.DataFrame(table).fillna("")))


if __name__ == "__main__":
    main(sys.argv[1:])
