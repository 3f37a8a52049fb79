"""From a first guess of any magnitude to a law among the data, by one parameter at a time.

A kernel sees nothing of data that lie far from the law. The energy score of the responses' ranks
does, and it is one fixed objective that wild values cannot dominate.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import optimize

from .._core.program import TINY
from .sampler import BATCH, Sampler
from .steps import first_steps, longest_steps

#: Ranks are interpolated between these numbers of quantiles.
_KNOTS = 64
#: Values count as at most this many times as far out as the data, or wild ones would draw the law.
_BEYOND = 1.5
#: The score of a draw that is NaN, well beyond any other.
_UNDEFINED = 10
#: A value that _ATOM_SHARE of the rows have is an atom. Its chance has the weight _ATOM_WEIGHT, so
#: that a parameter which also moves the other values follows those.
_ATOM_SHARE, _ATOM_WEIGHT = 0.25, 0.25
#: Standard errors by which two scores must differ.
_ERRORS = 2
#: A move's growth factor: until it has an effect, and then.
_BLIND_GROWTH, _GROWTH = 4, 2
#: A move stops growing once that adds less than this share to its gain, as on a shape's plateau.
_WORTH_GROWING = 0.05
#: Evaluations that place a move within its last doubling.
_REFINEMENTS = 3
#: A constrained parameter moves by at most this many of its longest steps in a sweep.
_MOST_STEPS = 4
#: The most sweeps, each of which narrows the gap to the data many times over.
_SWEEPS = 12

#: Gives each row's score.
Score = Callable[[np.ndarray], np.ndarray]


def _logarithmic(values: np.ndarray, around: np.ndarray) -> np.ndarray:
    gaps = np.abs(around - np.median(around))
    return np.arcsinh(
        (values - np.median(around)) / (np.median(gaps[gaps > 0]) if gaps.any() else 1)
    )


def _places(y: np.ndarray, start: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A value's rank among the data, plus how much of the way to them it is from the start's draws.

    Without the second, nothing would change until the law had reached the data.
    """
    knots, counts = np.unique(np.quantile(y, np.linspace(0, 1, _KNOTS)), return_counts=True)
    ranks, start = (np.cumsum(counts) - counts / 2) / _KNOTS, start if start.size else y
    way = 1 + np.median(np.abs(_logarithmic(y, start)))
    return lambda values: (
        np.interp(values, knots, ranks)
        + np.clip(_logarithmic(values, start) / way, -_BEYOND, _BEYOND)
    )


