"""Running the user's optimiser in place of the built-in solver."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.optim import optax_to_numpyro

from .._arrays import fetch
from . import traceable
from .curvature import Target

_CHUNK = 200
DEFAULT_STEPS = 10_000


def run(
    target: Target,
    theta: np.ndarray,
    optim: Any,
    max_steps: int,
    seed: int,
    report: Callable[[np.ndarray, np.ndarray], bool],
) -> np.ndarray:
    """Minimise the mean loss, and return the average of the later half of the iterates.

    After each chunk of steps, ``report`` gets that average and the losses, and may stop the run.
    """
    loss, space = target.loss, target.space
    optim = optax_to_numpyro(optim) if isinstance(optim, optax.GradientTransformation) else optim
    count = loss.source.data.weights.sum() * target.rates.mean()

    def step(state: Any, key: jax.Array) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        def objective(free: jax.Array) -> tuple[jax.Array, None]:
            at = jnp.where(space.held, theta, free)
            moments = traceable.moments(loss, at, key, loss.source.batch_size)
            penalty = -space.program.log_prior(at, space.inputs)
            return (traceable.value(loss, moments, target.rates) + penalty) / count, None

        (value, _), state = optim.eval_and_update(objective, state)
        return state, (optim.get_params(state), value)

    advance = jax.jit(lambda state, keys: jax.lax.scan(step, state, keys))
    state, means = optim.init(jnp.asarray(theta)), []
    for first in range(0, max_steps, _CHUNK):
        key = jax.random.fold_in(jax.random.key(seed), first)
        state, outputs = advance(state, jax.random.split(key, min(_CHUNK, max_steps - first)))
        iterates, values = fetch(outputs)
        means += [part.mean(axis=0) for part in np.array_split(iterates, min(len(iterates), 2))]
        average = np.where(space.held, theta, np.mean(means[len(means) // 2 :], axis=0))
        if not np.isfinite(average).all():
            return theta
        if report(average, values):
            break
    return average
