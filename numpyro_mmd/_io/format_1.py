"""Files of format 1, read as the contents of format 2.

Format 1 is frozen, and so is this module: it reads that format's records as dictionaries, and
imports nothing of the engine.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from .outline import BUILDERS, Contents, built

GROUP = "mmd_fit"

_RECORDS = (
    *("Estimate", "Settings", "Outcome", "Sums", "Frame", "Route", "Sandwich", "Bread"),
    *("Scoring", "Metric", "Levels", "Slopes", "Root", "Table", "Rows"),
)
_BUILDERS = BUILDERS | dict.fromkeys(_RECORDS, dict) | {"status": lambda name: name.lower()}

#: By group, each name of format 2 and where format 1 kept it.
_PLACES = {
    "params": {
        "estimate": "estimate.values",
        "unconstrained": "estimate.theta",
        "collapsed": "estimate.collapsed",
        "held": "settings.held",
    },
    "covariance": {
        "root": "estimate.sandwich.root",
        "at_bound": "estimate.sandwich.edge",
        "undetermined": "estimate.sandwich.flat",
        "saddle": "estimate.sandwich.saddle",
        "learning_rates": "estimate.sandwich.rates",
        "basis": "estimate.sandwich.metric.basis",
        "outside_basis": "estimate.sandwich.metric.undetermined",
        "inverse_hessian": "estimate.sandwich.inverse",
        "sensitivity": "estimate.sandwich.bread.gain",
        "residual_df_share": "estimate.sandwich.bread.freedom",
        "prior_information": "estimate.sandwich.bread.prior",
        "score_map": "estimate.sandwich.bread.profile",
        "score_point": "estimate.sandwich.bread.scoring.theta",
        "score_inlier_shares": "estimate.sandwich.bread.scoring.c",
        "score_directions": "estimate.sandwich.bread.scoring.directions",
        "score_seeds": "estimate.sandwich.bread.scoring.seeds",
        "fixed_root": "estimate.levels.spread",
        "fixed_sensitivity": "estimate.levels.gain",
        "multilevel_at_bound": "estimate.levels.edge",
        "multilevel_undetermined": "estimate.levels.flat",
        "multilevel_saddle": "estimate.levels.saddle",
    },
    "rows": {
        "weights": "estimate.weights",
        "outliers": "estimate.flags",
        "leverage_weights": "estimate.leverage_weights",
        "loss_weights": "settings.importance",
        "dropped": "settings.dropped",
        "clusters": "clusters",
        "likelihood_weights": "estimate.levels.rows",
        "independent_sets": "estimate.levels.clusters",
    },
    "objective": {
        "integration": "settings.routes",
        "centres": "settings.frame.centre",
        "bandwidths": "settings.frame.scale",
        "class_gains": "settings.frame.gains",
        "inlier_shares": "settings.inlier_shares",
        "learning_rates": "settings.rates",
        "model_model": "estimate.sums.a",
        "model_data": "estimate.sums.b",
        "data_data": "estimate.sums.constant",
        "losses": "estimate.losses",
        "reasons": "estimate.reasons",
        "seed": "estimate.seed",
    },
    "checks": {
        "convergence": "estimate.outcome.status",
        "convergence_detail": "estimate.outcome.detail",
        "exact_fit": "estimate.exact",
    },
    "effects": {
        "standardised": "estimate.levels.theta",
        "effect_entries": "estimate.levels.effects",
        "fixed_entries": "estimate.levels.fixed",
        "num_scales": "estimate.levels.num_scales",
        "posterior_sd_ratio": "estimate.levels.looseness",
        "slopes": "estimate.levels.slopes.linear",
        "log_slopes": "estimate.levels.slopes.shrinking",
        "root_upper": "estimate.levels.root.upper",
        "root_coupling": "estimate.levels.root.coupling",
        "eliminated_first": "estimate.levels.root.first",
        "block_positions": "estimate.levels.root.places",
        "precisions": "estimate.levels.precisions",
        "outlying": "estimate.levels.outlying",
        "sampler_start": "estimate.levels.interior",
    },
    "simulator": {
        "centres": "estimate.table.rows.centre",
        "spreads": "estimate.table.rows.spread",
        "bandwidths": "estimate.table.rows.bandwidth",
        "mean_features": "estimate.table.rows.mean",
        "feature_slopes": "estimate.table.rows.slopes",
        "location_slopes": "estimate.table.rows.location",
        "log_scale_slopes": "estimate.table.rows.stretch",
        "point": "estimate.table.anchor",
        "steps": "estimate.table.steps",
        "atom": "estimate.table.atom",
        "warp": "estimate.table.warp",
        "draw": "estimate.table.witness",
    },
}

_NO_STANDARD_ERROR = {
    "saddle": "The loss curves downwards along some parameters, so this is not a minimum.",
    "flat": "The data do not determine some parameters, whose estimates are arbitrary.",
    "edge": "An estimate lies at the boundary of its range, so it has no standard error.",
}


def _at(record: Any, place: str) -> Any:
    for field in place.split("."):
        record = None if record is None else record[field]
    return record


def _warnings(estimate: dict[str, Any]) -> list[str]:
    """Format 1 kept the text of some warnings and the flags behind others, but no passed check."""
    found = []
    if (status := estimate["outcome"]["status"]) != "converged":
        found.append(f"The fit did not converge ({status.replace('_', ' ')}).")
    if estimate["exact"]:
        found.append("Most rows lie exactly on the fit, so the scale has fallen to 0.")
    if estimate["collapsed"].any():
        found.append("A hierarchical scale collapsed to 0, and is held at a rough estimate.")
    if shape := estimate["sandwich"] or estimate["levels"]:
        found += [text for flags, text in _NO_STANDARD_ERROR.items() if shape[flags].any()]
    return [*found, *estimate["doubts"]]


def contents(arrays: Mapping[str, np.ndarray]) -> Contents:
    """From the variables of the file's `GROUP`."""
    whole = json.loads(arrays["outline"].tobytes())
    options, data, results = (
        {name: built(node, arrays, _BUILDERS) for name, node in whole[part].items()}
        for part in ("options", "arguments", "results")
    )
    found: Contents = {"options": options, "data": data}
    for group, places in _PLACES.items():
        entries = {name: _at(results, place) for name, place in places.items()}
        found[group] = {name: value for name, value in entries.items() if value is not None}
    found["checks"]["results"] = [
        {"name": "warnings_when_fitted", "status": "failed", "detail": " ".join(warnings)}
    ] if (warnings := _warnings(results["estimate"])) else []  # fmt: skip
    found["model"] = {
        "num_positional": whole["num_positional"],
        "sites": results["identity"]["names"],
        "log_prior": -float(results["identity"]["numbers"][-1]),
    }
    if table := results["estimate"]["table"]:
        found["model"] |= {"draws": [table["witness"]], "draw_point": table["anchor"]}
    return found
