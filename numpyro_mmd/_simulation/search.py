"""From a poor first guess to the fit, by Gauss-Newton steps within a trust region.

The whole law is matched, and not a mean and a variance, which skewed and heavy-tailed laws do not
share with their bulk. The kernel is kept wide enough to reach the typical row.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from .._base.errors import which_rows
from .._core.program import COUNT_SPREAD
from .features import Window, features, kernel_sums, spread_of
from .linear import Linear, Newton, linearise, mean_features, row_losses
from .sampler import Sampler
from .steps import Aim, Steps, caution, first_steps, next_steps
from .sweep import sweeps

#: If the first guess gives NaN, this many points are tried at each distance.
_TRIALS, _DISTANCES = 4, (0.1, 1, 3)
#: The data are out of reach if they lie this many times as far from the centres as the draws do.
_OUT_OF_REACH = 2.0
#: Beyond this many, a kernel that reaches them no longer sees the law's scale or shape.
_FAR_OFF = 6.0
#: The trust region's radius in steps: at first, and at most.
_FIRST_RADIUS, _LARGEST_RADIUS = 2.0, 6.0
#: Far from the data the kernel's pull fades, and a Gauss-Newton step falls short by about this.
_LONGER = 2.5
#: A move that fails is tried again this many times, each this much shorter.
_RETRIES, _SHORTER = 2, 0.3
#: A constrained parameter is drawn back to its first guess by about one row's worth, or it could
#: run to where it has no effect and stay there.
_PENALTY = 1.0
#: Curvature that every step has, in log-likelihood, so that one with no effect is not taken.
_RIDGE = 0.05
#: A leap changes some parameter by this many times its size, in a direction from this many batches.
_LEAP, _LEAP_BATCHES = 1.5, 8


class Stage(NamedTuple):
    width: float  #: of the kernel, in spreads
    batches: int
    aim: Aim
    rounds: int  #: the most
    tolerance: float  #: the move that is still left, in a row's standard deviations
    rough: bool  #: it may start far from the data


class Point(NamedTuple):
    theta: np.ndarray
    steps: Steps
    draws: np.ndarray  #: at theta, for the next window


def first_point(sampler: Sampler, theta: np.ndarray) -> Point:
    """At ``theta`` or, if the sampler gives NaN there, nearby."""
    shifts = np.repeat(_DISTANCES, _TRIALS)[:, None] * sampler.rng.normal(size=(1, theta.size))
    shifts *= sampler.rng.choice([-1, 1], shifts.shape)
    for trial in (theta, *(theta + shifts)):
        draws = sampler.draws(trial, sampler.seeds(1))
        if (undefined := ~np.isfinite(draws).all(axis=2).any(axis=0)).mean() < 0.5:
            return Point(trial, first_steps(sampler.problem), draws)
    raise ValueError(
        f"The sampler gives NaN at init_params and at every point tried near them, in "
        f"{which_rows(undefined)}. Give init_params at which it works, and constraints."
    )


def _typical(residuals: np.ndarray) -> float:
    sizes = np.abs(residuals[np.isfinite(residuals)])
    return float(np.median(sizes)) if sizes.size else 0.0


def misfit_of(
    sampler: Sampler, draws: np.ndarray, *, warped: bool = False
) -> tuple[Window, np.ndarray]:
    """The rows' spreads, and how many times further the data lie out than the draws: (d,)."""
    data = sampler.problem.data
    spread, rows = spread_of(draws, data.y[0], warped=warped), data.typical[0]
    seen, drawn = (
        ((spread.without_atom(values) - spread.centre) / spread.scale)[..., rows, :]
        for values in (data.y[0], draws)
    )
    pairs = zip(seen.T, drawn.T, strict=True)
    return spread, np.array([_typical(a) / max(_typical(b), COUNT_SPREAD) for a, b in pairs])


def is_among_the_data(sampler: Sampler, point: Point) -> bool:
    misfit = misfit_of(sampler, point.draws)[1]
    return bool(np.all(misfit < _FAR_OFF))


def approach(sampler: Sampler, point: Point) -> Point:
    """Sweep until the data are near enough for Gauss-Newton steps."""
    thetas = sweeps(sampler, point.theta)
    while not is_among_the_data(sampler, point) and (theta := next(thetas, None)) is not None:
        point = Point(theta, point.steps, sampler.draws(theta, sampler.seeds(1)))
    return point


def _reaching(sampler: Sampler, spread: Window, misfit: np.ndarray) -> Window:
    typical = np.median(spread.scale[sampler.problem.data.typical[0]], axis=0)
    return spread._replace(
        scale=np.hypot(spread.scale, typical * np.maximum(misfit - _OUT_OF_REACH / 1.5, 0))
    )


def _penalty(sampler: Sampler, theta: np.ndarray) -> tuple[float, np.ndarray]:
    problem = sampler.problem
    gaps = (theta - problem.data.guess) * problem.space.bounded
    return _PENALTY * np.hypot(gaps, 1).sum(), _PENALTY * gaps / np.hypot(gaps, 1)


