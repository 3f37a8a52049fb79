"""Models of the kinds in NumPyro's examples and tutorials, beside plain NUTS on the clean data.

    python -m benchmarks.zoo [name ...]

The data are drawn from each model at the values given here. Then 7% of the responses are spoilt:
labels are flipped, and other values made gross. A gap is the largest distance of a listed
parameter from NUTS's median, in its posterior standard deviations. A fit agrees if that is under 3.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy.interpolate import BSpline

from benchmarks import common
from numpyro_mmd import MMD, MMDWarning

N, GROUPS, SHARE, AGREES = 400, 40, 0.07, 3
rng = np.random.default_rng(0)
x, t, group = rng.normal(size=N), np.linspace(0, 1, N), np.arange(N) % GROUPS
other, WIDE = rng.integers(GROUPS, size=N), rng.normal(size=(N, 60))
ZOO = {}


def model(arguments, **truth):
    """Registers a model with its arguments, and the true values of the sites that are compared."""

    def register(function):
        ZOO[function.__name__.replace("_", " ")] = function, arguments, truth
        return function

    return register


def normal(name, scale=3.0, *shape):
    return sample(name, dist.Normal(0, scale).expand(shape))


def positive(name, scale=2.0):
    return sample(name, dist.HalfNormal(scale))


def observe(mean, y):
    sample("y", dist.Normal(mean, positive("sigma")), obs=y)


def straight(x):
    return normal("a") + normal("b") * x


@model((x,), a=1.0, b=2.0, sigma=0.5)
def linear(x, y=None):
    observe(straight(x), y)


@model((x,), a=1.0, b=2.0, c=0.5)
def unequal_spread(x, y=None):
    sample("y", dist.Normal(straight(x), jnp.exp(normal("c", 1) * x)), obs=y)


@model((x,), a=-0.5, b=1.5)
def logistic(x, y=None):
    sample("y", dist.Bernoulli(logits=straight(x)), obs=y)


@model((x,), b=1.0, cuts=np.array([-1.0, 0.2, 1.5]))
def ordinal(x, y=None):
    law = dist.TransformedDistribution(
        dist.Normal(0, 2).expand([3]), dist.transforms.OrderedTransform()
    )
    sample("y", dist.OrderedLogistic(normal("b") * x, sample("cuts", law)), obs=y)


@model((x,), a=1.5, b=0.5, gate=0.3)
def zero_inflated_Poisson(x, y=None):
    sample(
        "y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(1, 1)), jnp.exp(straight(x))), obs=y
    )


@model((x,), a=2.0, b=0.5, shape=4.0)
def negative_binomial(x, y=None):
    sample("y", dist.NegativeBinomial2(jnp.exp(straight(x)), positive("shape", 10)), obs=y)


@model((x,), centres=np.array([-2.0, 2.0]), share=0.4, sigma=0.7)
def Gaussian_mixture(x, y=None):
    law = dist.TransformedDistribution(
        dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform()
    )
    share, parts = (
        sample("share", dist.Beta(2, 2)),
        dist.Normal(sample("centres", law), positive("sigma")),
    )
    with plate("rows", len(x)):
        sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.stack([share, 1 - share])), parts),
            obs=y,
        )


@model((t,), top=5.0, rate=8.0, middle=0.4, sigma=0.3)
def growth_curve(t, y=None):
    middle = sample("middle", dist.Uniform(0, 1))
    observe(positive("top", 10) * jax.nn.sigmoid(positive("rate", 10) * (t - middle)), y)


@model((x,), a=1.0, b=2.0, sigma=0.8)
def measurement_error(x, y=None):
    with plate("rows", len(x)):
        true = sample("true", dist.Normal(x, 0.3))
    observe(straight(true), y)


@model((np.linspace(0.2, 1, 60),), mean=1.0, tau=0.7)
def meta_analysis(errors, y=None):
    law = dist.Normal(normal("mean"), positive("tau"))
    with plate("studies", len(errors)):
        sample("y", dist.Normal(sample("effect", law), errors), obs=y)


@model((x, group), a=1.0, b=2.0, tau=0.8, sigma=0.5)
def varying_intercepts(x, group, y=None):
    law = dist.Normal(normal("a"), positive("tau"))
    with plate("groups", GROUPS), handlers.reparam(config={"u": LocScaleReparam(0)}):
        u = sample("u", law)
    observe(u[group] + normal("b") * x, y)


@model((x, group), a=1.0, b=2.0, scales=np.array([0.8, 0.5]), sigma=0.5)
def correlated_slopes(x, group, y=None):
    scales, root = (
        sample("scales", dist.HalfNormal(2).expand([2])),
        sample("root", dist.LKJCholesky(2, 2)),
    )
    u = normal("z", 1, GROUPS, 2) @ (scales[:, None] * root).T
    observe(straight(x) + u[group, 0] + u[group, 1] * x, y)


@model((x, group), a=0.0, b=0.7, tau=0.6)
def binomial_in_groups(x, group, y=None):
    u = positive("tau") * normal("z", 1, GROUPS)
    sample("y", dist.Binomial(30, logits=straight(x) + u[group] - 2), obs=y)


@model((group, other), a=0.8, home=0.3, tau=0.3)
def attack_and_defence(home, away, y=None):
    tau = positive("tau")
    attack, defence = (sample(n, dist.ZeroSumNormal(tau, (GROUPS,))) for n in ("attack", "defence"))
    rate = normal("a") + normal("home") * (home < away) + attack[home] - defence[away]
    sample("y", dist.Poisson(jnp.exp(rate)), obs=y)


@model((x, group), b=2.0, tau=0.6, sigma=0.5)
def Student_t_effects(x, group, y=None):
    u = sample("u", dist.StudentT(4, normal("a"), positive("tau")).expand([GROUPS]))
    observe(u[group] + normal("b") * x, y)


@model((x, group), a=2.0, b=0.3, tau=0.5)
def spatial_CAR(x, area, y=None):
    ring = np.roll(np.eye(GROUPS), 1, axis=0) + np.roll(np.eye(GROUPS), -1, axis=0)
    u = sample("u", dist.CAR(0.0, 0.8, positive("tau") ** -2, ring))
    sample("y", dist.Poisson(jnp.exp(straight(x) + u[area])), obs=y)


@model(
    (BSpline.design_matrix(t, np.linspace(-0.2, 1.2, 22), 3, True).toarray(),), tau=0.7, sigma=0.4
)
def random_walk_spline(basis, y=None):
    weights = sample("weights", dist.GaussianRandomWalk(positive("tau"), basis.shape[1]))
    observe(normal("a") + basis @ weights, y)


@model((t,), sigma=0.3)
def Hilbert_space_GP(t, y=None):
    frequencies, length = np.arange(1, 16) * np.pi / 2, sample("length", dist.LogNormal(-2, 0.3))
    spectrum = (
        positive("size", 1) * jnp.sqrt(2.5 * length) * jnp.exp(-((length * frequencies) ** 2) / 4)
    )
    observe(jnp.sin((t[:, None] + 0.5) * frequencies) @ (spectrum * normal("z", 1, 15)), y)


@model((WIDE,), sigma=1.0, beta=np.pad([3.0, -2, 1], (0, 57)))
def horseshoe(X, y=None):
    local = sample("local", dist.HalfCauchy(jnp.ones(60))) * sample("tau", dist.HalfCauchy(0.1))
    observe(X @ deterministic("beta", local * normal("z", 1, 60)), y)


@model((WIDE,), sigma=1.0, tau=0.2)
def lasso(X, y=None):
    observe(X @ sample("beta", dist.Laplace(0, positive("tau")).expand([60])), y)


@model(np.divmod(np.arange(1600), 8), a=np.ones(8), b=np.linspace(-1, 1, 8))
def item_response(person, item, y=None):
    a, gaps = sample("a", dist.LogNormal(0, 0.5).expand([8])), normal("ability", 1, 200)[person]
    sample("y", dist.Bernoulli(logits=a[item] * (gaps - normal("b", 2, 8)[item])), obs=y)


@model(np.divmod(np.arange(600), 6), loadings=np.linspace(0.6, 1.2, 6), sigma=0.6)
def one_factor(person, item, y=None):
    loadings = sample("loadings", dist.HalfNormal(2).expand([6]))
    observe(normal("means", 3, 6)[item] + loadings[item] * normal("score", 1, 100)[person], y)


@model((WIDE[:, :3],), sigma=0.3)
def neural_network(X, y=None):
    hidden = jnp.tanh(X @ normal("first", 1, 3, 5) + normal("bias", 1, 5))
    observe(hidden @ normal("second", 1, 5), y)


def recursion(step, first, n, y):
    with handlers.condition(data={} if y is None else {"y": y}):
        scan(step, first, jnp.arange(n))


@model((), phi=np.array([0.6, -0.3]), sigma=0.5)
def autoregression(y=None):
    phi, sigma = normal("phi", 1, 2), positive("sigma")

    def step(past, _):
        return jnp.stack([sample("y", dist.Normal(phi @ past, sigma)), past[0]]), None

    recursion(step, jnp.zeros(2), N, y)


@model((), alpha=0.4, gamma=0.2, sigma=0.5)
def seasonal_smoothing(y=None):
    alpha, gamma = (sample(name, dist.Beta(2, 2)) for name in ("alpha", "gamma"))
    sigma = positive("sigma")

    def step(state, _):
        level, seasons = state
        error = sample("y", dist.Normal(level + seasons[0], sigma)) - level - seasons[0]
        return (level + alpha * error, jnp.roll(seasons.at[0].add(gamma * error), -1)), None

    recursion(step, (0.0, normal("seasons", 1, 4)), N, y)


@model((), shares=np.array([0.15, 0.25, 0.6]))
def GARCH(y=None):
    level, shares = positive("level", 1), sample("shares", dist.Dirichlet(jnp.ones(3)))

    def step(variance, _):
        value = sample("y", dist.Normal(0, jnp.sqrt(variance)))
        return shares @ jnp.stack([level, value**2, variance]), None

    recursion(step, level, N, y)


@model((), tau=0.2)
def stochastic_volatility(y=None):
    path = sample("path", dist.GaussianRandomWalk(positive("tau", 0.5), 200))
    sample("y", dist.Normal(0, jnp.exp(path)), obs=y)


@model((t[::5],), sigma=0.3)
def Gaussian_process(t, y=None):
    kernel = jnp.exp(-((t[:, None] - t) ** 2) / 0.02) + positive("sigma") ** 2 * jnp.eye(len(t))
    sample("y", dist.MultivariateNormal(0, kernel), obs=y)


def simulated(function, arguments, truth):
    fixed = handlers.substitute(function, data={k: jnp.asarray(v) for k, v in truth.items()})
    return np.array(handlers.trace(handlers.seed(fixed, 1)).get_trace(*arguments)["y"]["value"])


def spoilt(y):
    own = np.random.default_rng(1)
    bad, reach = own.random(len(y)) < SHARE, 6 * y.std() + np.ptp(y)
    if y.dtype.kind == "f":
        return np.where(bad, y + reach * own.uniform(1, 2, len(y)), y)
    return np.where(bad, y.max() - y if y.max() < 4 else 30 if y.max() <= 30 else y + int(reach), y)


def verdict(function, arguments, y, draws):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            fit = MMD(function, progress_bar=False).run(jax.random.key(0), *arguments, y)
        except ValueError as error:
            print(error, file=sys.stderr)
            return "refused"
    names = [name for name in draws if name in fit.params]
    gap = max(
        np.abs((fit.params[n] - np.median(draws[n], 0)) / draws[n].std(0)).max() for n in names
    )
    if any(w.category is MMDWarning for w in caught):
        shown = "withheld" if np.isnan(gap) else f"{gap:.1f}"
        return f"warns ({', '.join(fit.checks.index[fit.checks.status == 'failed'])}), {shown}"
    return f"{'agrees' if gap < AGREES else '**quietly off**'}, {gap:.1f}"


def row(name):
    function, arguments, truth = ZOO[name]
    y = simulated(function, arguments, truth)
    nuts = MCMC(NUTS(function), num_warmup=300, num_samples=300, progress_bar=False)
    nuts.run(jax.random.key(0), *arguments, jnp.asarray(y))
    draws = {site: np.asarray(nuts.get_samples()[site]) for site in truth}
    found = [name, *(verdict(function, arguments, each, draws) for each in (y, spoilt(y)))]
    print(*found, sep=" | ", file=sys.stderr)
    jax.clear_caches()
    return found


if __name__ == "__main__":
    rows = [row(name) for name in sys.argv[1:] or ZOO]
    print(common.markdown(pd.DataFrame(rows, columns=["model", "clean", "7% errors"])))
