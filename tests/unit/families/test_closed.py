"""The closed forms against SciPy, and each derivative written by hand against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from numpyro_mmd._base.types import Inputs
from numpyro_mmd._core.data import Block, KernelScaling
from numpyro_mmd._core.predictors import Eta
from numpyro_mmd._core.program import SPREAD_NODES, Response
from numpyro_mmd._families import closed
from numpyro_mmd._families.quadrature import Grid
from numpyro_mmd._jax.cache import Keyed
from numpyro_mmd._kernels import loss, slopes
from numpyro_mmd._kernels.gradients import Route, with_baseline
from numpyro_mmd._kernels.kernels import Gaussian
from numpyro_mmd._kernels.shortcuts import by_normal, by_spectrum
from numpyro_mmd._model.formula.families import LINKS
from numpyro_mmd._model.tracer.families import Closed
from numpyro_mmd._rows.families import Families

FIRST, SECOND = np.array([-2, -0.3, 0, 0.8, 2.5]), np.log([2, 0.7, 1, 3, 12])
COUNTS, TRIALS = np.array([0.0, 2, 1, 3, 9]), np.array([3.0, 2, 40, 7, 12])
#: Each family's predictors, its responses, and SciPy's law.
CASES = {
    closed.Normal: (Eta([FIRST, SECOND]), COUNTS - 0.4, stats.norm(FIRST, np.exp(SECOND))),
    closed.Gamma: (
        Eta([FIRST, SECOND]), COUNTS + 0.1, stats.gamma(np.exp(SECOND), 0, np.exp(FIRST - SECOND))
    ),
    closed.Poisson: (Eta([FIRST]), COUNTS, stats.poisson(np.exp(FIRST))),
    closed.NegativeBinomial: (
        Eta([FIRST, SECOND]), COUNTS, stats.nbinom(np.exp(SECOND), special.expit(SECOND - FIRST))
    ),
    closed.Binomial: (
        Eta([FIRST], [TRIALS]), COUNTS, stats.binom(TRIALS.astype(int), special.expit(FIRST))
    ),
    closed.Bernoulli: (Eta([FIRST]), COUNTS % 2, stats.bernoulli(special.expit(FIRST))),
}  # fmt: skip
SPECTRAL = [closed.Gamma, closed.Poisson, closed.NegativeBinomial]
SCALE = np.array([1.0, 2.5, 2, 4, 9])
every_family = pytest.mark.parametrize("kind", CASES)


def by_autodiff(function, eta):
    """(k, ..., n): each row's slope in its own predictors."""
    found = jax.jit(jax.jacfwd(lambda u: function([v + u[j] for j, v in enumerate(eta.values)])))
    return np.moveaxis(found(np.zeros(len(eta.values))), -1, 0)


@every_family
@pytest.mark.parametrize("xp", [np, jnp])
def test_density_and_entropy_are_scipys(kind, xp):
    eta, y, truth = CASES[kind]
    run = jax.jit if xp is jnp else lambda function: function
    density, entropy = run(lambda eta, y: (kind(*eta).density(y), kind(*eta).entropy()))(eta, y)
    expected = truth.logpmf(y) if hasattr(truth.dist, "pmf") else truth.logpdf(y)
    assert isinstance(density, jax.Array) == (xp is jnp)
    np.testing.assert_allclose(density, expected, atol=1e-10)
    # It is that of the natural scale.
    values = truth.ppf((np.arange(20_000)[:, None] + 0.5) / 20_000)
    jacobian = {closed.Gamma: np.log, closed.NegativeBinomial: np.log1p}.get(kind, np.zeros_like)
    np.testing.assert_allclose(entropy, truth.entropy() - jacobian(values).mean(axis=0), atol=0.01)


@every_family
def test_scores_are_the_densitys_slopes(kind):
    eta, y, _ = CASES[kind]
    expected = by_autodiff(lambda values: kind(values, eta.given).density(y), eta)
    np.testing.assert_allclose(kind(*eta).scores(y), expected, atol=1e-9)


@every_family
def test_precisions_are_the_scores_covariance(kind):
    eta, _, truth = CASES[kind]
    scores = np.array(kind(*eta).scores(truth.ppf((np.arange(10**5)[:, None] + 0.5) / 10**5)))
    precisions = np.array(np.broadcast_arrays(*kind(*eta).precisions()))
    standard = scores / np.sqrt(precisions)[:, None]
    found = np.einsum("imn,jmn->nij", standard, standard) / scores.shape[1]
    # The information about a negative binomial's shape is a sum over only 16 nodes.
    tolerance = 0.05 if kind is closed.NegativeBinomial else 0.002
    np.testing.assert_allclose(found - np.eye(len(scores)), 0, atol=tolerance)


@every_family
def test_draws_have_scipys_law(kind):
    eta, _, truth = CASES[kind]
    draws = kind(*eta).samples(np.random.default_rng(0), count := 20_000)[..., 0]
    at = truth.ppf(0.6)
    # The Dvoretzky-Kiefer-Wolfowitz bound, at a level of 1e-5.
    assert np.all(abs(np.mean(draws <= at, axis=0) - truth.cdf(at)) < 2.5 / np.sqrt(count))


@every_family
def test_spreads_on_the_host_are_those_of_compiled_code(kind):
    eta = CASES[kind][0]
    eta = eta._replace(values=[FIRST + 0.007, *eta.values[1:]])  # Between two knots.
    centre, spread = jax.jit(lambda eta: Closed(kind).law(eta).rule(SPREAD_NODES)[3:])(eta)
    found = kind(*eta).spread(None)
    np.testing.assert_allclose((found[0] - centre) / spread, 0, atol=2e-3)
    np.testing.assert_allclose(found[1] / spread, 1, atol=2e-3)


