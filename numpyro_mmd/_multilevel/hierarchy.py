"""A model's group effects as standard Normal innovations, and which of them each row feels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._numerics.blocks import Elimination, Pattern
from .._objective.algebra import MATRIX_LIMIT, MatrixFree
from .._objective.options import Options
from .._objective.problem import Problem

#: The most effects of one group, such as an intercept and its slopes.
_MOST_IN_A_GROUP = 12
#: The most effects in one dense matrix: all crossed sets but the largest. It takes 800 MB.
_LARGEST_BLOCK = 10_000
#: The most parameters beside the effects, and the most effects that are not grouped, such as a
#: spline's. Each costs a derivative of every row in every step.
_MOST_FIXED, _MOST_UNGROUPED = MATRIX_LIMIT, 512
#: The model is probed this near its first guess, where nothing cancels and nothing saturates.
_NEAR = 1e-2
#: Random subsets on which a pattern is verified. Each exposes a wrong row four times in ten.
_TRIALS = 3
#: A parameter that changes the rows by less than this, relatively, does so only by rounding.
_ROUNDING = 1e-11


class EffectSet(NamedTuple):
    site: str
    #: (groups, K) positions among the effects. K is 0 where rows feel many, as with a spline.
    groups: np.ndarray
    entries: np.ndarray  #: all of its positions among the effects
    shape: tuple[int, ...]  #: of its groups


@dataclass(frozen=True, eq=False, kw_only=True)
class Hierarchy:
    plain: Problem  #: as the user wrote it
    problem: Problem  #: with innovations in theta
    sets: tuple[EffectSet, ...]
    effects: np.ndarray  #: (q,) positions in theta
    #: Positions in theta of the other parameters: coefficients, the response's scales, and last
    #: the effects' scales. With the innovations at 0, the rows feel only the first `num_shapes`.
    fixed: np.ndarray
    num_coefficients: int
    num_scales: int  #: of the effects
    num_shapes: int  #: those among them that move the effects' median, as a Gamma's do
    #: The model has nothing but such shapes. They then count as direct, since the rows' laws need a
    #: theta, and yet the loss has nothing to estimate.
    only_shapes: bool
    slots: np.ndarray  #: (n, T, K): the effect of each colour that a row feels, or q for none

    @property
    def scales(self) -> np.ndarray:
        return self.fixed[len(self.fixed) - self.num_scales :]

    @property
    def direct(self) -> np.ndarray:
        return self.fixed[: len(self.fixed) - self.num_scales]

    @property
    def for_the_start(self) -> "Hierarchy":
        """The shapes may be all that sets the rows' level, so the pooled fit moves them."""
        if not self.num_shapes:
            return self
        return replace(self, num_scales=self.num_scales - self.num_shapes, num_shapes=0)

    @cached_property
    def dense(self) -> np.ndarray:
        """Positions among the effects of those that are not grouped."""
        return np.concatenate([s.entries[: 0 if s.groups.size else None] for s in self.sets])

    @cached_property
    def colours(self) -> np.ndarray:
        """(colours, p). Entries of one colour meet in no row, so one derivative serves them all.

        The slots' colours come first, then one for each fixed parameter and each dense effect.
        """
        members = [self.effects[column] for s in self.sets for column in s.groups.T]
        members += list(np.append(self.fixed, self.effects[self.dense]))
        colours = np.zeros((len(members), self.problem.size))
        for colour, entries in zip(colours, members, strict=True):
            colour[entries] = 1
        return colours

    @cached_property
    def incidence(self) -> list[sparse.csr_array]:
        """For each colour, the matrix (q, n T) that sums the rows' values by effect."""
        q, rows = len(self.effects), np.arange(math.prod(self.slots.shape[:2]))
        return [
            sparse.csr_array((np.ones(len(rows)), (slot.ravel(), rows)), (q + 1, len(rows)))[:q]
            for slot in np.moveaxis(self.slots, -1, 0)
        ]

    @cached_property
    def pattern(self) -> Pattern:
        """Of the products (K, K, n T) of each row's slots."""
        k = self.slots.shape[-1]
        slots = self.slots.reshape(math.prod(self.slots.shape[:2]), k).T
        rows, columns = np.repeat(slots, k, axis=0).ravel(), np.tile(slots, (k, 1)).ravel()
        return Pattern.of(rows, columns, len(self.effects))

    @cached_property
    def elimination(self) -> Elimination:
        q = len(self.effects)
        pattern, largest = sparse.eye_array(q, format="csr"), max(self.sets, key=_size)
        if self.incidence:
            pattern += (members := sum(self.incidence[1:], self.incidence[0])) @ members.T
        if len(self.dense):
            dense = sparse.csr_array(np.isin(np.arange(q), self.dense)[:, None])
            pattern += dense @ sparse.csr_array(np.ones((1, q)))
        return Elimination.of(pattern, np.isin(np.arange(q), largest.entries))

    @property
    def row_clusters(self) -> np.ndarray:
        """(n, T) labels. Rows that share no effect, even by way of others, are independent."""
        if len(self.dense):
            return np.zeros(self.slots.shape[:2], int)
        labels = np.append(self.elimination.clusters, [-1])[self.slots].max(axis=-1)
        return np.where(labels < 0, len(self.effects) + np.arange(len(labels))[:, None], labels)

    def weighted(self, importance: np.ndarray, dropped: np.ndarray) -> "Hierarchy":
        """With these leverage weights, and without the rows where the model overflows."""
        plain, problem = (
            p.weighted(importance).without(dropped) for p in (self.plain, self.problem)
        )
        return replace(self, plain=plain, problem=problem)

    def as_written(self, theta: np.ndarray) -> np.ndarray:
        return self.problem.space.as_written(theta)


