"""A model that is cut at its predictors, against the same model as one function of theta."""

import warnings
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

from benchmarks import families, kinds
from benchmarks.common import gamma, glm_data, linear, logistic, poisson, positive, predictor
from numpyro_mmd import regress
from numpyro_mmd._covariance.curvature import curvature
from numpyro_mmd._families import base
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._model.source import Source
from numpyro_mmd._model.tracer.binding import bind
from numpyro_mmd._objective import likelihood
from numpyro_mmd._objective.algebra import make_problem
from numpyro_mmd._objective.problem import Problem
from numpyro_mmd._objective.tuning import FLAG_RATE
from numpyro_mmd._rows import cut_loss, traced
from numpyro_mmd._rows.cut import CutLaws
from numpyro_mmd._rows.fused import FusedLaws
from tests.helpers import assert_same, fit, line, with_intercept

FRAME = kinds.frame()


def fused(problem):
    """Through NumPyro's own distributions, with no family of ours."""
    return FusedLaws(replace(problem.program, families=()), problem.data, problem.batches)


FUSED = cached_property(fused)
FUSED.__set_name__(Problem, "laws")


def assert_same_as_whole(work, monkeypatch):
    with warnings.catch_warnings(action="ignore"):
        cut = work()
        assert isinstance(cut._record.fitted.problem.laws, CutLaws)
        monkeypatch.setattr(Problem, "laws", FUSED)
        whole = work()
    assert_same(whole, cut)
    np.testing.assert_allclose(cut.summary().std_error, whole.summary().std_error, rtol=0.01)
    np.testing.assert_array_equal(cut.outliers, whole.outliers)
    return cut


def is_linear(model, *args):
    with precise():
        problem = make_problem(*Source(model).bind((args, {})))
        return problem.laws.tangents_at(problem.data.guess) is not None


@pytest.mark.parametrize("model", [linear, poisson, gamma, logistic])
def test_a_linear_predictor_is_called_only_to_confirm_it(model, monkeypatch):
    calls, at = [], traced.Traced.at
    monkeypatch.setattr(traced.Traced, "at", lambda *args: calls.append(0) or at(*args))
    fit(model, *glm_data(model, 400, 0.1), screening="off")
    assert len(calls) == 3  # At the first guess, beside it, and at the solution.


def test_a_predictor_that_bends_only_at_the_solution(monkeypatch):
    def model(X, y):
        numpyro.sample("y", dist.Normal(jnp.minimum(predictor(X), 40), positive("s")), obs=y)

    x, y = line()
    X, y = with_intercept(x), np.minimum(36 + 4 * x, 40) + y - 1 - 2 * x
    assert is_linear(model, X, y)
    start = {"beta": [35, 3], "s": 1}
    result = assert_same_as_whole(lambda: fit(model, X, y, init_params=start), monkeypatch)
    assert np.all(abs(result.params["beta"] - [36, 4]) < 4 * result.std_errors["beta"])


def test_a_finished_fit_does_not_take_its_predictor_for_linear():
    """It was confirmed only at the solution."""

    def model(X, y):
        numpyro.sample("y", dist.Normal(jnp.minimum(predictor(X), 12), 1), obs=y)

    x, y = line()
    assert is_linear(model, X := with_intercept(x), y)
    with fit(model, X, y)._record.live() as fitted:
        found = likelihood.by_row(fitted.problem, "value", np.array([[20.0, 0]]), np.arange(len(y)))
    np.testing.assert_allclose(found.log_prob[0, :, 0], stats.norm.logpdf(y, 12))


def test_the_errors_of_a_curved_mean_hold_its_second_derivatives(monkeypatch):
    """The curve is wrong, so the residuals do not cancel that term."""

    def model(x, y):
        a, b = numpyro.param("a", 1.0), numpyro.param("b", 0.5)
        numpyro.sample("y", dist.Normal(a * jnp.exp(b * x), positive("s")), obs=y)

    x, y = line()
    assert not is_linear(model, x, y)
    assert_same_as_whole(lambda: fit(model, x, y, adaptive=False), monkeypatch)


@pytest.mark.parametrize("bend, is_straight", [(0.0, True), (0.05, False)])
def test_the_curvature_is_found_by_row_only_if_the_predictor_is_straight(
    bend, is_straight, monkeypatch
):
    def model(X, bend, y):
        eta = predictor(X)
        numpyro.sample("y", dist.Normal(eta + bend * eta**2, positive("s")), obs=y)

    x, y = line()
    fitted = fit(model, with_intercept(x), np.full(len(x), bend), y, adaptive=False)._record.fitted
    given = fitted.estimate.theta, fitted.estimate.sandwich.root
    with precise():
        by_row = fitted.objective.loss.by_row.hessians(given[0], np.ones(1), given[1], 1e-3, 0)
        found = curvature(fitted.objective, *given, 0).hessians
        monkeypatch.setattr(cut_loss.CutLoss, "hessians", lambda *args: None)
        expected = curvature(fitted.objective, *given, 0).hessians
    assert (by_row is not None) == is_straight
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


