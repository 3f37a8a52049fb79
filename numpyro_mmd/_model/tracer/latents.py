"""Laws with one continuous latent in each row, integrated out in closed form or by quadrature."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.lax import stop_gradient

from ..._base.types import Array
from ..._core.program import TINY, Conditional, Measure, Rule
from ..._jax.sums import total
from ...distributions import Heckman
from . import innovations, laws, rules, sites
from .dependence import Dependence, dependence
from .laws import Family, Group, Simulated
from .sites import Site, Trace

Run = Callable[[Callable[[Site], Any]], Trace]

#: Fixed nodes for a density. Its error is below 0.1% while sd(z | y) >= sd(z) / 10.
_DENSITY_NODES = 64
#: A Normal latent gets adaptive quadrature instead: at most _MOST_ZOOMS grids of _ZOOM_NODES nodes
#: locate z | y, and a grid of _LAST_NODES nodes integrates over it.
_MOST_ZOOMS, _ZOOM_NODES, _LAST_NODES = 10, 14, 28
#: Each grid covers E(z | y) ± _HALF_WIDTH_SD * sd(z | y).
_HALF_WIDTH_SD = 6.0
#: The search has converged when the ratio of two successive widths lies in this range.
_CONVERGED_RATIO = (0.8, 1.25)
#: Nodes for what is smooth in the latent: moments, and kernel expectations.
_SMOOTH_NODES = 20


def _given(run: Run, group: Group, z: Array) -> list[Any]:
    """The observed sites' laws at a value of the latent."""
    trace = run(partial(laws.value_at, group.noise[0], z))
    return [Family.of(trace[name]) for name in group.sites]


def integration(run: Run, trace: Trace, group: Group) -> Literal["affine", "nodes", None]:
    """How a group's noise can be integrated out, if it can."""
    rows = [sites.observed(trace[name]) for name in group.sites]
    if len(group.noise) != 1 or any(row.law.event_shape for row in rows):
        return None
    site = trace[group.noise[0]]
    latent, leaves = sites.strip(site["fn"])[0], [rules.bare(row.law) for row in rows]
    if latent.is_discrete or {sites.shape_of(site)} != {row.shape for row in rows}:
        return None
    found = dependence(
        lambda z: [jax.tree.leaves(f.law) for f in _given(run, group, z)], site["value"]
    )
    special = (*rules.MIXTURES, *rules.INFLATED, *laws.CENSORED, Heckman, dist.Delta)
    if max(jax.tree.leaves(found)) == Dependence.JUMPS or any(
        isinstance(f, special) for f in leaves
    ):
        return None
    if all(type(law) is dist.Normal for law in (latent, *leaves)):
        locs, scales = dependence(partial(_normal_parameters, run, group), site["value"])
        if locs <= Dependence.AFFINE and not scales:
            return "affine"
    law = Integrated(run, group, dict(zip(group.sites, rows, strict=True)), site)
    return "nodes" if len(rows) == 1 and laws.works(law.rule, _SMOOTH_NODES) else None


def _normal_parameters(run: Run, group: Group, z: Array) -> tuple[jax.Array, jax.Array]:
    """Locations and scales, (n, sites)."""
    families = _given(run, group, z)
    locs, scales = (
        jnp.stack(
            [
                jnp.broadcast_to(1.0 * getattr(rules.bare(f.law), name), f.shape).ravel()
                for f in families
            ],
            axis=1,
        )
        for name in ("loc", "scale")
    )
    return locs, scales


