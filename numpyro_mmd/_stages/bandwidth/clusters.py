"""Residuals that form two clusters, as when a large share of the responses is shifted a little.

The start and the pilot then span both with one wide law, under which no row looks wrong and no
bandwidth changes the fit. Only the shape of the residuals shows it.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from ..._base.types import Array
from ..._core.data import Block
from ..._core.program import Laws
from ..._numerics.trimming import chance_gain
from ..._objective.tuning import FALSE_ALARM
from ..._rows.laws import Task
from ..start.policies import as_given, policy_of
from ..start.sample import Sample, draw_sample
from ..start.scoring import fisher_scoring
from ..state import FitState

#: Rows on which the shape is judged, draws of each from the model, and steps of the refit.
_ROWS, _DRAWS, _STEPS = 4096, 4, 15
#: Rows further out than this many spreads are gross outliers, and belong to neither cluster.
_REACH = 3.5
#: Kurtosis less squared skewness is 1 for two points, 3 for a Normal, and about 2.2 for the
#: nearest clusters that can be told from skewed noise. Below this, they are looked for.
_TWO_POINTED = 2.4
#: With less than this share, or fewer standard deviations away, a second cluster is just a tail.
_LEAST_SHARE, _LEAST_SEPARATION = 0.25, 2.5
#: A valley holds _VALLEY_ERRORS standard errors fewer rows than as long a stretch of the smaller
#: cluster. It reaches _STRETCH of the clusters' standard deviations to each side.
_VALLEY_ERRORS, _STRETCH = 2.5, 0.75
#: Two Normals also mimic a flat law, as of bounded scores, so they must beat those of these powers.
_FLAT_POWERS = (3, 5, 10, 30)
_EM_STEPS = 60


class Clusters(NamedTuple):
    larger: np.ndarray  #: each value's chance of belonging to the larger one
    parted: bool  #: by a valley, which no law with one mode has


class Majority(NamedTuple):
    """The fit to the larger of two clusters."""

    theta: np.ndarray
    name: str  #: of the response
    share: float  #: of the smaller cluster
    parted: bool


def _is_two_pointed(z: np.ndarray) -> bool:
    z = z[np.abs(z) < _REACH]
    if len(z) < 2 or not np.ptp(z):
        return False
    z = (z - z.mean()) / z.std()
    squares = z * z
    return bool(np.mean(squares**2) - np.mean(squares * z) ** 2 < _TWO_POINTED)


def _one_cluster(z: np.ndarray, power: int) -> float:
    """The log-likelihood of a generalised Normal law."""
    scale = (power * np.mean(np.abs(z - z.mean()) ** power)) ** (1 / power)
    return float(stats.gennorm.logpdf(z, power, z.mean(), scale).sum())


def two_clusters(z: np.ndarray) -> Clusters | None:
    """From a mixture of two Normals of one variance, if that is clearly better than one cluster."""
    upper = 1.0 * (z > z.mean())
    for _ in range(_EM_STEPS):
        members = np.stack([1 - upper, upper])
        shares, means = members.mean(axis=1), members @ z / members.sum(axis=1)
        squares = (z - means[:, None]) ** 2
        sd = np.sqrt(np.sum(members * squares) / len(z))
        joint = np.log(shares / sd)[:, None] - squares / (2 * sd**2)
        upper = special.expit(joint[1] - joint[0])
    found = np.logaddexp(*joint).sum() - len(z) * np.log(2 * np.pi) / 2
    distinct = shares.min() > _LEAST_SHARE and np.ptp(means) > _LEAST_SEPARATION * sd
    significant = 2 * (found - _one_cluster(z, 2)) > stats.chi2.isf(FALSE_ALARM, 2)
    flat = max(_one_cluster(z, power) for power in _FLAT_POWERS)
    if not (distinct and significant and found > flat + chance_gain(0)):
        return None
    peak, valley = (
        np.sum(np.abs(z - at) < _STRETCH * sd) for at in (means[shares.argmin()], means.mean())
    )
    parted = peak - valley > _VALLEY_ERRORS * np.sqrt(peak + valley)
    return Clusters(upper if shares.argmax() else 1 - upper, bool(parted))


def _draws(program: Laws, t: int, count: int, theta: Any, block: Block) -> Array:
    law = program.conditionals(theta, block.inputs)[t]
    return law.samples(law.key(0), count)[..., 0].T


def draws_of(state: FitState, t: int, rows: np.ndarray, count: int) -> np.ndarray:
    """(rows, count), of a scalar response, under a fixed seed."""
    return np.asarray(
        state.problem.laws.collect(Task(_draws, (t, count), count), state.theta, rows)
    )


def _smoothed(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Between the values of a rounded response there is nothing, and yet no valley."""
    gaps = np.diff(np.unique(y))
    return y + (np.median(gaps) if len(gaps) else 0) * rng.uniform(-0.5, 0.5, len(y))


def _residuals(pilot: FitState, t: int, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard Normal if the model is right, or none at all if they plainly form one cluster."""
    problem, scaling = pilot.problem, pilot.scales.scaling
    centre, scale = scaling.centre[t][rows], scaling.scale[t][rows]
    z = (_smoothed(problem.data.y[t][rows, 0], rng) - centre[:, 0]) / scale[:, 0]
    if not _is_two_pointed(z):
        return z[:0]
    response = problem.program.responses[t]
    if response.normal:
        return z
    # The law itself may be flat, or have two modes.
    draws = draws_of(pilot, t, rows, _DRAWS)
    own = np.sort((draws - centre) / scale, axis=None)
    return special.ndtri(np.searchsorted(own, z) / len(own))


def majority(pilot: FitState) -> Majority | None:
    """For the first scalar, continuous response whose residuals form two clusters."""
    problem, rng = pilot.problem, np.random.default_rng(0)
    sample = draw_sample(problem, _ROWS)
    for t, response in enumerate(problem.program.responses):
        scalar = pilot.scales.scaling.scale[t].shape[1] == 1
        if response.kind != "continuous" or response.censored or not scalar:
            continue
        # A row that was drawn twice is still one piece of evidence.
        places = np.flatnonzero(sample.weights[:, t])
        back, rows = pd.factorize(sample.rows[places])
        z = _residuals(pilot, t, rows, rng)
        near = np.abs(z) < _REACH
        if not _is_two_pointed(z) or (found := two_clusters(z[near])) is None:
            continue
        larger, weights = np.zeros(len(z)), sample.weights.copy()
        larger[near] = found.larger
        weights[places, t] *= larger[back]
        kept = Sample(sample.rows, weights)
        theta = fisher_scoring(
            policy_of(problem), pilot.theta[None], kept, as_given, max_steps=_STEPS, prior=True
        )
        return Majority(theta[0], response.name, np.mean((near - larger)[back]), found.parted)
    return None
