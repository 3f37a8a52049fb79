"""Draws of a fit's theta, by each method."""

from typing import Literal

import jax
import numpy as np

from .._base.errors import warn
from .._base.types import Params
from .._inference.bootstrap import bootstrap
from .._inference.normal import Approximation
from .._inference.reach import OVERREACH
from .._jax.devices import seed_of
from .._objective.context import progress
from .._objective.options import check_choice, check_count
from .._record import FitRecord

Method = Literal["normal", "bootstrap", "nuts"]


def _by_nuts(
    record: FitRecord, key: jax.Array, count: int, num_chains: int, num_warmup: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The posterior takes the rows as independent, so clusters stretch its draws afterwards."""
    if record.clusters is not None and record.estimate.random_effects is not None:
        raise ValueError(
            'NUTS cannot allow for clusters beside group effects. Use method="bootstrap".'
        )
    bar = record.options.progress_bar
    found, stats = record.posterior.sample(key, count, num_chains, num_warmup, progress_bar=bar)
    if record.clusters is not None and record.sandwich is not None:
        assert isinstance(record.approximation, Approximation)
        found = record.approximation.stretched(found, record.sandwich.root)
    return found, stats


def _in_chains(draws: np.ndarray, num_chains: int) -> np.ndarray:
    """Independent draws as chains of one length, which is shorter if some refits failed."""
    count = max(len(draws) // num_chains, 1)
    return draws[: count * num_chains].reshape(-1, count, draws.shape[-1])


def thetas(
    record: FitRecord, key: jax.Array, count: int, method: Method, num_chains: int, num_warmup: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws (chains, count, p) on the unconstrained scale, and any sampler statistics."""
    check_choice("method", method, ("normal", "bootstrap", "nuts"))
    check_count("num_samples", count)
    check_count("num_chains", num_chains)
    check_count("num_warmup", num_warmup)
    rng, total = np.random.default_rng(seed_of(key)), count * num_chains
    if method == "nuts":
        return _by_nuts(record, key, count, num_chains, num_warmup)
    if record.estimate.rough:
        raise ValueError(
            f'This fit has no standard errors, so draws by method="{method}" would be far too '
            'narrow: see fit.checks. Use method="nuts", and give its draws to predict as '
            "posterior_samples."
        )
    if method == "normal":
        theta = record.estimate.theta
        found = _in_chains(record.approximation.draws(rng, total), num_chains)
        if (share := record.trusted_share) == 1:
            return found, {}
        warn(OVERREACH.format(share))
        return theta + share * (found - theta), {}
    clusters = record.one_way("The bootstrap")
    if record.estimate.random_effects is not None:
        return _in_chains(record.multilevel.bootstrap(rng, total), num_chains), {}
    with progress(record.options, desc="bootstrap", total=total) as counter:
        return _in_chains(bootstrap(record.fitted, clusters, rng, total, counter), num_chains), {}


def latents(record: FitRecord, thetas: np.ndarray, method: Method) -> Params:
    return record.posterior.latents_at(thetas) if method == "nuts" else {}
