"""Nothing leaks from one fit to another, or between a fit and the user's other JAX code."""

import gc
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import cloudpickle
import jax
import jax.extend.backend
import jax.numpy as jnp
import joblib
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers, sample
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

from benchmarks.common import linear
from numpyro_mmd import MMD, kernels, robust
from numpyro_mmd._jax import cache
from numpyro_mmd._model.tracer.call import call_of
from tests.helpers import KEY, assert_recovers, assert_same, fit, line, with_intercept

X, Y = line()
CLEAN = slice(20, None)


def law(x):
    a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
    return dist.Normal(a + b * x, sample("sigma", dist.HalfNormal(5)))


def plain(x, y=None):
    sample("y", law(x), obs=y)


@robust(progress_bar=False)
def decorated(x, y=None):
    plain(x, y)


def nuts_slope(model, *args):
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc, mcmc.get_samples()["b"].mean()


@pytest.fixture(scope="module")
def reference():
    return fit(plain, X, Y)


@pytest.fixture
def no_compiling(caplog):
    @contextmanager
    def scope():
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            yield
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 1)(1.0)
            assert "Compiling" in caplog.text

    return scope


@pytest.mark.parametrize("nuts_first", [True, False])
def test_plain_nuts_and_a_fit_share_the_users_arrays(nuts_first):
    closed_over, frame = X[CLEAN] / 2, pd.DataFrame({"x": X[CLEAN] / 2, "y": Y[CLEAN]})

    def model(frame):
        b = sample("b", dist.Normal(0, 10))
        mean = 1 + b * closed_over + b * frame["x"].to_numpy()
        sample("y", dist.Normal(mean, 0.5), obs=frame["y"].to_numpy())

    alive = nuts_slope(model, frame) if nuts_first else None
    result = fit(model, frame)
    _, slope = alive or nuts_slope(model, frame)
    assert slope == pytest.approx(result.params["b"], abs=float(result.std_errors["b"]))
    assert not jax.config.jax_enable_x64


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("convert", [np.array, lambda a: np.array(a).view(Subclass), jnp.array])
def test_nuts_before_and_after_a_fit_whatever_array_is_closed_over(convert):
    slopes, code = convert([1 / 3, 2 / 3]), convert(np.arange(200) % 2)
    y = np.random.default_rng(0).normal(2.0 + 2 * np.asarray(code))
    scaled = jax.jit(lambda b: b * slopes)  # JAX keeps this function's traces.

    def model(y):
        sample("y", dist.Normal(scaled(sample("b", dist.Normal(0, 20)))[code], 1), obs=y)

    fresh = fit(model, y)
    alive, before = nuts_slope(model, y)
    assert np.isfinite(fresh.summary().std_error).all()
    again = fit(model, y)
    assert again.params["b"] == fresh.params["b"]  # No constant was rounded to single precision.
    assert nuts_slope(model, y)[1] == before == pytest.approx(6, abs=0.5)
    alive.run(KEY, y)
    for calibrated in (robust(model, progress_bar=False), fresh.model):
        assert nuts_slope(calibrated, y)[1] == pytest.approx(6, abs=0.5)


def test_nuts_after_a_refusal():
    slopes = np.array([1 / 3, 2 / 3])

    def model(x, y):
        sample("y", dist.Normal((sample("b", dist.Normal(0, 9)) * slopes).sum() * x, 1), obs=y)

    with pytest.raises(ValueError, match="shape"):
        fit(model, X[:7], Y)
    assert nuts_slope(model, X[CLEAN], Y[CLEAN] - 1)[1] == pytest.approx(2, abs=0.3)


def test_a_refit_compiles_nothing_if_the_model_closes_over_an_array(no_compiling):
    shift = np.linspace(0, 0.1, 200)

    def model(x, y):
        given = law(x)
        sample("y", dist.Normal(given.loc + shift, given.scale), obs=y)

    fit(model, X, Y)
    with no_compiling():
        assert_recovers(fit(model, *line(seed=1)), b=2)


