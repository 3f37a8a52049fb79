"""What a fit compiles, calls and sends to the device. Nothing is timed."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import kinds, parts, ratios, speed
from numpyro_mmd import regress
from numpyro_mmd._jax import batches, cache, devices
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._rows.fused_loss import _evaluate
from tests.helpers import assert_same, fit


@pytest.fixture
def calls(monkeypatch):
    """For each executable that is made from now on, its name and the arguments of its calls."""
    made, executable = [], cache.executable

    def counted(function, *args):
        code, own = executable(function, *args), []
        made.append((function.__name__, own))
        return lambda *given: own.append(given) or code(*given)

    cache.forget_all()
    monkeypatch.setattr(cache, "executable", counted)
    yield made
    cache.forget_all()


@pytest.fixture
def programs():
    """Counts what XLA compiles for some work, eager operations too, as if the process were new."""
    events = []

    def listener(event, duration, **_):
        events.append(event)

    def count(work):
        events.clear()
        with warnings.catch_warnings(action="ignore"):
            str(result := work()), result.summary()
        return events.count("/jax/core/compile/backend_compile_duration")

    cache.forget_all()
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield count
    jax.monitoring.clear_event_listeners()


FRAME = kinds.frame(2000)


@pytest.mark.parametrize(
    "response, family, most",
    [
        *[(f, f, 0) for f in ("normal", "poisson", "logistic", "gamma", "negative_binomial")],
        ("successes + failures", "binomial", 0),
        ("few + others", "binomial", 0),
        ("skewed", "gamma", 0),
        ("beta", "beta", 8),
        ("ordinal", "ordinal", 8),
    ],
)
def test_a_formula_compiles_at_most_its_family(programs, response, family, most):
    first = programs(lambda: regress(f"{response} ~ a + b", FRAME, family))
    assert first <= most and bool(first) == bool(most)
    assert not programs(lambda: regress(f"{response} ~ a * f + bs(b, df=4)", FRAME[:700], family))


@pytest.mark.parametrize("response", ["normal", "poisson"])
def test_a_wide_formula_compiles_nothing(programs, response):
    frame = FRAME.assign(h=np.arange(len(FRAME)) % 141)
    assert not programs(lambda: regress(f"{response} ~ b + C(h)", frame, response))


@pytest.mark.parametrize(
    "law, response, most",
    [
        (lambda e, own: dist.Normal(e, own()), "normal", 4),
        (lambda e, own: dist.Poisson(jnp.exp(e)), "poisson", 4),
        (lambda e, own: dist.NegativeBinomial2(jnp.exp(e), own()), "negative_binomial", 4),
        (lambda e, own: dist.Weibull(jnp.exp(e), own()), "gamma", 12),
        (lambda e, own: dist.StudentT(5, e, own()), "normal", 12),
    ],
)
def test_a_model_compiles_four_programs_and_its_family_once(programs, law, response, most):
    def model(bend, X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
        eta = bend(numpyro.sample("a", dist.Normal(0, 5)) + X @ beta)
        numpyro.sample("y", law(eta, lambda: numpyro.sample("own", dist.HalfNormal(5))), obs=y)

    data = FRAME[["a", "b"]], FRAME[response]
    assert 0 < programs(lambda: fit(model, lambda eta: eta, *data)) <= most
    assert 0 < programs(lambda: fit(model, lambda eta: 4 * jnp.tanh(eta / 4), *data)) <= 4


def test_a_model_with_a_factor_and_many_columns_compiles_four_programs(programs):
    def model(X, level, y):
        a = numpyro.sample("a", dist.Normal(0, 5).expand([20]))
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
        numpyro.sample("y", dist.Normal(a[level] + X @ beta, 1), obs=y)

    X, y = kinds.wide(25, 2000)
    assert programs(lambda: fit(model, X, FRAME.g.to_numpy(), y)) == 4


@pytest.mark.parametrize(
    "formula, family",
    [
        ("nested ~ a + b + (1 | g)", "normal"),
        ("nested ~ a + b + (1 + b | g)", "normal"),
        ("counts ~ a + b + (1 | g) + (1 | w)", "poisson"),
    ],
)
def test_a_formula_with_group_terms_compiles_nothing(programs, formula, family):
    assert not programs(lambda: regress(formula, FRAME, family))


def test_the_spread_zeros_and_censoring_compile_nothing(programs):
    """Apart from the first fit of a beta, which has no closed form."""
    for name in parts.NAMES:
        frame, options, _ = parts.simulated(name, 400, np.random.default_rng(0))
        if name.startswith("beta"):
            assert programs(partial(regress, "y ~ x", frame, **options))
        assert not programs(partial(regress, "y ~ x * v", frame[:300], **options))


def test_a_model_with_effects_compiles_six_programs(programs):
    def model(X, g, y):
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        with numpyro.plate("groups", 20):
            u = numpyro.sample("u", dist.Normal(0.5, tau))
        numpyro.sample("y", dist.Poisson(jnp.exp(u[g] + X @ beta)), obs=y)

    data = FRAME[["a", "b"]].to_numpy(), FRAME.g.to_numpy(), FRAME.counts.to_numpy()
    assert 0 < programs(lambda: fit(model, *data)) <= 6


def test_a_series_compiles_four_programs(programs):
    def model(y):
        alpha = numpyro.sample("alpha", dist.Beta(2, 2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))

        def step(level, _):
            return level + alpha * (numpyro.sample("y", dist.Normal(level, sigma)) - level), None

        with numpyro.handlers.condition(data={"y": y}):
            scan(step, 0.0, jnp.arange(len(y)))

    steps, noise = np.random.default_rng(0).normal(size=(2, 300))
    assert 0 < programs(lambda: fit(model, np.cumsum(0.3 * steps) + noise)) <= 4


def test_a_censored_model_compiles_four_programs_and_its_family_once(programs):
    def model(bend, X, censored, y):
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
        law = dist.Weibull(jnp.exp(bend(X @ beta)), numpyro.sample("shape", dist.HalfNormal(5)))
        numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=y)

    data = ratios.problem("censored", 500)[1]
    assert 0 < programs(lambda: fit(model, lambda eta: eta, *data)) <= 12
    assert 0 < programs(lambda: fit(model, lambda eta: 4 * jnp.tanh(eta / 4), *data)) <= 4


def test_the_estimator_hat_compiles_six_programs(programs):
    model, arguments, _ = speed.problem("linear", 2000)
    assert 0 < programs(lambda: fit(model, *arguments, estimator="hat")) <= 6


@pytest.mark.parametrize("design, programs, most", [("linear", 4, 200), ("logistic", 4, 200)])
def test_compilations_and_calls(calls, design, programs, most):
    model, arguments, _ = speed.problem(design, 5000)
    fit(model, *arguments)
    assert len(calls) <= programs and sum(len(own) for _, own in calls) <= most
    compiled = len(calls)
    fit(model, *(a[::-1][:4500] for a in arguments))
    assert len(calls) == compiled


def test_a_model_with_a_nan_constant_shares_code_between_sizes(calls):
    """NumPyro's ordinal law has one."""
    model, arguments = ratios.problem("ordinal", 300)
    fit(model, *arguments)
    compiled = len(calls)
    fit(model, *(a[:280] for a in arguments))
    assert len(calls) == compiled


