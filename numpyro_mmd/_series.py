"""A model whose state is fed by its past responses, as in smoothing, ARMA and GARCH.

One wild response would spoil the laws of all the rows after it. So the recursion runs on cleaned
responses, in which a wild one is replaced by its prediction, and the loss scores the raw ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage, stats

from ._base.status import passed
from ._flat import Flat
from ._jax.devices import fetch
from ._numerics.trimming import chance_gain
from ._objective import bandwidth, likelihood
from ._objective.context import RunContext
from ._objective.problem import Problem
from ._objective.tuning import LONGEST_PATCH, OUT_OF_THE_STATE, SHORT_PATCH, WILD
from ._stages import start
from ._stages.state import FitState, Model

#: The first cleaning replaces the values beyond `_FIRST_CUT` deviations from a running median.
_FIRST_CUT = 4
#: The most rounds of fitting and cleaning, and the passes of one cleaning beyond its longest run.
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


def _view(problem: Problem, theta: np.ndarray) -> likelihood.RowLikelihood:
    found = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(problem.data.num_rows))
    return likelihood.RowLikelihood(*(values[0, :, 0] for values in found[:3]))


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


def _first_cleaning(y: np.ndarray, longest: int) -> np.ndarray:
    """Hampel's filter, which needs no model."""
    centre = ndimage.median_filter(y, 2 * longest - 1, mode="mirror")
    spread = stats.median_abs_deviation(np.diff(y), scale="normal") / np.sqrt(2)
    return np.where(np.abs(y - centre) > _FIRST_CUT * (spread or np.inf), centre, y)


class Cleaning(NamedTuple):
    theta: np.ndarray
    values: np.ndarray
    lets_in: bool = False  #: some run of wild responses was too long to be replaced


def _cleaned(problem: Problem, theta: np.ndarray, values: np.ndarray, longest: int) -> Cleaning:
    """Each law depends only on earlier rows, so repeated passes end where a filter would."""
    y, active = problem.data.y[0][:, 0], problem.data.active[:, 0]
    for _ in range(_PASSES + longest):
        current = fed(problem, values)
        wild = active & ~(_view(current, theta).excess_nll < OUT_OF_THE_STATE)
        # A longer run is a shift, which the state must be allowed to follow.
        run = np.convolve(wild, np.ones(longest + 1))[: len(y)] > longest
        centre, spread = (a[0][:, 0] for a in bandwidth.row_scales(current, theta).scaling[:2])
        wanted = np.where(wild & ~run, centre, y)
        moving = np.abs(wanted - values) > _SETTLED * spread
        # A prediction just after a value that moves is stale, and its error could grow by the pass.
        stale = np.convolve(moving, np.arange(SHORT_PATCH + 1) > 0)[: len(y)]
        values = np.where(stale, values, wanted)
        if not moving.any():
            break
    return Cleaning(theta, values, bool(run.any()))


def _cleanings(raw: Problem, plain: np.ndarray, context: RunContext) -> Iterator[Cleaning]:
    """A run that is let in may be an outage and no shift, so ever longer ones are kept out."""
    y, longest = raw.data.y[0][:, 0], SHORT_PATCH
    while True:
        values = _first_cleaning(y, longest)
        for _ in range(_ROUNDS):
            theta = plain if np.array_equal(values, y) else start.search(fed(raw, values), context)
            found = _cleaned(raw, theta, values, longest)
            before, values = values, found.values
            if np.array_equal(values == y, before == y):
                break
        yield found
        if not found.lets_in or (longest := SHORT_PATCH * longest) > LONGEST_PATCH * len(y):
            return


@dataclass(frozen=True, eq=False, kw_only=True)
class Recursive(Flat):
    def started(self, context: RunContext) -> tuple[Model, np.ndarray]:
        """Outliers that do enter the state exist too, so the data choose among the fits."""
        y, weights = self.problem.data.y[0][:, 0], self.problem.data.weights[:, 0]
        raw = fed(self.problem, y)
        plain = Flat(problem=raw).started(context)[1]
        best, *longer = _cleanings(raw, plain, context)
        floor = -WILD - np.median(_view(fed(raw, best.values), best.theta).entropy)

        def scores(found: Cleaning) -> np.ndarray:
            log_probs = _view(fed(raw, found.values), found.theta).log_prob
            return np.asarray(weights * np.logaddexp(log_probs, floor))

        gain = np.sum(scores(uncleaned := Cleaning(plain, y)) - scores(best))
        best = uncleaned if np.array_equal(best.values, y) or gain > chance_gain(1) else best
        # A stuck value is easy to predict, so a long run is judged by the other rows alone.
        before = scores(best)
        for other in longer:
            if (scores(other) - before) @ (other.values == y) > chance_gain(plain.size):
                best = other
        return replace(self, problem=fed(raw, best.values)), best.theta

    @property
    def num_views(self) -> int:
        """The past responses are no covariates, since the cleaning has judged them."""
        return int(any(columns.is_covariate for columns in self.problem.data.columns))

    def prepared(self, state: FitState) -> FitState:
        data = state.problem.data
        count = np.count_nonzero(data.cleaned != data.y[0][:, 0])
        note = f"{count or 'no'} response{'s' * bool(count != 1)} kept out of the state"
        return state.noting(note, recursion=passed(note))
