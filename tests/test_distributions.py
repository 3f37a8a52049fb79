import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

from numpyro_mmd.distributions import Heckman
from tests.helpers import KEY, Z

LAW = Heckman(1.0, 0.3, 1.5, 0.6)


def test_density_is_the_bivariate_normal_integrated_over_selection():
    joint = stats.multivariate_normal([1.0, 0.3], [[1.5**2, 0.9], [0.9, 1]])
    for outcome in (-2.0, 0.0, 3.0):
        expected = integrate.quad(lambda v, outcome=outcome: joint.pdf([outcome, v]), 0, np.inf)[0]
        assert np.exp(LAW.log_prob(np.array([outcome, 1.0]))) == pytest.approx(expected, rel=1e-4)
    assert np.exp(LAW.log_prob(np.zeros(2))) == pytest.approx(stats.norm.cdf(-0.3), rel=1e-5)


def test_sampler_matches_density_and_moments():
    draws = np.asarray(LAW.sample(KEY, (50_000,)))
    assert LAW.support(draws).all()
    edges, grid = np.r_[-12, np.linspace(-1, 4, 11), 14], np.linspace(-12, 14, 26_001)
    density = np.exp(LAW.log_prob(np.column_stack([grid, np.ones_like(grid)])))
    mass = np.diff(np.interp(edges, grid, integrate.cumulative_trapezoid(density, grid, initial=0)))
    counts = np.histogram(draws[draws[:, 1] == 1, 0], edges)[0]
    expected = np.r_[mass, 1 - mass.sum()] * len(draws)
    assert stats.chisquare(np.r_[counts, len(draws) - counts.sum()], expected).pvalue > 1e-4
    for values, moment in ((draws, LAW.mean), ((draws - LAW.mean) ** 2, LAW.variance)):
        assert np.all(np.abs(values.mean(0) - moment) < Z * stats.sem(values))


def test_works_under_nuts():
    # Selection needs a covariate of its own. Without one only the outcomes' skewness tells the
    # sign of rho, and the posterior has a mode on each side of zero.
    z = np.linspace(-2, 2, 500)
    y = np.asarray(Heckman(1.0, z, 1.5, 0.6).sample(KEY))

    def model():
        loc = numpyro.sample("loc", dist.Normal(0, 5))
        rho = numpyro.sample("rho", dist.Uniform(-1, 1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", Heckman(loc, z, 1.5, rho), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(1))

    # The posterior on a grid. The rows that were not selected say nothing of loc or rho.
    loc, rho = np.meshgrid(np.linspace(-1, 3, 101), np.linspace(-0.98, 0.98, 99))
    selected = y[:, 1] == 1
    u, r = (y[selected, 0] - loc[..., None]) / 1.5, rho[..., None]
    rows = stats.norm.logpdf(u) + stats.norm.logcdf((z[selected] + r * u) / np.sqrt(1 - r**2))
    mass = special.softmax(rows.sum(-1) + stats.norm.logpdf(loc, 0, 5))
    for name, grid, truth in (("loc", loc, 1.0), ("rho", rho, 0.6)):
        draws, mean = np.asarray(mcmc.get_samples()[name]), np.sum(mass * grid)
        assert (
            abs(draws.mean() - mean) < Z * draws.std() / effective_sample_size(draws[None]) ** 0.5
        )
        assert abs(draws.mean() - truth) < Z * draws.std()
