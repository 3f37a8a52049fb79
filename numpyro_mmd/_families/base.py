"""What a family with closed forms must say of itself, and all that follows from that."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._base.types import Array
from .._core.jacobians import Factors, combined
from .._core.program import COUNT_SPREAD, SPREAD_NODES, Conditional, Rule
from .._jax.backends import constant, namespace, special
from .._jax.sums import total
from .quadrature import Grid, Nodes, lattice, with_quantiles

#: Nodes for an entropy or an information that is an infinite sum.
_INFORMATION_NODES = 16
#: Beyond this, a log or a logit stands for 0, 1 or infinity.
LARGEST_LOG = 710.0
#: The family of each of NumPyro's distributions that has one.
FAMILIES: dict[type, type["ClosedForm"]] = {}


def log(value: Any) -> jax.Array:
    """With a slope of 0 at 0, which an exposure of 0 gives at every theta."""
    value = 1.0 * jnp.asarray(value)
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


class ClosedForm(Conditional):
    """A scalar law for each row.

    The first predictor has the rows' shape, and the other arrays broadcast to it. The methods of
    `Conditional` put a coordinate axis on the responses, and the others here do not.
    """

    #: The least spread.
    floor: ClassVar[float] = 0.0

    def __init_subclass__(cls, distributions: Sequence[type] = ()) -> None:
        """A family names the distributions that it stands for."""
        FAMILIES.update(dict.fromkeys(distributions, cls))

    def __init__(self, eta: Sequence[Any], given: Sequence[Any] = (), slope: Any = None) -> None:
        """``slope`` is that of the first predictor in the one that a link turned into it."""
        self.eta, self.given, self.slope = tuple(eta), tuple(given), slope
        self.xp = namespace(*eta, *given)
        self.special = special(self.xp)

    @classmethod
    def of(cls, law: Any) -> Self:
        """From one of its distributions, if it names any. The inverse of `distribution`."""
        raise NotImplementedError

    @abstractmethod
    def density(self, y: Any) -> Any:
        """Its log."""

    @abstractmethod
    def scores(self, y: Any) -> list[Any]:
        """The slope of `density` in each predictor."""

    @abstractmethod
    def entropy(self) -> Any:
        """Minus the mean of `density` and `log_jacobian`."""

    def precisions(self) -> list[Any]:
        """The Fisher information about each predictor, if they are orthogonal to each other."""
        raise NotImplementedError

    def roots(self) -> list[Factors]:
        """The rows of R, where RᵀR is the Fisher information."""
        return [{j: self.xp.sqrt(precision)} for j, precision in enumerate(self.precisions())]

    @abstractmethod
    def nodes(self, grid: Grid) -> Nodes:
        """Those that the tracer would give NumPyro's distribution."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """On the host."""

    def distribution(self) -> Any:
        """NumPyro's, which compiled code samples from."""
        raise NotImplementedError

    def log_likelihood(self, y: Array) -> tuple[Any, Any]:
        return self.log_prob(y), False

    def observed_scores(self, y: Any) -> list[Any]:
        """The slopes of `log_likelihood`."""
        return self.scores(y)

    def observed_roots(self, y: Any) -> list[Factors]:
        """`roots`, given whatever an observation shows of how much it can tell."""
        return self.roots()

    def weighted_scores(self, y: Any, power: float, num_nodes: int) -> tuple[Any, list[Any]]:
        """An observation's w and φ under the Fisher kernel."""
        if not power:
            return self.xp.ones(len(y)), self.observed_scores(y)
        xp, (level, *centres) = self.xp, self.tilted(power, num_nodes)
        logs = power * (self.density(y) + self.log_jacobian(y[:, None])) - level
        weights = xp.where(xp.isfinite(logs), xp.exp(logs), 0)
        pairs = zip(self.scores(y), centres, strict=True)
        return weights, [xp.where(weights > 0, weights * (s - centre), 0) for s, centre in pairs]

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        """`log_moment`, and then each score's mean under the weights that make it up."""
        xp, (points, weights, _) = self.xp, self.nodes(Grid(num_nodes))
        shares = weights / total(weights)
        logs = self.density(points) + self.log_jacobian(points[..., None])
        tilted = xp.where(shares > 0, shares * xp.exp(power * logs), 0)
        excess = tilted / total(tilted) - shares  # The plain mean is 0, but for the rule's error.
        means = [total(xp.where(shares > 0, excess * s, 0)) for s in self.scores(points)]
        return [xp.log(total(tilted)), *means]

    def log_moment(self, power: float, num_nodes: int) -> Array:
        return self.tilted(power, num_nodes)[0]

    def linked(self, slopes: Factors) -> Factors:
        """Slopes in the predictors, turned into ones before any link."""
        if self.slope is None or 0 not in slopes:
            return slopes
        return {**slopes, 0: slopes[0] * self.slope}

    def closed_form(self) -> Self:
        return self

    def key(self, seed: Any) -> np.random.Generator:
        return np.random.default_rng(seed)

    def sample(self, key: Any) -> Any:
        return self.samples(key, 1)[0]

    def samples(self, key: Any, count: int) -> np.ndarray:
        return 1.0 * self.draw(key, (count, *self.eta[0].shape))[..., None]

    def log_prob(self, y: Array) -> Any:
        return self.density(y[..., 0])

    def class_probabilities(self, y: Array, count: int) -> Array:
        return self.xp.exp(self.density(np.arange(1.0 * count)[:, None])).T

    def rule(self, num_nodes: int, key: Any = None) -> Rule:
        points, weights, gaps, centre, spread = with_quantiles(
            self.nodes(Grid(num_nodes, key)), self.eta[0].shape, self.floor
        )
        return Rule(points[..., None], weights, gaps[..., None], centre[:, None], spread[:, None])

    def information(self) -> tuple[Array, Array]:
        roots = [combined(root, self.eta) for root in constant(self.roots())]
        return self.entropy(), self.xp.stack(self.xp.broadcast_arrays(*roots), axis=-1)


