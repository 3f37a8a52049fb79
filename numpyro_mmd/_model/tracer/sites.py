"""Running a NumPyro model with chosen values, and reading its sites."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger

from ..._base.types import Array
from ..._jax.backends import namespace
from ..._jax.keys import as_key, seeded_key
from ..._jax.numpyro_internals import attributes_of, mask_of
from .densities import quickened

Site = dict[str, Any]
Trace = dict[str, Site]

#: The mean of a vague prior on a log scale can be astronomical. A mean beyond this is ignored.
_LARGEST_LOG_GUESS = 20

#: A count may miss a whole number by this share, as after arithmetic in single precision.
_WHOLE = 1e-6

#: A trial step may leave the valid parameters, an outlier may leave the support, and a
#: quadrature node may lie between two integers.
unvalidated: Any = numpyro.validation_enabled(False)


class _Choose(Messenger):
    """Gives each site the value that ``choose`` returns, and turns subsampling off."""

    def __init__(self, choose: Callable[[Site], Any]) -> None:
        super().__init__()
        self.choose = choose

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)
        elif msg["type"] in ("sample", "param"):
            if msg["type"] == "sample" and strip(msg["fn"])[0].support is None:
                raise ValueError(
                    f"The distribution at site '{msg['name']}' declares no support. Give its class "
                    "one, as in `support = constraints.real`."
                )
            msg["free"], msg["fn"] = msg["value"] is None, quickened(msg["fn"])
            if (value := self.choose(msg)) is not None:
                msg["value"] = value


@unvalidated
def run(
    model: Callable[..., Any], arguments: Any, choose: Callable[[Site], Any], key: Any = None
) -> Trace:
    """Trace a model, out of sight of any handlers that are already active."""
    (args, kwargs), key = arguments, seeded_key(0) if key is None else key
    with handlers.block(), handlers.trace() as trace, handlers.seed(rng_seed=key), _Choose(choose):
        model(*args, **kwargs)
    return trace


def parts(law: Any) -> Iterator[Any]:
    """A distribution, and all the distributions and transforms that it is made of."""
    if isinstance(law, list | tuple):
        for part in law:
            yield from parts(part)
    elif isinstance(law, dist.Distribution | dist.transforms.Transform):
        yield law
        yield from parts(attributes_of(law))


def is_users(part: Any, *methods: str) -> bool:
    """Whether the user wrote this part's class or, if any are named, one of these methods."""
    written = [getattr(type(part), method) for method in methods] or [type(part)]
    return any(not each.__module__.startswith(("numpyro.", "numpyro_mmd.")) for each in written)


def is_factor(site: Site) -> bool:
    return site["type"] == "sample" and isinstance(strip(site["fn"])[0], dist.Unit)


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"] and not is_factor(site)


def support_of(site: Site) -> Any:
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return site["fn"].support


def is_unbounded(site: Site) -> bool:
    return is_real(support_of(site))


def is_real(support: Any) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real or isinstance(support, constraints.zero_sum)


def constrained(site: Site, free: Any) -> Any:
    return jax.tree.map(biject_to(support_of(site)), free)


def unconstrained(site: Site, value: Any) -> Any:
    inverse = biject_to(support_of(site)).inv
    return jax.tree.map(lambda leaf: inverse(jnp.asarray(leaf).astype(float)), value)


def shape_of(site: Site) -> tuple[int, ...]:
    return site["kwargs"].get("sample_shape", ()) + site["fn"].shape()


def first_guess(site: Site) -> Any:
    """A plausible unconstrained value: the initial value of a param, or the prior's mean."""
    if site["type"] == "param":
        return unconstrained(site, site["fn"](*site["args"], **site["kwargs"]))
    transform = biject_to(site["fn"].support)
    zeros = jnp.zeros(transform.inverse_shape(shape_of(site)))
    law = strip(site["fn"])[0]
    try:
        mean = law.loc if isinstance(law, dist.Cauchy | dist.StudentT) else law.mean
    except NotImplementedError:
        return zeros
    guess = transform.inv(jnp.broadcast_to(1.0 * mean, shape_of(site)))
    limit = jnp.inf if is_unbounded(site) else _LARGEST_LOG_GUESS
    return jnp.where(jnp.abs(guess) < limit, guess, zeros)


