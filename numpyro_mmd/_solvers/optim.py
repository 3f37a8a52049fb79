"""Running the user's optimiser in place of the built-in solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._base.status import CONVERGED, Outcome, Status
from .._base.types import Array, Inputs
from .._jax.cache import Keyed, compiled
from .._jax.devices import fetch
from .._jax.fingerprint import fingerprint
from .._jax.keys import seeded_key
from .._numerics.preconditioner import Preconditioner
from .._objective.context import RunContext
from .._objective.loss import PenalisedObjective, Traceable

DEFAULT_STEPS = 10_000
#: Steps between two looks at the distance from the minimum.
_CHUNK = 200
#: Seeds behind such a look at a random loss.
_SEEDS = 32
#: In standard errors: the optimiser stops at _AIM or, if its gradients are random, at _NOISY_AIM.
#: Within _NEAR_ENOUGH, which adds 4% to an error, it has converged.
_AIM, _NOISY_AIM, _NEAR_ENOUGH = 0.02, 0.1, 0.3


class _Optax(NamedTuple):
    """An Optax optimiser with NumPyro's interface, and all that a line search needs."""

    transformation: Any

    def init(self, theta: jax.Array) -> Any:
        return theta, self.transformation.init(theta)

    def get_params(self, state: Any) -> jax.Array:
        return state[0]

    def eval_and_update(self, function: Callable[[jax.Array], Any], state: Any) -> Any:
        theta, inner = state
        (value, _), gradient = jax.value_and_grad(function, has_aux=True)(theta)
        step, inner = optax.with_extra_args_support(self.transformation).update(
            gradient, inner, theta, value=value, grad=gradient, value_fn=lambda t: function(t)[0]
        )
        return (value, None), (theta + step, inner)


def _keyed(optim: Any, start: np.ndarray) -> Keyed[Any]:
    """Two equal optimisers are different objects, so one is known by what it does."""
    optim = _Optax(optim) if isinstance(optim, optax.GradientTransformation) else optim

    def step(theta: jax.Array) -> Any:
        return optim.eval_and_update(lambda x: (jnp.sum(x**2), None), optim.init(theta))

    return Keyed(optim, fingerprint(step, start))


@compiled(static=2)
def _advance(
    optim: Keyed[Any],
    minibatch: int | None,
    loss: Traceable,
    inputs: Inputs,
    constants: tuple[Array, Array, Array, float],
    state: Any,
    keys: jax.Array,
) -> tuple[Any, tuple[jax.Array, jax.Array]]:
    start, held, rates, scale = constants

    def step(state: Any, key: jax.Array) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        def objective(free: jax.Array) -> tuple[jax.Array, None]:
            theta = jnp.where(held, start, free)
            value = loss.value(loss.sums(theta, key, minibatch=minibatch), rates)
            return (value - loss.integrand.program.original.log_prior(theta, inputs)) / scale, None

        (value, _), state = optim.value.eval_and_update(objective, state)
        return state, (optim.value.get_params(state), value)

    return jax.lax.scan(step, state, keys)


def run(
    objective: PenalisedObjective,
    start: np.ndarray,
    preconditioner: Preconditioner,
    max_steps: int,
    context: RunContext,
) -> tuple[np.ndarray, Outcome, tuple[float, ...]]:
    """Minimise the mean loss. The estimate is the average of the later half of the iterates."""
    loss, problem, optim = objective.loss, objective.problem, _keyed(context.options.optim, start)
    minibatch = context.options.batch_size
    minibatch = minibatch and problem.batches.rows_computed(minibatch)
    constants = start, problem.held, objective.rates, problem.data.total * objective.rates.mean()
    state, means, losses = optim.value.init(jnp.asarray(start)), [], []
    for first in range(0, max_steps, _CHUNK):
        key = jax.random.fold_in(seeded_key(context.seed), first)
        keys = jax.random.split(key, min(_CHUNK, max_steps - first))
        state, outputs = _advance(
            optim, minibatch, loss.traceable, problem.space.inputs, constants, state, keys
        )
        iterates, values = fetch(outputs)
        losses += values.tolist()
        context.bar.update(len(values))
        means += [part.mean(axis=0) for part in np.array_split(iterates, min(len(iterates), 2))]
        theta = np.where(problem.held, start, np.mean(means[len(means) // 2 :], axis=0))
        if not np.isfinite(theta).all():
            return start, Outcome(Status.OPTIMISER_DIVERGED), tuple(losses)
        gradient = objective.combine(loss.averaged(theta, context.seed, _SEEDS), theta)[1]
        distance = np.sqrt(np.mean(preconditioner.pull(gradient) ** 2))
        if distance < (_NOISY_AIM if loss.random or minibatch else _AIM):
            break
    short = Outcome(Status.OPTIMISER_SHORT, f"{distance:.2g}")
    return theta, CONVERGED if distance < _NEAR_ENOUGH else short, tuple(losses)
