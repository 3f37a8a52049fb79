"""The ways in which a scale goes wrong if many effects are estimated, and not integrated out."""

import numpy as np

from ..._base.errors import listing
from ..._base.status import USE_NUTS, Verdict, failed_if, passed
from ..._objective.problem import Problem
from ..._stages.state import FitState
from ..estimate import Fitted

#: A relative move off the minimum, and the relative accuracy to which a symmetry holds there.
_NUDGE, _SYMMETRY = 0.01, 1e-7
#: 0.1 n free coefficients shrink a scale by 5%, and 2.8 √n by two of its standard errors.
_INCIDENTAL_SHARE, _INCIDENTAL_PER_ROOT_ROW = 0.1, 2.8
#: A joint mode takes the effects as known. If the data determine only this share of them, it
#: understates their scale by a sixth or more.
_WELL_DETERMINED = 0.7
#: Fewer effects say little of their scale in any case, and its prior decides.
_FEWEST_EFFECTS = 3
#: The biases of this many values at their modes add up to more than a standard error.
_MANY_LATENTS = 20


def _determined(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The data's share in the precision of each parameter, given the others."""
    known = problem.algebra.diagonal(problem.information(theta).values)
    return np.nan_to_num(known / (known + np.abs(problem.space.hessian_diagonal(theta))))


def _non_centred(fitted: Fitted) -> list[str]:
    """Scales that enter the likelihood only by multiplying a vector of standardised effects."""
    space, estimate = fitted.problem.space, fitted.estimate
    sites = space.program.layout.sites()
    names, counts = np.unique(sites, return_counts=True)
    bounded = np.isin(names, list(space.program.bounded))
    if not (space.program.has_prior and bounded.any() and (counts[~bounded] > 2).any()):
        return []
    loss, rng = fitted.objective.loss, np.random.default_rng(0)
    # Away from the minimum, the gradient reveals a symmetry: scale up, effects down.
    theta = estimate.theta * (1 + _NUDGE * rng.normal(size=space.size))
    gradient = loss.evaluate(theta, estimate.seed).grad_b.sum(axis=0)
    rescalings = [gradient[sites == n] @ theta[sites == n] for n in names[~bounded & (counts > 2)]]
    return [
        name
        for name in names[bounded]
        if (pull := gradient[sites == name].sum())
        and np.isclose(rescalings, pull, _SYMMETRY, 0).any()
    ]


def _centred(fitted: Fitted) -> list[str]:
    """Scales that shrink together with the effects whose prior they set."""
    problem, theta = fitted.problem, fitted.estimate.theta
    space, sites = problem.space, problem.program.layout.sites()
    scales = problem.program.among(problem.program.hyper) & space.bounded
    if not scales.any():
        return []
    precisions, shares, found = space.hessian_diagonal(theta), _determined(problem, theta), []
    for name in np.unique(sites[scales]):
        moved = space.hessian_diagonal(theta + _NUDGE * (sites == name))
        governed = ~np.isclose(moved, precisions, _SYMMETRY, 0) & ~space.bounded & ~scales
        if governed.sum() >= _FEWEST_EFFECTS and shares[governed].mean() < _WELL_DETERMINED:
            found.append(name)
    return found


def incidental_parameters(state: FitState, fitted: Fitted) -> Verdict:
    """Many free coefficients absorb part of the noise, as fixed effects do on a short panel."""
    problem, theta = state.problem, state.theta
    n, space = problem.data.num_observations, problem.space
    limit = max(_INCIDENTAL_SHARE * n, _INCIDENTAL_PER_ROOT_ROW * np.sqrt(n))
    labels = any(response.kind == "labels" for response in problem.program.responses)
    if (
        problem.num_coefficients < limit
        or problem.program.hyper
        or not (space.bounded.any() or labels)
        or state.scales.exact
    ):
        return passed()
    used = _determined(problem, theta)[~space.bounded].sum()
    if not limit < used < n:
        return passed()
    harm = (
        "the others come out too large"
        if labels
        else f"a scale is withheld: it would be about {np.sqrt(1 - used / n):.2f} of its true value"
    )
    return Verdict(
        "failed",
        f"About {used:.0f} coefficients are fitted freely to {n:.0f} observations, as with fixed "
        f"effects on a short panel. They absorb part of the noise, so {harm}. Give the effects a "
        "Normal law with a scale to estimate: they are then integrated out.",
    )


def effects(state: FitState, fitted: Fitted) -> Verdict:
    """The model's own verdict on its effects, unless their joint mode is plainly at fault."""
    own = state.verdicts.get("effects", passed("the model has no group effects"))
    if fitted.estimate.random_effects or fitted.estimate.exact or own.status == "failed":
        return own
    if fitted.estimate.collapsed.any():
        return failed_if([fitted.outcome.advice])
    if scales := _non_centred(fitted):
        return Verdict(
            "failed",
            f"The hierarchical scale {listing(scales)} multiplies standardised effects, and the "
            f"joint mode overstates such a scale. {USE_NUTS}",
        )
    if scales := _centred(fitted):
        return Verdict(
            "failed",
            f"The hierarchical scale {listing(scales)} governs effects that the data hardly "
            "determine one by one. The joint mode understates such a scale, and shrinks the "
            f"effects too far. {USE_NUTS}",
        )
    return own


def many_latents(state: FitState, fitted: Fitted) -> Verdict:
    """Many values that their prior largely decides. Their joint mode is far from typical."""
    problem, estimate = state.problem, fitted.estimate
    program, latent = problem.program, problem.program.among(problem.program.sampled)
    if (
        estimate.random_effects
        or estimate.exact
        or not state.model.descends
        or not program.has_prior
    ):
        return passed()
    if np.count_nonzero(latent) < _MANY_LATENTS:
        return passed()
    loose = latent & (_determined(problem, state.theta) < _WELL_DETERMINED)
    if np.count_nonzero(loose) < _MANY_LATENTS:
        return passed()
    return Verdict(
        "failed",
        f"{loose.sum()} values of {listing(np.unique(program.layout.sites()[loose]))} are latent "
        "ones that the data hardly determine, and they could not be integrated out. Their joint "
        "mode can bias the other estimates, and it misplaces the bandwidth that a sampler would "
        "use. Compare the result with that of plain NUTS under a heavy-tailed law.",
    )
