"""Binding a NumPyro model to a data set."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._base.errors import listing, warn, which_rows
from ..._base.types import Arguments, Inputs, Shape
from ..._core.data import Data
from ..._jax.batches import Batches, batches_of
from ..._jax.devices import take_rows
from ..arguments import FORMS, arrays_in, by_name
from . import fidelity, indices, probe
from .call import Call, call_of, for_any_size, with_rows
from .probe import Probe, SiteRows
from .program import TracedProgram
from .structure import Structure, structure

_FRACTIONS = (
    " They are not whole numbers, as counts must be. For a rate, observe the count and multiply "
    "its mean by the exposure. For other amounts use a Gamma, and for proportions a Beta."
)


class _Bound(NamedTuple):
    structure: Structure
    batches: Batches
    shapes: tuple[Shape, ...]
    seen: Probe
    sliceable: bool


def _structure(
    call: Call, inputs: Inputs, marginalize: frozenset[str] | None, *, use_priors: bool
) -> Structure:
    """``inputs`` have the call's own shapes. Latents that leak between rows are not noise."""
    not_noise: frozenset[str] = frozenset()
    while True:
        found = structure(call, marginalize, not_noise, use_priors=use_priors)
        found = found._replace(program=replace(found.program, call=call))
        if not (leaking := probe.leaking_noise(found.program, inputs)):
            return found
        if asked := leaking - found.guessed_noise:
            raise ValueError(
                f"marginalize names {listing(sorted(asked))}, whose value in one row changes other "
                "rows. Only noise that is independent from row to row can be simulated."
            )
        not_noise |= leaking


def _sliced(call: Call, inputs: Inputs, sort: Callable[[Call, Inputs], Structure]) -> _Bound | None:
    """The program for any number of rows, if any subset of them gives the same laws."""
    if (small := for_any_size(call, inputs)) is None:
        return None
    n, size = len(inputs.rows[0]), len(small.shapes.rows[0])
    some = np.resize(np.random.default_rng(0).choice(n, min(n, size), replace=False), size)
    with suppress(ValueError):  # Its message is left to the whole data set, whose sizes are real.
        found = sort(small, take_rows(inputs, some))
        per_row = any(size in shape for shape in found.program.layout.shapes)
        if per_row or set(found.shapes) != {(size,)}:
            return None
        batches = batches_of(inputs, n, sliceable=True)
        seen = probe.at_a_generic_point(found.program, batches, inputs)
        if probe.is_the_same_on(found.program, batches, inputs, seen, some):
            return _Bound(found, batches, ((n,),) * len(found.shapes), seen, sliceable=True)
    return None


def _whole(call: Call, inputs: Inputs, sort: Callable[[Call, Inputs], Structure]) -> _Bound:
    found = sort(call, inputs)
    batches = batches_of(inputs, max(int(np.prod(s)) for s in found.shapes), sliceable=False)
    seen = probe.at_a_generic_point(found.program, batches, inputs)
    return _Bound(found, batches, found.shapes, seen, sliceable=False)


def with_gates(program: TracedProgram, found: dict[str, SiteRows]) -> TracedProgram:
    """Find masks that are another site's outcome, as in a selection model, and coarse counts."""
    groups, responses = [], []
    for group, response in zip(program.groups, program.responses, strict=True):
        gates = tuple(
            (name, gate, value)
            for name in group.sites
            for gate in group.sites
            for value in (True, False)
            if gate != name
            and not found[name].mask.all()
            and np.array_equal(found[name].mask, (found[gate].y[:, 0] != 0) == value)
        )
        groups.append(replace(group, gates=gates))
        coarse = all(found[name].coarse.all() for name in group.sites)
        if coarse:
            response = replace(response, kind="labels", has_classes=len(group.sites) == 1)
        responses.append(response)
    return replace(program, groups=tuple(groups), responses=tuple(responses))


