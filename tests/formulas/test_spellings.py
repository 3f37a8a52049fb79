"""Terms as users of R write them."""

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate

from numpyro_mmd import load

from .helpers import assert_same_fit, columns, design, people, quiet

D = people()


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(x^2)", D.x**2),
        ("I(x^(1/3))", D.x ** (1 / 3)),
        ("I(-x^2 + 1)", 1 - D.x**2),
        ("I((age - 40)^2/100)", (D.age - 40) ** 2 / 100),
        ("sqrt(x^3)", D.x**1.5),
        ("factor(year)", pd.get_dummies(D.year, drop_first=True)),
        ("as.factor(year)", pd.get_dummies(D.year, drop_first=True)),
        ("factor(year, levels=[2003, 2001, 2002])", pd.get_dummies(D.year)[[2001, 2002]]),
    ],
)
def test_a_term_means_what_it_does_in_r(term, values):
    np.testing.assert_allclose(columns(f"y ~ {term}", D), np.c_[values])


@pytest.mark.parametrize("df", [1, 3, 5])
def test_a_natural_spline_has_its_knots_at_the_quantiles_of_tied_rows(df):
    frame = D.assign(x=np.round(D.x**2))
    knots = np.quantile(frame.x, np.linspace(0, 1, df + 1))
    theirs = interpolate.CubicSpline(knots, np.eye(df + 1), bc_type="natural")(frame.x)
    ours = design(f"y ~ ns(x, {df})", frame).fixed.matrix
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours @ np.linalg.lstsq(ours, theirs)[0], theirs, atol=1e-9)


def test_a_natural_spline_is_straight_beyond_its_knots():
    fit = quiet("y ~ ns(x, 3)", D)
    np.testing.assert_allclose(fit.expected(D[:3]), fit.fitted[:3])
    beyond = fit.expected(pd.DataFrame({"x": [5.0, 7, 9]}))
    assert np.diff(beyond, 2) == pytest.approx(0, abs=1e-9)


def test_an_offset_may_be_a_term(tmp_path):
    counts = np.random.default_rng(0).poisson(D.age * np.exp(0.3 * D.x - 3))
    frame = D[["x", "age"]].assign(k=counts)
    fit = quiet(formula := "k ~ . + offset(log(age))", frame, "poisson")
    other = quiet("k ~ x", frame, "poisson", offset=np.log(frame.age))
    assert_same_fit(fit, other)
    pd.testing.assert_frame_equal(fit.marginal_effects(), other.marginal_effects())
    fit.save(tmp_path / "fit.nc")
    doubled = load(tmp_path / "fit.nc", formula).expected(frame.assign(age=2 * frame.age))
    np.testing.assert_allclose(doubled, 2 * fit.fitted)
    both = quiet("k ~ x + offset(log(age) - x)", frame, "poisson", offset="x")
    assert_same_fit(both, other)
