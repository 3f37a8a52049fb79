"""Deciding, from shapes and dependencies alone, what each site of a model is."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..._base.errors import NoObservations, listing
from ..._base.types import Inputs, Shape
from ..._core.program import Layout, Response
from ..._jax.jaxprs import shapes_of
from ..._jax.keys import seeded_key
from ..._jax.numpyro_internals import is_scanned, provenance
from ...distributions import Heckman
from . import families, latents, laws, rules, sites
from .call import Call
from .innovations import has_innovations
from .laws import Group
from .program import TracedProgram
from .quantiles import has_quantiles
from .sites import Site

#: Dependencies on the model's arrays carry this prefix, to tell them from those on sites.
DATA = "\0"
#: Any size of rule shows whether a law has one.
_SOME_NODES = 16
#: A site of group effects has at least _FEWEST_EFFECTS entries, or its scale is not identified.
#: A site of at most _MOST_SCALES entries may hold the scales of other effects.
_FEWEST_EFFECTS, _MOST_SCALES = 3, 8
_KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
_CLASSES = (*rules.LABELS, Heckman)


@dataclass
class _Facts:
    """One site. Its ``parents`` are the free sites and the arrays that its law depends on."""

    role: str  #: param, latent, observed, factor or deterministic
    shape: tuple[int, ...] = ()  #: of its independent entries
    discrete: bool = False
    bounded: bool = False
    num_values: int = 0
    #: It lies in a scan, all of whose outputs seem to depend on all of its inputs.
    scanned: bool = False
    flat: bool = False  #: a latent site whose density is masked out
    normal: bool = False  #: a latent site that is a function of standard Normal innovations
    quantiles: bool = False  #: one of several entries that is so only by its quantile function
    size: int = 0  #: of a latent site, in numbers
    parents: frozenset[str] = frozenset()
    value_parents: frozenset[str] = frozenset()
    support_parents: frozenset[str] = frozenset()
    flag_parents: frozenset[str] = frozenset()  #: of its mask, scale and censoring
    #: Of each array that an observed site's distribution is built from.
    argument_parents: tuple[frozenset[str], ...] = ()


class Structure(NamedTuple):
    program: TracedProgram
    shapes: tuple[Shape, ...]  #: of each response's rows
    data_factors: tuple[str, ...]  #: factors that depend on the data
    lone_data: tuple[str, ...]  #: single observations that depend on a parameter
    #: Responses whose values may depend on these parameters. Only running the model can tell.
    moving_values: dict[str, frozenset[str]]
    outcomes: frozenset[int]  #: the arrays that say what was observed, by position
    guessed_noise: frozenset[str]  #: noise sites that the user did not name
    #: Normal vectors with a fixed law, which may be non-centred effects.
    standard: tuple[str, ...]


def _describe(site: Site) -> _Facts:
    if site["type"] == "param":
        return _Facts("param", bounded=not sites.is_unbounded(site))
    if sites.is_factor(site):
        return _Facts("factor")
    if site["is_observed"]:
        return _Facts("observed", sites.observed(site).shape, scanned=is_scanned(site))
    (law, mask), shape = sites.strip(site["fn"]), sites.shape_of(site)
    plain, normal = site["scale"] is None, has_innovations(site["fn"])
    return _Facts(
        "latent",
        shape[: len(shape) - law.event_dim],
        law.is_discrete,
        not sites.is_unbounded(site),
        len(law.enumerate_support(expand=False)) if isinstance(law, rules.LABELS) else 0,
        flat=mask is False or isinstance(law, dist.ImproperUniform),
        normal=plain and normal,
        quantiles=plain and not normal and math.prod(shape) > 1 and has_quantiles(site["fn"]),
        size=math.prod(shape),
    )


@sites.unvalidated
def _dependencies(site: Site) -> Any:
    """Arrays that depend on all that a site's law does.

    The user's own class need not list its parameters, but its density must use them.
    """
    law = sites.strip(site["fn"])[0]
    if not any(map(sites.is_users, sites.parts(law))):
        return law
    return law, law.log_prob(jnp.zeros(law.shape(), int if law.is_discrete else float))


def _support(law: Any) -> Any:
    """A transform may move its base's bounds, whatever support it declares."""
    bounded = [
        part.transforms
        for part in sites.parts(law)
        if isinstance(part, dist.TransformedDistribution)
        and not sites.is_real(part.base_dist.support)
    ]
    return law.support, bounded


