"""A row's prediction is the same whatever its type, and whichever rows come with it."""

import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import zscore  # noqa: F401  A formula uses it.

from numpyro_mmd import MMDWarning, load, regress
from tests.formulas.helpers import assert_same_fit, design, people, quiet
from tests.helpers import KEY

D = people()


def assert_fitted(fit, rows, given=None):
    found = fit.expected(rows if given is None else given)
    np.testing.assert_allclose(found, fit.fitted[rows.index], rtol=1e-9)


@pytest.mark.parametrize("terms", ["year", "C(year)", "x:year"])
@pytest.mark.parametrize("fitted", ["category", str, int, float])
def test_years_of_any_type(terms, fitted):
    fit, rows = quiet(f"y ~ {terms}", D.astype({"year": fitted})), D[5:8]
    for kind in (int, float, str, "category", "Int16", object):
        assert_fitted(fit, rows, rows.astype({"year": kind}))
    assert_fitted(fit, rows, rows.assign(year=rows.year.map(" {:.1f} ".format)))
    assert_fitted(fit, rows, pl.DataFrame(rows[["x", "year"]].to_dict("list")))


@pytest.mark.parametrize("terms", ["a", "C(a)", "I(~a)"])
def test_truth_values_of_any_type(terms):
    fit, rows = quiet(f"y ~ {terms}", D), D[:9]
    for values in (1 * rows.a, 1.0 * rows.a, rows.a.astype(str).str.upper(), rows.a.astype(object)):
        assert_fitted(fit, rows, rows.assign(a=values))


def test_times_and_numbers_of_any_type():
    fit = quiet("y ~ x + I(day.astype('int64') / 1e15) + C(day.dt.day_of_week)", D)
    rows = D[40:45]
    assert_fitted(fit, rows, pd.read_csv(io.StringIO(rows.to_csv())))
    assert_fitted(fit, rows, rows.assign(day=rows.day.dt.date, x=rows.x.map(Decimal)))
    assert_fitted(fit, rows, rows.assign(day=rows.day.dt.as_unit("s"), x=rows.x.map(repr)))
    for name, values in (
        ("day", 5),
        ("day", "01/02/2020"),
        ("x", "?"),
        ("day", rows.day.dt.tz_localize("UTC")),
    ):
        with pytest.raises(ValueError, match=f"'{name}' held"):
            fit.expected(rows.assign(**{name: values}))


@pytest.mark.parametrize("kind", [str, int, float, "category"])
def test_one_missing_id_leaves_the_other_groups_alone(kind):
    fit, rows = quiet("nested ~ x + (1 | school)", D.astype({"school": kind})), D[:5]
    new = fit.params["beta"] @ [1, D.x[3]]
    for ids in ([1, 2, 3, 99, None], ["1", " 2", "3.0", "other", None]):
        found = fit.expected(rows.assign(school=ids))
        np.testing.assert_allclose(found[:3], fit.fitted[:3], rtol=1e-9)
        assert found[3] == pytest.approx(new, abs=0.1) and np.isnan(found[4])


def test_ids_that_another_type_cannot_tell_apart():
    ids = D.school.map("{:03d}".format)
    assert_fitted(quiet("nested ~ (1 | school)", D.assign(school=ids)), D[:5])
    both = quiet("nested ~ (1 | school)", D.assign(school=ids.replace("020", "1")))
    large = quiet("nested ~ (1 | school)", D.assign(school=D.school + 2**60))
    for fit, new in ((both, [1, 2]), (large, [2**60 + 1, None])):
        with pytest.raises(ValueError, match="any of several levels"):
            fit.expected(pd.DataFrame({"school": new}))
    named = quiet("nested ~ (1 | school)", D.assign(school="s" + ids))
    with pytest.warns(MMDWarning, match="'S001' is not 's001'"):
        named.expected({"school": ["S001"]})


def test_fractions_as_groups_in_either_precision():
    doses = D.assign(school=D.school / 10)
    single = doses.astype({"school": np.float32})
    for fitted, new in ((doses, single), (single, doses)):
        assert_fitted(quiet("nested ~ (1 | school)", fitted), new[:9])


