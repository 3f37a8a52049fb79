"""A NumPyro model as a `Program`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to

from .._arguments import Template
from .._interface import Array, Conditional, Inputs, Layout, Params, Program, Response, ravel
from . import laws, sites
from .laws import Group
from .sites import Site, Trace


@dataclass(frozen=True)
class Call:
    """A model with the form of its arguments. Equal calls compute the same thing."""

    model: Callable[..., Any] = field(compare=False)
    template: Template
    fingerprint: str = ""

    def run(self, inputs: Inputs, choose: Callable[[Site], Any]) -> Trace:
        return sites.run(self.model, self.template.join(inputs), choose)

    def guess(self, inputs: Inputs) -> tuple[Trace, Params]:
        """The trace at a first guess, and that guess for each continuous free site."""
        guesses = {}

        def choose(site: Site) -> Any:
            if not site["free"]:
                return None
            if site["type"] == "sample" and site["fn"].is_discrete:
                return sites.placeholder(site)
            guesses[site["name"]] = sites.first_guess(site)
            return sites.constrained(site, guesses[site["name"]])

        return self.run(inputs, choose), guesses


@dataclass(frozen=True)
class TracedProgram(Program):
    call: Call
    layout: Layout
    bounded: frozenset[str]
    hyper: frozenset[str]
    groups: tuple[Group, ...]
    priors: tuple[str, ...]  #: the sites whose log-densities make up the prior
    derived: tuple[str, ...]  #: the deterministic sites that the parameters alone determine
    unused: frozenset[str]  #: latent sites that nothing observed depends on
    responses: tuple[Response, ...] = ()
    has_prior: bool = False

    def run(
        self, theta: Array, inputs: Inputs, override: Callable[[Site], Any] = lambda site: None
    ) -> Trace:
        """The trace at ``theta``, with placeholders for any noise that is not overridden."""
        free = self.layout.unravel(theta)

        def choose(site: Site) -> Any:
            if (value := override(site)) is not None or not site["free"]:
                return value
            if site["name"] in free:
                return sites.constrained(site, free[site["name"]])
            return sites.placeholder(site) if site["type"] == "sample" else None

        return self.call.run(inputs, choose)

    @property
    def template(self) -> Template:  # type: ignore[override]
        return self.call.template

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.layout.sites().tolist()))

    def conditionals(self, theta: jax.Array, inputs: Inputs) -> list[Conditional]:
        trace = self.run(theta, inputs)
        return [
            laws.conditional(lambda override: self.run(theta, inputs, override), trace, group)
            for group in self.groups
        ]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        trace = self.run(theta, inputs)
        return {name: trace[name]["value"] for name in self.names}

    def unconstrain(self, params: Params, theta: jax.Array, inputs: Inputs) -> jax.Array:
        trace = self.run(theta, inputs, lambda site: params.get(site["name"]))
        given = {name: sites.unconstrained(trace[name], value) for name, value in params.items()}
        return ravel(self.layout.unravel(theta) | given)

    def log_jacobian(self, theta: jax.Array, inputs: Inputs) -> jax.Array:
        """Of `constrain`: what turns a density on the constrained scale into one on theta."""
        trace, total = self.run(theta, inputs), jnp.zeros(())
        for name, value in self.layout.unravel(theta).items():
            transform = biject_to(sites.support_of(trace[name]))
            for leaf in jax.tree.leaves(value):
                total += jnp.sum(transform.log_abs_det_jacobian(leaf, transform(leaf)))
        return total

    def log_prior(self, theta: jax.Array, inputs: Inputs) -> jax.Array:
        trace = self.run(theta, inputs)
        total = jnp.zeros(())
        for site in (trace[name] for name in self.priors):
            scale = 1 if site["scale"] is None else site["scale"]
            total += jnp.sum(scale * site["fn"].log_prob(site["value"]))
        return total
