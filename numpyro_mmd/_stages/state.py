"""What passes from stage to stage: the state of a fit, and the model as the stages see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._base.status import CONVERGED, Outcome, Verdict
from .._covariance.sandwich import Sandwich
from .._kernels.gradients import Route
from .._kernels.loss import Integrand
from .._numerics.preconditioner import Preconditioner
from .._objective import bandwidth, routes
from .._objective.bandwidth import RowScales
from .._objective.context import RunContext
from .._objective.labels import following
from .._objective.loss import Loss, PenalisedObjective
from .._objective.problem import Problem
from .._objective.space import Space
from .screening.report import Suspect

#: Stands for a field that a later stage fills in.
_LATER: Any = None


@dataclass(frozen=True, eq=False, kw_only=True)
class FitState:
    context: RunContext
    model: "Model"
    notes: tuple[str, ...] = ()  #: what was chosen from the data, for the print-out
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  #: of the stages' own checks

    # From the start.
    theta: np.ndarray = _LATER  #: in the coordinates of ``model.problem``
    start: np.ndarray = _LATER  #: theta before any loss, so that no prior has moved it

    # From screening.
    leverage_weights: np.ndarray = _LATER  #: (n, T)
    suspects: tuple[Suspect, ...] = ()
    suspect_rows: tuple[np.ndarray, ...] = ()

    # From the bandwidth.
    scales: RowScales = _LATER
    fisher: tuple[Route | None, ...] = ()  #: the route of each response that has the Fisher kernel
    information: np.ndarray = _LATER  #: near theta, in the form that the `Algebra` uses
    factors: np.ndarray = _LATER  #: (T,), on the default bandwidth
    loss: Loss = _LATER
    rates: np.ndarray = _LATER
    preconditioner: Preconditioner = _LATER

    # From the solver.
    outcome: Outcome = CONVERGED
    losses: tuple[float, ...] = ()  #: per row, after each step
    collapsed: np.ndarray = _LATER  #: hyperparameters that ran off, and are held at their start
    sandwich: Sandwich | None = None  #: None for an exact fit, or beyond `MATRIX_LIMIT`
    written: "AsWritten" = _LATER

    @property
    def problem(self) -> Problem:
        return self.model.problem if self.loss is None else self.loss.problem

    @property
    def objective(self) -> PenalisedObjective:
        return PenalisedObjective(self.loss, self.rates)

    def noting(self, note: str | None = None, **verdicts: Verdict) -> "FitState":
        notes = self.notes if note is None else (*self.notes, note)
        return replace(self, notes=notes, verdicts={**self.verdicts, **verdicts})


class AsWritten(NamedTuple):
    """A fit in the parameters of the user's own model."""

    objective: PenalisedObjective
    theta: np.ndarray
    #: The same rows' loss at the fit, on the program that the stages have compiled.
    local: tuple[Loss, np.ndarray]
    #: From the rows' flags to the fields of the `Estimate` that depend on the kind of model.
    fields: Callable[[list[np.ndarray]], dict[str, Any]]


class Flattened(NamedTuple):
    """A model with any group effects held still, for its covariates to be screened."""

    problem: Problem
    theta: np.ndarray
    groups: np.ndarray | None = None  #: (n,) labels of rows that share an effect which is left out
    #: If the rows are seen without their effects: how many groups there are. The covariates that
    #: vary within those are then screened, and otherwise the groups' own.
    num_pooled: int = 0


class Point(NamedTuple):
    """One term of an objective that is a mean over the law of group effects."""

    share: float
    shift: np.ndarray  #: added to the user's own theta
    loss: Loss


class Terms(NamedTuple):
    """What `MMD.objective` needs, in the parameters of the user's own model."""

    points: tuple[Point, ...]
    start: np.ndarray
    #: (p,): the precision that is taken from the innovations of outlying groups, if there are any.
    loosening: np.ndarray | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    """Flat, multilevel, simulated, recursive or variational. No stage asks which.

    Its `problem` is a flat one that stands for it near its start: the model itself, the model with
    its group effects drawn from their law, or a table of a sampler's draws. The defaults here are
    those of a model that is its own flat problem.
    """

    problem: Problem

    @property
    def descends(self) -> bool:
        """False if the start is the estimate, since the objective has no good minimum."""
        return True

    @abstractmethod
    def started(self, context: RunContext) -> tuple["Model", np.ndarray]:
        """The model near a high-breakdown fit under its rows' weights, and its theta there."""

    def weighted(self, importance: np.ndarray, dropped: np.ndarray) -> "Model":
        """With these factors on its rows, and without the rows on which it overflows."""
        return replace(self, problem=self.problem.weighted(importance).without(dropped))

    def whole(self, theta: np.ndarray) -> tuple[Space, np.ndarray]:
        """The space of all the parameters that have priors, and this theta there."""
        return self.problem.space, theta

    def under_own_prior(self, theta: np.ndarray, context: RunContext) -> tuple["Model", np.ndarray]:
        """The model with no prior softened, and a theta to go on from."""
        return replace(self, problem=self.problem.under_own_prior()), theta

    @property
    def num_views(self) -> int:
        return 1

    def view(self, k: int, theta: np.ndarray) -> Flattened:
        return Flattened(self.problem, theta)

    def integrand(self, state: FitState, problem: Problem, factors: np.ndarray) -> Integrand:
        """The best gradient routes that are right at this bandwidth."""
        options = state.context.options
        scaling = bandwidth.scaling_at(options.kernel, state.scales, factors)
        steps = None if state.scales.exact else routes.probing_steps(problem, state.information)
        found = routes.choose(
            problem, options.kernel, options.gradient, state.theta, scaling, steps, state.fisher
        )
        return following(found) if options.adapts and options.estimator == "tilde" else found

    def loss_at(self, state: FitState, factors: np.ndarray) -> Loss:
        """The state's loss under these factors on the default bandwidth."""
        scaling = bandwidth.scaling_at(state.context.options.kernel, state.scales, factors)
        return replace(state.loss, scaling=scaling)

    def efficient_factors(self, state: FitState) -> np.ndarray | None:
        """The efficient factors on the bandwidth, if the laws' nodes cannot give them."""
        return None

    def prepared(self, state: FitState) -> FitState:
        """The state for the solver, once the bandwidth is chosen."""
        return state

    def refreshed(self, state: FitState) -> FitState | None:
        """The state to solve again, if the flat problem does not hold at this solution."""
        return None

    def instead(self, state: FitState, error: Exception | None) -> FitState | None:
        """The state to begin again from, after this error or else after an unsettled fit."""
        return None

    def as_written(self, state: FitState) -> AsWritten:
        fields = {
            "outcome": state.outcome,
            "sandwich": state.sandwich,
            "collapsed": state.collapsed,
        }
        return AsWritten(state.objective, state.theta, (state.loss, state.theta), lambda _: fields)

    def terms(self, state: FitState) -> Terms:
        return Terms((Point(1.0, 0 * state.theta, state.loss),), state.theta)
