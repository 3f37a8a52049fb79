"""Among few rows, some majority lies close to a plane by chance. A fit to one must show more."""

import numpy as np
from scipy import special

from ..._objective import likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import BY_CHANCE, FEW_ROWS, PLAUSIBLE

#: Only a fit that leaves less than this share of the sum of squares does harm if it is wrong.
_COLLAPSE = 0.4


def is_by_chance(problem: Problem, strict: np.ndarray, lenient: np.ndarray) -> bool:
    """Whether clean rows could well hold the further outliers that the ``strict`` fit finds.

    Freeing k of m rows leaves a share of their sum of squares that is Beta((m - k - p) / 2, k / 2),
    and there are C(m, k) ways to choose them. For another law than the Normal, the share is the one
    that would give the same ratio of likelihoods.
    """
    data, p = problem.data, problem.num_coefficients
    continuous = all(
        r.kind == ("mixed" if r.has_zeros else "continuous") for r in problem.program.responses
    )
    share = np.average(problem.measured, weights=data.counts)
    if not continuous or share * data.num_observations >= FEW_ROWS * p:
        return False
    rows = np.arange(data.num_rows)
    found = likelihood.by_row(problem, "excess_nll", np.stack([strict, lenient]), rows)
    counts = data.counts * (data.weights > 0) * (found.excess_nll[1] <= PLAUSIBLE)
    freed = found.excess_nll[0] > PLAUSIBLE
    m, k = counts[problem.measured | freed].sum(), counts[freed].sum()
    if not k or m - k <= p:
        return bool(k)
    gains = np.where(freed, -found.entropy[0], found.log_prob[0]) - found.log_prob[1]
    gain = np.sum(counts * gains, where=counts > 0)
    share = min(np.exp(-2 * gain / m) * (m - k) / m, 1)
    chance = special.binom(m, k) * special.betainc((m - k - p) / 2, k / 2, share)
    return bool(share < _COLLAPSE and chance > BY_CHANCE)
