"""Patterns among the residuals that a robust fit would otherwise pass over in silence."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special, stats

from ..._base.status import Verdict, failed_if, passed, skipped
from ..._core.program import TINY
from ..._numerics.trimming import HUGE
from ..._objective import likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import (
    DF_PER_OUTLIER,
    FALSE_ALARM,
    FEW_ROWS,
    FEWEST_RESIDUAL_DF,
    HEAP,
    NEARLY_ALL,
    PLAUSIBLE,
    QUIET_MISS,
    UNEQUAL_SPREAD,
)
from ..._stages.start.sample import draw_sample
from ..._stages.state import FitState
from ..estimate import Fitted

#: Rows on which the patterns are looked for.
_ROWS = 2**12
#: A covariate with up to this many values has a subgroup for each. Any other has two outer fifths.
_MOST_LEVELS = 30
#: The most columns of one argument that are looked at: those most correlated with |residual|.
_MOST_COLUMNS = 32
#: A spread cannot be judged from fewer rows.
_FEWEST_ROWS = 8
#: A noisy subgroup has _EACH_TAIL of its rows on each side beyond this many of the others' shortest
#: halves, which is 2.4 standard deviations of a Normal.
_IN_A_TAIL, _EACH_TAIL = 1.8, 0.03
_LEAST_COUNT_SPREAD = 1.5


def _distinct_rows(problem: Problem, t: int) -> np.ndarray:
    sample = draw_sample(problem, _ROWS)
    return np.unique(sample.rows[sample.weights[:, t] > 0])


def _subgroups(
    problem: Problem, rows: np.ndarray, sizes: np.ndarray
) -> Iterator[tuple[str, str, np.ndarray]]:
    """A covariate, what it is in the subgroup, and the subgroup's rows."""
    for name, labels in problem.data.factors.items():
        codes, distinct = pd.factorize(labels[rows])
        if len(distinct) <= _MOST_LEVELS:
            yield from ((name, str(label), codes == k) for k, label in enumerate(distinct))
    for columns in (c for c in problem.data.columns if c.is_covariate):
        values = columns.at(rows)
        centred = values - values.mean(axis=0)
        trends = np.abs(sizes @ centred) / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
        for j in np.argsort(-trends)[:_MOST_COLUMNS]:
            name, x, levels = columns.names[j], values[:, j], np.unique(values[:, j])
            if len(levels) <= _MOST_LEVELS:
                yield from ((name, f"{level:g}", x == level) for level in levels)
            else:
                low, high = np.quantile(x, [0.2, 0.8])
                yield from (
                    (name, f"at most {low:.4g}", x <= low),
                    (name, f"at least {high:.4g}", x >= high),
                )


def _shortest_half(values: np.ndarray) -> float:
    """A spread that a shifted minority does not inflate."""
    ordered, half = np.sort(values), len(values) // 2
    return np.min(ordered[half:] - ordered[: len(values) - half])


def _unequal(problem: Problem, rows: np.ndarray, z: np.ndarray) -> tuple[float, str, str] | None:
    """The subgroup whose spread is most clearly a multiple of the others', by a rank test."""
    ranks, n = stats.rankdata(np.abs(z)) - (len(z) + 1) / 2, len(z)
    groups = [
        g
        for g in _subgroups(problem, rows, ranks)
        if _FEWEST_ROWS <= g[2].sum() <= n - _FEWEST_ROWS
    ]
    limit, found = stats.norm.isf(FALSE_ALARM / max(len(groups), 1)), []
    for name, value, inside in groups:
        errors = ranks[inside].sum() / np.sqrt(inside.sum() * (n - inside.sum()) * (n + 1) / 12)
        if errors > limit:
            # Tied residuals have a shortest half of 0.
            others = max(_shortest_half(z[~inside]), np.median(np.abs(z[~inside])), TINY)
            # Rows that lie far to one side only are shifted, and not noisy.
            beyond = min(np.sum(side * z[inside] > _IN_A_TAIL * others) for side in (1, -1))
            both_sides = beyond >= max(2, _EACH_TAIL * inside.sum())
            ratio = _shortest_half(z[inside]) / others * both_sides
            found += [(errors, ratio, name, value)] * bool(ratio > UNEQUAL_SPREAD)
    return max(found)[1:] if found else None


def equal_spread(state: FitState, fitted: Fitted) -> Verdict:
    """A noisier subgroup passes for outliers, and its coefficients' errors come out too small."""
    problem, scaling, warnings = state.problem, state.scales.scaling, []
    for t, (response, y) in enumerate(zip(problem.program.responses, problem.data.y, strict=True)):
        plain = response.kind in ("continuous", "counts") and not (
            response.censored or state.scales.exact
        )
        if not plain or scaling.scale[t].shape[1] > 1 or len(y) < problem.data.num_rows:
            continue
        rows = _distinct_rows(problem, t)
        # A small count is mostly 0, whatever its spread.
        rows = rows[scaling.scale[t][rows, 0] > _LEAST_COUNT_SPREAD * (response.kind == "counts")]
        z = ((y[rows] - scaling.centre[t][rows]) / scaling.scale[t][rows])[:, 0]
        if state.loss.integrand.routes[t].kind == "fisher" and len(rows):
            # A spike's shape changes with its mean, so only deviance residuals are alike.
            excess = likelihood.by_row(problem, "excess_nll", state.theta[None], rows).excess_nll
            z = np.sign(z) * np.sqrt(np.minimum(excess[0, :, t] - excess[0, :, t].min(), HUGE))
        if len(rows) > 2 * _FEWEST_ROWS and (found := _unequal(problem, rows, z)):
            warnings.append(
                f"'{response.name}' has unequal spread: where {found[1]} is {found[2]}, its "
                f"residuals are {found[0]:.2g} times as large as elsewhere. Many of those rows "
                "pass for outliers. Let the model's scale depend on that covariate."
                + problem.data.remedy("spread", found[1])
            )
    if not warnings and problem.data.censored is not None:
        return skipped("censoring hides the residuals")
    return failed_if(warnings)


