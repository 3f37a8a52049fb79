"""Do the examples on simulated data recover the truth, where the MLE does not?

python -m benchmarks.examples
"""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from benchmarks.common import Z, markdown

FOLDER = Path(__file__).parent.parent / "examples"
SIMULATED = ["linear", "mixture", "poisson", "logistic", "gamma", "heckman_latent"]


def run(name):
    """The variables that an example leaves."""
    with patch.object(sys, "path", [str(FOLDER), *sys.path]):
        return runpy.run_path(str(FOLDER / f"{name}.py"))


def errors(name):
    """Each estimator's largest error, in the MMD fit's standard errors."""
    table = run(name)["table"]
    gaps = table[["MMD", "MLE"]].sub(table.truth, axis=0).div(table.std_error, axis=0)
    return gaps.abs().max(skipna=False)


if __name__ == "__main__":
    found = pd.DataFrame([{"example": name, **errors(name)} for name in SIMULATED])
    print(markdown(found, 1))
    sys.exit(not ((found.MMD < Z) & (found.MLE > Z)).all())
