"""A model whose coefficients are so many that their joint mode would pass through the outliers.

Its rows are judged under a mean-field Normal law for the parameters instead. A fit that is unsure
of a coefficient cannot spend it on one row. A sampler then gets the likelihood of the other rows.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._compute.cache import compiled
from .._compute.devices import fetch
from .._core.data import Block
from .._core.program import Program
from .._core.status import USE_NUTS, Verdict, skipped
from .._core.types import Array
from .._jax.keys import seeded_key
from .._numerics.metric import Metric
from . import likelihood
from .job import Job
from .options import Options
from .problem import Problem
from .sandwich import Sandwich
from .state import AsWritten, FitState, Model
from .tuning import IMPOSSIBLE, MANY_COEFFICIENTS, MANY_SHRUNK

#: Adam's steps, its first rate, and the draws in each step.
_STEPS, _RATE, _DRAWS = 3000, 0.1, 4
_FIRST_SPREAD = 0.1
#: Each stage's degrees of freedom, and its first weight on the rows, which then falls to 1. The
#: gross outliers go first. The weight lets weaker signals in, which a mean field would never find.
_STAGES = ((3.0, 1.0), (3.0, 10.0), (1e6, 1.0))

_ROUGH = (
    "There are {} parameters for {:.0f} rows, so their joint mode would fit the outliers too. The "
    "estimates are those of a variational approximation, whose errors are too small. "
)
_LATER: Any = None


def suits(problem: Problem, options: Options) -> bool:
    program, n = problem.program, problem.data.num_observations
    sampled = np.count_nonzero(program.among(program.sampled) & ~problem.space.bounded)
    shrunk = program.effects and np.count_nonzero(problem.space.bounded) >= sampled / 2
    default = options.adapts and options.optim is None and options.marginalize is None
    exact = all(r.density == "exact" and r.kind != "labels" for r in program.responses)
    many = sampled >= max(n * (MANY_SHRUNK if shrunk else MANY_COEFFICIENTS), 20)
    return bool(default and exact and program.has_prior and many)


@compiled()
def _mean_field(program: Program, first: tuple[Array, Array], stage: Array, block: Block) -> Any:
    """The means and log spreads that maximise the ELBO, with tails like those of a Student t.

    A mean moves in units of its own spread, so that no parameter's unit matters.
    """

    df, boost = stage

    def log_joint(theta: Array, weight: Array) -> jax.Array:
        log_prob, entropy, _ = likelihood.row_terms(program, theta, block.inputs, block.y)
        squares = jnp.where(block.weights > 0, 1 - 2 * (log_prob + entropy), 0)
        tails = jnp.where(squares > 0, (df + 1) * jnp.log1p(jnp.abs(squares) / df), squares)
        rows = jnp.where(block.weights > 0, block.weights * (entropy + tails / 2), 0)
        prior = program.log_prior(theta, block.inputs) + program.log_jacobian(theta, block.inputs)
        return prior - weight * rows.sum()

    optimiser = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS), b2=0.9)

    def step(carry: Any, now: Any) -> tuple[Any, None]:
        ((mean, log_spread), state), (key, weight) = carry, now
        spread, half = jnp.exp(log_spread), jax.random.normal(key, (_DRAWS // 2, mean.size))
        noise = jnp.concatenate([half, -half])
        scores = spread * jax.vmap(jax.grad(log_joint), (0, None))(mean + spread * noise, weight)
        scores = jnp.nan_to_num(scores, posinf=0, neginf=0)
        gradient = -scores.mean(axis=0), -jnp.mean(scores * noise, axis=0) - 1
        (move, widening), state = optimiser.update(gradient, state)
        return ((mean + spread * move, log_spread + widening), state), None

    keys = jax.random.split(seeded_key(0), _STEPS)
    weights = boost ** np.maximum(np.linspace(1, -1, _STEPS), 0)
    return jax.lax.scan(step, (first, optimiser.init(first)), (keys, weights))[0][0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Variational(Model):
    descends: ClassVar[bool] = False
    spreads: np.ndarray = _LATER

    def started(self, job: Job) -> tuple[Model, np.ndarray]:
        problem = self.problem.holding(np.zeros(self.problem.size, bool))
        data, rows = problem.data, np.arange(problem.data.num_rows)
        block = problem.batches.whole(problem.rows())._replace(weights=data.weights * data.inside)
        law = data.guess, np.full(problem.size, np.log(_FIRST_SPREAD))
        for stage in _STAGES:
            law = fetch(_mean_field(problem.program, law, np.array(stage), block))
            excess = likelihood.view(problem, "excess_nll", law[0][None], rows).excess_nll[0]
            block = block._replace(weights=data.weights * (excess < IMPOSSIBLE))
        problem = problem.weighted(data.importance * (excess < IMPOSSIBLE))
        return replace(self, problem=problem, spreads=np.exp(law[1])), law[0]

    @property
    def num_views(self) -> int:
        return 0

    def as_written(self, state: FitState) -> AsWritten:
        found = super().as_written(state)
        return found._replace(fields=lambda flags: found.fields(flags) | {"variational": True})

    def prepared(self, state: FitState) -> FitState:
        """The outliers have been set aside, so the loss is to explain all the other rows."""
        problem, root = state.problem, np.diag(self.spreads)
        loss = replace(state.loss, inlier_shares=np.ones(len(problem.data.y)))
        none, identity = np.zeros(problem.size, bool), np.eye(problem.size)
        shape = Sandwich(state.rates, Metric(root, none), identity, root, none, none, none)
        text = _ROUGH.format(problem.size, problem.data.num_observations) + USE_NUTS
        return replace(state, loss=loss, sandwich=shape).noting(
            effects=Verdict("failed", text),
            covariates=skipped("there are too few rows for each coefficient"),
        )