def _check_coding(name: str, valid: np.ndarray, values: np.ndarray) -> None:
    """A stray label is an outlier. If a class is missing too, the labels have another coding."""
    if len(np.unique(valid)) < 2 or valid.min() > 0:
        codes = listing(f"{value:g}" for value in np.unique(values))
        raise ValueError(
            f"The labels at site '{name}' are coded as {codes}, "
            "but its distribution numbers the classes from 0. Recode them, as with "
            "np.unique(y, return_inverse=True)[1]."
        )


def response_columns(
    program: TracedProgram,
    found: dict[str, SiteRows],
    num_rows: int,
    which: Callable[[np.ndarray], str] = which_rows,
    remedy: str = "",
) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """Each response's values, and the counts and support flags.

    ``which`` names rows, and the ``remedy`` is for values outside the support.
    """
    shape = (num_rows, len(program.responses))
    ys, counts, inside = [], np.zeros(shape), np.ones(shape, bool)
    for t, group in enumerate(program.groups):
        parts = [found[name] for name in group.sites]
        count = np.max([rows.mask * rows.scale for rows in parts], axis=0)
        valid = np.all([rows.inside | ~rows.mask for rows in parts], axis=0)
        name = program.responses[t].name
        if not count.any():
            raise ValueError(f"Every row of site '{name}' is masked.")
        kind, values = program.responses[t].kind, parts[0].y[count > 0]
        if kind == "labels" and len(parts) == 1 and not valid.all():
            _check_coding(name, values[valid[count > 0]], values)
        advice = remedy or _FRACTIONS * bool(kind == "counts" and np.any(parts[0].y[~valid] % 1))
        if count[~valid].sum() >= count.sum() / 2:
            raise ValueError(
                f"Most values at site '{name}' lie outside its distribution's support: "
                f"{which(~valid)}.{advice or ' Choose one that can produce these data.'}"
            )
        if not valid.all():
            warn(
                f"Site '{name}' has values outside its distribution's support in "
                f"{which(~valid)}. They are treated as outliers.{advice}"
            )
        y = np.concatenate([np.where(rows.mask[:, None], rows.y, 0) for rows in parts], axis=1)
        usable = valid & (count > 0)
        y[~usable] = y[np.argmax(usable)]
        ys.append(y)
        counts[: len(y), t], inside[: len(y), t] = count, valid
    return tuple(ys), counts, inside


def _censoring(program: TracedProgram, found: dict[str, SiteRows], num_rows: int) -> Any:
    if not any(response.censored for response in program.responses):
        return None
    sides = [found[group.sites[0]].censored for group in program.groups]
    return np.column_stack([np.pad(side, (0, num_rows - len(side))) for side in sides])


def _holds(array: Any, found: dict[str, SiteRows]) -> bool:
    """Whether a column of an array is an observed response."""
    return any(
        np.array_equal(column, rows.y[:, 0], equal_nan=True)
        for column in array.reshape(len(array), -1).T
        for rows in found.values()
    )


def _named(bound: _Bound, inputs: Inputs) -> tuple[dict[str, list], tuple[str, ...]]:
    """The arrays with a row axis by argument, and the arguments that say nothing of an outcome."""
    call, arrays = bound.structure.program.call, jax.tree.leaves(inputs)
    outcomes = [arrays[i] for i in bound.structure.outcomes]
    named, covariates = {}, []
    for name, value in by_name(call.model, *call.template.arguments(inputs)).items():
        n, longest = bound.batches.num_rows, max(bound.shapes, key=math.prod)
        named[name] = [a for a in arrays_in(value) if len(a) == n or a.shape == longest]
        if arrays:
            observed = any(leaf is a for leaf in jax.tree.leaves(value) for a in outcomes)
        else:
            observed = any(_holds(a, bound.seen.sites) for a in named[name])
        if named[name] and not observed:
            covariates.append(name)
    return named, tuple(covariates)