@pytest.mark.parametrize("stock_first", [True, False])
def test_stock_nuts_and_ours_on_one_fit(stock_first):
    result = fit(plain, X, Y)
    alive = nuts_slope(result.model, X, Y) if stock_first else None
    ours = result.get_samples(KEY, 99, "nuts", num_warmup=100)["b"].mean()
    _, stock = alive or nuts_slope(result.model, X, Y)
    assert stock == pytest.approx(ours, abs=float(result.std_errors["b"]))


def by_jit(factor):
    weights = np.array([factor, 0.0])
    return jax.jit(lambda x: jnp.stack([x, x], -1) @ weights)


def by_callback(factor):
    def scaled(x):
        # A callback runs outside the fit's precision, so it works in single precision.
        shape = jax.ShapeDtypeStruct(x.shape, np.float32)
        x = x.astype(np.float32)
        return jax.pure_callback(lambda v: factor * v, shape, x, vmap_method="expand_dims")

    return scaled


@pytest.mark.parametrize("helper", [by_jit, by_callback])
def test_models_from_one_factory_get_their_own_fits(helper):
    def make(scaled):
        return lambda x, y: plain(scaled(x), y)

    for factor in (1.0, -2.0):
        assert_recovers(fit(make(helper(factor)), X, Y), b=2 / factor)


def test_a_rule_of_differentiation_is_part_of_the_model():
    def gradient(factor):
        identity = jax.custom_jvp(lambda b: b)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))

        def model(x, y):
            sample("y", dist.Normal(identity(numpyro.param("b", 1.0)) * x), obs=y)

        options = {"kernel": kernels.Gaussian(1.0), "init_params": {"b": 1.0}, "max_steps": 1}
        estimator = MMD(model, **options)
        return estimator.objective(KEY, X, Y)._target.loss

    with jax.enable_x64(True):
        first, second = (gradient(f).evaluate(np.ones(1), 0).grad_b for f in (1.0, 3.0))
    np.testing.assert_allclose(second, 3 * first)


def test_a_redefined_class_is_another_model():
    def make(shift):
        class Shifted(dist.Distribution):
            arg_constraints, support = {"loc": dist.constraints.real}, dist.constraints.real
            reparametrized_params = ["loc"]

            def __init__(self, loc):
                self.loc = loc
                super().__init__(jnp.shape(loc))

            def sample(self, key, sample_shape=()):
                return self.loc + shift + jax.random.normal(key, sample_shape + self.batch_shape)

            def log_prob(self, value):
                return dist.Normal(self.loc).log_prob(value)

        return lambda y: sample("y", Shifted(numpyro.param("mu", 0.0)), obs=y)

    first, second = (call_of(make(shift), ((X,), {})).call for shift in (0.0, 1.0))
    assert first != second and first.fingerprint.text != second.fingerprint.text


def test_a_corrected_kernel_is_another_kernel():
    def slipped(x, z):
        return jnp.exp(-jnp.sum((x - z) ** 2 / 200 + (x - x) ** 2 / 2))

    def corrected(x, z):
        return jnp.exp(-jnp.sum((x - z) ** 2 / 200 + (x - z) ** 2 / 2))

    def location(y):
        sample("y", dist.Normal(numpyro.param("mu", 0.0), 1), obs=y)

    y = np.append(np.random.default_rng(0).normal(size=160), np.linspace(5.9, 6.1, 40))
    assert fit(location, y, kernel=slipped).params["mu"] > 1
    assert_recovers(fit(location, y, kernel=corrected), mu=0)


def test_laws_with_one_density_formula_get_their_own_fits():
    def shifted(low):
        def model(y):
            shift = dist.transforms.AffineTransform(numpyro.param("mu", 4.5), 1.0)
            sample("y", dist.TransformedDistribution(dist.Uniform(low, low + 2), shift), obs=y)

        return model

    y = np.random.default_rng(0).uniform(4, 6, 200)
    for low in (0.0, -1.0):
        assert_recovers(fit(shifted(low), y), mu=4 - low)


