"""The working likelihood, which supplies the start and the solver's metric but not the estimate.

Where a response has no usable density, it is that of a Normal with the simulator's own mean and
variance. A row's *excess NLL* is how far its log-likelihood falls below what the model expects for
that row: ``(z² - 1) / 2`` for a Normal.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._compute.backends import namespace
from .._compute.batches import BLOCK_BUDGET
from .._compute.cache import compiled
from .._compute.devices import take_rows
from .._compute.sums import total
from .._core.data import Block
from .._core.program import (
    DENSITY_DRAWS,
    Conditional,
    Eta,
    Laws,
    Program,
    Response,
    pad_rows,
    usable_draws,
)
from .._core.types import Array, Inputs
from .._paper.gradients import weighted_nodes
from .predictors import Jacobian
from .problem import Problem, Roots
from .rows import Families, blocks
from .tuning import PLAUSIBLE

#: Nodes for a row's information. Three are exact for a Normal, and five serve a mixture of them.
_NORMAL_NODES, _MIXTURE_NODES, _NODES = 3, 5, 16
#: Draws for a row's mean and variance, or its information from an exact or an approximate density.
#: The rows' errors average out, and an approximate density is itself an average.
_MOMENT_DRAWS, _EXACT_DRAWS, _APPROXIMATE_DRAWS = 16, 8, 4
#: A gradient costs about this many evaluations.
GRADIENT_COST = 4
#: A family's derivatives take about this many values for each node and predictor.
_ETA_COST = 16
#: Derivatives are mostly wanted for few rows, so their calls are kept small by this least cost.
_LEAST_DERIVATIVE_COST = 512
#: The fewest rows for which a call's overhead is small.
_FEWEST_ROWS = 256
#: Many small tasks in one call each repeat the work on theta and the shared inputs. With more such
#: numbers than this, and more rows than a random subset has, each theta takes whole blocks instead.
_SHARED_WORK, _SUBSET_ROWS = 2**10, 64

Detail = Literal["value", "excess_nll", "derivatives"]


class View(NamedTuple):
    """The working likelihood by row and response, (..., T)."""

    log_prob: Any
    excess_nll: Any = None  #: this and the entropy need the detail ``excess_nll``
    entropy: Any = None  #: the excess_nll is ``-log_prob - entropy``; infinite if undefined
    scores: Any = None  #: (..., T, p); this and the roots need the detail ``derivatives``
    roots: Any = None  #: (..., T, k, p); ``roots.T @ roots`` is the Fisher information


def _num_nodes(response: Response) -> int:
    if response.informative:
        return _NORMAL_NODES
    if response.density is None:
        return _NORMAL_NODES if response.nodes else _MOMENT_DRAWS
    if response.nodes and response.normal:
        return _NORMAL_NODES if response.kind == "continuous" else _MIXTURE_NODES
    if response.nodes:
        return _NODES
    return _EXACT_DRAWS if response.density == "exact" else _APPROXIMATE_DRAWS


def _draws(law: Conditional, count: int) -> tuple[Array, Array]:
    # An approximate density averages over the noise of key 0 too. So it cannot miss these draws,
    # which would give them enormous scores.
    return usable_draws(law.samples(law.key(0), count))


def _normal_terms(points: Array, weights: Array, y: Array) -> tuple[Array, Array, Array]:
    """`_terms` of a Normal with the points' mean and variance."""
    share = (weights / weights.sum(axis=0))[..., None]
    mean = jnp.sum(share * points, axis=0)
    variance = jnp.sum(share * (points - mean) ** 2, axis=0)
    sd = jnp.sqrt(jnp.where(variance == 0, 1, variance))
    squares = ((y - mean) / sd) ** 2
    roots = jnp.moveaxis(points * stop_gradient(jnp.sqrt(share) / sd), 1, 0).reshape(len(y), -1)
    return -jnp.sum(squares / 2 + jnp.log(sd), axis=1), jnp.sum(0.5 + jnp.log(sd), axis=1), roots


