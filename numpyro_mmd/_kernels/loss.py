"""The loss of θ̃, eq. (3), and of θ̂, eq. (2), on one block of rows.

With ``c`` the share of rows that the model explains, the term of an ordered pair (i, j) is
``c² E k(Yᵢ, Yⱼ') - 2c E k(Yᵢ, yⱼ)``, written ``c² a - 2c b``. At ``c = 1`` it is the paper's
ℓ. θ̃ sums the pairs (i, i). θ̂ adds the others, weighted by the covariate kernel.

This is the loss under JAX, as a function of theta or of the rows' predictors. `slopes` has its
counterpart for closed forms on the host.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._base.types import Array, Kernel
from .._core.data import Block
from .._core.program import TINY, Conditional, Laws, Measure, pad_rows
from .._jax.cache import Keyed
from .._jax.devices import fetch
from .._jax.keys import as_key, seeded_key
from . import fisher
from .expectations import inner, scaled, witness
from .gradients import Route, differences, measures
from .kernels import Gaussian
from .scoring import label_terms
from .series import fixed_witness
from .shortcuts import OwnTerms, by_labels, by_normal, by_spectrum

#: The least ``c``. At 0 the loss would not depend on the parameters.
_LEAST_INLIER_SHARE = 1e-3
#: The nodes that stand for a censored observation's tail.
TAIL_NODES = 32
#: Intermediate values per row: of a closed form, and of a shortcut.
LEAST_COST, _SHORTCUT_COST = 32, 128
#: And for each node of the Fisher kernel, which needs no pairs of them.
_FISHER_COST = 8

_Laws = TypeVar("_Laws", bound=Laws)


@dataclass(frozen=True)
class Integrand(Generic[_Laws]):
    """All that is fixed when the loss is compiled. The bandwidth is in the `KernelScaling`."""

    program: _Laws
    keyed_kernel: Keyed[Kernel]
    routes: tuple[Route, ...]

    @property
    def kernel(self) -> Kernel:
        return self.keyed_kernel.value

    @property
    def exact(self) -> bool:
        return all(route.exact for route in self.routes)

    @property
    def has_bandwidth(self) -> bool:
        """Whether some response's kernel measures distances."""
        pairs = zip(self.routes, self.program.responses, strict=True)
        return any(route.kind != "fisher" and r.kind != "labels" for route, r in pairs)

    @property
    def holds_nodes(self) -> list[bool]:
        """For each response, whether only the weights of its nodes carry the derivative."""
        pairs = zip(self.routes, self.program.responses, strict=True)
        return [route.kind in ("nodes", "shifted") and bool(r.density) for route, r in pairs]

    @property
    def cost(self) -> int:
        """How many numbers one row gives rise to."""
        sizes = (
            _FISHER_COST * route.size
            if route.kind == "fisher"
            else (route.size * (2 * len(route.steps) + 1)) ** 2 // (1 if route.exact else 2)
            for route in self.routes
        )
        nested = any(response.integrated for response in self.program.responses)
        return max(*sizes, LEAST_COST) * (1 + nested)

    @property
    def own_cost(self) -> int:
        """`cost` in the row's own term."""
        return _SHORTCUT_COST if self.routes[0].shortcut else self.cost


class Terms(NamedTuple):
    """The weights (pairs, T) of some ordered pairs of a block's rows: by default, of (i, i)."""

    weights: Array
    left: Array | None = None
    right: Array | None = None


class Sums(NamedTuple):
    """The weighted sums of ``a``, ``b`` and ``k(yᵢ, yⱼ)`` by response."""

    a: Any
    b: Any
    constant: Any

    def inlier_share(self, fixed: Array) -> Any:
        """``c``. Where ``fixed`` is NaN it is the one that minimises the loss, ``b / a``."""
        library: Any = np if isinstance(self.a, np.ndarray) else jnp
        best = library.clip(self.b / library.maximum(self.a, TINY), _LEAST_INLIER_SHARE, 1)
        return library.where(library.isnan(fixed), best, fixed)

    def value(self, c: Array) -> Any:
        return c**2 * self.a - 2 * c * self.b


