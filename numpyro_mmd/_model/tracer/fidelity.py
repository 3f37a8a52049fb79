"""Checking the traced program against NumPyro's own run of the model on the real arguments."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Independent
from pandas.errors import InvalidIndexError

from ..._base.errors import warn
from ..._base.types import Arguments, Params
from ..._jax.keys import seeded_key
from ..._jax.staging import staged
from ..arguments import NEEDS_CONCRETE, as_given, by_name, ordered, rows_of
from ..frames import with_other_index
from .probe import Probe
from .program import TracedProgram
from .rules import LABELS
from .sites import observed, strip

#: Single precision in the data, and JAX's approximation of the beta function, stay within this.
_AGREEMENT = 1e-5
#: The most rows that are checked. A frame gets more than an array, since a lookup by label may
#: go wrong in a few rows only.
_ARRAY_ROWS, _FRAME_ROWS = 64, 2**15

_CANNOT_RUN = (*NEEDS_CONCRETE, AttributeError, LookupError, ValueError, InvalidIndexError)
_OTHER_ON_ARRAYS = (
    "At site '{}' the traced model does not give the log-density that NumPyro gives it on the "
    "arguments' arrays, so it is not fitted. A model must compute the same thing on every call."
)
_UNCHECKED = (
    "The traced model could not be checked against NumPyro's own log-density, since NumPyro fails "
    "on these arguments, also as arrays ({}). The fit may be of another model than you meant."
)


def _whole_plates(site: dict[str, Any]) -> Any:
    if site["type"] != "plate" or site["value"] is not None:
        return None
    site["args"] = (site["args"][0], None)
    return jnp.arange(site["args"][0])


def numpyros_own(
    program: TracedProgram,
    arguments: Arguments,
    seen: Probe,
    prepare: Callable[[Arguments], Arguments] = as_given,
) -> tuple[Params, Any]:
    """Each observed site's log-density, and the log-prior, by NumPyro's public handlers alone."""

    def run() -> tuple[Params, Any]:
        values = jax.tree.map(jnp.asarray, seen.values)

        def choose(site: dict[str, Any]) -> Any:
            if site["name"] in values and site["type"] in ("sample", "param"):
                return values[site["name"]]
            if site["name"] in program.noise:
                shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
                zeros = jnp.zeros(shape, int if site["fn"].is_discrete else float)
                return site["fn"].support.feasible_like(zeros)
            return _whole_plates(site)

        args, kwargs = prepare(arguments)
        model = handlers.seed(program.call.model, seeded_key(0))
        model = handlers.substitute(model, substitute_fn=choose)
        with handlers.block(), numpyro.validation_enabled(False):
            trace = handlers.trace(model).get_trace(*args, **kwargs)
            densities = {}
            for name in (*program.observed_sites, *program.priors):
                law, value = trace[name]["fn"], trace[name]["value"]
                value = jnp.asarray(value if isinstance(value, jax.Array) else np.asarray(value))
                value = (
                    observed(trace[name]).y.reshape(value.shape)
                    if name in program.observed_sites and law.is_discrete
                    else value
                )
                value = value.astype(int if isinstance(strip(law)[0], LABELS) else float)
                scale = jnp.asarray(1 if trace[name]["scale"] is None else trace[name]["scale"])
                if type(law) is Independent and value.ndim == law.event_dim:
                    law = law.base_dist  # The event holds the rows, whose errors could cancel.
                densities[name] = law.log_prob(value) * scale
        prior = sum(jnp.sum(densities[name]) for name in program.priors)
        return {name: densities[name] for name in program.observed_sites}, jnp.asarray(prior, float)

    return staged(run)


def _some_rows(program: TracedProgram, arguments: Arguments, n: int) -> tuple[Arguments, Any]:
    """The real arguments on some rows, and those rows."""
    template = program.call.template
    leaves = template.tree.flatten_up_to(ordered(arguments))
    plain = all(
        type(leaf) is np.ndarray or isinstance(leaf, jax.Array)
        for leaf, role in zip(leaves, template.roles, strict=True)
        if role in ("rows", "shared")
    )
    size = _ARRAY_ROWS if plain else min(2 ** math.ceil(math.log2(n)), _FRAME_ROWS)
    index = np.resize(
        np.sort(np.random.default_rng(0).choice(n, min(n, size), replace=False)), size
    )
    leaves = [
        rows_of(leaf, index) if role == "rows" else size if role == "count" else leaf
        for leaf, role in zip(leaves, template.roles, strict=True)
    ]
    return jax.tree.unflatten(template.tree, leaves), index


def _close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Where a value is impossible or undefined under both, they need not say so alike."""
    if ours.shape != theirs.shape:
        return False
    compared = np.isfinite(ours) | np.isfinite(theirs)
    if not compared.all():  # The model overflows in some rows, and two formulas may part on where.
        compared = np.isfinite(ours) & np.isfinite(theirs)
    return np.allclose(ours[compared], theirs[compared], rtol=_AGREEMENT, atol=_AGREEMENT)


def _differing(seen: Probe, index: Any, densities: Params) -> str | None:
    for name, theirs in densities.items():
        rows = jax.tree.map(lambda a: a[index], seen.sites[name])
        ours = np.where(rows.mask, rows.scale * rows.log_prob, 0)
        if len(ours) % theirs.size:
            return name
        usable = (rows.inside | ~rows.mask).reshape(theirs.size, -1).all(axis=1)
        if not _close(ours.reshape(theirs.size, -1).sum(axis=1)[usable], theirs.ravel()[usable]):
            return name
    return None


def disagreement(
    program: TracedProgram, arguments: Arguments, seen: Probe, *, sliceable: bool
) -> str | None:
    """The first site whose log-density is not what NumPyro itself would find.

    Sharded arrays stay on their devices, except for a few rows of a sliced model. Arguments that
    NumPyro cannot run as they came, such as lists, mean their arrays.
    """
    index: Any = slice(None)
    if sliceable and not with_other_index(by_name(program.call.model, *arguments)):
        n = len(next(iter(seen.sites.values())).y)
        arguments, index = _some_rows(program, arguments, n)

    def compared(prepare: Callable[[Arguments], Arguments]) -> str | None:
        densities, prior = numpyros_own(program, arguments, seen, prepare)
        site = _differing(seen, index, densities)
        return site or (None if _close(seen.log_prior, prior) else program.priors[0])

    with suppress(*_CANNOT_RUN):
        return compared(as_given)
    try:
        site = compared(program.call.template.prepared)
    except _CANNOT_RUN as error:
        warn(_UNCHECKED.format(f"{type(error).__name__}: {error}"))
        return None
    if site is not None:  # No other form of the arguments is left to try.
        raise ValueError(_OTHER_ON_ARRAYS.format(site))
    return None
