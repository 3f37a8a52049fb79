"""The ways in which real NumPyro models are written: each is fitted, or refused with the reason."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

from benchmarks.common import positive
from numpyro_mmd import MMDWarning, robust
from tests.helpers import KEY, assert_recovers, assert_same, fit, line

X, Y = line()
TRUTH = {"a": 1.0, "b": 2.0, "sigma": 0.5}


def law(x):
    a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
    return dist.Normal(a + b * x, sample("sigma", dist.HalfNormal(5)))


def plain(x, y=None):
    sample("y", law(x), obs=y)


@pytest.fixture(scope="module")
def reference():
    result = fit(plain, X, Y)
    assert_recovers(result, **TRUTH)
    return result


def subsampled(x, y):
    whole = law(x)
    with plate("rows", len(x), subsample_size=20) as index:
        sample("y", dist.Normal(whole.loc[index], whole.scale), obs=numpyro.subsample(y, 0))


def counted_rows(n, x, y):
    given = law(x)
    with plate("rows", n):
        if y is not None:
            sample("y", given, obs=y)


def nested(x, y):
    given = law(x)
    with plate("outer", 20, dim=-2), plate("inner", 10):
        sample("y", given, obs=y)


def in_event(x, y):
    sample("y", law(x).to_event(1), obs=y)


def uses_numpy(x, y):
    sample("y", law(np.clip(np.asarray(x), -9, 9)), obs=np.asarray(y))


def takes_a_frame(frame):
    sample("y", law(frame["x"].to_numpy()), obs=frame.y)


def expression(x, gain, loss):
    sample("y", law(x), obs=gain - loss)


@pytest.mark.parametrize(
    "model, args",
    [
        (subsampled, (X, Y)),
        (counted_rows, (200, X, Y)),
        (nested, (X.reshape(20, 10), Y.reshape(20, 10))),
        (in_event, (X, Y)),
        (uses_numpy, (X, Y)),
        (takes_a_frame, (pd.DataFrame({"x": X, "y": Y}),)),
        (expression, (X, Y + 3, np.full(200, 3))),
        (handlers.condition(plain, {"y": Y}), (X,)),
    ],
)
def test_other_spellings_of_the_same_model(reference, model, args):
    result = fit(model, *args)
    assert_same(reference, result)
    np.testing.assert_array_equal(result.outliers.ravel(), reference.outliers)
    assert result.predict(KEY, *args, num_samples=3)["y"].shape == (3, *result.weights.shape)


def test_a_statistic_of_all_rows_is_not_recomputed_on_subsets():
    result = fit(lambda x, y: plain(x - x.mean(), y), X + 5, Y, batch_size=50)
    assert_same(fit(plain, X - X.mean(), Y), result)


def test_a_global_variable_is_read_again():
    offset = np.zeros(200)

    def model(x, y):
        sample("y", law(x + offset), obs=y)

    before = fit(model, X, Y).params["a"]
    offset = np.ones(200)
    assert fit(model, X, Y).params["a"] == pytest.approx(before - 2, abs=0.15)


def test_no_covariates_bounded_priors_and_deterministic_sites():
    def model(y=None):
        low = sample("low", dist.ImproperUniform(constraints.positive, (), ()))
        high = sample("high", dist.Uniform(low, 400))
        numpyro.deterministic("ratio", high / low)
        sample("y", dist.Normal(high, low), obs=y)

    y = np.r_[np.random.default_rng(0).normal(170, 8, 180), np.full(20, 1.7)]
    result = fit(model, y)
    assert_recovers(result, low=8.0, high=170.0)
    draws = result.get_samples(KEY, 10)
    np.testing.assert_allclose(draws["ratio"], draws["high"] / draws["low"])


def test_a_conditioned_hyperparameter_is_no_response():
    result = fit(handlers.condition(plain, {"sigma": 0.5}), X, Y)
    assert_recovers(result, a=1.0, b=2.0)
    assert set(result.params) == {"a", "b"} and result.weights.shape == (200,)


def test_a_prediction_inside_the_model_is_no_parameter(reference):
    def model(x, y):
        given = law(x)
        sample("y", given, obs=y)
        sample("y_new", dist.Normal(given.loc[:50], given.scale))

    assert_same(reference, fit(model, X, Y))


def test_scale_counts_a_row_several_times():
    def model(x, y, counts):
        given = law(x)
        with handlers.scale(scale=counts):
            sample("y", given, obs=y)

    counts = np.arange(200) % 3 + 1
    weighted, repeated = fit(model, X, Y, counts), fit(plain, X.repeat(counts), Y.repeat(counts))
    assert_same(repeated, weighted, within=0.1)
    assert weighted.std_errors["b"] == pytest.approx(repeated.std_errors["b"], rel=0.03)


def masked(x, y, seen):
    given = law(x)
    with handlers.mask(mask=seen):
        sample("y", given, obs=y)


def mask_in_event(x, y, seen):
    sample("y", law(x).mask(seen).to_event(1), obs=y)


def with_obs_mask(x, y=None, seen=None):
    given = law(x)
    with plate("rows", len(x)):
        sample("y", given, obs=y, obs_mask=seen)


@pytest.mark.parametrize("model", [masked, mask_in_event, with_obs_mask])
def test_masked_rows_are_ignored_even_if_nan(model):
    seen = np.arange(200) % 5 > 0
    result = fit(model, np.where(seen, X, np.nan), np.where(seen, Y, np.nan), seen)
    assert_same(fit(plain, X[seen], Y[seen]), result)
    assert not result.weights[~seen].any() and not result.outliers[~seen].any()
    if model is with_obs_mask:
        assert set(result.params) == set(TRUTH)
        assert result.predict(KEY, X[:7], num_samples=3)["y"].shape == (3, 7)


def test_several_sites_with_their_own_rows():
    def model(x, y, z, counts):
        y = sample("y", law(x), obs=y)
        sample("z", dist.Normal(numpyro.param("c", 0.0) * y, positive("tau")), obs=z)
        sample("counts", dist.Poisson(positive("rate")), obs=counts)

    rng = np.random.default_rng(1)
    z, counts = -0.5 * Y + rng.normal(size=200), np.r_[rng.poisson(4, 72), [90] * 8]
    result = fit(model, X, Y, z, counts)
    assert_recovers(result, **TRUTH, c=-0.5, tau=1.0, rate=4.0)
    assert result.outliers["counts"][72:].all() and result.weights["z"].shape == (200,)


def grouped(group, y):
    mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(5))
    with plate("groups", len(np.unique(group))):
        effect = sample("effect", dist.Normal(mu, tau))
    sample("y", dist.Normal(effect[group], sample("sigma", dist.HalfNormal(5))), obs=y)


def groups(tau, size=20):
    rng = np.random.default_rng(0)
    group, effects = np.tile(np.arange(12), size), 3 + tau * rng.normal(size=12)
    y = effects[group] + rng.normal(size=len(group))
    y[:12] += 40
    return group, y, effects


def test_group_effects():
    group, y, effects = groups(2.0)
    assert_recovers(fit(grouped, group, y), effect=effects, tau=effects.std(), sigma=1.0)


def test_a_joint_mode_whose_scale_collapses_points_to_nuts():
    with pytest.warns(MMDWarning, match='tau collapses.*method="nuts"'):
        assert not fit(grouped, *groups(0.0)[:2], marginalize=[]).converged


@pytest.mark.parametrize("centered", [0, None])
def test_a_joint_mode_of_reparameterised_effects_points_to_nuts(centered):
    group, y, effects = groups(2.0)
    model = handlers.reparam(grouped, {"effect": LocScaleReparam(centered)})
    with pytest.warns(MMDWarning) as caught:
        result = fit(model, group, y, marginalize=[])
    assert any('method="nuts"' in str(warning.message) for warning in caught)
    assert result.outliers[:12].all() and result.outliers.sum() < 16


def test_a_lasso_prior_sets_coefficients_to_zero():
    def model(X, y):
        beta = sample("beta", dist.Laplace(0, 0.1).expand([20]))
        sample("y", dist.Normal(X @ beta, 1), obs=y)

    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 20))
    y = rng.normal(3 * design[:, 0]) + 30 * (np.arange(100) < 8)
    result = fit(model, design, y)
    assert_recovers(result, beta=3 * np.eye(20)[0])
    assert np.sum(np.abs(result.params["beta"]) < 0.005) >= 8


def test_weights_that_a_random_module_replaces_are_no_parameters(reference):
    def model(x, y):
        numpyro.param("net$params", {"kernel": jnp.ones(3)})
        plain(x, y)

    assert fit(model, X, Y).params.keys() == reference.params.keys()


def test_an_autoregression_by_scan():
    def model(y):
        rho, sigma = sample("rho", dist.Uniform(-1, 1)), positive("sigma")

        def step(previous, current):
            return sample("y", dist.Normal(rho * previous, sigma), obs=current), None

        scan(step, y[0], y[1:])

    rng, y = np.random.default_rng(0), np.zeros(400)
    for t in range(1, 400):
        y[t] = 0.7 * y[t - 1] + rng.normal()
    y[10::25] += 25
    assert_recovers(fit(model, y), rho=0.7, sigma=1.0)


def test_a_dose_response_curve():
    def model(dose, y):
        top, half, hill = sample("top", dist.Normal(0, 200)), positive("half"), positive("hill")
        sample("y", dist.Normal(top / (1 + (half / dose) ** hill), positive("sigma")), obs=y)

    rng = np.random.default_rng(0)
    dose = np.exp(rng.uniform(0, 7, 200))
    y = 100 / (1 + (30 / dose) ** 1.5) + 4 * rng.normal(size=200)
    y[:20] = rng.uniform(200, 400, 20)
    assert_recovers(fit(model, dose, y), top=100.0, half=30.0, hill=1.5, sigma=4.0)


def test_a_heteroscedastic_model():
    def model(x, y):
        given = law(x)
        sample(
            "y", dist.Normal(given.loc, given.scale * jnp.exp(numpyro.param("c", 0.0) * x)), obs=y
        )

    y = 1 + 2 * X + 0.5 * np.exp(X) * np.random.default_rng(1).normal(size=200)
    y[:20] += 100
    assert_recovers(fit(model, X, y), **TRUTH, c=1.0)


@pytest.mark.parametrize("width", [6, 48])
@pytest.mark.filterwarnings("ignore::numpyro_mmd.MMDWarning")  # Its weights are not identified.
@pytest.mark.usefixtures("optimised")
def test_a_neural_network(width):
    def network(weights, x):
        return jnp.tanh(x[:, None] * weights["in"] + weights["bias"]) @ weights["out"]

    def model(x, y=None):
        zeros = {name: jnp.zeros(width) for name in ("in", "bias", "out")}
        weights = numpyro.param("net/layers$params", zeros)
        numpyro.factor("decay", -sum(jnp.sum(w**2) for w in weights.values()) / 8)
        sample("y", dist.Normal(network(weights, x), positive("sigma")), obs=y)

    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 500)
    y = np.sin(2 * x) + 0.2 * rng.normal(size=500) + 8 * (np.arange(500) < 50)
    result = fit(model, x, y)
    fitted = network(result.params["net/layers$params"], x)
    assert np.sqrt(np.mean((fitted - np.sin(2 * x)) ** 2)) < 0.07
    assert result.outliers[:50].all()


def test_a_factor_that_holds_data_draws_a_warning():
    def model(x, y, extra):
        given = law(x)
        sample("y", given, obs=y)
        numpyro.factor("more", dist.Normal(0, given.scale).log_prob(extra).sum())

    with pytest.warns(MMDWarning, match="'more'.*not robust"):
        fit(model, X, Y, np.array([0.4, -0.6]))


def only_factor(x, y):
    numpyro.factor("likelihood", law(x).log_prob(y).sum())


def gaussian_process(x, y):
    covariance = jnp.exp(-((x[:, None] - x) ** 2)) + positive("noise") * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def state_space(x, y):
    sigma = positive("sigma")

    def step(state, current):
        state = sample("state", dist.Normal(state, sigma))
        return state, sample("y", dist.Normal(state, 1), obs=current)

    scan(step, 0.0, y)


def change_point(x, y):
    when = sample("when", dist.Categorical(jnp.ones(200) / 200))
    sample("y", law(x * (jnp.arange(200) > when)), obs=y)


def residuals_observed(x, y):
    sample("y", dist.Normal(0, positive("s")), obs=y - numpyro.param("b", 0.0) * x)


@pytest.mark.parametrize(
    "model, message",
    [
        (only_factor, "only by factor 'likelihood'"),
        (gaussian_process, r"\(y\).*no independent rows"),
        (state_space, "'state'.*no independent rows"),
        (change_point, "'when' is discrete"),
        (residuals_observed, "site 'y' depends on b"),
        (lambda x, y: plain(x), "no observed site"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        fit(model, X, Y)


def test_noise_that_leaks_between_rows_cannot_be_simulated():
    def model(x, y):
        walk = jnp.cumsum(sample("steps", dist.Normal(0, 0.1).expand([200])))
        sample("y", law(x + walk), obs=y)

    with pytest.raises(ValueError, match="steps, whose value in one row changes other rows"):
        fit(model, X, Y, marginalize=["steps"])


def test_rows_of_one_vector_law_need_no_batch_shape():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mu", jnp.zeros(2)), 1).to_event(1), obs=y)

    assert_recovers(fit(model, np.random.default_rng(0).normal([2, 4], 1, (100, 2))), mu=[2, 4])


def test_robust_calibrates_again_when_its_kernel_changes():
    width = 1.0

    def kernel(a, b):
        return jnp.exp(-jnp.sum((a - b) ** 2) / (2 * width**2))

    def density(model):
        return log_density(model, (X, Y), {}, {"a": 1.0, "b": 2.0, "sigma": 0.5})[0]

    used = robust(plain, kernel=kernel, progress_bar=False)
    before = density(used)
    width = 3.0
    assert density(used) == density(robust(plain, kernel=kernel, progress_bar=False)) != before
