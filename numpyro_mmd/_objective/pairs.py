"""θ̂'s pairs of rows, from the arguments that form X."""

import numpy as np

from .._base.errors import listing
from .._core.data import Data
from .._jax.devices import fetch
from .._kernels.pairs import Pairs, check_counts
from .options import Options
from .problem import Problem


def _covariate_matrix(data: Data, options: Options) -> np.ndarray:
    """The arguments that form X side by side, one row per observation."""
    usable = [name for name, arrays in data.named.items() if arrays]
    if unknown := [name for name in options.covariates or () if name not in usable]:
        raise ValueError(
            f"covariates names {listing(unknown)}, but the numeric arguments with one entry per "
            f"row are {listing(usable) or 'none'}."
        )
    names = data.covariates if options.covariates is None else options.covariates
    columns = [fetch(a).reshape(data.num_rows, -1) for name in names for a in data.named[name]]
    return np.nan_to_num(np.hstack(columns or [np.zeros((data.num_rows, 1))]).astype(float))


def pairs_of(problem: Problem, options: Options) -> Pairs | None:
    """θ̂'s pairs of rows, or None for θ̃."""
    data, counts = problem.data, (options.num_heavy_pairs, options.num_sampled_pairs)
    if options.estimator != "hat":
        return None
    if len({len(y) for y in data.y}) > 1:
        raise ValueError('estimator="hat" needs the same rows at every observed site.')
    check_counts(data.num_rows, *counts)
    x = _covariate_matrix(data, options)
    return Pairs(x, data.typical[0], options.covariate_kernel, *counts)
