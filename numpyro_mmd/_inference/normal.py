"""Standard errors, intervals and draws from the sandwich's Normal approximation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

from .._engine.fit import Solution
from .._engine.sandwich import COVARIANCE_LIMIT, Sandwich, sandwich
from .._errors import warn
from .review import curvature_problems


@dataclass(frozen=True, eq=False)
class Approximation:
    """Normal on the unconstrained scale. For many parameters it is formed on first use."""

    solution: Solution

    @property
    def ready(self) -> bool:
        return self.solution.target.space.dense or "shape" in self.__dict__

    @cached_property
    def shape(self) -> Sandwich | None:
        """None for an exact fit, which has no uncertainty to measure."""
        solution = self.solution
        if solution.sandwich is not None or solution.exact:
            return solution.sandwich
        if solution.theta.size > COVARIANCE_LIMIT:
            raise ValueError(
                f"The covariance of {solution.theta.size} parameters is too large to form; the "
                f'limit is {COVARIANCE_LIMIT}. Use get_samples with method="nuts" or "bootstrap".'
            )
        shape = sandwich(solution.target, solution.likelihood, solution.theta, solution.seed)
        for problem in curvature_problems(solution, shape):
            warn(problem)
        return shape

    @cached_property
    def root(self) -> np.ndarray:
        return np.zeros((self.solution.theta.size, 1)) if self.shape is None else self.shape.root

    @cached_property
    def unknown(self) -> np.ndarray:
        """The entries of theta that have no standard error."""
        return self.solution.collapsed | (False if self.shape is None else self.shape.unknown)

    @cached_property
    def _delta(self) -> tuple[np.ndarray, np.ndarray]:
        """The delta method: each constrained entry's root, and whether its error is unknown."""
        space = self.solution.target.space
        jacobian = space.jacobian(self.solution.theta)
        return jacobian @ self.root, (jacobian[:, self.unknown] != 0).any(axis=1)

    def errors(self) -> np.ndarray:
        root, unknown = self._delta
        return np.where(unknown, np.nan, np.linalg.norm(root, axis=1))

    def intervals(self, prob: float) -> np.ndarray:
        """(2, entries). Each end is the image of a point in theta, so it obeys the constraints."""
        space, theta, errors = self.solution.target.space, self.solution.theta, self.errors()
        reach = np.array([-1, 1]) * stats.norm.ppf(0.5 + prob / 2)
        ends = np.full((2, len(errors)), np.nan)
        for k in np.flatnonzero(np.isfinite(errors)):
            direction = self.root @ self._delta[0][k] / (errors[k] or 1)
            ends[:, k] = [space.constrained(theta + z * direction)[k] for z in reach]
        return np.sort(ends, axis=0)

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.unknown.any():
            names = self.solution.target.space.names(self.unknown)
            warn(f"These draws understate the uncertainty in {names}, which has no standard error.")
        return self.solution.theta + rng.normal(size=(count, self.root.shape[1])) @ self.root.T
