"""The tracer: an unchanged NumPyro model becomes a simulator."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers

from ..._base.types import Params
from ..._jax.devices import fetch
from ..._jax.precision import precise
from ..simulator import Simulator
from . import latents, sites
from .binding import bind
from .program import forward


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedSimulator(Simulator):
    """Keeps the model, so that fits have its priors and its exact expectations."""

    conditioned: Callable[..., Any]
    marginalize: Collection[str] | None


def to_simulator(
    model: Callable[..., Any],
    /,
    *args: Any,
    marginalize: Collection[str] | None = None,
    **kwargs: Any,
) -> tuple[Simulator, Any, Any]:
    """Extract a NumPyro model's conditional sampler and log-density.

    Args:
        model: A NumPyro model, followed by its arguments, the observations among them.
        marginalize: The latent sites to simulate per row, as in `MMD`.

    Returns:
        ``(simulator, X, y)``, ready for ``MMD(simulator).run(rng_key, X, y)``. ``X`` is the pair
        ``(args, kwargs)``. With several observed sites, ``y`` and the draws are dicts by site.
        ``log_prob`` is None if per-row noise leaves no exact density; otherwise it gives one value
        per row, in a dict if there are several observed sites.
    """
    with precise():
        program, data = bind(model, (args, kwargs), marginalize)
        trace = program.run(data.guess, data.inputs)
        init_params = fetch(program.constrain(data.guess, data.inputs))
    names = program.observed_sites

    def pack(values: dict[str, Any]) -> Any:
        return values if len(names) > 1 else values[names[0]]

    def unpack(y: Any) -> dict[str, Any]:
        return y if len(names) > 1 else {names[0]: y}

    def conditioned(X: Any, y: Any) -> None:
        handlers.condition(model, data={} if y is None else unpack(y))(*X[0], **X[1])

    def sample(rng_key: jax.Array, params: Params, X: Any) -> Any:
        drawn = forward(model, program.call.template.prepared(X), params, names, rng_key)
        return pack({name: drawn[name]["value"] for name in names})

    def log_prob(params: Params, X: Any, y: Any) -> Any:
        def run(override: Callable[[sites.Site], Any]) -> sites.Trace:
            def choose(site: sites.Site) -> Any:
                value = override(site)
                return params.get(site["name"]) if value is None else value

            return sites.run(conditioned, program.call.template.prepared(((X, y), {})), choose)

        given = run(lambda site: None)
        values = {}
        for name, group in zip(names, program.groups, strict=True):
            rows = sites.observed(given[name])
            terms = latents.conditional(run, given, group).log_likelihood(rows.y)[0]
            values[name] = jnp.where(rows.mask, terms, 0).reshape(rows.shape)
        return pack(values)

    simulator = TracedSimulator(
        sample=sample,
        log_prob=None if any(g.noise and not g.num_values for g in program.groups) else log_prob,
        init_params=init_params,
        constraints={name: sites.support_of(trace[name]) for name in program.bounded},
        conditioned=conditioned,
        marginalize=marginalize,
    )
    return simulator, (args, kwargs), pack({name: fetch(trace[name]["value"]) for name in names})