def test_an_exposure_of_zero(monkeypatch):
    def model(X, exposure, y):
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(predictor(X))), obs=y)

    (X, y), exposure = glm_data(poisson, 400, 0.1), 1.0 * (np.arange(400) % 7 > 0)
    assert is_linear(model, X, exposure, y * exposure)
    result = assert_same_as_whole(lambda: fit(model, X, exposure, y * exposure), monkeypatch)
    assert not result.outliers[exposure == 0].any()


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_a_mean_that_is_zero_at_every_theta(link):
    rng = np.random.default_rng(0)
    dose = rng.integers(0, 4, 200)
    frame = pd.DataFrame({"dose": dose, "y": rng.poisson(2 * dose ** (1 + (link == "sqrt")))})
    result = regress("y ~ 0 + dose", frame, "poisson", link=link)
    assert result.converged and not result.outliers[dose == 0].any()


def test_the_start_does_not_stop_where_one_rows_mean_is_zero():
    """That row's information is infinite, and would leave the intercept almost no error."""
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"u": (u := rng.uniform(0, 4, 200)), "y": rng.poisson(0.02 + 2 * u)})
    with warnings.catch_warnings(action="ignore"):
        table = regress("y ~ u", frame, "poisson", link="identity").summary()
    # Over 100 such data sets, the intercept's standard deviation is 0.13.
    assert 0.13 / 2 < table.std_error["Intercept"] < 0.13 * 2


def test_an_exposure_that_is_nearly_zero():
    frame = FRAME.assign(tiny=np.where(FRAME.g == 3, -460.0, 0))
    frame.loc[frame.g == 3, "negative_binomial"] = 0
    with warnings.catch_warnings(action="ignore"):
        some, rest = (
            regress("negative_binomial ~ b + f", rows, "negative_binomial", offset="tiny")
            for rows in (frame, frame[frame.g != 3])
        )
    assert_same(rest, some, within=0.1)


def test_an_exponential_flags_clean_rows_at_the_stated_rate():
    def model(X, y):
        numpyro.sample("y", dist.Exponential(jnp.exp(-predictor(X))), obs=y)

    X = with_intercept((rng := np.random.default_rng(0)).normal(size=20_000))
    flagged = fit(model, X, rng.exponential(np.exp(X @ [1, 0.5]))).outliers.sum()
    assert flagged < stats.poisson.isf(1e-4, FLAG_RATE * len(X))


def test_a_binomial_with_one_number_of_trials_has_a_closed_form():
    def model(X, y):
        numpyro.sample("y", dist.Binomial(9, jax.nn.sigmoid(predictor(X))), obs=y)

    with precise():
        program, _ = bind(model, ((np.ones((70, 1)), np.arange(70) % 9), {}))
    assert program.families[0].is_closed


def test_a_new_family_is_one_class(monkeypatch):
    """A geometric law is a negative binomial of shape 1."""
    monkeypatch.setitem(base.FAMILIES, dist.GeometricLogits, None)

    class Geometric(base.Counts, distributions=[dist.GeometricLogits]):
        """η is the log of the mean."""

        @classmethod
        def of(cls, law):
            return cls((-law.logits,))

        @property
        def moments(self):
            mean = self.xp.exp(self.eta[0])
            return mean, mean * (1 + mean)

        def density(self, y):
            return y * self.eta[0] - (y + 1) * self.special.softplus(self.eta[0])

        def scores(self, y):
            return [y - (y + 1) * self.special.expit(self.eta[0])]

        def precisions(self):
            return [self.special.expit(self.eta[0])]

        def draw(self, rng, shape):
            return rng.geometric(self.special.expit(-self.eta[0]), shape) - 1

        def distribution(self):
            return dist.GeometricLogits(-self.eta[0])

    X = glm_data(poisson, 400)[0]
    y = np.random.default_rng(0).geometric(1 / (1 + np.exp(1 + X[:, 1] / 2))) - 1
    y[:20] = 500
    new = fit(kinds.family(lambda eta: dist.GeometricLogits(-eta)), X, y)
    assert new._record.fitted.problem.laws.on_host
    assert_same(fit(kinds.family(lambda eta: dist.NegativeBinomial2(jnp.exp(eta), 1.0)), X, y), new)


def test_a_wide_formula(monkeypatch):
    frame = kinds.frame(2000).assign(h=np.arange(2000) % 141)
    assert_same_as_whole(lambda: regress("normal ~ b + C(h)", frame), monkeypatch)


def test_correlated_slopes_and_a_crossed_factor(monkeypatch):
    formula = "nested ~ a + b + (1 + b | g) + (1 | h)"
    frame = FRAME.assign(h=np.arange(400) % 7, nested=FRAME.nested + np.arange(400) % 7 / 3)
    assert_same_as_whole(lambda: regress(formula, frame), monkeypatch)


