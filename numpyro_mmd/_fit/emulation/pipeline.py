"""The calibration of a sampler without a density, from top to bottom."""

from dataclasses import replace

import jax
import numpy as np
from tqdm import tqdm

from ..._core.status import CONVERGED, Outcome, Status
from ..._paper.gradients import Route
from ..._paper.kernels import Gaussian
from ..._paper.pairs import Pairs
from .. import bandwidth, calibration, finish, routes
from ..adaptive import leverage
from ..adaptive.choice import Choice
from ..calibration import Calibrated, Calibration
from ..job import Job
from ..loss import Loss
from ..options import Options
from ..problem import Problem
from . import choices, search
from .emulator import Table, emulated
from .features import spread_of
from .linear import Newton, linearise
from .sampler import BATCH, Sampler, witness_of
from .search import Point, Stage
from .steps import Aim

#: A sampler that can be differentiated is left to the general engine beyond so many parameters, or
#: so many slopes of rows, where a table costs more than it saves.
_MOST_PARAMETERS, _MOST_SLOPES = 24, 4e6
_ROUGH = Stage(width=1.0, batches=1, aim=Aim(0.2, 0.35), rounds=40, tolerance=0.05, rough=True)
_FINE = Stage(width=1.0, batches=4, aim=Aim(0.15, 0.2), rounds=7, tolerance=0.0, rough=False)
#: The rough search must explain this share of the rows, or it could settle on one mode of the data.
_ROUGH_SHARE = 0.9
#: The calls of the sampler that a fit aims to stay within, for each theta that it visits at once.
_BUDGET = 880
#: The batches behind a window, and the fewest behind a table. These add 0.8% to a variance.
_WINDOW_BATCHES, _TABLE_BATCHES = 8, 16
#: More are drawn, within the budget, until the slopes' noise adds less than this to a variance.
_NOISE_AIM = 0.02
#: A table is begun again if the fit seems to lie the first many standard errors from it, and a
#: finished one if it lies the second. The anchor then moves by at most the last many steps.
_NEAR, _FAR, _LONGEST_MOVE = 0.7, 1.5, 2.0
#: The most tables from one search, and the most searches that end away from the data.
_MOST_TABLES, _SEARCHES = 3, 2
#: Rounds in which leverage is looked for, each after a new search.
_LEVERAGE_ROUNDS = 2
#: Draws at each end of each step, where the loss is simulated afresh for every gradient.
_DIFFERENCE_DRAWS = 8
#: A larger share of NaN among the draws at the fit is reported.
_FEW_NANS = 0.01


def is_possible(problem: Problem) -> bool:
    responses = problem.program.responses
    flat = problem.geometry.forms_matrices and not problem.held.any()
    return flat and len(responses) == 1 and not responses[0].censored


def suits(problem: Problem, options: Options) -> bool:
    """Whether to emulate a model before any other route has been tried."""
    small = problem.size <= _MOST_PARAMETERS and problem.batches.parts == 1
    small &= problem.size * problem.data.num_rows <= _MOST_SLOPES
    response = problem.program.responses[0]
    allowed = options.gradient == "auto" or (options.gradient == "pathwise" and response.pathwise)
    wanted = options.gradient == "difference" or (response.black_box and small and allowed)
    return wanted and is_possible(problem)


def _refreshed(sampler: Sampler, point: Point) -> Point:
    return point._replace(draws=sampler.draws(point.theta, sampler.seeds(_WINDOW_BATCHES)))


def _share(problem: Problem, job: Job) -> float:
    return float(calibration.inlier_shares(problem, job.options)[0])


def _searched(sampler: Sampler, point: Point, job: Job) -> Point:
    share = _share(sampler.problem, job)
    point = search.descend(sampler, point, _ROUGH, _ROUGH_SHARE if np.isnan(share) else share)
    return search.descend(sampler, point, _FINE, share)


def _from(sampler: Sampler, theta: np.ndarray, job: Job) -> Point:
    return _searched(sampler, search.approach(sampler, search.first_point(sampler, theta)), job)


