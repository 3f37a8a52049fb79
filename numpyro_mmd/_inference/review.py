"""Looking a finished fit over for the ways in which it could mislead."""

import numpy as np

from .._engine.fit import Solution
from .._engine.sandwich import Sandwich
from .._engine.scoring import leverages
from .._errors import listing

_USE_NUTS = 'Use fit.get_samples(rng_key, method="nuts"), which integrates over the effects.'


def shares(solution: Solution) -> np.ndarray:
    """Each response's share of outliers. Rows that were set aside are among them."""
    loss = solution.target.loss
    c, weights, dropped = (
        solution.moments.share(loss.shares),
        loss.source.data.weights,
        loss.source.dropped,
    )
    if dropped is not None:
        c = np.where(np.isnan(loss.shares), c * (1 - weights[dropped].sum(0) / weights.sum(0)), c)
    return 1 - c


def curvature_problems(solution: Solution, shape: Sandwich) -> list[str]:
    names, problems = solution.target.space.names, []
    if shape.saddle.any():
        problems.append(
            f"The loss curves downwards along {names(shape.saddle)}, so this is not a minimum and "
            "they have no standard errors. The model may be weakly identified: try priors or "
            "init_params."
        )
    if shape.flat.any():
        problems.append(
            f"The data do not determine {names(shape.flat)}: the curvature is singular, as with "
            "collinear or constant columns. Their estimates are arbitrary and they have no "
            "standard errors. Drop redundant parameters, or give them priors."
        )
    if shape.edge.any():
        problems.append(
            f"The estimate of {names(shape.edge)} lies at the boundary of its range, so it has no "
            "standard error. The others' errors take it as fixed."
        )
    return problems


def separation(solution: Solution) -> str | None:
    """Whether a discrete response is predicted so perfectly that coefficients run to infinity."""
    likelihood, theta, space = solution.likelihood, solution.theta, solution.target.space
    kinds = np.array([response.kind for response in space.program.responses])
    discrete, data = np.isin(kinds, ("labels", "counts")), likelihood.rows.data
    if not (space.dense and discrete.any()):
        return None
    view = likelihood.view("surprise", theta[None], np.arange(data.size))
    counted = (data.weights > 0) & data.inside
    entropy = np.where(counted & discrete, view.entropy[0], np.inf)
    perfect = (kinds == "labels") & np.all((view.log_prob[0] > np.log(0.5)) | ~counted, axis=0)
    if not perfect.any() and entropy.min() > 1e-2:
        return None
    # A row's leverage over its variance is the variance of its linear predictor. Separation
    # leaves a parameter informed only by rows that are nearly certain, yet barely pinned down.
    metric = likelihood.metric(theta, damped=False)
    pull = np.zeros(space.size)
    for index, weights, roots in likelihood.roots(theta):
        leverage = leverages(roots[None], metric.basis)[0]
        loose = (leverage > 20 * entropy[index]) | perfect
        along = roots[loose & (weights > 0)].reshape(-1, space.size) @ metric.basis @ metric.basis.T
        pull += np.sum(along**2, axis=0) / np.maximum(np.sum(metric.basis**2, axis=1), 1e-300)
    if not perfect.any() and pull.max() < 0.5:
        return None
    names = space.names(pull >= pull.max() / 4)
    return (
        "the data are separated. The model predicts the rows that count with near certainty, so "
        f"the data set no bound on {names}. Use informative priors, or drop the covariate"
    )


def runaway(solution: Solution) -> str | None:
    """Whether parameters that the data inform at the first guess have left for where they don't."""
    shape, space, theta = solution.sandwich, solution.target.space, solution.theta
    if shape is None or not (loose := shape.flat & ~space.bounded).any():
        return None
    here = solution.likelihood.metric(theta)
    back = solution.likelihood.metric(np.where(shape.unknown, space.data.theta, theta))
    lost = loose & ~back.undetermined & (here.undetermined | (here.lengths > 10 * back.lengths))
    if not lost.any():
        return None
    return (
        f"the data set no bound on {space.names(lost)}, as when a yes-or-no part of the response "
        "is separated or a component of a mixture is empty. Use informative priors"
    )


def _non_centred(solution: Solution) -> list[str]:
    """Scales that enter the likelihood only by multiplying a vector of standardised effects."""
    space = solution.target.space
    sites = space.program.layout.sites()
    names, counts = np.unique(sites, return_counts=True)
    bounded = np.isin(names, list(space.program.bounded))
    if not (space.program.has_prior and bounded.any() and (counts[~bounded] > 2).any()):
        return []
    loss, rng = solution.target.loss, np.random.default_rng(0)
    # Away from the minimum, the gradient reveals a symmetry: scale up, effects down.
    theta = solution.theta * (1 + 0.01 * rng.normal(size=space.size))
    gradient = loss.moments(theta, solution.seed).grad_b.sum(axis=0)
    stretches = [gradient[sites == n] @ theta[sites == n] for n in names[~bounded & (counts > 2)]]
    return [
        name
        for name in names[bounded]
        if (pull := gradient[sites == name].sum()) and np.isclose(stretches, pull, 1e-7, 0).any()
    ]


def review(solution: Solution, for_sampling: bool) -> tuple[bool, list[str]]:
    """Whether the fit converged, and the warnings that it calls for.

    A fit that only calibrates a sampler is not troubled by the faults of a joint mode.
    """
    space, shape = solution.target.space, solution.sandwich
    failure = separation(solution) or runaway(solution) or solution.failure
    if solution.collapsed.any() and not for_sampling:
        failure = (
            f"the hierarchical scale {space.names(solution.collapsed)} collapses to 0, where the "
            "joint mode is degenerate. It is held at a rough moment estimate. " + _USE_NUTS[:-1]
        )
    problems = [f"The fit did not converge: {failure}."] if failure else []
    if shape is not None and not for_sampling:
        problems += curvature_problems(solution, shape)
    if solution.exact:
        problems.append(
            "Most rows lie exactly on the fit, so the scale has fallen to 0, and with it the "
            "standard errors. Every other row counts as an outlier."
        )
    elif not for_sampling and (scales := _non_centred(solution)):
        problems.append(
            f"The hierarchical scale {listing(scales)} multiplies standardised effects, and the "
            f"joint mode overstates such a scale. {_USE_NUTS}"
        )
    estimated = np.isnan(solution.target.loss.shares)
    for response, share in zip(space.program.responses, shares(solution) * estimated, strict=True):
        if share >= 0.5:
            problems.append(
                f"The fit treats {share:.0%} of the rows of '{response.name}' as outliers, so it "
                "describes a minority. The model or its priors do not suit these data."
            )
    return not failure and (shape is None or not shape.saddle.any()), problems
