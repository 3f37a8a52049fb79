"""What a fit leaves behind: plain values, from which its live objective can be built again."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._base.status import Check, Outcome, Status
from .._core.data import KernelScaling
from .._covariance.sandwich import Sandwich
from .._kernels.gradients import Route
from .._kernels.loss import Sums
from .._multilevel.errors import RandomEffects
from .._objective import routes
from .._objective.loss import Loss, PenalisedObjective
from .._objective.options import Options
from .._objective.pairs import pairs_of
from .._objective.problem import Problem
from .._series import fed
from .._simulation.emulator import Table
from .._stages.screening.report import Suspect


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    theta: np.ndarray
    values: np.ndarray  #: on the constrained scale
    outcome: Outcome
    exact: bool  #: most rows lie on the fit
    collapsed: np.ndarray  #: hyperparameters that ran off, and are held at their start
    sandwich: Sandwich | None  #: None for an exact or multilevel fit, or beyond `MATRIX_LIMIT`
    sums: Sums  #: of the loss at theta, under the seed
    losses: np.ndarray
    weights: list[np.ndarray]  #: by response: how much each row counted
    flags: list[np.ndarray]
    leverage_weights: np.ndarray  #: (n, T)
    reasons: tuple[str, ...]  #: what was chosen from the data, and why
    seed: int
    suspects: tuple[Suspect, ...] = ()
    #: Their positions in a flattened (n, T), for a refit. A saved fit has their shifts instead.
    suspect_rows: tuple[np.ndarray, ...] = ()
    checks: tuple[Check, ...] = ()
    withheld: tuple[
        str, ...
    ] = ()  #: sites whose estimates are known to be wrong, and are not shown
    rough: bool = False  #: it serves only to calibrate a sampler, and has no errors or draws
    variational: bool = False  #: theta is the mean of a variational law, and no minimum
    random_effects: RandomEffects | None = None  #: if group effects were integrated out
    table: Table | None = None  #: if the model was emulated


class Settings(NamedTuple):
    """All that calibration chose. With the problem, they define the target."""

    routes: tuple[Route, ...]
    scaling: KernelScaling
    inlier_shares: np.ndarray
    rates: np.ndarray
    importance: np.ndarray
    dropped: np.ndarray
    held: np.ndarray
    cleaned: np.ndarray | None = None

    @classmethod
    def of(cls, objective: PenalisedObjective) -> "Settings":
        loss, problem = objective.loss, objective.problem
        return cls(
            routes=loss.integrand.routes,
            scaling=loss.scaling,
            inlier_shares=loss.inlier_shares,
            rates=objective.rates,
            importance=problem.data.importance,
            dropped=problem.data.dropped,
            held=problem.held,
            cleaned=problem.data.cleaned,
        )

    def objective(self, problem: Problem, options: Options) -> PenalisedObjective:
        problem = problem.without(self.dropped).weighted(self.importance).holding(self.held)
        problem = problem if self.cleaned is None else fed(problem, self.cleaned)
        loss = Loss(
            problem=problem,
            integrand=routes.integrand_of(problem, options.kernel, self.routes),
            scaling=self.scaling,
            inlier_shares=self.inlier_shares,
            pairs=None if self.routes[0].is_likelihood else pairs_of(problem, options),
        )
        return PenalisedObjective(loss, self.rates)


class Fitted(NamedTuple):
    """An estimate with the objective that it minimises."""

    objective: PenalisedObjective
    estimate: Estimate

    @property
    def problem(self) -> Problem:
        return self.objective.problem

    @property
    def outcome(self) -> Outcome:
        """That of a fit whose joint mode is itself the answer, and not a sampler's start."""
        if (collapsed := self.estimate.collapsed).any():
            return Outcome(Status.COLLAPSED, self.problem.space.names(collapsed))
        return self.estimate.outcome

    @property
    def without_errors(self) -> np.ndarray:
        """The entries of theta whose standard errors are withheld."""
        return self.problem.program.among(self.estimate.withheld) | self.estimate.rough

    @property
    def outlier_shares(self) -> np.ndarray:
        """Each response's ``1 - c``. Rows that were set aside are among them."""
        fixed, data = self.objective.loss.inlier_shares, self.problem.data
        defined = data.weights.sum(axis=0) / np.sum(data.counts * data.importance, axis=0)
        explained = self.estimate.sums.inlier_share(fixed) * np.where(np.isnan(fixed), defined, 1)
        return 1 - explained * data.kept_shares
