"""Do the intervals cover, and do the three kinds of draws agree?

python -m benchmarks.uncertainty [coverage] [draws] [leverage]
"""

import sys
import warnings

import jax
import numpy as np
import pandas as pd
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS

from benchmarks import common
from benchmarks.common import BETA, GLM_BETA, glm_data, linear_data, linear_with_priors
from numpyro_mmd import MMD, robust

KEY = jax.random.key(0)
REPLICATES = 200
SCALES = {common.linear: [1.0], common.gamma: [3.0]}  # The true σ, and the true shape.
CASES = [
    (model, estimator, share)
    for model, estimator in [
        (common.linear, "tilde"),
        (common.linear, "hat"),
        (common.poisson, "tilde"),
        (common.gamma, "tilde"),
        (common.logistic, "tilde"),
    ]
    for share in ([0.0] if model is common.logistic else [0.0, 0.1])
]


def fitted(model, estimator, share, n, seed):
    data = glm_data(model, n, share, seed)
    return MMD(model, estimator=estimator, progress_bar=False).run(jax.random.key(seed), *data)


def label(model, estimator, share):
    return {"model": model.__name__ + ", θ̂" * (estimator == "hat"), "outliers": f"{share:.0%}"}


def coverage():
    """Of 95% intervals. A fit with no interval counts as a miss."""
    for case in CASES:
        row, truth = label(*case), [*GLM_BETA, *SCALES.get(case[0], [])]
        for n in (500, 50):
            with warnings.catch_warnings(action="ignore"):
                fits = (fitted(*case, n, seed) for seed in range(REPLICATES))
                tables, converged = zip(*((f.summary(), f.converged) for f in fits), strict=True)
            covered = np.array([(table.lower < truth) & (table.upper > truth) for table in tables])
            failed = REPLICATES - sum(converged)
            row[f"n = {n}"] = f"{covered[:, :4].mean():.1%}" + f" [{failed}]" * bool(failed)
            row[f"scale, n = {n}"] = f"{covered[:, 4].mean():.1%}" if case[0] in SCALES else ""
        yield row


def draws():
    """The range over the coefficients of the draws' spread divided by the sandwich error."""
    for case in CASES:
        fit, row = fitted(*case, 500, 0), label(*case)
        for method in ("bootstrap", "nuts"):
            ratios = fit.get_samples(KEY, 500, method)["beta"].std(axis=0) / fit.std_errors["beta"]
            row[method] = f"{ratios.min():.2f} to {ratios.max():.2f}"
        yield row


def leverage():
    """The paper's linear design, with n = 1,000 and 10% outliers in X."""
    (X, y), (new_X, new_y) = linear_data(1000, 0.1), linear_data(5000, seed=1)
    fit = MMD(linear_with_priors).run(KEY, X, y)
    low, high = np.quantile(fit.predict(KEY, new_X)["y"], [0.05, 0.95], axis=0)
    found = {
        "outliers flagged": f"{fit.outliers[:100].mean():.1%}",
        "clean rows flagged": f"{fit.outliers[100:].mean():.1%}",
        "new rows in 90% predictive intervals": f"{np.mean((low < new_y) & (new_y < high)):.1%}",
    }
    for name, model in (("robust", robust(linear_with_priors)), ("plain", linear_with_priors)):
        mcmc = MCMC(
            NUTS(model), num_warmup=500, num_samples=1000, num_chains=4,
            chain_method="sequential", progress_bar=False,
        )  # fmt: skip
        mcmc.run(KEY, X, y)
        beta = np.asarray(mcmc.get_samples(group_by_chain=True)["beta"])
        found[f"{name} NUTS: error"] = f"{np.linalg.norm(beta.mean(axis=(0, 1)) - BETA):.3f}"
        found[f"{name} NUTS: largest R-hat"] = f"{split_gelman_rubin(beta).max():.4f}"
    return ({"figure": name, "value": value} for name, value in found.items())


if __name__ == "__main__":
    for study in (coverage, draws, leverage):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(common.markdown(pd.DataFrame(study())), end="\n\n", flush=True)