def test_a_step_sends_an_accelerator_no_rows(calls, monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda: 2**29)
    model, arguments, _ = speed.problem("linear", 5000)
    fitted = fit(model, *arguments)._record.fitted
    steps = next(own for name, own in calls if name == "evaluate")
    from_the_host = [a for given in steps for a in jax.tree.leaves(given) if type(a) is np.ndarray]
    assert max(a.size for a in from_the_host) == fitted.estimate.theta.size
    covariates = {id(given[2].inputs.rows[0]) for given in steps}
    assert len(covariates) == 5 < len(steps) / 20  # Each block's are sent once.
    with precise():
        theta, code = jax.device_put(fitted.estimate.theta), fitted.objective.loss
        pieces = list(code.by_row.parts(0))
        seed = jax.device_put(pieces[0].seed)
        with jax.transfer_guard("disallow"):
            found = [
                _evaluate(code.by_row.integrand, theta, theta, p.block, p.terms, seed)
                for p in pieces
            ]
        total = sum(np.asarray(part.sums.b) for part in found)
    np.testing.assert_allclose(total, fitted.estimate.sums.b)


def test_blocks_grow_with_the_devices_memory(monkeypatch):
    model, arguments, _ = speed.problem("linear", 5000)
    before, rows = fit(model, *arguments), batches.Sliced(10**8)
    assert rows.block_size(64) == 2**13
    monkeypatch.setattr(devices, "memory", lambda: 80 * 2**30)
    assert rows.block_size(64) == 2**20
    assert_same(before, fit(model, *arguments), within=1e-3)


def test_blas_has_one_thread_only_during_a_fit():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with precise():
            assert threads() == {1}
        assert threads() == {2}
