"""Models put together from common habits mean to the tracer what they mean to NumPyro."""

from contextlib import ExitStack
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from numpyro import handlers, plate, sample
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

from numpyro_mmd._jax.precision import precise
from numpyro_mmd._model.source import Source

#: More rows than the tracer's own check looks at.
N, GROUPS, NODES, DRAWS = 90, 3, 64, 20_000
#: For a mean and a standard deviation, in standard deviations. Draws err by a fifth of it.
RULE_ERROR = 0.035
RNG = np.random.default_rng(0)
COLUMNS = {
    "u": RNG.normal(size=N),
    "v": RNG.normal(2, 0.5, N),
    "group": RNG.integers(GROUPS, size=N),
    "seen": RNG.uniform(size=N) < 0.8,
    "weight": RNG.integers(1, 4, N).astype(float),
}
OFFSET = RNG.normal(0, 0.3, N)
REALS, COUNTS = RNG.normal(size=N), RNG.poisson(2, N)


class Shifted(dist.Normal):
    """Its inherited quantiles and moments are those of another law."""

    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) + 0.7

    def log_prob(self, value):
        return super().log_prob(value - 0.7)


#: A law from a predictor and a positive parameter, and some values in its support.
FAMILIES = {
    "normal": (dist.Normal, REALS),
    "laplace": (dist.Laplace, REALS),
    "subclass": (Shifted, REALS),
    "gamma": (lambda m, s: dist.Gamma(2 + s, jnp.exp(-m)), np.exp(REALS)),
    "beta": (lambda m, s: dist.Beta(1 + jnp.exp(m), 1 + s), 1 / (1 + np.exp(REALS))),
    "poisson": (lambda m, s: dist.Poisson(s * jnp.exp(m)), COUNTS),
    "inflated": (lambda m, s: dist.ZeroInflatedPoisson(s / (2 + s), jnp.exp(m)), COUNTS),
    "bernoulli": (lambda m, s: dist.Bernoulli(logits=m / s), COUNTS % 2),
}
#: ``std`` divides by n - 1 in pandas and by n in NumPy, and the rest depend on the other rows.
COVARIATES = {
    "as given": lambda u: u,
    "standardised": lambda u: (u - u.mean()) / u.std(),
    "by its maximum": lambda u: u / abs(u).max(),
    "ranked by numpy": lambda u: np.argsort(np.argsort(np.asarray(u))) / len(u),
    "lagged": lambda u: jnp.roll(jnp.asarray(u), 1),
}
CONTAINERS = {
    "arrays": lambda columns: ((), columns),
    "dict": lambda columns: ((columns,), {}),
    "frame": lambda columns: ((pd.DataFrame(columns, index=np.arange(N)[::-1]),), {}),
    "series": lambda columns: ((), {name: pd.Series(c) for name, c in columns.items()}),
    "lists": lambda columns: ((), {name: c.tolist() for name, c in columns.items()}),
}
CHOICES = {
    "family": list(FAMILIES),
    "covariate": list(COVARIATES),
    "container": list(CONTAINERS),
    "rows": ["no plate", "plate", "to_event"],
    "mask": [None, "handler", "method", "obs_mask"],
    "scale": [None, "number", "by row"],
    "groups": [None, "centred", "reparam", "counted by numpy"],
    "dispersion": ["sample", "param", "condition"],
    "deterministic": [False, True],
    "closure": [False, True],
}