def _adapted(
    sampler: Sampler, point: Point, job: Job
) -> tuple[Point, float, np.ndarray, tuple[Choice, ...]]:
    """The point, the kernel's width and the leverage weights. The sampler's problem gains those."""
    kept = np.ones(sampler.problem.data.active.shape)
    # Starts that are given skip the subsets, which a table cannot fit so far from its anchor.
    local = job._replace(options=replace(job.options, init_params={}), bar=tqdm(disable=True))
    for rounds_left in reversed(range(_LEVERAGE_ROUNDS + 1)):
        problem, (theta, steps, draws) = sampler.problem, _refreshed(sampler, point)
        spread, seeds = spread_of(draws, problem.data.y[0]), sampler.seeds(_FINE.batches)
        windows = [spread.widened(width) for width in choices.WIDTHS]
        linears, moves = linearise(sampler, theta, steps.matrix, seeds, spread, windows)
        if not rounds_left:
            break
        table = Table.of(theta, steps.matrix, windows[0], linears[0], moves)
        weighted = leverage.weigh(emulated(problem, table), theta[None], local)
        of_rows, fewer = weighted.choice, kept * weighted.weights
        if fewer.sum() == kept.sum() or fewer.mean() <= 0.5:
            break
        kept, sampler.problem = fewer, problem.weighted(weighted.problem.data.importance)
        point = _searched(sampler, point, job)
    job.announce("bandwidth")
    share = _share(problem, job)
    newtons = [Newton.of(linear, problem, theta, steps.matrix, share) for linear in linears]
    width, of_width = choices.bandwidth(newtons, moves, problem.data.weights[:, 0])
    return point, width, kept, (of_rows._replace(reason=leverage.reason(kept)), of_width)


def _moved(point: Point, move: np.ndarray) -> Point:
    """By so many steps, as far as the law is about linear."""
    move = move / max(np.linalg.norm(move) / _LONGEST_MOVE, 1)
    return point._replace(theta=point.theta + point.steps.matrix @ move)


def _tabulated(
    sampler: Sampler, point: Point, width: float, share: float, kind: str, tries_left: int = 2
) -> Table:
    """The first draws show whether the point is near enough to the fit to be worth the rest."""
    problem, (theta, steps, draws) = sampler.problem, _refreshed(sampler, point)
    spread = spread_of(np.concatenate([draws, point.draws]), problem.data.y[0])
    window, visits = spread.widened(width), 2 * problem.size + 1

    def drawn(count: int) -> tuple:
        given = (theta, steps.matrix, sampler.seeds(count), spread, [window])
        (linear,), moves = linearise(sampler, *given, pathwise=kind == "pathwise")
        return linear, moves

    found = drawn(_TABLE_BATCHES)
    newton = Newton.of(found[0], problem, theta, steps.matrix, share)
    wanted = _TABLE_BATCHES * ((1 / max(newton.least_signal, _NOISE_AIM) - 1) / _NOISE_AIM - 1)
    more = int(min(wanted, (_BUDGET - sampler.calls / visits) / BATCH))
    move = -np.linalg.solve(newton.denoised, newton.gradient)
    affordable = _BUDGET - sampler.calls / visits > 2 * BATCH * _TABLE_BATCHES
    # The slopes' noise is in the gradient too, so the gradient's variance is the noisy Hessian.
    statistic = newton.gradient @ np.linalg.pinv(newton.noisy) @ newton.gradient
    if tries_left and affordable and statistic > _NEAR**2 * problem.size:
        return _tabulated(sampler, _moved(point, move), width, share, kind, tries_left - 1)
    if more > 0:
        part = more / (more + _TABLE_BATCHES)
        found = jax.tree.map(lambda a, b: a + part * (b - a), found, drawn(more))
    table = Table.of(theta, steps.matrix, window, *found)
    return table._replace(witness=witness_of(problem, theta))


def _target(
    problem: Problem, table: Table, route: Route, pairs: Pairs | None, widen: float, job: Job
) -> Calibration:
    problem, kernel, scaling = emulated(problem, table), job.options.kernel, table.scaling
    if not route.tabulated:
        spread = bandwidth.row_scales(problem, table.anchor)
        scaling = bandwidth.final_scaling(problem, kernel, spread, widen)
    loss = Loss(
        problem=problem,
        integrand=routes.integrand_of(problem, kernel, (route,)),
        scaling=scaling,
        inlier_shares=calibration.inlier_shares(problem, job.options),
        pairs=pairs,
    )
    return calibration.rated(loss, table.anchor, problem.information(table.anchor).values, job)


