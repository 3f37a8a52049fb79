"""The MMD posterior: the prior times ``exp(-rate * loss)``, confined to the robust fit's basin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS

from .._arrays import fetch
from .._engine import routes, traceable
from .._engine.fit import Solution
from .._engine.likelihood import row_terms
from .._engine.loss import Loss
from .._errors import listing, warn
from .._interface import Array, pad_rows
from .._tracer.program import TracedProgram


def _stiffness(solution: Solution) -> np.ndarray:
    """The precision that each constrained parameter lacks to be as certain as the sandwich says.

    The learning rate suits the coefficients. It leaves a scale nearly twice as uncertain as it is,
    with a plateau below it, where a narrower law and more outliers explain the data as well.
    """
    shape, space = solution.sandwich, solution.target.space
    if shape is None or solution.failure:
        return np.zeros(space.size)
    use = space.bounded & ~shape.unknown & ~space.program.among(space.program.hyper)
    efficient = solution.likelihood.metric(solution.theta).lengths
    wanted, found = np.maximum(np.linalg.norm(shape.root, axis=1), efficient), shape.metric.lengths
    use &= found > 1.25 * wanted
    return np.where(use, wanted, 1) ** -2.0 - np.where(use, found, 1) ** -2.0


@dataclass(frozen=True, eq=False)
class Posterior:
    solution: Solution
    loss: Loss
    inliers: np.ndarray  #: (n, T) weights
    at_fit: np.ndarray  #: (n, T), the working log-likelihood
    tilt: np.ndarray
    stiffness: np.ndarray

    @classmethod
    def of(cls, solution: Solution, flags: list[np.ndarray], any_route: bool) -> "Posterior":
        target, theta = solution.target, solution.theta
        loss, data = target.loss, target.loss.source.data
        if solution.exact:
            raise ValueError(
                "Most rows lie exactly on the fit, so there is no posterior to sample."
            )
        if any_route and not loss.spec.exact:
            try:  # Slow quadrature is worth having here, since NUTS cannot use draws.
                spec = routes.choose(
                    loss.spec.program, loss.spec.kernel, "exact", theta, loss.source
                )
                loss = replace(loss, spec=spec)
            except ValueError:
                pass
        at_fit = solution.likelihood.view("surprise", theta[None], np.arange(data.size)).log_prob[0]
        inliers = data.weights * ~fetch(pad_rows(list(flags))) * np.isfinite(at_fit)
        # Sampled pairs are drawn once. Tilting by their gradient keeps the mode at the fit.
        frozen = loss.spec.exact and loss.random and not solution.failure
        tilt = replace(target, loss=loss)(theta, 0)[1] * ~target.space.held if frozen else 0 * theta
        at_fit = np.where(inliers > 0, at_fit, 0)
        return cls(solution, loss, inliers, at_fit, tilt, _stiffness(solution))

    @property
    def deterministic(self) -> bool:
        return self.loss.spec.exact and self.loss.has_value

    def refusal(self) -> ValueError:
        spec = self.loss.spec
        names = [
            response.name
            for response, route in zip(spec.program.responses, spec.routes, strict=True)
            if response.censored or not route.exact
        ]
        return ValueError(
            f"NUTS needs a deterministic loss, and site {listing(map(repr, names))} has none: it "
            "is censored, or its kernel expectations are simulated. Use SVI, or "
            'fit.get_samples(rng_key, method="bootstrap").'
        )

    @cached_property
    def energy(self) -> Callable[..., jax.Array]:
        """Compiled, since NUTS and SVI evaluate a model outside `jit` while they start."""
        return jax.jit(self._energy)

    def _energy(self, theta: Array, key: jax.Array | None = None) -> jax.Array:
        """What takes the place of the negative log-likelihood.

        The loss is bounded, so far from the data it is flat: a chain started there would stay
        there. A wall leads it back. The wall is 0 wherever the posterior has mass, and beyond
        that rises with the deviance of the rows that the fit did not flag.
        """
        loss, fit = self.loss, self.solution.theta
        found = traceable.moments(loss, theta, key)
        value = traceable.value(loss, found, self.solution.target.rates)
        value += (self.stiffness * (theta - fit) / 2 - self.tilt) @ (theta - fit)
        block = loss.source.whole()
        log_prob = row_terms(loss.spec.program, theta, block.inputs, block.y)[0]
        deviance = jnp.sum(jnp.where(self.inliers > 0, self.inliers * (self.at_fit - log_prob), 0))
        excess = jnp.maximum(deviance - (50 + 3 * fit.size + 5 * np.sqrt(self.inliers.sum())), 0)
        return value + excess - jnp.log1p(excess)

    def sample(
        self, key: jax.Array, count: int, num_chains: int, num_warmup: int, progress_bar: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Thetas (chains, count, p) by NUTS, started at the fit, and the sampler's statistics."""
        if not self.deterministic:
            raise self.refusal()
        solution = self.solution
        space = replace(solution.target.space, held=np.zeros(solution.theta.size, bool))
        metric = replace(solution.likelihood, space=space).metric(solution.theta)
        program = space.program
        assert isinstance(program, TracedProgram)

        def position(u: Any) -> Any:
            return solution.theta + (u * metric.basis if metric.basis.ndim == 1 else u @ basis.T)

        def potential(u: jax.Array) -> jax.Array:
            theta = position(u)
            prior = program.log_prior(theta, space.inputs) + program.log_jacobian(
                theta, space.inputs
            )
            return self.energy(theta) - prior

        basis = metric.matrix() if space.dense else metric.basis[None]
        kernel = NUTS(potential_fn=potential, target_accept_prob=0.9)
        mcmc = MCMC(
            kernel, num_warmup=num_warmup, num_samples=count, num_chains=num_chains,
            chain_method="sequential", progress_bar=progress_bar,
        )  # fmt: skip
        key, other = jax.random.split(key)
        starts = 0.3 * jax.random.normal(other, (num_chains, basis.shape[1]))
        fields = {"diverging": "diverging", "energy": "energy", "n_steps": "num_steps",
                  "acceptance_rate": "accept_prob"}  # fmt: skip
        mcmc.run(
            key,
            init_params=starts if num_chains > 1 else starts[0],
            extra_fields=tuple(fields.values()),
        )
        thetas = position(fetch(mcmc.get_samples(group_by_chain=True)))
        extra = fetch(mcmc.get_extra_fields(group_by_chain=True))
        if diverged := int(extra["diverging"].sum()):
            warn(f"NUTS diverged in {diverged} of {extra['diverging'].size} draws.")
        moving = ~metric.undetermined
        if count >= 100 and (stuck := split_gelman_rubin(thetas[..., moving]) > 1.1).any():
            names = space.names(np.flatnonzero(moving)[stuck])
            warn(f"NUTS has not mixed: R-hat exceeds 1.1 for {names}. Draw more samples.")
        return thetas, {name: extra[field] for name, field in fields.items()}
