import datetime
import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

from numpyro_mmd._io.outline import HoldsCode, built, outline

DAYS = pd.date_range("2020", periods=3)
FRAME = pd.DataFrame({
    "number": np.float16([1, 2, np.nan]),
    "flag": [True, False, True],
    "nullable": pd.array([1, None, 3], "Int64"),
    "text": ["a", None, "é"],
    "mixed": [1, "b", datetime.date(2020, 1, 1)],
    "factor": pd.Categorical(["b", "a", None], ["b", "a"], ordered=True),
    "bins": pd.cut([1, 2, 3], 2),
    "day": DAYS,
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "month": DAYS.to_period("M"),
    7: DAYS - DAYS[0],
})  # fmt: skip


def round_trip(value):
    arrays = {}
    text = json.dumps(outline(value, "value", arrays))
    assert all(array.dtype.kind in "iuf" for array in arrays.values())
    return built(json.loads(text), arrays)


@pytest.mark.parametrize("index", [None, "text", "zoned", "month", "bins", ["flag", "factor"]])
def test_frames_come_back_whole(index):
    frame = FRAME.set_index(index, drop=False) if index else FRAME
    pd.testing.assert_frame_equal(round_trip(frame), frame, check_freq=False)
    pd.testing.assert_series_equal(round_trip(frame["factor"]), frame["factor"], check_freq=False)


def test_trees_keep_their_types_and_order():
    value = {"z": (np.zeros((0, 2)), [np.int8(3), 2.5]), "a": np.array(["x", "y"]), 1: None}
    assert repr(round_trip(value)) == repr(value)
    frame = pl.DataFrame({"x": [1.0, 2.0], "g": ["a", "b"]})
    assert round_trip(frame).equals(frame)


def test_a_key_keeps_its_generator():
    key, usual = jax.random.key(3, impl="rbg"), jax.random.key(3)
    assert round_trip(key) == key
    unnamed = ["key", {"key_bits_array": ["variable", "words"]}]
    with jax.default_prng_impl("rbg"):
        assert built(unnamed, {"words": np.uint32([0, 3])}) == usual


def test_code_is_neither_written_nor_read():
    with pytest.raises(HoldsCode):
        outline({"f": print}, "value", {})
    with pytest.raises(KeyError):
        built(["print", {}], {})