def _settled(
    sampler: Sampler, point: Point, width: float, kind: str, pairs: Pairs | None, job: Job
) -> tuple[Calibration, Table, Outcome]:
    """A table whose own minimum lies near enough to its anchor for it to hold there."""
    quiet, share = job._replace(bar=tqdm(disable=True)), _share(sampler.problem, job)
    for _ in range(_MOST_TABLES):
        table = _tabulated(sampler, point, width, share, kind)
        route = Route(kind, table.rows.mean.shape[-1], tabulated=True)  # type: ignore[arg-type]
        found = _target(sampler.problem, table, route, pairs, 1.0, job)
        solution = finish.minimise(found, quiet)
        assert solution.sandwich is not None
        move = solution.path.theta - table.anchor
        distance, move = solution.sandwich.distance(move), np.linalg.solve(table.steps, move)
        if distance < _FAR and np.linalg.norm(move) < _LONGEST_MOVE:
            return found, table, CONVERGED
        point = _moved(point._replace(theta=table.anchor), move)
    return found, table, Outcome(Status.UNSETTLED)


def _undefined(draws: np.ndarray) -> tuple[str, ...]:
    if (share := 1 - np.isfinite(draws).all(axis=2).mean()) <= _FEW_NANS:
        return ()
    return (
        f"At the fit, {share:.0%} of the sampler's draws are NaN or infinite. They are left out, "
        "which distorts its law. Check the sampler, or keep it valid with constraints.",
    )


def calibrate(
    problem: Problem, pairs: Pairs | None, job: Job, widen: float, *, for_objective: bool
) -> Calibrated:
    """A search can stall or stray where a shape has no effect, so it gets a second chance."""
    job.bar.unit, rng = "calls of the sampler", np.random.default_rng(job.seed)
    sampler, options, guess = Sampler(problem, rng, job.bar), job.options, problem.data.guess
    job.announce("start")
    given = (
        problem.space.unconstrain(dict(options.init_params), guess)
        if options.init_params
        else guess
    )
    for _ in range(_SEARCHES):
        point = _from(sampler, given, job)
        if search.is_among_the_data(sampler, point):
            break
    found = _attempt(sampler, point, pairs, job, widen, for_objective=for_objective)
    if not found.outcome.converged:
        sampler = Sampler(problem, rng, job.bar)
        ends = [
            _from(sampler, theta, job)
            for theta in search.leaps(sampler, point, _share(problem, job))
        ]
        point = search.best_of(sampler, point, ends, _share(problem, job))
        sampler = Sampler(problem, rng, job.bar)
        found = _attempt(sampler, point, pairs, job, widen, for_objective=for_objective)
    if for_objective and options.init_params:
        return found._replace(calibration=found.calibration._replace(theta=given))
    return found


def _attempt(
    sampler: Sampler,
    point: Point,
    pairs: Pairs | None,
    job: Job,
    widen: float,
    *,
    for_objective: bool,
) -> Calibrated:
    """Only the default objective is tabulated. Any other is simulated, from the same start."""
    problem, options = sampler.problem, job.options
    width, kept, chosen = Gaussian.width, np.ones(problem.data.active.shape), tuple[Choice, ...]()
    if options.adapts:
        job.announce("leverage")
        point, width, kept, chosen = _adapted(sampler, point, job)
    share, width = _share(sampler.problem, job), width * widen
    point = search.descend(sampler, point, _FINE._replace(width=width), share)
    smooth = options.gradient != "difference" and choices.has_paths(sampler, point)
    if options.gradient == "pathwise" and not smooth:
        raise routes.refusal(problem.program.responses[0], options.gradient)
    kind = "pathwise" if smooth else "difference"
    job.announce("fit")
    if options.kernel == Gaussian() and options.optim is None and not for_objective:
        found, table, outcome = _settled(sampler, point, width, kind, pairs, job)
    else:
        table, outcome = _tabulated(sampler, point, width, share, kind).plain(), CONVERGED
        route = Route("difference", _DIFFERENCE_DRAWS, steps=tuple(map(tuple, table.steps.T)))
        route = Route("pathwise", routes.num_draws(problem.data.num_rows)) if smooth else route
        found = _target(sampler.problem, table, route, pairs, width / Gaussian.width, job)
        found = found._replace(theta=point.theta)
    return Calibrated(found, kept, chosen, table, outcome, _undefined(point.draws))
