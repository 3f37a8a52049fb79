"""Normal, gamma, Poisson, negative binomial, binomial and Bernoulli."""

import math
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._base.types import Array
from .._core.program import LABEL_SPREAD, SPREAD_NODES, Measure, Wave
from .base import LARGEST_LOG, ClosedForm, Counts, log
from .quadrature import Grid, Nodes

#: A Poisson's entropy is a power series of _POISSON_TERMS terms for rate < _SMALL_RATE, and
#: otherwise its asymptotic series, whose error is below 3e-4.
_SMALL_RATE, _POISSON_TERMS = 6, 22
_POISSON_SERIES = [math.lgamma(k + 1) / math.factorial(k) for k in range(_POISSON_TERMS)]
#: NumPy draws no count with a larger mean.
_LARGEST_RATE = 1e18
#: Beyond this a negative binomial is a Poisson, and its differences of log Γ are lost to rounding.
_POISSON_LOG_SHAPE = 20.0
NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


class Normal(ClosedForm, distributions=[dist.Normal]):
    """η is the mean, and the log of the standard deviation."""

    @classmethod
    def of(cls, law: Any) -> Self:
        return cls((1.0 * jnp.asarray(law.loc), log(law.scale)))

    @cached_property
    def sd(self) -> Any:
        return self.xp.exp(self.eta[1])

    def density(self, y: Any) -> Any:
        z = (y - self.eta[0]) / self.sd
        return (0.5 - NORMAL_ENTROPY - self.eta[1]) - 0.5 * z * z

    def scores(self, y: Any) -> list[Any]:
        z = (y - self.eta[0]) / self.sd
        return [z / self.sd, z * z - 1]

    def entropy(self) -> Any:
        return NORMAL_ENTROPY + self.eta[1]

    def precisions(self) -> list[Any]:
        return [1 / self.sd**2, 2.0]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        level = power * (0.5 - self.entropy()) - math.log1p(power) / 2
        return [level, 0.0, -power / (1 + power)]

    def nodes(self, grid: Grid) -> Nodes:
        t, weights = grid.normal(self.eta[0].shape)
        return Nodes(self.eta[0] + self.sd * t, weights, self.sd * self.xp.gradient(t, axis=0))

    def spread(self, key: Any) -> tuple[Array, Array]:
        return self.eta[0][:, None], self.xp.broadcast_to(self.sd, self.eta[0].shape)[:, None]

    def normals(self) -> Measure:
        mean, sd = self.spread(None)
        return Measure(mean[None], np.ones((1, len(mean))), sd[None])

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.eta[0] + self.sd * rng.standard_normal(shape)

    def distribution(self) -> Any:
        return dist.Normal(self.eta[0], self.sd)