def _size(effects: EffectSet) -> tuple[bool, int]:
    return bool(effects.groups.size), len(effects.entries)


def standardised(plain: Problem) -> Problem:
    """The same rows, with innovations in theta for the effects."""
    space, is_effect = plain.space.standardised, plain.program.among(plain.program.effects)
    data = replace(plain.data, guess=plain.data.guess * ~is_effect)
    held = plain.program.among(plain.program.gauges)
    return replace(
        plain, program=space.program, data=data, space=space, algebra=MatrixFree(), held=held
    )


class _Probe:
    """Which rows change when some entries of theta do."""

    def __init__(self, problem: Problem, effects: np.ndarray) -> None:
        self.problem, self.rng = problem, np.random.default_rng(0)
        self.theta = problem.data.guess + _NEAR * self.rng.uniform(0.5, 1, problem.size)
        self.theta[effects] = 0
        self.before = self._rows(self.theta)

    def _rows(self, theta: np.ndarray) -> np.ndarray:
        laws, found = self.problem.laws, np.empty(self.problem.data.active.shape)
        for _, rows in laws.tiles(1, 1):
            for t, (own, _) in enumerate(laws.likelihood("value", theta, rows)):
                found[rows, t] = own.log_prob
        return np.where(self.problem.data.active, found, 0)

    def changed(self, entries: np.ndarray, tolerance: float = 0) -> np.ndarray:
        theta = self.theta.copy()
        theta[entries] += self.rng.uniform(0.5, 1, len(entries))
        return ~np.isclose(self._rows(theta), self.before, tolerance, 0, equal_nan=True)

    def owners(self, entries: np.ndarray) -> np.ndarray | None:
        """(n, T): the one among these entries that each row feels, or -1. None if it feels more.

        Each binary digit of the entry's number takes one pass over the rows.
        """
        numbers = np.arange(1, len(entries) + 1)
        owners = np.zeros(self.before.shape, int)
        for digit in 2 ** np.arange(len(entries).bit_length()):
            owners += digit * self.changed(entries[numbers & digit > 0])
        if owners.max() > len(entries):
            return None
        for _ in range(_TRIALS):
            some = self.rng.random(len(entries)) < 0.5
            for chosen in (some, ~some):
                if (self.changed(entries[chosen]) != np.append(False, chosen)[owners]).any():
                    return None
        return owners - 1


