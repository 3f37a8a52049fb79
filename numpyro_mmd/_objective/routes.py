"""Choosing each response's gradient route, and refusing one that would be biased."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Kernel
from .._core.data import Block, KernelScaling, in_proportion
from .._core.program import Laws, Response
from .._jax.backends import namespace
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.keys import seeded_key
from .._kernels.expectations import has_closed_form
from .._kernels.gradients import Route
from .._kernels.kernels import Gaussian, is_smooth, keyed, unit_kernel
from .._kernels.loss import Integrand, embed
from .._kernels.shortcuts import LABEL_BANDWIDTH, Shortcut, by_spectrum
from .._rows.laws import Task
from .._rows.traced import DENSE_LIMIT
from .problem import Problem

#: The largest mean error allowed in a rule's total mass, and in its kernel expectations.
_RULE_TOLERANCE = 1e-3
#: The sizes of the rules to try, for counts and for the rest. The first meets that tolerance on
#: ordinary data.
_COUNT_NODES, _CONTINUOUS_NODES = (40, 80, 160), (32, 64, 128, 256)
#: Beyond this many nodes sampling is the quicker way to the same accuracy: for a smooth kernel, and
#: for one with a kink.
_MOST_SMOOTH_NODES, _MOST_KINKED_NODES = 80, 40
#: The Fisher kernel's cost is linear in its nodes. Counts skip the first size.
_FISHER_NODES = (32, 128, 512)
#: Two shifted rules of half this many nodes keep their mass within the tolerance.
_SHIFTED_NODES = 56
#: Each row gets between these numbers of draws, as near as can be to this many in all.
_FEWEST_DRAWS, _MOST_DRAWS, _TOTAL_DRAWS = 16, 64, 16_000
#: A rule is checked on at most this many rows, which shows an error in one of a thousand.
_RULE_ROWS = 2**13
#: Intermediate values: for each node of a rule, and for the check of a spectrum.
_RULE_COST, _SPECTRUM_COST = 8, 256
#: The trapezoid rule's error across the kernel's peak is near 1 when the nodes are this many
#: bandwidths apart: under a smooth kernel, and under one with a kink.
_SMOOTH_GAP, _KINKED_GAP = 3, 6
#: That error counts this many times under a smooth kernel. It then lies in the tails, where it
#: passes for outliers, and shrinks a wide log-normal's σ.
_IN_THE_TAILS = 3
#: A row is wild if |y - centre| > _WILD_RESIDUAL spreads, or |centre| > _WILD_CENTRE (1 + |y|).
_WILD_RESIDUAL, _WILD_CENTRE = 30, 1e6
#: The check of a route uses about this many rows, this many draws of each, and at most this many
#: parameters. That shows a bias of a few percent.
_CHECKED_ROWS, _CHECKED_DRAWS, _CHECKED_PARAMETERS = 1024, 32, 24
#: A row whose bounded moments change by more than this moves too far for a finite difference.
_LARGEST_CHANGE = 0.35
#: A squared bias counts if it exceeds this many of its standard errors, this share of the squared
#: gradient, and rounding.
_BIAS_ERRORS, _BIAS_SHARE, _BIAS_FLOOR = 5, 0.05, 1e-6
#: A route is checked over steps that move a typical row by this share of its spread.
_PROBING_STEP = 0.2

_WHY_NOT = {
    "exact": "it has no closed form, finite sum or quadrature that is accurate for this kernel",
    "pathwise": "its draws are not a smooth function of the parameters",
    "score": "it has no log-density, or its support depends on the parameters",
}


class NoRoute(ValueError):
    """No route gives an unbiased gradient."""


def num_draws(num_rows: int) -> int:
    """A power of two, so that similar numbers of rows share compiled code."""
    return int(np.clip(2 ** round(math.log2(_TOTAL_DRAWS / num_rows)), _FEWEST_DRAWS, _MOST_DRAWS))


def probing_steps(problem: Problem, information: np.ndarray) -> np.ndarray:
    """For each parameter, the change that moves a typical row by `_PROBING_STEP` spreads."""
    typical = np.sqrt(problem.algebra.diagonal(information) / problem.data.total)
    steps = _PROBING_STEP / np.where(typical > 0, np.maximum(typical, problem.space.bounded), 1)
    return steps * ~problem.held


def _options(response: Response, y: np.ndarray, kernel: Kernel, gradient: str) -> list[Route]:
    """The routes that the model's structure allows, the best first."""
    found = []
    if response.normal and has_closed_form(kernel, y.shape[1]):
        found.append(Route("normal"))
    if response.nodes:
        most = _MOST_SMOOTH_NODES if is_smooth(kernel) else _MOST_KINKED_NODES
        sizes = _COUNT_NODES if response.kind == "counts" else _CONTINUOUS_NODES
        found += [Route("nodes", m) for m in sizes if m <= most or gradient == "exact"]
    draws = num_draws(len(y))
    score = [Route("score", draws)] if response.score else []
    own_nodes = response.nodes and not response.integrated
    if own_nodes and response.density and response.kind in ("continuous", "mixed"):
        score.insert(0, Route("shifted", _SHIFTED_NODES))
    pathwise = [Route("pathwise", draws)] if response.pathwise else []
    # Where nodes are too coarse for the kernel, a pathwise derivative is mostly noise.
    found += score + pathwise if own_nodes else pathwise + score
    return [route for route in found if gradient in ("auto", route.name)]


