"""Minimising the calibrated objective, down to the last Newton step."""

from dataclasses import dataclass, replace

import numpy as np

from .. import kernels
from . import optim
from .calibration import calibrate
from .curvature import Target, curvature
from .likelihood import Likelihood
from .loss import Moments
from .metric import Metric
from .run import Run
from .sandwich import Sandwich, matched_rates, sandwich

#: The solver stops this close to the minimum, in standard errors.
_TOLERANCE = 0.002
#: Random gradients are averaged until their error in the estimate is this small, likewise. The aim
#: loosens as the draws mount up, as far as an error that adds 3% to the standard errors.
_NOISE_AIM, _NOISE_LIMIT = 0.05, 0.25
_MOST_DRAWS = 5000
_DEFAULT_STEPS = 1000


@dataclass(frozen=True, eq=False)
class Solution:
    target: Target
    likelihood: Likelihood
    theta: np.ndarray
    moments: Moments
    sandwich: Sandwich | None  #: None if there are many parameters, or the fit is exact
    losses: np.ndarray
    seed: int
    #: Why the solver stopped short, if it did.
    failure: str | None
    exact: bool  #: most rows lie on the fit
    collapsed: np.ndarray  #: hyperparameters that ran off, and are held at their start


class _Solver:
    def __init__(self, run: Run) -> None:
        self.run, options = run, run.options
        default = optim.DEFAULT_STEPS if options.optim else _DEFAULT_STEPS
        self.steps_left = options.max_steps or default
        self.failure: str | None = None
        self.draws = 0  #: sets of draws that Newton steps have used
        #: A kernel given in full defines one objective, so the responses share a learning rate.
        self.pooled = not kernels._is_automatic(options.kernel)

    def stopped(self, remaining: float) -> str:
        if self.steps_left <= 0:
            return "it ran out of steps. Raise max_steps"
        if not np.isfinite(remaining):
            return "the loss or its gradient is not finite. Check the model, or give init_params"
        return (
            f"the solver stalled {remaining:.2g} standard errors from a minimum. The model may not "
            "be smooth in its parameters"
        )

    def descend(
        self, target: Target, theta: np.ndarray, metric: Metric, tolerance: float
    ) -> np.ndarray:
        theta, left, steps = self.run.minimise(target, theta, metric, tolerance, self.steps_left)
        self.steps_left -= steps
        # A kink in a prior, or noise, can stall the solver a little short of its tolerance.
        stalled = self.steps_left > 0 and left < max(0.5, 3 * tolerance)
        self.failure = None if left <= tolerance or stalled else self.stopped(left)
        return theta

    def newton_steps(
        self, target: Target, theta: np.ndarray, shape: Sandwich, count: int
    ) -> np.ndarray:
        """One for each of ``count`` fresh sets of draws, less any that are not finite."""
        seeds = [self.run.seed + 100 + self.draws + k for k in range(count)]
        self.draws += count
        moments = [target.loss.moments(theta, seed) for seed in seeds]
        self.run.record(target.loss, Moments.mean(moments))
        steps = np.array([shape.newton_step(target.combine(m, theta)[1]) for m in moments])
        return steps[np.isfinite(steps).all(axis=1)]

    def average(self, target: Target, theta: np.ndarray, shape: Sandwich) -> np.ndarray:
        """Average the ends of Newton steps with fresh draws, until the noise is gone from them."""
        ends: list[np.ndarray] = []
        count, first, error = 3, self.draws, np.inf
        while self.steps_left > 0:
            self.steps_left -= 1
            steps = self.newton_steps(target, theta, shape, count)
            if len(steps) < 2:
                continue
            step = steps.mean(axis=0)
            noise = shape.distance(steps - step) / np.sqrt(len(steps) - 1)
            if not ends and noise > 0.7 and count < 256:
                count *= 2  # So noisy a step could leave the region where the curvature holds.
                continue
            ends.append(theta + step / max(shape.distance(step) / 4, 1))
            # The first ends were computed furthest from the minimum.
            recent = np.array(ends[(len(ends) + 5) // 8 :])
            theta = recent.mean(axis=0)
            if len(recent) > 1:
                scatter = shape.distance(recent - theta) / np.sqrt(len(recent) - 1)
                error = max(scatter, noise / np.sqrt(len(recent)))
            aim = _NOISE_AIM * np.sqrt(max((self.draws - first) / 200, 1))
            if error < aim or self.draws > _MOST_DRAWS:
                break
        if error <= _NOISE_LIMIT:
            self.failure = None
        elif self.draws > _MOST_DRAWS:
            self.failure = (
                f"simulation noise leaves an error of {error:.2g} standard errors. Write the "
                "response's distribution with less per-row noise, or with none"
            )
        else:
            self.failure = self.stopped(error)
        return theta

    def optimise(self, target: Target, theta: np.ndarray, metric: Metric) -> np.ndarray:
        """With the user's optimiser."""
        run = self.run

        def report(average: np.ndarray, values: np.ndarray) -> bool:
            run.losses += values.tolist()
            run.bar.update(len(values))
            seeds = range(run.seed, run.seed + (32 if target.loss.random else 1))
            gradient = target.combine(target.loss.averaged(average, seeds), average)[1]
            distance = np.sqrt(np.mean(metric.pull(gradient) ** 2))
            self.failure = None if distance < 0.3 else (
                f"the optimiser ended {distance:.2g} standard errors from the minimum. Raise "
                "max_steps, change its step size, or leave optim unset"
            )  # fmt: skip
            return distance < (0.1 if target.loss.random or run.rows.batch_size else 0.02)

        self.failure = "the optimiser diverged. Lower its step size, or leave optim unset"
        return optim.run(target, theta, run.options.optim, self.steps_left, run.seed, report)

    def approach(
        self, target: Target, start: np.ndarray, metric: Metric
    ) -> tuple[Target, np.ndarray, np.ndarray]:
        """Descend with the hyperparameters free, and hold those that collapse."""
        run, collapsed = self.run, np.zeros(start.size, bool)
        tolerance = max(run.noise(target.loss) / (1 if run.space.dense else 3), 0.02)
        if not run.space.dense:
            found = curvature(target.loss, start, run.directions(metric), run.seed)
            shrink = max(1 - start.size / np.count_nonzero(run.data.weights), 0.5)
            rates = matched_rates(found, target.rates, slice(None), self.pooled, shrink)
            target = replace(target, rates=rates)
        while True:
            if run.program.hyper:
                run.space = replace(run.space, held=collapsed)
                target, metric = replace(target, space=run.space), run.likelihood.metric(start)
            if run.options.optim:
                theta = self.optimise(target, start, metric)
            else:
                theta = self.descend(target, start, metric, tolerance)
            if not (falling := run.collapsing(theta, start)).any():
                return target, theta, collapsed
            collapsed = collapsed | np.isin(sites := run.program.layout.sites(), sites[falling])

    def polish(self, target: Target, theta: np.ndarray) -> tuple[Target, np.ndarray, Sandwich]:
        """Measure the curvature, match the learning rates to it, and use it for the last steps."""
        run = self.run
        for attempts_left in reversed(range(4)):
            shape = sandwich(target, run.likelihood, theta, run.seed, True, self.pooled)
            target, before = replace(target, rates=shape.rates), theta
            if run.options.optim or self.steps_left <= 0 or not shape.inverse.size:
                break
            if target.loss.random:
                theta = self.average(target, theta, shape)
            elif shape.escape is not None and attempts_left:
                # Equal hidden units, or equal components of a mixture, make a saddle.
                theta = min(
                    theta + shape.escape, theta - shape.escape, key=lambda t: target(t, 0)[0]
                )
                theta = self.descend(target, theta, run.likelihood.metric(theta), _TOLERANCE)
                continue
            else:
                theta = self.descend(target, theta, shape.metric, _TOLERANCE)
            if self.draws > _MOST_DRAWS or shape.distance(theta - before) < (
                1.0 if target.loss.random else 0.3
            ):
                break
        return target, theta, shape


def solve(run: Run, widen: float = 1.0) -> Solution:
    """One fit. ``widen`` is a factor on its bandwidth."""
    target, theta, metric, exact = calibrate(run, widen)
    run.bar.set_description_str("fit", refresh=False)
    solver, shape, collapsed = _Solver(run), None, np.zeros(theta.size, bool)
    if not exact:
        target, theta, collapsed = solver.approach(target, theta, metric)
        if run.space.dense:
            target, theta, shape = solver.polish(target, theta)
    moments = target.loss.moments(theta, run.seed)
    run.record(target.loss, moments)
    return Solution(
        target, run.likelihood, theta, moments, shape, np.array(run.losses), run.seed,
        solver.failure, exact, collapsed,
    )  # fmt: skip
