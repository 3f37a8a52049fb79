"""Binding a model to a data set: the checks and decisions that need the data's values."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from .._arguments import (
    NEEDS_CONCRETE,
    Form,
    Template,
    abstract,
    arrays_in,
    by_name,
    fingerprint,
)
from .._arrays import fetch, finite_rows, is_sharded, take_inputs
from .._errors import listing, warn, which_rows
from .._interface import Array, Data, Inputs, ravel
from . import laws, sites
from .program import Call, TracedProgram
from .structure import structure


class _Rows(NamedTuple):
    """One observed site, by row."""

    y: Array
    mask: Array
    scale: Array
    inside: Array
    log_prob: Array  #: given placeholders for any noise
    coarse: Array  #: it counts successes in at most two trials


def call_of(model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Call, Inputs]:
    """The model with its arrays traced if it allows that, and as constants if it does not."""

    def attempt(form: Form) -> tuple[Call, Inputs]:
        template, inputs = Template.split((args, kwargs), form)
        call, described = Call(model, template), []

        @sites.unvalidated
        def everything(inputs: Inputs) -> list[Any]:
            outputs: list[Any] = []
            for name, site in call.guess(inputs)[0].items():
                if site["type"] in ("sample", "param"):
                    law = sites.strip(site["fn"])[0]
                    described.append((name, type(law), site["free"], site.get("is_observed")))
                    outputs += jax.tree.leaves([site["value"], site["scale"]])
                if site["type"] == "sample":
                    value = site["value"]
                    if sites.is_observed(site):
                        value = sites.observed(site).y.reshape(np.shape(value))
                        value = value.astype(int) if law.is_discrete else value
                    outputs.append(site["fn"].log_prob(value))
            return [np.asarray(v) if hasattr(v, "to_numpy") else v for v in outputs]

        code, _ = fingerprint(everything, inputs)
        return replace(call, fingerprint=f"{code}{described}"), inputs

    try:
        return attempt("traced")
    except (*NEEDS_CONCRETE, AttributeError, IndexError):
        pass
    try:
        return attempt("constant")
    except (TypeError, AttributeError, IndexError):  # It wants a data frame as a data frame.
        pass
    try:
        return attempt("raw")
    except TypeError as error:
        if "shape" not in str(error):
            raise
        shapes = {
            name: [a.shape for a in arrays_in(v)]
            for name, v in by_name(model, args, kwargs).items()
        }
        described = listing(f"{name} {s[0]}" for name, s in shapes.items() if len(s) == 1)
        raise ValueError(f"The arguments' shapes ({described}) do not fit: {error}") from error


@partial(jax.jit, static_argnums=0)
def _survey(program: TracedProgram, inputs: Inputs, shift: jax.Array, guess: bool) -> Any:
    """The observed sites and the prior at ``shift``, plus the first guess if ``guess``."""
    guesses = program.call.guess(inputs)[1]
    first = ravel({name: guesses[name] for name in program.names})
    theta = jnp.where(guess, first + shift, shift)
    trace = program.run(theta, inputs)
    found = {}
    for group in program.groups:
        for name in group.sites:
            law, _, y, mask, scale = sites.observed(trace[name])
            family = laws.Family.of(trace[name])
            inside = family.contains(y) | (name in group.by_path)
            coarse = not law.event_shape and jnp.max(getattr(law.support, "upper_bound", 3)) <= 2
            found[name] = _Rows(
                y, mask, scale, inside, family.log_likelihood(y)[0], coarse & law.is_discrete
            )
    shared = jnp.append(ravel(program.constrain(theta, inputs)), program.log_prior(theta, inputs))
    return first, found, shared


@partial(jax.jit, static_argnums=0)
def _index_error(program: TracedProgram, theta: jax.Array, inputs: Inputs) -> Any:
    def run(theta: jax.Array, inputs: Inputs) -> None:
        program.run(theta, inputs)

    return checkify.checkify(run, errors=checkify.index_checks)(theta, inputs)[0]


@partial(jax.jit, static_argnums=0)
def _leaks(program: TracedProgram, theta: jax.Array, inputs: Inputs) -> dict[str, jax.Array]:
    """For each noise site, whether redrawing it in some rows changes the law of others."""
    found = {}
    for group in program.groups:
        names = group.noise + group.sites

        def log_probs(redrawn: str | None, keep: Array, group: Any = group) -> jax.Array:
            def choose(site: sites.Site) -> Any:
                if site["name"] != redrawn:
                    return None
                value = site["fn"].sample(jax.random.key(0), site["kwargs"]["sample_shape"])
                rows = [v.reshape(len(keep), -1) for v in (sites.placeholder(site), value)]
                mixed = jnp.where(keep[:, None], rows[0], rows[1])
                return mixed.reshape(value.shape).astype(value.dtype)

            trace = program.run(theta, inputs, choose)
            return jnp.stack([
                laws.Family.of(trace[name]).log_prob(sites.observed(trace[name]).y)
                for name in group.sites
            ])  # fmt: skip

        if group.noise:
            n = len(sites.observed(program.run(theta, inputs)[names[-1]]).y)
            keep = np.random.default_rng(0).permutation(n) < n // 2
            before = log_probs(None, keep)
            for name in group.noise:
                same = jnp.isclose(log_probs(name, keep), before, rtol=1e-9, equal_nan=True)
                found[name] = jnp.any(~same & keep)
    return found


def _active(rows: _Rows) -> np.ndarray:
    return rows.mask & (rows.scale > 0)


def _probe(program: TracedProgram, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, Any, Any]:
    """Survey the model at a generic point near the first guess, where nothing cancels."""
    shift = 0.3 * np.random.default_rng(0).normal(size=program.layout.size)
    for size in (1, 1e-3, 1e-6, 1e-9, 1e-13, 0):
        first, found, shared = fetch(_survey(program, inputs, size * shift, True))
        usable = [
            np.isfinite(rows.log_prob[_active(rows) & rows.inside & finite_rows(rows.y)])
            for rows in found.values()
        ]
        if any(g.by_path for g in program.groups) or all(u.sum() >= u.size / 2 for u in usable):
            return first, first + size * shift, found, shared
    return first, first + shift, *fetch(_survey(program, inputs, shift, True))[1:]


def _agree(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-10, atol=0, equal_nan=True)
        for a, b in pairs
    )


def _without_nan(
    program: TracedProgram, inputs: Inputs, theta: np.ndarray, found: dict[str, _Rows]
) -> Inputs:
    """Refuse NaN that the model uses, and fill in the rest, which would still poison gradients."""
    holes = [~finite_rows(array) for array in inputs.rows]
    for name, rows in found.items():
        bad = ~finite_rows(rows.y)
        suspect = [hole for hole in holes if len(hole) == len(bad)]
        undefined = np.isnan(rows.log_prob) & rows.inside
        if not inputs.rows or any(not finite_rows(a).all() for a in inputs.shared):
            if undefined.any():  # The arrays cannot be matched to rows: ask the model.
                at_guess = fetch(_survey(program, inputs, np.zeros_like(theta), True))[1][name]
                bad |= undefined & np.isnan(at_guess.log_prob)
        elif suspect:
            saturated = np.any([np.isinf(a).reshape(len(a), -1).any(1) for a in inputs.rows
                                if not is_sharded(a)], axis=0)  # fmt: skip
            bad |= np.any(suspect, axis=0) & (~np.isfinite(rows.log_prob) & rows.inside)
            if saturated.any():
                at_guess = fetch(_survey(program, inputs, np.zeros_like(theta), True))[1][name]
                bad |= saturated & np.isnan(at_guess.log_prob)
        if (bad := bad & _active(rows)).any():
            raise ValueError(
                f"Site '{name}' has NaN or infinite data in {which_rows(bad)}. Drop those rows, "
                "or mask them with `with numpyro.handlers.mask(mask=...)` around the site."
            )
    if not any(hole.any() for hole in holes):
        return inputs

    def filled(array: Array, hole: np.ndarray) -> Array:
        if not hole.any():
            return array
        library = jnp if is_sharded(array) else np
        return library.where(library.isfinite(array), array, array[np.argmin(hole)])

    clean = inputs._replace(rows=tuple(map(filled, inputs.rows, holes)))
    after = fetch(_survey(program, clean, theta, False))[1]
    used = [[r[name].log_prob[_active(found[name])] for name in found] for r in (found, after)]
    # A model that tests for NaN itself must go on seeing it.
    return clean if _agree(*used) else inputs


def _is_sliceable(program: TracedProgram, inputs: Inputs, theta: np.ndarray) -> bool:
    """Whether a shuffled subset of the rows gives the same laws and prior as the whole."""
    if not inputs.rows or {r.shape for r in program.responses} != {(len(inputs.rows[0]),)}:
        return False
    n = len(inputs.rows[0])
    index = np.random.default_rng(0).choice(n, min(n - 1, 61), replace=False)
    try:
        _, part, part_shared = fetch(_survey(program, take_inputs(inputs, index), theta, False))
    except Exception:  # Whatever the user's code raises, it needs the whole data set.
        return False
    _, whole, shared = fetch(_survey(program, inputs, theta, False))
    return _agree(
        (shared, [rows.log_prob[index] for rows in whole.values()]),
        (part_shared, [rows.log_prob for rows in part.values()]),
    )


def _with_gates(program: TracedProgram, found: dict[str, _Rows]) -> TracedProgram:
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
        coarse = all(found[name].coarse for name in group.sites)
        responses.append(replace(response, kind="labels") if coarse else response)
    return replace(program, groups=tuple(groups), responses=tuple(responses))


def _columns(program: TracedProgram, found: dict[str, _Rows]) -> tuple[Any, Any, Any]:
    """Each response's values, and the weights and support flags of all of them."""
    shape = (max(response.size for response in program.responses), len(program.responses))
    ys, weights, inside = [], np.zeros(shape), np.ones(shape, bool)
    for t, group in enumerate(program.groups):
        parts = [found[name] for name in group.sites]
        weight = np.max([rows.mask * rows.scale for rows in parts], axis=0)
        valid = np.all([rows.inside | ~rows.mask for rows in parts], axis=0)
        name = "+".join(group.sites)
        if not weight.any():
            raise ValueError(f"Every row of site '{name}' is masked.")
        if weight[~valid].sum() >= weight.sum() / 2:
            raise ValueError(
                f"Most values at site '{name}' lie outside its distribution's support: "
                f"{which_rows(~valid)}. Choose a distribution that can produce these data."
            )
        if not valid.all():
            warn(
                f"Site '{name}' has values outside its distribution's support in "
                f"{which_rows(~valid)}. They are treated as outliers."
            )
        y = np.concatenate([np.where(rows.mask[:, None], rows.y, 0) for rows in parts], axis=1)
        usable = valid & (weight > 0)
        y[~usable] = y[np.argmax(usable)]
        ys.append(y)
        weights[: len(y), t], inside[: len(y), t] = weight, valid
    return tuple(ys), weights, inside


