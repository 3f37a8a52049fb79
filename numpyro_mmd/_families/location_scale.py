"""Laws of μ + σZ or of its exponential: those of survival times, the Tobit's and Student's t."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from .._base.types import Array
from .._core.jacobians import Factors
from .._core.program import ONE_SIGMA, SPREAD_NODES, Measure
from .._jax.backends import constant
from .base import ClosedForm
from .closed import NORMAL_ENTROPY
from .quadrature import Grid, Nodes

#: Gumbel's exp(z) is held at its value here, where its square is still finite.
_FURTHEST = 300.0
#: Beyond these degrees of freedom, rounding would spoil the differences of special functions.
_MOST_DF = 1e4


class Censorable(ClosedForm):
    """η is μ and log σ. If sides are given, they are 1 or -1 where Y lies above or below a value.

    A subclass gives the law of Z, whose density is f and whose score is ψ = -f' / f.
    """

    is_logged: ClassVar[bool] = True  #: whether it is log Y that is μ + σZ
    standard_entropy: ClassVar[float]
    #: The triangular root of the information about μ / σ and log σ.
    standard_roots: ClassVar[tuple[float, float, float]]

    @abstractmethod
    def log_f(self, z: Any) -> Any: ...

    @abstractmethod
    def psi(self, z: Any) -> Any: ...

    @abstractmethod
    def log_tail(self, z: Any, side: Any) -> Any:
        """Of the mass above z, or below it."""

    @abstractmethod
    def beyond(self, mass: Any, side: Any) -> Any:
        """The z whose tail has this mass."""

    @abstractmethod
    def log_power(self, k: float) -> float:
        """log ∫ fᵏ."""

    @abstractmethod
    def tilted_tail(self, z: Any, side: Any, k: float) -> Any:
        """The tail's share of ∫ fᵏ."""

    @cached_property
    def sigma(self) -> Any:
        return self.xp.exp(self.eta[1])

    def standardised(self, y: Any) -> Any:
        return ((self.xp.log(y) if self.is_logged else y) - self.eta[0]) / self.sigma

    def at(self, z: Any) -> Any:
        value = self.eta[0] + self.sigma * z
        return self.xp.exp(value) if self.is_logged else value

    def log_jacobian(self, y: Array) -> Any:
        return self.xp.log(y[..., 0]) if self.is_logged else 0.0

    def density(self, y: Any) -> Any:
        return self.log_f(self.standardised(y)) - self.eta[1] - self.log_jacobian(y[..., None])

    def scores(self, y: Any) -> list[Any]:
        psi = self.psi(z := self.standardised(y))
        return [psi / self.sigma, z * psi - 1]

    def entropy(self) -> Any:
        return self.standard_entropy + self.eta[1]

    def roots(self) -> list[Factors]:
        first, both, second = self.standard_roots
        return [{0: first / self.sigma, 1: both}, {1: second}]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        return [self.log_power(1 + power) - power * self.eta[1], 0.0, -power / (1 + power)]

    def cdf(self, y: Array) -> Any:
        return self.xp.exp(self.log_tail(self.standardised(y[:, 0]), -1))[:, None]

    def nodes(self, grid: Grid) -> Nodes:
        xp, (t, weights) = self.xp, grid.normal(self.eta[0].shape)
        points = self.at(self.beyond(self.special.ndtr(-xp.abs(t)), xp.where(t > 0, 1, -1)))
        return Nodes(points, weights, xp.gradient(points, axis=0))

    def spread(self, key: Any) -> tuple[Array, Array]:
        low, centre, high = (self.at(self.beyond(p, -1)) for p in (1 - ONE_SIGMA, 0.5, ONE_SIGMA))
        return centre[:, None], (high - low)[:, None] / 2

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.at(self.beyond(rng.random(shape), 1))

    def _unless_censored(self, exact: Any, z: Any, tail: Callable[[Any, Any], Any]) -> Any:
        """A tail takes a slow special function, which the host spares the other rows."""
        (side,) = self.given
        if self.xp is not np:
            return self.xp.where(side != 0, tail(z, side), exact)
        found, side = np.array(exact, order="C"), np.broadcast_to(side, z.shape).ravel()
        rows = np.flatnonzero(side != 0)
        found.ravel()[rows] = tail(z.take(rows), side[rows])
        return found

    def log_likelihood(self, y: Array) -> tuple[Any, Any]:
        if not self.given:
            return super().log_likelihood(y)
        z = self.standardised(y[..., 0])
        exact = self.log_f(z) - self.eta[1] - self.log_jacobian(y)
        return self._unless_censored(exact, z, self.log_tail), self.given[0] != 0

    def observed_scores(self, y: Any) -> list[Any]:
        """A censored row has its hazard in place of ψ."""
        if not self.given:
            return self.scores(y)

        def hazard(z: Any, side: Any) -> Any:
            return side * self.xp.exp(self.log_f(z) - self.log_tail(z, side))

        psi = self._unless_censored(self.psi(z := self.standardised(y)), z, hazard)
        return [psi / self.sigma, z * psi - (self.given[0] == 0)]

    def weighted_scores(self, y: Any, power: float, num_nodes: int) -> tuple[Any, list[Any]]:
        """Over a tail, fᵏ ψ and fᵏ (zψ - 1 / k) integrate to fᵏ / k and z fᵏ / k at its end.

        So a censored row has its own score over k = 1 + α, under the weight of its limit.
        """
        if not (self.given and power):
            return super().weighted_scores(y, power, num_nodes)
        (side,), z, k, xp = self.given, self.standardised(y), 1 + power, self.xp

        def mean_weight(z: Any, side: Any) -> Any:
            return self.tilted_tail(z, side, k) * xp.exp(-self.log_tail(z, side))

        at_limit = xp.exp(power * self.log_f(z) - self.log_power(k))
        first, second = self.observed_scores(y)
        share = xp.where(side != 0, at_limit / k, at_limit)
        slopes = share * first, share * (second + (side == 0) * power / k)
        weights = xp.nan_to_num(self._unless_censored(at_limit, z, mean_weight), posinf=0)
        return weights, [xp.where(at_limit > 0, slope, 0) for slope in slopes]

    def observation(self, y: Array, num_nodes: int) -> Measure:
        if not self.given:
            return super().observation(y, num_nodes)
        (side,), (t, weights), xp = self.given, Grid(num_nodes).normal(y.shape[:1]), self.xp
        mass = xp.exp(self.log_tail(self.standardised(y[:, 0]), side))
        points = self.at(self.beyond(mass * self.special.ndtr(t), side))
        points = xp.where((side != 0) & xp.isfinite(points), points, y[:, 0])
        return Measure(points[..., None], xp.broadcast_to(weights, points.shape))


