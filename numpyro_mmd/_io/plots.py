"""Diagnostic pictures."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy import stats

from .._base.errors import listing
from .._base.types import Array
from .._core.data import Block
from .._core.program import Laws
from .._fit.estimate import Fitted
from .._jax.keys import seeded_key
from .._rows.laws import Task
from .._stages.screening.axes import Axes as CovariateAxes
from .._stages.screening.covariates import Covariates, covariates_of
from .._stages.screening.report import Suspect

_INLIER, _OUTLIER, _GUIDE = "#3b6ea5", "#d1492e", "0.55"
_MOST_POINTS, _MOST_LABELS, _MOST_PANELS, _REPLICATES = 5000, 12, 12, 100
#: An axis with any |value| > _SYMLOG_TRIGGER is logarithmic outside ±_LINEAR_RANGE.
_SYMLOG_TRIGGER, _LINEAR_RANGE = 15, 5
_MOST_INTERVALS = 20
#: For users' text, in which a dollar sign is a dollar sign.
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_PANELS = "aaabbb;ccddee"
#: The letters of the suspect covariates' panels, three to a line.
_SUSPECT_PANELS = "fghijklmn"


def _simulate(program: Laws, t: int, theta: Array, block: Block) -> Any:
    """The first coordinate of each row's fitted value, spread, observation and replicates."""
    law, y = program.conditionals(theta, block.inputs)[t], block.y[t]
    response = program.responses[t]
    draws = jax.vmap(law.sample)(jax.random.split(seeded_key(0), _REPLICATES))[..., 0]
    centre, spread = (a[:, 0] for a in law.spread(seeded_key(1)))
    if response.kind == "labels" or law.features(y).shape != y.shape:
        centre, spread = draws.mean(axis=0), jnp.maximum(draws.std(axis=0), 0.1)
        if response.nodes:
            points, weights, *_ = law.rule(32)
            centre = jnp.sum(weights * points[..., 0], axis=0)
            spread = jnp.sqrt(jnp.sum(weights * (points[..., 0] - centre) ** 2, axis=0) + 1e-6)
    censored = law.log_likelihood(y)[1] if response.censored else jnp.zeros(len(y), bool)
    return centre, spread, y[:, 0], draws.T, censored


def _scatter(ax: Axes, x: np.ndarray, y: np.ndarray, flags: np.ndarray) -> None:
    size = 18 if len(x) < 300 else 7
    ax.scatter(x[~flags], y[~flags], size, _INLIER, alpha=0.7, linewidths=0, label="kept")
    ax.scatter(x[flags], y[flags], size, _OUTLIER, linewidths=0, label="outlier")


def _compress_tails(ax: Axes, values: np.ndarray) -> None:
    """Keep an extreme residual from flattening all the others."""
    if np.abs(values).max(initial=0) > _SYMLOG_TRIGGER:
        ax.set_yscale("symlog", linthresh=_LINEAR_RANGE, linscale=2)
        ax.set_ylim(min(values.min() * 1.5, -4), max(values.max() * 1.5, 4))


def _distances(covariates: Covariates | None, count: int) -> np.ndarray:
    """Each row's largest robust deviation on any axis."""
    if covariates is None or not covariates.names:
        return np.zeros(count)
    return np.abs(CovariateAxes.of(covariates.values, np.zeros(count))(covariates.values)).max(
        axis=1, initial=0
    )


def _suspect(
    ax: Axes, x: np.ndarray, residuals: np.ndarray, flags: np.ndarray, own: list[Suspect]
) -> None:
    """A solid cut parts rows that were set aside, and a dashed one rows that were kept."""
    _scatter(ax, x, residuals, flags)
    for suspect in own:
        upper = suspect.lower > np.median(x)
        edge, inner = (
            (suspect.lower, x[x < suspect.lower].max())
            if upper
            else (suspect.upper, x[x > suspect.upper].min())
        )
        ax.axvline(
            (edge + inner) / 2,
            color="0.2",
            linewidth=1,
            linestyle="-" if suspect.set_aside else "--",
        )
    aside = sum(suspect.rows for suspect in own if suspect.set_aside)
    state = f"{aside} rows set aside" if aside else "doubtful, and kept"
    ax.set_title(f"{own[0].covariate} ({state})", **_VERBATIM)
    ax.set_xlabel(own[0].covariate, **_VERBATIM)
    ax.set_ylabel("residual / spread")
    _compress_tails(ax, residuals)