def bind(
    model: Callable[..., Any],
    args: tuple,
    kwargs: dict[str, Any],
    marginalize: Collection[str] | None = None,
    use_priors: bool = True,
) -> tuple[TracedProgram, Data]:
    """Turn a model and its arguments into a program and its data, or say why that fails."""
    call, arrays = call_of(model, args, kwargs)
    named_noise = None if marginalize is None else frozenset(marginalize)
    not_noise: frozenset[str] = frozenset()
    while True:
        found = structure(call, abstract(arrays), named_noise, not_noise, use_priors)
        n = max(response.size for response in found.program.responses)
        template, inputs = call.template.with_rows(arrays, n)
        program = replace(found.program, call=replace(call, template=template))
        first, theta, rows, _ = _probe(program, inputs)
        noisy = any(group.noise for group in program.groups)
        leaks = fetch(_leaks(program, theta, inputs)) if noisy else {}
        leaking = {name for name, leak in leaks.items() if leak}
        if not leaking:
            break
        if asked := leaking - found.guessed_noise:
            raise ValueError(
                f"marginalize names {listing(sorted(asked))}, whose value in one row changes other "
                "rows. Only noise that is independent from row to row can be simulated."
            )
        not_noise |= leaking

    outcomes = [arrays.shared[i] for i in found.outcomes]
    indices = [
        a for a in arrays.shared if a.dtype.kind in "iu" and all(a is not o for o in outcomes)
    ]
    if indices or not arrays.shared:
        if message := _index_error(program, theta, inputs).get():
            raise ValueError(
                f"The model indexes an array out of range, which JAX would silently clamp: "
                f"{message.strip()} Group codes must run from 0 to the number of groups less one."
            )
    inputs = _without_nan(program, inputs, theta, rows)
    program = _with_gates(program, rows)
    y, weights, inside = _columns(program, rows)
    for name in found.data_factors:
        warn(f"Factor '{name}' may hold data. It is used as it stands, so it is not robust.")

    # The masks and observed values are no covariates, whether traced or constant.
    position = iter(range(len(arrays.shared)))
    leaves = template.leaves(inputs)
    is_outcome = [
        next(position) in found.outcomes if role in ("rows", "shared") else False
        for role in template.roles
    ]
    flags = by_name(model, *jax.tree.unflatten(template.tree, is_outcome))
    named = {
        name: [a for a in arrays_in(value) if len(a) == n or a.shape == program.responses[0].shape]
        for name, value in by_name(model, *jax.tree.unflatten(template.tree, leaves)).items()
    }
    covariates = tuple(
        name
        for name, values in named.items()
        if values
        and not any(jax.tree.leaves(flags[name]))
        and (arrays.shared or not any(_holds(a, rows) for a in values))
    )
    sliceable = _is_sliceable(program, inputs, theta)
    return program, Data(inputs, y, weights, inside, first, sliceable, named, covariates)


def _holds(array: np.ndarray, found: dict[str, _Rows]) -> bool:
    """Whether a column of an array is an observed response."""
    columns = array.reshape(len(array), -1).T
    return any(
        np.array_equal(column, rows.y[:, 0], equal_nan=True)
        for column in columns
        for rows in found.values()
    )
