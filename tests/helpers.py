import warnings

import jax
import numpy as np
import pytest

from benchmarks.common import Z
from numpyro_mmd import MMD, MMDWarning

KEY = jax.random.key(0)


def fit(model, *args, key=KEY, **options):
    return MMD(model, progress_bar=False, **options).run(key, *args)


def assert_recovers(result, **truth):
    assert result.converged
    for name, value in truth.items():
        errors = (result.params[name] - value) / result.std_errors[name]
        assert np.all(np.abs(errors) < Z), (name, result.params[name], result.std_errors[name])


def assert_same(first, second, within=0.02):
    """Two fits agree to a fraction of a standard error."""
    for name, value in first.params.items():
        assert np.all(np.abs(value - second.params[name]) <= within * first.std_errors[name]), name


def line(n=200, share=0.1, seed=0):
    """y = 1 + 2x with noise of sd 0.5, and gross errors in the first rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    y = 1 + 2 * x + 0.5 * rng.normal(size=n)
    y[: round(share * n)] += 30
    return x, y


def with_intercept(x):
    return np.column_stack([np.ones(len(x)), x])


def fit_and_warnings(*args, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fit(*args, **options)
    return result, [str(w.message) for w in caught if w.category is MMDWarning]


#: For a test in which more than a tenth of the rows have wrong covariates.
many_set_aside = pytest.mark.filterwarnings("ignore:(?s).*of the rows were set aside")
#: For a test that fits a wrong model on purpose.
misfit = pytest.mark.filterwarnings("ignore:(?s).*(has a heap at|allow two fits)")
