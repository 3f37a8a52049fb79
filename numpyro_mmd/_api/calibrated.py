"""NumPyro models whose likelihood is a calibrated MMD loss."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from .._base.errors import warn
from .._base.types import Arguments, Params
from .._inference.posterior import Posterior
from .._jax.fingerprint import digest
from .._jax.internals import is_traced, outside_any_trace
from .._jax.jaxprs import shapes_of
from .._jax.keys import as_key
from .._jax.numpyro_internals import is_marked, mark_for_joint_density
from .._kernels.kernels import keyed, unit_kernel
from .._model.arguments import arrays_in, as_arrays, by_name, with_defaults
from .._model.simulator import Simulator, supports_of
from .._model.tracer import sites
from .._model.tracer.call import call_of
from .._model.tracer.program import TracedProgram
from .._model.tracer.sites import Site
from .._record import FitRecord
from .new_data import with_cleaned_past

#: The caller's copy of the data may have been rounded to single precision.
_SAME = 1e-5

_MISLEADING = (
    "This log-likelihood is the ordinary one, and the outliers dominate it. So az.loo, az.waic and "
    "az.compare favour whichever model is vaguest. Rank robust fits with numpyro_mmd.compare."
)


def observed_sites(model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> list[str]:
    """The sites that the model itself observes when it is given these arguments."""
    found: list[str] = []

    def choose(site: Site) -> Any:
        return sites.placeholder(site) if site["type"] == "sample" and site["free"] else None

    def probe() -> None:
        trace = sites.run(model, (args, kwargs), choose)
        found.extend(name for name, site in trace.items() if sites.is_observed(site))

    shapes_of(probe)
    return found


class _Watch(Messenger):
    """Notes the sites, to be read once every handler, the caller's included, has had its say."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, Site] = {}

    def process_message(self, msg: Site) -> None:
        # An outer handler may yet rename the site, or make it deterministic.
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


class _Response(Distribution):
    """A response's law, whose term in the joint density is ``term()`` and not its likelihood.

    NumPyro forms a joint density from ``log_prob(value, intermediates)`` wherever a site has
    intermediates. `log_likelihood`, and so ArviZ, ask for ``log_prob(value)``, and get the law's.
    """

    def __init__(self, law: Distribution, *, has_density: bool) -> None:
        self.law, self.has_density = law, has_density
        self.misleads = False
        self.term: Callable[[], Any] = lambda: 0.0
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.law.support

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        rows = np.shape(value)[: np.ndim(value) - self.event_dim]
        zeros = jnp.zeros(np.broadcast_shapes(self.batch_shape, rows))
        if intermediates:
            return zeros.at[(0,) * zeros.ndim].set(self.term())
        if self.misleads and self.has_density:
            warn(_MISLEADING)
        return self.law.log_prob(value) if self.has_density else zeros + jnp.nan


class _Silence(_Watch):
    """Takes the likelihood out of the joint density, and hides the per-row noise."""

    def __init__(self, program: TracedProgram) -> None:
        super().__init__()
        self.hidden = program.unsampled
        self.masked = set(program.names) - set(program.priors)
        self.has_density = {name: not g.noise for g in program.groups for name in g.sites}
        self.responses: dict[str, _Response] = {}

    def process_message(self, msg: Site) -> None:
        super().process_message(msg)
        if msg["type"] == "sample" and msg["name"] in self.hidden:
            msg["stop"] = True
            if msg["value"] is None:
                msg["value"] = sites.placeholder(msg)
        elif msg["type"] == "sample" and msg["name"] in self.masked:
            msg["fn"] = msg["fn"].mask(False)
        elif msg["type"] == "sample" and (name := msg["name"]) in self.has_density:
            law = self.responses[name] = _Response(msg["fn"], has_density=self.has_density[name])
            # The loss already holds the model's own scale.
            msg.update(fn=law, scale=None)
            mark_for_joint_density(msg)
        elif msg["type"] == "deterministic" and msg["name"] in self.hidden:
            msg["stop"] = True

    def refuse_wrapping(self) -> None:
        """A law that is wrapped from outside would lose its intermediates, and so the loss."""
        for name, law in self.responses.items():
            if self.seen[name]["fn"] is not law or not is_marked(self.seen[name]):
                raise ValueError(
                    f"A handler outside the robust model masks or changes site '{name}', which "
                    "the calibration cannot see. Apply it first: robust(handler(model))."
                )


def call_unobserved(model: Callable[..., Any], own: list[str], args: tuple, kwargs: dict) -> Any:
    """Run the model as it is, for prediction."""
    watch = _Watch()
    with watch:
        result = model(*args, **kwargs)
    watch.refuse_conditioning(own, (args, kwargs))
    return result


class _Outside(Messenger):
    """Notes whether a handler around the model is a `block`, or a `seed` that gave a key."""

    blocked = seeded = False

    def postprocess_message(self, msg: Site) -> None:
        self.seeded |= msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is not None
        self.blocked |= msg.get("stop", False)


def _is_blocked() -> bool:
    """As it is while an autoguide looks for its start."""
    outside = _Outside()
    with outside:
        numpyro.get_mask()
    return outside.blocked


def _fresh_key() -> jax.Array | None:
    """A key from a `seed` handler, as SVI has. The fixed key that NUTS offers is no use.

    It does for an autoguide's start, though.
    """
    outside = _Outside()
    with outside:
        key = numpyro.prng_key()
    return as_key(key) if key is not None and (outside.seeded or _is_blocked()) else None


