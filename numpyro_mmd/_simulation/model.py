"""A sampler without a density, as the stages see it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .._base.status import CONVERGED, Outcome, Status, failed_if
from .._kernels.gradients import Route
from .._kernels.kernels import Gaussian
from .._kernels.loss import Integrand
from .._objective import bandwidth, routes
from .._objective.context import RunContext
from .._objective.loss import Loss
from .._objective.options import Options
from .._objective.problem import Problem
from .._rows.traced import DENSE_LIMIT
from .._stages.bandwidth.rating import inlier_shares, rated
from .._stages.state import AsWritten, FitState, Model, Terms
from . import choices, search, tables
from .emulator import Table, emulated
from .linear import Newton
from .sampler import Sampler
from .search import Point, Stage
from .steps import Aim

#: A sampler that can be differentiated is not tabulated beyond this many parameters, or this many
#: slopes of rows, where a table costs more than it saves.
_MOST_PARAMETERS, _MOST_SLOPES = 24, 4e6
_ROUGH = Stage(width=1.0, batches=1, aim=Aim(0.2, 0.35), rounds=40, tolerance=0.05, rough=True)
_FINE = Stage(width=1.0, batches=4, aim=Aim(0.15, 0.2), rounds=7, tolerance=0.0, rough=False)
#: The rough search must explain this share of the rows, or it could settle on one mode of the data.
_ROUGH_SHARE = 0.9
#: A table is made again if its own minimum lies more standard errors than this from its anchor.
_FAR_SE = 1.5
#: The most tables from one search, and the most searches that end away from the data.
_MOST_TABLES, _SEARCHES = 3, 2
#: Draws at each end of each step, where the loss is simulated afresh for every gradient.
_DIFFERENCE_DRAWS = 8
#: A larger share of NaN among the draws at the fit is reported.
_FEW_NANS = 0.01
_LATER: Any = None


def is_possible(problem: Problem) -> bool:
    responses = problem.program.responses
    flat = problem.size <= DENSE_LIMIT and not problem.held.any()
    return flat and len(responses) == 1 and not responses[0].censored


def suits(problem: Problem, options: Options) -> bool:
    """Whether to emulate a model before any other route has been tried."""
    small = problem.size <= _MOST_PARAMETERS and problem.batches.parts == 1
    small &= problem.size * problem.data.num_rows <= _MOST_SLOPES
    response = problem.program.responses[0]
    allowed = options.gradient == "auto" or (options.gradient == "pathwise" and response.pathwise)
    wanted = options.gradient == "difference" or (response.black_box and small and allowed)
    return wanted and is_possible(problem)


def _share(problem: Problem, context: RunContext) -> float:
    return float(inlier_shares(problem, context.options)[0])


def _searched(sampler: Sampler, point: Point, context: RunContext) -> Point:
    share = _share(sampler.problem, context)
    point = search.descend(sampler, point, _ROUGH, _ROUGH_SHARE if np.isnan(share) else share)
    return search.descend(sampler, point, _FINE, share)


def _from(sampler: Sampler, theta: np.ndarray, context: RunContext) -> Point:
    return _searched(sampler, search.approach(sampler, search.first_point(sampler, theta)), context)


def _given(problem: Problem, options: Options) -> np.ndarray:
    guess, params = problem.data.guess, options.init_params
    return problem.space.unconstrain(dict(params), guess) if params else guess


def _undefined(draws: np.ndarray) -> list[str]:
    if (share := 1 - np.isfinite(draws).all(axis=2).mean()) <= _FEW_NANS:
        return []
    return [
        f"At the fit, {share:.0%} of the sampler's draws are NaN or infinite. They are left out, "
        "which distorts its law. Check the sampler, or keep it valid with constraints."
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulated(Model):
    """Its problem is a table of the sampler's draws: a rough one, until the solver needs better."""

    plain: Problem  #: as the user wrote it
    sampler: Sampler = _LATER
    point: Point = _LATER  #: where the search has got to
    kind: Literal["pathwise", "difference"] = "difference"  #: of its slopes
    rough: tables.Rough = _LATER
    table: Table = _LATER
    tables_left: int = _MOST_TABLES
    has_leapt: bool = False

    def _search(self, context: RunContext) -> tuple[Sampler, Point]:
        if self.point is not None:
            return self.sampler, _searched(self.sampler, self.point, context)
        sampler = Sampler(self.plain, np.random.default_rng(context.seed), context.bar)
        for _ in range(_SEARCHES):
            point = _from(sampler, _given(self.plain, context.options), context)
            if search.is_among_the_data(sampler, point):
                break
        return sampler, point

    def started(self, context: RunContext) -> tuple[Model, np.ndarray]:
        context.bar.unit, options = "calls of the sampler", context.options
        sampler, point = self._search(context)
        smooth = options.gradient != "difference" and choices.has_paths(sampler, point)
        if options.gradient == "pathwise" and not smooth:
            raise routes.refusal(self.plain.program.responses[0], options.gradient)
        widths = choices.WIDTHS[: None if options.adapts else 1]
        rough = tables.rough(sampler, point, widths, pathwise=smooth)
        found = replace(
            self,
            problem=emulated(sampler.problem, rough.tables[0]),
            sampler=sampler,
            point=point,
            kind="pathwise" if smooth else "difference",
            rough=rough,
        )
        return found, point.theta

    def weighted(self, importance: np.ndarray, dropped: np.ndarray) -> Model:
        sampler = replace(self.sampler, problem=self.sampler.problem.weighted(importance))
        return replace(self, problem=self.problem.weighted(importance), sampler=sampler)

    def integrand(self, state: FitState, problem: Problem, factors: np.ndarray) -> Integrand:
        route = Route(self.kind, self.rough.tables[0].rows.mean.shape[-1], tabulated=True)
        return routes.integrand_of(problem, Gaussian(), (route,))

    def loss_at(self, state: FitState, factors: np.ndarray) -> Loss:
        table = self.rough.nearest(Gaussian.width * factors[0])
        problem = emulated(self.sampler.problem, table)
        return replace(state.loss, problem=problem, scaling=table.scaling)

    def efficient_factors(self, state: FitState) -> np.ndarray:
        problem, (theta, steps, _) = self.sampler.problem, self.point
        given = (problem, theta, steps.matrix, _share(problem, state.context))
        width = choices.efficient_width([Newton.of(one, *given) for one in self.rough.linears])
        return np.array([width / Gaussian.width])

    def _tabulated(self, state: FitState, point: Point) -> FitState:
        """Only the default objective is tabulated. Any other is simulated, from the same start."""
        context = state.context
        problem = self.sampler.problem
        width = Gaussian.width * state.factors[0]
        table = tables.close(self.sampler, point, width, _share(problem, context), self.kind)
        theta, route, options = table.anchor, state.loss.integrand.routes[0], context.options
        if options.kernel != Gaussian() or options.optim is not None or context.for_objective:
            table, theta = table.plain(), point.theta
            route = Route("difference", _DIFFERENCE_DRAWS, steps=tuple(map(tuple, table.steps.T)))
            if self.kind == "pathwise":
                route = Route("pathwise", routes.num_draws(problem.data.num_rows))
        problem = emulated(problem, table)
        scales = bandwidth.row_scales(problem, table.anchor)
        scaling = bandwidth.scaling_at(options.kernel, scales, state.factors)
        loss = replace(
            state.loss,
            problem=problem,
            integrand=routes.integrand_of(problem, options.kernel, (route,)),
            scaling=table.scaling if route.tabulated else scaling,
        )
        model = replace(self, point=point, table=table, tables_left=self.tables_left - 1)
        information = problem.information(table.anchor).values
        state = replace(
            state, model=model, loss=loss, theta=theta, scales=scales, outcome=CONVERGED
        )
        return rated(replace(state, information=information))

    def prepared(self, state: FitState) -> FitState:
        stage = _FINE._replace(width=Gaussian.width * state.factors[0])
        point = search.descend(
            self.sampler, self.point, stage, _share(self.sampler.problem, state.context)
        )
        return self._tabulated(state, point).noting(sampler=failed_if(_undefined(point.draws)))

    def refreshed(self, state: FitState) -> FitState | None:
        """A table holds only if its own minimum lies near its anchor."""
        table = self.table
        shape = state.sandwich
        tabulated = state.loss.integrand.routes[0].tabulated
        if shape is None or not tabulated or state.outcome.status is Status.UNSETTLED:
            return None
        change = state.theta - table.anchor
        move = np.linalg.solve(table.steps, change)
        if shape.distance(change) < _FAR_SE and np.linalg.norm(move) < tables.LONGEST_MOVE:
            return None
        if not self.tables_left:
            return replace(state, theta=table.anchor, outcome=Outcome(Status.UNSETTLED))
        return self._tabulated(state, tables.moved(self.point._replace(theta=table.anchor), move))

    def instead(self, state: FitState, error: Exception | None) -> FitState | None:
        """A search can stall or stray where a shape has no effect, so it gets a second chance."""
        if error or self.has_leapt or state.outcome.status is not Status.UNSETTLED:
            return None
        context, share = state.context, _share(self.plain, state.context)
        sampler = Sampler(self.plain, self.sampler.rng, context.bar)
        ends = [
            _from(sampler, theta, context) for theta in search.leaps(sampler, self.point, share)
        ]
        model = Simulated(
            problem=self.plain,
            plain=self.plain,
            point=search.best_of(sampler, self.point, ends, share),
            sampler=replace(sampler, calls=0),
            has_leapt=True,
        )
        return FitState(context=context, model=model)

    def as_written(self, state: FitState) -> AsWritten:
        found = super().as_written(state)
        return found._replace(fields=lambda flags: found.fields(flags) | {"table": self.table})

    def terms(self, state: FitState) -> Terms:
        options, found = state.context.options, super().terms(state)
        return found._replace(start=_given(self.plain, options)) if options.init_params else found
