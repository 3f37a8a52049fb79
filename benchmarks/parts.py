"""Formulas for the spread, for extra zeros and for censored times, on simulated data.

    python -m benchmarks.parts [--replicates 200] [--rows 500] [--faults clean ...] [name ...]

A name is a family with its parts, as in negative_binomial+zeros+dispersion. Each fit is compared
with the ordinary one on the clean rows alone.
"""

import argparse
import multiprocessing
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

from numpyro_mmd import regress

from .common import markdown

NAMES = (
    *("normal+dispersion", "gamma+dispersion", "negative_binomial+dispersion", "beta+dispersion"),
    *("student_t", "student_t+dispersion"),
    *("poisson+zeros", "negative_binomial+zeros", "negative_binomial+zeros+dispersion"),
    *("gamma+zeros", "lognormal+zeros", "weibull+zeros+dispersion"),
    *("weibull", "weibull+censored", "lognormal+censored", "loglogistic+censored"),
    *("weibull+censored+dispersion", "normal+censored", "normal+censored+dispersion"),
    *("poisson+zeros+groups", "weibull+censored+groups", "normal+dispersion+groups"),
)
#: Each family's own parameter, with its usual value here.
OWN = {
    "normal": ("sigma", 1.0),
    "student_t": ("sigma", 1.0),
    "negative_binomial": ("theta", 2.0),
    "gamma": ("shape", 3.0),
    "beta": ("precision", 30.0),
    **dict.fromkeys(("weibull", "lognormal", "loglogistic"), ("sigma", 0.5)),
}
FAULTS = ("clean", "responses", "100 times", "codes in x", "codes in w")
WRONG, DF, GROUPS = 0.1, 5.0, 40


def drawn(family, rng, eta, own):
    mean, chance = np.exp(eta), special.expit(eta)
    return (
        1.0
        * {
            "normal": lambda: rng.normal(eta, own),
            "student_t": lambda: eta + own * rng.standard_t(DF, len(eta)),
            "poisson": lambda: rng.poisson(mean),
            "negative_binomial": lambda: rng.poisson(rng.gamma(own, mean / own)),
            "gamma": lambda: rng.gamma(own, mean / own),
            "beta": lambda: rng.beta(own * chance, own * (1 - chance)).clip(1e-300, 1 - 2e-16),
            "weibull": lambda: mean * rng.exponential(size=len(eta)) ** own,
            "lognormal": lambda: rng.lognormal(eta, own),
            "loglogistic": lambda: np.exp(rng.logistic(eta, own)),
        }[family]()
    )


def simulated(name, n, rng, level=1.0, own=None, gate=-0.7, follow_up=2.5):
    """A frame for "y ~ x + v", the other arguments of `regress`, and the true values.

    Times are censored at random, after ``follow_up`` typical ones on average. A Normal is censored
    on the left, half a unit below its middle.
    """
    (family, *parts), (x, v, w) = name.split("+"), rng.normal(size=(3, n))
    truth, options = {"Intercept": level, "x": 0.5, "v": -0.3}, {"family": family}
    label, usual = OWN.get(family, (None, None))
    own = own or usual
    if "dispersion" in parts:
        truth |= {f"{label}_Intercept": np.log(own), f"{label}_w": 0.4}
        own, options["dispersion"] = own * np.exp(0.4 * w), "~ w"
    elif label:
        truth[label] = own
    eta, groups = level + 0.5 * x - 0.3 * v, np.arange(n) % GROUPS
    eta += rng.normal(0, 0.5, GROUPS)[groups] if "groups" in parts else 0
    y, flags = drawn(family, rng, eta, own), np.full(n, "none", object)
    truth |= {"df": DF} if family == "student_t" else {}
    if "zeros" in parts:
        truth |= {"zeros_Intercept": gate, "zeros_w": 0.8}
        y[rng.random(n) < special.expit(gate + 0.8 * w)], options["zeros"] = 0, "~ w"
    if "censored" in parts and family == "normal":
        flags[y < level - 0.5], y, options["censored"] = "left", np.maximum(y, level - 0.5), "flag"
    elif "censored" in parts:
        ends = np.exp(level) * rng.exponential(follow_up, n)
        flags[y > ends], y, options["censored"] = "right", np.minimum(y, ends), "flag"
    frame = pd.DataFrame({"x": x, "v": v, "w": w, "g": groups, "y": y, "flag": flags})
    return frame, options, pd.Series(truth)


