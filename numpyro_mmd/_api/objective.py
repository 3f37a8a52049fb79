"""The loss and its gradient, for those who bring their own loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._base.types import Params
from .._inference.posterior import loosened
from .._jax.keys import as_key
from .._objective.loss import PenalisedObjective, Traceable
from .._stages.state import FitState, Terms


@dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """The MMD loss on one data set, from `MMD.objective`.

    Its methods are pure JAX functions of ``theta``, the flat vector of unconstrained parameters,
    and run in the caller's precision. With group effects, ``theta`` holds their means, and `loss`
    and `penalty` are averages over their fitted uncertainty.
    """

    _target: PenalisedObjective
    _terms: Terms
    _losses: tuple[Traceable, ...]
    #: The robust start.
    init_theta: np.ndarray

    @classmethod
    def _of(cls, state: FitState) -> "Objective":
        terms = state.model.terms(state)
        losses = tuple(point.loss.traceable for point in terms.points)
        return cls(
            PenalisedObjective(terms.points[0].loss, state.rates), terms, losses, terms.start
        )

    def loss(self, theta: ArrayLike, rng_key: jax.Array | None = None) -> jax.Array:
        """The paper's eq. (2) or (3) over the number of rows, without the priors.

        Random routes need a key. With a fixed ``contamination``, this estimate of the loss and
        the gradient that JAX takes of it are both unbiased.
        """
        loss = self._target.loss
        if loss.random and rng_key is None:
            raise ValueError("This loss is estimated by simulation, so it needs an rng_key.")
        key = None if rng_key is None else as_key(rng_key)
        values = (
            share * each.value(each.sums(jnp.asarray(theta) + shift, key, one_sided=False), 1.0)
            for (share, shift, _), each in zip(self._terms.points, self._losses, strict=True)
        )
        return jnp.asarray(sum(values)) / loss.problem.data.total

    def gradient(self, theta: ArrayLike, rng_key: jax.Array | None = None) -> jax.Array:
        """The gradient of `loss`."""
        return jax.grad(self.loss)(jnp.asarray(theta), rng_key)

    def penalty(self, theta: ArrayLike) -> jax.Array:
        """Minus the log-prior, scaled to be added to `loss`."""
        problem = self._target.problem
        program, inputs, log_prior = problem.space.program, problem.space.inputs, jnp.zeros(())
        for share, shift, _ in self._terms.points:
            at = jnp.asarray(theta) + shift
            given_back = loosened(program, at, inputs, self._terms.loosening)
            log_prior += share * (program.log_prior(at, inputs) + given_back)
        return -log_prior / (self._target.rates.mean() * problem.data.total)

    def constrain(self, theta: ArrayLike) -> Params:
        """The dict of parameters at ``theta``."""
        space = self._target.problem.space
        return space.program.constrain(jnp.asarray(theta), space.inputs)

    def unconstrain(self, params: Mapping[str, Any]) -> jax.Array:
        """The inverse of `constrain`."""
        space = self._target.problem.space
        return space.program.unconstrain(dict(params), jnp.asarray(self.init_theta), space.inputs)
