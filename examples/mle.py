"""Maximum likelihood by NumPyro's SVI, for the examples to set beside the MMD fit."""

import jax
import numpy as np
import optax
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO

STEPS = 20_000


def mle(model, *args):
    """The estimates of a model's ``param`` sites."""
    with jax.enable_x64(True):
        adam = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))
        svi = SVI(model, lambda *args: None, adam, Trace_ELBO())
        params = svi.run(jax.random.key(0), STEPS, *args, progress_bar=False).params
        return jax.tree.map(np.asarray, params)


def show(fit, **columns):
    """Print dicts of parameters beside a fit, and return the table."""
    summary = fit.summary()
    flat = {
        title: np.concatenate([np.ravel(params[name]) for name in fit.params])
        for title, params in columns.items()
    }
    table = pd.DataFrame(flat | {"MMD": summary.estimate, "std_error": summary.std_error})
    print(table.round(3), f"\ncontamination {fit.contamination:.3f}\n", sep="\n")
    return table
