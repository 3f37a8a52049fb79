"""What a pickle, a file, a plot and an export hold of the user's data."""

import datetime
import enum
import io
import json
import pickle
import re
import tarfile
import uuid
from decimal import Decimal
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from benchmarks.common import linear
from numpyro_mmd import load, plot_compare, regress
from tests.formulas.helpers import people, quiet
from tests.helpers import fit as fit_of
from tests.stored import formulas

D = people()


def test_a_fit_keeps_only_what_it_uses(tmp_path):
    frame = D.assign(
        email=[f"person{k}@example.org" for k in D.index],
        site=pd.Categorical(D.site.mask(D.index == 0, "withdrew").mask(D.index == 1, "lacked")),
        y=D.y.mask(D.index == 1),
    )[["y", "x", "site", "email"]]
    frame.index = pd.MultiIndex.from_arrays([frame.site, frame.index])
    frame.attrs["owner"] = "person@example.org"
    frame, formula = frame[1:], "y ~ . - email + I((x - frame.x.mean())**2)"
    fit = regress(formula, frame)
    fit.save(tmp_path / "fit.nc")
    for held in (pickle.dumps(fit), (tmp_path / "fit.nc").read_bytes()):
        assert b"south" in held and not re.search(b"example.org|withdrew|lacked", held)
    clusters = np.arange(len(frame)) % 20
    for again in (pickle.loads(pickle.dumps(fit)), load(tmp_path / "fit.nc", formula)):
        assert repr(again) == repr(fit) and "1 row dropped for missing values (1 in y)" in str(fit)
        np.testing.assert_array_equal(again.expected(frame[1:]), fit.fitted)
        pd.testing.assert_frame_equal(*(f.clustered(clusters).summary() for f in (again, fit)))


IDS = [uuid.UUID(int=k) for k in D.index]


@pytest.mark.parametrize(
    "frame",
    [
        D.assign(x=D.x.round(2).astype(str).map(Decimal)),
        D.set_axis(IDS),
        D.set_axis(D.index.map(Decimal)),
        D.assign(school=D.school.map(IDS.__getitem__)),
        D.assign(school=D.school.map(lambda k: bytes([k]))),
        D.assign(school=D.school.map(datetime.time)),
        D.assign(school=pd.period_range("2020-01", periods=21, freq="M")[D.school]),
        D.assign(school=D.school.astype("Int8").mask(D.index < 2), x=D.x.astype("Float32")),
    ],
)
def test_a_frame_from_a_database_is_saved(frame, tmp_path):
    (fit := quiet(formula := "nested ~ x + (1 | school)", frame)).save(tmp_path / "fit.nc")
    again = load(tmp_path / "fit.nc", formula)
    assert repr(again) == repr(fit) and again.fitted.index.equals(fit.fitted.index)
    pd.testing.assert_series_equal(again.expected(frame[2:9]), fit.expected(frame[2:9]))


def test_a_lag_is_saved_with_the_rows_that_it_reads(tmp_path):
    frame = D.assign(y=D.y.mask(D.index == 5), year=D.year.astype("Int64").mask(D.index == 9))
    frame["site"] = frame.site.mask(D.index == 5, "lacked").astype("category")
    (fit := quiet(formula := "y ~ lag(x) + C(year) + site", frame)).save(tmp_path / "fit.nc")
    assert b"lacked" not in pickle.dumps(fit) + (tmp_path / "fit.nc").read_bytes()
    frame["site"] = D.site
    again = load(tmp_path / "fit.nc", formula)
    assert repr(again) == repr(fit)
    pd.testing.assert_series_equal(again.expected(frame)[fit.fitted.index], fit.fitted)


def test_labels_of_the_users_own_class_are_refused_by_name(tmp_path):
    fit = quiet("y ~ x", D.set_axis(list(enum.Enum("Patient", [f"p{k}" for k in D.index]))))
    with pytest.raises(ValueError, match="labels of the type Patient"):
        fit.save(tmp_path / "fit.nc")


