"""A closed form as a law of compiled code, where NumPyro's own would lack some of its parts."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .._base.types import Array
from .._core.program import Conditional, Measure, Rule
from .base import ClosedForm


@dataclass
class Compiled(Conditional):
    form: ClosedForm  #: under JAX
    sampler: Any  #: NumPyro's distribution of the same law

    def sample(self, key: jax.Array) -> jax.Array:
        return self.sampler.expand(self.form.eta[0].shape).sample(key)[:, None].astype(float)

    def log_prob(self, y: Array) -> Any:
        return self.form.log_prob(y)

    def log_likelihood(self, y: Array) -> tuple[Any, Any]:
        log_prob, censored = self.form.log_likelihood(y)
        return log_prob, jnp.broadcast_to(censored, len(y))

    def log_jacobian(self, y: Array) -> Any:
        return self.form.log_jacobian(y)

    def cdf(self, y: Array) -> Any:
        return self.form.cdf(y)

    def rule(self, num_nodes: int, key: jax.Array | None = None) -> Rule:
        return self.form.rule(num_nodes, key)

    def spread(self, key: jax.Array) -> tuple[Array, Array]:
        return self.form.spread(key)

    def information(self) -> tuple[Array, Array]:
        entropy, roots = self.form.information()
        return jnp.broadcast_to(entropy, len(roots)), roots

    def observation(self, y: Array, num_nodes: int) -> Measure:
        return self.form.observation(y, num_nodes)
