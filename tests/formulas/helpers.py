import numpy as np
import pandas as pd

from numpyro_mmd import regress
from numpyro_mmd._model.formula.design import Design
from numpyro_mmd._model.formula.families import FAMILIES
from numpyro_mmd._model.formula.parsing import parsed


def people(n=200, seed=0):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(
        {
            "x": rng.uniform(0, 4, n),
            "age": rng.uniform(20, 70, n),
            "year": rng.choice([2001, 2002, 2003], n),
            "site": rng.choice(["north", "south", "west"], n),
            "a": rng.random(n) < 0.5,
            "b": rng.random(n) < 0.5,
            "school": np.arange(n) % 20 + 1,
            "day": pd.date_range("2020-01-01", periods=n),
        }
    )
    eta = 1 + d.x + 0.03 * d.age + 0.5 * (d.year - 2001) + (d.site == "west") + d.a + 1 * d.b
    return d.assign(y=rng.normal(eta, 0.5), nested=rng.normal(eta + 2 * np.sin(d.school), 0.5))


def design(formula, frame, family="normal", weights=None, **scope):
    """What `regress` would fit, without the fit."""
    read = parsed(formula, family, list(frame), [weights], scope)
    return Design.of_frame(read, frame, family, FAMILIES[family].links[0], weights, None)


def columns(formula, frame, **scope):
    """The design matrix, less its intercept."""
    return design(formula, frame, **scope).fixed.matrix[:, 1:]


def assert_same_fit(first, second, within=1e-6):
    """In standard errors, for the parameters that are no group's effects."""
    count = len(second.params["beta"])
    a, b = (fit.summary()[:count] for fit in (first, second))
    assert np.abs((a.estimate.to_numpy() - b.estimate) / b.std_error).max() < within
    np.testing.assert_allclose(a.std_error, b.std_error, rtol=within)


def quiet(*args, **options):
    return regress(*args, progress_bar=False, **options)