class Counts(ClosedForm):
    """Its quantiles, and any sum over its values, come from a lattice of nodes."""

    floor = COUNT_SPREAD
    #: To a unit of each predictor. A line between two errs by about 1e-4 of a spread.
    knots: ClassVar[tuple[int, ...]] = (64,)

    @property
    @abstractmethod
    def moments(self) -> tuple[Any, Any]:
        """The mean and the variance."""

    @cached_property
    def largest(self) -> Any:
        return np.inf

    def nodes(self, grid: Grid) -> Nodes:
        return lattice(self.density, *self.moments, 0, self.largest, grid.size)

    def entropy(self) -> Any:
        return -self.expectation(lambda law, y: law.density(y) + law.log_jacobian(y[..., None]))

    def tilted(self, power: float, num_nodes: int) -> list[Any]:
        return self.interpolated(lambda law: ClosedForm.tilted(law, power, num_nodes))

    def expectation(self, function: Callable[[Self, Any], Any]) -> Any:
        """Of a function of the law and a count."""

        def summed(law: Self) -> list[Any]:
            points, weights, _ = constant(law.nodes(Grid(_INFORMATION_NODES)))
            terms = law.xp.where(weights != 0, weights * function(law, points), 0)
            return [total(terms) / total(weights)]

        return self.interpolated(summed)[0]

    def interpolated(self, function: Callable[[Self], Sequence[Any]]) -> list[Any]:
        """A smooth function of each row's law. On the host, rows share its values at some knots.

        The knots are the same for all data, so no row's result depends on the others.
        """
        if self.xp is not np:
            return list(function(self))
        shape, count = self.eta[0].shape, len(self.eta)
        places = [
            density * np.broadcast_to(np.clip(eta, -LARGEST_LOG, LARGEST_LOG), shape).ravel()
            for eta, density in zip(self.eta, self.knots, strict=True)
        ]
        below = [np.floor(np.where(np.isnan(place), 0, place)) for place in places]
        # A knot is a complex number, whose second part is the family's one other argument.
        others: list[Any] = [
            *below[1:],
            *(np.broadcast_to(a, shape).ravel() for a in self.given),
            0,
        ]
        owners, cells = pd.factorize(below[0] + 1j * others[0], use_na_sentinel=False)
        corners = np.array([0, 1, 1j, 1 + 1j])[: 2**count, None] + cells
        at, knots = pd.factorize(corners.ravel(), use_na_sentinel=False)
        eta = [
            part / each for part, each in zip((knots.real, knots.imag), self.knots, strict=False)
        ]
        found = []
        for values in function(type(self)(eta, [knots.imag] * len(self.given))):
            values = np.take(values[at].reshape(corners.shape), owners, axis=1)
            for place, low in zip(places, below, strict=True):
                values = values[::2] + (place - low) * (values[1::2] - values[::2])
            found.append(values.reshape(shape))
        return found

    def spread(self, key: Any) -> tuple[Array, Array]:
        def unit(law: Counts) -> Any:
            return law.xp.sqrt(law.moments[1] + 1)

        def standardised(law: Counts) -> tuple[Any, Any]:
            *_, centre, spread = law.rule(SPREAD_NODES)
            return (centre[:, 0] - law.moments[0]) / unit(law), spread[:, 0] / unit(law)

        (centre, spread), size = self.interpolated(standardised), unit(self)
        spread = self.xp.maximum(size * spread, self.floor)
        return (self.moments[0] + size * centre)[:, None], spread[:, None]