class LogNormal(Censorable):
    standard_entropy, standard_roots = NORMAL_ENTROPY, (1.0, 0.0, math.sqrt(2))

    def log_f(self, z: Any) -> Any:
        return 0.5 - NORMAL_ENTROPY - 0.5 * z * z

    def psi(self, z: Any) -> Any:
        return z

    def log_tail(self, z: Any, side: Any) -> Any:
        return self.special.log_ndtr(-side * z)

    def beyond(self, mass: Any, side: Any) -> Any:
        return -side * self.special.ndtri(mass)

    def log_power(self, k: float) -> float:
        return (k - 1) * (0.5 - NORMAL_ENTROPY) - math.log(k) / 2

    def tilted_tail(self, z: Any, side: Any, k: float) -> Any:
        return self.special.ndtr(-side * z * math.sqrt(k))


class Tobit(LogNormal):
    is_logged = False


class Weibull(Censorable):
    """exp(Z) is exponential, and the Weibull's shape is 1 / σ."""

    standard_entropy = 1 + np.euler_gamma
    standard_roots = (1.0, 1 - np.euler_gamma, math.pi / math.sqrt(6))

    def _hazard(self, z: Any) -> Any:
        return self.xp.exp(self.xp.clip(z, -_FURTHEST, _FURTHEST))

    def log_f(self, z: Any) -> Any:
        return self.xp.where(z < _FURTHEST, z - self._hazard(z), -np.inf)

    def psi(self, z: Any) -> Any:
        return self._hazard(z) - 1

    def log_tail(self, z: Any, side: Any) -> Any:
        xp, hazard = self.xp, self._hazard(z)
        return xp.where(side < 0, xp.log(-xp.expm1(-hazard)), -hazard)

    def beyond(self, mass: Any, side: Any) -> Any:
        xp = self.xp
        return xp.log(-xp.where(side < 0, xp.log1p(-mass), xp.log(mass)))

    def log_power(self, k: float) -> float:
        return math.lgamma(k) - k * math.log(k)

    def tilted_tail(self, z: Any, side: Any, k: float) -> Any:
        below = self.special.gammainc(k, k * self._hazard(z))
        return self.xp.where(side < 0, below, 1 - below)