def _grouping(
    probe: _Probe, site: str, entries: np.ndarray, effects: np.ndarray
) -> tuple[EffectSet, list[np.ndarray]]:
    """A site's groups, and its slots. ``entries`` are its positions in theta, in its own shape."""
    places = np.searchsorted(effects, entries)
    axes = [a for a in np.argsort(entries.shape) if entries.shape[a] <= _MOST_IN_A_GROUP]
    for axis in [None, *(axes if entries.ndim > 1 else ())]:
        groups = places[..., None] if axis is None else np.moveaxis(places, axis, -1)
        columns, slots = groups.reshape(-1, groups.shape[-1]).T, []
        for column in columns:
            if (owners := probe.owners(effects[column])) is None:
                break
            slots.append(np.append(column, [len(effects)])[owners])
        else:
            return EffectSet(site, columns.T, places.ravel(), groups.shape[:-1]), slots
    return EffectSet(site, np.zeros((0, 0), int), places.ravel(), ()), []


def _refuse_beyond(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(
            f"The group effects cannot be integrated out: there are {count} {what}, and the limit "
            f"is {limit}. Use fewer, or pass marginalize=[] for the joint mode, whose scales are "
            "biased."
        )


def hierarchy_of(plain: Problem, options: Options) -> Hierarchy | str | None:
    """None if the model has no effects, and the reason if they are not to be integrated out."""
    program, layout = plain.program, plain.program.layout
    if not program.effects:
        return None
    if options.optim is not None or (
        options.marginalize is not None and not len(options.marginalize)
    ):
        return "the options ask for that"
    if any(response.density != "exact" for response in program.responses):
        return "a response has no exact density"
    is_effect, owners = program.among(program.effects), layout.sites()
    free = ~is_effect & ~program.among(program.gauges)
    problem, effects = standardised(plain), np.flatnonzero(is_effect)
    probe, scales = _Probe(problem, effects), np.zeros(plain.size, bool)
    for name in np.unique(owners[free]):
        scales |= (owners == name) & ~probe.changed(np.flatnonzero(owners == name), _ROUNDING).any()
    # With a scale for each effect, as under a horseshoe, there is nothing to pool.
    if 2 * scales.sum() >= len(effects) or not (free & ~scales).any():
        return "they have scales of their own, or the model has no other parameters"
    _refuse_beyond(_MOST_FIXED, free.sum(), "other parameters")
    index, sets, slots = layout.unravel(np.arange(plain.size)), [], []
    for site in program.effects:
        if not probe.changed(index[site].ravel()).any():
            return f"'{site}' only multiplies other effects"
        found, more = _grouping(probe, site, index[site], effects)
        sets.append(found)
        slots += more
    coefficients = free & ~scales & ~plain.space.bounded
    shapes = free & ~scales & ~coefficients & program.among(program.hyper)
    only_shapes = not (free & ~scales & ~shapes).any()
    shapes &= not only_shapes
    kinds = (coefficients, free & ~scales & ~coefficients & ~shapes, shapes, scales)
    scales = scales | shapes
    hierarchy = Hierarchy(
        plain=plain.holding(~free | scales),
        problem=problem,
        sets=tuple(sets),
        effects=effects,
        fixed=np.concatenate([np.flatnonzero(kind) for kind in kinds]),
        num_coefficients=int(coefficients.sum()),
        num_scales=int(scales.sum()),
        num_shapes=int(shapes.sum()),
        only_shapes=only_shapes,
        slots=np.stack(slots, axis=-1) if slots else np.zeros((*probe.before.shape, 0), int),
    )
    if len(hierarchy.dense) > _MOST_UNGROUPED:
        return f"more than {_MOST_UNGROUPED} of them fall into no groups"
    crossed = "levels in the crossed sets beside the largest"
    _refuse_beyond(_LARGEST_BLOCK, hierarchy.elimination.largest_block, crossed)
    return hierarchy