def drawn(site: Site, key: jax.Array) -> jax.Array:
    return site["fn"].sample(as_key(key), site["kwargs"]["sample_shape"])


def extended(site: Site, value: Array, key: jax.Array) -> Array:
    """The value, followed by draws from the site's law if the site has more groups than it."""
    old, new = jnp.shape(value), shape_of(site)
    if len(old) != len(new) or old == new or np.any(np.less(new, old)):
        return value
    return drawn(site, key).at[tuple(map(slice, old))].set(value)


def placeholder(site: Site) -> jax.Array:
    """Any value in the site's support."""
    prototype = jnp.zeros(shape_of(site), int if site["fn"].is_discrete else float)
    return site["fn"].support.feasible_like(prototype)


def strip(law: Any) -> tuple[Any, Array | bool]:
    """The distribution inside all masks, expansions and `to_event`s, and the mask on it."""
    if not isinstance(law, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        return law, True
    base, mask = strip(law.base_dist)
    if isinstance(law, dist.MaskedDistribution):
        if (own := mask_of(law)) is False or mask is False:
            return base, False
        shape = jnp.shape(own) + (1,) * (law.event_dim - base.event_dim)
        mask = mask & jnp.reshape(own, shape)
    return base, mask


class Observed(NamedTuple):
    """An observed site, arranged as independent rows."""

    law: Any  #: of one row, with a batch shape that broadcasts to ``shape``
    shape: tuple[int, ...]
    y: Array  #: (n, d)
    mask: Array  #: (n,)
    scale: Array  #: (n,)


def as_counts(y: Array) -> Any:
    xp = namespace(y)
    return xp.where(xp.isclose(y, xp.round(y), _WHOLE, _WHOLE), xp.round(y), y)


def observed(site: Site) -> Observed:
    """Find a site's rows. Its event stays whole unless the rows or a mask lie inside it."""
    fn, value = site["fn"], site["value"]
    value = jnp.asarray(value if isinstance(value, jax.Array) else np.asarray(value))
    if not value.size:
        raise ValueError(f"Site '{site['name']}' has no rows: its observations are empty.")
    try:
        fits = np.broadcast_shapes(fn.shape(), value.shape) == value.shape
    except ValueError:
        fits = False
    if not fits or value.shape[value.ndim - fn.event_dim :] != fn.event_shape:
        raise ValueError(
            f"At site '{site['name']}' the observations have shape {value.shape} but the "
            f"distribution has shape {fn.shape()}, so they do not pair up row by row. Give both "
            "the same shape; for a column of shape (n, 1), use .squeeze(-1)."
        )
    law, mask = strip(fn)
    inside = fn.event_dim - law.event_dim
    shape = value.shape[: value.ndim - law.event_dim]
    scale = jnp.asarray(1.0 if site["scale"] is None else site["scale"])
    scale = scale.reshape(scale.shape + (1,) * inside)
    whole_rows = inside and np.prod(shape[:-inside]) > 1
    if whole_rows and np.prod(jnp.shape(mask)[-inside:]) == 1:
        law = law.expand(shape).to_event(inside)
        mask, scale = (jnp.broadcast_to(a, shape[:-inside] + (1,) * inside) for a in (mask, scale))
        shape, cells = shape[:-inside], mask.shape
    else:
        cells = shape
    y = value.astype(float).reshape(int(np.prod(shape)), int(np.prod(law.event_shape)))
    if law.is_discrete:
        y = as_counts(y)
    return Observed(law, shape, y, *(jnp.broadcast_to(a, cells).ravel() for a in (mask, scale)))
