"""A model whose state is fed by its past responses, as in smoothing, ARMA and GARCH.

One wild response would spoil the laws of all the rows after it. So the recursion runs on cleaned
responses, in which a wild one is replaced by its prediction, and the loss scores the raw ones.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage, stats

from .._compute.devices import fetch
from .._core.status import passed
from .._numerics.trimming import chance_gain
from . import bandwidth, likelihood, start
from .flat import Flat
from .job import Job
from .problem import Problem
from .state import FitState, Model
from .tuning import LONGEST_PATCH, OUT_OF_THE_STATE, WILD

#: The first cleaning replaces the values beyond `_FIRST_CUT` deviations from a running median.
_WINDOW, _FIRST_CUT = 7, 4
#: The most rounds of fitting and cleaning, and the most passes of one cleaning.
_ROUNDS, _PASSES = 8, 100
#: A cleaning has settled once no value moves by this share of its row's spread.
_SETTLED = 1e-3


class Source(NamedTuple):
    """Where the responses lie among the model's inputs."""

    leaf: int
    rows: slice


def source_of(problem: Problem) -> Source | None:
    data = problem.data
    if data.sliceable or len(data.y) > 1 or data.y[0].shape[1] > 1:
        return None
    y, seen = data.y[0][:, 0], (data.active & data.inside)[:, 0]
    for leaf, array in enumerate(fetch(jax.tree.leaves(data.given or data.inputs))):
        if array.ndim == 1 and len(y) <= len(array) < 2 * len(y):
            # The first values of a series may only start the recursion.
            for first in range(len(array) - len(y), -1, -1):
                if np.array_equal(array[first : first + len(y)][seen], y[seen]):
                    return Source(leaf, slice(first, first + len(y)))
    return None


def fed(problem: Problem, values: np.ndarray) -> Problem:
    """The problem whose laws follow from these responses (n,), and whose rows are still its own."""
    if (source := source_of(problem)) is None:
        raise ValueError("The model's responses are not among its arguments.")
    data = problem.data
    leaves, tree = jax.tree.flatten(data.inputs)
    array = leaves[source.leaf] = np.array(leaves[source.leaf])
    values = values if array.dtype.kind == "f" else np.round(values)
    array[source.rows] = np.where(values == data.y[0][:, 0], array[source.rows], values)
    inputs, given = jax.tree.unflatten(tree, leaves), data.given or data.inputs
    return replace(problem, data=replace(data, inputs=inputs, given=given, cleaned=values))


def _view(problem: Problem, theta: np.ndarray) -> likelihood.View:
    found = likelihood.view(problem, "excess_nll", theta[None], np.arange(problem.data.num_rows))
    return likelihood.View(*(values[0, :, 0] for values in found[:3]))


def feeds_back(problem: Problem) -> bool:
    """Whether other values in the later half change the laws there, and none in the earlier."""
    if problem.program.responses[0].kind == "labels" or source_of(problem) is None:
        return False
    y, half = problem.data.y[0][:, 0], problem.data.num_rows // 2
    theta = problem.data.guess + np.random.default_rng(0).uniform(0.05, 0.1, problem.size)
    other = fed(problem, np.append(y[:half], np.roll(y[: half - 1 : -1], 1)))
    before, after = (_view(each, theta).log_prob for each in (problem, other))
    same = np.isclose(before, after, 1e-9, equal_nan=True)
    return bool(same[:half].all() and not same.all())


def _first_cleaning(y: np.ndarray) -> np.ndarray:
    """Hampel's filter, which needs no model."""
    centre = ndimage.median_filter(y, _WINDOW, mode="mirror")
    spread = stats.median_abs_deviation(np.diff(y), scale="normal") / np.sqrt(2)
    return np.where(np.abs(y - centre) > _FIRST_CUT * (spread or np.inf), centre, y)


def _cleaned(problem: Problem, theta: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each law depends only on earlier rows, so repeated passes end where a filter would."""
    y, active = problem.data.y[0][:, 0], problem.data.active[:, 0]
    for _ in range(_PASSES):
        current = fed(problem, values)
        wild = active & ~(_view(current, theta).excess_nll < OUT_OF_THE_STATE)
        # A longer run is a shift, which the state must be allowed to follow.
        run = np.convolve(wild, np.ones(LONGEST_PATCH + 1))[: len(y)] > LONGEST_PATCH
        centre, spread = (a[0][:, 0] for a in bandwidth.row_scales(current, theta).scaling[:2])
        before, values = values, np.where(wild & ~run, centre, y)
        if np.all(np.abs(values - before) <= _SETTLED * spread):
            break
    return values


@dataclass(frozen=True, eq=False, kw_only=True)
class Recursive(Flat):
    def started(self, job: Job) -> tuple[Model, np.ndarray]:
        """Outliers that do enter the state exist too, so the data choose between the two fits."""
        y, weights = self.problem.data.y[0][:, 0], self.problem.data.weights[:, 0]
        raw = fed(self.problem, y)
        plain, values = Flat(problem=raw).started(job)[1], _first_cleaning(y)
        for _ in range(_ROUNDS):
            theta = plain if np.array_equal(values, y) else start.search(fed(raw, values), job)
            before, values = values, _cleaned(raw, theta, values)
            if np.array_equal(values == y, before == y):
                break
        cleaned = fed(raw, values)
        views = _view(cleaned, theta), _view(raw, plain)
        floor = -WILD - np.median(views[0].entropy)
        with_cleaning, without = (weights @ np.logaddexp(v.log_prob, floor) for v in views)
        if np.array_equal(values, y) or without > with_cleaning + chance_gain(1):
            return replace(self, problem=raw), plain
        return replace(self, problem=cleaned), theta

    @property
    def num_views(self) -> int:
        """The past responses are no covariates, since the cleaning has judged them."""
        return int(any(columns.is_covariate for columns in self.problem.data.columns))

    def prepared(self, state: FitState) -> FitState:
        data = state.problem.data
        count = np.count_nonzero(data.cleaned != data.y[0][:, 0])
        note = f"{count or 'no'} response{'s' * bool(count != 1)} kept out of the state"
        return state.noting(note, recursion=passed(note))