class _Dispersed(ClosedForm):
    """η is the log of the mean, and that of the shape k.

    The characteristic function is (1 + re - i im)⁻ᵏ, where re and im are multiples of mean / k.
    """

    @classmethod
    def of(cls, law: Any) -> Self:
        log_shape = log(law.concentration)
        return cls((log_shape - log(law.rate), log_shape))

    @cached_property
    def mean(self) -> Any:
        return self.xp.exp(self.eta[0])

    @cached_property
    def shape(self) -> Any:
        return self.xp.exp(self.eta[1])

    @cached_property
    def scale(self) -> Any:
        return self.mean / self.shape

    def _unless_extreme(self, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """NumPyro's laws divide by the mean, so their derivatives overflow where its square does.

        A row without a spread is dropped, and so never reaches NUTS or the bootstrap.
        """
        usable = abs(self.eta[0][:, None]) < LARGEST_LOG / 2
        return found[0], self.xp.where(usable, found[1], np.nan)

    def _wave(self, t: Any, re: Any, im: Any) -> Wave:
        xp, shape, rise = self.xp, self.shape, re * (1 + re) + im * im
        log_modulus, angle = -shape / 2 * xp.log1p(re + rise), xp.arctan(im / (1 + re))
        share = shape / (1 + re + rise)
        by_mean = -share * rise, share * im
        by_shape = log_modulus - by_mean[0], shape * angle - by_mean[1]
        return Wave(log_modulus, shape * (angle - t * self.scale), [by_mean, by_shape])


class Gamma(_Dispersed, distributions=[dist.Gamma]):
    def density(self, y: Any) -> Any:
        xp, shape = self.xp, self.shape
        power = (shape - 1) * xp.log(xp.where((shape == 1) & (y == 0), 1, y))
        level = shape * (self.eta[1] - self.eta[0]) - self.special.gammaln(shape)
        return level + power - y / self.scale

    def scores(self, y: Any) -> list[Any]:
        ratio, shape = y / self.mean, self.shape
        gap = self.eta[1] - self.special.digamma(shape)
        return [shape * (ratio - 1), shape * (gap + self.xp.log(y) - self.eta[0] + 1 - ratio)]

    def log_jacobian(self, y: Array) -> Any:
        return self.xp.log(y[..., 0])

    def entropy(self) -> Any:
        shape, f = self.shape, self.special
        return shape + f.gammaln(shape) - shape * f.digamma(shape) + 0 * self.eta[0]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        """The weighted law is a gamma of the same mean, with 1 + α times the shape."""
        f, shape, more = self.special, self.shape, (1 + power) * self.shape
        level = f.gammaln(more) - more * math.log1p(power) - (1 + power) * f.gammaln(shape)
        gap = f.digamma(more) - f.digamma(shape) - math.log1p(power)
        return [level + 0 * self.eta[0], 0.0, shape * gap]

    def precisions(self) -> list[Any]:
        own = self.shape * (self.shape * self.special.trigamma(self.shape) - 1)
        return [self.shape, self.xp.clip(own, 0.5, 1)]  # Its limits, which rounding would cross.

    def extent(self) -> tuple[Any, Any, Any]:
        return self.mean, self.mean / self.xp.sqrt(self.shape), self.scale

    def characteristic(self, t: Any) -> Wave:
        return self._wave(t, 0.0, t * self.scale)

    def nodes(self, grid: Grid) -> Nodes:
        """The trapezoid rule on the log scale. The weights do not depend on the mean."""
        xp, (t, cells) = self.xp, grid.thinning(self.eta[0].shape)
        scale = xp.sqrt(xp.log1p(1 / self.shape))
        ratios = xp.exp(scale * t)
        density = xp.exp(Gamma((0.0, self.eta[1])).density(ratios))
        gaps = scale * cells * ratios
        weights = xp.where(xp.isfinite(density), density * gaps, 0)
        return Nodes(self.mean * ratios, weights, self.mean * gaps)

    def spread(self, key: Any) -> tuple[Array, Array]:
        *_, centre, spread = type(self)((0 * self.eta[1], self.eta[1])).rule(SPREAD_NODES)
        return self._unless_extreme((self.mean[:, None] * centre, self.mean[:, None] * spread))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.scale * rng.standard_gamma(self.shape, shape)

    def distribution(self) -> Any:
        return dist.Gamma(self.shape, 1 / self.scale)


class Exponential(Gamma, distributions=[dist.Exponential]):
    """Its log shape is 0, so it has no spike. Its known quantiles reach further into the tail."""

    log_jacobian, tilted = ClosedForm.log_jacobian, ClosedForm.tilted

    def entropy(self) -> Any:
        return 1 + self.eta[0]

    @classmethod
    def of(cls, law: Any) -> Self:
        return cls((-log(law.rate), jnp.zeros(())))

    def nodes(self, grid: Grid) -> Nodes:
        t, weights = grid.normal(self.eta[0].shape)
        points = self.mean * -self.special.log_ndtr(-t)
        return Nodes(points, weights, self.xp.gradient(points, axis=0))

    def distribution(self) -> Any:
        return dist.Exponential(1 / self.mean)


def _poisson_draws(rng: np.random.Generator, rates: np.ndarray) -> np.ndarray:
    drawable = rates < _LARGEST_RATE
    return np.where(drawable, rng.poisson(np.where(drawable, rates, 0)), rates)


class Poisson(Counts, distributions=[dist.Poisson]):
    """η is the log of the mean."""

    @classmethod
    def of(cls, law: Any) -> Self:
        return cls((log(law.rate),))

    @cached_property
    def moments(self) -> tuple[Any, Any]:
        return (self.xp.exp(self.eta[0]),) * 2

    def _times_log_mean(self, y: Any) -> Any:
        return y * self.xp.where(y == 0, 0, self.eta[0])  # An exposure of 0 gives 0 log 0 = 0.

    def density(self, y: Any) -> Any:
        # A count of 0 stays certain where a link lets the mean fall below 0, and so has no log.
        # Or the start would stop at the first such row, whose information is then infinite.
        mean = self.xp.where(self.xp.isnan(self.eta[0]), 0, self.moments[0])
        return self._times_log_mean(y) - mean - self.special.gammaln(y + 1.0)

    def scores(self, y: Any) -> list[Any]:
        return [y - self.moments[0]]

    def precisions(self) -> list[Any]:
        return [self.moments[0]]

    def entropy(self) -> Any:
        xp, rate = self.xp, self.moments[0]
        low, high = xp.minimum(rate, _SMALL_RATE), xp.maximum(rate, _SMALL_RATE)
        series: Any = 0.0
        for coefficient in reversed(_POISSON_SERIES):
            series = series * low + coefficient
        small = low - self._times_log_mean(low) + xp.exp(-low) * series
        correction = (1 / 12 + (1 / 24 + 19 / 360 / high) / high) / high
        large = NORMAL_ENTROPY + xp.log(high) / 2 - correction
        return xp.where(rate < _SMALL_RATE, small, large)

    def extent(self) -> tuple[Any, Any, Any]:
        return self.moments[0], self.xp.sqrt(self.moments[1]), 0.5

    def characteristic(self, t: Any) -> Wave:
        rate, (sine, versine) = self.moments[0], self.special.sine_and_versine(t)
        log_modulus = -rate * versine
        return Wave(log_modulus, rate * (sine - t), [(log_modulus, rate * sine)])

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return _poisson_draws(rng, np.broadcast_to(self.moments[0], shape))

    def distribution(self) -> Any:
        return dist.Poisson(self.moments[0])


_NEGATIVE_BINOMIALS = (
    dist.NegativeBinomial2,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)


class NegativeBinomial(_Dispersed, Counts, distributions=[dist.GammaPoisson, *_NEGATIVE_BINOMIALS]):
    """The variance is mean + mean² / k."""

    knots = (16, 16)  # Rows may differ in both, and must still share them. The error is 1e-3.

    @cached_property
    def shape(self) -> Any:
        return self.xp.exp(self.xp.minimum(self.eta[1], _POISSON_LOG_SHAPE))

    @cached_property
    def moments(self) -> tuple[Any, Any]:
        return self.mean, self.mean * (1 + self.scale)

    def density(self, y: Any) -> Any:
        gammaln, shape, xp = self.special.gammaln, self.shape, self.xp
        choose = gammaln(y + shape) - gammaln(shape) - gammaln(y + 1.0)
        return choose - shape * xp.log1p(self.scale) - y * xp.log1p(1 / self.scale)

    def log_jacobian(self, y: Array) -> Any:
        return self.xp.log1p(y[..., 0])

    def scores(self, y: Any) -> list[Any]:
        digamma, shape, by_mean = self.special.digamma, self.shape, y - self.mean
        by_mean = by_mean / (1 + self.scale)
        gap = digamma(y + shape) - digamma(shape) - self.xp.log1p(self.scale)
        return [by_mean, shape * gap - by_mean]

    def precisions(self) -> list[Any]:
        return [
            self.mean / (1 + self.scale),
            self.expectation(lambda law, y: law.scores(y)[1] ** 2),
        ]

    def spread(self, key: Any) -> tuple[Array, Array]:
        return self._unless_extreme(super().spread(key))

    def extent(self) -> tuple[Any, Any, Any]:
        return self.mean, self.xp.sqrt(self.moments[1]), self.scale + 0.5

    def characteristic(self, t: Any) -> Wave:
        sine, versine = self.special.sine_and_versine(t)
        return self._wave(t, self.scale * versine, self.scale * sine)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return _poisson_draws(rng, self.scale * rng.standard_gamma(self.shape, shape))

    def distribution(self) -> Any:
        return dist.GammaPoisson(self.shape, 1 / self.scale)


class Binomial(Counts, distributions=[dist.BinomialLogits, dist.BinomialProbs]):
    """η is the log-odds, and the number of trials is given."""

    @classmethod
    def of(cls, law: Any) -> Self:
        return cls((1.0 * jnp.asarray(law.logits),), (1.0 * jnp.asarray(law.total_count),))

    @cached_property
    def largest(self) -> Any:
        return self.given[0]

    @cached_property
    def chances(self) -> tuple[Any, Any]:
        """Of a failure and of a success."""
        return self.special.expit(-self.eta[0]), self.special.expit(self.eta[0])

    @cached_property
    def moments(self) -> tuple[Any, Any]:
        mean = self.largest * self.chances[1]
        return mean, mean * self.chances[0]

    def density(self, y: Any) -> Any:
        f, trials = self.special, self.largest
        choose = f.gammaln(trials + 1.0) - f.gammaln(y + 1.0) - f.gammaln(trials - y + 1.0)
        return choose - y * f.softplus(-self.eta[0]) - (trials - y) * f.softplus(self.eta[0])

    def scores(self, y: Any) -> list[Any]:
        return [y * self.chances[0] - (self.largest - y) * self.chances[1]]

    def precisions(self) -> list[Any]:
        return [self.moments[1]]

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        drawn = rng.binomial(self.largest.astype(int), np.nan_to_num(self.chances[1]), shape)
        return drawn + 0 * self.chances[1]

    def distribution(self) -> Any:
        return dist.BinomialLogits(self.eta[0], self.largest.astype(int))


class Bernoulli(Binomial, distributions=[dist.BernoulliLogits, dist.BernoulliProbs]):
    """η is the log-odds. Its two values are labels, which have no distance."""

    @classmethod
    def of(cls, law: Any) -> Self:
        return cls((1.0 * jnp.asarray(law.logits),))

    @cached_property
    def largest(self) -> Any:
        return np.ones(1)

    def density(self, y: Any) -> Any:
        return -self.special.softplus((1 - 2 * y) * self.eta[0])

    def entropy(self) -> Any:
        size = abs(self.eta[0])
        odds = self.xp.exp(-size)
        return self.xp.log1p(odds) + size * odds / (1 + odds)

    def probabilities(self) -> Array:
        return self.xp.stack(self.chances, axis=-1)

    def nodes(self, grid: Grid) -> Nodes:
        weights = self.xp.stack(self.chances)
        return Nodes(np.indices(weights.shape, float)[0], weights, np.zeros(weights.shape))

    def spread(self, key: Any) -> tuple[Array, Array]:
        zeros = np.zeros((len(self.eta[0]), 1))
        return zeros, zeros + LABEL_SPREAD

    def distribution(self) -> Any:
        return dist.BernoulliLogits(self.eta[0])
