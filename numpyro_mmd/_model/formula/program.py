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
from ..._core.program import Conditional, Layout, ravel
from ..._jax.backends import namespace
from ..._jax.batches import Batches
from ..._jax.fingerprint import Fingerprint, abstract
from ..arguments import Template, arrays_in
from ..sizes import resized
from ..tracer import laws, sites
from ..tracer.binding import response_columns, with_gates
from ..tracer.call import Call
from ..tracer.probe import COARSE, SiteRows
from ..tracer.program import TracedProgram
from .families import FAMILIES
from .groups import GroupTerm, effects_of
from .linked import Linked, constrained, unconstrained
from .model import Regression

#: The arguments that have no row axis.
_SHARED = ("first", "units")


@dataclass(frozen=True, kw_only=True)
class RegressionProgram(TracedProgram):
    families: tuple[Linked, ...] = ()
    log_scales: frozenset[str] = frozenset()
    is_explicit: bool = True
    terms: tuple[GroupTerm, ...] = ()

    @cached_property
    def _places(self) -> Params:
        return self.layout.unravel(np.arange(self.layout.size))

    def _affine(self, given: dict[str, Any]) -> Affine:
        """Without the group effects."""
        family, zero = self.families[0].family, np.zeros(1)
        W = {part: matrix @ given["units"][part] for part, matrix in given["W"].items()}

        def of(site: str, matrix: Any = None) -> list[Slopes]:
            places = np.ravel(self._places.get(site, np.zeros(0, int)))
            if matrix is None:
                return [Slopes(np.ones((1, 1)), slice(k, k + 1)) for k in places]
            return [Slopes(matrix, slice(first := sum(places[:1]), first + len(places)))]

        own = [*{"dispersion"} & {*W}, *FAMILIES[family].parameters, *{"zeros"} & {*W}]
        slopes = of("beta", given["X"]) + [each for site in own for each in of(site, W.get(site))]
        trials = np.ones(1) if given.get("trials") is None else given["trials"].astype(float)
        others = [trials] if family == "binomial" else [given.get("censored")]
        at_zero = [zero if given["offset"] is None else given["offset"], *[zero] * len(slopes[1:])]
        return Affine(Eta(at_zero, [each for each in others if each is not None]), slopes)

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        """The NumPyro model's, unless it lacks their censoring, natural scale or `units_of`."""
        if not self._units(inputs) and all(family.is_traceable for family in self.families):
            return super().conditionals(theta, inputs)
        at: Any = jnp.asarray(self.as_written(theta, inputs))
        (at_zero, others), slopes = self._affine(given := self.call.template.arguments(inputs)[1])
        values = [start + each.times(at) for start, each in zip(at_zero, slopes, strict=True)]
        for term, Z, codes in zip(self.terms, given["Z"], given["groups"], strict=True):
            values[0] += jnp.sum(Z * at[self._places[term.site]][codes], axis=1)
        return [self.families[0].law(Eta(values, others))]

    def own_predictor(self, inputs: Inputs, batches: Batches) -> Predictor:
        linear = Linear([self._affine(given := self.call.template.arguments(inputs)[1])])
        if not self.terms:
            return linear
        pairs = zip(self.terms, given["groups"], strict=True)
        places = np.vstack([self._places[term.site].T[:, codes] for term, codes in pairs])
        plain = WithEffects(linear, places, np.vstack([Z.T for Z in given["Z"]]))
        if not self.standard:
            return plain
        return Reparameterised(plain, partial(effects_of, self.terms, self._places))

    def _units(self, inputs: Inputs) -> Params:
        return self.call.template.arguments(inputs)[1]["units"]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        free = self.layout.unravel(self.as_written(theta, inputs))
        units = self._units(inputs)
        found = {n: constrained(n, v, units) if n in self.bounded else v for n, v in free.items()}
        return found | {t.corr: t.correlations(free[t.corr]) for t in self.terms if t.correlated}

    def as_written(self, theta: Array, inputs: Inputs) -> Array:
        if not self.standard:
            return theta
        free = self.layout.unravel(theta)
        return ravel(free | {t.site: free[t.site] @ t.root(free).T for t in self.terms})

    def unconstrain(self, params: Params, theta: Array, inputs: Inputs) -> Any:
        xp, units = namespace(theta, *jax.tree.leaves(params)), self._units(inputs)
        given = {name: 1.0 * xp.asarray(value) for name, value in params.items()}
        free = {n: unconstrained(n, v, units) if n in self.bounded else v for n, v in given.items()}
        free |= {t.corr: t.unconstrained(given[t.corr]) for t in self.terms if t.corr in given}
        free = self.layout.unravel(theta) | free
        for term in (t for t in self.terms if t.site in self.standard and t.site in given):
            free[term.site] = xp.linalg.solve(term.root(free), given[term.site].T).T
        return ravel(free)

    def constrained_layout(self, inputs: Inputs) -> Layout:
        matrices = {term.corr: np.eye(term.size) for term in self.terms if term.correlated}
        return Layout.of(self.layout.unravel(np.zeros(self.layout.size)) | matrices)

    def is_current(self) -> bool:
        return True