def spoilt(frame, family, fault, rng):
    """With a tenth of its first rows wrong, and the other rows."""
    count, frame = round(WRONG * len(frame)) * (fault != "clean"), frame.copy()
    wrong, sizes = frame.index[:count], rng.uniform(1, 2, count)
    if fault.startswith("codes"):
        frame.loc[wrong, fault[-1]] = rng.choice([-999.0, 999.0])
    elif fault == "100 times":
        frame.loc[wrong, "y"] *= 100
    elif family in ("normal", "student_t"):
        frame.loc[wrong, ["y", "flag"]] = pd.DataFrame({"y": 50 * sizes, "flag": "none"})
    else:
        frame.loc[wrong, "y"] = 1e-6 * sizes if family == "beta" else np.round(1000 * sizes)
    return frame, frame.iloc[count:]


def errors(estimates, truth):
    """Degrees of freedom may be infinite, so they are compared by their reciprocals."""
    return (estimates - truth).where(truth.index != "df", 1 / estimates - 1 / truth)


def replicate(name, fault, n, seed):
    rng = np.random.default_rng([seed, n])
    frame, options, truth = simulated(name, n, rng)
    frame, clean = spoilt(frame, options["family"], fault, rng)
    formula = "y ~ x + v" + " + (1 | g)" * ("+groups" in name)
    fitted = partial(regress, formula, progress_bar=False, **options)
    with warnings.catch_warnings(action="ignore"):
        began, fit = time.perf_counter(), fitted(frame)
        seconds, table = time.perf_counter() - began, fit.summary().loc[truth.index]
        ordinary = (fit if fault == "clean" else fitted(clean))._versus_mle.loc[truth.index]
    return pd.DataFrame({
        "ours": errors(table.estimate, truth) ** 2,
        "ordinary": errors(ordinary.mle, truth) ** 2,
        "covered": (table.lower <= truth) & (truth <= table.upper),
        "seconds": seconds,
        "checks": " ".join(fit.checks.query("status == 'failed'").index),
    })  # fmt: skip


def study(replicates, n, job):
    """The coefficients are those of the mean, and the others those of the spread and the zeros."""
    found = pd.concat([replicate(*job, n, seed) for seed in range(replicates)])
    means = found.drop(columns="checks").groupby(level=0, sort=False).mean()
    ratios, checks = np.sqrt(means.ours / means.ordinary), found.checks["x"]
    warned = checks.str.split().explode().value_counts()
    line = dict(zip(("model", "fault"), job, strict=True)) | {
        "coefficients": np.sqrt(np.mean(ratios.iloc[:3] ** 2)),
        "others": np.sqrt(np.mean(ratios.iloc[3:] ** 2)),
        "covered": means.covered.mean(),
        "least": means.covered.min(),
        "seconds": means.seconds.mean(),
        "failed checks": ", ".join(f"{name} {count}" for name, count in warned.items()),
    }
    print(markdown(pd.DataFrame([line])).splitlines()[-1], flush=True)
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS)
    given = parser.parse_args()
    jobs = [
        (name, fault)
        for name in given.names
        for fault in given.faults
        if fault != "codes in w" or "+zeros" in name or "+dispersion" in name
        if fault != "100 times" or name.startswith(("gamma", "weibull", "log"))
    ]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        lines = pool.map(partial(study, given.replicates, given.rows), jobs, chunksize=1)
    print(markdown(pd.DataFrame(lines)))


if __name__ == "__main__":
    main()