def _facts(call: Call, inputs: Inputs) -> tuple[dict[str, _Facts], dict[str, Any]]:
    facts: dict[str, _Facts] = {}
    scanned: list[str] = []

    def describe(inputs: Inputs) -> tuple[dict[str, Any], dict[str, Any]]:
        trace, guesses = call.guess(inputs)
        for name, site in trace.items():
            if site["type"] == "deterministic":
                facts[name] = _Facts("deterministic")
            elif site["type"] in ("sample", "param") and (site["free"] or site.get("is_observed")):
                facts[name] = _describe(site)
            elif site["type"] == "sample" and is_scanned(site):
                scanned.append(name)
        return {name: trace[name]["value"] for name in facts if trace[name].get("free")}, guesses

    values, guesses = shapes_of(describe, inputs)
    if scanned and any(fact.role == "observed" for fact in facts.values()):
        raise ValueError(
            f"Latent site '{scanned[0]}' lies inside a scan or cond, so each row depends on the "
            "noise of others and there are no independent rows to compare. Condition on lagged "
            "observations instead, or use NUTS."
        )

    def depends(**given: Any) -> dict[str, Any]:
        traced = jax.tree.unflatten(jax.tree.structure(inputs), [given[name] for name in arrays])
        trace = call.run(traced, lambda site: given.get(site["name"]))
        found = {}
        for name, site in trace.items():
            if site["type"] == "deterministic":
                found[name] = [
                    [jnp.asarray(v) for v in jax.tree.leaves(site["value"])],
                    [],
                    [],
                    [],
                    [],
                ]
            elif name in facts and site["type"] == "sample":
                law, mask = sites.strip(site["fn"])
                flags = (mask, site["scale"], getattr(law, "censored", None))
                seen = facts[name].role == "observed"
                built = families.arguments_of(*sites.observed(site)[:2]) if seen else []
                parts = (_dependencies(site), site["value"], _support(law), flags, built)
                found[name] = [list(map(jnp.asarray, jax.tree.leaves(part))) for part in parts]
        return found

    arrays = {f"{DATA}{i}": array for i, array in enumerate(jax.tree.leaves(inputs))}
    for name, (*parts, built) in provenance(depends, **values, **arrays).items():
        fact = facts[name]
        fact.argument_parents = tuple(built)
        fact.parents, fact.value_parents, fact.support_parents, fact.flag_parents = (
            frozenset().union(*part) for part in parts
        )
    return facts, guesses


def _ancestors(facts: dict[str, _Facts], names: Any, through: Any) -> set[str]:
    """All that some sites depend on, directly or by way of the sites in ``through``."""
    found: set[str] = set()
    queue = list(names)
    while queue:
        new = facts[queue.pop()].parents - found
        found |= new
        queue += [name for name in new if name in through]
    return found


def moving_value(name: str, parents: Iterable[str]) -> ValueError:
    return ValueError(
        f"The value observed at site '{name}' depends on {listing(sorted(parents))}. MMD compares "
        "simulated responses with fixed data: observe the data themselves, and move the parameters "
        "into the distribution. To impute missing values, observe the column with obs_mask, as in "
        "x = numpyro.sample(name, law, obs=x, obs_mask=~missing)."
    )


def _responses(facts: dict[str, _Facts], free: set[str]) -> list[str]:
    seen = [name for name, fact in facts.items() if fact.role == "observed"]
    factors = [name for name, fact in facts.items() if fact.role == "factor"]
    for name in seen:
        if (moving := facts[name].value_parents & free) and not facts[name].scanned:
            raise moving_value(name, moving)
    # A conditioned hyperparameter is observed too, but has one entry or no free parent.
    responses = [n for n in seen if np.prod(facts[n].shape) > 1 and facts[n].parents & free]
    if responses:
        return responses
    if factors and not any(facts[name].parents & free for name in seen):
        raise ValueError(
            f"The likelihood is given only by factor '{factors[0]}', which cannot be sampled. "
            "Write it as numpyro.sample(..., obs=y), or build a Simulator."
        )
    if not seen:
        raise NoObservations(
            "The model has no observed site. Pass the response, as in run(key, X, y=y), and make "
            "sure that it reaches numpyro.sample(..., obs=y)."
        )
    if not any(facts[name].parents & free for name in seen):
        raise NoObservations(
            f"No observed site ({listing(seen)}) depends on a parameter to estimate. Pass the "
            "response, as in run(key, X, y=y)."
        )
    raise ValueError(
        f"Each observed site ({listing(seen)}) is a single event, so there are no independent rows "
        "to compare. MMD needs several rows that are independent given the parameters: observe "
        "them in one site, or use NUTS if they are jointly distributed, as in a Gaussian process."
    )


