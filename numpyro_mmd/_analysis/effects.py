"""The delta method for the user's own functions of the parameters, and Wald's test."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import stats

from .._arrays import estimate
from .._base.errors import listing
from .._base.types import Params
from .._core.program import Layout
from .._inference import draws
from .._inference.clusters import Reference
from .._inference.multilevel import MultilevelApproximation
from .._inference.normal import Approximation
from .._model.arguments import is_numeric_list, ordered
from .._objective.problem import Problem

#: The step of a central difference, in standard errors. Unlike autodiff, it suits NumPy code.
_STEP_SE = 1e-3
#: The number of thetas whose sites are evaluated in one call.
_BATCH = 32
#: Eigenvalues of the restrictions' correlation matrix below this count as 0.
_RANK_TOL = 1e-7


class WaldTest(NamedTuple):
    """The result of `Fit.test`."""

    statistic: float  #: χ² on ``df`` degrees of freedom, in large samples
    df: int
    pvalue: float


class Linearised(NamedTuple):
    labels: Any
    values: np.ndarray
    root: np.ndarray  #: (m, k), NaN where an error is unknown
    freedom: np.ndarray
    #: For a joint test of some combinations (q, m) of the values.
    references: Callable[[np.ndarray], list[Reference]]


def _entries(result: Any) -> tuple[Any, np.ndarray]:
    if isinstance(result, pd.Series):
        return result.index, result.to_numpy(float)
    tree = ordered(dict(result) if isinstance(result, Mapping) else {"value": result})
    tree = jax.tree.map(lambda leaf: np.asarray(leaf, float), tree, is_leaf=is_numeric_list)
    if not (leaves := jax.tree.leaves(tree)):
        raise ValueError("The function must return a number, an array, or a dict of them.")
    return tree, np.concatenate([leaf.ravel() for leaf in leaves])


class _Function:
    """The user's function of theta. It gets the deterministic sites once it has asked for one."""

    def __init__(self, function: Callable[[Params], Any], problem: Problem, theta: np.ndarray):
        if not callable(function):
            raise ValueError(
                f'Give a function of the params dict, such as lambda p: p["b"]; got {function!r}.'
            )
        self.function, self.problem, self.derived = function, problem, False
        try:
            self.first = self._results(theta[None])[0]
        except KeyError as error:
            self.derived, known = True, list(self._sites(theta[None], derived=True)[0])
            if error.args[0] not in known:
                raise ValueError(f"{error} is not among the sites: {listing(known)}.") from error
            self.first = self._results(theta[None])[0]

    def _sites(self, thetas: np.ndarray, *, derived: bool) -> list[Params]:
        problem, space = self.problem, self.problem.space
        if not derived:
            return [space.layout.unravel(space.constrained(theta)) for theta in thetas]
        padded = np.resize(thetas, (_BATCH, thetas.shape[1]))
        found = draws.sites(problem.program, problem.data.inputs, padded)
        return [jax.tree.map(lambda a, k=k: a[k, ...], found) for k in range(len(thetas))]

    def _results(self, thetas: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        return [
            _entries(self.function(jax.tree.map(estimate, sites)))
            for first in range(0, len(thetas), _BATCH)
            for sites in self._sites(thetas[first : first + _BATCH], derived=self.derived)
        ]

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        return np.array([values for _, values in self._results(thetas)])


def linearise(
    function: Callable[[Params], Any],
    problem: Problem,
    approximation: Approximation | MultilevelApproximation,
) -> Linearised:
    theta = approximation.theta
    at = _Function(function, problem, theta)
    names, values = at.first

    def moved_by(step: np.ndarray) -> np.ndarray:
        return ~np.isclose(at(theta[None] + step)[0], values, rtol=1e-12, atol=0)

    def slopes(columns: np.ndarray) -> np.ndarray:
        return (at(theta + _STEP_SE * columns.T) - at(theta - _STEP_SE * columns.T)).T / (
            2 * _STEP_SE
        )

    root = slopes(approximation.root_for(lambda step: bool(moved_by(step).any())))
    if approximation.unknown.any():
        shift = np.random.default_rng(0).uniform(0.5, 1, theta.size) * (1 + np.abs(theta))
        root[moved_by(shift * approximation.unknown)] = np.nan
    labels = names if isinstance(names, pd.Index) else Layout.of(names).labels()

    def references(combinations: np.ndarray) -> list[Reference]:
        return approximation.references(lambda at: combinations @ slopes(at), len(combinations))

    return Linearised(labels, values, root, approximation.degrees(slopes, len(values)), references)


def table(found: Linearised, prob: float, *, tests: bool = False) -> pd.DataFrame:
    errors = np.linalg.norm(found.root, axis=1)
    reach = errors * stats.t.ppf(0.5 + prob / 2, found.freedom)
    ends = {"lower": found.values - reach, "upper": found.values + reach}
    if tests:
        z = found.values / np.where(errors > 0, errors, np.nan)
        ends |= {"statistic": z, "pvalue": 2 * stats.t.sf(np.abs(z), found.freedom)}
    return pd.DataFrame({"estimate": found.values, "std_error": errors} | ends, found.labels)


def wald(found: Linearised) -> WaldTest:
    """Under clusters, one restriction gets a table's t test, and several get Hotelling's."""
    errors = np.linalg.norm(found.root, axis=1)
    if not (known := np.isfinite(errors + found.values)).all():
        raise ValueError(
            f"{listing(np.array(found.labels)[~known])} is not finite, or depends on a parameter "
            "that has no standard error, so it cannot be tested."
        )
    if not (errors > 0).any() or np.any(found.values[errors == 0]):
        raise ValueError("The function has an entry with no uncertainty, which cannot be tested.")
    z, root = (found.values / errors)[errors > 0], (found.root / errors[:, None])[errors > 0]
    axes, lengths, _ = np.linalg.svd(root, full_matrices=False)
    kept = lengths**2 > _RANK_TOL
    along, count = z @ axes[:, kept], int(kept.sum())
    if np.linalg.norm(z - axes[:, kept] @ along) > _RANK_TOL**0.25 * (1 + np.linalg.norm(z)):
        raise ValueError(
            f"The covariance of these {len(z)} restrictions has rank {count}: they contradict "
            "each other, or there are too few clusters. Test fewer at a time."
        )
    standard, freedom = along / lengths[kept], found.freedom[errors > 0].min()
    statistic = float(standard @ standard)
    if np.isinf(freedom):
        return WaldTest(statistic, count, float(stats.chi2.sf(statistic, count)))
    if count == 1:
        return WaldTest(statistic, count, float(stats.f.sf(statistic, 1, freedom)))
    combinations, pvalues = np.zeros((count, len(errors))), []
    combinations[:, errors > 0] = (axes[:, kept] / lengths[kept]).T / errors[errors > 0]
    for degrees, unbias in found.references(combinations):
        unbiased, rest = np.linalg.solve(unbias, standard), max(degrees - count + 1, 1)
        ratio = unbiased @ unbiased * rest / (max(degrees, count) * count)
        pvalues.append(stats.f.sf(ratio, count, rest))
    return WaldTest(statistic, count, float(max(pvalues)))
