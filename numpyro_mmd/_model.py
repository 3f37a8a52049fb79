"""NumPyro models whose likelihood is a calibrated MMD loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from ._arguments import arrays_in, by_name
from ._inference.posterior import Posterior
from ._interface import Params
from ._simulator import Simulator
from ._tracer import sites
from ._tracer.program import TracedProgram
from ._tracer.sites import Site


def observed_sites(model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> list[str]:
    """The sites that the model itself observes when it is given these arguments."""
    found: list[str] = []

    def choose(site: Site) -> Any:
        return sites.placeholder(site) if site["type"] == "sample" and site["free"] else None

    def probe() -> None:
        trace = sites.run(model, (args, kwargs), choose)
        found.extend(name for name, site in trace.items() if sites.is_observed(site))

    jax.eval_shape(probe)
    return found


class _Watch(Messenger):
    """Notes the sample sites once every handler, the caller's included, has had its say."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, Site] = {}

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] in ("sample", "param") and not sites.is_factor(msg):
            self.seen[msg["name"]] = msg

    def refuse_conditioning(self, allowed: Any, arguments: Any) -> None:
        """Observations added from outside would get the ordinary likelihood."""
        rows = {len(array) for array in arrays_in(arguments)} - {1}
        for name, site in self.seen.items():
            if name in allowed or not sites.is_observed(site):
                continue
            if name == list(self.seen)[-1] or rows & set(np.shape(site["value"])[:1]):
                raise ValueError(
                    f"Site '{name}' is conditioned from outside the robust model, which cannot see "
                    "those data. Pass them as an argument with obs=, or condition first: "
                    "robust(numpyro.handlers.condition(model, data))."
                )


class _Silence(_Watch):
    """Takes the responses out of the joint density, and their per-row noise out of sight."""

    def __init__(self, program: TracedProgram) -> None:
        super().__init__()
        self.hidden = {name for group in program.groups for name in group.noise}
        self.hidden |= {name for name in program.unused if name.endswith("_unobserved")}
        self.masked = {name for group in program.groups for name in group.sites}
        self.masked |= set(program.names) - set(program.priors)

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["name"] in self.hidden:
            msg["value"], msg["stop"] = sites.placeholder(msg), True
        elif msg["type"] == "sample" and msg["name"] in self.masked:
            msg["fn"] = msg["fn"].mask(False)


def call_unobserved(model: Callable[..., Any], own: list[str], args: tuple, kwargs: dict) -> Any:
    """Run the model as it is, for prediction."""
    watch = _Watch()
    with watch:
        result = model(*args, **kwargs)
    watch.refuse_conditioning(own, (args, kwargs))
    return result


class _FreshKey(Messenger):
    """Gets a key from a `seed` handler, as SVI has. The fixed key that NUTS offers is no use.

    An autoguide offers that fixed key too, while it looks for its start behind a `block`.
    """

    usable = False

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key":
            self.usable |= msg["kwargs"]["rng_key"] is not None
        self.usable |= msg.get("stop", False)


def _add_loss(posterior: Posterior, params: Params, intact: Any = True) -> None:
    space = posterior.solution.target.space
    fresh, key = _FreshKey(), None
    if not posterior.deterministic:
        with fresh:
            key = numpyro.prng_key()
            numpyro.get_mask()  # A block stops this message, and lets the one above through.
        if key is None or not fresh.usable:
            raise posterior.refusal()
    theta = space.program.unconstrain(params, jnp.asarray(posterior.solution.theta), space.inputs)
    numpyro.factor("_mmd", -posterior.energy(theta, key) * jnp.where(intact, 1, jnp.nan))


def call_robustly(
    posterior: Posterior, model: Callable[..., Any], args: tuple, kwargs: dict, intact: Any = True
) -> Any:
    """Run the model with the MMD loss in place of its likelihood."""
    program = posterior.loss.spec.program
    assert isinstance(program, TracedProgram)
    silence = _Silence(program)
    with silence:
        result = model(*args, **kwargs)
    own = observed_sites(model, args, kwargs)
    silence.refuse_conditioning({*own, *program.names}, (args, kwargs))
    _add_loss(posterior, {name: silence.seen[name]["value"] for name in program.names}, intact)
    return result


def _same_data(fitted: dict[str, Any], given: dict[str, Any]) -> Any:
    """Raise if the data differ. Traced data can be compared only as the model runs."""
    intact: Any = True
    for name in fitted.keys() | given.keys():
        old, new = (arrays_in(arguments.get(name)) for arguments in (fitted, given))
        same = [a.shape for a in old] == [a.shape for a in new]
        for a, b in zip(old, new, strict=True) if same else ():
            if isinstance(b, jax.core.Tracer):
                intact &= jnp.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True)
            else:
                same &= np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True)
        if not same:
            raise ValueError(
                f"fit.model is calibrated to the data of its fit, but '{name}' differs from them. "
                "Fit the new data, or use @robust, which calibrates to each data set."
            )
    return intact


def calibrated_model(
    posterior: Posterior, source: Callable[..., Any] | Simulator, args: tuple, kwargs: dict
) -> Callable[..., Any]:
    """The model behind `Fit.model`."""
    if isinstance(source, Simulator):

        def simulator_model(X: Any, y: Any) -> None:
            fitted = by_name(simulator_model, args, kwargs)
            params = {
                name: numpyro.param(
                    name, value, constraint=(source.constraints or {}).get(name, constraints.real)
                )
                for name, value in start.items()
            }
            _add_loss(posterior, params, _same_data(fitted, {"X": X, "y": y}))

        space = posterior.solution.target.space
        start = space.layout.unravel(space.constrained(posterior.solution.theta))
        return simulator_model

    responses = {site for r in posterior.loss.spec.program.responses for site in r.sites}

    def model(*new_args: Any, **new_kwargs: Any) -> Any:
        own = observed_sites(source, new_args, new_kwargs)
        if numpyro.get_mask() is False or not responses & set(own):
            return call_unobserved(source, own, new_args, new_kwargs)
        intact = _same_data(by_name(source, args, kwargs), by_name(source, new_args, new_kwargs))
        return call_robustly(posterior, source, new_args, new_kwargs, intact)

    return model
