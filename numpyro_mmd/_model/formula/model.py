"""The NumPyro model of a formula."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ..._base.types import Inputs
from ..._core.data import Columns, Data, Fault
from .advice import next_call
from .design import Design, Groups, unused
from .families import law_of


def _effects(groups: Groups, count: int) -> Any:
    """(count, k), from a Normal law with a mean of 0."""
    size = len(groups.terms.columns)
    sd = numpyro.param(f"sd({groups.site})", jnp.ones(size), constraint=constraints.positive)
    if not groups.correlated:
        return numpyro.sample(groups.site, dist.Normal(0, sd).expand([count, size]).to_event(2))
    name = f"corr({groups.site})"
    corr = numpyro.param(name, jnp.eye(size), constraint=constraints.corr_matrix)
    each = dist.MultivariateNormal(
        jnp.zeros(size), scale_tril=sd[:, None] * jnp.linalg.cholesky(corr)
    )
    return numpyro.sample(groups.site, each.expand([count]).to_event(1))


@dataclass(frozen=True, eq=False)
class Regression:
    """No parameter has a prior. It draws the response as it is before any censoring."""

    design: Design
    given: Mapping[str, str] | None = None  #: the other arguments of `regress`, as code

    def remedy(self, fault: Fault, where: Any) -> str:
        return "" if self.given is None else next_call(self.design, self.given, fault, where)

    def __call__(
        self,
        X: Any,
        Z: tuple,
        W: dict[str, Any],
        groups: tuple,
        num_groups: tuple[int, ...],
        first: dict[str, Any],
        units: dict[str, Any],
        offset: Any = None,
        y: Any = None,
        trials: Any = None,
        weights: Any = None,
        censored: Any = None,
        variables: Any = None,
        row: Any = None,
    ) -> None:
        design, (_, family, link, *_) = self.design, self.design.recipe
        eta = jnp.zeros(len(X)) if offset is None else offset
        if X.shape[1]:
            eta = eta + X @ numpyro.param("beta", first["beta"])
        for term, slopes, codes, count in zip(design.groups, Z, groups, num_groups, strict=True):
            eta = eta + jnp.sum(slopes * jnp.asarray(_effects(term, count))[codes], axis=1)
        parts = {name: matrix @ numpyro.param(name, first[name]) for name, matrix in W.items()}
        own: list[Any] = [jnp.exp(parts["dispersion"])] if "dispersion" in parts else []
        for name in design.own_parameters:
            support = constraints.ordered_vector if name == "cutpoints" else constraints.positive
            own.append(numpyro.param(name, first[name], constraint=support))
        own += [1 if trials is None else trials] * (family == "binomial")
        response = law_of(family, link, eta, own, parts.get("zeros"))
        with numpyro.handlers.scale(scale=1.0 if weights is None else weights):
            numpyro.sample(design.site, response, obs=y)

    def described(self, data: Data) -> Data:
        """With the raw variables as its covariates, from which the matrices follow."""
        design, labels = self.design, parameter_labels(self.design)
        places = {
            name: [k for array in arrays for k, a in enumerate(data.inputs.rows) if a is array]
            for name, arrays in data.named.items()
        }
        if "variables" not in data.named:  # New rows are not screened.
            return data
        names, values = tuple(design.numeric) or ("1",), data.named["variables"][0]
        factors = {n: design.rows[n].to_numpy() for terms in design.terms for n in terms.factors}
        data = replace(
            data, aliases=labels, strays=design.strays, factors=factors, remedy=self.remedy
        )
        if not (design.numeric and places["row"]) or any(terms.is_pooled for terms in design.terms):
            return replace(data, columns=(Columns(names, values, True),))

        def recoded(inputs: Inputs) -> Inputs:
            arrays = list(inputs.rows)
            rows, raw = (np.asarray(arrays[places[name][0]]) for name in ("row", "variables"))
            values = dict(zip(design.numeric, raw.T, strict=True))
            for place, terms in zip(
                places["X"] + places["Z"] + places["W"], design.terms, strict=True
            ):
                arrays[place] = terms.altered(rows, values) if terms.variables else arrays[place]
            return inputs._replace(rows=tuple(arrays))

        raw = Columns(names, values, True, places["variables"][0])
        return replace(data, columns=(raw,), recoded=recoded)


def axis_labels(design: Design) -> dict[str, list[Any]]:
    """For each site that is an array, the labels along each of its axes."""
    found: dict[str, list[Any]] = {s: [own.columns] for s, (_, own) in design.coefficients.items()}
    if design.recipe.family == "ordinal":
        classes: Any = design.classes
        found["cutpoints"] = [[f"{a}|{b}" for a, b in itertools.pairwise(classes)]]
    for groups in design.groups:
        site, names = groups.site, groups.terms.columns
        found |= {site: [list(groups.names), names], f"sd({site})": [names]}
        found |= {f"corr({site})": [names, names]} if groups.correlated else {}
    return found


def parameter_labels(design: Design) -> dict[str, str]:
    """The lines of a table in order: from an entry's own name, such as beta[1], to the user's."""
    found = {
        f"{site}[{j}]": prefix + name
        for site, (prefix, terms) in design.coefficients.items()
        for j, name in enumerate(terms.columns)
    }
    if design.recipe.family == "ordinal":
        (names,) = axis_labels(design)["cutpoints"]
        found |= {f"cutpoints[{k}]": name for k, name in enumerate(names)}
    else:
        found |= {name: unused(name, design.fixed.columns) for name in design.own_parameters}
    for groups in design.groups:
        site, names, label = groups.site, groups.terms.columns, ":".join(groups.factors)
        found |= {f"sd({site})[{j}]": f"sd({name} | {label})" for j, name in enumerate(names)}
        for i, j in zip(*np.tril_indices(len(names) * groups.correlated, -1), strict=True):
            found[f"corr({site})[{i}, {j}]"] = f"corr({names[j]}, {names[i]} | {label})"
    for groups in design.groups:
        site, names = groups.site, groups.terms.columns
        for g, level in enumerate(groups.names):
            for k, name in enumerate(names):
                own = "" if names == ["Intercept"] else f", {name}"
                found[f"{site}[{g}, {k}]"] = f"{':'.join(groups.factors)}[{level}{own}]"
    return found
