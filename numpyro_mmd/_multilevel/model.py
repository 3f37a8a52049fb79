"""A multilevel model, as the stages see it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._base.status import CONVERGED, Outcome, Status, Verdict, failed_if, passed
from .._flat import Flat
from .._objective import bandwidth, routes
from .._objective.bandwidth import RowScales
from .._objective.context import RunContext
from .._objective.loss import Loss, PenalisedObjective, Replicate
from .._objective.separation import is_perfect
from .._objective.space import Space
from .._solvers.descent import DEFAULT_STEPS, classify
from .._stages.bandwidth.pilot import scales_at
from .._stages.state import AsWritten, FitState, Flattened, Model, Point, Terms
from . import errors, start
from .conditional import Given, conditioned, held_at, places_of, shared_inputs
from .effects import BELOW_INITIAL, TOL_SE, fit_effects, outlying_groups
from .errors import RandomEffects
from .hierarchy import Hierarchy
from .marginal import FEW_DIRECTIONS, Degenerate, Marginal, State, Weights, maximise

_UNEVEN = (
    "Survey weights apply to the rows alone, and not to the groups' law. Unequal ones make small "
    "groups look better measured than they are, so the scales are withheld, and under a link the "
    "coefficients too. For coefficients of the population, fit a model without the effects, "
    "and use fit.clustered(groups)."
)
_DEGENERATE = (
    "The group effects could not be integrated out, since their information is singular or "
    "infinite, as when the model fits the rows exactly. This fit is their joint mode, which "
    "gives no errors, and no estimate of a scale."
)
_LATER: Any = None


def _predicts_every_label(hierarchy: Hierarchy, theta: np.ndarray) -> bool:
    return is_perfect(held_at(hierarchy, theta), theta[places_of(hierarchy)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Multilevel(Model):
    """Its problem has the effects at one draw from their law, where the rows follow the model as
    they would if the effects were known. Its loss is the mean over that law.
    """

    hierarchy: Hierarchy
    weights: Weights = _LATER  #: of the rows and groups, in the effects' likelihood
    law: State = _LATER
    outcome: Outcome = CONVERGED  #: of the search for that law
    initial: np.ndarray = _LATER  #: the pooled fit, with scales that could explain its residuals
    _scales: dict[RowScales, list[RowScales]] = field(default_factory=dict, init=False)

    @property
    def descends(self) -> bool:
        """Skewed effects follow the coefficients along a curve, and the loss only along a line."""
        return not (self.hierarchy.only_shapes or self.hierarchy.num_shapes)

    @property
    def marginal(self) -> Marginal:
        return Marginal(self.hierarchy, self.weights)

    @cached_property
    def _given(self) -> Given:
        hierarchy, theta = self.hierarchy, self.law.theta
        slopes = self.marginal.slopes(self.law).linear[:, np.argsort(hierarchy.direct)]
        return Given(theta, theta[hierarchy.effects], self.weights.precisions, slopes)

    def _shared_at(self, point: np.ndarray) -> tuple:
        return shared_inputs(self.hierarchy, self._given._replace(point=point))

    @cached_property
    def _cubature(self) -> tuple[np.ndarray, np.ndarray]:
        return self.marginal.points(self.law.theta, self.law.root, FEW_DIRECTIONS)

    def at_a_draw(self) -> tuple["Multilevel", np.ndarray]:
        """With the flat problem for its `law`, and its start there."""
        hierarchy, drawn = self.hierarchy, self.law.theta.copy()
        noise = np.random.default_rng(0).normal(size=len(hierarchy.effects))
        drawn[hierarchy.effects] += self.law.root.push(noise)
        problem = conditioned(hierarchy, self._given._replace(point=drawn))
        return replace(self, problem=problem), drawn[places_of(hierarchy)]

    def started(self, context: RunContext) -> tuple[Model, np.ndarray]:
        hierarchy = self.hierarchy
        pooled = start.pooled(hierarchy.for_the_start, context)
        if _predicts_every_label(hierarchy, pooled):
            raise Degenerate("No label is mispredicted, so the rows hold no information.")
        initial = start.with_initial_scales(hierarchy.for_the_start, pooled)
        marginal, found = fit_effects(hierarchy, initial, context)
        left = (context.options.max_steps or DEFAULT_STEPS) - found.steps
        outcome, theta = classify(found.remaining, TOL_SE, left), found.state.theta
        if not outcome.converged and _predicts_every_label(hierarchy, theta):
            outcome = Outcome(Status.EFFECTS_UNSETTLED)
        return replace(
            self, weights=marginal.weights, law=found.state, outcome=outcome, initial=initial
        ).at_a_draw()

    def weighted(self, importance: np.ndarray, dropped: np.ndarray) -> Model:
        return replace(
            self,
            problem=self.problem.weighted(importance).without(dropped),
            hierarchy=self.hierarchy.weighted(importance, dropped),
            weights=self.weights._replace(rows=self.weights.rows * (importance > 0)),
        )

    def whole(self, theta: np.ndarray) -> tuple[Space, np.ndarray]:
        whole = self.law.theta.copy()
        whole[places_of(self.hierarchy)] = theta
        return self.hierarchy.problem.space, whole

    def under_own_prior(self, theta: np.ndarray, context: RunContext) -> tuple[Model, np.ndarray]:
        """The rows and the groups keep their weights."""
        hierarchy = replace(self.hierarchy, problem=self.hierarchy.problem.under_own_prior())
        free, steps = (
            np.ones(len(hierarchy.fixed), bool),
            context.options.max_steps or DEFAULT_STEPS,
        )
        found = maximise(Marginal(hierarchy, self.weights), self.law, free, TOL_SE, steps, context)
        outcome = classify(found.remaining, TOL_SE, steps - found.steps)
        return replace(self, hierarchy=hierarchy, law=found.state, outcome=outcome).at_a_draw()

    @property
    def num_views(self) -> int:
        return (len(self._sets) + 1 + bool(len(self._sets))) * (not self.hierarchy.only_shapes)

    @property
    def _sets(self) -> np.ndarray:
        """The first slot of each set of groups."""
        widths = [effects.groups.shape[1] for effects in self.hierarchy.sets if effects.groups.size]
        return np.cumsum([0, *widths])[:-1]

    def view(self, k: int, theta: np.ndarray) -> Flattened:
        """Each set of groups, and then the rows: without their effects, and with them.

        An intercept would hide a wrong covariate of its whole group, and a slope one of a row.
        """
        hierarchy, sets = self.hierarchy, self._sets
        if k < self.num_views - 1:
            pooled = Flattened(held_at(hierarchy, self.initial), self.initial[places_of(hierarchy)])
            sizes = [len(s.groups) for s in hierarchy.sets if s.groups.size]
            within = k == len(sets)
            groups = hierarchy.slots[..., sets[np.argmin(sizes) if within else k]].min(axis=1)
            return pooled._replace(groups=groups, num_pooled=min(sizes) * within)
        given = Given(*self.problem.data.inputs.shared[-len(Given._fields) :])
        return Flattened(held_at(hierarchy, np.asarray(given.point)), theta)

    def _scales_at_points(self, state: FitState) -> list[RowScales]:
        """Each point has its own. Bandwidths at the effects' mean would depend on the rows."""
        if state.scales not in self._scales:
            self._scales.clear()
            found = self._scales[state.scales] = []
            for point in self._cubature[0]:
                problem = state.problem.sharing(self._shared_at(point))
                found.append(scales_at(problem, state.scales.theta, state.context.options))
        return self._scales[state.scales]

    def loss_at(self, state: FitState, factors: np.ndarray) -> Loss:
        scales, kernel = self._scales_at_points(state), state.context.options.kernel
        if scales[0].exact:
            raise Degenerate("The rows lie on the fit, so their information is infinite.")
        replicates = tuple(
            Replicate(share, self._shared_at(point), bandwidth.scaling_at(kernel, own, factors))
            for point, share, own in zip(*self._cubature, scales, strict=True)
        )
        return replace(super().loss_at(state, factors), replicates=replicates)

    def prepared(self, state: FitState) -> FitState:
        survey = self.problem.data.survey
        # A scale's relative bias is at most about their variance, and its error 1 / √n.
        uneven = survey is not None and np.var(survey) >= len(survey) ** -0.5
        return state.noting(
            effects=passed("they are integrated out"),
            survey_weights=failed_if([_UNEVEN] * bool(uneven)),
        )

    def instead(self, state: FitState, error: Exception | None) -> FitState | None:
        if not isinstance(error, Degenerate):
            return None
        plain = self.hierarchy.plain
        unidentified = Flat(problem=plain.holding(plain.program.among(plain.program.hyper)))
        return FitState(context=state.context, model=unidentified).noting(
            effects=Verdict("failed", _DEGENERATE)
        )

    def law_at(self, theta: np.ndarray) -> State:
        """The effects' law at the flat problem's ``theta``, under the same scales."""
        whole, marginal = self.whole(theta)[1], self.marginal
        return marginal.at(self.law, marginal.slopes(self.law), whole[self.hierarchy.fixed], TOL_SE)

    def mode(self, law: State) -> np.ndarray:
        return self.marginal.settle(law.theta, law.root, TOL_SE, mode=True).theta

    def _plain_losses(self, state: FitState) -> list[Loss]:
        """At each point. A share of outliers holds only for the mean over them, so it is fixed."""
        loss, data, context = state.loss, state.problem.data, state.context
        problem = self.hierarchy.plain.weighted(data.importance).without(data.dropped)
        plain = replace(
            loss.alone,
            problem=problem,
            integrand=routes.integrand_of(problem, context.options.kernel, loss.integrand.routes),
            inlier_shares=loss.evaluate(state.theta, context.seed).sums.inlier_share(
                loss.inlier_shares
            ),
        )
        return [replace(plain, scaling=point.scaling) for point in loss.replicates]

    def as_written(self, state: FitState) -> AsWritten:
        hierarchy, marginal, context = self.hierarchy, self.marginal, state.context
        shape = state.sandwich or errors.efficient(marginal, self.law)
        covariance = errors.covariance_of(marginal, self.law, shape)
        scales = np.isin(hierarchy.fixed, hierarchy.scales) & ~covariance.at_bound
        steps = context.options.max_steps or DEFAULT_STEPS
        law = maximise(marginal, self.law_at(state.theta), scales, TOL_SE, steps, context).state
        mode, plain = self.mode(law), self._plain_losses(state)[0]
        at_mode = state.problem.sharing(self._shared_at(mode))
        local = replace(plain, problem=at_mode, integrand=state.loss.integrand)
        return AsWritten(
            PenalisedObjective(plain, state.rates),
            hierarchy.as_written(mode),
            (local, state.theta),
            partial(self._fields, state, law, covariance),
        )

    def _fields(
        self, state: FitState, law: State, covariance: errors.Covariance, flags: list[np.ndarray]
    ) -> dict[str, Any]:
        hierarchy, marginal, size = self.hierarchy, self.marginal, len(law.theta)
        at_bound, unidentified, saddle = np.zeros((3, size), bool)
        at_bound[hierarchy.fixed] = covariance.at_bound
        unidentified[hierarchy.fixed] = covariance.unidentified
        saddle[hierarchy.fixed] = covariance.saddle
        raised = at_bound & np.isin(np.arange(size), hierarchy.scales)
        random_effects = RandomEffects(
            theta=law.theta,
            effects=hierarchy.effects,
            fixed=hierarchy.fixed,
            num_scales=hierarchy.num_scales,
            spread=covariance.root,
            gain=covariance.gain,
            posterior_sd_ratio=covariance.posterior_sd_ratio,
            rows=self.weights.rows,
            clusters=hierarchy.row_clusters,
            slopes=marginal.slopes(law),
            root=law.root,
            precisions=self.weights.precisions,
            outlying=outlying_groups(marginal, flags),
            at_bound=at_bound,
            unidentified=unidentified,
            saddle=saddle,
            satterthwaite=covariance.satterthwaite,
            interior=hierarchy.as_written(
                np.where(raised, self.initial - BELOW_INITIAL, law.theta)
            ),
        )
        outcome = state.outcome if self.outcome.converged else self.outcome
        if not np.isfinite(self.law.value + law.value):
            outcome = Outcome(Status.EFFECTS_UNSETTLED)
        return {
            "random_effects": random_effects,
            "outcome": outcome,
            "sandwich": None,
            "collapsed": np.zeros(size, bool),
        }

    def terms(self, state: FitState) -> Terms:
        hierarchy, (thetas, shares) = self.hierarchy, self._cubature
        points = np.array([hierarchy.as_written(theta) for theta in thetas])
        terms = tuple(map(Point, shares, points - points[0], self._plain_losses(state)))
        loosening = np.bincount(hierarchy.effects, 1 - self.weights.precisions, points.shape[1])
        return Terms(terms, points[0], loosening if loosening.any() else None)