def test_rows_that_are_all_incomplete_get_nan():
    fit, new = quiet("nested ~ x + (1 | school)", D), D[:2].assign(x=np.nan)
    assert fit.expected(new).isna().tolist() == [True, True] and fit.expected(D[:0]).empty
    assert np.isnan(draws := fit.predict(KEY, new, num_samples=3)["nested"]).all()
    assert draws.shape == (3, 2) and fit.score(KEY, new).isna().tolist() == [True, True]


@pytest.mark.parametrize("term", ["C(np.minimum(k, 2))", "k.map({0: 0, 1: 1, 2: 5, 3: 5})"])
def test_a_recoded_integer_has_contrasts(term):
    fit = quiet(f"y ~ x + {term}", D.assign(k=D.school % 4))
    means = fit.expected({"x": [0.0] * 4, "k": [0, 1, 2, 3]})
    effects = fit.marginal_effects().estimate[["k[T.1]", "k[T.2]", "k[T.3]"]]
    np.testing.assert_allclose(effects, means[1:] - means[0])


def since(t):
    return t - t.min()


SORTED = D.sort_values("x")
ORDERS = {"as drawn": D, "rising": SORTED, "falling": SORTED[::-1]}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.min())",
        "I(x / x.max())",
        "I(x > x.median())",
        "np.minimum(x, np.quantile(x, 0.9))",
        "I((day - day.min()) / np.timedelta64(1, 'D'))",
        "since(x)",
    ],
)
def test_a_term_with_a_constant_from_all_rows_is_right(order, term):
    fit = regress(f"y ~ {term} + age", ORDERS[order])
    for rows in (D.nlargest(5, "x"), D[7:8], D[::-3]):
        assert_fitted(fit, rows)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "term",
    [
        "x.cumsum()",
        "x.shift(1, fill_value=0)",
        "x.rank(method='first')",
        "I(x - x.iloc[0])",
        "I(x / len(x))",
        "np.arange(len(x))",
        "I(x.groupby(site).transform('mean'))",
    ],
)
def test_a_term_that_reads_other_rows_is_refused(order, term):
    fit = quiet(f"y ~ {term} + age", frame := ORDERS[order], adaptive=False)
    assert_fitted(fit, frame)
    for rows in (frame[7:8], frame[1:3], frame[-5:], frame[::-1][:-1]):
        with pytest.raises(ValueError, match="from all rows together"):
            fit.expected(rows)


def test_values_beyond_the_fitted_ones():
    new = pd.DataFrame({"x": [-3.0, 9.0]})
    fit = quiet("y ~ I(x - x.min())", D)
    a, b = fit.params["beta"]
    np.testing.assert_allclose(fit.expected(new), a + b * (new.x - D.x.min()))
    assert fit.marginal_effects().estimate["x"] == pytest.approx(b)
    own = regress("y ~ since(x)", D)
    assert own.marginal_effects().estimate["x"] == pytest.approx(b)
    with pytest.raises(ValueError, match="from all rows together"):
        own.expected(new)
    with pytest.raises(ValueError, match=r"do not reach -3.0, 9.0.*extrapolation"):
        quiet("y ~ bs(x, df=4)", D).expected(new)


def test_outside_variables_keep_the_fits_values():
    unit, knots, settings = 2.0, [40.0], {"power": 2}
    fit = regress("y ~ I(x / unit) + bs(age, knots=knots) + I(x ** settings['power'])", D)
    before, unit, knots[0], settings["power"] = fit.marginal_effects(), 2000.0, 60.0, 3  # noqa: F841
    for again in (fit, pickle.loads(pickle.dumps(fit))):
        assert_fitted(again, D[:3])
        pd.testing.assert_frame_equal(again.marginal_effects(), before)


FACTOR = [1.0]


def units(x):
    return x * FACTOR[0]


def test_a_function_that_has_changed_is_refused(monkeypatch):
    fit = regress("y ~ units(x)", D)
    stored, fitted = pickle.dumps(fit), fit.expected(D)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FACTOR", [1000.0])
        for again in (fit, pickle.loads(stored)):
            pd.testing.assert_series_equal(again.fitted, fitted)
            for method in (lambda f: f.expected(D[:3]), lambda f: f.marginal_effects()):
                with pytest.raises(ValueError, match="changed since the fit"):
                    method(again)
    assert_fitted(fit, D[:3])