def _groups(facts: dict[str, _Facts], responses: list[str], noise: set[str]) -> list[Group]:
    """Join the observed sites that share noise."""
    members: list[set[str]] = []
    for name in responses:
        own = {name} | (_ancestors(facts, [name], noise) & noise)
        joined = [other for other in members if other & own]
        members = [other for other in members if other not in joined] + [own.union(*joined)]
    groups = []
    for names in members:
        seen = tuple(name for name in facts if name in names - noise)
        latent = tuple(name for name in facts if name in names & noise)
        shape = facts[seen[0]].shape
        if any(facts[name].shape[: len(shape)] != shape for name in names):
            raise ValueError(
                f"Sites {listing(seen + latent)} cannot be simulated row by row, since their "
                f"shapes differ. marginalize needs latent sites with one value per row, {shape}."
            )
        single = len(seen) == len(latent) == 1 and facts[latent[0]].shape == shape
        groups.append(Group(seen, latent, num_values=facts[latent[0]].num_values if single else 0))
    return groups


def _has_path(law: Any) -> bool:
    law = sites.strip(law)[0]
    if law.is_discrete or isinstance(law, (*rules.MIXTURES, *rules.INFLATED, Heckman)):
        return False
    if hasattr(law, "base_dist"):
        return _has_path(law.base_dist)
    return isinstance(law, dist.Levy | dist.Delta) or law.has_rsample


def _kind(law: Any, *, mixed: bool) -> Any:
    law = sites.strip(law)[0]
    if isinstance(law, rules.LABELS):
        return "labels"
    if law.is_discrete:
        return "counts"
    special = (*rules.MIXTURES, *rules.INFLATED, *laws.CENSORED, Heckman)
    return "mixed" if mixed or isinstance(law, special) or rules.has_atoms(law) else "continuous"


def _public_name(site: str, trace: sites.Trace) -> str:
    """``obs_mask`` splits a site in two, and renames both."""
    name = site.removesuffix("_observed")
    return name if f"{name}_unobserved" in trace else site