@dataclass(frozen=True)
class Recipe:
    family: str = "normal"
    covariate: str = "as given"
    container: str = "arrays"
    rows: str = "no plate"
    mask: str | None = None
    scale: str | None = None
    groups: str | None = None
    dispersion: str = "sample"
    deterministic: bool = False
    closure: bool = False

    def arguments(self):
        return CONTAINERS[self.container](COLUMNS | {"y": FAMILIES[self.family][1]})

    def law(self, data):
        u = np.array(data["u"]) if self.container == "lists" else data["u"]
        X = jnp.column_stack([jnp.asarray(COVARIATES[self.covariate](u)), jnp.asarray(data["v"])])
        mean = X @ sample("beta", dist.Normal(0, 2).expand([2]).to_event(1)) / 2
        if self.groups:
            counted = self.groups == "counted by numpy"
            prior = dist.Normal(0.2, sample("tau", dist.HalfNormal(1)))
            with plate("groups", len(np.unique(data["group"])) if counted else GROUPS):
                mean += sample("effect", prior)[jnp.asarray(data["group"])]
        if self.closure:
            mean += OFFSET
        if self.deterministic:
            mean = numpyro.deterministic("mean", mean)
        if self.dispersion == "param":
            s = numpyro.param("s", 1.0, constraint=constraints.positive)
        else:
            s = sample("s", dist.LogNormal(0, 1))
        return FAMILIES[self.family][0](mean, s)

    def observe(self, law, data):
        y, seen = jnp.asarray(data["y"]), jnp.asarray(data["seen"])
        with ExitStack() as stack:
            if self.rows == "plate":
                stack.enter_context(plate("rows", len(y)))
            if self.scale:
                by_row = self.scale == "by row" and self.rows != "to_event"
                weight = jnp.asarray(data["weight"]) if by_row else 2.5
                stack.enter_context(handlers.scale(scale=weight))
            # Inside an event, only the distribution's own mask can tell the rows apart.
            if self.rows == "to_event":
                return sample("y", (law.mask(seen) if self.mask else law).to_event(1), obs=y)
            if self.mask == "handler":
                stack.enter_context(handlers.mask(mask=seen))
            law = law.mask(seen) if self.mask == "method" else law
            return sample("y", law, obs=y, obs_mask=seen if self.mask == "obs_mask" else None)

    def model(self):
        def model(table=None, **columns):
            data = columns or table
            law = self.law(data)
            self.observe(law, data)
            return law

        if self.groups == "reparam":
            model = handlers.reparam(model, {"effect": LocScaleReparam(0)})
        return handlers.condition(model, {"s": 0.8}) if self.dispersion == "condition" else model


def numpyros_own(model, arguments, params):
    """The joint log-density without the missing responses, and the law of the response."""
    total, trace = log_density(handlers.seed(model, 0), *arguments, params)
    if missing := trace.get("y_unobserved"):
        scale = 1 if missing["scale"] is None else missing["scale"]
        total -= jnp.sum(scale * missing["fn"].log_prob(missing["value"]))
    args, kwargs = arguments
    return total, handlers.substitute(handlers.seed(model, 0), params)(*args, **kwargs)


def moments(law):
    if isinstance(law, Shifted):
        draws = np.asarray(law.sample(jax.random.key(0), (DRAWS,)))
        return draws.mean(axis=0), draws.std(axis=0)
    return np.asarray(law.mean), np.sqrt(law.variance)


@settings(max_examples=16, phases=[Phase.explicit, Phase.generate])
@given(
    st.builds(Recipe, **{name: st.sampled_from(values) for name, values in CHOICES.items()}),
    st.integers(0, 1000),
)
@example(Recipe("subclass", "standardised", "frame", "plate", "obs_mask", "by row", "reparam"), 0)
@example(Recipe("poisson", "standardised", "series", "to_event", "method", closure=True), 0)
def test_the_program_is_the_model(recipe, seed):
    model, arguments = recipe.model(), recipe.arguments()
    with precise():
        program, data = Source(model).bind(arguments)
        theta = np.random.default_rng(seed).uniform(-0.7, 0.7, program.layout.size)

        @jax.jit
        def ours(theta, inputs):
            (conditional,) = program.conditionals(theta, inputs)
            terms = jnp.where(data.active[:, 0], conditional.log_prob(data.y[0]), 0)
            total = data.counts[:, 0] @ terms + program.log_prior(theta, inputs)
            return total, program.constrain(theta, inputs), conditional.rule(NODES)

        total, params, rule = ours(theta, data.inputs)
        expected, law = numpyros_own(model, arguments, params)
        mean, sd = moments(law)
    np.testing.assert_allclose(total, expected, rtol=1e-9)

    points, weights = np.asarray(rule.points)[..., 0], np.asarray(rule.weights)
    standard = (points - mean) / sd
    np.testing.assert_allclose(weights.sum(axis=0), 1, atol=0.01)
    np.testing.assert_allclose((weights * standard).sum(axis=0), 0, atol=RULE_ERROR)
    np.testing.assert_allclose(np.sqrt((weights * standard**2).sum(axis=0)), 1, atol=RULE_ERROR)
