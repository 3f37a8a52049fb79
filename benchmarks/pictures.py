"""The pictures of the README and the manual, drawn from their own code.

python -m benchmarks.pictures
"""

import contextlib
import re
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_page(page):
    """The names that a page's Python defines."""
    namespace = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in BLOCK.findall(page.read_text()):
            exec(block, namespace)
    return namespace


def stars(fit, x, y):
    figure, ax = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    grid = np.linspace(x.min() - 0.03, x.max() + 0.03, 50)
    draws = fit.get_samples(jax.random.key(0))
    lines = draws["a"][:, None] + draws["b"][:, None] * grid
    ax.fill_between(grid, *np.quantile(lines, [0.025, 0.975], axis=0), alpha=0.15, linewidth=0)
    ax.plot(grid, fit.params["a"] + fit.params["b"] * grid, label="MMD, with its 95% band")
    ax.plot(grid, np.polyval(np.polyfit(x, y, 1), grid), "--", color="0.4", label="least squares")
    ax.scatter(x[~fit.outliers], y[~fit.outliers], 16, "0.2")
    ax.scatter(x[fit.outliers], y[fit.outliers], 24, "C3", label="flagged as outliers")
    ax.set(xlabel="log temperature", ylabel="log light", ylim=(3.6, 6.6))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    first = run_page(DOCS / "index.md")
    figures = {
        "stars": stars(first["fit"], first["stars"]["log.Te"], first["stars"]["log.light"]),
        "diagnostics": first["figure"],
        "versus_mle": run_page(DOCS / "formulas.md")["figure"],
        "dispersion": run_page(DOCS / "parts.md")["figure"],
        "series": run_page(DOCS / "series.md")["figure"],
        "groups": run_page(DOCS / "multilevel.md")["figure"],
        "effect": run_page(DOCS / "analysis.md")["figure"],
        "bandwidth": run_page(DOCS / "uncertainty.md")["figure"],
    }
    for name, figure in figures.items():
        figure.savefig(DOCS / "images" / f"{name}.png", dpi=90)
