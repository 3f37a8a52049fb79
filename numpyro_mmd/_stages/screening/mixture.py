"""The one likelihood that scores every explanation: the model's, mixed with a law for wild rows."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ..._objective import likelihood
from ..._objective.likelihood import RowLikelihood
from ..._objective.problem import Problem
from ..._objective.tuning import PLAUSIBLE, WILD
from ..start.policies import Leverage, damped, policy_of
from ..start.sample import Sample
from ..start.scoring import TOLERANCE, Weigh, fisher_scoring

_STEPS = 20
#: Steps in which no row is given up, for a fit that is to give far rows their chance.
_TRUSTING_STEPS = 3


@dataclass(frozen=True, eq=False)
class Mixture:
    problem: Problem
    floor: np.ndarray  #: (n, T): the log-density of a wild response, the same under every theta

    @classmethod
    def of(cls, problem: Problem, by_row: RowLikelihood) -> "Mixture":
        """A wrong covariate makes its row's entropy wild, so that is kept to the others' range."""
        entropy = by_row.entropy[0]
        plausible = (by_row.excess_nll[0] < PLAUSIBLE) & (problem.data.weights > 0)
        ends = [
            np.quantile(e[p], [0.01, 0.99]) if p.any() else (0, 0)
            for e, p in zip(entropy.T, plausible.T, strict=True)
        ]
        low, high = np.array(ends).T
        return cls(problem, -WILD - np.clip(entropy, low, np.where(plausible, np.inf, high)))

    def by_row(self, theta: np.ndarray) -> RowLikelihood:
        rows = np.arange(self.problem.data.num_rows)
        return RowLikelihood(
            *(a[0] for a in likelihood.by_row(self.problem, "excess_nll", theta[None], rows)[:3])
        )

    def scores(self, log_probs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(rows, T), weighted."""
        return self.problem.data.weights[rows] * np.logaddexp(log_probs, self.floor[rows])

    def _responsibilities(
        self, by_row: RowLikelihood, sample: Sample, leverage: Leverage
    ) -> np.ndarray:
        return sample.weights * special.expit(by_row.log_prob - self.floor)

    def _scored(
        self,
        thetas: np.ndarray,
        kept: np.ndarray,
        weigh: Weigh,
        steps: int,
        tolerance: float = TOLERANCE,
    ) -> np.ndarray:
        sample = Sample(np.arange(len(kept)), self.problem.data.weights * kept[:, None])
        policy = policy_of(self.problem)
        return fisher_scoring(
            policy, thetas, sample, weigh, max_steps=steps, prior=True, tolerance=tolerance
        )

    def fitted(
        self, theta: np.ndarray, kept: np.ndarray, tolerance: float = TOLERANCE
    ) -> np.ndarray:
        """By EM, to the rows that are ``kept``."""
        return self._scored(theta[None], kept, self._responsibilities, _STEPS, tolerance)[0]

    def trusting(self, theta: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """The same, after steps towards every row: a good one far out is badly predicted."""
        return self.fitted(self._scored(theta[None], kept, damped, _TRUSTING_STEPS)[0], kept)
