"""A cluster of responses far above a skewed bulk.

A small shape has room for it at little cost, and on the log scale the cluster may be the densest
part of the data, so no trimming finds it. The gap below it does.
"""

import numpy as np

from ..._numerics.trimming import mean
from ..._objective import likelihood
from ..._objective.tuning import GROSS
from .base import MOST_STEPS
from .policies import Capped, as_given
from .sample import Sample
from .scoring import fisher_scoring

#: A gap is an empty factor of at least this size, with at most this share of the rows above it.
_FACTOR, _MOST = 3, 0.45
#: The excess NLL that a gross error costs. One of a separate cluster is hardly surprising.
_PRICE = 0.5


def _above(policy: Capped, sample: Sample) -> np.ndarray:
    """(R, T): the rows above the widest gap in the log of a positive response."""
    problem, found = policy.problem, np.zeros(sample.weights.shape, bool)
    for t, (response, y) in enumerate(zip(problem.program.responses, problem.data.y, strict=True)):
        ordered = response.has_zeros or response.kind in ("continuous", "counts")
        if not (response.one_sided and ordered) or y.shape[1] > 1:
            continue
        values = y[np.minimum(sample.rows, len(y) - 1), 0]
        top = np.sort(
            values[(sample.weights[:, t] > 0) & ((values > 0) | (response.kind != "mixed"))]
        )
        top = top[int((1 - _MOST) * len(top)) :]
        # The largest value alone is an ordinary outlier, which the subsets find.
        if len(top := top[top > 0][:-1]) > 1 and (ratios := top[1:] / top[:-1]).max() > _FACTOR:
            found[:, t] = values > top[ratios.argmax()]
    return found & (sample.weights > 0)


def without_a_cluster(policy: Capped, sample: Sample, theta: np.ndarray) -> np.ndarray:
    """The fit to the rows below a gap if that is the better, and else ``theta``."""
    if not (above := _above(policy, sample)).any():
        return theta

    def view(theta: np.ndarray) -> likelihood.RowLikelihood:
        return likelihood.by_row(policy.problem, "excess_nll", theta[None], sample.rows)

    if np.mean((before := view(theta)).excess_nll[0][above] > GROSS) > 0.5:
        return theta
    other, below = theta[None], sample._replace(weights=sample.weights * ~above)
    for rows, weigh in ((below, as_given), (sample, policy.readmitted)):
        other = fisher_scoring(policy, other, rows, weigh, max_steps=MOST_STEPS, prior=True)
    after = view(other[0])
    if np.mean(after.excess_nll[0][above] > GROSS) <= 0.5:
        return theta
    ours, theirs = (
        mean(np.where(v.excess_nll > GROSS, _PRICE, -v.log_prob - before.entropy), sample.weights)
        for v in (after, before)
    )
    return other[0] if ours < theirs else theta