def test_every_method_of_a_users_law_is_part_of_the_model():
    class Own(dist.Normal):
        def icdf(self, q):
            return super().icdf(q) + shift

    def model(y):
        sample("y", Own(numpyro.param("mu", 0.0)), obs=y)

    calls = []
    for shift in (0.0, 0.0, 1.0):  # noqa: B007
        calls.append(call_of(model, ((X,), {})).call)
    assert calls[0] == calls[1] != calls[2]


def test_using_a_law_does_not_change_the_model():
    known = dist.Bernoulli(logits=0.3)

    def model(x, y):
        sample("coin", known, obs=1)
        plain(x, y)

    before = call_of(model, ((X, Y), {})).call
    assert known.probs > 0.5  # NumPyro stores this on first use.
    assert call_of(model, ((X, Y), {})).call == before


def test_an_equal_argument_from_an_earlier_call_is_never_traced():
    add, shift = cache.compiled()(lambda f, x: f.value(x)), [1]
    assert add(cache.Keyed(lambda x: x + shift[0], "adds 1"), 1) == 2
    shift[0] = 5
    assert add(cache.Keyed(lambda x: x + 1, "adds 1"), 1.0) == 2


def test_an_added_deterministic_site_is_seen(reference):
    def model(x, y):
        given = law(x)
        numpyro.deterministic("variance", given.scale**2)
        sample("y", given, obs=y)

    draws = fit(model, X, Y).get_samples(KEY, 5)
    np.testing.assert_allclose(draws["variance"][:, 0], draws["sigma"] ** 2)
    assert "variance" not in reference.get_samples(KEY, 5)


def test_a_kernel_function_reads_its_variables_again():
    def kernel(a, b):
        return jnp.exp(-jnp.sum((a - b) ** 2) / (2 * width**2))

    for width in (1.0, 5.0):
        expected = fit(plain, X, Y, kernel=kernels.Gaussian(width)).distance
        assert fit(plain, X, Y, kernel=kernel).distance == pytest.approx(expected, rel=0.02)


def test_a_radial_subclass_keeps_its_own_parameters():
    class RationalQuadratic(kernels.Radial):
        def __init__(self, alpha=1.0, bandwidth=None):
            super().__init__(bandwidth)
            self.alpha = alpha

        def profile(self, distance):
            return (1 + distance**2 / (2 * self.alpha)) ** -self.alpha

    # These are the Cauchy kernel and, nearly, the Gaussian.
    for alpha, known in ((1.0, kernels.Cauchy(np.sqrt(2))), (1e6, kernels.Gaussian(1.0))):
        found = fit(plain, X, Y, kernel=RationalQuadratic(alpha, 1.0))
        assert found.distance == pytest.approx(fit(plain, X, Y, kernel=known).distance, rel=1e-3)


def test_fit_model_notices_a_changed_scalar():
    def model(x, y, noise=0.5):
        sample("y", dist.Normal(1 + sample("b", dist.Normal(0, 10)) * x, noise), obs=y)

    calibrated = fit(model, X, Y).model
    assert np.isfinite(log_density(calibrated, (X, Y), {"noise": 0.5}, {"b": 2.0})[0])
    with pytest.raises(ValueError, match="'noise' differs"):
        log_density(calibrated, (X, Y), {"noise": 50.0}, {"b": 2.0})


def test_the_objective_is_the_whole_loss_whatever_the_batch_size():
    whole, batched = (MMD(plain, batch_size=k).objective(KEY, X, Y) for k in (None, 20))
    theta = whole.init_theta + 0.1
    np.testing.assert_allclose(jax.jit(batched.loss)(theta), jax.jit(whole.loss)(theta), rtol=1e-3)


def test_the_scale_of_the_covariate_kernel_does_not_matter():
    def scaled(factor):
        return lambda a, b: factor * jnp.exp(-jnp.abs(a - b).sum())

    fits = [fit(plain, X, Y + X**2 / 4, estimator="hat", covariate_kernel=k)
            for k in (kernels.Laplace(1.0), scaled(0.01), scaled(1e-9))]  # fmt: skip
    assert_same(fits[0], fits[1])
    assert_same(fits[0], fits[2])