def diagnostics(fitted: Fitted, site: str | None, labels: pd.Index | None) -> Figure:
    problem, estimate = fitted.problem, fitted.estimate
    program, data = problem.program, problem.data
    names = [list(response.sites) for response in program.responses]
    matches = [t for t, group in enumerate(names) if site is None or site in group]
    if not matches:
        raise ValueError(f"site must be one of {listing(sum(names, []))}; got {site!r}.")
    t = matches[0]
    index = np.flatnonzero(data.active[:, t])
    if len(index) > _MOST_POINTS:
        index = np.sort(np.random.default_rng(0).choice(index, _MOST_POINTS, replace=False))
    task = Task(_simulate, (t,), _REPLICATES, on_host=False)
    centre, spread, y, draws, censored = problem.laws.collect(task, estimate.theta, index)
    weights, flags = estimate.weights[t][index], estimate.flags[t][index]
    spread = np.maximum(spread, 1e-12 * (np.abs(centre) + 1e-100))
    residuals = np.where(data.inside[index, t], (y - centre) / spread, np.nan)

    covariates = covariates_of(problem, index, t)
    columns = dict(zip(covariates.names, covariates.values.T, strict=True)) if covariates else {}
    suspects = {
        s.covariate: columns[s.covariate] for s in estimate.suspects if s.covariate in columns
    }
    letters = "".join(2 * letter for letter in _SUSPECT_PANELS[: len(suspects)])
    lines = [_PANELS, *(letters[k : k + 6].ljust(6, ".") for k in range(0, len(letters), 6))]
    figure, axes = plt.subplot_mosaic(
        ";".join(lines), figsize=(12, 3.5 * (len(lines) + 1)), layout="constrained"
    )
    trace, by_row, by_fit, quantiles, by_leverage, *by_covariate = axes.values()
    trace.plot(np.arange(1, len(estimate.losses) + 1), estimate.losses, ".-", color=_INLIER)
    state = "converged" if fitted.outcome.converged else "NOT converged"
    trace.set(title=f"Convergence ({state})", xlabel="step", ylabel="loss per row")
    trace.xaxis.set_major_locator(MaxNLocator(integer=True))
    trace.ticklabel_format(axis="y", useOffset=False)

    _scatter(by_row, index, weights, flags)
    worst = np.flatnonzero(flags)
    worst = np.sort(worst[np.argsort(weights[worst], kind="stable")[:_MOST_LABELS]])
    named = labels is not None and len(labels) == len(data.y[t])
    for k, i in enumerate(worst):
        text = str(labels[index[i]] if named and labels is not None else index[i])
        by_row.annotate(
            text, (index[i], weights[i]), xytext=(0, 5 + 9 * (k % 3)),
            textcoords="offset points", ha="center", fontsize=8, color=_OUTLIER, **_VERBATIM,
        )  # fmt: skip
    title = f"Row weights of '{'+'.join(names[t])}' ({estimate.flags[t].sum()} flagged)"
    by_row.set_title(title, **_VERBATIM)
    by_row.set(xlabel="row", ylabel="weight", ylim=(-0.04, 1.04))
    figure.legend(*by_row.get_legend_handles_labels(), loc="outside upper right", ncols=2)

    shown = np.isfinite(residuals)
    by_fit.axhline(0, color=_GUIDE, linewidth=1)
    _scatter(by_fit, centre[shown], residuals[shown], flags[shown])
    by_fit.set(title="Residuals", xlabel="fitted value", ylabel="residual / spread")
    _compress_tails(by_fit, residuals[shown])

    for ax, (name, x) in zip(by_covariate, suspects.items(), strict=False):
        own = [suspect for suspect in estimate.suspects if suspect.covariate == name]
        _suspect(ax, x[shown], residuals[shown], flags[shown], own)

    distances = _distances(covariates, len(index))
    aside = shown & (estimate.leverage_weights[index, t] == 0)
    by_leverage.axhline(0, color=_GUIDE, linewidth=1)
    _scatter(by_leverage, distances[shown], residuals[shown], flags[shown])
    by_leverage.scatter(distances[aside], residuals[aside], 45, "none", edgecolors="0.2", lw=0.5)
    title = f"Leverage ({aside.sum()} circled rows set aside)" if aside.any() else "Leverage"
    by_leverage.set(title=title, xlabel="robust distance of covariates", ylabel="residual / spread")
    if distances.max() > _SYMLOG_TRIGGER:
        by_leverage.set_xscale("symlog", linthresh=_LINEAR_RANGE, linscale=2)
    _compress_tails(by_leverage, residuals[shown])

    # The reference is the model's own residuals on the rows kept, so it suits any family.
    kept = shown & ~flags & ~censored
    simulated = np.sort((draws[kept] - centre[kept, None]) / spread[kept, None], axis=0)
    low, expected, high = np.quantile(simulated, [0.025, 0.5, 0.975], axis=1)
    quantiles.fill_between(expected, low, high, color=_GUIDE, alpha=0.3, linewidth=0)
    quantiles.plot(expected, expected, color=_GUIDE, linewidth=1)
    _scatter(quantiles, expected, np.sort(residuals[kept]), np.zeros(kept.sum(), bool))
    note = ", ignoring censoring" if censored.any() else ""
    title = f"Quantiles of the rows kept (95% band{note})"
    quantiles.set(title=title, xlabel="under the model", ylabel="observed")
    return figure