def _theta(posterior: Posterior, params: Params) -> jax.Array:
    space = posterior.fitted.problem.space
    fitted = jnp.asarray(posterior.fitted.estimate.theta.view())  # See `precision` for the view.
    return space.program.unconstrain(params, fitted, space.inputs)


def _log_term(posterior: Posterior, params: Params, intact: Any) -> Callable[[], jax.Array]:
    """What replaces the log-likelihood. It is computed only if a density is asked for."""
    key = None if posterior.deterministic else _fresh_key()

    def term() -> jax.Array:
        if key is None and not posterior.deterministic:
            raise posterior.refusal()
        return -posterior.energy(_theta(posterior, params), key) * jnp.where(intact, 1, jnp.nan)

    return term


def call_robustly(
    posterior: Posterior,
    model: Callable[..., Any],
    own: list[str],
    args: tuple,
    kwargs: dict,
    intact: Any = True,
) -> Any:
    """Run the model with the MMD loss in place of its likelihood."""
    program = posterior.fitted.problem.space.program
    assert isinstance(program, TracedProgram)
    silence = _Silence(program)
    with silence:
        result = model(*args, **kwargs)
    silence.refuse_conditioning({*own, *program.names}, (args, kwargs))
    silence.refuse_wrapping()
    params = {name: silence.seen[name]["value"] for name in program.names}
    first = next(iter(silence.responses.values()))
    first.term, first.misleads = _log_term(posterior, params, intact), posterior.outliers_dominate
    # A guide that saw the latents would tie its draws to these rows.
    if any(group.integration for group in program.groups) and not _is_blocked():
        for name, value in posterior.latents(_theta(posterior, params)).items():
            numpyro.deterministic(name, value)
    return result


def code_of(model: Callable[..., Any], arguments: Arguments) -> str:
    """A hash of what a model computes, and of its arguments.

    It is taken in the caller's precision, since a sampler may be tracing the same model.
    """
    with outside_any_trace():
        leaves, tree = jax.tree.flatten(as_arrays(arguments))
        return digest(call_of(model, arguments).call.fingerprint.text, tree, *leaves)


def _same(old: Any, new: Any) -> Any:
    """Whether two leaves of the arguments agree: a traced truth value, if one is traced."""
    numeric = [isinstance(v, numbers.Number | np.ndarray | jax.Array) for v in (old, new)]
    if not all(numeric) or np.asarray(old).dtype.kind not in "biuf":
        return old is new or callable(old) or np.array_equal(old, new)
    if np.shape(old) != np.shape(new):
        return False
    library: Any = jnp if is_traced(new) else np
    return library.allclose(old, new, rtol=_SAME, atol=0, equal_nan=True)


def _same_data(fitted: dict[str, Any], given: dict[str, Any]) -> Any:
    """Raise if the arguments differ. Traced ones can be compared only as the model runs."""
    intact: Any = True
    for name in fitted.keys() | given.keys():
        old, new = (jax.tree.leaves(as_arrays(each.get(name))) for each in (fitted, given))
        for same in map(_same, old, new) if len(old) == len(new) else [False]:
            if is_traced(same):
                intact &= same
            elif not same:
                raise ValueError(
                    f"fit.model is calibrated to the data of its fit, but '{name}' differs from "
                    "them. Fit the new data, or use @robust, which calibrates to each data set."
                )
    return intact


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedModel:
    """The model behind `Fit.model`."""

    record: FitRecord

    @cached_property
    def _verified(self) -> set[str]:
        """The hashes at which the model, its data and its kernel were found to be as fitted."""
        return set()

    def __reduce__(self) -> tuple:
        return CalibratedModel, (self.record,)

    def _verify(self, model: Callable[..., Any]) -> None:
        """`FitRecord.live` works in double precision, so a sampler's trace must not repeat it."""
        record, dims = self.record, [y.shape[1] for y in self.record.fitted.problem.data.y]
        kernel = keyed(unit_kernel(record.options.kernel), dims).key
        code = digest(code_of(model, record.arguments), getattr(kernel, "text", None))
        if code not in self._verified:
            with record.live():
                self._verified.add(code)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        record, model = self.record, self.record.source.model
        if isinstance(model, Simulator):
            return self._from_simulator(model, record.source.named((args, kwargs)))
        own, program = observed_sites(model, args, kwargs), record.fitted.problem.space.program
        assert isinstance(program, TracedProgram)
        responses = {site for group in program.groups for site in group.sites}
        if numpyro.get_mask() is False or not responses & set(own):
            return call_unobserved(model, own, *with_cleaned_past(record, (args, kwargs)))
        self._verify(model)
        fitted = with_defaults(model, record.named_arguments())
        intact = _same_data(fitted, with_defaults(model, by_name(model, args, kwargs)))
        return call_robustly(record.posterior, model, own, args, kwargs, intact)

    def _from_simulator(self, simulator: Simulator, given: dict[str, Any]) -> None:
        record, supports = self.record, supports_of(simulator)
        priors = (simulator.priors or {}) if record.source.use_priors else {}
        start = record.fitted.problem.space.layout.unravel(record.estimate.values)
        params = {
            name: numpyro.sample(
                name,
                priors[name].expand(np.shape(value)[: np.ndim(value) - priors[name].event_dim]),
            )
            if name in priors
            else numpyro.param(name, value, constraint=supports.get(name, constraints.real))
            for name, value in start.items()
        }
        intact = _same_data(record.named_arguments(), given)
        numpyro.factor("_mmd", _log_term(record.posterior, params, intact)())