def _terms(response: Response, law: Conditional, y: Array) -> tuple[Array, Array, Array]:
    """Log-likelihood, entropy, and values (n, k) whose Jacobian is a root of the information."""
    if response.informative:
        (log_prob, censored), (entropy, values) = law.log_likelihood(y), law.information()
        return log_prob, jnp.where(censored, 1, entropy + law.stretch(y)), values
    m = _num_nodes(response)
    if not response.density:
        points, weights = law.rule(m)[:2] if response.nodes else _draws(law, m)
        return _normal_terms(points, weights, y)
    log_prob, censored = law.log_likelihood(y)
    if response.nodes and not response.integrated:  # Few nodes cannot follow a wide latent.
        (_, weights, _), at_nodes = weighted_nodes(law, law, m)
    else:
        points, weights = _draws(law, m)
        at_nodes = jax.vmap(law.log_prob)(stop_gradient(points))
    expected = total(weights * at_nodes)
    roots: Array = (jnp.sqrt(weights) * (at_nodes - expected)).T
    if response.density == "approximate" and response.pathwise:
        # Such a density grows spikes, and so infinite information, as the leaf's noise shrinks.
        roots = _normal_terms(*_draws(law, _MOMENT_DRAWS), y)[2]
    return log_prob, jnp.where(censored, 1, -expected), roots


def row_terms(program: Laws, theta: Array, inputs: Inputs, y: Any) -> tuple[Array, Array, Array]:
    laws = program.conditionals(theta, inputs)
    log_probs, entropies, roots = zip(*map(_terms, program.responses, laws, y), strict=True)
    k = max(root.shape[1] for root in roots)
    padded = [jnp.pad(root, [(0, 0), (0, k - root.shape[1])]) for root in roots]
    return pad_rows(list(log_probs)), pad_rows(list(entropies)), pad_rows(padded)


def _summary(log_prob: Array, entropy: Array) -> View:
    xp = namespace(log_prob, entropy)
    log_prob, defined = xp.where(xp.isfinite(log_prob), log_prob, -np.inf), xp.isfinite(entropy)
    excess_nll = xp.where(defined, -log_prob - entropy, np.inf)
    return View(log_prob, excess_nll, xp.where(defined, entropy, np.inf))


class InEta(NamedTuple):
    """One response's working likelihood by row, with its derivatives in the k predictors."""

    log_prob: Any
    entropy: Any = None
    scores: Any = ()  #: k arrays
    roots: Any = ()  #: m lists of k arrays, with None for 0


def _by_autodiff(families: Families, t: int, eta: Eta, y: Array) -> tuple[Array, ...]:
    """Each row's terms depend on its own η alone, so one shift of all rows gives their slopes."""

    def terms(shift: jax.Array) -> tuple[Any, Any]:
        law = families.families[t].law(Eta([v + shift[j] for j, v in enumerate(eta[0])], eta[1]))
        log_prob, entropy, roots = _terms(families.responses[t], law, y)
        return (log_prob, roots), (log_prob, jnp.broadcast_to(entropy, len(y)))

    slopes, values = jax.jacfwd(terms, has_aux=True)(jnp.zeros(len(eta.values)))
    return *values, *slopes


def in_eta(problem: Problem, t: int, detail: Detail, eta: Eta, y: np.ndarray) -> InEta:
    """``y`` is (..., d), and broadcasts against the predictors."""
    families = Families.of(problem.program)
    if (family := families.families[t]).is_closed:
        law, y = family.on_host(eta), y[..., 0]
        if detail == "value":
            return InEta(law.density(y))
        if detail == "excess_nll":
            return InEta(law.density(y), law.entropy())
        own = law.linked([np.sqrt(precision) for precision in law.precisions()])
        roots = [[root if i == j else None for j in range(len(own))] for i, root in enumerate(own)]
        return InEta(law.density(y), law.entropy(), law.linked(law.scores(y)), roots)
    shape = np.broadcast_shapes(eta.values[0].shape, y.shape[:-1])
    flat = Eta(*([np.broadcast_to(a, shape).ravel() for a in part] for part in eta))
    y = np.broadcast_to(y, (*shape, y.shape[-1])).reshape(-1, y.shape[-1])
    cost = _cost(families.responses[t], y.shape[1]) * _ETA_COST * len(eta.values)
    found = families.apply(_by_autodiff, (t,), (flat, y), cost, on_host=False)
    log_prob, entropy, scores, roots = (
        np.moveaxis(a, 0, -1).reshape(*a.shape[1:], *shape) for a in found
    )
    return InEta(log_prob, entropy, scores, roots)


