"""The `Conditional` laws that a traced model gives rise to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ..._base.types import Array
from ..._core.program import (
    DENSITY_DRAWS,
    LABEL_SPREAD,
    SPREAD_DRAWS,
    SPREAD_NODES,
    Conditional,
    Measure,
    Rule,
    spread_of,
)
from ..._families.base import ClosedForm
from ..._families.closed import Bernoulli
from ..._jax.jaxprs import shapes_of
from ..._jax.keys import seeded_key
from ...distributions import Heckman
from . import closed_forms, rules, sites
from .sites import Site, Trace

CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
#: Laws against a bound whose own scale is their natural one, since no shape piles their mass there.
_WITHOUT_A_SPIKE = (
    *(dist.Exponential, dist.HalfNormal, dist.HalfCauchy, dist.FoldedDistribution),
    *(dist.Gompertz, dist.Poisson),
)
#: The largest spread on the circle. It is small, so a wider kernel would see no outlier.
_WIDEST_ANGLE = 0.4


def _in_rows(values: jax.Array, n: int) -> jax.Array:
    return values.reshape(n, -1)


@dataclass
class Family(Conditional):
    """An observed site whose distribution is known once the parameters are."""

    law: Any
    shape: tuple[int, ...]
    has_rule: bool = field(default=True, kw_only=True)

    @staticmethod
    def of(site: Site, *, has_rule: bool = True) -> "Family":
        return Family.on_rows(*sites.observed(site)[:2], has_rule=has_rule)

    @staticmethod
    def on_rows(law: Any, shape: tuple[int, ...], *, has_rule: bool = True) -> "Family":
        if isinstance(law, CENSORED):
            upper = isinstance(law, dist.RightCensoredDistribution)
            flags = jnp.broadcast_to(law.censored, shape).ravel()
            return Censored(rules.bare(law.base_dist), shape, law, flags, upper, has_rule=has_rule)
        return Family(law, shape, has_rule=has_rule)

    def value(self, y: Array) -> Array:
        value = y.reshape(self.shape + self.law.event_shape)
        return value.astype(int) if isinstance(sites.strip(self.law)[0], rules.LABELS) else value

    def contains(self, y: Array) -> jax.Array:
        value = y.reshape(self.shape + self.law.event_shape)
        inside = self.law.support(value)
        if isinstance(self.law, rules.INFLATED):
            inside |= value == 0
        if self.law.support is constraints.circular:  # Any angle will do.
            inside = jnp.isfinite(value)
        return jnp.broadcast_to(inside, self.shape).ravel()

    def sample(self, key: jax.Array) -> jax.Array:
        draw = self.law.expand(self.shape).sample(key)
        return _in_rows(draw, int(np.prod(self.shape))).astype(float)

    @sites.unvalidated
    def log_prob(self, y: Array) -> jax.Array:
        return jnp.broadcast_to(self.law.log_prob(self.value(y)), self.shape).ravel()

    @sites.unvalidated
    def cdf(self, y: Array) -> jax.Array:
        law = rules.bare(self.law)
        if not rules.is_plain(law) or isinstance(law, rules.INFLATED):
            raise NotImplementedError
        below = self.value(y) < getattr(law.support, "lower_bound", -jnp.inf)
        return jnp.where(below, 0, law.cdf(self.value(y))).reshape(-1, 1)

    @sites.unvalidated
    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        if not self.has_rule:
            raise NotImplementedError
        return rules.rule(self.law, self.shape, rules.Grid(num_nodes, key))

    def normals(self) -> Measure:
        return rules.normals(self.law, self.shape)

    def closed_form(self) -> ClosedForm | None:
        if (found := closed_forms.closed_form(rules.bare(self.law))) is None:
            return None

        def by_row(value: jax.Array) -> jax.Array:
            return jnp.broadcast_to(value, self.shape).ravel()

        def once_if_shared(value: jax.Array) -> jax.Array:
            return value.ravel() if value.size == 1 else by_row(value)

        eta = (by_row(found.eta[0]), *map(once_if_shared, found.eta[1:]))
        return type(found)(eta, tuple(map(once_if_shared, found.given)))

    def information(self) -> tuple[Array, Array]:
        if (form := self.closed_form()) is not None:
            entropy, roots = form.information()
            return jnp.broadcast_to(entropy, len(roots)), roots
        entropy, roots = closed_forms.information(rules.bare(self.law))
        return jnp.broadcast_to(entropy, self.shape).ravel(), self._by_row(roots)

    def log_jacobian(self, y: Array) -> Array | float:
        if isinstance(law := rules.bare(self.law), _WITHOUT_A_SPIKE) or law.event_shape:
            return 0.0
        if law.support is constraints.nonnegative_integer:
            return jnp.log1p(y[:, 0])
        if law.support is constraints.unit_interval:
            return jnp.log(y[:, 0]) + jnp.log1p(-y[:, 0])
        return jnp.log(y[:, 0]) if law.support is constraints.positive else 0.0

    def log_moment(self, power: float, num_nodes: int) -> Array:
        if (found := closed_forms.log_moment(rules.bare(self.law), power)) is None:
            return super().log_moment(power, num_nodes)
        return jnp.broadcast_to(found, self.shape).ravel()

    def _by_row(self, vectors: Array) -> jax.Array:
        size = vectors.shape[-1]
        return jnp.broadcast_to(vectors, (*self.shape, size)).reshape(-1, size)

    def probabilities(self) -> Array:
        if isinstance(form := self.closed_form(), Bernoulli):
            return form.probabilities()
        return self._by_row(closed_forms.probabilities(rules.bare(self.law)))

    def class_probabilities(self, y: Array, count: int) -> Array:
        if not isinstance(rules.bare(self.law), Heckman):
            return super().class_probabilities(y, count)
        unselected = jnp.exp(self.log_prob(jnp.zeros(y.shape)))
        return jnp.stack([unselected, 1 - unselected], axis=1)

    def features(self, y: Array) -> Array:
        if self.law.support is constraints.circular:
            return jnp.concatenate([jnp.cos(y), jnp.sin(y)], axis=-1)
        return y

    def spread(self, key: jax.Array) -> tuple[Array, Array]:
        if not works(self.rule, SPREAD_NODES):
            return super().spread(key)
        *_, centre, spread = self.rule(SPREAD_NODES)
        centre = self.features(centre)
        if centre.shape != spread.shape:
            spread = jnp.broadcast_to(jnp.minimum(spread, _WIDEST_ANGLE), centre.shape)
        return jnp.asarray(centre), spread


def works(method: Callable[..., Any], *args: Any) -> bool:
    """Whether a distribution implements all that a method needs of it."""
    try:
        shapes_of(lambda: method(*args))
    except (NotImplementedError, ImportError):
        return False
    return True


@dataclass
class Censored(Family):
    """The law is the uncensored one; a censored observation stands for its tail."""

    censored_law: Any
    flags: jax.Array
    upper: bool

    @sites.unvalidated
    def log_likelihood(self, y: Array) -> tuple[jax.Array, jax.Array]:
        return self.censored_law.log_prob(self.value(y)).ravel(), self.flags

    @sites.unvalidated
    def observation(self, y: Array, num_nodes: int) -> Measure:
        points, weights, _ = rules.tail(
            self.law, self.value(y), self.shape, rules.Grid(num_nodes), upper=self.upper
        )
        points = jnp.where(self.flags[:, None] & jnp.isfinite(points), points, y)
        return Measure(points, jnp.where(self.flags, weights, 1 / num_nodes))

    @sites.unvalidated
    def completion(self, y: Array) -> tuple[Measure, Array]:
        """By the smaller side of the limit, so that the rule errs in proportion to its mass."""
        tail = jnp.exp(self.log_likelihood(y)[0])
        other = self.flags & (tail > 0.5)
        mass = jnp.where(self.flags, jnp.where(other, 1 - tail, tail), 0).reshape(self.shape)
        upper = (other != self.upper).reshape(self.shape)
        points, weights, _ = rules.beyond(self.law, self.value(y), mass, upper)
        factor = jnp.where(other, 1 / jnp.maximum(tail, 0.5), 0)
        return jax.lax.stop_gradient((Measure(points, weights * (1 - factor)), factor))


@dataclass
class Enumerated(Conditional):
    """An observed site with a discrete latent in each row: a mixture over its values."""

    parts: list[Family]
    log_shares: jax.Array  #: (K, n)

    @classmethod
    def of(cls, run: Callable[..., Trace], trace: Trace, group: "Group") -> "Enumerated":
        (name,), (latent,) = group.sites, group.noise
        parts, log_shares = [], []
        for k in range(group.num_values):
            value = jnp.full(jnp.shape(trace[latent]["value"]), k)
            given = run(partial(value_at, latent, value))
            parts.append(Family.of(given[name], has_rule=group.has_rule))
            log_shares.append(sites.strip(given[latent]["fn"])[0].log_prob(value).ravel())
        return cls(parts, jnp.stack(log_shares))

    def sample(self, key: jax.Array) -> jax.Array:
        key, *keys = jax.random.split(key, len(self.parts) + 1)
        draws = jnp.stack([part.sample(k) for part, k in zip(self.parts, keys, strict=True)])
        choice = jax.random.categorical(key, self.log_shares, axis=0)
        return jnp.take_along_axis(draws, choice[None, :, None], axis=0)[0]

    def log_prob(self, y: Array) -> jax.Array:
        terms = jnp.stack([part.log_prob(y) for part in self.parts])
        return jax.nn.logsumexp(self.log_shares + terms, axis=0)

    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        parts = [part.rule(num_nodes, key) for part in self.parts]
        return rules.combine(parts, list(jnp.exp(self.log_shares)))

    def normals(self) -> Measure:
        return rules.mix([part.normals() for part in self.parts], list(jnp.exp(self.log_shares)))

    def spread(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        centres, spreads = zip(*(part.spread(key) for part in self.parts), strict=True)
        shares = jnp.exp(self.log_shares)[..., None]
        return jnp.sum(shares * jnp.stack(centres), 0), jnp.sum(shares * jnp.stack(spreads), 0)


@dataclass(frozen=True)
class Group:
    """Observed sites that form one response, with the per-row noise that they depend on."""

    sites: tuple[str, ...]
    noise: tuple[str, ...] = ()
    #: Sites with no usable score, such as those whose support moves with the parameters.
    by_path: frozenset[str] = frozenset()
    #: The last site, if the score route follows its path instead, which is much less noisy.
    smooth_leaf: str | None = None
    #: ``(site, gate, value)``: the site is seen only where another one takes that value.
    gates: tuple[tuple[str, str, bool], ...] = ()
    num_values: int = 0  #: of its only noise site, if that can be summed out
    #: How its only noise site is integrated out, if that is continuous and can be.
    integration: Literal["affine", "nodes", None] = None
    half_redefined: bool = False  #: the user overrode one of sample and log_prob, and not the other
    has_rule: bool = True  #: false if its quadrature was found to disagree with its sampler


@dataclass
class Simulated(Conditional):
    """Observed sites with per-row noise, drawn jointly by running the model forward."""

    run: Callable[[Callable[[Site], Any]], Trace]
    group: Group
    rows: dict[str, sites.Observed]

    @sites.unvalidated
    def _forward(self, key: jax.Array, fixed: dict[str, Any]) -> tuple[Trace, dict[str, Any]]:
        """The trace with fresh noise, and each of the group's sites' log-density by row."""
        names = self.group.noise + self.group.sites
        keys = dict(zip(names, jax.random.split(key, len(names)), strict=True))

        def choose(site: Site) -> Any:
            name = site["name"]
            if name in fixed or name not in keys:
                return fixed.get(name)
            if name in self.group.noise:
                return site["fn"].sample(keys[name], site["kwargs"]["sample_shape"])
            family = Family.of(site)
            return family.value(family.sample(keys[name])).reshape(jnp.shape(site["value"]))

        trace = self.run(choose)
        n = len(self.rows[self.group.sites[0]].y)
        log_probs = {}
        for name in names:
            terms = sites.strip(trace[name]["fn"])[0].log_prob(trace[name]["value"])
            log_probs[name] = _in_rows(terms, n).sum(axis=1)
        return trace, log_probs

    def _seen(self, values: Mapping[str, Array]) -> dict[str, Array]:
        seen = {name: rows.mask for name, rows in self.rows.items()}
        for name, gate, value in self.group.gates:
            seen[name] = (values[gate][:, 0] != 0) == value
        return seen

    def _vector(self, trace: Trace, *, hide: bool = True) -> jax.Array:
        values = {
            name: _in_rows(trace[name]["value"], len(rows.y)).astype(float)
            for name, rows in self.rows.items()
        }
        seen = self._seen(values)
        columns = [jnp.where(seen[name][:, None] | (not hide), v, 0) for name, v in values.items()]
        return jnp.concatenate(columns, axis=1)

    def sample(self, key: jax.Array) -> jax.Array:
        return self._vector(self._forward(key, {})[0])

    def reweighted(self, key: jax.Array, anchor: Conditional) -> tuple[jax.Array, jax.Array]:
        assert isinstance(anchor, Simulated)
        drawn, before = anchor._forward(key, {})
        paths = self.group.by_path | {self.group.smooth_leaf}
        fixed = {name: drawn[name]["value"] for name in before if name not in paths}
        trace, after = self._forward(key, fixed)
        y = self._vector(trace)
        return y, jnp.broadcast_to(sum(after[name] - before[name] for name in fixed), len(y))

    def log_prob(self, y: Array) -> jax.Array:
        """The marginal log-density by simple Monte Carlo: rough, but enough for a start."""
        ends = np.cumsum([rows.y.shape[1] for rows in self.rows.values()])
        values = dict(zip(self.rows, jnp.split(y, ends[:-1], axis=1), strict=True))
        seen = self._seen(values)
        fixed = {}
        for name, rows in self.rows.items():
            family = Family(rows.law, rows.shape)
            filler = rows.law.support.feasible_like(family.value(values[name])).reshape(len(y), -1)
            fixed[name] = family.value(jnp.where(seen[name][:, None], values[name], filler))

        def given_noise(key: jax.Array) -> jax.Array:
            trace, terms = self._forward(key, fixed)
            total = sum(jnp.where(seen[name], terms[name], 0) for name in self.rows)
            # Discrete noise has no path, so its score carries the gradient.
            scores = sum(terms[z] for z in self.group.noise if trace[z]["fn"].is_discrete)
            return jnp.asarray(total + scores - jax.lax.stop_gradient(scores))

        terms = jax.vmap(given_noise)(jax.random.split(seeded_key(0), DENSITY_DRAWS))
        return jax.nn.logsumexp(terms, axis=0) - np.log(len(terms))

    def spread(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, SPREAD_DRAWS)
        centre, spread = spread_of(
            jax.vmap(lambda key: self._vector(self._forward(key, {})[0], hide=False))(keys)
        )
        labels = np.concatenate(
            [[isinstance(r.law, rules.LABELS)] * r.y.shape[1] for r in self.rows.values()]
        )
        return jnp.where(labels, 0, centre), jnp.where(labels, LABEL_SPREAD, spread)


def value_at(name: str, value: Any, site: Site) -> Any:
    return value if site["name"] == name else None
