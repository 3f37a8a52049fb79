"""Times, Student's t and extra zeros: against SciPy, differences, and sums over their values."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from numpyro_mmd._families import closed, location_scale
from numpyro_mmd._families.quadrature import Grid
from numpyro_mmd._families.zeros import WithZeros

POWER, STEP = 0.2, 1e-5
FIRST, SECOND, THIRD = np.array([[-1.5, 0.2, 1.7], [-1.2, 0.3, -0.2], [0.1, 1.5, 3]])
#: Each law with SciPy's at the same predictors.
TIMES = {
    location_scale.Weibull: lambda m, s: stats.weibull_min(np.exp(-s), 0, np.exp(m)),
    location_scale.LogNormal: lambda m, s: stats.lognorm(np.exp(s), 0, np.exp(m)),
    location_scale.LogLogistic: lambda m, s: stats.fisk(np.exp(-s), 0, np.exp(m)),
    location_scale.Tobit: lambda m, s: stats.norm(m, np.exp(s)),
}
PLAIN = TIMES | {
    location_scale.StudentT: lambda m, s, df: stats.t(np.exp(df), m, np.exp(s)),
    closed.Normal: lambda m, s: stats.norm(m, np.exp(s)),
}
BASES = {
    closed.Poisson: lambda m: stats.poisson(np.exp(m)),
    closed.NegativeBinomial: lambda m, k: stats.nbinom(np.exp(k), special.expit(k - m)),
    closed.Gamma: lambda m, k: stats.gamma(np.exp(k), 0, np.exp(m - k)),
    location_scale.Weibull: TIMES[location_scale.Weibull],
}
CASES = [(kind, False) for kind in PLAIN] + [(kind, True) for kind in BASES]
every_law = pytest.mark.parametrize(("kind", "zeros"), CASES)


def predictors(kind, zeros):
    count = {closed.Poisson: 1, location_scale.StudentT: 3}.get(kind, 2)
    return [FIRST, SECOND, THIRD][:count] + [THIRD - 1.5] * zeros


def law_of(kind, zeros, eta):
    return WithZeros(kind(eta[:-1]), eta[-1]) if zeros else kind(eta)


def truth(kind, zeros):
    """Values (m, 3), their masses, and their log-densities, from SciPy alone."""
    eta = predictors(kind, zeros)
    law = BASES[kind](*eta[:-1]) if zeros else PLAIN[kind](*eta)
    if hasattr(law.dist, "pmf"):
        values = np.arange(600.0)[:, None] + 0 * FIRST
        masses = densities = law.pmf(values)
    else:
        z = np.linspace(-7, 7, 801)[:, None]
        values = np.where(z < 0, law.ppf(special.ndtr(z)), law.isf(special.ndtr(-z)))
        masses, densities = stats.norm.pdf(z) * (z[1] - z[0]) + 0 * FIRST, law.pdf(values)
    if zeros:
        gate, own = special.expit(eta[-1]), values == 0
        at_zero = gate + (1 - gate) * np.sum(masses * own, axis=0)
        values, masses, densities = (
            np.vstack([first, rest[~own[:, 0]] * factor])
            for first, rest, factor in (
                (0 * gate, values, 1), (at_zero, masses, 1 - gate), (at_zero, densities, 1 - gate)
            )
        )  # fmt: skip
    kept = (densities > 1e-250).all(axis=1)
    return values[kept], masses[kept], np.log(densities[kept])


def slopes(function, eta):
    def at(j, step):
        return function([value + step * (j == k) for k, value in enumerate(eta)])

    return np.array([(at(j, STEP) - at(j, -STEP)) / (2 * STEP) for j in range(len(eta))])


@every_law
def test_the_density_is_scipys_and_the_scores_are_its_slopes(kind, zeros):
    eta, (values, _, logs) = predictors(kind, zeros), truth(kind, zeros)
    law = law_of(kind, zeros, eta)
    np.testing.assert_allclose(law.density(values), logs, atol=1e-8)
    expected = slopes(lambda at: law_of(kind, zeros, at).density(values), eta)
    np.testing.assert_allclose(law.scores(values), expected, rtol=1e-6, atol=1e-6)


@every_law
def test_entropy_and_information_are_their_expectations(kind, zeros):
    """A count's come from 16 nodes, which err by up to a hundredth."""
    law, (values, masses, logs) = law_of(kind, zeros, predictors(kind, zeros)), truth(kind, zeros)
    within = 1e-2 if kind is closed.NegativeBinomial else 3e-4
    natural = logs + law.log_jacobian(values[..., None])
    np.testing.assert_allclose(law.entropy(), -np.sum(masses * natural, axis=0), atol=within)
    scores = np.array(law.scores(values))
    roots = [[root.get(j, 0) + 0 * FIRST for j in range(len(scores))] for root in law.roots()]
    np.testing.assert_allclose(
        np.einsum("kin,kjn->ijn", roots, roots),
        np.einsum("mn,imn,jmn->ijn", masses, scores, scores),
        rtol=within,
        atol=within,
    )


