"""Extra zeros beside any closed form: inflation for counts, and a hurdle for a positive law."""

from functools import cached_property
from typing import Any

import numpy as np

from .._base.types import Array
from .._core.jacobians import Factors
from .._core.program import TINY, Rule
from .._jax.backends import constant
from .base import ClosedForm, Counts
from .quadrature import Grid, Nodes


class WithZeros(ClosedForm):
    """P(y) = π 1{y = 0} + (1 - π) p(y). η is that of the base law p, and then the log-odds of π.

    On the natural scale p has an entropy of 0, as the atom does. Or a wide law would make every one
    of its own values surprising beside the zeros, and a narrow one every zero.
    """

    def __init__(self, base: ClosedForm, log_odds: Any) -> None:
        super().__init__((*base.eta, log_odds), base.given, base.slope)
        self.base, self.inflates = base, isinstance(base, Counts)
        self.log_extra, self.log_rest = (-self.special.softplus(s * log_odds) for s in (-1, 1))
        self.extra, self.rest = self.xp.exp(self.log_extra), self.xp.exp(self.log_rest)

    @cached_property
    def _log_own_zero(self) -> Any:
        """log p(0). Under a hurdle it stands for -∞, and keeps 0 log 0 at 0."""
        return self.base.density(np.zeros(1)) if self.inflates else -1 / TINY

    @cached_property
    def _log_zero(self) -> Any:
        return self.xp.logaddexp(self.log_extra, self.log_rest + self._log_own_zero)

    @cached_property
    def _own_share(self) -> Any:
        """Of the zeros."""
        return self.xp.exp(self.log_rest + self._log_own_zero - self._log_zero)

    @cached_property
    def _width(self) -> Any:
        return constant(self.base.entropy())

    @cached_property
    def _log_natural_zero(self) -> Any:
        return self.xp.logaddexp(self.log_extra, self.log_rest + self._log_own_zero + self._width)

    @cached_property
    def _zero_scores(self) -> list[Any]:
        return self.base.scores(np.zeros(1)) if self.inflates else [0.0] * len(self.base.eta)

    def _possible(self, y: Any) -> Any:
        """With a value that the base law can have in place of a hurdle's zero."""
        return y if self.inflates else self.xp.where(y == 0, self.xp.exp(constant(self.eta[0])), y)

    def density(self, y: Any) -> Any:
        own = self.log_rest + self.base.density(self._possible(y))
        return self.xp.where(y == 0, self._log_zero, own)

    def scores(self, y: Any) -> list[Any]:
        share, own = self.xp.where(y == 0, self._own_share, 1), self.base.scores(self._possible(y))
        return [*(self.xp.where(share > 0, share * s, 0) for s in own), self.rest - share]

    def log_jacobian(self, y: Array) -> Any:
        own = self.base.log_jacobian(self._possible(y[..., 0])[..., None]) + self._width
        return constant(self.xp.where(y[..., 0] == 0, self._log_natural_zero - self._log_zero, own))

    def entropy(self) -> Any:
        xp, own = self.xp, self._log_own_zero
        others = xp.expm1(own) * self.log_rest + xp.nan_to_num(xp.exp(own) * (own + self._width))
        return self.rest * others - xp.exp(self._log_zero) * self._log_natural_zero

    def roots(self) -> list[Factors]:
        """The information in whether a row is 0, and then that in its value if it is not.

        The latter is (1 - π) (RᵀR - s sᵀ p(0) / (1 - p(0))), for the base law's R and its scores s
        at 0. With s = Rᵀu, its root is R less a multiple of u sᵀ.
        """
        xp, own, last = self.xp, self._log_own_zero, len(self.base.eta)
        positive = xp.maximum(-xp.expm1(own), TINY)
        odds = xp.sqrt(xp.exp(self._log_zero) / xp.maximum(self.rest * positive, TINY))
        at_zero = [*(self._own_share * s for s in self._zero_scores), self.rest - self._own_share]
        roots = self.base.roots()
        if self.inflates:  # The predictors of a count are orthogonal.
            s = [score * xp.sqrt(xp.exp(own) / positive) for score in self._zero_scores]
            u = [s[j] / xp.maximum(root[j], TINY) for j, root in enumerate(roots)]
            shrink = 1 + xp.sqrt(xp.maximum(1 - sum(each**2 for each in u), 0))
            roots = [
                {j: root.get(j, 0) - each * s[j] / shrink for j in range(last)}
                for root, each in zip(roots, u, strict=True)
            ]
        rest = [{j: xp.sqrt(self.rest) * g for j, g in root.items()} for root in roots]
        return [*rest, {j: odds * score for j, score in enumerate(at_zero)}]

    def observed_roots(self, y: Any) -> list[Factors]:
        """A zero has no value to tell of. Or a group of zeros would seem well measured."""
        *of_value, of_zero = self.roots()
        factor = (y != 0) / self.xp.sqrt(self.xp.maximum(-self.xp.expm1(self._log_zero), TINY))
        return [*({j: factor * g for j, g in root.items()} for root in of_value), of_zero]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        xp, (level, *means) = self.xp, self.base.tilted(power, num_nodes)
        zero = xp.exp(self._log_zero + power * self._log_natural_zero)
        factor = (1 + power) * self.log_rest + power * self._width
        whole, lost = (xp.exp(factor + log) for log in (level, (1 + power) * self._log_own_zero))
        total, own = zero + whole - lost, zero * self._own_share - lost
        pairs = zip(means, self._zero_scores, strict=True)
        means = [(whole * mean + own * score) / total for mean, score in pairs]
        return [xp.log(total), *means, self.rest - (own + whole) / total]

    def nodes(self, grid: Grid) -> Nodes:
        xp, (points, weights, gaps) = self.xp, self.base.nodes(grid)
        zero = xp.zeros_like(points[:1])
        return Nodes(
            xp.concatenate([zero, points]),
            xp.concatenate([zero + self.extra, zero + self.rest * weights]),
            xp.concatenate([zero, zero + gaps]),
        )

    def rule(self, num_nodes: int, key: Any = None) -> Rule:
        points, weights, gaps = self.nodes(Grid(num_nodes, key))
        return Rule(points[..., None], weights, gaps[..., None], *self.spread(key))

    def spread(self, key: Any) -> tuple[Array, Array]:
        """The base law's, since most of a row's own quantiles may be 0."""
        return self.base.spread(key)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return np.where(rng.random(shape) < self.extra, 0, self.base.draw(rng, shape))
