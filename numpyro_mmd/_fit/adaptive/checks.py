"""Patterns among the outliers which say that the model is at fault, and not the rows."""

import numpy as np

from ..._core.errors import listing
from .. import likelihood
from ..estimate import Fitted
from ..start.sample import draw_sample
from .design import columns_of, rounded

#: Rows on which the patterns are looked for.
_ROWS = 2**14
#: A level needs so many flagged rows before their share says anything.
_FEWEST_FLAGGED = 3
#: Ordinary data are a little heavy-tailed, which passes for up to this share of outliers.
_ORDINARY_SHARE = 0.1
#: Bands of standard deviations, or of the excess NLL that they stand for, with a Normal's share of
#: rows beyond the first.
_BANDS, _NORMAL_TAIL = (2, 3, 4, 5, np.inf), 0.0455
#: A tail thins out by at least this factor from band to band, where a cluster of outliers does not.
_THINNING = 1.25


def rejected_levels(fitted: Fitted, rng: np.random.Generator) -> list[str]:
    """Factor levels, known by their dummies, most of whose rows are outliers."""
    problem, flags = fitted.problem, fitted.estimate.flags
    if not problem.geometry.forms_matrices or sum(map(np.sum, flags)) < _FEWEST_FLAGGED:
        return []
    everyone = problem.weighted(np.broadcast_to(1.0, problem.data.active.shape))
    sample = draw_sample(everyone, _ROWS, rng)
    designs = columns_of(everyone, sample, rng)
    labels, found = np.array(problem.program.layout.labels()), []
    for t, response in enumerate(problem.program.responses):
        # A row whose likelihood overflows has no columns, and would pass for a level of its own.
        counted = (sample.weights[:, t] > 0) & designs[t][1].any(axis=1)
        if not counted.any():
            continue
        columns = rounded(designs[t][1][counted])
        on = columns != 0
        dummies = np.all((columns == columns.max(0)) | (columns == columns.min(0)), axis=0)
        dummies &= on.any(axis=0) & ~on.all(axis=0)
        levels = np.column_stack([on[:, dummies], ~on[:, dummies].any(axis=1)])
        names = np.array([*labels[dummies], "the baseline"])
        flagged = flags[t][sample.rows[counted]] @ (1 * levels)
        lost = (flagged >= _FEWEST_FLAGGED) & (2 * flagged >= levels.sum(axis=0)) & dummies.any()
        if lost.any():
            found.append(
                f"Half or more of the rows of '{response.name}' are outliers in the level of "
                f"{listing(names[lost])}, so its estimate rests on a minority. That level may need "
                "a slope or a scale of its own."
            )
    return found


def narrow_families(fitted: Fitted, rng: np.random.Generator) -> list[str]:
    """Responses whose many outliers are just the data's tails."""
    problem, found = fitted.problem, []
    shares = 1 - fitted.estimate.sums.inlier_share(fitted.target.loss.inlier_shares)
    shares = np.where(np.isnan(fitted.target.loss.inlier_shares), shares, 0)
    # A share estimated from n rows errs by about one over their root.
    doubted = shares > _ORDINARY_SHARE + problem.data.num_observations**-0.5
    if not doubted.any() or fitted.estimate.exact:
        return []
    sample = draw_sample(problem, _ROWS, rng)
    excess_nll = likelihood.view(
        problem, "excess_nll", fitted.estimate.theta[None], sample.rows
    ).excess_nll
    for t in np.flatnonzero(doubted):
        counted = excess_nll[0, sample.weights[:, t] > 0, t]
        deviations = np.sqrt(
            np.clip(2 * counted / problem.data.y[t].shape[1] + 1, 0, _BANDS[-2] ** 2)
        )
        bands = np.histogram(deviations, _BANDS)[0] / len(counted)
        thins = bands[0] > _THINNING * bands[1] > _THINNING**2 * bands[2]
        if thins and bands[:-1].sum() - _NORMAL_TAIL > max(bands[-1], shares[t] / 3):
            name = problem.program.responses[t].name
            found.append(
                f"The fit calls {shares[t]:.0%} of the rows of '{name}' "
                "outliers, but they lie mostly in the tails, with no gap between them and the "
                "rest. The family is too narrow for these data: try a wider one, such as a "
                "negative binomial for a Poisson or a Student t for a Normal."
            )
    return found