def test_a_count_is_impossible_under_a_mean_of_zero():
    law = closed.Poisson([np.full(2, -np.inf)])
    np.testing.assert_array_equal(law.density(np.array([0.0, 1])), [0, -np.inf])
    np.testing.assert_array_equal(law.entropy(), 0)


def test_a_rows_spread_does_not_depend_on_the_other_rows():
    eta = np.random.default_rng(0).normal(1, 2, 500)
    together = closed.Poisson([eta]).spread(None)[1]
    np.testing.assert_allclose(closed.Poisson([eta[:3]]).spread(None)[1], together[:3], rtol=1e-12)


def test_the_normals_slopes():
    eta, y, _ = CASES[closed.Normal]
    expected = by_autodiff(lambda v: jnp.stack(by_normal(closed.Normal(v), y, SCALE)[:2]), eta)
    found = [np.broadcast_arrays(*pair) for pair in by_normal(closed.Normal(*eta), y, SCALE).slopes]
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("kind", SPECTRAL)
def test_the_spectrums_slopes(kind):
    eta, y, _ = CASES[kind]
    anchor = kind([v + 0.1 for v in eta.values])
    expected = by_autodiff(lambda v: jnp.stack(by_spectrum(kind(v), anchor, y, SCALE)[:2]), eta)
    found = by_spectrum(kind(*eta), anchor, y, SCALE).slopes
    np.testing.assert_allclose(found, expected, atol=1e-10)


def response_of(kind, labels):
    continuous = kind in (closed.Normal, closed.Gamma)
    return Response(
        kind="labels" if labels else "continuous" if continuous else "counts",
        density="exact", pathwise=False, score=True, nodes=True, sites=(),
    )  # fmt: skip


@pytest.mark.parametrize(
    "kind, labels, power",
    [(kind, False, 0) for kind in CASES]
    + [(kind, True, power) for kind in (closed.Bernoulli, closed.Binomial) for power in (0, 0.6)],
)
def test_terms_on_nodes_are_those_of_compiled_code(kind, labels, power):
    """There the law is NumPyro's, and the slopes are JAX's."""
    eta, y, _ = CASES[kind]
    scaling = KernelScaling((0.3 + 0 * y[:, None],), (SCALE[:, None],))
    if labels:
        eta, y = eta._replace(given=[np.minimum(n, 2) for n in eta.given]), y % 2
        table = np.random.default_rng(0).uniform(0.1, 1, (len(y), 3))
        scaling = scaling._replace(class_weights=(table,), class_offsets=(table / 5,))
    anchor, route = [v + 0.1 for v in eta.values], Route("nodes", 20, power=power)
    response, ones = response_of(kind, labels), np.ones((len(y), 1))
    integrand = loss.Integrand(
        Families((response,), (Closed(kind),)), Keyed(Gaussian(1.0), 0), (route,)
    )
    block = Block(
        Inputs(([*map(jnp.asarray, eta.given)],), ()), (y[:, None],), ones, ones > 0, scaling
    )

    def terms(values):
        given = [list(map(jnp.asarray, values))], [list(map(jnp.asarray, anchor))], block
        return loss.terms_of(
            integrand, *given, loss.Terms(ones), jax.random.key(0), one_sided=False
        )[:, 0].T

    laws = kind(*eta), kind(anchor, eta.given)
    found = slopes.own_terms(route, response, laws, y[:, None], scaling, 0, None)
    np.testing.assert_allclose(found[:3], jax.jit(terms)(eta.values), atol=1e-9)
    np.testing.assert_allclose(found.slopes, by_autodiff(terms, eta)[:, :2], atol=1e-9)


@pytest.mark.parametrize("route", [Route("shifted", 20), Route("score", 12)])
def test_the_slopes_of_random_weights(route):
    eta = CASES[closed.Gamma][0]
    law, anchor = closed.Gamma(*eta), closed.Gamma([v + 0.1 for v in eta.values])
    measure, centred = slopes.weighted(route, law, anchor, np.random.default_rng(0))[0]
    points, values = measure.points[..., 0], np.cos(measure.points[..., 0])
    before = anchor.nodes(Grid(route.size // 2, np.random.default_rng(0))).weights

    def mean(at):
        logs = closed.Gamma(at).density(points) - anchor.density(points)
        shifted = before * jnp.exp(logs) if route.kind == "shifted" else None
        weights = with_baseline(logs) if shifted is None else shifted / shifted.sum(axis=0)
        return jnp.sum(weights * values, axis=0)

    found = np.sum(np.array(law.scores(points)) * centred(values), axis=1)
    np.testing.assert_allclose(found, by_autodiff(mean, eta), atol=1e-9)


@pytest.mark.parametrize("name", LINKS)
def test_a_links_scales_and_their_slopes(name):
    link, eta = LINKS[name], np.array([0.2, 0.9, 1.7])
    scales = {link.mean: np.positive, link.log_mean: np.log, link.log_odds: special.logit}
    for scale, of_the_mean in ((s, f) for s, f in scales.items() if s):
        value, slope = scale(eta)
        np.testing.assert_allclose(value, of_the_mean(link.inverse(eta)))
        expected = jax.jvp(lambda x, scale=scale: scale(x)[0], (jnp.asarray(eta),), (np.ones(3),))[
            1
        ]
        np.testing.assert_allclose(1 if slope is None else slope, expected)
