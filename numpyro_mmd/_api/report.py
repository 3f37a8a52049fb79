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
from .._objective.context import job_of
from .._record import Study
from . import formulas

#: The most parameters in a print-out.
_PRINTED_ROWS = 40
_HEADINGS = {"lower": "2.5%", "upper": "97.5%", "statistic": "z", "pvalue": "p"}


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1; got {prob}.")


def route_of(study: Study) -> str | dict[str, str]:
    integrand = study.fitted.target.loss.integrand
    routes = zip(integrand.program.responses, integrand.routes, strict=True)
    found = {response.name: route.name for response, route in routes}
    return found if len(set(found.values())) > 1 else found.popitem()[1]


def by_name(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """From a line for each entry of the parameters to the lines that the user knows."""
    space = study.fitted.problem.space
    table = table.set_axis(space.layout.labels())
    return table.loc[list(space.aliases)].rename(index=space.aliases) if space.aliases else table


def _tests(study: Study, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """For a scale or a group's effect, 0 is no hypothesis."""
    space, errors = study.fitted.problem.space, table.std_error.to_numpy()
    pooled = space.program.effects if study.estimate.levels else ()
    shown = ~np.isin(space.layout.sites(), [*space.program.bounded, *pooled]) & (errors > 0)
    z = table.estimate.to_numpy() / np.where(shown, errors, np.nan)
    return {"statistic": z, "pvalue": 2 * stats.t.sf(np.abs(z), study.approximation.freedoms)}


def summary(
    study: Study, prob: float, labels: Mapping[str, Any] | None = None, *, tests: bool = False
) -> pd.DataFrame:
    """A deterministic site that is labelled is added at the end."""
    check_prob(prob)
    if not isinstance(labels, Mapping | None):
        raise ValueError('labels must be a dict by site, such as {"beta": X.columns}.')
    with precise():
        problem, approximation = study.fitted.problem, study.approximation
        values = params = problem.space.layout.unravel(study.estimate.values)
        columns = {"estimate": study.estimate.values, "std_error": approximation.errors()}
        table = pd.DataFrame(columns)
        table["lower"], table["upper"] = approximation.intervals(prob)
        table = table.assign(**_tests(study, table)) if tests else table
    if not labels:
        return by_name(study, table)
    if derived := [site for site in labels or () if site not in params]:
        with study.live():
            found = draws.sites(problem.program, problem.data.inputs, study.estimate.theta[None])
            found = jax.tree.map(itemgetter(0), found)
            names.checked(labels or {}, found)
            values = params | {site: found[site] for site in derived}
            linearise = partial(effects.linearise, problem=problem, approximation=approximation)
            more = [effects.table(linearise(itemgetter(s)), prob, tests=tests) for s in derived]
        table = pd.concat([table, *more])
    return table.set_axis(names.labelled(values, names.checked(labels or {}, values)))


def versus_mle(study: Study) -> pd.DataFrame:
    """With both fits' standard errors."""
    with study.live(), job_of(study.options, study.estimate.seed) as job:
        found = ordinary_fit(study.as_given(), study.estimate, study.clusters, job)
        robust, errors = study.estimate.values, study.approximation.errors()
    shift = (robust - found.values) / np.where(errors > 0, errors, np.nan)
    columns = {"robust": robust, "mle": found.values, "shift": shift}
    return by_name(
        study, pd.DataFrame(columns | {"robust_error": errors, "mle_error": found.errors})
    )


def is_an_effect(study: Study) -> np.ndarray:
    """For each line of the summary."""
    space = study.fitted.problem.space
    found = np.isin(space.layout.sites(), space.program.effects if study.estimate.levels else ())
    return by_name(study, pd.DataFrame(found))[0].to_numpy()


def _header(study: Study) -> list[str]:
    data, flags = study.fitted.problem.data, study.estimate.flags
    state = "converged" if study.fitted.outcome.converged else "NOT CONVERGED"
    flagged = sum(int(column.sum()) for column in flags)
    lines = [
        *(formulas.description(study.design, study.estimate.suspects) if study.design else ()),
        f"MMD fit ({study.options.estimator}, {route_of(study)} gradient): {state}",
        f"{np.count_nonzero(data.active)} rows, contamination {study.contamination:.3f}, "
        f"{flagged} flagged",
    ]
    if flagged and (index := study.row_index) is not None:
        rows = np.any([f.reshape(len(index), -1).any(axis=1) for f in flags], axis=0)
        lines[-1] += f": {listing(index[rows])}"
    levels = study.estimate.levels
    known = {groups.site: groups.names for groups in (study.design.groups if study.design else ())}
    for site, outlying in levels.outlying.items() if levels else ():
        if outlying.any():
            which = (
                known[site][outlying.reshape(len(known[site]), -1).any(axis=1)]
                if known
                else np.flatnonzero(outlying)
            )
            lines.append(f"outlying groups of {site}: {listing(which)}")
    if reasons := study.estimate.reasons:
        lines.append(f"adaptive: {'; '.join(reasons)}")
    if decayed := study.fitted.problem.space.program.decayed:
        lines.append(f"the weights of {listing(sorted(decayed))} have a weak Cauchy prior")
    if study.estimate.suspects:
        lines += next(
            c.detail for c in study.estimate.checks if c.name == "covariates"
        ).splitlines()
    skips: dict[str, list[str]] = {}
    for check in study.estimate.checks:
        if check.status == "skipped":
            skips.setdefault(check.detail, []).append(check.name)
    lines += [f"not checked: {', '.join(names)} ({why})" for why, names in skips.items()]
    if failed := [check.name for check in study.estimate.checks if check.status == "failed"]:
        lines.append(f"failed checks: {', '.join(failed)}; see fit.checks")
    design = ["survey weights"] * (data.survey is not None)
    design += [f"{' × '.join(str(c.max() + 1) for c in study.ways)} clusters"] * bool(study.ways)
    return lines + [f"errors allow for {' and '.join(design)}"] * bool(design)


def print_out(study: Study) -> str:
    with precise():
        if study.errors_are_ready:
            table = summary(study, 0.95, tests=True).rename(columns=_HEADINGS)
            for name, style in (("z", ".2f"), ("p", ".2g")):
                if (values := table.pop(name)).notna().any():
                    table[name] = ["" if np.isnan(v) else f"{v:{style}}" for v in values]
        else:
            table = by_name(study, pd.DataFrame({"estimate": study.estimate.values}))
        if study.design:
            table = table[~is_an_effect(study)]
        else:
            table = table.set_axis(names.labelled(study.params, study.names))
    text = table.to_string(float_format="{:.4g}".format, max_rows=_PRINTED_ROWS)
    return "\n".join([*_header(study), "", *map(str.rstrip, text.splitlines())])
