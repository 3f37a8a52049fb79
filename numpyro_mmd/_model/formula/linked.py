"""A formula's family under its link, as the engine sees it: a law of the rows' predictors."""

from dataclasses import dataclass

import jax.numpy as jnp
from numpyro.distributions import constraints

from ..._base.types import Array, Params
from ..._core.predictors import Eta
from ..._core.program import Conditional, Response
from ..._families import base, closed
from ..._families.base import ClosedForm
from ..._families.compiled import Compiled
from ..._families.zeros import WithZeros
from ..._jax.backends import namespace
from ..tracer import laws, sites
from ..tracer.families import TracedFamily
from .families import FAMILIES, LINKS, law_of


def constrained(name: str, free: Array, units: Params) -> Array:
    """NumPyro's own transforms, to an ordered vector and to a positive number, or `units_of`."""
    xp = namespace(free)
    if name in units:
        return free @ units[name].T
    if name != "cutpoints":
        return xp.exp(free)
    return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)


def unconstrained(name: str, value: Array, units: Params) -> Array:
    xp = namespace(value, *units.values())
    if name in units:
        return xp.linalg.solve(units[name], value)
    if name != "cutpoints":
        return xp.log(value)
    return xp.concatenate([value[:1], xp.log(xp.diff(value))])


@dataclass(frozen=True)
class Linked(TracedFamily):
    """η is the linear predictor, the family's own parameters unconstrained, and any log-odds of an
    extra zero. A binomial's trials are given, and so are the sides of censored rows."""

    family: str
    link: str
    has_zeros: bool = False
    is_censored: bool = False

    @property
    def form(self) -> type[ClosedForm] | None:
        """Before any extra zeros."""
        return FAMILIES[self.family].censored if self.is_censored else FAMILIES[self.family].closed

    @property
    def is_closed(self) -> bool:
        return self.form is not None

    @property
    def is_traceable(self) -> bool:
        """Whether the tracer would make this very law of NumPyro's distribution."""
        return not self.has_zeros and self.form in (None, *base.FAMILIES.values())

    @sites.unvalidated
    def law(self, eta: Eta) -> Conditional:
        linear, *free = eta.values
        zeros, names = free.pop() if self.has_zeros else None, FAMILIES[self.family].parameters
        free = [jnp.stack(free, -1)] if names == ("cutpoints",) else free
        own = [constrained(name, value, {}) for name, value in zip(names, free, strict=True)]
        own += [eta.given[0].astype(int)] if self.family == "binomial" else []
        found = law_of(self.family, self.link, linear, own, zeros)
        if self.is_traceable:
            return laws.Family(sites.quickened(found), linear.shape)
        return Compiled(self.on_host(eta), found)

    def on_host(self, eta: Eta) -> ClosedForm:
        link, is_real = LINKS[self.link], FAMILIES[self.family].support is constraints.real
        scale = link.log_odds or (link.mean if is_real else link.log_mean)
        assert self.form is not None and scale is not None
        (first, slope), others = scale(eta.values[0]), eta.values[1:]
        if self.has_zeros:
            return WithZeros(self.form((first, *others[:-1]), eta.given, slope), others[-1])
        return self.form((first, *others), eta.given, slope)

    def response(self, site: str, *, dispersed: bool) -> Response:
        """What the tracer would find, and its kernel. It is ``dispersed`` if its scale has slopes.

        A Gaussian kernel has one share of outliers for all rows, so such a scale would grow
        wherever they are commonest.
        """
        family = FAMILIES[self.family]
        kind, plain = family.kind, not (self.has_zeros or self.is_censored)
        return Response(
            kind="mixed" if self.has_zeros and kind == "continuous" else kind,
            density="exact",
            pathwise=kind == "continuous" and not self.has_zeros,
            score=True,
            nodes=True,
            normal=self.form is closed.Normal,
            informative=True,
            spectral=plain and hasattr(self.form, "characteristic"),
            tabular=kind == "labels",
            censored=self.is_censored,
            has_zeros=self.has_zeros,
            one_sided=not plain or family.links[0] != "identity",
            by_scores=dispersed or not self.is_traceable,
            has_classes=kind == "labels",
            sites=(site,),
        )
