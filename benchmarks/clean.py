"""Clean data from the very model that is fitted: the robust fit must give the ordinary answer.

    python -m benchmarks.clean [--replicates 40] [--rows 30 300 3000] [pattern ...]

Each cell is a law, a value of its own parameter, a mean and a number of rows. The patterns choose
cells by name. The exit status is 1 if a cell fails.
"""

import argparse
import multiprocessing
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

from numpyro_mmd import MMD, regress

from . import parts
from .common import markdown, positive

SLOPE, TRIALS, CUTPOINTS = 0.5, 20, np.array([0.0, 1.0])
TIMES = ("weibull", "lognormal", "loglogistic")
#: The aims: for the share of fits near the ordinary one, of rows flagged, and of intervals that
#: cover; and for the median error over the ordinary fit's, under censoring.
NEAR, FLAGGED, COVERED, WIDEST = 0.99, 0.02, 0.91, 1.25
#: A cell misses an aim if a count as bad as its own has less than this chance.
LEVEL = 0.002
#: With fewer informative rows than this, maximum likelihood itself often has no answer.
FEWEST_EVENTS = 6


class Cell(NamedTuple):
    name: str
    #: From a generator and a covariate to a fit.
    fit: Callable
    truth: dict[str, float]  #: empty where a wrong prior leaves nothing to cover
    events: float = 1.0  #: the share of rows that hold the information


def responses(family, rng, eta, own):
    mean, chance = np.exp(eta), special.expit(eta)
    return {
        "normal": lambda: rng.normal(eta, own),
        "logistic": lambda: rng.binomial(1, chance),
        "binomial": lambda: rng.binomial(TRIALS, chance),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(rng.gamma(own, mean / own)),
        "gamma": lambda: rng.gamma(own, mean / own),
        "beta": lambda: rng.beta(own * chance, own * (1 - chance)).clip(1e-300, 1 - 2e-16),
        "ordinal": lambda: np.searchsorted(CUTPOINTS, rng.logistic(eta)),
    }[family]()


def by_formula(family, level, own, rng, x):
    y = responses(family, rng, level + SLOPE * x, own)
    frame = pd.DataFrame({"x": x, "y": y, "failures": TRIALS - y})
    formula = "y + failures ~ x" if family == "binomial" else "y ~ x"
    return regress(formula, frame, family, progress_bar=False)


def formula_cell(family, level, own=None, name=None, events=1.0):
    truth = {"x": SLOPE} | ({} if family == "ordinal" else {"Intercept": level})
    label = f"{family}, intercept {level:g}" + (f", {name} {own:g}" if name else "")
    truth |= {name: own} if name else {}
    return Cell(label, partial(by_formula, family, level, own), truth, events)


def censored_model(law, x, censored, y=None):
    eta, own = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x, positive("own")
    base = dist.Weibull(jnp.exp(eta), own) if law is dist.Weibull else law(eta, own)
    side = dist.LeftCensoredDistribution if law is dist.Normal else dist.RightCensoredDistribution
    numpyro.sample("y", side(base, censored), obs=y)


CENSORED = {
    "Weibull": partial(censored_model, dist.Weibull),
    "log-normal": partial(censored_model, dist.LogNormal),
    "Normal": partial(censored_model, dist.Normal),
}


def censored_data(law, own, share, rng, x, staggered=False):
    """Times that are censored at the study's end, or at random. The Normal's are a Tobit's."""

    def draw(x):
        eta = 1 + SLOPE * x
        if law == "Weibull":
            return eta + np.log(rng.exponential(size=len(x))) / own
        return rng.normal(eta, own) * (-1 if law == "Normal" else 1)

    def entry(count):
        return np.log(rng.random(count)) * staggered

    many = 20_000
    end = np.quantile(draw(rng.normal(size=many)) - entry(many), 1 - share) + entry(len(x))
    values = draw(x)
    seen = np.minimum(values, end)
    return values > end, -seen if law == "Normal" else np.exp(seen)


def with_censoring(law, own, share, staggered, rng, x):
    data = censored_data(law, own, share, rng, x, staggered)
    return MMD(CENSORED[law], progress_bar=False).run(jax.random.key(0), x, *data)


