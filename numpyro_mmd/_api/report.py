"""A fit's table of estimates, and its print-out."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import stats

from .._analysis import effects, names
from .._analysis.mle import ordinary_fit
from .._base.errors import listing
from .._inference import draws
from .._jax.precision import precise
from .._objective.context import run_context
from .._record import FitRecord
from . import formulas

#: The most parameters in a print-out.
_PRINTED_ROWS = 40
_HEADINGS = {"lower": "2.5%", "upper": "97.5%", "statistic": "z", "pvalue": "p"}


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1; got {prob}.")


def route_of(record: FitRecord) -> str | dict[str, str]:
    integrand = record.fitted.objective.loss.integrand
    routes = zip(integrand.program.responses, integrand.routes, strict=True)
    found = {response.name: route.name for response, route in routes}
    return found if len(set(found.values())) > 1 else found.popitem()[1]


def by_name(record: FitRecord, table: pd.DataFrame) -> pd.DataFrame:
    """From a line for each entry of the parameters to the lines that the user knows."""
    space = record.fitted.problem.space
    table = table.set_axis(space.layout.labels())
    return table.loc[list(space.aliases)].rename(index=space.aliases) if space.aliases else table


def _as_printed(record: FitRecord, table: pd.DataFrame) -> pd.DataFrame:
    """A model's coefficients take the names of the columns that they multiply."""
    with precise():
        return (
            table if record.design else table.set_axis(names.labelled(record.params, record.names))
        )


def _tests(record: FitRecord, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """For a scale or a group's effect, 0 is no hypothesis."""
    space, errors = record.fitted.problem.space, table.std_error.to_numpy()
    pooled = space.program.effects if record.estimate.random_effects else ()
    scales = space.program.bounded - set(record.design.parts if record.design else ())
    shown = ~np.isin(space.layout.sites(), [*scales, *pooled]) & (errors > 0)
    z = table.estimate.to_numpy() / np.where(shown, errors, np.nan)
    return {"statistic": z, "pvalue": 2 * stats.t.sf(np.abs(z), record.approximation.freedoms)}


def summary(
    record: FitRecord, prob: float, labels: Mapping[str, Any] | None = None, *, tests: bool = False
) -> pd.DataFrame:
    """A deterministic site that is labelled is added at the end."""
    check_prob(prob)
    if not isinstance(labels, Mapping | None):
        raise ValueError('labels must be a dict by site, such as {"beta": X.columns}.')
    with precise():
        problem, approximation = record.fitted.problem, record.approximation
        values = params = problem.space.layout.unravel(record.estimate.values)
        columns = {"estimate": record.reported, "std_error": approximation.errors()}
        table = pd.DataFrame(columns)
        table["lower"], table["upper"] = approximation.intervals(prob)
        table = table.assign(**_tests(record, table)) if tests else table
    if not labels:
        return by_name(record, table)
    if derived := [site for site in labels or () if site not in params]:
        with record.live():
            found = draws.sites(problem.program, problem.data.inputs, record.estimate.theta[None])
            found = jax.tree.map(itemgetter(0), found)
            names.checked(labels or {}, found)
            values = params | {site: found[site] for site in derived}
            linearise = partial(effects.linearise, problem=problem, approximation=approximation)
            more = [effects.table(linearise(itemgetter(s)), prob, tests=tests) for s in derived]
        table = pd.concat([table, *more])
    return table.set_axis(names.labelled(values, names.checked(labels or {}, values)))


def versus_mle(record: FitRecord) -> pd.DataFrame:
    """With both fits' standard errors."""
    with record.live(), run_context(record.options, record.estimate.seed) as context:
        found = ordinary_fit(record.as_given(), record.estimate, record.clusters, context)
        robust, errors = record.reported, record.approximation.errors()
    shift = (robust - found.values) / np.where(errors > 0, errors, np.nan)
    columns = {"robust": robust, "mle": found.values, "shift": shift}
    table = pd.DataFrame(columns | {"robust_error": errors, "mle_error": found.errors})
    return _as_printed(record, by_name(record, table))


def is_an_effect(record: FitRecord) -> np.ndarray:
    """For each line of the summary."""
    space = record.fitted.problem.space
    found = np.isin(
        space.layout.sites(), space.program.effects if record.estimate.random_effects else ()
    )
    return by_name(record, pd.DataFrame(found))[0].to_numpy()


def _header(record: FitRecord) -> list[str]:
    data, flags = record.fitted.problem.data, record.estimate.flags
    state = "converged" if record.fitted.outcome.converged else "NOT CONVERGED"
    flagged = sum(int(column.sum()) for column in flags)
    lines = [
        *(formulas.description(record.design, record.estimate.suspects) if record.design else ()),
        f"MMD fit ({record.options.estimator}, {route_of(record)} gradient): {state}",
        f"{np.count_nonzero(data.active)} rows, contamination {record.contamination:.3f}, "
        f"{flagged} flagged",
    ]
    if flagged and (index := record.row_index) is not None:
        rows = np.any([f.reshape(len(index), -1).any(axis=1) for f in flags], axis=0)
        lines[-1] += f": {listing(index[rows])}"
    random_effects = record.estimate.random_effects
    known = {
        groups.site: groups.names for groups in (record.design.groups if record.design else ())
    }
    for site, outlying in random_effects.outlying.items() if random_effects else ():
        if outlying.any():
            which = (
                known[site][outlying.reshape(len(known[site]), -1).any(axis=1)]
                if known
                else np.flatnonzero(outlying)
            )
            lines.append(f"outlying groups of {site}: {listing(which)}")
    if reasons := record.estimate.reasons:
        lines.append(f"adaptive: {'; '.join(reasons)}")
    if decayed := record.fitted.problem.space.program.decayed:
        lines.append(f"the weights of {listing(sorted(decayed))} have a weak Cauchy prior")
    if record.estimate.suspects:
        lines += next(
            c.detail for c in record.estimate.checks if c.name == "covariates"
        ).splitlines()
    skips: dict[str, list[str]] = {}
    for check in record.estimate.checks:
        if check.status == "skipped":
            skips.setdefault(check.detail, []).append(check.name)
    lines += [f"not checked: {', '.join(names)} ({why})" for why, names in skips.items()]
    if failed := [check.name for check in record.estimate.checks if check.status == "failed"]:
        lines.append(f"failed checks: {', '.join(failed)}; see fit.checks")
    design = ["survey weights"] * (data.survey is not None)
    design += [f"{' × '.join(str(c.max() + 1) for c in record.ways)} clusters"] * bool(record.ways)
    return lines + [f"errors allow for {' and '.join(design)}"] * bool(design)


def print_out(record: FitRecord) -> str:
    with precise():
        if record.errors_are_ready:
            table = summary(record, 0.95, tests=True).rename(columns=_HEADINGS)
            if record.estimate.random_effects and np.isfinite(record.approximation.freedoms).any():
                table = table.rename(columns={"z": "t"})
            for name, style in zip(table.columns[-2:], (".2f", ".2g"), strict=True):
                if (values := table.pop(name)).notna().any():
                    table[name] = ["" if np.isnan(v) else f"{v:{style}}" for v in values]
        else:
            table = by_name(record, pd.DataFrame({"estimate": record.reported}))
        table = table[~is_an_effect(record)] if record.design else _as_printed(record, table)
    text = table.to_string(float_format="{:.4g}".format, max_rows=_PRINTED_ROWS)
    return "\n".join([*_header(record), "", *map(str.rstrip, text.splitlines())])