class Evaluation(NamedTuple):
    """`Sums`, with the gradients (T, p) of ``a`` and ``b``."""

    sums: Sums
    grad_a: Any
    grad_b: Any

    def times(self, factor: float) -> "Evaluation":
        return jax.tree.map(lambda a: factor * a, self)

    def gradient(self, c: Array) -> Any:
        return c[..., None] * (c[..., None] * self.grad_a - 2 * self.grad_b)


def added(parts: Iterable[Evaluation]) -> Evaluation:
    """Every block is sent off before the host waits for any."""
    found = fetch(list(parts))
    return found[0] if len(found) == 1 else jax.tree.map(lambda *terms: sum(terms), *found)


def embed(
    integrand: Integrand, theta: Array, anchor: Array, block: Block, key: jax.Array
) -> list[tuple[list[Measure], Measure]]:
    """For each response, the model's measures and the observation's, in the kernel's units."""
    program, embedded = integrand.program, []
    laws = program.conditionals(theta, block.inputs)
    anchors = program.conditionals(stop_gradient(anchor), block.inputs)

    def law_at(t: int, theta: Array) -> Conditional:
        return program.conditionals(theta, block.inputs)[t]

    for t, (route, response) in enumerate(zip(integrand.routes, program.responses, strict=True)):
        law, y, scaling = laws[t], block.y[t], (block.scaling, t)
        own = jax.random.fold_in(key, t)
        if route.kind == "fisher":  # Beside another response. Its own terms replace these.
            model = [stop_gradient(law.observation(y, 1))]
        elif route.steps:
            model = differences(route, partial(law_at, t), theta, anchor, own)
        else:
            model = measures(route, response, law, anchors[t], own)
        seen = stop_gradient(law.observation(y, TAIL_NODES))
        seen = seen._replace(weights=seen.weights * block.inside[: len(y), t])
        embedded.append(([scaled(c, law, *scaling) for c in model], scaled(seen, law, *scaling)))
    return embedded


def _select(tree: Any, index: Array | None) -> Any:
    return tree if index is None else jax.tree.map(lambda a: a[:, index], tree)


def pair_terms(
    integrand: Integrand,
    embedded: list[tuple[list[Measure], Measure]],
    terms: Terms,
    *,
    one_sided: bool,
) -> jax.Array:
    """ℓ of eq. (2): ``a``, ``b`` and ``k(yᵢ, yⱼ)`` for each pair and response, (pairs, T, 3).

    If ``one_sided``, the gradient of ``a`` is twice that through row i. Summed over both orders
    that is the true gradient, at half the cost, but higher derivatives are wrong.
    """
    columns, kernel = [], integrand.kernel
    for (model, seen), still in zip(embedded, integrand.holds_nodes, strict=True):
        left, right = _select(model, terms.left), _select(model, terms.right)[::-1]
        right = stop_gradient(right) if one_sided else right
        expected = fixed_witness if one_sided and still else witness
        pairs = zip(left, right, strict=True)
        a = sum(jnp.sum(u.weights * expected(kernel, u, v), axis=0) for u, v in pairs) / len(left)
        a = 2 * a - stop_gradient(a) if one_sided else a
        target = _select(seen, terms.right)
        b = sum(inner(kernel, u, target) for u in left) / len(left)
        constant = inner(kernel, _select(seen, terms.left), target)
        columns.append(jnp.stack([a, b, constant], axis=-1))
    return pad_rows(columns)


def _own_terms(
    integrand: Integrand, t: int, law: Conditional, anchor: Conditional, block: Block, linear: bool
) -> OwnTerms | None:
    """Response ``t``'s terms of the pairs (i, i), if they need no `pair_terms`."""
    route, response, y = integrand.routes[t], integrand.program.responses[t], block.y[t]
    scaling = block.scaling
    if route.kind == "fisher":
        return fisher.traced(route, law, y)
    if route.power and response.tabular:
        chances = law.probabilities().T
        measure = Measure(jnp.indices(chances.shape, float)[0][..., None], chances)
        return label_terms(measure, y, scaling.class_offsets[t], route.power)
    if route.power:
        (measure,) = measures(route, response, law, anchor, seeded_key(0))
        return label_terms(measure, y, scaling.class_offsets[t], route.power)
    if route.shortcut == "labels":
        return by_labels(
            law.probabilities(),
            y[:, 0],
            scaling.class_weights[t] if scaling.class_weights else None,
        )
    normal = route.kind == "normal" and type(integrand.kernel) is Gaussian and not response.censored
    if not (normal or route.shortcut) or (form := law.closed_form()) is None:
        return None
    given = y[:, 0], scaling.scale[t][:, 0]
    found = by_normal(form, *given) if normal else by_spectrum(form, anchor.closed_form(), *given)
    return found.linearised(form.eta) if linear else found


