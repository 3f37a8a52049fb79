"""The Bayesian bootstrap: refits under Dirichlet weights, many to a compiled call."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from .._engine.fit import Solution
from .._engine.loss import Moments, Spec, Terms, block_moments, seed_for, total
from .._engine.rows import BLOCK_BUDGET, Block
from .._engine.solver import descend
from .._errors import warn
from .._interface import Array, Inputs, Program

_TOLERANCE = 0.05  # in standard errors; it adds a negligible variance


@partial(jax.jit, static_argnums=0)
def _replicates(
    spec: Spec, thetas: Array, anchor: Any, factors: Array, block: Block, terms: Terms, seed: Array
) -> Moments:
    def one(theta: jax.Array, factor: jax.Array) -> Moments:
        weighted = terms._replace(weights=terms.weights * factor[:, None])
        return block_moments(
            spec, theta, theta if anchor is None else anchor, block, weighted, seed
        )

    return jax.vmap(one)(thetas, factors)


@partial(jax.jit, static_argnums=0)
def _penalties(program: Program, thetas: Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(jax.value_and_grad(lambda theta: -program.log_prior(theta, inputs)))(thetas)


def _objective(solution: Solution, factors: np.ndarray, tilts: np.ndarray, place: Any) -> Any:
    """The replicates' objectives: each observation's terms times its factor, plus a tilt."""
    target, theta = solution.target, solution.theta
    loss, space = target.loss, target.space
    # Replicates can share the fit's nodes, and so its kernel matrices, if they stay close to it.
    near = loss.source.data.size > 50 * theta.size or not loss.spec.exact

    def function(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moments = total(
            _replicates(
                loss.spec, place(thetas), theta if near else None, place(factors[:, index]),
                block, terms, seed_for(solution.seed, k),
            )
            for k, (index, block, terms) in enumerate(loss.pieces(solution.seed))
        )  # fmt: skip
        c = moments.share(loss.shares)
        values = moments.value(c) @ target.rates - np.sum(tilts * (thetas - theta), axis=1)
        gradients = target.rates @ moments.gradient(c) - tilts
        if space.program.has_prior:
            penalties, pulls = _penalties(space.program, thetas, space.inputs)
            return values + np.asarray(penalties), gradients + np.asarray(pulls)
        return values, gradients

    return function


def bootstrap(solution: Solution, rng: np.random.Generator, count: int, bar: tqdm) -> np.ndarray:
    """Thetas (count, p), less the replicates that fail, which are reported."""
    target, theta, shape = solution.target, solution.theta, solution.sandwich
    loss, space, data = target.loss, target.space, target.loss.source.data
    if solution.exact:
        return np.tile(theta, (count, 1))
    metric = solution.likelihood.metric(theta) if shape is None else shape.metric
    devices = jax.local_devices() if loss.rows.parts == 1 else jax.local_devices()[:1]
    place: Any = np.asarray
    if len(devices) > 1:
        sharding = NamedSharding(Mesh(np.array(devices), "replicates"), PartitionSpec("replicates"))
        place = partial(jax.device_put, device=sharding)
    fits = min(4 * BLOCK_BUDGET // (loss.spec.cost * loss.rows.block_size), 2**24 // data.size)
    batch = int(np.clip(fits, 1, 25)) * len(devices)

    # One seed's draws have their own minimum; tilting by their gradient moves it back to the fit.
    offset = target(theta, solution.seed)[1] * (loss.random and not solution.failure)
    hessian = np.abs(space.hessian(theta, diagonal=True))
    prior_root = space.prior_root(theta) if space.dense else np.sqrt(hessian)
    weights = np.maximum(data.weights.max(axis=1), 1e-3)
    draws = []
    for first in range(0, count, batch):
        factors = rng.standard_gamma(weights, (batch, data.size))
        factors *= weights.sum() / factors.sum(axis=1, keepdims=True) / weights
        # The prior is resampled too, as a sandwich that counts its information would have it.
        noise = rng.normal(size=(batch, theta.size))
        tilts = offset + (noise @ prior_root if space.dense else noise * prior_root)
        found = descend(
            _objective(solution, factors, tilts, place), np.tile(theta, (batch, 1)), metric,
            radius=0.5 * np.sqrt(data.weights.sum()), tolerance=_TOLERANCE,
            max_steps=100 if space.dense else 500,
            trust_values=loss.has_value and loss.pairs is None,
        )  # fmt: skip
        runaway = np.any((np.abs(found.thetas - theta) > 15) & space.bounded, axis=1)
        good = (found.remaining < 10 * _TOLERANCE) & ~runaway
        draws.append(found.thetas[: count - first][good[: count - first]])
        bar.update(min(batch, count - first))
    thetas = np.concatenate(draws)
    if not len(thetas):
        raise ValueError(f'All {count} bootstrap refits failed. Try method="nuts".')
    if len(thetas) < count:
        warn(
            f"{count - len(thetas)} of {count} bootstrap refits did not converge and are left "
            "out, so the draws may understate the uncertainty."
        )
    return thetas
