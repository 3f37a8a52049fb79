"""`dispersion`, `zeros`, `censored` and the families that come with them."""

import json
import pickle
import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

from benchmarks import clean as clean_sweep
from benchmarks import ordinary, parts
from benchmarks.common import positive
from numpyro_mmd import MMD, MMDWarning, compare, load, regress

from .helpers import assert_same_fit, quiet

R, KEY, FORMULA = json.loads(ordinary.RECORD.read_text()), jax.random.key(0), "y ~ x + v"
FLAT = [name for name in parts.NAMES if "groups" not in name]
#: One of each kind, for the methods that compile.
KINDS = ["weibull+censored+dispersion", "poisson+zeros", "gamma+zeros", "student_t"]


def simulated(name, n=600, seed=0, **settings):
    return parts.simulated(name, n, np.random.default_rng(seed), **settings)


@cache
def fitted(name):
    frame, options, truth = simulated(name)
    return quiet(FORMULA, frame, **options), frame, options, truth


def gaps(fit, truth):
    table = fit.summary().loc[truth.index]
    return ((table.estimate - truth) / table.std_error).abs().to_numpy()


@pytest.mark.parametrize("name", ordinary.CASES)
def test_the_ordinary_fit_is_rs(name):
    case, theirs = ordinary.CASES[name], R[name]
    ours = ordinary.ordinary(ordinary.fitted(case, ordinary.frame_of(case.source)))
    assert np.all(np.abs(ours.estimate - theirs["estimate"]) < 0.01 * np.array(theirs["error"]))
    known = ours.error.notna()
    assert known.sum() >= len(ours) - ("groups" in name)
    np.testing.assert_allclose(ours.error[known], np.array(theirs["error"])[known], rtol=0.02)


@pytest.mark.parametrize("name", FLAT)
def test_clean_data_give_the_truth_efficiently(name):
    frame, options, truth = simulated(name, 8000)
    fit = quiet(FORMULA, frame, **options)
    both = fit._versus_mle
    assert list(both.index.sort_values()) == list(truth.index.sort_values())
    assert np.all(gaps(fit, truth) < 4) and fit.outliers.mean() < 0.005
    assert np.all((both.mle_error / both.robust_error) ** 2 > 0.85)


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize("fault", ["responses", "codes"])
def test_wrong_rows_leave_the_ordinary_fit_of_the_others(name, fault):
    """An estimator that is 85% efficient differs from that fit by 0.4 errors, as a rule."""
    frame, options, _ = simulated(name)
    column = "w" if {"zeros", "dispersion"} & set(options) else "x"
    fault = f"codes in {column}" if fault == "codes" else fault
    frame, clean = parts.spoilt(frame, options["family"], fault, np.random.default_rng(1))
    fit, best = quiet(FORMULA, frame, **options), quiet(FORMULA, clean, **options)._versus_mle
    assert fit.outliers[:60].all() and fit.outliers[60:].mean() < clean_sweep.FLAGGED
    # A t's own furthest rows are set aside with the wrong ones, which raises its df.
    best = best.drop("df", errors="ignore")
    assert np.all(np.abs(fit.summary().estimate[best.index] - best.mle) < 4 * 0.4 * best.mle_error)
    assert set(fit.suspect_covariates.query("set_aside").covariate) <= {column}


@pytest.mark.parametrize("family", ["normal", "student_t"])
@pytest.mark.parametrize("slope", [0, 3])
def test_outliers_in_one_level_do_not_pass_for_its_spread(family, slope):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=900), np.arange(900) % 3 == 0
    noise = rng.standard_t(5, 900) if family == "student_t" else rng.normal(size=900)
    y = x + np.exp(slope * w) * (noise + 40 * (w & (rng.random(900) < 0.3)))
    fit = quiet("y ~ x", pd.DataFrame({"x": x, "w": w, "y": y}), family, dispersion="~ w")
    assert gaps(fit, pd.Series({"sigma_Intercept": 0, "sigma_w": slope})).max() < 3.5


