"""Small problems. Those of one model share their compiled code."""

import numpy as np

from numpyro_mmd import MMD
from numpyro_mmd._model.source import Source
from numpyro_mmd._objective.algebra import make_problem
from numpyro_mmd._objective.context import RunContext, progress

#: ``theta`` of the linear model: two coefficients, and the log of the noise's scale.
TRUTH = np.array([1.0, 2.0, np.log(0.5)])


def problem_of(model, *args):
    return make_problem(*Source(model).bind((args, {})))


def context_with(**options):
    options = MMD(lambda: None, progress_bar=False, **options)._options
    return RunContext(options, 0, progress(options))


def line(n=200, spoilt=0):
    """The first rows are bad leverage points."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=n)]
    y = X @ TRUTH[:2] + 0.5 * rng.normal(size=n)
    X[:spoilt, 1], y[:spoilt] = rng.normal(8, 0.5, spoilt), rng.normal(-10, 0.5, spoilt)
    return X, y


def least_squares(X, y):
    """The linear model's maximum likelihood ``theta``, and its standard errors."""
    beta = np.linalg.lstsq(X, y)[0]
    sigma = np.std(y - X @ beta)
    errors = sigma * np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    return np.append(beta, np.log(sigma)), np.append(errors, (2 * len(y)) ** -0.5)


def errors_from(theta, X, y):
    """The largest difference from least squares, in its standard errors."""
    best, errors = least_squares(X, y)
    return np.max(np.abs(theta - best[: len(theta)]) / errors[: len(theta)])
