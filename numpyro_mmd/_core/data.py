"""One data set, and the blocks of it that compiled code receives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from .._base.types import Array, Inputs, Shape
from .._jax.devices import take

#: A median over this many rows errs by about a hundredth of a standard deviation.
_ENOUGH_FOR_A_MEDIAN = 20_000
#: Under the heaviest censoring, a quarter of the rows may be wild times.
_CENSORED_PER_LATE = 4

#: What a check may find: a heap at a value, a spread that follows a covariate, or heavy tails.
Fault = Literal["heap", "spread", "tails"]


def _no_remedy(fault: Fault, where: Any) -> str:
    return ""


class KernelScaling(NamedTuple):
    """The kernel sees ``(y - centre) / scale``. Each holds one (rows, d) array per response."""

    centre: tuple[Array, ...]
    scale: tuple[Array, ...]
    #: If given, for each response with classes: (rows, classes), a factor on the kernel's features.
    class_weights: tuple[Array | None, ...] = ()
    #: In the same shapes: what is added to a class's probability in a weight that follows the fit.
    class_offsets: tuple[Array | None, ...] = ()


class Block(NamedTuple):
    """Some rows. Those that only pad it out have weight 0."""

    inputs: Inputs
    y: tuple[Array, ...]
    weights: Array
    inside: Array
    scaling: KernelScaling = KernelScaling((), ())


class Columns(NamedTuple):
    """An argument with one entry, or one vector of them, for each row."""

    names: tuple[str, ...]
    array: Array
    is_covariate: bool  #: it holds no response
    place: int | None = None  #: among the row inputs, if compiled code receives it

    def at(self, rows: np.ndarray | slice) -> np.ndarray:
        """(rows, columns), on the host."""
        values: Array
        if isinstance(self.array, np.ndarray):
            values = self.array[rows]
        else:
            values = take(self.array, np.arange(len(self.array))[rows])
        values = np.asarray(values, float).reshape(-1, len(self.names))
        return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)


class Strays(NamedTuple):
    """Values on one side of a covariate's bulk, which are wrong whatever their responses."""

    covariate: str
    rows: np.ndarray
    lower: float
    upper: float


def in_proportion(weights: np.ndarray, count: int) -> np.ndarray:
    """``count`` row numbers, in order, among which each row appears in proportion to its weight."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / count))


@dataclass(frozen=True, eq=False, kw_only=True)
class Data:
    """The arrays are (n, T). Responses with fewer rows than the longest are padded as inactive."""

    inputs: Inputs
    y: tuple[np.ndarray, ...]  #: (rows, d) for each response
    shapes: tuple[Shape, ...]  #: of each response's rows, as the user arranged them
    active: np.ndarray  #: false where a row is masked
    frequency: np.ndarray  #: how many identical observations the row stands for
    #: A factor on the row's term in the loss. Unlike a frequency, it adds no information.
    importance: np.ndarray
    inside: np.ndarray  #: whether the value lies in the model's support
    dropped: np.ndarray  #: (n,): rows where the model overflows, which count as outliers
    guess: np.ndarray  #: a first theta
    sliceable: bool  #: the program gives the same laws on any subset of the rows
    #: The arrays with a row axis by argument name, and those that form X by default.
    named: dict[str, list[Array]]
    covariates: tuple[str, ...]
    given: Inputs | None = None  #: the inputs before their masked NaNs were filled in
    survey: np.ndarray | None = None  #: sampling weights with a mean of 1, which `importance` holds
    censored: np.ndarray | None = None  #: 1 where a response lies above its value, -1 where below
    columns: tuple[Columns, ...] = ()
    order: np.ndarray | None = None  #: of the rows, as the data define it
    cleaned: np.ndarray | None = None  #: (n,): the responses that feed a state, if any do
    strays: tuple[Strays, ...] = ()
    #: Brings any inputs that are computed from the `columns` into line with them.
    recoded: Callable[[Inputs], Inputs] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  #: the user's names for parameters
    factors: Mapping[str, np.ndarray] = field(default_factory=dict)  #: a formula's, by row
    remedy: Callable[[Fault, Any], str] = _no_remedy  #: a sentence with the call to try next

    def in_order(self, chosen: np.ndarray) -> np.ndarray:
        """The numbers of the chosen rows."""
        return np.flatnonzero(chosen) if self.order is None else self.order[chosen[self.order]]

    def as_a_survey(self) -> "Data":
        """With the frequencies read as sampling weights, whose unit means nothing."""
        weights = np.where(self.active, self.frequency / self.frequency[self.active].mean(), 1)
        return replace(self, frequency=np.ones(weights.shape), importance=weights, survey=weights)

    @property
    def num_rows(self) -> int:
        return len(self.active)

    @property
    def row_width(self) -> int:
        """How many numbers of the inputs one row holds."""
        return sum(math.prod(array.shape[1:]) for array in self.inputs.rows)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many observations each row holds."""
        return self.frequency if self.active.all() else self.frequency * self.active

    @cached_property
    def population(self) -> np.ndarray:
        """How much of the population each row stands for."""
        return self.counts if self.survey is None else self.counts * self.survey

    @cached_property
    def total(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def num_observations(self) -> float:
        """For corrections in small samples. Frequencies below 1 temper rows but remove none."""
        return max(self.total, float(np.count_nonzero(self.active)))

    @cached_property
    def weights(self) -> np.ndarray:
        """The factor on each row's term in a loss or a likelihood."""
        plain = not self.dropped.any() and (self.importance == 1).all()
        return self.counts if plain else self.counts * self.importance * ~self.dropped[:, None]

    @cached_property
    def kept_shares(self) -> np.ndarray:
        """Each response's share of observations that are not set aside for their covariates."""
        return np.average(self.importance > 0, axis=0, weights=self.population)

    def beyond_follow_up(self, enough: int) -> np.ndarray:
        """The values furthest out on the censored side: one for every `_CENSORED_PER_LATE` there.

        Censoring leaves few rows to show that tail, so these have a high leverage on its shape.
        They come after ``enough`` events, or half of all, since most events may be late ones.
        """
        late = np.zeros(self.active.shape, bool)
        for t, sides in enumerate(() if self.censored is None else self.censored.T):
            values, rows = np.sign(sides.sum()) * self.y[t][:, 0], self.typical[t]
            share = np.mean(sides[rows] != 0) / _CENSORED_PER_LATE
            events = np.sort(values[rows][sides[rows] == 0])
            end = np.quantile(values[rows], 1 - share, method="higher")
            late[: len(values), t] = values > events[: min(enough, len(events) // 2)].max(
                initial=end
            )
        return late

    @cached_property
    def typical(self) -> tuple[np.ndarray, ...]:
        """For each response, enough rows for a median, each as often as it was observed."""
        kept = self.counts * self.importance
        sizes = np.maximum(kept.sum(axis=0), np.count_nonzero(kept, axis=0))
        order = self.in_order(np.ones(self.num_rows, bool))
        return tuple(
            order[in_proportion(counts[order], min(round(size), _ENOUGH_FOR_A_MEDIAN))]
            for counts, size in zip(kept.T, sizes, strict=True)
        )