def _classify(
    program: TracedProgram, inputs: Inputs, facts: dict[str, _Facts], free: set[str]
) -> TracedProgram:
    """Work out which gradient routes each response supports, and its family if it has one."""
    moving = {name for name, fact in facts.items() if fact.support_parents & free}
    discrete = {name for name in program.noise if facts[name].discrete}
    groups, responses, found = [], [], []

    def inspect(theta: jax.Array, inputs: Inputs) -> None:
        trace = program.run(theta, inputs)
        run = partial(program.run, theta, inputs)
        for group in program.groups:
            if group.noise and not moving & {*group.noise, *group.sites}:
                group = replace(group, integration=latents.integration(run, trace, group))
            law = latents.conditional(run, trace, group)
            fns = {name: sites.strip(trace[name]["fn"])[0] for name in group.noise + group.sites}
            name = "+".join(group.sites)
            censored = any(isinstance(fn, laws.CENSORED) for fn in fns.values())
            inner = [part for fn in fns.values() for part in list(sites.parts(fn))[1:]]
            if any(
                isinstance(p, (*laws.CENSORED, dist.IntervalCensoredDistribution)) for p in inner
            ):
                raise ValueError(
                    f"Site '{name}' has censoring inside a mixture or another distribution, whose "
                    "sampler then ignores it. Censor the whole distribution instead."
                )
            discrete_site = any(fn.is_discrete for fn in fns.values())
            if any(isinstance(fn, dist.IntervalCensoredDistribution) for fn in fns.values()) or (
                censored and (group.noise or not laws.works(law.rule, _SOME_NODES) or discrete_site)
            ):
                raise ValueError(
                    f"Site '{name}' is censored in a way that is not supported. Only left and "
                    "right censoring of a continuous scalar response, with no per-row latent, is."
                )
            form = law.closed_form()
            closed = form is not None  # It is known what such a law can do.
            if not closed and not laws.works(law.sample, seeded_key(0)):
                raise ValueError(f"Site '{name}' has a distribution that cannot be sampled.")
            by_path = {n for n, fn in fns.items() if n in moving or isinstance(fn, dist.Delta)}
            simulated = type(law) is laws.Simulated
            dense = not by_path & set(group.sites)
            mixed = bool(discrete & set(group.noise))
            kinds = {_kind(fns[site], mixed=mixed) for site in group.sites}
            pathwise, last = all(_has_path(fn) for fn in fns.values()), group.sites[-1]
            leaf = last if _has_path(fns[last]) and not pathwise else None
            half = sites.is_users(fns[last], "sample") != sites.is_users(fns[last], "log_prob")
            groups.append(
                replace(group, by_path=frozenset(by_path), smooth_leaf=leaf, half_redefined=half)
            )
            responses.append(Response(
                kind=kinds.pop() if len(kinds) == 1 else "mixed",
                density=("approximate" if simulated else "exact") if dense else None,
                pathwise=pathwise,
                score=dense or (
                    simulated and by_path != set(fns) and all(_has_path(fns[n]) for n in by_path)
                ),
                nodes=(closed or laws.works(law.rule, _SOME_NODES))
                and (dense or "counts" not in kinds),
                normal=laws.works(law.normals),
                informative=dense and (closed or laws.works(law.information)),
                spectral=dense and not censored and hasattr(form, "characteristic"),
                tabular=dense and laws.works(law.probabilities),
                censored=censored,
                one_sided=(censored or not sites.is_real(fns[last].support))
                and not any(isinstance(p, _KINKED) for p in sites.parts(fns[last])),
                integrated=group.integration == "nodes",
                has_classes=len(group.sites) == 1 and isinstance(fns[last], _CLASSES),
                opaque=simulated or any(map(sites.is_users, [*fns.values(), *inner])),
                sites=tuple(_public_name(site, trace) for site in group.sites),
            ))  # fmt: skip
            if not (group.noise or responses[-1].opaque or facts[last].flag_parents & free):
                moves = [bool(parents & free) for parents in facts[last].argument_parents]
                found.append(families.family_of(*sites.observed(trace[last])[:2], moves))

    shapes_of(inspect, jax.ShapeDtypeStruct((program.layout.size,), float), inputs)
    cut = tuple(filter(None, found))
    cut = cut if len(cut) == len(groups) else ()
    return replace(program, groups=tuple(groups), responses=tuple(responses), families=cut)


def _with_effects(
    program: TracedProgram, facts: dict[str, _Facts]
) -> tuple[TracedProgram, tuple[str, ...]]:
    """The program that knows its centred effects, and the sites that may be non-centred ones."""
    names = set(program.names)
    vectors = [n for n in program.priors if n in names and facts[n].size >= _FEWEST_EFFECTS]
    # Coefficients whose prior merely scales with the response's own spread are not effects.
    pooled = [
        name
        for name in vectors
        if facts[name].parents & program.hyper
        or (facts[name].parents & names and (program.call.gathers or name.endswith("_decentered")))
    ]
    # A vector of scales, as under a horseshoe, sets other sites' laws and is no set of effects.
    felt = {name for name in pooled if facts[name].quantiles and name not in program.hyper}
    normal = [name for name in vectors if facts[name].normal or name in felt]
    others = [name for name in program.priors if name not in normal]
    blocked = any(name in pooled and facts[name].size > _MOST_SCALES for name in others) or any(
        facts[name].parents & set(pooled) for name in others
    )
    # `LocScaleReparam` declares how far it centres a site as a parameter, unless that is given.
    gauges = {n for n in names if f"{n.removesuffix('_centered')}_decentered" in pooled} - {*pooled}
    program = replace(program, pooled=frozenset(pooled), gauges=frozenset(gauges))
    if blocked:
        return program, ()
    standard = tuple(name for name in normal if not facts[name].parents & names)
    return replace(program, effects=tuple(name for name in pooled if name in normal)), standard


