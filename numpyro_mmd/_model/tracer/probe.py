"""The checks of a model that need the data's values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from ..._base.errors import warn, which_rows
from ..._base.types import Array, Inputs, Params
from ..._core.program import COUNT_SPREAD, ravel
from ..._jax.batches import Batches, Whole
from ..._jax.cache import compiled
from ..._jax.devices import fetch, finite_rows, is_sharded, take_rows
from ..._jax.fingerprint import ROUNDING, agree
from . import indices, laws, sites
from .effects import MOST_OTHERS, non_centred, rescalable
from .program import TracedProgram
from .structure import Structure, moving_value

#: The generic point is first guess + shrink * N(0, _SHIFT²). ``shrink`` is the first of _SHRINKAGE
#: at which the model does not overflow, as it may with covariates in large units.
_SHIFT, _SHRINKAGE = 0.3, (1, 1e-3, 1e-6, 1e-9, 1e-13, 0)
#: A count with at most this number of trials is treated as a label.
COARSE = 2
#: A log and its exponential change a log-density by far less than this.
_REBUILT = 1e-6
#: Intermediate values per row, which sets the size of a block.
_COST = 32
#: The number of rows that are each evaluated on their own.
_NUM_SINGLE_ROWS = 4
#: A quadrature rule is compared with _CHECKED_DRAWS / rows + _FEWEST_DRAWS draws in each of
#: _CHECKED_ROWS rows. That detects a shift of about 3% of the spread.
_CHECKED_NODES, _CHECKED_DRAWS, _CHECKED_ROWS, _FEWEST_DRAWS = 128, 2**15, 256, 32
#: The two agree if abs(mean difference) < _CRITICAL_Z * standard error + _RULE_ERROR.
_CRITICAL_Z, _RULE_ERROR = 5, 2e-3


class SiteRows(NamedTuple):
    """One observed site, by row."""

    y: Any
    mask: Any
    scale: Any
    inside: Any
    log_prob: Any  #: given placeholders for any noise
    coarse: Any
    #: Whether the response's family, if it has one, gives that density from the predictors.
    rebuilt: Any = True
    censored: Any = 0  #: 1 where the response lies above its value, and -1 where below

    @property
    def active(self) -> np.ndarray:
        return self.mask & (self.scale > 0)


class Probe(NamedTuple):
    """The model at one point."""

    guess: np.ndarray  #: the first guess
    theta: np.ndarray
    sites: dict[str, SiteRows]
    values: Params  #: the parameters on their own scale
    log_prior: np.ndarray


def _at(program: TracedProgram, theta: Array, inputs: Inputs, guess: Array) -> Probe:
    trace, found = program.run(theta, inputs), {}
    for t, group in enumerate(program.groups):
        for name in group.sites:
            law, shape, y, mask, scale = sites.observed(trace[name])
            family = laws.Family.of(trace[name])
            inside = family.contains(y) | (name in group.by_path)
            coarse = jnp.asarray(law.is_discrete and not law.event_shape)
            if law.is_discrete and not law.event_shape:
                coarse &= getattr(law.support, "upper_bound", jnp.inf) <= COARSE
            (log_prob, censored), rebuilt = family.log_likelihood(y), jnp.ones(len(y), bool)
            side = (censored != 0) * (1 if getattr(family, "upper", True) else -1)
            if program.families and not (own := program.families[t]).is_closed:
                again = own.law(own.predictors(law, shape)).log_likelihood(y)[0]
                rebuilt = jnp.isclose(again, log_prob, _REBUILT, _REBUILT) | ~jnp.isfinite(log_prob)
            coarse = jnp.broadcast_to(coarse, shape).ravel()
            found[name] = SiteRows(y, mask, scale, inside, log_prob, coarse, rebuilt, side)
    values = {name: trace[name]["value"] for name in program.names}
    return Probe(guess, theta, found, values, program.prior_of(trace, theta))  # type: ignore[arg-type]


@compiled()
def _read(program: TracedProgram, shift: Array, blocks: list[Inputs]) -> tuple[list, Any]:
    """A probe of each block, and the first one's indices that are out of range."""
    found, error = [], None
    for inputs in blocks:
        guesses = program.call.guess(inputs)[1]
        guess = ravel({name: guesses[name] for name in program.names})
        found.append(_at(program, guess + shift, inputs, guess))
    if program.call.gathers:
        error = indices.index_error(program.call, frozenset(), found[0].values, blocks[0])
    return found, error


def _probes(program: TracedProgram, shift: Array, blocks: list[Inputs]) -> list[Probe]:
    return _read(program, shift, blocks)[0]


def _few_rows(program: TracedProgram, batches: Batches, inputs: Inputs) -> list[Inputs]:
    """A few rows, if the model is sliced. One program probes them beside each block."""
    if isinstance(batches, Whole):
        return []
    return [take_rows(inputs, np.zeros(len(program.call.shapes.rows[0]), int))]


