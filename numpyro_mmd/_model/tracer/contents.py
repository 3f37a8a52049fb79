"""The fingerprint of a model's trace.

Compiled code reads a law's parameters, support, moments and quantiles, and not only its density:
Uniform(0, 2) and Uniform(-1, 1) have the same log-density formula. So every attribute counts.
"""

import numbers
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.util import lazy_property

from ..._jax.fingerprint import Fingerprint, of_jaxpr
from ..._jax.keys import seeded_key
from ..._jax.precision import first_trace
from . import sites
from .sites import Site, Trace

_PARTS = (Distribution, transforms.Transform, constraints.Constraint)
#: What a fit may ask of a law besides its density and its draws, given an array of its shape.
_METHODS: dict[str, Callable[[Any, jax.Array], Any]] = {
    "support": lambda law, y: law.support(y),
    "mean": lambda law, y: law.mean,
    "variance": lambda law, y: law.variance,
    "cdf": lambda law, y: law.cdf(y),
    "icdf": lambda law, y: law.icdf(y),
}


@dataclass
class _Contents:
    arrays: list[Any] = field(default_factory=list)
    notes: list[Any] = field(default_factory=list)
    #: The user's own classes and functions, whose code only a trace of it can show.
    own: list[Any] = field(default_factory=list)

    def add(self, value: Any, enclosing: tuple[int, ...] = ()) -> None:
        if hasattr(value, "to_numpy"):
            value = np.asarray(value)
        if isinstance(value, numbers.Real | np.bool_ | str | None):
            self.notes.append(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            self.notes.append(value.tolist())
        elif isinstance(value, np.ndarray | jax.Array):
            self.notes.append("array")
            self.arrays.append(value)
        elif isinstance(value, list | tuple | dict):
            self.notes.append("(")
            for entry in value.items() if isinstance(value, dict) else value:
                self.add(entry, enclosing)
            self.notes.append(")")
        else:
            self.notes.append(type(value).__qualname__)
            if sites.is_users(value):
                self.own.append(type(value))
            if isinstance(value, _PARTS) and id(value) not in enclosing:
                self.add(_attributes(value), (*enclosing, id(value)))

    def add_site(self, site: Site) -> None:
        frames = [(frame.name, frame.dim) for frame in site.get("cond_indep_stack", ())]
        self.add((site["name"], site["type"], site.get("free"), site.get("is_observed"), frames))
        if site["type"] in ("sample", "param", "deterministic"):
            self.add(jax.tree.leaves([site["value"], site.get("scale")]))
        if site["type"] == "param":
            self.add(sites.support_of(site))
        elif site["type"] == "sample":
            before = len(self.own)
            self.add(site["fn"])
            if len(self.own) > before:
                self.add(list(_methods(sites.strip(site["fn"])[0])))


def _attributes(part: Any) -> dict[str, Any]:
    """Without methods and cached values, which come and go as the object is used."""
    derived = (lazy_property, cached_property, FunctionType)
    return {
        name: value
        for name, value in vars(part).items()
        if not isinstance(getattr(type(part), name, None), derived)
        and not isinstance(value, weakref.ref | None)
    }


def _methods(law: Distribution) -> Iterator[Any]:
    with suppress(NotImplementedError):
        yield law.sample(seeded_key(0))
    for part in sites.parts(law):
        is_own = isinstance(part, Distribution) and sites.is_users(part)
        for name, method in _METHODS.items() if is_own else ():
            with suppress(Exception):  # A method that fails is never part of compiled code.
                yield name, method(part, jnp.zeros(part.shape()))


def fingerprint_of(run: Callable[..., tuple[Trace, Any]], *args: Any) -> Fingerprint:
    """Of a function that returns a trace, and any further arrays that depend on it."""
    last: list[Any] = []

    @sites.unvalidated
    def outputs(*args: Any) -> list[Any]:
        (trace, extra), contents = run(*args), _Contents()
        for site in trace.values():
            contents.add_site(site)
        contents.add(extra)
        last[:] = contents.notes, tuple(contents.own)
        return contents.arrays

    return of_jaxpr(first_trace(outputs, *args).jaxpr, *last)
