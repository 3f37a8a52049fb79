"""One fit, from the start to the last Newton step."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from .._interface import Data, Program
from . import optim, routes, start
from .bandwidth import Bandwidth, Spread, unit_kernel
from .curvature import Target, curvature, gradient_variance
from .likelihood import Likelihood
from .loss import Loss, Moments
from .metric import Metric
from .options import Options
from .pairs import Pairs, check_counts, covariate_matrix
from .rows import Rows
from .sandwich import Sandwich, matched_rates, sandwich
from .solver import descend, single
from .space import Space

#: The solver stops this close to the minimum, in standard errors.
TOLERANCE = 0.002
#: Random gradients are averaged until their error in the estimate is this small, likewise.
NOISE_TOLERANCE = 0.05
DEFAULT_STEPS = 1000


def progress(options: Options, **settings: Any) -> tqdm:
    """A progress bar that shows only once the work has taken a while."""
    return tqdm(disable=not options.progress_bar, delay=5, leave=False, **settings)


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


@dataclass
class Fitter:
    """The state of a fit in progress. `prepare` defines the objective, and `solve` minimises it."""

    program: Program
    data: Data
    options: Options
    seed: int
    bar: tqdm
    widen: float = 1.0  #: a factor on the final bandwidth
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        program, data, options = self.program, self.data, self.options
        self.rng = np.random.default_rng(self.seed)
        self.kernel = unit_kernel(options.kernel)
        routes.candidates(program, data, self.kernel, options.gradient)
        self.count = np.count_nonzero(data.weights)
        values = sum(
            y.shape[1] * np.count_nonzero(w) for y, w in zip(data.y, data.weights.T, strict=True)
        )
        self.space = Space(program, data, program.among(program.hyper))
        if not program.has_prior and self.space.size > values:
            raise ValueError(
                f"There are {self.space.size} parameters ({self.space.names(slice(None))}) but "
                f"only {values} observations, and no priors. Add priors or drop parameters."
            )
        self.covariates = None
        if options.estimator == "hat":
            if len({response.size for response in program.responses}) > 1:
                raise ValueError('estimator="hat" needs the same rows at every observed site.')
            check_counts(data.size, options.num_heavy_pairs, options.num_sampled_pairs)
            self.covariates = covariate_matrix(data, options.covariates)
        self.rows = Rows(data, batch_size=options.batch_size)
        self.bandwidth = Bandwidth(program, self.rows, options.kernel)
        self.radius = 0.5 * np.sqrt(data.weights.sum())  # Half a standard deviation in every row.
        self.steps_left = options.max_steps or (
            optim.DEFAULT_STEPS if options.optim else DEFAULT_STEPS
        )
        self.failure: str | None = None
        self.exact = False

    @property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.space, self.rows)

    def _shares(self) -> np.ndarray:
        if not isinstance(self.options.contamination, str):
            return np.full(len(self.data.y), 1 - float(self.options.contamination))
        # A few labels cannot tell a share of outliers from a flatter law.
        return np.array([1 if r.kind == "labels" else np.nan for r in self.program.responses])

    def _drop(self, undefined: np.ndarray) -> None:
        if undefined.any() and self.data.sliceable and undefined.mean() < 0.5:
            before = False if self.rows.dropped is None else self.rows.dropped
            self.rows = replace(self.rows, dropped=undefined | before)

    def _directions(self, metric: Metric, count: int) -> np.ndarray:
        """The metric's axes or, for many parameters, a few random blends of the coefficients."""
        if self.space.dense:
            return metric.basis
        use = ~self.space.bounded if not self.space.bounded.all() else self.space.bounded
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (self.space.size, count))
        return signs * (metric.basis * use)[:, None] / np.sqrt(use.sum())

    def _target(
        self, loss: Loss, theta: np.ndarray, metric: Metric, information: np.ndarray
    ) -> Target:
        """Rate the loss so that its gradient varies about as much as a likelihood's does."""
        directions = self._directions(metric, 4)
        if self.space.dense:
            expected = np.sum((information @ directions) ** 2)
        else:
            expected = np.sum(information @ directions**2)
        c = np.where(np.isnan(loss.shares), 1, loss.shares)
        variance, undefined = gradient_variance(loss, theta, c, directions, [self.seed])
        self._drop(undefined)
        found = np.einsum("titi->ti", variance)[:, :-1].sum()
        rate = np.sqrt(0.9 * expected / found) if found > 0 and expected > 0 else 1.0
        return Target(loss.with_rows(dropped=self.rows.dropped), self.space, np.full(len(c), rate))

    def _minimise(
        self, target: Target, theta: np.ndarray, metric: Metric, tolerance: float, max_steps: int
    ) -> tuple[np.ndarray, float, int]:
        """The minimiser, how far it may still be from the true one, and the steps taken."""
        hyperscales, origin, steps = (
            self.program.among(self.program.hyper) & self.space.bounded,
            theta,
            0,
        )
        seeds = range(
            self.seed, self.seed + (8 if target.loss.random and not self.space.dense else 1)
        )

        def function(theta: np.ndarray) -> tuple[float, np.ndarray]:
            parts = [target.loss.moments(theta, seed) for seed in seeds]
            moments = Moments(*(np.mean(values, axis=0) for values in zip(*parts, strict=True)))
            self.last[theta.tobytes()] = moments
            return target.combine(moments, theta)

        def on_step(thetas: np.ndarray) -> bool:
            self.last = {(key := thetas[0].tobytes()): self.last[key]}
            self._record(target.loss, self.last[key])
            return bool(np.any((thetas[0] < origin - 4) & hyperscales))

        self.last: dict[bytes, Moments] = {}
        while True:
            found = descend(
                single(function), theta[None], metric, radius=self.radius, tolerance=tolerance,
                max_steps=min(40 if self.space.dense else 200, max_steps - steps),
                trust_values=target.loss.has_value, on_step=on_step,
            )  # fmt: skip
            theta, remaining, steps = found.thetas[0], found.remaining[0], steps + found.steps
            settled = remaining <= tolerance and found.moved[0] < self.radius
            stuck = found.moved[0] < tolerance or np.any((theta < origin - 4) & hyperscales)
            if settled or stuck or steps >= max_steps:
                return theta, remaining, steps
            # The metric was that of a point now far away.
            metric = self.likelihood.metric(theta)

    def _record(self, loss: Loss, moments: Moments) -> None:
        self.losses.append(
            moments.value(moments.share(loss.shares)).sum() / self.data.weights.sum()
        )
        self.bar.update()

    def _noise(self, loss: Loss) -> float:
        """About how far from the minimum a single seed's loss can lead, in standard errors."""
        return 0.3 * np.sqrt(self.space.size) * loss.random

    def _starts(self) -> np.ndarray:
        self.bar.set_description("start", refresh=False)
        if self.options.init_params is not None:
            return self.space.unconstrain(dict(self.options.init_params), self.data.theta)[None]
        return start.search(self.likelihood, self.rng)

    def _steps(self, information: np.ndarray) -> np.ndarray:
        """A change of each parameter that moves a typical row by a fifth of its spread."""
        diagonal = np.sum(information**2, axis=0) if self.space.dense else information
        typical = np.sqrt(diagonal / self.data.weights.sum())
        steps = 0.2 / np.where(typical > 0, np.maximum(typical, self.space.bounded), 1)
        return steps * ~self.space.held

    def _pilot(
        self, loss: Loss, theta: np.ndarray, spread: Spread, information: np.ndarray
    ) -> tuple:
        """Refit under a narrow kernel until the spread that sets its bandwidth is stable."""
        self.bar.set_description("bandwidth", refresh=False)
        target, tolerance = None, max(0.005 * self.radius, 0.1, self._noise(loss))
        metric = self.likelihood.metric(theta, information)
        for _ in range(25):
            loss = loss.with_rows(
                frame=self.bandwidth.pilot(spread, self.inflation), dropped=self.rows.dropped
            )
            target = (
                replace(target, loss=loss)
                if target
                else self._target(loss, theta, metric, information)
            )
            theta, *_ = self._minimise(target, theta, metric, tolerance, min(self.steps_left, 100))
            before, spread = spread, self.bandwidth.spread(theta)
            change = spread.change_from(before)
            if change < 0.03 or spread.exact:
                break
            if change > 0.25:
                information, target = self.likelihood.information(theta), None
                metric = self.likelihood.metric(theta, information)
        return theta, spread, information

    def prepare(self) -> tuple[Target, np.ndarray, Metric]:
        """The objective, and the point to descend from."""
        options, bandwidth = self.options, self.bandwidth
        theta, *others = self._starts()
        spread = bandwidth.spread(theta)
        self._drop(spread.undefined)
        information = self.likelihood.information(theta)
        # A spread fitted to few rows is too small, and too narrow a kernel is inefficient.
        self.inflation = 1 + min(np.count_nonzero(~self.space.held) / self.count, 1)
        rows = replace(self.rows, frame=bandwidth.final(spread, self.inflation, self.widen))
        steps = None if spread.exact else self._steps(information)
        spec = routes.choose(self.program, self.kernel, options.gradient, theta, rows, steps)
        loss = Loss(spec, rows, self._shares())
        labels = all(response.kind == "labels" for response in self.program.responses)
        if bandwidth.automatic and not (spread.exact or labels):
            theta, spread, information = self._pilot(loss, theta, spread, information)
        self.exact = spread.exact
        frame = bandwidth.final(spread, self.inflation, self.widen)
        loss = loss.with_rows(frame=frame, dropped=self.rows.dropped)
        if self.covariates is not None:
            counts = options.num_heavy_pairs, options.num_sampled_pairs
            loss = replace(loss, pairs=Pairs(self.covariates, options.covariate_kernel, *counts))
        metric = self.likelihood.metric(theta, information)
        target = self._target(loss, theta, metric, information)
        for other in others:
            theta = self._better(target, theta, other)
            metric = self.likelihood.metric(theta)
        self.losses.clear()
        return target, theta, metric

    def _better(self, target: Target, theta: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The first start, unless the other leads to a clearly lower loss."""
        steps = min(self.steps_left, 30)
        ends = [
            self._minimise(target, t, self.likelihood.metric(t), 0.3, steps)[0]
            for t in (theta, other)
        ]
        first, second = (target(end, self.seed)[0] for end in ends)
        return other if second < first - 2 - self.space.size / 2 else theta

    def _average(
        self, target: Target, theta: np.ndarray, shape: Sandwich
    ) -> tuple[np.ndarray, float]:
        """Average the ends of Newton steps with fresh draws, until the noise is gone from them."""
        ends, error = [], np.inf
        while self.steps_left > 0 and (len(ends) < 4 or error > NOISE_TOLERANCE):
            self.steps_left -= 1
            moments = target.loss.moments(theta, self.seed + 100 + len(self.losses))
            self._record(target.loss, moments)
            step = shape.newton_step(target.combine(moments, theta)[1])
            if not np.isfinite(step).all():
                continue
            ends.append(theta + step / max(shape.distance(step) / 4, 1))
            # The first ends were computed furthest from the minimum.
            recent = np.array(ends[len(ends) // 8 :])
            theta = recent.mean(axis=0)
            error = shape.distance(recent - theta) / np.sqrt(max(len(recent) - 1, 1e-9))
        return theta, error if len(ends) >= 4 else np.inf

    def _run_optimiser(self, target: Target, theta: np.ndarray, metric: Metric) -> np.ndarray:
        def report(average: np.ndarray, values: np.ndarray) -> bool:
            self.losses += values.tolist()
            self.bar.update(len(values))
            seeds = range(self.seed, self.seed + (32 if target.loss.random else 1))
            gradient = np.mean([target(average, seed)[1] for seed in seeds], axis=0)
            distance = np.sqrt(np.mean(metric.pull(gradient) ** 2))
            self.failure = None if distance < 0.3 else (
                f"the optimiser ended {distance:.2g} standard errors from the minimum. Raise "
                "max_steps, change its step size, or leave optim unset"
            )  # fmt: skip
            return distance < (0.1 if target.loss.random or self.rows.batch_size else 0.02)

        self.failure = "the optimiser diverged. Lower its step size, or leave optim unset"
        return optim.run(target, theta, self.options.optim, self.steps_left, self.seed, report)

    def _descend(
        self, target: Target, theta: np.ndarray, metric: Metric, tolerance: float
    ) -> np.ndarray:
        theta, remaining, steps = self._minimise(target, theta, metric, tolerance, self.steps_left)
        self.steps_left -= steps
        # A kink in a prior, or noise, can stall the solver a little short of its tolerance.
        stalled = self.steps_left > 0 and remaining < max(0.5, 3 * tolerance)
        self.failure = None if remaining <= tolerance or stalled else self._stopped(remaining)
        return theta

    def _stopped(self, remaining: float) -> str:
        if not np.isfinite(remaining) and self.steps_left > 0:
            return "the loss or its gradient is not finite. Check the model, or give init_params"
        if self.steps_left <= 0:
            return "it ran out of steps. Raise max_steps"
        return (
            f"the solver stalled {remaining:.2g} standard errors from a minimum. The model may not "
            "be smooth in its parameters"
        )

    def _polish(self, target: Target, theta: np.ndarray) -> tuple[Target, np.ndarray, Sandwich]:
        """Measure the curvature, match the learning rates to it, and use it for the last steps."""
        pooled = not self.bandwidth.automatic
        for _ in range(4):
            shape = sandwich(target, self.likelihood, theta, self.seed, True, pooled)
            target, before = replace(target, rates=shape.rates), theta
            if self.options.optim or self.steps_left <= 0 or not shape.inverse.size:
                break
            if target.loss.random:
                theta, error = self._average(target, theta, shape)
                self.failure = None if error <= 2 * NOISE_TOLERANCE else self._stopped(error)
            else:
                theta = self._descend(target, theta, shape.metric, TOLERANCE)
            if shape.distance(theta - before) < (1.5 if target.loss.random else 0.3):
                break
        return target, theta, shape

    def solve(self) -> Solution:
        target, theta, metric = self.prepare()
        self.bar.set_description("fit", refresh=False)
        shape, collapsed = None, np.zeros(theta.size, bool)
        if self.exact:
            self._record(target.loss, target.loss.moments(theta, self.seed))
        else:
            target, theta, collapsed = self._solve(target, theta, metric)
            if self.space.dense:
                target, theta, shape = self._polish(target, theta)
        moments = target.loss.moments(theta, self.seed)
        self._record(target.loss, moments)
        return Solution(
            target, self.likelihood, theta, moments, shape, np.array(self.losses), self.seed,
            self.failure, self.exact, collapsed,
        )  # fmt: skip

    def _solve(self, target: Target, start: np.ndarray, metric: Metric) -> tuple:
        """Descend with the hyperparameters free, and hold those that collapse."""
        hyper = self.program.among(self.program.hyper)
        tolerance = max(self._noise(target.loss) / (1 if self.space.dense else 3), 0.02)
        collapsed = np.zeros(start.size, bool)
        if not self.space.dense:
            found = curvature(target.loss, start, self._directions(metric, 4), self.seed)
            shrink = max(1 - start.size / self.count, 0.5)
            rates = matched_rates(
                found, target.rates, slice(None), not self.bandwidth.automatic, shrink
            )
            target = replace(target, rates=rates)
        while True:
            if hyper.any():
                self.space = replace(self.space, held=collapsed)
                target, metric = replace(target, space=self.space), self.likelihood.metric(start)
            if self.options.optim:
                theta = self._run_optimiser(target, start, metric)
            else:
                theta = self._descend(target, start, metric, tolerance)
            falling = hyper & self.space.bounded & (theta < start - 4)
            if not falling.any():
                return target, theta, collapsed
            collapsed = collapsed | np.isin(sites := self.program.layout.sites(), sites[falling])