def test_effects_inside_a_curve(monkeypatch):
    """No tangent holds, so every stage pushes and pulls through the model."""

    def model(t, g, y):
        rate, spread = numpyro.param("rate", 1.0), positive("spread")
        heights = numpyro.sample(
            "heights", dist.Normal(numpyro.param("mean", 4.0), spread).expand([20])
        )
        numpyro.sample("y", dist.Normal(heights[g] * -jnp.expm1(-rate * t), positive("s")), obs=y)

    rng, (t, g) = np.random.default_rng(0), (FRAME.b.to_numpy(), FRAME.g.to_numpy())
    y = rng.normal(rng.normal(5, 1, 20)[g] * -np.expm1(-1.5 * t), 0.3) + 20 * (np.arange(400) < 9)
    result = assert_same_as_whole(lambda: fit(model, t, g, y), monkeypatch)
    assert abs(result.params["rate"] - 1.5) < 4 * result.std_errors["rate"]


@pytest.mark.parametrize("first, second", [(400, 250), (250, 400)])
def test_responses_with_different_numbers_of_rows(first, second, monkeypatch):
    def model(X, y, Z, counts):
        linear(X, y)
        numpyro.sample("counts", dist.Poisson(jnp.exp(predictor(Z, "gamma"))), obs=counts)

    data = *glm_data(linear, first, 0.1), *glm_data(poisson, second, 0.1)
    with warnings.catch_warnings(action="ignore"):
        cut = fit(model, *data)
        assert isinstance(cut._record.fitted.problem.laws, CutLaws)
        monkeypatch.setattr(Problem, "laws", FUSED)
        whole = fit(model, *data)
    assert_same(whole, cut)
    jax.tree.map(np.testing.assert_array_equal, cut.outliers, whole.outliers)


#: Their constructors do not take the arguments that they keep.
WHOLE = {"MatrixNormal", "Wishart"}


@pytest.mark.parametrize("name", sorted(set(families.FAMILIES) - {"GaussianCopulaBeta"}))
def test_numpyros_distributions_are_built_again_from_their_predictors(name):
    """Binding keeps a family only if it gives the distribution's own log-density."""
    model, args, _ = families.simulate(name, 70)
    with precise():
        program, data = bind(model, (args, {}))
        assert bool(program.families) == (name not in WHOLE)

        def draw(theta):
            (family,), (eta,) = program.families, program.predictors(theta, data.inputs)
            return family.law(eta).sample(jax.random.key(0))

        if program.families:
            draws = jax.eval_shape(draw, data.guess)
            assert draws.shape == data.y[0].shape


@pytest.mark.parametrize("name", kinds.formulas())
def test_a_formula_knows_what_the_tracer_would_find(name):
    record = kinds.formulas()[name].fit()._record
    with precise():
        ours, data = record.source._bound(record.arguments)
        theirs, found = bind(record.source.model, record.arguments)
        theta = record.estimate.theta
        for pair in ((ours, theirs), (ours.standardised(), theirs.standardised())):
            values = [program.constrain(theta, data.inputs) for program in pair]
            jax.tree.map(np.testing.assert_allclose, *values)
            back = pair[0].unconstrain(values[0], 0 * theta, data.inputs)
            np.testing.assert_allclose(back, theta)
    for field in "responses layout bounded hyper effects priors pooled sampled has_prior".split():
        assert getattr(ours, field) == getattr(theirs, field)
    for field in ("inputs", "y", "frequency", "inside", "guess"):
        jax.tree.map(np.testing.assert_allclose, getattr(data, field), getattr(found, field))


@pytest.mark.parametrize(
    "terms",
    [
        "a * b * f",
        "a * b + f",
        "0 + a:f + w",
        "a + I(a**2) + b",
        "bs(b, df=4):a + C(w) + flag:a",
        "2:a + w:b",
    ],
)
@pytest.mark.parametrize("changed", ["a", "b"])
def test_other_values_give_formulaics_own_matrix(terms, changed):
    frame = FRAME.assign(flag=FRAME.g > 5)
    with warnings.catch_warnings(action="ignore"):
        design = regress(f"normal ~ {terms}", frame, adaptive=False)._record.design
    rows = np.random.default_rng(0).integers(len(frame), size=50)
    new = design.rows.iloc[rows].reset_index(drop=True).assign(**{changed: frame[changed][:50]})
    values = {name: new[name].to_numpy(float) for name in design.numeric}
    np.testing.assert_allclose(design.fixed.altered(rows, values), design.fixed(new), rtol=1e-12)


def test_a_design_is_in_the_order_in_which_its_rows_are_read():
    """NumPy's `take` would copy any other matrix whole, for each block of rows."""
    assert (
        regress("normal ~ b + f", FRAME[1::20], adaptive=False)
        ._record.design.arguments["X"]
        .flags.c_contiguous
    )