def _cut_view(problem: Problem, detail: Detail, thetas: np.ndarray, index: np.ndarray) -> View:
    assert problem.predictor is not None
    data, shape = problem.data, (len(thetas), index.shape[-1], len(problem.data.y))
    log_prob, entropy = np.empty(shape), np.zeros(shape)
    parts: list[tuple[InEta, Jacobian]] = []
    for t, (eta, jacobian) in enumerate(problem.predictor.at(thetas, index)):
        parts.append((found := in_eta(problem, t, detail, eta, data.y[t][index]), jacobian))
        log_prob[..., t], entropy[..., t] = (
            found.log_prob,
            0 if detail == "value" else found.entropy,
        )
    if detail == "value":
        return View(np.where(np.isfinite(log_prob), log_prob, -np.inf))
    if detail == "excess_nll":
        return _summary(log_prob, entropy)
    scores = np.zeros((*shape, problem.size))
    roots = np.zeros((*shape, max(len(found.roots) for found, _ in parts), problem.size))
    for t, (found, jacobian) in enumerate(parts):
        jacobian.by_row(found.scores, scores[:, :, t])
        for i, factors in enumerate(found.roots):
            jacobian.by_row(factors, roots[:, :, t, i])
    return _summary(log_prob, entropy)._replace(scores=scores, roots=roots)


def _view(program: Program, detail: Detail, theta: Array, inputs: Inputs, y: Any) -> View:
    def terms(theta: Array) -> tuple[Any, Any]:
        log_prob, entropy, roots = row_terms(program, theta, inputs, y)
        return (log_prob, roots), _summary(log_prob, entropy)

    if detail != "derivatives":
        view = terms(theta)[1]
        return view if detail == "excess_nll" else View(view.log_prob)
    (scores, roots), view = jax.jacfwd(terms, has_aux=True)(theta)
    return view._replace(scores=scores, roots=roots)


@compiled(static=3)
def _views(program: Program, detail: Detail, axis: int | None, thetas: Array, rows: Any) -> View:
    """One view per theta: of its own rows along ``axis``, or else all of the same rows."""
    if program.factorises:  # Two batches of LAPACK calls at once can deadlock jaxlib's threads.

        def one(k: jax.Array) -> View:
            return _view(
                program, detail, thetas[k], *(rows if axis is None else take_rows(rows, k))
            )

        return jax.lax.map(one, jnp.arange(len(thetas)))
    axes: Any = (0, Inputs(axis, None), axis)  # type: ignore[arg-type]
    return jax.vmap(partial(_view, program, detail), axes)(thetas, *rows)


@compiled(static=2)
def _block_view(program: Program, detail: Detail, theta: Array, block: Block) -> View:
    return _view(program, detail, theta, block.inputs, block.y)


def _without_overflow(view: View) -> View:
    """A row whose derivatives overflow counts as undefined. NumPy checks that faster than XLA."""
    if np.isfinite(np.vdot(view.scores, view.scores) + np.vdot(view.roots, view.roots)):
        return view
    squares = np.einsum("...p,...p", view.scores, view.scores)
    valid = np.isfinite(squares + np.einsum("...kp,...kp->...", view.roots, view.roots))
    return view._replace(
        excess_nll=np.where(valid, view.excess_nll, np.inf),
        scores=np.where(valid[..., None], view.scores, 0),
        roots=np.where(valid[..., None, None], view.roots, 0),
    )