def terms_of(
    integrand: Integrand,
    theta: Any,
    anchor: Any,
    block: Block,
    terms: Terms,
    key: jax.Array,
    *,
    one_sided: bool,
) -> jax.Array:
    """`pair_terms`, by a shortcut where there is one."""
    program, columns = integrand.program, list[Any]([None] * len(integrand.routes))
    brief = any(r.power or r.shortcut or r.kind in ("normal", "fisher") for r in integrand.routes)
    if brief and terms.left is None:
        both = (program.conditionals(at, block.inputs) for at in (theta, stop_gradient(anchor)))
        for t, (law, still) in enumerate(zip(*both, strict=True)):
            if (found := _own_terms(integrand, t, law, still, block, one_sided)) is not None:
                inside = block.inside[: len(found.a), t]
                columns[t] = jnp.stack([found.a, found.b * inside, found.constant * inside], -1)
    if all(column is not None for column in columns):
        return pad_rows(columns)
    embedded = embed(integrand, theta, anchor, block, key)
    general = pair_terms(integrand, embedded, terms, one_sided=one_sided)
    return pad_rows([general[:, t] if own is None else own for t, own in enumerate(columns)])


def sums(
    integrand: Integrand,
    theta: Array,
    anchor: Array,
    block: Block,
    terms: Terms,
    key: jax.Array,
    *,
    one_sided: bool = True,
) -> Sums:
    """Eqs. (2) and (3): the weighted sum of `pair_terms`."""
    values = terms_of(integrand, theta, anchor, block, terms, key, one_sided=one_sided)
    weights = terms.weights[..., None]
    return Sums(*jnp.sum(jnp.where(weights != 0, weights * values, 0), axis=0).T)


def evaluate(
    integrand: Integrand, theta: Array, anchor: Array, block: Block, terms: Terms, seed: Array
) -> Evaluation:
    """`sums` with its gradient, which Proposition 1 shows to be unbiased."""

    def both(theta: Array) -> tuple[jax.Array, Sums]:
        found = sums(integrand, theta, anchor, block, terms, as_key(seed))
        return jnp.stack([found.a, found.b]), found

    slopes, found = jax.jacrev(both, has_aux=True)(theta)
    return Evaluation(found, slopes[0], slopes[1])


def pair_scores(
    integrand: Integrand,
    theta: Array,
    c: Array,
    directions: Array,
    block: Block,
    terms: Terms,
    seed: Array,
) -> jax.Array:
    """The derivative of each pair's ℓ in eq. (2): along ``directions``, then by ``c``."""

    def losses(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        key = as_key(seed)
        moved = theta + directions @ u
        values = terms_of(integrand, moved, theta, block, terms, key, one_sided=True)
        a, b, _ = jnp.moveaxis(values, -1, 0)
        return c**2 * a - 2 * c * b, 2 * (c * a - b)

    along, by_share = jax.jacfwd(losses, has_aux=True)(jnp.zeros(directions.shape[1]))
    weights = terms.weights[..., None]
    return jnp.where(weights != 0, weights * jnp.append(along, by_share[..., None], axis=-1), 0)


def diagonal_weights(weights: Array, counts: Array, covariate_kernel: Array) -> Array:
    """Of the pairs (i, i) in eq. (2). A row that counts f times stands for f² tied pairs."""
    return weights * counts * covariate_kernel[:, None]


def off_diagonal_terms(weights: Array, first: Array, second: Array, between: Array) -> Terms:
    """Both orders of some pairs of eq. (4), with the covariate kernel ``between`` their rows."""
    library: Any = np if isinstance(first, np.ndarray) else jnp
    left, right = library.concatenate([first, second]), library.concatenate([second, first])
    weights = library.asarray(weights)
    return Terms(library.tile(between, 2)[:, None] * weights[left] * weights[right], left, right)
