"""Formulas that release 453f1b2 read in its own way. Run under that release, this saves them."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from numpyro_mmd import regress

#: The formula as written, the options, and the formula that was really fitted if that differs.
CASES = {
    "difference": ("post - pre ~ x", {}, "post ~ x"),
    "ratio": (
        "dead/total ~ x",
        {"family": "binomial", "weights": "total"},
        "dead + dead * total ~ x",
    ),
    "factor": ("C(k) ~ x", {"family": "binomial"}, "I(k == 0) ~ x"),
    "power": ("y ~ x + x^2 + (1 | g)", {}, "y ~ x + (1 | g)"),
    "booleans": ("y ~ I(a + b)", {}, "y ~ I(a | b)"),
    "overflow": ("y ~ gdp:people", {}, "y ~ np.multiply(gdp.values, people.values)"),
    "knots": ("y ~ bs(coded, df=4) + scale(x)", {}, None),
    "filled": ("y ~ I(pre.fillna(0)) + I(x - x.mean())", {}, None),
    "shifted": ("y ~ I(x.shift(1, fill_value=0)) + pre", {}, None),
    "labels": ("y ~ x + padded + text + day", {}, None),
    "padded groups": ("y ~ I(padded == 'u ') + (1 | padded)", {}, None),
    "hidden": ("y ~ I(x.diff() > 0) + I(total > 20 | a)", {}, None),
    "no level": ("y ~ pd.cut(x, [1, 2, 4]) + C(g, levels=[0, 1, 2])", {"screening": "off"}, None),
    "dot": ("y ~ . + I(x**2) - pre", {}, None),
}


def frame(n=120):
    rng = np.random.default_rng(0)
    x, g, total = rng.uniform(0, 4, n), np.arange(n) % 8, rng.integers(10, 30, n)
    p, pre = 1 / (1 + np.exp(2 - x)), rng.normal(50 + 5 * x)
    return pd.DataFrame(
        {
            "a": rng.random(n) < 0.5,
            "x": x,
            "y": rng.normal(x + np.sin(g)),
            "pre": np.where(np.arange(n) % 17 == 3, np.nan, pre),
            "g": g,
            "post": rng.normal(pre + 2 + x),
            "total": total,
            "dead": rng.binomial(total, p),
            "k": rng.binomial(1, p),
            "b": rng.random(n) < 0.5,
            "gdp": rng.integers(10**11, 10**12, n),
            "people": rng.integers(10**7, 10**8, n),
            "coded": np.where(np.arange(n) % 15 == 0, -999, 20 + 10 * x + rng.normal(size=n)),
            "padded": np.array(["u", "u ", "U", " v"])[g % 4],
            "text": rng.choice(["1", "2", "?"], n),
            "day": pd.Series(pd.to_datetime(rng.choice(["2020-01-01", "2020-02-01"], n))).dt.date,
        }
    )


if __name__ == "__main__":
    folder, facts = Path(sys.argv[1]), {}
    warnings.simplefilter("ignore")
    for name, (formula, options, _) in CASES.items():
        data = frame().iloc[:, : 4 if name == "dot" else None]
        fit = regress(formula, data, progress_bar=False, **options)
        fit.save(folder / f"{name}.nc")
        facts[name] = fit.summary()[["estimate", "std_error"]].to_dict("list") | {
            "fitted": fit.fitted.tolist(),
            "index": fit.fitted.index.tolist(),
            "lines": [
                line for line in str(fit).splitlines() if "dropped" in line or "took" in line
            ],
        }
    (folder / "facts.json").write_text(json.dumps(facts))
