"""A NumPyro model as a `Program`."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from ..._base.types import Arguments, Array, Inputs, Params
from ..._core.data import Block, Data
from ..._core.predictors import Eta
from ..._core.program import Conditional, Layout, Program, Response, ravel
from ..._jax.devices import fetch
from ..._jax.fingerprint import abstract
from ..._jax.staging import staged
from ..arguments import Form, Template
from . import indices, innovations, latents, means, sites
from .call import Call, in_some_form, read
from .contents import fingerprint_of
from .families import TracedFamily
from .laws import Group
from .sites import Site, Trace


def forward(
    model: Callable[..., Any],
    arguments: Arguments,
    params: Params,
    names: Collection[str],
    key: jax.Array,
    pooled: Collection[str] = (),
) -> Trace:
    """Run a model at given parameters, drawing its noise and the observed sites ``names`` anew.

    Where a ``pooled`` site has more groups than are given, the new ones are drawn too.
    """
    key, other = jax.random.split(sites.as_key(key))
    count = itertools.count()

    def choose(site: Site) -> Any:
        if site["name"] in names and sites.is_observed(site):
            fn, shape = site["fn"], np.shape(site["value"])
            batch = np.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
            return fn.expand(batch).sample(jax.random.fold_in(other, next(count)))
        given = params.get(site["name"])
        if given is None or site["name"] not in pooled:
            return given
        return sites.extended(site, given, jax.random.fold_in(other, next(count)))

    return sites.run(model, arguments, choose, key)


def _log_density(site: Site) -> jax.Array:
    scale = 1 if site["scale"] is None else site["scale"]
    return jnp.sum(scale * site["fn"].log_prob(site["value"]))


@dataclass(frozen=True, kw_only=True)
class TracedProgram(Program):
    call: Call
    layout: Layout
    bounded: frozenset[str]
    hyper: frozenset[str]
    groups: tuple[Group, ...]
    priors: tuple[str, ...]  #: the sites whose log-densities make up the prior
    derived: tuple[str, ...]  #: the deterministic sites that the parameters alone determine
    derived_from_noise: tuple[str, ...]  #: those that the noise determines with them
    #: Noise, the missing part under ``obs_mask``, and all that follows from them but the responses.
    unsampled: frozenset[str]
    responses: tuple[Response, ...] = ()
    families: tuple[TracedFamily, ...] = ()
    has_prior: bool = False
    effects: tuple[str, ...] = ()
    gauges: frozenset[str] = frozenset()
    decayed: frozenset[str] = frozenset()
    pooled: frozenset[str] = frozenset()
    sampled: frozenset[str] = frozenset()
    standard: frozenset[str] = frozenset()  #: the sites for which theta holds innovations

    def standardised(self) -> "TracedProgram":
        priors = tuple(name for name in self.priors if name not in self.effects)
        return replace(
            self,
            standard=frozenset(self.effects),
            priors=priors,
            has_prior=bool(priors or self.decayed),
            bounded=self.bounded - set(self.effects),
            hyper=frozenset(),
        )

    def with_weight_decay(self) -> "TracedProgram":
        """A network is a ``param`` site that holds more than one matrix."""
        values = self.layout.unravel(np.zeros(self.layout.size))
        networks = frozenset(
            name
            for name, value in values.items()
            if sum(leaf.ndim > 1 for leaf in jax.tree.leaves(value)) > 1
        )
        networks -= self.sampled | self.bounded
        return replace(self, decayed=networks, has_prior=self.has_prior or bool(networks))

    def run(
        self, theta: Array, inputs: Inputs, override: Callable[[Site], Any] = lambda site: None
    ) -> Trace:
        """The trace at ``theta``, with placeholders for any noise that is not overridden."""
        free = self.layout.unravel(theta)

        def choose(site: Site) -> Any:
            if (value := override(site)) is not None or not site["free"]:
                return value
            if site["name"] in self.standard:
                return innovations.from_innovations(site["fn"], free[site["name"]])
            if site["name"] in free:
                return sites.constrained(site, free[site["name"]])
            return sites.placeholder(site) if site["type"] == "sample" else None

        return self.call.run(inputs, choose)

    @property
    def observed_sites(self) -> list[str]:
        return [name for group in self.groups for name in group.sites]

    @property
    def public_names(self) -> dict[str, str]:
        """``obs_mask`` renames a site; the user knows it by the name they gave it."""
        known = [name for response in self.responses for name in response.sites]
        return dict(zip(self.observed_sites, known, strict=True))

    @property
    def reads_matrices(self) -> bool:
        return self.call.template.form != "raw"

    @property
    def factorises(self) -> bool:
        return self.call.factorises

    @property
    def has_a_loop(self) -> bool:
        return self.call.loops

    @property
    def noise(self) -> set[str]:
        return {name for group in self.groups for name in group.noise}

    @property
    def names(self) -> list[str]:
        return self.layout.names

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        trace = self.run(theta, inputs)
        return [
            latents.conditional(lambda override: self.run(theta, inputs, override), trace, group)
            for group in self.groups
        ]

    def predictors(self, theta: Array, inputs: Inputs) -> list[Eta]:
        trace = self.run(theta, inputs)
        return [
            family.predictors(*sites.observed(trace[name])[:2])
            for family, name in zip(self.families, self.observed_sites, strict=True)
        ]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        trace = self.run(theta, inputs)
        return {name: trace[name]["value"] for name in self.names}

    def unconstrain(self, params: Params, theta: Array, inputs: Inputs) -> jax.Array:
        trace = self.run(theta, inputs, lambda site: params.get(site["name"]))
        given = {
            name: innovations.to_innovations(trace[name]["fn"], value)
            if name in self.standard
            else sites.unconstrained(trace[name], value)
            for name, value in params.items()
        }
        return ravel(self.layout.unravel(theta) | given)

    def as_written(self, theta: Array, inputs: Inputs) -> Array:
        if not self.standard:
            return theta
        plain = replace(self, standard=frozenset())
        moved = plain.unconstrain(self.constrain(theta, inputs), theta, inputs)
        return jnp.where(self.among(self.effects), moved, theta)

    def log_jacobian(self, theta: Array, inputs: Inputs) -> jax.Array:
        trace, total = self.run(theta, inputs), jnp.zeros(())
        for name, value in self.layout.unravel(theta).items():
            transform = biject_to(sites.support_of(trace[name]))
            for leaf in jax.tree.leaves(value):
                total += jnp.sum(transform.log_abs_det_jacobian(leaf, transform(leaf)))
        return total

    def log_prior(self, theta: Array, inputs: Inputs) -> jax.Array:
        return self.prior_of(self.run(theta, inputs), theta)

    def prior_of(self, trace: Trace, theta: Array) -> jax.Array:
        total = -jnp.asarray(self.weight_decay(theta)[0]) if self.decayed else jnp.zeros(())
        return sum((_log_density(trace[name]) for name in self.priors), total)

    @property
    def own_priors(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in set(self.priors) - self.pooled)

    def log_priors(self, theta: Array, inputs: Inputs) -> Params:
        trace = self.run(theta, inputs) if self.own_priors else {}
        return {name: _log_density(trace[name]) for name in self.own_priors}

    def deterministic(self, theta: Array, inputs: Inputs) -> Params:
        trace = self.run(theta, inputs)
        return {name: trace[name]["value"] for name in self.derived}

    def draw_latents(self, theta: Array, block: Block, key: jax.Array) -> Params:
        drawn: Params = {}
        laws: list[Any] = self.conditionals(theta, block.inputs)
        for t, (group, y) in enumerate(zip(self.groups, block.y, strict=True)):
            if group.integration:
                trusted, own = block.weights[: len(y), t] > 0, jax.random.fold_in(key, t)
                drawn[group.noise[0]] = laws[t].draw_latent(y, trusted, own)
        if not drawn or drawn.keys() != self.noise:
            return drawn
        trace = self.run(theta, block.inputs, lambda site: drawn.get(site["name"]))
        return drawn | {name: trace[name]["value"] for name in self.derived_from_noise}

    def with_arguments(self, arguments: Arguments, params: Params) -> tuple[Program, Inputs]:
        def attempt(arguments: Arguments, form: Form) -> tuple[TracedProgram, Inputs]:
            template, inputs = Template.split(arguments, form)
            program = replace(self, call=Call(self.call.model, template))

            def run(params: Params, inputs: Inputs, key: jax.Array) -> tuple[Trace, Params]:
                given = forward(
                    self.call.model, template.join(inputs), params, (), key, self.pooled
                )
                return given, program.simulate(params, inputs, key)

            code = fingerprint_of(run, params, abstract(inputs), jax.random.key(0))
            return replace(program, call=replace(program.call, fingerprint=code)), inputs

        def outputs(arguments: Arguments) -> Params:
            program, inputs = in_some_form(partial(attempt, arguments), self.call.template.form)
            values = jax.tree.map(jnp.asarray, params)
            return staged(lambda: program.simulate(values, inputs, jax.random.key(0)))

        program, inputs = in_some_form(partial(attempt, arguments), self.call.template.form)
        if program.call.gathers:
            indices.check_range(program.call, params, inputs, self.pooled)
            indices.warn_of_missing_codes(outputs, arguments)
        return program, inputs

    def _responses(self, trace: Trace) -> dict[str, Site]:
        found = {known: trace.get(n, trace.get(known)) for n, known in self.public_names.items()}
        if missing := [name for name, site in found.items() if site is None]:
            raise ValueError(f"With these arguments the model has no site '{missing[0]}'.")
        return {name: site for name, site in found.items() if site}

    def simulate(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        names = self.observed_sites
        arguments = self.call.template.join(inputs)
        trace = forward(self.call.model, arguments, params, names, key, self.pooled)
        return {name: site["value"] for name, site in self._responses(trace).items()}

    def recorded(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        """As under `Predictive`, the observations that are given stay as they are."""
        arguments = self.call.template.join(inputs)
        trace = forward(self.call.model, arguments, params, (), key, self.pooled)
        return {n: site["value"] for n, site in trace.items() if site["type"] == "deterministic"}

    def means(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        """A response that is given stays as it is for those that depend on it."""
        arguments, (key, other) = self.call.template.join(inputs), jax.random.split(key)

        def run(given: Params) -> Trace:
            return forward(self.call.model, arguments, params | given, (), key, self.pooled)

        def pick(name: str, trace: Trace) -> Site:
            return self._responses(trace)[self.public_names[name]]

        return {
            self.public_names[name]: means.over_noise(run, partial(pick, name), group, other)
            for group in self.groups
            for name in group.sites
        }

    def observations(self, theta: Array, data: Data) -> tuple[Params, dict[str, list]]:
        observed, dims = {}, dict[str, list]()
        for name, site in self.run(theta, fetch(data.given or data.inputs)).items():
            if site["type"] not in ("sample", "deterministic"):
                continue
            shape = getattr(site["value"], "shape", ())
            end = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
            names: list[str | None] = [None] * len(shape)
            for frame in site["cond_indep_stack"]:
                if 0 <= end + frame.dim and shape[end + frame.dim] == frame.size:
                    names[end + frame.dim] = frame.name
            if name in self.observed_sites:
                name = self.public_names[name]
                observed[name] = fetch(site["value"])
            dims.setdefault(name, names)
        return observed, dims

    def is_current(self) -> bool:
        return read(self.call, self.call.shapes)[0].text == self.call.fingerprint.text