def _probed(program: TracedProgram, batches: Batches, inputs: Inputs, shift: Array) -> Probe:
    """At the first guess plus ``shift``."""
    last: list[Probe] = []
    few = _few_rows(program, batches, inputs)

    def sites_of(block: Inputs) -> dict[str, SiteRows]:
        last[:] = _probes(program, shift, [block, *few])
        return last[0].sites

    found = batches.collect(sites_of, inputs, _COST)
    return fetch(last[0]._replace(sites={}))._replace(sites=found)


def at_a_generic_point(program: TracedProgram, batches: Batches, inputs: Inputs) -> Probe:
    """Probe the model near the first guess, where nothing cancels."""
    shift = _SHIFT * np.random.default_rng(0).normal(size=program.layout.size)
    for size in _SHRINKAGE:
        found = _probed(program, batches, inputs, size * shift)
        usable = [
            np.isfinite(rows.log_prob[rows.active & rows.inside & finite_rows(rows.y)])
            for rows in found.sites.values()
        ]
        if any(g.by_path for g in program.groups) or all(u.sum() >= u.size / 2 for u in usable):
            return found
    return _probed(program, batches, inputs, shift)


def is_the_same_on(
    program: TracedProgram, batches: Batches, inputs: Inputs, seen: Probe, some: np.ndarray
) -> bool:
    """Whether some rows give the same laws and prior as among the rest, together and alone.

    A row alone shows up a statistic, such as a minimum, that any large subset would share.
    """
    block = next(batches.blocks(inputs, _COST))[1]
    for index in (some, *(np.full(len(some), row) for row in some[:_NUM_SINGLE_ROWS])):
        part = fetch(
            _probes(program, seen.theta - seen.guess, [block, take_rows(inputs, index)])[1]
        )
        if not agree(seen._replace(sites=take_rows(seen.sites, index)), part):
            return False
    return True


@compiled()
def _leaks(program: TracedProgram, theta: Array, inputs: Inputs) -> dict[str, jax.Array]:
    """For each noise site, whether redrawing it in some rows changes the law of others."""
    found = {}
    for group in program.groups:
        names = group.noise + group.sites

        def log_probs(redrawn: str | None, keep: Array, group: Any = group) -> jax.Array:
            def choose(site: sites.Site) -> Any:
                if site["name"] != redrawn:
                    return None
                value = sites.drawn(site, jax.random.key(0))
                rows = [v.reshape(len(keep), -1) for v in (sites.placeholder(site), value)]
                mixed = jnp.where(keep[:, None], rows[0], rows[1])
                return mixed.reshape(value.shape).astype(value.dtype)

            trace = program.run(theta, inputs, choose)
            return jnp.stack([
                laws.Family.of(trace[name]).log_prob(sites.observed(trace[name]).y)
                for name in group.sites
            ])  # fmt: skip

        if group.noise:
            n = len(sites.observed(program.run(theta, inputs)[names[-1]]).y)
            keep = np.random.default_rng(0).permutation(n) < n // 2
            before = log_probs(None, keep)
            for name in group.noise:
                same = jnp.isclose(log_probs(name, keep), before, rtol=ROUNDING, equal_nan=True)
                found[name] = jnp.any(~same & keep)
    return found


def leaking_noise(program: TracedProgram, inputs: Inputs) -> set[str]:
    if not any(group.noise for group in program.groups):
        return set()
    theta = at_a_generic_point(program, Whole(0), inputs).theta
    return {name for name, leaks in fetch(_leaks(program, theta, inputs)).items() if leaks}


def with_effects(found: Structure, batches: Batches, inputs: Inputs, seen: Probe) -> TracedProgram:
    """The program that knows its non-centred effects too."""
    program, block = found.program, next(batches.blocks(inputs, _COST))[1]
    few, rng = _few_rows(program, batches, inputs), np.random.default_rng(0)

    def some_rows(like: Inputs) -> Inputs:
        """In a size that is compiled already."""
        return take_rows(inputs, rng.integers(batches.num_rows, size=len(like.rows[0])))

    few = list(map(some_rows, few))

    def log_probs(theta: np.ndarray, blocks: Sequence[Inputs] = (block,), part: int = -1) -> Any:
        found = (_probes(program, theta - seen.guess, [each, *few])[part] for each in blocks)
        return np.concatenate([fetch(s.log_prob) for each in found for s in each.sites.values()])

    blocks = [block]
    if few and batches.parts == 1 and found.standard:
        blocks = [some_rows(block) for _ in range(0, 4 * MOST_OTHERS, len(block.rows[0]))]
    many = partial(log_probs, blocks=blocks, part=0)
    more = non_centred(program, found.standard, seen.theta, log_probs, many)
    if not (more or program.effects) and found.standard:
        more = rescalable(program, found.standard, seen.theta, many)
    return replace(program, effects=program.effects + more, pooled=program.pooled | set(more))


def check_values(found: Structure, batches: Batches, inputs: Inputs, seen: Probe) -> None:
    """Refuse an observed value that changes with the parameters."""
    for name, parents in found.moving_values.items():
        other = _probed(found.program, batches, inputs, seen.guess - seen.theta + _SHIFT)
        if not agree(other.sites[name].y, seen.sites[name].y):
            raise moving_value(name, parents)


