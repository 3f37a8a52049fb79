"""Comparing fits by cross-validation."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from .._analysis.folds import held_out_scores, widest_bandwidths
from .._base.errors import listing, warn
from .._core.data import Data
from .._inference.clusters import summed
from .._jax.devices import seed_of
from .._jax.precision import precise
from .._objective.context import run_context
from .._objective.options import check_count
from .._record import FitRecord
from .fit import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: One model's copy of the responses may have been rounded to single precision.
_SAME = 1e-6


def _check_same_rows(data: dict[str, Data]) -> None:
    (first, one), *others = data.items()
    for name, other in others:
        mine, theirs = ((*d.y, d.population) for d in (one, other))
        pairs = zip(mine, theirs, strict=False)
        if len(mine) != len(theirs) or not all(
            a.shape == b.shape and np.allclose(a, b, _SAME, 0) for a, b in pairs
        ):
            raise ValueError(
                f"'{first}' and '{name}' were fitted to different responses, masks or weights. "
                "Scores can be compared only on the same rows, in the same order and on the same "
                "scale: fit a LogNormal to y, say, and not a Normal to its log."
            )


def _check_censoring(studies: dict[str, FitRecord]) -> None:
    """A censored row is scored by the model's own tail, on the scale before censoring."""
    censored = [
        name
        for name, record in studies.items()
        if any(response.censored for response in record.fitted.problem.program.responses)
    ]
    families = {record.design.recipe.family for record in studies.values() if record.design}
    if censored and len(families) > 1:
        raise ValueError(
            "Censored families cannot be ranked: each would complete the censored rows by its own "
            "tail, and the shortest tail would win. Test each with fit.goodness_of_fit."
        )
    if len(censored) == len(studies):
        warn(
            "Each model completes the censored rows by its own tail, which flatters a narrow law. "
            "Trust this ranking only as far as the models agree beyond the censoring."
        )
    elif censored:
        raise ValueError(
            f"Only {listing(map(repr, censored))} is censored, so it predicts the response before "
            "censoring, and the others the recorded one. Their scores cannot be compared."
        )


def _units(studies: list[FitRecord], groups: Any) -> np.ndarray | None:
    if groups is not None:
        return studies[0].codes_of(groups, "groups")
    found = (record.one_way("Cross-validation without groups") for record in studies)
    return next((clusters for clusters in found if clusters is not None), None)


def _mean(scores: np.ndarray, data: Data, units: np.ndarray | None) -> tuple[float, float]:
    """With its standard error."""
    weights = data.population / data.population.sum()
    mean = np.sum(weights * scores)
    terms = weights * (scores - mean)
    if units is None:  # A row of frequency f stands for f independent ones.
        parts = np.sum(terms / np.sqrt(np.where(data.active, data.counts, 1)), axis=1)
    else:
        parts = summed(units, terms, units.max() + 1)
    return mean, np.sqrt(np.sum(parts**2) * len(parts) / (len(parts) - 1))


def compare(
    rng_key: jax.Array, fits: Mapping[str, Fit], num_folds: int = 10, groups: Any = None
) -> pd.DataFrame:
    """Rank fits of the same responses by cross-validated kernel score, as `az.loo` would.

    Args:
        fits: The fits by name.
        num_folds: The most folds. There are fewer if there are fewer groups.
        groups: A label for each row. Rows with the same label are held out together, and the
            errors allow for their dependence. By default, the clusters of a clustered fit.

    Returns:
        A DataFrame by name, best first: the mean ``score`` with its ``std_error``, and the
        ``difference`` by which it falls short of the best, with its paired ``difference_error``.
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(f, Fit) for f in fits.values())):
        raise ValueError('fits must be a dict of fits by name, such as {"linear": fit, ...}.')
    check_count("num_folds", num_folds, least=2)
    studies = {n: fit._record for n, fit in fits.items()}
    rng = np.random.default_rng(seed_of(rng_key))
    with precise():
        _check_same_rows(data := {n: record.fitted.problem.data for n, record in studies.items()})
        _check_censoring(studies)
        rows, units = next(iter(data.values())), _units(list(studies.values()), groups)
        counted = np.cumsum(rows.active.any(axis=1))[:, None] - 1
        labels = np.where(rows.active, counted, -1) if units is None else units
        if labels.max() < 1:
            raise ValueError("Cross-validation needs at least two groups.")
        folds = np.where(labels < 0, -1, rng.permutation(labels.max() + 1)[labels] % num_folds)
        widest, scores = widest_bandwidths([record.fitted for record in studies.values()]), {}
        for name, record in studies.items():
            with (
                record.live() as fitted,
                run_context(record.options, record.estimate.seed) as context,
            ):
                context.bar.set_description_str(f"refitting '{name}'", refresh=False)
                given = (fitted, record.plain, folds, widest, rng_key, context)
                scores[name] = held_out_scores(name, *given)
    order = sorted(scores, key=lambda name: -_mean(scores[name], rows, units)[0])
    return pd.DataFrame(
        [
            (
                *_mean(scores[name], rows, units),
                *_mean(scores[order[0]] - scores[name], rows, units),
            )
            for name in order
        ],
        index=order,
        columns=["score", "std_error", "difference", "difference_error"],
    )


def plot_compare(table: pd.DataFrame) -> "Figure":
    """A Matplotlib figure of the table from `compare`: each gap to the best, with 2 errors."""
    from .._io.plots import comparison

    return comparison(table)
