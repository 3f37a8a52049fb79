"""R's robustbase, run in a process of its own."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

NO_R = "R is not installed, so its rows are skipped. On Debian: apt-get install r-cran-robustbase"


def has_r():
    return shutil.which("Rscript") is not None


def run_r(code, X, y):
    """Run code that sees X and y, and return the lines of numbers that it passes to ``say``."""
    with tempfile.TemporaryDirectory() as folder:
        np.column_stack([y, X]).astype(float).T.tofile(Path(folder) / "data")
        script = f"""
            library(robustbase); set.seed(1)
            data <- matrix(readBin("data", "double", {X.size + len(y)}), {len(y)})
            y <- data[, 1]; X <- data[, -1, drop = FALSE]; rm(data)
            say <- function(...) cat(sprintf("%.17g", c(...)), "\\n")
            {code}
        """
        (Path(folder) / "script.R").write_text(script)
        done = subprocess.run(
            ["Rscript", "script.R"], cwd=folder, capture_output=True, text=True, check=True
        )
    return [np.array(line.split(), float) for line in done.stdout.splitlines()]
