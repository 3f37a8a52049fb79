"""The model, the data and their batches: what every stage of a fit works on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._core.data import Data
from .._core.program import Program
from .._jax import devices
from .._jax.batches import Batches, Sliced
from .._jax.devices import take_rows
from .._numerics.preconditioner import Preconditioner
from .._rows.cut import CutLaws
from .._rows.fused import FusedLaws
from .._rows.laws import RowLaws
from .._rows.tangents import Tangents
from .space import Space


class InformationFactors(NamedTuple):
    """Some rows' Fisher information: for each row and response it is ``roots.T @ roots``."""

    rows: np.ndarray
    weights: np.ndarray  #: (rows, T); 0 where the row is implausible
    roots: np.ndarray  #: (rows, T, k, p)


class Information(NamedTuple):
    """The Fisher information of the plausible rows."""

    values: np.ndarray  #: in the form that the `Algebra` uses
    by_row: Iterable[InformationFactors] = ()  #: can be read more than once


class Linearisation(ABC):
    """The working likelihood near each of B thetas, on R rows. Weights are (B, R, T)."""

    by_row: Any  #: a `likelihood.RowLikelihood`, with at least the excess NLL

    @abstractmethod
    def information(self, weights: np.ndarray) -> np.ndarray:
        """For each theta, in the form that the `Algebra` uses."""

    @abstractmethod
    def leverages(self, weights: np.ndarray) -> np.ndarray:
        """Of every row, against the information of the weighted ones."""

    @abstractmethod
    def step(self, weights: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fisher scoring's (JᵀWJ + P)⁻¹(Jᵀg - pulls), and its length in standard errors."""


class Algebra(ABC):
    """How the information is held: as a matrix or, for many parameters, as products with it."""

    #: L-BFGS steps before the preconditioner is measured again.
    restart_steps: ClassVar[int]
    #: The most steps of a refit that starts at the fit.
    refit_steps: ClassVar[int]
    #: The seeds over which a descent averages a random loss.
    num_seeds: ClassVar[int]

    @abstractmethod
    def information(self, problem: "Problem", theta: np.ndarray) -> Information:
        """At ``theta``."""

    @abstractmethod
    def linearise(
        self, problem: "Problem", thetas: np.ndarray, rows: np.ndarray, *, prior: bool
    ) -> Linearisation:
        """On common rows (R,), or each theta's own (B, R)."""

    @abstractmethod
    def leverages(
        self, problem: "Problem", theta: np.ndarray, preconditioner: Preconditioner
    ) -> np.ndarray:
        """(n, T), of all rows. Infinite for one that feels an undetermined parameter."""

    @abstractmethod
    def variance_shares(
        self,
        problem: "Problem",
        theta: np.ndarray,
        preconditioner: Preconditioner,
        rows: np.ndarray,
    ) -> np.ndarray:
        """The share of each parameter's variance that comes from these rows (n, T)."""

    @abstractmethod
    def diagonal(self, information: np.ndarray) -> np.ndarray:
        """Each parameter's own information."""

    @abstractmethod
    def along(self, information: np.ndarray, directions: np.ndarray) -> float:
        """The total information along the columns of ``directions``."""

    @abstractmethod
    def preconditioner(
        self,
        problem: "Problem",
        theta: np.ndarray,
        information: np.ndarray | None,
        *,
        damped: bool,
        prior: bool,
    ) -> Preconditioner:
        """From the data's information, if any, and the prior's."""

    @abstractmethod
    def directions(self, problem: "Problem", preconditioner: Preconditioner) -> np.ndarray:
        """Columns, each a standard error long, along which the learning rates are matched."""

    @abstractmethod
    def prior_noise(self, problem: "Problem", theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Standard Normal rows, turned into ones whose covariance is the prior's information."""


def _log_odds(events: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Against an event, in the rows that are one, if events are the fewer."""
    return events * np.log(max(counts @ ~events / max(counts @ events, 1), 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    program: Program
    data: Data
    batches: Batches
    space: Space
    algebra: Algebra
    held: np.ndarray  #: entries of theta that may not move
    may_be_linear: bool = False  #: whether `linearised` is to try
    #: If given, the predictors are taken to be linear, which the solution must then confirm.
    tangents: Tangents | None = None

    @cached_property
    def laws(self) -> RowLaws:
        """The choice changes the speed, and not the estimator. A formula's rows are on the host."""
        program, batches = self.program, self.batches
        on_host = program.is_explicit or (batches.parts == 1 and devices.memory() is None)
        if program.families and on_host:
            return CutLaws(program, self.data, batches, self.tangents)
        return FusedLaws(program, self.data, batches)

    def linearised(self) -> "Problem":
        """With its predictors taken to be linear, if they seem so."""
        tangents = self.laws.tangents_at(self.data.guess) if self.may_be_linear else None
        return replace(self, tangents=tangents)

    @property
    def size(self) -> int:
        return self.space.size

    @property
    def num_coefficients(self) -> int:
        """How many rows a fit can pass through. A constrained parameter is taken for a scale."""
        return int(np.count_nonzero(~self.held) - self.space.bounded.any())

    @property
    def radius(self) -> float:
        """The length of a step that moves every row by half a standard deviation."""
        return 0.5 * np.sqrt(self.data.total)

    @cached_property
    def rarity(self) -> np.ndarray | None:
        """(n, T): the excess NLL that a row is excused because its like is rare in any row.

        That is a label, or an event among rows that are mostly censored or count nothing. Each is
        surprising, and yet they are all the signal.
        """
        data, rarity = self.data, np.zeros(self.data.active.shape)
        for t, (response, y) in enumerate(zip(self.program.responses, data.y, strict=True)):
            rows, counts = slice(len(y)), data.counts[: len(y), t]
            if response.kind == "labels":
                classes = np.unique(y[:, -1], return_inverse=True)[1]
                sizes = np.bincount(classes, counts)
                rarity[rows, t] = np.log(sizes.max() / np.maximum(sizes, 1))[classes].clip(0)
            elif response.censored and data.censored is not None:
                rarity[rows, t] = _log_odds(data.censored[rows, t] == 0, counts)
            elif response.kind == "counts":
                rarity[rows, t] = _log_odds(y.sum(axis=1) != 0, counts)
        return rarity if rarity.any() else None

    @cached_property
    def measured(self) -> np.ndarray:
        """(n, T): the rows that show a law's scale. However narrow it is, a censored row or an
        extra zero can be likely under it."""
        data = self.data
        found = np.ones(data.active.shape, bool) if data.censored is None else data.censored == 0
        for t, (response, y) in enumerate(zip(self.program.responses, data.y, strict=True)):
            if response.has_zeros:
                found[: len(y), t] = y[:, 0] != 0
        return found

    def softened(self) -> "Problem":
        """With priors that cannot make a row an outlier."""
        space = self.space.softened(self.data.guess)
        return self if space is self.space else replace(self, space=space)

    def under_own_prior(self) -> "Problem":
        return (
            self if self.space.as_given is self.space else replace(self, space=self.space.as_given)
        )

    def holding(self, held: np.ndarray) -> "Problem":
        return replace(self, held=held)

    def weighted(self, importance: np.ndarray) -> "Problem":
        return replace(self, data=replace(self.data, importance=importance))

    def restricted(self, rows: np.ndarray) -> "Problem":
        """To these rows of a model that can be sliced."""
        data = self.data
        fields = ("inputs", "y", "active", "frequency", "importance", "inside", "dropped")
        taken: Any = take_rows({name: getattr(data, name) for name in (*fields, "censored")}, rows)
        data = replace(data, **taken, survey=None, columns=(), order=None)
        assert isinstance(self.batches, Sliced)
        return replace(self, data=data, batches=self.batches.of_some(len(rows)))

    def sharing(self, shared: tuple) -> "Problem":
        """With other values of the inputs that all rows share."""
        inputs = self.data.inputs._replace(shared=shared)
        return replace(self, data=replace(self.data, inputs=inputs))

    def without(self, rows: np.ndarray) -> "Problem":
        """With the rows where the model overflows set aside, if they are a minority."""
        dropped = self.data.dropped | rows
        if not (rows & ~self.data.dropped).any() or dropped.mean() >= 0.5:
            return self
        if (batches := self.batches.without(dropped)) is None:
            return self
        return replace(self, data=replace(self.data, dropped=dropped), batches=batches)

    def information(self, theta: np.ndarray) -> Information:
        return self.algebra.information(self, theta)

    def preconditioner(
        self,
        theta: np.ndarray,
        information: np.ndarray | None = None,
        *,
        damped: bool = True,
        prior: bool = True,
    ) -> Preconditioner:
        """Coordinates in standard errors, from the information at ``theta`` unless it is given."""
        values = self.information(theta).values if information is None else information
        return self.algebra.preconditioner(self, theta, values, damped=damped, prior=prior)
