"""The MMD posterior: the prior times ``exp(-rate * loss)``, confined to the robust fit's basin."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS

from .._base.errors import listing, warn
from .._base.types import Array, Inputs, Params
from .._core.program import Program
from .._covariance.sandwich import of_coefficients
from .._fit.estimate import Estimate, Fitted
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.keys import as_key, seeded_key
from .._objective import likelihood, routes
from .._objective.loss import Loss, Traceable
from .._objective.options import Options
from .._objective.tuning import IMPOSSIBLE
from .._rows import working

#: A posterior that is wider than the sandwich by less than this factor is left alone.
_TOO_WIDE = 1.25
#: The wall starts at a deviance of 50 + 3p + 5√n. The posterior's own deviance is about p / 2, and
#: its mode lies at most a few √n from the inliers' maximum likelihood.
_WALL, _WALL_PER_PARAMETER, _WALL_PER_ROOT_ROW = 50, 3, 5
#: A smaller difference in the log score does not tell two models apart.
_NOTABLE_LOG_SCORE = 4
#: NUTS's target, a little above its default since the wall is abrupt, and its chains' scatter at
#: the start, in standard errors.
_ACCEPTANCE, _SCATTER = 0.9, 0.3
#: Where the prior holds nearly all the curvature, a lower rate on the likelihood would be noise.
_LEAST_RATE = 0.25
#: R-hat is computed from at least this many draws, and must stay below the usual limit.
_DRAWS_FOR_R_HAT, _LARGEST_R_HAT = 100, 1.1


def _stiffness(fitted: Fitted) -> np.ndarray:
    """The precision that each constrained parameter lacks to be as certain as the sandwich says.

    The learning rate suits the coefficients. It leaves a scale nearly twice as uncertain as it is,
    with a plateau below it, where a narrower law and more outliers explain the data as well.
    """
    shape, space = fitted.estimate.sandwich, fitted.problem.space
    if (random_effects := fitted.estimate.random_effects) is not None:
        errors = np.linalg.norm(random_effects.spread, axis=1)
        use = (
            space.bounded[random_effects.fixed]
            & (random_effects.posterior_sd_ratio > _TOO_WIDE)
            & (errors > 0)
        )
        lacking = np.where(use, (1 - random_effects.posterior_sd_ratio**-2.0) / errors**2, 0)
        return np.bincount(random_effects.fixed, lacking, space.size)
    if shape is None or not fitted.estimate.outcome.converged:
        return np.zeros(space.size)
    use = space.bounded & ~shape.unknown & ~space.program.among(space.program.hyper)
    efficient = fitted.problem.preconditioner(fitted.estimate.theta).lengths
    wanted = np.maximum(np.linalg.norm(shape.root, axis=1), efficient)
    found = shape.preconditioner.lengths
    use &= found > _TOO_WIDE * wanted
    return np.where(use, wanted, 1) ** -2.0 - np.where(use, found, 1) ** -2.0


def _loosening(estimate: Estimate) -> np.ndarray | None:
    if (random_effects := estimate.random_effects) is None or (
        random_effects.precisions == 1
    ).all():
        return None
    return np.bincount(random_effects.effects, 1 - random_effects.precisions, estimate.theta.size)


def loosened(
    program: Program, theta: Array, inputs: Inputs, loosening: Array | None
) -> Array | float:
    """What the log-prior gains because outlying groups have a wider law."""
    if loosening is None:
        return 0.0
    z = program.standardised().unconstrain(program.constrain(theta, inputs), theta, inputs)
    return jnp.sum(jnp.where(loosening > 0, loosening * z**2, 0)) / 2


class _Energy(NamedTuple):
    loss: Traceable
    rates: Array
    mode: Array
    stiffness: Array
    tilt: Array
    inliers: Array  #: (n, T) weights
    at_mode: Array  #: (n, T), the working log-likelihood
    wall: float
    #: (p,): the precision that is taken from the innovations of outlying groups, if there are any.
    loosening: Array | None
    #: If given, the likelihood of the inliers under this rate takes the place of the loss.
    tempering: Array | None = None


@compiled(static=0)
def _energy(parts: _Energy, theta: Array, key: jax.Array | None) -> jax.Array:
    """Compiled, since NUTS and SVI evaluate a model outside `jit` while they start."""
    loss, shift = parts.loss, theta - parts.mode
    program, block = loss.integrand.program, loss.block
    value = (parts.stiffness * shift / 2 - parts.tilt) @ shift
    value -= loosened(program, theta, block.inputs, parts.loosening)
    fall = parts.at_mode - working.row_terms(program, theta, block.inputs, block.y)[0]
    deviance = jnp.sum(jnp.where(parts.inliers > 0, parts.inliers * fall, 0))
    if parts.tempering is not None:
        return value + parts.tempering * deviance
    value += loss.value(loss.sums(theta, key), parts.rates)
    excess = jnp.maximum(deviance - parts.wall, 0)
    return value + excess - jnp.log1p(excess)


@compiled(static=0)
def _latents(parts: _Energy, theta: Array) -> Params:
    """A sampler has no key for the sites that it only records, so each theta is its own seed."""
    words = jax.lax.bitcast_convert_type(jnp.asarray(theta, jnp.float32), jnp.uint32)
    key = jax.random.fold_in(seeded_key(0), words.sum(dtype=jnp.uint32))
    block = parts.loss.block._replace(weights=parts.inliers)
    return parts.loss.integrand.program.draw_latents(theta, block, key)


def _by_likelihood(fitted: Fitted, parts: _Energy) -> _Energy:
    """Under censoring or the Fisher kernel a fit solves an equation, and has no loss.

    The likelihood of the rows that it did not flag stands in: tempered to match the sandwich, and
    tilted to have its mode at the fit. A variational fit has no sandwich to match.
    """
    problem, theta, shape = fitted.problem, fitted.estimate.theta, fitted.estimate.sandwich
    parts = parts._replace(tempering=np.ones(()), stiffness=0 * theta, tilt=0 * theta)
    if (
        shape is None
        or shape.bread is None
        or shape.unknown.any()
        or not fitted.outcome.converged
        or problem.program.hyper
        or fitted.objective.loss.is_likelihood
    ):
        return parts

    def gradient(at: np.ndarray) -> np.ndarray:
        return likelihood.deviance(problem, at[None], np.ones(1), np.asarray(parts.inliers))[1]

    # Along a root of the sandwich, the curvature of a matching posterior is 1.
    columns = shape.root.T[of_coefficients(shape.root, problem.space.bounded)]
    own = np.mean([c @ (gradient(theta + c) - gradient(theta - c)) / 2 for c in columns])
    prior = np.mean(np.sum(columns @ problem.space.hessian(theta) * columns, axis=1))
    rate = np.clip((1 - prior) / own, _LEAST_RATE, 1)
    tilt = rate * gradient(theta) + problem.space.penalty(theta)[1]
    return parts._replace(tempering=np.array(rate), tilt=tilt)


@dataclass(frozen=True, eq=False)
class Posterior:
    fitted: Fitted
    loss: Loss
    parts: _Energy
    outliers_dominate: bool  #: the ordinary log-likelihood, enough to decide a comparison

    @classmethod
    def of(cls, fitted: Fitted, options: Options) -> "Posterior":
        (objective, estimate), problem = fitted, fitted.problem
        loss, data, theta = objective.loss, problem.data, estimate.theta
        if estimate.exact:
            raise ValueError(
                "Most rows lie exactly on the fit, so there is no posterior to sample."
            )
        if options.gradient == "auto" and loss.has_value and not loss.integrand.exact:
            # Slow quadrature is worth having here, since NUTS cannot use draws.
            with suppress(ValueError):
                exact = routes.choose(problem, options.kernel, "exact", theta, loss.scaling)
                loss = replace(loss, integrand=exact)
        by_row = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(data.num_rows))
        inliers = data.weights * np.isfinite(by_row.log_prob[0])
        for t, flags in enumerate(estimate.flags):
            inliers[: len(flags), t] *= ~flags
        # Sampled pairs are drawn once. Tilting by their gradient keeps the mode at the fit.
        frozen = loss.integrand.exact and loss.random and estimate.outcome.converged
        tilt = replace(objective, loss=loss)(theta, 0)[1] * ~problem.held if frozen else 0 * theta
        parts = _Energy(
            loss=loss.traceable,
            rates=objective.rates,
            mode=theta,
            stiffness=_stiffness(fitted),
            tilt=tilt,
            inliers=inliers,
            at_mode=np.where(inliers > 0, by_row.log_prob[0], 0),
            wall=_WALL
            + _WALL_PER_PARAMETER * theta.size
            + _WALL_PER_ROOT_ROW * inliers.sum() ** 0.5,
            loosening=_loosening(estimate),
        )
        cost = np.maximum(by_row.excess_nll[0] - IMPOSSIBLE, 0)[data.active].sum()
        parts = (
            parts if loss.has_value and not estimate.variational else _by_likelihood(fitted, parts)
        )
        return cls(fitted, loss, parts, bool(cost > _NOTABLE_LOG_SCORE))

    @property
    def deterministic(self) -> bool:
        names = {route.name for route in self.loss.integrand.routes}
        return names == {"exact"} or self.parts.tempering is not None

    def refusal(self) -> ValueError:
        integrand = self.loss.integrand
        names = [
            response.name
            for response, route in zip(integrand.program.responses, integrand.routes, strict=True)
            if route.name != "exact"
        ]
        return ValueError(
            f"NUTS needs a deterministic loss, and site {listing(map(repr, names))} has none: "
            "its kernel expectations are simulated. Use SVI, or "
            'fit.get_samples(rng_key, method="bootstrap").'
        )

    def energy(self, theta: Array, key: jax.Array | None = None) -> jax.Array:
        """What takes the place of the negative log-likelihood.

        The loss is bounded, so far from the data it is flat: a chain started there would stay
        there. A wall leads it back. The wall is 0 wherever the posterior has mass, and beyond
        that rises with the deviance of the rows that the fit did not flag.
        """
        return _energy(self.parts, theta, key)

    def latents(self, theta: Array) -> Params:
        """One draw of each per-row latent: given its row, or from its own law in an outlier."""
        return _latents(self.parts, theta)

    def latents_at(self, thetas: np.ndarray) -> Params:
        """With the leading axes of ``thetas``."""
        if not jax.eval_shape(self.latents, thetas[0, 0]):
            return {}
        found = [fetch(self.latents(theta)) for theta in np.concatenate(thetas)]
        return jax.tree.map(lambda *a: np.reshape(a, thetas.shape[:2] + a[0].shape), *found)

    def sample(
        self, key: jax.Array, count: int, num_chains: int, num_warmup: int, *, progress_bar: bool
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Thetas (chains, count, p) by NUTS, started at the fit, and the sampler's statistics."""
        if not self.deterministic:
            raise self.refusal()
        problem, estimate = self.fitted.problem, self.fitted.estimate
        mode = (
            estimate.theta if estimate.random_effects is None else estimate.random_effects.interior
        )
        space, program = problem.space, problem.program
        preconditioner = problem.holding(np.zeros(mode.size, bool)).preconditioner(mode).compact()

        def potential(u: jax.Array) -> jax.Array:
            theta = mode + preconditioner.push_traced(u)
            prior = program.log_prior(theta, space.inputs)
            return self.energy(theta) - prior - program.log_jacobian(theta, space.inputs)

        kernel = NUTS(potential_fn=potential, target_accept_prob=_ACCEPTANCE)
        mcmc = MCMC(
            kernel, num_warmup=num_warmup, num_samples=count, num_chains=num_chains,
            chain_method="sequential", progress_bar=progress_bar,
        )  # fmt: skip
        key, other = jax.random.split(as_key(key))
        starts = _SCATTER * jax.random.normal(other, (num_chains, preconditioner.basis.shape[-1]))
        fields = {"diverging": "diverging", "energy": "energy", "n_steps": "num_steps",
                  "acceptance_rate": "accept_prob"}  # fmt: skip
        mcmc.run(
            key,
            init_params=starts if num_chains > 1 else starts[0],
            extra_fields=tuple(fields.values()),
        )
        thetas = mode + preconditioner.push_traced(fetch(mcmc.get_samples(group_by_chain=True)))
        extra = fetch(mcmc.get_extra_fields(group_by_chain=True))
        if diverged := int(extra["diverging"].sum()):
            warn(f"NUTS diverged in {diverged} of {extra['diverging'].size} draws.")
        moving = ~preconditioner.undetermined
        r_hat = split_gelman_rubin(thetas[..., moving]) if count >= _DRAWS_FOR_R_HAT else 1
        if np.any(stuck := r_hat > _LARGEST_R_HAT):
            names = space.names(np.flatnonzero(moving)[stuck])
            warn(
                f"NUTS has not mixed: R-hat exceeds {_LARGEST_R_HAT} for {names}. "
                "Draw more samples."
            )
        return thetas, {name: extra[field] for name, field in fields.items()}
