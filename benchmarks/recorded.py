"""A default fit of every kind of model against its record, which release 453f1b2 made.

    python -m benchmarks.recorded [name ...]     # the largest gaps
    python -m benchmarks.recorded --record       # rewrite recorded_fits.json

A fit holds if its estimates move by under 0.1 standard errors, and its errors by under 3%. Where
the loss is simulated, the record also has the spread of both over keys: their Monte Carlo error.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import common, kinds

RECORD = Path(__file__).with_name("recorded_fits.json")
MOVE, CHANGE = 0.1, 0.03
#: Keys behind a Monte Carlo error.
KEYS = 6


def results(fit):
    table = fit.summary()
    flags = np.hstack([np.ravel(flags) for flags in _by_site(fit.outliers)])
    return {
        "estimate": table.estimate.tolist(),
        "std_error": table.std_error.tolist(),
        "outliers": np.flatnonzero(flags).tolist(),
        "failed": fit.checks.index[fit.checks.status == "failed"].tolist(),
        "gradient": fit.gradient,
    }


def _by_site(values):
    return values.values() if isinstance(values, dict) else [values]


def recorded(case):
    """Under several keys if two of them differ, the mean fit and its Monte Carlo errors."""
    found = [results(case.fit(seed)) for seed in range(2)]
    if found[0]["estimate"] == found[1]["estimate"]:
        return found[0]
    found += [results(case.fit(seed)) for seed in range(2, KEYS)]
    estimates, errors = (np.array([each[k] for each in found]) for k in ("estimate", "std_error"))
    return found[0] | {
        "estimate": estimates.mean(axis=0).tolist(),
        "std_error": errors.mean(axis=0).tolist(),
        "estimate_noise": estimates.std(axis=0, ddof=1).tolist(),
        "error_noise": errors.std(axis=0, ddof=1).tolist(),
    }


def gaps(new, old):
    """The largest move and change of an error, beyond `common.Z` Monte Carlo errors."""
    errors = np.array(old["std_error"])
    found = [
        (np.abs(np.subtract(new[name], old[name])) - common.Z * np.array(old.get(noise, 0)))
        / errors
        for name, noise in (("estimate", "estimate_noise"), ("std_error", "error_noise"))
    ]
    same = np.array_equal(np.isnan(new["std_error"]), np.isnan(errors))
    return {
        "move, in standard errors": np.nanmax(found[0], initial=0),
        "change in the errors": np.nanmax(found[1], initial=0) if same else np.inf,
        "other flags": len({*new["outliers"]} ^ {*old["outliers"]}),
        "same checks": new["failed"] == old["failed"] and new["gradient"] == old["gradient"],
    }


def compare(names):
    record = json.loads(RECORD.read_text())
    for name, case in kinds.cases().items():
        if name in names or not names:
            start = time.perf_counter()
            row = {"fit": name} | gaps(results(case.fit()), record[name])
            print(*row.values(), f"{time.perf_counter() - start:.1f} s", file=sys.stderr)
            yield row


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        RECORD.write_text(json.dumps({name: recorded(c) for name, c in kinds.cases().items()}))
    else:
        print(common.markdown(pd.DataFrame(compare(sys.argv[1:]))))