@pytest.mark.parametrize(
    ("name", "n", "settings"),
    [
        ("lognormal+censored", 30, {}),
        ("weibull+censored+dispersion", 30, {}),
        ("lognormal+censored", 300, {"own": 1, "follow_up": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(may be wrong, but not clearly|more rows than coeff)")
def test_few_events_do_not_collapse_the_scale(name, n, settings):
    for seed in range(15):
        frame, options, _ = simulated(name, n, seed, **settings)
        table = quiet(FORMULA, frame, **options)._versus_mle.filter(like="sigma", axis=0)
        assert np.all(np.abs(table.robust - table.mle) < 3 * table.mle_error)


@pytest.mark.parametrize("name", ["normal+dispersion", "negative_binomial+zeros+dispersion"])
def test_a_covariates_unit_and_origin_make_no_difference(name):
    fit, frame, options, _ = fitted(name)
    other = quiet(FORMULA, frame.assign(w=2000 + frame.w * 1e-3), **options)
    table, moved = (each.summary().filter(regex="^x|_w$", axis=0) for each in (fit, other))
    moved = moved.mul(np.where(moved.index == "x", 1, 1e-3), axis=0)
    assert np.all(np.abs(moved.estimate - table.estimate) < 0.01 * table.std_error)
    np.testing.assert_allclose(moved.std_error, table.std_error, rtol=0.01)


@pytest.mark.parametrize("family", ["gamma", "weibull", "negative_binomial"])
def test_a_constant_dispersion_is_the_familys_own_parameter(family):
    frame = simulated(family)[0]
    plain, other = quiet(FORMULA, frame, family), quiet(FORMULA, frame, family, dispersion="~ 1")
    assert_same_fit(plain, other, 0.01)
    own = plain.summary().iloc[-1]
    assert np.exp(other.params["dispersion"][0]) == pytest.approx(own.estimate, rel=1e-3)


def test_a_censored_formula_is_the_model_written_by_hand():
    def model(X, censored, y=None):
        law = dist.Weibull(jnp.exp(X @ numpyro.param("beta", jnp.zeros(3))), 1 / positive("sigma"))
        numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=y)

    fit, frame, *_ = fitted("weibull+censored")
    X, flags = np.c_[np.ones(600), frame.x, frame.v], (frame.flag == "right").to_numpy()
    assert_same_fit(fit, MMD(model, progress_bar=False).run(KEY, X, flags, frame.y.values), 0.02)


def test_both_sides_may_be_censored():
    frame, _, truth = simulated("normal", 3000)
    flags = np.select([frame.y < 0.5, frame.y > 1.8], ["left", "right"], "none")
    fit = quiet(FORMULA, frame.assign(y=frame.y.clip(0.5, 1.8)), censored=flags)
    assert gaps(fit, truth).max() < 3.5
    counts = [np.sum(flags == side) for side in ("none", "right", "left")]
    assert "{} events, {} censored on the right, {} censored on the left".format(*counts) in str(
        fit
    )
    assert stats.kstest(fit.residuals, "norm").pvalue > 0.001


@pytest.mark.parametrize(
    "coded",
    [
        lambda flags: flags.astype(int),
        lambda flags: flags.astype("Float64"),
        lambda flags: flags.tolist(),
        lambda flags: flags.map({True: " Right", False: "NONE"}).astype("category"),
        lambda flags: flags.astype(str),
        lambda flags: flags[::-1],
    ],
)
def test_flags_may_be_coded_in_any_stated_way(coded):
    fit, frame, *_ = fitted("weibull+censored")
    assert_same_fit(quiet(FORMULA, frame, "weibull", censored=coded(frame.flag == "right")), fit)


def test_a_missing_flag_drops_its_row_and_a_code_is_an_outlier():
    _, frame, options, _ = fitted("weibull+censored")
    columns = {n: frame[n].tolist() for n in "xvy"} | {"flag": [None] * 5 + [*frame.flag[5:]]}
    fit, rest = (
        quiet(FORMULA, pl.DataFrame(columns), **options),
        quiet(FORMULA, frame[5:], **options),
    )
    assert_same_fit(fit, rest)
    assert "5 rows dropped for missing values (5 in flag)" in str(fit)
    with pytest.warns(MMDWarning, match="outside its distribution's support"):
        fit = quiet(FORMULA, frame.assign(y=frame.y.mask(frame.index < 5, -999)), **options)
    assert fit.outliers[:5].all()
    assert_same_fit(fit, rest, 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": np.arange(600) % 2 + 1}, "holds 1, 2, but censored takes"),
        ({"censored": ["dead", "alive"] * 300}, "holds 'dead', 'alive'"),
        ({"censored": np.ones(600)}, "Every row of 'y' is censored"),
        ({"censored": ["right", None] * 300}, "Every row.*300 in censored"),
        ({"censored": [True]}, "one value for each of the 600 rows"),
        ({"zeros": "~ 1"}, "'y' has no zero"),
        ({"zeros": "~ 1", "censored": "flag"}, "cannot be combined"),
        ({"zeros": "~ 1", "family": "normal"}, "zeros= is for 'poisson'"),
        ({"dispersion": "~ w", "family": "poisson"}, "'poisson' has no parameter for its spread"),
        ({"dispersion": "~ w", "family": "ordinal"}, "no parameter for its spread"),
        ({"censored": "flag", "family": "gamma"}, "'gamma' cannot be censored"),
        ({"dispersion": "w"}, 'a formula such as "~ w"'),
        ({"dispersion": "y ~ w"}, 'a formula such as "~ w"'),
        ({"dispersion": "~ 0"}, "has no term"),
        ({"dispersion": "~ (1 | g)"}, "cannot have a group term"),
        ({"dispersion": "~ offset(w)"}, "a term of the main formula"),
        ({"dispersion": "~ y"}, "the response itself"),
        ({"formula": "y ~ x - offset(w)"}, "cannot be subtracted"),
        ({"formula": "y ~ x | w"}, "goes in zeros="),
        ({"dispersion": "~ nothing"}, "no column 'nothing'"),
        ({"formula": "Surv(y, flag) ~ x"}, "Surv marks the events"),
        ({"formula": "y ~ v + x:offset(w)"}, "is no offset"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        regress(
            **{"formula": FORMULA, "data": simulated("weibull")[0], "family": "weibull"} | options
        )


@pytest.mark.parametrize("name", KINDS)
def test_predictions_residuals_and_scores_agree_with_the_fit(name):
    fit, frame, _, _ = fitted(name)
    new, draws = frame[["x", "v", "w"]][:5], 20_000
    drawn = fit.predict(
        KEY, new, posterior_samples=jax.tree.map(lambda p: np.repeat(p[None], draws, 0), fit.params)
    )["y"]
    assert np.all(np.abs(drawn.mean(axis=0) - fit.expected(new)) < 4 * stats.sem(drawn))
    assert stats.kstest(fit.residuals, "norm").pvalue > 0.001
    assert fit.score(KEY, frame).mean() > fit.score(KEY, frame.assign(x=-frame.x)).mean()


@pytest.mark.parametrize("name", KINDS[:2])
def test_a_right_models_goodness_of_fit_has_a_uniform_pvalue(name):
    fits = (quiet(FORMULA, d, **o) for d, o, _ in (simulated(name, seed=k) for k in range(15)))
    assert stats.kstest([f.goodness_of_fit(KEY).pvalue for f in fits], "uniform").pvalue > 0.001


def test_a_wild_censored_time_has_a_finite_residual():
    _, frame, options, _ = fitted("weibull+censored+dispersion")
    frame = frame.assign(y=frame.y.mask(frame.index < 20, 1e6))
    assert quiet(FORMULA, frame, **options).residuals[:20].between(6, 9).all()


@pytest.mark.parametrize("name", ["lognormal+zeros+dispersion", "loglogistic+censored"])
def test_marginal_effects_are_on_the_overall_mean(name):
    fit, frame, *_ = fitted(name)
    p, eta = fit.params, np.c_[np.ones(600), frame.x, frame.v] @ fit.params["beta"]

    def mean(w):
        if "zeros" not in p:
            return stats.fisk(1 / p["sigma"], 0, np.exp(eta)).mean()
        sigma, gate = (p[part][0] + p[part][1] * w for part in ("dispersion", "zeros"))
        return special.expit(-gate) * stats.lognorm(np.exp(sigma), 0, np.exp(eta)).mean()

    table = fit.marginal_effects(tests=True)
    np.testing.assert_allclose(fit.fitted, mean(frame.w))
    expected = {"x": p["beta"][1] * mean(frame.w).mean()}
    if "zeros" in p:
        expected["w"] = np.mean(mean(frame.w + 1e-5) - mean(frame.w - 1e-5)) / 2e-5
    np.testing.assert_allclose(table.estimate[list(expected)], list(expected.values()), rtol=1e-3)
    np.testing.assert_allclose(
        table.pvalue, 2 * stats.norm.sf(abs(table.estimate / table.std_error))
    )


def test_a_time_without_a_mean_says_so():
    frame, options, _ = simulated("loglogistic", own=1.5)
    fit = quiet(FORMULA, frame, **options)
    with pytest.warns(MMDWarning, match="no finite mean"):
        assert np.isinf(fit.fitted).all()
    with pytest.raises(ValueError, match="no finite mean"):
        fit.marginal_effects()


def test_every_formulas_terms_are_tested_and_named():
    fit = fitted("negative_binomial+zeros+dispersion")[0]
    tests, table = fit.term_tests(), fit.summary(tests=True)
    assert list(tests.index) == ["x", "v", "theta_w", "zeros_w"]
    np.testing.assert_allclose(tests.pvalue, table.pvalue[tests.index], rtol=1e-4)
    odds = fit.estimate(lambda p: np.exp(p["zeros_w"])).estimate.item()
    assert odds == pytest.approx(np.exp(table.estimate["zeros_w"]))


@pytest.mark.parametrize("name", KINDS[:3])
def test_weights_clusters_and_offsets(name):
    fit, frame, options, _ = fitted(name)
    twice = quiet(FORMULA, pd.concat([frame, frame], ignore_index=True), **options)
    assert_same_fit(quiet(FORMULA, frame, weights=np.full(600, 2), **options), twice, 0.02)
    errors = twice.clustered(np.arange(1200) % 600).summary().std_error
    np.testing.assert_allclose(errors, fit.clustered(np.arange(600)).summary().std_error, rtol=0.02)
    shifted = quiet(FORMULA, frame, offset=0.2 * frame.x, **options)
    assert abs(shifted.params["beta"][1] + 0.2 - fit.params["beta"][1]) < 0.002


@pytest.mark.parametrize("name", [name for name in parts.NAMES if "groups" in name])
def test_group_terms(name):
    frame, options, truth = simulated(name, 1600)
    frame = parts.spoilt(frame, options["family"], "responses", np.random.default_rng(1))[0]
    fit = quiet(f"{FORMULA} + (1 | g)", frame, **options)
    assert gaps(fit, pd.concat([truth, pd.Series({"sd(Intercept | g)": 0.5})])).max() < 3.5
    assert fit.outliers[:160].all() and fit.outliers[160:].mean() < 0.01


@pytest.mark.parametrize("name", KINDS[:2])
def test_nuts_arviz_and_plots(name):
    """One rate serves all parameters, to within a tenth. The draws' sd errs by about 4%."""
    fit = fitted(name)[0]
    posterior = fit.to_arviz(KEY, 1500, "nuts", num_warmup=200).posterior
    for site, estimate in fit.params.items():
        draws, errors = posterior[site].values[0], fit.std_errors[site]
        assert np.all(np.abs(draws.mean(axis=0) - estimate) < 0.5 * errors)
        np.testing.assert_allclose(draws.std(axis=0), errors, rtol=0.25)
    assert len(fit.plot().axes) == 5


@pytest.mark.parametrize("name", ["weibull+censored+dispersion", "gamma+zeros"])
def test_a_saved_fit_needs_its_own_formulas(name, tmp_path):
    fit, frame, options, _ = fitted(name)
    (part,) = {"dispersion", "zeros"} & set(options)
    fit.save(path := tmp_path / "fit.nc")
    for other in (load(path, FORMULA, **{part: "~ w"}), pickle.loads(pickle.dumps(fit))):
        assert str(other) == str(fit)
        pd.testing.assert_series_equal(other.expected(frame), fit.expected(frame))
    with pytest.raises(ValueError, match=f'load\\(path, formula, {part}="~ ..."\\)'):
        load(path, FORMULA)
    with pytest.raises(ValueError, match=f"other columns for {part}"):
        load(path, FORMULA, **{part: "~ x"})


def _needing(check, remedy):
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=900), rng.choice(["a", "b", "c"], 900)
    noise, mean = rng.normal(size=900), np.exp(1 + 0.3 * x)
    family, y = {
        "heaps, zeros": ("poisson", rng.poisson(mean) * (rng.random(900) > 0.3)),
        "equal_spread, dispersion": ("normal", x + noise * np.where(site == "b", 5, 1)),
        "dispersion, negative_binomial": ("poisson", rng.poisson(rng.gamma(2, mean))),
        "majority, negative_binomial": ("poisson", rng.poisson(rng.gamma(1.5, 20 * mean))),
        'heaps, ["left", "right"]': ("normal", np.clip(1 + x + noise, 0, 2)),
        'heaps, "poisson", weights="n", zeros': (
            "poisson",
            rng.poisson(10 * mean) * (rng.random(900) > 0.7),
        ),
        "heaps, censored": ("normal", np.maximum(1 + x + noise, 0)),
        "exact_fit, censored": ("normal", np.maximum(x + noise - 0.5, 0)),
    }[f"{check}, {remedy}"]
    return pd.DataFrame({"x": x, "site": site, "y": y, "n": 1}), family


@pytest.mark.parametrize(
    ("check", "remedy"),
    [
        ("heaps", "zeros"),
        ("heaps", "censored"),
        ("heaps", '["left", "right"]'),
        ("heaps", '"poisson", weights="n", zeros'),
        ("equal_spread", "dispersion"),
        ("dispersion", "negative_binomial"),
        ("majority", "negative_binomial"),
        ("exact_fit", "censored"),
    ],
)
def test_a_failed_check_gives_a_call_that_passes(check, remedy):
    frame, family = _needing(check, remedy)
    with pytest.warns(MMDWarning):
        detail = quiet("y ~ x + site", frame, family, weights="n").checks.detail[check]
    call = re.search(r"Try (regress\(.*\))\.$", detail)[1]
    assert remedy in call and 'weights="n"' in call
    assert "failed" not in set(
        eval(call, {"regress": quiet, "data": frame, "np": np}).checks.status
    )


def test_zeros_under_a_positive_family_point_to_a_hurdle():
    with pytest.warns(MMDWarning, match=re.escape('"gamma", zeros="~ 1")')):
        quiet(FORMULA, simulated("gamma+zeros")[0], "gamma")


def test_counts_without_extra_zeros_keep_their_coefficients():
    frame, _, truth = simulated("poisson")
    frame = frame[(frame.y > 0) | (frame.index % 2 == 0)]
    with pytest.warns(MMDWarning, match="zeros_Intercept lies at the boundary"):
        fit = quiet(FORMULA, frame, "poisson", zeros="~ 1")
    assert gaps(fit, truth).max() < 4


@pytest.mark.parametrize(("family", "level", "gate"), [("gamma", 5, 1), ("poisson", 4, 0)])
def test_zeros_tell_nothing_of_a_groups_level(family, level, gate):
    """At this mean a Poisson has no zeros of its own, so the other rows alone give the effects."""
    frame, options, _ = simulated(f"{family}+zeros+groups", level=level, gate=gate)
    fit = quiet(formula := f"{FORMULA} + (1 | g)", frame, **options)
    other = quiet(formula, frame[frame.y > 0], family)
    names = ["Intercept", "x", "sd(Intercept | g)"]
    ours, theirs = (f._versus_mle.loc[names] for f in (fit, other))
    assert np.all(np.abs(ours.mle - theirs.mle) < 0.05 * theirs.robust_error)
    assert np.all(np.abs(ours.robust - theirs.robust) < 0.5 * theirs.robust_error)


def test_a_high_groups_counts_are_not_outvoted_by_its_zeros():
    frame, options, _ = simulated("poisson+zeros+groups", gate=0)
    high = frame.g == 0
    frame.loc[high, "y"] = np.random.default_rng(0).poisson(
        np.exp(5 + 0.5 * frame.x - 0.3 * frame.v)[high]
    ) * (np.arange(high.sum()) % 2)
    assert not quiet(f"{FORMULA} + (1 | g)", frame, **options).outliers[high].any()


def test_mostly_zeros_beside_large_counts():
    for seed in range(10):
        frame, options, truth = simulated("negative_binomial+zeros", 800, seed, level=6, gate=1.5)
        assert gaps(quiet(FORMULA, frame, **options), truth).max() < 4


@pytest.mark.parametrize("family", ["weibull", "lognormal", "loglogistic"])
def test_a_level_without_events_is_separated(family):
    frame, options, _ = simulated(f"{family}+censored")
    frame.loc[frame.g < 10, "flag"] = "right"
    with pytest.warns(MMDWarning, match=r"no bound on I\(g < 10\)"):
        assert not quiet(f"{FORMULA} + I(g < 10)", frame, **options).converged


def test_censored_families_are_not_ranked():
    fit, frame, *_ = fitted("weibull+censored")
    with pytest.raises(ValueError, match="cannot be ranked"):
        compare(
            KEY, {"weibull": fit, "lognormal": quiet(FORMULA, frame, "lognormal", censored="flag")}
        )


def test_a_group_may_be_named_like_a_part():
    frame = simulated("normal+groups")[0]
    fit = quiet("y ~ x + (1 | dispersion)", frame.assign(dispersion=frame.g))
    assert_same_fit(fit, quiet("y ~ x + (1 | g)", frame), 1e-4)


def test_a_stored_fit_with_both_formulas_still_opens():
    """A gamma hurdle on 200 rows, with the estimates that it was saved with."""
    stored = [0.9469, 0.4881, -0.1962, 1.2773, 0.6027, -0.6875, 0.7314]
    path = ordinary.RECORD.parent / "stored" / "format_2_parts.nc"
    fit = load(path, FORMULA, dispersion="~ w", zeros="~ w")
    np.testing.assert_allclose(fit.summary().estimate, stored, atol=1e-4)
    beta, zeros = stored[:3], stored[-2:]
    mean = np.exp(sum(beta)) * special.expit(-sum(zeros))
    assert fit.expected({"x": [1], "v": [1], "w": [1]}).item() == pytest.approx(mean, rel=1e-3)