def plausible(excess_nll: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights of the rows that the model accounts for, or of its better half."""
    limit = PLAUSIBLE
    if weights[excess_nll <= limit].sum() < weights.sum() / 2:
        limit = np.quantile(excess_nll, 0.5, weights=weights, method="inverted_cdf")
    return weights * ((excess_nll <= limit) & np.isfinite(excess_nll))


def _cost(response: Response, dimension: int) -> int:
    each = {None: dimension, "exact": 1, "approximate": DENSITY_DRAWS}[response.density]
    return _num_nodes(response) * (DENSITY_DRAWS if response.integrated else 1) * each


def row_cost(problem: Problem) -> int:
    """How many numbers one row's likelihood takes. Its derivatives take p times as many."""
    pairs = zip(problem.program.responses, problem.data.y, strict=True)
    return sum(_cost(response, y.shape[1]) for response, y in pairs)


def _whole_view(problem: Problem, detail: Detail, thetas: np.ndarray, index: np.ndarray) -> View:
    """Of a model that is compiled whole."""
    data, index = problem.data, np.broadcast_to(index, (len(thetas), index.shape[-1]))
    cost = row_cost(problem)
    if detail == "derivatives":
        cost = max(cost * problem.size, _LEAST_DERIVATIVE_COST)
    elif all(response.informative for response in problem.program.responses):
        detail = "excess_nll"  # It costs little more than the value, and saves a compilation.
    shared = problem.size + sum(np.size(a) for a in data.inputs.shared)
    if shared > _SHARED_WORK and index.shape[1] > _SUBSET_ROWS:
        parts = [
            problem.collect_rows(partial(_block_view, problem.program, detail, theta), rows, cost)
            for theta, rows in zip(thetas, index, strict=True)
        ]
        return jax.tree.map(lambda *each: np.stack(each), *parts)
    function = partial(_views, problem.program, detail)
    return problem.batches.over_candidates(function, thetas, (data.inputs, data.y), index, cost)


def view(problem: Problem, detail: Detail, thetas: np.ndarray, index: np.ndarray) -> View:
    """The view from each of B thetas, of its own rows (B, R) or of common ones (R,)."""
    data, excused = problem.data, detail != "value"
    if problem.predictor is None:
        found = _whole_view(problem, detail, thetas, index)
    else:
        parts = [
            _cut_view(problem, detail, thetas, index[..., part])
            for part in blocks(problem, index.shape[-1])
        ]
        found = parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.hstack(a), *parts)
    found = _without_overflow(found) if detail == "derivatives" else found
    if excused and (rarity := problem.rarity) is not None:
        found = found._replace(
            excess_nll=found.excess_nll - rarity[index], entropy=found.entropy + rarity[index]
        )
    if (inside := data.inside[index]).all():
        return found
    excess_nll = None if found.excess_nll is None else np.where(inside, found.excess_nll, np.inf)
    return found._replace(log_prob=np.where(inside, found.log_prob, -np.inf), excess_nll=excess_nll)


@dataclass(frozen=True)
class _Recomputed:
    """An iterable that is too large to keep, and so is made afresh each time that it is read."""

    make: Callable[[], Iterator[Roots]]

    def __iter__(self) -> Iterator[Roots]:
        return self.make()


def roots(problem: Problem, theta: np.ndarray) -> Iterable[Roots]:
    """Every row's information, in chunks."""
    data, cost = problem.data, row_cost(problem) * problem.size
    size = problem.batches.rows_computed(
        max(BLOCK_BUDGET // GRADIENT_COST // cost, _FEWEST_ROWS, 2 * problem.size)
    )

    def chunks() -> Iterator[Roots]:
        for index in np.array_split(np.arange(data.num_rows), math.ceil(data.num_rows / size)):
            found = view(problem, "derivatives", theta[None], index)
            yield Roots(index, plausible(found.excess_nll[0], data.weights[index]), found.roots[0])

    return _Recomputed(chunks) if data.num_rows * cost > 2 * BLOCK_BUDGET else list(chunks())
