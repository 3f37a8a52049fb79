"""Defining the objective: its start, gradient routes, bandwidths and learning rates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from . import routes, start
from .bandwidth import Bandwidth, Spread, unit_kernel
from .curvature import Target, gradient_variance
from .loss import Loss
from .metric import Metric
from .pairs import Pairs, check_counts, covariate_matrix
from .run import Run
from .sandwich import EDGE


class Calibration(NamedTuple):
    target: Target
    theta: np.ndarray  #: the point to descend from
    metric: Metric
    exact: bool  #: most rows lie on the fit


def _check(run: Run) -> np.ndarray | None:
    """Refuse what cannot be done, before any long work. Returns θ̂'s covariates."""
    program, data, options = run.program, run.data, run.options
    routes.candidates(program, data, unit_kernel(options.kernel), options.gradient)
    values = np.count_nonzero(data.weights, axis=0) @ [y.shape[1] for y in data.y]
    if not program.has_prior and run.space.size > values:
        raise ValueError(
            f"There are {run.space.size} parameters ({run.space.names(slice(None))}) but "
            f"only {values} observations, and no priors. Add priors or drop parameters."
        )
    if options.estimator != "hat":
        return None
    if len({response.size for response in program.responses}) > 1:
        raise ValueError('estimator="hat" needs the same rows at every observed site.')
    check_counts(data.size, options.num_heavy_pairs, options.num_sampled_pairs)
    return covariate_matrix(data, options.covariates)


def _starts(run: Run) -> np.ndarray:
    run.bar.set_description_str("start", refresh=False)
    if run.options.init_params is not None:
        return run.space.unconstrain(dict(run.options.init_params), run.data.theta)[None]
    return start.search(run.likelihood, np.random.default_rng(run.seed))


def _shares(run: Run) -> np.ndarray:
    if not isinstance(run.options.contamination, str):
        return np.full(len(run.data.y), 1 - float(run.options.contamination))
    # A few labels cannot tell a share of outliers from a flatter law.
    return np.array([1 if r.kind == "labels" else np.nan for r in run.program.responses])


def _probing_steps(run: Run, information: np.ndarray) -> np.ndarray:
    """A change of each parameter that moves a typical row by a fifth of its spread."""
    diagonal = np.sum(information**2, axis=0) if run.space.dense else information
    typical = np.sqrt(diagonal / run.data.weights.sum())
    steps = 0.2 / np.where(typical > 0, np.maximum(typical, run.space.bounded), 1)
    return steps * ~run.space.held


def _rated(
    run: Run, loss: Loss, theta: np.ndarray, metric: Metric, information: np.ndarray
) -> Target:
    """Rate the loss so that its gradient varies about as much as a likelihood's does."""
    directions = run.directions(metric)
    if run.space.dense:
        expected = np.sum((information @ directions) ** 2)
    else:
        expected = np.sum(information @ directions**2)
    c = np.where(np.isnan(loss.shares), 1, loss.shares)
    variance, undefined = gradient_variance(loss, theta, c, directions, [run.seed])
    run.drop(undefined)
    found = np.einsum("titi->ti", variance)[:, :-1].sum()
    rate = np.sqrt(0.9 * expected / found) if found > 0 and expected > 0 else 1.0
    if loss.source.dropped is not run.rows.dropped:
        loss = loss.with_rows(dropped=run.rows.dropped)
    return Target(loss, run.space, np.full(len(c), rate))


def _pilot(
    run: Run,
    loss: Loss,
    bandwidth: Bandwidth,
    theta: np.ndarray,
    spread: Spread,
    information: np.ndarray,
) -> tuple[np.ndarray, Spread, np.ndarray]:
    """Refit under a narrow kernel until the spread that sets its bandwidth is stable."""
    run.bar.set_description_str("bandwidth", refresh=False)
    tolerance = max(0.005 * run.radius, 0.1, run.noise(loss))
    target, metric, origin = None, run.likelihood.metric(theta, information), theta
    for _ in range(25):
        loss = loss.with_rows(frame=bandwidth.pilot(spread), dropped=run.rows.dropped)
        if target is None:
            target = _rated(run, loss, theta, metric, information)
        else:
            target = replace(target, loss=loss)
        theta = run.minimise(target, theta, metric, tolerance, 100)[0]
        before, spread = spread, bandwidth.spread(theta)
        change = spread.change_from(before)
        if change < 0.03 or spread.exact:
            break
        if change > 0.25:
            information, target = run.likelihood.information(theta), None
            metric = run.likelihood.metric(theta, information)
    # No gradient leads back from a bound, so only the final kernel may send a parameter there.
    if not spread.exact and (far := run.space.bounded & (np.abs(theta - origin) > 4)).any():
        far &= run.likelihood.metric(theta, damped=False).lengths > EDGE
        theta = np.where(far, origin, theta)
        information = run.likelihood.information(theta)
    return theta, spread, information


def _better(run: Run, target: Target, theta: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The first start, unless the other leads to a clearly lower loss."""
    ends = [run.minimise(target, t, run.likelihood.metric(t), 0.3, 30)[0] for t in (theta, other)]
    first, second = (target(end, run.seed)[0] for end in ends)
    return other if second < first - 2 - run.space.size / 2 else theta


def calibrate(run: Run, widen: float = 1.0) -> Calibration:
    """``widen`` is a factor on the final bandwidth."""
    program, options, covariates = run.program, run.options, _check(run)
    bandwidth = Bandwidth(program, run.rows, options.kernel, run.space.used)
    theta, *others = _starts(run)
    spread = bandwidth.spread(theta)
    run.drop(spread.undefined)
    information = run.likelihood.information(theta)
    rows = replace(run.rows, frame=bandwidth.final(spread, widen))
    steps = None if spread.exact else _probing_steps(run, information)
    spec = routes.choose(program, unit_kernel(options.kernel), options.gradient, theta, rows, steps)
    loss = Loss(spec, rows, _shares(run))
    labels = all(response.kind == "labels" for response in program.responses)
    if bandwidth.automatic and not (spread.exact or labels):
        theta, spread, information = _pilot(run, loss, bandwidth, theta, spread, information)
    loss = loss.with_rows(frame=bandwidth.final(spread, widen), dropped=run.rows.dropped)
    if covariates is not None:
        counts = options.num_heavy_pairs, options.num_sampled_pairs
        loss = replace(loss, pairs=Pairs(covariates, options.covariate_kernel, *counts))
    metric = run.likelihood.metric(theta, information)
    target = _rated(run, loss, theta, metric, information)
    for other in others:
        theta = _better(run, target, theta, other)
        metric = run.likelihood.metric(theta)
    run.losses.clear()
    return Calibration(target, theta, metric, spread.exact)