class Candidate(NamedTuple):
    """A fit whose bandwidth was multiplied by a factor."""

    factor: float
    table: pd.DataFrame
    contamination: float
    converged: bool


def bandwidth_path(candidates: list[Candidate]) -> Figure:
    factors, tables, contaminations, converged = zip(*candidates, strict=True)
    labels = tables[0].index[: _MOST_PANELS - 1]
    columns = min(len(labels) + 1, 4)
    shape = math.ceil((len(labels) + 1) / columns), columns
    figure, axes = plt.subplots(
        *shape, figsize=(3 * columns, 2.5 * shape[0] + 0.3), layout="constrained", squeeze=False
    )
    failed = ~np.array(converged)
    for ax, label in zip(axes.ravel(), [*labels, None], strict=False):
        if label is None:
            values = np.array(contaminations)
        else:
            values, _, lower, upper = np.transpose([table.loc[label] for table in tables])
            ax.fill_between(factors, lower, upper, color=_INLIER, alpha=0.2, linewidth=0)
        ax.plot(factors, values, ".-", color=_INLIER)
        ax.plot(np.array(factors)[failed], values[failed], "x", color=_OUTLIER)
        ax.axvline(1, color=_GUIDE, linewidth=1, linestyle=":")
        ax.set_title(label or "contamination", **_VERBATIM)
        ax.set_xscale("log")
        ax.set_xticks(factors, [f"{factor:g}" for factor in factors])
        ax.xaxis.set_minor_locator(NullLocator())
    for ax in axes.ravel()[len(labels) + 1 :]:
        ax.remove()
    figure.supxlabel("bandwidth, relative to the fit's (bands: 95% intervals)", fontsize="medium")
    return figure


def comparison(table: pd.DataFrame) -> Figure:
    figure, ax = plt.subplots(figsize=(6, 1.2 + 0.4 * len(table)), layout="constrained")
    places = np.arange(len(table))
    ax.axvline(0, color=_GUIDE, linewidth=1, linestyle=":")
    ax.errorbar(-table.difference, places, xerr=2 * table.difference_error, fmt="o", color=_INLIER)
    ax.set_yticks(places, [str(name) for name in table.index], **_VERBATIM)
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="score less the best, ± 2 paired errors")
    return figure


def two_fits(table: pd.DataFrame) -> Figure:
    """Each parameter has an axis of its own, since their units differ."""
    largest = np.argsort(-np.nan_to_num(np.abs(table["shift"].to_numpy())), kind="stable")
    table = table.iloc[np.sort(largest[:_MOST_INTERVALS])]
    figure, axes = plt.subplots(
        len(table), figsize=(6.4, 0.7 + 0.55 * len(table)), layout="constrained", squeeze=False
    )
    for ax, (name, line) in zip(axes[:, 0], table.iterrows(), strict=True):
        reach = stats.norm.ppf(0.975) * line.mle_error
        for height, colour, label, centre, ends in (
            (1, _INLIER, "robust", line.robust, (line.lower, line.upper)),
            (-1, _OUTLIER, "maximum likelihood", line.mle, (line.mle - reach, line.mle + reach)),
        ):
            ax.plot(ends, (height, height), color=colour)
            ax.plot(centre, height, "o", color=colour, markersize=4, label=label)
        ax.set_yticks([0], [str(name)], **_VERBATIM)
        ax.set_ylim(-2.5, 2.5)
        ax.tick_params(left=False, labelsize="small")
        ax.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure
