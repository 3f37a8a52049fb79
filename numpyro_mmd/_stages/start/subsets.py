"""The high-breakdown part of the start: fits to random subsets, improved by trimming."""

from dataclasses import replace

import numpy as np

from ..._numerics.trimming import quantile
from ..._objective import likelihood
from ..._objective.likelihood import RowLikelihood
from .policies import Capped, Leverage, as_given, damping
from .sample import Sample
from .scoring import TOLERANCE, fisher_scoring

#: Beyond this many parameters a random subset is hardly ever free of outliers.
SUBSET_LIMIT = 40
#: This many subsets are drawn that, with this share of outliers, all are spoilt with this chance.
_OUTLIERS, _FAILURE = 0.35, 0.001
#: Small subsets give poor fits even when clean, so there are at least _FEWEST_SUBSETS or, if those
#: would take more than _MOST_WORK numbers, _FEWEST_COSTLY_SUBSETS.
_FEWEST_SUBSETS, _FEWEST_COSTLY_SUBSETS, _MOST_WORK = 48, 16, 4e7
#: A mixture's starts are scattered by the information of a row at this quantile.
_INFORMATIVE = 0.9
#: One more candidate is fitted, in this many steps, to this share of the rows of lowest leverage.
_CENTRAL_STEPS, _CENTRAL = 4, 0.6
#: The first round keeps _KEPT_ROWS / rows candidates, within these bounds.
_FEWEST_KEPT, _MOST_KEPT, _KEPT_ROWS = 10, 24, 2400
#: As in FAST-LTS: a few steps tell the promising candidates, and only the finalists converge.
_FIRST_STEPS, _FINALISTS, _PARTING_STEPS, _LAST_STEPS = 3, 4, 2, 25
#: Candidates whose ranks agree to this many decimals have found the same fit.
_DECIMALS = 3


def _central(by_row: RowLikelihood, sample: Sample, leverage: Leverage) -> np.ndarray:
    h = leverage(sample.weights)
    return damping(by_row.excess_nll, sample.weights * (h <= quantile(h, sample.weights, _CENTRAL)))


def candidates(
    policy: Capped, sample: Sample, base: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Fits to small random subsets, and to the rows of low leverage, and the base fit itself."""
    problem, index = policy.problem, sample.rows
    size = min(policy.rows_per_coefficient * (problem.num_coefficients + 1), len(index) // 2 + 1)
    needed = np.log(_FAILURE) / np.log1p(-((1 - _OUTLIERS) ** size))
    work = problem.laws.cost * problem.size * problem.batches.rows_computed(size)
    affordable = max(_MOST_WORK / work, _FEWEST_COSTLY_SUBSETS)
    count = int(min(np.clip(needed, _FEWEST_SUBSETS, policy.most_subsets), affordable))
    chosen = rng.random((count, len(index))).argpartition(size - 1, axis=1)[:, :size]
    thetas = np.tile(base, (count, 1))
    thetas[::2, problem.held] = 0
    if any(response.kind == "mixed" for response in problem.program.responses):
        # The components of a mixture would otherwise stay equal for ever.
        roots = likelihood.by_row(problem, "derivatives", base[None], index).roots
        typical = np.sqrt(np.quantile(np.einsum("brtkp,brtkp->rp", roots, roots), _INFORMATIVE, 0))
        jitter = np.where(typical > 0, 1 / np.maximum(typical, problem.space.bounded), 0)
        thetas += jitter * ~problem.held * rng.normal(size=thetas.shape)
    subsets = Sample(index[chosen], 1.0 * (sample.weights[chosen] > 0))
    thetas = fisher_scoring(policy, thetas, subsets, as_given, max_steps=policy.subset_steps)
    few = sample.few(problem.size)
    central = fisher_scoring(policy, base[None], few, _central, max_steps=_CENTRAL_STEPS)
    return np.concatenate([thetas, central, base[None]])


def ranked(policy: Capped, thetas: np.ndarray, sample: Sample, keep: int) -> np.ndarray:
    """The best candidates that differ from one another."""
    ranks = policy.rank(
        likelihood.by_row(policy.problem, "excess_nll", thetas, sample.rows), sample
    )
    return thetas[np.unique(np.round(ranks, _DECIMALS), return_index=True)[1][:keep]]


def trimmed_fit(
    policy: Capped, sample: Sample, base: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The best fit (1, p) to the better half of the rows.

    A scale's slopes are held. Or it would shrink without end on the few rows at one end of a
    covariate, through which the mean can pass. Half of the candidates have the slopes of ``base``,
    and half have none, since outliers at one end may have caused those.
    """
    slopes = policy.problem.program.among(policy.problem.program.log_scales)
    slopes[slopes.argmax()] = False
    policy = replace(policy, problem=policy.problem.holding(slopes)) if slopes.any() else policy
    few, weigh = sample.few(policy.problem.size), policy.concentrated
    kept = int(np.clip(_KEPT_ROWS // len(few.rows), _FEWEST_KEPT, _MOST_KEPT))
    thetas = ranked(policy, candidates(policy, sample, base, rng), few, kept)
    thetas = ranked(
        policy, fisher_scoring(policy, thetas, few, weigh, max_steps=_FIRST_STEPS), few, _FINALISTS
    )
    if len(sample.rows) > 2 * len(few.rows):  # With this many rows, they soon part.
        thetas = fisher_scoring(policy, thetas, sample, weigh, max_steps=_PARTING_STEPS)
        thetas = ranked(policy, thetas, sample, 1)
    thetas = fisher_scoring(
        policy, thetas, sample, weigh, max_steps=_LAST_STEPS, tolerance=2 * TOLERANCE
    )
    best = ranked(policy, thetas, sample, 1)
    return fisher_scoring(policy, best, sample, policy.first_readmitted, max_steps=1)
