"""The Fisher kernel's terms, against quadrature of SciPy's densities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from numpyro_mmd._families import closed
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._kernels import fisher
from numpyro_mmd._kernels.gradients import Route
from numpyro_mmd._model.tracer import quantiles
from numpyro_mmd._model.tracer.laws import Family

POWER = fisher.power_of(1)
#: Normal scores for a mean over a law, and their weights.
SCORES = np.linspace(-7, 7, 2001)
SHARES = stats.norm.pdf(SCORES) / stats.norm.pdf(SCORES).sum()
LAWS = {
    "gamma": (
        lambda t: dist.Gamma(t[0], t[1]),
        lambda t: stats.gamma(t[0], scale=1 / t[1]),
        (0.1, 2),
    ),
    "beta": (lambda t: dist.Beta(t[0], t[1]), lambda t: stats.beta(*t), (0.1, 3)),
    "Weibull": (
        lambda t: dist.Weibull(t[0], t[1]),
        lambda t: stats.weibull_min(t[1], scale=t[0]),
        (2, 0.3),
    ),
    "log-normal": (
        lambda t: dist.LogNormal(t[0], t[1]),
        lambda t: stats.lognorm(t[1], scale=np.exp(t[0])),
        (1, 3),
    ),
}


def terms(build, theta, y, size=32):
    """Each row's b, and its slopes."""

    def b(theta):
        law = Family.on_rows(build(theta), y.shape)
        return (fisher.traced(Route("fisher", size, power=POWER), law, y[:, None]).b,) * 2

    with precise():
        slopes, values = jax.jit(jax.jacfwd(b, has_aux=True))(jnp.array(theta, float))
        return np.asarray(values), np.asarray(slopes)


@pytest.mark.parametrize("name", LAWS)
def test_the_weights_have_a_mean_of_one_and_the_features_of_zero(name):
    ours, theirs, theta = LAWS[name]
    weights, slopes = terms(ours, theta, theirs(theta).ppf(special.ndtr(SCORES)))
    assert SHARES @ weights == pytest.approx(1, abs=1e-3)
    assert np.all(np.abs(SHARES @ slopes) < 2e-3 * np.sqrt(SHARES @ slopes**2))


def test_a_normal_row_has_the_weight_of_the_gaussian_kernel():
    weights = terms(lambda t: dist.Normal(t[0], t[1]), (0, 1), np.array([0.0, 3.0]))[0]
    assert weights[1] / weights[0] == pytest.approx(np.exp(-9 / 2 / (1 + 1.9**2)))


@pytest.mark.parametrize("side", [dist.RightCensoredDistribution, dist.LeftCensoredDistribution])
@pytest.mark.parametrize("name", ["Weibull", "log-normal"])
def test_a_censored_row_has_the_mean_over_its_tail(name, side):
    (ours, theirs, theta), tails = LAWS[name], np.array([0.999, 0.95, 0.6, 0.4, 0.01])
    law, upper = theirs(theta), side is dist.RightCensoredDistribution
    inverse = law.isf if upper else law.ppf
    found = terms(lambda t: side(ours(t), np.ones(5, bool)), theta, inverse(tails))
    weights, slopes = terms(ours, theta, inverse(tails[:, None] * special.ndtr(SCORES)).ravel())
    np.testing.assert_allclose(found[0], weights.reshape(5, -1) @ SHARES, atol=1e-3)
    np.testing.assert_allclose(found[1], SHARES @ slopes.reshape(5, -1, 2), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(
    "kind, build, y",
    [
        (closed.Gamma, lambda m, k: dist.Gamma(k, k / m), [1e-20, 0.1, 50.0]),
        (closed.NegativeBinomial, dist.NegativeBinomial2, [0.0, 3.0, 200.0]),
    ],
)
def test_closed_forms_agree_with_autodiff(kind, build, y):
    eta, y = np.log([7, 0.1]), np.array(y)
    weights, slopes = terms(lambda t: build(*jnp.exp(t)), eta, y, 128)
    law = kind([np.full(3, value) for value in eta])
    with np.errstate(all="ignore"):
        found = fisher.by_hand(Route("fisher", 128, power=POWER), law, y)
    np.testing.assert_allclose(found.b, weights, rtol=1e-3)
    np.testing.assert_allclose([of_b for _, of_b in found.slopes], slopes.T, atol=1e-3)


@pytest.mark.parametrize("name", ["gamma", "beta", "Weibull"])
def test_quantiles_from_a_rule(name):
    (ours, theirs, _), z, theta = LAWS[name], np.linspace(-3, 3, 13), (0.8, 2.0)

    def both(z):
        values = quantiles.quantile(ours(theta), z)
        return values, quantiles.normal_score(ours(theta), values)

    with precise():
        values, back = map(np.asarray, jax.jit(both)(z))
    np.testing.assert_allclose(special.ndtri(theirs(theta).cdf(values)), z, atol=0.01)
    np.testing.assert_allclose(back, z, atol=1e-4)