def _rows(model: Regression, given: dict[str, Any]) -> SiteRows:
    family, y = model.design.recipe.family, given["y"].astype(float)
    trials, weights = given.get("trials"), given.get("weights")
    trials = np.ones(len(y)) if trials is None else trials
    y = y if FAMILIES[family].kind == "continuous" else sites.as_counts(y)
    support = constraints.integer_interval(0, trials) if family == "binomial" else None
    coarse = (trials <= COARSE) & (family == "binomial")
    scale = np.ones(len(y)) if weights is None else weights
    inside = np.asarray((support or FAMILIES[family].support)(y)) & np.isfinite(y)
    inside |= (y == 0) & ("zeros" in given["W"])
    return SiteRows(y[:, None], np.ones(len(y), bool), scale, inside, None, coarse)


def _split(arguments: Arguments) -> tuple[Template, Inputs]:
    template, inputs = Template.split(arguments, "traced")
    given = template.arguments(inputs)
    first = jax.tree.leaves([given[1][name] for name in _SHARED])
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
    first, sides = (given := template.arguments(inputs)[1])["first"], given.get("censored")
    guess = {"beta": first["beta"]} if design.fixed.columns else {}
    for name in (*design.parts, *design.own_parameters):
        guess[name] = unconstrained(name, np.asarray(first[name]), given["units"])
    terms = tuple(GroupTerm(g.site, len(g.terms.columns), g.correlated) for g in design.groups)
    scales = {name: value for term in terms for name, value in term.first_scales().items()}
    sizes = zip(terms, given["num_groups"], strict=True)
    effects = {term.site: np.zeros((count, term.size)) for term, count in sizes}
    guess, priors = guess | scales | effects, tuple(effects) * use_priors
    if not guess:
        raise ValueError("The model has no parameter to estimate.")
    linked = Linked(family, link, "zeros" in design.parts, sides is not None)
    dispersed = "dispersion" in design.parts and len(design.parts["dispersion"].columns) > 1
    code = Fingerprint((), "", (linked, design.site, terms))
    program = RegressionProgram(
        call=Call(model, template, code, abstract(resized(inputs, 1))),
        layout=Layout.of(guess),
        bounded=frozenset(guess) - {"beta", *effects},
        hyper=frozenset(scales),
        log_scales=frozenset(design.parts) & {"dispersion"},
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
        responses=(linked.response(design.site, dispersed=dispersed),),
        families=(linked,),
    )
    seen = {design.site: _rows(model, given)}
    stray_zeros = np.any((given["y"] == 0) & ~seen[design.site].inside)
    advice = model.remedy("heap", 0) if stray_zeros and FAMILIES[family].allows_zeros else ""
    y, counts, inside = response_columns(
        program, seen, n, design.which_rows if "row" in given else which_rows, advice
    )
    named = {name: [] if name in _SHARED else arrays_in(value) for name, value in given.items()}
    return with_gates(program, seen), Data(
        inputs=inputs,
        y=y,
        shapes=((n,),),
        active=counts > 0,
        frequency=counts,
        importance=np.broadcast_to(1.0, counts.shape),
        inside=inside,
        censored=None if sides is None else sides[:, None].astype(int),
        dropped=np.zeros(n, bool),
        guess=np.asarray(ravel(guess)),
        sliceable=True,
        named=named,
        covariates=("X",),
        given=inputs,
    )