@pytest.fixture(scope="module")
def early(tmp_path_factory):
    with tarfile.open(Path(formulas.__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(path := tmp_path_factory.mktemp("early"), filter="data")
    return path


@pytest.mark.parametrize("name", formulas.CASES)
def test_a_file_of_453f1b2_opens_with_the_formula_that_was_fitted(early, name, tmp_path):
    written, _, fitted = formulas.CASES[name]
    facts = json.loads((early / "facts.json").read_text())[name]
    first = load(early / f"{name}.nc", fitted or written)
    first.save(tmp_path / "again.nc")
    for fit in (first, load(tmp_path / "again.nc", fitted or written)):
        for column in ("estimate", "std_error"):
            np.testing.assert_allclose(fit.summary()[column], facts[column], rtol=1e-6)
        np.testing.assert_allclose(fit.fitted, facts["fitted"], rtol=1e-6)
        if name != "no level":  # It fitted rows that are now refused.
            new = fit.expected(formulas.frame().loc[facts["index"]])
            assert new.isna().sum() == (name == "hidden")
            np.testing.assert_allclose(new.dropna(), fit.fitted[new.notna()])
        assert fit.fitted.index.tolist() == facts["index"]
        assert [s for s in str(fit).splitlines() if "dropped" in s or "took" in s] == facts["lines"]
    if fitted:
        with pytest.raises(ValueError, match="misread.*really fitted") as error:
            load(early / f"{name}.nc", written)
        assert f'"{fitted}"' in str(error.value) or name in ("booleans", "overflow")


def test_arviz_has_the_groups_own_labels(tmp_path):
    frame = D.assign(nested=D.nested + D.x * np.cos(D.school))
    fit = quiet("nested ~ x + (1 + x || school) + (1 | site:year)", frame)
    fit.save(tmp_path / "fit.nc")
    table = fit.summary()
    for posterior in (fit.to_arviz().posterior, az.from_netcdf(tmp_path / "fit.nc").posterior):
        draws = posterior["school"].sel(school_dim_0=5, school_dim_1="Intercept")
        line = table.loc["school[5, Intercept]"]
        assert float(draws.mean()) == pytest.approx(
            line.estimate, abs=4 * line.std_error / 1000**0.5
        )
        assert posterior["site:year_dim_0"][0] == "north:2001"
        assert list(posterior["sd(school)_dim_0"]) == ["Intercept", "x"]


def test_versus_mle_has_the_names_of_the_print_out():
    fit = fit_of(linear, D[["x", "age"]].assign(one=1.0), D.y)
    names = [line.split()[0] for line in str(fit).splitlines()[-4:]]
    assert list(fit.versus_mle().index) == names == ["beta[x]", "beta[age]", "beta[one]", "sigma"]
    ends = fit.plot_versus_mle().axes[1].lines[0].get_xdata()
    np.testing.assert_allclose(ends, fit.summary().iloc[1][["lower", "upper"]])


def test_dollar_signs_stay_text():
    frame = D.assign(site=D.site.replace({"south": "$10_to_$50", "west": "$10-$50"}))
    frame = frame.assign(**{"$_$": D.age.mask(D.index < 5, -999), "$^$": D.y})
    fit = quiet("`$^$` ~ x + site + `$_$`", frame.set_axis([f"${k}_$" for k in D.index]))
    table = pd.DataFrame({"difference": [0, 1], "difference_error": 1}, ["$a_$", "$b$"])
    for figure in (fit.plot(), fit.plot_versus_mle(), fit.plot_bandwidth([1]), plot_compare(table)):
        figure.savefig(io.BytesIO())
        ours = [t for t in figure.findobj(Text) if "$" in t.get_text() and "\\" not in t.get_text()]
        assert ours and not any(text.get_parse_math() for text in ours)
        plt.close(figure)
    assert "site[T.$10_to_$50]" in str(fit) and "$_$" in fit.summary().index
