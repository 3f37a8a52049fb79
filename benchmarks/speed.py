"""Wall time, peak memory and error beside the peers, on the paper's designs with 3% outliers.

    python -m benchmarks.speed [design ...]      # linear, gamma, bootstrap, large, groups

Every row runs in a new process. "First" is its first fit, compilation included and imports left
out; "later" is the median of three more. Our times include the start and the standard errors.
"""

import json
import resource
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from benchmarks import common
from benchmarks.peers import NO_R, has_r, run_r
from numpyro_mmd import MMD

GROUPS = 1000


def grouped(X, group, y):
    tau = numpyro.sample("tau", dist.HalfNormal(5))
    effect = numpyro.sample("effect", dist.Normal(0, tau).expand([GROUPS]))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([8]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(X @ beta + effect[group], sigma), obs=y)


def problem(design, n):
    """A model, its arguments and the true coefficients."""
    if design == "gamma":
        return common.gamma, common.gamma_data(n, 0.03), np.ones(8)
    X, y = common.linear_data(n, 0.03)
    if design != "groups":
        return common.linear_with_priors, (X, y), common.BETA
    rng = np.random.default_rng(1)
    group = rng.integers(GROUPS, size=n)
    return grouped, (X, group, y + rng.normal(size=GROUPS)[group]), common.BETA


def ours(model, args, **options):
    fit = MMD(model, progress_bar=False, **options).run(jax.random.key(0), *args)
    assert fit.converged and np.isfinite(fit.std_errors["beta"]).all()
    return fit.params["beta"]


def bootstrap(model, args):
    fit = MMD(model, progress_bar=False).run(jax.random.key(0), *args)
    return fit.get_samples(jax.random.key(1), 200, "bootstrap")["beta"].mean(axis=0)


def nuts(model, args):
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    return np.mean(np.asarray(mcmc.get_samples()["beta"]), axis=0)


def svi(model, args):
    guide = AutoNormal(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO()).run(
        jax.random.key(0), 5000, *args, progress_bar=False
    )
    return np.asarray(guide.median(result.params)["beta"])


def rlm(model, args):
    from statsmodels.robust.robust_linear_model import RLM

    return RLM(args[1], args[0]).fit().params


def regmmd(model, args):
    from regmmd import MMDRegressor

    is_gamma = model is common.gamma
    estimator = MMDRegressor(
        "gamma-regression-loc" if is_gamma else "linear-gaussian",
        fit_intercept=False,
        par_c=np.ones(1) if is_gamma else None,
        bandwidth_X=0,
        solver={"burnin": 5000, "n_step": 10_000, "stepsize": 1},
        random_state=0,
    )
    return estimator.fit(*(a.copy() for a in args))["estimator"][:8]


PYTHON = {
    "ours": ours,
    "ours, θ̂": partial(ours, estimator="hat"),
    "ours + 200 refits": bootstrap,
    "NUTS": nuts,
    "SVI": svi,
    "RLM": rlm,
    "regmmd": regmmd,
}
R = {
    "lmrob": "lmrob(y ~ X - 1)",
    "glmrob": "glmrob(y ~ X - 1, family = Gamma(link = 'log'))",
}
ROWS = {
    "linear": [
        (5000, ["ours", "NUTS", "SVI", "regmmd", "RLM", "lmrob"]),
        (100_000, ["ours", "ours, θ̂", "RLM", "lmrob"]),
    ],
    "gamma": [(5000, ["ours", "regmmd", "glmrob"])],
    "bootstrap": [(1000, ["ours", "ours + 200 refits"])],
    "large": [(10**5, ["ours"]), (10**6, ["ours"]), (10**7, ["ours"])],
    "groups": [(100_000, ["ours", "NUTS"])],
}


def measure(design, n, method):
    """The seconds that each fit takes, the process's peak memory in GB, and the error."""
    model, args, truth = problem(design, n)
    repeats = 1 if n > 10**6 or design == "groups" or method == "regmmd" else 4
    if method in R:
        code = f"""
            say(replicate({repeats}, system.time(f <<- {R[method]})[["elapsed"]])); say(coef(f))
            say(as.numeric(gsub("\\\\D", "", grep("VmHWM", readLines("/proc/self/status"),
                value = TRUE))))
        """
        times, estimate, (peak,) = run_r(code, *args)
    else:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            estimate = PYTHON[method](model, args)
            times.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "first (s)": times[0],
        "later (s)": np.median(times[1:]) if repeats > 1 else "",
        "peak (GB)": peak * 1024 / 1e9,
        "error": np.linalg.norm(estimate - truth),
    }


def main(designs):
    table = []
    for design in designs or ROWS:
        for n, methods in ROWS[design]:
            for method in methods:
                if method in R and not has_r():
                    print(NO_R, file=sys.stderr)
                    continue
                command = [sys.executable, "-m", __spec__.name, "--one", design, str(n), method]
                output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                row = json.loads(output.stdout.splitlines()[-1])
                table.append({"design": design, "rows": f"{n:,}", "method": method} | row)
                print(*table[-1].values(), file=sys.stderr)
    print(common.markdown(pd.DataFrame(table)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]), sys.argv[4])))
    else:
        main(sys.argv[1:])
