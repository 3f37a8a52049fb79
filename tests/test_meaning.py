"""A model and its data mean to us what they mean to NumPyro, or we say why not."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import MCMC, NUTS, log_likelihood
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import stats

from benchmarks.common import linear, positive
from numpyro_mmd import MMDWarning, _record, kernels, robust, to_simulator
from numpyro_mmd._jax import devices
from tests.helpers import KEY, assert_recovers, assert_same, fit, line

X, Y = line()
RNG = np.random.default_rng(1)
CODE, NOISE = RNG.integers(3, size=200), RNG.normal(size=200)
FRAME = pd.DataFrame({"one": 1.0, "x": X})
TRUTH = {"a": 1.0, "b": 2.0, "sigma": 0.5}


def law(x):
    a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
    return dist.Normal(a + b * x, sample("sigma", dist.HalfNormal(5)))


def plain(x, y=None):
    sample("y", law(x), obs=y)


def levels(code, y=None):
    sample("y", dist.Normal(numpyro.param("m", jnp.zeros(3))[code], positive("s")), obs=y)


@pytest.fixture(scope="module")
def reference():
    return fit(plain, X, Y)


@pytest.fixture(scope="module")
def on_a_frame():
    return fit(linear, FRAME, Y)


@pytest.mark.parametrize("convert", [jnp.asarray, lambda frame: frame])
def test_a_frame_is_standardised_by_column(convert):
    def model(X, y):
        linear(convert((X - X.mean()) / X.std()), y - 1)

    frame = pd.DataFrame({"x": X, "large": 1000 + 500 * NOISE})
    assert_recovers(fit(model, frame, Y - 2 * X.mean()), beta=[2 * frame.x.std(), 0])


def test_columns_are_aligned_by_their_index(reference):
    half = pd.Series(X / 2)
    with pytest.warns(MMDWarning, match="different pandas indexes"):
        result = fit(lambda u, v, y: plain(u + v, y), half, half[::-1], Y)
    assert_same(reference, result)


def test_a_lookup_is_by_label(reference):
    table = pd.Series([5.0, 0.0, -3.0], index=[2, 0, 1])
    shift = np.array([0.0, -3.0, 5.0])[CODE]
    assert_same(reference, fit(lambda t, g, x, y: plain(x + t[g], y), table, CODE, X - shift, Y))


def test_digit_strings_stay_strings(reference):
    labels = pd.Series(CODE.astype(str), dtype=object)
    result = fit(lambda g, x, y: plain(x + 1.0 * (g == "1"), y), labels, X - (CODE == 1), Y)
    assert_same(reference, result)


def test_a_dict_keeps_its_order():
    def model(columns, y):
        linear(jnp.stack(list(columns.values()), axis=1), y)

    assert_recovers(fit(model, {"x": X, "one": np.ones(200)}, Y), beta=[2, 1])


def test_a_model_that_changes_its_argument_changes_a_copy(reference):
    def model(x, y):
        x *= 2
        plain(np.asarray(x), y)

    half = X / 2
    assert_same(reference, fit(model, half, Y))
    np.testing.assert_array_equal(half, X / 2)


def test_a_model_that_differs_from_call_to_call_is_refused():
    with pytest.raises(ValueError, match="site 'y'.*same thing on every call"):
        fit(lambda x, y: plain(x + RNG.normal(size=200), y), X, Y)


@pytest.mark.parametrize("shift", [0.7, 60.0])
def test_a_subclass_has_its_own_law(shift):
    class Shifted(dist.Normal):
        def sample(self, key, sample_shape=()):
            return super().sample(key, sample_shape) + shift

        def log_prob(self, value):
            return super().log_prob(value - shift)

    def model(y):
        sample("y", Shifted(numpyro.param("mu", 0.0), 1.0), obs=y)

    result = fit(model, 1 + shift + NOISE)
    assert_recovers(result, mu=1)
    assert (result.gradient == "exact") == (shift < 1)


class Undeclared(dist.Distribution):
    """A Normal that lists none of its parameters."""

    support = constraints.real

    def __init__(self, loc, scale):
        self.normal = (loc, scale)
        super().__init__(jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale)))

    def sample(self, key, sample_shape=()):
        return dist.Normal(*self.normal).sample(key, sample_shape)

    def log_prob(self, value):
        return dist.Normal(*self.normal).log_prob(value)


@pytest.mark.usefixtures("optimised")
def test_a_distribution_need_not_declare_its_parameters():
    def model(code, y):
        with plate("groups", 3):
            effect = sample("effect", dist.Normal(0, 20))
        sample("y", Undeclared(effect[code], 1.0), obs=y)

    y = 5.0 * CODE + NOISE + 90 * (np.arange(200) < 20)
    assert_recovers(fit(model, CODE, y), effect=[0, 5, 10])
    near, far = (
        log_density(handlers.seed(robust(model), 0), (CODE, y), {}, {"effect": effect})[0]
        for effect in (np.array([0.0, 5, 10]), np.array([9.0, 14, 19]))
    )
    assert near > far  # The ordinary likelihood prefers the other.


@pytest.fixture(scope="module")
def by_level():
    return fit(levels, CODE, 10.0 * CODE + NOISE)


def test_predicting_a_group_that_does_not_exist(by_level):
    assert by_level.predict(KEY, np.array([2]))["y"].mean() == pytest.approx(20, abs=0.5)
    with pytest.raises(ValueError, match="out of range"):
        by_level.predict(KEY, np.array([9]))
    with pytest.warns(MMDWarning, match="code is -1 in row 1 "):
        by_level.predict(KEY, np.array([0, -1]))


def test_the_code_of_a_missing_category():
    code, y = np.where(np.arange(200) < 2, -1, CODE), 10.0 * CODE + NOISE
    with pytest.warns(MMDWarning, match="code is -1 in rows 0, 1 "):
        fit(levels, code, y)
    frame = pd.DataFrame({"g": pd.Categorical.from_codes(code, ["u", "v", "w"]), "y": y})
    with pytest.warns(MMDWarning, match="code is -1 in rows 0, 1 "):
        fit(lambda d: levels(d.g.cat.codes.to_numpy(), d.y), frame)


def test_a_covariate_of_minus_one_is_no_code():
    def model(code, sign, y):
        levels(code, y - sign)

    sign = np.where(X > 0, 1, -1)
    assert_recovers(fit(model, CODE, sign, CODE + sign + NOISE), m=[0, 1, 2])


def test_differing_indexes():
    with pytest.warns(MMDWarning, match="'X' and 'y' have different pandas indexes"):
        fit(linear, FRAME, pd.Series(Y, index=np.arange(200)[::-1]))


def test_new_columns_are_matched_by_name(on_a_frame):
    swapped = pd.DataFrame({"x": [3.0, 0.0], "other": 9.0, "one": 1.0})
    np.testing.assert_allclose(on_a_frame.predict(KEY, swapped)["y"].mean(axis=0), [7, 1], atol=0.4)
    scores = (on_a_frame.score(KEY, frame, Y) for frame in (FRAME, FRAME[["x", "one"]]))
    np.testing.assert_array_equal(*scores)
    with pytest.raises(ValueError, match="'X' lacks the columns one"):
        on_a_frame.predict(KEY, swapped[["x", "other"]])
    with pytest.warns(MMDWarning, match="matched by position"):
        on_a_frame.predict(KEY, FRAME.set_axis(["u", "v"], axis=1), num_samples=2)


def nuts(model, *args):
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc


def test_no_placeholder_is_recorded_as_a_draw():
    def missing(x, y, seen):
        given = law(x)
        numpyro.deterministic("mean", given.loc)
        with plate("rows", len(x)):
            numpyro.deterministic("twice", 2 * sample("y", given, obs=y, obs_mask=seen))

    def noisy(x, y):
        given = law(x)
        with plate("rows", len(x)):
            shift = numpyro.deterministic("shift", 3 * sample("z", dist.Bernoulli(0.1)))
            sample("y", dist.Normal(given.loc + shift, given.scale), obs=y)

    for model, args, expected in (
        (missing, (X, Y, np.arange(200) % 5 > 0), {"y_observed", "mean"}),
        (noisy, (X, Y), {"y"}),
    ):
        trace = handlers.trace(handlers.substitute(robust(model), TRUTH)).get_trace(*args)
        assert set(trace) == {*TRUTH, *expected, "rows"}


@pytest.mark.filterwarnings("ignore:This log-likelihood is the ordinary one")
def test_the_log_likelihood_of_a_robust_model_is_the_models_own():
    model = robust(plain)
    mcmc = nuts(model, X, Y)
    draws = mcmc.get_samples()
    mean = draws["a"][:, None] + draws["b"][:, None] * X
    expected = stats.norm.logpdf(Y, mean, draws["sigma"][:, None])
    found = log_likelihood(model, draws, X, Y)
    assert list(found) == ["y"]
    np.testing.assert_allclose(found["y"], expected, rtol=1e-3, atol=1e-4)
    exported = az.from_numpyro(mcmc, log_likelihood=True)
    assert list(exported["observed_data"]) == list(exported["log_likelihood"]) == ["y"]
    np.testing.assert_allclose(exported["log_likelihood"]["y"][0], found["y"], rtol=1e-5)


def test_a_closure_that_changes_after_the_fit():
    offset = np.zeros(1)
    result = fit(lambda x, y=None: plain(x + offset, y), X, Y)
    before = result.predict(KEY, X[:3])["y"]
    offset += 5
    with pytest.raises(ValueError, match="changed since the fit"):
        result.predict(KEY, X[:3])
    offset -= 5
    np.testing.assert_array_equal(result.predict(KEY, X[:3])["y"], before)


def test_an_argument_that_changes_after_the_fit(monkeypatch, reference):
    y = Y.copy()
    small = fit(plain, X, y)
    for module in (devices, _record):
        monkeypatch.setattr(module, "COPY_LIMIT", 1000)
    large = fit(plain, X, y)
    y += 5
    with pytest.raises(ValueError, match="changed in place"):
        large.get_samples(KEY, 2, "bootstrap")
    monkeypatch.undo()
    assert small.distance == reference.distance


def test_an_overstated_contamination():
    with pytest.warns(MMDWarning, match=r"contamination=0.5 is more.*about 0.(1|09)"):
        fit(plain, X, Y, contamination=0.5)
    assert_recovers(fit(plain, *line(share=0.3), contamination=0.3), **TRUTH)


def conditioned_scan(y):
    rho, sigma = sample("rho", dist.Uniform(-1, 1)), positive("sigma")

    def step(previous, _):
        mean = numpyro.deterministic("mean", rho * previous)
        return sample("y", dist.Normal(mean, sigma)), None

    with handlers.condition(data={"y": y[1:]}):
        scan(step, y[0], jnp.arange(len(y) - 1))


def indexed_scan(y):
    rho, sigma = sample("rho", dist.Uniform(-1, 1)), positive("sigma")

    def step(previous, t):
        return sample("y", dist.Normal(rho * previous, sigma), obs=y[t]), None

    scan(step, y[0], jnp.arange(1, len(y)))


@pytest.mark.parametrize("model", [conditioned_scan, indexed_scan])
def test_autoregressions_by_scan(model):
    y = np.zeros(200)
    for t in range(1, 200):
        y[t] = 0.7 * y[t - 1] + NOISE[t]
    y[10::25] += 25
    assert_recovers(fit(model, y), rho=0.7, sigma=1.0)


def test_a_scan_may_not_observe_a_residual():
    def model(y):
        rho = sample("rho", dist.Uniform(-1, 1))

        def step(previous, current):
            sample("e", dist.Normal(0, 1 + rho**2), obs=current - rho * previous)
            return current, None

        scan(step, y[0], y[1:])

    with pytest.raises(ValueError, match="value observed at site 'e' depends on rho"):
        fit(model, Y)


@pytest.mark.parametrize("domain", [constraints.real, constraints.positive])
def test_an_exponential_under_an_affine_transform(domain):
    def model(x, y):
        transform = AffineTransform(numpyro.param("b", 0.0) * x, positive("s"), domain)
        sample("y", dist.TransformedDistribution(dist.Exponential(1.0), transform), obs=y)

    y = 2 * X + 3 * RNG.exponential(size=200) + 200 * (np.arange(200) < 20)
    assert_recovers(fit(model, X, y), b=2, s=3)


def test_handlers_around_a_robust_model():
    model = robust(plain)
    expected = log_density(model, (X, Y), {}, TRUTH)[0]
    scoped = log_density(
        handlers.scope(model, "m"), (X, Y), {}, {f"m/{k}": TRUTH[k] for k in TRUTH}
    )[0]
    decentred = handlers.reparam(model, {"b": LocScaleReparam(0)})
    at = {"a": 1.0, "b_decentered": 0.2, "sigma": 0.5}
    found = [scoped, log_density(decentred, (X, Y), {}, at)[0] - np.log(10)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_an_optimiser_with_a_line_search(reference):
    assert_same(reference, fit(plain, X, Y, optim=optax.lbfgs()), within=0.1)


def test_a_site_that_the_user_named_observed():
    result = fit(lambda x, y=None: sample("y_observed", law(x), obs=y), X, Y)
    assert list(result.predict(KEY, X[:2], num_samples=2)) == ["y_observed"]


def test_scoring_one_row(on_a_frame):
    kernel = kernels.Gaussian(1.0)
    expected = on_a_frame.score(KEY, FRAME, Y, kernel=kernel)[[50]]
    found = on_a_frame.score(KEY, FRAME.iloc[[50]], Y[[50]], kernel=kernel)
    np.testing.assert_allclose(found, expected)
    rescaled = fit(linear, FRAME, 1000 * Y).score(KEY, FRAME.iloc[[50]], 1000 * Y[[50]])
    np.testing.assert_allclose(rescaled, on_a_frame.score(KEY, FRAME.iloc[[50]], Y[[50]]), 1e-3)


class NoSupport(Undeclared):
    support = None


def censored_mixture(x, y):
    parts = [dist.RightCensoredDistribution(law(x), y > 3), dist.Normal(jnp.zeros(len(x)), 5)]
    mixing = dist.Categorical(jnp.array([0.9, 0.1]))
    sample("y", dist.MixtureGeneral(mixing, parts, support=constraints.real), obs=y)


def flat_latent(x, y):
    z = sample("z", dist.Normal(0, 1).expand([len(x)]).mask(False))
    plain(x + z, y)


DATES = pd.date_range("2020", periods=200)


@pytest.mark.parametrize(
    "model, args, message",
    [
        (plain, (X[:0], Y[:0]), "'y' has no rows"),
        (plain, (DATES.to_numpy(), Y), "'x' holds datetimes"),
        (plain, (pd.Series(DATES), Y), "'x' holds datetimes"),
        (linear, (FRAME.assign(when=DATES), Y), "'X' holds datetimes"),
        (lambda y: sample("y", NoSupport(positive("m"), 1.0), obs=y), (Y,), "declares no support"),
        (censored_mixture, (X, Y), "censoring inside a mixture"),
        (flat_latent, (X, Y), "'z'.*masked out"),
    ],
)
def test_messages_name_the_cause(model, args, message):
    with pytest.raises(ValueError, match=message):
        fit(model, *args)


def test_a_single_observation_beside_many_is_not_robust():
    def model(x, y, extra):
        given = law(x)
        sample("y", given, obs=y)
        sample("extra", dist.Normal(0, given.scale[0]), obs=extra)

    with pytest.warns(MMDWarning, match="'extra' is a single observation.*not robust"):
        fit(model, X, Y, 0.3)


def test_a_subclass_that_overrides_its_density_alone():
    class Moved(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 3)

    def model(y):
        numpyro.sample("y", Moved(numpyro.param("a", 0.0), 1.0), obs=y)

    with pytest.warns(MMDWarning, match="site 'y'.*sample and log_prob disagree"):
        to_simulator(model, np.random.default_rng(0).normal(size=100))


def test_censoring_by_masks_draws_a_warning():
    def model(x, y, above):
        law = dist.Normal(numpyro.param("b", 0.0) * x, positive("s"))
        sample("y", law.mask(~above), obs=y)
        tail = jnp.clip(1 - law.cdf(1.0), 1e-6, 1 - 1e-6)
        sample("above", dist.Bernoulli(tail).mask(above), obs=jnp.ones(len(x)))

    y = X + NOISE
    with pytest.warns(MMDWarning, match="'above' has the same value.*RightCensoredDistribution"):
        to_simulator(model, X, np.minimum(y, 1), y > 1)


def test_a_random_walk_with_a_state_for_each_row_is_left_to_nuts():
    def model(y):
        walk = sample("walk", dist.GaussianRandomWalk(sample("step", dist.HalfNormal(0.2)), len(y)))
        sample("y", dist.Normal(0, jnp.exp(walk)), obs=y)

    rng = np.random.default_rng(0)
    y = rng.normal(size=200) * np.exp(np.cumsum(rng.normal(0, 0.1, 200)))
    with pytest.warns(MMDWarning, match='variational approximation.*method="nuts"'):
        assert fit(model, y).checks.status["effects"] == "failed"