def censored_cell(law, own, share, staggered=False):
    name = f"censored {law}, {own:g}, {share:.0%}" + " at random" * staggered
    fit = partial(with_censoring, law, own, share, staggered)
    return Cell(name, fit, {"a": 1, "b": SLOPE, "own": own}, 1 - share)


def with_parts(name, settings, rng, x):
    frame, options, _ = parts.simulated(name, len(x), rng, **settings)
    return regress("y ~ x + v", frame, progress_bar=False, **options)


def parts_cell(name, events=1.0, **settings):
    """The settings are those of `parts.simulated`."""
    label = ", ".join([name, *(f"{key} {value:g}" for key, value in settings.items())])
    truth = parts.simulated(name, 1, np.random.default_rng(0), **settings)[2].to_dict()
    return Cell(label, partial(with_parts, name, settings), truth, events)


def prior_model(x, widths, y=None):
    a, b = (numpyro.sample(name, dist.Normal(0, widths[k])) for k, name in enumerate("ab"))
    numpyro.sample(
        "y", dist.Normal(a + b * x, numpyro.sample("sigma", dist.HalfNormal(widths[2]))), obs=y
    )


def count_model(x, widths, y=None):
    a, b = (numpyro.sample(name, dist.Normal(0, widths[k])) for k, name in enumerate("ab"))
    numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)


def with_priors(family, widths, sigma, rng, x):
    model, y = prior_model if sigma else count_model, responses(family, rng, 3 + SLOPE * x, sigma)
    return MMD(model, progress_bar=False).run(jax.random.key(0), x, np.array(widths, float), y)


def prior_cell(name, widths, sigma, *covered):
    family, truth = "normal" if sigma else "poisson", {"a": 3, "b": SLOPE, "sigma": sigma}
    fit = partial(with_priors, family, widths, sigma)
    return Cell(f"prior, {family}, {name}", fit, {key: truth[key] for key in covered})


CELLS = [
    *(formula_cell("normal", 1, own, "sigma") for own in (1e-4, 1, 1e4)),
    *(formula_cell("logistic", level, events=special.expit(-abs(level))) for level in (-3.5, 0, 3)),
    *(formula_cell("binomial", b, events=TRIALS * special.expit(-abs(b))) for b in (-6, 0, 4)),
    *(formula_cell("poisson", level, events=np.exp(level)) for level in (-3.5, -1, 1, 9)),
    *(
        formula_cell(
            "negative_binomial", level, own, "theta", 1 - (1 + np.exp(level) / own) ** -own
        )
        for level, own in ((2, 0.05), (2, 0.1), (7, 0.1), (-1, 0.3), (2, 0.5), (2, 2), (5, 100))
    ),
    *(formula_cell("gamma", 1, own, "shape", 2 * own) for own in (0.03, 0.1, 0.3, 0.6, 1, 5, 1000)),
    *(
        formula_cell("beta", level, own, "precision")
        for level, own in (
            *((0, 0.5), (0, 2), (0, 10), (0, 1000), (-2.5, 1), (-2.5, 3), (-2.5, 20)),
            *((-5, 10), (-5, 300), (2.5, 5)),
        )
    ),
    *(formula_cell("ordinal", level, events=special.expit(level - 1)) for level in (-2, 0.5)),
    *(censored_cell("Weibull", 1.5, share) for share in (0.2, 0.7, 0.95)),
    *(censored_cell("Weibull", own, 0.8, True) for own in (0.3, 8)),
    *(censored_cell("log-normal", own, share) for own, share in ((0.2, 0.5), (1, 0.95), (3, 0.7))),
    censored_cell("log-normal", 1, 0.9, True),
    *(censored_cell("Normal", own, share) for own, share in ((0.2, 0.3), (1, 0.7), (30, 0.95))),
    *(parts_cell("student_t", own=own) for own in (1e-4, 1, 1e4)),
    *(parts_cell(f"{family}+dispersion") for family in ("normal", "student_t", "beta")),
    parts_cell("normal+dispersion", own=1e4),
    *(parts_cell("gamma+dispersion", own=own) for own in (0.3, 3, 300)),
    *(parts_cell("negative_binomial+dispersion", level=b, own=k) for b, k in ((2, 2), (6, 0.3))),
    *(parts_cell(law, own=own) for law in TIMES for own in (0.05, 3)),
    *(parts_cell(f"{law}+censored") for law in (*TIMES, "normal")),
    *(parts_cell(f"{law}+censored", 0.1, own=1, follow_up=0.1) for law in TIMES),
    *(parts_cell(f"{law}+censored+dispersion") for law in ("weibull", "normal")),
    # With 30 rows, too few zeros are known to be extra.
    *(parts_cell("poisson+zeros", 0.1, level=b, gate=g) for b, g in ((0.5, 0), (2, 2), (8, -2))),
    *(parts_cell("negative_binomial+zeros", 0.1, level=b, own=k) for b, k in ((2, 2), (6, 1))),
    parts_cell("negative_binomial+zeros+dispersion", 0.1, level=2),
    *(parts_cell("gamma+zeros", 0.1, own=k, gate=g) for k, g in ((0.2, 0), (100, 2), (3, -3))),
    *(parts_cell(f"{law}+zeros", 0.5) for law in TIMES),
    parts_cell("lognormal+zeros+dispersion", 0.1, own=2),
    prior_cell("vague", (50, 10, 50), 3, "a", "b", "sigma"),
    prior_cell("σ at 3 widths", (50, 10, 5), 15),
    prior_cell("σ at 20 widths", (50, 50, 5), 100),
    prior_cell("intercept at 60 widths", (0.05, 10, 5), 1),
    prior_cell("slope at 50 widths", (50, 0.01, 5), 0.3),
    prior_cell("intercept at 100 widths", (0.03, 10), None),
]


