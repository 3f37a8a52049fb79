import jax
import numpy as np
import pytest
from scipy import special, stats

from numpyro_mmd._core.program import Measure
from numpyro_mmd._jax.backends import gammaln
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._kernels.kernels import Gaussian
from numpyro_mmd._kernels.series import fixed_witness


@pytest.mark.parametrize("bandwidth", [0.3, 1, 1.9, 5])
@pytest.mark.parametrize("mean", [0.5, 12])
def test_the_series_gives_what_all_pairs_do(mean, bandwidth):
    weights = stats.poisson.pmf(np.arange(40), mean)
    x = 100 + np.arange(40) / (bandwidth * np.sqrt(mean))
    measure = Measure(x[:, None, None], weights[:, None])
    with precise():
        found = np.asarray(jax.jit(lambda c: fixed_witness(Gaussian(1.0), c, c))(measure))[:, 0]
    expected = np.exp(-((x[:, None] - x) ** 2) / 2) @ weights
    for values in (found, fixed_witness(Gaussian(1.0), measure, measure)[:, 0]):
        assert weights @ np.abs(values - expected) < 2e-4


def test_the_quick_log_gamma():
    x = np.geomspace(1e-8, 1e12, 200)
    with precise():
        values, slopes = map(np.asarray, jax.vmap(jax.value_and_grad(gammaln))(x))
    np.testing.assert_allclose(values, special.gammaln(x), rtol=1e-12, atol=1e-11)
    np.testing.assert_allclose(slopes, special.digamma(x), rtol=1e-10, atol=1e-10)