def _energy(seen: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Of each row, from those of its draws that are not NaN. It is NaN if they are too few."""
    counts = np.sum(~np.isnan(drawn), axis=0)
    counts = np.where(counts > 1, counts, np.nan)
    contrasts = (2 * np.arange(BATCH)[:, None] + 1 - counts) / (counts - 1)
    ordered = np.sort(drawn, axis=0)
    return np.nansum(np.abs(ordered - seen) - contrasts * ordered, axis=0) / counts


def _coordinate_score(y: np.ndarray, typical: np.ndarray, first: np.ndarray) -> Score:
    """From draws (BATCH, n). An atom is scored apart, or it would hide the other values."""
    values, counts = np.unique(typical, return_counts=True)
    is_atom = _ATOM_SHARE * len(typical) < counts.max() < len(typical)
    atom = values[counts.argmax()] if is_atom else np.nan
    typical, first = (a[np.isfinite(a) & (a != atom)] for a in (typical, first))
    places = _places(typical, first)
    seen, on_atom = places(y), y == atom

    def score(draws: np.ndarray) -> np.ndarray:
        undefined = ~np.isfinite(draws)
        chance = np.mean(draws == atom, axis=0)
        brier = (chance - on_atom) ** 2 - chance * (1 - chance) / (BATCH - 1)
        rows = _energy(seen, places(np.where(undefined | (draws == atom), np.nan, draws)))
        known = ~np.isnan(rows) & ~on_atom
        mean = rows[known].mean() if known.any() else _UNDEFINED
        rows = mean + np.where(known, rows - mean, 0) * len(y) / max(known.sum(), 1)
        return rows + _ATOM_WEIGHT * brier + _UNDEFINED * undefined.mean(axis=0)

    return score


def energy_score(sampler: Sampler, start: np.ndarray) -> Score:
    """From theta, under the same random numbers at each."""
    data, (seed,) = sampler.problem.data, sampler.seeds(1)
    firsts = np.moveaxis(sampler.batch(start, seed)[:, data.typical[0]], -1, 0)
    parts = list(map(_coordinate_score, data.y[0].T, data.y[0][data.typical[0]].T, firsts))

    def score(theta: np.ndarray) -> np.ndarray:
        draws = sampler.batch(theta, seed)
        return data.weights[:, 0] * sum(part(draws[..., k]) for k, part in enumerate(parts))

    return score


class _Move(NamedTuple):
    length: float
    scores: np.ndarray

    def verdict(self, other: "_Move") -> int:
        """1 if it is clearly the better, -1 if it is clearly the worse, and otherwise 0."""
        gains = other.scores - self.scores
        margin = _ERRORS * gains.std() * np.sqrt(len(gains)) + TINY
        return int(np.sign(gains.sum())) * bool(abs(gains.sum()) > margin)


def _along(at: Callable[[float], _Move], here: _Move, step: float, longest: float) -> _Move:
    """The best move on a line. With none to make, its scores are those of ``here``."""
    while True:
        sides = sorted((at(step), at(-step)), key=lambda move: move.scores.sum())
        if any(side.verdict(here) for side in sides) or _BLIND_GROWTH * step > longest:
            break
        step *= _BLIND_GROWTH
    if (best := sides[0]).verdict(here) < 1:
        return here._replace(length=step / _GROWTH)
    while abs(_GROWTH * best.length) <= longest:
        further, gained = at(_GROWTH * best.length), (here.scores - best.scores).sum()
        if further.verdict(best) < 0:
            break
        if (best.scores - further.scores).sum() < _WORTH_GROWING * gained:
            return best
        best = further
    else:
        return best
    tried = [best]

    def total(factor: float) -> float:
        tried.append(at(factor * best.length))
        return tried[-1].scores.sum()

    bounds, options = (1 / _GROWTH, _GROWTH), {"maxiter": _REFINEMENTS}
    optimize.minimize_scalar(total, bounds=bounds, method="bounded", options=options)
    return min(tried, key=lambda move: move.scores.sum())


def _sweep(sampler: Sampler, theta: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
    """The parameters that gain most go first, or a shape would stand in for a location."""
    score, theta, steps = energy_score(sampler, theta), theta.copy(), steps.copy()
    here, axes = _Move(0, score(theta)), np.eye(theta.size)
    longest = _MOST_STEPS * longest_steps(sampler.problem, theta)

    def best_move(j: int) -> _Move:
        def at(length: float) -> _Move:
            return _Move(length, score(theta + length * axes[j]))

        found = _along(at, here, steps[j], longest[j])
        steps[j] = abs(found.length) / _GROWTH
        return found

    moves, start = [best_move(j) for j in range(theta.size)], here
    for j in np.argsort([move.scores.sum() for move in moves]):
        found = moves[j] if here is start else best_move(j)
        if found.scores is not here.scores:
            theta[j], here = theta[j] + found.length, found
    return theta, steps


def sweeps(sampler: Sampler, theta: np.ndarray) -> Iterator[np.ndarray]:
    """Theta after each sweep, for as long as it moves."""
    steps = np.diag(first_steps(sampler.problem).matrix)
    for _ in range(_SWEEPS):
        before, (theta, steps) = theta, _sweep(sampler, theta, steps)
        if np.array_equal(theta, before):
            return
        yield theta
