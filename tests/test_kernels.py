import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

from numpyro_mmd import kernels
from numpyro_mmd._kernels.kernels import is_smooth

bandwidths = st.floats(0.05, 20)
radial = st.one_of(
    *(st.builds(kind, bandwidths) for kind in (kernels.Gaussian, kernels.Laplace, kernels.Cauchy)),
    st.builds(kernels.Matern, bandwidths, st.sampled_from([0.5, 1.5, 2.5, 7.5])),
)


@settings(max_examples=60)
@given(
    radial | st.builds(kernels.Warped, radial), arrays(float, (8, 2), elements=st.floats(-50, 50))
)
def test_symmetric_bounded_and_positive_semi_definite(kernel, points):
    with jax.enable_x64(True):
        gram = np.asarray(kernel(points[:, None], points[None]))
    np.testing.assert_allclose(gram, gram.T, atol=1e-12)
    np.testing.assert_allclose(np.diag(gram), 1)
    assert gram.min() >= 0 and gram.max() <= 1 + 1e-12
    assert np.linalg.eigvalsh(gram).min() > -1e-9


def test_formulas():
    x, y = np.array([1.0, 2.0]), np.array([4.0, 6.0])
    assert kernels.Gaussian(2)(x, y) == pytest.approx(np.exp(-25 / 8), rel=1e-5)
    assert kernels.Laplace(2)(x, y) == pytest.approx(np.exp(-2.5), rel=1e-5)
    assert kernels.Cauchy(2)(1.0, 6.0) == pytest.approx(1 / (1 + 25 / 4), rel=1e-5)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 6.5, 40.5])
def test_matern_equals_its_bessel_form(nu):
    r = np.sqrt(2 * nu) * 1.3 / 0.9
    expected = 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)
    assert kernels.Matern(0.9, nu=nu)(0.0, 1.3) == pytest.approx(expected, rel=1e-5)


def test_warping_follows_the_paper_and_is_accurate_near_zero():
    def psi(v):
        return 0.5 + (np.sqrt(v**2 + 4) - 2) / (2 * v)

    kernel = kernels.Warped(kernels.Laplace(0.1))
    assert kernel(3.0, -1.0) == pytest.approx(np.exp(-(psi(3.0) - psi(-1.0)) / 0.1), rel=1e-4)
    assert jax.grad(lambda v: kernel(v, -1.0))(0.0) == pytest.approx(
        -float(kernel(0.0, -1.0)) / 0.8, rel=1e-4
    )


@pytest.mark.parametrize(
    "build",
    [lambda: kernels.Gaussian(0), lambda: kernels.Laplace(np.nan), lambda: kernels.Matern(1, nu=2)],
)
def test_invalid_settings(build):
    with pytest.raises(ValueError, match="must be"):
        build()


class Tent(kernels.Gaussian):
    def _of_square(self, square):
        return np.maximum(1 - np.sqrt(square), 0)


@pytest.mark.parametrize("warp", [lambda kernel: kernel, kernels.Warped])
@pytest.mark.parametrize(
    "radial",
    [kind(1.0) for kind in (kernels.Gaussian, kernels.Laplace, kernels.Cauchy, Tent)]
    + [kernels.Matern(1.0, nu) for nu in (0.5, 1.5)],
)
def test_a_kernel_is_smooth_unless_it_has_a_kink(radial, warp):
    """Near 0 a kernel falls in proportion to the distance at a kink, and else to its square."""
    kernel = warp(radial)
    with jax.enable_x64(True):
        near, far = (1 - float(kernel(0.0, gap)) for gap in (1e-3, 2e-3))
    assert far / near == pytest.approx(4 if is_smooth(kernel) else 2, rel=0.01)
