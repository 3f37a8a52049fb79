"""Standard errors, intervals and draws from the sandwich's Normal approximation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import stats

from .._base.errors import warn
from .._covariance.sandwich import COVARIANCE_LIMIT, Sandwich, sandwich
from .._fit.checks.solution import curvature_problems
from .._fit.estimate import Fitted
from .._objective.space import Space
from .clusters import Freedom, Reference, clustered_root

#: Points at which an interval is followed, if its ends do not bound it.
_PATH = 21


def sandwich_of(fitted: Fitted) -> Sandwich | None:
    """None for an exact fit, which has no uncertainty. For many parameters it is formed now."""
    objective, estimate = fitted
    if estimate.sandwich is not None or estimate.exact:
        return estimate.sandwich
    if estimate.theta.size > COVARIANCE_LIMIT:
        raise ValueError(
            f"The covariance of {estimate.theta.size} parameters is too large to form; the "
            f'limit is {COVARIANCE_LIMIT}. Use get_samples with method="nuts" or "bootstrap".'
        )
    shape = sandwich(objective, estimate.theta, estimate.seed)
    for problem in curvature_problems(objective.problem, shape):
        warn(problem)
    return shape


def warn_of_unknown(space: Space, unknown: np.ndarray) -> None:
    if unknown.any():
        names = space.names(unknown)
        warn(f"These draws understate the uncertainty in {names}, which has no standard error.")


def image(
    space: Space, k: int | np.integer, moved: Callable[[np.ndarray], np.ndarray], change: np.ndarray
) -> tuple[float, float]:
    """The range of a constrained entry as theta is ``moved`` from ``-change`` to ``change``."""

    def at(shares: Iterable[float]) -> list[float]:
        return [space.constrained(moved(share * change))[k] for share in shares]

    values = at((-1, 0, 1))
    if np.prod(np.diff(values)) < 0:  # It turns back, as a Cholesky factor's diagonal does.
        values = at(np.linspace(-1, 1, _PATH))
    return min(values), max(values)


@dataclass(frozen=True, eq=False)
class Approximation:
    """Normal on the unconstrained scale."""

    space: Space
    theta: np.ndarray
    root: np.ndarray  #: (p, k); the covariance is ``root @ root.T``
    unknown: np.ndarray  #: the entries of theta that have no standard error
    #: For each way of clustering. Under survey weights alone, each row is a cluster.
    ways: tuple[Freedom, ...] = ()

    @classmethod
    def of(
        cls, fitted: Fitted, shape: Sandwich | None, ways: tuple[np.ndarray, ...] = ()
    ) -> "Approximation":
        problem, estimate = fitted.problem, fitted.estimate
        space, theta = problem.space, estimate.theta
        if shape is None:
            return cls(space, theta, np.zeros((space.size, 1)), estimate.collapsed)
        root = clustered_root(fitted, shape, ways) if ways else shape.root
        units = ways or (None,) * (problem.data.survey is not None)
        freedom = tuple(
            Freedom(problem, theta, shape.preconditioner.matrix(), each) for each in units
        )
        unknown = estimate.collapsed | shape.unknown | fitted.without_errors
        return cls(space, theta, root, unknown, freedom)

    def root_for(self, is_felt: Callable[[np.ndarray], bool]) -> np.ndarray:
        """Enough of the root for a function, which says whether it feels a change of theta."""
        return self.root

    def degrees(self, slopes: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
        """Of freedom, of functions with slopes (count, k) along any columns (p, k)."""
        found = [freedom(np.nan_to_num(slopes(freedom.basis))) for freedom in self.ways]
        return np.min([np.full(count, np.inf), *found], axis=0)

    def references(self, slopes: Callable[[np.ndarray], np.ndarray], count: int) -> list[Reference]:
        """For a joint test of these functions, under each way of clustering."""
        return [freedom.jointly(slopes(freedom.basis)) for freedom in self.ways]

    @cached_property
    def freedoms(self) -> np.ndarray:
        """The `degrees` of the constrained entries."""
        return self.degrees(
            lambda columns: self.space.jacobian(self.theta) @ columns, self.space.layout.size
        )

    def covariance(self) -> np.ndarray:
        root = np.where(self._delta[1][:, None], np.nan, self._delta[0])
        return root @ root.T

    @cached_property
    def _delta(self) -> tuple[np.ndarray, np.ndarray]:
        """The delta method: each constrained entry's root, and whether its error is unknown."""
        jacobian = self.space.jacobian(self.theta)
        return jacobian @ self.root, (jacobian[:, self.unknown] != 0).any(axis=1)

    def errors(self) -> np.ndarray:
        root, unknown = self._delta
        return np.where(unknown, np.nan, np.linalg.norm(root, axis=1))

    def intervals(self, prob: float) -> np.ndarray:
        """(2, entries). Each end is the image of a point in theta, so it obeys the constraints."""
        errors, reach = self.errors(), stats.t.ppf(0.5 + prob / 2, self.freedoms)
        ends = np.full((2, len(errors)), np.nan)
        for k in np.flatnonzero(np.isfinite(errors)):
            direction = self.root @ self._delta[0][k] / (errors[k] or 1)
            ends[:, k] = image(self.space, k, partial(np.add, self.theta), reach[k] * direction)
        return ends

    def stretched(self, thetas: np.ndarray, plain: np.ndarray) -> np.ndarray:
        """Draws whose covariance has the root ``plain``, moved as little as gives them this one."""
        inverse = np.linalg.pinv(plain)
        axes, lengths, _ = np.linalg.svd(inverse @ self.root)
        change = plain @ (axes * (lengths - 1)) @ axes.T @ inverse
        return thetas + (thetas - thetas.mean(axis=(0, 1))) @ change.T

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        warn_of_unknown(self.space, self.unknown)
        return self.theta + rng.normal(size=(count, self.root.shape[1])) @ self.root.T