@pytest.mark.parametrize("kind", [None, "date", "text"])
def test_a_date_inside_a_term_has_no_marginal_effect(kind):
    days = {None: D.day, "date": D.day.dt.date, "text": D.day.astype(str)}[kind]
    term = "day.str[5:7]" if kind == "text" else "day.dt.month"
    assert list(quiet(f"y ~ x + C({term})", D.assign(day=days)).marginal_effects().index) == ["x"]


@pytest.mark.parametrize("count, code", [(1, -999), (8, -999), (8, 999)])
@pytest.mark.parametrize(
    "term",
    [
        "bs(age, df=6)",
        "cr(age, df=4, constraints='center')",
        "center(age)",
        "scale(age)",
        "poly(age, 2)",
        "I(age - age.mean())",
        "I(age > age.mean())",
        "bs(age, df=4) + (1 | school)",
    ],
)
def test_constants_come_from_the_rows_that_are_kept(term, count, code):
    formula, coded = (
        f"{'nested' if '|' in term else 'y'} ~ x + a + b + site + {term}",
        D.assign(age=D.age.mask(D.index < count, code)),
    )
    fit = quiet(formula, coded)
    assert fit.leverage_weights.tolist() == [0] * count + [1] * (len(D) - count)
    assert_same_fit(fit, quiet(formula, D[count:]), within=0.02)
    assert_fitted(fit, coded[::-1])


@pytest.mark.parametrize("term", ["zscore(age)", "I(age - age.groupby(site).transform('mean'))"])
def test_other_code_sees_only_the_rows_that_are_kept(term, tmp_path):
    formula, coded = f"y ~ x + a + b + site + {term}", D.assign(age=D.age.mask(D.index < 6, -999))
    assert_same_fit(fit := regress(formula, coded), regress(formula, D[6:]), within=0.02)
    fit.save(tmp_path / "fit.nc")
    assert_fitted(load(tmp_path / "fit.nc", formula), coded)


@pytest.mark.parametrize(
    "bulk, value, count, is_stray",
    [
        (D.age, -99, 1, True),
        (D.age, 999, 90, True),
        (D.age, 999, 110, False),
        (D.age, 250, 1, False),
        (D.age - 45, -200, 1, False),
        (40 + D.age / 50, 0, 60, False),
        (D.school / 2, 100, 10, False),
        (D.school % 4, 999, 10, False),
    ],
)
def test_which_values_are_strays(bulk, value, count, is_stray):
    found = design("y ~ bs(v, df=3)", D.assign(v=bulk.mask(D.index < count, value))).strays
    assert [len(strays.rows) for strays in found] == [count] * is_stray


def test_a_code_does_not_move_a_responses_threshold():
    coded = D.assign(y=D.y.mask(D.index < 8, -999))
    y = quiet("I(y > y.mean()) ~ x", coded, "logistic")._record.design.arguments["y"]
    np.testing.assert_array_equal(y, coded.y > D.y[8:].mean())


def test_the_kept_rows_knots_are_saved_and_screening_may_be_off(tmp_path):
    formula, coded = "y ~ x + bs(age, df=4)", D.assign(age=D.age.mask(D.index < 8, -999))
    (fit := quiet(formula, coded)).save(tmp_path / "fit.nc")
    pd.testing.assert_series_equal(load(tmp_path / "fit.nc", formula).expected(coded), fit.fitted)
    assert fit.suspect_covariates.iloc[0, :5].tolist() == ["age", -999, -999, 8, True]
    everyone = quiet(formula, coded, screening="off")
    assert everyone.leverage_weights.all()
    assert not everyone._record.design.fixed.matrix[0, 2:].any()  # -999 is its first knot.


def test_a_responses_constants_leave_out_gross_errors_alone():
    formula, coded = "scale(y) ~ x + age + a + b + site", D.assign(y=D.y.mask(D.index < 5, -999))
    y = quiet(formula, coded)._record.design.arguments["y"]
    np.testing.assert_allclose(y, (coded.y - D.y[5:].mean()) / D.y[5:].std())
    mild = D.assign(y=D.y + 2.5 * (D.index == 0))
    fit = quiet(formula, mild)
    assert fit.outliers[0] and fit._record.design.arguments["y"].mean() == pytest.approx(0)
