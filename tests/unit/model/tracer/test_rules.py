"""Each kind of rule, at the size that a fit tries first, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from numpyro_mmd._model.tracer import rules, sites
from numpyro_mmd.distributions import Heckman

#: The error in mass beyond which a fit gives a rule up.
TOLERANCE = 1e-3
LEVELS = stats.norm.cdf([-1, 0, 1])


#: Nodes may lie between the integers, or beyond ±π, so NumPyro must not check them.
build = sites.unvalidated(rules.rule)


def rule_of(make, size=32):
    """For one scalar row."""
    found = jax.jit(lambda: build(make(), (1,), rules.Grid(size)))()
    return jax.tree.map(np.squeeze, jax.device_get(found))


def assert_integrates(rule, reference):
    """The mass, the mean, and a kernel of the default width off the centre."""
    low, centre, high = reference.ppf(LEVELS)
    spread = max((high - low) / 2, 0.5)

    def kernel(y):
        return np.exp(-(((y - centre - spread) / (1.9 * spread)) ** 2) / 2)

    if hasattr(reference, "pmf"):
        counts = np.arange(reference.isf(1e-12) + 1)
        expected = reference.pmf(counts) @ kernel(counts)
    else:
        expected = reference.expect(kernel)
    assert rule.weights.sum() == pytest.approx(1, abs=TOLERANCE)
    assert rule.weights @ kernel(rule.points) == pytest.approx(expected, abs=TOLERANCE)
    if reference.dist.name != "cauchy":
        assert rule.weights @ rule.points == pytest.approx(reference.mean(), abs=0.01 * spread)


CONTINUOUS = {
    "normal": (lambda: dist.Normal(3.0, 2.0), stats.norm(3, 2)),
    "transformed": (lambda: dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "folded": (lambda: dist.FoldedDistribution(dist.Normal(1.0, 2.0)), stats.foldnorm(0.5, 0, 2)),
    "weibull": (lambda: dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "kumaraswamy": (lambda: dist.Kumaraswamy(1.0, 3.0), stats.beta(1, 3)),
    "by quantiles": (lambda: dist.Logistic(-1.0, 0.5), stats.logistic(-1, 0.5)),
    "by quantiles, heavy": (lambda: dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
    "by density, real": (lambda: dist.StudentT(4.0, 1.0, 2.0), stats.t(4, 1, 2)),
    "by density, positive": (lambda: dist.Gamma(3.0, 0.01), stats.gamma(3, scale=100)),
    "by density, interval": (lambda: dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "von mises": (lambda: dist.VonMises(0.5, 2.0), stats.vonmises(2, 0.5)),
    "von mises, narrow": (lambda: dist.VonMises(0.5, 50.0), stats.vonmises(50, 0.5)),
}
COUNTS = {
    "every integer": (lambda: dist.Poisson(3.0), stats.poisson(3)),
    "far from 0": (lambda: dist.Poisson(5000.0), stats.poisson(5000)),
    "thinned from 0": (lambda: dist.NegativeBinomial2(20.0, 2.0), stats.nbinom(2, 1 / 11)),
    "bounded": (lambda: dist.Binomial(6, 0.3), stats.binom(6, 0.3)),
    "from the upper end": (lambda: dist.Binomial(500, 0.995), stats.binom(500, 0.995)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    make, reference = CONTINUOUS[name]
    rule, (low, centre, high) = rule_of(make), reference.ppf(LEVELS)
    assert_integrates(rule, reference)
    # These only set a bandwidth, and come from interpolating between the nodes.
    assert rule.centre == pytest.approx(centre, abs=0.02 * (high - low))
    assert rule.spread == pytest.approx((high - low) / 2, rel=0.06)


@pytest.mark.parametrize("name", COUNTS)
def test_lattice(name):
    make, reference = COUNTS[name]
    rule, (low, centre, high) = rule_of(make, 40), reference.ppf(LEVELS)
    assert_integrates(rule, reference)
    assert rule.centre == pytest.approx(centre, abs=0.5 + 0.02 * (high - low))
    assert rule.spread == pytest.approx((high - low) / 2, abs=0.5 + 0.02 * (high - low))
    assert rule.gaps.any() == (name in ("far from 0", "thinned from 0"))


def test_a_count_that_is_nearly_certain_keeps_a_spread():
    assert rule_of(lambda: dist.Poisson(1e-6), 40).spread >= 0.5


def test_three_nodes_have_a_normals_moments_up_to_the_fifth():
    rule = rule_of(lambda: dist.Normal(1.0, 2.0), 3)
    expected = [stats.norm(1, 2).moment(k) for k in range(6)]
    np.testing.assert_allclose([rule.weights @ rule.points**k for k in range(6)], expected)


@pytest.mark.parametrize(
    "make, masses",
    [
        (lambda: dist.Bernoulli(logits=np.log(3)), [0.25, 0.75]),
        (lambda: dist.Categorical(jnp.array([0.2, 0.5, 0.3])), [0.2, 0.5, 0.3]),
    ],
)
def test_labels_are_enumerated(make, masses):
    rule = rule_of(make)
    np.testing.assert_allclose([rule.points, rule.weights], [range(len(masses)), masses])


def shares():
    return dist.Categorical(jnp.array([0.3, 0.7]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.MixtureSameFamily(
            shares(), dist.Normal(jnp.array([-9.0, 4]), jnp.array([1.0, 2]))
        ),
        lambda: dist.MixtureGeneral(shares(), [dist.Normal(-9.0, 1.0), dist.Normal(4.0, 2.0)]),
    ],
)
def test_a_mixture_has_the_spread_within_its_components(make):
    rule, frequencies = rule_of(make), np.array([0, 0.3, 1])
    expected = 0.3 * np.exp(-9j * frequencies - frequencies**2 / 2)
    expected += 0.7 * np.exp(4j * frequencies - 2 * frequencies**2)
    found = np.exp(1j * frequencies[:, None] * rule.points) @ rule.weights
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert rule.spread == pytest.approx(0.3 * 1 + 0.7 * 2)
    closed = jax.jit(lambda: rules.normals(make(), (1,)))()
    np.testing.assert_allclose([np.ravel(a) for a in closed], [[-9, 4], [0.3, 0.7], [1, 2]])


@pytest.mark.parametrize("hurdle", [False, True])
def test_counts_with_an_atom_at_zero(hurdle):
    family = dist.discrete.HurdleProbs if hurdle else dist.discrete.ZeroInflatedProbs
    rule, masses = (
        rule_of(lambda: family(dist.Poisson(2.0), 0.3), 40),
        stats.poisson.pmf(range(40), 2),
    )
    if hurdle:
        masses = np.r_[0, masses[1:] / masses[1:].sum()]
    found = np.bincount(rule.points.astype(int), rule.weights)
    np.testing.assert_allclose(found, 0.7 * masses + 0.3 * (np.arange(40) == 0), atol=1e-12)


def test_a_continuous_law_with_an_atom_at_zero():
    rule = rule_of(lambda: dist.discrete.HurdleProbs(dist.LogNormal(1.0, 0.5), 0.3))
    atom = rule.points == 0
    assert rule.weights[atom].sum() == pytest.approx(0.3) and not rule.gaps[atom].any()
    assert_integrates(
        rule._replace(weights=rule.weights * ~atom / 0.7), CONTINUOUS["transformed"][1]
    )


def test_heckman_has_the_inverse_mills_ratio():
    rule = rule_of(lambda: Heckman(1.0, 0.4, 2.0, -0.6))
    outcome, selected = rule.weights @ rule.points
    assert [rule.weights.sum(), selected] == pytest.approx([1, stats.norm.cdf(0.4)], abs=1e-5)
    mills = stats.norm.pdf(0.4) / stats.norm.cdf(0.4)
    assert outcome / selected == pytest.approx(1 - 0.6 * 2 * mills, abs=1e-4)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("name", ["normal", "weibull", "by density, interval"])
def test_censored_tails(name, upper):
    make, reference = CONTINUOUS[name]
    levels = np.array([0.001, 0.2, 0.5, 0.9, 0.999])
    limits, sd = reference.ppf(levels), reference.std()
    tail = jax.jit(lambda y: rules.tail(make(), y, y.shape, rules.Grid(32), upper=upper))(limits)
    points, weights = np.asarray(tail.points[..., 0]), np.asarray(tail.weights)
    assert np.all(points >= limits if upper else points <= limits)
    ends = [(level, 1) if upper else (0, level) for level in levels]
    means = [integrate.quad(reference.ppf, a, b, epsrel=1e-5)[0] / (b - a) for a, b in ends]
    np.testing.assert_allclose(np.sum(weights * points, axis=0), means, atol=0.01 * sd)


def test_a_random_shift_makes_a_coarse_rule_unbiased():
    def narrow_bump(key, n):
        points, weights, *_ = rules.rule(dist.Gamma(3.0, 1.0), (n,), rules.Grid(28, key))
        return jnp.sum(weights * (jnp.abs(points[..., 0] - 3) < 0.1), axis=0)

    bump = jax.jit(narrow_bump, static_argnums=1)
    found, expected = (
        np.asarray(bump(jax.random.key(0), 20_000)),
        np.ptp(stats.gamma.cdf([2.9, 3.1], 3)),
    )
    assert abs(found.mean() - expected) < 4 * stats.sem(found) < abs(bump(None, 1)[0] - expected)


def test_each_row_gets_its_own_rule():
    rates = np.array([[0.5, 30.0, 2000.0], [4.0, 1.0, 300.0]])
    rule = jax.jit(lambda r: build(dist.Poisson(r), r.shape, rules.Grid(40)))(rates)
    means = np.sum(np.asarray(rule.weights) * np.asarray(rule.points)[..., 0], axis=0)
    np.testing.assert_allclose(means, rates.ravel(), rtol=TOLERANCE)


def test_what_has_no_rule_or_closed_form_says_so():
    with pytest.raises(NotImplementedError):
        rules.rule(dist.Normal(np.zeros(2)).to_event(1), (1,), rules.Grid(32))
    with pytest.raises(NotImplementedError):
        rules.normals(dist.Laplace(), (1,))
