"""What the opposite decision on a suspect interval would give, from a whole fit under it."""

import warnings
from dataclasses import replace

import numpy as np

from .._base.errors import MMDWarning
from .._fit import pipeline
from .._fit.estimate import Estimate, Fitted
from .._objective.comparison import largest_gaps
from .._objective.context import RunContext
from .._objective.problem import Problem


def opposite(given: Problem, fitted: Fitted, k: int, context: RunContext) -> np.ndarray:
    """The estimates if interval ``k`` alone were decided otherwise. ``given`` has every row."""
    estimate, kept = fitted.estimate, fitted.estimate.leverage_weights.copy()
    kept.flat[estimate.suspect_rows[k]] = estimate.suspects[k].set_aside
    overflowing = fitted.problem.data.dropped & ~kept.any(axis=1)
    problem = given.weighted(given.data.importance * kept).without(overflowing)
    context = context._replace(options=replace(context.options, screening="off"))
    with warnings.catch_warnings(action="ignore", category=MMDWarning):
        return pipeline.fit(problem, context).estimate.values


def scaled_gaps(fitted: Fitted, other: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """In the fit's standard errors. 0 for a group's effect, and where there is no error."""
    space = fitted.problem.space
    counted = ~np.isin(space.layout.sites(), space.program.effects) & (errors > 0)
    return np.abs(other - fitted.estimate.values) / np.where(counted, errors, np.inf)


def remarked(estimate: Estimate) -> list[int]:
    """The intervals that were kept, and that the ``covariates`` check speaks of."""
    (detail,) = (check.detail for check in estimate.checks if check.name == "covariates")
    return [k for k, s in enumerate(estimate.suspects) if not s.set_aside and f"{s} " in detail]


def with_figures(fitted: Fitted, k: int, other: np.ndarray, errors: np.ndarray) -> Estimate:
    """The check's line on that interval gets the estimates without its rows."""
    estimate, space = fitted.estimate, fitted.problem.space
    gaps = scaled_gaps(fitted, other, errors)
    figures = largest_gaps(space.labels(space.layout), estimate.values, other, gaps)

    def completed(line: str) -> str:
        is_its_own = line.startswith(f"{estimate.suspects[k]} ") and figures
        return f"{line} Without them, about {figures}." if is_its_own else line

    checks = tuple(
        check._replace(detail="\n".join(map(completed, check.detail.splitlines())))
        for check in estimate.checks
    )
    return replace(estimate, checks=checks)