def refusal(response: Response, gradient: str) -> ValueError:
    limits = f"one response, with no censoring, no hierarchy and at most {DENSE_LIMIT} parameters"
    if gradient == "difference":
        return ValueError(f'gradient="difference" needs {limits}. Use gradient="auto".')
    if gradient != "auto":
        return ValueError(
            f"gradient=\"{gradient}\" would be biased for site '{response.name}': "
            f'{_WHY_NOT[gradient]}. Use gradient="auto".'
        )
    return NoRoute(
        f"Site '{response.name}' has no unbiased gradient: {_WHY_NOT['pathwise']}, and "
        f"{_WHY_NOT['score']} or jumps with them. Differences of its draws need {limits}. Give a "
        "Simulator a log_prob that matches its sampler; in a model, write a threshold on noise as "
        "a discrete sample site."
    )


def candidates(problem: Problem, kernel: Kernel, gradient: str) -> list[list[Route]]:
    """For each response, the routes to try."""
    found = []
    for response, y in zip(problem.program.responses, problem.data.y, strict=True):
        found.append(_options(response, y, kernel, gradient))
        if not found[-1]:
            raise refusal(response, gradient)
    return found


def _rule_errors(
    program: Laws, t: int, route: Route, smooth: bool, theta: Any, block: Block
) -> Array:
    """Each row's error in mass, plus that of the trapezoid rule across the kernel's peak."""
    law, scale = program.conditionals(theta, block.inputs)[t], block.scaling.scale[t]
    _, weights, gaps, centre, spread = law.rule(route.size if route.exact else route.size // 2)
    xp = namespace(weights, scale)
    errors = abs(weights.sum(axis=0) - 1)
    if route.exact:
        coarseness = xp.max(gaps / scale, axis=-1)
        peak = (
            xp.square(xp.square(coarseness / _SMOOTH_GAP)) if smooth else coarseness / _KINKED_GAP
        )
        missed = xp.sum(xp.where(weights > 0, weights**2 * xp.minimum(peak, 1), 0), axis=0)
        errors += missed * (_IN_THE_TAILS if smooth else 1)
    return _unless_wild(errors, block.y[t], centre, spread)


def _spectrum_errors(program: Laws, theta: Any, block: Block) -> Array:
    """Each row's difference from a much finer sum, under the pilot's kernel, which is narrower."""
    law, y = program.conditionals(theta, block.inputs)[0].closed_form(), block.y[0]
    scale = block.scaling.scale[0][:, 0] / Gaussian.width
    coarse, fine = (by_spectrum(law, law, y[:, 0], scale, k) for k in (1, 2))
    mean, sd, _ = law.extent()
    errors = abs(coarse.a - fine.a) + abs(coarse.b - fine.b)
    return _unless_wild(errors, y, mean[:, None], sd[:, None])


def _unless_wild(errors: Array, y: Any, centre: Any, spread: Any) -> Array:
    """At a wild leverage point the model may overflow, but such a row hardly counts."""
    xp, far = namespace(errors), (abs(y - centre) > _WILD_RESIDUAL * spread).any(axis=-1)
    wild = far | ~(abs(centre[:, 0]) <= _WILD_CENTRE * (1 + abs(y[:, 0])))
    return xp.fmin(errors, xp.where(wild, 2 * _RULE_TOLERANCE, 1))


@compiled(static=2)
def _discrepancy(
    integrand: Integrand, t: int, theta: Array, step: Array, block: Block, seed: int
) -> Array:
    """The change in two bounded moments over a step: simulated, and by the route's gradient.

    The result is (2, replicates, moments, rows), with two independent replicates.
    """

    def moments(theta: Array, anchor: Array, key: jax.Array) -> jax.Array:
        halves = embed(integrand, theta, anchor, block, key)[t][0]
        return jnp.stack([
            jnp.stack([jnp.sum(w * f(2 * z).sum(axis=-1), axis=0) for f in (jnp.tanh, bump)])
            for z, w, _ in halves
        ])  # fmt: skip

    def bump(z: Array) -> jax.Array:
        return jnp.exp(-(z**2) / 2)

    key = seeded_key(seed)
    ends = jax.vmap(lambda end: moments(end, end, key))(jnp.stack([theta + step, theta - step]))
    derivative = jax.jvp(lambda at: moments(at, theta, key), (theta,), (step,))[1]
    return jnp.stack([(ends[0] - ends[1]) / 2, derivative])


def _is_unbiased(
    problem: Problem,
    integrand: Integrand,
    t: int,
    theta: np.ndarray,
    scaling: KernelScaling,
    steps: np.ndarray,
) -> bool:
    """Compare a route's gradient with finite differences of the sampler, parameter by parameter."""
    routes = list(integrand.routes)
    routes[t] = replace(routes[t], size=_CHECKED_DRAWS)
    integrand = replace(integrand, routes=tuple(routes))
    n, rng = problem.data.num_rows, np.random.default_rng(0)
    some = rng.choice(n, min(n, _CHECKED_ROWS), replace=False)
    block = problem.batches.covering(problem.laws.block(scaling), some)[0]
    seeds = range(math.ceil(_CHECKED_ROWS / len(block.weights)))
    for j in rng.permutation(np.flatnonzero(steps))[:_CHECKED_PARAMETERS]:
        step = steps * (np.arange(theta.size) == j)
        found = [fetch(_discrepancy(integrand, t, theta, step, block, seed)) for seed in seeds]
        simulated, claimed = np.nan_to_num(np.concatenate(found, axis=-1))
        near = np.abs(claimed.mean(axis=0)).max(axis=0) < _LARGEST_CHANGE
        simulated, claimed = simulated[..., near], claimed[..., near]
        # The product of two independent replicates has the squared bias as its mean.
        bias = np.prod(np.clip(claimed - simulated, -1, 1), axis=0).sum(axis=0)
        signal = np.prod(simulated, axis=0).sum()
        if bias.sum() > max(_BIAS_ERRORS * np.linalg.norm(bias), _BIAS_SHARE * signal, _BIAS_FLOOR):
            return False
    return True


def _is_accurate(problem: Problem, t: int, check: Task, theta: np.ndarray) -> bool:
    """``check`` gives the rows' errors."""
    weights = problem.data.weights[: len(problem.data.y[t]), t]
    every = problem.batches.rows_computed(_RULE_ROWS) >= problem.data.num_rows
    some = None if every else in_proportion(weights, _RULE_ROWS)
    errors = problem.laws.collect(check, theta, some)[: len(weights) if every else None]
    return bool(np.average(errors, weights=weights if every else None) < _RULE_TOLERANCE)


def _mass_errors(program: Laws, t: int, size: int, theta: Any, block: Block) -> Array:
    log_mass = program.conditionals(theta, block.inputs)[t].log_moment(0.0, size)
    return namespace(log_mass).fmin(abs(log_mass), 1)


def fisher_route(problem: Problem, t: int, theta: np.ndarray, power: float) -> Route | None:
    """None if no rule holds the law's mass. A law with a known information needs no check."""
    response = problem.program.responses[t]
    sizes = _FISHER_NODES[response.kind == "counts" :]
    for size in sizes:
        check = Task(_mass_errors, (t, size), _RULE_COST * size)
        if response.informative or _is_accurate(problem, t, check, theta):
            return Route("fisher", size, power=power)
    return None


def _shortcut(
    problem: Problem, kernel: Kernel, theta: np.ndarray, scaling: KernelScaling
) -> Shortcut | None:
    """The one that is right here, if any."""
    response, *others = problem.program.responses
    if others or type(kernel) is not Gaussian:
        return None
    if response.tabular and np.max(scaling.scale[0]) <= LABEL_BANDWIDTH:
        return "labels"
    check = Task(_spectrum_errors, (), _SPECTRUM_COST, scaling)
    return "spectrum" if response.spectral and _is_accurate(problem, 0, check, theta) else None


def integrand_of(problem: Problem, kernel: Kernel, routes: tuple[Route, ...]) -> Integrand:
    """From the kernel as the user gave it."""
    dims = [y.shape[1] for y in problem.data.y]
    return Integrand(problem.program, keyed(unit_kernel(kernel), dims), routes)


def choose(
    problem: Problem,
    kernel: Kernel,
    gradient: str,
    theta: np.ndarray,
    scaling: KernelScaling,
    steps: np.ndarray | None = None,
    settled: Sequence[Route | None] = (),
) -> Integrand:
    """The best routes that pass their numerical checks at ``theta``.

    ``steps`` are changes of each parameter that move a typical row by a fraction of its spread.
    Without them, routes through user code go unchecked. ``settled`` holds any response's route that
    is already chosen.
    """
    options = candidates(problem, kernel, gradient)
    for t, own in enumerate(settled):
        options[t] = options[t] if own is None else [own]
    integrand = integrand_of(problem, kernel, tuple(found[0] for found in options))
    for t, response in enumerate(problem.program.responses):
        for route in options[t]:
            routes = (*integrand.routes[:t], route, *integrand.routes[t + 1 :])
            integrand = replace(integrand, routes=routes)
            if route.kind in ("nodes", "shifted") and response.kind != "labels":
                static, cost = (t, route, is_smooth(kernel)), _RULE_COST * route.size
                if _is_accurate(problem, t, Task(_rule_errors, static, cost, scaling), theta):
                    break
            elif not response.opaque or steps is None or route.kind == "fisher":
                break
            elif _is_unbiased(problem, integrand, t, theta, scaling, steps):
                break
        else:
            raise refusal(response, gradient)
    if route.kind == "nodes" and (shortcut := _shortcut(problem, kernel, theta, scaling)):
        return replace(integrand, routes=(replace(route, shortcut=shortcut),))
    return integrand