def _within(hessian: np.ndarray, gradient: np.ndarray, radius: float) -> np.ndarray:
    """Levenberg and Marquardt's step."""
    values, vectors = np.linalg.eigh(hessian)
    values, pulls = np.maximum(values, 0) + _RIDGE, -gradient @ vectors

    def excess(ridge: float) -> float:
        return float(np.linalg.norm(pulls / (values + ridge)) - radius)

    ridge = optimize.brentq(excess, 0, np.linalg.norm(pulls) / radius) if excess(0) > 0 else 0
    return vectors @ (pulls / (values + ridge))


class _Round(NamedTuple):
    """One linearisation, and the trials of a move from it under the same random numbers."""

    sampler: Sampler
    point: Point
    window: Window
    linear: Linear
    seeds: list[int]
    share: float
    penalised: bool

    def _losses(self, theta: np.ndarray, mean: np.ndarray) -> np.ndarray:
        problem = self.sampler.problem
        rows = row_losses(mean, self.linear.seen, problem.data.weights[:, 0], self.share)[0]
        penalty = (
            problem.space.penalty(theta)[0] + self.penalised * _penalty(self.sampler, theta)[0]
        )
        return rows + penalty / len(rows)

    def _trial(self, u: np.ndarray) -> tuple[Point, np.ndarray]:
        theta = self.point.theta + self.point.steps.matrix @ u
        draws = self.sampler.draws(theta, self.seeds)
        losses = self._losses(theta, mean_features(draws, self.window))
        return Point(theta, self.point.steps, draws), losses

    def move(self, newton: Newton, radius: float, costs: np.ndarray) -> tuple[Point, float]:
        """The new point and radius. A move stands unless it is clearly for the worse."""

        def gain(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
            return (before - after).sum(), np.std(before - after) * np.sqrt(len(before))

        here = self._losses(self.point.theta, self.linear.mean)
        for _ in range(1 + _RETRIES):
            u = (
                _within(newton.noisy / np.outer(costs, costs), newton.gradient / costs, radius)
                / costs
            )
            point, losses = self._trial(u)
            gained, error = gain(here, losses)
            if gained > -error:
                break
            radius = _SHORTER * float(np.linalg.norm(u * costs))
        else:
            return self.point, max(radius, _SHORTER)
        if self.penalised and gained > 2 * error:
            further, beyond = self._trial(_LONGER * u)
            point = further if np.subtract(*gain(losses, beyond)) > 0 else point
        return point, min(2 * radius, _LARGEST_RADIUS) if gained > error else max(radius, 1)


def descend(sampler: Sampler, point: Point, stage: Stage, share: float) -> Point:
    """``share`` is the fixed ``c``, or NaN."""
    problem, radius = sampler.problem, _FIRST_RADIUS
    enough = (problem.size + stage.tolerance**2 * problem.data.weights.sum()) / 2
    for _ in range(stage.rounds):
        spread, misfit = misfit_of(sampler, point.draws, warped=not stage.rough)
        reach = _reaching(sampler, spread, misfit) if stage.rough else spread
        window, seeds = reach.widened(stage.width), sampler.seeds(stage.batches)
        matrix = point.steps.matrix
        (linear,), _ = linearise(sampler, point.theta, matrix, seeds, spread, [window])
        steps, left = next_steps(point.steps, linear, problem, point.theta, stage.aim), np.inf
        if steps.usable:
            newton = Newton.of(linear, problem, point.theta, matrix, share)
            pull = stage.rough * _penalty(sampler, point.theta)[1] @ matrix
            newton = newton._replace(gradient=newton.gradient + pull)
            newton = newton if stage.rough else newton._replace(noisy=newton.denoised)
            left = -newton.gradient @ _within(newton.noisy, newton.gradient, np.inf) / 2
            trials = _Round(sampler, point, window, linear, seeds, share, stage.rough)
            point, radius = trials.move(newton, radius, caution(linear, problem, stage.aim))
        point = point._replace(steps=steps)
        if left < enough and steps.settled:
            break
    return point


def leaps(sampler: Sampler, point: Point, share: float) -> list[np.ndarray]:
    """Theta far along the weakest direction, either way.

    A shape can have no first-order effect where it starts, as a skew-normal's has none at 0.
    """
    problem, (theta, steps, draws) = sampler.problem, point
    spread, seeds = spread_of(draws, problem.data.y[0]), sampler.seeds(_LEAP_BATCHES)
    (linear,), _ = linearise(sampler, theta, steps.matrix, seeds, spread, [spread.widened(1)])
    noisy = Newton.of(linear, problem, theta, steps.matrix, share).noisy
    move = steps.matrix @ np.linalg.eigh(noisy)[1][:, 0]
    move *= _LEAP / np.max(np.abs(move) / np.where(problem.space.bounded, 1, 1 + np.abs(theta)))
    return [theta + move, theta - move]


def best_of(sampler: Sampler, point: Point, others: list[Point], share: float) -> Point:
    """Under the kernel of ``point``, and the same random numbers."""
    problem, seeds = sampler.problem, sampler.seeds(2 * _LEAP_BATCHES)
    window = spread_of(point.draws, problem.data.y[0]).widened(1)
    seen = features(kernel_sums(problem.data.y[0][None], window)[0], problem.data.y[0].shape[1])

    def loss(other: Point) -> float:
        mean = mean_features(sampler.draws(other.theta, seeds), window)
        rows = row_losses(mean, seen, problem.data.weights[:, 0], share)[0]
        return rows.sum() + problem.space.penalty(other.theta)[0]

    return min([point, *others], key=loss)
