"""Choosing each response's gradient route, and refusing one that would be biased."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels
from .._arrays import fetch
from .._interface import Array, Data, Program, Response
from ..kernels import _Kernel
from .expectations import Route, has_closed_form, is_exponential
from .loss import Spec, embed
from .rows import Block, Rows

#: The largest mean error allowed in a rule's total mass, and in its kernel expectations.
_RULE_TOLERANCE = 1e-3

_WHY_NOT = {
    "exact": "it has no closed form, finite sum or quadrature that is accurate for this kernel",
    "pathwise": "its draws are not a smooth function of the parameters",
    "score": "it has no log-density, or its support depends on the parameters",
}


def _is_smooth(kernel: _Kernel) -> bool:
    known = kernels.Gaussian | kernels.Cauchy | kernels.Matern
    return isinstance(kernels._radial(kernel), known) and not is_exponential(kernel)


def _options(response: Response, dim: int, kernel: _Kernel, gradient: str) -> list[Route]:
    """The routes that the model's structure allows, the best first."""
    found = []
    if response.normal and has_closed_form(kernel, dim):
        found.append(Route("normal"))
    if response.nodes:
        # A kink needs so many nodes that sampling is the quicker way to the same accuracy.
        most = 256 if gradient == "exact" else 80 if _is_smooth(kernel) else 40
        first = 40 if response.kind == "counts" else 32
        found += [Route("nodes", m) for m in (first << k for k in range(4)) if m <= most]
    draws = 2 * int(np.clip(8000 // response.size, 8, 32))
    shifted = response.nodes and response.density and response.kind in ("continuous", "mixed")
    score = [Route("shifted", 56)] * bool(shifted) + [Route("score", draws)] * response.score
    pathwise = [Route("pathwise", draws)] * response.pathwise
    # Where nodes are too coarse for the kernel, a pathwise derivative is mostly noise.
    found += score + pathwise if response.nodes else pathwise + score
    return [route for route in found if gradient in ("auto", route.name)]


def _refusal(response: Response, gradient: str) -> ValueError:
    if gradient != "auto":
        return ValueError(
            f"gradient=\"{gradient}\" would be biased for site '{response.name}': "
            f'{_WHY_NOT[gradient]}. Use gradient="auto".'
        )
    return ValueError(
        f"Site '{response.name}' has no unbiased gradient: {_WHY_NOT['pathwise']}, and "
        f"{_WHY_NOT['score']} or jumps with them. Give a Simulator a log_prob that matches its "
        "sampler; in a model, write a threshold on noise as a discrete sample site."
    )


def candidates(program: Program, data: Data, kernel: _Kernel, gradient: str) -> list[list[Route]]:
    """For each response, the routes to try."""
    found = []
    for response, y in zip(program.responses, data.y, strict=True):
        found.append(_options(response, y.shape[1], kernel, gradient))
        if not found[-1]:
            raise _refusal(response, gradient)
    return found


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _rule_errors(
    program: Program, t: int, route: Route, smooth: bool, theta: Array, block: Block
) -> Array:
    """Each row's error in mass, plus that of the trapezoid rule across the kernel's peak."""
    assert block.frame is not None
    law, scale = program.conditionals(theta, block.inputs)[t], block.frame.scale[t]
    _, weights, gaps, centre, spread = law.rule(route.size if route.exact else route.size // 2)
    coarseness = jnp.max(gaps / scale, axis=-1)
    peak = jnp.minimum((coarseness / 3) ** 4 if smooth else coarseness / 6, 1)
    errors = jnp.abs(weights.sum(axis=0) - 1)
    errors += route.exact * jnp.sum(jnp.where(weights > 0, weights**2 * peak, 0), axis=0)
    # At a wild leverage point the model may overflow, but such a row hardly counts.
    far = jnp.any(jnp.abs(block.y[t] - centre) > 30 * spread, axis=-1) | ~jnp.isfinite(centre[:, 0])
    wild = far | (jnp.abs(centre[:, 0]) > 1e6 * (1 + jnp.abs(block.y[t][:, 0])))
    return jnp.fmin(errors, jnp.where(wild, 2 * _RULE_TOLERANCE, 1))


@partial(jax.jit, static_argnums=(0, 1))
def _discrepancy(spec: Spec, t: int, theta: Array, step: Array, block: Block, seed: Array) -> Array:
    """The change in two bounded moments over a step: simulated, and by the route's gradient.

    The result is (2, replicates, moments, rows), with two independent replicates.
    """

    def moments(theta: jax.Array, anchor: jax.Array, key: jax.Array) -> jax.Array:
        halves = embed(spec, theta, anchor, block, key)[t][0]
        return jnp.stack([
            jnp.stack([jnp.sum(w * f(2 * z).sum(axis=-1), axis=0) for f in (jnp.tanh, bump)])
            for z, w, _ in halves
        ])  # fmt: skip

    def bump(z: jax.Array) -> jax.Array:
        return jnp.exp(-(z**2) / 2)

    key = jax.random.key(seed)
    ends = jax.vmap(lambda end: moments(end, end, key))(jnp.stack([theta + step, theta - step]))
    derivative = jax.jvp(lambda at: moments(at, theta, key), (theta,), (step,))[1]
    return jnp.stack([(ends[0] - ends[1]) / 2, derivative])


def _is_unbiased(spec: Spec, t: int, theta: np.ndarray, steps: np.ndarray, rows: Rows) -> bool:
    """Compare a route's gradient with finite differences of the sampler, parameter by parameter."""
    route = replace(spec.routes[t], size=32)
    spec = replace(spec, routes=(*spec.routes[:t], route, *spec.routes[t + 1 :]))
    n, rng = rows.data.size, np.random.default_rng(0)
    block = rows.take(rng.choice(n, min(n, 1024), False)) if rows.data.sliceable else rows.whole()
    for j in rng.permutation(np.flatnonzero(steps))[:24]:
        step = steps * (np.arange(theta.size) == j)
        simulated, claimed = np.nan_to_num(np.concatenate([
            fetch(_discrepancy(spec, t, theta, step, block, seed)) for seed in range(1 + 1000 // n)
        ], axis=-1))  # fmt: skip
        # A row of high leverage moves too far for a finite difference.
        near = np.abs(claimed.mean(axis=0)).max(axis=0) < 0.35
        simulated, claimed = simulated[..., near], claimed[..., near]
        # The product of two independent replicates has the squared bias as its mean.
        bias = np.prod(np.clip(claimed - simulated, -1, 1), axis=0).sum(axis=0)
        signal = np.prod(simulated, axis=0).sum()
        if bias.sum() > max(5 * np.linalg.norm(bias), 0.05 * signal, 1e-6):
            return False
    return True


def choose(
    program: Program,
    kernel: _Kernel,
    gradient: str,
    theta: np.ndarray,
    rows: Rows,
    steps: np.ndarray | None = None,
) -> Spec:
    """The best routes that pass their numerical checks at ``theta``.

    ``steps`` are changes of each parameter that move a typical row by a fraction of its spread.
    Without them, routes through user code go unchecked.
    """
    options = candidates(program, rows.data, kernel, gradient)
    routes = [found[0] for found in options]
    for t, response in enumerate(program.responses):
        for route in options[t]:
            routes[t] = route
            spec = Spec(program, kernel, tuple(routes))
            if route.kind in ("nodes", "shifted") and response.kind != "labels":
                check = partial(_rule_errors, program, t, route, _is_smooth(kernel), theta)
                errors = rows.with_cost(8 * route.size).collect(check)
                if (
                    np.average(errors, weights=rows.data.weights[: len(errors), t])
                    < _RULE_TOLERANCE
                ):
                    break
            elif not response.opaque or steps is None or _is_unbiased(spec, t, theta, steps, rows):
                break
        else:
            raise _refusal(response, gradient)
    return Spec(program, kernel, tuple(routes))
