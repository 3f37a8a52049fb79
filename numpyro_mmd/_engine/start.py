"""A high-breakdown start.

The MMD loss is flat far from the data, and its lowest minimum is not always the robust one. So,
as in MM-regression, the fit starts from an estimate that half of the rows cannot move:

1. Fit the working likelihood from the first guess, damping the surprising rows.
2. Refit on many small random subsets, some of which are free of outliers.
3. Improve the best of these by reweighting. For a Normal response this is an S-estimator.
4. Take back every row that the fit could have predicted, and refit until that set is stable.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._errors import which_rows
from .likelihood import PLAUSIBLE, Likelihood, View
from .scoring import climb, leverages
from .solver import descend, single
from .trimming import BISQUARE, m_scale, majority, mean, quantile

#: Beyond this many parameters a random subset is hardly ever free of outliers.
_SUBSET_LIMIT = 40

Leverage = Callable[[np.ndarray], np.ndarray]


class Sample(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray  #: (R, T), scaled to stand for the whole data set

    def first(self, count: int) -> "Sample":
        return Sample(self.rows[:count], self.weights[:count])


def _as_given(view: View, weights: np.ndarray, leverage: Leverage) -> np.ndarray:
    return weights


def _damped(view: View, weights: np.ndarray, leverage: Leverage | None = None) -> np.ndarray:
    """Student-like weights: no row is given up, and none can dominate."""
    limit = np.clip(quantile(view.surprise, weights, 0.5), 2, 1e300)
    return weights * limit / np.maximum(view.surprise, limit)


class _Search:
    def __init__(self, likelihood: Likelihood, rng: np.random.Generator) -> None:
        self.likelihood, self.space, self.rng = likelihood, likelihood.space, rng
        data, responses = likelihood.rows.data, likelihood.space.program.responses
        self.kinds = {response.kind for response in responses}
        self.regular = self.kinds == {"continuous"}
        #: The working likelihood is Normal, so that residuals have a scale of their own.
        self.normal = self.regular and all(r.normal or not r.density for r in responses)
        self.reference = np.zeros(data.weights.shape)
        self.dims = np.array([y.shape[1] for y in data.y])
        counted = np.flatnonzero((data.weights * data.inside).any(axis=1))
        enough = max(512 if self.normal else 1024, 20 * self.space.size)
        count = min(len(counted), enough) if data.sliceable else len(counted)
        index = rng.choice(counted, count, replace=False)
        self.sample = Sample(index, (data.weights * data.inside)[index] * len(counted) / count)
        self.complete = count == len(counted)
        self.free = int(np.count_nonzero(~self.space.held))
        self.used = self.space.used

    def climb(self, thetas: np.ndarray, sample: Sample, *args: Any) -> np.ndarray:
        return climb(self.likelihood, thetas, *sample, *args, tethered=not self.normal)

    def squares(self, view: View) -> np.ndarray:
        """Squared deviance residuals, per coordinate: z² for a Normal."""
        return np.clip(2 * view.surprise / self.dims + 1, 0, 1e200)

    def m_scale(self, view: View, weights: np.ndarray) -> np.ndarray:
        return m_scale(self.squares(view), weights, self.used)

    def costs(self, view: View, sample: Sample) -> np.ndarray:
        """Minus the log-likelihood, less the row's entropy under the base fit.

        Without that offset, trimming would prefer the rows of low variance. It is the same for all
        candidates, or one could gain by being very sure about the rows that it gives up.
        """
        return -view.log_prob - self.reference[sample.rows]

    def concentrated(self, sample: Sample, view: View, weights: np.ndarray, _: Any) -> np.ndarray:
        """The weights of a step that leaves out up to half of the rows."""
        if self.normal:
            u = self.squares(view) / (self.m_scale(view, weights) * BISQUARE**2)
            return weights * (1 - np.minimum(u, 1)) ** 2
        costs = self.costs(view, sample)
        limit = quantile(costs, weights, majority(weights, self.used))
        # Trimming to half would keep only the zeros, or one component of a mixture.
        return weights * (costs <= (limit if self.regular else np.maximum(limit, PLAUSIBLE)))

    def trimmed_cost(self, view: View, sample: Sample) -> np.ndarray:
        costs = self.costs(view, sample)
        if not self.regular:
            return mean(np.minimum(costs, PLAUSIBLE), sample.weights)
        limit = quantile(costs, sample.weights, majority(sample.weights, self.used))
        return mean(costs, sample.weights * (costs <= limit))

    def ranked(self, thetas: np.ndarray, sample: Sample, keep: int) -> np.ndarray:
        """The best candidates that differ from one another."""
        view = self.likelihood.view("surprise", thetas, sample.rows)
        if self.normal:
            scale = self.m_scale(view, sample.weights)
            weights = sample.weights * (self.squares(view) <= scale * BISQUARE**2)
            scores = mean(view.entropy - self.reference[sample.rows], weights)
            scores += self.dims.mean() * np.log(scale[:, 0, 0]) / 2
        else:
            scores = self.trimmed_cost(view, sample)
        return thetas[np.unique(np.round(scores, 3), return_index=True)[1][:keep]]

    def set_reference(self, base: np.ndarray, sample: Sample) -> None:
        entropy = self.likelihood.view("surprise", base[None], sample.rows).entropy
        typical = np.minimum(quantile(entropy, sample.weights, 0.5), 1e100)
        self.reference[sample.rows] = np.where(np.isfinite(entropy), entropy, typical)[0]

    def readmitted(
        self, view: View, weights: np.ndarray, leverage: Leverage, trimmed: bool = False
    ) -> np.ndarray:
        """Keep the plausible rows, allowing for the uncertainty of predicting the others."""
        excess = view.surprise + self.dims / 2
        limit = PLAUSIBLE * np.sqrt(self.dims) + self.dims / 2
        if trimmed:  # The fitted dispersion is that of the better half.
            limit = limit * self.m_scale(view, weights)
        elif self.regular:
            n = np.count_nonzero(weights * (excess <= limit), axis=(1, 2), keepdims=True)
            limit = limit * np.maximum(n / np.maximum(n - self.used, 1), 1)
        limit = np.maximum(limit, quantile(excess, weights, majority(weights, self.used)))
        limit = np.minimum(limit, 1e200)
        predictable = excess <= limit * (1 + leverage(weights * (excess <= limit)))
        return weights * predictable * limit / np.maximum(excess, limit)

    def valid_guess(self, theta: np.ndarray) -> np.ndarray:
        """The first guess, moved if the model is undefined or symmetric there."""
        index, weights = self.sample
        if self.space.dense:
            roots = self.likelihood.view("derivatives", theta[None], index).roots
            blind = ~roots.any(axis=(0, 1, 2, 3))
        else:
            blind = self.likelihood.diagonal(theta, self.likelihood.rows.data.weights) == 0
        theta = theta + 0.3 * self.rng.normal(size=theta.size) * (blind & ~self.space.held)
        if not self.space.dense:
            return theta
        for size in (0, 0.01, 1, 10):
            shifts = size * self.rng.normal(size=(32 if size else 1, theta.size)) * ~self.space.held
            trials = theta + np.concatenate([shifts, np.abs(shifts)])
            undefined = np.isinf(self.likelihood.view("surprise", trials, index).entropy)
            undefined = (undefined & (weights > 0)).any(axis=2)
            best = undefined.sum(axis=1).argmin()
            if not size:
                fallback, rows = trials[best], undefined[best]
            if not undefined[best].any():
                return trials[best]
            rows = rows & undefined.all(axis=0)
        if rows.any():
            raise ValueError(
                "The model's distribution is undefined at every trial value of the parameters, in "
                f"{which_rows(np.isin(np.arange(index.max() + 1), index[rows]))}. Look for a log "
                "or a root of a negative number there, or give init_params."
            )
        return fallback

    def subsets(self, base: np.ndarray) -> np.ndarray:
        """Fits to small random subsets, and to the rows of low leverage."""
        index, weights = self.sample
        multiple = 1 if self.regular else 2 if self.kinds <= {"counts", "continuous"} else 4
        size = min(multiple * (self.used + 1), len(index) // 2 + 1)
        # Enough that one is free of 35% outliers with probability 0.999, within a bound on work.
        count = np.clip(np.log(0.001) / np.log1p(-(0.65**size)), 48, 256 if self.regular else 64)
        rows = size if self.likelihood.rows.data.sliceable else len(index)
        count = int(min(count, max(4e7 / (self.likelihood.cost * rows), 16)))
        chosen = self.rng.random((count, len(index))).argpartition(size - 1, axis=1)[:, :size]
        view = self.likelihood.view("derivatives", base[None], index)
        information = np.einsum("brtkp,brtkp->rp", view.roots, view.roots)
        typical = np.sqrt(np.quantile(information, 0.9, axis=0))
        # The components of a mixture would otherwise stay equal for ever.
        jitter = np.where(typical > 0, 1 / np.maximum(typical, self.space.bounded), 0)
        jitter *= ("mixed" in self.kinds) * ~self.space.held
        thetas = base + jitter * self.rng.normal(size=(count, base.size))
        subsets = Sample(index[chosen], 1.0 * (weights[chosen] > 0))
        thetas = self.climb(thetas, subsets, _as_given, 3 if self.regular else 5)

        def central(view: View, weights: np.ndarray, leverage: Leverage) -> np.ndarray:
            h = leverage(weights)
            return _damped(view, weights * (h <= quantile(h, weights, 0.6)))

        few = self.sample.first(10 * self.space.size + 100)
        return np.concatenate([thetas, self.climb(base[None], few, central, 4), base[None]])

    def with_rare_rows(self, theta: np.ndarray) -> Sample:
        """The sample, plus rows unlike any in it, such as those of a rare factor level."""
        index, weights = self.sample
        view = self.likelihood.view("derivatives", theta[None], index)
        roots = view.roots[0] * (view.surprise[0] < PLAUSIBLE)[..., None, None]
        metric = self.likelihood.metric(theta, roots.reshape(-1, theta.size), prior=False)
        if not metric.undetermined.any() and leverages(roots[None], metric.basis).max() < 0.2:
            return self.sample
        rare = []
        for rows, _, roots in self.likelihood.roots(theta):
            unseen = roots[..., metric.undetermined].any(axis=(1, 2, 3))
            rare.append(rows[unseen | (leverages(roots[None], metric.basis)[0].sum(axis=1) > 0.2)])
        extra = self.rng.permutation(np.concatenate(rare))[: 4 * len(index)]
        data, common = self.likelihood.rows.data, ~np.isin(index, extra)
        return Sample(
            np.concatenate([index[common], extra]),
            np.concatenate([weights[common], (data.weights * data.inside)[extra]]),
        )

    def base(self, theta: np.ndarray, prior: bool) -> np.ndarray:
        """The damped likelihood fit."""
        if self.space.dense:
            return self.climb(theta[None], self.sample, _damped, 60, prior)[0]
        likelihood, given = self.likelihood, self.likelihood.rows.data.weights
        for _ in range(40):
            surprise = likelihood.surprise(theta)[None]
            weights = _damped(View(None, surprise), given * np.isfinite(surprise))[0]

            def function(theta: np.ndarray, weights: np.ndarray = weights) -> tuple:
                value, gradient = likelihood.deviance(theta, weights)
                penalty, pull = self.space.penalty(theta)
                return value + prior * penalty, gradient + prior * pull

            metric = likelihood.metric(theta, likelihood.diagonal(theta, weights), prior=prior)
            row = np.sqrt(weights.sum())  # One standard deviation in every row is this long.
            radius = row * np.sqrt(max(np.median(surprise[0][given > 0]), 1))
            found = descend(
                single(function), theta[None], metric, radius=radius, tolerance=0.3, max_steps=25
            )
            theta = found.thetas[0]
            if found.moved[0] < 0.05 * row:
                break
        return theta

    def for_labels(self, starts: np.ndarray, sample: Sample) -> np.ndarray:
        """The starts, unless rows of high leverage have clearly spoilt them for all the others.

        A wrong label is never a gross error in itself, so a few of them at high leverage can hold
        the lowest minimum of the loss.
        """
        roots = self.likelihood.view("derivatives", starts[:1], sample.rows).roots
        metric = self.likelihood.metric(starts[0], roots.reshape(-1, self.space.size), prior=False)
        h = leverages(roots, metric.basis)
        bulk = Sample(sample.rows, sample.weights * (h < 3 * quantile(h, sample.weights, 0.5))[0])
        central = self.climb(starts[:1], bulk, _as_given, 10, True)
        central = self.climb(central, sample, self.readmitted, 30, True)
        view = self.likelihood.view("surprise", np.concatenate([starts[:1], central]), sample.rows)
        spoilt, rescued = mean(-view.log_prob, bulk.weights) * np.count_nonzero(bulk.weights)
        return central if rescued < spoilt - 2 - self.free else starts

    def finalists(self, base: np.ndarray) -> np.ndarray:
        """Starts worth descending from, the best first."""
        starts, sample = base[None], self.sample
        self.set_reference(base, sample)
        hierarchical = self.space.held.any()
        if self.free <= _SUBSET_LIMIT and len(sample.rows) > self.free + 1 and not hierarchical:
            few = sample.first(10 * self.space.size + 100)
            thetas = self.ranked(
                self.subsets(base), few, int(np.clip(2400 // len(few.rows), 10, 24))
            )
            thetas = self.ranked(
                self.climb(thetas, few, partial(self.concentrated, few), 3), few, 4
            )
            concentrated = partial(self.concentrated, sample)
            if len(sample.rows) > 2 * len(few.rows):  # With this many rows, they soon part.
                thetas = self.ranked(self.climb(thetas, sample, concentrated, 2), sample, 1)
            best = self.ranked(self.climb(thetas, sample, concentrated, 25, False, 0.04), sample, 1)
            best = self.climb(best, sample, partial(self.readmitted, trimmed=self.normal), 1)
            starts = np.concatenate([best, starts])
        if not self.complete and (sample := self.with_rare_rows(starts[0])) is not self.sample:
            starts[-1:] = self.climb(starts[-1:], sample, _damped, 30, True)
            self.set_reference(starts[-1], sample)
        starts = self.climb(starts, sample, self.readmitted, 60, True)
        if self.kinds == {"labels"}:
            return self.for_labels(starts[::-1], sample)
        view = self.likelihood.view("surprise", starts, sample.rows)
        if self.normal:
            return starts[[self.trimmed_cost(view, sample).argmin()]]
        # Trimming distorts a shape parameter, perhaps beyond repair, so it must clearly pay.
        costs = np.minimum(self.costs(view, sample), 2 if self.regular else PLAUSIBLE)
        trimmed, plain = mean(costs, sample.weights)[[0, -1]] * len(sample.rows)
        return starts[:1] if trimmed < plain - 1 - self.free / 2 else starts[-1:]


def search(likelihood: Likelihood, rng: np.random.Generator) -> np.ndarray:
    """Starts (B, p). There are several only where the loss itself must choose among them.

    The space holds any hyperparameters still; they are set here from unpooled estimates.
    """
    state, space = _Search(likelihood, rng), likelihood.space
    theta = state.valid_guess(likelihood.rows.data.theta)
    if space.held.any() and likelihood.rows.data.size > 1.5 * state.free:
        # With every group effect at 0, the group scale would collapse at once.
        others_held = replace(likelihood, space=replace(space, held=~space.held))
        theta = _best_hyperparameters(others_held, state.base(theta, prior=False))
    base = state.base(theta, prior=True)
    return state.finalists(base) if space.dense else base[None]


def _best_hyperparameters(likelihood: Likelihood, theta: np.ndarray) -> np.ndarray:
    space, start = likelihood.space, theta
    nothing = np.zeros((1, theta.size) if space.dense else theta.size)
    for _ in range(20):
        metric = likelihood.metric(theta, nothing)
        found = descend(
            single(space.penalty), theta[None], metric, radius=1e3, tolerance=0.1, max_steps=5
        )
        theta = found.thetas[0]
        if found.moved[0] < 0.1:
            break
    return np.where(space.bounded & (theta < start - 20), start, theta)