def check_weights(seen: Probe) -> None:
    for name, rows in seen.sites.items():
        if (bad := rows.mask & ~(np.isfinite(rows.scale) & (rows.scale >= 0))).any():
            raise ValueError(
                f"Site '{name}' has a weight (its scale) that is negative, missing or infinite in "
                f"{which_rows(bad)}. Give such a row a weight of 0, or drop it."
            )


def check_indices(program: TracedProgram, batches: Batches, inputs: Inputs, seen: Probe) -> None:
    for _, block in batches.blocks(inputs, _COST) if program.call.gathers else ():
        blocks = [block, *_few_rows(program, batches, inputs)]
        indices.refuse(_read(program, seen.theta - seen.guess, blocks)[1])


@compiled(static=2)
def _rule_against_sampler(program: TracedProgram, t: int, theta: Array, inputs: Inputs) -> Any:
    """Bounded moments of the draws (draws, moments), less their expectations under the rule."""
    law = program.conditionals(theta, inputs)[t]
    points, weights, _, centre, spread = law.rule(_CHECKED_NODES)

    def moments(values: Array) -> jax.Array:
        z = (values - centre) / jnp.maximum(spread, COUNT_SPREAD * jnp.all(points % 1 == 0))
        return jnp.stack([jnp.tanh(z), jnp.exp(-(z**2) / 2), 1 / (1 + z**2)], -1).sum(-2)

    expected = jnp.sum(weights[..., None] * jnp.nan_to_num(moments(points)), axis=0)
    keys = jax.random.split(law.key(0), _CHECKED_DRAWS // len(centre) + _FEWEST_DRAWS)
    return jax.lax.map(lambda key: jnp.nanmean(moments(law.sample(key)) - expected, 0), keys)


def with_checked_rules(
    program: TracedProgram, batches: Batches, inputs: Inputs, theta: np.ndarray
) -> TracedProgram:
    """Without the quadrature of any law of the user's own whose sampler disagrees with it.

    Its weights come from the law's density, so this checks all three against each other.
    """
    groups, responses = list(program.groups), list(program.responses)
    for t, response in enumerate(responses):
        if response.opaque and response.nodes:
            some = np.random.default_rng(0).integers(batches.num_rows, size=_CHECKED_ROWS)
            gaps = fetch(
                _rule_against_sampler(program, t, theta, batches.covering(inputs, some)[0])
            )
            if not np.all(np.abs(gaps.mean(axis=0)) < _CRITICAL_Z * stats.sem(gaps) + _RULE_ERROR):
                if groups[t].half_redefined:
                    warn(
                        f"At site '{response.name}' the distribution's sample and log_prob "
                        "disagree: its class overrides one and inherits the other. This fit "
                        "follows sample, where NUTS follows log_prob. Override both."
                    )
                groups[t] = replace(groups[t], has_rule=False)
                responses[t] = replace(response, nodes=False)
    return replace(program, groups=tuple(groups), responses=tuple(responses))


def without_nan(program: TracedProgram, batches: Batches, inputs: Inputs, seen: Probe) -> Inputs:
    """Refuse NaN that the model uses, and fill in the rest, which would still poison gradients."""
    probed = partial(_probed, program, batches)
    holes = [~finite_rows(array) for array in inputs.rows]
    for name, rows in seen.sites.items():
        bad = ~finite_rows(rows.y)
        suspect = [hole for hole in holes if len(hole) == len(bad) and hole.any()]
        doubtful = np.zeros_like(bad)  # The generic point may cause NaN, so try the guess too.
        if not inputs.rows or any(not finite_rows(a).all() for a in inputs.shared):
            doubtful = np.isnan(rows.log_prob) & rows.inside
        elif suspect:
            bad |= np.any(suspect, axis=0) & ~np.isfinite(rows.log_prob) & rows.inside
            arrays = [a for a in inputs.rows if not is_sharded(a) and len(a) == len(bad)]
            doubtful |= np.any([np.isinf(a).reshape(len(a), -1).any(1) for a in arrays], axis=0)
        if doubtful.any():
            bad |= doubtful & np.isnan(probed(inputs, 0 * seen.theta).sites[name].log_prob)
        if (bad := bad & rows.active).any():
            raise ValueError(
                f"Site '{name}' has NaN or infinite data in {which_rows(bad)}. Drop those rows, "
                "or mask them with `with numpyro.handlers.mask(mask=...)` around the site."
            )
    if not any(hole.any() for hole in holes):
        return inputs

    def filled(array: Array, hole: np.ndarray) -> Array:
        if not hole.any():
            return array
        library: Any = jnp if is_sharded(array) else np
        return library.where(library.isfinite(array), array, array[np.argmin(hole)])

    clean = inputs._replace(rows=tuple(map(filled, inputs.rows, holes)))
    before, after = seen.sites, probed(clean, seen.theta - seen.guess).sites
    used = [[r[name].log_prob[before[name].active] for name in before] for r in (before, after)]
    # A model that tests for NaN itself must go on seeing it.
    return clean if agree(*used) else inputs