class LogLogistic(Censorable):
    standard_entropy, standard_roots = 2.0, (1 / math.sqrt(3), 0.0, math.sqrt(3 + math.pi**2) / 3)

    def log_f(self, z: Any) -> Any:
        return z - 2 * self.special.softplus(z)

    def psi(self, z: Any) -> Any:
        return self.xp.tanh(z / 2)

    def log_tail(self, z: Any, side: Any) -> Any:
        return -self.special.softplus(side * z)

    def beyond(self, mass: Any, side: Any) -> Any:
        return side * (self.xp.log1p(-mass) - self.xp.log(mass))

    def log_power(self, k: float) -> float:
        return 2 * math.lgamma(k) - math.lgamma(2 * k)

    def tilted_tail(self, z: Any, side: Any, k: float) -> Any:
        return self.special.betainc(k, k, self.special.expit(-side * z))


class StudentT(ClosedForm):
    """η is the centre, and the logs of the scale and of the degrees of freedom ν."""

    @cached_property
    def sigma(self) -> Any:
        return self.xp.exp(self.eta[1])

    @cached_property
    def df(self) -> Any:
        return self.xp.exp(self.xp.minimum(self.eta[2], 2 * math.log(_MOST_DF)))

    def _gap(self, function: Any, df: Any = None) -> Any:
        df = self.df if df is None else df
        return function((df + 1) / 2) - function(df / 2)

    @cached_property
    def _log_peak(self) -> Any:
        return self._gap(self.special.gammaln) - self.xp.log(math.pi * self.df) / 2 - self.eta[1]

    def density(self, y: Any) -> Any:
        z = (y - self.eta[0]) / self.sigma
        return self._log_peak - (self.df + 1) / 2 * self.xp.log1p(z * z / self.df)

    def scores(self, y: Any) -> list[Any]:
        z, df = (y - self.eta[0]) / self.sigma, self.df
        psi = (df + 1) * z / (df + z * z)
        by_df = df * (self._gap(self.special.digamma) - self.xp.log1p(z * z / df)) + z * psi - 1
        return [psi / self.sigma, z * psi - 1, by_df / 2]

    def log_jacobian(self, y: Array) -> Any:
        """On the scale of arcsinh(z / √ν) its tails are exponential, and so no surprise."""
        z = (y[..., 0] - self.eta[0]) / self.sigma
        return constant(self.xp.log1p(z * z / self.df) / 2)

    def entropy(self) -> Any:
        return self.df / 2 * self._gap(self.special.digamma) - self._log_peak

    def roots(self) -> list[Factors]:
        """The centre is orthogonal to the scale and to ν, which are not so to each other."""
        xp, df = self.xp, self.df
        of_scale, both = 2 * df / (df + 3), -2 * df / (df + 1) / (df + 3)
        of_df = -(df**2) * self._gap(self.special.trigamma) / 4 - df * (df + 5) / (
            2 * (df + 1) * (df + 3)
        )
        rest = xp.where(df < _MOST_DF, of_df - both**2 / of_scale, 1.5 / df**2)
        return [
            {0: xp.sqrt((df + 1) / (df + 3)) / self.sigma},
            {1: xp.sqrt(of_scale), 2: both / xp.sqrt(of_scale)},
            {2: xp.sqrt(xp.maximum(rest, 0))},
        ]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        """The weighted law is a t with (1 + α) ν degrees of freedom."""
        f, df, more = self.special, self.df, (1 + power) * self.df
        level = power * self._log_peak + self._gap(f.gammaln) - self._gap(f.gammaln, more)
        by_scale = (df - more) / (more + 1)
        by_df = df * (self._gap(f.digamma) - self._gap(f.digamma, more)) + by_scale
        return [level, 0.0, by_scale, by_df / 2]

    def nodes(self, grid: Grid) -> Nodes:
        """The weights depend on ν alone."""
        (t, cells), width = grid.thinning(self.eta[0].shape), 1 + 0.5 / self.df
        weights = self.xp.exp(StudentT((0.0, 0.0, self.eta[2])).density(width * t)) * width * cells
        return Nodes(self.eta[0] + self.sigma * width * t, weights, self.sigma * width * cells)

    def spread(self, key: Any) -> tuple[Array, Array]:
        unit = StudentT((0 * self.eta[2], 0.0, constant(self.eta[2]))).rule(SPREAD_NODES).spread
        return self.eta[0][:, None], (0 * self.eta[0] + self.sigma)[:, None] * unit

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return self.eta[0] + self.sigma * rng.standard_t(self.df, shape)
