"""Standard errors, intervals and draws of a multilevel fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import stats

from .._base.errors import warn
from .._core.program import TINY
from .._covariance.sandwich import COVARIANCE_LIMIT
from .._multilevel.errors import RandomEffects
from .._multilevel.freedom import Satterthwaite
from .._multilevel.hierarchy import standardised
from .._multilevel.marginal import MANY_DIRECTIONS, points_about
from .._numerics.preconditioner import unit_vectors
from .._objective import likelihood
from .._objective.problem import Problem
from .._objective.space import Space
from .clusters import FEWEST_CLUSTERS, Reference, signed, summed
from .normal import image, warn_of_unknown

#: Beyond this rise in a log scale, the likelihood is nearer Normal in the variance than in its log.
_LOG_NORMAL_RANGE = 0.5
#: The most numbers in the directions from which the effects' errors are found.
_BUDGET = 2**24
#: The step of a difference, in standard errors.
_STEP = 1e-4


@dataclass(frozen=True, eq=False)
class MultilevelApproximation:
    """Normal in the fixed parameters, and in the effects given those."""

    problem: Problem
    theta: np.ndarray
    random_effects: RandomEffects
    withheld: np.ndarray  #: the entries of theta that get no standard error in any case
    freedom: float = np.inf  #: of the errors, if they come from clusters

    def _covariance_by(self, clusters: np.ndarray) -> tuple[np.ndarray, int]:
        counted = self.random_effects.rows > 0
        pairs = np.unique([self.random_effects.clusters[counted], clusters[counted]], axis=1)
        if len(np.unique(pairs[0])) < pairs.shape[1]:
            raise ValueError(
                "Rows that share a group effect, even by way of crossed ones, are dependent, so "
                "each cluster must hold whole groups. These clusters split some."
            )
        moves = self.influences(clusters)
        if (count := len(moves)) < FEWEST_CLUSTERS:
            raise ValueError(
                f"These errors need at least {FEWEST_CLUSTERS} independent clusters of rows, and "
                f"the group effects leave {count}."
            )
        return moves.T @ moves * count / (count - 1), count

    def clustered(self, ways: tuple[np.ndarray, ...]) -> "MultilevelApproximation":
        """With the fixed parameters' covariance from the clusters' scores."""
        parts = [(sign, *self._covariance_by(clusters)) for sign, clusters in signed(ways)]
        covariance = np.sum([sign * part for sign, part, _ in parts], axis=0)
        units = np.sqrt(np.diag(parts[0][1])) + TINY
        values, axes = np.linalg.eigh(covariance / units / units[:, None])
        spread = units[:, None] * axes * np.sqrt(np.maximum(values, 0))
        random_effects = self.random_effects._replace(spread=spread, clusters=ways[0])
        return replace(
            self, random_effects=random_effects, freedom=min(count for *_, count in parts) - 1
        )

    @property
    def space(self) -> Space:
        return self.problem.space

    @property
    def unknown(self) -> np.ndarray:
        return self.random_effects.at_bound | self.random_effects.unidentified | self.withheld

    def _moved(self, change: np.ndarray, noise: np.ndarray | float = 0) -> np.ndarray:
        """The user's own theta, after a change in the fixed parameters and noise in the effects."""
        random_effects, theta, change = (
            self.random_effects,
            self.random_effects.theta.copy(),
            change.copy(),
        )
        rises = change[len(change) - random_effects.num_scales :]
        excess = np.maximum(rises - _LOG_NORMAL_RANGE, 0)
        rises += np.log1p(2 * excess) / 2 - excess
        theta[random_effects.fixed] += change
        theta[random_effects.effects] = random_effects.slopes.moved(
            theta[random_effects.effects], change, noise
        )
        return self.space.standardised.as_written(theta)

    def _changes(self, conditional: np.ndarray) -> np.ndarray:
        """(p, k): of theta, along each column of the fixed parameters' root and then of these."""
        still = np.zeros(len(self.random_effects.fixed))
        ends = [self._moved(_STEP * column) for column in self.random_effects.spread.T]
        ends += [self._moved(still, _STEP * column) for column in conditional.T]
        return (np.array(ends) - self._moved(still)).T / _STEP

    @cached_property
    def root(self) -> np.ndarray:
        """(p, k); the covariance is ``root @ root.T``. It holds a column for each effect."""
        if (count := len(self.random_effects.effects)) > COVARIANCE_LIMIT:
            raise ValueError(
                f"The joint covariance of {count} group effects is too large to form; the limit is "
                f"{COVARIANCE_LIMIT}. Use get_samples, or estimate on the other parameters alone."
            )
        return self._changes(self.random_effects.root.push(np.eye(count)))

    def root_for(self, is_felt: Callable[[np.ndarray], bool]) -> np.ndarray:
        """Enough of the root for a function, which says whether it feels a change of theta."""
        noise = np.random.default_rng(0).normal(size=(len(self.random_effects.effects), 1))
        root = self._changes(self.random_effects.root.push(noise))
        return self.root if is_felt(root[:, -1]) else root[:, :-1]

    @cached_property
    def _coefficient_steps(self) -> np.ndarray:
        """(p, c): the changes of theta along the columns of the `Satterthwaite`."""
        found = self.random_effects.satterthwaite
        assert found is not None
        still = self._moved(np.zeros(len(found.columns)))
        ends = [self._moved(_STEP * column) - still for column in found.columns.T]
        return np.transpose(ends) / _STEP

    @property
    def _satterthwaite(self) -> Satterthwaite | None:
        """Errors from clusters do not rest on the scales."""
        found = self.random_effects.satterthwaite
        return found if found and found.columns.size and np.isinf(self.freedom) else None

    def degrees(self, slopes: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
        if (found := self._satterthwaite) is None:
            return np.full(count, self.freedom)
        return found.degrees(slopes(self._coefficient_steps))

    def references(self, slopes: Callable[[np.ndarray], np.ndarray], count: int) -> list[Reference]:
        if (found := self._satterthwaite) is None:
            return [Reference(self.freedom, np.eye(count))] * bool(np.isfinite(self.freedom))
        # This T² is the F law with ν degrees, for the statistic over the number of restrictions.
        degrees = min(found.jointly(slopes(self._coefficient_steps)), 1 / TINY**0.5)
        total = degrees + count - 1
        return [Reference(total, np.sqrt(degrees / total) * np.eye(count))]

    @cached_property
    def freedoms(self) -> np.ndarray:
        found = self.degrees(self._constrained, self.space.layout.size)
        pooled = np.isin(self.space.layout.sites(), self.space.program.effects)
        return np.where(pooled, self.freedom, found)

    def _constrained(self, root: np.ndarray) -> np.ndarray:
        ends = [self.space.constrained(self.theta + _STEP * column) for column in root.T]
        return (np.array(ends) - self.space.constrained(self.theta)).T / _STEP

    def covariance(self) -> np.ndarray:
        root = np.where(np.isnan(self.errors())[:, None], np.nan, self._constrained(self.root))
        return root @ root.T

    @cached_property
    def _marginal_roots(self) -> tuple[np.ndarray, np.ndarray]:
        """Of theta and of the constrained values. They give each one's variance, and no more."""
        root = self._changes(
            self.random_effects.root.directions(max(_BUDGET // self.theta.size, 1))
        )
        return root, self._constrained(root)

    def errors(self) -> np.ndarray:
        at = self.space.constrained(self.theta)
        unknown = self.space.constrained(self.theta + self.unknown * (1 + np.abs(self.theta))) != at
        return np.where(unknown, np.nan, np.linalg.norm(self._marginal_roots[1], axis=1))

    def intervals(self, prob: float) -> np.ndarray:
        space, random_effects, errors = self.space, self.random_effects, self.errors()
        reach = np.array([-1, 1]) * stats.t.ppf(0.5 + prob / 2, self.freedom)
        (root, constrained) = self._marginal_roots
        widths = np.linalg.norm(root, axis=1) * space.program.among(space.program.effects)
        ends = np.array([space.constrained(self.theta + z * widths) for z in reach])
        fixed = ~np.isin(space.layout.sites(), space.program.effects)
        for k in np.flatnonzero(fixed & (errors > 0)):
            direction = (
                random_effects.spread @ constrained[k, : random_effects.spread.shape[1]] / errors[k]
            )
            own = stats.t.ppf(0.5 + prob / 2, self.freedoms[k])
            ends[:, k] = image(space, k, self._moved, own * direction)
        return np.where(np.isnan(errors), np.nan, np.sort(ends, axis=0))

    def _drawn(self, changes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        warn_of_unknown(self.space, self.unknown)
        root, size = self.random_effects.root, len(self.random_effects.effects)
        return np.array(
            [self._moved(change, root.push(rng.normal(size=size))) for change in changes]
        )

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        spread = self.random_effects.spread
        return self._drawn(rng.normal(size=(count, spread.shape[1])) @ spread.T, rng)

    def influences(self, clusters: np.ndarray) -> np.ndarray:
        """(clusters, f): how far each of these sets of rows (n, T) moves the fixed parameters."""
        random_effects, counted = self.random_effects, self.random_effects.rows > 0
        points = points_about(
            random_effects.theta, random_effects.effects, random_effects.root, MANY_DIRECTIONS
        )
        axes = unit_vectors(random_effects.fixed, self.theta.size)
        # Over a whole cluster, these scores sum to that of its marginal likelihood.
        scores = likelihood.scores_along(standardised(self.problem), *points, axes)[counted]
        found, labels = np.unique(clusters[counted], return_inverse=True)
        sums = summed(labels, scores * random_effects.rows[counted, None], len(found))
        return (sums - sums.mean(axis=0)) @ random_effects.gain.T

    def bootstrap(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Whole clusters get Dirichlet weights, and each refit is one Newton step."""
        if len(np.unique(self.random_effects.clusters)) < FEWEST_CLUSTERS:
            warn(
                "The group effects tie the rows together, as crossed ones do, so there are no "
                'independent clusters to resample. These draws are those of method="normal".'
            )
            return self.draws(rng, count)
        moves = self.influences(self.random_effects.clusters)
        shares = (rng.dirichlet(np.ones(len(moves))) for _ in range(count))
        scale = len(moves) * np.sqrt((len(moves) + 1) / (len(moves) - 1))
        return self._drawn(np.array([scale * share @ moves for share in shares]), rng)