@lru_cache(maxsize=64)
def structure(
    call: Call,
    marginalize: frozenset[str] | None,
    not_noise: frozenset[str],
    *,
    use_priors: bool,
) -> Structure:
    """Sort a model's sites into responses, per-row noise, parameters and priors.

    ``not_noise`` holds sites that only look like per-row noise.
    """
    inputs = call.shapes
    facts, guesses = _facts(call, inputs)
    latent = {name for name, fact in facts.items() if fact.role == "latent"}
    free = latent | {name for name, fact in facts.items() if fact.role == "param"}
    responses = _responses(facts, free)
    fixed = [n for n, f in facts.items() if f.role in ("observed", "factor") and n not in responses]
    # Any other latent is a prediction, like the missing part under obs_mask: it says nothing.
    relevant = _ancestors(facts, responses + fixed, latent)
    unused = {n for n in latent - relevant if facts[n].parents & free or facts[n].discrete}
    unused |= {n for n in latent - relevant if n.endswith("_unobserved")}
    # A random neural module declares its weights as a param, and then samples them instead.
    unused |= {n for n in free - relevant if n.endswith("$params")}

    if marginalize is None:
        noise = {
            name
            for response in responses
            for name in _ancestors(facts, [response], latent) & latent - not_noise
            if facts[name].shape[: len(facts[response].shape)] == facts[response].shape
        }
    elif unknown := marginalize - latent:
        raise ValueError(
            f"marginalize names {listing(sorted(unknown))}, but the model's latent sample sites "
            f"are {listing(sorted(latent)) or 'none'}."
        )
    else:
        noise = set(marginalize)
    if flat := sorted(name for name in noise if facts[name].flat):
        raise ValueError(
            f"Latent site '{flat[0]}' has a value for each row, but its density is masked out or "
            "improper, so it cannot be simulated. Give it a proper law, or pass marginalize=[] to "
            "estimate it."
        )
    parameters = [name for name in facts if name in free - noise - unused]
    if discrete := [name for name in parameters if facts[name].discrete]:
        raise ValueError(
            f"Latent site '{discrete[0]}' is discrete but is not noise of a single row, so it can "
            "be neither simulated nor estimated by gradients. Condition on it, and compare the "
            "fits for its values with fit.score."
        )
    if not parameters:
        raise ValueError("The model has no parameter to estimate.")
    factors = [name for name in fixed if facts[name].role == "factor"]
    priors = factors + [n for n in parameters + fixed if use_priors and n not in factors]
    priors = [name for name in priors if facts[name].role != "param"]
    if tangled := [name for name in priors if facts[name].parents & noise]:
        raise ValueError(
            f"Site '{tangled[0]}' depends on {listing(sorted(facts[tangled[0]].parents & noise))}, "
            "which is simulated row by row. Pass marginalize=[] to estimate it instead."
        )
    unsampled = noise | {name for name in unused if name.endswith("_unobserved")}
    for name, fact in facts.items():  # A site comes after those that it depends on.
        if fact.parents & unsampled and name not in responses:
            unsampled.add(name)
    direct = _ancestors(facts, responses, noise)
    program = TracedProgram(
        call=call,
        layout=Layout.of({name: guesses[name] for name in parameters}),
        bounded=frozenset(name for name in parameters if facts[name].bounded),
        hyper=frozenset(name for name in parameters if name in relevant - direct),
        groups=tuple(_groups(facts, responses, noise)),
        priors=tuple(priors),
        has_prior=bool(priors),
        derived=tuple(
            name
            for name, fact in facts.items()
            if fact.role == "deterministic" and not fact.parents & (noise | unused)
        ),
        derived_from_noise=tuple(
            name
            for name, fact in facts.items()
            if fact.role == "deterministic" and fact.parents & noise and not fact.parents & unused
        ),
        unsampled=frozenset(unsampled),
        sampled=frozenset(name for name in parameters if name in latent),
    )
    program = _classify(program, inputs, facts, free)
    program, standard = _with_effects(program, facts)

    def arrays(parents: frozenset[str]) -> set[int]:
        return {int(name[1:]) for name in parents if name.startswith(DATA)}

    outcomes = [arrays(facts[n].value_parents | facts[n].flag_parents) for n in responses]
    return Structure(
        program,
        tuple(facts[group.sites[0]].shape for group in program.groups),
        tuple(
            name for name in factors if arrays(facts[name].parents) or not jax.tree.leaves(inputs)
        ),
        tuple(name for name in fixed if name not in factors and facts[name].parents & free),
        {n: parents for n in responses if (parents := facts[n].value_parents & free)},
        frozenset().union(*outcomes),
        frozenset(noise if marginalize is None else ()),
        standard,
    )
