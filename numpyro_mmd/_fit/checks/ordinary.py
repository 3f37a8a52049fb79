"""Whether gross outliers explain all that parts the robust fit from the ordinary one.

If the model is wrong, each method matches other features of the data, and neither answer need be
the one wanted. Mild outliers part the two fits as well, so the bulk itself must show the fault.
"""

import numpy as np
from scipy import stats

from ..._base.status import Verdict, failed_if, passed, skipped
from ..._multilevel.model import Multilevel
from ..._multilevel.weights import deviations
from ..._objective import likelihood
from ..._objective.algebra import MATRIX_LIMIT
from ..._objective.comparison import coefficients, side_by_side
from ..._objective.tuning import FALSE_ALARM, GROSS, MATERIAL_SD
from ..._stages.bandwidth.clusters import draws_of
from ..._stages.start.policies import as_given, policy_of
from ..._stages.start.sample import Sample, draw_sample
from ..._stages.start.scoring import fisher_scoring
from ..._stages.state import FitState
from ..estimate import Fitted

#: The rows of the ordinary fit, its steps from the robust one, and the draws that rank a response.
_ROWS, _STEPS, _DRAWS = 2**11, 10, 39
#: A log-normal is tried from these multiples of the values' spread below their least.
_ORIGINS = np.geomspace(0.02, 20, 30)
#: Fewer groups cannot show their shape. Their outliers matter if they move the mean by this many
#: of the others' standard deviations. The others must gain this log-likelihood from being skewed.
_FEWEST_GROUPS, _MATERIAL_SHIFT, _LEAST_SKEW = 25, 0.15, 0.5
#: This many groups make a cluster, whose mean, spread and share each cost half a unit. Fewer make
#: no tail either, so each that is lacking counts a unit against one.
_A_CLUSTER = 3

_CAUSES = {
    "counts": "The counts have another shape: look for a cap, heaps or extra zeros.",
    "labels": "The link may be wrong, or a term may be missing.",
    "continuous": "The noise seems skewed, or the mean bends: try a transform or another family.",
    "mixed": "The response has another shape than the family.",
}


def _differing(state: FitState, sample: Sample) -> np.ndarray | None:
    """The ordinary fit to these rows, if its coefficients differ significantly and materially."""
    problem, other = state.problem, state.theta
    use, total = coefficients(problem), problem.data.weights.sum()
    noise = max(total / len(sample.rows), 1)  # A sample's own fit has this times the variance.
    least = max(MATERIAL_SD**2 * total, noise * stats.chi2.isf(FALSE_ALARM, use.sum()))
    for steps, share in ((1, 0.25), (_STEPS, 1)):  # Most fits are cleared by the first step.
        other = fisher_scoring(
            policy_of(problem), other[None], sample, as_given, max_steps=steps, prior=True
        )[0]
        step = ((other - state.theta) * use)[:, None]
        if problem.algebra.along(state.information, step) < share * least:
            return None
    return other


def _is_skewed(state: FitState, rows: np.ndarray) -> bool:
    """Neyman's smooth test for a cubic trend in the responses' ranks among their own draws.

    The outermost ranks are left out, and the outliers with them.
    """
    y = state.problem.data.y[0][rows]
    draws, rng = draws_of(state, 0, rows, _DRAWS), np.random.default_rng(0)
    ranks = np.sum(draws < y, axis=1) + rng.integers(np.sum(draws == y, axis=1) + 1)
    inner = ranks[(ranks > 0) & (ranks < _DRAWS)]
    u = 2 * (inner - 1 + rng.random(len(inner))) / (_DRAWS - 1) - 1
    cubic = np.sqrt(7) * (5 * u**3 - 3 * u) / 2
    return bool(abs(cubic.sum()) > stats.norm.isf(FALSE_ALARM) * np.sqrt(len(u)))


def _by_rows(state: FitState, flags: list[np.ndarray], errors: np.ndarray) -> list[str]:
    problem = state.problem
    sample = draw_sample(problem, _ROWS, balanced=True)
    flagged = np.column_stack([np.pad(f, (0, problem.data.num_rows - len(f))) for f in flags])
    excess = likelihood.by_row(problem, "excess_nll", state.theta[None], sample.rows).excess_nll[0]
    other = _differing(state, sample._replace(weights=sample.weights * (excess < GROSS)))
    if other is None:
        return []
    response, y = problem.program.responses[0], problem.data.y
    if len(y) == y[0].shape[1] == 1 and response.kind in ("continuous", "counts"):
        at_fault = _is_skewed(state, np.unique(sample.rows))
    else:  # With no ranks to test, the fits must differ without the mild outliers too.
        unflagged = sample._replace(weights=sample.weights * ~flagged[sample.rows])
        at_fault = _differing(state, unflagged) is not None
    if not at_fault:
        return []
    return [
        "The model seems wrong. Without any gross outliers, the ordinary fit still gives about "
        f"{side_by_side(problem.space, state.theta, other, errors)}. "
        f"{_CAUSES[response.kind]} See fit.versus_mle() and fit.plot()."
    ]


def _skew_gain(values: np.ndarray) -> float:
    """The log-likelihood that a log-normal gains over the standard Normal's expected one."""
    logs = np.log(values - values.min() + _ORIGINS[:, None])
    return len(values) * float(np.max(-np.log(logs.std(axis=1)) - logs.mean(axis=1)))


def _are_a_tail(values: np.ndarray, out: np.ndarray) -> bool:
    """Whether one skewed law explains all the values better than a Normal and a cluster do."""
    if len(values) < _FEWEST_GROUPS or not out.any():
        return False
    z = (values - values[~out].mean()) / values[~out].std()
    z = z * np.sign(z.mean())
    cost = len(z) * stats.bernoulli.entropy(out.mean()) + out.sum() * np.log(
        max(z[out].std(), 1 / out.sum())
    )
    cost += min(out.sum(), _A_CLUSTER) - _A_CLUSTER / 2
    skewed = _skew_gain(z[~out]) > _LEAST_SKEW and _skew_gain(z) > -cost
    return bool(z.mean() > _MATERIAL_SHIFT and skewed)


def _by_groups(model: Multilevel) -> list[str]:
    hierarchy, law, precisions = model.hierarchy, model.law, model.weights.precisions
    sizes = deviations(law.theta[hierarchy.effects], law.root, precisions)[1]
    seen = law.information.effects.diagonal() > 0
    return [
        f"The effects of '{effects.site}' seem skewed, and the outlying groups are their long "
        "tail. Without those, this fit misplaces their mean and understates their scale. Give them "
        "a skewed law, or transform the response. See fit.versus_mle()."
        for effects in hierarchy.sets
        if any(_are_a_tail(sizes[k[seen[k]]], precisions[k[seen[k]]] < 1) for k in effects.groups.T)
    ]


def ordinary_fit(state: FitState, fitted: Fitted) -> Verdict:
    if isinstance(state.model, Multilevel):
        return failed_if(_by_groups(state.model))
    if not state.context.options.adapts:
        return skipped("the options fix the objective")
    if any(response.density != "exact" for response in state.problem.program.responses):
        return passed("the fit rests on no likelihood")
    if state.scales.exact or not state.model.descends or not fitted.outcome.converged:
        return passed("there is no solution to compare")
    if state.sandwich is None:
        return skipped(f"beyond {MATRIX_LIMIT} parameters it waits for the standard errors")
    errors = np.linalg.norm(state.sandwich.root, axis=1)
    return failed_if(_by_rows(state, fitted.estimate.flags, errors))