def _faithful(
    model: Callable[..., Any], arguments: Arguments, sort: Callable[[Call, Inputs], Structure]
) -> tuple[_Bound, Inputs]:
    """In the quickest form of the arguments that gives NumPyro's own log-density."""
    first = FORMS[0]
    while True:
        call, inputs = with_rows(call_of(model, arguments, first))
        bound = _sliced(call, inputs, sort) or _whole(call, inputs, sort)
        program, seen = bound.structure.program, bound.seen
        probe.check_weights(seen)
        site = fidelity.disagreement(program, arguments, seen, sliceable=bound.sliceable)
        if site is None:
            return bound, inputs
        if call.template.form == FORMS[-1]:
            raise ValueError(
                f"At site '{site}' the traced model does not give the log-density that NumPyro "
                "gives it, so it is not fitted. A model must compute the same thing on every call: "
                "look for np.random, or for a global variable that it changes."
            )
        first = FORMS[-1]


def _warn_of_unprotected_data(
    found: Structure, arguments: Arguments, seen: Probe, active: Any
) -> None:
    for name in found.data_factors:
        warn(f"Factor '{name}' may hold data. It is used as it stands, so it is not robust.")
    for name in found.lone_data:
        warn(
            f"Site '{name}' is a single observation, with no other rows to compare it with. It "
            "counts as a prior does, so it is not robust."
        )
    if found.program.call.gathers:
        outputs = partial(fidelity.numpyros_own, found.program, seen=seen)
        indices.warn_of_missing_codes(outputs, arguments, active)


def _warn_of_masked_censoring(
    program: TracedProgram, y: tuple[np.ndarray, ...], counts: np.ndarray
) -> None:
    """Censoring is often written as a Bernoulli site that is always 1, and two opposite masks."""
    for t, response in enumerate(program.responses if len(y) > 1 else ()):
        seen = counts[: len(y[t]), t] > 0
        if response.kind == "labels" and not seen.all() and not np.ptp(y[t][seen]):
            warn(
                f"Site '{response.name}' has the same value in every row that its mask keeps, so "
                "the mask seems to depend on the outcome, as with censoring. MMD takes a mask as "
                "fixed, and the fit is then biased. Use dist.RightCensoredDistribution or "
                "dist.LeftCensoredDistribution."
            )


def bind(
    model: Callable[..., Any],
    arguments: Arguments,
    marginalize: Collection[str] | None = None,
    *,
    use_priors: bool = True,
) -> tuple[TracedProgram, Data]:
    """Turn a model and its arguments into a program and its data, or say why that fails."""

    def sort(call: Call, inputs: Inputs) -> Structure:
        noise = None if marginalize is None else frozenset(marginalize)
        return _structure(call, inputs, noise, use_priors=use_priors)

    bound, inputs = _faithful(model, arguments, sort)
    found, batches, seen = bound.structure, bound.batches, bound.seen
    probe.check_values(found, batches, inputs, seen)
    probe.check_indices(found.program, batches, inputs, seen)
    given, inputs = inputs, probe.without_nan(found.program, batches, inputs, seen)
    y, counts, inside = response_columns(found.program, seen.sites, batches.num_rows)
    _warn_of_unprotected_data(found, arguments, seen, counts.any(axis=1))
    _warn_of_masked_censoring(found.program, y, counts)
    program = probe.with_effects(found, batches, inputs, seen)
    program = probe.with_checked_rules(program, batches, inputs, seen.theta)
    program = program.with_weight_decay() if use_priors else program
    if not all(np.all(rows.rebuilt | ~rows.inside) for rows in seen.sites.values()):
        program = replace(program, families=())
    named, covariates = _named(bound, inputs)
    return with_gates(program, seen.sites), Data(
        inputs=inputs,
        y=y,
        shapes=bound.shapes,
        active=counts > 0,
        frequency=counts,
        importance=np.broadcast_to(1.0, counts.shape),
        inside=inside,
        censored=_censoring(program, seen.sites, len(counts)),
        dropped=np.zeros(len(counts), bool),
        guess=seen.guess,
        sliceable=bound.sliceable,
        named=named,
        covariates=covariates,
        given=given,
    )