def replicate(cell, n, seed):
    rng = np.random.default_rng([seed, n])
    with warnings.catch_warnings(action="ignore"):
        fit = cell.fit(rng, rng.normal(size=n))
        table, both = fit.summary(), fit._versus_mle
    truth = pd.Series(cell.truth, dtype=float)
    ends = table.loc[truth.index]
    return {
        "near": bool((both["shift"].abs() < 3).all()),
        "flagged": np.mean(fit.outliers),
        "covered": np.mean(((ends.lower <= truth) & (truth <= ends.upper)).to_numpy())
        if cell.truth
        else np.nan,
        "error": (both.robust_error / both.mle_error).max(),
        "checks": list(fit.checks.query("status == 'failed'").index),
    }


def misses(cell, n, found):
    """The aims that these replicates miss, beyond their Monte Carlo error."""
    count, large = len(found), n >= 300
    rules = {
        "near": large and stats.binom.cdf(found.near.sum(), count, NEAR) < LEVEL,
        "flagged": large and found.flagged.mean() > FLAGGED,
        "covered": stats.binom.cdf(np.ceil(found.covered.sum(skipna=False)), count, COVERED)
        < LEVEL,
        "error": large and "censored" in cell.name and found.error.median() > WIDEST,
    }
    return [name for name, missed in rules.items() if missed]


def study(replicates, job):
    cell, n = CELLS[job[0]], job[1]
    found = pd.DataFrame([replicate(cell, n, seed) for seed in range(replicates)])
    warned = found.checks.explode().value_counts()
    line = {"cell": cell.name, "rows": n} | found[["near", "flagged", "covered"]].mean().to_dict()
    line |= {"error": found.error.median(), "missed": " ".join(misses(cell, n, found))}
    line["failed checks"] = ", ".join(f"{name} {count}" for name, count in warned.items())
    print(markdown(pd.DataFrame([line])).splitlines()[-1], flush=True)
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--replicates", type=int, default=40)
    parser.add_argument("--rows", type=int, nargs="+", default=[30, 300, 3000])
    given = parser.parse_args()
    jobs = [
        (k, n)
        for k, cell in enumerate(CELLS)
        for n in given.rows
        if any(pattern in cell.name for pattern in given.patterns)
        and n * cell.events >= FEWEST_EVENTS
    ]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        table = pd.DataFrame(pool.map(partial(study, given.replicates), jobs, chunksize=1))
    kinds = table.groupby([table.cell.str.split(",").str[0], "rows"], sort=False)
    summary = kinds.agg(
        cells=("near", "size"),
        near=("near", "mean"),
        flagged=("flagged", "max"),
        covered=("covered", "mean"),
        least=("covered", "min"),
        error=("error", "max"),
    )
    print(markdown(summary.reset_index()))
    raise SystemExit(int(table.missed.astype(bool).any()))


if __name__ == "__main__":
    main()
