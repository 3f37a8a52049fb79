"""Generated frames and formulas."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from numpyro_mmd import MMDWarning
from tests.formulas.helpers import design, quiet

#: For each column, the forms in which users hold the same values.
FORMS = {
    "x": [float, "Float64", object, lambda c: c.map(Decimal)],
    "n": [np.int64, np.int32, "Int64", float, object],
    "big": [np.int64, np.uint64, "Int64", float],
    "a": [bool, "boolean", object],
    "b": [bool, "boolean", int],
    "f": [object, "string", "category", lambda c: c + " "],
    "year": ["category", str],
    "g": [int, float, str, "category"],
    "day": ["datetime64[ns]", "datetime64[s]", lambda c: c.dt.date],
}
#: New rows may come in these too, since the fit says what they mean.
MORE = {
    "x": [lambda c: c.map(repr)],
    "n": [str, "category"],
    "a": [int, float, str],
    "year": [int, float],
    "day": [str],
}


def dummies(column):
    return np.column_stack([column == level for level in np.unique(column)[1:]])


#: Terms, with their columns from a frame of floats.
BY_HAND = {
    "x": lambda d: d.x,
    "np.log(x)": lambda d: np.log(d.x),
    "I(x - x.min())": lambda d: d.x - d.x.min(),
    "I(x > x.median())": lambda d: d.x > np.median(d.x),
    "scale(n)": lambda d: (d.n - d.n.mean()) / np.std(d.n, ddof=1),
    "I(n**2 - n)": lambda d: d.n * (d.n - 1),
    "I(big**2 / 1e24)": lambda d: (d.big / 1e12) ** 2,
    "big:I(big // 7)": lambda d: d.big * np.floor(d.big / 7),
    "I(a + b)": lambda d: d.a + d.b,
    "I((x > 1) - a)": lambda d: (d.x > 1) - d.a,
    "C(a)": lambda d: d.a,
    "f": lambda d: dummies(d.f),
    "I(f == 'v'):n": lambda d: (d.f == "v") * d.n,
    "year": lambda d: dummies(d.year),
    "C(n % 3)": lambda d: dummies(d.n % 3),
    "I((day - day.min()).dt.days)": lambda d: np.arange(len(d)),
    "x.cumsum()": lambda d: np.cumsum(d.x),
    "n.rank()": lambda d: [np.sum(d.n < v) + (np.sum(d.n == v) + 1) / 2 for v in d.n],
    "x.shift(1, fill_value=0)": lambda d: np.r_[0, d.x[:-1]],
}
POOLED = {"x.cumsum()", "n.rank()", "x.shift(1, fill_value=0)"}
RESPONSES = {
    "y": lambda d: d.y,
    "y - x": lambda d: d.y - d.x,
    "y / (1 + n) * 100": lambda d: 100 * d.y / (1 + d.n),
    "y + a + b": lambda d: d.y + d.a + d.b,
    "a + b - y^2": lambda d: d.a + d.b - d.y**2,
    "np.log(big * big) + y": lambda d: 2 * np.log(d.big) + d.y,
}
SEEDS = st.integers(0, 2**32 - 1)


def frame_of(rng):
    count = rng.integers(60, 120)
    return pd.DataFrame(
        {
            "y": rng.normal(size=count),
            "x": rng.uniform(0.1, 3, count),
            "n": rng.integers(0, 30, count),
            "big": rng.integers(10**11, 10**12, count),
            "a": rng.random(count) < 0.5,
            "b": rng.random(count) < 0.5,
            "f": rng.choice(list("uvw"), count),
            "year": rng.choice([1999, 2004, 2011], count),
            "g": rng.integers(1, 9, count),
            "day": pd.date_range("2021-03-01", periods=count),
        },
        rng.permutation(count) + 100,
    )


def disguised(frame, rng, more=None):
    """The same values, in other types and with the columns in another order."""
    frame = frame.copy()
    for name, forms in FORMS.items():
        forms = forms + (more or {}).get(name, [])
        form = forms[rng.integers(len(forms))]
        is_type = isinstance(form, str | type)
        frame[name] = frame[name].astype(form) if is_type else form(frame[name])
    return frame[rng.permutation(frame.columns)]


def some(terms):
    return st.lists(st.sampled_from(terms), min_size=1, max_size=4, unique=True)


@settings(max_examples=300)
@given(SEEDS, st.sampled_from(list(RESPONSES)), some(list(BY_HAND)))
def test_matrices_and_responses_are_those_built_by_hand(seed, response, terms):
    frame = frame_of(rng := np.random.default_rng(seed))
    found = design(f"{response} ~ {' + '.join(terms)}", disguised(frame, rng)).arguments
    floats = frame.astype(dict.fromkeys(["n", "big", "a", "b"], float))
    blocks = [BY_HAND[term](floats) for term in sorted(terms, key=lambda term: ":" in term)]
    by_hand = np.column_stack([np.ones(len(frame)), *blocks])
    np.testing.assert_allclose(found["X"], by_hand, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(found["y"], RESPONSES[response](floats), rtol=1e-10)


@settings(max_examples=120)
@given(SEEDS, some([*BY_HAND, "bs(x, df=4)", "poly(n, 2)", "center(x):f", "(1 | g)"]))
def test_any_of_the_fitted_rows_get_their_fitted_values(seed, terms):
    frame = frame_of(rng := np.random.default_rng(seed))
    frame["y"] += frame.x + frame.n / 10 + np.sin(frame.g)
    with warnings.catch_warnings(action="ignore", category=MMDWarning):  # Terms may be collinear.
        fit = quiet(f"y ~ {' + '.join(terms)}", disguised(frame, rng), adaptive=False)
    for size in (1, 3, len(frame)):
        rows = frame.iloc[rng.permutation(len(frame))[:size]]
        in_polars = pl.DataFrame({name: column.tolist() for name, column in rows.items()})
        for new in (disguised(rows, rng, MORE), in_polars):
            try:
                found = fit.expected(new)
            except ValueError as error:
                assert POOLED.intersection(terms) and "from all rows together" in str(error)
            else:
                np.testing.assert_allclose(found, fit.fitted[rows.index], rtol=1e-8, atol=1e-8)
