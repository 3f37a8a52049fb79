"""How the start sets rows aside, and ranks its candidates, for each kind of response."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..._numerics.trimming import BISQUARE, HUGE, chance_gain, m_scale, majority, mean, quantile
from ..._objective.likelihood import RowLikelihood
from ..._objective.problem import Problem
from ..._objective.tuning import PLAUSIBLE
from .sample import Sample

#: The rows' leverages (B, R, T) under given weights.
Leverage = Callable[[np.ndarray], np.ndarray]

#: This excess NLL, about 2 standard deviations for a Normal, is never held against a row.
_UNSURPRISING = 2


def as_given(by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
    return sample.weights


def damping(excess_nll: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Student-like weights: no row is given up, and none can dominate."""
    limit = np.clip(quantile(excess_nll, weights, 0.5), _UNSURPRISING, HUGE**3)
    return weights * limit / np.maximum(excess_nll, limit)


def damped(by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
    return damping(by_row.excess_nll, sample.weights)


def _costs(by_row: RowLikelihood, sample: Sample) -> np.ndarray:
    """Minus the log-likelihood, less the row's entropy under the base fit.

    Without that offset, trimming would prefer the rows of low variance. It is the same for all
    candidates, or one could gain by being very sure about the rows that it gives up.
    """
    return -by_row.log_prob - sample.reference


@dataclass(frozen=True)
class Capped:
    """For counts, labels and mixed laws: a row's cost is capped, and plausible rows are kept.

    Trimming to half would keep only the zeros, or one component of a mixture.
    """

    problem: Problem

    #: Rows for the search, Fisher steps on a subset, and the most subsets.
    sample_size: ClassVar[int] = 1024
    subset_steps: ClassVar[int] = 5
    most_subsets: ClassVar[int] = 64
    #: Whether constrained parameters are kept from running to their limits.
    penalised: ClassVar[bool] = True
    #: The most that a row may cost when the trimmed and the plain fit are compared.
    cap: ClassVar[float] = PLAUSIBLE

    @cached_property
    def dims(self) -> np.ndarray:
        return np.array([y.shape[1] for y in self.problem.data.y])

    @property
    def rows_per_coefficient(self) -> int:
        """In a subset. A count holds less information than a continuous value, and a label less."""
        kinds = {response.kind for response in self.problem.program.responses}
        return 2 if kinds <= {"counts", "continuous"} else 4

    def median_cost(self, costs: np.ndarray, sample: Sample) -> np.ndarray:
        weights = sample.weights * self.problem.measured[sample.rows]
        return quantile(costs, weights, majority(weights, self.problem.num_coefficients))

    def concentrated(self, by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
        """The weights of a step that leaves out up to half of the rows."""
        costs = _costs(by_row, sample)
        limit = np.maximum(self.median_cost(costs, sample), PLAUSIBLE)
        return sample.weights * (costs <= limit)

    def trimmed_cost(self, by_row: RowLikelihood, sample: Sample) -> np.ndarray:
        return mean(np.minimum(_costs(by_row, sample), PLAUSIBLE), sample.weights)

    def rank(self, by_row: RowLikelihood, sample: Sample) -> np.ndarray:
        """What `concentrated` lowers."""
        return self.trimmed_cost(by_row, sample)

    def allowance(self, kept: np.ndarray) -> np.ndarray | float:
        """A factor on the limit of plausibility, for a dispersion that was fitted to few rows."""
        return 1.0

    def _admitted(
        self, by_row: RowLikelihood, sample: Sample, leverage: Leverage, factor: np.ndarray | None
    ) -> np.ndarray:
        excess, weights = by_row.excess_nll + self.dims / 2, sample.weights
        limit = PLAUSIBLE * np.sqrt(self.dims) + self.dims / 2
        limit = limit * (self.allowance(weights * (excess <= limit)) if factor is None else factor)
        limit = np.minimum(np.maximum(limit, self.median_cost(excess, sample)), HUGE**2)
        predictable = excess <= limit * (1 + leverage(weights * (excess <= limit)))
        return weights * predictable * limit / np.maximum(excess, limit)

    def readmitted(self, by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
        """Keep the plausible rows, allowing for the uncertainty of predicting the others."""
        return self._admitted(by_row, sample, leverage, None)

    def first_readmitted(
        self, by_row: RowLikelihood, sample: Sample, leverage: Leverage
    ) -> np.ndarray:
        """The same, straight after `concentrated`."""
        return self.readmitted(by_row, sample, leverage)

    def winner(self, by_row: RowLikelihood, sample: Sample) -> int:
        """Of the trimmed fit, which is first, and the plain one, which is last.

        Trimming distorts a shape parameter, perhaps beyond repair, so it must clearly pay.
        """
        costs = mean(np.minimum(_costs(by_row, sample), self.cap), sample.weights)
        gain = (costs[-1] - costs[0]) * len(sample.rows)
        return 0 if gain > chance_gain(np.count_nonzero(~self.problem.held)) - 1 else -1


class Trimmed(Capped):
    """For continuous responses: the trimmed likelihood of the better half."""

    subset_steps = 3
    most_subsets = 256
    cap = _UNSURPRISING
    rows_per_coefficient = 1

    def concentrated(self, by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
        """A censored row's cost does not fall with the scale, so it need only be plausible."""
        costs, measured = _costs(by_row, sample), self.problem.measured[sample.rows]
        limit = self.median_cost(costs, sample)
        return sample.weights * (costs <= np.where(measured, limit, np.maximum(limit, self.cap)))

    def trimmed_cost(self, by_row: RowLikelihood, sample: Sample) -> np.ndarray:
        costs = _costs(by_row, sample)
        limit, measured = self.median_cost(costs, sample), self.problem.measured[sample.rows]
        costs = np.where(measured, costs, np.minimum(costs, np.maximum(limit, self.cap)))
        return mean(costs, sample.weights * (~measured | (costs <= limit)))

    def allowance(self, kept: np.ndarray) -> np.ndarray:
        n = np.count_nonzero(kept, axis=(1, 2), keepdims=True)
        return np.maximum(n / np.maximum(n - self.problem.num_coefficients, 1), 1)


class SEstimate(Trimmed):
    """Where the working likelihood is Normal, residuals have a scale of their own to minimise."""

    sample_size = 512
    penalised = False

    def _squares(self, by_row: RowLikelihood) -> np.ndarray:
        """Squared deviance residuals, per coordinate: z² for a Normal."""
        return np.clip(2 * by_row.excess_nll / self.dims + 1, 0, HUGE**2)

    def _scale(self, by_row: RowLikelihood, sample: Sample) -> np.ndarray:
        return m_scale(self._squares(by_row), sample.weights, self.problem.num_coefficients)

    def concentrated(self, by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
        u = self._squares(by_row) / (self._scale(by_row, sample) * BISQUARE**2)
        return sample.weights * (1 - np.minimum(u, 1)) ** 2

    def rank(self, by_row: RowLikelihood, sample: Sample) -> np.ndarray:
        scale = self._scale(by_row, sample)
        weights = sample.weights * (self._squares(by_row) <= scale * BISQUARE**2)
        entropy = mean(by_row.entropy - sample.reference, weights)
        return entropy + self.dims.mean() * np.log(scale[:, 0, 0]) / 2

    def first_readmitted(
        self, by_row: RowLikelihood, sample: Sample, leverage: Leverage
    ) -> np.ndarray:
        """The fitted dispersion is then that of the better half."""
        return self._admitted(by_row, sample, leverage, self._scale(by_row, sample))

    def winner(self, by_row: RowLikelihood, sample: Sample) -> int:
        return int(self.trimmed_cost(by_row, sample).argmin())


def policy_of(problem: Problem) -> Capped:
    responses = problem.program.responses
    if any(response.kind != "continuous" for response in responses):
        return Capped(problem)
    normal = all(response.normal or not response.density for response in responses)
    return SEstimate(problem) if normal else Trimmed(problem)
