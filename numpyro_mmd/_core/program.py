"""All that the engine knows of a model: a `Program` that yields `Conditional` laws."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Arguments, Array, Inputs, Params
from .._jax.backends import constant, namespace
from .._jax.batches import Batches
from .._jax.keys import seeded_key
from .data import Block, Data
from .predictors import Eta, Predictor

#: Φ(1), the level of the quantile that lies one standard deviation above a Normal's mean.
ONE_SIGMA = 0.8413447460685429
#: The draws behind a simulated spread. Each row's then errs by a tenth, before shrinkage.
SPREAD_DRAWS = 128
#: Nodes that place a law's quantiles to about a percent of its spread.
SPREAD_NODES = 32
#: The draws of per-row noise behind an approximate density.
DENSITY_DRAWS = 24
#: Counts have at least this spread, so that the kernel still reaches the neighbouring integers.
COUNT_SPREAD = 0.5
#: Labels have no distances. With this spread, the kernel only asks whether two are equal.
LABEL_SPREAD = 0.05
#: Keeps a ratio of two sums defined when both are 0.
TINY = 1e-30


@dataclass(frozen=True)
class Layout:
    """Where each leaf of a dict of parameters lies in a flat vector."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Params) -> "Layout":
        leaves, tree = jax.tree.flatten(params)
        return cls(tree, tuple(jnp.shape(leaf) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def unravel(self, flat: Array) -> Params:
        """Split the last axis, keeping any leading ones."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        leaves = [
            flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves)

    @property
    def names(self) -> list[str]:
        return list(jax.tree.unflatten(self.tree, [0] * len(self.shapes)))

    def sites(self) -> np.ndarray:
        """The site name of each entry."""
        indices = self.unravel(np.arange(self.size))
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(value)) for value in indices.values()]
        return np.repeat(list(indices), sizes)

    def labels(self) -> list[str]:
        """A name for each entry, such as ``beta[2]``."""
        leaves = jax.tree.leaves_with_path(self.unravel(np.arange(self.size)))
        return [
            jax.tree_util.keystr(path, simple=True, separator=".") + (str(list(i)) if i else "")
            for path, leaf in leaves
            for i in np.ndindex(leaf.shape)
        ]


def as_floats(params: Mapping[str, Any]) -> Params:
    """The user's values as NumPy arrays. A list of numbers is one array, and not a tree."""

    def is_list_of_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    return jax.tree.map(lambda v: np.asarray(v, float), dict(params), is_leaf=is_list_of_numbers)


def ravel(params: Params) -> Any:
    xp = namespace(*(leaves := jax.tree.leaves(params)))
    return xp.concatenate([xp.ravel(leaf).astype(float) for leaf in leaves])


@dataclass(frozen=True, kw_only=True)
class Response:
    """What is known of one response before any parameter has a value."""

    #: ``labels``: binary, categorical or ordinal. ``mixed``: has atoms or several components.
    kind: Literal["continuous", "mixed", "counts", "labels"]
    #: ``approximate`` serves the start alone. ``None`` also if the support moves with theta.
    density: Literal["exact", "approximate", None]
    pathwise: bool  #: differentiating the sampler is unbiased
    score: bool  #: the score estimator is unbiased
    nodes: bool = False  #: `Conditional.rule` works
    normal: bool = False  #: `Conditional.normals` works
    informative: bool = False  #: `Conditional.information` works
    spectral: bool = False  #: `Conditional.closed_form` is a `Spectrum`
    tabular: bool = False  #: `Conditional.probabilities` works
    censored: bool = False
    has_zeros: bool = False  #: extra ones, from a formula
    #: It lies against a bound or a limit, and its score has no jump: the Fisher kernel can serve.
    one_sided: bool = False
    #: The Fisher kernel is its default: it has that in closed form, and no one bandwidth suits it.
    by_scores: bool = False
    #: Its density is itself a quadrature, so where its nodes fail only simulation is left.
    integrated: bool = False
    #: Its last coordinate is a class, and `Conditional.class_probabilities` works.
    has_classes: bool = False
    #: Its randomness passes through user code, so its gradients must be checked numerically.
    opaque: bool = False
    black_box: bool = False  #: it is a `Simulator`'s, and nothing is known of it but its draws
    sites: tuple[str, ...]  #: the observed sites that make it up, as the user knows them

    @property
    def name(self) -> str:
        return "+".join(self.sites)


#: Of the prior on a network's weights. Its tails are so heavy that the data overrule it.
_WEIGHT_SCALE = 3.0


class Measure(NamedTuple):
    """A law for each row: weighted points, or Normal components where ``scales`` is given."""

    points: Array  #: (m, n, d)
    weights: Array  #: (m, n)
    scales: Array | None = None  #: (m, n, d)


class Rule(NamedTuple):
    """A finite sum or quadrature for each row's law."""

    points: Array  #: (m, n, d)
    weights: Array  #: (m, n); their sum differs from 1 by the rule's error
    gaps: Array  #: (m, n, d): the width of the cell a node stands for, or 0 where it is an atom
    centre: Array  #: (n, d)
    spread: Array  #: (n, d)


class Wave(NamedTuple):
    """A characteristic function at some frequencies."""

    log_modulus: Any
    phase: Any  #: about the mean
    #: For each predictor, the slopes of the log of the modulus and of the phase about 0.
    slopes: list[tuple[Any, Any]]


class Spectrum(Protocol):
    """Scalar laws by their characteristic functions."""

    def extent(self) -> tuple[Any, Any, Any]:
        """The mean, the standard deviation, and the length over which the upper tail decays."""

    def characteristic(self, t: Any) -> Wave:
        """At frequencies (..., n)."""


class Conditional(ABC):
    """The law of one response given the covariates, for every row, at fixed parameters.

    Only `sample` is required. The `Response` says which of the other methods work.
    """

    @abstractmethod
    def sample(self, key: jax.Array) -> jax.Array:
        """One draw per row, (n, d)."""

    def key(self, seed: Any) -> Any:
        """The kind of key that `sample` takes."""
        return seeded_key(seed)

    def samples(self, key: jax.Array, count: int) -> Array:
        """(count, n, d)."""
        return jax.vmap(self.sample)(jax.random.split(key, count))

    def log_prob(self, y: Array) -> jax.Array:
        """The log-density (n,) of values (n, d)."""
        raise NotImplementedError

    def cdf(self, y: Array) -> jax.Array:
        """P(Y ≤ y) for scalar values (n, 1)."""
        raise NotImplementedError

    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        """With a key, continuous nodes are shifted at random, which makes the rule unbiased."""
        raise NotImplementedError

    def normals(self) -> Measure:
        raise NotImplementedError

    def tabulated(self) -> list[Measure]:
        """Two independent estimates of the law, which were simulated beforehand."""
        raise NotImplementedError

    def information(self) -> tuple[Array, Array]:
        """The entropy (n,) on the natural scale, and values (n, k) for the information.

        Their Jacobian is a root of it.
        """
        raise NotImplementedError

    def log_jacobian(self, y: Array) -> Array | float:
        """What turns `log_prob` into the log-density of the law's natural scale.

        That is the log of a positive response, and the logit of a share. On its own scale a spike
        makes its smallest values the likeliest, and all the others surprising.
        """
        return 0.0

    def log_moment(self, power: float, num_nodes: int) -> Array:
        """log E p(Y)^power, (n,), for the density p of the natural scale.

        By default it is a quadrature, whose mass it gives at a power of 0.
        """
        points, weights, *_ = constant(self.rule(num_nodes))

        def natural(y: Array) -> jax.Array:
            return self.log_prob(y) + self.log_jacobian(y)

        # A node of weight 0 may have an infinite score, so move it onto the heaviest one.
        usable = (weights > 0) & jnp.isfinite(constant(jax.vmap(natural)(points)))
        weights = jnp.where(usable, weights, 0)
        heaviest = jnp.take_along_axis(points, jnp.argmax(weights, axis=0)[None, :, None], axis=0)
        logs = jax.vmap(natural)(jnp.where(usable[..., None], points, heaviest))
        return jax.nn.logsumexp((1 + power) * logs - constant(logs), axis=0, b=weights)

    def completion(self, y: Array) -> tuple[Measure, Array | float]:
        """Signed weights on points, and a factor: E f(Y) given the row is Σ w f + factor E f."""
        return self.observation(y, 1), 0.0

    def closed_form(self) -> Any:
        """The law as a `ClosedForm`, or None."""
        return None

    def probabilities(self) -> Array:
        """(n, K), of all the labels 0, 1, ..."""
        raise NotImplementedError

    def log_likelihood(self, y: Array) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of each observation, and which of them are censored."""
        return self.log_prob(y), jnp.zeros(len(y), bool)

    def observation(self, y: Array, num_nodes: int) -> Measure:
        """What an observation says of the response: a point, unless it is censored."""
        return Measure(y[None], namespace(y).ones((1, len(y))))

    def class_probabilities(self, y: Array, count: int) -> Array:
        """(n, count), of the classes 0, 1, ... in the last coordinate of values like ``y``."""
        log_probs = jax.vmap(lambda k: self.log_prob(jnp.full(y.shape, k)))(jnp.arange(1.0 * count))
        return jnp.exp(log_probs).T

    def features(self, y: Array) -> Array:
        """The coordinates in which the kernel measures distance."""
        return y

    def reweighted(self, key: jax.Array, anchor: "Conditional") -> tuple[Array, Array]:
        """A draw from ``anchor``, with its log importance ratio under this law."""
        y = anchor.sample(key)
        return y, self.log_prob(y) - anchor.log_prob(y)

    def spread(self, key: jax.Array) -> tuple[Array, Array]:
        """A centre and a scale (n, d) of the features: the mean and sd, for a Normal."""
        return spread_of(self.features(self.samples(key, SPREAD_DRAWS)))


class Family(ABC):
    """A response's law as a function of `Eta`. Equal families share compiled code."""

    @property
    def is_closed(self) -> bool:
        """Whether `on_host` works."""
        return False

    @abstractmethod
    def law(self, eta: Eta) -> Conditional:
        """In compiled code."""

    def on_host(self, eta: Eta) -> Any:
        """A `ClosedForm` under NumPy."""
        raise NotImplementedError


class Laws(Protocol):
    """A `Program` or its families alone, with η for theta and the rest of `Eta` for inputs."""

    @property
    def responses(self) -> tuple[Response, ...]: ...

    def conditionals(self, theta: Any, inputs: Inputs) -> list[Conditional]: ...


def usable_draws(draws: Array) -> tuple[jax.Array, jax.Array]:
    """Draws (m, n, d) with weights (m, n), which are 0 for NaN unless a row has nothing else."""
    failed = jnp.isnan(draws).any(axis=-1)
    failed &= ~failed.all(axis=0)
    return jnp.where(failed[..., None], 0, draws), ~failed / jnp.sum(~failed, axis=0)


def spread_of(draws: Array) -> tuple[jax.Array, jax.Array]:
    """`Conditional.spread` from draws (m, n, d). Quantiles exist however heavy the tails are."""
    levels = jnp.array([1 - ONE_SIGMA, 0.5, ONE_SIGMA])
    halves = draws.reshape(2, -1, *draws.shape[1:])
    low, centre, high = jnp.nanquantile(halves, levels, axis=1)
    spreads = jnp.where(high > low, (high - low) / 2, jnp.nanstd(draws, axis=0))
    whole = ~jnp.any(draws % 1 > 0, axis=(0, 1))
    logs = jnp.log(jnp.where(whole, jnp.maximum(spreads, COUNT_SPREAD), spreads))
    # Shrink the rows together by as much as their differences are Monte Carlo noise.
    known = jnp.isfinite(logs).all(axis=0)
    first, second = logs - (middle := jnp.mean(logs.mean(axis=0), axis=0, where=known))
    signal = jnp.mean(first * second, axis=0, where=known)
    total = jnp.mean((first + second) ** 2 / 4, axis=0, where=known)
    shrunk = middle + jnp.clip(signal / (total + TINY), 0, 1) * (first + second) / 2
    return centre.mean(axis=0), jnp.where(known, jnp.exp(shrunk), spreads.mean(axis=0))


class Program(ABC):
    """A simulator whose data are arguments. Equal programs share compiled code.

    One that can be sliced does not know its number of rows. Minimising a loss takes only
    `conditionals` and `constrain`; the rest serves the user's own requests.
    """

    layout: Layout  #: of theta
    responses: tuple[Response, ...]
    #: Parameters that flatten out towards their limits, as those with a constraint do.
    bounded: frozenset[str]
    hyper: frozenset[str]  #: parameters that only other parameters depend on
    has_prior: bool = False
    #: Vectors that hold the intercept of a log scale, and then its slopes.
    log_scales: frozenset[str] = frozenset()
    #: Sites of group effects that `standardised` can turn into standard Normal innovations.
    effects: tuple[str, ...] = ()
    pooled: frozenset[str] = frozenset()  #: all group effects, whatever their law
    sampled: frozenset[str] = frozenset()  #: parameters that `simulate` draws if they are not given
    #: Parameters that only choose the coordinates of others, and so have no estimate.
    gauges: frozenset[str] = frozenset()
    #: Networks without a prior, whose weights get a weak one. See `weight_decay`.
    decayed: frozenset[str] = frozenset()
    #: One for each response, if the model can be cut at its `predictors`.
    families: tuple[Family, ...] = ()
    #: It is a formula's: `constrain`, `unconstrain` and `as_written` run under NumPy too.
    is_explicit: bool = False

    @property
    def original(self) -> "Program":
        """The user's own, if this one stands in for it."""
        return self

    @property
    def on_host(self) -> Callable[[Params, Sequence[int]], np.ndarray] | None:
        """From parameters and a seed to a draw of every row, for a sampler outside JAX."""
        return None

    @property
    def factorises(self) -> bool:
        """Whether it factorises a large matrix, as for the effects of a Gaussian process."""
        return False

    @property
    def has_a_loop(self) -> bool:
        return False

    @property
    def reads_matrices(self) -> bool:
        """Whether a data frame reaches the model as a matrix, so that its columns' order counts."""
        raise NotImplementedError

    @abstractmethod
    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        """One law per response."""

    def predictors(self, theta: Array, inputs: Inputs) -> list[Eta]:
        """What each of the `families` turns into its response's law."""
        raise NotImplementedError

    def own_predictor(self, inputs: Inputs, batches: Batches) -> Predictor | None:
        """The `predictors` with their Jacobian, if these need no compiled code of their own."""
        return None

    @abstractmethod
    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        """The parameters on their own scale."""

    def unconstrain(self, params: Params, theta: Array, inputs: Inputs) -> jax.Array:
        """The inverse of `constrain`. Parameters that are not given come from ``theta``."""
        raise NotImplementedError

    def log_prior(self, theta: Array, inputs: Inputs) -> jax.Array:
        """The log-prior on the constrained scale, with no Jacobian, as in MAP."""
        return jnp.zeros(())

    @property
    def own_priors(self) -> tuple[str, ...]:
        """The parameters whose terms of the log-prior are known one by one."""
        return ()

    def log_priors(self, theta: Array, inputs: Inputs) -> Params:
        """Those terms."""
        return {}

    def weight_decay(self, theta: Array, library: Any = jnp) -> tuple[Array, Array]:
        """Minus the log of a Cauchy prior on the `decayed` weights, and its gradient.

        A hidden unit can saturate, so a network's loss has no minimum at finite weights.
        """
        z = theta * self.among(self.decayed) / _WEIGHT_SCALE
        return library.sum(library.log1p(z**2)), 2 * z / (1 + z**2) / _WEIGHT_SCALE

    def log_jacobian(self, theta: Array, inputs: Inputs) -> jax.Array:
        """Of `constrain`: what turns a density on the constrained scale into one on theta."""
        raise NotImplementedError

    def deterministic(self, theta: Array, inputs: Inputs) -> Params:
        """The named quantities that the parameters alone determine."""
        return {}

    def draw_latents(self, theta: Array, block: Block, key: jax.Array) -> Params:
        """Per-row latents given the rows that have weight, and what follows from them."""
        return {}

    def with_arguments(self, arguments: Arguments, params: Params) -> tuple["Program", Inputs]:
        """The program for `simulate` on other arguments, which may lack the responses."""
        raise NotImplementedError

    def simulate(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        """One draw of each observed site, by the name and in the shape that the user knows."""
        raise NotImplementedError

    def recorded(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        """The deterministic sites that go with that draw."""
        return {}

    def means(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        """Like `simulate`, but each site's mean, or as much of that as needs no draws."""
        return self.simulate(params, inputs, key)

    def observations(self, theta: Array, data: Data) -> tuple[Params, dict[str, list]]:
        """The observed values by site, and each site's plate names by axis."""
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether the user's code still computes what it did when this program was made."""
        raise NotImplementedError

    def standardised(self) -> "Program":
        """The same model with innovations in theta for the `effects`, and no prior on those."""
        raise NotImplementedError

    def as_written(self, theta: Array, inputs: Inputs) -> Array:
        """The user's own theta, if this program is `standardised`."""
        return theta

    def constrained_layout(self, inputs: Inputs) -> Layout:
        """Of what `constrain` gives, which for a simplex has more entries than theta."""
        theta = jax.ShapeDtypeStruct((self.layout.size,), float)
        return Layout.of(jax.eval_shape(self.constrain, theta, inputs))

    def among(self, names: Collection[str]) -> np.ndarray:
        """Which entries of theta belong to these parameters."""
        return np.isin(self.layout.sites(), list(names))


def pad_rows(columns: Sequence[Array]) -> jax.Array:
    """Stack per-response arrays (rows, ...) into (n, T, ...)."""
    n = max(len(column) for column in columns)
    return jnp.stack(
        [jnp.pad(c, [(0, n - len(c))] + [(0, 0)] * (c.ndim - 1)) for c in columns], axis=1
    )
