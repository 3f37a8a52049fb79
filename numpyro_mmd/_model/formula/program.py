"""A formula as a `Program`. Its Jacobian is its design matrix, and its group terms' codes.

Nothing is traced here. The NumPyro model runs only for what needs it, such as NUTS or prediction.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from ..._base.errors import which_rows
from ..._base.types import Arguments, Array, Inputs, Params
from ..._core.data import Data
from ..._core.jacobians import Slopes
from ..._core.predictors import Affine, Eta, Linear, Predictor, Reparameterised, WithEffects
from ..._core.program import Conditional, Layout, Response, ravel
from ..._families import closed
from ..._families.base import ClosedForm
from ..._jax.backends import namespace
from ..._jax.batches import Batches
from ..._jax.fingerprint import Fingerprint, abstract
from ..arguments import Template, arrays_in
from ..sizes import resized
from ..tracer import laws, sites
from ..tracer.binding import response_columns, with_gates
from ..tracer.call import Call
from ..tracer.families import TracedFamily
from ..tracer.probe import COARSE, SiteRows
from ..tracer.program import TracedProgram
from .families import FAMILIES, LINKS
from .groups import GroupTerm, effects_of
from .model import Regression


def _constrained(name: str, free: Array) -> Array:
    """NumPyro's own transforms, to an ordered vector and to a positive number."""
    xp = namespace(free)
    if name != "cutpoints":
        return xp.exp(free)
    return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)


def _unconstrained(name: str, value: Array) -> Array:
    xp = namespace(value)
    if name != "cutpoints":
        return xp.log(value)
    return xp.concatenate([value[:1], xp.log(xp.diff(value))])


@dataclass(frozen=True)
class Linked(TracedFamily):
    """η is the linear predictor, and then the family's own parameter, unconstrained."""

    family: str
    link: str

    @property
    def is_closed(self) -> bool:
        return FAMILIES[self.family].closed is not None

    @sites.unvalidated
    def law(self, eta: Eta) -> Conditional:
        (linear, *free), name = eta.values, FAMILIES[self.family].parameter
        own = name and _constrained(name, jnp.stack(free, -1) if name == "cutpoints" else free[0])
        trials = eta.given[0].astype(int) if eta.given else 1
        found = FAMILIES[self.family].law(LINKS[self.link], linear, own, trials)
        return laws.Family(sites.quickened(found), linear.shape)

    def on_host(self, eta: Eta) -> ClosedForm:
        kind, link = FAMILIES[self.family].closed, LINKS[self.link]
        scale = link.log_odds or (link.mean if kind is closed.Normal else link.log_mean)
        assert kind is not None and scale is not None
        first, slope = scale(eta.values[0])
        return kind((first, *eta.values[1:]), eta.given, slope)


@dataclass(frozen=True, kw_only=True)
class RegressionProgram(TracedProgram):
    families: tuple[Linked, ...] = ()
    is_explicit: bool = True
    terms: tuple[GroupTerm, ...] = ()

    @cached_property
    def _places(self) -> Params:
        return self.layout.unravel(np.arange(self.layout.size))

    def _linear(self, given: dict[str, Any]) -> Linear:
        X, offset, places, zero = given["X"], given["offset"], self._places, np.zeros(1)
        first = int(places["beta"][0]) if X.shape[1] else 0
        own = np.ravel(places.get(FAMILIES[self.families[0].family].parameter or "", []))
        slopes = [Slopes(X, slice(first, first + X.shape[1]))]
        slopes += [Slopes(np.ones((1, 1)), slice(k, k + 1)) for k in own]
        trials = np.ones(1) if given.get("trials") is None else given["trials"].astype(float)
        binomial = self.families[0].family == "binomial"
        at_zero = [zero if offset is None else offset, *[zero] * len(own)]
        return Linear([Affine(Eta(at_zero, [trials] * binomial), slopes)])

    def own_predictor(self, inputs: Inputs, batches: Batches) -> Predictor:
        linear = self._linear(given := self.call.template.arguments(inputs)[1])
        if not self.terms:
            return linear
        pairs = zip(self.terms, given["groups"], strict=True)
        places = np.vstack([self._places[term.site].T[:, codes] for term, codes in pairs])
        plain = WithEffects(linear, places, np.vstack([Z.T for Z in given["Z"]]))
        if not self.standard:
            return plain
        return Reparameterised(plain, partial(effects_of, self.terms, self._places))

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        free = self.layout.unravel(self.as_written(theta, inputs))
        found = {n: _constrained(n, v) if n in self.bounded else v for n, v in free.items()}
        return found | {t.corr: t.correlations(free[t.corr]) for t in self.terms if t.correlated}

    def as_written(self, theta: Array, inputs: Inputs) -> Array:
        if not self.standard:
            return theta
        free = self.layout.unravel(theta)
        return ravel(free | {t.site: free[t.site] @ t.root(free).T for t in self.terms})

    def unconstrain(self, params: Params, theta: Array, inputs: Inputs) -> Any:
        xp = namespace(theta, *jax.tree.leaves(params))
        given = {name: 1.0 * xp.asarray(value) for name, value in params.items()}
        free = {n: _unconstrained(n, v) if n in self.bounded else v for n, v in given.items()}
        free |= {t.corr: t.unconstrained(given[t.corr]) for t in self.terms if t.corr in given}
        free = self.layout.unravel(theta) | free
        for term in (t for t in self.terms if t.site in self.standard and t.site in given):
            free[term.site] = xp.linalg.solve(term.root(free), given[term.site].T).T
        return ravel(free)

    def constrained_layout(self, inputs: Inputs) -> Layout:
        return Layout.of(self.constrain(np.zeros(self.layout.size), inputs))

    def is_current(self) -> bool:
        return True


