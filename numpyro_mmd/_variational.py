"""A model whose coefficients are so many that their joint mode would pass through the outliers.

Its rows are judged under a mean-field Normal law for the parameters instead. A fit that is unsure
of a coefficient cannot spend it on one row. A sampler then gets the likelihood of the other rows.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ._base.errors import listing
from ._base.status import USE_NUTS, Outcome, Verdict, skipped
from ._base.types import Array
from ._core.data import Block
from ._core.program import Program
from ._covariance.sandwich import Sandwich
from ._jax.cache import compiled
from ._jax.devices import fetch
from ._jax.keys import seeded_key
from ._kernels.kernels import Gaussian
from ._numerics.preconditioner import Preconditioner
from ._objective import likelihood
from ._objective.context import RunContext
from ._objective.options import Options
from ._objective.problem import Problem
from ._objective.tuning import IMPOSSIBLE, MANY_COEFFICIENTS, MANY_SHRUNK
from ._rows import working
from ._solvers.descent import classify
from ._stages.state import AsWritten, FitState, Model

#: Adam's steps in each stage, its first rate, and the draws in each step.
_STEPS, _RATE, _DRAWS = 3000, 0.1, 4
_FIRST_SPREAD = 0.1
#: Each stage's degrees of freedom, and its first weight on the rows, which then falls to 1. The
#: gross outliers go first. The weight lets weaker signals in, which a mean field would never find.
_STAGES = ((3.0, 1.0), (3.0, 10.0), (1e6, 1.0))
#: It has converged if no mean of `_TESTS` scores exceeds `_TOLERANCE` by `_CRITICAL_Z` errors.
_TESTS, _TOLERANCE, _CRITICAL_Z = 256, 0.25, 3

_MANY = "There are {} parameters for {:.0f} rows, so their joint mode would fit the outliers too. "
_ROUGH = "A variational approximation finds those. It gives no errors, nor a scale of any effects. "
_UNSERVED = (
    "The variational fit that replaces it cannot use {}. Keep the default, or pass adaptive=False "
    "to have the joint mode all the same."
)
#: Means and log spreads.
_Law = tuple[Array, Array]
_LATER: Any = None


def _num_sampled(problem: Problem) -> int:
    program = problem.program
    return int(np.count_nonzero(program.among(program.sampled) & ~problem.space.bounded))


def is_shrunk(problem: Problem) -> bool:
    """Whether the coefficients have a scale each, as under a horseshoe."""
    scales = np.count_nonzero(problem.space.bounded)
    return bool(problem.program.effects and scales >= _num_sampled(problem) / 2)


def suits(problem: Problem, options: Options) -> bool:
    program, n = problem.program, problem.data.num_observations
    sampled, shrunk = _num_sampled(problem), is_shrunk(problem)
    default = options.adapts and options.optim is None and options.marginalize is None
    default = default and options.contamination != 0  # That asks for the paper's objective.
    exact = all(r.density == "exact" and r.kind != "labels" for r in program.responses)
    many = sampled >= max(n * (MANY_SHRUNK if shrunk else MANY_COEFFICIENTS), 20)
    return bool(default and exact and program.has_prior and many)


def _refuse_what_it_cannot_use(problem: Problem, options: Options) -> None:
    given = {
        'estimator="hat"': options.estimator == "hat",
        "kernel": options.kernel != Gaussian(),
        "a fixed contamination": options.contamination != "auto",
        "gradient": options.gradient != "auto",
    }
    if names := [name for name, is_given in given.items() if is_given]:
        sizes = problem.size, problem.data.num_observations
        raise ValueError(_MANY.format(*sizes) + _UNSERVED.format(listing(names)))


def _scores(
    program: Program, law: _Law, df: Array, weight: Array, block: Block, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """An estimate of the ELBO's gradient in the means, per spread, and in the log spreads."""

    def log_joint(theta: Array) -> jax.Array:
        log_prob, entropy, _ = working.row_terms(program, theta, block.inputs, block.y)
        squares = jnp.where(block.weights > 0, 1 - 2 * (log_prob + entropy), 0)
        tails = jnp.where(squares > 0, (df + 1) * jnp.log1p(jnp.abs(squares) / df), squares)
        rows = jnp.where(block.weights > 0, block.weights * (entropy + tails / 2), 0)
        prior = program.log_prior(theta, block.inputs) + program.log_jacobian(theta, block.inputs)
        return prior - weight * rows.sum()

    mean, spread = law[0], jnp.exp(law[1])
    half = jax.random.normal(key, (_DRAWS // 2, mean.size))
    noise = jnp.concatenate([half, -half])
    scores = spread * jax.vmap(jax.grad(log_joint))(mean + spread * noise)
    scores = jnp.nan_to_num(scores, posinf=0, neginf=0)
    return scores.mean(axis=0), jnp.mean(scores * noise, axis=0) + 1


@compiled(static=2)
def _mean_field(program: Program, steps: int, first: _Law, stage: Array, block: Block) -> _Law:
    """The law that maximises the ELBO, with tails like those of a Student t.

    A mean moves in units of its own spread, so that no parameter's unit matters.
    """
    df, boost = stage
    optimiser = optax.adam(optax.cosine_decay_schedule(_RATE, steps), b2=0.9)

    def step(carry: Any, now: Any) -> tuple[Any, None]:
        ((mean, log_spread), state), (key, weight) = carry, now
        scores = _scores(program, (mean, log_spread), df, weight, block, key)
        (move, widening), state = optimiser.update((-scores[0], -scores[1]), state)
        return ((mean + jnp.exp(log_spread) * move, log_spread + widening), state), None

    keys = jax.random.split(seeded_key(0), steps)
    weights = boost ** np.maximum(np.linspace(1, -1, steps), 0)
    return jax.lax.scan(step, (first, optimiser.init(first)), (keys, weights))[0][0]


@compiled()
def _remaining(program: Program, law: _Law, df: Array, block: Block) -> jax.Array:
    """The largest of the `_scores` under fresh draws, beyond its Monte Carlo error.

    For a Normal posterior, a mean's score is the distance to its best value, in spreads.
    """
    keys = jax.random.split(seeded_key(1), _TESTS)
    scores = jnp.hstack(jax.lax.map(partial(_scores, program, law, df, jnp.ones(()), block), keys))
    return jnp.max(jnp.abs(scores.mean(axis=0)) - _CRITICAL_Z * scores.std(axis=0) / _TESTS**0.5)


def _kept(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The rows that are possible at theta, and never fewer than the better half."""
    rows = np.arange(problem.data.num_rows)
    excess = likelihood.by_row(problem, "excess_nll", theta[None], rows).excess_nll[0]
    limit = max(IMPOSSIBLE, np.median(excess[problem.data.weights > 0]))
    return np.isfinite(excess) & (excess <= limit)


@dataclass(frozen=True, eq=False, kw_only=True)
class Variational(Model):
    spreads: np.ndarray = _LATER
    outcome: Outcome = _LATER

    @property
    def descends(self) -> bool:
        return False

    def started(self, context: RunContext) -> tuple[Model, np.ndarray]:
        """The stages share the steps. Any left over repeat the last stage, until it converges."""
        problem, options = self.problem.holding(np.zeros(self.problem.size, bool)), context.options
        if not context.for_objective:  # An objective takes only its start and its rows from here.
            _refuse_what_it_cannot_use(problem, options)
        program, data, theta = problem.program, problem.data, problem.data.guess
        if options.init_params is not None:
            theta = problem.space.unconstrain(dict(options.init_params), theta)
        law: Any = theta, np.full(problem.size, np.log(_FIRST_SPREAD))
        whole, kept = problem.batches.whole(problem.laws.block()), data.inside
        stages, left = list(map(np.array, _STAGES)), options.max_steps or _STEPS * len(_STAGES)
        remaining, most = np.inf, _STEPS
        while left and not remaining <= _TOLERANCE:
            steps = min(math.ceil(left / len(stages)), most)
            block, left = whole._replace(weights=data.weights * kept), left - steps
            law = fetch(_mean_field(program, steps, law, stages[0], block))
            if len(stages) == 1:
                remaining = float(fetch(_remaining(program, law, stages[0][0], block)))
                most *= 2  # A slower decay of the rate leaves less noise.
            kept, stages = _kept(problem, law[0]), stages[1:] or stages
        return replace(
            self,
            problem=problem.weighted(data.importance * kept),
            spreads=np.exp(law[1]),
            outcome=classify(remaining, _TOLERANCE, left),
        ), law[0]

    @property
    def num_views(self) -> int:
        return 0

    def as_written(self, state: FitState) -> AsWritten:
        found, own = super().as_written(state), {"variational": True, "outcome": self.outcome}
        return found._replace(fields=lambda flags: found.fields(flags) | own)

    def prepared(self, state: FitState) -> FitState:
        """The outliers have been set aside, so by default the loss is to explain all the others."""
        problem, root = state.problem, np.diag(self.spreads)
        loss = replace(state.loss, inlier_shares=np.nan_to_num(state.loss.inlier_shares, nan=1))
        none, identity = np.zeros(problem.size, bool), np.eye(problem.size)
        shape = Sandwich(state.rates, Preconditioner(root, none), identity, root, none, none, none)
        text = _MANY.format(problem.size, problem.data.num_observations) + _ROUGH + USE_NUTS
        return replace(state, loss=loss, sandwich=shape).noting(
            effects=Verdict("failed", text),
            covariates=skipped("there are too few rows for each coefficient"),
        )