@dataclass
class Convolved(Conditional):
    """Normal sites whose means are ``loc + slope * z``, for a standard Normal z. All are (n, d)."""

    loc: jax.Array
    slope: jax.Array
    scale: jax.Array
    seen: jax.Array
    latent: Any  #: the Normal that z stands for, with the shape of its site

    @classmethod
    def of(cls, run: Run, trace: Trace, group: Group) -> "Convolved":
        site = trace[group.noise[0]]
        law, shape = sites.strip(site["fn"])[0], sites.shape_of(site)
        centre, spread = (jnp.broadcast_to(1.0 * v, shape) for v in (law.loc, law.scale))
        parameters = partial(_normal_parameters, run, group)
        (loc, scale), (slope, _) = jax.jvp(parameters, (centre,), (spread,))
        seen = jnp.stack([sites.observed(trace[name]).mask for name in group.sites], axis=1)
        return cls(loc, slope, scale, seen | (len(group.sites) == 1), dist.Normal(centre, spread))

    @property
    def _marginal(self) -> Family:
        if self.loc.shape[1] > 1:
            raise NotImplementedError
        law = dist.Normal(self.loc[:, 0], jnp.hypot(self.slope, self.scale)[:, 0])
        return Family(law, self.loc.shape[:1])

    def _conditioned(self, y: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log-density, and the mean and variance of z given y, one coordinate at a time."""
        total, mean, variance = jnp.zeros(len(y)), jnp.zeros(len(y)), jnp.ones(len(y))
        for k in range(y.shape[1]):
            slope, noise = self.slope[:, k] * self.seen[:, k], self.scale[:, k] ** 2
            gap, spread = y[:, k] - self.loc[:, k] - slope * mean, slope**2 * variance + noise
            total -= (
                jnp.where(self.seen[:, k], gap**2 / spread + jnp.log(2 * np.pi * spread), 0) / 2
            )
            mean, variance = mean + variance * slope * gap / spread, variance * noise / spread
        return total, mean, variance

    def sample(self, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, (len(self.loc), 1 + self.loc.shape[1]))
        return (self.loc + self.slope * noise[:, :1] + self.scale * noise[:, 1:]) * self.seen

    def log_prob(self, y: Array) -> jax.Array:
        return self._conditioned(y)[0]

    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        return self._marginal.rule(num_nodes, key)

    def information(self) -> tuple[Array, Array]:
        return self._marginal.information()

    def normals(self) -> Measure:
        if self.loc.shape[1] == 1:
            return self._marginal.normals()
        z, weights = rules.Grid(_SMOOTH_NODES).normal((1,))
        points = (self.loc + self.slope * z[..., None]) * self.seen
        scales = jnp.broadcast_to(self.scale * self.seen, points.shape)
        return Measure(points, jnp.broadcast_to(weights, points.shape[:2]), scales)

    def spread(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.loc, jnp.hypot(self.slope, self.scale)

    def draw_latent(self, y: Array, trusted: Array, key: jax.Array) -> jax.Array:
        """Given y in the ``trusted`` rows, and from its own law in the others."""
        _, mean, variance = self._conditioned(y)
        noise = jax.random.normal(key, mean.shape)
        z = jnp.where(trusted, mean + jnp.sqrt(variance) * noise, noise)
        return self.latent.loc + self.latent.scale * z.reshape(self.latent.loc.shape)


class _Marginal(dist.Distribution):
    """As much of a distribution as a rule asks for."""

    mean, variance, support = None, None, None

    def __init__(self, law: "Integrated", support: Any, mean: Array, variance: Array) -> None:
        self.law, self.support, self.mean, self.variance = law, support, mean, variance
        super().__init__(mean.shape, validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        return self.law.log_prob(value.reshape(-1, 1)).reshape(value.shape)


def _window(log_joint: Callable[[jax.Array], jax.Array], n: int) -> tuple[jax.Array, jax.Array]:
    """The centre and half-width of each row's z | y, on the scale of a standard Normal latent."""

    def zoom(state: tuple) -> tuple:
        count, moving, before, reach = state
        u = before + reach * np.linspace(-1, 1, _ZOOM_NODES)[:, None]
        masses = jax.nn.softmax(jnp.nan_to_num(log_joint(u), nan=-1 / TINY, neginf=-1 / TINY), 0)
        centre = total(masses * u)
        inner = jnp.hypot(_HALF_WIDTH_SD * jnp.sqrt(total(masses * (u - centre) ** 2)), u[1] - u[0])
        ratio = jnp.where(masses[0] + masses[-1] > 0.5, 2, inner / reach)
        # A resolved row stays put, so that its density does not depend on the other rows.
        centre, ratio = jnp.where(moving, centre, before), jnp.where(moving, ratio, 1)
        return (
            count + 1,
            (ratio < _CONVERGED_RATIO[0]) | (ratio > _CONVERGED_RATIO[1]),
            centre,
            reach * ratio,
        )

    first = 0, jnp.ones(n, bool), jnp.zeros(n), jnp.full(n, _HALF_WIDTH_SD, float)
    return jax.lax.while_loop(lambda s: s[1].any() & (s[0] < _MOST_ZOOMS), zoom, first)[2:]


@dataclass
class Integrated(Simulated):
    """One observed site. Where its quadrature is too coarse, it can still be simulated."""

    site: Site  #: of the latent

    def _over_nodes(self, size: int, function: Callable[[Family], Any]) -> tuple[Any, Array, Array]:
        """A function of the site's law at each node, the nodes (size, n), and their weights."""
        law, shape = sites.strip(self.site["fn"])[0], sites.shape_of(self.site)
        points, weights, *_ = sites.unvalidated(rules.rule)(law, shape, rules.Grid(size))
        found = jax.vmap(lambda z: function(_given(self.run, self.group, z.reshape(shape))[0]))(
            points
        )
        return found, points[..., 0], weights / weights.sum(axis=0)

    def _joint(self, y: Array) -> tuple[jax.Array, Array]:
        """The log of each node's term in the density, and the nodes."""
        latent, shape = self.site["fn"], sites.shape_of(self.site)
        if not (innovations.has_innovations(latent) and innovations.is_normal(latent)):
            terms, points, weights = self._over_nodes(_DENSITY_NODES, lambda law: law.log_prob(y))
            return terms + jnp.log(weights + TINY), points

        def at(u: jax.Array) -> tuple[jax.Array, jax.Array]:
            z = innovations.from_innovations(latent, u.reshape(shape))
            return _given(self.run, self.group, z)[0].log_prob(y) - u**2 / 2, z.ravel()

        centre, reach = _window(lambda u: stop_gradient(jax.vmap(at)(u)[0]), len(y))
        nodes, step = np.linspace(-1, 1, _LAST_NODES, retstep=True)
        terms, points = jax.vmap(at)(centre + reach * nodes[:, None])
        return terms + jnp.log(reach * step / np.sqrt(2 * np.pi)), points

    def log_prob(self, y: Array) -> jax.Array:
        return jax.nn.logsumexp(self._joint(y)[0], axis=0)

    @sites.unvalidated
    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        (row,) = self.rows.values()
        if not self.group.has_rule:
            raise NotImplementedError
        if isinstance(rules.bare(row.law), rules.LABELS):
            masses, _, weights = self._over_nodes(_DENSITY_NODES, lambda law: law.rule(0).weights)
            mixed = jnp.sum(masses * weights[:, None], axis=0)
            return Family(row.law, row.shape).rule(0)._replace(weights=mixed)

        def moments(family: Family) -> Any:
            if row.law.is_discrete:
                pair = family.law.mean, family.law.variance
                return [jnp.broadcast_to(v, row.shape).ravel() for v in pair]
            *_, centre, spread = family.rule(_SMOOTH_NODES)  # A variance may be infinite.
            return centre[:, 0], spread[:, 0] ** 2

        (means, variances), _, weights = self._over_nodes(_SMOOTH_NODES, moments)
        mean = jnp.sum(weights * means, axis=0)
        variance = jnp.sum(weights * (variances + (means - mean) ** 2), axis=0)
        law = _Marginal(self, row.law.support, *(v.reshape(row.shape) for v in (mean, variance)))
        return rules.rule(law, row.shape, rules.Grid(num_nodes, key))

    def spread(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not self.group.has_rule:
            return super().spread(key)
        *_, centre, spread = self.rule(laws.SPREAD_NODES)
        return jnp.asarray(centre), jnp.asarray(spread)

    def draw_latent(self, y: Array, trusted: Array, key: jax.Array) -> jax.Array:
        """As `Convolved.draw_latent`, by inverting the distribution function on the nodes."""
        (logits, points), shape = self._joint(y), sites.shape_of(self.site)
        masses, (key, other) = jax.nn.softmax(logits, axis=0), jax.random.split(key)
        levels = jnp.cumsum(masses, axis=0) - masses / 2
        drawn = jax.vmap(jnp.interp, (0, 1, 1))(jax.random.uniform(key, (len(y),)), levels, points)
        own = sites.strip(self.site["fn"])[0].expand(shape).sample(other)
        return jnp.where(trusted.reshape(shape), drawn.reshape(shape), own)


def conditional(run: Run, trace: Trace, group: Group) -> Any:
    """A group's law. ``run`` reruns the model that gave ``trace``, with some values replaced."""
    if group.integration == "affine":
        return Convolved.of(run, trace, group)
    if not group.noise:
        return Family.of(trace[group.sites[0]], has_rule=group.has_rule)
    if group.num_values:
        return laws.Enumerated.of(run, trace, group)
    rows = {name: sites.observed(trace[name]) for name in group.sites}
    if group.integration == "nodes":
        return Integrated(run, group, rows, trace[group.noise[0]])
    return Simulated(run, group, rows)