def test_frequency_weights_are_repeated_rows_even_if_most_rows_are_light_outliers():
    def weighted(x, y, counts):
        given = law(x)
        with handlers.scale(scale=counts):
            sample("y", given, obs=y)

    noise = np.random.default_rng(1).normal(size=200)
    counts = np.where(np.arange(200) < 80, 20, 1)
    y = np.where(counts > 1, 1 + 2 * X, -3 - 2 * X) + 0.5 * noise
    found, repeated = fit(weighted, X, y, counts), fit(plain, X.repeat(counts), y.repeat(counts))
    assert_same(repeated, found, within=0.1)
    np.testing.assert_allclose(found.summary().std_error, repeated.summary().std_error, rtol=0.01)


def test_fits_in_four_threads(reference):
    def shifted(k):
        return fit(plain, X, Y + k).params["a"] - k

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(shifted, range(8))), reference.params["a"], 1e-3)


def assert_works_alike(copy, original):
    pd.testing.assert_frame_equal(copy.summary(), original.summary())
    np.testing.assert_allclose(copy.weights, original.weights, atol=1e-9)
    for method in ("normal", "bootstrap"):
        draws = (f.get_samples(KEY, 4, method)["b"] for f in (copy, original))
        np.testing.assert_allclose(*draws, rtol=1e-6)


def test_pickles(reference):
    at = {"a": 1.0, "b": 2.0, "sigma": 0.5}
    expected = log_density(reference.model, (X, Y), {}, at)[0]
    assert_works_alike(pickle.loads(pickle.dumps(reference)), reference)
    assert_works_alike(pickle.loads(pickle.dumps(decorated.fit(KEY, X, Y))), reference)
    local = fit(lambda x, y: plain(x, y), X, Y)
    assert_works_alike(pickle.loads(cloudpickle.dumps(local)), reference)
    model = pickle.loads(pickle.dumps(reference.model))
    assert log_density(model, (X, Y), {}, at)[0] == pytest.approx(expected)


def test_a_fit_returns_from_a_joblib_worker(reference):
    (returned,) = joblib.Parallel(n_jobs=2)([joblib.delayed(fit)(plain, X, Y)])
    assert_works_alike(returned, reference)


def test_the_first_releases_pickle_of_params_opens():
    params = pickle.loads((Path(__file__).parent / "stored/739e5c1_params.pickle").read_bytes())
    assert jax.jit(lambda i: params["beta"][i])(1) == pytest.approx(2, abs=0.15)


def test_numbers_of_rows_in_one_bucket_share_compiled_code(reference, no_compiling):
    with no_compiling():
        fits = [fit(plain, *line(n)) for n in (50, 137, 300, 384)]
    for result in fits:
        assert_recovers(result, a=1, b=2)


def test_a_branch_on_the_number_of_rows_is_respected():
    def model(x, y):
        plain(x if len(x) < 150 else -x, y)

    assert_recovers(fit(model, X, Y), b=-2)


def test_a_statistic_that_every_subset_shares_is_not_recomputed():
    level = np.arange(200) % 2 + 3.0
    y = Y - 2 * X + 2 * (level - 3)
    result = fit(lambda x, y: plain(x - x.min(), y), np.sort(level), y[np.argsort(level)])
    assert_recovers(result, a=1, b=2)


def test_predict_and_optim_compile_once(no_compiling):
    def both(seed):
        x, y = line(seed=seed)
        result = fit(linear, with_intercept(x), y, optim=optax.adam(0.003))
        return result.predict(KEY, with_intercept(x[:5]), num_samples=100 + seed)["y"]

    both(0)
    with no_compiling():
        assert both(1).shape == (101, 5)


def test_the_cache_of_compiled_code_is_bounded(monkeypatch):
    def executables():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    assert cache._slot.cache_info().maxsize == cache.MOST_FUNCTIONS
    monkeypatch.setattr(cache, "_slot", lru_cache(5)(cache._slot.__wrapped__))
    add, before = cache.compiled()(lambda k, x: x + k), executables()
    assert [add(k, 1) for k in range(40)][-1] == 40
    assert executables() - before <= 2 * 5  # JAX itself holds on to a few for a while.