def _response(family: str, site: str) -> Response:
    """What the tracer would find of the family's distribution."""
    kind, form = FAMILIES[family].kind, FAMILIES[family].closed
    labels = kind == "labels"
    return Response(
        kind=kind,
        density="exact",
        pathwise=kind == "continuous",
        score=True,
        nodes=True,
        normal=form is closed.Normal,
        informative=True,
        spectral=hasattr(form, "characteristic"),
        tabular=labels,
        one_sided=form is not closed.Normal,
        has_classes=labels,
        sites=(site,),
    )


def _rows(model: Regression, response: Response, given: dict[str, Any]) -> SiteRows:
    family, y = model.design.recipe.family, given["y"].astype(float)
    trials, weights = given.get("trials"), given.get("weights")
    trials = np.ones(len(y)) if trials is None else trials
    y = y if response.kind == "continuous" else sites.as_counts(y)
    if response.kind == "labels":  # The design has numbered the classes.
        support = constraints.real
    elif family == "binomial":
        support = constraints.integer_interval(0, trials)
    else:
        support = FAMILIES[family].distribution.support
    coarse = (trials <= COARSE) & (family == "binomial")
    scale = np.ones(len(y)) if weights is None else weights
    inside = np.asarray(support(y)) & np.isfinite(y)
    return SiteRows(y[:, None], np.ones(len(y), bool), scale, inside, None, coarse)


def _split(arguments: Arguments) -> tuple[Template, Inputs]:
    """Every array has a row axis, except the first values."""
    template, inputs = Template.split(arguments, "traced")
    given = template.arguments(inputs)
    first = jax.tree.leaves(given[1]["first"])
    roles = tuple(
        "rows" if role == "shared" and not any(leaf is value for value in first) else role
        for leaf, role in zip(template.leaves(inputs), template.roles, strict=True)
    )
    template = replace(template, roles=roles)
    return template, template.inputs(given)


def bind_regression(
    model: Regression, arguments: Arguments, *, use_priors: bool
) -> tuple[TracedProgram, Data]:
    """What `bind` would give, which the design already knows."""
    design, (_, family, link, *_) = model.design, model.design.recipe
    (template, inputs), n = _split(arguments), len(arguments[1]["X"])
    given, own = template.arguments(inputs)[1], FAMILIES[family].parameter
    guess = {"beta": given["first"]["beta"]} if design.fixed.columns else {}
    if own is not None:
        guess[own] = _unconstrained(own, np.asarray(given["first"].get(own, 1.0)))
    terms = tuple(GroupTerm(g.site, len(g.terms.columns), g.correlated) for g in design.groups)
    scales = {name: value for term in terms for name, value in term.first_scales().items()}
    sizes = zip(terms, given["num_groups"], strict=True)
    effects = {term.site: np.zeros((count, term.size)) for term, count in sizes}
    guess, priors = guess | scales | effects, tuple(effects) * use_priors
    if not guess:
        raise ValueError("The model has no parameter to estimate.")
    code = Fingerprint((), "", (family, link, design.site, terms))
    response = _response(family, design.site)
    program = RegressionProgram(
        call=Call(model, template, code, abstract(resized(inputs, 1))),
        layout=Layout.of(guess),
        bounded=frozenset(guess) - {"beta", *effects},
        hyper=frozenset(scales),
        groups=(laws.Group((design.site,)),),
        priors=priors,
        has_prior=bool(priors),
        effects=priors,
        pooled=frozenset(priors),
        sampled=frozenset(effects),
        terms=terms,
        derived=(),
        derived_from_noise=(),
        unsampled=frozenset(),
        responses=(response,),
        families=(Linked(family, link),),
    )
    seen = {design.site: _rows(model, response, given)}
    y, counts, inside = response_columns(
        program, seen, n, design.which_rows if "row" in given else which_rows
    )
    named = {name: [] if name == "first" else arrays_in(value) for name, value in given.items()}
    return with_gates(program, seen), Data(
        inputs=inputs,
        y=y,
        shapes=((n,),),
        active=counts > 0,
        frequency=counts,
        importance=np.broadcast_to(1.0, counts.shape),
        inside=inside,
        dropped=np.zeros(n, bool),
        guess=np.asarray(ravel(guess)),
        sliceable=True,
        named=named,
        covariates=("X",),
        given=inputs,
    )