@every_law
def test_the_fisher_kernels_weights_average_one_and_its_features_zero(kind, zeros):
    law, (values, masses, _) = law_of(kind, zeros, predictors(kind, zeros)), truth(kind, zeros)
    weights, features = map(
        np.array, zip(*(law.weighted_scores(y, POWER, 128) for y in values), strict=True)
    )
    np.testing.assert_allclose(np.sum(masses * weights, axis=0), 1, atol=1e-4)
    np.testing.assert_allclose(np.einsum("mn,mjn->jn", masses, features), 0, atol=1e-4)


@every_law
def test_nodes_and_draws_follow_the_law(kind, zeros):
    law, (values, masses, _) = law_of(kind, zeros, predictors(kind, zeros)), truth(kind, zeros)
    expected, (points, weights, _) = np.sum(masses * np.tanh(values), axis=0), law.nodes(Grid(128))
    np.testing.assert_allclose(np.sum(weights * np.tanh(points), axis=0), expected, atol=0.01)
    draws = np.tanh(law.draw(np.random.default_rng(0), (40_000, 3)))
    assert np.all(np.abs(draws.mean(axis=0) - expected) < 4 * stats.sem(draws))


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize("side", [-1.0, 1.0])
def test_a_censored_row_stands_for_its_tail(kind, side):
    eta, sides = [FIRST, SECOND], [np.array([side, 0, side])]
    law, theirs, y = kind(eta, sides), TIMES[kind](*eta), np.array([0.3, 1.1, 2.0])
    tail = theirs.logsf(y) if side > 0 else theirs.logcdf(y)
    expected = np.where(sides[0], tail, theirs.logpdf(y))
    np.testing.assert_allclose(law.log_likelihood(y[:, None])[0], expected)
    expected = slopes(lambda at: kind(at, sides).log_likelihood(y[:, None])[0], eta)
    np.testing.assert_allclose(law.observed_scores(y), expected, rtol=1e-6, atol=1e-8)

    def in_the_tail(share):
        values = (theirs.isf if side > 0 else theirs.ppf)(share * np.exp(tail))
        return np.where(sides[0], values, y)

    def stacked(weights, features):
        return np.array([weights, *features])

    expected = integrate.quad_vec(
        lambda share: stacked(*kind(eta).weighted_scores(in_the_tail(share), POWER, 0)), 0, 1, 1e-7
    )[0]
    np.testing.assert_allclose(stacked(*law.weighted_scores(y, POWER, 0)), expected, atol=1e-6)
    points, weights, _ = law.observation(y[:, None], 32)
    expected = integrate.quad_vec(lambda share: np.tanh(in_the_tail(share)), 0, 1, 1e-6)[0]
    np.testing.assert_allclose(np.sum(weights * np.tanh(points[..., 0]), 0), expected, atol=1e-4)


def test_no_extreme_parameter_gives_a_row_a_high_likelihood():
    """The start would prefer such a fit to the right one."""
    counts, huge = np.arange(30.0), np.array([60.0])
    found = closed.NegativeBinomial([np.ones(30), huge]).density(counts)
    np.testing.assert_allclose(found, stats.poisson(np.e).logpmf(counts), atol=1e-5)
    with np.errstate(all="ignore"):
        assert location_scale.Weibull([np.zeros(1), -(huge**100)]).density(huge) == -np.inf