def _expected_share(state: FitState, t: int, value: float, rows: np.ndarray) -> float:
    """The mean probability of one count."""
    problem, data = state.problem, state.problem.data
    y = (*data.y[:t], np.broadcast_to(value, data.y[t].shape), *data.y[t + 1 :])
    by_row = likelihood.by_row(
        replace(problem, data=replace(data, y=y)), "value", state.theta[None], rows
    )
    return float(np.mean(np.exp(by_row.log_prob[0, :, t])))


def _keeps_only_zeros(zeros: np.ndarray, flags: np.ndarray) -> bool:
    """Nearly so, and at the cost of most other rows, which are as many as a heap."""
    lost = np.sum(flags & ~zeros)
    many = lost > max(np.sum(~zeros) / 2, HEAP * len(zeros))
    return bool(many and np.sum(zeros & ~flags) > NEARLY_ALL * np.sum(~flags))


def heaps(state: FitState, fitted: Fitted) -> Verdict:
    """A code such as 0 for a missing response can lie too near the bulk to be flagged."""
    problem, warnings = state.problem, []
    for t, (response, y) in enumerate(zip(problem.program.responses, problem.data.y, strict=True)):
        counts = response.kind == "counts" and response.density == "exact"
        if not (counts or response.kind == "continuous" or response.censored) or y.shape[1] > 1:
            continue
        if state.scales.exact or (problem.program is not problem.program.original):
            continue
        n = len(rows := _distinct_rows(problem, t))
        # Many rows may be censored at one time.
        if (sides := problem.data.censored) is not None and not len(
            rows := rows[sides[rows, t] == 0]
        ):
            continue
        values, times = np.unique(y[rows, 0], return_counts=True)
        k = 0 if counts else int(times.argmax())
        heap = rows[y[rows, 0] == values[k]]
        # A rounded response has as many at its next most common value. A floor may have a ceiling.
        others = times[1:-1] if k in (0, len(times) - 1) else np.delete(times, k)
        expected = (
            n * _expected_share(state, t, values[k], rows) if counts else 2 * others.max(initial=1)
        )
        flags = fitted.estimate.flags[t]
        if counts and not response.has_zeros and _keeps_only_zeros(y[rows, 0] == 0, flags[rows]):
            warnings.append(
                f"Most counts of '{response.name}' above 0 are flagged, so the fit describes its "
                "zeros alone. If the others are right, the zeros are extra ones."
                + problem.data.remedy("heap", 0)
            )
        excess = times[k] - flags[heap].sum() - expected
        if excess > HEAP * n and stats.poisson.sf(expected + excess - 1, expected) < FALSE_ALARM:
            warnings.append(
                f"'{response.name}' has a heap at {values[k]:g}: {times[k] / n:.0%} of its "
                "rows, which is more than the model allows. They lie too near the others to be "
                "flagged, and pull the fit. Mask them if that value stands for missing, or else "
                "use a law that allows for it, such as a zero-inflated one or a negative binomial."
                + problem.data.remedy("heap", float(values[k]))
            )
    return failed_if(warnings)


def sample_size(state: FitState, fitted: Fitted) -> Verdict:
    """Among very few rows, some majority lies close to a plane by chance."""
    problem, estimate = state.problem, fitted.estimate
    flagged = sum(
        flags @ problem.data.counts[: len(flags), t] for t, flags in enumerate(estimate.flags)
    )
    count = problem.data.num_observations * np.average(
        problem.measured, weights=problem.data.counts
    )
    freedom = count - flagged - problem.num_coefficients
    enough = freedom >= FEWEST_RESIDUAL_DF and freedom > DF_PER_OUTLIER * flagged
    few = count < FEW_ROWS * problem.num_coefficients
    if not (flagged and few) or enough or estimate.exact or freedom < 0:
        return passed()
    # The chance that some ν + p rows have a scale f times too small is about C(n, k) / f^ν.
    rows = np.arange(problem.data.num_rows)
    excess = likelihood.by_row(problem, "excess_nll", state.theta[None], rows).excess_nll[0]
    flagged_excess = np.concatenate([excess[: len(f), t][f] for t, f in enumerate(estimate.flags)])
    factor = max(np.quantile(flagged_excess, 0.5, method="lower") / PLAUSIBLE, 1) ** 0.5
    if special.binom(count, flagged) * factor**-freedom < QUIET_MISS:
        return passed()
    return Verdict(
        "failed",
        f"Without the {flagged:.0f} that it flags, the fit has only {freedom:.0f} more rows than "
        "coefficients. So few can lie close together by chance, and the errors may be far too "
        "small. Compare the fit with that to all rows.",
    )
