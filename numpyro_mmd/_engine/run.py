"""What the stages of one fit share: its rows, its random numbers, and the descent."""

from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from .._interface import Data, Program
from .curvature import Target
from .likelihood import Likelihood
from .loss import Loss, Moments
from .metric import Metric
from .options import Options
from .rows import Rows
from .solver import descend, single
from .space import Space

#: A hierarchical scale that falls this far on the log scale is collapsing.
_COLLAPSE = 4


def progress(options: Options, **settings: Any) -> tqdm:
    """A progress bar that shows only once the work has taken a while."""
    return tqdm(disable=not options.progress_bar, delay=5, leave=False, **settings)


class Run:
    """The state of a fit in progress."""

    def __init__(
        self, program: Program, data: Data, options: Options, seed: int, bar: tqdm
    ) -> None:
        self.program, self.data, self.options = program, data, options
        self.seed, self.bar = seed, bar
        self.space = Space(program, data, held=program.among(program.hyper))
        self.rows = Rows(data, batch_size=options.batch_size)
        self.radius = 0.5 * np.sqrt(data.weights.sum())  # Half a standard deviation in every row.
        self.losses: list[float] = []

    @property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.space, self.rows)

    def drop(self, undefined: np.ndarray) -> None:
        """Set aside the rows where the model overflows."""
        if undefined.any() and self.data.sliceable and undefined.mean() < 0.5:
            before = False if self.rows.dropped is None else self.rows.dropped
            self.rows = replace(self.rows, dropped=undefined | before)

    def directions(self, metric: Metric) -> np.ndarray:
        """The metric's axes or, for many parameters, a few random blends of the coefficients."""
        if self.space.dense:
            return metric.basis
        use = ~self.space.bounded if not self.space.bounded.all() else self.space.bounded
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (self.space.size, 4))
        return signs * (metric.basis * use)[:, None] / np.sqrt(use.sum())

    def noise(self, loss: Loss) -> float:
        """About how far from the minimum a single seed's loss can lead, in standard errors."""
        return 0.3 * np.sqrt(self.space.size) * loss.random

    def collapsing(self, theta: np.ndarray, origin: np.ndarray) -> np.ndarray:
        hyper = self.program.among(self.program.hyper)
        return hyper & self.space.bounded & (theta < origin - _COLLAPSE)

    def record(self, loss: Loss, moments: Moments) -> None:
        value = moments.value(moments.share(loss.shares)).sum()
        self.losses.append(value / self.data.weights.sum())
        self.bar.update()

    def kinks(self, target: Target, theta: np.ndarray, metric: Metric) -> np.ndarray:
        """The parameters that a corner of their prior holds in place, as a lasso's does at 0."""
        shift = 0.02 * metric.lengths
        below, at, above = (self.space.penalty(theta + k * shift)[1] for k in (-1, 0, 1))
        pull = target(theta, self.seed)[1] - at
        corner = (above - below) * metric.lengths > 0.1
        return corner & (pull + below < 0) & (pull + above > 0)

    def minimise(
        self, target: Target, theta: np.ndarray, metric: Metric, tolerance: float, max_steps: int
    ) -> tuple[np.ndarray, float, int]:
        """The minimiser, how far it may still be from the true one, and the steps taken."""
        origin, steps, pinned = theta, 0, np.zeros(theta.size, bool)
        repeats = 8 if target.loss.random and not self.space.dense else 1
        seen: dict[bytes, Moments] = {}

        def function(theta: np.ndarray) -> tuple[float, np.ndarray]:
            moments = target.loss.averaged(theta, range(self.seed, self.seed + repeats))
            seen[theta.tobytes()] = moments
            return target.combine(moments, theta)

        def on_step(thetas: np.ndarray) -> bool:
            moments = seen[key := thetas[0].tobytes()]
            seen.clear()
            seen[key] = moments
            self.record(target.loss, moments)
            return bool(self.collapsing(thetas[0], origin).any())

        while True:
            found = descend(
                single(function), theta[None], metric, radius=self.radius, tolerance=tolerance,
                max_steps=min(40 if self.space.dense else 200, max_steps - steps),
                trust_values=target.loss.has_value, on_step=on_step,
            )  # fmt: skip
            theta, remaining, steps = found.thetas[0], found.remaining[0], steps + found.steps
            settled = remaining <= tolerance and found.moved[0] < self.radius
            stuck = found.moved[0] < tolerance or self.collapsing(theta, origin).any()
            if (settled and not pinned.any()) or steps >= max_steps:
                return theta, remaining, steps
            # The metric was that of a point now far away.
            metric, before = self.likelihood.metric(theta), pinned
            if self.program.has_prior:
                pinned = self.kinks(target, theta, metric)
            if (settled or stuck) and np.array_equal(pinned, before):
                return theta, remaining, steps
            if pinned.any():
                space = replace(self.space, held=self.space.held | pinned)
                metric = Likelihood(space, self.rows).metric(theta)
